"""Tanaka and Tomiya's two networks, trained by Adam with a batch size of one.

Both are p = softmax(W^T u) with u = activation(F x), and have no biases. The convolutional one
applies F to 4 x 4 patches of 3 x 3 spins, with ReLU (their eq. 11). The fully connected one
applies F to the whole lattice, with a softmax over 80 nodes (their eq. 58).
"""

import math
from collections.abc import Iterator
from typing import override

import numpy as np
from scipy.linalg.blas import saxpy, sgemm
from scipy.special import ndtr, ndtri

from nn_class.activations import softmax
from nn_class.arrays import Floats, Integers
from nn_class.parallel import signals

CLASS_COUNT, FILTER_SIZE, LEARNING_RATE = 100, 3, 1e-4
_POSITION_COUNT = 4  # filter positions along each axis, at a stride of L / 4
_BLOCK_SIZE = 24  # steps between updates of the fully connected network's F
_FIRST_DECAY, _SECOND_DECAY, _EPSILON = 0.9, 0.999, 1e-8
_UNIT_MATRIX = np.ones((1, 1), np.float32)


def encode_inputs(signs: Integers, is_convolutional: bool) -> Integers:
    """Return x, (samples, features, positions), for `signs` of +-1, (samples, channels, L, L).

    There are 16 positions if `is_convolutional`, and otherwise one.
    """
    if not is_convolutional:
        return signs.reshape(len(signs), -1, 1)
    size = signs.shape[-1]
    origins = np.arange(_POSITION_COUNT) * size // _POSITION_COUNT
    indices = np.add.outer(np.arange(FILTER_SIZE), origins) % size
    patches = signs[:, :, indices[:, None, :, None], indices[None, :, None, :]]
    return np.ascontiguousarray(patches).reshape(len(signs), -1, _POSITION_COUNT**2)


class SpinNetwork:
    """A network for encoded `inputs`, with `node_count` filters or hidden nodes.

    `filters` is F, (nodes, features), and `weights` is W, (nodes * positions, CLASS_COUNT). Both
    start from a normal distribution of standard deviation 0.1, truncated at +-0.2.
    """

    def __init__(self, node_count: int, inputs: Integers, rng: np.random.Generator) -> None:
        _, feature_count, position_count = inputs.shape
        self.is_convolutional = position_count > 1
        self.filters, self.weights = (
            (0.1 * ndtri(rng.uniform(ndtr(-2), ndtr(2), shape))).astype(np.float32)
            for shape in ((node_count, feature_count), (node_count * position_count, CLASS_COUNT))
        )

    @property
    def filter_sums(self) -> Floats:
        """The sum of each CNN filter. If positive (case A), ordered spins deactivate the filter.

        Ordered Potts spins are +1 in channel 0 and -1 in the others, so that channel is subtracted.
        """
        sums: Floats = self.filters.reshape(len(self.filters), -1, FILTER_SIZE**2).sum(2)
        return sums.sum(1) - 2 * sums[:, 0] if sums.shape[1] > 1 else sums[:, 0]

    def forward(self, preactivations: Floats) -> tuple[Floats, Floats]:
        """Return the activations u and probabilities p for `preactivations`, the vector F x."""
        u = np.maximum(preactivations, 0) if self.is_convolutional else softmax(preactivations)
        return u, softmax(u.dot(self.weights))

    def backward(self, preactivations: Floats, label: int) -> tuple[Floats, Floats, Floats]:
        """Return the factors of the cross-entropy's gradients for one sample.

        Args:
            preactivations: F x, flattened to (nodes * positions,).
            label: The index of the true class.

        Returns:
            (a, u, d), such that the gradient is a @ x.T with respect to F, and u @ d for W.
        """
        u, grad_logits = self.forward(preactivations)
        grad_logits[label] -= 1
        grad_hidden = self.weights.dot(grad_logits)
        if self.is_convolutional:
            grad_hidden *= np.sign(u)
        else:
            grad_hidden -= grad_hidden.dot(u)
            grad_hidden *= u
        return grad_hidden.reshape(len(self.filters), -1), u[:, None], grad_logits[None]

    def train_on_samples(
        self, inputs: Integers, labels: Integers, sample_indices: Integers
    ) -> None:
        """Take one Adam step on each sample of `inputs` and `labels` at `sample_indices`."""
        filter_optimizer = (_Adam if self.is_convolutional else _DenseAdam)(self.filters)
        weight_optimizer = _Adam(self.weights)
        for start in range(0, len(sample_indices), _BLOCK_SIZE):
            signals.raise_if_interrupted()
            block = sample_indices[start : start + _BLOCK_SIZE]
            steps = filter_optimizer.iter_preactivations(inputs[block].astype(np.float32))
            for (preactivations, x), label in zip(steps, labels[block].tolist(), strict=True):
                grad_hidden, activations, grad_logits = self.backward(preactivations, label)
                filter_optimizer.apply_gradient(grad_hidden, x)
                weight_optimizer.apply_gradient(activations, grad_logits)


