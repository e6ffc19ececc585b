"""Collective variables: differentiable functions of a network's mean outputs over a frame."""

from __future__ import annotations  # inspect.signature must work without ASE

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
lazy from ase import Atoms

from nn_class.activations import Activation, softmax
from nn_class.arrays import Floats
from nn_class.descriptors.base import Descriptors, Gradient
from nn_class.errors import StrPath, UserError
from nn_class.formats.names import make_class_identifiers
from nn_class.geometry import frame as frames
from nn_class.geometry.frame import Frame, TypeSelection
from nn_class.parallel import SERIAL, Communicator
from nn_class.structures.model import InputRangeValidator, StructureModel, load_model
from nn_class.validation import as_sequence, validate_float
lazy from nn_class.classifier import Classifier

DEFAULT_SOFTENING = 3.0
_DEFAULT_PATH_NODES = tuple((0.20 + 0.05 * k, 0.50 - 0.05 * k) for k in range(10))


@dataclass(frozen=True)
class SoftenedModel:
    """A `model` whose logits are divided by `softening`, for the atoms of `types` (empty: all)."""

    model: StructureModel
    softening: float
    types: tuple[str, ...]
    extrapolate: bool

    @cached_property
    def cache_key(self) -> tuple[object, ...]:
        """A key that is equal for models with equal outputs, which share one evaluation."""
        network, descriptors = self.model.network, self.model.descriptors
        arrays = (*network.layers, network.translation, network.stretch)
        settings = (descriptors.get_settings(), self.model.input_columns, network.activation)
        return b"".join(map(np.ndarray.tobytes, arrays)), repr(settings), self.softening, self.types

    @property
    def is_species_required(self) -> bool:
        """Whether the outputs depend on more than the positions and the cell."""
        return bool(self.types) or not self.model.descriptors.positions_only

    def check_frame(self, frame: Frame) -> None:
        """Raise `UserError` if `classify` would reject `frame`."""
        selected_frame, _, present_types = frames.select_types(frame, self.types)
        if self.types:
            frames.validate_types_present(self.types, present_types, warnings.warn)
        if not (self.model.has_recorded_descriptors or self.extrapolate):
            validator = InputRangeValidator[object](self.model, False, warnings.warn)
            validator.add_result(*self.model.classify_frame(selected_frame))
            validator.flush_results()


class FractionResult(NamedTuple):
    """The phase fractions of one frame.

    Attributes:
        soft_fractions: Mean softened outputs, shape (class_count,).
        hard_fractions: Fraction of the rows that are assigned to each class, shape (class_count,).
        backward: Maps derivatives with respect to `soft_fractions` to this rank's gradient term.
    """

    soft_fractions: Floats
    hard_fractions: Floats
    backward: Callable[[Floats], Gradient]


class FractionEvaluator:
    """Evaluates `softened_model` in `dtype`. Every rank of `comm` calls it with each frame."""

    def __init__(self, softened_model: SoftenedModel, comm: Communicator, dtype: DTypeLike) -> None:
        self._softened_model, self._comm, self._is_validated = softened_model, comm, False
        self._compute_rows = softened_model.model.descriptors.make_gradient_evaluator(comm, dtype)

    def __call__(self, frame: Frame) -> FractionResult:
        model, softening = self._softened_model.model, self._softened_model.softening
        network, columns = model.network, model.input_columns
        if not self._is_validated:
            self._comm.run_on_root(lambda: self._softened_model.check_frame(frame))
            self._is_validated = True
        selected_frame, selection, _ = frames.select_types(frame, self._softened_model.types)
        if not len(selected_frame):
            raise UserError("the frame has no atoms to bias")
        rows, backward_rows = self._compute_rows(selected_frame)
        logits, backward_logits = network.compute_logits_with_backward(rows[:, columns])
        outputs = network.activation.compute_probabilities(logits / softening)
        counts = np.bincount(logits.argmax(axis=1), minlength=network.n_outputs)
        sums, counts = self._comm.allreduce_sum(np.array([outputs.sum(axis=0), counts]))
        row_count = counts.sum()
        if not row_count:
            raise UserError(f"the descriptors {model.descriptors.name!r} gave 0 rows for the frame")

        def backward(grad_fractions: Floats) -> Gradient:
            grad_outputs = grad_fractions / (row_count * softening)
            if network.activation is Activation.SOFTMAX:
                grad_logits = outputs * (grad_outputs - (outputs @ grad_outputs)[:, None])
            else:
                grad_logits = outputs * (1 - outputs) * grad_outputs
            grad_rows, grad_positions = np.zeros_like(rows), np.zeros((len(frame), 3))
            grad_rows[:, columns] = backward_logits(grad_logits)
            grad_positions[selection], grad_strain = backward_rows(grad_rows)
            return Gradient(grad_positions, grad_strain)

        return FractionResult(sums / row_count, counts / row_count, backward)


