"""A plot of the phase fractions and the largest cluster along a trajectory."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nn_class.plots import MAX_MARKERS

# OVITO's colours, except for hexagonal diamond, whose orange is too similar to that of A15.
PHASE_COLOURS = {
    "BCC": "#3b6fd4",
    "FCC": "#2ca05a",
    "HCP": "#d6453d",
    "A15": "#e69f00",
    "other": "#8a8a8a",
    "cubic diamond": "#45c2ee",
    "hexagonal diamond": "#8c564b",
    "simple cubic": "#a040d8",
}


def make_fractions_figure(
    frames: Sequence[int],
    timesteps: Sequence[int | None],
    fractions: Sequence[Mapping[str, float]],
    largest_clusters: Sequence[Mapping[str, int]] = (),
    row_name: str = "atoms",
) -> Figure:
    """Return a line plot of the phase fractions, or a bar chart if there is only one frame.

    Args:
        frames, timesteps: The x axis shows the timesteps if they ascend, else the frame numbers.
        fractions: For each frame, the fraction of each class.
        largest_clusters: For each frame, the class counts in the largest cluster; may be empty.
        row_name: "atoms" or "molecules", for the axis labels.
    """
    names = list(fractions[0])
    is_built_in = set(names) <= PHASE_COLOURS.keys()
    colours = PHASE_COLOURS if is_built_in else {name: f"C{i}" for i, name in enumerate(names)}
    figure = Figure(figsize=(7.5, 6.5 if largest_clusters else 4), layout="constrained")
    panel_count = 2 if largest_clusters else 1
    panels = figure.subplots(panel_count, squeeze=False, sharex=len(frames) > 1)[:, 0]
    percentages = {name: 100 * np.array([frame[name] for frame in fractions]) for name in names}
    if len(frames) == 1:
        _draw_bars(panels[0], {name: percentages[name][0] for name in names}, colours, "%.1f%%")
        panels[0].set_ylim(0, 107)
        if largest_clusters:
            _draw_bars(panels[1], largest_clusters[0], colours, "%d")
            panels[1].margins(y=0.1)
    else:
        steps = [step for step in timesteps if step is not None]
        has_timesteps = len(steps) == len(frames) and all(a < b for a, b in pairwise(steps))
        x, marker = steps if has_timesteps else frames, "o" if len(frames) <= MAX_MARKERS else ""
        lines, labels = [], []
        for name in [name for name in names if percentages[name].any()] or names:
            lines += panels[0].plot(x, percentages[name], color=colours[name], marker=marker, ms=3)
            labels.append(escape_mathtext(name))
        panels[0].set_ylim(-3, 103)
        if largest_clusters:
            counts = np.array([list(cluster.values()) for cluster in largest_clusters]).T
            stack_colours = [colours[name] for name in largest_clusters[0]]
            panels[1].stackplot(x, counts, colors=stack_colours, lw=0)
            lines += panels[1].plot(x, counts.sum(axis=0), color="black", marker=marker, ms=3)
            labels.append("whole cluster")
        panels[-1].set_xlabel("Timestep" if has_timesteps else "Frame")
        panels[-1].xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5], integer=True))
        figure.legend(lines, labels, loc="outside right upper", frameon=False)
    y_labels = f"Share of the {row_name} (%)", f"{row_name.capitalize()} in the largest cluster"
    for axes, y_label in zip(panels, y_labels, strict=False):
        axes.set_ylabel(y_label)
        axes.spines[["top", "right"]].set_visible(False)
    if largest_clusters:
        panels[1].set_ylim(0, max(1, panels[1].get_ylim()[1]))
        panels[1].yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5], integer=True))
    return figure


def _draw_bars(axes: Axes, heights: Mapping[str, float], colours: dict[str, str], fmt: str) -> None:
    labels = [escape_mathtext(name).replace(" ", "\n") for name in heights]
    bars = axes.bar(labels, list(heights.values()), color=[colours[name] for name in heights])
    axes.bar_label(bars, fmt=fmt)


def escape_mathtext(text: str) -> str:
    """Return `text` with dollar signs escaped, so that matplotlib renders it literally."""
    return text.replace("$", r"\$")
