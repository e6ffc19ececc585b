"""The Verlet list must yield the same pairs as a new neighbour search."""

import numpy as np
import pytest

from nn_class.atoms import Frame
from nn_class.geometry.pairs import _SKIN_FRACTION, VerletList
from nn_class.parallel import SERIAL

CUTOFF = 5.0
SKIN_WIDTH = _SKIN_FRACTION * CUTOFF


def compute_dimer_distances(verlet_list, separation, periodic):
    """Return the pair distances for two atoms at `separation`, centred in a fixed cell."""
    positions = 15 + np.array([[-0.5, 0, 0], [0.5, 0, 0]]) * separation
    frame = Frame(positions, 30 * np.eye(3), periodic)
    return [distance for *_, distances in verlet_list.iter_blocks(frame) for distance in distances]


@pytest.mark.parametrize("periodic", [True, False])
def test_rebuilds_when_sum_of_two_displacements_exceeds_skin(periodic):
    verlet_list = VerletList(CUTOFF, SERIAL, float)
    assert compute_dimer_distances(verlet_list, CUTOFF + 1.05 * SKIN_WIDTH, periodic) == []
    # Each atom moves by 0.55 skin widths, so only the sum of both displacements exceeds the skin.
    separation = CUTOFF - 0.05 * SKIN_WIDTH
    assert compute_dimer_distances(verlet_list, separation, periodic) == pytest.approx([separation])


def test_rebuilds_when_cell_compression_exceeds_skin():
    """The compression is affine, so both atoms have a non-affine displacement of 0."""
    verlet_list, separation = VerletList(CUTOFF, SERIAL, float), CUTOFF + 1.05 * SKIN_WIDTH
    assert compute_dimer_distances(verlet_list, separation, True) == []

    frame = Frame([[0, 0, 0], [0.8 * separation, 0, 0]], np.diag([0.8 * 30, 30, 30]), True)
    ((*_, distances),) = verlet_list.iter_blocks(frame)

    assert distances == pytest.approx([0.8 * separation])
