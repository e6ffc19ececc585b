"""`learn --molecules`, and `classify` and `describe` with its descriptors."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from molecules_support import DATA_DIRECTORY, read_columns, read_dump_frames, write_dump
from support import assert_user_error

from nn_class import atoms
from nn_class.molecules.coordinates import unwrap_molecules
from nn_class.trajectories.reader import read_frames

TRAINING_SOURCES = [
    f"{name.partition('_')[0]}={DATA_DIRECTORY / name}.dump.gz"
    for name in ("I_100", "IV_100", "melt_600")
]
TEST_PATHS = [DATA_DIRECTORY / f"{name}.dump.gz" for name in ("I_200", "IV_200", "melt_450")]


def test_network_is_robust_to_temperature_relabelling_surfaces_and_dilution(run_cli):
    result = run_cli("learn", "--molecules", *TRAINING_SOURCES, "-o", "urea.dat", "--nthreads", 1)
    assert (result.returncode, result.stderr) == (0, "")
    assert "2 of type 4/5" in result.stdout
    for class_number, path in enumerate(TEST_PATHS, 1):
        ((header, rows),) = read_dump_frames(path)
        for row in rows:
            row[2] = {"4": "5", "5": "4"}.get(row[2], row[2]) if int(row[1]) % 2 else row[2]
        write_dump("swapped.dump", [(header, rows)])
        run_cli("classify", "swapped.dump", "--weights", "urea.dat", "-o", "out.dump")
        assert (read_columns("out.dump", "structure") == class_number).mean() > 0.99

    crystal, melt = (next(read_frames(path)).parse_atoms() for path in TEST_PATHS[1:])
    unwrapped_positions = unwrap_molecules(crystal, np.arange(len(crystal)).reshape(-1, 8)).reshape(
        -1, 3
    )
    grain = replace(crystal, positions=unwrapped_positions, cell=3 * crystal.cell)
    assert atoms.classify(grain, weights="urea.dat").fractions["IV"] > 0.9
    solution = melt.select_atoms(melt.molecules % 15 == 0)
    assert atoms.classify(solution, weights="urea.dat").fractions["melt"] == 1


def test_learn_accepts_unit_cells_without_molecule_ids(tmp_path):
    """Dry ice has molecules along all four body diagonals; the second cell uses only one."""
    centres = 5.62 * np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]])[:, None] / 2
    diagonals = np.array([[1, 1, 1], [-1, 1, -1], [-1, -1, 1], [1, -1, -1]])[:, None]
    axial_offsets = np.array([0, 0.67, -0.67])[:, None]
    cells = {
        name: Atoms(
            "COO" * 4, (centres + axial_offsets * axes).reshape(-1, 3), cell=[5.62] * 3, pbc=True
        )
        for name, axes in {"crossed": diagonals, "parallel": diagonals[0]}.items()
    }
    atoms.learn(cells, tmp_path / "co2.dat", descriptors="molecules", workers=1)
    for name, cell in cells.items():
        supercell = cell.repeat(3)
        supercell.rattle(0.04)
        supercell.wrap()
        assert atoms.classify(supercell, weights=tmp_path / "co2.dat").fractions[name] == 1


def test_stored_network_counts_molecules_and_excludes_solvent(run_cli):
    ((header, rows),) = read_dump_frames(TEST_PATHS[1])
    for row in rows[:24]:
        row[2] = "6"
    write_dump("mixed.dump", [(header, rows)])
    outputs = ("-o", "out.dump", "--fractions", "f.csv")
    assert (
        run_cli(
            "classify", "mixed.dump", "--weights", DATA_DIRECTORY / "urea.dat", *outputs
        ).returncode
        == 0
    )
    assert read_columns("out.dump", "structure").ravel().tolist() == [0] * 24 + [2] * 177 * 8
    (table,) = np.genfromtxt("f.csv", delimiter=",", names=True, ndmin=1)
    assert (table["molecules"], table["IV"]) == (177, 1)


def test_describe_writes_one_row_per_molecule(run_cli):
    labels = ("--label", "I", "--label", "melt")
    assert (
        run_cli("describe", "--molecules", *TEST_PATHS[::2], *labels, "-o", "both.dat").returncode
        == 0
    )
    table = np.loadtxt("both.dat")
    assert table[:, 80:].tolist() == [[1, 0]] * 160 + [[0, 1]] * 180
    assert (
        run_cli("describe", TEST_PATHS[2], "--descriptors", "both.dat", "-o", "melt.dat").returncode
        == 0
    )
    np.testing.assert_array_equal(np.loadtxt("melt.dat"), table[160:, :80])


@pytest.mark.parametrize(
    "arguments",
    [
        ("classify", "bad.dump", "--weights", DATA_DIRECTORY / "urea.dat"),
        ("describe", "--molecules", "bad.dump"),
        ("learn", "--molecules", "I=bad.dump", TRAINING_SOURCES[2]),
    ],
)
def test_missing_atom_error_names_molecule_and_frame(run_cli, arguments):
    frames = read_dump_frames(DATA_DIRECTORY / "I_100.dump.gz")
    del frames[1][1][50]
    write_dump("bad.dump", frames)
    assert_user_error(run_cli(*arguments, "-o", "out"), "bad.dump: frame 2: molecule 7 has 7 atoms")
    assert not Path("out").exists()


def test_input_count_mismatch_is_rejected(run_cli):
    shutil.copy(DATA_DIRECTORY / "urea_form1" / "weight.txt", ".")
    result = run_cli(
        "classify",
        TEST_PATHS[0],
        "--weights",
        "weight.txt",
        "--descriptors",
        DATA_DIRECTORY / "urea.dat",
    )
    assert_user_error(result, "has 24 inputs", "80 descriptors")
