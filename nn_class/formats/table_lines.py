"""Parsing of single table lines, in the dialects of editors, spreadsheets and Fortran."""

import math
import re

from nn_class.errors import UserError, quote_text
from nn_class.formats.text import parse_number

_CELL_ERROR = r"#(?:N/A|DIV/0!|VALUE!|REF!|NUM!|NULL!|NAME\?)"  # spreadsheet errors, not comments
_COMMENT = re.compile(rf"({_CELL_ERROR})|[#!].*")
_COMMENT_LINE = re.compile(rf"\n(?!{_CELL_ERROR})#[^\r\n]*".encode())
_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_DECIMAL_COMMA = re.compile(r"[-+]?[\d.]*\d,[\d.]+(?:[eEdD][-+]?\d+)?")
_NON_FINITE = re.compile(r"[-+]?(nan|inf|infinity)(\(\w*\))?", re.IGNORECASE)
_MISSING_VALUE = re.compile(rf"|n/?a|null|none|-|\?|\*{{1,25}}|{_CELL_ERROR}", re.IGNORECASE)
_IGNORED_CHARACTERS = str.maketrans('"', " ", "'\ufeff\u200b\x1a")  # quotes and invisible marks


def clean_line(line: str) -> str:
    """Return `line` without its comment, quotes and trailing separators."""
    return _COMMENT.sub(r"\1", line).translate(_IGNORED_CHARACTERS).strip().rstrip(",; \t")


def remove_comment_lines(text: bytes) -> bytes:
    """Return `text` without the lines that start with #."""
    return _COMMENT_LINE.sub(b"", b"\n" + text)


def split_fields(text: str) -> list[str]:
    """Split `text`, from `clean_line`, at commas, semicolons and whitespace."""
    return _SEPARATOR.split(text) if text else []


def parse_row(text: str) -> list[float]:
    """Parse `text`, from `clean_line`. Raise `UserError` unless all fields are finite numbers."""
    tokens = re.split(r"[\s;]+", text) if "," in text else []
    if len(tokens) > 1 and (token := next(filter(_DECIMAL_COMMA.fullmatch, tokens), None)):
        message = f"{quote_text(token)} may contain a decimal comma or a thousands separator"
        raise UserError(message, "Use decimal points, and a single type of column separator.")
    values = []
    for column, field in enumerate(split_fields(text), 1):
        value = parse_number(field)
        if value is not None and math.isfinite(value):
            values.append(value)
        elif _is_number(field):
            message = f"column {column} is {quote_text(field)}, which is not finite"
            raise UserError(message, "Remove the row, or fix the program that computed it.")
        elif _MISSING_VALUE.fullmatch(field):
            raise UserError(f"column {column} has no value", "Add the value, or remove the row.")
        else:
            message = f"column {column} is {quote_text(field)}, which is not a number"
            raise UserError(message, "Correct the value. If the line is not data, start it with #.")
    return values


def is_data_row(fields: list[str]) -> bool:
    """Return whether `fields` form a data row, possibly malformed, and not a header line."""
    number_count = sum(map(_is_number, fields))
    is_mostly_numeric = number_count >= 3 and 3 * number_count > 2 * len(fields)
    return (number_count == len(fields) or is_mostly_numeric) and not _is_index_header(fields)


def is_malformed_row(fields: list[str], column_count: int) -> bool:
    """Return whether `fields` resemble a row of `column_count` columns too much to be a header."""
    if len(fields) != column_count or _is_index_header(fields):
        return False
    missing_count = sum(bool(field and _MISSING_VALUE.fullmatch(field)) for field in fields)
    decimal_count = sum(bool(re.match(r"[-+]?\d*\.\d", field)) for field in fields)
    return 2 * max(sum(map(_is_number, fields)) + missing_count, decimal_count) >= column_count


def _is_number(field: str) -> bool:
    return parse_number(field) is not None or bool(_NON_FINITE.fullmatch(field))


def _is_index_header(fields: list[str]) -> bool:
    """Detect the default column names of pandas: 0, 1, 2, and so on."""
    return len(fields) >= 4 and fields == [str(column) for column in range(len(fields))]
