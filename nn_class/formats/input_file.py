"""The keyword input file that configures a job."""

import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any
lazy from difflib import SequenceMatcher

from nn_class.activations import Activation
from nn_class.errors import StrPath, UserError, locate_errors, quote_text
from nn_class.formats.text import iter_numbered_lines, parse_number
from nn_class.formats.weights import WEIGHTS_FORMATS
from nn_class.validation import (
    MAX_HIDDEN_LAYERS,
    MAX_NODES,
    MAX_OUTPUTS,
    MAX_WEIGHT_DECAY,
    validate_integer,
)

RUN_TRAIN, RUN_TEST = 1, 0  # run option -1 resumes training from existing weights

_HEADER_LINE_COUNT = 3  # the C++ tool skips these lines, so they may contain any text
_INT32_MAX = 2**31 - 1
_NUMBER_PREFIX = re.compile(r"[-+.]?\d")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w*$")
_TOKEN = re.compile(r"""["“”]([^"“”]*)["“”]|['‘’]([^'‘’]*)['‘’](?!\S)|[#!].*|([^\s!]+)""")  # noqa: RUF001


@dataclass(frozen=True)
class JobConfig:
    """An input file's values, named after their keywords. None means absent, with no default."""

    path: StrPath
    keyword_lines: dict[str, int] = field(default_factory=dict)  # each keyword's line number
    ran_seed: int = 42
    hidden_layers: int | None = None
    input: int | None = None
    hidden_nodes: tuple[int, ...] | None = None
    output: int | None = None
    activation: Activation | None = None
    nthreads: int = 1
    run_option: int = RUN_TEST
    iterations: int = 1
    optimizer_max: int = 1
    save_frequency: int = 1
    weight_decay: float | None = None
    train_input: str | None = None
    test_input: str | None = None
    test_output: str = "output.dat"
    test_error: str = "error.dat"
    weights_input: str = "weights_old.dat"
    weights_output: str = "weights.dat"
    weights_format: str = "cpp"
    cost_output: str = "cost.dat"
    class_names: tuple[str, ...] | None = None

    def locate_errors(self, keyword: str) -> AbstractContextManager[None]:
        """Attribute a `UserError` raised within the block to the line of `keyword`."""
        return locate_errors(self.path, self.keyword_lines.get(keyword))

    def make_error(self, keyword: str, message: str, hint: str) -> UserError:
        """Return an error with `message` and `hint`, located at the line of `keyword`, if any."""
        return UserError(message, hint, self.path, self.keyword_lines.get(keyword))


def _parse_numbers(tokens: list[str]) -> list[float]:
    """Parse the leading numbers. Any text after them is a comment, as in the C++ tool."""
    numbers: list[float] = []
    for token in tokens:
        if (number := parse_number(token)) is not None:
            numbers.append(number)
        elif numbers and not _NUMBER_PREFIX.match(token):
            break
        else:
            hint = "Use digits and an optional decimal point, without commas."
            raise UserError(f"{quote_text(token)} is not a number", hint)
    return numbers


def _parse_scalar(tokens: list[str]) -> float:
    if len(numbers := _parse_numbers(tokens)) > 1:
        raise UserError(f"expected 1 value, got {len(numbers)} values", "Start comments with !.")
    return numbers[0]


def _convert_to_integer(number: float, minimum: int, maximum: int) -> int:
    value = int(number) if number.is_integer() else number
    return validate_integer("the value", value, minimum, maximum)


def _make_integer_parser(minimum: int, maximum: int = _INT32_MAX) -> Callable[[list[str]], int]:
    return lambda tokens: _convert_to_integer(_parse_scalar(tokens), minimum, maximum)


def _parse_node_counts(tokens: list[str]) -> tuple[int, ...]:
    items = [item for token in tokens for item in token.split(",") if item] or tokens
    return tuple(_convert_to_integer(number, 0, MAX_NODES) for number in _parse_numbers(items))


def _parse_activation(tokens: list[str]) -> Activation:
    if tokens[0].upper() in Activation.__members__:
        return Activation[tokens[0].upper()]
    return Activation(_convert_to_integer(_parse_scalar(tokens), 0, 1))


def _parse_weight_decay(tokens: list[str]) -> float | None:
    if tokens[0].lower() == "auto":
        return None
    if not 0 <= (decay := _parse_scalar(tokens)) <= MAX_WEIGHT_DECAY:
        raise UserError(
            f"the value must be 'auto' or from 0 to {MAX_WEIGHT_DECAY:g}, got {decay:g}"
        )
    return decay


def _parse_weights_format(tokens: list[str]) -> str:
    if tokens[0].lower() not in WEIGHTS_FORMATS:
        raise UserError(f"the value must be 'cpp' or 'manual', got {quote_text(tokens[0])}")
    return tokens[0].lower()


def _parse_path(tokens: list[str]) -> str:
    # Plain text after a name such as train.dat is a comment, as in the C++ tool.
    has_comment = _FILE_SUFFIX.search(tokens[0]) and not any(map(_FILE_SUFFIX.search, tokens[1:]))
    if not tokens[0] or not (len(tokens) == 1 or has_comment):
        hint = "Put a path with spaces in quotes, and start comments with !."
        raise UserError(f"expected one path, got {quote_text(' '.join(tokens))}", hint)
    return os.path.expanduser(tokens[0])


