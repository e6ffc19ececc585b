"""The scale-free descriptors, and eleven that distinguish like from unlike neighbours.

All are invariant under renaming of the species. docs/descriptors.md defines them.
"""

from dataclasses import dataclass
from typing import override

import numpy as np

from nn_class.arrays import Booleans, Floats
from nn_class.descriptors.blockwise import Bonds, StageGenerator
from nn_class.descriptors.harmonics import get_harmonics
from nn_class.descriptors.scale_free import BOND_COUNT, ScaleFreeDescriptors

_SWITCH_WIDTH = 0.2  # as a fraction of the distance to the 17th neighbour
_NEAR_CUTOFF, _NEAR_SWITCH_WIDTH = 1.3, 0.3  # times the mean length of the four shortest bonds
_DEGREES = (1, 2, 3)
_LOCAL_COLUMNS = ("unlike", "unlike_near", *(f"unlike_q{degree}" for degree in _DEGREES))
_MEAN_COLUMNS = tuple(f"mean_{name}" for name in _LOCAL_COLUMNS)
CHEMICAL_ORDER_COLUMNS = (*_LOCAL_COLUMNS, *_MEAN_COLUMNS, "unlike_of_unlike")


@dataclass(frozen=True)
class ChemicalOrderDescriptors(ScaleFreeDescriptors):
    """The set "chemical-order", for ordered alloys and compounds."""

    name = "chemical-order"
    positions_only = False
    exchange_count = ScaleFreeDescriptors.exchange_count + 1

    @property
    @override
    def columns(self) -> tuple[str, ...]:
        return (*super().columns, *CHEMICAL_ORDER_COLUMNS)

    @override
    def _compute_block(self, bonds: Bonds) -> StageGenerator:
        assert bonds.is_unlike is not None
        is_unlike = bonds.is_unlike[:BOND_COUNT]
        weights, terms = _compute_local_terms(bonds.vectors, is_unlike)
        scale_free_stages = super()._compute_block(bonds)
        del bonds
        base_rows = yield from scale_free_stages
        neighbour_values = yield terms.T
        unlike_mean = neighbour_values.compute_mean(weights * is_unlike)[:, :1]
        return np.concatenate(
            [base_rows, terms.T, neighbour_values.compute_mean(weights), unlike_mean], 1
        )


def _compute_local_terms(vectors: Floats, is_unlike: Booleans) -> tuple[Floats, Floats]:
    """Return normalised weights (bonds, atoms), and the `_LOCAL_COLUMNS`, (5, atoms)."""
    lengths = np.sqrt(np.einsum("xja,xja->ja", vectors, vectors))
    r = lengths[:BOND_COUNT]
    weights = np.minimum((1 - r / lengths[BOND_COUNT]) / _SWITCH_WIDTH, 1).clip(0)
    near_weights = weights * np.clip((_NEAR_CUTOFF - r / r[:4].mean(0)) / _NEAR_SWITCH_WIDTH, 0, 1)
    weights, near_weights = (w / np.maximum(w.sum(axis=0), 0.1) for w in (weights, near_weights))
    unlike_weights, harmonics = weights * is_unlike, get_harmonics(_DEGREES)
    q_lm = harmonics.compute_sums(vectors[:, :BOND_COUNT] / r, unlike_weights)
    fractions = [unlike_weights.sum(axis=0), (near_weights * is_unlike).sum(axis=0)]
    return weights, np.concatenate([fractions, np.sqrt(harmonics.compute_products(q_lm, q_lm))])
