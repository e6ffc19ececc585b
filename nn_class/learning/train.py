"""The driver of `learn`: compute descriptors for a training plan, train, and evaluate."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import NamedTuple, override

import numpy as np

from nn_class.activations import Activation
from nn_class.arrays import Booleans, Floats, Integers
from nn_class.descriptors.base import Descriptors, FittedDescriptors
from nn_class.descriptors.chemical_order import ChemicalOrderDescriptors
from nn_class.descriptors.registry import get_fitted_class, resolve_descriptors
from nn_class.descriptors.scale_free import ScaleFreeDescriptors
from nn_class.errors import Interrupted, StrPath, UserError
from nn_class.formats.atomic import validate_outputs
from nn_class.formats.backup import create_backups
from nn_class.formats.sidecar import CLASSES_SUFFIX, Sidecar, add_sidecar_paths, save_network
from nn_class.geometry.frame import TypeSelection, parse_type_names
from nn_class.learning.augmentation import UNASSIGNED, LabelledFrame
from nn_class.learning.matching import assign_group_labels
from nn_class.learning.plan import BACKGROUND_CLASS, AtomGroup, TrainingPlan
from nn_class.learning.sources import ClassSource, SourceLike, collect_series, read_sources
from nn_class.logger import DEFAULT_LOGGER, Logger
from nn_class.network import Network
from nn_class.parallel import SERIAL, Communicator, fork_workers
from nn_class.parallel.threads import limit_blas_threads
from nn_class.training.callbacks import TrainingCallback
from nn_class.training.dataset import TrainingSet
from nn_class.training.fit import TrainingConfig, create_network, train_network

_CONFUSION_THRESHOLD = 0.1  # fraction of a class's held-out rows
_MIN_TRAINING_ROWS = 100  # per class; fewer cause a warning
_MAX_ROWS_PER_FRAME, _FRAMES_PER_TASK, _MIN_TASKS_PER_WORKER = 10_000, 16, 8
_HIDDEN_NODES = (32, 24)
_TRIAL_CONFIG = TrainingConfig(max_iterations=1, steps_per_iteration=40, weight_decay=10)
# Strong weight decay keeps the network from fitting the artefacts of augmented cells.
_CELL_CONFIG = TrainingConfig(max_iterations=1, steps_per_iteration=100, weight_decay=20)
_TRAJECTORY_CONFIG = TrainingConfig(max_iterations=1, steps_per_iteration=200, weight_decay=3)


@dataclass(frozen=True, eq=False)
class LearnResult:
    """A trained network and its performance on held-out frames.

    Attributes:
        confusion: Held-out rows by true and predicted class, shape (class_count, class_count).
        training_row_counts: Number of distinct training rows, shape (class_count,).
        excluded_structures: Background structures that match a named class, so are not `other`.
        backup_note: Message about the backup of an existing weights file; empty if there was none.
    """

    network: Network
    descriptors: Descriptors
    classes: tuple[str, ...]
    confusion: Integers
    training_row_counts: Integers
    excluded_structures: tuple[str, ...]
    backup_note: str = ""

    @property
    def confused(self) -> list[tuple[str, str]]:
        """The class pairs in which over 10% of one class's rows are predicted as the other."""
        fractions = self.confusion / self.confusion.sum(axis=1, keepdims=True).clip(1)
        return [
            (self.classes[i], self.classes[j])
            for i, j in combinations(range(len(self.classes)), 2)
            if max(fractions[i, j], fractions[j, i]) > _CONFUSION_THRESHOLD
        ]

    @property
    def warnings(self) -> list[str]:
        """Messages, with hints, about confused classes and insufficient data."""
        messages = []
        if pairs := self.confused:
            lines = [f"the network confuses {', and '.join(map(' with '.join, pairs))}"]
            if any(BACKGROUND_CLASS not in map(str.lower, pair) for pair in pairs):
                lines.append("If they are the same structure, use one class name for both files.")
                if self.descriptors.positions_only:
                    lines.append("If they differ in order, add --descriptors chemical-order.")
            lines.append("Use a trajectory: random displacements of a cell may hide its order.")
            lines.append("Check that each trajectory stays in one phase throughout.")
            messages.append("\n  ".join(lines))
        for name, row_count in zip(self.classes, self.training_row_counts, strict=True):
            if row_count < _MIN_TRAINING_ROWS:
                hint = "Pass more or larger frames, or its unit cell as a single frame."
                messages.append(f"class {name} has only {row_count} training rows\n  {hint}")
        for name, counts in zip(self.classes, self.confusion, strict=True):
            if not counts.any():
                messages.append(f"class {name} has no held-out frame\n  Pass several frames.")
        return messages


