"""The training messages that the command line and `Classifier` share."""

import math
import time
from collections.abc import Callable, Sequence
from typing import override

from nn_class.network import Network
from nn_class.training.callbacks import TrainingCallback
from nn_class.training.fit import TrainingResult
from nn_class.training.objective import ValidationScore

MAX_LISTED_OUTLIERS = 10


class TrainingLogger(TrainingCallback):
    """Writes a line for each trial, and the C++ tool's line for each iteration."""

    def __init__(self, write_line: Callable[[str], None], use_argmax_error: bool = False) -> None:
        self._write_line, self._use_argmax_error = write_line, use_argmax_error
        self._start_time, self._remaining_seconds = time.perf_counter(), 0.0
        self._iteration_count, self._previous_cost = 0, 1e10

    @override
    def on_trial_end(self, decay: float, score: ValidationScore) -> None:
        error = self._get_error(score)
        self._write_line(f"Trial of weight decay {decay:g}: {error:.1%} validation error")

    @override
    def on_decay_selected(self, decay: float, is_cross_validated: bool) -> None:
        method = "by cross-validation" if is_cross_validated else "from the row count"
        self._write_line(f"Weight decay {decay:g}, selected {method}")
        self._start_time = time.perf_counter()

    @override
    def on_step(self, fraction_done: float, remaining_seconds: float) -> None:
        self._remaining_seconds = remaining_seconds

    @override
    def on_iteration_end(self, network: Network, cost: float, is_last: bool) -> None:
        self._iteration_count += 1
        iteration_seconds = (time.perf_counter() - self._start_time) / self._iteration_count
        eta_seconds = 0 if is_last else round(self._remaining_seconds)
        self._write_line(
            f"{network.iterations:10d} {iteration_seconds:15e} | ETA: {eta_seconds:5d} "
            f"seconds||  {cost:15e} {self._previous_cost - cost:15e}"
        )
        self._previous_cost = cost

    def log_summary(self, result: TrainingResult) -> None:
        """Write the stop reason, the ignored inputs and the estimated error of `result`."""
        self._write_line(f"Stopped after {result.step_count} steps: {result.stop_reason.value}")
        for column in result.ignored_inputs:
            self._write_line(f"Note: input {column + 1} is ignored: low variance and no benefit")
        if result.validation is None:
            return
        score, group_size = result.validation
        if group_size > 1:
            self._write_line(f"Note: groups of about {group_size:.0f} near duplicates share a fold")
        # Laplace's rule of succession keeps the uncertainty positive when the error is zero.
        error, sample_size = self._get_error(score), score.row_count / group_size + 2
        rate = (error * (sample_size - 2) + 1) / sample_size
        self._write_line(
            f"Estimated error on new rows: {error:.1%} +- "
            f"{math.sqrt(rate * (1 - rate) / sample_size):.1%}, "
            f"from {score.row_count} validation rows"
        )

    def _get_error(self, score: ValidationScore) -> float:
        return score.argmax_error if self._use_argmax_error else score.threshold_error


def format_outlier_warning(
    outlier_count: int, index_name: str, first_indices: Sequence[int]
) -> str:
    """Describe `outlier_count` outliers by `first_indices`, with an `index_name` like "line"."""
    suffix = "" if outlier_count == 1 else "s"
    ellipsis = ", ..." if outlier_count > len(first_indices) else ""
    return (
        f"Training excludes {outlier_count} extreme outlier{suffix}: {index_name}{suffix} "
        f"{', '.join(map(str, first_indices))}{ellipsis}. "
        "Check for a diverged simulation or a change of units."
    )


def format_baseline_warning(result: TrainingResult) -> str | None:
    """Return a warning if `result` is no better than predicting the class frequencies."""
    if result.is_better_than_baseline:
        return None
    causes = "uninformative inputs; mismatched labels; too few rows or hidden nodes"
    if result.validation is None:
        causes = f"weight decay {result.weight_decay:g} is too strong; too few steps; {causes}"
    return (
        "The network is no better than predicting the class frequencies on the "
        f"{'validation' if result.validation else 'training'} rows. Likely causes: {causes}."
    )
