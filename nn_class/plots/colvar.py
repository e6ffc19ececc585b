"""A plot of the COLVAR log of a biased simulation."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from nn_class.arrays import Floats
from nn_class.errors import StrPath
from nn_class.formats.logs import read_colvar
from nn_class.plots import save_figure
from nn_class.plots.fractions import PHASE_COLOURS, escape_mathtext

_MIN_PEAK_FRACTION = 0.02  # a reference phase that never reaches this fraction is omitted


def plot_log(log_path: StrPath, figure_path: StrPath) -> None:
    """Plot the phase fractions, the collective variables and the bias energy of a simulation.

    Args:
        log_path: The COLVAR log that `attach` or `BiasCalculator` wrote.
        figure_path: The file to write, such as a .png, .pdf or .svg file.

    Raises:
        UserError: If the log is unreadable or empty, or the figure cannot be written.
    """
    save_figure(make_log_figure(read_colvar(log_path)), figure_path)


def make_log_figure(columns: Mapping[str, Floats]) -> Figure:
    """Plot the `columns` of a COLVAR log, by name, against the first column."""
    (time_name, times), *series = columns.items()
    figure = Figure(figsize=(7, 6.5), layout="constrained")
    panels = figure.subplots(3, sharex=True, height_ratios=[3, 2, 1.3])
    phase_axes, variable_axes, bias_axes = panels
    colours = dict(PHASE_COLOURS)
    for name, values in series:
        prefix, _, phase = name.partition(".")
        if name == "bias":
            bias_axes.plot(times, values, color="black")
        elif prefix not in ("biased", "judge"):
            variable_axes.plot(times, values, label=escape_mathtext(name))
        elif prefix == "biased" or values.max() >= _MIN_PEAK_FRACTION:
            colour = colours.setdefault(phase, f"C{len(colours) - len(PHASE_COLOURS) + 4}")
            style, source = (":", "biased network") if prefix == "biased" else ("-", "judge")
            phase_axes.plot(times, 100 * values, style, color=colour, label=f"{phase}, {source}")
    phase_axes.set(ylabel="Share of each phase (%)", ylim=(-3, 103))
    variable_axes.set_ylabel("Variable")
    bias_axes.set(ylabel="Bias energy", xlabel=time_name.capitalize())
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        if axes is not bias_axes and axes.lines:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure
