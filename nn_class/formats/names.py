"""Matching, validation and escaping of class names and column names."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from nn_class.errors import StrPath, UserError, quote_text
from nn_class.formats.sidecar import Sidecar
from nn_class.formats.table import TableFile
from nn_class.formats.table_lines import clean_line, split_fields
from nn_class.formats.text import iter_numbered_lines, parse_number

type _DescriptorSettings = dict[str, Any] | None

_DISORDERED_ALIASES = ("other", "disordered", "liquid", "liq", "dis")


def get_names_or_numbers(names: tuple[str, ...], count: int) -> tuple[str, ...]:
    """Return `names` if there are `count` of them, and otherwise the numbers from 1 as strings."""
    return names if len(names) == count else tuple(str(number + 1) for number in range(count))


def find_name_index(name: str, names: Sequence[str]) -> int | None:
    """Return the index of a unique match of `name` in `names`: exact, case-folded or by alias."""
    for key in (str, _fold_case, lambda text: _fold_case(text) in _DISORDERED_ALIASES or text):
        indices = [index for index, candidate in enumerate(names) if key(candidate) == key(name)]
        if len(indices) == 1:
            return indices[0]
    return None


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().replace("\N{MINUS SIGN}", "-")


def match_names(expected_names: Sequence[str], actual_names: Sequence[str]) -> list[int] | None:
    """Return the index in `actual_names` of each of `expected_names`, or None if they differ."""
    exact_indices = {name: index for index, name in enumerate(actual_names)}
    matches = (
        exact_indices[name] if name in exact_indices else find_name_index(name, actual_names)
        for name in expected_names
    )
    indices = [index for index in matches if index is not None]
    return indices if len(expected_names) == len(set(indices)) == len(actual_names) else None


def validate_renaming(sidecar: Sidecar, names: Sequence[str], path: StrPath | None) -> None:
    """Raise `UserError` at `path` if `sidecar` records one of `names` for a different output."""
    for index, name in enumerate(() if sidecar.is_numbered else names):
        if find_name_index(name, sidecar.class_names) not in (index, None):
            message = f"the outputs are {', '.join(sidecar.class_names)}, not {', '.join(names)}"
            raise UserError(message, "Omit the class names, or list them in that order.", path)


def format_descriptor_difference(first: _DescriptorSettings, second: _DescriptorSettings) -> str:
    """Describe how `first` differs from `second` ("eta 20.0, not 2.0"); "" if either is None."""
    if first is None or second is None:
        return ""
    if first["set"] != second["set"]:
        return f"{first['set']}, not {second['set']}"
    first, second = dict(first["parameters"]), dict(second["parameters"])
    keys = (key for key in first | second if first.get(key) != second.get(key))
    return "; ".join(f"{key} {first.get(key)}, not {second.get(key)}" for key in keys)


def validate_class_names(names: Sequence[str]) -> tuple[str, ...]:
    """Return `names` as a tuple, or raise `UserError` unless they are unique and printable."""
    if len(set(names)) < len(names) or not all(name and name.isprintable() for name in names):
        message = f"a class name in {quote_text(' '.join(names))} is empty, unprintable or repeated"
        raise UserError(message, "List each class once, as in --classes BCC FCC HCP.")
    return tuple(names)


def make_identifier(name: str) -> str:
    """Reduce `name` to the ASCII characters that dump and XYZ files allow in column names."""
    return re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")


def make_class_identifiers(names: Sequence[str]) -> list[str]:
    """Transliterate `names` to identifiers, with numeric prefixes if any is empty or repeated."""
    texts = (unicodedata.normalize("NFKD", name).replace("’", "'") for name in names)  # noqa: RUF001
    identifiers = [
        make_identifier(re.sub(r"[^ -&(-~]", _transliterate_symbol, text)) for text in texts
    ]
    if all(identifiers) and len(set(map(str.lower, identifiers))) == len(identifiers):
        return identifiers
    return [f"{number}_{name}".rstrip("_") for number, name in enumerate(identifiers, 1)]


def _transliterate_symbol(match: re.Match[str]) -> str:
    """Replace a Greek letter or a prime with its English name."""
    tokens = unicodedata.name(match[0], "").lower().replace("lamda", "lambda").split()
    if tokens[:1] == ["greek"]:
        return f" {tokens[-1].title() if 'capital' in tokens else tokens[-1]} "
    return " prime " if tokens[-1:] in (["apostrophe"], ["prime"]) else match[0]


def escape_csv_formula(name: str) -> str:
    """Prefix `name` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula = name.lstrip().startswith(("=", "+", "-", "@")) and parse_number(name) is None
    return f"'{name}" if is_formula else name


def quote_token(text: str) -> str:
    """Quote `text` if necessary, so that the input file parser reads it as one token."""
    if text.isprintable() and not text.endswith(","):
        if re.fullmatch(r"""[^\s!#"'“”‘’=:][^\s!]*""", text):  # noqa: RUF001
            return text
        if not re.search('["“”]', text):
            return f'"{text}"'
        if not re.search("['‘’]", text):  # noqa: RUF001
            return f"'{text}'"
    hint = "Use printable characters, at most one type of quote, and no trailing comma."
    raise UserError(f"the name {quote_text(text)} cannot be written to an input file", hint)


def read_column_names(table: TableFile) -> tuple[str, ...] | None:
    """Return the column names of `table`, from its last header or the comment above its rows."""
    lines = list(table.header_lines[-1:])
    if not lines and table.first_line > 1:
        with suppress(UserError), closing(iter_numbered_lines(table.path)) as numbered_lines:
            preceding_lines = islice(numbered_lines, table.first_line - 2, table.first_line - 1)
            lines = [clean_line(line.lstrip("#! \t")) for _, line in preceding_lines]
    names: Sequence[str] = split_fields(lines[0]) if lines else ()
    is_text = all(name.isprintable() for name in names) and None in map(parse_number, names)
    return tuple(names) if len(names) == table.column_count and is_text else None
