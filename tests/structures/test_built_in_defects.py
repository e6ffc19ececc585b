"""The built-in network on defects, nuclei and crystals that are not in its training data."""

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.spacegroup import crystal
from atoms_support import FRAME_DIRECTORY, read_dump
from scipy.spatial import KDTree

from nn_class.atoms import classify

BCC, FCC, OTHER = 1, 2, 5


def read_trajectory(name):
    return ase.io.read(FRAME_DIRECTORY / f"{name}.dump.gz", ":", format="lammps-dump-text")


@pytest.mark.parametrize(
    ("name", "phase", "min_fraction"),
    [
        ("Ti_HCP_2096", "HCP", 0.945),
        ("Si_CD_1822", "cubic diamond", 0.995),
        ("NaCl_SC_1074", "simple cubic", 0.985),
    ],
)
def test_crystals_near_melting_point_are_recognised(name, phase, min_fraction):
    assert classify(read_dump(FRAME_DIRECTORY / f"{name}.dump.gz")).fractions[phase] >= min_fraction


def test_screw_dislocation_core_matches_common_neighbour_analysis():
    atoms = read_dump(FRAME_DIRECTORY / "Fe_screw_0.dump.gz")
    is_interior = np.hypot(*atoms.positions.T[:2]) < 22
    ids = np.flatnonzero(is_interior & (classify(atoms).structure != BCC)) + 1
    assert ids.tolist() == [611, 714, 715, 722, 723, 724]  # by common-neighbour analysis


def test_vacancy_neighbours_are_not_fcc_at_high_temperature():
    for atoms in read_trajectory("Cu_vac_1000"):
        box_lengths = atoms.cell.lengths()
        tree = KDTree(atoms.positions % box_lengths, boxsize=box_lengths)
        grid = np.indices((40, 40, 40)).reshape(3, -1).T / 40 * box_lengths
        vacancy = grid[tree.query(grid)[0].argmax()]
        non_fcc_atoms = set(np.flatnonzero(classify(atoms).structure != FCC))
        assert len(non_fcc_atoms & set(tree.query(vacancy, 12)[1])) >= max(
            9, len(non_fcc_atoms) - 2
        )


def test_fcc_seeds_are_detected_in_liquid():
    for atoms in read_trajectory("LJ_seeds"):
        fcc_counts = np.bincount(
            atoms.arrays["v_seed"].astype(int), classify(atoms).structure == FCC
        )
        assert fcc_counts[1] >= 25
        assert fcc_counts[2] >= 66
        assert fcc_counts[0] < 50  # of 2,720 liquid atoms


def test_single_stacking_planes_are_resolved_in_silicon():
    atoms = ase.io.read(FRAME_DIRECTORY / "Si_stack.xyz.gz")
    assert np.mean(classify(atoms).structure == 5 + atoms.arrays["truth"]) >= 0.99


def test_iron_with_interstitial_carbon_is_bcc():
    atoms = ase.io.read(FRAME_DIRECTORY / "Fe2atC.xyz.gz")
    assert classify(atoms).fractions["BCC"] >= 0.85
    assert classify(atoms, types=["Fe"]).fractions["BCC"] == 1


def test_compounds_are_classified_by_lattice():
    assert classify(bulk("GaAs", "zincblende", a=5.65)).fractions["cubic diamond"] == 1
    assert classify(bulk("AlN", "wurtzite", a=3.11, c=4.98)).fractions["hexagonal diamond"] == 1
    assert classify(bulk("MgO", "rocksalt", a=4.2)).fractions["simple cubic"] == 1


def test_unknown_crystals_are_classified_as_other():
    omega = crystal(
        "Zr2",
        [(0, 0, 0), (1 / 3, 2 / 3, 0.5)],
        spacegroup=191,
        cellpar=[5.04, 5.04, 3.14, 90, 90, 120],
    )
    for atoms in (
        ase.io.read(FRAME_DIRECTORY / "alphaU.xyz.gz"),
        omega,
        bulk("CaF2", "fluorite", a=5.46),
    ):
        assert classify(atoms).fractions["other"] >= 0.95
