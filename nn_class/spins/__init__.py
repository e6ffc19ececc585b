"""Locate the phase transition of a spin model without a predefined order parameter."""

from nn_class.spins.configurations import Configurations
from nn_class.spins.finite_size import Transition
from nn_class.spins.metropolis import sample
from nn_class.spins.model import Model
from nn_class.spins.paper import PaperResult, paper_method, paper_method_in
from nn_class.spins.transition import find_transition, find_transition_in

__all__ = [
    "Configurations",
    "Model",
    "PaperResult",
    "Transition",
    "find_transition",
    "find_transition_in",
    "paper_method",
    "paper_method_in",
    "sample",
]
