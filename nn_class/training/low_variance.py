"""Removal of low-variance inputs that do not reduce the error.

Whitening amplifies such an input even if it holds only rounding noise, so that a tiny change in
new data could determine a prediction. See the nearly constant column in `benchmarks.accuracy`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nn_class.arrays import Floats
from nn_class.training.backpropagation import split_layers
from nn_class.training.objective import ValidationScore
from nn_class.training.parametrisation import InputStatistics

_MAX_RELATIVE_RANGE = 1e-4  # of a column, relative to its mean or to the reference range
_REFERENCE_RANGE_DIVISOR = 10  # the reference range is the columns' median range divided by this
_MAX_AXIS_VARIANCE = 1e-4  # of a linear combination of standardised columns
_MAX_SPIKE_ROWS, _MAX_SPIKE_FRACTION = 2.5, 0.02  # a column that is constant in all other rows
_SPIKE_RANGE_FACTOR = _MAX_RELATIVE_RANGE / 20  # makes such a column a candidate
_MAX_CANDIDATES = 64  # for columns and for combinations separately
# Removal may raise the squared error by a relative tolerance plus the error of a few rows.
_RELATIVE_TOLERANCE, _TOLERATED_ROW_COUNT, _MAX_ABSOLUTE_TOLERANCE = 0.01, 3, 0.05


class LowVarianceInput(NamedTuple):
    """A zero-based column, or None for a combination, with its whitened `direction` (inputs,)."""

    column: int | None
    direction: Floats


def find_low_variance_inputs(statistics: InputStatistics, row_count: int) -> list[LowVarianceInput]:
    """Return the candidates for removal, given the `statistics` of `row_count` rows."""
    columns, std = np.flatnonzero(statistics.is_varying), statistics.scaled_std
    ranges, magnitudes = statistics.value_range[columns], np.abs(statistics.mean[columns])
    median_range = np.sort(ranges)[len(ranges) // 2 :][:1]  # empty if all columns are constant
    ratios = ranges / np.maximum(magnitudes, median_range / _REFERENCE_RANGE_DIVISOR)
    is_spike = std**2 < min(_MAX_SPIKE_ROWS / row_count, _MAX_SPIKE_FRACTION)
    ratios[is_spike] *= _SPIKE_RANGE_FACTOR
    candidates = []

    def add_candidate(column: int | None, components: Floats) -> None:
        direction = np.zeros(len(statistics.is_varying))
        direction[columns] = components[:, 0]
        candidates.append(LowVarianceInput(column, direction))

    for index in np.argsort(ratios)[: min(_MAX_CANDIDATES, (ratios < _MAX_RELATIVE_RANGE).sum())]:
        unit_vector = np.eye(len(columns), 1, -index)
        add_candidate(int(columns[index]), statistics.whiten_inputs(unit_vector * std[index]))
    is_candidate = (statistics.variances < _MAX_AXIS_VARIANCE) & (statistics.axis_scales > 0)
    for index in np.flatnonzero(is_candidate)[:_MAX_CANDIDATES]:
        add_candidate(None, np.eye(len(columns), 1, -index))
    return candidates


def find_removable_inputs(
    candidates: list[LowVarianceInput],
    fold_weights: list[Floats],
    sizes: Sequence[int],
    evaluate: Callable[[list[Floats]], ValidationScore],
) -> list[LowVarianceInput]:
    """Find by bisection the inputs whose removal keeps the error within a tolerance.

    Args:
        candidates: The result of `find_low_variance_inputs`.
        fold_weights, sizes: Each fold's flat weights, and the network's layer sizes.
        evaluate: Returns the validation score for the weights of all folds.

    Returns:
        A subset of `candidates`.
    """
    if not candidates:
        return []
    score = evaluate(fold_weights)
    tolerance = min(_TOLERATED_ROW_COUNT / max(score.row_count, 1), _MAX_ABSOLUTE_TOLERANCE)
    max_error = (1 + _RELATIVE_TOLERANCE) * score.squared_error + tolerance
    removable_inputs: list[LowVarianceInput] = []
    stack = [candidates]
    while stack:
        group = stack.pop()
        projection = make_input_projection(removable_inputs + group, sizes)
        if evaluate(list(map(projection, fold_weights))).squared_error <= max_error:
            removable_inputs += group
        elif len(group) > 1:
            stack += [group[len(group) // 2 :], group[: len(group) // 2]]
    return removable_inputs


def make_input_projection(
    inputs: Sequence[LowVarianceInput], sizes: Sequence[int]
) -> Callable[[Floats], Floats]:
    """Return the orthogonal projection onto weights for layer `sizes` that ignore `inputs`."""
    if not inputs:
        return lambda weights: weights
    directions = np.array([direction / np.linalg.norm(direction) for _, direction in inputs])
    pseudoinverse = np.linalg.pinv(directions, rcond=1e-10)

    def project_weights(weights: Floats) -> Floats:
        weights = weights.copy()
        input_weights = split_layers(weights, sizes)[0][:, 1:]
        input_weights -= input_weights @ pseudoinverse @ directions
        return weights

    return project_weights
