"""The logger of the command line. Only the root rank prints."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TextIO, override

lazy from tqdm import tqdm

from nn_class.errors import UserError
from nn_class.formats.atomic import is_same_file
from nn_class.logger import Logger, ProgressCallback
from nn_class.parallel import Communicator

_BAR_DELAY_SECONDS = 0.5  # shorter tasks show no progress bar, and so do not import tqdm


class ConsoleLogger(Logger):
    """Prints results to stdout, and warnings and, on a terminal, a progress bar to stderr."""

    def __init__(self, comm: Communicator) -> None:
        self._root_pid = os.getpid() if comm.is_root else None  # the PID excludes forked workers
        self._is_muted = False
        self._progress_bar: Any = None
        self._write_error: OSError | None = None

    @override
    def info(self, message: str = "") -> None:
        if not self._is_muted:
            self._print_line(message, sys.stdout)

    @override
    def warning(self, message: str) -> None:
        self._print_line(f"nn-class: warning: {message}", sys.stderr)

    def mute_if_stdout(self, *outputs: str | None) -> None:
        """Suppress `info` messages if one of the paths in `outputs` is standard output."""
        paths = (path for path in outputs if path and os.path.exists(path) and path != os.devnull)
        self._is_muted = any(is_same_file(path, "/dev/stdout") for path in paths)

    def print_table(self, rows: Sequence[Sequence[object]]) -> None:
        """Print `rows` with the first column left-aligned and the others right-aligned."""
        widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
        for heading, *values in rows:
            cells = map(str.rjust, map(str, values), widths[1:], strict=True)
            self.info("  ".join([str(heading).ljust(widths[0]), *cells]).rstrip())

    def raise_write_error(self) -> None:
        """Raise `UserError` if printing failed. Call this after the output files are saved."""
        if self._write_error is not None:
            message = f"cannot write the screen output: {self._write_error.strerror}"
            raise UserError(message, "Check the free disk space.")

    @override
    @contextmanager
    def track_progress(
        self, label: str, total: float | None, unit: str
    ) -> Iterator[ProgressCallback]:
        display_time = time.monotonic() + _BAR_DELAY_SECONDS
        is_enabled = os.getpid() == self._root_pid and sys.stderr.isatty()

        def update_bar(completed_count: float) -> None:
            position = min(completed_count, total or completed_count)
            if is_enabled and self._progress_bar is None and time.monotonic() > display_time:
                width, height = os.get_terminal_size(sys.stderr.fileno())  # 0 if never set
                self._progress_bar = tqdm(
                    desc=label,
                    total=total,
                    unit=unit,
                    unit_scale=True,
                    initial=position,
                    leave=False,
                    ncols=(width or 80) - 1,
                    nrows=height or 24,
                )
            if self._progress_bar is not None:
                self._progress_bar.update(position - self._progress_bar.n)

        try:
            yield update_bar
        finally:
            if self._progress_bar is not None:
                self._progress_bar.close()
                self._progress_bar = None

    def _print_line(self, text: str, stream: TextIO) -> None:
        if os.getpid() != self._root_pid:
            return
        encoding, bar = stream.encoding or "utf-8", self._progress_bar
        printable_text = text.encode(encoding, "backslashreplace").decode(encoding)
        try:
            with nullcontext() if bar is None else bar.external_write_mode(stream):
                print(printable_text, file=stream, flush=True)
        except OSError as error:  # a failed stream must not abort the job
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            if not isinstance(error, BrokenPipeError):
                self._write_error = error
