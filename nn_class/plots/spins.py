"""The figures of ``nn-class spins``."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nn_class.spins.finite_size import Transition
from nn_class.spins.paper import PaperResult, TrainedRun
from nn_class.spins.paper.networks import FILTER_SIZE

_BETA_LABEL = r"$\beta$"


def make_transition_figure(result: Transition) -> Figure:
    """Plot the information on beta at each lattice size of `result`, with beta_c and its error."""
    figure = Figure((7, 4.5), layout="constrained")
    axes = figure.subplots()
    for peak in (lattice.peak for lattice in result.lattice_results):
        curve, error = peak.information / peak.size**2, peak.information_error / peak.size**2
        colour = axes.plot(peak.grid, curve, label=f"L = {peak.size}")[0].get_color()
        axes.fill_between(peak.grid, curve - error, curve + error, color=colour, alpha=0.3)
        if peak.is_significant:
            axes.plot(peak.beta, np.interp(peak.beta, peak.grid, curve), "o", color=colour)
    if (beta_c := result.beta_c) is not None and result.error is not None:
        axes.axvspan(beta_c - result.error, beta_c + result.error, color="0.85", zorder=0)
        axes.axvline(beta_c, color="black", linewidth=1, label=r"$\beta_c$")
    axes.set_title(textwrap.fill(str(result), 70))
    if result.lattice_results:
        axes.set(xlabel=_BETA_LABEL, ylabel=f"information on {_BETA_LABEL}, per spin")
        axes.legend()
    else:
        axes.set_axis_off()
        axes.text(0.5, 0.5, "no peak to draw", ha="center")
    return figure


def make_paper_figure(
    results: Sequence[Mapping[str, PaperResult]], single_filter_runs: Sequence[TrainedRun]
) -> Figure:
    """Plot the paper's Figures 1, 4 and 5 from `results`, and 3 from `single_filter_runs`."""
    figure = Figure((12, 11), layout="constrained")
    panels = figure.subplots(3, 2)
    cnn_result = results[0]["CNN"]
    size_label = f"L = {cnn_result.size}"
    for axes, result in zip(panels[0], results[0].values(), strict=True):
        _plot_weights(axes, result.median_run, f"Figure 1: W of the {result.name}, {size_label}")
    for axes, run in zip(panels[1], single_filter_runs, strict=False):
        _plot_weights(axes, run, f"Figure 3: W and F with one filter, {size_label}")
        _plot_filters(axes, run)
    panels[1, 1].set_visible(len(single_filter_runs) > 1)
    other_runs = (run for run in cnn_result.runs if run is not cnn_result.median_run)
    mixed_run = min(other_runs, key=lambda run: abs(np.sign(run.network.filter_sums).sum()))
    _plot_weights(panels[2, 0], mixed_run, f"Figure 4: W and F with five filters, {size_label}")
    _plot_filters(panels[2, 0], mixed_run)
    _plot_step_fit(panels[2, 1], results[-1]["CNN"])
    return figure


def _plot_weights(axes: Axes, run: TrainedRun, title: str) -> None:
    weights, centres = run.network.weights, run.class_centres
    half_width = (centres[1] - centres[0]) / 2
    extent = centres[0] - half_width, centres[-1] + half_width, len(weights), 0
    image = axes.imshow(weights, cmap="gray", aspect="auto", extent=extent, interpolation="nearest")
    axes.set(title=title, xlabel=_BETA_LABEL, ylabel="hidden node m")
    axes.figure.colorbar(image, cax=axes.inset_axes((1.02, 0, 0.03, 1)))


def _plot_filters(axes: Axes, run: TrainedRun) -> None:
    filters, limit = run.network.filters, float(np.abs(run.network.filters).max())
    for index, filter_sum in enumerate(run.network.filter_sums):
        inset = axes.inset_axes((1.19, 1 - (index + 0.5) / len(filters) - 0.075, 0.2, 0.13))
        # A Potts filter has one channel per state; stack them horizontally.
        channels = np.hstack(list(filters[index].reshape(-1, FILTER_SIZE, FILTER_SIZE)))
        inset.imshow(channels, cmap="gray", vmin=-limit, vmax=limit)
        inset.set(xticks=[], yticks=[])
        case_label = "A" if filter_sum > 0 else "B"
        inset.set_title(rf"({case_label}) $\Sigma F$ = {filter_sum:.2f}", fontsize=7, pad=2)


def _plot_step_fit(axes: Axes, result: PaperResult) -> None:
    run = result.median_run
    control = result.controls[result.runs.index(run)]
    beta = run.class_centres[run.fit_mask]
    axes.plot(beta, control.w_sum[run.fit_mask], ".", color="0.7", label="shuffled labels")
    axes.plot(beta, run.w_sum[run.fit_mask], ".", color="tab:purple", label="true labels")
    fit_label = rf"tanh fit, $\beta_c$ = {run.fit.beta_c:.3f}"
    axes.plot(beta, run.fit(beta), color="tab:green", label=fit_label)
    title = f"Figure 5: the CNN at L = {result.size}"
    axes.set(title=title, xlabel=_BETA_LABEL, ylabel=r"$W_\mathrm{sum}$")
    axes.legend()
