"""Readers that delegate to ASE, chemfiles or gsd. Importing ASE's readers takes 0.5 s."""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
lazy import chemfiles
lazy from ase import Atoms
lazy from ase.io import iread
lazy from ase.io.formats import UnknownFileTypeError, filetype, ioformats
lazy from gsd.hoomd import open as open_gsd

from nn_class.errors import StrPath, UserError
from nn_class.formats.text import is_compressed, open_decompressed
from nn_class.trajectories.lines import LineReader
from nn_class.trajectories.text_frame import FrameLoader, SimulationBox, TextFrame, make_text_frame

CHEMFILES_FORMATS = {"dcd": "DCD", "xtc": "XTC", "trr": "TRR", "netcdf": "Amber NetCDF"}
_COLUMN_NAMES = {"positions": "pos", "mol-id": "mol", "atomtypes": "typelabel"}  # by ASE array
_ASE_PDB = "proteindatabank"
_EXCLUDED_ARRAYS = ("numbers", "bonds", "angles", "dihedrals", "mmcharges")
_GRO_TIMESTEP = re.compile(r"\bstep=\s*([0-9]{1,18})\b")
_DCD_TRUNCATION_WARNING = re.compile(r"header claims (\d+) frames")


@contextmanager
def _wrap_library_errors(path: StrPath, format_name: str, hint: str = "") -> Iterator[None]:
    """Convert any exception that a library raises for a corrupt file to a `UserError`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UserError, ModuleNotFoundError, MemoryError:
        raise
    except KeyboardInterrupt, SystemExit, GeneratorExit:
        raise
    except BaseException as error:  # the errors of chemfiles do not derive from Exception
        detail = " ".join(str(error).split())[:150] or "truncated, or a section is missing"
        message = f"the file cannot be read as {format_name} ({type(error).__name__}: {detail})"
        hint = hint or "Check that the file is complete, or specify its format with --format."
        raise UserError(message, hint, path) from None


def guess_ase_format(path: StrPath) -> str | None:
    """Return ASE's name for the format of `path`, or None if ASE cannot read it."""
    try:
        format_name = filetype(str(path), guess=False)
    except UnknownFileTypeError, OSError, EOFError:
        return None
    return format_name if is_ase_readable(format_name) else None


def is_ase_readable(format_name: str) -> bool:
    """Return whether ASE has a reader for `format_name`."""
    return format_name in ioformats and bool(ioformats[format_name].can_read)


def read_ase_frames(path: StrPath, format_name: str) -> Iterator[FrameLoader]:
    """Yield the frames in `path`, whose format ASE calls `format_name`."""
    io_format = ioformats[format_name]
    with open_decompressed(path) as stream:
        is_text = not io_format.isbinary
        file: Any = io.TextIOWrapper(stream, "utf-8-sig", "replace") if is_text else stream
        source = file if io_format.acceptsfd and is_compressed(stream) else str(path)
        images = iread(source, ":", format_name, parallel=False, do_not_split_by_at_sign=True)
        while True:
            with _wrap_library_errors(path, format_name):
                atoms = next(images, None)
            if atoms is None:
                return
            yield partial(_convert_atoms, atoms)


def read_lammps_data_frames(reader: LineReader) -> Iterator[FrameLoader]:
    """Yield the single frame of the LAMMPS data file in `reader`."""
    text = "".join(iter(reader.read_line, ""))
    if not re.search(r"^\s*Atoms\b", text, re.MULTILINE):
        hint = "If the file has another format, specify it with --format."
        raise UserError("a LAMMPS data file must have an 'Atoms' section", hint, reader.path)

    def load_frame() -> TextFrame:
        hint = "Check that the file is complete and names its atom style, as in 'Atoms # charge'."
        with _wrap_library_errors(reader.path, "a LAMMPS data file", hint):
            atoms = _parse_atoms(text, "lammps-data", read_image_flags=False, sort_by_id=False)
        # Without masses, ASE interprets the types as atomic numbers.
        return _convert_atoms(atoms, has_elements="masses" in atoms.arrays or "Type Labels" in text)

    yield load_frame


def read_cfg_frames(reader: LineReader) -> Iterator[FrameLoader]:
    """Yield the concatenated CFG frames in `reader`. ASE itself only reads one."""
    while line := reader.read_nonblank_line():
        lines, has_atom_count = [line], "Number of particles" in line
        for (next_line,) in iter(lambda: reader.peek_lines(1), []):
            if "Number of particles" in next_line and has_atom_count:
                break
            has_atom_count |= "Number of particles" in next_line
            lines.append(reader.read_line())
        yield partial(_parse_frame, reader.path, "".join(lines), "cfg")


def read_gro_frames(reader: LineReader) -> Iterator[FrameLoader]:
    """Yield the GRO frames in `reader`. ASE itself only reads one."""
    while "".join(reader.peek_lines(3)).strip():
        title, count_line = reader.read_header_line(), reader.read_header_line()
        atom_count = reader.parse_atom_count(count_line)
        body = b"".join(chunk.text for chunk in reader.read_atom_lines(atom_count, 1))
        if body and body[24:41:8] != b"...":
            reader.line_number -= atom_count - 1
            raise reader.make_error("positions must be in the standard columns, with 3 decimals")
        box = reader.read_line()
        if not box.endswith("\n") and not re.fullmatch(r"( *-?\d+\.\d{5}){3}(( *\S+){6})?", box):
            raise EOFError
        reader.parse_floats(box.split(), [3, 9], "the box")
        text = f"\n{count_line}{body.decode(errors='replace')}{box}"
        timestep = int(match[1]) if (match := _GRO_TIMESTEP.search(title)) else None
        yield partial(_parse_frame, reader.path, text, "gromacs", timestep)
    reader.read_nonblank_line()  # raises EOFError if a compressed stream is truncated


