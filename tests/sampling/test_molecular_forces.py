"""Forces from the `molecules` set, against finite differences."""

from dataclasses import replace

import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule
from sampling_support import assert_close, compute_central_differences
from support import REPOSITORY_ROOT

from nn_class.descriptors.molecular import MoleculeDescriptors
from nn_class.geometry.frame import as_frame
from nn_class.sampling import PhaseFraction
from nn_class.trajectories.reader import read_frames

MOLECULE_DIRECTORY = REPOSITORY_ROOT / "tests" / "molecules" / "data"


def make_molecular_frame(*names, noise=0.02):
    """Return four molecules that cross the boundaries of a thin triclinic cell."""
    atoms = Atoms(cell=[[13, 0, 0], [2, 12, 0], [-1, 1.5, 6]], pbc=True)
    for index, grid_position in enumerate(np.ndindex(2, 2, 1)):
        monomer = molecule(names[index % len(names)])
        monomer.euler_rotate(70 * index, 15 * index, 25 * index)
        monomer.translate(np.divide(grid_position, 2) @ atoms.cell + 0.1 * index**2)
        atoms += monomer
    atoms.rattle(noise, seed=0)
    atoms.wrap()
    return atoms


def assert_gradient_matches_differences(descriptors, atoms):
    rows, backward = descriptors.differentiate(as_frame(atoms))
    np.testing.assert_allclose(rows, descriptors.compute_rows(as_frame(atoms)).values, atol=1e-12)
    grad_rows = np.random.default_rng(0).normal(size=rows.shape)
    gradient = backward(grad_rows)
    grad_positions, grad_strain = compute_central_differences(
        lambda displaced_atoms: np.vdot(
            grad_rows, descriptors.compute_rows(as_frame(displaced_atoms)).values
        ),
        atoms,
    )
    assert_close(gradient.positions[:3], grad_positions)
    assert_close(gradient.strain, grad_strain)
    assert np.abs(gradient.positions.sum(axis=0)).max() < 1e-10
    return gradient


@pytest.mark.parametrize("name", ["H2O", "CH3CONH2", "CH4", "C6H6"])
@pytest.mark.parametrize("periodic", [True, False])
def test_gradient_matches_differences_for_each_point_group(name, periodic):
    atoms = make_molecular_frame(name)
    descriptors = MoleculeDescriptors.from_frames([as_frame(atoms)])
    if not periodic:
        frame = as_frame(atoms)
        members = descriptors.find_member_atoms(frame)
        centres, offsets = descriptors.locate_molecules(frame, members)
        atoms.positions[members], atoms.pbc = centres.positions[:, None] + offsets.T, False
    # After the permutation, the three displaced atoms are at random sites of the molecules.
    assert_gradient_matches_differences(
        descriptors, atoms[np.random.default_rng(1).permutation(len(atoms))]
    )


def test_solvent_forces_are_zero():
    atoms = make_molecular_frame("CH3CONH2", "H2O")
    gradient = assert_gradient_matches_differences(
        MoleculeDescriptors.from_frames([as_frame(atoms)]), atoms
    )
    assert not gradient.positions[9:12].any()


@pytest.mark.parametrize("axes", [[], [(1, 0, 0, 1.0), (2, 0, 0, 1.0), (2, 1, 2, 1.0)]])
def test_gradient_is_correct_with_atom_at_molecule_centre(axes):
    descriptors = MoleculeDescriptors([["C"], ["O"]], [1, 2], 1, axes, 11.0)
    assert_gradient_matches_differences(descriptors, make_molecular_frame("CO2", noise=0))


def test_molecule_membership_is_cached_until_bonds_change(monkeypatch):
    frame = as_frame(make_molecular_frame("H2O"))
    descriptors, calls = MoleculeDescriptors.from_frames([frame]), []
    find_member_atoms = MoleculeDescriptors.find_member_atoms
    monkeypatch.setattr(
        MoleculeDescriptors,
        "find_member_atoms",
        lambda *a: calls.append(1) or find_member_atoms(*a),
    )
    differentiate = descriptors.differentiate
    rows, _ = differentiate(frame)
    differentiate(replace(frame, positions=frame.positions + 0.7))
    assert len(calls) == 1
    swapped_positions = frame.positions[[0, 4, 2, 3, 1, *range(5, 12)]]
    np.testing.assert_allclose(differentiate(replace(frame, positions=swapped_positions))[0], rows)


def test_urea_phase_fraction_gradient_matches_differences():
    frame = next(read_frames(MOLECULE_DIRECTORY / "melt_450.dump.gz")).parse_atoms()
    variable = PhaseFraction("I", MOLECULE_DIRECTORY / "urea.dat", softening=3)
    displacement = np.random.default_rng(0).normal(0, 1e-6, frame.positions.shape)
    forward_value, backward_value = (
        variable(replace(frame, positions=frame.positions + m))
        for m in (displacement, -displacement)
    )
    derivative = np.vdot(variable.gradient(frame).positions, displacement)
    assert derivative == pytest.approx((forward_value - backward_value) / 2, rel=1e-6, abs=0)
