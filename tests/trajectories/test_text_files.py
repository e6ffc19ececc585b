"""Dump, XYZ and POSCAR input and output, with ASE as the reference implementation."""

import gzip
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.constraints import FixAtoms
from atoms_support import (
    INTERFACE_DUMP,
    format_dump,
    get_error_message,
    make_rattled_crystal,
    make_triclinic_crystal,
    make_unit_cell,
    read_dump,
)
from support import run_process

from nn_class.atoms import classify, describe

PHASES = ["BCC", "FCC", "HCP", "sc"]


def run_describe(run_cli, path, *options):
    result = run_cli("describe", path, "--descriptors", "prl", "-o", "table.dat", *options)
    assert result.returncode == 0, result.stderr
    return np.loadtxt("table.dat", ndmin=2)


def has_same_descriptors(table, atoms):
    return np.allclose(table, describe(atoms, "prl"), rtol=0, atol=1e-5)


@pytest.mark.parametrize("periodic", [(True, True, True), (True, False, False)])
@pytest.mark.parametrize(
    "columns",
    ["id type x y z", "zs id xs element ys", "xu yu zu c_pe[1] id", "id xsu ysu zsu"],
)
def test_dump_result_is_independent_of_coordinate_style(run_cli, columns, periodic):
    atoms = make_triclinic_crystal()
    atoms.pbc = periodic
    text = format_dump(atoms, columns, order=np.random.default_rng(0).permutation(len(atoms)))
    Path("in.gz").write_bytes(gzip.compress(b"ITEM: UNITS\nmetal\n" + text.encode()))
    assert has_same_descriptors(run_describe(run_cli, "in.gz"), atoms)

    assert run_cli("classify", "in.gz", "-o", "out.dump").returncode == 0
    output_lines, input_lines = Path("out.dump").read_text().splitlines()[2:], text.splitlines()
    assert output_lines[:8] == input_lines[:8]
    assert output_lines[8] == input_lines[8] + (
        " structure p_BCC p_FCC p_HCP p_A15 p_other"
        " p_cubic_diamond p_hexagonal_diamond p_simple_cubic"
    )
    assert [line.split()[:-9] for line in output_lines[9:]] == [
        line.split() for line in input_lines[9:]
    ]

    assert run_cli("classify", "in.gz", "-o", "out.xyz").returncode == 0
    output_atoms, expected = ase.io.read("out.xyz"), classify(atoms)
    output_atoms = output_atoms[output_atoms.arrays["id"].argsort()]
    assert has_same_descriptors(describe(output_atoms, "prl"), atoms)
    assert (output_atoms.arrays["structure"] == expected.structure).all()
    assert output_atoms.arrays["p_FCC"] == pytest.approx(expected.probabilities[:, 1], abs=1e-3)


@pytest.mark.parametrize("geometry", ["rotated", "triclinic", "slab", "cluster"])
def test_extended_xyz_output_preserves_input_columns(run_cli, geometry):
    atoms = make_triclinic_crystal() if geometry == "triclinic" else make_rattled_crystal("FCC", 4)
    if geometry in ("slab", "cluster"):
        atoms.pbc = [geometry == "slab", geometry == "slab", False]
        atoms.cell[~atoms.pbc] = 0
    atoms.info["note"] = "two words"
    atoms.arrays |= {"spin": atoms.positions * 2, "fixed": atoms.positions[:, 0] > 5}
    ase.io.write("in.xyz", atoms)
    assert run_cli("classify", "in.xyz", "-o", "out.xyz").returncode == 0
    output_atoms = ase.io.read("out.xyz")
    assert (output_atoms.info["note"], output_atoms.get_chemical_formula()) == ("two words", "Mo64")
    assert (output_atoms.arrays["fixed"] == atoms.arrays["fixed"]).all()
    assert (output_atoms.arrays["structure"] == classify(atoms).structure).all()

    assert run_cli("classify", "in.xyz", "-o", "out.dump").returncode == 0
    assert has_same_descriptors(run_describe(run_cli, "out.dump"), atoms)
    assert has_same_descriptors(describe(read_dump("out.dump"), "prl"), atoms)
    lines = Path("out.dump").read_text().splitlines()
    assert lines[8].startswith(
        "ITEM: ATOMS element x y z spin[1] spin[2] spin[3] fixed id structure"
    )
    assert [line.split()[7] == "1" for line in lines[9:]] == atoms.arrays["fixed"].tolist()


def test_mixed_wrapped_and_unwrapped_axes_require_orthogonal_box(run_cli):
    atoms = make_rattled_crystal("A15", 2)
    Path("in.dump").write_text(format_dump(atoms, "id x y zu"))
    assert has_same_descriptors(run_describe(run_cli, "in.dump"), atoms)
    Path("in.dump").write_text(format_dump(make_triclinic_crystal(), "id x y zu"))
    assert "no positions" in get_error_message(run_cli("classify", "in.dump"))


