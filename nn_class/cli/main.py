"""Dispatch a command line, and convert its outcome to a message and an exit status.

Every rank runs the command's handler, and all ranks must raise a `UserError` collectively (see
`Communicator.synchronize_errors`).
"""

import argparse
import atexit
import gc
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn, override
lazy import traceback

from nn_class import __version__
from nn_class.errors import UserError
lazy from nn_class.cli import atoms, spins, tables
lazy from nn_class.cli.console import ConsoleLogger
lazy from nn_class.cli.options import Command
lazy from nn_class.parallel import SERIAL, Communicator, launchers, mpi

_TABLE_COMMANDS = {
    "run": "train or test as a keyword input file specifies ('run' may be omitted)",
    "label": "merge descriptor tables into a labelled training table",
    "init": "write an input file for a training table",
    "report": "write an HTML report on a trained network",
}
_COMMANDS = _TABLE_COMMANDS | {
    "describe": "compute descriptors for the atoms of trajectories",
    "classify": "find each atom's crystal structure in a trajectory",
    "learn": "train a classifier for custom crystals, from unit cells or trajectories",
    "molvec": "compute and classify molecular descriptors, as molvec_lib does",
    "spins": "locate the phase transition of a spin model",
}
_EXTRA_BY_PACKAGE = {"matplotlib": "plot", "ase": "atoms"}
_THREAD_VARIABLES = [f"{library}_NUM_THREADS" for library in ("OPENBLAS", "OMP", "MKL", "BLIS")]


class _ArgumentParser(argparse.ArgumentParser):
    @override
    def error(self, message: str) -> NoReturn:
        raise UserError(message, f"See '{self.prog} --help'.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line.

    Args:
        argv: The arguments after the program name. Default: ``sys.argv[1:]``.

    Returns:
        The exit status: 0 on success, 1 on an error, or 128 plus the number of a signal.
    """
    # Each worker process uses one BLAS thread. This must precede the import of NumPy.
    os.environ.update(dict.fromkeys([*_THREAD_VARIABLES, "VECLIB_MAXIMUM_THREADS"], "1"))
    atexit.register(gc.freeze)  # a final garbage collection would only delay the exit
    argv = list(sys.argv[1:] if argv is None else argv)
    try:
        # If only one rank requests help, initialising MPI would deadlock.
        comm = SERIAL if {"-h", "--help", "--version"} & set(argv) else mpi.create_communicator()
    except UserError as error:
        launch = launchers.detect_launcher()
        # If the launcher does not export the rank count, rank 0 may not detect the error.
        if launch.rank == (0 if launch.is_exact else 1):
            _print_error(error)
        else:
            time.sleep(1)  # at the first exit, the launcher kills the rank that prints the error
        return error.exit_status
    try:
        _dispatch_command(argv, comm)
        return 0
    except UserError as error:
        if comm.is_root:
            _print_error(error)
        comm.allgather(None)  # barrier: no rank exits before the root has printed the error
        return error.exit_status
    except KeyboardInterrupt:
        _print_error("stopped by SIGINT")
        comm.abort(130)
        return 130
    except MemoryError:
        _print_error("out of memory\n  Use fewer rows, a smaller network or more nodes.")
    except Exception:
        traceback.print_exc()
    comm.abort(1)  # otherwise the other ranks would deadlock
    return 1


def _print_error(message: object) -> None:
    with suppress(OSError):  # after SIGHUP there is no terminal
        print(f"nn-class: {message}", file=sys.stderr, flush=True)


def _load_command(name: str) -> Command:
    if name == "spins":
        return spins.add_spins_arguments, spins.run_spins_command
    return tables.COMMANDS[name] if name in _TABLE_COMMANDS else atoms.COMMANDS[name]


def _dispatch_command(argv: list[str], comm: Communicator) -> None:
    if argv and argv[0] not in _COMMANDS and not argv[0].startswith("-"):
        argv.insert(0, "run")
    parser = _ArgumentParser(
        prog="nn-class",
        usage="%(prog)s INPUT_FILE\n       %(prog)s COMMAND [options]",
        description="Classify phases of matter with small neural networks.",
        epilog="On many cores or nodes: mpirun -n 8 python -m nn_class input.dat",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True, prog=parser.prog)
    try:
        for name, summary in _COMMANDS.items():
            subparser = subparsers.add_parser(name, help=summary, description=summary)
            if argv[:1] == [name]:  # importing the other commands would slow start-up
                add_arguments, run_command = _load_command(name)
                add_arguments(subparser)
        arguments, logger = parser.parse_args(argv), ConsoleLogger(comm)
        run_command(arguments, comm, logger)
        comm.run_on_root(logger.raise_write_error)
    except ModuleNotFoundError as error:
        extra = _EXTRA_BY_PACKAGE.get((error.name or "").partition(".")[0])
        if extra is None:
            raise
        message = f"'{argv[0]}' requires the '{extra}' extra ({error.name} is not installed)"
        hint = f'In the nn-class directory, run: pip install ".[{extra}]"'
        raise UserError(message, hint) from None
