"""The commands that read trajectories: ``describe``, ``classify``, ``learn`` and ``molvec``."""

import shlex
from argparse import ArgumentParser, Namespace, _ActionsContainer
from itertools import count
from typing import Any

from nn_class.cli.console import ConsoleLogger
from nn_class.cli.options import Command, get_keywords, parse_source
from nn_class.errors import UserError
from nn_class.parallel import Communicator
lazy from nn_class.descriptors.prl import PrlDescriptors
lazy from nn_class.evaluation.metrics import format_percentage
lazy from nn_class.trajectories.formats import TRAJECTORY_FORMATS
lazy from nn_class.workflows.classify import FrameSummary, classify
lazy from nn_class.workflows.describe import DEFAULT_CLASSES, describe
lazy from nn_class.workflows.learn import learn
lazy from nn_class.workflows.molvec import FILE_TYPES, molvec

_PRL_OPTION_HELP = {
    "degrees": "the degrees l of Steinhardt's Q",
    "q_cutoff": "the neighbour cutoff of Q",
    "q_fade_start": "the start of Q's switching function",
    "centres": "the centres of G2's Gaussians",
    "eta": "G2's inverse squared width",
    "kappas": "G3's wave numbers",
    "fade_start": "the start of the switching function of G2 and G3",
    "cutoff": "the cutoff of G2 and G3",
}


def _add_nthreads_option(parser: ArgumentParser) -> None:
    help_text = "the number of cores to use without mpirun (default: all available)"
    parser.add_argument("--nthreads", type=int, metavar="N", help=help_text)


def _add_molecules_option(group: _ActionsContainer) -> None:
    help_text = "compute descriptors for molecules instead of atoms"
    group.add_argument(
        "--molecules", dest="descriptors", action="store_const", const="molecules", help=help_text
    )


def _add_reader_options(parser: ArgumentParser) -> None:
    add_option = parser.add_argument
    add_option("--types", nargs="+", metavar="TYPE", help="select these elements or atom types")
    add_option("--format", help=f"override format detection: {', '.join(TRAJECTORY_FORMATS)}")
    topology_help = "a frame that supplies the atom names for a DCD, XTC or TRR file"
    add_option("--topology", metavar="FILE", help=topology_help)
    _add_nthreads_option(parser)


def _add_trajectory_arguments(parser: ArgumentParser, descriptors_help: str) -> _ActionsContainer:
    """Add the arguments of ``describe`` and ``classify``, and return the --descriptors group."""
    add_option = parser.add_argument
    add_option("trajectories", nargs="+", metavar="TRAJ", help="LAMMPS, XYZ, VASP or other files")
    _add_reader_options(parser)
    descriptors_group = parser.add_mutually_exclusive_group()
    descriptors_group.add_argument("--descriptors", metavar="SET", help=descriptors_help)
    every_help = "use frames 1, 1 + N, 1 + 2N, ... of each file"
    add_option("--every", type=int, default=1, metavar="N", help=every_help)
    prl_group = parser.add_argument_group("parameters of the prl set, in the positions' unit")
    for name, default in vars(PrlDescriptors()).items():
        is_sequence = isinstance(default, tuple)
        default_text = " ".join(map(str, default)) if is_sequence else default or "no switching"
        prl_group.add_argument(
            f"--{name.replace('_', '-')}",
            type=int if name == "degrees" else float,
            nargs="*" if is_sequence else None,
            metavar="X",
            help=f"{_PRL_OPTION_HELP[name]} (default: {default_text})",
        )
    return descriptors_group


def _get_trajectory_keywords(arguments: Namespace) -> dict[str, Any]:
    """Return `arguments` as workflow keywords. Any parameter of the prl set selects that set."""
    keywords = get_keywords(arguments)
    prl_options = {name: keywords.pop(name) for name in _PRL_OPTION_HELP}
    if overrides := {name: value for name, value in prl_options.items() if value is not None}:
        if (arguments.descriptors or "prl").lower() != "prl":
            option = next(iter(overrides)).replace("_", "-")
            message = f"--{option} requires '--descriptors prl', got '{arguments.descriptors}'"
            raise UserError(message, "Remove one of the two options.")
        keywords["descriptors"] = PrlDescriptors(**overrides)
    return keywords


def _add_describe_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="TABLE", help="such as table.dat")
    add_label_option = parser.add_mutually_exclusive_group().add_argument
    label_help = "add label columns for this class; give it once, or once for each trajectory"
    add_label_option("--label", action="append", metavar="CLASS", help=label_help)
    add_label_option("--label-column", metavar="NAME", help="the column of 1-based class numbers")
    classes_help = f"in order (default: {' '.join(DEFAULT_CLASSES)}, or the --label values)"
    parser.add_argument("--classes", nargs="+", metavar="NAME", help=classes_help)
    sets_help = "scale-free (the default), local-order, chemical-order, prl, or a file's set"
    _add_molecules_option(_add_trajectory_arguments(parser, sets_help))


