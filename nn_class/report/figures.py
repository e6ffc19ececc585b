"""The report's figures. They contain no user-supplied text, which could break fonts or mathtext."""

from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from nn_class.arrays import Floats
from nn_class.plots import MAX_MARKERS, render_figure

# Okabe and Ito's colour-blind-safe palette.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7f7f7f")
MIN_ROWS_PER_BIN = 20  # for a point on a class's calibration curve
_FOREGROUND = "#1c2530"
_MIN_LOG_SCALE_RATIO = 10  # of the highest to the lowest cost
# Overrides the user's matplotlibrc, which may require LaTeX or set a dark background.
_STYLE: Any = ["default", {"svg.hashsalt": "nn-class"}]


@style.context(_STYLE)
def render_cost_figure(costs: list[tuple[int, float]]) -> bytes:
    """Return an SVG plot of `costs`, which are (iteration, cost) pairs."""
    iterations, values = np.array(costs).T
    figure, axes = _create_axes("iteration", "cost on the training rows")
    axes.plot(iterations, values, "o-" if len(costs) <= MAX_MARKERS else "-", ms=4, c=_FOREGROUND)
    if 0 < _MIN_LOG_SCALE_RATIO * values.min() < values.max():
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.1 * values.max() or 1)
    axes.set_xlim(0, 1.03 * iterations.max() + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    return render_figure(figure, "svg")


@style.context(_STYLE)
def render_calibration_figure(bins: Floats) -> bytes:
    """Return an SVG reliability diagram of `bins` (see `SubsetStatistics.calibration_bins`)."""
    figure, axes = _create_axes("predicted probability", "rows that are of the class")
    axes.plot([0, 1], [0, 1], "--", color="#8a94a0", lw=1)
    if has_class_lines(bins):
        means = bins[1:] / np.where(bins[0] >= MIN_ROWS_PER_BIN, bins[0], np.nan)
        for probabilities, frequencies, colour in zip(*means, COLOURS, strict=False):
            axes.plot(probabilities, frequencies, ".-", lw=1, ms=4, color=colour)
    totals = bins.sum(axis=1)
    row_counts, output_sums, label_sums = totals[:, totals[0] > 0]
    bounds = _compute_wilson_interval(label_sums, row_counts)
    axes.vlines(output_sums / row_counts, *bounds, color=_FOREGROUND, lw=1)
    axes.plot(output_sums / row_counts, label_sums / row_counts, "o", color=_FOREGROUND, ms=5)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.03, 1.03))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return render_figure(figure, "svg")


def has_class_lines(bins: Floats) -> bool:
    """Return whether the reliability diagram of `bins` has a curve for each class."""
    return bool(1 < bins.shape[1] <= len(COLOURS))


def _compute_wilson_interval(k: Floats, n: Floats, z: float = 1.96) -> tuple[Floats, Floats]:
    """Return 95% bounds on the proportion k / n (Wilson, J. Am. Stat. Assoc. 22, 209 (1927))."""
    centre = (k + z**2 / 2) / (n + z**2)
    half_width = z * np.sqrt(k * (n - k) / n + z**2 / 4) / (n + z**2)
    return centre - half_width, centre + half_width


def _create_axes(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.2, 3.2))
    axes = figure.add_axes((0.14, 0.15, 0.83, 0.82))
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e9ed")
    return figure, axes
