"""``nn-class spins``: locate the phase transition of a spin model."""

from argparse import ArgumentParser, Namespace

from nn_class.cli.console import ConsoleLogger
from nn_class.errors import UserError
from nn_class.formats.atomic import validate_outputs
from nn_class.parallel import Communicator, fork_workers, resolve_worker_count, signals
from nn_class.spins import Configurations, Model, Transition, paper, scan
from nn_class.spins.configurations import select_window
from nn_class.spins.finite_size import format_with_error
from nn_class.workflows.spins import PaperResults, TransitionJob
lazy from nn_class.plots import get_figure_format

_SAMPLER_OPTIONS = ("model", "states", "size", "coupling", "field", "sweeps")
_CONTROL_NOTES = {"beta": "", "temperature": " (1 / temperature)", "parameter": " (your parameter)"}
_FILES_HELP = """configurations to use instead of the sampler: arrays 'spins' (samples, L, L) and
'beta' or 'temperature'; a second file with another L corrects for finite size"""
_METHOD_HELP = "'paper' selects Tanaka and Tomiya's method"
_BETA_HELP = "search window (default: 0.05 to 3 over |coupling|; paper: 0.2 to 10; files: all)"
_SIZE_HELP = "lattice side (default: 32); the paper's method accepts several"


def add_spins_arguments(parser: ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    add_argument = parser.add_argument
    add_argument("files", nargs="*", metavar="FILE.npz", help=_FILES_HELP)
    add_argument("--method", choices=("default", "paper"), default="default", help=_METHOD_HELP)
    add_argument("--beta", nargs=2, type=float, metavar=("LOW", "HIGH"), help=_BETA_HELP)
    add_argument("--seed", type=int, default=0, help="random seed (default: 0)")
    add_argument("--shuffle", action="store_true", help="permute the labels, as a negative control")
    add_argument(
        "--plot", metavar="FIGURE", help="plot the result: .png, .pdf or .svg (extra 'plot')"
    )
    add_argument(
        "--workers", type=int, metavar="N", help="process count (default: the available CPUs)"
    )
    add_argument = parser.add_argument_group("sampler options").add_argument
    add_argument("--model", choices=("ising", "potts"), type=str.lower, help="default: ising")
    add_argument(
        "--states", "-q", type=int, metavar="Q", help="number of Potts states (default: 3)"
    )
    add_argument("--size", nargs="+", type=int, metavar="L", help=_SIZE_HELP)
    add_argument(
        "--coupling", type=float, metavar="J", help="negative for an antiferromagnet (default: 1)"
    )
    add_argument(
        "--field", type=float, metavar="H", help=f"default: 0; paper: {paper.DEFAULT_FIELD}"
    )
    add_argument(
        "--sweeps", type=int, metavar="N", help="sweeps per chain (default: scaled with the size)"
    )


def run_spins_command(arguments: Namespace, comm: Communicator, logger: ConsoleLogger) -> None:
    """Run the command with parsed `arguments` on every rank of `comm`, and print to `logger`."""
    worker_count = min(resolve_worker_count(arguments.workers, "--workers"), scan.RUN_COUNT)
    if arguments.plot is not None:
        get_figure_format(arguments.plot)  # on every rank, so all fail if matplotlib is missing
    datasets = comm.run_on_root(lambda: _load_datasets(arguments))
    options = arguments.beta, arguments.sweeps, arguments.seed, arguments.shuffle
    job = TransitionJob(datasets, _build_model(arguments), arguments.size or [32], *options)
    for path, data in zip(arguments.files, datasets, strict=True):
        logger.info(f"{path}: {_format_dataset(data)}")
    if datasets and arguments.method == "default":
        worker_count = 1  # only the sampling is parallel
    with signals.defer_signals(), fork_workers(comm, worker_count) as worker_comm:
        result: Transition | PaperResults
        if arguments.method == "paper":
            result = job.run_paper_method(worker_comm, logger)
            _print_paper_results(result, logger)
        else:
            result = job.run_default_method(worker_comm, logger)
            has_temperature = any(data.control_name == "temperature" for data in datasets)
            _print_transition(result, logger, has_temperature)
        if arguments.plot is not None:
            worker_comm.run_on_root(lambda: job.save_plot(result, arguments.plot))
        worker_comm.run_on_root(signals.raise_if_interrupted)


def _load_datasets(arguments: Namespace) -> list[Configurations]:
    """Reject conflicting options and output paths, then read the files."""
    sampler_options = [name for name in _SAMPLER_OPTIONS if getattr(arguments, name) is not None]
    if arguments.files and sampler_options:
        raise UserError(f"--{sampler_options[0]} is for the sampler, and cannot be used with files")
    if arguments.plot is not None:
        inputs = {f"configurations in '{path}'": path for path in arguments.files}
        validate_outputs({"figure": arguments.plot}, inputs)
    datasets = [Configurations.load(path) for path in arguments.files]
    return [select_window(data, arguments.beta) if arguments.beta else data for data in datasets]


def _build_model(arguments: Namespace) -> Model:
    if arguments.model == "ising" and arguments.states not in (None, 2):
        raise UserError(f"--model ising has 2 states, got {arguments.states}", "Use --model potts.")
    potts = None if arguments.model == "ising" else arguments.states
    if arguments.model == "potts" and potts is None:
        potts = 3
    field = paper.DEFAULT_FIELD if arguments.method == "paper" else 0.0
    if potts is not None:
        field = abs(field)  # only a positive field selects a unique Potts ground state
    coupling = 1.0 if arguments.coupling is None else arguments.coupling
    return Model(coupling, field if arguments.field is None else arguments.field, potts)


def _format_dataset(data: Configurations) -> str:
    note = _CONTROL_NOTES[data.control_name]
    return (
        f"{len(data.beta):,} configurations of {data.size} x {data.size} spins, "
        f"beta{note} from {data.beta.min():.4g} to {data.beta.max():.4g}"
    )


def _print_transition(result: Transition, logger: ConsoleLogger, has_temperature: bool) -> None:
    rows = [("size", "peak at beta", "resolution", "xi / L", "spontaneous order")]
    for lattice in result.lattice_results:
        peak, length = lattice.peak, f"{lattice.correlation_length:.2f}"
        location = format_with_error(peak.beta, peak.error) if peak.is_significant else "none"
        order_flag = "yes" if lattice.has_spontaneous_order else "no"
        rows.append((str(peak.size), location, f"{peak.resolution:.3g}", length, order_flag))
    if result.lattice_results:
        logger.print_table(rows)
    if result.beta_c is not None and result.error is not None:
        logger.info(
            f"Errors: {result.statistical_error:.2g} from {scan.RUN_COUNT} runs, "
            f"{result.finite_size_error:.2g} from finite size and the spacing of beta"
        )
        if has_temperature:
            temperature_error = result.error / result.beta_c**2
            logger.info(f"T_c = {format_with_error(1 / result.beta_c, temperature_error)}")
    logger.info(str(result))


def _print_paper_results(results_by_size: PaperResults, logger: ConsoleLogger) -> None:
    results = [result for networks in results_by_size for result in networks.values()]
    logger.info(f"Tanh fits to W_sum: the median and the spread of {paper.RUN_COUNT} runs")
    rows = [("size", "network", "beta_c", "on shuffled labels")]
    for result in results:
        beta_c = format_with_error(result.beta_c, result.spread)
        rows.append((str(result.size), result.name, beta_c, f"{result.control_beta_c:.3g}"))
    logger.print_table(rows)
    for result in results:
        if doubt := result.doubt:
            logger.info(f"The {result.name} fit at size {result.size} is unreliable: {doubt}")
    if not all(result.doubt for result in results):
        logger.info("Note: a crossover also gives a step, and the spread excludes the fit's bias")
    logger.info(str(results_by_size[-1]["CNN"]))
