"""Classification metrics at the decision threshold 0.5, which itself counts as negative.

All `outputs` (probabilities) and `labels` (0 or 1) have shape (rows, outputs).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nn_class.arrays import Booleans, Floats, Integers
from nn_class.evaluation.input_range import InputRange
from nn_class.network import Network


def find_misclassified_rows(outputs: Floats, labels: Floats) -> Booleans:
    """Return a mask (rows,) of the rows whose thresholded `outputs` differ from their `labels`."""
    return np.asarray(((outputs > 0.5) != (labels > 0.5)).any(axis=1))


def threshold_outputs(outputs: Floats) -> Integers:
    """Return each row's only index with `outputs` > 0.5, or the output count if not unique."""
    size = outputs.shape[1]
    positive_counts, index_sums = np.array([np.ones(size), np.arange(size)]) @ (outputs > 0.5).T
    return np.asarray(np.where(positive_counts == 1, index_sums, size), np.intp)


def compute_confusion_matrix(outputs: Floats, labels: Floats) -> Integers:
    """Count rows by the class of `labels` and of `outputs`, with shape (outputs + 1, outputs + 1).

    The last column counts undecided rows, and the last row those without exactly one label.
    """
    size = outputs.shape[1] + 1
    flat_indices = threshold_outputs(labels) * size + threshold_outputs(outputs)
    return np.bincount(flat_indices, minlength=size * size).reshape(size, size)


def format_percentage(value: float, total: float) -> str:
    """Format `value` / `total` as a percentage, or as "-" if `total` is 0."""
    return f"{value / total:.1%}" if total else "-"


@dataclass(frozen=True)
class Metrics:
    """Sums over rows, additive across chunks. Sums that require labels are 0 without them."""

    row_count: int
    error_count: int
    loss_sum: float  # cross-entropy in nats
    confusion: Integers  # see compute_confusion_matrix
    true_positives: Integers  # (outputs,), as are the next two arrays
    predicted_positives: Integers
    actual_positives: Integers
    input_range: InputRange

    def __add__(self, other: Metrics) -> Metrics:
        return Metrics(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    @property
    def accuracy(self) -> float:
        return 1 - self.error_count / self.row_count

    def count_predictions(self, class_names: Sequence[str]) -> list[tuple[str, int]]:
        """Return (name, predicted row count) for `class_names`, then for the undecided rows."""
        counts = self.confusion.sum(axis=0).tolist()
        return list(zip([*class_names, "undecided"], counts, strict=True))

    def format_class_scores(self, class_names: Sequence[str]) -> list[tuple[str, str, str]]:
        """Return (name, precision, recall) for `class_names`, then for rows without one class."""
        precisions = map(
            format_percentage, self.true_positives, self.predicted_positives, strict=True
        )
        recalls = map(format_percentage, self.true_positives, self.actual_positives, strict=True)
        scores = list(zip(class_names, precisions, recalls, strict=True))
        return [*scores, ("none or several", "", "")] if self.confusion[-1].any() else scores

    def format_range_warning(self, input_names: Sequence[str]) -> str | None:
        """Return `InputRange.format_warning` for `input_names` and the error rate of these rows."""
        return self.input_range.format_warning(input_names, 2 * self.error_count > self.row_count)


def evaluate_network(
    network: Network, inputs: Floats, labels: Floats | None
) -> tuple[Floats, Floats, Booleans, Metrics]:
    """Apply a network to rows, and compare its outputs with their labels.

    Args:
        network: The network to evaluate.
        inputs: Unscaled inputs, with shape (rows, inputs).
        labels: Values 0 or 1 with shape (rows, outputs), or None for unlabelled rows.

    Returns:
        The outputs, the losses (rows,), the mask of misclassified rows (rows,), and the metrics.
    """
    logits = network.compute_logits(inputs)
    outputs = network.activation.compute_probabilities(logits)
    error_mask = np.zeros(len(inputs), bool)
    losses: Floats = np.zeros(len(inputs))
    if labels is None:
        labels = np.zeros_like(outputs)
    else:
        labels = np.asfortranarray(labels)
        error_mask = find_misclassified_rows(outputs, labels)
        losses = network.activation.compute_cross_entropy(logits, labels)
    is_predicted, is_actual = outputs > 0.5, labels > 0.5
    metrics = Metrics(
        len(inputs),
        int(error_mask.sum()),
        float(losses.sum()),
        compute_confusion_matrix(outputs, labels),
        (is_predicted & is_actual).sum(axis=0),
        is_predicted.sum(axis=0),
        is_actual.sum(axis=0),
        InputRange.from_inputs(network, inputs),
    )
    return outputs, losses, error_mask, metrics
