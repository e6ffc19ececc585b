"""The commands that operate on tables: ``run``, ``label``, ``init`` and ``report``."""

import math
import shlex
from argparse import ArgumentParser, Namespace
from functools import partial

from nn_class.cli.console import ConsoleLogger
from nn_class.cli.options import Command, get_keywords, parse_source
from nn_class.parallel import Communicator
lazy from nn_class.evaluation.metrics import Metrics
lazy from nn_class.workflows.init import init
lazy from nn_class.workflows.label import DEFAULT_TEST_FRACTION, label
lazy from nn_class.workflows.report import report
lazy from nn_class.workflows.run import run

_MAX_MATRIX_CLASSES = 50  # with more classes, the table omits the confusion matrix


def _add_run_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("input_file", metavar="INPUT_FILE", help="such as input.dat")


def _run_job(arguments: Namespace, comm: Communicator, logger: ConsoleLogger) -> None:
    job, metrics = run(arguments.input_file, comm=comm, logger=logger)
    if metrics is None:
        return
    if job.is_labelled:
        _print_confusion(metrics, job.class_names, logger)
        logger.info(f"L1 accuracy: {100 * metrics.accuracy:.3f}")
        logger.info(f"Cost function: {math.sqrt(metrics.loss_sum / metrics.row_count):15.6e} ")
    else:
        logger.info(f"\nThe {metrics.row_count} rows have no labels. They were classified as:")
        logger.print_table(metrics.count_predictions(job.class_names))


def _print_confusion(metrics: Metrics, class_names: tuple[str, ...], logger: ConsoleLogger) -> None:
    columns = slice(None) if len(class_names) <= _MAX_MATRIX_CLASSES else slice(-1, None)
    header = ["true \\ predicted", *[*class_names, "undecided"][columns], "precision", "recall"]
    rows = [
        [name, *metrics.confusion[index, columns], *scores]
        for index, (name, *scores) in enumerate(metrics.format_class_scores(class_names))
    ]
    logger.info()
    logger.print_table([header, *rows])
    logger.info()


def _add_label_arguments(parser: ArgumentParser) -> None:
    add_option = parser.add_argument
    sources_help = "a descriptor table of one class; CLASS may be repeated, and FILE may contain *"
    add_option("sources", nargs="+", metavar="CLASS=FILE", help=sources_help)
    add_option("-o", "--output", required=True, metavar="FILE", help="the table to write")
    add_option("--balance", action="store_true", help="subsample all classes to the smallest one")
    add_option("--test", metavar="FILE", help="move a fraction of each class's rows to this table")
    fraction_help = f"the fraction for --test (default {DEFAULT_TEST_FRACTION})"
    add_option("--test-fraction", type=float, metavar="F", help=fraction_help)
    add_option("--columns", metavar="LIST", help="the columns to keep, such as 2-15 or 1,4-6")
    classes_help = "the label columns in order, including classes without rows"
    add_option("--classes", nargs="+", metavar="NAME", help=classes_help)
    add_option("--seed", type=int, default=42, help="for shuffling (default %(default)s)")


def _run_label(arguments: Namespace, comm: Communicator, logger: ConsoleLogger) -> None:
    arguments.sources = list(map(parse_source, arguments.sources))
    logger.mute_if_stdout(arguments.output, arguments.test)
    result = comm.run_on_root(partial(label, **get_keywords(arguments), logger=logger))
    rows = zip(result.classes, result.read_counts, *result.written_counts.values(), strict=True)
    logger.print_table([["class", "read", *result.written_counts], *rows])
    logger.info(f"Each row has {result.input_count} inputs and {len(result.classes)} labels.")
    logger.info(f"Next: nn-class init {shlex.quote(arguments.output)}")


def _add_init_arguments(parser: ArgumentParser) -> None:
    add_option = parser.add_argument
    add_option("table", metavar="TABLE", help="rows of inputs and then labels, such as train.dat")
    add_option("-o", "--output", default="input.dat", metavar="FILE", help="(default %(default)s)")
    add_option("--test", metavar="TABLE", help="the test table (default: from 'label --test')")
    add_option("--classes", nargs="+", metavar="NAME", help="the label columns' names, in order")
    add_option("--outputs", type=int, metavar="N", help="the number of label columns, if ambiguous")


def _run_init(arguments: Namespace, comm: Communicator, logger: ConsoleLogger) -> None:
    comm.run_on_root(partial(init, **get_keywords(arguments), logger=logger))
    logger.info(f"Next: nn-class run {shlex.quote(arguments.output)}")


def _add_report_arguments(parser: ArgumentParser) -> None:
    add_option = parser.add_argument
    add_option("input_file", metavar="INPUT_FILE", help="the input file of a training or test job")
    output_help = "the page to write (default %(default)s)"
    add_option("-o", "--output", default="report.html", metavar="FILE", help=output_help)
    table_help = "the table to evaluate (default: 'test input', or else 'train input')"
    add_option("--table", metavar="FILE", help=table_help)
    weights_help = "the weights to evaluate (default: the file that the job writes or tests)"
    add_option("--weights", metavar="FILE", help=weights_help)


def _run_report(arguments: Namespace, comm: Communicator, logger: ConsoleLogger) -> None:
    logger.mute_if_stdout(arguments.output)
    # Every rank resolves the lazy import of `report` here, so all fail if matplotlib is missing.
    comm.run_on_root(partial(report, **vars(arguments), allow_fork=comm.size == 1, logger=logger))


COMMANDS: dict[str, Command] = {
    "run": (_add_run_arguments, _run_job),
    "label": (_add_label_arguments, _run_label),
    "init": (_add_init_arguments, _run_init),
    "report": (_add_report_arguments, _run_report),
}
