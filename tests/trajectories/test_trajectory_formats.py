"""Format detection and parsing. The edge cases in data/frames/faults are all FCC copper."""

import bz2
import gzip
import lzma
import shutil
import tarfile
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import ase.io
import numpy as np
import pytest
from atoms_support import (
    format_dump,
    get_error_message,
    make_rattled_crystal,
    make_triclinic_crystal,
    read_dump,
)
from trajectories_support import EDGE_CASE_DIRECTORY, assert_same_geometry, make_alloy, parse_frames
from xopen import xopen

from nn_class.atoms import classify_frames
from nn_class.errors import UserError
from nn_class.formats.table import open_table
from nn_class.trajectories.reader import read_frames

FCC_BASIS = np.array([[0, 0, 0], [0, 1, 1], [1, 1, 0], [1, 0, 1]]) / 2
# The number of complete frames, and the expected warning.
PERIODIC_FILES = {
    "POSCAR_no_species": (1, ""),
    "POSCAR_type1": (1, ""),
    "XDATCAR_blank_line": (3, ""),
    "XDATCAR_cut": (2, "frame 3 is truncated"),
    "XDATCAR_cut_in_number": (2, "frame 3 is truncated"),
    "XDATCAR_glued": (1, ""),
    "XDATCAR_slash": (2, ""),
    "XDATCAR_symbols": (2, ""),
    "XDATCAR_two_headers": (2, ""),
    "colname.dump": (1, ""),
    "cu.data": (1, ""),
    "dashed_key.xyz": (1, ""),
    "with_Z.xyz": (1, ""),
}
NON_PERIODIC_FILES = ["cellkey.xyz", "free_comment.xyz"]
PROCESSOR_DUMPS = ["part.1.dump", "part.0.dump"]


def run_classify(run_cli, *arguments):
    result = run_cli("classify", *arguments, "--fractions", "f.csv")
    assert result.returncode == 0, result.stderr
    return np.genfromtxt("f.csv", delimiter=",", names=True, ndmin=1), result.stderr


def test_every_edge_case_file_is_covered():
    assert {path.name for path in EDGE_CASE_DIRECTORY.iterdir()} == {
        *PERIODIC_FILES,
        *NON_PERIODIC_FILES,
        *PROCESSOR_DUMPS,
    }


@pytest.mark.parametrize("name", PERIODIC_FILES)
@pytest.mark.parametrize(
    ("output", "ase_format"), [("o.dump", "lammps-dump-text"), ("o.xyz", "extxyz")]
)
def test_edge_case_files_yield_all_complete_frames(run_cli, name, output, ase_format):
    frame_count, warning = PERIODIC_FILES[name]
    table, stderr = run_classify(run_cli, EDGE_CASE_DIRECTORY / name, "-o", output)
    assert table["FCC"].tolist() == [1] * frame_count
    assert warning in stderr if warning else not stderr
    for atoms in ase.io.read(output, ":", format=ase_format):
        assert sorted(atoms.get_scaled_positions().round(7).tolist()) == sorted(FCC_BASIS.tolist())


def test_columns_that_shadow_positions_are_renamed(run_cli):
    comment = 'Lattice="3.6 0 0 0 3.6 0 0 0 3.6" Properties=species:S:1:Z:I:1:pos:R:3:'
    Path("in.xyz").write_text(f"1\n{comment}xu:R:1:Positions:R:3\nCu 29 1 2 3 9 7 7 7\n")
    assert run_cli("classify", "in.xyz", "-o", "o.dump").returncode == 0
    assert "ATOMS element old_Z x y z old_xu Positions[1]" in Path("o.dump").read_text()
    assert run_cli("classify", "in.xyz", "-o", "o.xyz").returncode == 0
    assert ":pos:R:3:xu:R:1:old_Positions:R:3:" in Path("o.xyz").read_text()
    text = (EDGE_CASE_DIRECTORY / "colname.dump").read_text()
    Path("in.dump").write_text(text.replace("id type X Y Z", "id Z x y z"))
    assert run_cli("classify", "in.dump", "-o", "o.dump").returncode == 0
    assert "ATOMS id old_Z x y z structure" in Path("o.dump").read_text()


@pytest.mark.parametrize("name", NON_PERIODIC_FILES)
def test_missing_cell_emits_warning(run_cli, name):
    assert "there is no cell" in run_classify(run_cli, EDGE_CASE_DIRECTORY / name, "-o", "o.xyz")[1]
    assert not ase.io.read("o.xyz").pbc.any()
    with pytest.warns(UserWarning, match="there is no cell"):
        list(classify_frames(EDGE_CASE_DIRECTORY / name))


