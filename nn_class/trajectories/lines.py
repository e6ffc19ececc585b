"""Buffered reading of trajectory text: header lines one at a time, and atom lines in chunks."""

import io
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from nn_class.arrays import Floats
from nn_class.errors import StrPath, UserError, quote_text
from nn_class.formats.text import make_long_line_error, parse_number, validate_line
from nn_class.validation import MAX_LINE_BYTES

LINES_PER_CHUNK = 8192
_READ_BYTES = 1 << 18
_SIGNATURE_BYTES = 300
_REFERENCE_LINE_COUNT = 200  # compared with an unterminated last line
_FRAME_START = re.compile(rb"^(ITEM:|[ \t]*[0-9]+[ \t]*\n|.*onfiguration ?=)", re.MULTILINE)


class LineChunk(NamedTuple):
    """Newline-terminated lines, and their location if they were read from a file."""

    text: bytes
    line_count: int
    path: StrPath | None = None
    first_line_number: int | None = None

    def decode_lines(self) -> list[str]:
        return self.text.decode(errors="surrogateescape").split("\n")[:-1]

    def make_error(self, line_index: int, message: str, hint: str) -> UserError:
        """Return an error with `message` and `hint`, located at `line_index` of this chunk."""
        line = None if self.first_line_number is None else self.first_line_number + line_index
        return UserError(message, hint, self.path, line)

    def parse_field(self, line_index: int, tokens: Sequence[str], field_index: int) -> float:
        """Return field `field_index` of the `tokens` of line `line_index` as a finite number."""
        token = tokens[field_index] if field_index < len(tokens) else ""
        value = parse_number(token)
        if value is None or not np.isfinite(value):
            message = f"field {field_index + 1} must be a finite number, got {quote_text(token)}"
            raise self.make_error(line_index, message, "Correct the value, or remove the frame.")
        return value


