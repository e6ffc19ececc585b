"""Labelled training frames from the simulations."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms
from scipy.spatial import KDTree

from datasets.dynamics import Run, Snapshot, load_snapshots
from datasets.labels import (
    A15,
    LABEL_BY_NAME,
    MOLYBDENUM_CUTOFF,
    OTHER,
    compute_cna_labels,
    find_neighbours,
)
from datasets.training_runs import generate_training_runs
from nn_class.atoms import Frame
from nn_class.geometry.displacement import apply_random_strain, compute_bond_length

UNLABELLED = 0
_MIN_CRYSTAL_FRACTION = 0.95


class Sample(NamedTuple):
    """A labelled frame.

    Attributes:
        frame: The atoms.
        labels: Values from 1 to 8 or `UNLABELLED`, of shape (atom_count,).
        sampling_probabilities: The probability that an atom is used for training, as a scalar or of
            shape (atom_count,).
    """

    frame: Frame
    labels: np.ndarray
    sampling_probabilities: np.ndarray | float = 1.0


def copy_as_frame(atoms: Atoms) -> Frame:
    """Return a `Frame` with copies of the positions, cell and periodicity of `atoms`."""
    return Frame(atoms.positions.copy(), np.array(atoms.cell), atoms.pbc.copy())


def generate_labelled_snapshots(
    run: Run, cache_directory: Path
) -> Iterator[tuple[Snapshot, np.ndarray]]:
    """Yield (snapshot, labels) for `run`, skipping frames where the crystal melted or transformed.

    The simulation is cached in `cache_directory`.
    """
    for snapshot in load_snapshots(run, cache_directory):
        atoms, averaged_atoms = snapshot
        if run.phase == "other":
            yield snapshot, np.full(len(atoms), OTHER)
        elif run.seed_atom_count:
            yield snapshot, _label_seed_frame(run, atoms)
        elif run.phase is None:
            labels = _label_defect_frame(run, averaged_atoms)
            if "in its melt" in run.name:  # a moving interface has no sharp position
                neighbour_labels = labels[find_neighbours(atoms, 12)[0]]
                labels[(neighbour_labels == labels[:, None]).sum(axis=1) < 9] = UNLABELLED
            yield snapshot, labels
        elif (
            np.mean(compute_cna_labels(averaged_atoms) == LABEL_BY_NAME[run.phase])
            >= _MIN_CRYSTAL_FRACTION
        ):
            yield snapshot, np.full(len(atoms), LABEL_BY_NAME[run.phase])


def generate_simulated_samples(cache_directory: Path, rng: np.random.Generator) -> Iterator[Sample]:
    """Yield the training frames in `cache_directory`, and augmented copies of them."""
    for run in generate_training_runs():
        snapshots = list(generate_labelled_snapshots(run, cache_directory))
        if run.seed_atom_count:
            yield from _generate_seed_samples(run, snapshots, rng)
        elif run.phase is None:
            yield from _generate_defect_samples(run, snapshots, rng)
        else:
            yield from _generate_bulk_samples(run, snapshots, rng)


def compute_sampling_probabilities(
    atoms: Atoms, labels: np.ndarray, boundary_probability: float, bulk_probability: float
) -> np.ndarray:
    """Return the sampling probability of each of `atoms`, of shape (len(atoms),).

    It is `boundary_probability` where `labels` differs from that of one of the 12 nearest
    neighbours, and `bulk_probability` elsewhere.
    """
    has_different_label = labels[find_neighbours(atoms, 12)[0]] != labels[:, None]
    return np.where(has_different_label.any(axis=1), boundary_probability, bulk_probability)


def make_vacancy_sample(
    atoms: Atoms, averaged_atoms: Atoms, is_high_temperature: bool, rng: np.random.Generator
) -> Sample:
    """Return the perfect crystal `atoms` with 1% of its atoms removed.

    Labels are computed from `averaged_atoms`, the same crystal without thermal displacements. If
    `is_high_temperature`, changed labels beyond the first shell of a vacancy become `UNLABELLED`.
    """
    is_removed = rng.permutation(len(atoms)) < len(atoms) / 100
    original_labels, labels = (
        compute_cna_labels(averaged_atoms)[~is_removed],
        compute_cna_labels(averaged_atoms[~is_removed]),
    )
    if is_high_temperature:  # thermal noise masks a missing neighbour beyond the first shell
        tree = KDTree(
            averaged_atoms[is_removed].get_positions(wrap=True),
            boxsize=averaged_atoms.cell.lengths(),
        )
        distances = tree.query(averaged_atoms.positions[~is_removed])[0]
        labels[
            (labels != original_labels) & (distances > 1.08 * np.sort(distances)[is_removed.sum()])
        ] = UNLABELLED
    labels[original_labels == OTHER] = UNLABELLED
    return Sample(copy_as_frame(atoms[~is_removed]), labels, np.where(labels == OTHER, 1, 0.08))


def _generate_bulk_samples(run: Run, snapshots: list, rng: np.random.Generator) -> Iterator[Sample]:
    for (atoms, averaged_atoms), labels in snapshots:
        frame = copy_as_frame(atoms)
        displacements = atoms.positions - _find_nearest_images(averaged_atoms, atoms)
        amplitude = np.std(displacements) / compute_bond_length(frame)
        if run.phase == "other":
            yield Sample(frame, labels, 0.7)
            if "glass" in run.name or run.elements == "Si":  # as after an energy minimisation
                yield Sample(
                    copy_as_frame(averaged_atoms), labels, 0.7 if amplitude < 0.08 else 0.0
                )
            continue
        # Diamond and simple cubic lattices have fewer runs, and melt at a lower amplitude.
        is_open_lattice = labels[0] > OTHER
        yield Sample(frame, labels, 1 if is_open_lattice else 0.6 if amplitude > 0.075 else 0.2)
        for _ in range(3 if is_open_lattice and amplitude > 0.07 else 1):
            yield Sample(
                apply_random_strain(frame, 0.025, rng), labels, 0.6 if is_open_lattice else 0.12
            )
        if amplitude < (0.07 if is_open_lattice else 0.085):
            yield make_vacancy_sample(atoms, averaged_atoms, amplitude > 0.05, rng)


def _generate_defect_samples(
    run: Run, snapshots: list, rng: np.random.Generator
) -> Iterator[Sample]:
    is_screw, is_interface = "screw" in run.name, "interface" in run.name
    for (atoms, _), labels in snapshots:
        boundary_probability = 0.7 if is_interface else 0.35 if "faults" in run.name else 0.5
        yield Sample(
            copy_as_frame(atoms),
            labels,
            compute_sampling_probabilities(atoms, labels, boundary_probability, 0.15),
        )
    if "in its melt" not in run.name:  # as after an energy minimisation
        averaged_atoms = snapshots[-1 if is_interface or "grains" in run.name else 0][
            0
        ].averaged_atoms
        labels = _label_defect_frame(run, averaged_atoms)
        yield Sample(
            copy_as_frame(averaged_atoms),
            labels,
            compute_sampling_probabilities(averaged_atoms, labels, 0.7, 0.1),
        )
        if is_screw:
            axis_distances = np.hypot(
                *(averaged_atoms.positions - averaged_atoms.cell.lengths() / 2).T[:2]
            )
            for _ in range(60):
                frame = apply_random_strain(copy_as_frame(averaged_atoms), 0.01, rng)
                frame.positions[:] += rng.normal(
                    0, rng.uniform(0, 0.2) ** 2, (len(averaged_atoms), 3)
                )
                yield Sample(frame, labels, np.where(axis_distances < 7, 0.5, 0.005))


def _label_defect_frame(run: Run, averaged_atoms: Atoms) -> np.ndarray:
    if "interface" in run.name:
        return compute_cna_labels(averaged_atoms, MOLYBDENUM_CUTOFF)
    labels = compute_cna_labels(averaged_atoms)
    # Icosahedral sites in a grain boundary or a melt are not A15.
    return labels if "A15" in run.name else np.where(labels == A15, OTHER, labels)


def _label_seed_frame(run: Run, atoms: Atoms) -> np.ndarray:
    """Label atoms with mostly seed neighbours as crystal, and atoms far from seeds as other."""
    cell_lengths, seed_atom_count = atoms.cell.lengths(), run.seed_atom_count
    tree = KDTree(run.initial_atoms.positions[:seed_atom_count], boxsize=cell_lengths)
    bond_length = tree.query(tree.data, 2)[0][:, 1].min()
    relative_cutoff, bulk_coordination = {"BCC": (1.3, 14), "diamond": (1.75, 16)}.get(
        run.phase, (1.2, 12)
    )
    seed_coordination = (
        tree.query_ball_point(tree.data, relative_cutoff * bond_length, return_length=True) - 1
    )
    labels = np.where(
        tree.query(atoms.positions % cell_lengths)[0] > 1.6 * bond_length, OTHER, UNLABELLED
    )
    labels[:seed_atom_count] = np.where(
        seed_coordination > 0.55 * bulk_coordination, LABEL_BY_NAME[run.phase], UNLABELLED
    )
    return labels


def _generate_seed_samples(run: Run, snapshots: list, rng: np.random.Generator) -> Iterator[Sample]:
    seed_atom_count = run.seed_atom_count
    for (atoms, _), labels in snapshots:
        sites = _find_nearest_images(run.initial_atoms, atoms)[:seed_atom_count]
        for damping in (0, rng.random()):  # as if the springs were stiffer
            frame = copy_as_frame(atoms)
            frame.positions[:seed_atom_count] += damping * (
                sites - frame.positions[:seed_atom_count]
            )
            yield Sample(frame, labels, np.where(labels == OTHER, 0.1, 0.3 if damping else 0.7))


def _find_nearest_images(atoms: Atoms, targets: Atoms) -> np.ndarray:
    """Return the positions of the periodic images of `atoms` that are nearest to `targets`."""
    cell_lengths = targets.cell.lengths()
    return atoms.positions + cell_lengths * np.rint(
        (targets.positions - atoms.positions) / cell_lengths
    )