@pytest.mark.parametrize(
    "comment",
    [
        'note="Lattice=\\"1 0 0 0 1 0 0 0 1\\" step=3" Lattice="4 0 0 0 5 0 0 0 6" step=7',
        "Lattice=[[4, 0, 0], [0, 5, 0], [0, 0, 6]] pbc=[T, T, T] a.b-c='pbc=F x' Step=7",
        '"my pbc"=F lattice = {4 0 0 0 5 0 0 0 6} flag no-pbc=F timestep = 7',
        'empty= Lattice="4 5 6" list=["pbc=F", "x"] step=7',
    ],
)
def test_xyz_comment_is_parsed_by_extxyz_grammar(tmp_path, comment):
    (tmp_path / "a.xyz").write_text(f"1\n{comment}\nCu 0 0 0\n")
    (frame,) = read_frames(tmp_path / "a.xyz")
    assert (frame.box.cell == np.diag([4, 5, 6])).all()
    assert (frame.box.periodic.all(), frame.timestep) == (True, 7)


def test_per_processor_dumps_are_merged(run_cli):
    table, stderr = run_classify(
        run_cli, *(EDGE_CASE_DIRECTORY / name for name in PROCESSOR_DUMPS), "-o", "o.dump"
    )
    assert (table["atoms"].tolist(), table["FCC"].tolist(), stderr) == ([64], [1], "")
    assert len(read_dump("o.dump")) == 64
    assert [
        result.row_count
        for result in classify_frames([EDGE_CASE_DIRECTORY / name for name in PROCESSOR_DUMPS])
    ] == [64]


@pytest.mark.parametrize("columns", ["id type x y z", "type xu yu zu"])
def test_per_processor_dumps_are_grouped_by_run(run_cli, columns):
    for run_index in range(2):
        atoms = make_rattled_crystal("A15", 3, seed=run_index)
        domains = (atoms.get_scaled_positions()[:, 0] * 3).astype(int)
        for rank in range(4):  # the last rank has no atoms
            atom_indices = np.flatnonzero(domains == rank)
            texts = [format_dump(atoms, columns, step, atom_indices) for step in (0, 50)]
            Path(f"r{run_index}.{rank}").write_text(
                "".join(texts).replace("\n216\n", f"\n{len(atom_indices)}\n")
            )
        Path(f"whole{run_index}").write_text(format_dump(atoms, columns))
    table, _ = run_classify(
        run_cli, *(f"r{run_index}.{rank}" for rank in range(4) for run_index in range(2))
    )
    assert (table["atoms"].tolist(), table["A15"].tolist()) == ([216] * 4, [1] * 4)
    assert run_classify(run_cli, "whole0", "whole1")[0]["atoms"].tolist() == [216, 216]

    text = Path("r0.1").read_text()
    Path("r0.1").write_text(text[: text.rindex("ITEM: TIMESTEP")])
    table, stderr = run_classify(run_cli, "r0.0", "r0.1", "r0.2")
    assert (len(table), "r0.1: frame 2 is truncated" in stderr) == (1, True)
    Path("r0.1").write_text(text.replace("\n50\n", "\n60\n"))
    assert "does not match" in get_error_message(run_cli("classify", "r0.0", "r0.1", "r0.2"))


def test_decreasing_timestep_between_files_emits_warning(run_cli):
    for step in (0, 200, 1000):
        Path(f"dump.{step}").write_text(format_dump(make_triclinic_crystal(), step=step))
    table, stderr = run_classify(run_cli, "dump.0", "dump.1000", "dump.200")
    assert table["timestep"].tolist() == [0, 1000, 200]
    assert "decrease, from 1000 in 'dump.1000' to 200 in 'dump.200'" in stderr
    assert run_classify(run_cli, "dump.0", "dump.200", "dump.1000")[1] == ""


