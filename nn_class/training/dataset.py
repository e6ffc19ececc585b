"""One worker's training rows, as whitened float32 blocks.

Blocks are defined by global row index, and sums over blocks are exact or in block order, so no
result depends on the worker count or on the layout of the input file.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from nn_class.arrays import Floats, Integers, allocate_aligned
from nn_class.errors import UserError
from nn_class.parallel import Communicator
from nn_class.parallel.partition import get_fixed_point_scale
from nn_class.parallel.threads import limit_blas_threads
from nn_class.training.outliers import MIN_CANDIDATE_DISTANCE, RobustScale, select_outliers
from nn_class.training.parametrisation import InputStatistics
from nn_class.validation import MAX_TRAINING_VALUE

BLOCK_SIZE = 1280  # rows; amortises Python's overhead, and fits in the CPU cache
GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples modulo 1 are uniform and aperiodic
_MAX_WHITENED_INPUTS = 512  # a larger correlation matrix does not amortise its cost
_ROBUST_SCALE_SAMPLE_SIZE, _CENTRE_SAMPLE_SIZE = 2000, 9  # rows of the table; rows of a block
_MAX_CONSTANT_RANGE = 1e-10  # relative to a column's magnitude; a smaller range is rounding noise


class RowBlock(NamedTuple):
    """Rows as the columns of a float32 array. `block_id` orders the blocks of all workers.

    `values` is (1 + inputs + outputs + 1, rows): ones for the biases, the inputs, the 0/1 labels,
    and the row weights, which are 0 for excluded rows.
    """

    block_id: int
    values: Floats

    @property
    def row_weights(self) -> Floats:
        return self.values[-1, :]

    def sample_range(self, fraction: float, seed: int = 0) -> RowBlock:
        """Return about `fraction` of the rows, as a range that depends on `block_id` and `seed`."""
        row_count = self.values.shape[1]
        length = min(row_count, int(fraction * row_count + self.block_id * 2**0.5 % 1))
        start = int((self.block_id + seed) * GOLDEN_RATIO % 1 * (row_count - length + 1))
        return RowBlock(self.block_id, self.values[:, start : start + length])


def gather_blocks(blocks: Sequence[RowBlock], comm: Communicator) -> Floats:
    """Concatenate the values of all workers' `blocks` in order, on the root of `comm` only."""
    blocks = _exchange_blocks([blocks if rank == 0 else [] for rank in range(comm.size)], comm)
    return np.concatenate([block.values for block in blocks] or [np.empty((0, 0))], axis=1)


