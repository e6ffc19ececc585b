"""Geometry of molecules: unwrapping, distance to a surface, and random augmentation of frames."""

from dataclasses import replace
from itertools import product

import numpy as np
lazy from scipy.spatial import KDTree
lazy from scipy.spatial.transform import Rotation

from nn_class.arrays import Booleans, Floats, Integers
from nn_class.geometry.cell import Lattice
from nn_class.geometry.frame import Frame
lazy from nn_class.geometry.displacement import make_supercell, sample_strain

_MIN_MOLECULE_COUNT = 200  # a cell with fewer molecules is replicated
# Standard deviations per axis at amplitude 1, which corresponds to about the melting point:
_TRANSLATION_STD, _LIBRATION_STD = 0.04, 0.05  # of the centre, and of atoms about it, in spacings
_MAX_ROTATION_STD, _STRAIN_STD = 0.25, 0.012  # radians; dimensionless
_THERMAL_EXPANSION = 0.025  # linear, at amplitude 1
_RADIUS_RANGE = 2, 3  # of a grain or droplet, in spacings
_CONCENTRATION_RANGE = 0.03, 0.7  # fraction of a liquid's molecules kept in a solution


def unwrap_molecules(frame: Frame, atoms: Integers) -> Floats:
    """Return unwrapped positions (molecules, size, 3) of `atoms` (molecules, size) in `frame`.

    A molecule may be longer than the cell, but its bonds must be shorter than half of the cell.
    """
    lattice, positions = Lattice(frame), frame.positions[atoms]
    offsets = lattice.apply_minimum_image(positions - positions[:, :1])
    # If the atoms span less than half a cell, any other image implies a bond above half a cell.
    is_extended = (np.ptp(offsets @ lattice.duals, axis=1) >= 0.5).any(axis=1)
    if is_extended.any():
        offsets[is_extended] = _unwrap_along_tree(offsets[is_extended], lattice)
    return positions[:, :1] + offsets


def _unwrap_along_tree(points: Floats, lattice: Lattice) -> Floats:
    """Unwrap each molecule along its minimum spanning tree, with Prim's algorithm."""
    rows, last_atoms = np.arange(len(points)), np.zeros(len(points), int)
    costs = np.full(points.shape[:2], np.inf)  # squared distance from a pending atom to the tree
    is_pending = np.ones(points.shape[:2], bool)
    for _ in range(points.shape[1] - 1):
        is_pending[rows, last_atoms], costs[rows, last_atoms] = False, np.inf
        origins = points[rows, last_atoms, None]
        vectors = lattice.apply_minimum_image(points - origins)
        squared_lengths = np.einsum("mac,mac->ma", vectors, vectors)
        is_closer = is_pending & (squared_lengths < costs)
        points = np.where(is_closer[..., None], origins + vectors, points)
        costs[is_closer] = squared_lengths[is_closer]
        last_atoms = costs.argmin(axis=1)
    return points


def make_centre_frame(frame: Frame, centres: Floats, ids: Integers | None = None) -> Frame:
    """Return the cell of `frame` with one point per molecule, at `centres` and with `ids`."""
    return Frame(centres, frame.cell, frame.periodic, ids)


def compute_surface_distances(centres: Frame, is_surface: Booleans) -> Floats:
    """Return the distance from each of `centres` to the nearest with `is_surface`, or infinity."""
    distances = np.where(is_surface, 0, np.inf)
    if is_surface.any():
        lattice = Lattice(centres)
        points = lattice.apply_minimum_image(centres.positions)
        shifts = np.array(list(product((-1, 0, 1), repeat=len(lattice.vectors)))) @ lattice.vectors
        images = (points[is_surface] + shifts[:, None]).reshape(-1, 3)
        distances[~is_surface] = KDTree(images, balanced_tree=False).query(points[~is_surface])[0]
    return distances


def displace_molecules(
    frame: Frame, atoms: Integers, spacing: float, rng: np.random.Generator
) -> Frame:
    """Apply rigid thermal displacements of a random amplitude.

    Args:
        frame, atoms: A frame, and its atom indices (molecules, size). Other atoms are dropped.
        spacing: The typical distance between molecules, in the frame's unit of length.
        rng: The source of the amplitude and the displacements.
    """
    if not len(atoms):
        return frame
    positions, amplitude = unwrap_molecules(frame, atoms), rng.random()
    centres = make_centre_frame(frame, positions.mean(axis=1))
    offsets = positions - centres.positions[:, None]
    if frame.periodic.all():
        centres = make_supercell(centres, _MIN_MOLECULE_COUNT)
    source_indices = np.arange(len(centres)) % len(atoms)
    gyration_radius = np.sqrt((offsets**2).sum(axis=2).mean())
    angle_std = amplitude * min(_MAX_ROTATION_STD, _LIBRATION_STD * spacing / gyration_radius)
    rotations = Rotation.from_rotvec(rng.normal(0, angle_std, (len(centres), 3))).as_matrix()
    strain = sample_strain(_STRAIN_STD * amplitude**0.5, rng)
    deformation = (1 + _THERMAL_EXPANSION * amplitude) * np.eye(3) + strain
    origins = rng.normal(centres.positions, amplitude * _TRANSLATION_STD * spacing) @ deformation
    return replace(
        centres,
        positions=(origins[:, None] + offsets[source_indices] @ rotations).reshape(-1, 3),
        cell=centres.cell @ deformation,
        species=None if frame.species is None else frame.species[atoms[source_indices].ravel()],
        molecules=np.arange(len(centres)).repeat(atoms.shape[1]),
    )


def sample_sphere(frame: Frame, size: int, spacing: float, rng: np.random.Generator) -> Frame:
    """Return the molecules within a random sphere, as a model of a grain or droplet.

    Args:
        frame, size: A frame that is sorted by molecule, and the atom count of one molecule.
        spacing: The typical distance between molecules, which is the unit of the radius.
        rng: The source of the centre and the radius.
    """
    points = frame.positions[::size]
    vectors = Lattice(frame).apply_minimum_image(points - rng.permutation(points)[:1])
    radius = rng.uniform(*_RADIUS_RANGE) * spacing
    return _select_molecules(frame, size, np.linalg.norm(vectors, axis=1), radius)


def sample_solution(frame: Frame, size: int, rng: np.random.Generator) -> Frame:
    """Use `rng` to keep a random fraction of a `frame` of `size`-atom molecules."""
    keys = rng.random(len(frame) // size)
    return _select_molecules(frame, size, keys, np.exp(rng.uniform(*np.log(_CONCENTRATION_RANGE))))


def _select_molecules(frame: Frame, size: int, keys: Floats, threshold: float) -> Frame:
    """Keep at least two molecules, since a frame with one molecule id counts as having none."""
    return frame.select_atoms((keys <= np.sort(keys)[:2].max(initial=threshold)).repeat(size))
