"""The Ising and Potts models on a periodic square lattice, and checks of sampling arguments."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nn_class.arrays import Floats
from nn_class.errors import UserError
from nn_class.validation import validate_integer

type BetaWindow = tuple[float, float]  # minimum and maximum inverse temperature

MIN_SIZE, MAX_STATE_COUNT = 4, 64
_MAX_SIZE, _MAX_SWEEP_COUNT, _MAX_MAGNITUDE = 256, 100_000_000, 1e12


@dataclass(frozen=True)
class Model:
    """An Ising or Potts Hamiltonian, in which each bond is counted once.

    Ising (spins are -1 and +1): H = -J sum_<ij> s_i s_j - h sum_i s_i.
    Potts (spins are 0 to q - 1): H = -J sum_<ij> [s_i = s_j] - h sum_i [s_i = 0].

    Args:
        coupling, field: J and h, in the unit of energy. Negative J is antiferromagnetic.
        potts: The number of Potts states q, from 2 to 64, or None for the Ising model.

    Raises:
        UserError: If an argument is out of range.
    """

    coupling: float = 1.0
    field: float = 0.0
    potts: int | None = None

    def __post_init__(self) -> None:
        if self.potts is not None:
            validate_integer("the number of Potts states", self.potts, 2, MAX_STATE_COUNT)
        maximum = _MAX_MAGNITUDE * (2 if self.potts else 1)  # Ising maps to Potts with 2 J, 2 h
        for name, value in (("coupling", self.coupling), ("field", self.field)):
            if not (value == 0 or 1 / _MAX_MAGNITUDE <= abs(value) <= maximum):
                raise UserError(f"{name} must be 0 or of magnitude 1e-12 to 1e12, got {value}")

    def __str__(self) -> str:
        name = "Ising" if self.potts is None else f"{self.potts}-state Potts"
        return f"{name} model, coupling {self.coupling:g}, field {self.field:g}"

    @property
    def state_count(self) -> int:
        return self.potts or 2

    def energy(self, spins: ArrayLike) -> Floats:
        """Evaluate the Hamiltonian with periodic boundaries.

        Args:
            spins: configurations, (..., rows, columns).

        Returns:
            The total energy of each configuration, (...,).
        """
        spins = np.asarray(spins)
        bond = np.equal if self.potts else np.multiply
        bond_sum = sum(bond(spins, np.roll(spins, 1, axis)).sum((-2, -1)) for axis in (-2, -1))
        field_sum = (spins == 0 if self.potts else spins).sum((-2, -1))
        energies: Floats = -float(self.coupling) * bond_sum - self.field * field_sum
        return energies


def validate_sampling_arguments(size: int, seed: int, sweeps: int) -> None:
    """Raise `UserError` unless `size`, `seed` and `sweeps` are integers within their limits."""
    validate_integer("the lattice size", size, MIN_SIZE, _MAX_SIZE)
    validate_integer("seed", seed, 0)
    validate_integer("sweeps", sweeps, 1, _MAX_SWEEP_COUNT)


def validate_window(window: BetaWindow) -> None:
    """Raise `UserError` unless `window` is a finite, non-negative interval of nonzero width."""
    low, high = window
    if not (0 <= low < high * (1 - 1e-6) and math.isfinite(high * high) and high > 1e-100):
        raise UserError(f"the beta window must be finite with 0 <= LOW < HIGH, got {low}, {high}")
