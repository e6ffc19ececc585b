"""Real spherical harmonics of bonds, normalised so that sum_m Y_lm(u) Y_lm(v) = P_l(u . v).

Steinhardt's Q_l is then the norm of the mean Y_lm over the bonds
(Steinhardt, Nelson and Ronchetti, Phys. Rev. B 28, 784 (1983)).
"""

import math
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, legendre
from numpy.typing import DTypeLike

from nn_class.arrays import Floats
from nn_class.descriptors.autodiff import TracedArray, get_value

GRADIENT_BLOCK_SIZE = 512  # atoms; keeps the temporaries of backward passes in the CPU cache


class Harmonics:
    """The 2l + 1 components of each degree l, concatenated in the order of `degrees`.

    Attributes:
        degree_slices: The components of each degree.
        membership: (degrees, components), 1 where a component belongs to a degree.
    """

    def __init__(self, degrees: Sequence[int], dtype: DTypeLike) -> None:
        self._degrees, self._order_count = tuple(degrees), max(degrees) + 1
        sizes = 2 * np.array(degrees) + 1
        starts = np.cumsum(sizes) - sizes
        self.degree_slices = list(map(slice, starts, starts + sizes, strict=True))
        self.membership = np.eye(len(degrees), dtype=dtype).repeat(sizes, axis=1)
        # For each order m and each degree l >= m: the index of Y_l0, and the Chebyshev series.
        self._zonal_indices = [(starts + degrees)[sizes > 2 * m] for m in range(self._order_count)]
        self._float64_series = [
            [_compute_polar_series(d, m, self._order_count - m) for d in degrees if d >= m]
            for m in range(self._order_count)
        ]
        self._series = [np.array(series, dtype) for series in self._float64_series]

    def compute_sums(self, directions: Floats, weights: Floats) -> Floats:
        """Compute sum_j w_j Y_lm(u_j) for each atom, (components, atoms).

        Args:
            directions: Unit vectors u, (3, bonds, atoms). They may be traced.
            weights: w, (bonds, atoms).
        """
        if isinstance(directions, TracedArray):
            return get_harmonics(self._degrees, directions.dtype)._trace_sums(directions, weights)
        x, y, z = directions
        polynomials = self._evaluate_chebyshev(z, weights).reshape(self._order_count, -1)
        sums = np.empty((self.membership.shape[1], z.shape[1]), z.dtype)
        cosine, sine = np.ones_like(x), np.zeros_like(x)  # real and imaginary part of (x + iy)^m
        for m, series in enumerate(self._series):
            polar_terms = (series @ polynomials[: series.shape[1]]).reshape(len(series), *z.shape)
            sums[self._zonal_indices[m] + m] = np.einsum("lja,ja->la", polar_terms, cosine)
            if m:
                sums[self._zonal_indices[m] - m] = np.einsum("lja,ja->la", polar_terms, sine)
            cosine, sine = cosine * x - sine * y, cosine * y + sine * x
        return sums

    def compute_products(self, a: Floats, b: Floats) -> Floats:
        """Return sum_m a_lm b_lm, (degrees, atoms), for `a` and `b` (components, atoms)."""
        products: Floats = self.membership @ (a * b)
        return products

    def differentiate_sums(self, directions: Floats, grad_sums: Floats) -> tuple[Floats, Floats]:
        """Return f(u) = sum_lm g_lm Y_lm(u), (bonds, atoms), and its gradient on the unit sphere.

        `directions` u and the gradient are (3, bonds, atoms); `grad_sums` g is (components, atoms).
        On the sphere, f is the real part of sum_m C_m(z) (x + iy)^m, with polynomials C_m.
        """
        (x, y, z), order_count = directions, self._order_count
        polynomials = self._evaluate_chebyshev(z, 1)
        powers = np.empty((order_count, 2, *z.shape), z.dtype)  # (x + iy)^m, real and imaginary
        powers[0, 0], powers[0, 1], signed_y = 1, 0, np.array([-y, y])
        factors = np.empty((order_count, 2, 2, *z.shape), z.dtype)  # C_m and dC_m/dz, as `powers`
        for m, matrix in enumerate(self._backward_matrices):
            if m:
                np.multiply(powers[m - 1], x, out=powers[m])
                powers[m] += powers[m - 1, ::-1] * signed_y
            series = (matrix @ grad_sums).reshape(2, 2, order_count - m, -1)
            np.einsum("dpka,kja->dpja", series, polynomials[: order_count - m], out=factors[m])
        values, grad_z = np.einsum("mdpja,mpja->dja", factors, powers)
        power_derivatives = powers[:-1]
        power_derivatives *= np.arange(1, order_count, dtype=z.dtype)[:, None, None, None]
        grad_x = np.einsum("mpja,mpja->ja", factors[1:, 0], power_derivatives)
        cross_terms = np.einsum("mpja,mpja->pja", factors[1:, 0], power_derivatives[:, ::-1])
        gradient = np.array([grad_x, cross_terms[1] - cross_terms[0], grad_z])
        gradient -= directions * np.einsum("xja,xja->ja", directions, gradient)
        return values, gradient

    @cached_property
    def _backward_matrices(self) -> list[Floats]:
        """For each m, the matrix from `grad_sums` to the Chebyshev series of C_m and dC_m/dz."""
        matrices = []
        for m, zonal_indices in enumerate(self._zonal_indices):
            matrix = np.zeros((2, 2, self._order_count - m, self.membership.shape[1]))
            for index, series in zip(zonal_indices, self._float64_series[m], strict=True):
                derivative = np.append(chebyshev.chebder(series), 0)[: len(series)]
                matrix[:, 0, :, index + m] = series, derivative
                if m:
                    matrix[:, 1, :, index - m] = series, derivative
            matrices.append(matrix.reshape(-1, matrix.shape[-1]).astype(self.membership.dtype))
        return matrices

    def _evaluate_chebyshev(self, z: Floats, scale: Floats | float) -> Floats:
        """Return scale * T_k(z) for k from 0 to the maximum degree."""
        polynomials = np.empty((self._order_count, *z.shape), z.dtype)
        polynomials[0], twice_z = scale, 2 * z
        np.multiply(scale, z, out=polynomials[1])
        for k in range(2, self._order_count):
            np.multiply(twice_z, polynomials[k - 1], out=polynomials[k])
            polynomials[k] -= polynomials[k - 2]
        return polynomials

    def _trace_sums(self, directions: TracedArray, weights: Floats) -> Any:
        u, w = directions.value, get_value(weights)
        blocks = make_block_slices(u.shape[2], GRADIENT_BLOCK_SIZE)

        def apply_vjp(grad_sums: Floats) -> Floats:
            grad = np.empty((4, *w.shape), u.dtype)
            for block in blocks:
                arguments = np.ascontiguousarray(u[:, :, block]), grad_sums[:, block]
                grad[3, :, block], grad[:3, :, block] = self.differentiate_sums(*arguments)
            grad[:3] *= w
            return grad

        inputs = np.concatenate([directions, weights[None]])  # one VJP for both arrays
        sums = [self.compute_sums(u[:, :, block].copy(), w[:, block]) for block in blocks]
        return directions.tape.record(np.hstack(sums), (inputs, apply_vjp))


@cache
def get_harmonics(degrees: Sequence[int], dtype: DTypeLike = np.float32) -> Harmonics:
    """Return the cached `Harmonics` for `degrees` and `dtype`."""
    return Harmonics(degrees, dtype)


def make_block_slices(item_count: int, block_size: int) -> list[slice]:
    """Cover `item_count` items with at least one slice of `block_size` items."""
    return [slice(start, start + block_size) for start in range(0, max(item_count, 1), block_size)]


def _compute_polar_series(degree: int, order: int, term_count: int) -> Floats:
    """Expand P_l^m(z) / sin^m in Chebyshev polynomials, which stay accurate in float32."""
    scale = (2 if order else 1) * math.factorial(degree - order) / math.factorial(degree + order)
    derivative = legendre.legder(np.eye(degree + 1)[degree], order) * math.sqrt(scale)
    nodes = chebyshev.chebpts1(term_count)
    vandermonde = chebyshev.chebvander(nodes, term_count - 1)
    return np.linalg.solve(vandermonde, legendre.legval(nodes, derivative))
