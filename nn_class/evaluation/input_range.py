"""Detection of inputs outside a network's training range, from its input scaling.

In training, each scaled input u = (x - translation) * stretch has a range of 2 and a mean of 0. So
|u| < 2 in every training row, and the mean of u^2 is at most 1 (Popoviciu's inequality).
A subset of the training rows, such as one class, may lie anywhere within that range.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from nn_class.arrays import Floats, Integers
from nn_class.network import Network

_ROUNDING_ERROR = 1e-6  # relative, for a translation or a table value written with seven digits
# Limits on |u|, each with the fraction of rows that may exceed it.
_TRAINING_LIMIT, _MAX_OUT_OF_RANGE_FRACTION = 2.001, 0.05
_OUTSIDE_LIMIT, _MAX_OUTSIDE_FRACTION = 2.1, 0.1
_FAR_OUTSIDE_LIMIT = 10.0  # a single row above this limit is significant
_MIN_ROWS_FOR_MEAN = 20
_MAX_ABSOLUTE_MEAN = 1.5  # the mean of a single class is unlikely to be closer to the limit


@dataclass(frozen=True)
class InputRange:
    """Sums over rows, additive across chunks. Arrays are (inputs,), with 0 for unused inputs."""

    row_count: int
    out_of_range_count: int  # rows with any |u| > _TRAINING_LIMIT
    outside_counts: Integers  # rows with |u| > _OUTSIDE_LIMIT
    far_outside_counts: Integers  # rows with |u| > _FAR_OUTSIDE_LIMIT
    sums: Floats  # of u
    square_sums: Floats  # of u^2
    origin_sums: Floats  # of u at x = 0

    @classmethod
    def from_inputs(cls, network: Network, inputs: Floats) -> Self:
        """Compute the sums for `inputs` (rows, inputs) under the scaling of `network`."""
        is_used = network.layers[0][1:].any(axis=1)
        u = network.scale_inputs(inputs)
        u[:, ~is_used] = 0
        np.clip(u, -1e100, 1e100, out=u)
        origin = is_used * network.scale_inputs(np.zeros(network.n_inputs))
        tolerances = _ROUNDING_ERROR * np.abs(origin)
        for column in np.flatnonzero(tolerances > 1e-4):  # inputs with a large offset
            u[:, column] -= np.clip(u[:, column], -tolerances[column], tolerances[column])
        sums = u.sum(axis=0)
        squares = np.square(u, out=u)
        return cls(
            len(inputs),
            int((squares > _TRAINING_LIMIT**2).any(axis=1).sum()),
            np.count_nonzero(squares > _OUTSIDE_LIMIT**2, axis=0),
            np.count_nonzero(squares > _FAR_OUTSIDE_LIMIT**2, axis=0),
            sums,
            squares.sum(axis=0),
            len(inputs) * origin,
        )

    def __add__(self, other: InputRange) -> InputRange:
        return InputRange(*(value + getattr(other, name) for name, value in vars(self).items()))

    @property
    def is_out_of_range(self) -> bool:
        """Whether most rows lie outside the training range."""
        return 2 * self.out_of_range_count > self.row_count

    def format_warning(
        self, input_names: Sequence[str] = (), is_accuracy_low: bool = False
    ) -> str | None:
        """Return a warning that refers to `input_names` if the inputs are out of range.

        A shift within the training range is reported only if the network `is_accuracy_low`.
        """
        has_outliers = self.out_of_range_count > _MAX_OUT_OF_RANGE_FRACTION * self.row_count
        is_significant = has_outliers or self.far_outside_counts.any() or is_accuracy_low
        if not is_significant or not (shift := self.describe_input_shift(input_names)):
            return None
        hint = "Check the units and the order of the columns."
        return f"Inputs lie far outside the network's training range: {shift}. {hint}"

    def describe_input_shift(self, input_names: Sequence[str] = ()) -> str | None:
        """Describe a large shift from the training distribution, if any, using `input_names`."""
        row_count = self.row_count
        mean, mean_square = self.sums / row_count, self.square_sums / row_count
        origin = self.origin_sums / row_count
        second_moment = mean_square - 2 * mean * origin + origin**2  # the mean of (x * stretch)^2
        is_shifted = self.outside_counts > _MAX_OUTSIDE_FRACTION * row_count
        is_shifted |= self.far_outside_counts > 0
        if row_count >= _MIN_ROWS_FOR_MEAN:
            is_shifted |= np.abs(mean) > _MAX_ABSOLUTE_MEAN
            is_shifted |= (np.abs(origin) > 1) & (second_moment < (0.15 * origin) ** 2)
        # In the training rows, second_moment >= origin^2 in every column.
        if (origin**2).mean() > 0.1 and second_moment.sum() < 0.4 * (origin**2).sum():
            ratio = np.sqrt(max(float(second_moment.sum()), 0) / (origin**2).sum())
            return f"their magnitude is about {ratio:.1g} times that of the training inputs"
        if indices := np.flatnonzero(is_shifted).tolist():
            names = ", ".join(get_input_name(input_names, index) for index in indices[:10])
            return f"see {names}, ..." if len(indices) > 10 else f"see {names}"
        if self.is_out_of_range or (row_count >= _MIN_ROWS_FOR_MEAN and mean_square.mean() > 1):
            return "most columns are shifted"
        return None


def get_input_name(names: Sequence[str], index: int) -> str:
    """Return the entry of `names` at `index`, or "input N" (1-based) if the input is unnamed."""
    return (names[index] if names else "") or f"input {index + 1}"
