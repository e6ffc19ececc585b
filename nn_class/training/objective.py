"""The cost over the rows of all workers. The root sends requests, and the others serve them."""

from collections.abc import Callable
from functools import cache
from itertools import chain, compress
from typing import Any, Concatenate, NamedTuple, Self

import numpy as np

from nn_class.activations import Activation
from nn_class.arrays import Floats, Integers
from nn_class.network import Network
from nn_class.parallel import Communicator, signals
from nn_class.parallel.partition import get_fixed_point_scale
from nn_class.training.backpropagation import CrossEntropyLoss
from nn_class.training.dataset import (
    BLOCK_SIZE,
    RowBlock,
    TrainingSet,
    gather_blocks,
    redistribute_blocks,
)
from nn_class.training.duplicates import DuplicateGroups, compute_fold_keys
from nn_class.validation import count_weights

# A row's importance is min(largest output error / _SATURATION_ERROR + _MIN_IMPORTANCE, 1).
_SATURATION_ERROR, _MIN_IMPORTANCE = 0.25, 0.01
# The size of a fixed table of uniform samples, and prime strides that select a block's range in it.
_UNIFORM_COUNT, _BLOCK_STRIDE, _SEED_STRIDE = 1 << 15, 7919, 12_007
MAX_VALIDATION_ROWS = 20_000
_GRADIENT_REQUEST, _CALL_REQUEST, _STOP_REQUEST = range(3)  # followed by the weights in a request


class SamplingStatistics(NamedTuple):
    """Statistics of the pool of rows from which an importance sample is drawn."""

    row_count: int
    mean_cost: float
    total_importance: float


class ValidationScore(NamedTuple):
    """Mean errors over `row_count` validation rows."""

    row_count: int
    cost: float
    squared_error: float  # Brier score, summed over the outputs
    threshold_error: float  # fraction of rows with an incorrect output at threshold 0.5
    argmax_error: float  # fraction with the wrong predicted class; threshold_error for sigmoid

    @classmethod
    def from_folds(cls, scores: list[Self]) -> Self:
        """Average `scores`, weighted by their row counts."""
        row_count = sum(score.row_count for score in scores)
        sums = sum(score.row_count * np.array(score[1:]) for score in scores)
        return cls(row_count, *np.divide(sums, max(row_count, 1)).tolist())


class DataShard:
    """One worker's rows. Methods are collective, and only the root's results are valid."""

    def __init__(self, dataset: TrainingSet, template: Network, comm: Communicator) -> None:
        self._comm, self._template, self._row_count = comm, template, dataset.row_count
        self.loss = CrossEntropyLoss(template.sizes, template.activation)
        self._blocks = self._pool = self.sample = dataset.blocks
        self._validation_blocks: list[RowBlock] = []
        self._importances: list[Floats] = []
        self._masked_rows: list[tuple[RowBlock, Integers]] = []

    def compute_cost(self, weights: Floats, use_float64: bool = False) -> float:
        """Return the mean cost of all rows at `weights`, in float32 unless `use_float64`."""
        loss = self.loss
        if use_float64:
            loss = CrossEntropyLoss(self._template.sizes, self._template.activation, np.float64)
        loss.set_weights(weights)
        costs = [[loss.compute_cost_and_errors(values)[0]] for _, values in self._blocks]
        return self._sum_over_blocks(costs, 1)[0] / self._row_count

    def gather_rows(self, row_count: int) -> Floats:
        """Return the values of about `row_count` rows, taken from all blocks."""
        fraction = row_count / self._row_count
        return gather_blocks([block.sample_range(fraction) for block in self._blocks], self._comm)

    def hold_out_fold(self, fold: tuple[float, float], groups: DuplicateGroups | None) -> None:
        """Move the rows whose fold keys under `groups` are in the range `fold` to validation."""
        self.restore_validation_rows()
        blocks = []
        for block in self._blocks:
            keys = compute_fold_keys(block, groups)
            (rows,) = np.nonzero((keys >= fold[0]) & (keys < fold[1]) & (block.row_weights > 0))
            blocks.append(RowBlock(block.block_id, block.values.take(rows, axis=1)))
            block.row_weights[rows] = 0
            self._masked_rows.append((block, rows))
        self._validation_blocks = redistribute_blocks(blocks, self._comm)

    def use_training_rows_for_validation(self) -> None:
        fraction = MAX_VALIDATION_ROWS / self._row_count
        samples = (block.sample_range(fraction) for block in self._blocks)
        blocks = [RowBlock(block_id, values[:, values[-1] > 0]) for block_id, values in samples]
        self._validation_blocks = redistribute_blocks(blocks, self._comm)

    def restore_validation_rows(self) -> None:
        """Include the held-out rows in training again."""
        while self._masked_rows:
            block, rows = self._masked_rows.pop()
            block.row_weights[rows] = 1

    def compute_score(self, weights: Floats) -> ValidationScore:
        """Evaluate `weights` on the validation rows."""
        self.loss.set_weights(weights)
        terms = []
        for _, values in self._validation_blocks:
            cost, errors = self.loss.compute_cost_and_errors(values)
            max_errors = np.abs(errors).max(axis=0)
            is_misclassified = is_over_threshold = max_errors >= 0.5
            if self._template.activation is Activation.SOFTMAX:
                is_misclassified = errors.max(axis=0) >= 1 - max_errors
            error_counts = map(np.count_nonzero, (is_over_threshold, is_misclassified))
            terms.append([len(max_errors), cost, np.vdot(errors, errors), *error_counts])
        row_count, *totals = self._sum_over_blocks(terms, 5)
        return ValidationScore(round(row_count), *(total / max(row_count, 1) for total in totals))

    def evaluate_pool(self, weights: Floats, fraction: float, seed: int) -> SamplingStatistics:
        """Select `fraction` of the rows by `seed`, and compute their importance at `weights`."""
        self._pool = self.sample = self._blocks
        if fraction < 1:
            blocks = [block.sample_range(fraction, seed) for block in self._blocks]
            self._pool = self.sample = redistribute_blocks(blocks, self._comm)
        self.loss.set_weights(weights)
        self._importances, terms = [], []
        for _, values in self._pool:
            cost, errors = self.loss.compute_cost_and_errors(values)
            scaled_errors = np.maximum.reduce(np.abs(errors, errors)) / _SATURATION_ERROR
            self._importances.append(np.minimum(scaled_errors + _MIN_IMPORTANCE * values[-1], 1))
            terms.append([values[-1].sum(), cost, self._importances[-1].sum()])
        row_count, cost, total_importance = self._sum_over_blocks(terms, 3)
        return SamplingStatistics(round(row_count), cost / max(row_count, 1), total_importance)

    def draw_sample(self, factor: float, seed: int) -> None:
        """Draw rows by `seed` with probability `factor` * importance, and weight them inversely."""
        blocks = []
        for (block_id, values), importance in zip(self._pool, self._importances, strict=True):
            probabilities = np.minimum(importance * factor, 1)
            start = (block_id * _BLOCK_STRIDE + seed * _SEED_STRIDE) % (_UNIFORM_COUNT - BLOCK_SIZE)
            uniform_samples = _get_uniform_samples()[start : start + len(probabilities)]
            (rows,) = np.nonzero(uniform_samples < probabilities)
            blocks.append(RowBlock(block_id, values.take(rows, axis=1)))
            blocks[-1].row_weights[:] = 1 / probabilities[rows]
        self._pool, self._importances = [], []
        self.sample = redistribute_blocks(blocks, self._comm)

    def gather_subsample(self, step: int) -> Floats:
        """Return the values of every `step`-th row of the sample."""
        blocks = [RowBlock(i, rows[:, -i * BLOCK_SIZE % step :: step]) for i, rows in self.sample]
        return gather_blocks(blocks, self._comm)

    def _sum_over_blocks(self, terms: list[list[Any]], term_count: int) -> list[float]:
        """Sum all workers' `terms` in sorted order, so that rounding is independent of ranks."""
        table = np.array(list(chain(*self._comm.allgather(terms))), np.float64)
        return list(map(float, np.sort(table.reshape(-1, term_count), axis=0).sum(axis=0)))


