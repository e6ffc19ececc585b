"""Numeric tables, read in chunks that workers can parse in parallel, and their row validators.

A chunk is parsed line by line only if the fast parsers reject it. That accepts irregular lines and
finds the line number of an error. In a labelled table, each row has inputs and then 0/1 labels.
"""

import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from nn_class.arrays import Floats, raise_mmap_threshold
from nn_class.errors import StrPath, UserError, locate_errors, quote_text
from nn_class.formats import table_lines
from nn_class.formats.atomic import is_pipe
from nn_class.formats.numbers import count_scientific_columns, parse_scientific_rows
from nn_class.formats.text import (
    COMPRESSION_RATIO,
    is_compressed,
    make_long_line_error,
    open_decompressed,
    validate_line,
)
from nn_class.network import Network
from nn_class.validation import MAX_LINE_BYTES, MAX_TRAINING_VALUE

CHUNK_BYTES = 1 << 20
_MAX_HEADER_LINES = 100
_FORTRAN_EXPONENTS = bytes.maketrans(b"dD", b"ee")

# Takes rows (rows, columns), and returns the index and error of the first invalid row, or None.
type RowValidator = Callable[[Floats], tuple[int, UserError] | None]


@dataclass(frozen=True)
class TableFile:
    """A table's layout, from `open_table`. The fast parsers assume the first row's dialect."""

    path: StrPath
    column_count: int
    first_line: int  # the first row's line number
    data_offset: int  # the first row's offset in bytes
    header_lines: tuple[str, ...]  # the title and column names, without comments
    byte_count: int  # of all rows; an estimate if the file is compressed
    delimiter: str | None
    has_fortran_exponents: bool
    scientific_count: int  # the leading columns in %e format
    column_order: tuple[int, ...] | None = None  # 0-based indices; None keeps the file's order

    def read_rows(self, validator: RowValidator | None = None) -> Floats:
        """Return all rows with shape (rows, columns), checked by `validator`."""
        return np.concatenate(list(self.iter_chunks(validator)))

    def iter_chunks(
        self,
        validator: RowValidator | None = None,
        first_chunk: int = 0,
        chunk_step: int = 1,
        chunk_bytes: int = CHUNK_BYTES,
    ) -> Iterator[Floats]:
        """Yield each selected chunk with shape (rows, columns). A chunk may be empty.

        Args:
            validator: Checks the rows. Its error is raised with the path and line number.
            first_chunk, chunk_step: The 0-based index of the first chunk, and the stride.
            chunk_bytes: A chunk has the lines that start within a byte range of this length.
        """
        raise_mmap_threshold()
        for offset, text in self._iter_raw_chunks(first_chunk, chunk_step, chunk_bytes):
            rows = self._parse_chunk(text, offset, validator)
            yield rows if self.column_order is None else rows.take(self.column_order, axis=1)

    def find_line_numbers(self, row_indices: Sequence[int]) -> list[int]:
        """Return the line number of each of `row_indices`, which are 0-based and ascending."""
        line_numbers: list[int] = []
        first_row, first_line = 0, self.first_line
        for offset, text in self._iter_raw_chunks(0, 1, CHUNK_BYTES):
            end_row = first_row + len(self._parse_chunk(text, offset, None))
            if indices := [row for row in row_indices[len(line_numbers) :] if row < end_row]:
                lines = enumerate(text.splitlines(), first_line)
                data_lines = [number for number, line in lines if self._parse_line(line)]
                line_numbers += [data_lines[row - first_row] for row in indices]
            if len(line_numbers) == len(row_indices):
                break
            first_row, first_line = end_row, first_line + text.count(b"\n")
        return line_numbers

    def _iter_raw_chunks(self, start: int, step: int, size: int) -> Iterator[tuple[int, bytes]]:
        with open_decompressed(self.path) as file:
            range_start = self.data_offset + start * size
            while True:
                if range_start == self.data_offset:
                    file.seek(range_start)
                elif file.tell() < range_start:
                    file.seek(range_start - 1)
                    file.readline(MAX_LINE_BYTES + 1)  # this line belongs to the previous chunk
                offset = file.tell()
                text = file.read(max(0, range_start + size - offset))
                if not text and offset < range_start + size:
                    return
                if text and not text.endswith(b"\n"):
                    remainder = file.readline(MAX_LINE_BYTES + 1)
                    text += remainder
                    if len(remainder) > MAX_LINE_BYTES:
                        line_number = self._find_line_number(offset + text.rfind(b"\n") + 1)
                        raise make_long_line_error().with_location(self.path, line_number)
                yield offset, text
                range_start += step * size

    def _parse_chunk(self, text: bytes, offset: int, validator: RowValidator | None) -> Floats:
        rows = self._parse_regular_chunk(text)
        if rows is not None and (validator is None or validator(rows) is None):
            return rows
        rows_by_line, first_error = {}, None
        for line_index, line in enumerate(text.splitlines()):
            try:
                if row := self._parse_line(line):
                    rows_by_line[line_index] = row
            except UserError as error:
                first_error = error
                break
        rows = np.array(list(rows_by_line.values()), float).reshape(-1, self.column_count)
        if validator is not None and (violation := validator(rows)):
            line_index, first_error = list(rows_by_line)[violation[0]], violation[1]
        if first_error is not None:
            raise first_error.with_location(self.path, self._find_line_number(offset) + line_index)
        return rows

    def _parse_regular_chunk(self, text: bytes) -> Floats | None:
        if self.scientific_count:
            rows = parse_scientific_rows(text, self.column_count, self.scientific_count)
            if rows is not None:
                return rows
        if b"#" in text:
            text = table_lines.remove_comment_lines(text)
        if self.has_fortran_exponents:
            text = text.translate(_FORTRAN_EXPONENTS)
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # on an empty chunk
            rows = np.loadtxt(
                io.BytesIO(text), delimiter=self.delimiter, comments=None, ndmin=2, encoding="ascii"
            )
            if rows.shape[1] == self.column_count and np.isfinite(rows).all():
                return rows
        return None

    def _parse_line(self, line: bytes) -> list[float]:
        text = _decode_line(line, self.path)
        if not text or text in self.header_lines:  # concatenated files repeat their headers
            return []
        row, expected = table_lines.parse_row(text), self.column_count
        if len(row) != expected:
            message = f"the row has {len(row)} columns, but line {self.first_line} has {expected}"
            raise UserError(message, "Column counts must be equal. The file may be truncated.")
        return row

    def _find_line_number(self, offset: int) -> int:
        """Return the number of the line at byte `offset`. This is slow, and only for errors."""
        line_number = self.first_line
        with open_decompressed(self.path) as file:
            file.seek(self.data_offset)
            while text := file.read(min(CHUNK_BYTES, offset - file.tell())):
                line_number += text.count(b"\n")
        return line_number


