"""The columns of the `molecules` set, from the centres and axes of the molecules.

Each column is a sum over the other molecules in one shell around a molecule's centre. With A and A'
the same axis of the two molecules, and Y the harmonics of the direction between their centres, an
axis gives the sums of A.Y, A'.Y, their product, and A.A'. For a vector u, these are u.e, u'.e,
(u.e)(u'.e) and u.u'. Steinhardt's sums of Y over the shell describe the arrangement of the centres.
All columns and their derivatives are continuous in the positions.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nn_class.arrays import Floats, Integers
from nn_class.descriptors.autodiff import Tape
from nn_class.descriptors.base import accumulate_bond_gradients
from nn_class.descriptors.harmonics import get_harmonics
from nn_class.descriptors.switching import compute_smoothstep
from nn_class.geometry.frame import Frame
from nn_class.geometry.pairs import iter_pair_blocks

_SHELL_COUNT = 5
_FIRST_SHELL_RADIUS = 3 / 8  # relative to the cutoff; this shell also holds all shorter distances
_Q_DEGREES = (3, 4, 6)
_NORM_SOFTENING = 0.5  # makes Q_l differentiable at 0
_AXIS_CHANNELS = ("own", "their", "both", "aligned")  # column prefixes, fixed by stored tables


def make_column_names(axis_count: int) -> tuple[str, ...]:
    """Return a name for each channel and shell of a set with `axis_count` axes."""
    axis_names = [f"{name}{index + 1}" for index in range(axis_count) for name in _AXIS_CHANNELS]
    channels = ["count", *axis_names, *(f"Q{degree}" for degree in _Q_DEGREES)]
    return tuple(f"{name}_{shell + 1}" for name in channels for shell in range(_SHELL_COUNT))


class NeighbourBlock(NamedTuple):
    """The neighbour lists of a block of molecules, padded with entries beyond the cutoff."""

    rows: Integers  # (molecules,), indices among all molecules
    neighbours: Integers  # (molecules, width), indices among all molecules
    vectors: Floats  # (3, molecules, width), between the centres
    cutoff: float

    def compute_sums(self, axes: Sequence[Floats]) -> Floats:
        """Return (molecules, columns), for `axes` of shape (2 degree + 1, all molecules)."""
        return _compute_shell_sums(self.cutoff, self.vectors, *self._gather_axes(axes))

    def trace_sums(self, axes: Sequence[Floats]) -> tuple[Floats, Callable[..., Floats]]:
        """Return `compute_sums` of `axes`, and a backward function with its own tape."""
        tape, rows = Tape(), self.rows
        leaves: list[Any] = list(map(tape.record, (self.vectors, *self._gather_axes(axes))))
        sums: Any = _compute_shell_sums(self.cutoff, *leaves)

        def backward(grad_rows: Floats, grad_axes: list[Floats], grad_centres: Floats) -> Floats:
            """Add to `grad_axes` and `grad_centres`, and return the gradient for the strain."""
            grad_vectors, *grads = tape.backward(sums, grad_rows[rows], *leaves)
            # With block-local indices, the cost of a block is independent of the frame's size.
            members, inverse = np.unique(np.append(rows, self.neighbours), return_inverse=True)
            i, j = inverse[: len(rows)].repeat(self.neighbours.shape[1]), inverse[len(rows) :]
            for total, grad_i, grad_j in zip(grad_axes, grads, grads[len(axes) :], strict=False):
                total[:, rows] += grad_i
                total[:, members] += [np.bincount(j, g.ravel(), len(members)) for g in grad_j]
            flat_arrays = self.vectors.reshape(3, -1), grad_vectors.reshape(3, -1)
            gradient = accumulate_bond_gradients(len(members), i, j, *flat_arrays)
            grad_centres[members] += gradient.positions
            return gradient.strain

        return sums.value, backward

    def _gather_axes(self, axes: Sequence[Floats]) -> list[Floats]:
        return [axis.take(indices, 1) for indices in (self.rows, self.neighbours) for axis in axes]


def iter_neighbour_blocks(centres: Frame, cutoff: float) -> Iterator[NeighbourBlock]:
    """Yield the neighbours of `centres` within `cutoff`, omitting molecules that have none."""
    for pairs in iter_pair_blocks(centres, cutoff):
        starts = np.flatnonzero(np.diff(pairs.i, prepend=-1))
        counts = np.diff(starts, append=len(pairs.i))
        is_pair = np.arange(counts.max()) < counts[:, None]
        indices = starts[:, None] + np.where(is_pair, np.arange(counts.max()), 0)
        vectors = np.where(is_pair, pairs.vectors.T.take(indices, axis=1), cutoff)
        yield NeighbourBlock(pairs.i[starts], pairs.j[indices], vectors, cutoff)


def _compute_shell_sums(cutoff: float, vectors: Floats, *axes: Floats) -> Floats:
    """Take the `axes` of the central molecules, then those of their neighbours, possibly traced."""
    distances = np.sqrt(np.einsum("xmn,xmn->mn", vectors, vectors))
    # Each shell's weight falls smoothly to 0 at the next shell, and the last one's at the cutoff.
    shell_coordinate = np.maximum(distances / cutoff - _FIRST_SHELL_RADIUS, 0)
    shell_coordinate *= _SHELL_COUNT / (1 - _FIRST_SHELL_RADIUS)
    ramp = np.maximum(1 - np.abs(shell_coordinate[..., None] - np.arange(_SHELL_COUNT)), 0)
    weights = compute_smoothstep(ramp)
    degrees = tuple(sorted({*_Q_DEGREES, *(len(axis) // 2 for axis in axes)}))
    harmonics, ones = get_harmonics(degrees, np.float64), np.ones(distances.shape)
    flat_y_lm = harmonics.compute_sums((vectors / distances).reshape(3, 1, -1), ones.reshape(1, -1))
    y_lm = {
        degree: flat_y_lm[components].reshape(-1, *ones.shape)
        for degree, components in zip(degrees, harmonics.degree_slices, strict=True)
    }
    terms = [ones]
    for axis_i, axis_j in zip(axes, axes[len(axes) // 2 :], strict=False):
        dot_i = np.einsum("cm,cmn->mn", axis_i, y_lm[len(axis_i) // 2])
        dot_j = np.einsum("cmn,cmn->mn", axis_j, y_lm[len(axis_i) // 2])
        terms += [dot_i, dot_j, dot_i * dot_j, np.einsum("cm,cmn->mn", axis_i, axis_j)]
    sums = [np.stack(terms, axis=1) @ weights]
    for degree in _Q_DEGREES:
        q_squared = np.square(y_lm[degree].transpose(1, 0, 2) @ weights).sum(axis=1)[:, None]
        sums.append(np.sqrt(q_squared + _NORM_SOFTENING**2) - _NORM_SOFTENING)
    return np.concatenate(sums, axis=1).reshape(len(ones), -1)
