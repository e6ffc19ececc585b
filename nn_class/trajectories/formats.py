"""The registry of trajectory formats, and format detection."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import find_spec

from nn_class.errors import StrPath, UserError, quote_text
from nn_class.formats.atomic import is_pipe
from nn_class.formats.text import open_decompressed, split_compression_suffix
from nn_class.trajectories import dump, libraries, vasp, xyz
from nn_class.trajectories.lines import LineReader
from nn_class.trajectories.text_frame import FrameLoader

_LINE_PARSERS: dict[str, Callable[[LineReader], Iterator[FrameLoader]]] = {
    "dump": dump.read_dump_frames,
    "xyz": xyz.read_xyz_frames,
    "vasp": vasp.read_vasp_frames,
    "lammps-data": libraries.read_lammps_data_frames,
    "cfg": libraries.read_cfg_frames,
    "pdb": libraries.read_pdb_frames,
    "gro": libraries.read_gro_frames,
}
_BINARY_LIBRARIES = dict.fromkeys(libraries.CHEMFILES_FORMATS, "chemfiles") | {"gsd": "gsd"}
TRAJECTORY_FORMATS = (*_LINE_PARSERS, "cif", "traj", *_BINARY_LIBRARIES)

_FORMAT_BY_ALIAS = {
    **{name: name for name in TRAJECTORY_FORMATS},
    **dict.fromkeys(["lammpstrj", "lammpsdump", "lammps-dump", "lammps-dump-text"], "dump"),
    **dict.fromkeys(["poscar", "contcar", "xdatcar", "vasp-xdatcar"], "vasp"),
    **{"extxyz": "xyz", "data": "lammps-data", "lmp": "lammps-data", "gromacs": "gro"},
    **{"ent": "pdb", "proteindatabank": "pdb", "nc": "netcdf", "ncdf": "netcdf"},
}
_VASP_FILE_NAME = re.compile(r"POSCAR|CONTCAR|XDATCAR", re.IGNORECASE)
_BINARY_SIGNATURES = {
    "dcd": rb".{4,8}CORD",
    "xtc": rb"\0\0\x07[\xcb\xe7]",
    "trr": rb"\0\0\x07\xc9",
    "netcdf": rb"CDF[\x01\x02]",
    "gsd": rb"\xdf\x65\xdf\x65",
    "traj": rb"- of Ulm|AFFormat",
}
_TEXT_SIGNATURES = {
    "lammps-data": r"^\s*\d+\s+atoms\s*(#.*)?$[\s\S]*^[^#]*\s(xlo\s+xhi|avec)",
    "cfg": r"^\s*Number of particles\s*=",
    "cif": r"^data_[\s\S]*^\s*(loop)?_",
    "pdb": r"^(CRYST1|ATOM  |HETATM)",
}
_UNSUPPORTED_SIGNATURES = {
    rb".{7}\xffDUMP(ATOM|CUSTOM)": (
        "a binary LAMMPS dump",
        "LAMMPS writes a text dump if the name does not end in .bin or .lammpsbin.",
    ),
    rb"LammpS RestartT": ("a LAMMPS restart file", "Convert it: lmp -restart2data FILE frame.data"),
    rb"\xff\xfe|\xfe\xff|([^\0]\0){4}|(\0[^\0]){4}": ("UTF-16 text", "Save it as UTF-8."),
    rb"PK\x03\x04": ("a zip archive", "Extract it, or compress with gzip, bzip2, xz or zstd."),
    rb".{257}ustar": ("a tar archive", "Extract it, and pass the extracted files."),
    rb"\x89HDF": ("an HDF5 file", "Read it in Python, and pass its frames to classify_frames."),
    rb"version https://git-lfs": ("a Git LFS pointer", "Download the content with 'git lfs pull'."),
}
_SAMPLE_LINE_COUNT = 60


def validate_format(format_name: str | None) -> str | None:
    """Return the canonical name for `format_name`, which may be any format that ASE reads."""
    name = format_name and _FORMAT_BY_ALIAS.get(format_name.lower(), format_name.lower())
    if not name or name in TRAJECTORY_FORMATS:
        return name
    if find_spec("ase") and libraries.is_ase_readable(name):
        return name
    hint = f"Use {', '.join(TRAJECTORY_FORMATS)}, or the ASE name of another format."
    raise UserError(f"the format {quote_text(name)} is unknown", hint)


def iter_frame_loaders(path: StrPath, format_name: str | None) -> Iterator[FrameLoader]:
    """Yield the frames in `path`, then raise `EOFError` if the file is truncated.

    `format_name` is a result of `validate_format`. If it is None, the format is detected.
    """
    with open_decompressed(path) as file:
        reader = LineReader(file, path)
        try:
            format_name = _resolve_format(reader, format_name)
            if format_name in _LINE_PARSERS:
                yield from _LINE_PARSERS[format_name](reader)
                return
        except EOFError:  # raised again below, as open_decompressed would report corruption
            format_name = None
    if format_name is None:
        raise EOFError
    if is_pipe(path) or (format_name in _BINARY_LIBRARIES and split_compression_suffix(path)[1]):
        source = "a pipe" if is_pipe(path) else "a compressed file"
        message = f"the format {format_name} cannot be read from {source}"
        raise UserError(message, "Save the data as a regular, uncompressed file.", path)
    if format_name == "gsd":
        yield from libraries.read_gsd_frames(path)
    elif format_name in _BINARY_LIBRARIES:
        yield from libraries.read_chemfiles_frames(path, format_name)
    else:
        yield from libraries.read_ase_frames(path, format_name)


def estimate_first_frame_size(path: StrPath, format_name: str | None) -> tuple[int, int]:
    """Return the atom and byte counts of frame 1 in `path`, if `format_name` is dump or XYZ.

    The byte count is an estimate. Other formats give (0, 0).
    """
    with open_decompressed(path) as file, suppress(EOFError):
        reader = LineReader(file, path)
        name = _resolve_format(reader, format_name)
        if name in ("dump", "xyz") and (line := reader.read_nonblank_line()):
            if name == "xyz":
                atom_count = reader.parse_atom_count(line)
            else:
                _, atom_count = dump.read_header(reader, line)
            lines = reader.peek_lines(min(atom_count, _SAMPLE_LINE_COUNT))[1:]
            return atom_count, atom_count * len("".join(lines)) // max(1, len(lines))
    return 0, 0


def _resolve_format(reader: LineReader, format_name: str | None) -> str:
    """Return the specified or detected format, after checking that its library is installed."""
    format_name = format_name or _detect_format(reader)
    library = _BINARY_LIBRARIES.get(format_name, "ase")
    if format_name not in ("dump", "xyz", "vasp") and not find_spec(library):
        extra = "atoms" if library == "ase" else "formats"
        message = f"the format {format_name} needs the '{extra}' extra ({library} is not installed)"
        hint = f'In the nn-class directory, run: pip install ".[{extra}]"'
        raise UserError(message, hint, reader.path)
    return format_name


def _detect_format(reader: LineReader) -> str:
    """Detect the format from the content, and fall back on the file name."""
    path, signature = reader.path, reader.peek_signature()
    for name, pattern in _BINARY_SIGNATURES.items():
        if re.match(pattern, signature, re.DOTALL):
            return name
    for pattern, (description, hint) in _UNSUPPORTED_SIGNATURES.items():
        if re.match(pattern, signature, re.DOTALL):
            raise UserError(f"the file is {description}, which is not supported", hint, path)
    is_binary = b"\0" in signature[:64]
    file_name = os.path.basename(split_compression_suffix(path)[0])
    format_name = None if is_binary else _detect_text_format(reader)
    format_name = format_name or _FORMAT_BY_ALIAS.get(os.path.splitext(file_name)[1][1:].lower())
    format_name = format_name or ("vasp" if _VASP_FILE_NAME.search(file_name) else None)
    if format_name is None and not is_pipe(path) and find_spec("ase"):
        format_name = validate_format(libraries.guess_ase_format(path))
    if format_name is None or (is_binary and format_name in _LINE_PARSERS):
        message = f"cannot detect the format of this {'binary' if is_binary else 'text'} file"
        hint = f"Specify the format with --format: {', '.join(TRAJECTORY_FORMATS)}."
        raise UserError(message, hint, path)
    return format_name


def _detect_text_format(reader: LineReader) -> str | None:
    if "".join(reader.peek_lines(3)).lstrip().startswith("ITEM:"):
        return "dump"
    lines = reader.peek_lines(_SAMPLE_LINE_COUNT)
    text = "".join(lines).strip()
    if not text and len(lines) < _SAMPLE_LINE_COUNT:
        reader.read_nonblank_line()  # raises EOFError if a compressed stream is truncated
        raise UserError("the file is empty", "Pass a trajectory file.", reader.path)
    # POSCAR and GRO are tested before XYZ, because their title line may be a number.
    if vasp.is_header(lines[: vasp.HEADER_LINE_COUNT]):
        return "vasp"
    if len(lines) > 2 and lines[1].strip().isdecimal() and lines[2][24:41:8] == "...":
        return "gro"
    if text.partition("\n")[0].strip().isdecimal():
        return "xyz"
    text = "\n".join(line.strip("\n")[:200] for line in lines)
    names = (name for name, pattern in _TEXT_SIGNATURES.items() if re.search(pattern, text, re.M))
    return next(names, None)
