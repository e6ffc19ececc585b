"""The exceptions that are reported to users without a traceback."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

type StrPath = str | os.PathLike[str]


class UserError(ValueError):
    """An error in the user's input or environment.

    Args:
        message: What is wrong.
        hint: How to fix it, printed on a second line.
        path, line: The file that contains the error and the 1-based line number, if known.
    """

    exit_status = 1

    def __init__(
        self, message: str, hint: str = "", path: StrPath | None = None, line: int | None = None
    ) -> None:
        super().__init__(message, hint, path, line)
        self.message, self.hint, self.path, self.line = message, hint, path, line

    def __str__(self) -> str:
        location = ""
        if self.path is not None:
            location = f"{self.path}: " if self.line is None else f"{self.path}, line {self.line}: "
        return location + self.message + (f"\n  {self.hint}" if self.hint else "")

    def with_location(self, path: StrPath, line: int | None = None) -> UserError:
        """Attribute the error to a file.

        Args:
            path, line: The file and the 1-based line number.

        Returns:
            A new error with the same message and hint.
        """
        return UserError(self.message, self.hint, path, line)


class Interrupted(UserError):
    """A signal stopped the job. The exit status is 128 + `signal_number`."""

    def __init__(self, signal_number: int, hint: str = "") -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}", hint)
        self.args = (signal_number, hint)  # pickle passes these to the constructor
        self.exit_status = 128 + signal_number


@contextmanager
def convert_os_errors(path: StrPath, action: str, hint: str) -> Iterator[None]:
    """Convert an `OSError` during `action` ("read", "write") on `path` to an error with `hint`."""
    try:
        yield
    except OSError as error:
        message = f"cannot {action} the file: {error.strerror or error}"
        raise UserError(message, hint, path) from error


@contextmanager
def locate_errors(path: StrPath, line: int | None) -> Iterator[None]:
    """Attribute a `UserError` raised within the block to `line` of `path`."""
    try:
        yield
    except UserError as error:
        raise error.with_location(path, line) from None


@contextmanager
def locate_frame_errors(path: StrPath | None, frame_number: int) -> Iterator[None]:
    """Attribute a `UserError` without a location to frame `frame_number` of `path`."""
    try:
        yield
    except UserError as error:
        if error.path is not None or isinstance(error, Interrupted):
            raise
        raise UserError(f"frame {frame_number}: {error.message}", error.hint, path) from None


def quote_text(text: str) -> str:
    """Return `text` quoted, escaped and truncated to 40 characters, for an error message."""
    return repr(text if len(text) <= 40 else text[:40] + "...")
