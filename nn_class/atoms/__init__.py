"""Descriptors and crystal structures for `ase.Atoms` objects and trajectory files."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

lazy from ase import Atoms

from nn_class.arrays import Floats
from nn_class.descriptors.base import Descriptors, Rows
from nn_class.descriptors.chemical_order import ChemicalOrderDescriptors
from nn_class.descriptors.local_order import LocalOrderDescriptors
from nn_class.descriptors.prl import PrlDescriptors
from nn_class.descriptors.scale_free import ScaleFreeDescriptors
from nn_class.errors import StrPath, UserError
from nn_class.geometry.frame import Frame, TypeSelection, as_frame
from nn_class.geometry.pairs import Pairs, pairs_within
from nn_class.parallel.fork import resolve_api_worker_count
from nn_class.structures.analysis import ClassifyOptions, StructureAnalysis, describe_atoms
from nn_class.structures.frame_loop import iter_input_frames
from nn_class.structures.model import Structures, WeightsLike
from nn_class.validation import as_sequence
lazy from nn_class.learning.sources import SourceLike
lazy from nn_class.learning.train import LearnResult, learn_classifier

__all__ = [
    "ChemicalOrderDescriptors",
    "Descriptors",
    "Frame",
    "LocalOrderDescriptors",
    "Pairs",
    "PrlDescriptors",
    "Rows",
    "ScaleFreeDescriptors",
    "Structures",
    "classify",
    "classify_frames",
    "describe",
    "learn",
    "pairs_within",
]

_warn = partial(warnings.warn, skip_file_prefixes=(f"{Path(__file__).parents[1]}/",))


def __dir__() -> list[str]:
    return __all__  # help() resolves every listed name, and the lazy name Atoms requires ASE


def describe(
    atoms: Atoms | Frame,
    descriptors: Descriptors | StrPath = "scale-free",
    *,
    types: TypeSelection | None = None,
    workers: int | None = None,
) -> Floats:
    """Compute the descriptors of one frame.

    Args:
        atoms, types, workers: As in `classify`.
        descriptors: Descriptor set, a built-in set's name, or a `describe` table or its sidecar.

    Returns:
        A row for each selected atom or molecule, with shape (row_count, descriptor_count).

    Raises:
        UserError: If the frame is invalid, the set is unknown, or no atom has one of `types`.

    Example:
        >>> from ase.build import bulk
        >>> describe(bulk("Cu"), "prl").shape
        (1, 14)
    """
    return describe_atoms(atoms, descriptors, types, resolve_api_worker_count(workers), _warn)


def classify(
    atoms: Atoms | Frame,
    weights: WeightsLike | None = None,
    descriptors: Descriptors | StrPath | None = None,
    *,
    classes: Sequence[str] | None = None,
    extrapolate: bool = False,
    types: TypeSelection | None = None,
    clusters: bool = False,
    cluster_classes: Sequence[str] | None = None,
    cluster_cutoff: float | None = None,
    workers: int | None = None,
) -> Structures:
    """Classify the local structure of each atom in one frame.

    Args:
        atoms: The frame.
        weights: Weights file or fitted `Classifier`; by default the built-in network.
        descriptors: The network's descriptor set, if its sidecar records none; as in `describe`.
        classes: Names of the network's outputs; by default those in its sidecar.
        extrapolate: Whether to accept a network without recorded descriptors even if most atoms
            lie outside its training range.
        types: Elements or LAMMPS types to select. Other atoms are ignored, also as neighbours.
        clusters: Whether to find connected crystalline clusters. The next two options imply it.
        cluster_classes: Classes that form clusters; by default inferred from the class names.
        cluster_cutoff: Bond length of clusters in the frame's unit; by default the first shell.
        workers: Maximum number of processes; by default one per available core.

    Returns:
        The class and probabilities of each atom, and the fraction of each class.

    Raises:
        UserError: If the frame or an option is invalid, or the network does not match them.

    Example:
        >>> from ase.build import bulk
        >>> classify(bulk("Mg")).fractions["HCP"]
        1.0
    """
    options = ClassifyOptions(
        weights, descriptors, classes, extrapolate, types, clusters, cluster_classes, cluster_cutoff
    )
    analysis = StructureAnalysis(options, _warn)
    frame = as_frame(atoms, analysis.positions_only)
    (structures,) = analysis.classify_frames([frame], resolve_api_worker_count(workers), _warn)
    return structures


def classify_frames(
    frames: StrPath | Sequence[StrPath] | Iterable[Atoms | Frame],
    weights: WeightsLike | None = None,
    descriptors: Descriptors | StrPath | None = None,
    *,
    classes: Sequence[str] | None = None,
    extrapolate: bool = False,
    types: TypeSelection | None = None,
    clusters: bool = False,
    cluster_classes: Sequence[str] | None = None,
    cluster_cutoff: float | None = None,
    format: str | None = None,
    topology: StrPath | None = None,
    workers: int | None = None,
) -> Iterator[Structures]:
    """Classify each frame of trajectory files, or of any iterable of frames.

    Args:
        frames: A path, several paths, or an iterable of frames.
        weights, descriptors, classes, extrapolate, types, workers: As in `classify`.
        clusters, cluster_classes, cluster_cutoff: As in `classify`.
        format: File format; by default detected from each file.
        topology: File that names the atoms, for formats that store only positions.

    Returns:
        An iterator over the results of the frames, in order.

    Raises:
        UserError: As in `classify`, if a file is unreadable, or if `frames` is a single frame.
    """
    if hasattr(frames, "positions"):
        raise UserError("frames must be a sequence, got one frame", "Call classify instead.")
    options = ClassifyOptions(
        weights, descriptors, classes, extrapolate, types, clusters, cluster_classes, cluster_cutoff
    )
    analysis = StructureAnalysis(options, _warn)
    items = iter_input_frames(as_sequence(frames), analysis.positions_only, format, topology, _warn)
    return analysis.classify_frames(items, resolve_api_worker_count(workers), _warn)


def learn(
    classes: Mapping[str, SourceLike] | Sequence[tuple[str, SourceLike]],
    output: StrPath,
    *,
    descriptors: Descriptors | StrPath | None = None,
    types: TypeSelection | None = None,
    format: str | None = None,
    topology: StrPath | None = None,
    workers: int | None = None,
) -> LearnResult:
    """Train and save a classifier: ``learn({"beta": bulk("W"), "omega": "omega.cif"}, "ti.dat")``.

    Args:
        classes: A file, unit cell or list of frames per class name. Pairs may repeat a name.
        output: Weights file to write. An existing file is backed up.
        descriptors: As in `describe`, or "molecules"; by default chosen from the sources.
        types, format, topology, workers: As in `classify_frames`.

    Returns:
        The network's `classes`, its held-out `confusion` matrix, and the `confused` class pairs.

    Raises:
        UserError: If a source is invalid, there is only one class, or `output` is not writable.
    """
    sources = list(classes.items() if isinstance(classes, Mapping) else classes)
    worker_count = resolve_api_worker_count(workers)
    result = learn_classifier(sources, output, descriptors, types, format, topology, worker_count)
    for message in filter(None, [result.backup_note, *result.warnings]):
        _warn(message)
    return result
