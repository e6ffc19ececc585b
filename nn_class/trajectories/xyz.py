"""Extended XYZ (https://github.com/libAtoms/extxyz) and plain XYZ."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from nn_class.arrays import Floats
from nn_class.errors import quote_text
from nn_class.trajectories.lines import LineReader
from nn_class.trajectories.text_frame import AtomColumn, FrameLoader, SimulationBox, TextFrame

POSITION_NAME = re.compile(r"pos|positions?", re.IGNORECASE)
_QUOTED_STRING = r'"(?:\\.|[^"\\])*"'
# A key with an optional value. Matches are consecutive, so none starts inside a value.
_KEY_VALUE = re.compile(
    rf"""({_QUOTED_STRING}|(?:\\.|[^\s=])+)
    (?:\s*=\s*({_QUOTED_STRING}|'[^']*'|\{{[^{{}}]*\}}|\[(?:[^\[\]]|\[[^\[\]]*\])*\]
    |(?<==)(?:\\.|\S)+|(?![^\s=]+=)(?:\\.|\S)*|))?""",
    re.VERBOSE,
)
_TOKEN = re.compile(r"""[^\s,"'{}\[\]]+""")
_PROPERTY = re.compile(r"([^:]+):([RISL]):([1-9][0-9]{0,3})(?::|$)", re.IGNORECASE)
_TIMESTEP = re.compile(r"""(?<!\S)(?:time)?step\s*[=:]\s*"?([0-9]{1,18})\b(?!\.)""", re.IGNORECASE)
_BOOLEANS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}
_RESERVED_KEYS = ("lattice", "origin", "pbc", "properties")


def read_xyz_frames(reader: LineReader) -> Iterator[FrameLoader]:
    """Yield the frames in `reader`."""
    while (line := reader.read_nonblank_line()) is not None:
        atom_count = reader.parse_atom_count(line)
        frame, has_properties = _parse_comment(reader, reader.read_header_line().strip())
        frame.chunks = reader.read_atom_lines(atom_count, frame.field_count)
        extra_count = 0 if has_properties else len(frame.first_atom_tokens) - frame.field_count
        frame.columns += [AtomColumn(f"extra_{index + 1}") for index in range(extra_count)]
        yield frame.load_frame


def _parse_comment(reader: LineReader, comment: str) -> tuple[TextFrame, bool]:
    """Return the frame without atom lines, and whether `comment` declares Properties."""
    pairs = [(match[1].strip("\"',;").lower(), match) for match in _KEY_VALUE.finditer(comment)]
    values = {key: match[2] for key, match in pairs if match[2] is not None}
    tokens = {key: _TOKEN.findall(values[key]) for key in _RESERVED_KEYS if key in values}
    has_properties = ":" in values.get("properties", "")
    if has_properties or len(tokens.get("lattice", ())) > 1:
        header = " ".join(match[0] for key, match in pairs if key not in tokens)
        step_text = " ".join(match[0] for key, match in pairs if key in ("step", "timestep"))
    else:  # free text, in which 'lattice=3.6' is not a cell
        is_key_values = len(values) == len(pairs) and not tokens
        header = comment if is_key_values else 'comment="{}"'.format(re.sub(r'["\\]', "'", comment))
        tokens, step_text = {}, comment
    properties = values["properties"] if has_properties else "species:S:1:pos:R:3"
    columns = _parse_columns(reader, properties)
    frame = TextFrame("xyz", header, _parse_box(reader, tokens), columns, [])
    frame.timestep = int(match[1]) if (match := _TIMESTEP.search(step_text)) else None
    names = [name for name, _, width in columns if POSITION_NAME.fullmatch(name) and width == 3]
    x_field = frame.find_field_index("pos" if "pos" in names else names[0]) if names else None
    if x_field is None:
        raise reader.make_error("Properties must include the positions, as pos:R:3")
    frame.position_fields = [x_field, x_field + 1, x_field + 2]
    return frame, has_properties


def _parse_columns(reader: LineReader, properties: str) -> list[AtomColumn]:
    text = properties.strip("\"'")
    if _PROPERTY.sub("", text):
        message = f"Properties must have the form species:S:1:pos:R:3, got {quote_text(text)}"
        raise reader.make_error(message)
    return [AtomColumn(name, code.upper(), int(n)) for name, code, n in _PROPERTY.findall(text)]


def _parse_box(reader: LineReader, tokens: dict[str, list[str]]) -> SimulationBox:
    cell: Floats = np.zeros((3, 3))
    origin: Floats = np.zeros(3)
    if "lattice" in tokens:
        values = reader.parse_floats(tokens["lattice"], [9, 3], "Lattice")
        cell = np.diag(values) if len(values) == 3 else values.reshape(3, 3)
        if "origin" in tokens:
            origin = reader.parse_floats(tokens["origin"], [3], "Origin")
    pbc_tokens = tokens.get("pbc", ["T" if "lattice" in tokens else "F"])
    flags = [_BOOLEANS.get(token.lower()) for token in pbc_tokens]
    if None in flags or len(flags) not in (1, 3):
        raise reader.make_error(f"pbc must be 3 booleans, got {quote_text(' '.join(pbc_tokens))}")
    return SimulationBox(cell, origin, np.resize(np.array(flags, bool), 3))


def format_header(frame: TextFrame, columns: Sequence[AtomColumn]) -> str:
    """Return the count line and the comment line for `frame` with the output `columns`."""
    box, timestep = frame.box, frame.timestep
    cell, origin = (" ".join(map(repr, array.ravel().tolist())) for array in box[:2])
    properties = ":".join(f"{name}:{type_code}:{width}" for name, type_code, width in columns)
    pairs = [
        f'Lattice="{cell}"' if box.cell.any() else "",
        f'Properties="{properties}"' if " " in properties else f"Properties={properties}",
        f'Origin="{origin}"' if box.origin.any() else "",
        'pbc="{}"'.format(" ".join(np.where(box.periodic, "T", "F"))),
        frame.header if frame.layout == "xyz" else "",
        f"Timestep={timestep}" if frame.layout == "dump" and timestep is not None else "",
    ]
    return f"{len(frame)}\n{' '.join(filter(None, pairs))}\n"
