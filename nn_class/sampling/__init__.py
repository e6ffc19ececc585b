"""Forces that drive a simulation from one phase to another, through a network's outputs.

The method is that of Rogal, Schneider and Tuckerman, Phys. Rev. Lett. 123, 245701 (2019).
"""

from importlib.util import find_spec

from nn_class.sampling.biases import Bias, Restraint
from nn_class.sampling.lammps_fix import attach
from nn_class.sampling.plumed_bias import Plumed
from nn_class.sampling.run import Disagreement
from nn_class.sampling.variables import PathDistance, PathProgress, PhaseFraction, Variable
lazy from nn_class.sampling.ase_calculator import BiasCalculator  # the only name that requires ASE

__all__ = [
    "Bias",
    "BiasCalculator",
    "Disagreement",
    "PathDistance",
    "PathProgress",
    "PhaseFraction",
    "Plumed",
    "Restraint",
    "Variable",
    "attach",
]


def __dir__() -> list[str]:
    """Omit `BiasCalculator` if ASE is not installed, since help() resolves every listed name."""
    return [name for name in __all__ if name != "BiasCalculator" or find_spec("ase")]
