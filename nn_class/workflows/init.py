"""Write a commented input file for a training table, in a layout that the C++ tool also reads."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from nn_class.arrays import Floats
from nn_class.errors import StrPath, UserError
from nn_class.formats.atomic import convert_write_errors, is_same_file, replace_file
from nn_class.formats.names import quote_token, validate_class_names
from nn_class.formats.sidecar import Sidecar
from nn_class.formats.table import (
    CHUNK_BYTES,
    TableFile,
    has_labels,
    make_row_validator,
    open_table,
)
from nn_class.logger import DEFAULT_LOGGER, Logger
from nn_class.parallel import get_cpu_count
from nn_class.training.fit import DEFAULT_HIDDEN_NODES, TrainingConfig
from nn_class.validation import CPP_MAX_NODES, as_sequence, validate_layer_sizes
from nn_class.workflows.job import CPP_LAYER_NOTE
from nn_class.workflows.label import LabelColumnStatistics
from nn_class.workflows.metadata import read_table_metadata, reconcile_metadata

_MAX_THREADS = 8  # the file may be written on a cluster's login node, which has many cores
_CPP_MAX_SETTING_BYTES = 200  # a longer line overflows the C++ tool's buffer

# (keyword, value, comment) by section heading. A keyword that starts with # is commented out.
type _Sections = dict[str, list[tuple[str, object, str]]]


def init(
    table: StrPath,
    output: StrPath = "input.dat",
    *,
    test: StrPath | None = None,
    classes: Sequence[str] | None = None,
    outputs: int | None = None,
    logger: Logger = DEFAULT_LOGGER,
) -> None:
    """Write the input file of a training job.

    Args:
        table: The training table, with inputs and then labels in each row.
        output: The input file to create.
        test: The test table. Default: the test table that `label` wrote with `table`, if any.
        classes: The names of the label columns. Default: from the table's sidecar or header.
        outputs: The number of label columns. Default: from `classes` or the table's values.
        logger: Receives messages and progress. The default only issues Python warnings.

    Raises:
        UserError: If `output` exists, or the label columns are invalid or ambiguous.

    Example:
        >>> init("examples/train.dat", "job.dat", classes=["BCC", "FCC", "HCP", "A15", "liquid"])
    """
    if os.path.lexists(output):
        raise UserError("the file already exists", "Remove it, or choose another with -o.", output)
    train_table = open_table(table)
    names = validate_class_names(as_sequence(classes or ()))
    table_metadata = read_table_metadata(train_table, logger)
    names = names or table_metadata.class_names
    if names and outputs not in (None, len(names)):
        message = f"--outputs is {outputs}, but the classes are {', '.join(names)}"
        raise UserError(message, "Omit --outputs.")
    statistics, output_count = _find_label_columns(train_table, len(names) or outputs, logger)
    input_count = train_table.column_count - output_count
    sizes = (input_count, *DEFAULT_HIDDEN_NODES, output_count)
    validate_layer_sizes(sizes)
    if not names:
        names = tuple(filter(None, (table_metadata.inputs or ())[input_count:]))
        names = names if len(set(names)) == output_count else ()
    metadata = Sidecar(np.array(names) if names else None)
    metadata, _ = reconcile_metadata(metadata, train_table, sizes, logger, table_metadata)
    test = test or _find_test_table(train_table.path, table_metadata)
    if test is not None:
        test_table = open_table(test)
        has_labels(test_table, input_count, output_count, is_required=False)
        reconcile_metadata(metadata, test_table, sizes, logger)

    non_one_hot_count = statistics.row_count - int(statistics.one_hot_counts[output_count - 1])
    is_softmax = output_count > 1 and not non_one_hot_count
    suffix = _find_unused_suffix(output)
    sections = _make_sections(train_table.path, test, sizes, is_softmax, names, suffix)
    _create_exclusive_file(output, _format_sections(sections, logger))
    noun = "labels" if output_count > 1 else "label"
    summary = f"{statistics.row_count} rows of {input_count} inputs and {output_count} {noun}"
    logger.info(f"Wrote '{output}' for {summary}" + (f": {', '.join(names)}" if names else ""))
    if output_count > 1 and non_one_hot_count:
        logger.info(f"Note: {non_one_hot_count} rows are not one-hot, so the outputs are sigmoid")
    if suffix != ".dat":
        logger.info(f"Note: the weights file is 'weights{suffix}', to preserve earlier results")
    if max(input_count, output_count) > CPP_MAX_NODES:
        logger.info(CPP_LAYER_NOTE)


def _iter_chunks(table: TableFile, logger: Logger, label_count: int = 0) -> Iterator[Floats]:
    """Yield the table's chunks. Raise if one of the last `label_count` values is not 0 or 1."""
    validator = make_row_validator(table.column_count - label_count) if label_count else None
    with logger.track_progress("Reading", table.byte_count, "B") as progress:
        for chunk_number, chunk in enumerate(table.iter_chunks(validator), 1):
            progress(chunk_number * CHUNK_BYTES)
            yield chunk


def _validate_labels(table: TableFile, label_count: int, logger: Logger) -> None:
    for _ in _iter_chunks(table, logger, label_count):
        pass


