"""The statistics that a report shows. Their memory use is independent of the row count."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nn_class.activations import Activation
from nn_class.arrays import Floats, Integers
from nn_class.evaluation.metrics import Metrics, evaluate_network, threshold_outputs
from nn_class.network import Network
from nn_class.validation import count_weights

_BIN_COUNT = 10
_WORST_ROW_COUNT = 20
# Limits on the cost of estimate_input_importance. Inputs beyond the step limit share steps.
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 200, 5000
_MAX_STEPS, _MAX_MULTIPLICATIONS = 200, 2e10


class RowPrediction(NamedTuple):
    """One table row with the network's outputs."""

    severity: float  # the loss, or the uncertainty if the row has no labels
    row_number: int  # 1-based
    inputs: Floats
    outputs: Floats
    labels: Floats | None


class SubsetStatistics(NamedTuple):
    """Statistics of either the labelled or the unlabelled rows."""

    metrics: Metrics
    calibration_bins: Floats  # (3, outputs, bins): row count, sum of outputs and sum of labels
    worst_rows: list[RowPrediction]  # by descending severity


@dataclass(frozen=True)
class ReportStatistics:
    """Statistics of consecutive table rows. Addition appends the rows of the right operand."""

    labelled: SubsetStatistics | None = None
    unlabelled: SubsetStatistics | None = None

    @property
    def subsets(self) -> list[SubsetStatistics]:
        return [subset for subset in (self.labelled, self.unlabelled) if subset is not None]

    @property
    def row_count(self) -> int:
        return sum(subset.metrics.row_count for subset in self.subsets)

    def __add__(self, other: ReportStatistics) -> ReportStatistics:
        labelled = _merge_subsets(self.labelled, other.labelled, self.row_count)
        unlabelled = _merge_subsets(self.unlabelled, other.unlabelled, self.row_count)
        return ReportStatistics(labelled, unlabelled)


def _merge_subsets(
    subset: SubsetStatistics | None, next_subset: SubsetStatistics | None, row_offset: int
) -> SubsetStatistics | None:
    if next_subset is None:
        return subset
    rows = [row._replace(row_number=row.row_number + row_offset) for row in next_subset.worst_rows]
    if subset is None:
        return next_subset._replace(worst_rows=rows)
    rows = sorted(subset.worst_rows + rows, key=lambda row: -row.severity)[:_WORST_ROW_COUNT]
    bins = subset.calibration_bins + next_subset.calibration_bins
    return SubsetStatistics(subset.metrics + next_subset.metrics, bins, rows)


def compute_report_statistics(network: Network, rows: Floats) -> ReportStatistics:
    """Evaluate a network on a chunk of a table.

    Args:
        network: With softmax outputs, all-zero labels mark an unlabelled row, as in the C++ tool.
        rows: The chunk, with shape (rows, inputs) or (rows, inputs + outputs).

    Returns:
        The statistics, with row numbers relative to the chunk.
    """
    inputs, labels = rows[:, : network.n_inputs], rows[:, network.n_inputs :]
    is_labelled = np.full(len(rows), labels.shape[1] > 0)
    if network.activation is Activation.SOFTMAX:
        is_labelled = labels @ np.ones(labels.shape[1]) > 0
    labelled = _evaluate_subset(network, inputs, labels, np.flatnonzero(is_labelled))
    unlabelled = _evaluate_subset(network, inputs, None, np.flatnonzero(~is_labelled))
    return ReportStatistics(labelled, unlabelled)


def _evaluate_subset(
    network: Network, inputs: Floats, labels: Floats | None, row_indices: Integers
) -> SubsetStatistics | None:
    if not len(row_indices):
        return None
    if len(row_indices) < len(inputs):
        inputs, labels = inputs[row_indices], None if labels is None else labels[row_indices]
    outputs, severities, _, metrics = evaluate_network(network, inputs, labels)
    bins = np.zeros((3, network.n_outputs, _BIN_COUNT))
    if labels is not None:
        bin_indices = np.minimum((outputs * _BIN_COUNT).astype(np.intp), _BIN_COUNT - 1)
        flat_indices = (bin_indices + _BIN_COUNT * np.arange(network.n_outputs)).ravel("F")
        for sums, weights in zip(bins, (None, outputs.ravel("F"), labels.ravel("F")), strict=True):
            sums[:] = np.bincount(flat_indices, weights, sums.size).reshape(sums.shape)
    elif network.activation is Activation.SOFTMAX:
        severities = 1 - outputs.max(axis=1)
    else:
        severities = np.minimum(outputs, 1 - outputs).max(axis=1)
    worst_count = min(_WORST_ROW_COUNT, len(severities))
    candidates = np.flatnonzero(severities >= np.partition(severities, -worst_count)[-worst_count])
    worst_rows = []
    for i in candidates[np.argsort(-severities[candidates], kind="stable")[:worst_count]]:
        arrays = inputs[i].copy(), outputs[i].copy(), None if labels is None else labels[i].copy()
        worst_rows.append(RowPrediction(float(severities[i]), int(row_indices[i]) + 1, *arrays))
    return SubsetStatistics(metrics, bins, worst_rows)


def estimate_input_importance(network: Network, sample: Floats) -> Floats:
    """Estimate the Shapley values of the inputs of `network` on `sample` (rows, inputs).

    The inputs of each row are replaced with those of another row, in a random order, and each
    decrease in probability is attributed to the replaced input. Redundant inputs therefore share
    their importance. The estimate requires no labels, and is independent of the inputs' units.

    Returns:
        Fractions of each class's probability, (outputs, inputs); NaN for a class not in `sample`.
    """
    step_count = min(network.n_inputs, _MAX_STEPS)
    row_count = int(_MAX_MULTIPLICATIONS / (step_count * count_weights(network.sizes)))
    row_count = min(max(row_count, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
    rng = np.random.default_rng(0)
    # Balance the classes, so that rare classes are represented.
    outputs = network.predict_proba(sample)
    is_softmax = network.activation is Activation.SOFTMAX
    predicted_classes = outputs.argmax(axis=1) if is_softmax else threshold_outputs(outputs)
    row_weights = 1 / np.bincount(predicted_classes)[predicted_classes]
    inputs = sample[rng.choice(len(sample), row_count, p=row_weights / row_weights.sum())]
    replacements = rng.permutation(inputs)
    outputs = network.predict_proba(inputs)
    rows, classes = np.nonzero(outputs > 0.5)
    old_outputs = outputs[rows, classes]
    class_totals = np.bincount(classes, old_outputs, network.n_outputs)
    norms = np.linalg.norm(network.layers[0][1:], axis=1) * network.stretch[: network.n_inputs]
    importance = np.zeros((network.n_outputs, network.n_inputs))
    for columns in np.array_split(rng.random(inputs.shape).argsort(axis=1), step_count, axis=1):
        indices = np.arange(row_count)[:, None], columns
        # Inputs in the same step are weighted by their effect on the first layer.
        effects = np.abs(norms[columns] * (replacements[indices] - inputs[indices]))
        effects += np.finfo(float).tiny
        inputs[indices] = replacements[indices]
        new_outputs = network.predict_proba(inputs)[rows, classes]
        fractions = (effects / effects.sum(axis=1, keepdims=True))[rows]
        decreases = fractions * (old_outputs - new_outputs)[:, None]
        np.add.at(importance, (classes[:, None], columns[rows]), decreases)
        old_outputs = new_outputs
    class_totals = np.where(class_totals > 0, class_totals, np.nan)
    return np.asarray(importance.clip(0) / class_totals[:, None])
