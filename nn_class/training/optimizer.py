"""Preconditioned L-BFGS in rounds, each on a new importance sample of the rows."""

import math
from collections.abc import Callable
from enum import Enum

import numpy as np
lazy from scipy.optimize import minimize

from nn_class.arrays import Floats
from nn_class.training.backpropagation import CrossEntropyLoss
from nn_class.training.callbacks import ProgressEstimator
from nn_class.training.dataset import BLOCK_SIZE
from nn_class.training.objective import DataShard, Objective, SamplingStatistics
from nn_class.training.preconditioner import Preconditioner

STEPS_PER_ROUND = 25
_TYPICAL_STEP_COUNT = 3 * STEPS_PER_ROUND  # until convergence, for the time estimate
_HISTORY_SIZE = 8  # a longer L-BFGS history has little effect with a preconditioner
_FIRST_STEP_FRACTION = 0.3  # of the Newton step
# Warm-up rounds are short, since their small samples overfit quickly. Warm-up ends once the
# sample size is within _WARMUP_END_RATIO of the full size.
_WARMUP_STEPS_PER_ROUND, _SAMPLE_GROWTH_RATE, _WARMUP_END_RATIO = 12, 1.6, 1.3
_INITIAL_SAMPLE_SIZE = 2 * BLOCK_SIZE  # with fewer rows, the optimizer's overhead dominates
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 4 * BLOCK_SIZE, 250_000  # after warm-up
_MIN_ROWS_PER_WEIGHT = 0.5  # raises _MIN_SAMPLE_SIZE for large networks
_LARGE_TABLE_FRACTION = 1 / 8  # raises _MAX_SAMPLE_SIZE for tables of millions of rows
_MAX_SAMPLE_FRACTION = 0.7  # of the pool; a larger sample does not amortise its copy
# A warm-up pool's total importance, and the limit on its row count, relative to the sample size.
_POOL_IMPORTANCE_RATIO, _MAX_POOL_RATIO = 2.5, 10
_MAX_WARMUP_PENALTY = 6e-4  # decay / row count, up to which warm-up raises the penalty
_UNDERDETERMINED_STEP_FRACTION = 0.7  # shortens the update from fewer rows than weights
# The damping, relative to the cost, is higher for small samples, whose flat directions are noise.
_MIN_DAMPING, _DAMPING_ROW_COUNT, _DAMPING_COST_OFFSET = 3e-3, 10, 1e-6
_NEGLIGIBLE_COST = 0.03  # far below this cost, halving it changes few predictions
_MIN_TOLERANCE, _MAX_TOLERANCE = 0.002, 0.008  # for large and for small tables


class StopReason(Enum):
    """The reason why training ended."""

    MAX_ITERATIONS = "the iteration limit was reached"
    CONVERGED = "the cost has converged"
    NO_DECREASE = "no step lowers the cost any further"
    SIGNAL = "a stop signal was received"


def load_scipy() -> object:
    """Resolve the lazy import of SciPy, which is slow and needed only on the root."""
    return minimize


def compute_tolerance(row_count: float) -> float:
    """Return the relative sampling error of a cost over `row_count` rows, clipped."""
    return min(max(1 / math.sqrt(row_count), _MIN_TOLERANCE), _MAX_TOLERANCE)


class SubsampledOptimizer:
    """Minimises cost + decay / (2 row_count) * sum(penalty_factors * weights^2).

    A cold start begins with a warm-up on small samples. With `decay` 0, every step uses all rows.
    `projection` is an orthogonal projection that constrains the weights.
    """

    def __init__(
        self,
        objective: Objective,
        weights: Floats,
        penalty_factors: Floats,
        decay: float,
        is_cold_start: bool,
        projection: Callable[[Floats], Floats] = lambda weights: weights,
    ) -> None:
        self._objective, self._decay, self._projection = objective, decay, projection
        self.weights, self.step_count, self.evaluated_row_count = projection(weights), 0, 0.0
        self.relative_decrease = math.inf  # of the penalised cost in the last round, if measured
        self.training_cost = math.inf  # the unpenalised cost of the last pool
        self.is_warming_up = is_cold_start and objective.row_count > _MIN_SAMPLE_SIZE
        self.sample_size_limit = _INITIAL_SAMPLE_SIZE if self.is_warming_up else math.inf
        self._penalty = penalty_factors * (decay / objective.row_count)
        self._damping_factors = np.maximum(penalty_factors, 1)  # low-variance axes are often noise
        self._sample_size_factor, self._mean_importance, self._is_subsampled = 1, 1.0, False
        self._max_copied_rows = max(2 * _MAX_SAMPLE_SIZE, objective.row_count / 4)  # bounds memory
        self._loss = CrossEntropyLoss(objective.sizes, objective.activation)
        self._pool: SamplingStatistics | None = None  # None once the weights have changed

    def compute_cost(self) -> float:
        """Return the unpenalised mean cost of all rows at the current weights."""
        if self._pool is not None and self._pool.row_count == self._objective.row_count:
            return self._pool.mean_cost
        return self._objective.call_on_workers(DataShard.compute_cost, self.weights)

    def run_until_stopped(
        self, max_steps: int, progress: ProgressEstimator, on_step: Callable[[], None]
    ) -> StopReason:
        """Take up to `max_steps` steps, updating `progress`. See `run_round` for `on_step`."""
        tolerance = compute_tolerance(self._objective.row_count) if self._decay else 0
        end_step, round_count = self.step_count + max_steps, 0
        progress.remaining_steps = min(max_steps, _TYPICAL_STEP_COUNT) if tolerance else max_steps
        while True:
            start_weights, start_step, round_count = self.weights, self.step_count, round_count + 1
            self.run_round(on_step, end_step - start_step, end_step - start_step <= STEPS_PER_ROUND)
            decrease = self.relative_decrease
            if self._objective.stop_signal:
                return StopReason.SIGNAL
            if self.step_count == end_step:
                return StopReason.MAX_ITERATIONS
            if abs(decrease) < tolerance:
                if self._is_subsampled:  # averaging reduces the sampling noise
                    self.weights = (start_weights + self.weights) / 2
                return StopReason.CONVERGED
            if self.step_count == start_step or (not tolerance and decrease <= 0):
                return StopReason.NO_DECREASE
            if tolerance and math.isfinite(decrease):  # `decrease` scales as 1 / round_count^2
                round_ratio = math.sqrt(abs(decrease) / tolerance) - 1
                step_estimate = math.ceil((round_count + 1) * round_ratio) * STEPS_PER_ROUND
                progress.remaining_steps = min(end_step - self.step_count, step_estimate)

    def run_round(
        self, on_step: Callable[[], None], max_steps: int = STEPS_PER_ROUND, is_last: bool = False
    ) -> None:
        """Take L-BFGS steps on a new importance sample.

        Args:
            on_step: Called before each accepted step is applied, so never for the final weights.
            max_steps: The step limit of this round.
            is_last: Whether to skip the measurement of `relative_decrease`.
        """
        objective, start_weights, penalty = self._objective, self.weights, self._penalty
        objective.round_count += 1
        pool = self._pool or self._evaluate_pool()
        start_cost = self._compute_penalised_cost(pool)
        sample_size = self._draw_sample(pool)
        self._is_subsampled = sample_size < pool.row_count
        if self.is_warming_up:  # a smaller sample overfits more, so raise the penalty
            factor = math.sqrt(max(1, self._mean_importance * objective.row_count / sample_size))
            max_factor = _MAX_WARMUP_PENALTY * objective.row_count / self._decay
            penalty = penalty * max(1, min(factor, max_factor))
            max_steps = min(max_steps, _WARMUP_STEPS_PER_ROUND)
        end_step = self.step_count + min(max_steps, STEPS_PER_ROUND)

        def evaluate_objective(weights: Floats) -> tuple[float, Floats]:
            weights = self._projection(weights)
            cost, gradient = objective(weights)
            self.evaluated_row_count += sample_size
            penalty_gradient = penalty * weights
            cost = cost / pool.row_count + float(penalty_gradient @ weights) / 2
            return cost, self._projection(gradient / pool.row_count + penalty_gradient)

        def accept_step(weights: Floats) -> None:
            on_step()
            self.weights, self._pool = self._projection(weights), None
            self.step_count += 1
            if self.step_count >= end_step or objective.stop_signal:
                raise StopIteration

        preconditioner = self._build_preconditioner(sample_size, penalty)
        _run_lbfgs(evaluate_objective, self.weights, preconditioner, accept_step)
        if sample_size < min(len(start_weights), pool.row_count):
            update = _UNDERDETERMINED_STEP_FRACTION * (self.weights - start_weights)
            self.weights = start_weights + update
        self.sample_size_limit *= _SAMPLE_GROWTH_RATE
        self.relative_decrease, self._pool = math.inf, None
        if is_last or self.is_warming_up or objective.stop_signal:
            return
        if (end_pool := self._evaluate_pool()).row_count == pool.row_count:
            decrease = start_cost - self._compute_penalised_cost(end_pool)
            self.relative_decrease = decrease / (start_cost + _NEGLIGIBLE_COST)
            if decrease < 0 and self._is_subsampled:  # the sample was too small
                self._sample_size_factor *= 2

    def _evaluate_pool(self) -> SamplingStatistics:
        objective, row_count = self._objective, self._objective.row_count
        pool_ratio = min(_POOL_IMPORTANCE_RATIO / self._mean_importance, _MAX_POOL_RATIO)
        pool_size = self.sample_size_limit * pool_ratio
        fraction = (
            1 if pool_size > min(row_count / 2, self._max_copied_rows) else pool_size / row_count
        )
        self._pool = pool = objective.call_on_workers(
            DataShard.evaluate_pool, self.weights, fraction, objective.round_count
        )
        self.evaluated_row_count += pool.row_count / 2  # a forward pass only
        self.training_cost = pool.mean_cost
        self._mean_importance = pool.total_importance / pool.row_count
        return pool

    def _compute_penalised_cost(self, pool: SamplingStatistics) -> float:
        return pool.mean_cost + float(self._penalty @ self.weights**2) / 2

    def _draw_sample(self, pool: SamplingStatistics) -> float:
        """Draw the round's sample from `pool` on all workers, and return its approximate size."""
        objective, row_count = self._objective, self._objective.row_count
        size = max(_MIN_SAMPLE_SIZE, self._mean_importance * row_count)
        size = max(size, _MIN_ROWS_PER_WEIGHT * len(self.weights))
        size = min(size, max(_MAX_SAMPLE_SIZE, _LARGE_TABLE_FRACTION * row_count))
        size = min(self._sample_size_factor * size, row_count)
        self.is_warming_up = _WARMUP_END_RATIO * self.sample_size_limit < size
        if not self.is_warming_up:
            self.sample_size_limit = math.inf
        size = min(size, self.sample_size_limit)
        max_size = min(_MAX_SAMPLE_FRACTION * pool.row_count, self._max_copied_rows)
        if not self._decay or size > max_size:
            return pool.row_count
        factor = size / pool.total_importance
        objective.call_on_workers(DataShard.draw_sample, factor, objective.round_count)
        return size

    def _build_preconditioner(self, sample_size: float, penalty: Floats) -> Preconditioner:
        objective, step = self._objective, math.ceil(sample_size / BLOCK_SIZE)
        values = objective.call_on_workers(DataShard.gather_subsample, step)
        values[-1] /= max(values[-1].sum(), 1)
        rng = np.random.default_rng(objective.round_count)
        signs = rng.choice(np.array([-1, 1], "f4"), (objective.sizes[-1], values.shape[1]))
        self._loss.set_weights(self.weights)
        factors = self._loss.compute_fisher_factors(values, signs)
        damping = min(self.training_cost + _DAMPING_COST_OFFSET, 1)
        damping *= max(_MIN_DAMPING, _DAMPING_ROW_COUNT / sample_size)
        return Preconditioner(factors, penalty + damping * self._damping_factors, objective.sizes)


def _run_lbfgs(
    function: Callable[[Floats], tuple[float, Floats]],
    start_point: Floats,
    preconditioner: Preconditioner,
    callback: Callable[[Floats], None],
) -> None:
    """Minimise `function` until `callback` raises StopIteration or the line search fails."""
    start_value, start_gradient = function(start_point)
    start_gradient = preconditioner.transform_gradient(start_gradient)
    scale = _FIRST_STEP_FRACTION * float(np.linalg.norm(start_gradient))  # SciPy's first step is 1
    point = start_point

    def evaluate_variables(variables: Floats) -> tuple[float, Floats]:
        nonlocal point
        if not variables.any():
            return start_value, scale * start_gradient
        point = start_point + preconditioner.compute_update(scale * variables)
        value, gradient = function(point)
        return value, scale * preconditioner.transform_gradient(gradient)

    minimize(
        evaluate_variables,
        np.zeros(len(start_point)),
        jac=True,
        method="L-BFGS-B",
        callback=lambda _: callback(point),  # SciPy accepts the point that it evaluated last
        options={"maxcor": _HISTORY_SIZE, "ftol": 0, "gtol": 0},
    )