class Variable(ABC):
    """Base class of collective variables, which are functions of a network's mean outputs.

    Args:
        phases: Names of the classes whose fractions the variable depends on.
        weights, descriptors, classes, types, extrapolate: As in `nn_class.atoms.classify`.
        name: Name of the variable's column in the log.
        softening: Divisor of the logits. Saturated outputs would give no force.

    Raises:
        UserError: If the network cannot be loaded, or `phases` or `softening` is invalid.
    """

    def __init__(
        self,
        phases: Sequence[str],
        weights: StrPath | Classifier | None = None,
        descriptors: Descriptors | StrPath | None = None,
        *,
        name: str,
        classes: Sequence[str] | None = None,
        types: TypeSelection | None = None,
        softening: float = DEFAULT_SOFTENING,
        extrapolate: bool = False,
    ) -> None:
        model = load_model(weights, descriptors, classes, warnings.warn)
        self.name = make_class_identifiers([name])[0]
        self.phases = tuple(map(str, as_sequence(phases)))
        if not (self.phases and len(set(self.phases) & set(model.classes)) == len(self.phases)):
            raise UserError(
                f"each phase must be a distinct class of the network, got {list(self.phases)}",
                f"The classes are: {', '.join(model.classes)}.",
            )
        self.output_indices = list(map(model.classes.index, self.phases))
        softening = validate_float("softening", softening, greater_than=0)
        type_names = frames.parse_type_names(types)
        self.softened_model = SoftenedModel(model, softening, type_names, extrapolate)

    @abstractmethod
    def _evaluate_fractions(self, fractions: Floats) -> tuple[float, Floats]:
        """Return the value and its derivatives for the `fractions` of `phases`, (phase_count,)."""

    def evaluate_outputs(self, mean_outputs: Floats) -> tuple[float, Floats]:
        """Evaluate the variable for known network outputs.

        Args:
            mean_outputs: Mean softened outputs of all classes, shape (class_count,).

        Returns:
            The value, and its derivatives with respect to `mean_outputs`.
        """
        grad_outputs, indices = np.zeros(len(mean_outputs)), self.output_indices
        value, grad_outputs[indices] = self._evaluate_fractions(mean_outputs[indices])
        return float(value), grad_outputs

    def __call__(self, atoms: Atoms | Frame) -> float:
        """Evaluate the variable.

        Args:
            atoms: One frame.

        Returns:
            The dimensionless value.

        Raises:
            UserError: If the frame is invalid for the network, or the descriptors lack gradients.
        """
        return self.evaluate_outputs(self._compute_fractions(atoms).soft_fractions)[0]

    def gradient(self, atoms: Atoms | Frame) -> Gradient:
        """Differentiate the variable in float64.

        Args:
            atoms: One frame.

        Returns:
            Derivatives with respect to `positions` (atom_count, 3; per length) and `strain` (3, 3).

        Raises:
            UserError: If the frame is invalid for the network, or the descriptors lack gradients.
        """
        result = self._compute_fractions(atoms)
        return result.backward(self.evaluate_outputs(result.soft_fractions)[1])

    def _compute_fractions(self, atoms: Atoms | Frame) -> FractionResult:
        frame = frames.as_frame(atoms, not self.softened_model.is_species_required)
        return FractionEvaluator(self.softened_model, SERIAL, np.float64)(frame)


