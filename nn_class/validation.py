"""Argument validation, and the size limits that are checked before any allocation."""

import os
from collections.abc import Sequence
from itertools import pairwise
from math import inf, nan
from numbers import Integral, Real
from typing import Any

from nn_class.errors import UserError

MAX_HIDDEN_LAYERS = 100
MAX_NODES = 10_000
MAX_OUTPUTS = 1000
MAX_WEIGHTS = 5_000_000
MAX_LINE_BYTES = 1 << 20
MAX_TRAINING_VALUE = 1e100
MAX_WEIGHT_DECAY = 1e9
CPP_MAX_NODES = 50  # the widest layer that the C++ tools can load


def validate_integer(name: str, value: object, minimum: int, maximum: float = inf) -> int:
    """Return `value` as an `int`, or raise `UserError`.

    Args:
        name: The parameter's name in the error message.
        minimum, maximum: The inclusive bounds.
    """
    number = None if isinstance(value, bool) else value
    if isinstance(number, Integral) and minimum <= int(number) <= maximum:
        return int(number)
    bounds = f">= {minimum:,}" if maximum == inf else f"from {minimum:,} to {maximum:,}"
    raise UserError(f"{name} must be an integer {bounds}, got {value!r}")


def validate_float(
    name: str, value: object, minimum: float = -inf, greater_than: float = -inf
) -> float:
    """Return `value` as a finite `float`, or raise `UserError`.

    Args:
        name: The parameter's name in the error message.
        minimum, greater_than: An inclusive and an exclusive lower bound.
    """
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else nan
    if not (minimum <= number < inf and number > greater_than):
        bound = f" >= {minimum:g}" if minimum > -inf else ""
        bound = f" > {greater_than:g}" if greater_than > minimum else bound
        raise UserError(f"{name} must be a finite number{bound}, got {value!r}")
    return number


def count_weights(layer_sizes: Sequence[int]) -> int:
    """Return the number of weights and biases for `layer_sizes`, which starts with the inputs."""
    return sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(layer_sizes))


def validate_layer_sizes(layer_sizes: Sequence[int]) -> None:
    """Raise `UserError` if `layer_sizes` has an empty layer or exceeds a size limit."""
    validate_integer("the number of hidden layers", len(layer_sizes) - 2, 0, MAX_HIDDEN_LAYERS)
    for size in layer_sizes:
        validate_integer("a layer's number of nodes", size, 1, MAX_NODES)
    validate_integer("the number of outputs", layer_sizes[-1], 1, MAX_OUTPUTS)
    if (weight_count := count_weights(layer_sizes)) > MAX_WEIGHTS:
        message = f"the weight count of {weight_count:,} exceeds the limit of {MAX_WEIGHTS:,}"
        raise UserError(message, "Use fewer or narrower layers.")


def as_sequence(items: Any) -> Sequence[Any]:
    """Wrap `items` in a list if it is a single string or path; otherwise return it unchanged."""
    return [items] if isinstance(items, str | os.PathLike) else items
