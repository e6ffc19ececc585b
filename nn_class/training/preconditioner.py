"""A change of variables that makes the curvature of the cost nearly isotropic.

A layer's curvature is approximated by the Kronecker product of the covariances of its errors and
its inputs (K-FAC; Martens and Grosse, ICML 2015). The eigenvalues are also measured directly in
that product's eigenbasis (EKFAC; George and others, NeurIPS 2018).
"""

from collections.abc import Sequence

import numpy as np

from nn_class.arrays import Floats
from nn_class.training.backpropagation import split_layers

_MAX_EIGH_SIZE = 520  # the eigenvectors of a wider layer do not amortise their cost
_EKFAC_WEIGHT = 0.7  # the EKFAC eigenvalues have less bias than those of K-FAC, but more noise
_MIN_EIGENVALUE_RATIO = 1e-7  # the resolution of float32

# Variables z change a layer's weights by error_axes @ (z * scales) @ input_axes.T.
type _LayerTransform = tuple[Floats | None, Floats, Floats | None]  # None is the identity


class Preconditioner:
    """A linear map P from the optimizer's variables to weight updates.

    `factors` are from `CrossEntropyLoss.compute_fisher_factors`, for row weights that sum to 1.
    `damping` is added to each weight's curvature; it is positive, and equal for a layer's nodes.
    """

    def __init__(
        self, factors: Sequence[tuple[Floats, Floats]], damping: Floats, sizes: Sequence[int]
    ) -> None:
        self._sizes = sizes
        self._transforms = [
            _compute_layer_transform(inputs, errors, layer[0])
            for (inputs, errors), layer in zip(factors, split_layers(damping, sizes), strict=True)
        ]

    def compute_update(self, variables: Floats) -> Floats:
        """Return P @ `variables`."""
        results, layers = [], split_layers(variables.astype(np.float32), self._sizes)
        for (error_axes, scales, input_axes), layer in zip(self._transforms, layers, strict=True):
            layer = layer * scales if error_axes is None else error_axes @ (layer * scales)
            results.append((layer if input_axes is None else layer @ input_axes.T).ravel())
        return np.concatenate(results, dtype=np.float64)

    def transform_gradient(self, gradient: Floats) -> Floats:
        """Return P.T @ `gradient`, the gradient with respect to the variables."""
        results, layers = [], split_layers(gradient.astype(np.float32), self._sizes)
        for (error_axes, scales, input_axes), layer in zip(self._transforms, layers, strict=True):
            layer = layer if error_axes is None else error_axes.T @ layer
            results.append(((layer if input_axes is None else layer @ input_axes) * scales).ravel())
        return np.concatenate(results, dtype=np.float64)


def _compute_layer_transform(inputs: Floats, errors: Floats, damping: Floats) -> _LayerTransform:
    # After this scaling the damping is the identity, so it adds 1 to the curvature in any basis.
    input_scales = (damping**-0.5).astype(np.float32)[:, None]
    inputs = inputs * input_scales
    squared_norms = np.einsum("ij,ij->j", errors, errors) + np.float32(1e-20)  # avoids 0 / 0
    error_variances, error_axes = _decompose_gram_matrix(errors)
    weighted_inputs = inputs * np.sqrt(squared_norms / squared_norms.sum())
    input_variances, input_axes = _decompose_gram_matrix(weighted_inputs)
    errors = errors if error_axes is None else error_axes.T @ errors
    inputs = inputs if input_axes is None else input_axes.T @ inputs
    curvature = (1 - _EKFAC_WEIGHT) * np.outer(error_variances, input_variances)
    curvature += _EKFAC_WEIGHT * (np.square(errors) @ np.square(inputs).T)
    scales = 1 / np.sqrt(curvature + 1)
    if input_axes is None:
        return error_axes, scales * input_scales.T, None
    return error_axes, scales, input_axes * input_scales


def _decompose_gram_matrix(columns: Floats) -> tuple[Floats, Floats | None]:
    """Return the eigenpairs of ``columns @ columns.T``, or only its diagonal if it is large."""
    if len(columns) > _MAX_EIGH_SIZE:
        return np.einsum("ij,ij->i", columns, columns), None
    variances, axes = np.linalg.eigh(columns @ columns.T)
    return np.maximum(variances, _MIN_EIGENVALUE_RATIO * variances[-1]), axes
