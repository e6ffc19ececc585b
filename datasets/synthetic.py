"""Labelled training frames that are constructed without a simulation, with unit bond length."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from ase import Atoms
from ase.cluster import Decahedron, Icosahedron
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from datasets import crystals
from datasets.labels import A15, LABEL_BY_NAME, OTHER, compute_cna_labels
from datasets.prototypes import OTHER_PROTOTYPES, build_prototype
from datasets.random_crystals import (
    compute_dissimilarity,
    compute_fingerprint,
    generate_distorted_lattices,
    generate_random_crystals,
)
from datasets.samples import (
    UNLABELLED,
    Sample,
    compute_sampling_probabilities,
    copy_as_frame,
    make_vacancy_sample,
)
from nn_class.geometry.displacement import (
    apply_deformation,
    generate_thermal_frames,
    make_supercell,
)

# The thermal displacement amplitude, in bond lengths, at which each lattice melts.
_MELTING_AMPLITUDES = {
    "diamond": 0.13,
    "hexagonal diamond": 0.13,
    "simple cubic": 0.13,
    "HCP": 0.115,
}
# A crystal is "other" above this mean dissimilarity, and one of its atoms above the second value.
_CRYSTAL_DISSIMILARITY_THRESHOLD = 0.05
_ATOM_DISSIMILARITY_THRESHOLD = 0.03


def _add_gaussian_noise(atoms: Atoms, sigma: float, rng: np.random.Generator) -> Atoms:
    """Return a copy of `atoms` with independent displacements of standard deviation `sigma`."""
    result = atoms.copy()
    result.positions += rng.normal(0, sigma, result.positions.shape)
    return result


def _label_as_other(atoms: Atoms) -> Sample:
    return Sample(copy_as_frame(atoms), np.full(len(atoms), OTHER))


def _generate_lattices(rng: np.random.Generator) -> Iterator[Sample]:
    for lattice in crystals.LATTICES:
        atoms = crystals.build_crystal(lattice, 1, 300)
        perfect_frame, labels = copy_as_frame(atoms), np.full(len(atoms), LABEL_BY_NAME[lattice])
        for frame in generate_thermal_frames(
            perfect_frame, np.linspace(0, _MELTING_AMPLITUDES.get(lattice, 0.11), 50), rng
        ):
            yield Sample(frame, labels, 0.5)
        for sigma in np.linspace(0, 0.11, 60):
            yield Sample(copy_as_frame(_add_gaussian_noise(atoms, sigma, rng)), labels, 0.5)
        for sigma in np.linspace(0, 0.05, 12):
            yield make_vacancy_sample(_add_gaussian_noise(atoms, sigma, rng), atoms, False, rng)


def _generate_strained_lattices(rng: np.random.Generator) -> Iterator[Sample]:
    """Yield lattices with shock-level elastic strains, and c/a ratios from beryllium to cadmium."""
    for lattice in crystals.LATTICES:
        cell, atoms = (crystals.build_crystal(lattice, 1, size) for size in ((1, 1, 1), 200))
        labels = np.full(len(atoms), LABEL_BY_NAME[lattice])
        for index in range(400):
            direction, shear_direction = (_draw_direction(rng) for _ in range(2))
            strain = rng.uniform(-0.18, 0.18) * np.outer(direction, direction)
            if index % 2:  # a shear
                strain = (
                    0.3
                    * rng.random()
                    * np.outer(
                        direction, shear_direction - direction * (direction @ shear_direction)
                    )
                )
            elif lattice == "HCP" and index % 4:
                strain = np.diag([0, 0, rng.uniform(-0.05, 0.18)])
            deformation = np.eye(3) + strain
            if (
                compute_dissimilarity(crystals.deform_cell(cell, deformation)).mean()
                < _CRYSTAL_DISSIMILARITY_THRESHOLD
            ):
                strained_frame = apply_deformation(copy_as_frame(atoms), deformation)
                (frame,) = generate_thermal_frames(
                    strained_frame, [0.08 * rng.random() ** 1.5], rng, 0.005
                )
                yield Sample(frame, labels, 0.15)


def _draw_direction(rng: np.random.Generator) -> np.ndarray:
    """Return a random unit vector, which is a low-index direction with probability 0.5."""
    axis = rng.normal(size=3)
    if rng.random() < 0.5:
        axis = np.rint(axis / np.abs(axis).max())
    return axis / np.linalg.norm(axis)


def _generate_surfaces_and_faults(rng: np.random.Generator) -> Iterator[Sample]:
    structures = [
        crystals.build_particle(lattice, 1, atom_count)
        for lattice in crystals.LATTICES
        for atom_count in (60, 400)
    ]
    structures += [
        crystals.build_slab(crystals.build_crystal(lattice, 1, 400))
        for lattice in crystals.LATTICES
    ]
    structures += [Icosahedron("Cu", shell_count, 2**0.5) for shell_count in (3, 5)]
    structures += [Decahedron("Cu", 4, 3, 1, 2**0.5)]
    for hcp_fraction in (0.2, 0.4, 0.6, 0.8):
        for build_layers in (crystals.build_stacking, crystals.build_diamond_stacking):
            layers = build_layers(crystals.draw_stacking_sequence(16, hcp_fraction, rng), 1, (5, 3))
            structures += [layers, crystals.build_slab(layers)]
    for structure in structures:
        if not structure.pbc.all():
            structure.center(vacuum=10)
        labels = compute_cna_labels(structure)
        if (labels == A15).sum() == 1:  # the central atom of an icosahedron
            labels[labels == A15] = OTHER
        for sigma in (0, 0.015, 0.04):
            yield Sample(copy_as_frame(_add_gaussian_noise(structure, sigma, rng)), labels, 0.4)


def _generate_interstitials(rng: np.random.Generator) -> Iterator[Sample]:
    """Yield crystals with small interstitials. Atoms beyond their first shell keep the label."""
    interstitial_sites = {
        "BCC": [(0.5, 0, 0), (0.5, 0.25, 0)],
        "FCC": [(0.5, 0, 0), (0.25, 0.25, 0.25)],
        "HCP": [(0, 2 / 3, 0.25), (0, 0, 0.375)],
    }
    for lattice, sites in interstitial_sites.items():
        host_crystal = crystals.build_crystal(lattice, 1, 400)
        box_lengths, cell_lengths = (
            host_crystal.cell.lengths(),
            crystals.build_crystal(lattice, 1, (1, 1, 1)).cell.lengths(),
        )
        for index in range(24):
            cell_indices = np.unique(
                rng.integers(np.rint(box_lengths / cell_lengths), size=(6, 3)), axis=0
            )
            interstitials = (cell_indices + sites[index % 3 // 2]) * cell_lengths
            distances, nearest_indices = KDTree(interstitials, boxsize=box_lengths).query(
                host_crystal.positions
            )
            radial_vectors = (
                host_crystal.positions - interstitials[nearest_indices] + box_lengths / 2
            ) % box_lengths - box_lengths / 2
            expansion = np.maximum(rng.uniform(0.55, 0.78) / distances - 1, 0)
            atoms = host_crystal + Atoms(positions=interstitials)
            atoms.positions[: len(host_crystal)] += radial_vectors * expansion[:, None]
            labels = np.select(
                [distances > 0.9, distances < 0.75], [LABEL_BY_NAME[lattice], OTHER], UNLABELLED
            )
            probabilities = np.append(np.where(distances < 1.5, 1, 0.1), [1] * len(interstitials))
            frame = copy_as_frame(_add_gaussian_noise(atoms, rng.uniform(0, 0.05), rng))
            yield Sample(frame, np.append(labels, [OTHER] * len(interstitials)), probabilities)


def _generate_screw_dislocations(rng: np.random.Generator) -> Iterator[Sample]:
    """Yield elastic screw dislocations, with the core randomly offset from the easy-core site."""
    for _ in range(100):
        cylinder = crystals.build_screw_dislocation(1, 6, rng.normal(0, rng.uniform(0, 0.2), 2))
        labels, axis_distances = (
            compute_cna_labels(cylinder),
            np.hypot(*(cylinder.positions - cylinder.cell.lengths() / 2).T[:2]),
        )
        probabilities = compute_sampling_probabilities(cylinder, labels, 0.4, 0.1) * (
            axis_distances < 3.5
        )
        yield Sample(
            copy_as_frame(_add_gaussian_noise(cylinder, rng.uniform(0, 0.15) ** 2, rng)),
            labels,
            probabilities,
        )


def _generate_space_group_samples(rng: np.random.Generator) -> Iterator[Sample]:
    return _generate_other_crystals(islice(generate_random_crystals(rng), 8000), rng)


def _generate_distorted_samples(rng: np.random.Generator) -> Iterator[Sample]:
    return _generate_other_crystals(islice(generate_distorted_lattices(rng), 6000), rng)


def _generate_other_crystals(cells: Iterator[Atoms], rng: np.random.Generator) -> Iterator[Sample]:
    """Yield samples of the `cells` that match neither a known lattice nor an evaluation crystal."""
    held_out_fingerprints = np.array(
        [compute_fingerprint(build_prototype(name)) for name in OTHER_PROTOTYPES]
    )
    for cell in cells:
        dissimilarity = compute_dissimilarity(cell)
        if (
            dissimilarity.mean() < _CRYSTAL_DISSIMILARITY_THRESHOLD
            or np.std(held_out_fingerprints - compute_fingerprint(cell), axis=1).min() < 0.01
        ):
            continue
        labels = np.where(dissimilarity > _ATOM_DISSIMILARITY_THRESHOLD, OTHER, UNLABELLED)
        supercell = make_supercell(copy_as_frame(cell), 60)
        yield Sample(copy_as_frame(cell), labels, 3 / len(cell))
        # Oversample crystals that are close to the decision boundary.
        for _ in range(2 if dissimilarity.min() < 0.065 else 1):
            amplitude = 0.07 * rng.random() ** 1.3
            (frame,) = generate_thermal_frames(supercell, [amplitude], rng, 0.01)
            yield Sample(
                frame, np.resize(labels, len(supercell)), (6 + 250 * amplitude) / len(supercell)
            )


def _generate_small_clusters(rng: np.random.Generator) -> Iterator[Sample]:
    """Yield icosahedra, crystallites, rings and random walks in small periodic cells."""
    particles = [crystals.build_particle(lattice, 1, 45) for lattice in ("BCC", "FCC", "HCP")]
    icosahedra = [Icosahedron("Cu", shell_count, 2**0.5) for shell_count in (2, 2, 3)]
    for index in range(1000):
        size_parameter = rng.integers(2, 20)
        if index % 4 == 0:
            points = icosahedra[index % 3].positions
        elif index % 4 == 1:
            points = particles[index % 3].positions[: 2 * size_parameter]
        elif index % 4 == 2:
            unit_roots = np.exp(
                2j * np.pi * np.arange(size_parameter // 2 + 2) / (size_parameter // 2 + 2)
            )
            ring = np.column_stack([unit_roots.real, unit_roots.imag, 0 * unit_roots.real]) / abs(
                unit_roots[1] - 1
            )
            points = np.concatenate([ring, ring * rng.uniform(1.6, 2.2)])[: len(ring) << index % 3]
        else:
            steps = rng.normal(size=(size_parameter, 3))
            points = np.cumsum(steps / np.linalg.norm(steps, axis=1, keepdims=True), axis=0)
        # CNA requires 16 points, so pad with distant ones.
        padded_points = np.concatenate([points, 20 + 3 * np.outer(range(16), [1, 0, 0])])
        labels = compute_cna_labels(Atoms(positions=padded_points, cell=[200] * 3))[: len(points)]
        labels[labels == A15] = OTHER
        atoms = Atoms(positions=Rotation.random(None, rng).apply(points) if index % 5 else points)
        atoms.center(vacuum=rng.uniform(1, 3) ** 2)
        atoms.pbc = True
        yield Sample(
            copy_as_frame(_add_gaussian_noise(atoms, rng.uniform(0, 0.25) ** 2, rng)), labels
        )


def _generate_sparse_structures(rng: np.random.Generator) -> Iterator[Sample]:
    """Yield sheets, chains and gases."""
    sheets = [crystals.build_crystal(lattice, 1, (5, 4, 1)) for lattice in ("BCC", "FCC", "HCP")]
    sheets += [
        crystals.build_crystal("simple cubic", 1, (6, 4, 1)),
        crystals.build_stacking("A", 1),
    ]
    sheets += [crystals.build_stacking("AB", 1)]
    sheets[-1].positions[:, 2] = 0  # a honeycomb
    line = np.outer(range(30), [1, 0, 0])
    chains = [
        Atoms(positions=line, cell=[30] * 3, pbc=is_periodic) for is_periodic in (True, False)
    ]
    for atoms in (*map(crystals.build_slab, sheets), *chains):
        for sigma in (0, 0.03, 0.08):
            yield _label_as_other(_add_gaussian_noise(atoms, sigma, rng))
    for atom_count in (*[16] * 30, *range(18, 60, 3), 6000):
        yield _label_as_other(Atoms(positions=rng.random((atom_count, 3))))


SAMPLE_GENERATORS = (
    _generate_lattices,
    _generate_strained_lattices,
    _generate_surfaces_and_faults,
    _generate_interstitials,
    _generate_screw_dislocations,
    _generate_space_group_samples,
    _generate_distorted_samples,
    _generate_small_clusters,
    _generate_sparse_structures,
)