@pytest.mark.parametrize(
    ("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", None)]
)
def test_output_compression_is_selected_by_suffix(run_cli, suffix, library):
    def decompress_file(name):
        with (library.open if library else xopen)(f"{name}.{suffix}", "rb") as file:
            assert Path(f"{name}.{suffix}").stat().st_size < Path(name).stat().st_size
            return file.read()

    Path("in.dump").write_text(
        "".join(format_dump(make_triclinic_crystal(seed=n), step=n) for n in range(3))
    )
    for extension in ("", f".{suffix}"):
        assert run_cli("classify", "in.dump", "-o", f"o.dump{extension}").returncode == 0
        assert run_cli("describe", f"o.dump{extension}", "-o", f"a.dat{extension}").returncode == 0
        assert (
            run_cli(
                "describe", f"o.dump{extension}", "-o", f"b.dat{extension}", "--every", 2
            ).returncode
            == 0
        )
        result = run_cli(
            "label", f"A=a.dat{extension}", f"B=b.dat{extension}", "-o", f"train.dat{extension}"
        )
        assert (result.returncode, result.stderr) == (0, "")
    for name in ("o.dump", "a.dat", "train.dat"):
        assert decompress_file(name) == Path(name).read_bytes()
    assert run_cli("init", f"train.dat.{suffix}").stderr == ""
    assert " A B" in Path("input.dat").read_text()
    table, rows = open_table(f"train.dat.{suffix}"), np.loadtxt("train.dat")
    partitions = [np.concatenate(list(table.iter_chunks(None, rank, 3, 9000))) for rank in range(3)]
    assert sorted(np.concatenate(partitions).tolist()) == sorted(rows.tolist())

    compressed_data = Path(f"o.dump.{suffix}").read_bytes()
    if suffix == "gz":  # OVITO only reads the first gzip member
        assert zlib.decompressobj(31).decompress(compressed_data) == Path("o.dump").read_bytes()
    Path("short").write_bytes(compressed_data[:-200])
    result = run_cli("classify", "short")  # zstd discards the last block, which is the only one
    assert f"frame {1 if suffix == 'zst' else 3} is truncated" in result.stderr
    Path("damaged").write_bytes(compressed_data[:300] + bytes(range(99)) + compressed_data[399:])
    # Depending on the codec, the decompressor or the parser detects the corruption first.
    assert get_error_message(run_cli("classify", "damaged")).startswith("nn-class: damaged")
    shutil.copy("in.dump", f"plain.{suffix}")
    assert len(run_classify(run_cli, f"plain.{suffix}")[0]) == 3


@pytest.mark.parametrize(
    ("name", "ase_format", "frame_count", "tolerance"),
    [
        ("a.lmp", "lammps-data", 1, 1e-7),
        ("a.cfg", "cfg", 2, 1e-4),
        ("a.cif", "cif", 2, 1e-4),
        ("a.pdb", "proteindatabank", 2, 1e-2),
        ("a.gro", "gromacs", 2, 1e-2),
        ("a.traj", "traj", 2, 1e-7),
    ],
)
def test_ase_formats_are_detected_and_parsed(run_cli, name, ase_format, frame_count, tolerance):
    frames = [make_alloy(seed) for seed in range(frame_count)]
    if ase_format in ("cfg", "gromacs", "lammps-data"):
        for atoms in frames:
            ase.io.write("one", atoms, ase_format, **({"masses": True} if frame_count == 1 else {}))
            with open(name, "a") as file:
                file.write(Path("one").read_text())
    else:
        ase.io.write(name, frames, ase_format)
    Path("nameless").write_bytes(gzip.compress(Path(name).read_bytes()))
    for arguments in ([name], ["nameless"], ["nameless", "--format", name[2:]]):
        table, stderr = run_classify(run_cli, *arguments, "-o", "o.xyz")
        assert (table["FCC"].tolist(), stderr) == ([1] * frame_count, "")
        for actual, atoms in zip(ase.io.read("o.xyz", ":"), frames, strict=True):
            assert_same_geometry(actual, atoms, tolerance)
            assert list(actual.symbols) == list(atoms.symbols)
    Path(name).write_bytes(Path(name).read_bytes()[:-400])
    result = run_cli("classify", name)
    assert "truncated" in result.stderr or "cannot be read as" in get_error_message(result)


def test_pdb_cell_applies_to_all_models(run_cli):
    ase.io.write("a.pdb", [make_alloy(0), make_alloy(1)])
    cell_record, *records = Path("a.pdb").read_text().splitlines(keepends=True)
    records = [line for line in records if not line.startswith("CRYST1")]
    for text in ([cell_record, *records, "END\n"], [cell_record, *records[:-1]]):
        Path("a.pdb").write_text("".join(text))
        assert run_classify(run_cli, "a.pdb")[0]["FCC"].tolist() == [1, 1]


