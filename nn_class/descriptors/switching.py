"""Switching functions: the half cosine and the cubic smoothstep."""

import numpy as np

from nn_class.arrays import Floats


def compute_cosine_switch(distances: Floats, start: float, end: float) -> tuple[Floats, Floats]:
    """Evaluate a half cosine that decreases from 1 to 0.

    Args:
        distances: Shape (pair_count,).
        start, end: The interval of the decrease, in the unit of `distances`.

    Returns:
        The values and their derivatives with respect to the distance, each (pair_count,).
    """
    wave_number = np.pi / (end - start)
    values, derivatives = np.ones_like(distances), np.zeros_like(distances)
    indices = np.flatnonzero(distances > start)
    angles = np.minimum(distances[indices] - start, end - start) * wave_number
    values[indices] = (1 + np.cos(angles)) / 2
    derivatives[indices] = np.sin(angles) * (-wave_number / 2)
    return values, derivatives


def compute_switch_values(distances: Floats, start: float, end: float) -> Floats:
    """Return the switch from `start` to `end` at `distances`, rounded as the released sets are."""
    return compute_cosine_switch((distances - start) / (end - start), 0, 1)[0]


def compute_smoothstep(t: Floats) -> Floats:
    """Return 3 t^2 - 2 t^3 for `t` in [0, 1], which may be a traced array."""
    return t * t * (3 - 2 * t)
