"""Merge descriptor tables into a labelled table, and detect the label columns of a table."""

import glob
import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from nn_class.arrays import Floats, Integers
from nn_class.errors import StrPath, UserError, quote_text
from nn_class.formats import names, sidecar
from nn_class.formats.atomic import is_stream, open_atomic, validate_outputs
from nn_class.formats.numbers import CPP_MAX_LINE_BYTES, format_labelled_rows, get_max_line_length
from nn_class.formats.sidecar import CLASSES_SUFFIX, SIDECAR_SUFFIXES, Sidecar, add_sidecar_paths
from nn_class.formats.table import TableFile, open_table
from nn_class.formats.text import convert_read_errors
from nn_class.logger import DEFAULT_LOGGER, Logger
from nn_class.parallel import signals
from nn_class.validation import CPP_MAX_NODES, as_sequence, validate_integer
from nn_class.workflows.metadata import read_table_metadata

DEFAULT_TEST_FRACTION = 0.2
_VALUES_PER_BLOCK = 1 << 15
_INDEX_HEADER = re.compile(r"|index|(atom_?)?id|atom|row|frame|(time)?step", re.IGNORECASE)
_MIN_PATTERN_ROWS = 10  # in fewer rows, a pattern may occur by chance
_MIN_PATTERN_FRACTION = 0.9  # of the rows


class LabelResult(NamedTuple):
    """The row counts (classes,) that `label` read, and that it wrote to each table."""

    classes: tuple[str, ...]
    input_count: int
    read_counts: Integers
    written_counts: Mapping[StrPath, Integers]


@signals.defer_signals()
def label(
    sources: Sequence[tuple[str, StrPath]],
    output: StrPath,
    *,
    balance: bool = False,
    test: StrPath | None = None,
    test_fraction: float | None = None,
    columns: str | None = None,
    classes: Sequence[str] | None = None,
    seed: int = 42,
    logger: Logger = DEFAULT_LOGGER,
) -> LabelResult:
    """Merge descriptor tables into a shuffled table with one-hot labels, and write its sidecar.

    Args:
        sources: Pairs of a class name, which may be repeated, and a path or glob pattern.
        output: The training table to write.
        balance: Whether to subsample every class to the size of the smallest one.
        test, test_fraction: A test table to write, and its fraction of each class (default 0.2).
        columns: The 1-based columns to keep, such as "2-15" or "1,4-6". Default: all.
        classes: The order of the label columns. May include classes without rows.
        seed: The random seed for shuffling.
        logger: Receives messages and progress. The default only issues Python warnings.

    Returns:
        The class names, the input count and the row counts.

    Raises:
        UserError: If an argument or table is invalid. No file is changed in that case.

    Example:
        >>> sources = [("BCC", "testdata/test_BCC.txt"), ("FCC", "testdata/test_FCC.txt")]
        >>> label(sources, "train.dat", columns="1-14").classes
        ('BCC', 'FCC')
    """
    if test_fraction is None:
        test_fraction = 0 if test is None else DEFAULT_TEST_FRACTION
    elif test is None:
        raise UserError("--test-fraction requires --test", "Add --test test.dat.")
    elif not 0 < test_fraction < 1:
        raise UserError(f"--test-fraction must be between 0 and 1, got {test_fraction:g}")
    seed = validate_integer("seed", seed, 0)
    class_tables = _open_sources(sources, as_sequence(classes or ()))
    class_names, class_count = tuple(class_tables), len(class_tables)
    tables = [table for group in class_tables.values() for table in group]
    validate_outputs(
        add_sidecar_paths({"output": output, "test table": test}, (CLASSES_SUFFIX,)),
        add_sidecar_paths({f"table '{table.path}'": table.path for table in tables}),
    )
    indices = _select_columns(columns, tables)
    metadata = replace(_merge_metadata(tables, indices, logger), labels=np.array(class_names))

    inputs, row_counts = _read_columns(tables, indices, logger)
    if columns is None:
        for table, rows in zip(tables, np.split(inputs, np.cumsum(row_counts)[:-1]), strict=True):
            _check_input_columns(table, rows, logger)
    table_classes = [index for index, group in enumerate(class_tables.values()) for _ in group]
    labels = np.repeat(np.array(table_classes, np.int32), row_counts)
    class_counts = np.bincount(labels, minlength=class_count)
    train_rows, test_rows = _split_train_test(class_counts.tolist(), balance, test_fraction, seed)
    splits = {output: train_rows} if test is None else {output: train_rows, test: test_rows}
    if not all(map(len, splits.values())):
        raise UserError("--test requires a class with at least 2 rows", "Provide more rows.")
    line_length = _write_tables(splits, inputs, labels, metadata, logger)
    if max(len(indices), class_count) > CPP_MAX_NODES:
        logger.warning(f"the C++ tool accepts at most {CPP_MAX_NODES} inputs and as many classes")
    elif line_length > CPP_MAX_LINE_BYTES:
        logger.warning(
            f"lines have up to {line_length} characters at full precision, but the C++ tool reads "
            f"at most {CPP_MAX_LINE_BYTES}\n  For that tool, save the tables with fewer digits."
        )
    counts = {path: np.bincount(labels[splits[path]], minlength=class_count) for path in splits}
    return LabelResult(class_names, len(indices), class_counts, counts)


