"""Reconcile the class names and input names of a network, its input file and a table."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nn_class.errors import UserError
from nn_class.formats.input_file import JobConfig
from nn_class.formats.names import format_descriptor_difference, match_names, read_column_names
from nn_class.formats.sidecar import Sidecar, find_sidecar
from nn_class.formats.table import TableFile
from nn_class.logger import Logger


def read_table_metadata(table: TableFile, logger: Logger) -> Sidecar:
    """Return the sidecar of `table`, or else its column names as inputs. Warnings use `logger`."""
    sidecar = find_sidecar(table.path, logger.warning)
    return sidecar if sidecar.digest else Sidecar(inputs=read_column_names(table))


def apply_class_names(
    config: JobConfig, metadata: Sidecar, output_count: int, logger: Logger
) -> Sidecar:
    """Return `metadata` with the input file's class names, if it has none itself.

    Args:
        config: The input file. If both have class names, they must match in any order.
        metadata, output_count: The sidecar and the output count of the network.
        logger: Receives a note if the orders differ.
    """
    names, stored_names = config.class_names, ", ".join(metadata.class_names)
    if names is None:
        return metadata
    if len(names) != output_count:
        message = f"there are {len(names)} class names for {output_count} outputs"
        hint = "Give one name for each output. Quote names that contain spaces."
        raise config.make_error("class names", message, hint)
    order = match_names(metadata.class_names, names)
    if order is None and metadata.is_numbered:
        return replace(metadata, labels=np.array(names), as_matrix=False)
    if order is None:
        message = f"'class names' is {', '.join(names)}, but the weights have {stored_names}"
        raise config.make_error("class names", message, "Fix this line, or use other weights.")
    if order != sorted(order):
        logger.info(f"Note: the outputs keep the weights' order, {stored_names}")
    return metadata


def reconcile_metadata(
    metadata: Sidecar,
    table: TableFile,
    layer_sizes: Sequence[int],
    logger: Logger,
    table_metadata: Sidecar | None = None,
) -> tuple[Sidecar, TableFile]:
    """Raise `UserError` if a table's descriptors, inputs or classes contradict a network's.

    Args:
        metadata, layer_sizes: The sidecar and the layer sizes of the network, inputs first.
        table, table_metadata: The table and, if already read, its `read_table_metadata`.
        logger: Receives notes and warnings.

    Returns:
        `metadata` completed from the table, and `table` with its labels in the outputs' order.
    """
    table_metadata = table_metadata or read_table_metadata(table, logger)
    input_count, column_names = layer_sizes[0], table_metadata.inputs or ()
    inputs, table_classes = column_names[:input_count], table_metadata.class_names
    if difference := format_descriptor_difference(table_metadata.descriptors, metadata.descriptors):
        message = f"the table's descriptors differ from the network's: {difference}"
        raise UserError(message, "Run 'describe' again with --descriptors WEIGHTS.", table.path)
    has_descriptors = table_metadata.descriptors and metadata.descriptors
    is_same_set = has_descriptors or sorted(inputs) == sorted(metadata.inputs or ())
    if is_same_set and metadata.inputs and inputs != metadata.inputs:
        message = "the table's input columns differ from the network's in name or order"
        raise UserError(message, f"Use the columns {' '.join(metadata.inputs)}.", table.path)
    order = match_names(metadata.class_names, table_classes or column_names[input_count:])
    if order is None and table_classes and not metadata.is_numbered:
        message = (
            f"the table's classes are {', '.join(table_classes)}, "
            f"but those of the weights or of 'class names' are {', '.join(metadata.class_names)}"
        )
        hint = "Fix 'class names', or label the table again with --classes and those names."
        raise UserError(message, hint, table.path)
    if order and order != sorted(order):
        logger.info(f"Note: the label columns of '{table.path}' are reordered to match by name")
        label_columns = (input_count + index for index in order)
        table = replace(table, column_order=(*range(input_count), *label_columns))
    if not order and len(table_classes) == layer_sizes[-1]:
        metadata = replace(metadata, labels=table_metadata.labels, as_matrix=False)
    if metadata.inputs is None and len(inputs) == input_count:
        metadata = replace(metadata, inputs=inputs, descriptors=table_metadata.descriptors)
    return metadata, table
