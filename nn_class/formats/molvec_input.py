"""molvec_lib's input file: global settings and blocks of symmetry functions."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from nn_class.errors import StrPath, UserError, quote_text
from nn_class.formats.text import iter_numbered_lines, parse_number

type _ValueParser = tuple[Callable[[list[str]], Any], str]  # with a description of valid values

_KEY_WIDTH = 16  # molvec_lib reads keys from these columns, and ignores lines indented past them


class SymmetryFunction(NamedTuple):
    """exp(-eta (x - rs)²), or cos(kappa x) if `kappa` is set.

    x is the distance between two molecules or, if `vector` names two atom types, the cosine between
    the molecules' vectors from the first type to the second. `sign_free` takes its absolute value.
    """

    vector: tuple[str, str] | None = None
    rs: float = 0.0
    eta: float = 0.0
    kappa: float | None = None
    sign_free: bool = False


@dataclass(frozen=True)
class MolvecInput:
    """The content of a molvec_lib input file."""

    functions: tuple[SymmetryFunction, ...]
    centre_type: str  # the atom type that defines a molecule's position
    fade_start: float  # the distance at which the switching function starts
    cutoff: float
    molecule_size: int | None  # the atom count of the largest molecule, if specified
    is_triclinic: bool | None
    has_network: bool
    bulk_neighbour_count: int | None  # surface molecules have fewer; None disables their detection


def _parse_count(tokens: list[str]) -> int | None:
    return int(tokens[0]) if tokens and re.fullmatch(r"[0-9]{1,9}", tokens[0]) else None


def _parse_leading_numbers(tokens: list[str]) -> list[float] | None:
    values: list[float] = []
    for value in map(parse_number, tokens):
        if value is None or not math.isfinite(value):
            break
        values.append(value)
    return values or None


def _make_choice_parser(choices: dict[str, Any]) -> Callable[[list[str]], Any]:
    return lambda tokens: choices.get(tokens[0].lower()) if tokens else None


_INTEGER, _FLOAT_LIST = (_parse_count, "an integer"), (_parse_leading_numbers, "numbers")
_FLOAT = (lambda tokens: next(iter(_parse_leading_numbers(tokens) or ()), None), "a number")
_BOOLEAN = (_make_choice_parser({"true": True, "false": False}), "true or false")
_STRING = (lambda tokens: tokens[0] if tokens else None, "a value")
_GLOBAL_PARSERS: dict[str, _ValueParser] = {
    **dict.fromkeys(("num_sf", "atm in molec", "fullNeigh"), _INTEGER),
    **dict.fromkeys(("center atom", "symf_calc_or_NN"), _STRING),
    **dict.fromkeys(("cutoffmin", "cutoffmax"), _FLOAT),
    **dict.fromkeys(("triclinic", "NNrdf"), _BOOLEAN),
}
_BLOCK_PARSERS: dict[str, _ValueParser] = {
    "number_of_para": _INTEGER,
    "vec_id": (lambda tokens: tuple(tokens[:2]) if tokens[1:] else None, "two types"),
    "G2G3": (_make_choice_parser({"g2": "G2", "g3": "G3"}), "G2 or G3"),
    **dict.fromkeys(("Rs", "eta", "kappa"), _FLOAT_LIST),
    **dict.fromkeys(("point", "sign_free"), _BOOLEAN),
}
_PARSERS = _GLOBAL_PARSERS | _BLOCK_PARSERS


class _Section(dict[str, Any]):
    """The global settings or one block: the value and the line number of each key."""

    def __init__(self, path: StrPath, description: str) -> None:
        self.path, self.description = path, description
        self.line_numbers: dict[str, int] = {}

    def __missing__(self, key: str) -> None:
        hint = f"Add the key, followed by {_PARSERS[key][1]}."
        raise self.make_error("number_of_para", f"{self.description} has no line '{key}'", hint)

    def make_error(self, key: str, message: str, hint: str = "") -> UserError:
        return UserError(message, hint, self.path, self.line_numbers.get(key))


def read_molvec_input(path: StrPath, warn: Callable[[str], None]) -> MolvecInput:
    """Parse the file at `path`, with keys in any spacing and order. Pass warnings to `warn`.

    Raises:
        UserError: A required key is missing, or a value is invalid.
    """
    settings, blocks = _read_sections(path, warn)
    functions = tuple(function for block in blocks for function in _build_functions(block))
    if not functions:
        hint = "Use a molvec_lib input file, with blocks that start with 'number_of_para'."
        raise UserError("the file defines no symmetry functions", hint, path)
    if settings.get("num_sf", len(functions)) != len(functions):
        message = f"num_sf is {settings['num_sf']}, but the blocks have {len(functions)} functions"
        raise settings.make_error("num_sf", message, "Set it to the sum of all 'number_of_para'.")
    if (cutoff := settings["cutoffmax"]) <= 0:
        raise settings.make_error("cutoffmax", f"cutoffmax must be positive, got {cutoff:g}")
    if "cutoffmin" not in settings:
        warn(f"{path}: 'cutoffmin' is missing, and defaults to -1 as in molvec_lib")
    return MolvecInput(
        functions,
        centre_type=settings["center atom"],
        fade_start=settings.get("cutoffmin", -1.0),
        cutoff=cutoff,
        molecule_size=settings.get("atm in molec"),
        is_triclinic=settings.get("triclinic"),
        has_network=settings.get("symf_calc_or_NN", "NN") == "NN",
        bulk_neighbour_count=settings["fullNeigh"] if settings.get("NNrdf") else None,
    )


def _read_sections(path: StrPath, warn: Callable[[str], None]) -> tuple[_Section, list[_Section]]:
    settings = _Section(path, "the file")
    blocks: list[_Section] = []
    for line_number, line in iter_numbered_lines(path):
        tokens = re.split(r"//|#", line)[0].split()
        prefix = " ".join(tokens[:3]).lower() + " "
        key = next((key for key in _PARSERS if prefix.startswith(f"{key.lower()} ")), None)
        if key is None or line.startswith(" " * _KEY_WIDTH):
            continue
        parser, value_description = _PARSERS[key]
        if (value := parser(tokens[len(key.split()) :])) is None:
            error = UserError(
                f"{quote_text(line.strip())} lacks {value_description}", "", path, line_number
            )
            if line.startswith(key.ljust(_KEY_WIDTH)) or key == "number_of_para":
                raise error
            warn(f"{error}, so it is treated as a comment")
            continue
        if key == "number_of_para":
            blocks.append(_Section(path, "this block"))
        if key in _BLOCK_PARSERS and (not blocks or key in blocks[-1]):
            hint = "Start each block with 'number_of_para', and set each key once per block."
            raise UserError(f"'{key}' belongs to no block", hint, path, line_number)
        section = blocks[-1] if key in _BLOCK_PARSERS else settings
        if section.get(key, value) != value:
            warn(f"{path}, line {line_number}: '{key}' overrides line {section.line_numbers[key]}")
        section[key], section.line_numbers[key] = value, line_number
    return settings, blocks


def _build_functions(block: _Section) -> list[SymmetryFunction]:
    if (count := block["number_of_para"]) == 0:
        return []
    vector = None if block["point"] else block["vec_id"]
    if vector and vector[0] == vector[1]:
        message = f"the vector begins and ends at type {quote_text(vector[0])}"
        raise block.make_error("vec_id", message, "Specify two different atom types.")
    keys = ("Rs", "eta") if block["G2G3"] == "G2" else ("kappa",)
    for key in keys:
        if len(block[key]) < count:
            message = f"'{key}' has {len(block[key])} numbers, but number_of_para is {count}"
            raise block.make_error(key, message, "Specify one number per function.")
    template = SymmetryFunction(vector, sign_free=block.get("sign_free", False))
    return [template._replace(**{key.lower(): block[key][i] for key in keys}) for i in range(count)]
