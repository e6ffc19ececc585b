"""`learn`, evaluated on held-out LAMMPS frames of molybdenum and of alloys."""

import re

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from atoms_support import (
    FRAME_DIRECTORY,
    format_dump,
    get_error_message,
    make_rattled_crystal,
    make_unit_cell,
    read_dump,
)
from support import REPOSITORY_ROOT, run_process

from nn_class.atoms import classify, learn
from nn_class.errors import UserError
from nn_class.geometry.frame import as_frame
from nn_class.learning.sources import has_chemical_order


def compute_fraction(atoms, weights, name):
    return classify(atoms, weights).fractions[name]


def write_trajectory(path, names, first_seed=0):
    frames = (
        make_rattled_crystal(name, 4, seed=first_seed + index) for index, name in enumerate(names)
    )
    ase.io.write(path, list(frames))


def parse_confusion_matrix(stdout):
    rows = re.findall(r"^(\S+)((?: +\d+){2,}) +\S+$", stdout, re.M)
    return {name: list(map(int, counts.split())) for name, counts in rows}


def test_documented_example_learns_molybdenum_from_two_cells(run_cli, tmp_path):
    (tmp_path / "examples").symlink_to(REPOSITORY_ROOT / "examples")
    page = (REPOSITORY_ROOT / "docs" / "learn.md").read_text()
    learn_command, classify_command = re.findall(r"^nn-class (.*examples/.*)", page, re.M)
    result = run_cli(*learn_command.split())
    assert (result.returncode, result.stderr) == (0, "")
    assert list(parse_confusion_matrix(result.stdout)) == ["bcc", "a15", "other"]
    assert run_cli(*classify_command.split()).stderr == ""
    expected_classes = {"BCC_3000": "bcc", "A15_3000": "a15"}
    for name in (*expected_classes, "FCC_3000", "HCP_3000", "LIQ_3500"):
        atoms = read_dump(FRAME_DIRECTORY / f"{name}.dump.gz")
        assert (
            compute_fraction(atoms, "molybdenum.dat", expected_classes.get(name, "other")) > 0.98
        ), name
    assert compute_fraction(bulk("Li"), "molybdenum.dat", "bcc") == 1


@pytest.fixture(scope="module")
def alloy_weights(tmp_path_factory):
    """Weights learned from cells of two compounds and an element, and a thermal snapshot."""
    l12 = bulk("Cu", cubic=True)
    l12.symbols[0] = "Au"
    classes = {
        "B2": bulk("CsCl", "cesiumchloride", 4.1),
        "L12": l12,
        "fcc": bulk("Al"),
        "hcp": FRAME_DIRECTORY / "HCP_3000.dump.gz",
    }
    weights = tmp_path_factory.mktemp("alloys") / "weights.dat"
    assert learn(classes, weights, workers=1).classes == (*classes, "other")
    return weights


def test_chemical_order_is_independent_of_element_names(alloy_weights):
    assert (
        compute_fraction(ase.io.read(FRAME_DIRECTORY / "B2_NiAl.xyz.gz"), alloy_weights, "B2")
        > 0.98
    )
    assert (
        compute_fraction(ase.io.read(FRAME_DIRECTORY / "A2_NiAl.xyz.gz"), alloy_weights, "other")
        > 0.95
    )
    assert (
        compute_fraction(read_dump(FRAME_DIRECTORY / "BCC_3000.dump.gz"), alloy_weights, "other")
        > 0.98
    )


def test_elemental_cell_generalises_to_other_elements_and_alloys(alloy_weights):
    atoms = read_dump(FRAME_DIRECTORY / "FCC_3000.dump.gz")
    assert compute_fraction(atoms, alloy_weights, "fcc") > 0.98
    atoms.numbers = np.random.default_rng(0).choice([25, 26, 27, 28], len(atoms))
    assert compute_fraction(atoms, alloy_weights, "fcc") > 0.98


def test_thermal_snapshot_generalises_to_low_temperature(alloy_weights):
    assert (
        compute_fraction(
            read_dump(FRAME_DIRECTORY / "HCP_300_triclinic.dump.gz"), alloy_weights, "hcp"
        )
        > 0.98
    )


def test_antiphase_boundary_is_localised_to_its_plane(alloy_weights):
    atoms = bulk("NiAl", "cesiumchloride", 2.9).repeat((4, 4, 16))
    heights = atoms.positions[:, 2] / 2.9 + 0.25
    atoms.numbers[heights > 8] = 13 + 28 - atoms.numbers[heights > 8]
    atoms.rattle(0.1, seed=1)
    is_ordered = classify(atoms, alloy_weights).structure == 1
    distances = np.abs((heights + 4) % 8 - 4)
    assert is_ordered[distances < 0.5].mean() < 0.1
    assert is_ordered[distances > 2].mean() > 0.99