@cache
def _get_uniform_samples() -> Floats:
    return np.random.default_rng(0).random(_UNIFORM_COUNT, np.float32)


class Objective:
    """The root's interface to the `DataShard` of every worker."""

    def __init__(self, dataset: TrainingSet, template: Network, comm: Communicator) -> None:
        self.sizes, self.activation, self._comm = template.sizes, template.activation, comm
        self.row_count = dataset.row_count
        self.class_frequencies = dataset.class_counts / dataset.row_count
        self.stop_signal = 0  # the first signal that any worker received
        self.round_count = 0  # over all optimizers; it seeds their samples
        self._shard = DataShard(dataset, template, comm)
        self._fixed_point_scale = get_fixed_point_scale(dataset.row_count)
        self._request = np.zeros(1 + count_weights(template.sizes))

    def run_as_root[T](self, function: Callable[[], T]) -> T:
        """Run `function` on the root while the others serve requests. All return its result."""

        def run_and_stop_workers() -> T:
            try:
                return function()
            finally:
                self._send_request(_STOP_REQUEST)

        try:
            if not self._comm.is_root:
                self._serve_requests()
            return self._comm.run_on_root(run_and_stop_workers)
        finally:
            self._shard.restore_validation_rows()  # the caller may reuse the dataset

    def call_on_workers[**P, T](
        self, method: Callable[Concatenate[DataShard, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `method` with `args` and `kwargs` on every shard, and return the root's result."""
        self._send_request(_CALL_REQUEST)
        self._comm.broadcast((method, args, kwargs))
        return method(self._shard, *args, **kwargs)

    def __call__(self, weights: Floats) -> tuple[float, Floats]:
        """Return the unpenalised cost and its gradient at `weights`, summed over the sample."""
        self._request[1:] = weights
        sums = self._reduce_gradient(self._send_request(_GRADIENT_REQUEST))
        cost, *signal_counts = sums[len(weights) :].tolist()
        if not self.stop_signal:
            self.stop_signal = next(compress(signals.STOP_SIGNALS, signal_counts), 0)
        return cost / self._fixed_point_scale, sums[: len(weights)] / self._fixed_point_scale

    def _serve_requests(self) -> None:
        placeholder: Any = None
        while (request := self._comm.broadcast_array(self._request))[0] != _STOP_REQUEST:
            if request[0] == _GRADIENT_REQUEST:
                self._reduce_gradient(request)
            else:
                method, args, kwargs = self._comm.broadcast(placeholder)
                method(self._shard, *args, **kwargs)

    def _send_request(self, request_type: int) -> Floats:
        self._request[0] = request_type
        return self._comm.broadcast_array(self._request)

    def _reduce_gradient(self, request: Floats) -> Floats:
        self._shard.loss.set_weights(request[1:])
        sums = self._shard.loss.sum_gradient_and_cost(self._shard.sample, self._fixed_point_scale)
        is_pending = [signals.get_pending_signal() == signal for signal in signals.STOP_SIGNALS]
        return self._comm.reduce_sum(np.concatenate([sums, is_pending]))
