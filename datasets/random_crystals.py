"""Random periodic crystals, used as training examples of the class "other"."""

from collections.abc import Iterator
from functools import cache
from itertools import product

import numpy as np
from ase import Atoms
from ase.spacegroup import Spacegroup
from scipy.linalg import expm

from datasets.crystals import LATTICES, build_crystal, deform_cell
from nn_class.atoms import Frame
from nn_class.geometry.nearest import find_nearest_neighbours

_MAX_ATOM_COUNT = 64
# For alloys and for compounds: the half-width of the radius distribution, the minimum bond length,
# and the maximum ratio between the shortest bonds of two sites.
_PACKING_PARAMETERS = ((0.1, 0.62, 1.5), (0.22, 0.52, 1.9))
_IMAGE_SHIFTS = np.array(list(product((-1, 0, 1), repeat=3)))
# The number of neighbours in the local environment of each site of each known lattice.
_NEIGHBOUR_COUNTS = dict(
    zip(LATTICES, ((14,), (12,), (12,), (12, 14), (18,), (16,), (16,)), strict=True)
)


def generate_random_crystals(rng: np.random.Generator) -> Iterator[Atoms]:
    """Yield cells indefinitely, with 1 to 4 sites of a random space group and unit atomic volume.

    The sites are packed as spheres of unequal radii, or connected as a tetrahedral network. The
    optimisation runs for a random number of steps, so the cells range from open to dense. Some are
    well-known crystals.
    """
    # Real crystals favour the groups with many rotations.
    group_weights = np.array(
        [
            len(np.unique(_get_symmetry_operations(space_group)[0], axis=0))
            for space_group in range(1, 231)
        ]
    )
    while True:
        rotations, translations = _get_symmetry_operations(
            1 + int(rng.choice(230, p=group_weights / group_weights.sum()))
        )
        sites = [
            _draw_wyckoff_site(rotations, translations, rng)
            for _ in range(rng.choice([1, 2, 2, 3, 3, 4]))
        ]
        if sum(len(orbit) for _, orbit, _ in sites) <= _MAX_ATOM_COUNT:
            radius_spread, min_bond_length, max_bond_ratio = _PACKING_PARAMETERS[
                rng.integers(len(_PACKING_PARAMETERS))
            ]
            radii = rng.uniform(0.5 - radius_spread, 0.5 + radius_spread, len(sites))
            atoms, bond_lengths = _optimize_packing(rotations, translations, sites, radii, rng)
            if (
                bond_lengths.min() > min_bond_length
                and bond_lengths.max() < max_bond_ratio * bond_lengths.min()
            ):
                yield atoms


def generate_distorted_lattices(rng: np.random.Generator) -> Iterator[Atoms]:
    """Yield known lattices of unit bond length indefinitely, with strains and frozen phonons."""
    cells = [build_crystal(lattice, 1, (1, 1, 1)) for lattice in LATTICES]
    while True:
        cell = cells[rng.choice(len(cells), p=np.array([5, 3, 4, 1, 3, 1, 1]) / 18)]
        period = int(rng.integers(1, 4))
        wave_vector = rng.integers(-period, period + 1, 3)
        atoms = cell.repeat(np.where(wave_vector % period, period, 1))
        direction = (wave_vector, rng.integers(-1, 2, 3), rng.normal(size=3))[rng.integers(3)]
        phases = 2 * np.pi * atoms.positions @ (wave_vector / period / cell.cell.lengths())
        displacements = rng.uniform(0, 0.3) * np.sin(phases + rng.integers(8) * np.pi / 4)
        atoms.positions += np.outer(displacements, direction / max(np.linalg.norm(direction), 1e-9))
        strain = rng.normal(0, rng.uniform(0, 0.5) ** 2, (3, 3))
        strain = np.diag(np.diag(strain)) if rng.random() < 0.5 else (strain + strain.T) / 2
        if len(atoms) <= _MAX_ATOM_COUNT:
            yield deform_cell(atoms, expm(strain))


def compute_dissimilarity(atoms: Atoms) -> np.ndarray:
    """Return each atom's dissimilarity to the closest known lattice, of shape (len(atoms),).

    This is the RMS difference of the sorted pair distances within the local environment, divided by
    their mean. A 10% strain gives about 0.03. Differences from A15 are doubled, because many
    crystals have similar coordination polyhedra.
    """
    vectors = _find_neighbour_vectors(atoms)
    distances = {
        neighbour_count: _compute_sorted_distances(vectors[:, :neighbour_count])
        for neighbour_count in (12, 14, 16, 18)
    }
    squared_errors = [
        np.mean((distances[neighbour_count] - reference_distances) ** 2, axis=1)
        * (4 if lattice == "A15" else 1)
        for lattice, neighbour_count, reference_distances in _compute_reference_environments()
    ]
    return np.sqrt(np.min(squared_errors, axis=0))


def compute_fingerprint(atoms: Atoms) -> np.ndarray:
    """Return a vector that identifies the crystal `atoms`, independent of scale and cell choice."""
    return _compute_sorted_distances(_find_neighbour_vectors(atoms)).mean(axis=0)


@cache
def _get_symmetry_operations(space_group: int) -> tuple[np.ndarray, np.ndarray]:
    rotations, translations = zip(*Spacegroup(space_group).get_symop(), strict=True)
    return np.array(rotations), np.array(translations)