class _DescriptorTable(NamedTuple):
    values: Floats  # shape (row_count, descriptor_count)
    groups: Integers
    is_held_out: Booleans


def learn_classifier(
    sources: Sequence[tuple[str, SourceLike]],
    output: StrPath,
    descriptors: Descriptors | StrPath | None,
    types: TypeSelection | None,
    format: str | None,
    topology: StrPath | None,
    worker_count: int,
    comm: Communicator = SERIAL,
    logger: Logger = DEFAULT_LOGGER,
) -> LearnResult:
    """Train and save a classifier. The result does not depend on the number of workers.

    Args:
        sources: Pairs of a class name and a path, unit cell or list of frames.
        output, descriptors, types, format, topology: As in `nn_class.atoms.learn`.
        worker_count: Maximum number of processes to fork, if `comm` is serial.
        comm, logger: The MPI ranks, and the receiver of messages and progress.

    Raises:
        UserError: If a source is invalid, there is only one class, or `output` is not writable.
    """
    if not sources:
        raise UserError("at least one class is required", "Pass a unit cell or two trajectories.")
    inputs = {f"file '{path}'": path for _, path in sources if isinstance(path, str | os.PathLike)}
    outputs = add_sidecar_paths({"weights": output}, (CLASSES_SUFFIX,))
    comm.run_on_root(lambda: validate_outputs(outputs, inputs | {"topology": topology}))
    # Collected before the fork, so that workers inherit in-memory frames without pickling.
    series = comm.run_on_root(lambda: collect_series(sources, format, topology))
    with fork_workers(comm, worker_count) as workers:
        class_sources = read_sources(series, parse_type_names(types), workers, logger.warning)
        with workers.synchronize_errors():
            descriptors = _select_descriptors(class_sources, descriptors)
            summaries = [_summarise_source(source, descriptors) for source in class_sources]
        logger.info("\n".join([*summaries, f"Descriptors: {descriptors.name}"]))
        if isinstance(descriptors, FittedDescriptors):
            logger.info(descriptors.summary)
        with limit_blas_threads():
            result = _train_classifier(class_sources, descriptors, workers, logger)
    metadata = Sidecar(np.array(result.classes), descriptors.columns, descriptors.get_settings())
    backup_note = comm.run_on_root(lambda: create_backups(output))
    comm.run_on_root(lambda: save_network(output, result.network, metadata))
    return replace(result, backup_note=backup_note)


def _select_descriptors(
    sources: Sequence[ClassSource], requested_set: Descriptors | StrPath | None
) -> Descriptors:
    if fitted_class := get_fitted_class(requested_set):
        frames = [source.frames[max(source.frames)] for source in sources]
        contexts = [partial(source.locate_errors, max(source.frames)) for source in sources]
        return fitted_class.from_frames(frames, contexts)
    if requested_set is not None:
        return resolve_descriptors(requested_set)[0]
    is_ordered = any(source.is_ordered for source in sources)
    return ChemicalOrderDescriptors() if is_ordered else ScaleFreeDescriptors()


def _summarise_source(source: ClassSource, descriptors: Descriptors) -> str:
    prefix, atom_count = f"{source.name}: '{source.path}'", len(source.first_frame)
    size_text = "1 atom" if atom_count == 1 else f"{atom_count:,} atoms"
    if source.is_unit_cell(descriptors):
        is_ordered = not descriptors.positions_only and source.is_ordered
        scope = "with this chemical order" if is_ordered else "in any material"
        return f"{prefix}, a cell of {size_text}, represents its lattice {scope}"
    if source.frame_count == 1:
        return f"{prefix}, one frame of {size_text}"
    test_count = sum(map(source.is_held_out, source.frames))
    split_text = f"{len(source.frames) - test_count} for training, the last {test_count} held out"
    return f"{prefix}, {source.frame_count:,} frames of {size_text}; {split_text}"


