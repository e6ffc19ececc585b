"""The entry point of training: selection of the weight decay, warm-up, and the final fit."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nn_class.activations import Activation
from nn_class.arrays import Floats
from nn_class.network import Network, round_to_file_precision
from nn_class.parallel import Communicator
from nn_class.parallel.threads import limit_blas_threads
from nn_class.training import low_variance
from nn_class.training.callbacks import ProgressEstimator, TrainingCallback
from nn_class.training.cross_validation import CrossValidator, estimate_default_decay
from nn_class.training.dataset import TrainingSet
from nn_class.training.objective import DataShard, Objective, ValidationScore
from nn_class.training.optimizer import StopReason, SubsampledOptimizer, load_scipy
from nn_class.training.parametrisation import Parametrisation

DEFAULT_HIDDEN_NODES = (25, 25)
_TYPICAL_STEP_COUNT = 300  # including the trials; gives the initial time estimate
# Cross-validation needs rows to hold out, and would dominate the run time of a short fit.
_MIN_CROSS_VALIDATION_ROWS, _MIN_CROSS_VALIDATION_STEPS = 30, 500
_WARMUP_BUDGET_FRACTION, _MIN_WARMUP_STEPS = 0.25, 5
_MIN_FLOAT32_ROWS, _MIN_FLOAT32_COST = 10_000, 0.02  # for six significant digits in the mean cost
_MAX_BASELINE_COST_RATIO = 0.99


@dataclass(frozen=True)
class TrainingConfig:
    """Training options, with the defaults of `Classifier` and ``init``."""

    max_iterations: int = 2000
    steps_per_iteration: int = 25  # L-BFGS steps
    # d in the penalty d / (2 row_count) * sum(w^2). None selects it; 0 disables early stopping.
    weight_decay: float | None = None
    seed: int = 42  # for the initial weights


class ValidationEstimate(NamedTuple):
    """The best trial's validation score, and the number of rows per independent row."""

    score: ValidationScore
    duplication_factor: float


class TrainingResult(NamedTuple):
    """The final network, rounded to file precision, with its unpenalised cost over all rows."""

    network: Network
    cost: float
    step_count: int
    weight_decay: float
    stop_reason: StopReason
    stop_signal: int
    validation: ValidationEstimate | None  # None without cross-validation
    is_better_than_baseline: bool  # the baseline predicts the class frequencies
    ignored_inputs: list[int]  # zero-based indices of the removed low-variance columns


def create_network(
    dataset: TrainingSet, hidden_sizes: tuple[int, ...], activation: Activation
) -> Network:
    """Return an untrained network, whose weights are all zero.

    Args:
        dataset: Determines the numbers of inputs and outputs, and the input scaling.
        hidden_sizes, activation: The node count of each hidden layer, and the output activation.
    """
    statistics, output_count = dataset.input_statistics, len(dataset.class_counts)
    sizes = (len(statistics.mean), *hidden_sizes, output_count)
    layers = tuple(np.zeros((1 + fan_in, fan_out)) for fan_in, fan_out in pairwise(sizes))
    translation = round_to_file_precision(np.append(statistics.mean, np.zeros(output_count)))
    input_stretch = np.where(statistics.is_varying, 2 / statistics.value_range, 1)
    stretch = round_to_file_precision(np.append(input_stretch, np.ones(output_count)))
    return Network(layers, translation, stretch, activation)


def train_network(
    dataset: TrainingSet,
    initial_network: Network,
    config: TrainingConfig,
    comm: Communicator,
    callback: TrainingCallback | None = None,
) -> TrainingResult:
    """Train a network on the rows of all workers.

    Args:
        dataset: This worker's training rows.
        initial_network: The network to resume. One from `create_network` gets random weights.
        config: The step limit, weight decay and seed.
        comm: The workers, all of which must call this function.
        callback: Receives progress events on the root.

    Returns:
        The same result on every worker, independent of the worker count.
    """
    objective = Objective(dataset, initial_network, comm)
    parametrisation = Parametrisation(dataset.input_statistics, initial_network)
    if comm.is_root:
        load_scipy()  # SciPy has its own BLAS, which must be loaded before the limit is set
    with limit_blas_threads():
        return objective.run_as_root(
            lambda: _Trainer(objective, parametrisation, config, callback).fit_network()
        )


