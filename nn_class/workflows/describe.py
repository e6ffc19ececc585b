"""The `describe` command: a table with a row of descriptors for each atom of each frame."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from nn_class.arrays import Floats, Integers
from nn_class.descriptors.base import Descriptors, FittedDescriptors
from nn_class.descriptors.registry import get_fitted_class, resolve_descriptors
from nn_class.errors import StrPath, UserError, quote_text
from nn_class.formats import sidecar
from nn_class.formats.atomic import is_pipe, is_stream, open_atomic, replace_file, validate_outputs
from nn_class.formats.names import find_name_index, get_names_or_numbers, validate_class_names
from nn_class.formats.numbers import format_exponential, format_fixed, join_columns
from nn_class.formats.sidecar import DESCRIPTORS_SUFFIX, Sidecar, add_sidecar_paths
from nn_class.geometry.frame import (
    TypeSelection,
    parse_type_names,
    select_types,
    validate_types_present,
)
from nn_class.logger import DEFAULT_LOGGER, Logger
from nn_class.parallel import SERIAL, Communicator, signals
from nn_class.structures.frame_loop import FrameLoop, FrameOutput, collect_input_files
from nn_class.trajectories.reader import read_frames
from nn_class.trajectories.text_frame import TextFrame
from nn_class.validation import as_sequence

type _DescribedFrame = tuple[int, set[str]]  # the row count, and the types present

DEFAULT_CLASSES = ("BCC", "FCC", "HCP", "A15", "other")
_ROWS_PER_CHUNK = 8192
_MAX_FIT_SOURCES = 30


@signals.defer_signals()
def describe(
    trajectories: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    descriptors: Descriptors | StrPath | None = None,
    label: Sequence[str] | None = None,
    label_column: str | None = None,
    classes: Sequence[str] | None = None,
    types: TypeSelection | None = None,
    format: str | None = None,
    topology: StrPath | None = None,
    every: int = 1,
    nthreads: int | None = None,
    comm: Communicator = SERIAL,
    logger: Logger = DEFAULT_LOGGER,
) -> None:
    """Write a table of descriptors, with optional one-hot labels, and its sidecar.

    Args:
        trajectories: Files to read, in order.
        output: Table to write.
        descriptors: As in `nn_class.atoms.describe`, or "molecules"; by default "scale-free".
        label: One class name for all trajectories, or one for each.
        label_column: Column that holds each atom's class number, from 1.
        classes: Order of the label columns; by default `DEFAULT_CLASSES`, or else that of `label`.
        types, format, topology, every, nthreads, comm, logger: As in the `classify` workflow.

    Raises:
        UserError: If an option or input file is invalid, or `output` is not writable.

    Example:
        >>> describe("examples/interface.dump.gz", "train.dat", label="BCC")
    """
    paths, labels = as_sequence(trajectories), as_sequence(label or ())
    fitted_class = get_fitted_class(descriptors)
    descriptors = None if fitted_class else descriptors
    descriptor_set, table_sidecar = comm.run_on_root(
        lambda: resolve_descriptors(descriptors or "scale-free")
    )
    class_names: tuple[str, ...] = ()
    if labels or label_column:
        classes = classes or _infer_classes(labels, table_sidecar.class_names)
        class_names = validate_class_names(as_sequence(classes))
    elif classes:
        raise UserError("--classes requires labels", "Add --label or --label-column.")
    if len(labels) not in (0, 1, len(paths)):
        message = f"there are {len(labels)} labels for {len(paths)} trajectories"
        raise UserError(message, "Pass --label once, or once per trajectory.")
    indices = [_get_class_index(name, class_names) for name in labels]
    allow_split = descriptor_set.is_parallel
    loop = comm.run_on_root(
        lambda: FrameLoop(paths, nthreads, comm.size, every, format, topology, indices, allow_split)
    )
    outputs = add_sidecar_paths({"table": output}, (DESCRIPTORS_SUFFIX,))
    inputs = collect_input_files(paths, descriptors, topology)
    comm.run_on_root(lambda: validate_outputs(outputs, inputs))
    type_names = parse_type_names(types)
    if fitted_class:
        descriptor_set = comm.run_on_root(lambda: _fit_descriptors(fitted_class, loop, type_names))
        logger.info(descriptor_set.summary)
    columns, settings = descriptor_set.columns, descriptor_set.get_settings()
    is_custom = not descriptor_set.compute.__module__.startswith("nn_class.")
    results: list[_DescribedFrame] = []

    def process_frame(
        index: int, text: TextFrame, comm: Communicator
    ) -> FrameOutput[_DescribedFrame]:
        frame = text.parse_atoms(descriptor_set.positions_only and not type_names, comm)
        frame, mask, present_types = select_types(frame, type_names)
        values, row_of_atom = descriptor_set.transform_rows(frame, np.asarray, comm)
        order = np.arange(row_count := len(values))
        if frame.ids is not None and row_of_atom is None:
            order = frame.ids.argsort(kind="stable")
        row_labels = np.full(row_count, indices[index % len(indices)] if indices else 0)
        if label_column:
            rows = np.arange(row_count) if row_of_atom is None else row_of_atom
            class_numbers = _read_column(text, label_column, comm)[mask][rows >= 0]
            _validate_class_numbers(class_numbers, label_column, len(class_names))
            row_labels[rows[rows >= 0]] = class_numbers - 1
        format_rows = partial(_format_rows, values, row_labels, len(class_names), is_custom)
        starts = range(0, row_count, _ROWS_PER_CHUNK)
        formatters = [partial(format_rows, order[i : i + _ROWS_PER_CHUNK]) for i in starts]
        return formatters, (row_count, present_types)

    def finalise_table() -> None:
        row_counts, type_sets = zip(*results, strict=True)
        if type_names:
            validate_types_present(type_names, set().union(*type_sets), logger.warning)
        if not any(row_counts):
            raise UserError("the frames have no atoms", "Check the dump's atom selection.")
        if not is_stream(output):
            metadata = Sidecar(np.array(class_names) if class_names else None, columns, settings)
            digest = sidecar.compute_file_digest(table.temporary_path)
            text = sidecar.format_sidecar(metadata, digest)
            replace_file(sidecar.get_sidecar_path(output, DESCRIPTORS_SUFFIX), text)
        stack.close()
        frame_text = "1 frame" if len(results) == 1 else f"{len(results)} frames"
        label_text = f", then labels for {' '.join(class_names)}" if class_names else ""
        column_text = f"{len(columns)} descriptors{label_text}"
        logger.info(f"Wrote {sum(row_counts)} rows from {frame_text} to '{output}': {column_text}")

    with ExitStack() as stack:
        table = comm.run_on_root(lambda: stack.enter_context(open_atomic(output)))
        loop.process_frames(process_frame, table, results.append, comm, logger)
        comm.run_on_root(finalise_table)


def _fit_descriptors(
    fitted_class: type[FittedDescriptors], loop: FrameLoop, types: Sequence[str]
) -> FittedDescriptors:
    """Fit a set to the first frames of at most `_MAX_FIT_SOURCES` evenly spaced sources."""
    sources = list(loop.sources.values())
    if pipes := [path for source in sources for path in source.paths if is_pipe(path)]:
        hint = "Pass a regular file, or reuse an earlier table's settings with --descriptors."
        raise UserError("a pipe cannot be read twice to fit the descriptors", hint, pipes[0])
    frames, error_contexts = [], []
    for source in sources[:: 1 + len(sources) // _MAX_FIT_SOURCES]:
        text = next(read_frames(source))
        with text.locate_errors():
            frames.append(select_types(text.parse_atoms(), types)[0])
        error_contexts.append(text.locate_errors)
    return fitted_class.from_frames(frames, error_contexts)


def _format_rows(
    values: Floats, labels: Integers, class_count: int, is_custom: bool, rows: Integers
) -> bytes:
    block, decimals = values[rows], 6 if values.dtype == np.float32 else 10
    # The built-in sets are of order 1, so values near 0 are rounding errors. A custom set may have
    # any scale: use %e if a value would round to 0, or a whole column would lose half its digits.
    has_small_values = False
    if is_custom:
        magnitudes, resolution = np.abs(block), 0.1**decimals
        is_small = (magnitudes <= resolution / 2) | (magnitudes.max(axis=0) < resolution**0.5)
        has_small_values = bool(block[is_small].any())
    fields = [format_exponential(block) if has_small_values else format_fixed(block, decimals)]
    if class_count:
        fields.append(format_fixed(np.eye(class_count, dtype=np.int8)[labels[rows]], 0))
    return join_columns(*fields)


def _infer_classes(labels: Sequence[str], recorded_classes: tuple[str, ...]) -> Sequence[str]:
    """Return the recorded or default classes, unless `labels` define a new list of classes."""
    defaults = recorded_classes or DEFAULT_CLASSES
    is_known = [_find_class_index(label, defaults) is not None for label in labels]
    unique_labels: list[str] = []
    for label in labels:
        if find_name_index(label, unique_labels) is None:
            unique_labels.append(label)
    # One class cannot be trained on, and an unknown label among recorded ones is probably a typo.
    if all(is_known) or len(unique_labels) < 2 or (recorded_classes and any(is_known)):
        return defaults
    return unique_labels


def _find_class_index(label: str, classes: tuple[str, ...]) -> int | None:
    """Look up `label` as a class name, or else as a class number from 1."""
    if (index := find_name_index(label, classes)) is not None:
        return index
    return find_name_index(label, get_names_or_numbers((), len(classes)))


def _get_class_index(label: str, classes: tuple[str, ...]) -> int:
    if (index := _find_class_index(label, classes)) is None:
        message = f"the label {quote_text(label)} must be one of the classes {', '.join(classes)}"
        raise UserError(message, "Choose one of them, or define other classes with --classes.")
    return index


def _read_column(frame: TextFrame, name: str, comm: Communicator) -> Floats:
    if (index := frame.find_field_index(name)) is None:
        names = ", ".join(column.name for column in frame.columns)
        raise UserError(f"there is no column {quote_text(name)}", f"Choose one of: {names}.")
    return frame.read_floats([index], comm)[:, 0]


def _validate_class_numbers(class_numbers: Floats, column: str, class_count: int) -> None:
    if len(
        invalid_numbers := class_numbers[~np.isin(class_numbers, np.arange(1, class_count + 1))]
    ):
        raise UserError(
            f"column {quote_text(column)} holds {invalid_numbers[0]:g}, "
            f"not a class from 1 to {class_count}",
            "Number the classes from 1, in the order of --classes.",
        )
