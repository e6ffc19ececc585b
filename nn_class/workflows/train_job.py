"""Run options 1 and -1: train a network, log each iteration, and save checkpoints."""

import math
import random
from collections.abc import Iterator
from typing import override

import numpy as np

from nn_class.activations import Activation
from nn_class.arrays import Floats
from nn_class.errors import Interrupted
from nn_class.formats.atomic import is_same_file
from nn_class.formats.backup import create_backups
from nn_class.formats.logs import CostWriter
from nn_class.formats.sidecar import save_network
from nn_class.formats.table import make_row_validator
from nn_class.logger import Logger, ProgressCallback
from nn_class.network import Network
from nn_class.parallel import Communicator
from nn_class.training import logger as training_log
from nn_class.training.dataset import TrainingSet
from nn_class.training.fit import TrainingConfig, create_network, train_network
from nn_class.training.optimizer import StopReason
from nn_class.workflows.job import Job

_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 4096, 1 << 21


def run_train_job(job: Job, comm: Communicator, logger: Logger) -> None:
    """Train a network, and write the weights, their sidecar and the cost file.

    Args:
        job: A job with run option 1 or -1.
        comm: The workers, all of which must call this function.
        logger: Receives the iteration lines, notes and progress.

    Raises:
        UserError: If a row is invalid, or a file cannot be written.
        Interrupted: If a signal stops the training. The weights are saved first.
    """
    config = job.config
    seed = config.ran_seed if config.ran_seed > 0 else comm.broadcast(random.randint(1, 1000))
    logger.info(f"Random number seed = {seed}")
    start_iteration = job.loaded_network.iterations if job.loaded_network else 0
    cost_writer = comm.run_on_root(lambda: CostWriter(config.cost_output, start_iteration))
    dataset = _read_training_set(job, comm, logger)
    network = job.loaded_network or create_network(dataset, job.layer_sizes[1:-1], job.activation)
    options = TrainingConfig(config.iterations, config.optimizer_max, config.weight_decay, seed)
    with logger.track_progress("Training", 100, "%") as progress:
        callback = _CheckpointCallback(job, cost_writer, logger, progress)
        result = train_network(dataset, network, options, comm, callback)
    callback.log_summary(result)
    logger.info(f"Saved the weights to '{config.weights_output}'")
    if result.stop_reason is StopReason.SIGNAL:
        hint = f"To resume, set 'run option  -1' and 'weights input  {config.weights_output}'."
        raise Interrupted(result.stop_signal, hint)
    if comm.is_root and (warning := training_log.format_baseline_warning(result)):
        logger.warning(warning)


def _read_training_set(job: Job, comm: Communicator, logger: Logger) -> TrainingSet:
    table, input_count = job.table, job.layer_sizes[0]
    # Each worker keeps the rows that it parses, so all must get the same number of chunks.
    chunk_count = comm.size * math.ceil(table.byte_count / (comm.size * _MAX_CHUNK_BYTES))
    chunk_bytes = max(math.ceil(table.byte_count / chunk_count), _MIN_CHUNK_BYTES)
    is_softmax = job.activation is Activation.SOFTMAX
    validator = make_row_validator(input_count, is_training=True, require_one_hot=is_softmax)

    def iter_chunks(progress: ProgressCallback) -> Iterator[Floats]:
        chunks = table.iter_chunks(validator, comm.rank, comm.size, chunk_bytes)
        for chunk_number, chunk in enumerate(chunks, 1):
            progress(chunk_number * comm.size * chunk_bytes)
            yield chunk

    with logger.track_progress("Reading", table.byte_count, "B") as progress:
        dataset = TrainingSet.from_chunks(iter_chunks(progress), input_count, comm)
    logger.info(f"Training on {dataset.row_count} rows of '{table.path}'")
    if comm.is_root and len(outliers := dataset.outlier_rows):
        lines = table.find_line_numbers(outliers[: training_log.MAX_LISTED_OUTLIERS].tolist())
        warning = training_log.format_outlier_warning(len(outliers), "line", lines)
        logger.warning(f"{table.path}: {warning}")
    for column in np.flatnonzero(~dataset.input_statistics.is_varying):
        logger.info(f"Note: input {column + 1} is constant, so it carries no information")
    for name, row_count in zip(job.class_names, dataset.class_counts, strict=True):
        if not row_count:
            logger.info(f"Note: class {name} has no rows, so the network will never predict it")
    return dataset


class _CheckpointCallback(training_log.TrainingLogger):
    """Updates the cost file, weights and progress bar. Writes nothing before iteration 1 ends."""

    def __init__(
        self, job: Job, cost_writer: CostWriter, logger: Logger, progress: ProgressCallback
    ) -> None:
        super().__init__(logger.info)
        self._job, self._cost_writer = job, cost_writer
        self._job_logger, self._progress = logger, progress
        # Old results are backed up, unless training resumes in the same weights file.
        old_path, new_path = job.config.weights_input, job.config.weights_output
        self._is_backup_pending = not (job.loaded_network and is_same_file(old_path, new_path))

    @override
    def on_step(self, fraction_done: float, remaining_seconds: float) -> None:
        super().on_step(fraction_done, remaining_seconds)
        self._progress(100 * fraction_done)

    @override
    def on_iteration_end(self, network: Network, cost: float, is_last: bool) -> None:
        config = self._job.config
        if self._is_backup_pending:
            if note := create_backups(config.weights_output, config.cost_output):
                self._job_logger.info(note)
            self._is_backup_pending = False
        self._cost_writer.write_row(network.iterations, cost)
        if is_last or network.iterations % config.save_frequency == 0:
            is_manual_layout = config.weights_format == "manual"
            save_network(config.weights_output, network, self._job.metadata, is_manual_layout)
        super().on_iteration_end(network, cost, is_last)
