"""The cost and its gradient over blocks of rows: the inner loop of training.

Hidden units are tanh (see `parametrisation`), and the weights are one flat vector.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import batched, pairwise

import numpy as np
from numpy.lib.introspect import opt_func_info
from numpy.typing import DTypeLike
from threadpoolctl import threadpool_info

from nn_class.activations import Activation
from nn_class.arrays import Floats, allocate_aligned
from nn_class.parallel.partition import sum_fixed_point
from nn_class.validation import count_weights

# With AVX-512, OpenBLAS's small-matrix kernels avoid copying the operands. They apply up to a
# multiplication count and, if the right operand is transposed, up to an output size.
_SMALL_MATMUL_ARCHITECTURES = {"SkylakeX", "Cooperlake", "SapphireRapids"}
_SMALL_MATMUL_MAX_MULTIPLICATIONS, _SMALL_MATMUL_MAX_OUTPUT_SIZE = 1_000_000, 1200
_MAX_MATMUL_SPLITS = 8
_BATCH_VALUE_COUNT = 65_536  # size of the buffer in which block gradients are summed in one call
# Smaller weights and logits change no result, but give subnormal products, which are slow.
_MIN_ABS_WEIGHT, _MIN_LOGIT = 1e-9, -40.0
_FISHER_EPSILON = 1e-7  # keeps float32 probabilities strictly between 0 and 1
_ONE, _TWO = np.array(1, np.float32), np.array(2, np.float32)  # faster than Python scalars


def split_layers(weights: Floats, sizes: Sequence[int]) -> list[Floats]:
    """Return views (nodes, 1 + incoming nodes) of flat `weights` for layer `sizes`; bias first."""
    layers, start = [], 0
    for fan_in, fan_out in pairwise(sizes):
        layers.append(weights[start : start + (fan_in + 1) * fan_out].reshape(fan_out, fan_in + 1))
        start += layers[-1].size
    return layers


class CrossEntropyLoss:
    """The row-weighted cross-entropy and its derivatives, for arrays like `RowBlock.values`."""

    def __init__(
        self, sizes: Sequence[int], activation: Activation, dtype: DTypeLike = np.float32
    ) -> None:
        weight_count = count_weights(sizes)
        self._weights = allocate_aligned((weight_count,), dtype)
        self._layers = split_layers(self._weights, sizes)
        self._transposes = [np.empty_like(layer[:, 1:].T, order="C") for layer in self._layers[1:]]
        self._is_tanh_via_exp = dtype is np.float32 and _is_tanh_slow()
        self._get_kernel = lru_cache(3)(
            partial(_Kernel, self._layers, self._transposes, activation, self._is_tanh_via_exp)
        )
        batch_size = max(1, _BATCH_VALUE_COUNT // weight_count)
        self._batch_buffer = allocate_aligned((batch_size, weight_count + 1), dtype)

    def set_weights(self, weights: Floats) -> None:
        """Use the flat vector `weights` in all later calls."""
        self._weights[:] = np.where(np.abs(weights) < _MIN_ABS_WEIGHT, 0, weights)
        for transpose, layer in zip(self._transposes, self._layers[1:], strict=True):
            transpose[:] = layer[:, 1:].T
        if self._is_tanh_via_exp:
            self._weights[: -self._layers[-1].size] *= -2

    def sum_gradient_and_cost(self, blocks: Sequence[tuple[int, Floats]], scale: float) -> Floats:
        """Return the gradient and the cost of `blocks` as one vector, in units of 1 / `scale`."""
        total = np.zeros(self._batch_buffer.shape[1])
        for batch in batched(blocks, len(self._batch_buffer), strict=False):
            for index, (_, values) in enumerate(batch):
                self._batch_buffer[index] = self._get_kernel(values.shape[1]).backpropagate(values)
            total += sum_fixed_point(self._batch_buffer[: len(batch)], scale)
        return total

    def compute_cost_and_errors(self, values: Floats) -> tuple[float, Floats]:
        """Return the summed cost of `values`, and probabilities minus labels in a reused buffer."""
        kernel = self._get_kernel(values.shape[1])
        return kernel.run_forward(values), kernel.errors

    def compute_fisher_factors(self, values: Floats, signs: Floats) -> list[tuple[Floats, Floats]]:
        """Return each layer's inputs (1 + incoming nodes, rows) and errors (nodes, rows).

        Random `signs` (outputs, rows) give the output errors of `values` the covariance that
        labels drawn from the predicted probabilities would give.
        """
        return self._get_kernel(values.shape[1]).compute_fisher_factors(values, signs)


class _Kernel:
    """Backpropagation for blocks of `row_count` rows, with preallocated buffers and views."""

    def __init__(
        self,
        layers: list[Floats],
        transposes: list[Floats],
        activation: Activation,
        is_tanh_via_exp: bool,
        row_count: int,
    ) -> None:
        allocate = partial(allocate_aligned, dtype=layers[0].dtype)
        sizes = [layers[0].shape[1] - 1, *map(len, layers)]
        self._gradient_and_cost = allocate((count_weights(sizes) + 1,))
        gradients = split_layers(self._gradient_and_cost, sizes)
        self._is_softmax, self._label_start = activation is Activation.SOFTMAX, 1 + sizes[0]
        output_shape = (sizes[-1], row_count)
        # The bounds are arrays, since np.minimum and np.maximum are slow with a scalar operand.
        self._min_logits = np.full(output_shape, _MIN_LOGIT, layers[0].dtype)
        self._max_logits = -self._min_logits
        self._logits, self.errors, self._scratch = (allocate(output_shape) for _ in range(3))
        self._row_buffer, self._ones = allocate((row_count,)), np.ones(sizes[-1], layers[0].dtype)

        self._hidden_buffers = [allocate((1 + size, row_count)) for size in sizes[1:-1]]
        nodes = [*(buffer[1:] for buffer in self._hidden_buffers), self._logits]
        self._input_forward_operands = _split_matmul(layers[0], nodes[0])
        self._forward_steps: list[Callable[[], object]] = []
        tanh = _compute_tanh_via_exp if is_tanh_via_exp else np.tanh
        for index, buffer in enumerate(self._hidden_buffers):
            buffer[0] = 1  # multiplies the biases
            self._forward_steps.append(partial(tanh, nodes[index], nodes[index]))
            for matrix, out in _split_matmul(layers[index + 1], nodes[index + 1]):
                self._forward_steps.append(partial(np.matmul, matrix, buffer, out))

        self._backward_steps: list[Callable[[], object]] = []
        errors, scratch = self.errors, allocate((max(sizes[1:]), row_count))
        for index, buffer in reversed(list(enumerate(self._hidden_buffers))):
            activations, grad_activations = nodes[index], scratch[: sizes[index + 1]]
            for matrix, out in _split_matmul(errors, gradients[index + 1], is_transposed=True):
                self._backward_steps.append(partial(np.matmul, matrix, buffer.T, out))
            for matrix, out in _split_matmul(transposes[index], grad_activations):
                self._backward_steps.append(partial(np.matmul, matrix, errors, out))
            # The layer's errors, grad_activations * (1 - tanh^2), overwrite its activations.
            self._backward_steps += [
                partial(np.multiply, activations, activations, activations),
                partial(np.subtract, _ONE, activations, activations),
                partial(np.multiply, activations, grad_activations, activations),
            ]
            errors = activations
        self._input_backward_operands = _split_matmul(errors, gradients[0], is_transposed=True)

    def run_forward(self, values: Floats) -> float:
        """Store probabilities minus labels in `errors`, and return the summed cost."""
        for matrix, out in self._input_forward_operands:
            np.matmul(matrix, values[: self._label_start], out)
        for step in self._forward_steps:
            step()
        if self._is_softmax:
            return self._compute_softmax_cost(values[self._label_start : -1], values[-1])
        return self._compute_sigmoid_cost(values[self._label_start : -1], values[-1])

    def backpropagate(self, values: Floats) -> Floats:
        self._gradient_and_cost[-1] = self.run_forward(values)
        for step in self._backward_steps:
            step()
        for matrix, out in self._input_backward_operands:
            np.matmul(matrix, values[: self._label_start].T, out)
        return self._gradient_and_cost

    def compute_fisher_factors(self, values: Floats, signs: Floats) -> list[tuple[Floats, Floats]]:
        unweighted_values = values.copy()
        unweighted_values[-1] = 1
        self.run_forward(unweighted_values)
        labels = values[self._label_start : -1]
        outputs = np.clip(self.errors + labels, _FISHER_EPSILON, 1 - _FISHER_EPSILON)
        if self._is_softmax:  # the covariance of the errors is diag(p) - p p^T
            errors = np.sqrt(outputs) * signs
            errors -= outputs * errors.sum(axis=0)
        else:
            errors = np.sqrt(outputs * (1 - outputs)) * signs
        self.errors[:] = errors * np.sqrt(values[-1])
        layer_inputs = [values[: self._label_start], *map(np.copy, self._hidden_buffers)]
        for step in self._backward_steps:
            step()
        layer_errors = [*(buffer[1:] for buffer in self._hidden_buffers), self.errors]
        return list(zip(layer_inputs, layer_errors, strict=True))

    def _compute_softmax_cost(self, labels: Floats, row_weights: Floats) -> float:
        logits, errors, row_buffer = self._logits, self.errors, self._row_buffer
        np.maximum.reduce(logits, out=row_buffer)
        np.subtract(logits, row_buffer, logits)
        weighted_labels = np.multiply(labels, row_weights, self._scratch)
        true_logit_sum = np.vdot(logits, weighted_labels)
        np.maximum(logits, self._min_logits, out=logits)
        np.exp(logits, errors)
        normalisers = np.dot(self._ones, errors, row_buffer)
        np.multiply(errors, row_weights / normalisers, errors)
        np.subtract(errors, weighted_labels, errors)
        return float(np.dot(np.log(normalisers, row_buffer), row_weights) - true_logit_sum)

    def _compute_sigmoid_cost(self, labels: Floats, row_weights: Floats) -> float:
        """Use log(1 + exp(s a)) as the cost of a logit a with label y, where s = 1 - 2 y."""
        logits, errors, signs = self._logits, self.errors, self._scratch
        np.subtract(_ONE, labels, signs)
        np.subtract(signs, labels, signs)
        np.multiply(logits, signs, logits)
        np.minimum(logits, self._max_logits, out=errors)
        costs = np.subtract(logits, errors, logits) @ row_weights  # linear beyond the upper bound
        np.maximum(errors, self._min_logits, out=errors)
        np.exp(errors, errors)
        np.add(errors, _ONE, logits)
        np.divide(errors, logits, errors)
        costs += np.log(logits, logits) @ row_weights
        np.multiply(signs, row_weights, signs)
        np.multiply(errors, signs, errors)
        return float(costs @ self._ones)


def _compute_tanh_via_exp(values: Floats, out: Floats) -> None:
    """Store tanh(a) in `out`, given `values` = -2 a."""
    with np.errstate(over="ignore"):  # overflow to infinity gives the correct limit, -1
        np.exp(values, out)
    np.add(out, _ONE, out)
    np.divide(_TWO, out, out)
    np.subtract(out, _ONE, out)


@cache
def _is_tanh_slow() -> bool:
    """Detect NumPy's AVX2 tanh, which takes twice as long as exp on CPUs such as Zen 3."""
    targets = opt_func_info("^tanh$", "float32").get("tanh", {}).values()
    return any(target["current"].endswith(("AVX2", "X86_V3")) for target in targets)


def _split_matmul(a: Floats, out: Floats, is_transposed: bool = False) -> list[tuple[Floats, ...]]:
    """Split ``out = a @ b`` by rows into pairs (a, out) that fit the small-matrix kernels."""
    max_rows = _SMALL_MATMUL_MAX_MULTIPLICATIONS // (a.shape[1] * out.shape[1])
    if is_transposed:
        max_rows = min(max_rows, _SMALL_MATMUL_MAX_OUTPUT_SIZE // out.shape[1])
    step = max_rows // 4 * 4
    if max_rows >= len(out) or step * _MAX_MATMUL_SPLITS < len(out) or not _has_small_matmul():
        return [(a, out)]
    return [(a[i : i + step], out[i : i + step]) for i in range(0, len(out), step)]


@cache
def _has_small_matmul() -> bool:
    architectures = {library.get("architecture") for library in threadpool_info()}
    return bool(architectures & _SMALL_MATMUL_ARCHITECTURES)