def _parse_class_names(tokens: list[str]) -> tuple[str, ...]:
    names = tuple(name for token in tokens if (name := token.rstrip(",")))
    if len(set(names)) < len(names):
        raise UserError("class names must be unique", "Use a different name for each output.")
    return names


_VALUE_PARSERS: dict[str, Callable[[list[str]], Any]] = {
    "ran_seed": _make_integer_parser(-_INT32_MAX, 2**53),
    "hidden layers": _make_integer_parser(0, MAX_HIDDEN_LAYERS),
    "input": _make_integer_parser(1, MAX_NODES),
    "hidden nodes": _parse_node_counts,
    "output": _make_integer_parser(1, MAX_OUTPUTS),
    "activation": _parse_activation,
    "nthreads": _make_integer_parser(1),
    "run option": _make_integer_parser(-1, 1),
    "iterations": _make_integer_parser(0),
    "optimizer max": _make_integer_parser(0),
    "save frequency": _make_integer_parser(0),
    "weight decay": _parse_weight_decay,
    **dict.fromkeys(("train input", "test input", "test output", "test error"), _parse_path),
    **dict.fromkeys(("weights input", "weights output", "cost output"), _parse_path),
    "weights format": _parse_weights_format,
    "class names": _parse_class_names,
}
_KEYWORD_GROUPS = "|".join(f"({re.sub('[ _]', r'[\\s_-]*', key)})" for key in _VALUE_PARSERS)
_KEYWORD = re.compile(rf"(?:{_KEYWORD_GROUPS})(?:\s*[=:]|\s|$)", re.IGNORECASE)


def read_input_file(path: StrPath) -> JobConfig:
    """Parse the input file at `path`. Keywords may have any order, case and spacing.

    Raises:
        UserError: A keyword is unknown, or its value is invalid or conflicts with another line.
    """
    values: dict[str, Any] = {}
    keyword_lines: dict[str, int] = {}
    is_header = True
    tentative_keywords = set()  # "Test input file" may be a title, so a later line overrides it
    for line_number, line in iter_numbered_lines(path):
        text = line.strip().replace("\N{MINUS SIGN}", "-")
        if text.startswith(("#", "!")) or not re.search(r"[^\W_]", text):
            continue
        keyword, tokens, is_exact_match = _split_keyword(text)
        is_header = is_header and line_number <= _HEADER_LINE_COUNT
        if is_header and not _is_valid_setting(keyword, tokens):
            continue
        with locate_errors(path, line_number):
            if not is_exact_match:
                message = f"{quote_text(text)} has no keyword; the nearest is '{keyword}'"
                raise UserError(message, "Correct the keyword, or comment out the line with #.")
            value = _parse_value(keyword, tokens)
            if keyword not in tentative_keywords and values.get(keyword, value) != value:
                message = f"'{keyword}' has a different value on line {keyword_lines[keyword]}"
                raise UserError(message, "Remove one of the two lines.")
        values[keyword], keyword_lines[keyword] = value, line_number
        tentative_keywords.discard(keyword)
        if is_header := is_header and tokens[0].isalpha():
            tentative_keywords.add(keyword)
    if not values:
        raise UserError("the file has no settings", "Start from the example's input.dat.", path)
    return JobConfig(path, keyword_lines, **{key.replace(" ", "_"): values[key] for key in values})


def _split_keyword(text: str) -> tuple[str, list[str], bool]:
    """Return the line's most similar keyword, the tokens after it, and whether it is exact."""
    match = _KEYWORD.match(text)
    if match and match.lastindex:
        return list(_VALUE_PARSERS)[match.lastindex - 1], _split_tokens(text[match.end() :]), True
    tokens = _split_tokens(text[:200])
    similarity, keyword, length = max(
        (SequenceMatcher(None, " ".join(tokens[:length]).lower(), keyword).ratio(), keyword, length)
        for keyword in _VALUE_PARSERS
        for length in (1, 2)
    )
    return keyword, tokens[length:] if similarity > 0.8 else [], False


def _split_tokens(text: str) -> list[str]:
    return [match[match.lastindex] for match in _TOKEN.finditer(text) if match.lastindex]


def _is_valid_setting(keyword: str, tokens: list[str]) -> bool:
    if not tokens:
        return False
    if _VALUE_PARSERS[keyword] in (_parse_path, _parse_weights_format):
        return len(tokens) == 1 or any(map(_FILE_SUFFIX.search, tokens))
    is_named_value = tokens[0].lower() in ("sigmoid", "softmax", "auto")
    return keyword == "class names" or is_named_value or bool(_NUMBER_PREFIX.match(tokens[0]))


def _parse_value(keyword: str, tokens: list[str]) -> Any:
    if not tokens and keyword in ("hidden nodes", "train input", "test input"):
        return None  # not every job needs these
    if not tokens:
        raise UserError(f"'{keyword}' has no value", "Add a value, or remove the line.")
    try:
        return _VALUE_PARSERS[keyword](tokens)
    except UserError as error:
        raise UserError(f"'{keyword}': {error.message}", error.hint) from None
