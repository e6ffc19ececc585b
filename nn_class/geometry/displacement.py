"""Synthetic finite-temperature frames: supercells, strain and thermal displacements."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nn_class.arrays import Floats
from nn_class.geometry.cell import reduce_lattice_basis
from nn_class.geometry.frame import Frame
from nn_class.geometry.nearest import find_nearest_neighbours
from nn_class.geometry.pairs import Pairs, filter_pairs, pairs_within, sum_pair_vectors

_REPULSION_CUTOFF, _BOND_CUTOFF, _MIN_SEPARATION = 1.5, 1.2, 0.82  # in bond lengths
_RELAXATION_STEP_COUNT, _REPULSION_STEP_COUNT = 3, 4


class SpringModel(NamedTuple):
    """The distribution of the bond stiffness, which is sampled once per frame.

    Attributes:
        mean_stiffness: The mean of the stiffness, which lies in [0, 1].
        max_decay_exponent: The stiffness decays with the bond length, by a power law whose
            exponent is at most this value. This reproduces the soft modes of BCC, for example.
    """

    mean_stiffness: float = 1 / 3
    max_decay_exponent: float = 0


_UNIFORM_SPRING_MODEL = SpringModel()


def compute_bond_length(frame: Frame) -> float:
    """Return the mean nearest-neighbour distance in `frame`, in its length unit."""
    _, _, vectors, is_isolated, length_scale = find_nearest_neighbours(frame, 1)
    return length_scale * float(np.linalg.norm(vectors[:, 0, ~is_isolated], axis=0).mean())


def make_supercell(unit_cell: Frame, atom_count: int) -> Frame:
    """Replicate `unit_cell`, at least once, to a nearly cubic cell of about `atom_count` atoms."""
    vectors, repeat_counts = unit_cell.cell.astype(float), np.ones(3, int)
    vectors[unit_cell.periodic] = reduce_lattice_basis(vectors[unit_cell.periodic])
    lengths = np.linalg.norm(vectors[unit_cell.periodic], axis=1)
    edge_length = (atom_count / len(unit_cell) * lengths.prod()) ** (1 / len(lengths))
    repeat_counts[unit_cell.periodic] = np.rint(edge_length / lengths).clip(1)
    shifts = np.array(list(np.ndindex(*repeat_counts))) @ vectors
    positions = (shifts[:, None] + unit_cell.positions).reshape(-1, 3)
    species = None if unit_cell.species is None else np.tile(unit_cell.species, len(shifts))
    return Frame(positions, repeat_counts[:, None] * vectors, unit_cell.periodic, species=species)


def apply_deformation(frame: Frame, deformation: Floats) -> Frame:
    """Return `frame` with its positions and cell right-multiplied by `deformation`, (3, 3)."""
    return replace(frame, positions=frame.positions @ deformation, cell=frame.cell @ deformation)


def apply_random_strain(frame: Frame, strain_std: float, rng: np.random.Generator) -> Frame:
    """Deform `frame` by a strain from `rng` whose diagonal has standard deviation `strain_std`."""
    return apply_deformation(frame, np.eye(3) + sample_strain(strain_std, rng))


def sample_strain(strain_std: float, rng: np.random.Generator) -> Floats:
    """Draw a symmetric (3, 3) strain from `rng`, with diagonal standard deviation `strain_std`."""
    strain = rng.normal(0, strain_std, (3, 3))
    return (strain + strain.T) / 2


def generate_thermal_frames(
    ideal_frame: Frame,
    amplitudes: Iterable[float],
    rng: np.random.Generator,
    strain: float = 0.02,
    spring_model: SpringModel = _UNIFORM_SPRING_MODEL,
) -> Iterator[Frame]:
    """Yield one thermally displaced and strained frame per amplitude, in the same atom order.

    Args:
        ideal_frame: The crystal at zero temperature.
        amplitudes: RMS displacements per axis, in bond lengths. Crystals melt near 0.1.
        rng, spring_model: The random generator, and the distribution of the bond stiffness.
        strain: The standard deviation of the diagonal strain components.
    """
    bond_length, atom_count = compute_bond_length(ideal_frame), len(ideal_frame)
    pairs = pairs_within(ideal_frame, _REPULSION_CUTOFF * bond_length)
    pairs = filter_pairs(pairs, pairs.i < pairs.j)
    bonds = filter_pairs(pairs, pairs.distances < _BOND_CUTOFF * bond_length)
    min_distances = _MIN_SEPARATION * np.minimum(pairs.distances, bond_length)
    for amplitude in amplitudes:
        shifts = (
            amplitude * bond_length * _sample_displacements(atom_count, bonds, spring_model, rng)
        )
        for _ in range(_REPULSION_STEP_COUNT):
            vectors = pairs.vectors + shifts[pairs.j] - shifts[pairs.i]
            overlaps = np.maximum(min_distances / np.linalg.norm(vectors, axis=1) - 1, 0)
            shifts += sum_pair_vectors(atom_count, pairs.i, pairs.j, vectors.T * overlaps / 2)
        frame = replace(ideal_frame, positions=ideal_frame.positions + shifts)
        yield apply_random_strain(frame, strain, rng)


def _sample_displacements(
    atom_count: int, bonds: Pairs, spring_model: SpringModel, rng: np.random.Generator
) -> Floats:
    """Return displacements (atoms, 3) whose differences across bonds have variance 2.

    Real bonds bend more easily than they stretch, so a random fraction of the stretch is relaxed.
    """
    shifts = rng.normal(size=(atom_count, 3))
    if not len(bonds.i):
        return shifts
    directions = bonds.vectors / bonds.distances[:, None]
    exponent = (
        spring_model.max_decay_exponent * rng.random() if spring_model.max_decay_exponent else 0
    )
    stiffness = (bonds.distances.min() / bonds.distances) ** exponent
    max_total = np.bincount(np.append(bonds.i, bonds.j), np.tile(stiffness, 2)).max()
    step_sizes = (
        stiffness * rng.random() ** (1 / spring_model.mean_stiffness - 1) / (1 + max_total / 2)
    )
    for _ in range(_RELAXATION_STEP_COUNT):
        extensions = np.einsum("px,px->p", shifts[bonds.j] - shifts[bonds.i], directions)
        forces = directions * (step_sizes * extensions)[:, None]
        shifts -= sum_pair_vectors(atom_count, bonds.i, bonds.j, forces.T)
    shifts *= (2 / np.mean((shifts[bonds.j] - shifts[bonds.i]) ** 2)) ** 0.5
    return shifts
