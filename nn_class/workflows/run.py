"""Run the training or test job that an input file specifies."""

from nn_class import __version__
from nn_class.errors import StrPath
from nn_class.evaluation.metrics import Metrics
from nn_class.formats.input_file import RUN_TEST, read_input_file
from nn_class.logger import DEFAULT_LOGGER, Logger
from nn_class.parallel import SERIAL, Communicator, fork_workers, signals
from nn_class.validation import CPP_MAX_NODES
from nn_class.workflows.job import CPP_LAYER_NOTE, Job, prepare_job
lazy from nn_class.workflows.predict_job import run_predict_job
lazy from nn_class.workflows.train_job import run_train_job

# The minimum table sizes that amortise the cost of forking a worker.
_TRAINING_BYTES_PER_WORKER, _TEST_BYTES_PER_WORKER = 1 << 18, 1 << 21


def run(
    input_file: StrPath, *, comm: Communicator = SERIAL, logger: Logger = DEFAULT_LOGGER
) -> tuple[Job, Metrics | None]:
    """Train or test a network, and write the output files that the input file names.

    Args:
        input_file: A keyword input file in the C++ tool's format.
        comm: The ranks that run the job. A single rank forks up to 'nthreads' workers.
        logger: Receives messages and progress. The default only issues Python warnings.

    Returns:
        The validated job, and the metrics of a test job (None for a training job).

    Raises:
        UserError: If a setting or file is invalid, or a signal interrupts the job.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("train.dat").write_text("-1 1 0\\n1 0 1\\n")
        >>> from nn_class.workflows.init import init
        >>> init("train.dat", classes=["negative", "positive"])
        >>> job, metrics = run("input.dat")
        >>> job.class_names, Path("weights.dat").exists()
        (('negative', 'positive'), True)
    """
    job = comm.run_on_root(lambda: prepare_job(read_input_file(input_file), logger))
    is_test = job.config.run_option == RUN_TEST
    run_job = run_predict_job if is_test else run_train_job  # imports the module before the fork
    bytes_per_worker = _TEST_BYTES_PER_WORKER if is_test else _TRAINING_BYTES_PER_WORKER
    worker_count = min(job.config.nthreads, job.table.byte_count // bytes_per_worker)
    with signals.defer_signals(), fork_workers(comm, worker_count) as worker_comm:
        _log_job_summary(job, worker_comm.size, logger)
        return job, run_job(job, worker_comm, logger)


def _log_job_summary(job: Job, worker_count: int, logger: Logger) -> None:
    config, table, layer_count = job.config, job.table, len(job.layer_sizes) - 2
    noun = "workers" if worker_count > 1 else "worker"
    logger.info(f"nn-class {__version__}, running on {worker_count} {noun}")
    source = f"weights from '{config.weights_input}'" if job.loaded_network else "new weights"
    shape = "-".join(map(str, job.layer_sizes))
    logger.info(f"Network: {shape}, {job.activation.name.lower()} outputs, {source}")
    if len(config.hidden_nodes or ()) > layer_count:
        logger.info(f"Note: 'hidden layers' is {layer_count}, so extra 'hidden nodes' are unused")
    if max(job.layer_sizes) > CPP_MAX_NODES:
        logger.info(CPP_LAYER_NOTE)
    if table.header_lines:
        header = f"a {len(table.header_lines)}-line header"
        logger.info(f"Note: '{table.path}' has {header}; its rows start on line {table.first_line}")
