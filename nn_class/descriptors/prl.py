"""The descriptors of Rogal, Schneider and Tuckerman, Phys. Rev. Lett. 123, 245701 (2019)."""

import math
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, override

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import DTypeLike
lazy from scipy.sparse import csc_array

from nn_class.arrays import Floats, Integers
from nn_class.descriptors import base
from nn_class.descriptors.autodiff import VectorJacobianProduct
from nn_class.descriptors.harmonics import GRADIENT_BLOCK_SIZE, Harmonics, get_harmonics
from nn_class.descriptors.switching import compute_cosine_switch, compute_switch_values
from nn_class.errors import UserError
from nn_class.geometry.frame import Frame
from nn_class.geometry.pairs import Pairs, VerletList, iter_pair_chunks
from nn_class.parallel import Communicator
from nn_class.validation import validate_float, validate_integer

_MAX_DEGREE = 20
_MIN_EXPONENT, _MIN_GRADIENT_EXPONENT = -60.0, -40.0  # underflow and subnormal numbers are slow
_TERM_COUNT = 10  # of each interpolating polynomial
_MAX_INTERVAL_PHASE = 0.5  # interval width times wave number, for an error near 1e-14
_MAX_INTERVAL_COUNT = 400  # with more intervals, direct evaluation is faster
_Q_SWITCH_HALF_WIDTH = 0.025  # of the switch that replaces a sharp `q_cutoff`, relative to it
_NORM_EPSILON = 1e-12  # Q_l is a norm, and so is not differentiable at 0


