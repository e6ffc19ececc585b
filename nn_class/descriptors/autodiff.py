"""Reverse-mode automatic differentiation of NumPy code, so that each formula is written once.

A `TracedArray` replaces an array, and records the vector-Jacobian product (VJP) of each operation
on a `Tape`. Only the operations that the descriptor sets use are supported.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from nn_class.arrays import Floats

type VectorJacobianProduct = Callable[[Floats], Floats]

# One VJP for each argument, in terms of the result r, its gradient g and the arguments a and b.
_UFUNC_VJPS: dict[np.ufunc, tuple[Callable[..., Any], ...]] = {
    np.add: (lambda g, r, a, b: g, lambda g, r, a, b: g),
    np.subtract: (lambda g, r, a, b: g, lambda g, r, a, b: -g),
    np.multiply: (lambda g, r, a, b: g * b, lambda g, r, a, b: g * a),
    np.divide: (lambda g, r, a, b: g / b, lambda g, r, a, b: -g * r / b),
    np.minimum: (lambda g, r, a, b: g * (a <= b), lambda g, r, a, b: g * (a > b)),
    np.maximum: (lambda g, r, a, b: g * (a >= b), lambda g, r, a, b: g * (a < b)),
    np.power: (lambda g, r, a, b: g * b * a ** (b - 1), lambda g, r, a, b: g * r * np.log(a)),
    np.absolute: (lambda g, r, a: g * np.sign(a),),
    np.square: (lambda g, r, a: 2 * g * a,),
    np.sqrt: (lambda g, r, a: g / np.where(r > 0, 2 * r, np.inf),),  # subgradient 0 at 0
}


class Tape:
    """The operations of one forward pass, in order of execution."""

    def __init__(self) -> None:
        self._nodes: list[list[tuple[int, VectorJacobianProduct]]] = []

    def record(self, value: Floats, *inputs: tuple[object, VectorJacobianProduct]) -> TracedArray:
        """Trace `value`, computed from `inputs`: (argument, VJP) pairs, constant unless traced."""
        self._nodes.append([(x.node, vjp) for x, vjp in inputs if isinstance(x, TracedArray)])
        return TracedArray(value, self, len(self._nodes) - 1)

    def backward(self, output: TracedArray, grad_output: Floats, *leaves: Any) -> list[Floats]:
        """Propagate `grad_output` from `output` to the `leaves` recorded first; clear the tape."""
        grads = {output.node: grad_output}
        nodes, self._nodes = self._nodes, []  # breaks the reference cycle through the VJPs
        for node in range(output.node, max(leaf.node for leaf in leaves), -1):
            if (grad := grads.pop(node, None)) is not None:
                for parent, vjp in nodes[node]:
                    grads[parent] = grads[parent] + vjp(grad) if parent in grads else vjp(grad)
        return [grads[x.node] if x.node in grads else np.zeros_like(x.value) for x in leaves]


class TracedArray(NDArrayOperatorsMixin):
    """An array on a tape. ``x *= y`` rebinds the whole array, and slices behave as copies."""

    def __init__(self, value: Floats, tape: Tape, node: int) -> None:
        self.value, self.tape, self.node = value, tape, node
        self.shape, self.ndim, self.dtype = value.shape, value.ndim, value.dtype

    def __len__(self) -> int:
        return len(self.value)

    def __array__(self, *_: object, **__: object) -> Floats:
        raise TypeError("a TracedArray cannot be converted to an ndarray or assigned to one")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if [type(target) for target in kwargs.get("out", ())] == [TracedArray]:
            (target,) = kwargs.pop("out")
            vars(target).update(vars(getattr(ufunc, method)(*inputs, **kwargs)))
            return target
        if method != "__call__" or kwargs:
            raise TypeError(f"{ufunc.__name__}.{method} cannot be traced with {[*kwargs]}")
        if ufunc is np.matmul:
            return _trace_matmul(self.tape, *inputs)
        values = list(map(get_value, inputs))
        result = ufunc(*values)
        if result.dtype == bool:
            return result
        if ufunc not in _UFUNC_VJPS:
            return NotImplemented

        def apply_vjp(index: int, grad: Floats) -> Floats:
            grad_input = _UFUNC_VJPS[ufunc][index](grad, result, *values)
            return _unbroadcast(grad_input, values[index].shape)

        return _record_operation(self.tape, result, inputs, apply_vjp)

    def __array_function__(self, function: Any, _: object, args: Any, kwargs: Any) -> Any:
        if function in _TRACED_FUNCTIONS:
            return _TRACED_FUNCTIONS[function](self.tape, *args, **kwargs)
        return self.clip(*args[1:], **kwargs) if function is np.clip else NotImplemented

    def __getitem__(self, index: Any) -> TracedArray:
        def apply_vjp(grad: Floats) -> Floats:
            grad_input = np.zeros_like(self.value)
            axis_indices = index if isinstance(index, tuple) else (index,)
            if any(isinstance(indexer, list | np.ndarray) for indexer in axis_indices):
                np.add.at(grad_input, index, grad)  # advanced indices may repeat
            else:
                grad_input[index] = grad
            return grad_input

        return self.tape.record(self.value[index], (self, apply_vjp))

    def reshape(self, *shape: int) -> TracedArray:
        """Reshape to `shape`."""
        return self.tape.record(self.value.reshape(*shape), (self, lambda g: g.reshape(self.shape)))

    def transpose(self, *axes: int) -> TracedArray:
        """Permute the dimensions to `axes`, or reverse them."""
        order = np.array(axes or range(self.ndim)[::-1]) % self.ndim
        result = self.value.transpose(*order)
        return self.tape.record(result, (self, lambda g: g.transpose(*order.argsort())))

    T = property(transpose)

    def sum(self, axis: int) -> TracedArray:
        """Sum over `axis`."""

        def apply_vjp(grad: Floats) -> Floats:
            return np.broadcast_to(np.expand_dims(grad, axis), self.shape)

        return self.tape.record(self.value.sum(axis), (self, apply_vjp))

    def mean(self, axis: int) -> Any:
        """Average over `axis`."""
        return self.sum(axis) / self.shape[axis]

    def clip(self, minimum: float, maximum: float | None = None) -> Any:
        """Limit the values to at least `minimum` and at most `maximum`."""
        result = np.maximum(self, minimum)
        return result if maximum is None else np.minimum(result, maximum)


def get_value(array: Any) -> Any:
    """Return the untraced value of `array`."""
    return array.value if isinstance(array, TracedArray) else array


def _record_operation(
    tape: Tape, result: Floats, inputs: Sequence[Any], vjp: Callable[[int, Floats], Floats]
) -> TracedArray:
    return tape.record(result, *((x, partial(vjp, index)) for index, x in enumerate(inputs)))


def _unbroadcast(grad: Floats, shape: tuple[int, ...]) -> Floats:
    if grad.shape == shape:
        return grad
    padded_shape = (1,) * (grad.ndim - len(shape)) + shape
    total: Floats = grad.sum(tuple(axis for axis, size in enumerate(padded_shape) if size == 1))
    return total.reshape(shape)


def _trace_matmul(tape: Tape, left: Any, right: Any) -> TracedArray:
    """Multiply by a matrix or a stack of matrices, `right`."""
    if left.ndim == 1:
        return _trace_matmul(tape, left[None], right)[..., 0, :]
    a, b = get_value(left), get_value(right)
    return tape.record(
        a @ b,
        (left, lambda grad: _unbroadcast(grad @ b.mT, a.shape)),
        (right, lambda grad: _unbroadcast(a.mT @ grad, b.shape)),
    )


def _trace_einsum(tape: Tape, subscripts: str, *operands: Any) -> TracedArray:
    """Require "->" in `subscripts`, and each letter in at least two terms."""
    input_terms, output_term = subscripts.split("->")
    terms, values = input_terms.split(","), list(map(get_value, operands))

    def apply_vjp(i: int, grad: Floats) -> Any:
        other_terms = ",".join([output_term, *terms[:i], *terms[i + 1 :]])
        return np.einsum(f"{other_terms}->{terms[i]}", grad, *values[:i], *values[i + 1 :])

    return _record_operation(tape, np.einsum(subscripts, *values), operands, apply_vjp)


def _trace_concatenate(tape: Tape, arrays: Sequence[Any], axis: int = 0) -> TracedArray:
    arrays = [_trace_stack(tape, x) if isinstance(x, list) else x for x in arrays]
    result = np.concatenate(list(map(get_value, arrays)), axis)
    stops = np.cumsum([array.shape[axis] for array in arrays])
    return _record_operation(tape, result, arrays, lambda i, grad: np.split(grad, stops, axis)[i])


def _trace_stack(tape: Tape, arrays: Sequence[Any], axis: int = 0) -> TracedArray:
    index = (slice(None),) * (axis % (arrays[0].ndim + 1)) + (None,)
    return _trace_concatenate(tape, [array[index] for array in arrays], axis)


_TRACED_FUNCTIONS: dict[Callable[..., Any], Callable[..., TracedArray]] = {
    np.einsum: _trace_einsum,
    np.concatenate: _trace_concatenate,
    np.stack: _trace_stack,
}