class PhaseFraction(Variable):
    """Q, the mean of one class's softened probability over the atoms or molecules.

    Args:
        phase: Name of the class.
        weights, descriptors, options: As in `Variable`, which also lists the errors.

    Example:
        >>> from ase.build import bulk
        >>> PhaseFraction("BCC", softening=1)(bulk("Fe")) > 0.9
        True
    """

    def __init__(
        self,
        phase: str,
        weights: StrPath | Classifier | None = None,
        descriptors: Descriptors | StrPath | None = None,
        **options: Any,
    ) -> None:
        options.setdefault("name", f"Q_{make_class_identifiers([str(phase)])[0]}")
        super().__init__([phase], weights, descriptors, **options)

    @override
    def _evaluate_fractions(self, fractions: Floats) -> tuple[float, Floats]:
        return fractions[0], np.ones(1)


class _PathVariable(Variable):
    """A function of D_k, the squared distance from the phase fractions to node k of a path.

    See Branduardi, Gervasio and Parrinello, J. Chem. Phys. 126, 054103 (2007). The default
    phases, nodes and sharpness are those of Rogal, Schneider and Tuckerman's LAMMPS fix.
    """

    _DEFAULT_NAME: str
    _DEFAULT_SHARPNESS: float

    def __init__(
        self,
        phases: Sequence[str] = ("BCC", "A15"),
        nodes: ArrayLike = _DEFAULT_PATH_NODES,
        *,
        sharpness: float | None = None,
        **options: Any,
    ) -> None:
        options.setdefault("name", self._DEFAULT_NAME)
        super().__init__(phases, **options)
        self.nodes, phase_count = np.array(nodes, float), len(self.phases)
        if self.nodes.shape[1:] != (phase_count,) or len(self.nodes) < 2:
            raise UserError(
                f"nodes must have shape (2 or more, {phase_count}), got {self.nodes.shape}",
                f"Give each node a fraction for {' and '.join(self.phases)}.",
            )
        if not ((self.nodes >= 0) & (self.nodes <= 1)).all():
            message = f"nodes must lie in [0, 1], got {self.nodes.min():g} to {self.nodes.max():g}"
            raise UserError(message, "Give fractions, not percentages.")
        sharpness = self._DEFAULT_SHARPNESS if sharpness is None else sharpness
        self.sharpness = validate_float("sharpness", sharpness, greater_than=0)

    def _compute_exponents(self, fractions: Floats) -> tuple[Floats, Floats]:
        """Return -sharpness D_k, (node_count,), and its Jacobian, (node_count, phase_count)."""
        offsets = fractions - self.nodes
        return -self.sharpness * (offsets**2).sum(axis=1), -2 * self.sharpness * offsets


class PathProgress(_PathVariable):
    """s = sum_k k / (node_count - 1) exp(-sharpness D_k) / sum_k exp(-sharpness D_k), from 0 to 1.

    Args:
        phases, options: As in `Variable`, which also lists the errors.
        nodes: Fractions along the path, shape (node_count, phase_count).
        sharpness: Factor of D_k, the squared distance to node k. The default is 200.
    """

    _DEFAULT_NAME, _DEFAULT_SHARPNESS = "s", 200.0

    @override
    def _evaluate_fractions(self, fractions: Floats) -> tuple[float, Floats]:
        exponents, jacobian = self._compute_exponents(fractions)
        node_weights, node_progress = softmax(exponents), np.linspace(0, 1, len(exponents))
        progress = float(node_weights @ node_progress)
        return progress, (node_weights * (node_progress - progress)) @ jacobian


class PathDistance(_PathVariable):
    """z = -30 / sharpness ln sum_k exp(-sharpness D_k), which is near 0 on the path.

    Args:
        phases, nodes, sharpness, options: As in `PathProgress`. The default sharpness is 1000.
    """

    _DEFAULT_NAME, _DEFAULT_SHARPNESS = "z", 1000.0
    _DISTANCE_SCALE = 30.0

    @override
    def _evaluate_fractions(self, fractions: Floats) -> tuple[float, Floats]:
        exponents, jacobian = self._compute_exponents(fractions)
        factor = -self._DISTANCE_SCALE / self.sharpness
        distance = factor * float(np.logaddexp.reduce(exponents))
        return distance, factor * softmax(exponents) @ jacobian
