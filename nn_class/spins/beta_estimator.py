"""The default method's network, which estimates beta from a configuration.

    configuration -> one filter over all 2 x 2 patches -> sum over the lattice = the score S
    p(class k | configuration) = softmax_k(beta_k S + b_k)

The filter is any function of which spins in a patch are equal, so it assumes no Hamiltonian and
no order parameter. For Boltzmann samples the optimal S is minus the energy, a sufficient statistic
for beta. S depends only on the counts of the 15 equality patterns, which are computed once.
"""

from itertools import combinations, product

import numpy as np

from nn_class.activations import softmax
from nn_class.arrays import Floats, Integers

_BLOCK_SITE_COUNT = 1 << 17
_MAX_CLASS_COUNT, _MAX_NEWTON_STEP_COUNT = 24, 40
_RIDGE = 1e-7  # keeps the filter finite if the classes are separable


def _encode_patches(spins: Integers) -> Integers:
    """Return a 6-bit code for each patch of (samples, L, L), with a bit set for each equal pair."""
    right_spins = np.roll(spins, -1, 2)
    corners = spins, right_spins, np.roll(spins, -1, 1), np.roll(right_spins, -1, 1)
    codes = np.zeros(spins.shape, np.uint8)
    for corner, other_corner in combinations(corners, 2):
        codes += codes
        codes += (corner == other_corner).view(np.uint8)
    return codes


# The 15 of the 64 codes that four spins can produce.
_PATTERNS = np.unique(_encode_patches(np.reshape(list(product(range(4), repeat=4)), (-1, 2, 2))))


def count_patterns(spins: Integers) -> Floats:
    """Return the counts of the equality patterns, (samples, 15), in `spins`, (samples, L, L)."""
    counts = np.empty((len(spins), len(_PATTERNS)))
    block_size = max(_BLOCK_SITE_COUNT // spins[0].size, 1)
    for start in range(0, len(spins), block_size):
        codes = _encode_patches(spins[start : start + block_size])
        bin_indices = codes + 64 * np.arange(len(codes))[:, None, None]
        histogram = np.bincount(bin_indices.ravel(), minlength=64 * len(codes))
        counts[start : start + block_size] = histogram.reshape(-1, 64)[:, _PATTERNS]
    return counts


class BetaEstimatorLoss:
    """The convex loss for `inputs` (samples, n), `labels` (samples,) and `beta` (classes,)."""

    def __init__(self, inputs: Floats, labels: Integers, beta: Floats) -> None:
        self._inputs, self._beta = inputs, beta
        self._label_indices = labels, np.arange(len(inputs))

    def _compute_probabilities(self, parameters: Floats) -> Floats:
        weights, biases = np.split(parameters, [self._inputs.shape[1]])
        return softmax(np.outer(self._beta, self._inputs @ weights) + biases[:, None], axis=0)

    def compute_value(self, parameters: Floats) -> float:
        """Return the loss at `parameters`: n filter weights, then a bias for each class."""
        likelihoods = self._compute_probabilities(parameters)[self._label_indices].clip(1e-300)
        return float(_RIDGE / 2 * parameters @ parameters - np.log(likelihoods).mean())

    def compute_derivatives(self, parameters: Floats) -> tuple[Floats, Floats]:
        """Return the gradient and the Hessian of the loss at `parameters`."""
        inputs, probabilities = self._inputs, self._compute_probabilities(parameters)
        deviations = self._beta[:, None] - self._beta @ probabilities
        weight_block = (inputs.T * (probabilities * deviations**2).sum(0)) @ inputs
        cross_block = (probabilities * deviations) @ inputs
        bias_block = np.diag(probabilities.sum(1)) - probabilities @ probabilities.T
        hessian = np.block([[weight_block, cross_block.T], [cross_block, bias_block]]) / len(inputs)
        probabilities[self._label_indices] -= 1
        gradient = np.append(self._beta @ probabilities @ inputs, probabilities.sum(1))
        gradient /= len(inputs)
        return gradient + _RIDGE * parameters, hessian + _RIDGE * np.eye(len(parameters))


def train_filter(counts: Floats, beta: Floats) -> Floats:
    """Fit the filter by Newton's method.

    Args:
        counts: Pattern counts, (samples, 15).
        beta: Inverse temperatures, (samples,).

    Returns:
        Weights (15,) of arbitrary scale, such that ``counts @ weights`` increases with beta.
    """
    unique_beta, ranks = np.unique(beta, return_inverse=True)
    labels = ranks * min(_MAX_CLASS_COUNT, len(unique_beta)) // len(unique_beta)
    centred_counts = counts - counts.mean(0)
    variances, directions = np.linalg.eigh(centred_counts.T @ centred_counts / len(counts))
    has_variance = variances > 1e-9 * max(variances[-1], 1)
    if not has_variance.any() or len(unique_beta) == 1:
        return np.zeros(len(_PATTERNS))
    whitening = directions[:, has_variance] / np.sqrt(variances[has_variance])
    class_beta = np.bincount(labels, (beta - beta.mean()) / beta.std()) / np.bincount(labels)
    loss = BetaEstimatorLoss(centred_counts @ whitening, labels, class_beta)

    parameters = np.zeros(whitening.shape[1] + len(class_beta))
    loss_value = loss.compute_value(parameters)
    for _ in range(_MAX_NEWTON_STEP_COUNT):
        gradient, hessian = loss.compute_derivatives(parameters)
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < 1e-5:
            break
        while (trial_value := loss.compute_value(parameters - step)) > loss_value:
            step /= 2
        parameters, loss_value = parameters - step, trial_value
    whitened_weights: Floats = parameters[: whitening.shape[1]]
    return np.asarray(whitening @ whitened_weights)
