"""Supercells and thermal displacements."""

import numpy as np
import pytest
from ase.build import bulk

from nn_class.atoms import Frame, pairs_within
from nn_class.geometry.displacement import (
    compute_bond_length,
    generate_thermal_frames,
    make_supercell,
)


def make_frame(atoms):
    return Frame(atoms.positions, atoms.cell.array, atoms.pbc, species=np.array(atoms.symbols))


def test_supercell_of_skewed_cell_preserves_crystal_structure():
    rocksalt = bulk("NaCl", "rocksalt", a=5.6)
    rocksalt.set_cell([[1, 0, 0], [7, 1, 0], [-3, 5, 1]] @ rocksalt.cell.array)
    supercell = make_supercell(make_frame(rocksalt), 400)
    pairs = pairs_within(supercell, 3)
    assert 300 < len(supercell) < 500
    assert compute_bond_length(supercell) == pytest.approx(2.8)
    assert (np.bincount(pairs.i) == 6).all()
    assert (supercell.species[pairs.i] != supercell.species[pairs.j]).all()


@pytest.mark.parametrize("element", ["Cu", "Si"])
def test_displacements_match_amplitude_without_overlap(element):
    supercell = make_supercell(make_frame(bulk(element)), 400)
    bond_length, rng = compute_bond_length(supercell), np.random.default_rng(0)
    pairs = pairs_within(supercell, 1.1 * bond_length)
    static_frame, small_amplitude_frame, large_amplitude_frame = generate_thermal_frames(
        supercell, [0, 0.03, 0.12], rng, strain=0
    )
    displacements = small_amplitude_frame.positions - supercell.positions
    assert (static_frame.positions == supercell.positions).all()
    assert np.std(displacements[pairs.j] - displacements[pairs.i]) == pytest.approx(
        0.03 * 2**0.5 * bond_length, rel=0.01
    )
    assert pairs_within(large_amplitude_frame, bond_length).distances.min() > 0.78 * bond_length
