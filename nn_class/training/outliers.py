"""Detection of extreme outliers, such as the rows of a diverged simulation.

One such row would dominate its columns' mean and scale, and map all other rows to one point.
The thresholds serve the molybdenum case with three outliers in `benchmarks.accuracy`.
"""

from typing import NamedTuple, Self

import numpy as np

from nn_class.arrays import Booleans, Floats

# Distances from the median are in units of `RobustScale.width`.
MIN_CANDIDATE_DISTANCE = 3.0
# A gap in the sorted distances separates outliers from a heavy tail, if few rows follow it.
_MIN_GAP_RATIO, _MIN_DISTANCE_AFTER_GAP, _ROWS_PER_OUTLIER_AFTER_GAP = 3.0, 10.0, 250
_EXTREME_DISTANCE = 1000.0  # needs no gap
_MIN_ROWS_PER_OUTLIER, _MAX_CLASS_FRACTION = 20, 0.25  # more frequent candidates are valid data
_MIN_OUTLIER_LIMIT = 3  # the limits on the outlier count never fall below this
_MIN_SAMPLE_SIZE = 20  # rows needed to estimate a width
_MIN_ROWS_PER_TRIMMED_ROW = 10  # at each end of a small sample


class RobustScale(NamedTuple):
    """Each column's median and 5-95% range, both (inputs,). An unknown width is infinite."""

    median: Floats
    width: Floats

    @classmethod
    def from_sample(cls, columns: Floats) -> Self:
        """Estimate the scale from `columns` (inputs, rows), an unbiased sample."""
        row_count, sorted_columns = columns.shape[1], np.sort(columns)
        medians, widths = sorted_columns[:, row_count // 2], np.full(len(columns), np.inf)
        for index, (column, median) in enumerate(zip(sorted_columns, medians, strict=True)):
            values = column[column != median]  # a sparse column's other values set its scale
            if row_count >= _MIN_SAMPLE_SIZE and len(values) >= _MIN_SAMPLE_SIZE // 2:
                trim_count = min(_MIN_OUTLIER_LIMIT, len(values) // _MIN_ROWS_PER_TRIMMED_ROW)
                trim_count = max(trim_count, len(values) // _MIN_ROWS_PER_OUTLIER)
                widths[index] = max(values[~trim_count], median) - min(values[trim_count], median)
        return cls(medians, widths)

    def compute_distances(self, columns: Floats) -> Floats:
        """Return each row's largest scaled distance from the median in `columns` (inputs, rows)."""
        with np.errstate(over="ignore"):
            return (np.abs(columns.T - self.median) / self.width).max(axis=1)


def select_outliers(
    distances: Floats, labels: Booleans, row_count: int, class_counts: Floats
) -> Booleans:
    """Decide which of the candidate rows are outliers.

    Args:
        distances, labels: Of the candidates, with shapes (rows,) and (outputs, rows).
        row_count, class_counts: Of the whole table; the counts have shape (outputs,).

    Returns:
        A mask of shape (rows,).
    """
    sorted_distances = np.sort(distances)
    previous_distances = np.append(MIN_CANDIDATE_DISTANCE, sorted_distances[:-1])
    is_threshold = sorted_distances / _MIN_GAP_RATIO > previous_distances
    is_threshold &= sorted_distances > _MIN_DISTANCE_AFTER_GAP
    is_threshold[: -max(_MIN_OUTLIER_LIMIT, row_count // _ROWS_PER_OUTLIER_AFTER_GAP)] = False
    is_outlier: Booleans = distances >= min([_EXTREME_DISTANCE, *sorted_distances[is_threshold]])
    outlier_counts = labels[:, is_outlier].sum(axis=1)
    is_distant_class = outlier_counts > np.maximum(1, _MAX_CLASS_FRACTION * class_counts)
    is_outlier &= ~labels[is_distant_class].any(axis=0)
    is_outlier &= is_outlier.sum() <= max(_MIN_OUTLIER_LIMIT, row_count // _MIN_ROWS_PER_OUTLIER)
    return is_outlier
