"""Per-frame analysis for the commands and the Python API: type selection, classes and clusters."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
lazy from ase import Atoms

from nn_class.arrays import Floats
from nn_class.descriptors.base import Descriptors
from nn_class.descriptors.registry import resolve_descriptors
from nn_class.errors import StrPath
from nn_class.evaluation.input_range import InputRange
from nn_class.formats.sidecar import WarningCallback
from nn_class.geometry.frame import (
    Frame,
    TypeSelection,
    as_frame,
    parse_type_names,
    select_types,
    validate_types_present,
)
from nn_class.parallel import Communicator
from nn_class.structures.clusters import ClusterCriterion
from nn_class.structures.frame_loop import map_frames
from nn_class.structures.model import InputRangeValidator, Structures, WeightsLike, load_model
from nn_class.trajectories.text_frame import TextFrame

_MIN_PLANAR_ATOMS = 20  # fewer coplanar atoms may be a molecule, or a crystal's unit cell
_MAX_PLANAR_THICKNESS = 0.25  # RMS height above the plane, relative to the in-plane spacing
_PLANE_SAMPLE_SIZE = 10_007  # atoms used to fit the plane


@dataclass(frozen=True)
class ClassifyOptions:
    """The options shared by all forms of `classify`; `nn_class.atoms.classify` documents them."""

    weights: WeightsLike | None
    descriptors: Descriptors | StrPath | None
    classes: Sequence[str] | None
    extrapolate: bool
    types: TypeSelection | None
    clusters: bool
    cluster_classes: Sequence[str] | None
    cluster_cutoff: float | None


class FrameDiagnostics(NamedTuple):
    """The properties of one frame that can cause a warning or an error."""

    input_range: InputRange | None
    present_types: set[str]
    is_planar: bool


class StructureAnalysis:
    """The model, type selection and cluster criterion that `options` specify."""

    def __init__(self, options: ClassifyOptions, warn: WarningCallback) -> None:
        self.model = load_model(options.weights, options.descriptors, options.classes, warn)
        classes, names, cutoff = self.model.classes, options.cluster_classes, options.cluster_cutoff
        is_clustering = options.clusters or names is not None or cutoff is not None
        self._criterion = ClusterCriterion(classes, names, cutoff) if is_clustering else None
        self.types, self.extrapolate = parse_type_names(options.types), options.extrapolate
        self.positions_only = self.model.descriptors.positions_only and not self.types

    def classify_frame(
        self, frame: Frame, comm: Communicator
    ) -> tuple[Structures, FrameDiagnostics]:
        """Classify `frame`, which the workers of `comm` share. All of them get the result."""
        subframe, mask, present_types = select_types(frame, self.types)
        (probabilities, row_indices), input_range = self.model.compute_probabilities(subframe, comm)
        row_of_atom = row_indices
        if self.types:
            row_of_atom = np.full(len(frame), -1)
            row_of_atom[mask] = np.arange(len(subframe)) if row_indices is None else row_indices
        result = self.model.make_structures(probabilities, row_of_atom)
        if self._criterion is not None:
            predictions, classes = probabilities.argmax(axis=1), self.model.classes
            ids = self._criterion.label_clusters(subframe, predictions, row_indices, comm)
            counts = np.bincount(predictions[ids == 1], minlength=len(classes)).tolist()
            composition = {classes[i]: counts[i] for i in self._criterion.crystal_classes}
            ids = ids if row_of_atom is None else np.append(ids, 0)[row_of_atom]
            result = replace(result, cluster=ids, largest_cluster=composition)
        # One layer in a thin periodic cell may be a bulk crystal, which the network recognises.
        is_mostly_other = self.model.weights_name is None and result.fractions["other"] > 0.5
        is_planar = is_mostly_other and _is_planar(subframe)
        return result, FrameDiagnostics(input_range, present_types, is_planar)

    def classify_frames(
        self, frames: Iterable[TextFrame | Frame], worker_count: int, warn: WarningCallback
    ) -> Iterator[Structures]:
        """Classify `frames` in order on `worker_count` processes, and pass warnings to `warn`."""
        collector = DiagnosticsCollector[Structures](self, warn)
        allow_split = self.model.descriptors.is_parallel
        for result, diagnostics in map_frames(
            self.classify_frame, frames, worker_count, allow_split, self.positions_only
        ):
            result = replace(result, probabilities=np.asarray(result.probabilities, float))
            yield from collector.add_result(result, diagnostics)
        yield from collector.flush_results()


class DiagnosticsCollector[T]:
    """Turns diagnostics into warnings and errors. Results are buffered by `InputRangeValidator`."""

    def __init__(self, analysis: StructureAnalysis, warn: WarningCallback) -> None:
        self._validator = InputRangeValidator[T](analysis.model, analysis.extrapolate, warn)
        self._types, self._warn = analysis.types, warn
        self._present_types: set[str] = set()
        self._has_planar_frame = False

    def add_result(self, result: T, diagnostics: FrameDiagnostics) -> list[T]:
        """Add a frame's `result` and `diagnostics`, and return the results that are accepted."""
        self._present_types |= diagnostics.present_types
        if diagnostics.is_planar and not self._has_planar_frame:
            self._has_planar_frame = True
            self._warn(
                f"the atoms of frame {self._validator.frame_count + 1} lie in one plane\n"
                "  The built-in network labels 2D crystals 'other'. Use a custom network for them."
            )
        return self._validator.add_result(result, diagnostics.input_range)

    def flush_results(self) -> list[T]:
        """Run the checks that need all frames, and return the buffered results."""
        if self._types and self._validator.frame_count:
            validate_types_present(self._types, self._present_types, self._warn)
        return self._validator.flush_results()


def _is_planar(frame: Frame) -> bool:
    if len(frame) < _MIN_PLANAR_ATOMS:
        return False
    sample = frame.positions[:: 1 + len(frame) // _PLANE_SAMPLE_SIZE]
    length, width, thickness = np.linalg.svd(sample - sample.mean(axis=0), compute_uv=False)
    area = 12 * width * length / len(sample)  # of a uniformly filled rectangle
    return bool(thickness**2 / len(sample) <= _MAX_PLANAR_THICKNESS**2 * area / len(frame))


def describe_atoms(
    atoms: Atoms | Frame,
    descriptors: Descriptors | StrPath,
    types: TypeSelection | None,
    worker_count: int,
    warn: WarningCallback,
) -> Floats:
    """Compute the descriptors of one frame for the Python API.

    Args:
        atoms, descriptors, types: As in `nn_class.atoms.describe`.
        worker_count: Maximum number of processes that share a large frame.
        warn: Receives the warning about absent types.

    Returns:
        Shape (row_count, descriptor_count).
    """
    descriptor_set, types = resolve_descriptors(descriptors)[0], parse_type_names(types)
    frame = as_frame(atoms, descriptor_set.positions_only and not types)
    frame, _, present_types = select_types(frame, types)
    if types:
        validate_types_present(types, present_types, warn)

    def compute_values(frame: Frame, comm: Communicator) -> Floats:
        return descriptor_set.transform_rows(frame, np.asarray, comm).values

    (values,) = map_frames(compute_values, [frame], worker_count, descriptor_set.is_parallel)
    return np.asarray(values, np.float64)
