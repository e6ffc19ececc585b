"""The trained network as a weights file stores it: inference and input gradients."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from nn_class.activations import Activation, sigmoid
from nn_class.arrays import Floats, allocate_aligned

_BLOCK_VALUE_COUNT = 32_768  # one layer's activations for one block of rows fit in the CPU cache
_MIN_ALIGNED_ROWS = 64  # smaller blocks do not amortise an aligned allocation
_MIN_BLAS_TRANSPOSE_INPUTS = 48  # from this input count, BLAS transposes faster than NumPy
_ONE = np.ones(())  # NumPy would convert a Python scalar at each call


@dataclass(frozen=True, eq=False)
class Network:
    """A feed-forward network with sigmoid hidden layers. Its arrays must not change after use.

    Attributes:
        layers: Weight matrices, each (1 + incoming nodes, nodes); row 0 holds the biases.
        translation, stretch: (inputs + outputs,). Inputs are scaled as (x - translation) * stretch,
            and the last layer's pre-activations a become the logits a / stretch + translation.
        activation: The function from logits to probabilities.
        iterations: The number of completed training iterations.
    """

    layers: tuple[Floats, ...]
    translation: Floats
    stretch: Floats
    activation: Activation
    iterations: int = 0

    @property
    def n_inputs(self) -> int:
        return len(self.layers[0]) - 1

    @property
    def n_outputs(self) -> int:
        return int(self.layers[-1].shape[1])

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The node count of each layer, from the inputs to the outputs."""
        return (self.n_inputs, *(layer.shape[1] for layer in self.layers))

    def scale_inputs(self, inputs: Floats) -> Floats:
        """Translate and stretch `inputs` (rows, inputs). Training rows map into [-2, 2]."""
        scaled_inputs: Floats = np.subtract(inputs, self.translation[: self.n_inputs], order="F")
        scaled_inputs *= self.stretch[: self.n_inputs]
        return scaled_inputs

    def compute_logits(self, inputs: Floats) -> Floats:
        """Return the logits (rows, outputs) for `inputs` (rows, inputs)."""
        logits = np.empty((len(inputs), self.n_outputs), order="F")
        for block, activations in self._iter_activations(inputs):
            logits[block] = activations[-1].T
        return logits

    def predict_proba(self, inputs: Floats, dtype: DTypeLike = np.float64) -> Floats:
        """Return probabilities (rows, outputs) for `inputs` (rows, inputs), computed in `dtype`."""
        outputs: Floats = np.empty((len(inputs), self.n_outputs), dtype)
        for block, activations in self._iter_activations(inputs, dtype=dtype):
            outputs[block] = self.activation.compute_probabilities(activations[-1].T)
        return outputs

    def compute_input_gradients(self, inputs: Floats) -> Floats:
        """Return d output / d input, (rows, outputs, inputs), at unscaled `inputs`."""
        gradients = np.empty((len(inputs), self.n_outputs, self.n_inputs))
        *hidden_matrices, output_matrix = (matrix[:, 1:] for matrix in self._matrices)
        for block, (*activations, logits) in self._iter_activations(inputs, self.n_outputs):
            jacobian = self._compute_output_jacobian(logits, output_matrix)
            for matrix, nodes in zip(hidden_matrices[::-1], activations[::-1], strict=True):
                jacobian *= nodes * (nodes - 1)  # the matrix is negated
                jacobian = matrix.T @ jacobian
            gradients[block] = jacobian.transpose(2, 0, 1)
        return gradients

    def compute_logits_with_backward(
        self, inputs: Floats
    ) -> tuple[Floats, Callable[[Floats], Floats]]:
        """Return the logits of `inputs`, and a function that backpropagates a logit gradient."""
        logits = np.empty((len(inputs), self.n_outputs), order="F")
        block_derivatives = []
        for block, (*activations, block_logits) in self._iter_activations(inputs):
            logits[block] = block_logits.T
            block_derivatives.append((block, [nodes * (nodes - 1) for nodes in activations]))

        def backpropagate(grad_logits: Floats) -> Floats:
            grad_inputs = np.empty(inputs.shape, order="F")
            *matrices, output_matrix = (matrix[:, 1:].T for matrix in self._matrices)
            for block, derivatives in block_derivatives:
                gradient = output_matrix @ grad_logits[block].T
                for matrix, derivative in zip(matrices[::-1], derivatives[::-1], strict=True):
                    gradient = matrix @ (gradient * derivative)
                grad_inputs[block] = gradient.T
            return grad_inputs

        return logits, backpropagate

    def round_to_file_precision(self) -> Self:
        """Return a copy with every value rounded as in a weights file."""
        arrays = (*self.layers, self.translation, self.stretch)
        *layers, translation, stretch = map(round_to_file_precision, arrays)
        return replace(self, layers=tuple(layers), translation=translation, stretch=stretch)

    @cached_property
    def _matrices(self) -> list[Floats]:
        """The layers as (nodes, 1 + incoming nodes), with hidden layers negated for exp.

        All scaling is folded in, except the input translation, which would lose precision.
        """
        matrices = [np.array(layer.T, np.float64, order="C") for layer in self.layers]
        matrices[0][:, 1:] *= self.stretch[: self.n_inputs]
        matrices[-1] /= self.stretch[self.n_inputs :, None]
        matrices[-1][:, 0] += self.translation[self.n_inputs :]
        return [*(-matrix for matrix in matrices[:-1]), matrices[-1]]

    def _iter_activations(
        self, inputs: Floats, values_per_node: int = 1, dtype: DTypeLike = np.float64
    ) -> Iterator[tuple[slice, list[Floats]]]:
        """Yield each block's hidden activations and logits, as reused (nodes, rows) buffers."""
        sizes, matrices = self.sizes, self._matrices
        block_size = _BLOCK_VALUE_COUNT // (max(sizes) * values_per_node)
        block_size = max(_MIN_ALIGNED_ROWS, block_size // 8 * 8)  # whole cache lines of float64
        translation, unity = self.translation[: sizes[0], None], _ONE
        if dtype is not np.float64:
            translation, unity, *matrices = (
                array.astype(dtype) for array in (translation, unity, *matrices)
            )
            block_size *= 3  # float32 needs half the memory, and larger blocks need fewer calls
        for start in range(0, len(inputs), block_size):
            block = slice(start, start + block_size)
            rows = inputs[block]
            if start == 0 or len(rows) < block_size:
                buffers = _allocate_layer_buffers(sizes, len(rows), dtype)
                if sizes[0] >= _MIN_BLAS_TRANSPOSE_INPUTS and not inputs.flags.f_contiguous:
                    buffers[0] = np.ones(buffers[0].shape, dtype, order="F")
                centred_inputs, *activations = (buffer[1:] for buffer in buffers)
            np.subtract(rows.T, translation, centred_inputs)
            with np.errstate(over="ignore"):  # overflow to infinity gives the correct limit, 0
                for matrix, layer_input, nodes in zip(matrices, buffers, activations, strict=False):
                    np.matmul(matrix, layer_input, nodes)
                    if nodes is not activations[-1]:
                        np.exp(nodes, nodes)
                        np.add(nodes, unity, nodes)
                        np.divide(unity, nodes, nodes)
            yield block, activations

    def _compute_output_jacobian(self, logits: Floats, weights: Floats) -> Floats:
        """Return d output / d node, (outputs, nodes, rows), for the last layer's `weights`."""
        outputs = self.activation.compute_probabilities(logits.T).T
        if self.activation is Activation.SIGMOID:
            return (outputs * sigmoid(-logits))[:, None] * weights[:, :, None]
        # p_k (w_k - sum_j p_j w_j), with w relative to the predicted class to avoid cancellation.
        other_outputs = outputs.copy()
        predicted_class = outputs.argmax(axis=0)
        other_outputs[predicted_class, np.arange(len(predicted_class))] = 0
        reference_weights = weights.T[:, predicted_class]
        jacobian: Floats = weights[:, :, None] - reference_weights
        jacobian -= weights.T @ other_outputs - reference_weights * other_outputs.sum(axis=0)
        jacobian *= outputs[:, None]
        return jacobian


def _allocate_layer_buffers(sizes: Sequence[int], row_count: int, dtype: DTypeLike) -> list[Floats]:
    """Allocate (1 + nodes, row_count) for each layer. Row 0 holds ones, for the biases."""
    allocate = allocate_aligned if row_count >= _MIN_ALIGNED_ROWS else np.empty
    storage = allocate((sum(sizes) + len(sizes), row_count), dtype)
    buffers, start = [], 0
    for size in sizes:
        storage[start] = 1
        buffers.append(storage[start : start + size + 1])
        start += size + 1
    return buffers


def round_to_file_precision(values: Floats) -> Floats:
    """Round `values` to the seven significant digits of ``%e``."""
    return np.reshape([float(f"{value:e}") for value in values.ravel().tolist()], values.shape)