def test_poscar_with_cell_smaller_than_cutoff_is_classified(run_cli):
    atoms = make_unit_cell("HCP")
    atoms.set_constraint(FixAtoms([0]))
    ase.io.write("POSCAR", atoms, direct=True)
    Path("POSCAR").write_text("2\n" + Path("POSCAR").read_text().partition("\n")[2])
    assert has_same_descriptors(run_describe(run_cli, "POSCAR"), atoms)
    assert run_cli("classify", "POSCAR", "-o", "out.xyz").returncode == 0
    assert ase.io.read("out.xyz").arrays["structure"].tolist() == [3, 3]


def test_plain_xyz_is_non_periodic_and_emits_warning(run_cli):
    Path("in.xyz").write_bytes(b'\xef\xbb\xbf2\r\nmy "dimer"\r\nCu 0 0 0 7\r\nCu 0 0 2.5 8')
    result = run_cli("classify", "in.xyz", "-o", "out.xyz")
    assert "there is no cell" in result.stderr
    arrays = ase.io.read("out.xyz").arrays
    assert (arrays["structure"].tolist(), arrays["extra_1"].tolist()) == ([5, 5], [7, 8])


def test_classify_output_is_valid_input_for_classify_and_describe(run_cli):
    assert run_cli("classify", INTERFACE_DUMP, "-o", "once.xyz").returncode == 0
    assert run_cli("classify", "once.xyz", "-o", "twice.xyz").returncode == 0
    arrays = ase.io.read("twice.xyz").arrays
    assert (arrays["old_structure"] == arrays["structure"]).all()
    labels = run_describe(run_cli, "once.xyz", "--label-column", "structure")[:, 14:]
    assert (labels == np.eye(5)[arrays["structure"][arrays["id"].argsort()] - 1]).all()


def make_dump_frames(frame_count):
    return [
        format_dump(make_triclinic_crystal(PHASES[n % 4], seed=n), step=100 * n)
        for n in range(frame_count)
    ]


def test_fractions_are_printed_written_and_plotted(run_cli):
    empty_frame = format_dump(make_triclinic_crystal()[:0], step=900)
    Path("in.dump").write_text("".join(make_dump_frames(4)) + empty_frame)
    result = run_cli(
        "classify", "in.dump", "--fractions", "f.csv", "--plot", "f.svg", "-o", "o.xyz"
    )
    assert result.stdout.splitlines()[2].split()[:5] == ["2", "100", "64", "0.00%", "100.00%"]
    table = np.loadtxt("f.csv", delimiter=",", skiprows=1)
    assert table[:, 1].tolist() == [0, 100, 200, 300, 900]
    assert table[:, 3:].tolist() == [*np.eye(8)[[0, 1, 2, 7]].tolist(), [0] * 8]
    assert "Timestep" in Path("f.svg").read_text()
    assert [len(frame) for frame in ase.io.read("o.xyz", ":")] == [64, 64, 128, 64, 0]


@pytest.mark.parametrize("prefix_length", [3, 15, 20, 60, 150, 260, 1000, -40, -9, -4])
def test_truncated_frame_emits_warning_and_complete_frames_are_written(run_cli, prefix_length):
    first_frame, second_frame = make_dump_frames(2)
    Path("in.dump").write_text(first_frame + second_frame[:prefix_length])
    result = run_cli("classify", "in.dump", "-o", "out.dump")
    assert (result.returncode, "frame 2 is truncated" in result.stderr) == (0, True)
    assert len(Path("out.dump").read_text().splitlines()) == len(first_frame.splitlines())
    Path("in.dump").write_text(second_frame[:prefix_length])
    assert "nn-class: in.dump" in get_error_message(run_cli("classify", "in.dump"))


def test_wrong_xyz_atom_count_is_not_reported_as_truncation(run_cli):
    ase.io.write("in.xyz", [make_unit_cell("HCP")] * 3)
    lines = Path("in.xyz").read_text().splitlines(keepends=True)
    Path("in.xyz").write_text("".join([*lines[:4], "20\n", *lines[5:]]))
    assert "line 9: a new frame starts" in get_error_message(run_cli("classify", "in.xyz"))


def test_multiple_input_files_are_concatenated(run_cli):
    Path("dump.0").write_text(make_dump_frames(1)[0])
    ase.io.write("XDATCAR", [make_rattled_crystal("HCP"), make_rattled_crystal("HCP", seed=1)])
    assert run_cli("classify", "dump.0", "XDATCAR", "--fractions", "f.csv").returncode == 0
    table = np.genfromtxt("f.csv", delimiter=",", names=True)
    assert (table["frame"].tolist(), table["HCP"].tolist()) == ([1, 2, 3], [0, 1, 1])


