"""The 66 input descriptors of the built-in network, defined in docs/descriptors.md.

Bond weights fall smoothly to 0 before the 17th neighbour, and before the second shell of an open
crystal. Every descriptor is therefore continuous in the positions, with a finite derivative.
"""

from dataclasses import dataclass
from typing import override

import numpy as np

from nn_class.arrays import Floats
from nn_class.descriptors.blockwise import BlockwiseDescriptors, Bonds, StageGenerator
from nn_class.descriptors.harmonics import Harmonics, get_harmonics
from nn_class.descriptors.scale_free import BOND_COUNT, normalise_bonds
from nn_class.descriptors.switching import compute_smoothstep

_SWITCH_WIDTH, _MAX_DISTANCE = 0.25, 2.0  # in the local unit of `normalise_bonds`
_CUTOFF_FACTOR = 1.55  # times the mean length of the four shortest bonds
_NORM_SOFTENING = 0.01  # makes a norm differentiable at 0
# The first and last neighbour rank of each shell, within which distances are averaged.
_SHELLS = ((1, 1), (2, 4), (5, 6), (7, 8), (9, 11), *((k, k) for k in range(12, 16)), (16, 17))
_SHELL_MASK = np.array([[a <= rank <= b for rank in range(1, BOND_COUNT + 2)] for a, b in _SHELLS])
_SHELL_WEIGHTS = (_SHELL_MASK / _SHELL_MASK.sum(axis=1, keepdims=True)).astype(np.float32)
_DEGREES = (1, 2, 3, 4, 5, 6, 8)
_AVERAGED_DEGREES, _TWICE_AVERAGED_DEGREES = _DEGREES[1:], (3, 4, 6)
_COMPONENT_DEGREES = [degree for degree in _AVERAGED_DEGREES for _ in range(2 * degree + 1)]
_TWICE_AVERAGED_INDICES = np.flatnonzero([d in _TWICE_AVERAGED_DEGREES for d in _COMPONENT_DEGREES])

_LOCAL_COLUMNS = (
    "n",
    *(f"r{first}" if first == last else f"r{first}_{last}" for first, last in _SHELLS),
    *(f"q{degree}" for degree in _DEGREES),
    *(f"{prefix}{degree}" for prefix in "ac" for degree in _AVERAGED_DEGREES),
)


@dataclass(frozen=True)
class LocalOrderDescriptors(BlockwiseDescriptors):
    """The set "local-order", for dense and open crystals in any unit of length."""

    name = "local-order"
    positions_only = True
    neighbour_count = BOND_COUNT + 1
    exchange_count = 2

    @property
    @override
    def columns(self) -> tuple[str, ...]:
        outer_names = (f"{prefix}{degree}" for prefix in "bd" for degree in _TWICE_AVERAGED_DEGREES)
        return (*_LOCAL_COLUMNS, *(f"mean_{name}" for name in _LOCAL_COLUMNS), *outer_names)

    @override
    def _compute_block(self, bonds: Bonds) -> StageGenerator:
        weights, q_lm, terms = _compute_local_terms(bonds.vectors)
        del bonds
        neighbour_values = yield q_lm.T
        mean_q_lm = neighbour_values.compute_mean(weights).T
        terms = np.concatenate([terms, _compute_coherence(_AVERAGED_DEGREES, q_lm, mean_q_lm)])
        q_lm, mean_q_lm = q_lm[_TWICE_AVERAGED_INDICES], mean_q_lm[_TWICE_AVERAGED_INDICES]
        neighbour_values = yield np.concatenate([terms, mean_q_lm]).T
        means = neighbour_values.compute_mean(weights).T
        outer_terms = _compute_coherence(_TWICE_AVERAGED_DEGREES, q_lm, means[len(terms) :])
        return np.concatenate([terms, means[: len(terms)], outer_terms]).T


def _compute_local_terms(vectors: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the weights (bonds, atoms), the q_lm to average, and the columns n, r and q."""
    directions, lengths = normalise_bonds(vectors)
    cutoffs = np.minimum(lengths[BOND_COUNT], _CUTOFF_FACTOR * lengths[:4].mean(axis=0))
    ramp = np.clip((cutoffs - lengths[:BOND_COUNT]) / _SWITCH_WIDTH, 0, 1)
    weights = compute_smoothstep(ramp)
    coordination = weights.sum(axis=0)
    weights /= np.maximum(coordination, 1)
    harmonics = get_harmonics(_DEGREES)
    q_lm = harmonics.compute_sums(directions, weights)
    shell_radii = _SHELL_WEIGHTS @ np.minimum(lengths, _MAX_DISTANCE)
    terms = np.concatenate([coordination[None], shell_radii, _compute_norms(harmonics, q_lm)])
    return weights, q_lm[harmonics.degree_slices[1].start :], terms


def _compute_coherence(degrees: tuple[int, ...], q_lm: Floats, mean_q_lm: Floats) -> Floats:
    """Return the norm of `mean_q_lm` for each degree, then the projections of `q_lm` onto it."""
    harmonics = get_harmonics(degrees)
    norms = _compute_norms(harmonics, mean_q_lm)
    return np.concatenate([norms, harmonics.compute_products(q_lm, mean_q_lm) / norms])


def _compute_norms(harmonics: Harmonics, q_lm: Floats) -> Floats:
    return np.sqrt(harmonics.compute_products(q_lm, q_lm) + _NORM_SOFTENING**2)
