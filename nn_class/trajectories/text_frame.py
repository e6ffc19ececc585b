"""A trajectory frame whose atom lines are kept as text, so that the output keeps every column."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nn_class.arrays import Booleans, Floats, Labels
from nn_class.errors import StrPath, UserError, locate_frame_errors, quote_text
from nn_class.formats.numbers import format_fixed, join_columns
from nn_class.geometry.frame import MOLECULE_COLUMNS, Frame
from nn_class.parallel import SERIAL, Communicator
from nn_class.parallel.partition import map_partitioned
from nn_class.trajectories.lines import LINES_PER_CHUNK, LineChunk, is_count_token

ELEMENT_COLUMNS = ("species", "element")
_TYPE_COLUMNS = ("typelabel", "type")
_TYPE_CODES = {"f": "R", "i": "I", "u": "I", "b": "L"}  # by NumPy dtype kind
_ELEMENTS = """X H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga
Ge As Se Br Kr Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb
Dy Ho Er Tm Yb Lu Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es
Fm Md No Lr Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og""".split()  # noqa: SIM905

type FrameLoader = Callable[[], TextFrame]  # defers the work that a skipped frame does not need


class TruncatedFileError(UserError):
    """The file ends inside a frame, after `complete_frame_count` complete frames."""

    complete_frame_count = 0


class AtomColumn(NamedTuple):
    name: str
    type_code: str = ""  # R, I, S or L as in extended XYZ, or "" if unknown
    width: int = 1  # the number of fields


class SimulationBox(NamedTuple):
    cell: Floats  # (3, 3), one vector per row; a missing vector is zero
    origin: Floats
    periodic: Booleans


@dataclass
class TextFrame:
    """A frame with a parsed header and unparsed atom lines."""

    layout: str  # "dump" or "xyz"; all other formats are converted to XYZ
    header: str  # dump: the lines before "ITEM: ATOMS"; XYZ: the user-defined key=value pairs
    box: SimulationBox
    columns: list[AtomColumn]
    position_fields: list[int]  # the field indices of x, y and z
    is_scaled: bool = False  # whether the positions are fractional coordinates
    timestep: int | None = None
    chunks: list[LineChunk] = field(default_factory=list)
    path: StrPath = ""
    frame_number: int = 0  # within the file, from 1

    def __len__(self) -> int:
        return sum(chunk.line_count for chunk in self.chunks)

    def load_frame(self) -> Self:
        """Return this frame. This method is the `FrameLoader` if there is no work to defer."""
        return self

    @property
    def field_count(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def first_atom_tokens(self) -> list[str]:
        text = self.chunks[0].text if self.chunks else b"\n"
        return text[: text.index(b"\n")].decode(errors="surrogateescape").split()

    def find_field_index(self, name: str) -> int | None:
        """Return the index of the first field of column `name`, or None if it is absent."""
        names = [column.name for column in self.columns]
        if name not in names:
            return None
        return sum(column.width for column in self.columns[: names.index(name)])

    def find_field_indices(self, names: Sequence[str]) -> list[int]:
        """Return `find_field_index` for each of the `names` that is present."""
        return [index for index in map(self.find_field_index, names) if index is not None]

    def parse_atoms(self, positions_only: bool = False, comm: Communicator = SERIAL) -> Frame:
        """Parse the lines on `comm`. `positions_only` skips the species, types and molecules."""
        id_fields = [self._find_numeric_field("id"), None]  # atom id and molecule id
        string_fields: list[int] = []
        if not positions_only:
            id_fields[1] = self._find_numeric_field(*MOLECULE_COLUMNS)
            element_fields = self.find_field_indices(ELEMENT_COLUMNS)[:1]
            type_fields = self.find_field_indices(_TYPE_COLUMNS)
            string_fields = element_fields + type_fields[-1:] if element_fields else type_fields
        groups = [self.position_fields, *([index] for index in id_fields if index is not None)]
        positions, *arrays = self._read_fields(groups, string_fields, comm)
        cell, origin, periodic = self.box
        positions = positions @ cell + origin if self.is_scaled else positions
        ids, molecules = (
            None if index is None else arrays.pop(0)[:, 0].astype(np.int64) for index in id_fields
        )
        species, types, *_ = *arrays, None, None
        return Frame(positions, cell, periodic, ids, species, molecules, types)

    def read_strings(self, field_index: int) -> Labels:
        """Return field `field_index` of every line as strings, (atoms,)."""
        return self._read_fields([[]], [field_index], SERIAL)[1]

    def read_floats(self, field_indices: Sequence[int], comm: Communicator = SERIAL) -> Floats:
        """Return the fields `field_indices` of every line, (atoms, fields), parsed on `comm`."""
        return self._read_fields([field_indices], [], comm)[0]

    def locate_errors(self) -> AbstractContextManager[None]:
        """Add this frame's path and number to any `UserError` that has no location."""
        return locate_frame_errors(self.path, self.frame_number)

    def _find_numeric_field(self, *names: str) -> int | None:
        numeric_names = (name for name, code, _ in self.columns if code in ("", "I", "R"))
        return next((self.find_field_index(name) for name in numeric_names if name in names), None)

    def _read_fields(
        self, float_groups: Sequence[Sequence[int]], string_fields: list[int], comm: Communicator
    ) -> list[NDArray[Any]]:
        """Return one array (atoms, fields) per float group, then one (atoms,) per string field."""
        float_fields = [*group for group in float_groups]
        split_indices = np.cumsum(list(map(len, float_groups)))[:-1]
        dtypes = dict.fromkeys(string_fields, "O") | dict.fromkeys(float_fields, "f8")
        record_dtype = np.dtype([(f"f{i}", dtypes.get(i, "U1")) for i in range(self.field_count)])

        def parse_chunk(chunk: LineChunk) -> list[NDArray[Any]]:
            lines = chunk.decode_lines()
            with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # empty input
                records = np.loadtxt(lines, record_dtype, comments=None, ndmin=1)
                values = np.empty((len(records), len(float_fields)))
                for column, index in enumerate(float_fields):
                    values[:, column] = records[f"f{index}"]
                if len(values) == chunk.line_count and np.isfinite(values).all():
                    strings = [records[f"f{index}"].astype(str) for index in string_fields]
                    return [*map(np.copy, np.hsplit(values, split_indices)), *strings]
            # The slow path accepts more number formats, and locates errors.
            rows = [self._parse_line(chunk, i, line, float_fields) for i, line in enumerate(lines)]
            strings = [np.array([line.split()[i] for line in lines], str) for i in string_fields]
            return [*np.hsplit(np.array(rows), split_indices), *strings]

        results = map_partitioned(parse_chunk, self.chunks or [LineChunk(b"", 0)], comm)
        return list(map(np.concatenate, zip(*results, strict=True)))

    def _parse_line(
        self, chunk: LineChunk, index: int, line: str, fields: list[int]
    ) -> list[float]:
        tokens = line.split()
        if len(tokens) != self.field_count:
            message = f"{quote_text(line.strip())} has {len(tokens)} fields, but expected "
            message += f"{self.field_count} for all {len(self)} atoms of frame {self.frame_number}"
            raise chunk.make_error(index, message, "Fix the line or header, or remove the frame.")
        return [chunk.parse_field(index, tokens, field_index) for field_index in fields]