def open_table(path: StrPath) -> TableFile:
    """Read a table's header and first row, and return its layout.

    Args:
        path: A regular file, which may be compressed.

    Raises:
        UserError: The file is unreadable or has no rows, or its first row is malformed.
    """
    if is_pipe(path):
        raise UserError("a table must be a file, not a pipe or a device", "Use a file.", path)
    headers: dict[int, str] = {}
    data_offset = 0
    with open_decompressed(path) as file:
        for line_number, line in enumerate(_iter_lines(file), 1):
            text = _decode_line(line, path, line_number)
            if fields := table_lines.split_fields(text):
                if table_lines.is_data_row(fields) or len(headers) == _MAX_HEADER_LINES:
                    break
                headers[line_number] = text
            data_offset += len(line)
        else:
            hint = "Each row must have only numbers: the inputs, then 0 or 1 for each class."
            if not headers:
                raise UserError("the file is empty: it has no rows of numbers", hint, path)
            line_number, text = headers.popitem()
            message = f"the file has no rows of numbers; its last line is {quote_text(text)}"
            raise UserError(message, hint, path, line_number)
        file_size = os.path.getsize(path) * (COMPRESSION_RATIO if is_compressed(file) else 1)
    with locate_errors(path, line_number):
        column_count = len(table_lines.parse_row(text))
    for header_number, header in headers.items():
        if table_lines.is_malformed_row(table_lines.split_fields(header), column_count):
            with locate_errors(path, header_number):
                table_lines.parse_row(header)
    return TableFile(
        path,
        column_count,
        first_line=line_number,
        data_offset=data_offset,
        header_lines=tuple(headers.values()),
        byte_count=max(1, file_size - data_offset),
        delimiter=next((delimiter for delimiter in ";," if delimiter in text), None),
        has_fortran_exponents="d" in text.lower(),
        scientific_count=count_scientific_columns(text),
    )


