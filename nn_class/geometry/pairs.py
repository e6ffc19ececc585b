"""Fixed-radius neighbour lists: for one frame, and as a Verlet list for molecular dynamics."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from nn_class.arrays import Booleans, Floats, Integers
from nn_class.errors import UserError
from nn_class.geometry.cell import Lattice
from nn_class.geometry.frame import Frame
from nn_class.geometry.grid import (
    ATOMS_PER_CHUNK,
    COINCIDENCE_TOLERANCE,
    ColumnGrid,
    compute_pair_vectors,
    make_coincidence_error,
)
from nn_class.parallel import SERIAL, Communicator, signals
from nn_class.parallel.partition import get_local_range

_MAX_NEIGHBOURS = 20_000
_SKIN_FRACTION = 0.2  # relative to the cutoff
_PAIRS_PER_BLOCK = 24_000
_HALF_SPACE_NORMAL = np.array([1, 2**0.5, np.pi])  # irrational, so it separates v from -v


class Pairs(NamedTuple):
    """A full neighbour list: it has both (i, j) and (j, i), and an atom's pairs are contiguous.

    Attributes:
        i, j: (pairs,), atom indices. In a small cell, there is one pair per periodic image.
        vectors, distances: From i to j, (pairs, 3) and (pairs,), in the frame's length unit.
    """

    i: Integers
    j: Integers
    vectors: Floats
    distances: Floats


def pairs_within(frame: Frame, cutoff: float) -> Pairs:
    """Find all pairs of atoms that are closer than a cutoff, including periodic images.

    Args:
        frame: The atoms.
        cutoff: The radius, in the length unit of `frame`.

    Returns:
        The pairs, sorted by `i`. ``np.bincount(pairs.i)`` gives the coordination numbers.

    Raises:
        UserError: If `cutoff` is not positive or is too large, or if two atoms coincide.

    Example:
        >>> from nn_class.atoms import Frame
        >>> pairs_within(Frame([[0, 0, 0]], [[2, 0, 0], [0, 2, 0], [0, 0, 3]], True), 2.5).distances
        array([2., 2., 2., 2.])
    """
    empty_pairs = Pairs(np.zeros(0, int), np.zeros(0, int), np.zeros((0, 3)), np.zeros(0))
    fields = zip(empty_pairs, *iter_pair_blocks(frame, cutoff), strict=True)
    pairs = Pairs(*map(np.concatenate, fields))
    return filter_pairs(pairs, np.argsort(pairs.i, kind="stable"))


def filter_pairs(pairs: Pairs, selection: Booleans | Integers) -> Pairs:
    """Index every array of `pairs` with `selection`, a mask or an index array."""
    return Pairs._make(array[selection] for array in pairs)


def sum_pair_vectors(atom_count: int, i: Integers, j: Integers, vectors: Floats) -> Floats:
    """Sum vectors of pairs over their atoms, as for pair forces.

    Args:
        atom_count: Number of atoms in the frame.
        i, j: Atom indices, shape (pair_count,). Each vector is added to j and subtracted from i.
        vectors: Shape (3, pair_count).

    Returns:
        Shape (atom_count, 3).
    """
    sums = [np.bincount(j, row, atom_count) - np.bincount(i, row, atom_count) for row in vectors]
    return np.column_stack(sums)


def iter_pair_blocks(
    frame: Frame, cutoff: float, centre_mask: Booleans | None = None
) -> Iterator[Pairs]:
    """Yield the `iter_pair_chunks` blocks for `frame`, `cutoff` and `centre_mask`, serially."""
    for _, blocks in iter_pair_chunks(frame, cutoff, SERIAL, centre_mask):
        yield from blocks


def iter_pair_chunks(
    frame: Frame, cutoff: float, comm: Communicator, centre_mask: Booleans | None = None
) -> Iterator[tuple[Integers, Iterator[Pairs]]]:
    """Yield this worker's chunks of atom indices, each with its pairs in cache-sized blocks.

    Args:
        frame, cutoff: As for `pairs_within`.
        comm: The workers among which the chunks are partitioned.
        centre_mask: (atoms,), the atoms that may occur as `i`. By default, all.
    """
    if not 0 < cutoff < np.inf:
        raise UserError(f"cutoff must be positive and finite, got {cutoff}")
    if not len(frame):
        return
    grid = ColumnGrid(frame, cutoff)
    slots = grid.primary_slots
    if centre_mask is not None:
        slots = slots[centre_mask[grid.atom_indices[slots]]]
    for chunk_index in get_local_range(-(-len(slots) // ATOMS_PER_CHUNK), comm):
        signals.raise_if_interrupted()
        centres = slots[chunk_index * ATOMS_PER_CHUNK :][:ATOMS_PER_CHUNK]
        yield grid.atom_indices[centres], _query_pairs(frame, grid, centres)


def _query_pairs(frame: Frame, grid: ColumnGrid, centres: Integers) -> Iterator[Pairs]:
    for block in grid.iter_candidate_blocks(centres, ring_count=1):
        flat_indices = np.flatnonzero(block.squared_distances < grid.radius**2)
        if not len(flat_indices):
            continue
        width = block.squared_distances.shape[1]
        rows, distances = flat_indices // width, np.sqrt(block.squared_distances.take(flat_indices))
        i_slots = block.centre_slots.take(rows)
        j_slots = block.get_slots(rows, flat_indices - rows * width)
        i, j = (grid.atom_indices.take(slots).astype(np.intp) for slots in (i_slots, j_slots))
        if distances.min() <= COINCIDENCE_TOLERANCE * min(grid.radius / 2, float(distances.max())):
            raise make_coincidence_error(frame, i[distances.argmin()], j[distances.argmin()])
        if len(i) > _MAX_NEIGHBOURS * len(block.centre_slots):
            message = f"atoms have over {_MAX_NEIGHBOURS:,} neighbours within {grid.radius:g}"
            raise UserError(message, "Specify the cutoffs in the length unit of the positions.")
        yield Pairs(i, j, compute_pair_vectors(grid.points, i_slots, j_slots).T, distances)


class VerletList:
    """A half neighbour list of the pairs that contain at least one atom of this worker.

    It stores the pairs within the cutoff plus a skin, and is rebuilt when atoms may have crossed
    the skin (Verlet, Phys. Rev. 159, 98 (1967)). A rebuild changes `local_mask`, (atoms,), which
    selects this worker's atoms.
    """

    def __init__(self, cutoff: float, comm: Communicator, dtype: DTypeLike) -> None:
        self._cutoff, self._comm, self._dtype = cutoff, comm, np.dtype(dtype)
        self._list_radius = (1 + _SKIN_FRACTION) * cutoff
        self._reference_frame: Frame | None = None
        self._blocks: list[tuple[Integers, Floats]] = []
        self.local_mask: Booleans = np.zeros(0, bool)

    def iter_blocks(self, frame: Frame) -> Iterator[tuple[Integers, Floats, Floats]]:
        """Yield atom indices (2, pairs), vectors (3, pairs) and distances (pairs,) for `frame`."""
        motion = self._compute_motion(frame)
        if motion is None:
            with self._comm.synchronize_errors():
                self._rebuild_list(frame)
            motion = np.eye(3), np.zeros((3, len(frame)))
        deformation, displacements = (np.ascontiguousarray(array, self._dtype) for array in motion)
        for ij, reference_vectors in self._blocks:
            pair_displacements = displacements.take(ij, axis=1, mode="clip")
            vectors = pair_displacements[:, 1] - pair_displacements[:, 0]
            vectors += deformation @ reference_vectors
            squares = np.einsum("xp,xp->p", vectors, vectors)
            indices = np.flatnonzero(squares < self._cutoff**2)
            yield ij.take(indices, 1), vectors.take(indices, 1), np.sqrt(squares.take(indices))

    def _compute_motion(self, frame: Frame) -> tuple[Floats, Floats] | None:
        """Return the deformation and non-affine displacements (3, atoms), or None to rebuild."""
        reference = self._reference_frame
        if reference is None or len(reference) != len(frame):
            return None
        if (reference.periodic != frame.periodic).any():
            return None
        lattice, old_cell = Lattice(frame, reduce_basis=False), reference.cell[frame.periodic]
        deformation = np.eye(3) + np.linalg.pinv(old_cell) @ (lattice.vectors - old_cell)
        shifts = lattice.apply_minimum_image(frame.positions - reference.positions @ deformation)
        shifts = shifts.T - shifts.mean(axis=0)[:, None]
        max_pair_shift = np.sqrt(np.sort(np.einsum("xa,xa->a", shifts, shifts))[-2:]).sum()
        min_stretch = np.linalg.svd(deformation, compute_uv=False)[-1]
        is_stale = self._list_radius * min_stretch - max_pair_shift < self._cutoff
        return None if is_stale else (deformation.T, shifts)

    def _rebuild_list(self, frame: Frame) -> None:
        self._reference_frame, self.local_mask = None, np.zeros(len(frame), bool)
        # A slab decomposition along the longest axis keeps most pairs within one worker.
        coordinates = np.ascontiguousarray(frame.positions.T)
        order = np.argsort(coordinates[np.ptp(coordinates, axis=1).argmax()])
        self.local_mask[np.array_split(order, self._comm.size)[self._comm.rank]] = True
        ij, vectors = [np.zeros((2, 0), np.intp)], [np.zeros((3, 0), self._dtype)]
        for pairs in iter_pair_blocks(frame, self._list_radius, self.local_mask):
            is_kept = (pairs.i < pairs.j) | ~self.local_mask.take(pairs.j)
            self_images = np.flatnonzero(pairs.i == pairs.j)
            is_kept[self_images] = pairs.vectors[self_images] @ _HALF_SPACE_NORMAL > 0
            indices = np.flatnonzero(is_kept)
            ij.append(np.array([pairs.i.take(indices), pairs.j.take(indices)]))
            vectors.append(pairs.vectors.T.take(indices, axis=1).astype(self._dtype))
        block_count = 1 + sum(array.shape[1] for array in ij) // _PAIRS_PER_BLOCK
        splits = (np.array_split(np.hstack(arrays), block_count, 1) for arrays in (ij, vectors))
        self._blocks = [(block[0].copy(), block[1].copy()) for block in zip(*splits, strict=True)]
        positions = frame.positions.copy()  # the caller may update its arrays in place
        self._reference_frame = Frame(positions, frame.cell.copy(), frame.periodic.copy())