@dataclass(frozen=True)
class PrlDescriptors(base.ChunkedDescriptors):
    """Steinhardt's Q_l, and radial functions G2 and G3. The defaults suit molybdenum, in Å.

    Q_l = sqrt(4 pi / (2l + 1) sum_m |mean_j Y_lm(r_j)|^2)
    G2 = sum_j exp(-eta (r_j - centre)^2) fc(r_j)
    G3 = sum_j cos(kappa r_j) fc(r_j)

    Args:
        degrees: The degree l of each Q_l, from 1 to 20.
        q_cutoff: The cutoff of Q_l, in the frame's unit of length.
        centres, eta: The centre of each G2, and their common exponent, in 1 / length^2.
        kappas: The wave number of each G3, in 1 / length.
        fade_start, cutoff: The distances between which fc falls from 1 to 0, as a half cosine.
        q_fade_start: If given, the bond weights of Q_l fall likewise from here to `q_cutoff`,
            and the mean divides by max(their sum, 1).

    Raises:
        UserError: If a parameter is out of range, or the set would have no columns.

    Example:
        >>> PrlDescriptors(degrees=(4, 6), centres=(2.8,), kappas=()).columns
        ('Q4', 'Q6', 'G2_2.8')
    """

    name = "prl"
    positions_only = True
    dtype = np.float64

    degrees: tuple[int, ...] = (6, 7, 8)
    q_cutoff: float = 4.0
    centres: tuple[float, ...] = (2.8, 3.2, 4.4, 4.8, 5.0, 5.3, 5.7, 6.0)
    eta: float = 20.0
    kappas: tuple[float, ...] = (3.5, 4.5, 7.0)
    fade_start: float = 6.2
    cutoff: float = 6.4
    q_fade_start: float | None = None

    def __post_init__(self) -> None:
        for name in ("degrees", "centres", "kappas"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        for degree in self.degrees:
            validate_integer("each of degrees", degree, 1, _MAX_DEGREE)
        for value in (*self.centres, *self.kappas):
            validate_float("each of centres and kappas", value, minimum=0)
        validate_float("eta", self.eta, minimum=0)
        for start_name, end_name in (("fade_start", "cutoff"), ("q_fade_start", "q_cutoff")):
            end = validate_float(end_name, getattr(self, end_name), greater_than=0)
            start = getattr(self, start_name)
            if start is None and start_name == "q_fade_start":
                continue
            if validate_float(start_name, start, minimum=0) >= end:
                message = f"{start_name} must be less than {end_name}, got {start:g} and {end:g}"
                raise UserError(message, "The switching function must start before its cutoff.")
        if not self.columns:
            raise UserError("degrees, centres and kappas are all empty, which leaves no descriptor")

    @property
    def parameters(self) -> dict[str, Any]:
        """The fields. A sharp cutoff is recorded by omitting `q_fade_start`."""
        return {name: value for name, value in super().parameters.items() if value is not None}

    @property
    @override
    def columns(self) -> tuple[str, ...]:
        values_by_prefix = {"Q": self.degrees, "G2_": self.centres, "G3_": self.kappas}
        return tuple(f"{prefix}{x}" for prefix, values in values_by_prefix.items() for x in values)

    @override
    def _make_evaluator(self, comm: Communicator, dtype: DTypeLike) -> base.GradientEvaluator:
        return _PrlEvaluator(smooth_q_cutoff(self), comm, dtype)

    @override
    def _compute_chunks(
        self, frame: Frame, comm: Communicator
    ) -> Iterator[tuple[Integers, Floats]]:
        for atom_indices, blocks in iter_pair_chunks(frame, max(self.cutoff, self.q_cutoff), comm):
            rows, order = np.zeros((len(atom_indices), len(self.columns))), atom_indices.argsort()
            for pairs in blocks:
                starts = np.append(0, np.flatnonzero(pairs.i[1:] != pairs.i[:-1]) + 1)
                q_l = self._compute_steinhardt(pairs, starts)
                radial_sums = _get_radial_interpolator(self).compute_sums(pairs.distances, starts)
                row_indices = order[atom_indices.searchsorted(pairs.i[starts], sorter=order)]
                rows[row_indices] = np.hstack([q_l.T, radial_sums])
            yield atom_indices, rows

    def _compute_steinhardt(self, pairs: Pairs, starts: Integers) -> Floats:
        """Return Q_l, (degrees, atoms), for the atoms whose pairs begin at `starts`."""
        bonds = np.flatnonzero(pairs.distances < self.q_cutoff)
        if not (self.degrees and len(bonds)):
            return np.zeros((len(self.degrees), len(starts)))
        bond_starts = bonds.searchsorted(starts)
        bond_counts = np.diff(bond_starts, append=len(bonds))
        rows = np.repeat(np.arange(len(starts)), bond_counts)
        flat_indices = (np.arange(len(bonds)) - bond_starts[rows]) * len(starts) + rows
        padded_bonds = np.zeros((4, bond_counts.max(), len(starts)))
        lengths = pairs.distances[bonds]
        weights: Floats = np.ones(len(bonds))
        if self.q_fade_start is not None:
            weights = compute_switch_values(lengths, self.q_fade_start, self.q_cutoff)
        weights /= np.maximum(np.bincount(rows, weights), 1)[rows]
        directions = pairs.vectors.T.take(bonds, axis=1) / lengths
        for target, values in zip(padded_bonds, (*directions, weights), strict=True):
            target.ravel()[flat_indices] = values
        harmonics = get_harmonics(self.degrees, np.float64)
        q_lm = harmonics.compute_sums(padded_bonds[:3], padded_bonds[3])
        return np.sqrt(harmonics.compute_products(q_lm, q_lm))

    def _evaluate_radial(self, distances: Floats) -> Floats:
        """Return the terms of G2 and then G3, (distances, functions)."""
        r = distances[:, None]
        gaussians = np.exp(np.maximum(-self.eta * (r - self.centres) ** 2, _MIN_EXPONENT))
        switch = compute_switch_values(distances, self.fade_start, self.cutoff)
        return np.hstack([gaussians, np.cos(r * self.kappas)]) * switch[:, None]


class _RadialInterpolator:
    """Sums G2 and G3 over each atom's distances, without evaluating the functions.

    Piecewise polynomials, with a knot at `fade_start`, match the functions to rounding error. A sum
    is then linear in the powers of the distances, which all functions share. In float64 this is
    several times faster than exp and cos, which NumPy vectorises only with AVX-512.
    """

    def __init__(self, prl: PrlDescriptors) -> None:
        self._evaluate, self._knot = prl._evaluate_radial, prl.fade_start
        widths = np.array([prl.fade_start, prl.cutoff - prl.fade_start], float)
        wave_number = max((2.5 * math.sqrt(prl.eta), *prl.kappas))
        wave_numbers = wave_number, wave_number + np.pi / (prl.cutoff - prl.fade_start)
        bin_counts = 1 + wave_numbers * widths // _MAX_INTERVAL_PHASE  # below and above the knot
        self._coefficients = None
        if self._knot > 0 and bin_counts.sum() <= _MAX_INTERVAL_COUNT:
            self._scales, self._knot_bin = bin_counts / widths, int(bin_counts[0])
            self._bin_count = bin_count = int(bin_counts.sum())
            knots = [0, self._knot, prl.cutoff]
            edges = np.interp(np.arange(bin_count + 1), [0, self._knot_bin, bin_count], knots)
            nodes = chebyshev.chebpts1(_TERM_COUNT) / 2
            distances = edges[:-1] + np.diff(edges) * (nodes[:, None] + 0.5)
            values = self._evaluate(distances.ravel()).reshape(_TERM_COUNT, -1)
            solution = np.linalg.solve(np.vander(nodes, increasing=True), values)
            self._coefficients = solution.reshape(_TERM_COUNT, bin_count, -1)

    def compute_sums(self, distances: Floats, starts: Integers) -> Floats:
        """Return (atoms, functions), for the atoms whose `distances` begin at `starts`."""
        if self._coefficients is None:
            return np.add.reduceat(self._evaluate(distances), starts)
        x = distances - self._knot  # becomes the offset from the bin centre, in bin widths
        x *= np.where(x < 0, *self._scales)
        x += self._knot_bin
        np.minimum(x, self._bin_count - 1e-12, out=x)
        bins = x.astype(np.intp)
        x -= bins
        x -= 0.5
        first_bin = int(bins.min())
        used_bin_count = self._bin_count - first_bin
        bin_offsets = np.arange(len(starts)) * used_bin_count - first_bin
        bins += np.repeat(bin_offsets, np.diff(starts, append=len(distances)))
        sums, powers = np.zeros((len(starts), self._coefficients.shape[2])), np.ones(len(x))
        for coefficients in self._coefficients:
            moments = np.bincount(bins, powers, len(starts) * used_bin_count)
            sums += moments.reshape(-1, used_bin_count) @ coefficients[first_bin:]
            powers *= x
        return sums


_get_radial_interpolator = lru_cache(maxsize=16)(_RadialInterpolator)


def smooth_q_cutoff(descriptors: PrlDescriptors) -> PrlDescriptors:
    """Return `descriptors` with a narrow switch for a sharp cutoff, which would heat the system."""
    if descriptors.q_fade_start is not None:
        return descriptors
    start, end = (descriptors.q_cutoff * (1 + sign * _Q_SWITCH_HALF_WIDTH) for sign in (-1, 1))
    descriptors = copy(descriptors)  # not `replace`, since a subclass may have any constructor
    vars(descriptors).update(q_fade_start=start, q_cutoff=end)
    return descriptors


class _PrlEvaluator:
    """The gradient evaluator. It uses a Verlet list, and computes radial terms once per pair."""

    def __init__(self, prl: PrlDescriptors, comm: Communicator, dtype: DTypeLike) -> None:
        self._prl, self._harmonics = prl, Harmonics(prl.degrees or (1,), dtype)
        self._verlet_list = VerletList(max(prl.cutoff, prl.q_cutoff), comm, dtype)

    def __call__(self, frame: Frame) -> tuple[Floats, base.BackwardFunction]:
        blocks = list(self._verlet_list.iter_blocks(frame))
        local_atoms, atom_count = np.flatnonzero(self._verlet_list.local_mask), len(frame)
        pairs, vectors, distances = (np.hstack(arrays) for arrays in zip(*blocks, strict=True))
        stops = np.cumsum([len(block_distances) for *_, block_distances in blocks])
        block_slices = list(map(slice, [0, *stops[:-1]], stops, strict=True))
        sums, backward_radial = self._forward_radial(atom_count, pairs, distances, block_slices)
        bonds, q_count = np.flatnonzero(distances < self._prl.q_cutoff), len(self._prl.degrees)
        bond_lists = _make_bond_lists(atom_count, local_atoms, pairs.take(bonds, 1).ravel())
        q_l, backward_steinhardt = self._forward_steinhardt(bond_lists, vectors.take(bonds, 1))

        def backward(grad_rows: Floats) -> base.Gradient:
            grad_sums = np.zeros(sums.shape, sums.dtype)
            grad_sums[local_atoms] = grad_rows[:, q_count:]
            grad_vectors = vectors * (backward_radial(grad_sums) / distances)
            if q_count:
                grad_bonds = backward_steinhardt(grad_rows[:, :q_count].astype(sums.dtype))
                for target, values in zip(grad_vectors, grad_bonds, strict=True):
                    target[bonds] += values
            return base.accumulate_bond_gradients(
                atom_count, pairs[0], pairs[1], vectors, grad_vectors
            )

        return np.hstack([q_l[:, :q_count], sums[local_atoms]]), backward

    def _forward_radial(
        self, atom_count: int, pairs: Integers, r: Floats, blocks: list[slice]
    ) -> tuple[Floats, VectorJacobianProduct]:
        """Return G2 and G3, (atoms, functions), and their VJP for the distances `r`, (pairs,)."""
        prl = self._prl
        centres, kappas = np.array(prl.centres, r.dtype), np.array(prl.kappas, r.dtype)
        switch, switch_derivative = compute_cosine_switch(r, prl.fade_start, prl.cutoff)
        gaussians, cosines = (np.empty((len(r), len(x)), r.dtype) for x in (centres, kappas))
        # For rows this short, affine maps by matrix product are far faster than broadcasting.
        affine_r = np.column_stack([r, np.ones_like(r)])
        offset_map, angle_map = np.array([centres**0, -centres]), np.array([kappas, 0 * kappas])
        for block in blocks:
            block_r, terms = affine_r[block], gaussians[block]
            np.matmul(block_r, offset_map, out=terms)
            terms *= terms
            terms *= -prl.eta
            np.exp(terms.clip(_MIN_GRADIENT_EXPONENT, 0, out=terms), out=terms)
            np.cos(affine_r[block] @ angle_map, out=cosines[block])
        csc_data = switch.repeat(2), pairs.T.ravel(), np.arange(0, pairs.size + 1, 2)
        incidence = csc_array(csc_data, (atom_count, len(r)))

        def backward(grad_sums: Floats) -> Floats:
            grad_g2, grad_g3 = (grad.copy() for grad in np.hsplit(grad_sums, [len(centres)]))
            grad_r = np.empty_like(r)
            for block in blocks:
                terms = _sum_pair_rows(grad_g2, pairs[:, block])
                terms *= gaussians[block]
                values, moments = offset_map @ terms.T
                derivatives = -2 * prl.eta * (r[block] * values + moments)
                terms = _sum_pair_rows(grad_g3, pairs[:, block])
                values += (terms * cosines[block]) @ kappas**0
                terms *= np.sin(affine_r[block] @ angle_map)
                derivatives -= terms @ kappas
                grad_r[block] = switch[block] * derivatives + switch_derivative[block] * values
            return grad_r

        return np.hstack([incidence @ gaussians, incidence @ cosines]), backward

    def _forward_steinhardt(
        self, bond_lists: list[tuple[Integers, Integers]], vectors: Floats
    ) -> tuple[Floats, VectorJacobianProduct]:
        """Return Q_l, (local atoms, degrees), and its VJP for `vectors`, (3, pairs)."""
        prl, harmonics, pair_count = self._prl, self._harmonics, vectors.shape[1]
        assert prl.q_fade_start is not None
        # Each pair gives two bonds. A last bond beyond the cutoff pads the bond lists.
        padding = np.array([[0], [0], [2 * prl.q_cutoff]])
        bonds = np.hstack([vectors, -vectors, padding], dtype=vectors.dtype)
        lengths = np.sqrt(np.einsum("xp,xp->p", bonds, bonds))
        switch, switch_derivative = compute_cosine_switch(lengths, prl.q_fade_start, prl.q_cutoff)
        bonds /= lengths
        row_count = sum(len(rows) for rows, _ in bond_lists)
        q_l, saved_blocks = np.empty((row_count, len(harmonics.degree_slices)), bonds.dtype), []
        for rows, indices in bond_lists:
            directions, weights = bonds.take(indices, axis=1), switch.take(indices)
            coordination, sums = weights.sum(axis=0), harmonics.compute_sums(directions, weights)
            norms = np.sqrt(harmonics.compute_products(sums, sums))
            q_l[rows] = (norms / np.maximum(coordination, 1)).T
            saved_blocks.append((rows, indices, directions, coordination, sums, norms))

        def backward(grad_q_l: Floats) -> Floats:
            grad = np.zeros((4, 2 * pair_count + 1), bonds.dtype)  # for the direction and weight
            for rows, indices, directions, coordination, sums, norms in saved_blocks:
                grad_norms = grad_q_l[rows].T / np.maximum(coordination, 1)
                grad_sums = sums * (harmonics.membership.T @ (grad_norms / (norms + _NORM_EPSILON)))
                grad_weights, grad_directions = harmonics.differentiate_sums(directions, grad_sums)
                grad_weights -= (grad_norms * q_l[rows].T).sum(axis=0) * (coordination > 1)
                for target, values in zip(grad, (*grad_directions, grad_weights), strict=True):
                    target[indices] = values
            grad_bonds = grad[:3] * (switch / lengths) + bonds * (grad[3] * switch_derivative)
            return np.asarray(grad_bonds[:, :pair_count] - grad_bonds[:, pair_count:-1])

        return q_l, backward


def _make_bond_lists(
    atom_count: int, local_atoms: Integers, origins: Integers
) -> list[tuple[Integers, Integers]]:
    """Return blocks of rows of similar bond count, with bond indices (bonds, rows) padded by -1."""
    counts = np.bincount(origins, minlength=atom_count)
    starts, counts = (np.cumsum(counts) - counts)[local_atoms], counts[local_atoms]
    keys = np.sort(origins << 32 | np.arange(len(origins)))  # several times as fast as argsort
    bonds = np.append(keys & (1 << 32) - 1, -1)
    blocks: list[tuple[Integers, Integers]] = []
    for rows in np.array_split(np.argsort(counts), 1 + len(counts) // GRADIENT_BLOCK_SIZE):
        ranks = np.arange(counts[rows].max(initial=1))[:, None]
        is_bond, bond_indices = ranks < counts[rows], starts[rows] + ranks
        bond_indices = np.where(is_bond, bond_indices, -1)
        blocks.append((rows, bonds[bond_indices]))
    return blocks


def _sum_pair_rows(table: Floats, pairs: Integers) -> Floats:
    sums: Floats = table.take(pairs[0], axis=0, mode="clip")
    sums += table.take(pairs[1], axis=0, mode="clip")
    return sums
