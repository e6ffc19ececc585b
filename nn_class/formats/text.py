"""Decompression, line reading and number parsing, shared by all text formats."""

import io
import os
import re
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import cast

from xopen import xopen

from nn_class.errors import StrPath, UserError, convert_os_errors
from nn_class.validation import MAX_LINE_BYTES

COMPRESSION_RATIO = 3  # typical of gzip on decimal numbers
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst)$", re.IGNORECASE)
_CODEC_ERROR_NAMES = ("error", "IsalError", "LZMAError", "ZstdError")  # no common base class
# Fortran writes D for E, and omits the letter before a three-digit exponent.
_NUMBER = re.compile(r"([-+]?(?:\d+(?:\.\d*)?|\.\d+))(?:[eEdD]([-+]?\d+)|([-+]\d{3}))?", re.ASCII)


def parse_number(token: str) -> float | None:
    """Return the value of `token` in C, Python or Fortran syntax, or None if it is not a number."""
    match = _NUMBER.fullmatch(token.replace("\N{MINUS SIGN}", "-"))
    if match is None or (match[3] and "." not in match[1]):
        return None
    return float(f"{match[1]}e{match[2] or match[3] or 0}")


def convert_read_errors(path: StrPath) -> AbstractContextManager[None]:
    """Convert an `OSError` from reading `path` within the block to a `UserError`."""
    return convert_os_errors(path, "read", "Check the path, relative to the working directory.")


def split_compression_suffix(path: StrPath) -> tuple[str, str | None]:
    """Split `path` run.dump.gz into ("run.dump", "gz"). The codec is None without such a suffix."""
    stem, *suffixes = _COMPRESSION_SUFFIX.split(os.fspath(path))
    return stem, suffixes[0].lower() if suffixes else None


def compress_bytes(data: bytes | memoryview, path: StrPath) -> bytes | memoryview:
    """Compress `data` as the suffix of `path` specifies. The results can be concatenated."""
    codec, buffer = split_compression_suffix(path)[1], io.BytesIO()
    if codec is None:
        return data
    with xopen(buffer, "wb", 1 if codec == "xz" else None, threads=0, format=codec) as file:
        file.write(data)
    return buffer.getvalue()


@contextmanager
def open_decompressed(path: StrPath) -> Iterator[io.BufferedReader]:
    """Open `path` for binary reading, and decompress gzip, bzip2, xz or zstd content."""
    with convert_read_errors(path), open(path, "rb") as named_file:
        # Without a file name, xopen detects the codec from the content.
        unnamed_file = open(named_file.fileno(), "rb", closefd=False)  # noqa: SIM115
        file = xopen(unnamed_file, "rb", threads=0)
        try:
            with unnamed_file, file:
                yield cast(io.BufferedReader, file)
        except Exception as error:
            is_stream_error = isinstance(error, EOFError | OSError) and file is not unnamed_file
            if not (is_stream_error or type(error).__name__ in _CODEC_ERROR_NAMES):
                raise
            message = f"the gzip, bzip2, xz or zstd stream is truncated or corrupt ({error})"
            raise UserError(message, "Compress or copy the file again.", path) from None


def is_compressed(file: io.BufferedReader) -> bool:
    """Return whether `file`, from `open_decompressed`, is being decompressed."""
    return not isinstance(getattr(file, "raw", None), io.FileIO)


def validate_line(line: str, path: StrPath, line_number: int) -> None:
    """Raise `UserError` at `line_number` of `path` if `line` is too long or contains NUL."""
    if "\0" in line:
        message = "the file is not UTF-8 text: it may be UTF-16 or binary"
        raise UserError(message, "Save the file as UTF-8.", path, line_number)
    if len(line) > MAX_LINE_BYTES:
        raise make_long_line_error().with_location(path, line_number)


def make_long_line_error() -> UserError:
    message = f"the line is longer than the limit of {MAX_LINE_BYTES:,} bytes"
    return UserError(message, "Check the path, and that the file has LF or CRLF line endings.")


def iter_numbered_lines(path: StrPath) -> Generator[tuple[int, str]]:
    """Yield the 1-based number and the text of each line of `path`."""
    with (
        open_decompressed(path) as stream,
        io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as file,
    ):
        for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), ""), 1):
            validate_line(line, path, line_number)
            yield line_number, line
