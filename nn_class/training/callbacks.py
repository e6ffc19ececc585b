"""Progress reporting during training."""

import time
from collections import deque

from nn_class.network import Network
from nn_class.training.objective import ValidationScore

_TIMING_WINDOW = 50  # steps
_FINAL_FIT_STEP_ESTIMATE = 100


class TrainingCallback:
    """Receives training events on the root only. This base class ignores them."""

    def on_trial_end(self, decay: float, score: ValidationScore) -> None:
        """Receive the validation `score` of a trial with weight decay `decay`."""

    def on_decay_selected(self, decay: float, is_cross_validated: bool) -> None:
        """Receive the automatic `decay`, which is a heuristic unless `is_cross_validated`."""

    def on_step(self, fraction_done: float, remaining_seconds: float) -> None:
        """Receive the estimates `fraction_done` and `remaining_seconds` after any step."""

    def on_iteration_end(self, network: Network, cost: float, is_last: bool) -> None:
        """Receive `network` and its unpenalised mean `cost`; `is_last` marks the final one."""


class ProgressEstimator:
    """Estimates the remaining time from the duration of the latest steps."""

    def __init__(self, callback: TrainingCallback, remaining_steps: float) -> None:
        self.callback, self.remaining_steps = callback, remaining_steps
        self._start_time = time.perf_counter()
        self._timestamps = deque([self._start_time], _TIMING_WINDOW + 1)

    def record_step(self, min_remaining_steps: float) -> None:
        """Report a step to the callback, assuming that at least `min_remaining_steps` follow."""
        self._timestamps.append(timestamp := time.perf_counter())
        self.remaining_steps = max(self.remaining_steps - 1, min_remaining_steps)
        step_time = (timestamp - self._timestamps[0]) / (len(self._timestamps) - 1)
        elapsed_time, remaining_time = (
            timestamp - self._start_time,
            step_time * self.remaining_steps,
        )
        self.callback.on_step(elapsed_time / (elapsed_time + remaining_time + 1e-9), remaining_time)

    def record_preliminary_step(self) -> None:
        """Report a step of a trial or of the warm-up, which precede the final fit."""
        self.record_step(min(self.remaining_steps, _FINAL_FIT_STEP_ESTIMATE))
