"""Evaluate a network on a table, and write the results as an HTML page."""

import os
from contextlib import suppress
from functools import partial
from operator import add

import numpy as np

from nn_class.arrays import Floats
from nn_class.errors import StrPath, UserError
from nn_class.evaluation import report_statistics
from nn_class.formats.atomic import is_same_file, replace_file, validate_outputs
from nn_class.formats.input_file import RUN_TEST, JobConfig, read_input_file
from nn_class.formats.logs import read_costs
from nn_class.formats.names import get_names_or_numbers
from nn_class.formats.sidecar import add_sidecar_paths, find_sidecar
from nn_class.formats.table import TableFile, has_labels, open_table
from nn_class.logger import DEFAULT_LOGGER, Logger
from nn_class.network import Network
from nn_class.parallel import SERIAL, fork_workers, signals
from nn_class.report import ReportData, render_page
from nn_class.workflows.job import get_named_files, load_network
from nn_class.workflows.metadata import apply_class_names, reconcile_metadata
from nn_class.workflows.predict_job import map_reduce_table

_BYTES_PER_WORKER = 1 << 23
_SAMPLE_CHUNK_COUNT, _SAMPLE_CHUNK_BYTES = 256, 1 << 15


@signals.defer_signals()
def report(
    input_file: StrPath,
    output: StrPath = "report.html",
    *,
    table: StrPath | None = None,
    weights: StrPath | None = None,
    allow_fork: bool = True,
    logger: Logger = DEFAULT_LOGGER,
) -> None:
    """Write an HTML report on the network of a training or test job.

    Args:
        input_file: The job's input file.
        output: The HTML file to write.
        table: The table to evaluate. Default: 'test input', or else 'train input'.
        weights: The weights file. Default: the file that the job writes or tests.
        allow_fork: Whether to fork up to 'nthreads' workers for a large table.
        logger: Receives messages and progress. The default only issues Python warnings.

    Raises:
        UserError: If a file is missing or invalid, or `output` would overwrite a file of the job.
    """
    config = read_input_file(input_file)
    weights = os.fspath(weights or _get_weights_path(config))
    network = load_network(config, weights)
    notes: list[str] = []
    test_table = open_table(table or _get_table_path(config, notes))
    has_labels(test_table, network.n_inputs, network.n_outputs, is_required=False)
    metadata = find_sidecar(weights, logger.warning, network)
    metadata = apply_class_names(config, metadata, network.n_outputs, logger)
    metadata, test_table = reconcile_metadata(metadata, test_table, network.sizes, logger)
    input_paths = get_named_files(config) | {"weights": weights, "table": test_table.path}
    test_outputs = {"test output": config.test_output, "test error": config.test_error}
    validate_outputs({"report": output}, add_sidecar_paths(input_paths) | test_outputs)
    if config.train_input is not None and is_same_file(test_table.path, config.train_input):
        notes.append("These are the training rows, so the accuracy on new rows will be lower.")

    worker_count = min(config.nthreads, test_table.byte_count // _BYTES_PER_WORKER)
    map_chunk = partial(report_statistics.compute_report_statistics, network)
    initial = report_statistics.ReportStatistics()
    with np.errstate(over="ignore", invalid="ignore"):  # rows whose outputs overflow are rejected
        with fork_workers(SERIAL, worker_count if allow_fork else 1) as comm:
            totals = map_reduce_table(test_table, network, comm, logger, map_chunk, add, initial)
        sampled_path, sample = _sample_inputs(config, test_table, network)
        importance = report_statistics.estimate_input_importance(network, sample)
    report_data = ReportData(
        input_file=str(config.path),
        weights_file=weights,
        table_file=str(test_table.path),
        sampled_file=str(sampled_path),
        network=network,
        class_names=get_names_or_numbers(metadata.class_names, network.n_outputs),
        input_names=metadata.inputs or (),
        costs=_read_cost_curve(config, weights, network, notes),
        statistics=totals,
        importance=importance,
        notes=notes,
    )
    content = render_page(report_data).encode(errors="replace")
    signals.raise_if_interrupted()
    replace_file(output, content)
    for note in notes:
        logger.info(f"Note: {note}")
    logger.info(f"Wrote '{output}' about the {totals.row_count} rows of '{test_table.path}'")


def _get_weights_path(config: JobConfig) -> StrPath:
    keyword = "weights input" if config.run_option == RUN_TEST else "weights output"
    path = config.weights_input if config.run_option == RUN_TEST else config.weights_output
    if not os.path.exists(path):
        hint = "Run the training job first, or select other weights with --weights."
        raise config.make_error(keyword, f"the {keyword} '{path}' does not exist", hint)
    return path


def _get_table_path(config: JobConfig, notes: list[str]) -> str:
    test_path, train_path = config.test_input, config.train_input
    is_test = train_path is None or config.run_option == RUN_TEST
    if test_path is not None and (is_test or os.path.exists(test_path)):
        return test_path
    if train_path is None:
        message = "the input file has no 'test input' or 'train input' line"
        raise UserError(message, "Add one, or pass --table.", config.path)
    if test_path is not None:
        notes.append(f"The test input '{test_path}' does not exist.")
    return train_path


def _sample_inputs(config: JobConfig, table: TableFile, network: Network) -> tuple[StrPath, Floats]:
    """Sample the training table, which has every class, or else `table`, at regular intervals."""

    def read_sample(source: TableFile) -> tuple[StrPath, Floats]:
        stride = max(1, source.byte_count // (_SAMPLE_CHUNK_COUNT * _SAMPLE_CHUNK_BYTES))
        chunks = list(source.iter_chunks(None, 0, stride, _SAMPLE_CHUNK_BYTES))
        return source.path, np.concatenate(chunks)[:, : network.n_inputs]

    if config.train_input is not None:
        with suppress(UserError):
            train_table = open_table(config.train_input)
            has_labels(train_table, network.n_inputs, network.n_outputs, is_required=True)
            return read_sample(train_table)
    return read_sample(table)


def _read_cost_curve(
    config: JobConfig, weights_path: str, network: Network, notes: list[str]
) -> list[tuple[int, float]]:
    """Return the rows of the cost file, or add a note if they are missing or from another fit."""
    path, costs = config.cost_output, []
    with suppress(UserError):
        costs = read_costs(path) if os.path.isfile(path) else []
    if not costs:
        reason = "is missing or has no costs"
    elif is_same_file(weights_path, config.weights_output) or costs[-1][0] == network.iterations:
        return costs
    else:
        reason = f"ends at iteration {costs[-1][0]} and the weights at {network.iterations}"
    notes.append(f"There is no cost curve, since '{path}' {reason}.")
    return []