def _train_classifier(
    sources: Sequence[ClassSource], descriptors: Descriptors, comm: Communicator, logger: Logger
) -> LearnResult:
    with comm.synchronize_errors():
        plan = TrainingPlan(sources, descriptors)
    values, groups, is_held_out = _compute_table(plan.samples, descriptors, comm, logger)
    rows = _draw_training_rows(np.where(is_held_out, UNASSIGNED, groups), plan.groups)
    labels, class_count = plan.get_group_field("label"), len(plan.classes)
    if empty_classes := set(range(class_count)) - set(labels[groups[rows]].tolist()):
        message = f"class {plan.classes[min(empty_classes)]} has no training rows"
        raise UserError(message, "Pass more frames, or check the selection of types.")
    fit = partial(_fit_network, comm, logger)
    if plan.cells:
        fit_trial = partial(fit, "Matching", _TRIAL_CONFIG)
        labels = assign_group_labels(plan, values[rows], groups[rows], fit_trial)
    targets = labels[groups]
    rows = rows[targets[rows] != UNASSIGNED]
    config = _CELL_CONFIG if plan.cells else _TRAJECTORY_CONFIG
    network = fit("Training", config, values[rows], targets[rows], class_count)
    # A named class is evaluated only on the user's own atoms.
    is_evaluated = plan.get_group_field("is_user_supplied") | (labels == plan.background_label)
    is_test_row = is_held_out & is_evaluated[groups]
    predictions = network.compute_logits(values[is_test_row]).argmax(axis=1)
    confusion = np.zeros((class_count, class_count), np.int64)
    np.add.at(confusion, (targets[is_test_row], predictions), 1)
    row_counts = np.bincount(targets[np.unique(rows)], minlength=class_count)
    moved_names = plan.get_group_field("name")[labels != plan.get_group_field("label")].tolist()
    excluded_names = tuple(filter(None, moved_names))
    return LearnResult(network, descriptors, plan.classes, confusion, row_counts, excluded_names)


def _compute_table(
    samples: Sequence[LabelledFrame], descriptors: Descriptors, comm: Communicator, logger: Logger
) -> _DescriptorTable:
    def describe_sample(index: int) -> _DescriptorTable:
        sample = samples[index]
        with sample.error_context():
            values = descriptors.compute_rows(sample.frame).values
        groups = np.broadcast_to(sample.groups, len(values))
        rows = np.random.default_rng(index).permutation(np.flatnonzero(groups != UNASSIGNED))
        rows = rows[:_MAX_ROWS_PER_FRAME]
        return _DescriptorTable(values[rows], groups[rows], np.full(len(rows), sample.is_held_out))

    # Each task takes a strided subset of the samples, which balances the load.
    sample_count, min_tasks = len(samples), _MIN_TASKS_PER_WORKER * comm.size
    task_count = max(min(sample_count, min_tasks), sample_count // _FRAMES_PER_TASK)
    with logger.track_progress("Describing", sample_count, " frames") as progress:
        results = comm.map_in_order(
            lambda start: list(map(describe_sample, range(start, sample_count, task_count))),
            range(task_count),
            lambda fraction: progress(round(fraction * sample_count)),
        )
    tables = (results[index % task_count][index // task_count] for index in range(sample_count))
    return comm.run_on_root(
        lambda: _DescriptorTable._make(map(np.concatenate, zip(*tables, strict=True)))
    )


def _draw_training_rows(row_groups: Integers, groups: Sequence[AtomGroup]) -> Integers:
    """Return shuffled row indices, with between `min_rows` and `max_rows` of each group."""
    rng, selections = np.random.default_rng(0), [np.zeros(0, int)]
    for index, group in enumerate(groups):
        if len(rows := rng.permutation(np.flatnonzero(row_groups == index))):
            selections.append(np.resize(rows, np.clip(len(rows), group.min_rows, group.max_rows)))
    return rng.permutation(np.concatenate(selections))


def _fit_network(
    comm: Communicator,
    logger: Logger,
    title: str,
    config: TrainingConfig,
    inputs: Floats,
    labels: Integers,
    class_count: int,
) -> Network:
    class ProgressReporter(TrainingCallback):
        @override
        def on_step(self, fraction_done: float, remaining_seconds: float) -> None:
            progress(fraction_done * config.steps_per_iteration)

    dataset = TrainingSet.from_arrays(inputs, np.eye(class_count, dtype=np.float32)[labels], comm)
    initial_network = create_network(dataset, _HIDDEN_NODES, Activation.SOFTMAX)
    with logger.track_progress(title, config.steps_per_iteration, " steps") as progress:
        result = train_network(dataset, initial_network, config, comm, ProgressReporter())
    if result.stop_signal:
        raise Interrupted(result.stop_signal, "No weights were written.")
    return result.network
