"""Frames and assertions that the tests of trajectory readers share."""

import numpy as np
import pytest
from ase.geometry import find_mic
from atoms_support import FRAME_DIRECTORY, make_triclinic_crystal

from nn_class.trajectories.reader import read_frames

EDGE_CASE_DIRECTORY = FRAME_DIRECTORY / "faults"


def parse_frames(path):
    return [frame.parse_atoms() for frame in read_frames(path)]


def assert_same_geometry(actual, atoms, tolerance=1e-7):
    assert np.abs(find_mic(actual.positions - atoms.positions, atoms.cell)[0]).max() < tolerance
    assert np.asarray(actual.cell) == pytest.approx(atoms.cell.array, abs=10 * tolerance)


def make_alloy(seed=0):
    atoms = make_triclinic_crystal(seed=seed)
    atoms.symbols = "Ni40Al24"
    return atoms