def glob_tables(pattern: StrPath) -> list[str]:
    """Return `pattern` if that file exists, or else its sorted glob matches without sidecars."""
    pattern = os.path.expanduser(pattern)
    matches = (path for path in glob.glob(pattern) if not path.endswith(SIDECAR_SUFFIXES))
    return [pattern] if os.path.lexists(pattern) else sorted(matches)


def _open_sources(
    sources: Sequence[tuple[str, StrPath]], classes: Sequence[str]
) -> dict[str, list[TableFile]]:
    """Return the tables of each class, in the order of the label columns."""
    tables: dict[str, list[TableFile]] = {name: [] for name in names.validate_class_names(classes)}
    class_by_inode: dict[tuple[int, int], str] = {}
    for name, pattern in sources:
        names.validate_class_names([name])
        if classes and name not in tables:
            raise UserError(f"class {quote_text(name)} is not in --classes", "Add it to --classes.")
        for path in glob_tables(pattern) or [os.fspath(pattern)]:
            tables.setdefault(name, []).append(open_table(path))
            with convert_read_errors(path):
                status = os.stat(path)
            if (inode := (status.st_dev, status.st_ino)) in class_by_inode:
                class_pair = f"{quote_text(class_by_inode[inode])} and {quote_text(name)}"
                raise UserError(f"the table is listed twice, as {class_pair}", "Remove one.", path)
            class_by_inode[inode] = name
    if len(tables) < 2:
        hint = "Add another, or list all of a network's classes with --classes BCC FCC ..."
        raise UserError("there is only one class", hint)
    return tables


def _select_columns(selection: str | None, tables: list[TableFile]) -> list[int]:
    """Return the 0-based indices for `selection`. All tables must have the same column count."""
    first_path, width = tables[0].path, tables[0].column_count
    for table in tables:
        if table.column_count != width:
            message = f"the row has {table.column_count} columns, but '{first_path}' has {width}"
            hint = "Use the same descriptors for every class."
            raise UserError(message, hint, table.path, table.first_line)
    indices: list[int] = []
    for token in ("1-" if selection is None else selection).split(","):
        match = re.fullmatch(r"\s*(\d{1,9})(?:(-)(\d{0,9}))?\s*", token)
        start = int(match[1]) if match else 0
        end = int(match[3] or width) if match and match[2] else start
        if not 1 <= start <= end <= width:
            message = f"--columns must select among columns 1-{width}, got {quote_text(token)}"
            raise UserError(message, "Use numbers and ranges, such as 2-15 or 1,4-6.")
        indices += range(start - 1, end)
    return indices


