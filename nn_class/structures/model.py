"""Structure models: a network with its descriptor set and class names, built in or custom."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from nn_class.arrays import Floats, Integers
from nn_class.descriptors.base import Descriptors, Rows
from nn_class.descriptors.local_order import LocalOrderDescriptors
from nn_class.descriptors.registry import resolve_descriptors, restore_descriptors
from nn_class.descriptors.scale_free import ScaleFreeDescriptors
from nn_class.errors import StrPath, UserError
from nn_class.evaluation.input_range import InputRange
from nn_class.formats.names import (
    format_descriptor_difference,
    get_names_or_numbers,
    validate_renaming,
)
from nn_class.formats.sidecar import Sidecar, WarningCallback, find_sidecar
from nn_class.formats.weights import read_weights
from nn_class.geometry.frame import Frame
from nn_class.network import Network
from nn_class.parallel import SERIAL, Communicator
from nn_class.validation import as_sequence
lazy from nn_class.classifier import Classifier

type WeightsLike = StrPath | Classifier

WEIGHTS_PATH = Path(__file__).with_name("built_in_weights.dat")
DESCRIPTORS = LocalOrderDescriptors()
REFERENCE_WEIGHTS_PATH = Path(__file__).with_name("reference_weights.dat")
REFERENCE_DESCRIPTORS = ScaleFreeDescriptors()
CLASSES: tuple[str, ...] = ("BCC", "FCC", "HCP", "A15", "other")
CLASSES += ("cubic diamond", "hexagonal diamond", "simple cubic")
_RANGE_SAMPLE_SIZE = 2000  # rows per frame that are compared with the training range
_MAX_OUT_OF_RANGE_FRAMES = 5  # more than 1, since a run's first frame may be a perfect lattice


@dataclass(frozen=True, eq=False)
class Structures:
    """The classification of one frame. A row is an atom or, for molecular sets, a molecule.

    Attributes:
        structure: Predicted class from 1, or 0 for an unclassified atom, shape (atom_count,).
        probabilities: Class probabilities, shape (atom_count, class_count).
        classes: Class names.
        fractions: Fraction of the rows in each class, by class name.
        row_count: Number of classified rows.
        cluster: Cluster id from 1 by decreasing size, or 0 outside all clusters, shape
            (atom_count,). None unless clusters were requested.
        largest_cluster: Row count of the largest cluster by crystal class, or None likewise.
    """

    structure: Integers
    probabilities: Floats
    classes: tuple[str, ...]
    fractions: dict[str, float]
    row_count: int = 0
    cluster: Integers | None = None
    largest_cluster: dict[str, int] | None = None


@dataclass(frozen=True)
class StructureModel:
    """A network with the descriptor set and class names that it was trained with.

    Attributes:
        input_columns: Descriptor columns that are the network's inputs.
        weights_name: Name of a custom network in messages; None for a built-in network.
        has_recorded_descriptors: Whether a sidecar confirms that `descriptors` is the right set.
    """

    network: Network
    descriptors: Descriptors
    classes: tuple[str, ...]
    input_columns: slice | list[int]
    weights_name: StrPath | None = None
    has_recorded_descriptors: bool = True

    def classify_frame(self, frame: Frame) -> tuple[Structures, InputRange | None]:
        """Return the structures of `frame` and, for a custom network, the range of its inputs."""
        (probabilities, row_of_atom), input_range = self.compute_probabilities(frame)
        return self.make_structures(np.asarray(probabilities, float), row_of_atom), input_range

    def compute_probabilities(
        self, frame: Frame, comm: Communicator = SERIAL
    ) -> tuple[Rows, InputRange | None]:
        """Return row probabilities and input range for `frame`, which `comm`'s workers share."""
        samples: list[Floats] = []
        # float64 takes twice as long, but reproduces a custom network's outputs for a table.
        dtype = np.float32 if self.weights_name is None else np.float64

        def predict_block(values: Floats) -> Floats:
            inputs = values[:, self.input_columns]
            if self.weights_name is not None and len(inputs):
                samples.append(inputs[:: 1 + len(frame) // _RANGE_SAMPLE_SIZE].copy())
            return self.network.predict_proba(inputs, dtype)

        rows = self.descriptors.transform_rows(frame, predict_block, comm)
        samples = [sample for rank_samples in comm.allgather(samples) for sample in rank_samples]
        if not samples:
            return rows, None
        return rows, InputRange.from_inputs(self.network, np.concatenate(samples))

    def make_structures(self, probabilities: Floats, row_of_atom: Integers | None) -> Structures:
        """Expand `probabilities`, shape (row_count, class_count), to atoms by `row_of_atom`."""
        row_count, class_count = probabilities.shape
        predicted_classes = probabilities.argmax(axis=1)
        row_fractions = np.bincount(predicted_classes, minlength=class_count) / max(1, row_count)
        fractions = dict(zip(self.classes, row_fractions.tolist(), strict=True))
        if row_of_atom is not None:  # index -1 selects the appended row
            predicted_classes = np.append(predicted_classes, -1)[row_of_atom]
            probabilities = np.pad(probabilities, ((0, 1), (0, 0)))[row_of_atom]
        return Structures(predicted_classes + 1, probabilities, self.classes, fractions, row_count)


class InputRangeValidator[T]:
    """Checks frames against a network's training range.

    Unless the descriptors are recorded or `extrapolate` is set, results are buffered until one
    frame lies in the range, since the descriptor set may be the wrong one.
    """

    def __init__(self, model: StructureModel, extrapolate: bool, warn: WarningCallback) -> None:
        self._model, self._warn = model, warn
        self._input_names = np.array(model.descriptors.columns)[model.input_columns].tolist()
        self._is_accepted = extrapolate or model.has_recorded_descriptors
        self._pending_results: list[T] = []
        self._messages: list[str] = []
        self.frame_count = 0

    def add_result(self, result: T, input_range: InputRange | None) -> list[T]:
        """Add a frame's `result` and `input_range`, and return the results that are accepted."""
        self._pending_results.append(result)
        self.frame_count += 1
        if input_range is not None:
            self._is_accepted |= not input_range.is_out_of_range
            has_outliers = input_range.out_of_range_count > 0
            if has_outliers and (message := input_range.format_warning(self._input_names)):
                self._messages.append(f"In frame {self.frame_count}: {message}")
        if not self._is_accepted:
            return self.flush_results() if len(self._messages) == _MAX_OUT_OF_RANGE_FRAMES else []
        accepted_results, self._pending_results = self._pending_results, []
        return accepted_results

    def flush_results(self) -> list[T]:
        """Return the buffered results. Warn about out-of-range frames, or raise if all were."""
        if self._messages and not self._is_accepted:
            raise UserError(
                f"the network does not match these descriptors. {self._messages[0]}",
                "Use the descriptor settings and unit of length of the training table, or pass "
                "--extrapolate (extrapolate=True) to apply the network outside its training range.",
                self._model.weights_name,
            )
        if self._messages:
            summary = f"{len(self._messages)} of {self.frame_count} frames have descriptors"
            self._warn(f"{summary} outside the training range\n  {self._messages[0]}")
        return self._pending_results


def load_model(
    weights: WeightsLike | None,
    descriptors: Descriptors | StrPath | None,
    classes: Sequence[str] | None,
    warn: WarningCallback,
) -> StructureModel:
    """Return the model for a network.

    Args:
        weights: Weights file or fitted `Classifier`; None for the built-in network.
        descriptors: Descriptor set, its name, or the training table; by default the recorded set.
        classes: Output names; by default the recorded names, or numbers from 1.
        warn: Receives warnings about the sidecar.

    Raises:
        UserError: If the descriptors are unknown, or an argument contradicts the network.
    """
    descriptor_set, table_sidecar = None, Sidecar()
    if descriptors is not None:
        descriptor_set, table_sidecar = resolve_descriptors(descriptors)
    if weights is None:
        if classes is not None or descriptor_set not in (None, DESCRIPTORS):
            message = "the built-in network has fixed descriptors (local-order) and classes"
            raise UserError(message, "Omit these settings, or pass the weights trained with them.")
        return _load_built_in_model()
    if isinstance(weights, str | os.PathLike):
        network = read_weights(weights)
        sidecar = find_sidecar(weights, warn, network)
    elif isinstance(weights, Classifier):
        (network, sidecar), weights = weights._get_network_and_sidecar(), "the Classifier"
        if descriptor_set is None and sidecar.descriptors is None:
            descriptor_set = ScaleFreeDescriptors()  # the default of `describe`
    else:
        raise UserError(f"weights must be a path or a Classifier, got {weights!r:.60}")
    descriptor_set = _reconcile_descriptors(descriptor_set, sidecar, weights)
    columns = descriptor_set.columns
    input_columns: slice | list[int] = slice(None)
    if sidecar.inputs and sidecar.inputs != columns and {*sidecar.inputs} <= {*columns}:
        input_columns = list(map(columns.index, sidecar.inputs))
    elif network.n_inputs != len(columns):
        raise UserError(
            f"the network has {network.n_inputs} inputs, "
            f"but these settings give {len(columns)} descriptors ({descriptor_set.name})",
            "Pass the descriptors of the network's training table.",
            weights,
        )
    is_recorded = sidecar.descriptors is not None or _has_table_scaling(network, table_sidecar)
    class_names = _resolve_class_names(network, sidecar, classes, weights)
    return StructureModel(network, descriptor_set, class_names, input_columns, weights, is_recorded)


def _reconcile_descriptors(
    requested_set: Descriptors | None, sidecar: Sidecar, weights: StrPath
) -> Descriptors:
    if requested_set is None:
        if sidecar.descriptors is not None:
            return restore_descriptors(sidecar.descriptors, weights)
        hint = "Pass a set's name or the training table with --descriptors (descriptors=)."
        raise UserError("no sidecar records the network's descriptors", hint, weights)
    if difference := format_descriptor_difference(
        sidecar.descriptors, requested_set.get_settings()
    ):
        message = f"the network was trained on other descriptors: {difference}"
        raise UserError(message, "Omit the descriptor settings; the sidecar records them.", weights)
    return requested_set


def _resolve_class_names(
    network: Network, sidecar: Sidecar, classes: Sequence[str] | None, weights: StrPath
) -> tuple[str, ...]:
    if network.n_outputs < 2:
        raise UserError("the network has one output", "Train one output per class.", weights)
    names = sidecar.class_names if classes is None else tuple(map(str, as_sequence(classes)))
    if names and not len(names) == len(set(names)) == network.n_outputs:
        message = f"the network has {network.n_outputs} outputs for {len(set(names))} classes"
        raise UserError(f"{message} ({', '.join(names)})", "Name one class per output.", weights)
    validate_renaming(sidecar, names, weights)
    return get_names_or_numbers(names, network.n_outputs)


def _has_table_scaling(network: Network, table_sidecar: Sidecar) -> bool:
    """Return whether a quarter of the input scales are the table's 2 / (max - min), to 7 digits."""
    if table_sidecar.extremes is None or table_sidecar.extremes.shape[1] != network.n_inputs:
        return False
    scaled_ranges = np.ptp(table_sidecar.extremes, axis=0) * network.stretch[: network.n_inputs]
    return bool(np.isclose(scaled_ranges, 2, rtol=2e-6).sum() >= max(2, network.n_inputs / 4))


@cache
def _load_built_in_model() -> StructureModel:
    return StructureModel(read_weights(WEIGHTS_PATH), DESCRIPTORS, CLASSES, slice(None))


@cache
def load_reference_model() -> StructureModel:
    """Return an independent model for the built-in classes, which cross-checks biased runs."""
    network = read_weights(REFERENCE_WEIGHTS_PATH)
    return StructureModel(network, REFERENCE_DESCRIPTORS, CLASSES, slice(None))
