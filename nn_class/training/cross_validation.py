"""Selection of the weight decay by cross-validation, on a geometric grid around a heuristic.

In `benchmarks.accuracy`, the checkerboards need the weak end of the grid, and the noisy labels and
near duplicates need the strong end.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nn_class.arrays import Floats
from nn_class.training.backpropagation import split_layers
from nn_class.training.callbacks import ProgressEstimator
from nn_class.training.duplicates import find_duplicate_groups
from nn_class.training.objective import MAX_VALIDATION_ROWS, DataShard, Objective, ValidationScore
from nn_class.training.optimizer import SubsampledOptimizer, compute_tolerance
from nn_class.training.parametrisation import Parametrisation
from nn_class.validation import count_weights

_MAX_SEARCH_ROWS, _MAX_SEARCH_VALUES = 30_000, 5_000_000  # in the search for duplicates
_MIN_FOLD_FRACTION, _MAX_FOLD_FRACTION, _TARGET_FOLD_SIZE = 0.1, 0.2, 2000
_FOLD_COUNTS = {700: 5, 4000: 3, math.inf: 1}  # by exclusive upper limit on the independent rows
_MIN_ERROR_RESOLUTION, _MAX_TRIAL_ROUNDS = 1e-4, 40
# A trial ends when the validation error has converged, and a round has either a converged
# training cost or a validation error above its minimum. All three tests use relative changes.
_VALIDATION_TOLERANCE, _TRAINING_TOLERANCE, _MAX_ERROR_INCREASE = 0.02, 0.04, 0.03
_OVERFIT_COST_RATIO = 0.85  # training cost / validation cost, below which a trial is overfitted
_OVERFIT_TOLERANCE_FACTOR = 5  # ends an overfitted trial sooner, and discounts its error
_DEAD_UNIT_WEIGHT = 0.02  # a unit whose outgoing weights are all smaller has no effect
_GRID_RATIO, _FIRST_GRID_INDEX, _MAX_GRID_INDEX = 3, -2, 6  # index 0 is the default decay
_FALLBACK_GRID_INDEX = -4  # tried if the first trial does not beat the baseline
_MIN_IMPROVEMENT = 0.01  # relative; a smaller decrease of the error is insignificant
_FLAT_ERROR_DIFFERENCE = 0.003  # changes the misclassification rate by under 0.2 points
_LARGE_ROWS_PER_WEIGHT = 100  # with more data, a stronger decay does not lower the error
_DECAY_SHRINKAGE = 0.8  # the least squared error leaves many outputs near the 0.5 threshold
_DECAY_ROW_DIVISOR, _DECAY_SQRT_DIVISOR, _MAX_DEFAULT_DECAY = 100, 10, 12  # for the default decay


class Trial(NamedTuple):
    """The result of fitting every fold with one weight decay."""

    decay: float
    fold_weights: list[Floats]
    fold_scores: list[ValidationScore]
    training_cost: float

    @property
    def score(self) -> ValidationScore:
        return ValidationScore.from_folds(self.fold_scores)

    @property
    def is_overfitted(self) -> bool:
        return _is_overfitted(self.training_cost, self.score)


class CrossValidator:
    """Fits and scores the folds of a table. Fewer independent rows get more and larger folds."""

    def __init__(
        self,
        objective: Objective,
        parametrisation: Parametrisation,
        seed: int,
        progress: ProgressEstimator,
    ) -> None:
        self._objective, self._progress = objective, progress
        self._penalty_factors = parametrisation.compute_penalty_factors()
        self._random_weights = parametrisation.make_random_weights(seed)
        sample_size = min(_MAX_SEARCH_ROWS, _MAX_SEARCH_VALUES // objective.sizes[0])
        sample = objective.call_on_workers(DataShard.gather_rows, sample_size)
        statistics = parametrisation.input_statistics
        self._groups = find_duplicate_groups(sample, statistics, objective.row_count)
        self.duplication_factor = self._groups.duplication_factor if self._groups else 1.0
        self._independent_row_count = row_count = objective.row_count / self.duplication_factor
        fraction = max(_MIN_FOLD_FRACTION, _TARGET_FOLD_SIZE / row_count)
        fraction = min(fraction, _MAX_FOLD_FRACTION, MAX_VALIDATION_ROWS / row_count)
        fold_count = next(count for limit, count in _FOLD_COUNTS.items() if row_count < limit)
        self._folds = [(i * fraction, (i + 1) * fraction) for i in range(fold_count)]
        self._current_fold: tuple[float, float] | None = None
        # The change in squared error that a single validation row can cause.
        self._error_resolution = max(1 / (row_count * fraction * fold_count), _MIN_ERROR_RESOLUTION)
        baseline_weights = parametrisation.make_baseline_weights(objective.class_frequencies)
        self._baseline_score = self.compute_score([baseline_weights] * fold_count)
        self._trials: dict[int, Trial] = {}  # by grid index

    def select_decay(self) -> tuple[float, Trial, Floats]:
        """Return the best decay, the best trial, and initial weights for the final fit."""
        # Start with a weak decay, or the weights may vanish before they fit a sharp boundary.
        index, objective = _FIRST_GRID_INDEX, self._objective
        trial = self._run_trial(index)
        is_underfitted = not (self.is_better_than_baseline(trial.score) or trial.is_overfitted)
        if is_underfitted and not objective.stop_signal:
            trial = self._run_trial(_FALLBACK_GRID_INDEX)
            index = _FALLBACK_GRID_INDEX if self.is_better_than_baseline(trial.score) else index
        # An overfitted trial was stopped early, so its error is an underestimate.
        factor = _OVERFIT_TOLERANCE_FACTOR if self._trials[index].is_overfitted else 1
        if self._is_improvement(0, index, -factor * _MIN_IMPROVEMENT):
            index = 0
        start_index, weight_count = index, count_weights(objective.sizes)
        if index or self._independent_row_count < _LARGE_ROWS_PER_WEIGHT * weight_count:
            while self._is_improvement(index + 1, index, 0):
                index += 1
                if self._is_flat_above(index - 1):
                    break
            # The error is convex near its minimum, so a flat slope above bounds the gain below.
            if index == start_index and (index or not self._is_flat_above(index)):
                while self._is_improvement(index - 1, index, _MIN_IMPROVEMENT):
                    index -= 1
        decay = _round_decay(_DECAY_SHRINKAGE * self._get_decay(self._interpolate_minimum(index)))
        # Units that a decay has merged stay merged, so start from a trial with a weaker decay.
        is_weaker = index > start_index and decay < self._get_decay(index)
        initial_trial = self._trials[index - 1 if is_weaker else index]
        return decay, self._trials[index], initial_trial.fold_weights[0]

    def compute_score(self, fold_weights: Sequence[Floats]) -> ValidationScore:
        """Evaluate each of `fold_weights` on its fold's validation rows, and average the scores."""
        scores = []
        for fold, weights in zip(self._folds, fold_weights, strict=True):
            self._hold_out_fold(fold)
            scores.append(self._objective.call_on_workers(DataShard.compute_score, weights))
        return ValidationScore.from_folds(scores)

    def is_better_than_baseline(self, score: ValidationScore) -> bool:
        """Return whether `score` is significantly better than predicting the class frequencies."""
        margin = _MIN_IMPROVEMENT + 2 * self.duplication_factor / max(score.row_count, 1)
        return score.squared_error <= (1 - margin) * self._baseline_score.squared_error

    def _run_trial(self, grid_index: int, initial_trial: Trial | None = None) -> Trial:
        """Fit each fold from `initial_trial` or from random weights. The result is cached."""
        if grid_index in self._trials:
            return self._trials[grid_index]
        decay, objective = _round_decay(self._get_decay(grid_index)), self._objective
        fold_weights, scores, costs = [], [], []
        for index, fold in enumerate(self._folds):
            self._hold_out_fold(fold)
            weights, error = self._random_weights, math.inf
            if initial_trial is not None:
                weights = initial_trial.fold_weights[index]
                error = initial_trial.fold_scores[index].squared_error
                if decay < initial_trial.decay:
                    weights = self._reinitialise_dead_units(weights)
            optimizer = SubsampledOptimizer(
                objective, weights, self._penalty_factors, decay, initial_trial is None
            )
            scores.append(self._fit_until_converged(optimizer, error))
            fold_weights.append(optimizer.weights)
            costs.append(optimizer.training_cost)
        self._trials[grid_index] = trial = Trial(decay, fold_weights, scores, float(np.mean(costs)))
        self._progress.callback.on_trial_end(decay, trial.score)
        return trial

    def _fit_until_converged(self, optimizer: SubsampledOptimizer, error: float) -> ValidationScore:
        """Run rounds from the validation `error`, which is infinite for random weights."""
        objective, resolution = self._objective, self._error_resolution
        is_cold_start, min_error = math.isinf(error), error
        while optimizer.is_warming_up and not objective.stop_signal:
            optimizer.run_round(self._progress.record_preliminary_step)
        for round_index in range(_MAX_TRIAL_ROUNDS):
            if round_index or not optimizer.step_count:
                optimizer.run_round(self._progress.record_preliminary_step)
            score = objective.call_on_workers(DataShard.compute_score, optimizer.weights)
            is_overfitted = is_cold_start and _is_overfitted(optimizer.training_cost, score)
            tolerance = _VALIDATION_TOLERANCE * (_OVERFIT_TOLERANCE_FACTOR if is_overfitted else 1)
            is_improving = score.squared_error < (1 - tolerance) * error - resolution
            error, decrease = score.squared_error, abs(optimizer.relative_decrease)
            has_error_increased = error > (1 + _MAX_ERROR_INCREASE) * min_error + 2 * resolution
            if not is_improving and (
                decrease < _TRAINING_TOLERANCE or has_error_increased or is_overfitted
            ):
                break
            if objective.stop_signal or decrease < compute_tolerance(objective.row_count) / 2:
                break
            min_error = min(min_error, error)
        return score

    def _hold_out_fold(self, fold: tuple[float, float]) -> None:
        if fold != self._current_fold:
            groups = self._groups.select_groups(max_key=fold[1]) if self._groups else None
            self._objective.call_on_workers(DataShard.hold_out_fold, fold, groups)
            self._current_fold = fold

    def _reinitialise_dead_units(self, weights: Floats) -> Floats:
        weights, sizes = weights.copy(), self._objective.sizes
        layers, random_layers = (
            split_layers(weights, sizes),
            split_layers(self._random_weights, sizes),
        )
        for index, next_layer in enumerate(layers[1:]):
            is_dead = np.abs(next_layer[:, 1:]).max(axis=0) < _DEAD_UNIT_WEIGHT
            layers[index][is_dead] = random_layers[index][is_dead]
        return weights

    def _get_decay(self, grid_index: float) -> float:
        decay = self.duplication_factor * estimate_default_decay(self._independent_row_count)
        return float(decay * _GRID_RATIO**grid_index)

    def _get_error(self, grid_index: int) -> float:
        """Return a trial's squared error, or NaN if that trial has not run."""
        trial = self._trials.get(grid_index)
        return trial.score.squared_error if trial else math.nan

    def _is_improvement(self, grid_index: int, reference_index: int, margin: float) -> bool:
        """Run a trial from the reference trial, and test for a relative improvement of `margin`."""
        resolution = self._error_resolution if margin < 0 else -self._error_resolution
        max_error = (1 - margin) * self._get_error(reference_index) + resolution
        if self._objective.stop_signal or abs(grid_index) > _MAX_GRID_INDEX or max_error <= 0:
            return False
        trial = self._run_trial(grid_index, self._trials[reference_index])
        return not self._objective.stop_signal and trial.score.squared_error < max_error

    def _is_flat_above(self, index: int) -> bool:
        return abs(self._get_error(index + 1) - self._get_error(index)) < _FLAT_ERROR_DIFFERENCE

    def _interpolate_minimum(self, index: int) -> float:
        """Return the vertex of the parabola through three errors, or the middle of a flat step."""
        if not {index - 1, index + 1} <= self._trials.keys():
            return index + 0.5 * (self._is_flat_above(index) - self._is_flat_above(index - 1))
        previous_error, error, next_error = map(self._get_error, (index - 1, index, index + 1))
        if (curvature := previous_error + next_error - 2 * error) <= 0:
            return index
        return index + float(np.clip((previous_error - next_error) / (2 * curvature), -0.5, 0.5))


def estimate_default_decay(row_count: float) -> float:
    """Return a weight decay that is near the optimum for most tables of `row_count` rows."""
    decay = min(row_count / _DECAY_ROW_DIVISOR, math.sqrt(row_count) / _DECAY_SQRT_DIVISOR)
    return _round_decay(min(decay, _MAX_DEFAULT_DECAY))


def _is_overfitted(training_cost: float, score: ValidationScore) -> bool:
    return training_cost < _OVERFIT_COST_RATIO * score.cost


def _round_decay(decay: float) -> float:
    return float(f"{decay:.2g}")
