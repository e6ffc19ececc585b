"""Run option 0: classify the rows of a table, write them in order, and compute the metrics."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from nn_class.arrays import Floats
from nn_class.evaluation.metrics import Metrics, evaluate_network
from nn_class.formats.atomic import open_atomic
from nn_class.formats.numbers import format_scientific
from nn_class.formats.table import CHUNK_BYTES, TableFile, make_prediction_validator
from nn_class.logger import Logger
from nn_class.network import Network
from nn_class.parallel import Communicator
from nn_class.workflows.job import Job

# The compressed lines for 'test output' and for 'test error', and the metrics.
type _ChunkResult = tuple[bytes | memoryview, bytes | memoryview, Metrics]


def map_reduce_table[Item, State](
    table: TableFile,
    network: Network,
    comm: Communicator,
    logger: Logger,
    map_chunk: Callable[[Floats], Item],
    accumulate: Callable[[State, Item], State],
    initial: State,
) -> State:
    """Process the chunks of a table in parallel, and return the reduction of the results.

    Args:
        table, network: The table, and the network for which its rows are validated.
        comm, logger: The workers, and the logger that shows the progress.
        map_chunk: Computes the result for a chunk (rows, columns).
        accumulate, initial: The reduction, applied in table order, and its initial state.
    """
    # Use smaller chunks if there are many outputs per column, to bound the memory use.
    width = table.column_count
    chunk_bytes = min(CHUNK_BYTES, 2 * CHUNK_BYTES * width // (width + network.n_outputs))
    validator = make_prediction_validator(network)
    chunks = table.iter_chunks(validator, comm.rank, comm.size, chunk_bytes)
    with logger.track_progress("Classifying", table.byte_count, "B") as progress:

        def reduce_chunk(accumulator: tuple[int, State], item: Item) -> tuple[int, State]:
            chunk_count, state = accumulator[0] + 1, accumulate(accumulator[1], item)
            progress(chunk_count * chunk_bytes)
            return chunk_count, state

        return comm.reduce_in_order(map(map_chunk, chunks), reduce_chunk, (0, initial))[1]


def run_predict_job(job: Job, comm: Communicator, logger: Logger) -> Metrics:
    """Classify the test table, and write 'test output' and 'test error'.

    Args:
        job: A job with run option 0.
        comm: The workers, all of which must call this function.
        logger: Receives notes, progress and warnings about the input range.

    Returns:
        The metrics of all rows.

    Raises:
        UserError: If a row is invalid, or a file cannot be written.
    """
    table, network = job.table, job.loaded_network
    assert network is not None

    def classify_chunk(rows: Floats) -> _ChunkResult:
        inputs, labels = rows[:, : network.n_inputs], rows[:, network.n_inputs :]
        targets = labels if job.is_labelled else None
        with np.errstate(over="ignore"):  # the row validator guarantees finite outputs
            outputs, _, error_mask, metrics = evaluate_network(network, inputs, targets)
        lines = format_scientific(inputs, outputs, labels)
        output_data = output_file.compress_data(lines.ravel().data)
        return output_data, error_file.compress_data(lines[error_mask].ravel().data), metrics

    def write_chunk(total: Metrics | None, result: _ChunkResult) -> Metrics | None:
        output_data, error_data, metrics = result
        output_file.append_compressed(output_data)
        error_file.append_compressed(error_data)
        return metrics if total is None else total + metrics

    logger.info(f"Classifying the rows of '{table.path}'")
    with ExitStack() as stack:
        contexts = map(open_atomic, (job.config.test_output, job.config.test_error))
        output_file, error_file = comm.run_on_root(lambda: list(map(stack.enter_context, contexts)))
        metrics = map_reduce_table(table, network, comm, logger, classify_chunk, write_chunk, None)
        comm.run_on_root(stack.close)
    assert metrics is not None
    input_names = job.metadata.inputs or ()
    if warning := metrics.format_range_warning(input_names):
        if comm.is_root:
            logger.warning(warning)
    elif not job.is_labelled and (shift := metrics.input_range.describe_input_shift(input_names)):
        logger.info(
            f"Note: the inputs are within the training range, but not typical of it ({shift}). "
            "This is normal for rows of a single class; otherwise check the units"
        )
    return metrics
