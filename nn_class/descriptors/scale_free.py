"""Fifty descriptors that are independent of the unit of length, defined in docs/descriptors.md.

Bond weights reach 0 before the 17th neighbour, so every descriptor is continuous in the positions,
and ties between equally distant neighbours have no effect.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, override

import numpy as np

from nn_class.arrays import Floats
from nn_class.descriptors.blockwise import BlockwiseDescriptors, Bonds, StageGenerator
from nn_class.descriptors.harmonics import get_harmonics

BOND_COUNT = 16
_UNIT_BOND_COUNT = 12  # the mean length of these shortest bonds is the atom's local unit
_CUTOFF, _SWITCH_WIDTH, _MAX_DISTANCE = 1.45, 0.25, 2.0  # in the local unit
_RANKS = (1, 12, 13, 14, 15)
_DEGREES, _AVERAGED_DEGREES = range(1, 9), range(3, 9)
_SELF_WEIGHT = 0.25  # of the central atom's harmonics, in the blend with its neighbours' mean

_Q_COLUMNS = tuple(f"q{degree}" for degree in _DEGREES)
_LOCAL_COLUMNS = (
    *("n", *(f"r{rank}" for rank in _RANKS), *_Q_COLUMNS),
    *(f"{prefix}{degree}" for prefix in "ac" for degree in _AVERAGED_DEGREES),
    *("w444", "w446", "w466", "w666", "w666_own"),
)
_MEAN_COLUMNS = ("n", "r13", "r14", "r15", *_Q_COLUMNS, "a4", "a6", "a8", "c3", "c4", "c5", "c6")
_MEAN_INDICES = [_LOCAL_COLUMNS.index(name) for name in _MEAN_COLUMNS]


@dataclass(frozen=True)
class ScaleFreeDescriptors(BlockwiseDescriptors):
    """The default set of `describe`, for any material and any unit of length."""

    name = "scale-free"
    positions_only = True
    neighbour_count = BOND_COUNT + 1
    exchange_count = 2

    @property
    @override
    def columns(self) -> tuple[str, ...]:
        return (*_LOCAL_COLUMNS, *(f"mean_{name}" for name in _MEAN_COLUMNS))

    @override
    def _compute_block(self, bonds: Bonds) -> StageGenerator:
        weights, q_lm, terms = _compute_local_terms(bonds.vectors)
        del bonds
        neighbour_values = yield q_lm.T
        terms = np.concatenate(
            [terms, _compute_invariants(q_lm, neighbour_values.compute_mean(weights).T)]
        )
        del q_lm, neighbour_values
        neighbour_values = yield terms[_MEAN_INDICES].T
        return np.concatenate([terms.T, neighbour_values.compute_mean(weights)], axis=1)


def normalise_bonds(vectors: Floats) -> tuple[Floats, Floats]:
    """Split `vectors` (3, 17, atoms) into 16 directions, and 17 lengths in the local unit."""
    lengths = np.sqrt(np.einsum("xja,xja->ja", vectors, vectors))
    directions = vectors[:, :BOND_COUNT] / lengths[:BOND_COUNT]
    return directions, lengths / lengths[:_UNIT_BOND_COUNT].mean(axis=0)


def _compute_local_terms(vectors: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the weights (bonds, atoms), the q_lm to average, and the columns n, r and q."""
    directions, lengths = normalise_bonds(vectors)
    cutoffs = np.minimum(lengths[BOND_COUNT], _CUTOFF)
    weights = np.clip((cutoffs - lengths[:BOND_COUNT]) / _SWITCH_WIDTH, 0, 1)
    coordination = weights.sum(axis=0)
    weights /= np.maximum(coordination, 1)
    harmonics = get_harmonics(_DEGREES)
    q_lm = harmonics.compute_sums(directions, weights)
    q_l = np.sqrt(harmonics.compute_products(q_lm, q_lm))
    distances = np.minimum(lengths[[rank - 1 for rank in _RANKS]], _MAX_DISTANCE)
    start = harmonics.degree_slices[_DEGREES.index(_AVERAGED_DEGREES[0])].start
    return weights, q_lm[start:], np.concatenate([coordination[None], distances, q_l])


def _compute_invariants(q_lm: Floats, mean_q_lm: Floats) -> Floats:
    """Return the columns a, c and w, from harmonics (components, atoms)."""
    harmonics = get_harmonics(_AVERAGED_DEGREES)
    norms = np.sqrt(harmonics.compute_products(mean_q_lm, mean_q_lm))
    coherence = harmonics.compute_products(q_lm, mean_q_lm) / (norms + 0.02)
    # Third-order invariants are integrals of three functions over the sphere.
    basis, areas = _get_quadrature()

    def evaluate_blend(degree: int, self_weight: float = _SELF_WEIGHT) -> Any:
        components = harmonics.degree_slices[_AVERAGED_DEGREES.index(degree)]
        blend = self_weight * q_lm[components] + (1 - self_weight) * mean_q_lm[components]
        blend /= np.sqrt(np.einsum("ma,ma->a", blend, blend) + 0.03**2)
        return basis[:, components] @ blend

    f4, f6, self_f6 = evaluate_blend(4), evaluate_blend(6), evaluate_blend(6, self_weight=1)
    f44, f66 = f4 * f4, f6 * f6
    integrals = [areas @ (a * b) for a, b in ((f44, f4), (f44, f6), (f66, f4), (f66, f6))]
    return np.concatenate([norms, coherence, [*integrals, areas @ (self_f6 * self_f6 * self_f6)]])


@cache
def _get_quadrature() -> tuple[Floats, Floats]:
    """Return harmonics (points, components) and weights for even polynomials to degree 18."""
    nodes, weights = (values[5:] for values in np.polynomial.legendre.leggauss(10))
    z, phi = (grid.ravel() for grid in np.meshgrid(nodes, np.arange(19) * 2 * np.pi / 19))
    sin_theta = np.sqrt(1 - z**2)
    points = np.array([[sin_theta * np.cos(phi)], [sin_theta * np.sin(phi)], [z]], np.float32)
    basis = get_harmonics(_AVERAGED_DEGREES).compute_sums(points, np.ones_like(points[0]))
    return basis.T, (np.tile(weights, 19) * 4 * np.pi / 19).astype(np.float32)
