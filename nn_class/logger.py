"""The interface through which workflows report messages and progress."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

type ProgressCallback = Callable[[float], None]


class Logger:
    """The default logger, which emits only warnings. Any worker may call its methods."""

    def info(self, message: str = "") -> None:
        """Report `message`, one line of status output."""

    def warning(self, message: str) -> None:
        """Emit `message` as a Python warning."""
        warnings.warn(message, stacklevel=2)

    def track_progress(
        self, label: str, total: float | None, unit: str
    ) -> AbstractContextManager[ProgressCallback]:
        """Track the task `label`; the callback takes the completed part of `total`, in `unit`."""
        return nullcontext(ignore_progress)


DEFAULT_LOGGER = Logger()


def ignore_progress(fraction: float) -> None:
    """Discard `fraction`. This is the default progress callback."""


def rescale_progress(progress: ProgressCallback, start: float, end: float) -> ProgressCallback:
    """Return a subtask's callback, which maps [0, 1] to [`start`, `end`] and calls `progress`."""
    return lambda fraction: progress(start + fraction * (end - start))