def _draw_wyckoff_site(
    rotations: np.ndarray, translations: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a point, the indices of the operations that generate its orbit, and a projector.

    The projector, of shape (3, 3), maps onto the free coordinates of the Wyckoff position.
    """
    # Every special position passes through multiples of 1/8 or of 1/6.
    points = np.concatenate(
        [rng.integers(denominator, size=(12, 3)) / denominator for denominator in (2, 4, 6, 8)]
    )
    equivalent_points = np.einsum("oxy,py->pox", rotations, points) + translations
    is_invariant = (np.abs((equivalent_points - points[:, None] + 0.5) % 1 - 0.5) < 1e-6).all(
        axis=2
    )
    stabilizer_order = rng.choice(np.unique(is_invariant.sum(axis=1)))
    point_index = rng.choice(np.flatnonzero(is_invariant.sum(axis=1) == stabilizer_order))
    orbit = np.unique(np.rint(24 * equivalent_points[point_index]) % 24, axis=0, return_index=True)[
        1
    ]
    projector = rotations[is_invariant[point_index]].mean(axis=0)
    return points[point_index] + projector @ rng.random(3), orbit, projector


def _optimize_packing(
    rotations: np.ndarray,
    translations: np.ndarray,
    sites: list,
    radii: np.ndarray,
    rng: np.random.Generator,
) -> tuple[Atoms, np.ndarray]:
    """Minimise overlap by random search, and return the cell and each site's shortest bond."""
    points, orbits, projectors = zip(*sites, strict=True)
    site_indices = np.repeat(range(len(sites)), list(map(len, orbits)))
    operations = np.concatenate(orbits)
    is_tetrahedral = rng.random() < 0.2
    points, basis = np.array(points), np.eye(3)
    best_energy = None
    for step in range(int(rng.uniform(2, 15) ** 2)):
        step_size = 0.5 if step < 4 else rng.uniform(0.1, 0.45) ** 2 / len(sites) ** 0.5
        trial_points = points + np.einsum(
            "sxy,sy->sx", projectors, rng.normal(0, step_size / 2, points.shape)
        )
        trial_basis = basis @ (np.eye(3) + rng.normal(0, step_size / 1.5, (3, 3)))
        rotated_bases = trial_basis @ rotations
        # Summing the metric tensor over all rotations gives a cell with the group's symmetry.
        cell = np.linalg.cholesky(np.einsum("oxa,oxb->ab", rotated_bases, rotated_bases))
        cell *= (len(site_indices) / np.linalg.det(cell)) ** (1 / 3)
        equivalent_points = (
            np.einsum("axy,ay->ax", rotations[operations], trial_points[site_indices])
            + translations[operations]
        )
        vectors = (
            ((equivalent_points - trial_points[:, None] + 0.5) % 1 - 0.5)[:, :, None]
            + _IMAGE_SHIFTS
        ) @ cell
        squared_distances = np.einsum("saix,saix->sai", vectors, vectors).clip(1e-9)
        flat_distances = squared_distances.reshape(len(sites), -1)
        # Exclude the distance from each site to itself.
        flat_distances[range(len(sites)), flat_distances.argmin(axis=1)] = np.inf
        if is_tetrahedral:
            energy = _compute_tetrahedral_misfit(
                vectors.reshape(len(sites), -1, 3), flat_distances
            )[site_indices].sum()
        else:
            overlaps = np.square(
                (radii[:, None] + radii[site_indices])[:, :, None] ** 2 / squared_distances
            )
            energy = np.einsum("sai,sai->s", overlaps, overlaps)[site_indices].sum()
        if best_energy is None or energy < best_energy:
            points, basis, best_energy = trial_points, cell.T, energy
            best_positions, min_squared_distances = equivalent_points, flat_distances.min(axis=1)
    atoms = Atoms(scaled_positions=best_positions % 1, cell=basis.T, pbc=True)
    return atoms, np.sqrt(min_squared_distances)


def _compute_tetrahedral_misfit(vectors: np.ndarray, squared_distances: np.ndarray) -> np.ndarray:
    """Return each site's deviation from tetrahedral bonding, penalising a close fifth atom."""
    rows, nearest_indices = (
        np.arange(len(squared_distances))[:, None],
        np.argpartition(squared_distances, 4, axis=1)[:, :5],
    )
    # 0.85 is approximately the bond length of diamond at unit atomic volume.
    bonds = vectors[rows, nearest_indices[:, :4]] / 0.85
    ideal_cosines = (4 * np.eye(4) - 1) / 3
    misfit = np.square(bonds @ bonds.transpose(0, 2, 1) - ideal_cosines).sum(axis=(1, 2))
    return misfit + 0.5 / squared_distances[rows[:, 0], nearest_indices[:, 4]] ** 2


def _find_neighbour_vectors(atoms: Atoms) -> np.ndarray:
    neighbours = find_nearest_neighbours(Frame(atoms.positions, atoms.cell.array, atoms.pbc), 18)
    return neighbours.vectors.T[np.argsort(neighbours.atom_indices)]


def _compute_sorted_distances(vectors: np.ndarray) -> np.ndarray:
    points = np.pad(vectors, ((0, 0), (1, 0), (0, 0)))
    i, j = np.triu_indices(points.shape[1], 1)
    distances = np.sort(np.linalg.norm(points[:, i] - points[:, j], axis=2), axis=1)
    return distances / distances.mean(axis=1, keepdims=True).clip(1e-9)


@cache
def _compute_reference_environments() -> list[tuple[str, int, np.ndarray]]:
    """Return (lattice, neighbour count, sorted distances) for each site of each known lattice."""
    environments = []
    for lattice, neighbour_counts in _NEIGHBOUR_COUNTS.items():
        vectors = _find_neighbour_vectors(build_crystal(lattice, 1, (1, 1, 1)))
        for neighbour_count, site_index in zip(neighbour_counts, (0, -1), strict=False):
            environments.append(
                (
                    lattice,
                    neighbour_count,
                    _compute_sorted_distances(vectors[[site_index], :neighbour_count]),
                )
            )
    return environments
