"""Training frames from a unit cell: thermal motion, strain, surfaces and chemical defects."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from nn_class.arrays import Booleans, Floats, Integers
from nn_class.errors import UserError
from nn_class.geometry import displacement
from nn_class.geometry.displacement import compute_bond_length, make_supercell
from nn_class.geometry.frame import Frame
from nn_class.geometry.pairs import Pairs, pairs_within
from nn_class.learning.sources import HOLDOUT_INTERVAL, ClassSource

UNASSIGNED = -1
# Amplitudes and distances are in bond lengths.
_MIN_AMPLITUDE, _SURFACE_AMPLITUDE, _MELTING_AMPLITUDE, _MAX_AMPLITUDE = 0.03, 0.08, 0.09, 0.11
_SHELL_RADIUS, _MAX_SITE_SHIFT = 1.25, 0.045
_AMPLITUDE_EXPONENT = 0.7  # below 1, so that large amplitudes outnumber small ones
_COLD_ATOM_COUNT, _BULK_ATOM_COUNT, _DEFECT_ATOM_COUNT, _MAX_CELL_ATOMS = 24, 200, 400, 20_000
_SURFACE_THRESHOLD = 0.2  # minimum fraction of neighbours that a surface atom lacks
_STRAIN, _ANTISITE_FRACTION, _HALF_SPACE_FRACTION, _SHUFFLE_PROBABILITY = 0.03, 0.04, 0.4, 0.6
_SPRING_MODEL = displacement.SpringModel(mean_stiffness=0.68, max_decay_exponent=7)


class LabelledFrame(NamedTuple):
    """A frame with one group index, or one per row. Rows marked `UNASSIGNED` are not used."""

    frame: Frame
    groups: Integers | int
    is_held_out: bool = False
    error_context: Callable[[], AbstractContextManager[None]] = nullcontext


class CellGroups(NamedTuple):
    """Group indices for bulk, surface, chemically disordered and antiphase-boundary atoms."""

    crystal: int
    surface: int
    disordered: int
    boundary: int


def validate_unit_cell(cell: Frame) -> None:
    """Raise `UserError` if `cell` is not periodic, or is too large to augment."""
    if not cell.periodic.any():
        hint = "Add a periodic cell (Lattice in extended XYZ), or pass several frames."
        raise UserError("a single frame is used as a unit cell, but it is not periodic", hint)
    if len(cell) > _MAX_CELL_ATOMS:
        message = f"a perfect cell must have at most {_MAX_CELL_ATOMS:,} atoms, got {len(cell):,}"
        raise UserError(message, "Pass the crystal's unit cell or a small supercell.")


def generate_cell_samples(
    cell: ClassSource, groups: CellGroups, atom_count: int, with_species: bool, rng: Generator
) -> Iterator[LabelledFrame]:
    """Yield bulk frames for training, a fifth as many held-out ones, and frames with defects.

    Args:
        cell: Source with a single periodic frame.
        groups: Group indices to assign.
        atom_count: Approximate number of bulk atoms to train on.
        with_species: Whether the descriptors depend on the species.
        rng: Source of all random draws.
    """
    unit_cell, is_ordered = cell.first_frame, with_species and cell.is_ordered
    site_shift = 0 if cell.thermal_amplitude else _MAX_SITE_SHIFT * compute_bond_length(unit_cell)

    def generate_frames(
        lattice: Frame,
        target_count: int,
        amplitude: float,
        min_frames: int,
        strain: float = _STRAIN,
    ) -> Iterator[Frame]:
        added_amplitude = max(amplitude**2 - cell.thermal_amplitude**2, _MIN_AMPLITUDE**2) ** 0.5
        frame_count = max(min_frames, target_count // len(lattice))
        scales = np.linspace(0, 1, frame_count) ** _AMPLITUDE_EXPONENT
        for frame in generate_strained_frames(lattice, added_amplitude * scales, rng, strain):
            # Simulated sites deviate from the ideal ones, so shift all copies of a site together.
            shifts = rng.normal(0, site_shift * rng.random(), (len(unit_cell), 3))
            frame = replace(frame, positions=frame.positions + np.resize(shifts, (len(frame), 3)))
            yield randomize_species(frame, rng) if with_species and not is_ordered else frame

    supercell = make_supercell(unit_cell, _BULK_ATOM_COUNT)
    for frame in generate_frames(supercell, atom_count, _MAX_AMPLITUDE, 8):
        yield LabelledFrame(frame, groups.crystal)
    # At low amplitude each site has one environment, so many small frames sample the strains.
    small_supercell = make_supercell(unit_cell, _COLD_ATOM_COUNT)
    for frame in generate_frames(small_supercell, atom_count // 10, _MIN_AMPLITUDE, 0):
        yield LabelledFrame(frame, groups.crystal)
    held_out_atoms = atom_count // HOLDOUT_INTERVAL
    for frame in generate_frames(supercell, held_out_atoms, _MELTING_AMPLITUDE, 2, _STRAIN / 2):
        yield LabelledFrame(frame, groups.crystal, is_held_out=True)

    supercell = make_supercell(unit_cell, _DEFECT_ATOM_COUNT)
    bonds = pairs_within(supercell, _SHELL_RADIUS * compute_bond_length(supercell))
    for frame in generate_frames(supercell, atom_count // 5, _SURFACE_AMPLITUDE, 2):
        yield _cut_surface(frame, bonds, _draw_half_space(supercell, rng), groups)
    if not is_ordered:
        return
    for index, frame in enumerate(generate_frames(supercell, atom_count // 2, _MAX_AMPLITUDE, 4)):
        frame = replace(frame, species=rng.permutation(np.asarray(frame.species)))
        if rng.random() >= _SHUFFLE_PROBABILITY:  # else the alloy keeps the cell's composition
            frame = randomize_species(frame, rng)
        yield LabelledFrame(frame, groups.disordered, index % HOLDOUT_INTERVAL == 2)
    for frame in generate_frames(supercell, atom_count // 4, _MELTING_AMPLITUDE, 2):
        yield _add_antisites(frame, bonds, groups, rng)
    for frame in generate_frames(supercell, atom_count, _MELTING_AMPLITUDE, 2):
        yield _add_antiphase_boundary(frame, bonds, _draw_half_space(supercell, rng), groups, rng)


def generate_strained_frames(
    ideal_frame: Frame, amplitudes: Iterable[float], rng: Generator, strain: float = _STRAIN
) -> Iterator[Frame]:
    """Yield a thermally displaced and strained copy of a crystal for each amplitude.

    Args:
        ideal_frame, amplitudes: The crystal at 0 K, and RMS displacements in bond lengths.
        rng, strain: The random generator, and the upper limit of the strain's standard deviation.
    """
    for frame in displacement.generate_thermal_frames(
        ideal_frame, amplitudes, rng, 0, _SPRING_MODEL
    ):
        yield displacement.apply_random_strain(frame, strain * rng.random(), rng)


def randomize_species(frame: Frame, rng: Generator) -> Frame:
    """Return `frame` as a random alloy of one to five species, drawn from `rng`."""
    fractions = rng.dirichlet(np.full(rng.choice([1, 1, 2, 2, 2, 3, 5]), 2))
    return replace(frame, species=rng.choice(len(fractions), len(frame), p=fractions).astype(str))


def _draw_half_space(frame: Frame, rng: Generator) -> Booleans:
    """Return a mask of the atoms on one side of a randomly oriented plane."""
    heights: Floats = frame.positions @ rng.normal(size=3)
    return heights.argsort().argsort() < _HALF_SPACE_FRACTION * len(frame)


def _count_neighbours(bonds: Pairs, mask: Booleans) -> Integers:
    return np.bincount(bonds.i[mask[bonds.j]], minlength=len(mask))


def _cut_surface(frame: Frame, bonds: Pairs, mask: Booleans, groups: CellGroups) -> LabelledFrame:
    """Remove the atoms in `mask`."""
    coordination = np.bincount(bonds.i, minlength=len(frame)).clip(1)
    removed_fractions = _count_neighbours(bonds, mask) / coordination
    conditions = [removed_fractions == 0, removed_fractions >= _SURFACE_THRESHOLD]
    atom_groups = np.select(conditions, [groups.crystal, groups.surface], UNASSIGNED)
    return LabelledFrame(frame.select_atoms(~mask), atom_groups[~mask])


def _add_antisites(frame: Frame, bonds: Pairs, groups: CellGroups, rng: Generator) -> LabelledFrame:
    """Add antisite defects. As in a real alloy, an atom next to one still counts as ordered."""
    ideal_species = np.asarray(frame.species)
    is_redrawn = rng.random(len(frame)) < _ANTISITE_FRACTION
    species = np.where(is_redrawn, rng.permutation(ideal_species), ideal_species)
    is_antisite = species != ideal_species
    is_ordered = ~is_antisite & (_count_neighbours(bonds, is_antisite) <= 1)
    atom_groups = np.where(is_ordered, groups.crystal, UNASSIGNED)
    return LabelledFrame(replace(frame, species=species), atom_groups)


def _add_antiphase_boundary(
    frame: Frame, bonds: Pairs, is_shifted: Booleans, groups: CellGroups, rng: Generator
) -> LabelledFrame:
    """Translate the species of the `is_shifted` atoms by one bond between different species."""
    ideal_species = np.asarray(frame.species)
    mixed_bonds = np.flatnonzero(ideal_species[bonds.i] != ideal_species[bonds.j])
    if not len(mixed_bonds):
        return LabelledFrame(frame, UNASSIGNED)
    residuals = np.linalg.norm(bonds.vectors - bonds.vectors[rng.choice(mixed_bonds)], axis=1)
    source_atoms: Integers = np.arange(len(frame))
    order = np.argsort(-residuals, kind="stable")
    source_atoms[bonds.i[order]] = bonds.j[order]  # the smallest residual is assigned last
    species = np.where(is_shifted, ideal_species[source_atoms], ideal_species)
    antisite_counts = _count_neighbours(bonds, species != ideal_species)
    conditions = [is_shifted, antisite_counts == 0, antisite_counts > 1]
    atom_groups = np.select(conditions, [UNASSIGNED, groups.crystal, groups.boundary], UNASSIGNED)
    return LabelledFrame(replace(frame, species=species), atom_groups)
