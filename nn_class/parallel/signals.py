"""Deferred stop signals: the handler records a signal, and the job stops at its next check."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nn_class.errors import Interrupted

STOP_SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP, signal.SIGXCPU]
_pending_signals: list[int] = []


@contextmanager
def defer_signals(stop_signals: Sequence[signal.Signals] = STOP_SIGNALS) -> Iterator[None]:
    """Record `stop_signals` for `get_pending_signal` within the block, unless nohup applies."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        signum: signal.signal(
            signum, lambda signal_number, _frame: _pending_signals.append(signal_number)
        )
        for signum in stop_signals
        if is_main_thread and (signum, signal.getsignal(signum)) != (signal.SIGHUP, signal.SIG_IGN)
    }
    try:
        yield
    finally:
        _pending_signals.clear()
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)


def get_pending_signal() -> int:
    """Return the first stop signal that this process received, or 0."""
    return _pending_signals[0] if _pending_signals else 0


def raise_if_interrupted() -> None:
    """Raise `Interrupted` if this process received a stop signal."""
    if _pending_signals:
        raise Interrupted(_pending_signals[0])