def _find_label_columns(
    table: TableFile, label_count: int | None, logger: Logger
) -> tuple[LabelColumnStatistics, int]:
    """Return the column statistics and the validated `label_count`, which is inferred if None."""
    column_count = table.column_count
    statistics = LabelColumnStatistics.from_chunks(_iter_chunks(table, logger), column_count)
    widths, binary_width = statistics.one_hot_widths, statistics.binary_width
    if label_count is None:
        if not widths and statistics.nearly_one_hot_width > max(binary_width, 1):
            _validate_labels(table, statistics.nearly_one_hot_width, logger)
        if not binary_width:
            message = "the table has no labels: its last column has values other than 0 and 1"
            hint = "Create a labelled table: nn-class label BCC=bcc.txt FCC=fcc.txt -o train.dat"
            raise UserError(message, hint, table.path)
        hint = "Pass the label count with --outputs, or the class names with --classes."
        if len(widths) > 1:
            message = f"the labels may be the last {widths[0]} to {widths[-1]} columns"
            raise UserError(f"{message}, as some columns are all 0", hint, table.path)
        if not widths and binary_width == column_count:
            raise UserError("the label count is ambiguous: all values are 0 or 1", hint, table.path)
        label_count = widths[0] if widths else binary_width
        if binary_width > label_count:
            note = f"column {column_count - label_count} is binary too, but is used as an input"
            logger.info(f"Note: {note}. If it is a label, pass --outputs")
    if not 1 <= label_count < column_count:
        message = f"the label count must be from 1 to {column_count - 1}, got {label_count}"
        raise UserError(message, "Check --outputs and --classes.", table.path)
    if label_count > binary_width:
        _validate_labels(table, label_count, logger)
    return statistics, label_count


def _find_test_table(train_path: StrPath, metadata: Sidecar) -> str | None:
    if metadata.test_table is None:
        return None
    path = os.path.join(os.path.dirname(os.path.realpath(train_path)), metadata.test_table)
    if not os.path.isfile(path):
        return None
    return os.path.normpath(path) if os.path.isabs(train_path) else os.path.relpath(path)


def _find_unused_suffix(input_file: StrPath) -> str:
    """Return the first of ".dat", "-2.dat", ... for which no output file of the job exists."""
    suffix, suffix_number = ".dat", 1
    while True:
        paths = [stem + suffix for stem in ("weights", "cost", "output", "error")]
        if not any(os.path.lexists(path) or is_same_file(path, input_file) for path in paths):
            return suffix
        suffix_number += 1
        suffix = f"-{suffix_number}.dat"


def _make_sections(
    train_path: StrPath,
    test_path: StrPath | None,
    layer_sizes: tuple[int, ...],
    is_softmax: bool,
    class_names: tuple[str, ...],
    suffix: str,
) -> _Sections:
    quoted_names = ""
    with suppress(UserError):  # names that cannot be quoted are stored only in the sidecar
        quoted_names = " ".join(map(quote_token, class_names))
    names_keyword = "class names" if quoted_names else "# class names"
    test_keyword = "test input" if test_path else "# test input"
    return {
        "the network": [
            ("hidden layers", len(layer_sizes) - 2, ""),
            ("input", layer_sizes[0], "descriptors in each row"),
            ("hidden nodes", " ".join(map(str, layer_sizes[1:-1])), "in each hidden layer"),
            ("output", layer_sizes[-1], "label columns after the descriptors"),
            ("activation", int(is_softmax), "0 = sigmoid outputs, 1 = softmax"),
            (names_keyword, quoted_names or "first second ...", ""),
        ],
        "the job": [
            ("run option", 1, "1 = train, -1 = resume from 'weights input', 0 = test"),
            ("ran_seed", TrainingConfig.seed, "for the initial weights"),
            ("nthreads", min(get_cpu_count(), _MAX_THREADS), "cores without mpirun"),
            ("iterations", TrainingConfig.max_iterations, "maximum; training may stop early"),
            ("optimizer max", TrainingConfig.steps_per_iteration, "steps in an iteration"),
            ("save frequency", 8, "iterations between saves"),
        ],
        "files, relative to the job's working directory": [
            ("train input", _quote_path(train_path), ""),
            ("weights output", f"weights{suffix}", ""),
            ("cost output", f"cost{suffix}", ""),
            ("weights input", f"weights{suffix}", "for run options -1 and 0"),
            (test_keyword, _quote_path(test_path or "test.dat"), ""),
            ("test output", f"output{suffix}", "every test row with its outputs"),
            ("test error", f"error{suffix}", "the misclassified rows"),
        ],
    }


def _quote_path(path: StrPath) -> str:
    text = os.fspath(path)
    return quote_token(f"./{text}" if text.startswith("~") else text)


def _format_sections(sections: _Sections, logger: Logger) -> str:
    """Return the text in the C++ tool's layout: three title lines, and 16 columns per keyword."""
    lines = ["-" * 72, "  A classifier of local structure, set up by nn-class init", "-" * 72]
    for heading, settings in sections.items():
        lines.append(f"# {heading}")
        for keyword, value, comment in settings:
            line = f"{keyword:<18}{value!s:<15} {f'! {comment}' if comment else ''}".rstrip()
            is_too_long = len(line.encode()) > _CPP_MAX_SETTING_BYTES
            if keyword == "class names" and is_too_long:
                logger.info("Note: 'class names' is omitted: the line is too long for the C++ tool")
                continue
            if keyword.endswith("input") and (is_too_long or str(value)[0] in "\"'"):
                logger.info(f"Note: the C++ tool cannot read the path {value}")
            lines.append(line)
        lines.append("")
    return "\n".join(lines)


def _create_exclusive_file(path: StrPath, text: str) -> None:
    with convert_write_errors(path):
        open(path, "xb").close()  # fails if another process has created the file in the meantime
    try:
        replace_file(path, text.encode())
    except BaseException:
        os.unlink(path)
        raise