def is_element_column(names: Labels) -> bool:
    """Return whether all `names` are chemical symbols or ASE's dummy symbol X."""
    return set(names.tolist()) <= set(_ELEMENTS)


def make_species_columns(names: Labels) -> dict[str, Labels]:
    """Return the columns for per-atom `names`: the elements, or else numeric types and labels."""
    if is_element_column(names):
        return {"species": names}
    return {"type": assign_type_ids(names), "typelabel": names}


def assign_type_ids(names: Labels) -> Labels:
    """Parse `names` as integers, or else number them from 1 in order of first occurrence."""
    unique_names, first_indices, inverse = np.unique(names, return_index=True, return_inverse=True)
    if all(is_count_token(name) and len(name) < 10 for name in unique_names.tolist()):
        type_ids: Labels = unique_names.astype(int)[inverse]
    else:
        type_ids = first_indices.argsort().argsort()[inverse] + 1
    return type_ids


def make_text_frame(
    box: SimulationBox, arrays: Mapping[str, Labels], timestep: int | None = None
) -> TextFrame:
    """Build an XYZ frame from `box`, `timestep` and per-atom `arrays`, which must include "pos"."""
    tables = [array[:, None] if array.ndim == 1 else array for array in arrays.values()]
    columns = [
        AtomColumn(name, _TYPE_CODES.get(table.dtype.kind, "S"), table.shape[1])
        for name, table in zip(arrays, tables, strict=True)
    ]
    x_field = sum(column.width for column in columns[: list(arrays).index("pos")])
    header = "" if timestep is None else f"Timestep={timestep}"
    frame = TextFrame("xyz", header, box, columns, [*range(x_field, x_field + 3)], False, timestep)
    for start in range(0, len(tables[0]), LINES_PER_CHUNK):
        fields = [format_array(table[start : start + LINES_PER_CHUNK]) for table in tables]
        frame.chunks.append(LineChunk(join_columns(*fields), len(fields[0])))
    return frame


def format_array(table: NDArray[Any]) -> NDArray[np.uint8]:
    """Format a `table` of any dtype like `format_fixed`. The largest float gets 12 digits."""
    if table.dtype.kind in "iuf":
        magnitude = float(np.abs(table).max(initial=0)) or 1
        if 1e-200 < magnitude < 1e15:
            precision = max(0, 12 - int(np.ceil(np.log10(magnitude))))
            return format_fixed(table, precision if table.dtype.kind == "f" else 0)
    strings = np.where(table, "T", "F") if table.dtype.kind == "b" else table.astype(str)
    values, inverse = np.unique(strings.ravel(), return_inverse=True)
    tokens = [("_".join(value.split()) or "_").encode(errors="surrogateescape") for value in values]
    width = 1 + max(map(len, tokens))
    characters = np.frombuffer(b"".join(token.rjust(width) for token in tokens), np.uint8)
    return characters.reshape(-1, width)[inverse].reshape(len(table), -1)
