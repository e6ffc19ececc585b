"""The `learn` command: train a classifier from unit cells or trajectories."""

import re
from collections.abc import Sequence

from nn_class.descriptors.base import Descriptors
from nn_class.errors import StrPath
from nn_class.geometry.frame import TypeSelection
from nn_class.learning.train import LearnResult, learn_classifier
from nn_class.logger import DEFAULT_LOGGER, Logger
from nn_class.parallel import SERIAL, Communicator, resolve_worker_count, signals
from nn_class.workflows.label import glob_tables


@signals.defer_signals()
def learn(
    sources: Sequence[tuple[str, StrPath]],
    output: StrPath,
    *,
    descriptors: Descriptors | StrPath | None = None,
    types: TypeSelection | None = None,
    format: str | None = None,
    topology: StrPath | None = None,
    nthreads: int | None = None,
    comm: Communicator = SERIAL,
    logger: Logger = DEFAULT_LOGGER,
) -> LearnResult:
    """Train a classifier on unit cells or trajectories, and save its weights.

    Args:
        sources: Pairs of a class name and a path or glob pattern.
        output, descriptors, types, format, topology: As in `nn_class.atoms.learn`.
        nthreads, comm, logger: As in the `classify` workflow.

    Returns:
        The network and its held-out confusion matrix, on every rank.

    Raises:
        UserError: If a source is invalid, there is only one class, or `output` is not writable.
    """
    sources = comm.run_on_root(
        lambda: [(name, path) for name, pattern in sources for path in _expand_pattern(pattern)]
    )
    worker_count = resolve_worker_count(nthreads, "--nthreads")
    result = learn_classifier(
        sources, output, descriptors, types, format, topology, worker_count, comm, logger
    )
    if result.backup_note:
        logger.info(result.backup_note)
    if names := ", ".join(result.excluded_structures):
        logger.info(f"Excluded from 'other' because they match a class: {names}")
    return result


def _expand_pattern(pattern: StrPath) -> list[str]:
    """Return the matching paths in natural order (dump.200 before dump.1000), or `pattern`."""

    def get_sort_key(path: str) -> list[tuple[str, int]]:
        return [(text, int(digits or 0)) for text, digits in re.findall("([^0-9]*)([0-9]*)", path)]

    return sorted(glob_tables(pattern), key=get_sort_key) or [str(pattern)]