class LineReader:
    """A reader with lookahead, which raises `EOFError` if the file ends inside a frame."""

    def __init__(self, file: io.BufferedIOBase, path: StrPath) -> None:
        self.path, self.line_number = path, 0  # of the last consumed line, from 1
        self._file, self._file_offset = file, 0
        self._buffer, self._line_starts, self._cursor = b"", np.zeros(1, np.intp), 0
        self._is_at_eof = self._is_truncated = self._is_after_carriage_return = False

    def peek_signature(self) -> bytes:
        """Return the first bytes of the file. Call this before consuming any line."""
        while len(self._buffer) < _SIGNATURE_BYTES and self._fill_buffer():
            pass
        return self._buffer[:_SIGNATURE_BYTES]

    def peek_lines(self, line_count: int) -> list[str]:
        """Return up to `line_count` lines without consuming them."""
        while self._buffered_line_count < line_count and self._fill_buffer():
            pass
        starts = self._line_starts[self._cursor : self._cursor + line_count + 1]
        lines = self._buffer[starts[0] : starts[-1]].splitlines(keepends=True)
        return [line.decode("utf-8-sig", "surrogateescape") for line in lines]

    def read_line(self) -> str:
        """Return the next line, or "" at the end of the file."""
        (line,) = self.peek_lines(1) or [""]
        self._cursor += 1 if line else 0
        self.line_number += 1
        if (self._is_truncated and not line) or (self.line_number > 2 and line.endswith("\0")):
            raise EOFError  # a crash leaves unwritten file blocks as null bytes
        validate_line(line, self.path, self.line_number)
        return line

    def read_nonblank_line(self) -> str | None:
        return next(filter(str.strip, iter(self.read_line, "")), None)

    def read_header_line(self) -> str:
        if not (line := self.read_line()).endswith("\n"):
            raise EOFError
        return line

    def read_atom_lines(self, atom_count: int, field_count: int) -> list[LineChunk]:
        """Read `atom_count` lines. An unterminated last line must have `field_count` fields."""
        chunks = []
        for start in range(0, atom_count, LINES_PER_CHUNK):
            chunks.append(self._read_chunk(min(LINES_PER_CHUNK, atom_count - start)))
            if not chunks[-1].line_count:
                break
        if sum(chunk.line_count for chunk in chunks) == atom_count:
            if not chunks or chunks[-1].text.endswith(b"\n"):
                return chunks
            if not _has_truncated_line(b"".join(chunk.text for chunk in chunks[-2:]), field_count):
                return [*chunks[:-1], chunks[-1]._replace(text=chunks[-1].text + b"\n")]
        for text, _, _, first_line_number in chunks:
            if first_line_number and (match := _FRAME_START.search(text)):
                self.line_number = first_line_number + text.count(b"\n", 0, match.start())
                raise self.make_error(f"a new frame starts before all {atom_count} atoms were read")
        raise EOFError

    def parse_atom_count(self, line: str) -> int:
        """Return the atom count in `line`, or raise `UserError`."""
        if not is_count_token(token := line.strip()):
            raise self.make_error(f"expected the number of atoms, got {quote_text(token)}")
        return int(token)

    def parse_floats(self, tokens: Sequence[str], counts: Sequence[int], name: str) -> Floats:
        """Parse the `tokens` of the quantity `name` as finite numbers, of any of these `counts`."""
        values = np.array([parse_number(token) for token in tokens], float)
        if len(values) not in counts or not np.isfinite(values).all():
            text = quote_text(" ".join(tokens))
            raise self.make_error(f"{name} must be {counts[0]} finite numbers, got {text}")
        return values

    def make_error(self, message: str) -> UserError:
        """Return an error with `message`, located at the last consumed line."""
        hint = "Correct this line, or check the atom count of the preceding frame header."
        return UserError(message, hint, self.path, self.line_number)

    @property
    def _buffered_line_count(self) -> int:
        return len(self._line_starts) - 1 - self._cursor

    def _read_chunk(self, line_count: int) -> LineChunk:
        segments, start, stop = [], self.line_number, self.line_number + line_count
        while self.line_number < stop and (self._buffered_line_count or self._fill_buffer()):
            step = min(stop - self.line_number, self._buffered_line_count)
            offsets = self._line_starts[self._cursor :]
            segments.append(self._buffer[offsets[0] : offsets[step]])
            self._cursor += step
            self.line_number += step
        return LineChunk(b"".join(segments), self.line_number - start, self.path, start + 1)

    def _recover_last_block(self) -> bytes:
        """Repeat a read byte by byte, since a decompressor discards its output on `EOFError`."""
        block = bytearray()
        with suppress(EOFError, OSError):
            self._file.seek(0)
            self._file.seek(self._file_offset)
            while byte := self._file.read1(1):
                block += byte
        return bytes(block)

    def _fill_buffer(self) -> bool:
        """Append one block to the buffer. Return False if the file had already ended."""
        if self._is_at_eof:
            return False
        try:
            block = self._file.read1(_READ_BYTES)
        except EOFError:  # truncated compressed stream
            block, self._is_truncated = self._recover_last_block(), True
        self._is_at_eof = self._is_truncated or not block
        self._file_offset += len(block)
        block = block.removeprefix(b"\n") if self._is_after_carriage_return else block
        self._is_after_carriage_return = block.endswith(b"\r")
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        self._buffer = buffer = self._buffer[self._line_starts[self._cursor] :] + block
        line_ends = np.flatnonzero(np.frombuffer(buffer, np.uint8) == ord("\n")) + 1
        starts, self._cursor = np.concatenate([[0], line_ends, [len(buffer)]]), 0
        lengths = np.diff(starts)
        if lengths.max() > MAX_LINE_BYTES:
            if not buffer.endswith(b"\0"):
                line_number = self.line_number + 1 + int(lengths.argmax())
                raise make_long_line_error().with_location(self.path, line_number)
            self._is_at_eof = self._is_truncated = True
        has_unterminated_line = self._is_at_eof and lengths[-1] and not self._is_truncated
        self._line_starts = starts if has_unterminated_line else starts[:-1]
        return True


def is_count_token(token: str) -> bool:
    """Return whether `token` is a non-negative integer of at most 12 digits."""
    return token.isascii() and token.isdecimal() and len(token) < 13


def _has_truncated_line(text: bytes, field_count: int) -> bool:
    """Return whether the unterminated last line lacks fields, or its last field lacks digits."""
    *previous_lines, last_line = text.rsplit(b"\n", _REFERENCE_LINE_COUNT)[-_REFERENCE_LINE_COUNT:]
    tokens = last_line.split()
    if len(tokens) < field_count or b"\0" in last_line:
        return True
    if last_line[-1:].isspace():
        return False
    references = [token for line in previous_lines for token in line.split()[-1:]] or tokens[-2:-1]
    precisions = {len(token.partition(b".")[2]) for token in references}
    if len(precisions) == 1 and min(precisions) >= 4:  # fixed-point format
        return len(tokens[-1].partition(b".")[2]) < min(precisions)
    lengths = sorted(len(token.lstrip(b"-")) for token in references)
    return len(lengths) >= 20 and len(tokens[-1].lstrip(b"-")) < lengths[len(lengths) // 20]
