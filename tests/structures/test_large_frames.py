"""Large frames, which are processed in blocks and split among workers."""

from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from atoms_support import INTERFACE_DUMP, format_dump, make_rattled_crystal, read_dump
from scipy.spatial import KDTree
from support import assert_user_error, run_process

from nn_class.atoms import PrlDescriptors, classify, describe, pairs_within
from nn_class.descriptors import blockwise
from nn_class.geometry.frame import as_frame
from nn_class.geometry.nearest import find_nearest_neighbours
from nn_class.parallel.partition import select_workers_per_frame


@pytest.fixture(scope="module")
def interface():
    return read_dump(INTERFACE_DUMP)


@pytest.mark.parametrize(("name", "tolerance"), [("local-order", 1e-4), ("prl", 1e-10)])
def test_supercell_repeats_descriptors_of_original_frame(interface, name, tolerance):
    supercell = interface.repeat((3, 2, 6))
    supercell.set_cell([[1, 0, 0], [0, 1, 0], [1, -1, 1]] @ supercell.cell.array)
    supercell.rotate(40, (1, 2, 3), rotate_cell=True)
    expected = np.tile(describe(interface, name), (36, 1))
    assert np.abs(describe(supercell, name, workers=2) - expected).max() < tolerance


def test_neighbours_of_large_particle_in_gas_match_kdtree():
    particle = make_rattled_crystal("BCC", 38)
    lower_corner, upper_corner = particle.positions.min(axis=0), particle.positions.max(axis=0)
    gas_positions = np.random.default_rng(0).uniform(lower_corner, upper_corner, (3000, 3))
    points = np.concatenate([particle.positions, gas_positions])
    result = find_nearest_neighbours(as_frame(Atoms(positions=points)), 17)
    distances, indices = KDTree(points).query(points[result.atom_indices], 18)
    max_distance = 2 * np.sort(distances[:, -1])[(len(points) - 1) // 2]
    assert (result.is_isolated == (distances[:, -1] > max_distance)).all()
    assert 100 < result.is_isolated.sum() < 3000
    is_connected = ~result.is_isolated
    lengths = np.linalg.norm(result.vectors, axis=0).T * result.length_scale
    assert np.abs(lengths - distances[:, 1:])[is_connected].max() < 1e-4
    assert (result.atom_indices[result.neighbours.T] == indices[:, 1:])[is_connected].mean() > 0.999


def test_block_cache_size_is_independent_of_frame_length(monkeypatch):
    """The cell is triclinic, and its last vector is the longest."""
    block_counts, store_block = [], blockwise._BlockCache.store_block

    def record_block_count(cache, block, values):
        store_block(cache, block, values)
        block_counts.append(
            len(cache._values) // blockwise.ATOMS_PER_BLOCK - len(cache._free_offsets)
        )

    monkeypatch.setattr(blockwise._BlockCache, "store_block", record_block_count)
    atoms = bulk("Cu").repeat((14, 14, 400))
    assert classify(atoms, workers=1).fractions["FCC"] == 1
    assert len(block_counts) == 2 * 78
    assert max(block_counts) <= 12


@pytest.mark.parametrize(
    "command",
    [
        "classify in.dump --clusters --types 1 -o out.xyz.gz",
        "describe in.dump --descriptors prl --label-column type -o out.dat",
    ],
)
def test_split_frame_output_equals_serial_output(run_cli, tmp_path, interface, command):
    atoms = interface.repeat((3, 3, 4) if "classify" in command else (2, 2, 5))
    atoms.pbc = [True, False, True]
    assert select_workers_per_frame(len(atoms), 1, 2) == 2
    Path("in.dump").write_text(format_dump(atoms))
    arguments, output = command.split(), Path(command.split()[-1])
    serial_result = run_cli(*arguments, "--nthreads", 1)
    expected = (0, serial_result.stdout, "", output.read_bytes())
    for rank_count in (None, 3) if "classify" in command else (None,):
        output.unlink()
        result = run_process(*arguments, cwd=tmp_path, rank_count=rank_count)
        assert (result.returncode, result.stdout, result.stderr, output.read_bytes()) == expected


@pytest.mark.parametrize("rank_count", [None, 2])
def test_error_in_one_partition_stops_all_workers(tmp_path, interface, rank_count):
    *lines, last_line = format_dump(interface.repeat((2, 2, 5))).splitlines(keepends=True)
    for invalid_line, message in [
        (last_line.replace(".", ","), f"line {len(lines) + 1}: field 3"),
        ("7" + lines[-1], "at the same position"),
    ]:
        (tmp_path / "in.dump").write_text("".join(lines) + invalid_line)
        result = run_process(
            "classify", "in.dump", "-o", "out.dump", cwd=tmp_path, rank_count=rank_count
        )
        assert_user_error(result, message)
        assert [path.name for path in tmp_path.iterdir()] == ["in.dump"]


def test_frames_are_split_only_if_large_and_few():
    assert select_workers_per_frame(10**6, 1, 8) == select_workers_per_frame(10**6, 3, 8) == 8
    assert select_workers_per_frame(10**6, 8, 8) == select_workers_per_frame(10**6, 100, 8) == 0
    assert select_workers_per_frame(5000, 1, 8) == select_workers_per_frame(10**6, 1, 1) == 0


@pytest.mark.parametrize(("eta", "fade_start"), [(20, 6.2), (200, 1), (1e6, 6.2), (0, 0)])
def test_radial_sums_match_direct_evaluation(eta, fade_start):
    atoms = make_rattled_crystal("BCC", 3, noise=0.3)
    rows = describe(atoms, PrlDescriptors((), 7, (2.8, 6.3), eta, (7,), fade_start))
    i, _, _, r = pairs_within(as_frame(atoms), 6.4)
    switch = (1 + np.cos(np.pi * np.clip((r - fade_start) / (6.4 - fade_start), 0, 1))) / 2
    terms = [np.exp(-eta * (r - 2.8) ** 2), np.exp(-eta * (r - 6.3) ** 2), np.cos(7 * r)]
    assert np.abs(rows.T - [np.bincount(i, term * switch) for term in terms]).max() < 1e-11