def _merge_metadata(tables: list[TableFile], columns: list[int], logger: Logger) -> Sidecar:
    """Return the names and descriptor settings of `columns`, where all tables agree on them."""
    sidecars = {table.path: read_table_metadata(table, logger) for table in tables}
    settings = {path: entry.descriptors for path, entry in sidecars.items() if entry.descriptors}
    first_path, descriptors = next(iter(settings.items()), ("", None))
    for path, other_descriptors in settings.items():
        if difference := names.format_descriptor_difference(other_descriptors, descriptors):
            message = f"the table's descriptors differ from those of '{first_path}': {difference}"
            raise UserError(message, "Run 'describe' with the same settings for all tables.", path)
    path_by_header = {
        tuple(metadata.inputs[column] for column in columns): path
        for path, metadata in sidecars.items()
        if metadata.inputs and max(columns) < len(metadata.inputs)
    }
    if len(path_by_header) > 1:
        _compare_headers(path_by_header, logger)
    if descriptors and len(settings) < len(tables):
        logger.warning(f"no descriptors are recorded: only some tables ('{first_path}') have them")
        descriptors = None
    if len(path_by_header) != 1:
        return Sidecar()
    return Sidecar(inputs=next(iter(path_by_header)), descriptors=descriptors)


def _compare_headers(path_by_header: dict[tuple[str, ...], StrPath], logger: Logger) -> None:
    (first_header, first_path), *other_headers = path_by_header.items()
    for header, path in other_headers:
        if sorted(header) == sorted(first_header):
            message = f"the table has the columns of '{first_path}' in a different order"
            raise UserError(message, "Save all tables with the same column order.", path)
    message = f"'{first_path}' and '{other_headers[0][1]}' have different column names"
    logger.warning(f"{message}\n  Check that they contain the same descriptors.")


def _read_columns(
    tables: list[TableFile], columns: list[int], logger: Logger
) -> tuple[Floats, list[int]]:
    """Return `columns` of all tables, concatenated, and the row count of each table."""
    chunks, row_counts = [], [0] * len(tables)
    with logger.track_progress("Reading", None, " rows") as progress:
        for index, table in enumerate(tables):
            for chunk in table.iter_chunks():
                signals.raise_if_interrupted()
                chunks.append(chunk.take(columns, axis=1))
                row_counts[index] += len(chunk)
                progress(sum(row_counts))
    return np.concatenate(chunks), row_counts


def _check_input_columns(table: TableFile, rows: Floats, logger: Logger) -> None:
    """Detect labels or row indices among the inputs, which would leak the target into the fit."""
    first_name, *_ = names.read_column_names(table) or ["descriptor"]
    sample, width = rows[:1000], table.column_count
    is_integer = (sample[:, 0] % 1 == 0).all()
    hint = f"Exclude it with --columns 2-{width}."
    if is_integer and _INDEX_HEADER.fullmatch(first_name):
        message = f"column 1 is named {quote_text(first_name)}, so it is an index, not a descriptor"
        raise UserError(message, hint, table.path)
    if len(sample) < _MIN_PATTERN_ROWS:
        return
    if widths := LabelColumnStatistics.from_chunks([sample], width).one_hot_widths:
        hint = f"Exclude them with --columns 1-{width - widths[-1]}, or keep them with 1-{width}."
        raise UserError(f"the last {widths[-1]} columns appear to be labels", hint, table.path)
    if is_integer and (np.diff(sample[:, 0]) > 0).mean() > _MIN_PATTERN_FRACTION:
        message = f"column 1 of '{table.path}' appears to be an index, but is used as an input"
        logger.warning(f"{message}\n  {hint}")


def _split_train_test(
    class_counts: list[int], balance: bool, test_fraction: float, seed: int
) -> tuple[Integers, Integers]:
    """Return shuffled training and test indices, stratified. If possible, each has every class."""
    rng = np.random.default_rng(seed)
    min_count = min(count for count in class_counts if count)
    train_rows, test_rows = [], []
    for start, count in zip(np.cumsum([0, *class_counts]), class_counts, strict=False):
        rows = start + rng.permutation(count)[: min_count if balance else count]
        test_count = 0
        if test_fraction:
            test_count = min(max(round(test_fraction * len(rows)), 1), len(rows) - 1)
        test_rows.append(rows[:test_count])
        train_rows.append(rows[test_count:])
    return rng.permutation(np.concatenate(train_rows)), rng.permutation(np.concatenate(test_rows))