def _iter_lines(file: io.BufferedIOBase) -> Iterator[bytes]:
    while text := file.readline(MAX_LINE_BYTES + 1):
        yield from [text] if len(text) > MAX_LINE_BYTES else text.splitlines(keepends=True)


def _decode_line(line: bytes, path: StrPath, line_number: int = 0) -> str:
    text = line.decode("utf-8", "replace")
    validate_line(text, path, line_number)
    return table_lines.clean_line(text)


def has_labels(table: TableFile, input_count: int, output_count: int, is_required: bool) -> bool:
    """Return whether `table` has label columns after its inputs.

    Args:
        input_count, output_count: The expected numbers of input and label columns.
        is_required: Whether a table without labels is an error.

    Raises:
        UserError: The table has an unexpected number of columns.
    """
    labelled_count = input_count + output_count
    is_labelled = table.column_count == labelled_count
    if is_labelled or (table.column_count == input_count and not is_required):
        return is_labelled
    alternative = "" if is_required else f" ({input_count} without labels)"
    message = (
        f"the row has {table.column_count} columns, but {input_count} inputs and {output_count} "
        f"labels require {labelled_count}{alternative}"
    )
    hint = (
        "Correct 'input' and 'output', or the table. Check for an index column or decimal commas."
    )
    raise UserError(message, hint, table.path, table.first_line)


def make_row_validator(
    input_count: int, is_training: bool = False, require_one_hot: bool = False
) -> RowValidator:
    """Return a validator that requires the labels to be 0 or 1.

    Args:
        input_count: The number of columns before the labels.
        is_training: Whether to also limit the magnitude of all values.
        require_one_hot: Whether each row must have exactly one label of 1.
    """

    def find_invalid_row(rows: Floats) -> tuple[int, UserError] | None:
        labels = np.ascontiguousarray(rows[:, input_count:])
        violations = []
        if len(indices := np.argwhere((labels != 0) & (labels != 1))):
            row, column = map(int, indices[0])
            message = f"the label in column {input_count + column + 1} is {labels[row, column]:g}"
            hint = "Labels must be 0 or 1, with one column per class. Check 'input' and 'output'."
            violations.append((row, UserError(message, hint)))
        if require_one_hot and (is_invalid := labels @ np.ones(labels.shape[1]) != 1).any():
            row = int(is_invalid.argmax())
            message = f"the row has {labels[row].sum():g} labels of 1, but softmax requires one"
            hint = "Assign exactly one class to each row, or set 'activation  0'."
            violations.append((row, UserError(message, hint)))
        if is_training and _has_extreme_values(rows):
            row, column = map(int, np.argwhere(np.abs(rows) > MAX_TRAINING_VALUE)[0])
            message = f"column {column + 1} is {rows[row, column]:g}, beyond {MAX_TRAINING_VALUE:g}"
            violations.append((row, UserError(message, "Remove the row, or rescale the column.")))
        return min(violations, key=lambda violation: violation[0], default=None)

    return find_invalid_row


def make_prediction_validator(network: Network) -> RowValidator:
    """Return a validator that checks any labels, and that the inputs do not overflow `network`."""
    find_invalid_label = make_row_validator(network.n_inputs)

    def find_invalid_row(rows: Floats) -> tuple[int, UserError] | None:
        violation = find_invalid_label(rows)
        if _has_extreme_values(rows):
            inputs = rows[: violation[0] if violation else None, : network.n_inputs]
            with np.errstate(all="ignore"):  # sum magnitudes, since cancellation depends on BLAS
                bounds = np.abs(network.scale_inputs(inputs)) @ np.abs(network.layers[0][1:])
                is_finite = np.isfinite(np.hstack([bounds, network.compute_logits(inputs)]))
            if not is_finite.all():
                error = UserError("the inputs overflow float64 in the network", "Remove the row.")
                return int(is_finite.all(axis=1).argmin()), error
        return violation

    return find_invalid_row


def _has_extreme_values(rows: Floats) -> bool:
    return bool(len(rows) and max(rows.max(), -rows.min()) > MAX_TRAINING_VALUE)