def redistribute_blocks(blocks: Sequence[RowBlock], comm: Communicator) -> list[RowBlock]:
    """Repack all workers' `blocks` into full blocks, assigned round-robin to ranks of `comm`."""
    shapes = comm.allgather([(block_id, values.shape[1]) for block_id, values in blocks])
    block_ids, lengths = zip(*sorted(chain(*shapes)), strict=True)
    starts = dict(zip(block_ids, accumulate(lengths, initial=0), strict=False))
    send_buffers: list[list[RowBlock]] = [[] for _ in range(comm.size)]
    for block_id, values in blocks:
        start = starts[block_id]
        while values.shape[1]:
            length = BLOCK_SIZE - start % BLOCK_SIZE
            rank = start // BLOCK_SIZE % comm.size
            send_buffers[rank].append(RowBlock(start, values[:, :length]))
            start, values = start + length, values[:, length:]
    fragments = defaultdict(list)
    for start, values in _exchange_blocks(send_buffers, comm):
        fragments[start // BLOCK_SIZE].append(values)
    full_blocks = []
    for block_id in list(fragments):
        arrays = fragments.pop(block_id)  # frees the fragments as they are copied
        shape = (len(arrays[0]), sum(array.shape[1] for array in arrays))
        out = allocate_aligned(shape, np.float32)
        full_blocks.append(RowBlock(block_id, np.concatenate(arrays, 1, out)))
    return full_blocks


def _exchange_blocks(buffers: Sequence[Sequence[RowBlock]], comm: Communicator) -> list[RowBlock]:
    return sorted(chain(*comm.alltoall(buffers)), key=attrgetter("block_id"))


class TrainingSet(NamedTuple):
    """This worker's blocks, and global statistics that exclude the zero-based `outlier_rows`."""

    blocks: list[RowBlock]
    row_count: int
    input_statistics: InputStatistics
    class_counts: Integers
    outlier_rows: Integers

    @staticmethod
    def from_arrays(inputs: Floats, labels: Floats, comm: Communicator) -> TrainingSet:
        """Build this worker's part of a training set.

        Args:
            inputs, labels: Shapes (rows, inputs) and (rows, outputs). Labels are 0 or 1.
            comm: The workers, all of which pass the same arrays.
        """
        blocks = [
            _scale_block(i // BLOCK_SIZE, inputs[i : i + BLOCK_SIZE], labels[i : i + BLOCK_SIZE])
            for i in range(comm.rank * BLOCK_SIZE, len(inputs), comm.size * BLOCK_SIZE)
        ]
        return _build_training_set(blocks, comm)

    @staticmethod
    def from_chunks(chunks: Iterable[Floats], n_inputs: int, comm: Communicator) -> TrainingSet:
        """Build from `chunks` (rows, `n_inputs` + outputs), assigned round-robin on `comm`."""
        blocks: list[_ScaledBlock] = []
        pending_blocks: list[tuple[int, Floats]] = []

        def extract_full_blocks(carry: _Carry, chunk: Floats) -> _Carry:
            """Take full blocks up to this worker's quota, and pass the remaining rows on."""
            chunk_index, block_id, rows = carry
            rows = chunk if rows is None else np.concatenate([rows, chunk])
            blocks_per_chunk = (block_id + len(rows) / BLOCK_SIZE) / (chunk_index + 1)
            quota = math.ceil(blocks_per_chunk * (chunk_index // comm.size + 1))
            block_count = max(0, min(len(rows) // BLOCK_SIZE, quota - len(blocks)))
            pending_blocks.extend(enumerate(_split_rows(rows)[:block_count], block_id))
            return chunk_index + 1, block_id + block_count, rows[block_count * BLOCK_SIZE :]

        def scale_pending_blocks() -> None:
            for block_id, rows in pending_blocks:
                blocks.append(_scale_block(block_id, rows[:, :n_inputs], rows[:, n_inputs:]))
            pending_blocks.clear()

        def iter_chunks() -> Iterator[Floats]:
            for chunk in chunks:
                yield chunk
                scale_pending_blocks()  # outside the reducer, which blocks the other workers

        carry: _Carry = (0, 0, None)
        _, next_id, remainder = comm.reduce_in_order(iter_chunks(), extract_full_blocks, carry)
        scale_pending_blocks()
        block_counts = comm.allgather(len(blocks))
        for block in enumerate([] if remainder is None else _split_rows(remainder), next_id):
            rank = block_counts.index(min(block_counts))
            block_counts[rank] += 1
            if rank == comm.rank:
                pending_blocks.append(block)
        scale_pending_blocks()
        return _build_training_set(blocks, comm)


type _Carry = tuple[int, int, Floats | None]  # chunk index, next block ID, rows not yet in a block


class _ScaledBlock(NamedTuple):
    """A block of inputs (x - centre) / scale, and the extrema of x. Vectors are (inputs,)."""

    block: RowBlock
    centre: Floats
    scale: Floats
    minimum: Floats
    maximum: Floats

    def unscale_inputs(self, values: Floats) -> Floats:
        return values[1 : 1 + len(self.scale)] * self.scale[:, None] + self.centre[:, None]


class _BlockSummary(NamedTuple):
    counts: Floats  # (outputs + 1,): the row count of each class, then the total
    minimum: Floats
    maximum: Floats


def _split_rows(rows: Floats) -> list[Floats]:
    return [rows[start : start + BLOCK_SIZE] for start in range(0, len(rows), BLOCK_SIZE)]


def _scale_block(block_id: int, inputs: Floats, labels: Floats) -> _ScaledBlock:
    """Store rows relative to a median row, so that units and offsets lose no float32 precision."""
    columns = np.array(inputs.T, np.float64, order="C")
    minimum, maximum = columns.min(axis=1), columns.max(axis=1)
    sample = np.sort(columns[:, :: 1 + len(inputs) // _CENTRE_SAMPLE_SIZE])
    centre = sample[:, sample.shape[1] // 2]
    values = allocate_aligned((len(columns) + labels.shape[1] + 2, len(inputs)), np.float32)
    with np.errstate(over="ignore", invalid="ignore"):  # all ranks check the range later
        scale = np.maximum(maximum - minimum, 1 / MAX_TRAINING_VALUE)
        columns -= centre[:, None]
        columns *= 1 / scale[:, None]
        try:
            with np.errstate(under="raise"):
                values[1 : 1 + len(columns)] = columns
        except FloatingPointError:  # an outlier makes the other values underflow in float32
            values = np.empty(values.shape)
            values[1 : 1 + len(columns)] = columns
    values[0] = values[-1] = 1
    values[1 + len(columns) : -1] = labels.T
    return _ScaledBlock(RowBlock(block_id, values), centre, scale, minimum, maximum)


def _build_training_set(blocks: list[_ScaledBlock], comm: Communicator) -> TrainingSet:
    with limit_blas_threads():  # rounding must not depend on the caller's thread count
        summary = _summarise_blocks(blocks, comm)
        magnitudes = np.maximum(np.abs(summary.minimum), np.abs(summary.maximum))
        if not magnitudes.max() <= MAX_TRAINING_VALUE:
            message = f"input {magnitudes.argmax() + 1} exceeds {MAX_TRAINING_VALUE:g} in magnitude"
            raise UserError(message, "Rescale that input column.")
        outlier_rows = _exclude_outliers(blocks, summary, comm)
        if len(outlier_rows):
            summary = _summarise_blocks(blocks, comm)
        statistics = _compute_input_statistics(blocks, summary, comm)
        row_blocks = [_whiten_block(block, statistics) for block in blocks]
    counts = summary.counts.astype(np.int64)
    return TrainingSet(row_blocks, int(counts[-1]), statistics, counts[:-1], outlier_rows)


def _summarise_blocks(blocks: list[_ScaledBlock], comm: Communicator) -> _BlockSummary:
    summaries = [
        _BlockSummary(block.values[1 + len(scale) :] @ block.row_weights, minimum, maximum)
        for block, _, scale, minimum, maximum in blocks
    ]
    local_summary = [_merge_summaries(summaries)] if summaries else []
    return _merge_summaries(chain(*comm.allgather(local_summary)))


def _merge_summaries(summaries: Iterable[_BlockSummary]) -> _BlockSummary:
    counts, minima, maxima = zip(*summaries, strict=True)
    return _BlockSummary(
        np.sum(counts, 0, np.float64), np.min(minima, axis=0), np.max(maxima, axis=0)
    )


def _exclude_outliers(
    blocks: list[_ScaledBlock], summary: _BlockSummary, comm: Communicator
) -> Integers:
    """Give outliers zero weight and median inputs in `blocks`, and return their row indices."""
    row_count, samples, candidates = int(summary.counts[-1]), [], []
    for block in blocks:
        block_id, values = block.block.sample_range(_ROBUST_SCALE_SAMPLE_SIZE / row_count)
        samples.append(RowBlock(block_id, block.unscale_inputs(values)))
    columns = gather_blocks(samples, comm)
    scale = comm.run_on_root(lambda: RobustScale.from_sample(columns))
    for block in blocks:
        block_id, values = block.block
        extrema = np.column_stack([block.minimum, block.maximum])
        if scale.compute_distances(extrema).max() > MIN_CANDIDATE_DISTANCE:
            distances = scale.compute_distances(block.unscale_inputs(values))
            rows = np.flatnonzero(distances > MIN_CANDIDATE_DISTANCE)
            labels = values[1 + len(extrema) : -1, rows] > 0
            candidates.append((block_id * BLOCK_SIZE + rows, distances[rows], labels))
    if not (candidates := list(chain(*comm.allgather(candidates)))):
        return np.zeros(0, int)
    rows, distances, labels = (np.hstack(arrays) for arrays in zip(*candidates, strict=True))
    outlier_rows = np.sort(rows[select_outliers(distances, labels, row_count, summary.counts[:-1])])
    for index, block in enumerate(blocks):
        block_id, values = block.block
        start, end = np.searchsorted(outlier_rows, (block_id + np.arange(2)) * BLOCK_SIZE)
        if end > start:
            rows, columns = outlier_rows[start:end] % BLOCK_SIZE, block.unscale_inputs(values)
            columns[:, rows] = scale.median[:, None]
            blocks[index] = _scale_block(block_id, columns.T, values[1 + len(columns) : -1].T)
            blocks[index].block.row_weights[rows] = 0
    return outlier_rows


def _compute_input_statistics(
    blocks: list[_ScaledBlock], summary: _BlockSummary, comm: Communicator
) -> InputStatistics:
    counts, minimum, maximum = summary
    row_count, input_count, midrange = int(counts[-1]), len(minimum), (minimum + maximum) / 2
    noise_range = _MAX_CONSTANT_RANGE * np.maximum(np.abs(minimum), np.abs(maximum))
    is_varying = maximum - minimum > np.maximum(noise_range, 1 / MAX_TRAINING_VALUE)
    value_range = np.where(is_varying, maximum - minimum, 1)
    has_covariance = input_count <= _MAX_WHITENED_INPUTS
    fixed_point_scale = get_fixed_point_scale(row_count) * 2**10  # each row adds at most 1
    # The Gram matrix of 1 and (x - midrange) / value_range, or only its first row and diagonal.
    moments: Floats = np.zeros((1 + input_count if has_covariance else 2, 1 + input_count))
    for block, centre, scale, *_ in blocks:
        columns = block.values[: 1 + input_count].astype(np.float64)
        columns[1:] *= (scale / value_range)[:, None]
        columns[1:] += ((centre - midrange) / value_range)[:, None]
        if not block.row_weights.all():
            columns *= block.row_weights
        if has_covariance:
            products = columns @ columns.T
        else:
            products = np.array([columns.sum(axis=1), np.square(columns).sum(axis=1)])
        moments += np.rint(products * fixed_point_scale)
    moments = comm.reduce_sum(moments) / (fixed_point_scale * row_count)

    def decompose_moments() -> InputStatistics:
        offset = moments[0, 1:]
        mean = midrange + offset * value_range * is_varying
        if not has_covariance:  # treat the columns as uncorrelated
            std = np.sqrt((moments[1, 1:] - offset**2)[is_varying])
            return InputStatistics(mean, value_range, is_varying, std, np.ones(len(std)), None)
        covariance = (moments[1:, 1:] - np.outer(offset, offset))[np.ix_(is_varying, is_varying)]
        std = np.sqrt(np.diag(covariance))
        variances, axes = np.linalg.eigh(covariance / np.outer(std, std))
        return InputStatistics(mean, value_range, is_varying, std, np.maximum(variances, 0), axes)

    return comm.run_on_root(decompose_moments)


def _whiten_block(block: _ScaledBlock, statistics: InputStatistics) -> RowBlock:
    """Whiten the inputs of `block` in place, and convert it to float32 if it is float64."""
    (block_id, values), is_varying = block.block, statistics.is_varying
    inputs = values[1 : 1 + len(is_varying)]
    scale = (block.scale / statistics.value_range)[is_varying]
    shift = ((block.centre - statistics.mean) / statistics.value_range)[is_varying]
    if statistics.axes is None:
        centred_inputs = inputs[is_varying] * scale[:, None] + shift[:, None]
        inputs[is_varying], inputs[~is_varying] = statistics.whiten_inputs(centred_inputs), 0
    else:  # shift, scale and rotate in one matrix product
        matrix = np.zeros((len(inputs), 1 + len(inputs)))
        matrix[is_varying, 0] = statistics.whitening_matrix @ shift
        matrix[:, 1:][np.ix_(is_varying, is_varying)] = statistics.whitening_matrix * scale
        inputs[:] = matrix.astype(values.dtype) @ values[: 1 + len(inputs)]
    return RowBlock(block_id, values.astype(np.float32, copy=False))