def read_pdb_frames(reader: LineReader) -> Iterator[FrameLoader]:
    """Yield the PDB models in `reader`. ASE alone loses a shared cell and a model without END."""
    cell_record, previous_atom_count = "", 0
    records: list[str] = []
    for line in iter(reader.read_line, ""):
        if line.startswith("CRYST1"):
            is_placeholder = line.split()[1:4] == ["1.000"] * 3
            cell_record = "" if is_placeholder else line
        elif line.startswith(("ATOM", "HETATM")):
            if len(line) < len("".join(records[-1:]).rstrip()) and not line.endswith("\n"):
                raise EOFError
            records.append(line)
        elif not line[0].isalpha() and re.search("ATOM  |HETATM", line[:20]):
            raise reader.make_error("an ATOM or HETATM record must start in column 1")
        elif line.startswith(("END", "MODEL")) and records:
            yield partial(_parse_frame, reader.path, cell_record + "".join(records), _ASE_PDB)
            previous_atom_count, records = len(records), []
    if 0 < len(records) < previous_atom_count:
        raise EOFError
    if records:
        yield partial(_parse_frame, reader.path, cell_record + "".join(records), _ASE_PDB)


def _parse_atoms(text: str, format_name: str, **options: Any) -> Atoms:
    return next(iread(io.StringIO(text), 0, format_name, parallel=False, **options))


def _parse_frame(path: StrPath, text: str, format_name: str, step: int | None = None) -> TextFrame:
    with _wrap_library_errors(path, format_name):
        atoms = _parse_atoms(text, format_name)
    return _convert_atoms(atoms, step)


def _convert_atoms(atoms: Atoms, step: int | None = None, has_elements: bool = True) -> TextFrame:
    arrays = {"species": np.array(list(atoms.symbols), str)} if has_elements else {}
    for name, array in ({"positions": atoms.positions} | atoms.arrays).items():
        if name not in _EXCLUDED_ARRAYS and array.ndim <= 2 and array.dtype.kind in "biufU":
            is_float_id = name in ("id", "type", "mol") and array.dtype.kind == "f"  # as in CFG
            column_name = _COLUMN_NAMES.get(name, re.sub(r"[^\w-]+", "_", name))
            arrays[column_name] = array.astype(int) if is_float_id else array
    if (residues := atoms.arrays.get("residuenumbers")) is not None and len(set(residues)) > 1:
        is_new_residue = np.append(1, np.diff(residues) != 0)  # residue numbers may wrap around
        arrays["mol"] = is_new_residue.cumsum()
    cell, origin = np.array(atoms.cell), np.ravel(atoms.get_celldisp())  # type: ignore[no-untyped-call]
    return make_text_frame(SimulationBox(cell, origin, atoms.pbc & cell.any()), arrays, step)


def read_chemfiles_frames(path: StrPath, format_name: str) -> Iterator[FrameLoader]:
    """Yield the frames in `path`, in Å and without species. `format_name` is as for --format."""
    library_format = CHEMFILES_FORMATS[format_name]
    warning_recorder = warnings.catch_warnings(record=True, action="always")
    with _wrap_library_errors(path, library_format), warning_recorder as caught_warnings:
        trajectory = chemfiles.Trajectory(os.fspath(path), "r", library_format)

    def load_frame(index: int) -> TextFrame:
        with _wrap_library_errors(path, library_format):
            frame = trajectory.read_step(index)
        cell = np.array(frame.cell.matrix).T
        cell[np.abs(cell) < 1e-12 * np.abs(cell).max()] = 0  # rounding error of cos(90 degrees)
        box = SimulationBox(cell, np.zeros(3), np.abs(cell).sum(axis=1) > 0)
        timestep = frame.step if format_name in ("xtc", "trr") else None
        return make_text_frame(box, {"pos": np.array(frame.positions)}, timestep)

    with trajectory:
        frame_count = trajectory.nsteps
        for index in range(frame_count):
            if index == frame_count - 1:
                try:
                    load_frame(index)
                except UserError:
                    raise EOFError from None
            yield partial(load_frame, index)
    matches = (_DCD_TRUNCATION_WARNING.search(str(warning.message)) for warning in caught_warnings)
    if any(match and int(match[1]) > frame_count for match in matches):
        raise EOFError


def read_gsd_frames(path: StrPath) -> Iterator[FrameLoader]:
    """Yield the frames of the HOOMD GSD file `path`."""

    def load_frame(index: int) -> TextFrame:
        with _wrap_library_errors(path, "GSD"):
            frame: Any = trajectory[index]
        x, y, z, xy, xz, yz = frame.configuration.box.astype(float)
        cell = np.array([[x, 0, 0], [xy * y, y, 0], [xz * z, yz * z, z]])
        periodic = np.arange(3) < frame.configuration.dimensions
        names = np.array(frame.particles.types, str)[frame.particles.typeid]
        # HOOMD types are often A, B and C, so they must not be interpreted as elements.
        arrays = {"type": frame.particles.typeid + 1, "typelabel": names}
        arrays["pos"] = frame.particles.position.astype(float)
        box = SimulationBox(cell, -cell.sum(axis=0) / 2, periodic)
        return make_text_frame(box, arrays, int(frame.configuration.step))

    with _wrap_library_errors(path, "GSD"):
        trajectory = open_gsd(os.fspath(path))
    with trajectory:
        yield from (partial(load_frame, index) for index in range(len(trajectory)))
