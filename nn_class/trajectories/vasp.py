"""POSCAR, CONTCAR and XDATCAR files (https://vasp.at/wiki/POSCAR), also when concatenated."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from nn_class.arrays import Floats, Labels
from nn_class.errors import quote_text
from nn_class.formats.text import parse_number
from nn_class.trajectories import text_frame
from nn_class.trajectories.lines import LineChunk, LineReader, is_count_token
from nn_class.trajectories.text_frame import FrameLoader, SimulationBox, is_element_column

HEADER_LINE_COUNT = 8
_NAMES_PER_LINE = 20  # VASP wraps the lists of names and counts
_UNSEPARATED_MINUS = re.compile(r"(?<=\d)-(?=\d*\.)")  # from Fortran's fixed-width fields
_CONFIGURATION_LINE = re.compile(
    r"\s*((direct|cartesian)\s+)?(configuration|konfig)\s*=", re.IGNORECASE
)


class _PoscarHeader(NamedTuple):
    cell: Floats
    scale: Floats  # applies to Cartesian positions
    atom_counts: list[int]
    species_names: list[str]


def read_vasp_frames(reader: LineReader) -> Iterator[FrameLoader]:
    """Yield the frames in `reader`, skipping velocities and other sections after the positions."""
    header = _read_header(reader)
    while True:
        while is_header(reader.peek_lines(HEADER_LINE_COUNT)):  # repeated after a restart
            header = _read_header(reader)
        mode = reader.read_header_line()
        if is_selective := mode.lstrip().startswith(("S", "s")):
            mode = reader.read_header_line()
        if _is_vector(mode):
            raise reader.make_error("expected 'Direct' or 'Cartesian' before the positions")
        is_cartesian = bool(re.match(r"[ck](?!onf)", mode.lstrip().lower()))
        chunks = reader.read_atom_lines(sum(header.atom_counts), 3)
        yield partial(_build_frame, header, chunks, is_cartesian, is_selective)
        if not _seek_next_frame(reader, mode):
            return


def is_header(lines: list[str]) -> bool:
    """Return whether `lines` are a title, a scale, three vectors, optional names, and counts."""
    if len(lines) < HEADER_LINE_COUNT or _CONFIGURATION_LINE.match(lines[0]):
        return False
    if len(_parse_floats(lines[1])) not in (1, 3) or not all(map(_is_vector, lines[2:5])):
        return False
    names = _parse_names(lines[5])
    counts, mode = lines[6:8] if names else lines[5:7]
    return len(names) == _NAMES_PER_LINE or bool(_parse_counts(counts) and not _parse_floats(mode))


def _read_header(reader: LineReader) -> _PoscarHeader:
    title, line = reader.read_header_line(), reader.read_header_line()
    scale = np.array(_parse_floats(line))
    if len(scale) not in (1, 3) or not (scale.all() and np.isfinite(scale).all()):
        raise reader.make_error(f"expected a POSCAR scaling factor, got {quote_text(line.strip())}")
    rows = (_split_tokens(reader.read_header_line())[:3] for _ in range(3))
    cell = np.array([reader.parse_floats(tokens, [3], "a lattice vector") for tokens in rows])
    if scale[0] < 0:  # a negative scale specifies the volume
        scale = np.cbrt(-scale[:1] / (abs(np.linalg.det(cell)) or 1))
    names: list[str] = []
    while line_names := _parse_names(line := reader.read_header_line()):
        names += line_names
    counts = _parse_counts(line)
    while counts and len(counts) < len(names) and _parse_counts("".join(reader.peek_lines(1))):
        counts += _parse_counts(reader.read_header_line())
    if not counts:
        raise reader.make_error(f"expected the numbers of atoms, got {quote_text(line.strip())}")
    if not names and is_element_column(np.array(title.split()[: len(counts)])):  # VASP 4 convention
        names = title.split()
    return _PoscarHeader(cell * scale, scale, counts, names[: len(counts)])


def _seek_next_frame(reader: LineReader, mode: str) -> bool:
    """Advance to the next header or repetition of the `mode` line. Return False at the end."""
    name = os.path.basename(reader.path).upper()
    is_xdatcar = bool(_CONFIGURATION_LINE.match(mode)) or not mode.strip() or "XDATCAR" in name
    # In a POSCAR or CONTCAR, a second 'Direct' line starts the velocities rather than a frame.
    is_poscar = "POSCAR" in name or "CONTCAR" in name
    is_mode_repeatable = is_xdatcar or (mode.lstrip().startswith(("D", "d")) and not is_poscar)
    is_first_line = True
    while lookahead := reader.peek_lines(HEADER_LINE_COUNT):
        line, next_values = lookahead[0], _parse_floats("".join(lookahead[1:2]))
        is_mode_line = is_mode_repeatable and line.split() == mode.split() and next_values
        if is_mode_line or _CONFIGURATION_LINE.match(line) or is_header(lookahead):
            return True
        reader.read_line()
        if _is_vector(line) and (is_first_line or is_xdatcar):
            raise reader.make_error("there are more positions than the sum of the atom counts")
        is_section = line.lstrip().lower().startswith(("lattice vel", "cart"))
        is_title = _parse_names(line) and not is_section and len(next_values) == 1
        if is_title or (is_xdatcar and _split_tokens(line)):
            if len(lookahead) < HEADER_LINE_COUNT:
                raise EOFError
            if next_values and (is_xdatcar or all(map(_is_vector, lookahead[2:5]))):
                raise reader.make_error("expected a complete header or 'Direct configuration='")
        is_first_line = False
    return bool(reader.read_line())


def _build_frame(
    header: _PoscarHeader, chunks: list[LineChunk], is_cartesian: bool, is_selective: bool
) -> text_frame.TextFrame:
    positions = np.concatenate([np.zeros((0, 3)), *map(_parse_coordinates, chunks)])
    arrays = _infer_species_columns(header, chunks)
    arrays["pos"] = positions * header.scale if is_cartesian else positions @ header.cell
    if is_selective:
        lines = (*chunk.decode_lines() for chunk in chunks)
        rows = ([*_split_tokens(line)[3:6], *"TTT"][:3] for line in lines)
        arrays["move_mask"] = np.array([["F" not in flag.upper() for flag in row] for row in rows])
    box = SimulationBox(header.cell, np.zeros(3), np.ones(3, bool))
    return text_frame.make_text_frame(box, arrays)


def _infer_species_columns(header: _PoscarHeader, chunks: list[LineChunk]) -> dict[str, Labels]:
    names, counts = header.species_names, header.atom_counts
    if len(names) < len(counts):  # pymatgen also writes the element at the end of each atom line
        first_indices = np.cumsum([0, *counts[:-1]]).clip(max=sum(counts) - 1)
        lines = [*chunk.decode_lines() for chunk in chunks]
        trailing_tokens = [_split_tokens(lines[index])[3:] for index in first_indices]
        names = [tokens[-1] if len(tokens) in (1, 4) else "" for tokens in trailing_tokens]
        if not is_element_column(np.array(names)):
            return {"type": np.repeat(np.arange(len(names)) + 1, counts)}
    # A pseudopotential name such as Cu_pv/6a2f546d starts with the element.
    elements = np.array([re.split(r"[_/.]", name)[0] for name in names])
    species = np.repeat(elements if is_element_column(elements) else names, counts)
    return text_frame.make_species_columns(species)


def _parse_coordinates(chunk: LineChunk) -> Floats:
    lines = chunk.decode_lines()
    with suppress(ValueError):
        if all(map(str.strip, lines)):
            values = np.loadtxt(lines, usecols=(0, 1, 2), comments=None, ndmin=2)
            if np.isfinite(values).all():
                return values
    rows = enumerate(map(_split_tokens, lines))
    return np.array([[chunk.parse_field(i, row, axis) for axis in range(3)] for i, row in rows])


def _split_tokens(line: str) -> list[str]:
    return _UNSEPARATED_MINUS.sub(" -", re.split("[!#]", line)[0]).split()


def _parse_floats(line: str) -> list[float]:
    """Return the numbers before the first non-numeric token of `line`."""
    values = takewhile(lambda value: value is not None, map(parse_number, _split_tokens(line)))
    return [value for value in values if value is not None]


def _is_vector(line: str) -> bool:
    return len(_parse_floats(line)) >= 3


def _parse_counts(line: str) -> list[int]:
    tokens = _split_tokens(line)[: len(_parse_floats(line))]
    is_valid = all(map(is_count_token, tokens)) and any(map(int, tokens))
    return list(map(int, tokens)) if is_valid else []


def _parse_names(line: str) -> list[str]:
    return [] if _parse_floats(line) else _split_tokens(line)
