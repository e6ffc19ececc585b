"""Bias potentials: energies that depend on collective variables."""

from abc import ABC, abstractmethod
from typing import NamedTuple, override

import numpy as np

from nn_class.arrays import Floats
from nn_class.errors import UserError
from nn_class.sampling.variables import Variable
from nn_class.validation import validate_float, validate_integer


class EngineSettings(NamedTuple):
    """The Boltzmann constant and the time step (None if unknown), in the simulation's units."""

    boltzmann: float
    timestep: float | None


class Bias(ABC):
    """Base class of bias potentials, which ``+`` adds. Under MPI, only rank 0 calls the methods."""

    variables: tuple[Variable, ...]

    @abstractmethod
    def energy(self, values: Floats, step: int) -> tuple[float, Floats]:
        """Evaluate the bias.

        Args:
            values: Values of `variables`, shape (variable_count,).
            step: The simulation's step number.

        Returns:
            The energy in the simulation's unit, and its derivatives with respect to `values`.
        """

    def start_run(self, engine: EngineSettings) -> None:  # noqa: B027
        """Prepare for the first step.

        Args:
            engine: The simulation's Boltzmann constant and time step.
        """

    def finish_run(self) -> None:  # noqa: B027
        """Release resources when the bias is detached."""

    def __add__(self, other: Bias) -> Bias:
        return _BiasSum(self, other) if isinstance(other, Bias) else NotImplemented


class Restraint(Bias):
    """A harmonic restraint, V = strength / 2 (value - at)².

    Args:
        variable: The restrained collective variable.
        at: Centre of the restraint.
        strength: Force constant, in the simulation's energy unit.
        steps: If positive, the centre moves linearly to `at` in this number of steps.
        start: Initial centre of a moving restraint. The default is the variable's first value.

    Raises:
        UserError: If an argument is invalid, or `start` is given without `steps`.

    Example:
        >>> from nn_class.sampling import PhaseFraction
        >>> Restraint(PhaseFraction("BCC"), at=1, strength=8).energy([0.5], step=0)[0]
        1.0
    """

    def __init__(
        self,
        variable: Variable,
        at: float,
        strength: float,
        *,
        steps: int = 0,
        start: float | None = None,
    ) -> None:
        self.variables = (validate_variable(variable),)
        self.at = validate_float("at", at)
        self.strength = validate_float("strength", strength, minimum=0)
        self.steps = validate_integer("steps", steps, 0)
        self.start = None if start is None else validate_float("start", start)
        if start is not None and not steps:
            raise UserError(f"start={start!r} requires a moving restraint", "Pass steps > 0.")
        self._origin: tuple[int, float] | None = None  # first step and initial centre

    @override
    def start_run(self, engine: EngineSettings) -> None:
        self._origin = None

    @override
    def energy(self, values: Floats, step: int) -> tuple[float, Floats]:
        if self._origin is None:
            self._origin = step, values[0] if self.start is None else self.start
        first_step, start = self._origin
        progress = np.clip((step - first_step) / self.steps, 0, 1) if self.steps else 1
        offset = np.subtract(values, start + progress * (self.at - start))
        return float(self.strength / 2 * offset[0] ** 2), self.strength * offset


class _BiasSum(Bias):
    def __init__(self, left: Bias, right: Bias) -> None:
        self._left, self._right = left, right
        self.variables = (*left.variables, *right.variables)

    def start_run(self, engine: EngineSettings) -> None:
        self._left.start_run(engine)
        self._right.start_run(engine)

    def finish_run(self) -> None:
        self._left.finish_run()
        self._right.finish_run()

    def energy(self, values: Floats, step: int) -> tuple[float, Floats]:
        left_count = len(self._left.variables)
        left_energy, grad_left = self._left.energy(values[:left_count], step)
        right_energy, grad_right = self._right.energy(values[left_count:], step)
        return left_energy + right_energy, np.concatenate([grad_left, grad_right])


def validate_variable(variable: object) -> Variable:
    """Return `variable`, or raise `UserError` if it is not a collective variable."""
    if not isinstance(variable, Variable):
        message = f"variable must be a collective variable, got {variable!r:.60}"
        raise UserError(message, 'Pass one such as PhaseFraction("BCC").')
    return variable
