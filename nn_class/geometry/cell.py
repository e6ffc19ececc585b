"""Periodic cells: basis reduction, the minimum image convention and periodic images."""

from itertools import permutations

import numpy as np

from nn_class.arrays import Floats, Integers
from nn_class.errors import UserError
from nn_class.geometry.frame import Frame

_ATOMS_PER_BATCH = 16_000  # a batch fits in the CPU cache
_MAX_EXTRA_IMAGES = 2_000_000  # in addition to 125 per atom


class Lattice:
    """The periodic cell `vectors` of a frame, (0 to 3, 3), and their pseudoinverse, `duals`."""

    def __init__(self, frame: Frame, reduce_basis: bool = True) -> None:
        vectors = frame.cell[frame.periodic]
        self.vectors = reduce_lattice_basis(vectors) if reduce_basis else vectors
        self.duals = np.linalg.pinv(self.vectors)

    def apply_minimum_image(self, displacements: Floats) -> Floats:
        """Return the minimum images of `displacements` (..., 3), exact to half the cell width."""
        vectors: Floats = displacements - np.rint(displacements @ self.duals) @ self.vectors
        return vectors

    def wrap_positions(self, positions: Floats) -> Floats:
        """Return `positions` (..., 3) wrapped into the cell."""
        wrapped_positions: Floats = positions - np.floor(positions @ self.duals) @ self.vectors
        return wrapped_positions


def reduce_lattice_basis(vectors: Floats) -> Floats:
    """Return a short, nearly orthogonal basis for the row `vectors`, by Lagrange reduction."""
    basis = np.array(vectors, float)
    has_changed = True
    while has_changed:
        has_changed = False
        for i, j in permutations(range(len(basis)), 2):
            projection = basis[i] @ basis[j] / (basis[j] @ basis[j])
            if abs(projection) > 0.501:
                basis[i] -= round(projection) * basis[j]
                has_changed = True
        if len(basis) == 3 and not has_changed:  # vectors at 120 degrees can be nearly coplanar
            i = int(np.argmax((basis**2).sum(axis=1)))
            signs = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
            candidates = basis[i] + signs @ np.delete(basis, i, axis=0)
            best_vector = candidates[(candidates**2).sum(axis=1).argmin()]
            if best_vector @ best_vector < 0.999 * basis[i] @ basis[i]:
                basis[i], has_changed = best_vector, True
    return basis


def add_periodic_images(frame: Frame, margin: float) -> tuple[Floats, Integers]:
    """Wrap the atoms of `frame` into the cell, and append their images within `margin` of it.

    Returns:
        The points, (points, 3), and the atom index of each point, (points,).
    """
    positions, atom_count, lattice = np.asarray(frame.positions, float), len(frame), Lattice(frame)
    atom_indices = np.arange(atom_count, dtype=np.int32)
    if not (len(lattice.vectors) and atom_count):
        return positions, atom_indices
    duals = lattice.duals.T
    margins = margin * np.linalg.norm(duals, axis=1)  # in fractional coordinates
    volume_ratio = np.prod(1 + 2 * margins)
    if atom_count * (volume_ratio - 125) > _MAX_EXTRA_IMAGES:
        message = f"the cell is too small for a neighbour search radius of {margin:.3g}"
        raise UserError(message, "Check the cell, its periodic boundaries and the length unit.")
    points = np.empty((int(atom_count * min(2, 1.01 * volume_ratio)), 3))  # resized if too small
    is_halo = np.empty(atom_count, bool)
    for start in range(0, atom_count, _ATOMS_PER_BATCH):
        batch = slice(start, min(start + _ATOMS_PER_BATCH, atom_count))
        fractions = duals @ positions[batch].T
        offsets = np.floor(fractions)
        translations: Floats = offsets.T @ lattice.vectors
        np.subtract(positions[batch], translations, out=points[batch])
        is_halo[batch] = (np.abs(fractions - offsets - 0.5) > 0.499 - margins[:, None]).any(axis=0)
    sources = np.flatnonzero(is_halo)
    halo_points, source_count = points.take(sources, axis=0).T.copy(), len(sources)
    for vector, dual, extent in zip(lattice.vectors, duals, margins, strict=True):
        max_shift = int(extent + 1.001)
        shifts = np.delete(np.arange(-max_shift, max_shift + 1), max_shift)
        is_in_margin = np.abs(dual @ halo_points - 0.5 + shifts[:, None]) < 0.5 + extent
        shift_indices, point_indices = np.nonzero(is_in_margin)
        images = halo_points.take(point_indices, axis=1) + vector[:, None] * shifts[shift_indices]
        halo_points = np.concatenate([halo_points, images], axis=1)
        sources = np.concatenate([sources, sources[point_indices]])
    size = atom_count + len(sources) - source_count
    points = points[:size] if size <= len(points) else np.resize(points, (size, 3))
    points[atom_count:] = halo_points[:, source_count:].T
    return points, np.concatenate([atom_indices, sources[source_count:]], dtype=np.int32)
