"""The input dumps and output files of molvec_lib. Floats are written with %g."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from nn_class.arrays import Floats, Integers, Labels
from nn_class.errors import UserError
from nn_class.formats.text import parse_number
from nn_class.geometry.frame import Frame, get_atom_ids
from nn_class.trajectories.text_frame import AtomColumn, TextFrame

_BOX_ITEM = re.compile(r"^\s*(ITEM:\s+BOX BOUNDS.*)\n(.*)\n(.*)\n(.*)", re.MULTILINE)
_ATOMS_PER_BATCH = 50_000  # bounds the memory for Python objects during formatting


def parse_molvec_frame(
    text_frame: TextFrame, has_sym_type: bool, centre_type: str
) -> tuple[Frame, Labels]:
    """Parse a LAMMPS dump frame with molvec_lib's atom types.

    Args:
        text_frame: The unparsed frame.
        has_sym_type: Whether the types are in the column 'sym_type'.
        centre_type: Otherwise, the types are in the column that contains this type.

    Returns:
        The frame with these types as species, and the elements, (atom_count,).

    Raises:
        UserError: If the frame is not a dump, or a required column is missing.
    """
    if text_frame.layout != "dump":
        raise UserError("the input must be a LAMMPS dump", "Write one with 'dump custom'.")
    names = [column.name for column in text_frame.columns]
    element_columns: list[str] = [name for name in ("element", "type") if name in names]
    type_columns = element_columns
    if has_sym_type:
        # molvec_lib reads columns by index, so in its layout the fourth may have any name.
        has_layout = names[:2] == ["id", "mol"] and text_frame.position_fields == [4, 5, 6]
        type_columns = ["sym_type"] if "sym_type" in names else names[3:4] if has_layout else []
    if "mol" not in names or not type_columns:
        missing_name = "mol" if "mol" not in names else "sym_type" if has_sym_type else "element"
        hint = "The file type lammps_vec needs 'mol element', and lammps_sym_new 'mol sym_type'."
        raise UserError(f"there is no column '{missing_name}' among {' '.join(names)}", hint)
    # After this renaming, a single pass parses both columns.
    string_columns = dict.fromkeys(type_columns + element_columns)
    renames = dict(zip(string_columns, ("element", "type"), strict=False))
    renames = {"id": "id", "mol": "mol"} | renames
    columns = [AtomColumn(renames.get(name, "")) for name in names]
    frame = replace(text_frame, columns=columns).parse_atoms()
    assert frame.species is not None
    second_column = frame.species if frame.types is None else frame.types
    if has_sym_type:
        return frame, second_column
    # The input file may refer to the numbers in 'type' although 'element' holds symbols.
    if not (frame.species == centre_type).any() and (second_column == centre_type).any():
        return replace(frame, species=second_column), second_column
    return frame, frame.species


class DumpTemplate(NamedTuple):
    """A formatted frame with a placeholder for the per-molecule values of each atom."""

    header: bytes  # the lines before "ITEM: ATOMS"
    lines: bytes  # "id mol element x y z %b" for each atom

    @classmethod
    def from_frame(cls, text_frame: TextFrame, frame: Frame, elements: Labels) -> Self:
        """Format the header of `text_frame`, and the atoms of `frame` with their `elements`."""
        title, *bounds = _BOX_ITEM.findall(text_frame.header)[-1]
        header = [
            f"ITEM: TIMESTEP\n{text_frame.timestep or 0}\nITEM: NUMBER OF ATOMS\n{len(frame)}",
            " ".join(title.split()),
            *(" ".join(f"{parse_number(token):g}" for token in line.split()) for line in bounds),
        ]
        arrays = (get_atom_ids(frame), np.asarray(frame.molecules), elements, *frame.positions.T)
        batches = []
        for start in range(0, len(frame), _ATOMS_PER_BATCH):
            columns = [array[start : start + _ATOMS_PER_BATCH].tolist() for array in arrays]
            batches.append("".join(map("%d %d %s %g %g %g \n".__mod__, zip(*columns, strict=True))))
        lines = "".join(batches).replace("%", "%%").replace("\n", "%b")
        return cls("\n".join(header).encode(), lines.encode(errors="surrogateescape"))

    def format_frame(self, column_names: Sequence[str], values: Floats, rows: Integers) -> bytes:
        """Append `values` (molecules, `column_names`), where atom i gets the row `rows`[i]."""
        suffixes = np.array(_format_rows(values, b"%g "), object)[rows]
        heading = f"\nITEM: ATOMS id mol element x y z {' '.join(column_names)} \n".encode()
        return self.header + heading + self.lines % tuple(suffixes.tolist())


def format_descriptors(values: Floats) -> bytes:
    """Format one frame's `values`, (molecules, descriptors), for symf_result.txt."""
    return b"".join(_format_rows(values, b"%g    "))


def _format_rows(values: Floats, field_format: bytes) -> list[bytes]:
    line_format = field_format * values.shape[1] + b"\n"
    return [line_format % tuple(row) for row in values.tolist()]
