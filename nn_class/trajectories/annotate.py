"""Output of a frame as a dump or extended XYZ, with its classification as additional columns."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Protocol

import numpy as np

from nn_class.arrays import Floats, Integers, Labels
from nn_class.errors import StrPath, UserError
from nn_class.formats.names import make_class_identifiers, make_identifier
from nn_class.formats.numbers import format_fixed, join_columns
from nn_class.formats.text import parse_number, split_compression_suffix
from nn_class.geometry.frame import Frame
from nn_class.trajectories import dump, xyz
from nn_class.trajectories.lines import LineChunk
from nn_class.trajectories.text_frame import (
    ELEMENT_COLUMNS,
    AtomColumn,
    SimulationBox,
    TextFrame,
    assign_type_ids,
    format_array,
    is_element_column,
)

_DUMP_FILE_NAME = re.compile(r"\.(dump|lammpstrj)$|^dump\.(?!.*xyz$)", re.IGNORECASE)
_UNSUPPORTED_SUFFIX = r"(?i)\.(zip|tar|bin|data|lmp|cfg|cif|pdb|gro|traj|dcd|xtc|trr|nc|gsd|vasp)$"
_INTEGER_COLUMN = re.compile(r"id|type|mol|proc|procp1|i[xyz]|i2?_.*|(old_)*(structure|cluster)")
_DUMP_POSITION = re.compile(r"[xyz]s?u?|position\.[xyz]", re.IGNORECASE)  # to OVITO or ASE
_DUMP_NAMES = {"species": "element", "velo": "vx vy vz", "forces": "fx fy fz", "force": "fx fy fz"}

type _FieldConverters = dict[int, Callable[[str], str]]  # by field index


class Classification(Protocol):
    """The attributes of `nn_class.atoms.Structures` that are written."""

    @property
    def structure(self) -> Integers: ...
    @property
    def probabilities(self) -> Floats: ...
    @property
    def classes(self) -> tuple[str, ...]: ...
    @property
    def cluster(self) -> Integers | None: ...


def infer_output_layout(path: StrPath) -> str:
    """Return "dump" or "xyz" according to the file name in `path`."""
    name = os.path.basename(split_compression_suffix(path)[0])
    if match := re.search(_UNSUPPORTED_SUFFIX, name):
        hint = "Use the suffix .dump or .xyz, optionally followed by .gz."
        raise UserError(f"the output cannot be a {match[0]} file", hint, path)
    return "dump" if _DUMP_FILE_NAME.search(name) else "xyz"


def make_chunk_formatters(
    text_frame: TextFrame, frame: Frame, structures: Classification, layout: str
) -> list[Callable[[], bytes]]:
    """Return one function per chunk of atoms, whose results concatenate to the output frame.

    Args:
        text_frame, frame: The input frame as text, and parsed.
        structures: The classification, which is appended to the input columns.
        layout: "dump" or "xyz".
    """
    columns = _get_xyz_columns(text_frame) if layout == "xyz" else _get_dump_columns(text_frame)
    tables: dict[AtomColumn, Labels] = {}
    converters: _FieldConverters = {}
    if layout == "xyz" and not _has_position_vector(text_frame):
        tables[AtomColumn("pos", "R", 3)] = frame.positions
    if "xyz" in (layout, text_frame.layout):
        _rename_invalid_element_column(columns, text_frame)
    if (text_frame.layout, layout) == ("xyz", "dump"):
        if all(column.name != "id" for column in columns):
            tables[AtomColumn("id")] = np.arange(1, len(frame) + 1)
        if all(column.name not in ("element", "type") for column in columns):
            tables[AtomColumn("type")] = np.ones(len(frame), int)
        converters = _make_numeric_converters(text_frame, columns)
    tables[AtomColumn("structure", "I")] = structures.structure
    class_names = make_class_identifiers(structures.classes)
    new_columns = [*tables, *(AtomColumn(f"p_{name}", "R") for name in class_names)]
    if structures.cluster is not None:
        new_columns.append(AtomColumn("cluster", "I"))
    columns = _append_columns(columns, new_columns)
    if layout == "xyz":
        header = xyz.format_header(text_frame, columns).encode(errors="surrogateescape")
    else:
        header = _format_dump_header(text_frame, frame, columns).encode(errors="surrogateescape")

    def format_chunk(chunk: LineChunk, start: int) -> bytes:
        row_count, rows = chunk.line_count, slice(start, start + chunk.line_count)
        fields = [format_array(table[rows].reshape(row_count, -1)) for table in tables.values()]
        fields.append(format_fixed(structures.probabilities[rows], 6))
        if structures.cluster is not None:
            fields.append(format_fixed(structures.cluster[rows, None], 0))
        lines = _convert_fields(chunk, converters) if converters else chunk.text
        return (b"" if start else header) + _extend_lines(lines, join_columns(*fields), row_count)

    starts = accumulate((chunk.line_count for chunk in text_frame.chunks), initial=0)
    chunks = zip(text_frame.chunks, starts, strict=False)
    return [partial(format_chunk, chunk, start) for chunk, start in chunks] or [lambda: header]


def _extend_lines(lines: bytes, suffixes: bytes, line_count: int) -> bytes:
    """Append each of the equally long lines in `suffixes` to the corresponding one of `lines`."""
    if b" \n" in lines or b"\t\n" in lines:
        lines = b"\n".join(map(bytes.rstrip, lines.split(b"\n")))
    suffix_list = np.frombuffer(suffixes, f"S{len(suffixes) // line_count}").tolist()
    return lines.replace(b"%", b"%%").replace(b"\n", b"%b") % tuple(suffix_list)


def _append_columns(columns: list[AtomColumn], new_columns: list[AtomColumn]) -> list[AtomColumn]:
    """Concatenate the columns. Existing names that collide get the prefix "old_"."""
    result, used_names = list(new_columns), {column.name.lower() for column in new_columns}
    for column in reversed(columns):
        while column.name.lower() in used_names:
            column = column._replace(name=f"old_{column.name}")
        used_names.add(column.name.lower())
        result.insert(0, column)
    return result


def _rename_invalid_element_column(columns: list[AtomColumn], frame: TextFrame) -> None:
    """Rename an element column that holds other strings, because ASE would reject the file."""
    names, fields = [column.name for column in columns], frame.find_field_indices(ELEMENT_COLUMNS)
    sample = replace(frame, chunks=frame.chunks[:1] + frame.chunks[1:][-1:])  # first and last
    symbols = np.unique(sample.read_strings(fields[0])) if fields else None
    if symbols is not None and not is_element_column(np.char.capitalize(symbols)):
        index = next(names.index(name) for name in ELEMENT_COLUMNS if name in names)
        columns[index] = columns[index]._replace(name="old_element" if "type" in names else "type")


def _make_numeric_converters(frame: TextFrame, columns: list[AtomColumn]) -> _FieldConverters:
    """Map boolean and string fields to numbers, as a dump requires except for `element`."""
    converters: _FieldConverters = {}
    for index, type_code in enumerate(*[code] * width for _, code, width in frame.columns):
        if type_code == "L":
            converters[index] = lambda token: "1" if token[0] in "Tt1" else "0"
        elif type_code == "S" and columns[index].name != "element":
            tokens = frame.read_strings(index)
            type_ids = map(str, assign_type_ids(tokens).tolist())
            converters[index] = dict(zip(tokens.tolist(), type_ids, strict=True)).__getitem__
    return converters


def _convert_fields(chunk: LineChunk, converters: _FieldConverters) -> bytes:
    rows = [line.split() for line in chunk.decode_lines()]
    for row in rows:
        for index, converter in converters.items():
            row[index] = converter(row[index])
    return "".join(" ".join(row) + "\n" for row in rows).encode(errors="surrogateescape")


def _has_position_vector(frame: TextFrame) -> bool:
    """Return whether three consecutive fields can serve as the XYZ property "pos"."""
    names = [column.name for column in frame.columns[frame.position_fields[0] :][:3]]
    return frame.layout == "xyz" or names == ["x", "y", "z"]


def _get_xyz_columns(frame: TextFrame) -> list[AtomColumn]:
    tokens, x_field = frame.first_atom_tokens, frame.position_fields[0]
    columns, index, has_vector = [], 0, _has_position_vector(frame)
    for name, type_code, width in frame.columns:
        if not type_code:
            token = tokens[index] if tokens else "0"
            is_number = parse_number(token) is not None or token.lstrip("-+") in ("nan", "inf")
            is_integer = _INTEGER_COLUMN.fullmatch(name) and token.lstrip("-").isdecimal()
            name = "species" if name == "element" else make_identifier(name) or "unnamed"
            type_code = "S" if name == "species" or not is_number else "I" if is_integer else "R"
        if has_vector and index == x_field:
            columns.append(AtomColumn("pos", "R", 3))
        elif not (has_vector and x_field < index < x_field + 3):
            name = f"old_{name}" if xyz.POSITION_NAME.fullmatch(name) else name
            columns.append(AtomColumn(name, type_code, width))
        index += width
    return columns


def _get_dump_columns(frame: TextFrame) -> list[AtomColumn]:
    names: list[str] = []
    for name, _, width in frame.columns:
        if frame.layout == "dump":
            is_shadowing = _DUMP_POSITION.fullmatch(name) and not name.islower()
            names.append(f"old_{name}" if is_shadowing else name)
        elif len(names) == frame.position_fields[0]:
            names += "xyz"
        elif len(standard_names := _DUMP_NAMES.get(name, "").split()) == width:
            names += standard_names
        else:
            name = "_".join(name.split())
            name = f"old_{name}" if _DUMP_POSITION.fullmatch(name) else name
            names += [name] if width == 1 else [f"{name}[{index + 1}]" for index in range(width)]
    return list(map(AtomColumn, names))


def _format_dump_header(source: TextFrame, frame: Frame, columns: list[AtomColumn]) -> str:
    header = source.header
    if source.layout == "xyz":
        timestep = source.frame_number - 1 if source.timestep is None else source.timestep
        box = _complete_box(source.box, frame.positions)
        header = dump.format_header(box, timestep, len(frame))
    return f"{header}ITEM: ATOMS {' '.join(column.name for column in columns)}\n"


def _complete_box(box: SimulationBox, positions: Floats) -> SimulationBox:
    """Replace each missing cell vector with one that spans `positions`."""
    is_missing = ~box.cell.any(axis=1)
    if not is_missing.any():
        return box
    cell, origin = box.cell.copy(), box.origin.copy()
    directions = np.eye(3) if is_missing.all() else np.linalg.svd(cell)[2][-is_missing.sum() :]
    for row, direction in zip(np.flatnonzero(is_missing), directions, strict=True):
        direction = direction * np.sign(direction[row] or 1) + 0.0  # adding 0.0 removes -0.0
        heights = (positions - origin) @ direction if len(positions) else np.zeros(1)
        margin = 0.05 * np.ptp(heights) or 1
        origin += (heights.min() - margin) * direction
        cell[row] = (np.ptp(heights) + 2 * margin) * direction
    return SimulationBox(cell, origin, box.periodic)
