"""Locate a spin model's transition by either method, from files or from the sampler."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from nn_class.errors import StrPath, UserError
from nn_class.logger import Logger, rescale_progress
from nn_class.parallel import Communicator
from nn_class.spins import Configurations, Model, Transition, paper, transition
from nn_class.spins.model import BetaWindow
lazy from nn_class.plots import save_figure
lazy from nn_class.plots.spins import make_paper_figure, make_transition_figure

type PaperResults = list[dict[str, paper.PaperResult]]


@dataclass(frozen=True)
class TransitionJob:
    """An analysis of `datasets`, or of samples of `model` if there are none."""

    datasets: Sequence[Configurations]
    model: Model
    sizes: Sequence[int]
    window: BetaWindow | None  # None selects the method's default window
    sweeps: int | None  # None selects the method's default sweep count
    seed: int
    shuffle: bool

    def run_default_method(self, comm: Communicator, logger: Logger) -> Transition:
        """Run the default method on the workers of `comm`, and report progress to `logger`."""
        options: dict[str, Any] = {"seed": self.seed, "shuffle": self.shuffle}
        if self.datasets:
            return comm.run_on_root(
                lambda: transition.find_transition_in(*self.datasets, **options)
            )
        if len(self.sizes) > 1:
            raise UserError(f"the default method takes one --size, got {len(self.sizes)}")
        window = self.window or transition.get_default_window(self.model)
        self._log_model(window, logger)
        with logger.track_progress("Sampling", 100, "%") as progress:
            options.update(sweeps=self.sweeps, workers=comm)
            options.update(progress=rescale_progress(progress, 0, 100))
            return transition.find_transition(self.model, self.sizes[0], window, **options)

    def run_paper_method(self, comm: Communicator, logger: Logger) -> PaperResults:
        """Run the paper's method on `comm` at each size in increasing order; report to `logger`."""
        datasets = sorted(self.datasets, key=lambda data: data.size)
        tasks = [partial(paper.paper_method_in, data) for data in datasets]
        if not datasets:
            window, sweeps = self._paper_settings
            for size in sorted(set(self.sizes)):
                paper.validate_paper_arguments(self.model, size, window, self.seed, sweeps)
                tasks.append(partial(paper.paper_method, self.model, size, window, sweeps=sweeps))
            self._log_model(window, logger)
        options: dict[str, Any] = {"seed": self.seed, "shuffle": self.shuffle, "workers": comm}
        step = 100 / len(tasks)  # percent of the work
        with logger.track_progress("Training", 100, "%") as progress:
            return [
                task(progress=rescale_progress(progress, i * step, (i + 1) * step), **options)
                for i, task in enumerate(tasks)
            ]

    def save_plot(self, result: Transition | PaperResults, path: StrPath) -> None:
        """Plot the `result` of either method, and write the figure to `path`."""
        if isinstance(result, Transition):
            return save_figure(make_transition_figure(result), path)
        data = min(self.datasets, key=lambda data: data.size, default=None)
        if data is None:
            window, sweeps = self._paper_settings
            data = paper.sample_training_set(self.model, min(self.sizes), window, self.seed, sweeps)
        single_filter_runs = paper.train_single_filter_cases(data, self.seed)
        return save_figure(make_paper_figure(result, single_filter_runs), path)

    @property
    def _paper_settings(self) -> tuple[BetaWindow, int]:
        sweeps = paper.DEFAULT_SWEEP_COUNT if self.sweeps is None else self.sweeps
        return self.window or paper.DEFAULT_WINDOW, sweeps

    def _log_model(self, window: BetaWindow, logger: Logger) -> None:
        logger.info(f"{self.model}, beta from {window[0]:g} to {window[1]:g}")
