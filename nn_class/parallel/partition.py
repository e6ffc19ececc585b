"""Division of work among workers, with results that are bit-identical for any worker count."""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

import numpy as np

from nn_class.arrays import Floats
from nn_class.parallel import Communicator, signals

_MESSAGE_COUNT = 16
_MIN_ATOMS_PER_WORKER = 15_000
_MAX_WORKERS_PER_FRAME = 16  # with more, communication costs more time than the workers save
_SERIAL_FRACTION = 0.12  # of the work on a frame, which every worker repeats
_BITS_PER_ROW = 10  # on average over its block, a row may add up to 2**10 to a fixed-point sum


def get_local_range(item_count: int, comm: Communicator) -> range:
    """Return this worker's contiguous range of `item_count` items divided among `comm`."""
    return range(item_count * comm.rank // comm.size, item_count * (comm.rank + 1) // comm.size)


def map_partitioned[T, R](
    function: Callable[[T], R], items: Sequence[T], comm: Communicator
) -> list[R]:
    """Apply `function` to `items`; all workers of `comm` get all results or the first error."""
    results = []
    with comm.synchronize_errors():
        for index in get_local_range(len(items), comm):
            signals.raise_if_interrupted()
            results.append(function(items[index]))
    return [result for _, result in sorted(allgather_items(results, comm), key=itemgetter(0))]


def allgather_items[T](local_items: list[T], comm: Communicator) -> Iterator[tuple[int, T]]:
    """Yield (rank, item) for all workers of `comm`, and empty `local_items` to free its memory."""
    max_length = max(comm.allgather(len(local_items)))
    batch_size = 1 + max_length // _MESSAGE_COUNT
    for _ in range(0, max_length, batch_size):
        batches = comm.allgather(local_items[:batch_size])
        del local_items[:batch_size]
        yield from ((rank, item) for rank, batch in enumerate(batches) for item in batch)


def select_workers_per_frame(atom_count: int, frame_count: int, worker_count: int) -> int:
    """Select between splitting frames and distributing whole frames, by Amdahl's law.

    Args:
        atom_count, frame_count: The size of one frame, and the number of frames.
        worker_count: The number of available workers.

    Returns:
        The number of workers that split each frame, or 0 to distribute whole frames.
    """
    group_size = min(worker_count, atom_count // _MIN_ATOMS_PER_WORKER, _MAX_WORKERS_PER_FRAME)
    if group_size < 2:
        return 0
    split_cost = frame_count * (_SERIAL_FRACTION + (1 - _SERIAL_FRACTION) / group_size)
    return group_size if split_cost < math.ceil(frame_count / worker_count) else 0


def get_fixed_point_scale(row_count: int) -> float:
    """Return the largest power-of-two scale at which sums over `row_count` rows are exact."""
    return float(2 ** (53 - _BITS_PER_ROW - row_count.bit_length()))


def sum_fixed_point(terms: Floats, scale: float) -> Floats:
    """Sum `terms` (blocks, values) over the blocks in units of 1 / `scale`, overwriting `terms`.

    Each term is rounded to an integer. Those below 2**53 add exactly in float64, in any order.
    """
    terms *= scale
    total: Floats = np.rint(terms, out=terms).sum(axis=0, dtype=np.float64)
    return total