class _Adam:
    """Kingma and Ba's Adam, in place on a contiguous float32 matrix.

    Both moments are stored without their factor (1 - decay), which the step size includes instead.
    """

    def __init__(self, weights: Floats) -> None:
        self._weights, self._step_count = weights, 0
        self._momentum, self._variance, self._update = np.zeros((3, *weights.shape), np.float32)
        self._denominator = self._update

    def iter_preactivations(self, inputs: Floats) -> Iterator[tuple[Floats, Floats]]:
        """For each x of `inputs`, yield the current F x and the right factor of its gradient."""
        for x in inputs:
            yield self._weights.dot(x).ravel(), x.T

    def apply_gradient(self, left_factor: Floats, right_factor: Floats) -> None:
        """Take one step for the gradient `left_factor` @ `right_factor`."""
        _accumulate_product(self._momentum, _FIRST_DECAY, left_factor, right_factor)
        self._update_variance(left_factor, right_factor)
        self._step_count += 1
        correction = math.sqrt((1 - _SECOND_DECAY) / (1 - _SECOND_DECAY**self._step_count))
        rate = LEARNING_RATE * (1 - _FIRST_DECAY) / (1 - _FIRST_DECAY**self._step_count)
        np.sqrt(self._variance, out=self._denominator)
        self._denominator += _EPSILON / correction
        np.divide(self._momentum, self._denominator, out=self._update)
        update, weights = self._update.ravel(), self._weights.ravel()
        saxpy(update, weights, update.size, -rate / correction)  # type: ignore[call-arg, arg-type]

    def _update_variance(self, left_factor: Floats, right_factor: Floats) -> None:
        if len(right_factor) == 1:
            _accumulate_product(
                self._variance, _SECOND_DECAY, np.square(left_factor), np.square(right_factor)
            )
        else:
            self._variance *= _SECOND_DECAY
            self._variance += np.square(left_factor.dot(right_factor))


class _DenseAdam(_Adam):
    """Adam for an F whose inputs are single columns of +-1, with one update of F per block.

    The squared gradient is then constant along a row of F, so Adam is linear in the inputs. Within
    a block of n inputs X it acts on a reduced matrix: n columns hold F X, the next n hold the
    coefficient of each input in the change of F, and the last holds that of the previous momentum.
    """

    def __init__(self, weights: Floats) -> None:
        super().__init__(np.zeros((len(weights), 2 * _BLOCK_SIZE + 1), np.float32))
        self._full_weights, self._full_momentum = weights, np.zeros_like(weights)
        self._variance, self._denominator = np.zeros((2, len(weights), 1), np.float32)

    @override
    def iter_preactivations(self, inputs: Floats) -> Iterator[tuple[Floats, Floats]]:
        x, n = inputs[:, :, 0], len(inputs)
        right_factors = np.eye(n, 2 * _BLOCK_SIZE + 1, _BLOCK_SIZE, np.float32)
        right_factors[:, :n] = x @ x.T
        self._weights[:, :n], self._weights[:, n:] = self._full_weights @ x.T, 0
        self._momentum[:, :n], self._momentum[:, n:] = self._full_momentum @ x.T, 0
        self._momentum[:, -1] = 1
        for i in range(n):
            yield self._weights[:, i], right_factors[i : i + 1]
        columns = slice(_BLOCK_SIZE, _BLOCK_SIZE + n)
        self._full_weights += self._weights[:, -1:] * self._full_momentum
        _accumulate_product(self._full_weights, 1, self._weights[:, columns], x)
        _accumulate_product(self._full_momentum, _FIRST_DECAY**n, self._momentum[:, columns], x)

    @override
    def _update_variance(self, left_factor: Floats, right_factor: Floats) -> None:
        _accumulate_product(self._variance, _SECOND_DECAY, np.square(left_factor), _UNIT_MATRIX)


def _accumulate_product(
    target: Floats, decay: float, left_factor: Floats, right_factor: Floats
) -> None:
    """Set target = decay * target + left_factor @ right_factor in one pass."""
    a, b = right_factor.T, left_factor.T  # BLAS is column-major
    sgemm(1.0, a, b, decay, target.T, 0, 0, 1)  # type: ignore[call-arg, arg-type]
