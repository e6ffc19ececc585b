"""The k-nearest-neighbour search. Rows are atoms in grid order, which preserves locality."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from nn_class.arrays import Booleans, Floats, Integers
from nn_class.geometry.cell import Lattice
from nn_class.geometry.frame import Frame
from nn_class.geometry.grid import (
    ATOMS_PER_CHUNK,
    COINCIDENCE_TOLERANCE,
    LARGE_FRAME_ATOM_COUNT,
    CandidateBlock,
    ColumnGrid,
    compute_pair_vectors,
    make_coincidence_error,
)
from nn_class.geometry.pairs import pairs_within
from nn_class.parallel import SERIAL, Communicator, signals
from nn_class.parallel.partition import get_local_range, map_partitioned

ATOMS_PER_BLOCK = 1008  # a power of two would cause cache set conflicts between array rows
_BLOCKS_PER_CHUNK = ATOMS_PER_CHUNK // ATOMS_PER_BLOCK
_ATOMS_PER_BATCH = 8000  # for the brute-force estimate of the search radius
_MAX_COINCIDENCE_DISTANCE = 0.01  # in Å, nm or sigma; bounds the tolerance in dilute frames
_ISOLATION_FACTOR = 2.0  # relative to the median distance to the k-th neighbour


class NearestNeighbours(NamedTuple):
    """The k nearest neighbours of each atom, by increasing distance.

    An atom is isolated if its k-th neighbour is beyond `_ISOLATION_FACTOR` times the median.
    """

    atom_indices: Integers  # (rows,)
    neighbours: Integers  # (k, rows), as row indices
    vectors: Floats  # (3, k, rows), float32, in units of length_scale
    is_isolated: Booleans  # (rows,); the neighbours and vectors of these rows are undefined
    length_scale: float = 1.0  # in the frame's unit; keeps the vectors within float32 range


class _BlockResult(NamedTuple):
    """The neighbours of one block of rows, in compact form."""

    slots: Integers  # (k, rows), in the initial grid
    patches: list[tuple[Integers, Integers, Floats]]  # offsets, neighbours, vectors from retries


def find_nearest_neighbours(frame: Frame, neighbour_count: int) -> NearestNeighbours:
    """Return the `neighbour_count` nearest neighbours of all atoms in `frame`."""
    search, shape = NearestNeighbourSearch(frame, neighbour_count), (neighbour_count, 0)
    empty_block = np.zeros(shape, np.int32), np.zeros((3, *shape), np.float32)
    fields = zip(empty_block, *map(search.pop_block, search.local_blocks), strict=True)
    neighbours, vectors = (np.concatenate(arrays, axis=-1) for arrays in fields)
    indices, length_scale = search.atom_indices.astype(int), search.length_scale
    return NearestNeighbours(indices, neighbours, vectors, search.is_isolated, length_scale)


class NearestNeighbourSearch:
    """A search that is distributed over `comm`, and whose results are read in blocks of rows.

    It starts with a small radius, and retries with larger ones for atoms with too few neighbours.

    Attributes:
        atom_indices, is_isolated, length_scale: As in `NearestNeighbours`.
        kth_distances: (rows,), the distance to the k-th neighbour. May be infinite if isolated.
        local_blocks: The indices of this worker's blocks.
    """

    def __init__(self, frame: Frame, neighbour_count: int, comm: Communicator = SERIAL) -> None:
        self._frame, self._neighbour_count, self._comm = frame, neighbour_count, comm
        atom_count = len(frame)
        chunks = get_local_range(-(-atom_count // ATOMS_PER_CHUNK), comm)
        blocks = range(-(-atom_count // ATOMS_PER_BLOCK))[: chunks.stop * _BLOCKS_PER_CHUNK]
        self.local_blocks = blocks[chunks.start * _BLOCKS_PER_CHUNK :]
        self.kth_distances = np.full(atom_count, np.inf)
        self._results: dict[int, _BlockResult] = {}
        if atom_count > neighbour_count or (atom_count and frame.periodic.any()):
            self._search_chunks(chunks)
            return
        # All atoms are isolated. The pair search only checks for coincident atoms.
        pairs_within(frame, float(np.ptp(frame.positions)) + 1 if atom_count else 1)
        identity_order: Integers = np.arange(atom_count)
        self.atom_indices = self._slot_of_row = self._row_of_slot = identity_order
        self._points, self.length_scale = frame.positions.T, 1.0
        self.is_isolated = np.ones(atom_count, bool)
        slots = np.tile(np.arange(atom_count, dtype=np.int32), (neighbour_count, 1))
        self._results = {
            i: _BlockResult(slots[:, get_block_slice(i)], []) for i in self.local_blocks
        }

    def find_block_dependencies(self) -> list[list[int]]:
        """Return, for every block, the blocks that contain its atoms or their neighbours."""
        block_of_slot, dependencies = self._row_of_slot // ATOMS_PER_BLOCK, []
        for block_index in self.local_blocks:
            slots, patches = self._results[block_index]
            is_required = np.zeros(len(self._frame) // ATOMS_PER_BLOCK + 1, bool)
            is_required[block_of_slot.take(slots)] = is_required[block_index] = True
            for _, neighbours, _ in patches:
                is_required[neighbours // ATOMS_PER_BLOCK] = True
            dependencies.append(np.flatnonzero(is_required).tolist())
        return [*blocks for blocks in self._comm.allgather(dependencies)]

    def fetch_halo_blocks(self, block_indices: Collection[int]) -> None:
        """Fetch the results for `block_indices` from the workers that hold them. Collective."""
        missing_blocks = set(block_indices) - self._results.keys()
        outgoing_blocks = set().union(*self._comm.allgather(missing_blocks)) & self._results.keys()
        for results in self._comm.allgather({i: self._results[i] for i in outgoing_blocks}):
            self._results |= {i: results[i] for i in missing_blocks & results.keys()}

    def pop_block(self, block_index: int) -> tuple[Integers, Floats]:
        """Remove block `block_index`, and return its `NearestNeighbours.neighbours` and vectors."""
        slots, patches = self._results.pop(block_index)
        rows, slots = get_block_slice(block_index), slots.astype(np.intp)
        neighbours = self._row_of_slot.take(slots)
        vectors = compute_pair_vectors(self._points, self._slot_of_row[None, rows], slots)
        vectors = np.divide(vectors, self.length_scale, np.empty(vectors.shape, np.float32))
        for offsets, patch_neighbours, patch_vectors in patches:
            neighbours[:, offsets], vectors[:, :, offsets] = patch_neighbours, patch_vectors
        vectors[:, :, self.is_isolated[rows]] = 1
        return neighbours, vectors

    def _search_chunks(self, chunks: range) -> None:
        """Search with increasing radii until every atom has k neighbours or is isolated."""
        frame, comm = self._frame, self._comm
        grid = _build_initial_grid(frame, self._neighbour_count, comm)
        self._points, self.length_scale = grid.points, grid.radius
        self._slot_of_row = grid.primary_slots
        self.atom_indices = grid.atom_indices[grid.primary_slots]
        row_of_atom = np.empty(len(frame), np.int32)
        row_of_atom[self.atom_indices] = np.arange(len(frame), dtype=np.int32)
        self._row_of_slot = row_of_atom[grid.atom_indices]
        with comm.synchronize_errors():
            for chunk_index in chunks:
                self._search_chunk(chunk_index, grid)
        local_rows = slice(chunks.start * ATOMS_PER_CHUNK, chunks.stop * ATOMS_PER_CHUNK)
        median_index = (len(frame) - 1) // 2
        while True:
            self.kth_distances = np.concatenate(comm.allgather(self.kth_distances[local_rows]))
            median = float(np.partition(self.kth_distances, median_index)[median_index])
            max_radius = _ISOLATION_FACTOR * median
            if grid.ring_count * grid.radius > max_radius or np.isfinite(self.kth_distances).all():
                break
            grid = ColumnGrid(frame, min(1.4 * grid.ring_count * grid.radius, 1.001 * max_radius))
            row_of_slot, slot_of_row = row_of_atom[grid.atom_indices], np.empty(len(frame), np.intp)
            slot_of_row[row_of_slot[grid.primary_slots]] = grid.primary_slots
            with comm.synchronize_errors():
                for chunk_index in chunks:
                    self._retry_chunk(chunk_index, grid, slot_of_row, row_of_slot)
        self.is_isolated = self.kth_distances > max_radius

    def _search_chunk(self, chunk_index: int, grid: ColumnGrid) -> None:
        signals.raise_if_interrupted()
        rows = slice(chunk_index * ATOMS_PER_CHUNK, (chunk_index + 1) * ATOMS_PER_CHUNK)
        slots, self.kth_distances[rows] = self._query_grid(grid, grid.primary_slots[rows], 1)
        for start in range(0, slots.shape[1], ATOMS_PER_BLOCK):
            block_slots = slots[:, start : start + ATOMS_PER_BLOCK].copy()
            self._results[(rows.start + start) // ATOMS_PER_BLOCK] = _BlockResult(block_slots, [])
        if grid.ring_count > 1:
            self._retry_chunk(chunk_index, grid, grid.primary_slots, self._row_of_slot)

    def _retry_chunk(
        self, chunk_index: int, grid: ColumnGrid, slot_of_row: Integers, row_of_slot: Integers
    ) -> None:
        """Search all rings of `grid` for the atoms that still have fewer than k neighbours."""
        signals.raise_if_interrupted()
        start = chunk_index * ATOMS_PER_CHUNK
        rows = start + np.flatnonzero(np.isinf(self.kth_distances[start : start + ATOMS_PER_CHUNK]))
        if not len(rows):
            return
        rows = rows[slot_of_row[rows].argsort()]
        slots, self.kth_distances[rows] = self._query_grid(grid, slot_of_row[rows], grid.ring_count)
        block_indices = np.where(np.isfinite(self.kth_distances[rows]), rows // ATOMS_PER_BLOCK, -1)
        for block_index in set(block_indices.tolist()) - {-1}:
            mask = block_indices == block_index
            centres = slot_of_row[None, rows[mask]]
            vectors = compute_pair_vectors(grid.points, centres, slots[:, mask])
            vectors = (vectors / self.length_scale).astype(np.float32)
            patch = rows[mask] % ATOMS_PER_BLOCK, row_of_slot.take(slots[:, mask]), vectors
            self._results[block_index].patches.append(patch)

    def _query_grid(
        self, grid: ColumnGrid, centres: Integers, ring_count: int
    ) -> tuple[Integers, Floats]:
        """Return the neighbour slots (k, centres) and the distances to the k-th neighbours.

        A centre with fewer than k neighbours gets its own slot and an infinite distance.
        """
        radius, k = ring_count * grid.radius, self._neighbour_count
        slots, squares = np.empty((len(centres), k), np.int32).T, np.empty((2, len(centres)))
        for block in grid.iter_candidate_blocks(centres, ring_count):
            indices = centres.searchsorted(block.centre_slots)
            slots.T[indices], squares[:, indices] = _select_nearest_candidates(block, k, radius)
        kth_distances = radius * np.sqrt(squares[1])
        indices = np.flatnonzero(squares[0] < 1e-3)  # recompute these, as squares are quantised
        vectors = compute_pair_vectors(grid.points, centres[indices], slots[0, indices])
        tolerances = COINCIDENCE_TOLERANCE * kth_distances[indices]
        tolerances = np.minimum(tolerances, _MAX_COINCIDENCE_DISTANCE)
        if len(indices := indices[np.linalg.norm(vectors, axis=0) <= tolerances]):
            atom_indices = grid.atom_indices[[centres[indices[0]], slots[0, indices[0]]]]
            raise make_coincidence_error(self._frame, *atom_indices)
        is_incomplete = squares[1] >= 1
        slots[:, is_incomplete], kth_distances[is_incomplete] = centres[is_incomplete], np.inf
        return slots, kth_distances


def get_block_slice(block_index: int) -> slice:
    """Return the rows of block `block_index`."""
    return slice(block_index * ATOMS_PER_BLOCK, (block_index + 1) * ATOMS_PER_BLOCK)


def _select_nearest_candidates(
    block: CandidateBlock, k: int, radius: float
) -> tuple[Integers, Floats]:
    """Return the `k` nearest slots (centres, k), and (distance / radius)² of the 1st and k-th."""
    centre_count, width = block.squared_distances.shape
    # Sort integer keys that have the distance in the high bits and the candidate in the low bits.
    index_bits = width.bit_length()
    dtype = np.int32 if index_bits <= 9 else np.int64
    level_count = 1 << (8 * np.dtype(dtype).itemsize - 2 - index_bits)
    levels = np.multiply(block.squared_distances, level_count / radius**2, block.squared_distances)
    keys = np.minimum(levels, level_count, out=levels).astype(dtype)
    keys <<= index_bits
    keys |= np.arange(width, dtype=dtype)
    keys.sort(axis=1)
    keys = keys.take(np.arange(k), axis=1, mode="clip")
    squares = (keys.T[[0, -1]] >> index_bits) / level_count
    if width < k:
        squares[1] = 1
    return block.get_slots(np.arange(centre_count)[:, None], keys & (1 << index_bits) - 1), squares


def _build_initial_grid(frame: Frame, k: int, comm: Communicator) -> ColumnGrid:
    # In a large frame, a second ring avoids building another grid for a few atoms.
    ring_count = 2 if len(frame) >= LARGE_FRAME_ATOM_COUNT else 1
    grid = ColumnGrid(frame, _estimate_search_radius(frame, k, comm), ring_count)
    for _ in range(8):  # the estimate may have missed a droplet in a gas
        if not grid.has_dense_region():
            break
        grid = ColumnGrid(frame, grid.radius / 2, ring_count)
    return grid


def _estimate_search_radius(frame: Frame, k: int, comm: Communicator) -> float:
    """Return a radius within which most atoms have `k` neighbours. It only affects the speed."""
    atom_count, lattice = len(frame), Lattice(frame)
    lengths = np.sort(np.linalg.norm(lattice.vectors, axis=1))
    # The radii that contain k periodic images in one and two dimensions, and k atoms in three.
    estimates = [k / 2 * lengths[0]] if len(lengths) else []
    if len(lengths) >= 2:
        estimates.append((k * lengths[0] * lengths[1] / np.pi) ** 0.5)
    if len(lengths) == 3:
        atomic_volume = abs(np.linalg.det(lattice.vectors)) / atom_count
        estimates.append(1.12 * (k * atomic_volume / (4 / 3 * np.pi)) ** (1 / 3))
    if atom_count <= k:
        return float(min(estimates))
    sample_indices = (np.arange(1, 10) * 0.618034 % 1 * atom_count).astype(int)  # golden ratio
    centres = lattice.wrap_positions(frame.positions[sample_indices])

    def find_smallest_squares(start: int) -> Floats:
        points = lattice.wrap_positions(frame.positions[start : start + _ATOMS_PER_BATCH]).T.copy()
        squares = np.zeros((len(centres), max(points.shape[1], k + 1)))
        squares[:, points.shape[1] :] = np.inf
        for axis in range(3):
            squares[:, : points.shape[1]] += (points[axis] - centres[:, axis, None]) ** 2
        return np.partition(squares, k)[:, : k + 1].copy()

    batches = map_partitioned(find_smallest_squares, range(0, atom_count, _ATOMS_PER_BATCH), comm)
    kth_distances = np.sqrt(np.sort(np.hstack(batches))[:, k])
    if not kth_distances.all():
        vectors = lattice.wrap_positions(frame.positions) - centres[kth_distances.argmin()]
        raise make_coincidence_error(frame, *np.argsort((vectors**2).sum(axis=1))[:2])
    radius = 1.08 * float(np.sort(kth_distances)[4])  # from the median of the nine samples
    is_bulk = atom_count >= LARGE_FRAME_ATOM_COUNT and (lengths > 10 * radius).all()
    return radius if is_bulk else float(min([radius, *estimates]))  # bulk: images are negligible
