"""The weights file, in the C++ tool's layout or its manual's, which has no activation line."""

import math
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise, tee

import numpy as np

from nn_class.activations import Activation
from nn_class.arrays import Floats
from nn_class.errors import StrPath, UserError, locate_errors, quote_text
from nn_class.formats.numbers import format_scientific
from nn_class.formats.text import iter_numbered_lines, parse_number
from nn_class.network import Network
from nn_class.validation import MAX_HIDDEN_LAYERS, count_weights, validate_layer_sizes

WEIGHTS_FORMATS = ("cpp", "manual")


def validate_layout(activation: Activation, manual_layout: bool) -> None:
    """Raise `UserError` if `manual_layout` is set and `activation` is not sigmoid."""
    if manual_layout and activation is not Activation.SIGMOID:
        message = "the weights format 'manual' supports sigmoid outputs only"
        raise UserError(message, "Set 'activation  0', or remove 'weights format'.")


def format_weights(network: Network, manual_layout: bool = False) -> bytes:
    """Return the weights file of `network`, without the activation line if `manual_layout`."""
    validate_layout(network.activation, manual_layout)
    scaling = zip(network.translation, network.stretch, strict=True)
    header = [
        str(len(network.layers) - 1),
        "".join(f"{size} " for size in network.sizes),
        *([] if manual_layout else [str(network.activation.value)]),
        "".join(f"{translation:20.6e} {stretch:20.6e} " for translation, stretch in scaling),
        f"{network.iterations}\n",
    ]
    layers = (format_scientific(layer).tobytes() + b"\n\n" for layer in network.layers)
    return "\n".join(header).encode() + b"".join(layers)


def read_weights(path: StrPath, scale_outputs: bool = True) -> Network:
    """Read a network in either layout. The manual's layout implies sigmoid outputs.

    Args:
        path: The weights file.
        scale_outputs: If false, the stored output scaling is ignored, as in molvec_lib.

    Raises:
        UserError: The file is unreadable, truncated or malformed, or exceeds a size limit.
    """
    with closing(iter_numbered_lines(path)) as lines:
        reader = _TokenReader(path, lines)
        hidden_layer_count = reader.read_integer("the number of hidden layers", MAX_HIDDEN_LAYERS)
        sizes = [reader.read_integer("a layer size") for _ in range(hidden_layer_count + 2)]
        with locate_errors(path, reader.line_number):
            validate_layer_sizes(sizes)
        activation = Activation.SIGMOID
        scaling_count = 2 * (sizes[0] + sizes[-1])
        if reader.has_activation(trailing_count=scaling_count + 1 + count_weights(sizes)):
            activation = Activation(reader.read_integer("the activation", max(Activation)))
        scaling = reader.read_floats(scaling_count, "scaling values")
        if not scale_outputs:
            scaling[2 * sizes[0] :] = np.tile([0, 1], sizes[-1])
        if not scaling[2 * sizes[0] + 1 :: 2].all():
            raise reader.make_error("an output's scale factor (stretch) must not be 0")
        iteration_count = reader.read_integer("the number of iterations")
        weights = reader.read_floats(count_weights(sizes), "weights")
        reader.validate_end()
    layer_ends = np.cumsum([count_weights(pair) for pair in pairwise(sizes)])
    flat_layers = zip(np.split(weights, layer_ends[:-1]), sizes[1:], strict=True)
    layers = tuple(layer.reshape(-1, size) for layer, size in flat_layers)
    return Network(layers, scaling[0::2], scaling[1::2], activation, iteration_count)


def _split_tokens(line: str) -> list[str]:
    return line.partition("#")[0].split()


class _TokenReader:
    """Reads tokens that any whitespace separates, as the C++ tool does."""

    def __init__(self, path: StrPath, lines: Iterator[tuple[int, str]]) -> None:
        self._path, self._lines, self.line_number = path, lines, 0
        self._buffer: list[str] = []  # the unread tokens of the current line
        self._last_tokens = ["", ""]
        self._is_line_terminated = True

    def make_error(self, message: str) -> UserError:
        hint = "Use a complete weights file, as written by a training job."
        return UserError(message, hint, self._path, self.line_number or None)

    def read_integer(self, name: str, maximum: int = 2**31 - 1) -> int:
        if not self._fill_buffer():
            state = f"truncated before {name}" if self.line_number else "empty"
            raise self.make_error(f"the file is {state}")
        (token,) = self._pop_tokens(1)
        if not (re.fullmatch(r"[0-9]{1,10}", token) and int(token) <= maximum):
            message = f"{name} must be an integer from 0 to {maximum:,}, got {quote_text(token)}"
            raise self.make_error(message)
        return int(token)

    def read_floats(self, count: int, name: str) -> Floats:
        values: list[float] = []
        while len(values) < count and self._fill_buffer():
            values += self._parse_floats(self._pop_tokens(count - len(values)))
        if len(values) < count:
            raise self.make_error(f"the file is truncated: it has {len(values)} of {count} {name}")
        return np.array(values)

    def has_activation(self, trailing_count: int) -> bool:
        """Detect an integer that ends its line, or has exactly `trailing_count` tokens after it."""
        if not (self._fill_buffer() and self._buffer[0].isdecimal()):
            return False
        if (token_count := len(self._buffer) - 1) == 0:
            return True
        self._lines, lookahead = tee(self._lines)
        for _, line in lookahead:
            if (token_count := token_count + len(_split_tokens(line))) > trailing_count:
                break
        return token_count == trailing_count

    def validate_end(self) -> None:
        # A file that is truncated inside its last number has all tokens, but no exponent.
        exponents = [re.search(r"[eE][-+]\d\d", token) for token in self._last_tokens]
        if exponents[0] and not exponents[1] and self._is_token_unterminated():
            raise self.make_error("the file is truncated inside its last weight")
        if self._fill_buffer():
            raise self.make_error("the file has more values than its layer sizes require")

    def _parse_floats(self, tokens: list[str]) -> list[float]:
        try:
            values = list(map(float, tokens))
        except ValueError:
            values = [math.nan if value is None else value for value in map(parse_number, tokens)]
        for token, value in zip(tokens, values, strict=True):
            if not math.isfinite(value):
                reason = ": the file is truncated" if self._is_token_unterminated() else ""
                raise self.make_error(f"{quote_text(token)} is not a finite number{reason}")
        return values

    def _is_token_unterminated(self) -> bool:
        return not (self._buffer or self._is_line_terminated)

    def _fill_buffer(self) -> bool:
        while not self._buffer and (numbered_line := next(self._lines, None)):
            self.line_number, line = numbered_line
            self._buffer, self._is_line_terminated = _split_tokens(line), line[-1].isspace()
        return bool(self._buffer)

    def _pop_tokens(self, max_count: int) -> list[str]:
        tokens, self._buffer = self._buffer[:max_count], self._buffer[max_count:]
        self._last_tokens = (self._last_tokens + tokens[-2:])[-2:]
        return tokens
