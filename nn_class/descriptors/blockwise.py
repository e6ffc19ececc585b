"""Descriptor sets built from nearest neighbours, block by block, and their traced gradient."""

from abc import abstractmethod
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple, cast, override

import numpy as np
from numpy.typing import DTypeLike
lazy from scipy.sparse import csc_array

from nn_class.arrays import Booleans, Floats, Integers
from nn_class.descriptors import base
from nn_class.descriptors.autodiff import Tape, TracedArray, get_value
from nn_class.descriptors.harmonics import GRADIENT_BLOCK_SIZE, make_block_slices
from nn_class.geometry import nearest
from nn_class.geometry.frame import Frame
from nn_class.geometry.nearest import ATOMS_PER_BLOCK, NearestNeighbourSearch
from nn_class.parallel import Communicator, signals
from nn_class.parallel.partition import get_local_range

_MAX_GATHER_SIZE = 100_000  # values gathered at once, so that they fit in the CPU cache

type StageGenerator = Generator[Floats, NeighbourValues, Floats]


class Bonds(NamedTuple):
    """The bonds from a block of atoms to their nearest neighbours, shortest first.

    Attributes:
        vectors: (3, neighbours, atoms), in an arbitrary unit of length. All are (1, 1, 1) for an
            isolated atom, whose descriptors are set to 0.
        is_unlike: (neighbours, atoms), whether the species differ. None if `positions_only`.
    """

    vectors: Floats
    is_unlike: Booleans | None