def test_random_alloy_has_no_chemical_order():
    ordered_frame, random_frame = (
        as_frame(ase.io.read(FRAME_DIRECTORY / f"{name}_NiAl.xyz.gz")) for name in ("B2", "A2")
    )
    assert has_chemical_order(ordered_frame)
    assert not has_chemical_order(random_frame)


def test_final_frames_of_trajectory_are_held_out(run_cli):
    write_trajectory("changes.xyz", ["BCC"] * 8 + ["FCC"] * 2)
    write_trajectory("fcc_1.xyz", ["FCC"] * 5, 10)
    write_trajectory("fcc_2.xyz", ["FCC"] * 5, 20)
    result = run_cli("learn", "z=changes.xyz", "a=fcc_*.xyz", "-o", "w.dat", "--nthreads", 1)
    assert parse_confusion_matrix(result.stdout) == {"z": [0, 128], "a": [0, 128]}
    assert "confuses z with a" in result.stderr
    assert "stays in one phase" in result.stderr
    assert classify(make_rattled_crystal("BCC", 4), "w.dat").classes == ("z", "a")


def test_weights_are_independent_of_worker_count_and_backed_up(run_cli, tmp_path):
    write_trajectory("bcc.xyz", ["BCC"] * 6)
    write_trajectory("hcp.xyz", ["HCP"] * 6)
    arguments = ("learn", "bcc=bcc.xyz", "hcp=hcp.xyz", "-o")
    (tmp_path / "serial.dat").write_text("old weights")
    serial_result = run_cli(*arguments, "serial.dat", "--nthreads", 1)
    assert (tmp_path / "serial.dat.bak1").read_text() == "old weights"
    forked_result = run_cli(*arguments, "forked.dat", "--nthreads", 3)
    mpi_result = run_process(*arguments, "ranks.dat", cwd=tmp_path, rank_count=2)
    assert (
        parse_confusion_matrix(serial_result.stdout)
        == parse_confusion_matrix(forked_result.stdout)
        == parse_confusion_matrix(mpi_result.stdout)
        != {}
    )
    assert (
        len({(tmp_path / f"{name}.dat").read_bytes() for name in ("serial", "forked", "ranks")})
        == 1
    )


def test_types_select_sublattice(tmp_path):
    def make_frames(structure):
        frames = [bulk("NaCl", structure, 5.6).repeat(4) for _ in range(5)]
        for seed, atoms in enumerate(frames):
            atoms.rattle(0.1, seed=seed)
        return frames

    classes = {"fcc": make_frames("rocksalt"), "sc": make_frames("cesiumchloride")}
    result = learn(classes, tmp_path / "w.dat", types="Cl", workers=1)
    assert result.descriptors.positions_only
    assert result.confusion.tolist() == [[64, 0], [0, 64]]
    assert compute_fraction(make_rattled_crystal("FCC", 4), tmp_path / "w.dat", "fcc") > 0.98


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cell.xyz", "is not CLASS=FILE"),
        ("a=missing.xyz", "missing.xyz"),
        ("a=run.dump", "two classes are required, got only a"),
        ("a=molecule.xyz", "not periodic"),
        ("a=twice.xyz", "twice.xyz"),
        ("a=cell.xyz --types Fe", "Mo"),
        ("a=cell.xyz --descriptors none", "no descriptor settings"),
        ("a=cell.xyz -o cell.xyz", "cell.xyz"),
    ],
)
def test_invalid_input_is_rejected_without_writing_files(run_cli, tmp_path, arguments, message):
    cell = make_unit_cell("BCC")
    ase.io.write("cell.xyz", cell)
    ase.io.write("twice.xyz", cell + cell)
    (tmp_path / "molecule.xyz").write_text("2\n\nH 0 0 0\nH 0 0 1\n")
    (tmp_path / "run.dump").write_text(format_dump(make_rattled_crystal("A15", 2)) * 3)
    original_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in get_error_message(
        run_cli("learn", "-o", "w.dat", "--nthreads", 1, *arguments.split())
    )
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_files


def test_oversized_perfect_cell_is_rejected(tmp_path):
    with pytest.raises(UserError, match="20,000 atoms"):
        learn({"fcc": bulk("Cu").repeat(28)}, tmp_path / "w.dat", workers=1)


def test_single_frame_files_form_one_trajectory(run_cli, tmp_path):
    for step in range(0, 1100, 100):
        atoms = make_rattled_crystal(
            "A15" if step < 900 else "BCC", (2, 2, 2) if step < 900 else (4, 4, 4), seed=step
        )
        atoms.set_cell(atoms.cell.standard_form()[0], scale_atoms=True)
        (tmp_path / f"dump.{step}").write_text(format_dump(atoms, step=step))
    write_trajectory("bcc.xyz", ["BCC"] * 10)
    result = run_cli("learn", "a15=dump.*", "bcc=bcc.xyz", "-o", "w.dat", "--nthreads", 1)
    assert "'dump.0 to dump.1000', 11 frames of 64 atoms" in result.stdout
    assert parse_confusion_matrix(result.stdout) == {"a15": [0, 128], "bcc": [0, 128]}