@pytest.mark.parametrize("suffix", ["dcd", "xtc", "trr", "nc"])
def test_chemfiles_formats_are_parsed_with_topology(run_cli, suffix):
    chemfiles = pytest.importorskip("chemfiles")
    frames, name = [make_alloy(seed) for seed in range(3)], f"a.{suffix}"
    with chemfiles.Trajectory(name, "w") as trajectory:
        for atoms in frames:
            frame = chemfiles.Frame()
            frame.resize(len(atoms))
            frame.positions[:] = atoms.positions
            frame.cell = chemfiles.UnitCell(atoms.cell.lengths(), atoms.cell.angles())
            trajectory.write(frame)
    ase.io.write("top.gro", frames[0])
    table, stderr = run_classify(run_cli, name, "--topology", "top.gro", "-o", "o.xyz")
    assert (table["FCC"].tolist(), stderr) == ([1] * 3, "")
    for actual, atoms in zip(ase.io.read("o.xyz", ":"), frames, strict=True):
        assert_same_geometry(actual, atoms, 1e-2)
        assert list(actual.symbols) == list(atoms.symbols)
    assert "--topology" in get_error_message(run_cli("classify", name, "--types", "Ni"))
    assert "has 4 atoms" in get_error_message(
        run_cli("classify", name, "--topology", EDGE_CASE_DIRECTORY / "cu.data")
    )
    file_data = Path(name).read_bytes()
    for removed_byte_count in (20, len(file_data) // 4):
        Path("short").write_bytes(file_data[:-removed_byte_count])
        table, stderr = run_classify(run_cli, "short")
        assert (table["FCC"].tolist(), "frame 3 is truncated" in stderr) == ([1, 1], True)


def test_gsd_timesteps_positions_and_types_are_parsed(run_cli):
    hoomd = pytest.importorskip("gsd.hoomd")
    atoms, frame = make_alloy(), hoomd.Frame()
    (x, _, _), (xy, y, _), (xz, yz, z) = atoms.cell
    atoms.positions -= atoms.cell.array.sum(axis=0) / 2
    frame.configuration.box, frame.configuration.step = [x, y, z, xy / y, xz / z, yz / z], 70
    frame.particles.N, frame.particles.position = 64, atoms.positions
    frame.particles.types, frame.particles.typeid = ["A", "B"], [0] * 40 + [1] * 24
    with hoomd.open("a.gsd", "w") as trajectory:
        trajectory.append(frame)
        frame.configuration.step = 80
        trajectory.append(frame)
    table, _ = run_classify(run_cli, "a.gsd", "-o", "o.dump")
    assert (table["timestep"].tolist(), table["FCC"].tolist()) == ([70, 80], [1, 1])
    assert_same_geometry(read_dump("o.dump"), atoms, 1e-5)
    assert run_classify(run_cli, "a.gsd", "--types", "B")[0]["atoms"].tolist() == [24, 24]


def test_unsupported_file_type_is_named_in_error(run_cli):
    shutil.copy(EDGE_CASE_DIRECTORY / "colname.dump", "a.dump")
    with zipfile.ZipFile("zip", "w") as zip_file, tarfile.open("tar", "w:gz") as tar_file:
        zip_file.write("a.dump")
        tar_file.add("a.dump")
    Path("wide.dump").write_text(Path("a.dump").read_text(), encoding="utf-16")
    Path("dump.bin").write_bytes((-10).to_bytes(8, "little", signed=True) + b"DUMPCUSTOM\1\0\0\0")
    Path("noise.xyz").write_bytes(bytes(range(256)))
    messages = {
        "zip": "a zip archive",
        "tar": "a tar archive",
        "wide.dump": "UTF-16",
        "dump.bin": "a binary LAMMPS dump",
        "noise.xyz": "cannot detect the format of this binary file",
        "a.dump --format doc": "the format 'doc' is unknown",
        "a.dump --format xtc": "cannot be read as XTC",
        "a.dump --format xyz": "line 1",
    }
    for arguments, message in messages.items():
        assert message in get_error_message(run_cli("classify", *arguments.split()))


@pytest.mark.parametrize("line_number", [1, 2, 11])
def test_overlong_line_is_rejected_with_bounded_memory(tmp_path, line_number):
    lines = (EDGE_CASE_DIRECTORY / "colname.dump").read_bytes().splitlines(keepends=True)
    lines[line_number - 1] = b"1 " * 10**7 + b"\n"
    (tmp_path / "a.dump").write_bytes(b"".join(lines))
    tracemalloc.start()
    with pytest.raises(UserError, match=f"line {line_number}: the line is longer than the limit"):
        parse_frames(tmp_path / "a.dump")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 6e6


def test_trailing_null_bytes_are_treated_as_truncation(run_cli):
    Path("a.dump").write_bytes(format_dump(make_triclinic_crystal()).encode() + bytes(3_000_000))
    table, stderr = run_classify(run_cli, "a.dump")
    assert (len(table), "frame 2 is truncated" in stderr) == (1, True)