class NeighbourValues(NamedTuple):
    """Values received from the neighbours: ``values[indices]`` is (neighbours, atoms, columns)."""

    values: Floats
    indices: Integers

    def compute_mean(self, weights: Floats) -> Floats:
        """Return sum_j w_j values_j, (atoms, columns), for `weights` (nearest bonds, atoms)."""
        (bond_count, atom_count), column_count = weights.shape, self.values.shape[1]
        means = np.empty((atom_count, 1, column_count), self.values.dtype)
        indices = self.indices[:bond_count].T.astype(np.intp, order="C")
        weight_rows = np.ascontiguousarray(weights.T)[:, None]
        block_size = max(1, _MAX_GATHER_SIZE // (bond_count * column_count))
        for block in make_block_slices(atom_count, block_size):
            block_weights, block_means = weight_rows[block], means[block]
            neighbour_values = self.values.take(indices[block], 0)
            np.matmul(block_weights, neighbour_values, out=block_means)
        return means[:, 0]


class BlockwiseDescriptors(base.ChunkedDescriptors):
    """A set that sweeps through a frame, and stores only what its remaining blocks need."""

    dtype = np.float32
    neighbour_count: ClassVar[int]
    exchange_count: ClassVar[int]  # number of yields in `_compute_block`

    @abstractmethod
    def _compute_block(self, bonds: Bonds) -> StageGenerator:
        """Return the descriptors of one block, (atoms, columns), from a generator.

        ``received = yield values`` sends `values` (atoms, any columns) to the neighbours and
        receives theirs, which stay valid until the next yield. The arrays are traced for forces,
        so the generator must not assign to slices.
        """

    @override
    def _compute_chunks(
        self, frame: Frame, comm: Communicator
    ) -> Iterator[tuple[Integers, Floats]]:
        search = NearestNeighbourSearch(frame, self.neighbour_count, comm)
        dependencies = search.find_block_dependencies()
        # Each worker repeats the early stages of the halo blocks around its local blocks.
        schedule = _schedule_stages(search.local_blocks, dependencies, self.exchange_count)
        search.fetch_halo_blocks([block for block, _ in schedule])
        species = self._encode_species(frame, search.atom_indices)
        return self._run_stages(search, species, schedule, dependencies)

    def _encode_species(self, frame: Frame, atom_indices: Integers) -> Integers | None:
        if self.positions_only:
            return None
        labels = np.zeros(len(frame)) if frame.species is None else frame.species
        return np.asarray(np.unique(labels, return_inverse=True)[1][atom_indices])

    def _run_stages(
        self,
        search: NearestNeighbourSearch,
        species: Integers | None,
        schedule: list[tuple[int, int]],
        dependencies: list[list[int]],
    ) -> Iterator[tuple[Integers, Floats]]:
        last_reader = {(k, stage): block for block, stage in schedule for k in dependencies[block]}
        last_stage = dict(schedule)
        caches = [_BlockCache(len(dependencies)) for _ in range(self.exchange_count)]
        active_blocks: dict[int, tuple[StageGenerator, Integers]] = {}
        for block, stage in schedule:
            signals.raise_if_interrupted()
            rows = nearest.get_block_slice(block)
            if stage == 0:
                neighbours, vectors = search.pop_block(block)
                is_unlike = None if species is None else species[neighbours] != species[rows]
                active_blocks[block] = self._compute_block(Bonds(vectors, is_unlike)), neighbours
            generator, neighbours = active_blocks[block]
            if stage == last_stage[block]:
                del active_blocks[block]
            try:
                received_values: Any = caches[stage - 1].get_values(neighbours) if stage else None
                sent_values = generator.send(received_values)
                caches[stage].store_block(block, sent_values)
            except StopIteration as stop:
                values = np.asarray(stop.value, np.float32)
                values[search.is_isolated[rows]] = 0
                yield search.atom_indices[rows], values
            for dependency in dependencies[block]:
                if stage and last_reader[dependency, stage] == block:
                    caches[stage - 1].release_block(dependency)

    @override
    def _make_evaluator(self, comm: Communicator, dtype: DTypeLike) -> base.GradientEvaluator:
        return partial(self._trace_frame, comm, dtype)

    def _trace_frame(
        self, comm: Communicator, dtype: DTypeLike, frame: Frame
    ) -> tuple[Floats, base.BackwardFunction]:
        """Run `_compute_block` on a tape, with all of this worker's atoms as one block."""
        search = nearest.find_nearest_neighbours(frame, self.neighbour_count)
        local_range = get_local_range(len(frame), comm)
        rows, scale = slice(local_range.start, local_range.stop), search.length_scale
        neighbours, has_neighbours = search.neighbours[:, rows], ~search.is_isolated[rows]
        i, j = np.broadcast_arrays(search.atom_indices[rows], search.atom_indices[neighbours])
        vectors = _refine_vectors(frame, search.vectors[:, :, rows] * scale, i, j)
        vectors = np.where(has_neighbours, vectors, scale).astype(dtype)
        species = self._encode_species(frame, search.atom_indices)
        is_unlike = None if species is None else species[neighbours] != species[rows]
        leaf = Tape().record(vectors)
        generator = self._compute_block(Bonds(leaf / float(scale), is_unlike))
        received_values: Any = None
        try:
            while True:
                all_values = _trace_allgather(generator.send(received_values), comm, rows)
                received_values = _TracedNeighbourValues(all_values, neighbours)
        except StopIteration as stop:
            output = stop.value * has_neighbours[:, None]

        def backward(grad_output: Floats) -> base.Gradient:
            grad = leaf.tape.backward(output, grad_output.astype(dtype), leaf)[0] * has_neighbours
            flat_arrays = i.ravel(), j.ravel(), vectors.reshape(3, -1), grad.reshape(3, -1)
            return base.accumulate_bond_gradients(len(frame), *flat_arrays)

        return output.value, backward


def _schedule_stages(
    blocks: range, dependencies: list[list[int]], last_stage: int
) -> list[tuple[int, int]]:
    """Sort (block, stage) pairs topologically, each as late as possible."""
    schedule: dict[tuple[int, int], None] = {}

    def visit_stage(block: int, stage: int) -> None:
        if (block, stage) not in schedule:
            for dependency in dependencies[block] if stage else ():
                visit_stage(dependency, stage - 1)
            schedule[block, stage] = None

    for block in blocks:
        visit_stage(block, last_stage)
    return list(schedule)


class _BlockCache:
    """The values that blocks have sent in one exchange. Released storage is reused."""

    def __init__(self, block_count: int) -> None:
        self._values: Floats = np.empty((0, 0))
        self._shifts = np.zeros(block_count, np.intp)  # from a block's row indices to `_values`
        self._free_offsets: list[int] = []

    def store_block(self, block: int, values: Floats) -> None:
        if not self._free_offsets:
            old_values, size = self._values, len(self._values)
            added_row_count = min(
                len(self._shifts) * ATOMS_PER_BLOCK, max(size, 128 * ATOMS_PER_BLOCK)
            )
            self._values = np.empty((size + added_row_count, values.shape[1]), values.dtype)
            self._values[:size, : old_values.shape[1]] = old_values
            self._free_offsets = list(range(size, size + added_row_count, ATOMS_PER_BLOCK))[::-1]
        offset = self._free_offsets.pop()
        self._values[offset : offset + len(values)] = values
        self._shifts[block] = offset - block * ATOMS_PER_BLOCK

    def get_values(self, rows: Integers) -> NeighbourValues:
        return NeighbourValues(self._values, rows + self._shifts.take(rows // ATOMS_PER_BLOCK))

    def release_block(self, block: int) -> None:
        self._free_offsets.append(int(self._shifts[block]) + block * ATOMS_PER_BLOCK)


def _refine_vectors(frame: Frame, estimates: Floats, i: Integers, j: Integers) -> Floats:
    """Recompute in float64 the float32 `estimates` (3, neighbours, atoms), in the same images."""
    positions, cell = frame.positions.T, frame.cell[frame.periodic]
    differences = (positions.take(j, axis=1) - positions.take(i[:1], axis=1)).reshape(3, -1)
    images = np.rint(np.linalg.pinv(cell).T @ (estimates.reshape(3, -1) - differences))
    return np.reshape(differences + cell.T @ images, estimates.shape)


def _trace_allgather(local_values: Any, comm: Communicator, rows: slice) -> Any:
    def apply_vjp(grad: Floats) -> Floats:
        return comm.allreduce_sum(np.ascontiguousarray(grad))[rows]

    all_values = np.ascontiguousarray(np.concatenate(comm.allgather(local_values.value)))
    return local_values.tape.record(all_values, (local_values, apply_vjp))


class _TracedNeighbourValues(NeighbourValues):
    @override
    def compute_mean(self, weights: Floats) -> Any:
        table, w = cast(TracedArray, self.values), get_value(weights)
        indices = self.indices[: len(w)].T

        def propagate_to_table(grad: Floats) -> Floats:
            csc_data = w.T.ravel(), indices.ravel(), np.arange(0, indices.size + 1, len(w))
            return np.asarray(csc_array(csc_data, (len(table), len(indices))) @ grad)

        def propagate_to_weights(grad: Floats) -> Floats:
            grad = np.ascontiguousarray(grad)[:, :, None]
            blocks = make_block_slices(len(indices), GRADIENT_BLOCK_SIZE)
            products = [table.value.take(indices[block], 0) @ grad[block] for block in blocks]
            return np.concatenate(products)[:, :, 0].T

        mean = NeighbourValues(table.value, self.indices).compute_mean(w)
        return table.tape.record(mean, (table, propagate_to_table), (weights, propagate_to_weights))
