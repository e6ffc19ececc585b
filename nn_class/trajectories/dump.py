"""LAMMPS text dumps (https://docs.lammps.org/dump.html, and Howto_triclinic in that manual)."""

import re
from collections.abc import Iterator

import numpy as np

from nn_class.arrays import Floats
from nn_class.errors import quote_text
from nn_class.trajectories.lines import LineReader
from nn_class.trajectories.text_frame import AtomColumn, FrameLoader, SimulationBox, TextFrame

_STANDARD_COLUMN = re.compile(r"[xyz]s?u?|id|type|mol|element", re.IGNORECASE)
_ATOM_COUNT_ITEM = re.compile(r"(ITEM:\s+NUMBER\s+OF\s+ATOMS\s+)[0-9]+")
_AXIS_SUFFIXES = ("", "u", "s", "su")  # s: scaled, u: unwrapped
_TILT_INDICES = (1, 2, 2), (0, 0, 1)  # the rows and columns of xy, xz and yz in the cell


def read_dump_frames(reader: LineReader) -> Iterator[FrameLoader]:
    """Yield the frames in `reader`."""
    while (line := reader.read_nonblank_line()) is not None:
        frame, atom_count = read_header(reader, line)
        frame.chunks = reader.read_atom_lines(atom_count, frame.field_count)
        yield frame.load_frame


def read_header(reader: LineReader, line: str) -> tuple[TextFrame, int]:
    """Parse the header that starts with `line` in `reader`. Return the frame and its atom count."""
    header, atom_count, box, timestep = "", None, None, None
    while line.endswith("\n") and (tokens := line.split())[:2] != ["ITEM:", "ATOMS"]:
        if tokens[:1] != ["ITEM:"] or (tokens[1:] == ["TIMESTEP"] and timestep is not None):
            raise reader.make_error(f"expected the next dump ITEM, got {quote_text(line.strip())}")
        item, body = " ".join(tokens[1:]), [reader.read_header_line()]
        if item.startswith("BOX BOUNDS"):
            body += [reader.read_header_line(), reader.read_header_line()]
            box = _parse_box(reader, tokens[3:], body)
        elif item == "NUMBER OF ATOMS":
            atom_count = reader.parse_atom_count(body[0])
        elif item == "TIMESTEP":
            timestep = int(reader.parse_floats(body[0].split()[:1], [1], "the timestep")[0])
        elif item == "NUMBER OF ENTRIES":
            raise reader.make_error("expected a dump of atoms, got a local dump, such as of bonds")
        header += line + "".join(body)
        line = reader.read_header_line()
    if not line.endswith("\n"):
        raise EOFError
    if atom_count is None or box is None:
        raise reader.make_error("the frame lacks 'ITEM: NUMBER OF ATOMS' or 'ITEM: BOX BOUNDS'")
    names = line.split()[2:]
    # 'dump_modify colname' may give upper-case names, but next to x y z, Z is the atomic number.
    if not any(all(axis + suffix in names for axis in "xyz") for suffix in _AXIS_SUFFIXES):
        original_names = {name.lower(): name for name in names if _STANDARD_COLUMN.fullmatch(name)}
        renames = {
            original_name: name
            for name, original_name in original_names.items()
            if name not in names
        }
        names = [renames.get(name, name) for name in names]
    suffix_groups = [[suffix] for suffix in _AXIS_SUFFIXES]
    if not (box.cell - np.diag(np.diag(box.cell))).any():  # may mix wrapped and unwrapped axes
        suffix_groups += [["", "u"], ["s", "su"]]
    for suffixes in suffix_groups:
        matches = [
            [axis + suffix for suffix in suffixes if axis + suffix in names] for axis in "xyz"
        ]
        if all(matches):
            fields, is_scaled = [names.index(match[0]) for match in matches], "s" in suffixes[0]
            columns = list(map(AtomColumn, names))
            return TextFrame("dump", header, box, columns, fields, is_scaled, timestep), atom_count
    raise reader.make_error("the atoms have no positions: x y z, xs ys zs, xu yu zu or xsu ysu zsu")


def _parse_box(reader: LineReader, tokens: list[str], body: list[str]) -> SimulationBox:
    width = 4 if "abc" in tokens else 3 if "xy" in tokens else 2
    rows = np.array([reader.parse_floats(line.split(), [width], "box bounds") for line in body])
    flags = [token for token in tokens if token not in ("abc", "origin", "xy", "xz", "yz")]
    if len(flags) not in (0, 3) or any(len(flag) != 2 or flag.strip("pfsm") for flag in flags):
        text = quote_text(" ".join(flags))
        raise reader.make_error(f"expected boundary flags such as 'pp pp ff', got {text}")
    periodic = np.array([flag == "pp" for flag in flags or ["pp"] * 3])
    if width == 4:
        return SimulationBox(rows[:, :3], rows[:, 3], periodic)
    tilts = np.zeros((3, 3))
    if width == 3:
        tilts[_TILT_INDICES] = rows[:, 2]
    lower_offsets, upper_offsets = _compute_bound_offsets(tilts)
    origin = rows[:, 0] - lower_offsets
    return SimulationBox(tilts + np.diag(rows[:, 1] - upper_offsets - origin), origin, periodic)


def _compute_bound_offsets(tilts: Floats) -> tuple[Floats, Floats]:
    """Return the offsets from a triclinic cell's limits to the bounding box that a dump stores."""
    return np.minimum(tilts, 0).sum(axis=0), np.maximum(tilts, 0).sum(axis=0)


def replace_atom_count(header: str, atom_count: int) -> str:
    """Return `header` with its number of atoms set to `atom_count`."""
    return _ATOM_COUNT_ITEM.sub(rf"\g<1>{atom_count}", header)


def format_header(box: SimulationBox, timestep: int, atom_count: int) -> str:
    """Format `timestep`, `atom_count` and `box`, using "abc origin" rather than rotating it."""
    cell, origin, periodic = box
    tilts = np.tril(cell, -1)
    if np.triu(cell, 1).any() or (np.diag(cell) <= 0).any():
        style, rows = "abc origin ", np.column_stack([cell, origin])
    else:
        lower_offsets, upper_offsets = _compute_bound_offsets(tilts)
        limits = [origin + lower_offsets, origin + np.diag(cell) + upper_offsets]
        style, rows = "", np.column_stack(limits)
        if tilts.any():
            style, rows = "xy xz yz ", np.column_stack([rows, cell[_TILT_INDICES]])
    flags = " ".join("pp" if is_periodic else "ff" for is_periodic in periodic)
    bounds = "".join(" ".join(map(repr, row)) + "\n" for row in rows.tolist())
    header = f"ITEM: TIMESTEP\n{timestep}\nITEM: NUMBER OF ATOMS\n{atom_count}\n"
    return f"{header}ITEM: BOX BOUNDS {style}{flags}\n{bounds}"
