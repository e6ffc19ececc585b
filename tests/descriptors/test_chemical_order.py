"""The chemical-order set, against counts of neighbours in textbook crystals."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from atoms_support import FRAME_DIRECTORY, read_dump
from scipy.special import eval_legendre

from nn_class.atoms import ChemicalOrderDescriptors, describe

COLUMNS = ChemicalOrderDescriptors().columns


def compute_columns(atoms):
    return dict(zip(COLUMNS, describe(atoms, "chemical-order").T, strict=True))


def make_fcc_cell(symbols):
    atoms = bulk("Cu", cubic=True)
    atoms.symbols = symbols
    return atoms


@pytest.mark.parametrize(
    ("atoms", "expected"),
    [
        (make_fcc_cell("Cu4"), [0] * 4),
        (make_fcc_cell("AuCu3"), [1, 1 / 3, 1 / 3, 1 / 3]),
        (make_fcc_cell("Au2Cu2"), [2 / 3] * 4),
        (bulk("NaCl", "rocksalt", 5.6), [1, 1]),
        (bulk("ZnS", "zincblende", 5.4), [1, 1]),
    ],
)
def test_unlike_near_equals_fraction_of_unlike_nearest_neighbours(atoms, expected):
    assert compute_columns(atoms)["unlike_near"] == pytest.approx(expected, abs=1e-4)


def test_unlike_q_l_matches_addition_theorem():
    cosines = np.array([1, 0, -1, 0])  # of the angles between the four Au neighbours of a Cu atom
    actual = compute_columns(make_fcc_cell("AuCu3"))
    for degree in (1, 2, 3):
        expected = (4 * eval_legendre(degree, cosines).sum()).clip(0) ** 0.5 / 12
        assert actual[f"unlike_q{degree}"][1:] == pytest.approx(expected, abs=1e-3)
    assert actual["mean_unlike"] == pytest.approx([1 / 3, *[5 / 9] * 3], abs=1e-4)
    assert actual["unlike_of_unlike"] == pytest.approx([1 / 3] * 4, abs=1e-4)


def test_values_are_invariant_to_species_names_rotation_and_unit():
    atoms = read_dump(FRAME_DIRECTORY / "FCC_3000.dump.gz")
    species_indices = np.random.default_rng(0).integers(3, size=len(atoms))
    atoms.numbers = np.array([13, 28, 79])[species_indices]
    transformed_atoms = Atoms(
        np.array([92, 1, 30])[species_indices], atoms.positions / 10, cell=atoms.cell / 10, pbc=True
    )
    transformed_atoms.rotate(40, (1, 2, 3), rotate_cell=True)
    rows = describe(atoms, "chemical-order")
    assert describe(transformed_atoms, "chemical-order") == pytest.approx(rows, abs=2e-3)
    scale_free_rows = describe(atoms, "scale-free")
    assert rows[:, : scale_free_rows.shape[1]] == pytest.approx(scale_free_rows, abs=1e-5)
    assert compute_columns(atoms)["unlike"].mean() == pytest.approx(2 / 3, abs=0.02)
