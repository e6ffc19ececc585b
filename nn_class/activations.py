"""Output activations and their cross-entropies, accurate for probabilities near zero."""

from enum import IntEnum

import numpy as np

from nn_class.arrays import Floats


class Activation(IntEnum):
    """The output activation, numbered as in input and weights files."""

    SIGMOID = 0
    SOFTMAX = 1

    def compute_probabilities(self, logits: Floats) -> Floats:
        """Return the probabilities for `logits`, both with shape (rows, outputs)."""
        return softmax(logits) if self is Activation.SOFTMAX else sigmoid(logits)

    def compute_cross_entropy(self, logits: Floats, labels: Floats) -> Floats:
        """Return the loss in nats, (rows,), for `logits` and 0/1 `labels`, both (rows, outputs)."""
        if self is Activation.SOFTMAX:  # -y log p
            shifted_logits = logits - logits.max(axis=1, keepdims=True)
            log_normaliser = np.log(np.exp(shifted_logits).sum(axis=1, keepdims=True))
            losses: Floats = labels * (log_normaliser - shifted_logits)
        else:  # -y log p - (1 - y) log(1 - p)
            losses = np.maximum(logits * (1 - 2 * labels), 0) + np.log1p(np.exp(-np.abs(logits)))
        return losses.sum(axis=1)


def sigmoid(logits: Floats) -> Floats:
    """Return 1 / (1 + exp(-`logits`)) elementwise."""
    with np.errstate(over="ignore"):  # overflow to infinity gives the correct limit, 0
        denominator: Floats = np.exp(-logits)
    denominator += 1
    return np.divide(1, denominator, out=denominator)


def softmax(logits: Floats, axis: int = -1) -> Floats:
    """Return exp(`logits`), normalised to sum to 1 along `axis`."""
    result: Floats = logits - logits.max(axis=axis, keepdims=True)
    np.exp(result, out=result)
    result /= result.sum(axis=axis, keepdims=True)
    return result