class _Trainer:
    """The stages of one fit, which run on the root."""

    def __init__(
        self,
        objective: Objective,
        parametrisation: Parametrisation,
        config: TrainingConfig,
        callback: TrainingCallback | None,
    ) -> None:
        self._objective, self._parametrisation = objective, parametrisation
        self._config, self._callback = config, callback or TrainingCallback()
        self._max_steps = config.max_iterations * config.steps_per_iteration
        self._progress = ProgressEstimator(
            self._callback, min(self._max_steps, _TYPICAL_STEP_COUNT)
        )
        self._is_untrained = not any(layer.any() for layer in parametrisation.template.layers)
        self._removable_inputs = []  # candidates, until `find_removable_inputs` has filtered them
        if self._is_untrained and config.weight_decay != 0:
            self._removable_inputs = low_variance.find_low_variance_inputs(
                parametrisation.input_statistics, objective.row_count
            )
        self._validation: ValidationEstimate | None = None
        self._is_better_than_baseline = False

    def fit_network(self) -> TrainingResult:
        objective = self._objective
        decay, weights = self._select_decay_and_weights()
        validation = self._validation
        is_cold_start = self._is_untrained and decay > 0 and validation is None
        removed_inputs = self._removable_inputs if validation else []
        projection = low_variance.make_input_projection(removed_inputs, objective.sizes)
        factors = self._parametrisation.compute_penalty_factors()
        optimizer = SubsampledOptimizer(
            objective, weights, factors, decay, is_cold_start, projection
        )
        self._run_warmup(optimizer)

        def report_step() -> None:
            self._progress.record_step(min_remaining_steps=1)
            if (
                optimizer.step_count
                and optimizer.step_count % self._config.steps_per_iteration == 0
            ):
                network = self._build_network(optimizer.weights, optimizer.step_count)
                self._callback.on_iteration_end(network, optimizer.compute_cost(), is_last=False)

        stop_reason = optimizer.run_until_stopped(self._max_steps, self._progress, report_step)
        network, ignored_inputs = self._build_final_network(optimizer.weights, optimizer.step_count)
        use_float64 = (
            objective.row_count < _MIN_FLOAT32_ROWS or optimizer.training_cost < _MIN_FLOAT32_COST
        )
        weights = self._parametrisation.to_weights(network)
        cost = objective.call_on_workers(DataShard.compute_cost, weights, use_float64)
        self._callback.on_iteration_end(network, cost, is_last=True)
        if validation is None:
            max_cost = _MAX_BASELINE_COST_RATIO * _compute_baseline_cost(objective)
            self._is_better_than_baseline = cost < max_cost
        return TrainingResult(
            network,
            cost,
            optimizer.step_count,
            decay,
            stop_reason,
            objective.stop_signal,
            validation,
            self._is_better_than_baseline,
            ignored_inputs,
        )

    def _select_decay_and_weights(self) -> tuple[float, Floats]:
        objective, parametrisation, config = self._objective, self._parametrisation, self._config
        if self._is_untrained:
            weights = parametrisation.make_random_weights(config.seed)
        else:
            weights = parametrisation.to_weights(parametrisation.template)
        if config.weight_decay is not None:
            return config.weight_decay, weights
        decay = estimate_default_decay(objective.row_count)
        has_min_rows = objective.row_count >= _MIN_CROSS_VALIDATION_ROWS
        if has_min_rows and self._max_steps >= _MIN_CROSS_VALIDATION_STEPS:
            # Trials start from random weights, since a resumed network was trained on all rows.
            validator = CrossValidator(objective, parametrisation, config.seed, self._progress)
            decay, trial, trial_weights = validator.select_decay()
            self._removable_inputs = low_variance.find_removable_inputs(
                self._removable_inputs, trial.fold_weights, objective.sizes, validator.compute_score
            )
            objective.call_on_workers(DataShard.restore_validation_rows)
            self._validation = ValidationEstimate(trial.score, validator.duplication_factor)
            self._is_better_than_baseline = validator.is_better_than_baseline(trial.score)
            weights = trial_weights if self._is_untrained else weights
        self._callback.on_decay_selected(decay, is_cross_validated=self._validation is not None)
        return decay, weights

    def _run_warmup(self, optimizer: SubsampledOptimizer) -> None:
        """Take the steps that need only small samples. They do not count as iterations."""
        row_budget = _WARMUP_BUDGET_FRACTION * self._max_steps * self._objective.row_count
        while optimizer.is_warming_up and not self._objective.stop_signal:
            max_steps = (row_budget - optimizer.evaluated_row_count) / optimizer.sample_size_limit
            if max_steps < _MIN_WARMUP_STEPS:
                break
            optimizer.run_round(self._progress.record_preliminary_step, int(max_steps))
        optimizer.step_count = 0

    def _build_network(self, weights: Floats, step_count: int) -> Network:
        iteration_count = max(1, math.ceil(step_count / self._config.steps_per_iteration))
        iteration_count += self._parametrisation.template.iterations
        return self._parametrisation.to_network(weights, iteration_count)

    def _build_final_network(self, weights: Floats, step_count: int) -> tuple[Network, list[int]]:
        """Return the rounded network without removable inputs, and the removed columns."""
        objective, inputs = self._objective, self._removable_inputs
        if inputs and self._validation is None:
            objective.call_on_workers(DataShard.use_training_rows_for_validation)
            inputs = low_variance.find_removable_inputs(
                inputs,
                [weights],
                objective.sizes,
                lambda fold_weights: objective.call_on_workers(
                    DataShard.compute_score, *fold_weights
                ),
            )
        projection = low_variance.make_input_projection(inputs, objective.sizes)
        network = self._build_network(projection(weights), step_count)
        columns = sorted(column for column, _ in inputs if column is not None)
        network.layers[0][1:][columns] = 0  # the projection leaves rounding errors
        return network.round_to_file_precision(), columns


def _compute_baseline_cost(objective: Objective) -> float:
    """Return the cost of predicting the class frequencies for every row."""
    frequencies = objective.class_frequencies.tolist()
    if objective.activation is Activation.SIGMOID:
        frequencies += [1 - frequency for frequency in frequencies]
    return -sum(frequency * math.log(frequency) for frequency in frequencies if frequency)