def test_truncated_gzip_yields_complete_frames(run_cli):
    Path("in.gz").write_bytes(gzip.compress("".join(make_dump_frames(4)).encode())[:-300])
    result = run_cli("classify", "in.gz")
    assert "frame 4 is truncated" in result.stderr
    assert len(result.stdout.splitlines()) == 4


@pytest.mark.parametrize(
    ("line_number", "replacement", "message"),
    [
        (84, "2 1 0.5 nan 1\n", "line 84: field 4 must be a finite number, got 'nan'"),
        (84, "2 1 0,5 1 1\n", "line 84: field 3 must be a finite number, got '0,5'"),
        (84, "2 1 0.5 1\n", "line 84: '2 1 0.5 1' has 4 fields"),
        (84, "", "line 146: 'ITEM: TIMESTEP' has 2 fields"),
        (77, "6400\n", "line 147: a new frame starts"),
        (77, "many\n", "line 77: expected the number of atoms, got 'many'"),
        (82, "ITEM: ATOMS id type x y vz\n", "line 82: the atoms have no positions"),
        (80, "0 1\n", "box bounds must be 3 finite numbers"),
        (84, None, "frame 2: atoms 1 and 2 are at the same position"),
    ],
)
def test_corrupt_input_reports_line_and_preserves_existing_output(
    run_cli, tmp_path, line_number, replacement, message
):
    lines = "".join(make_dump_frames(3)).splitlines(keepends=True)
    lines[line_number - 1] = "2" + lines[82][1:] if replacement is None else replacement
    Path("in.dump").write_text("".join(lines))
    Path("out.dump").write_text("old")
    assert message in get_error_message(run_cli("classify", "in.dump", "-o", "out.dump"))
    assert Path("out.dump").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.dump", "out.dump"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("classify in.dump -o in.dump", "would overwrite the trajectory"),
        ("describe in.dump -o in.dump", "would overwrite the trajectory"),
        ("classify in.dump -o out.cif", "cannot be a .cif file"),
        ("classify missing.dump", "cannot read"),
        ("classify notes.txt", "cannot detect the format of this text file"),
        ("classify in.dump --plot a.doc", "unsupported figure format"),
        ("describe in.dump -o t --label BBC", "must be one of the classes"),
        ("describe in.dump -o t --label BCC --label FCC", "2 labels for 1"),
        ("describe in.dump -o t --label-column x", "not a class from 1 to 5"),
        ("describe in.dump -o t --cutoff 5", "The switching function must start"),
        ("describe in.dump -o t --descriptors scale-free --eta 3", "--eta requires"),
    ],
)
def test_invalid_arguments_fail_without_modifying_input(run_cli, arguments, message):
    Path("in.dump").write_text(make_dump_frames(1)[0])
    Path("notes.txt").write_text("some\nwords\n")
    assert message in get_error_message(run_cli(*arguments.split()))
    assert Path("in.dump").read_text() == make_dump_frames(1)[0]


def test_parallel_output_equals_serial_output(run_cli, tmp_path):
    frames = make_dump_frames(32)
    Path("a.dump").write_text("".join(frames)[:-500])
    Path("b.dump").write_text("".join(frames[:5]))
    commands = [
        "classify a.dump -o out",
        "describe a.dump b.dump --every 3 --label BCC --label liquid -o out",
    ]
    for arguments in map(str.split, commands):
        serial_result = run_cli(*arguments, "--nthreads", 1)
        expected = (0, serial_result.stdout, serial_result.stderr, Path("out").read_bytes())
        for rank_count in (None, 3):
            Path("out").unlink()
            result = run_process(*arguments, cwd=tmp_path, rank_count=rank_count)
            assert (
                result.returncode,
                result.stdout,
                result.stderr,
                Path("out").read_bytes(),
            ) == expected
    assert "from 13 frames" in serial_result.stdout
    assert np.loadtxt("out")[[0, -1], 50:].tolist() == [[1, 0, 0, 0, 0], [0, 0, 0, 0, 1]]


def test_result_and_warning_of_last_frame_reach_root_from_other_rank(tmp_path):
    (tmp_path / "a.dump").write_text(make_dump_frames(1)[0])
    (tmp_path / "b.xyz").write_text("2\n\nCu 0 0 0\nCu 0 0 2.5\n")

    arguments = ["classify", "a.dump", "b.xyz", "--fractions", "f.csv"]
    result = run_process(*arguments, cwd=tmp_path, rank_count=2)

    assert result.stderr.count("b.xyz: there is no cell") == 1
    assert np.genfromtxt(tmp_path / "f.csv", delimiter=",", names=True)["atoms"].tolist() == [64, 2]


def test_decreasing_timestep_within_file_emits_no_warning(run_cli):
    Path("in.dump").write_text("".join(reversed(make_dump_frames(2))))
    result = run_cli("classify", "in.dump")
    assert (result.returncode, result.stderr) == (0, "")