def _write_tables(
    splits: dict[StrPath, Integers],
    inputs: Floats,
    labels: Integers,
    metadata: Sidecar,
    logger: Logger,
) -> int:
    """Write all tables and their sidecars, or none. Return the maximum line length in bytes."""
    class_count = len(metadata.class_names)
    block_size = max(1, _VALUES_PER_BLOCK // (inputs.shape[1] + class_count))
    train_path, *test_paths = splits
    max_length = written_count = 0
    total_count = sum(map(len, splits.values()))
    with ExitStack() as stack, logger.track_progress("Writing", total_count, " rows") as progress:
        for path, rows in splits.items():
            file, digest = stack.enter_context(open_atomic(path)), hashlib.sha256()
            for start in range(0, len(rows), block_size):
                signals.raise_if_interrupted()
                block = rows[start : start + block_size]
                text = format_labelled_rows(inputs.take(block, axis=0), labels[block], class_count)
                compressed_text = file.compress_data(text)
                file.append_compressed(compressed_text, sync=start + block_size >= len(rows))
                digest.update(compressed_text)
                max_length = max(max_length, get_max_line_length(text))
                written_count += len(block)
                progress(written_count)
            if not is_stream(path):
                test_table = None
                if path == train_path and test_paths and not is_stream(test_paths[0]):
                    directory = os.path.dirname(os.path.realpath(path))
                    test_table = os.path.relpath(os.path.realpath(test_paths[0]), directory)
                table_metadata = replace(metadata, test_table=test_table)
                file = stack.enter_context(open_atomic(sidecar.get_sidecar_path(path)))
                file.append(sidecar.format_sidecar(table_metadata, digest.hexdigest()), sync=True)
    return max_length


class LabelColumnStatistics(NamedTuple):
    """Statistics that show which trailing columns of a table can be labels."""

    row_count: int
    binary_width: int  # the number of trailing columns that contain only 0 and 1
    one_hot_counts: Integers  # (columns,); at k, the rows whose last k + 1 columns are one-hot

    @classmethod
    def from_chunks(cls, chunks: Iterable[Floats], column_count: int) -> Self:
        """Compute the statistics of `chunks`, each with shape (rows, `column_count`)."""
        row_count, is_binary = 0, np.ones(column_count, bool)
        one_hot_counts = np.zeros(column_count, np.int64)
        for chunk in chunks:
            is_zero, is_one = (np.ascontiguousarray((chunk == value).T[::-1]) for value in (0, 1))
            row_count += len(chunk)
            is_binary &= (is_zero | is_one).all(axis=1)
            is_all_zero, is_one_hot = np.ones(len(chunk), bool), np.zeros(len(chunk), bool)
            for column in range(column_count):
                is_one_hot = (is_one_hot & is_zero[column]) | (is_all_zero & is_one[column])
                is_all_zero &= is_zero[column]
                one_hot_counts[column] += np.count_nonzero(is_one_hot)
                if not (is_one_hot | is_all_zero).any():
                    break
        return cls(row_count, int(np.append(is_binary, False).argmin()), one_hot_counts)

    @property
    def one_hot_widths(self) -> list[int]:
        """The numbers of trailing columns that are one-hot in every row and leave an input."""
        widths = np.flatnonzero(self.one_hot_counts[:-1] == self.row_count) + 1
        return [int(width) for width in widths if width > 1]

    @property
    def nearly_one_hot_width(self) -> int:
        """The number of trailing columns that are one-hot in nearly all rows, or 0."""
        is_frequent = self.one_hot_counts.max() > _MIN_PATTERN_FRACTION * self.row_count
        return int(self.one_hot_counts.argmax()) + 1 if is_frequent else 0
