"""The centre and axes of a molecule, as sums over atoms that are invariant under relabelling.

An axis of degree l is a multipole: the mean of r^l Y_lm over one group of atoms, about the centre.
Degree 1 is a vector, and degree 2 a direction without a sign. Higher degrees give the orientation
of molecules too symmetric for these. Unlike principal axes, multipoles are smooth in the positions.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import numpy as np

from nn_class.arrays import Floats
from nn_class.descriptors.harmonics import get_harmonics

MAX_DEGREE = 6
_NORM_SOFTENING = 0.3  # relative to `Axis.size`; a much shorter axis vanishes instead of flipping
_EPSILON = 1e-12  # gives an atom at the centre a zero direction vector
_TARGET_AXIS_COUNT = 3  # degrees above 2 are used only to reach this count
_MIN_AXIS_NORM = 0.15  # in units of the molecule's radius
_MAX_RELATIVE_STD = 0.25  # of an axis's norm; an axis caused by vibrations varies more


class Axis(NamedTuple):
    """The mean of r^(degree + power) Y_lm over a group of atoms, whose typical norm is `size`."""

    degree: int
    group: int
    power: int
    size: float = 1.0


def centre_molecules(positions: Floats, counts: Sequence[int], group: int) -> tuple[Floats, Floats]:
    """Split the positions of molecules into centres and offsets.

    Args:
        positions: Unwrapped, shape (molecules, size, 3), with the atoms sorted by group.
        counts, group: The atom count of each group, and the group whose mean is the centre.

    Returns:
        The centres, (molecules, 3), and the offsets, (3, size, molecules).
    """
    centres = positions[:, get_group_slices(counts)[group]].mean(axis=1)
    return centres, np.ascontiguousarray((positions - centres[:, None]).T)


def get_group_slices(counts: Sequence[int]) -> list[slice]:
    """Return the slices of consecutive groups of `counts` atoms."""
    return [slice(*bounds) for bounds in pairwise(accumulate(counts, initial=0))]


class MoleculeShapes:
    """Molecules in polar coordinates, from offsets (3, size, molecules), possibly traced."""

    def __init__(self, offsets: Floats, counts: Sequence[int]) -> None:
        lengths = np.sqrt(np.square(offsets).sum(axis=0) + _EPSILON**2)
        groups = get_group_slices(counts)
        self.radii = [lengths[group] for group in groups]  # (atoms, molecules) for each group
        self._directions = [offsets[:, group] / lengths[group] for group in groups]

    def compute_multipole(self, axis: Axis) -> Floats:
        """Return the multipole `axis`, (2 degree + 1, molecules), in units of its size."""
        radii, directions = self.radii[axis.group], self._directions[axis.group]
        weights = radii ** (axis.degree + axis.power) / (len(radii) * axis.size)
        return get_harmonics((axis.degree,), np.float64).compute_sums(directions, weights)

    def compute_orientation(self, axis: Axis) -> Floats:
        """Return the multipole `axis` with a norm near 1, which suppresses bond vibrations."""
        multipole = self.compute_multipole(axis)
        norms: Floats = np.sqrt((multipole**2).sum(axis=0) + _NORM_SOFTENING**2)
        return multipole / norms


def find_innermost_group(positions: Floats, counts: Sequence[int]) -> int:
    """Return the group in `counts` nearest the centroid of `positions`, which vibrates least."""
    offsets = positions - positions.mean(axis=1, keepdims=True)
    mean_squares = [np.mean(offsets[:, group] ** 2) for group in get_group_slices(counts)]
    return _find_near_maximum(1 / (np.array(mean_squares) + _EPSILON))


def select_axes(shapes: MoleculeShapes) -> list[Axis]:
    """Select up to two axes of degrees 1 and 2 each, and higher ones if `shapes` are symmetric."""
    radius = np.sqrt(np.mean(np.concatenate(shapes.radii) ** 2))
    group_radii = [max(radius, np.sqrt(np.mean(radii**2))) for radii in shapes.radii]
    axes: list[Axis] = []
    for degree in range(1, MAX_DEGREE + 1):
        if degree > 2 and len(axes) >= _TARGET_AXIS_COUNT:
            break
        candidates = [
            Axis(degree, group, power, group_radius ** (degree + power))
            for power, (group, group_radius) in product((0, 2), enumerate(group_radii))
        ]
        residuals = list(map(shapes.compute_multipole, candidates))
        # An icosahedral cage has no multipole below degree 6, and only a small one there.
        min_norm = _MIN_AXIS_NORM if axes or degree < MAX_DEGREE else _MIN_AXIS_NORM / 100
        # One or two atoms lie on a line, which the lower degrees already describe.
        penalties = [
            (1 + axis.power / 2) * (10 if degree > 2 and len(shapes.radii[axis.group]) < 3 else 1)
            for axis in candidates
        ]
        for rank in range(2 if degree <= 2 else 1):
            # The main direction of a flexible molecule is kept, regardless of its norm's variance.
            max_std = np.inf if (degree, rank) == (2, 0) else _MAX_RELATIVE_STD
            scores = np.divide([_score_axis(r, min_norm, max_std) for r in residuals], penalties)
            if not any(scores):
                break
            index = _find_near_maximum(scores)
            axis = candidates[index]
            size = axis.size * np.linalg.norm(shapes.compute_multipole(axis), axis=0).mean()
            axes.append(axis._replace(size=float(f"{size:.2g}")))
            unit_vector = residuals[index] / np.linalg.norm(residuals[index])
            residuals = [
                r - unit_vector * np.vdot(r, unit_vector) for r in residuals
            ]  # Gram-Schmidt step
    return axes


def _score_axis(multipoles: Floats, min_norm: float, max_relative_std: float) -> float:
    norms = np.linalg.norm(multipoles, axis=0)
    is_stable = norms.mean() > min_norm and norms.std() < max_relative_std * norms.mean()
    return float(norms.mean() / (norms.std() + _MIN_AXIS_NORM / 3)) if is_stable else 0.0


def _find_near_maximum(scores: Floats) -> int:
    """Return the first index within 20% of the maximum, so that noise does not alter the choice."""
    return int(np.argmax(scores > 0.8 * max(scores)))