def _run_describe(arguments: Namespace, comm: Communicator, logger: ConsoleLogger) -> None:
    logger.mute_if_stdout(arguments.output)
    describe(**_get_trajectory_keywords(arguments), comm=comm, logger=logger)


def _add_classify_arguments(parser: ArgumentParser) -> None:
    add_option = parser.add_argument
    output_help = "write each atom's structure to a LAMMPS dump (.dump) or extended XYZ (.xyz) file"
    add_option("-o", "--output", metavar="OUT", help=output_help)
    add_option("--fractions", metavar="CSV", help="write each frame's phase fractions")
    add_option("--plot", metavar="FIGURE", help="plot the phase fractions: .png, .pdf or .svg")
    add_option("--clusters", action="store_true", help="find crystal clusters; report the largest")
    add_option("--cluster-classes", nargs="+", metavar="NAME", help="the crystalline classes")
    cutoff_help = "the bond cutoff for clusters (default: the first neighbour shell)"
    add_option("--cluster-cutoff", type=float, metavar="X", help=cutoff_help)
    add_option("--weights", help="a weights file to use instead of the built-in network")
    add_option("--classes", nargs="+", metavar="NAME", help="names for the outputs of --weights")
    add_option("--extrapolate", action="store_true", help="allow inputs outside the training range")
    descriptors_help = "if --weights does not record them: a set's name, or a table from 'describe'"
    _add_trajectory_arguments(parser, descriptors_help)


def _run_classify(arguments: Namespace, comm: Communicator, logger: ConsoleLogger) -> None:
    row_indices = count()

    def print_summary(summary: FrameSummary) -> None:
        frame_number, timestep, row_count, fractions, cluster_count, cluster, row_name = summary
        header = ["frame", "timestep", row_name, *fractions]
        row = [str(frame_number), "-" if timestep is None else str(timestep), str(row_count)]
        row += [f"{fraction:.2%}" for fraction in fractions.values()]
        widths = [5, 11, max(8, len(row_name)), *(max(7, len(name)) for name in fractions)]
        if cluster is not None:
            class_sizes = sorted(cluster.items(), key=lambda item: -item[1])
            composition = ", ".join(f"{size} {name}" for name, size in class_sizes if size)
            header += ["clusters", "largest", "made of"]
            row += [str(cluster_count), str(sum(cluster.values())), composition]
            widths += [8, 7, 0]
        for cells in [header, row] if next(row_indices) == 0 else [row]:
            logger.info("  ".join(map(str.rjust, cells, widths, strict=True)).rstrip())

    logger.mute_if_stdout(arguments.output, arguments.fractions)
    keywords = _get_trajectory_keywords(arguments)
    classify(**keywords, on_frame=print_summary, comm=comm, logger=logger)


def _add_learn_arguments(parser: ArgumentParser) -> None:
    add_option = parser.add_argument
    sources_help = "a unit cell or trajectory of one class; NAME may be repeated"
    add_option("sources", nargs="+", metavar="NAME=FILE", help=sources_help)
    add_option("-o", "--output", required=True, metavar="WEIGHTS", help="such as titanium.dat")
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--descriptors", metavar="SET", help="as in 'describe' (default: automatic)")
    _add_molecules_option(group)
    _add_reader_options(parser)


def _run_learn(arguments: Namespace, comm: Communicator, logger: ConsoleLogger) -> None:
    arguments.sources = comm.run_on_root(lambda: list(map(parse_source, arguments.sources)))
    logger.mute_if_stdout(arguments.output)
    result = learn(**vars(arguments), comm=comm, logger=logger)
    rows = [
        [name, *counts, format_percentage(counts[index], counts.sum())]
        for index, (name, counts) in enumerate(zip(result.classes, result.confusion, strict=True))
    ]
    logger.info(f"\nConfusion matrix for the {result.descriptors.row_name} of held-out frames:")
    logger.print_table([["true \\ predicted", *result.classes, "recall"], *rows])
    logger.info()
    for warning in result.warnings:
        logger.warning(warning)
    type_options = ["--types", *arguments.types] if arguments.types else []
    options = shlex.join(["--weights", arguments.output, *type_options])
    logger.info(f"Next: nn-class classify TRAJ {options} -o out.dump")


def _add_molvec_arguments(parser: ArgumentParser) -> None:
    add_option = parser.add_argument
    add_option("dump", metavar="DUMP", help="a LAMMPS dump with the column 'mol'")
    add_option("file_type", metavar="FILE_TYPE", help=", ".join(FILE_TYPES))
    add_option("input_file", metavar="INPUT", help="molvec_lib's input file")
    add_option("--weights", default="weight.txt", help="for NN mode (default: %(default)s)")
    _add_nthreads_option(parser)


def _run_molvec(arguments: Namespace, comm: Communicator, logger: ConsoleLogger) -> None:
    molvec(**vars(arguments), comm=comm, logger=logger)


COMMANDS: dict[str, Command] = {
    "describe": (_add_describe_arguments, _run_describe),
    "classify": (_add_classify_arguments, _run_classify),
    "learn": (_add_learn_arguments, _run_learn),
    "molvec": (_add_molvec_arguments, _run_molvec),
}
