"""The `molecules` set: its formulas and symmetries, and how it finds molecules."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from ase.build import molecule
from molecules_support import DATA_DIRECTORY
from scipy.spatial.transform import Rotation
from scipy.special import eval_legendre

from nn_class.descriptors.molecular import MoleculeDescriptors
from nn_class.errors import UserError
from nn_class.geometry.frame import Frame
from nn_class.molecules.coordinates import unwrap_molecules
from nn_class.molecules.identification import find_molecules
from nn_class.trajectories.reader import read_frames

PERIODIC = np.ones(3, bool)
MELT = next(read_frames(DATA_DIRECTORY / "melt_450.dump.gz")).parse_atoms()
UREA = MoleculeDescriptors.from_frames([MELT])


def make_molecular_grid(*names, grid_size=3, has_numeric_types=False):
    """Return a wrapped grid that cycles through `names`, with random rotations and noise."""
    rng, templates = np.random.default_rng(0), list(map(molecule, names))
    spacing = max(
        2 * np.linalg.norm(s.positions - s.positions.mean(0), axis=1).max() for s in templates
    )
    spacing += 2.6
    positions, species, molecule_ids = [], [], []
    for index, grid_index in enumerate(np.ndindex(grid_size, grid_size, grid_size)):
        template = templates[index % len(templates)]
        rotated_offsets = Rotation.random(random_state=index).apply(
            template.positions - template.positions.mean(0)
        )
        positions += list(
            rng.normal(rotated_offsets + spacing * np.array(grid_index), 0.01)
            % (grid_size * spacing)
        )
        species += list(map(str, template.numbers if has_numeric_types else template.symbols))
        molecule_ids += [index + 1] * len(template)
    cell = grid_size * spacing * np.eye(3)
    return Frame(
        np.array(positions), cell, PERIODIC, None, np.array(species), np.array(molecule_ids)
    )


def test_molecule_descriptors_match_released_formulas():
    """By the addition theorem, a product of multipoles is a sum of Legendre polynomials."""
    rng = np.random.default_rng(0)
    cell = np.array([[7, 0, 0], [2, 8, 0], [1, -2, 6.0]])
    positions = (rng.random((4, 1, 3)) @ cell) + rng.normal(0, 0.5, (4, 5, 3))
    species, molecule_ids = np.tile(list("AABBB"), 4), np.arange(4).repeat(5)
    frame = Frame(positions.reshape(-1, 3), cell, PERIODIC, None, species, molecule_ids)
    axes = [(1, 1, 0, 0.7), (2, 0, 2, 0.2), (5, 1, 0, 1.5)]
    actual = MoleculeDescriptors([["A"], ["B"]], [2, 3], 0, axes, 8.0).compute_rows(frame).values

    def compute_inner_product(degree, left, right):
        (u, a), (v, b) = left, right
        return a @ eval_legendre(degree, u @ v.T) @ b

    def compute_orientation(index, degree, group, power, size):
        offsets = np.split(positions[index], [2])[group] - centres[index]
        radii = np.linalg.norm(offsets, axis=1)
        directions, weights = (
            offsets / radii[:, None],
            radii ** (degree + power) / len(radii) / size,
        )
        return directions, weights / np.sqrt(
            compute_inner_product(degree, *[(directions, weights)] * 2) + 0.3**2
        )

    centres, terms, shells, bonds = positions[:, :2].mean(axis=1), [], [], []
    for shift, neighbour in product(product(range(-3, 4), repeat=3), range(4)):
        vector = centres[neighbour] + shift @ cell - centres[0]
        if 0 < (distance := np.linalg.norm(vector)) < 8:
            bond, row = (vector[None] / distance, np.ones(1)), [1]
            for axis in axes:
                axis_i, axis_j = (
                    compute_orientation(0, *axis),
                    compute_orientation(neighbour, *axis),
                )
                dot_i, dot_j = (
                    compute_inner_product(axis[0], axis_i, bond),
                    compute_inner_product(axis[0], axis_j, bond),
                )
                row += [dot_i, dot_j, dot_i * dot_j, compute_inner_product(axis[0], axis_i, axis_j)]
            x = np.clip(1 - np.abs(max(distance, 3) - np.arange(3, 8)), 0, 1)
            terms, shells = [*terms, row], [*shells, 3 * x**2 - 2 * x**3]
            bonds.append(vector / distance)
    q_l = [
        np.sqrt(compute_inner_product(degree, *[(np.array(bonds), weights)] * 2) + 0.25) - 0.5
        for degree, weights in product((3, 4, 6), np.transpose(shells))
    ]
    expected = [*(np.transpose(terms) @ shells).ravel(), *q_l]
    np.testing.assert_allclose(actual[0], expected, atol=1e-10)


def test_values_are_invariant_to_rotation_inversion_unwrapping_and_relabelling():
    rng = np.random.default_rng(0)
    rotation, order = -Rotation.random(random_state=0).as_matrix(), rng.permutation(len(MELT))
    positions = (MELT.positions + rng.integers(-2, 3, (len(MELT), 3)) @ MELT.cell + 1.7) @ rotation
    is_swapped = np.isin(MELT.species, ["4", "5"]) & (rng.random(999) < 0.5)[MELT.molecules]
    species = np.where(is_swapped, np.where(MELT.species == "4", "5", "4"), MELT.species)
    arrays = (species[order], MELT.molecules[order])
    transformed_frame = Frame(positions[order], MELT.cell @ rotation, PERIODIC, None, *arrays)
    expected, actual = UREA.compute_rows(MELT), UREA.compute_rows(transformed_frame)
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-9)
    np.testing.assert_array_equal(actual.row_of_atom, expected.row_of_atom[order])
    assert MoleculeDescriptors.from_frames([transformed_frame]) == UREA


def test_equivalent_types_are_merged_in_small_noisy_frame():
    frame = next(read_frames(DATA_DIRECTORY / "urea_form1" / "traj.dump.gz")).parse_atoms()
    assert MoleculeDescriptors.from_frames([frame]).groups == (("1",), ("2",), ("3",), ("4", "5"))


def test_values_and_derivatives_are_continuous_across_cutoff_and_axis_inversion():
    """A discontinuity in a value or derivative would make second differences converge slower."""
    water = molecule("H2O").positions
    descriptors = replace(MoleculeDescriptors.from_frames([make_molecular_grid("H2O")]), cutoff=8)

    def compute_max_second_difference(step_count):
        times = np.linspace(0, 1, step_count)[:, None, None]
        trajectory = water * np.where([0, 0, 1], 1 - 2 * times, 1) + (2 + 7 * times) * [0.6, 0, 0.8]
        dimer_positions = np.concatenate(
            [np.broadcast_to(water, trajectory.shape), trajectory], axis=1
        )
        positions = (dimer_positions + 50 * step_count * times).reshape(-1, 3)
        labels = (np.tile(list("OHH"), 2 * step_count), np.arange(2 * step_count).repeat(3))
        values = descriptors.compute_rows(
            Frame(positions, np.eye(3), ~PERIODIC, None, *labels)
        ).values
        assert not values[-1].any()
        return np.abs(np.diff(values.reshape(step_count, -1), 2, axis=0)).max()

    assert compute_max_second_difference(4000) < compute_max_second_difference(1000) / 12


@pytest.mark.parametrize(
    ("name", "degrees"),
    [
        ("H2O", [1, 2, 3]),
        ("CO2", [2, 4, 6]),
        ("CCl4", [3, 4, 6]),
        ("C6H6", [2, 4, 6]),
        ("C60", [6]),
    ],
)
def test_axis_degrees_match_molecular_symmetry(name, degrees):
    assert [
        axis.degree for axis in MoleculeDescriptors.from_frames([make_molecular_grid(name)]).axes
    ] == degrees


@pytest.mark.parametrize("has_numeric_types", [False, True])
def test_bond_detection_recovers_molecules_in_mixture(has_numeric_types):
    frame = make_molecular_grid(
        "CH3CONH2", "H2O", "CCl4", "CO2", "CH3SH", "C3H4_C3v", has_numeric_types=has_numeric_types
    )
    molecules = find_molecules(replace(frame, molecules=None))
    np.testing.assert_array_equal(molecules.molecule_of_atom + 1, frame.molecules)


@pytest.mark.parametrize("overrides", [{}, {"species": None}])
def test_bond_detection_recovers_molecules_in_hydrogen_bonded_melt(overrides):
    molecules = find_molecules(replace(MELT, molecules=np.zeros(len(MELT), int), **overrides))
    np.testing.assert_array_equal(molecules.molecule_of_atom + 1, MELT.molecules)


def test_positions_in_nanometres_require_molecule_ids():
    scaled_frame = replace(MELT, positions=MELT.positions / 10, cell=MELT.cell / 10)
    values = MoleculeDescriptors.from_frames([scaled_frame]).compute_rows(scaled_frame).values
    np.testing.assert_allclose(values, UREA.compute_rows(MELT).values, atol=1e-9)
    with pytest.raises(UserError, match="positions in Å"):
        find_molecules(replace(scaled_frame, molecules=None))


def test_chain_longer_than_cell_is_unwrapped():
    chain = np.arange(20)[:, None] * [1.2, 0.5, 0.2]
    order = np.random.default_rng(0).permutation(20)
    unwrapped_positions = unwrap_molecules(Frame(chain % 9, 9 * np.eye(3), PERIODIC), order[None])[
        0
    ]
    np.testing.assert_allclose(
        unwrapped_positions - unwrapped_positions[0], chain[order] - chain[order[0]], atol=1e-12
    )


def test_solvent_resembling_solute_fragment_has_no_rows():
    frame = make_molecular_grid("CH3CONH2", "CH3OH", "H2O", "H2O", grid_size=4)
    descriptors = MoleculeDescriptors.from_frames([frame])
    is_solute = frame.molecules % 4 == 1
    values, row_of_atom = descriptors.compute_rows(frame)
    np.testing.assert_array_equal(row_of_atom >= 0, is_solute)
    np.testing.assert_allclose(
        values, descriptors.compute_rows(frame.select_atoms(is_solute)).values
    )


@pytest.mark.parametrize(
    ("corrupt_ids", "message"),
    [
        (lambda mol: np.where(np.arange(len(mol)) == 33, 999, mol), "molecule 5 has 7 atoms"),
        (lambda mol: np.where(np.arange(len(mol)) // 3 == 11, 999, mol), "molecule 5 has 5 atoms"),
        (lambda mol: np.where(mol == 9, 5, mol), "molecule 5 has 16 atoms"),
    ],
)
def test_defective_molecule_raises_error_with_its_id(corrupt_ids, message):
    with pytest.raises(UserError, match=message):
        UREA.compute_rows(replace(MELT, molecules=corrupt_ids(MELT.molecules)))


def test_frame_without_fitted_molecule_type_is_rejected():
    with pytest.raises(UserError, match=r"no molecule has the 8 atoms .* has 3 atoms \(2 H, 1 O\)"):
        UREA.compute_rows(make_molecular_grid("H2O"))
