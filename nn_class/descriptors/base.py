"""The interface of descriptor sets, built-in or custom, and of their gradients."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, Self, override

import numpy as np
from numpy.typing import DTypeLike

from nn_class.arrays import Floats, Integers
from nn_class.errors import UserError
from nn_class.geometry.frame import Frame
from nn_class.geometry.pairs import sum_pair_vectors
from nn_class.parallel import SERIAL, Communicator
from nn_class.parallel.partition import allgather_items

type BackwardFunction = Callable[[Floats], Gradient]  # takes the gradient with respect to the rows
type GradientEvaluator = Callable[[Frame], tuple[Floats, BackwardFunction]]
type RowTransform = Callable[[Floats], Floats]
type ErrorContext = Callable[[], AbstractContextManager[None]]


class Gradient(NamedTuple):
    """The derivatives of a scalar with respect to the positions and the strain."""

    positions: Floats  # (atoms, 3)
    strain: Floats  # (3, 3), for a deformation x -> x (1 + strain) of the cell and its atoms


def accumulate_bond_gradients(
    atom_count: int, i: Integers, j: Integers, vectors: Floats, grad_vectors: Floats
) -> Gradient:
    """Convert a gradient with respect to bond vectors into one for positions and strain.

    Args:
        atom_count: Number of atoms in the frame.
        i, j: (bonds,), the atom indices at the start and end of each bond.
        vectors, grad_vectors: (3, bonds), the bond vectors and the gradient with respect to them.
    """
    grad_positions = sum_pair_vectors(atom_count, i, j, grad_vectors)
    return Gradient(grad_positions, np.asarray(vectors @ grad_vectors.T, np.float64))


class Rows(NamedTuple):
    """The descriptors of one frame.

    Attributes:
        values: (rows, columns).
        row_of_atom: (atoms,), each atom's row index or -1. None means one row per atom.
    """

    values: Floats
    row_of_atom: Integers | None = None


class Descriptors(ABC):
    """Base class of descriptor sets. A released set never changes its values.

    A subclass defines `name`, `columns` and `compute` (docs/descriptors.md), and for forces
    also ``differentiate(frame)`` (docs/sampling.md).

    Attributes:
        name: The identifier of the set in sidecars.
        positions_only: True if the set uses no species or molecule ids, which are then not read.
        row_name: What a row represents, in the plural, for headings and messages.
    """

    name: ClassVar[str]
    positions_only: ClassVar[bool] = False
    row_name: ClassVar[str] = "atoms"

    @property
    @abstractmethod
    def columns(self) -> tuple[str, ...]:
        """The name of each descriptor."""

    @property
    def parameters(self) -> dict[str, Any]:
        """The JSON-serialisable parameters of the set; by default its public attributes."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @property
    def is_parallel(self) -> bool:
        """Whether several workers can divide the atoms of one frame."""
        return False

    @abstractmethod
    def compute(self, frame: Frame) -> Rows | Floats:
        """Compute the descriptors of a frame.

        Args:
            frame: The atoms and their cell.

        Returns:
            An array (atoms, columns), or `Rows` if the rows are not per atom.
        """

    def get_settings(self) -> dict[str, Any]:
        """Return the record of this set for a sidecar.

        Returns:
            `name` and `parameters` after a JSON round trip, under "set" and "parameters".

        Raises:
            UserError: If `name` is missing or a parameter is not JSON-serialisable.
        """
        try:
            text = json.dumps(self.parameters, default=lambda value: value.tolist())
            return {"set": self.name, "parameters": json.loads(text)}
        except (AttributeError, TypeError) as error:
            message = f"{type(self).__name__} cannot be recorded in a sidecar ({error})"
            raise UserError(message, "Define `name`, and JSON-serialisable parameters.") from None

    def compute_rows(self, frame: Frame) -> Rows:
        """Call `compute` and validate its result.

        Args:
            frame: The atoms and their cell.

        Returns:
            The descriptors, always as `Rows`.

        Raises:
            UserError: If the result has a wrong shape, a non-finite value or an invalid row index.
        """
        result = self.compute(frame)
        values, indices = result if isinstance(result, Rows) else (np.asarray(result), None)
        shape = (len(frame if indices is None else values), len(self.columns))
        is_in_range = indices is None or np.isin(indices, range(-1, shape[0])).sum() == len(frame)
        if not (is_in_range and values.shape == shape and np.isfinite(values.sum())):
            raise UserError(
                f"{type(self).__name__}.compute returned invalid rows of shape {values.shape}",
                f"Return finite values of shape {shape}, and a row index or -1 for each atom.",
            )
        return Rows(values, indices)

    def transform_rows(
        self, frame: Frame, transform: RowTransform, comm: Communicator = SERIAL
    ) -> Rows:
        """Compute the descriptors of a frame and apply a row-wise function to them.

        Args:
            frame: The atoms and their cell.
            transform: Maps (rows, columns) to (rows, outputs), for any subset of the rows.
            comm: The workers, which must all call this method.

        Returns:
            The transformed rows of the whole frame, on every worker.
        """

        def transform_on_root() -> Rows:
            values, row_of_atom = self.compute_rows(frame)
            return Rows(transform(values), row_of_atom)

        return comm.run_on_root(transform_on_root)

    def make_gradient_evaluator(self, comm: Communicator, dtype: DTypeLike) -> GradientEvaluator:
        """Create the forward and backward pass for one run. The default calls `differentiate`.

        Args:
            comm: The workers, which must call the evaluator and its backward function together.
            dtype: The floating-point precision, if the set supports several.

        Returns:
            A function from a frame to this worker's rows and their backward function. The
            gradients of all workers sum to that of the frame.

        Raises:
            UserError: If the set has neither a built-in gradient nor `differentiate`.
        """
        if (differentiate := getattr(self, "differentiate", None)) is None:
            raise UserError(
                f"the descriptor set {self.name!r} has no gradient, so it cannot give forces",
                "Add a method differentiate(frame) that returns the rows and a backward function.",
            )
        local_rows = slice(comm.rank, None, comm.size)

        def evaluate_frame(frame: Frame) -> tuple[Floats, BackwardFunction]:
            rows, backward_all_rows = differentiate(frame)

            def backward(grad_local_rows: Floats) -> Gradient:
                grad_rows = np.zeros(rows.shape)
                grad_rows[local_rows] = grad_local_rows
                return Gradient(*backward_all_rows(grad_rows))

            return rows[local_rows], backward

        return evaluate_frame


class ChunkedDescriptors(Descriptors):
    """A per-atom set that processes a frame in chunks, in parallel and with little memory.

    An atom without neighbours gets zeros. A subclass that overrides `compute` loses the chunking
    and the built-in gradient, which would both bypass its `compute`.
    """

    dtype: ClassVar[type[np.floating[Any]]]

    @abstractmethod
    def _compute_chunks(
        self, frame: Frame, comm: Communicator
    ) -> Iterator[tuple[Integers, Floats]]:
        """Return this worker's chunks, each as atom indices and their rows (atoms, columns).

        Chunks must not depend on the worker count. The call may communicate; iteration must not.
        """

    @abstractmethod
    def _make_evaluator(self, comm: Communicator, dtype: DTypeLike) -> GradientEvaluator:
        """Create the evaluator of the built-in gradient."""

    @property
    @override
    def is_parallel(self) -> bool:
        return type(self).compute is ChunkedDescriptors.compute

    @override
    def compute(self, frame: Frame) -> Floats:
        return self._gather_chunks(frame, lambda values: values, SERIAL)

    @override
    def transform_rows(
        self, frame: Frame, transform: RowTransform, comm: Communicator = SERIAL
    ) -> Rows:
        if not self.is_parallel:
            return super().transform_rows(frame, transform, comm)
        return Rows(self._gather_chunks(frame, transform, comm))

    @override
    def make_gradient_evaluator(self, comm: Communicator, dtype: DTypeLike) -> GradientEvaluator:
        if hasattr(self, "differentiate") or not self.is_parallel:
            return super().make_gradient_evaluator(comm, dtype)
        return self._make_evaluator(comm, dtype)

    def _gather_chunks(self, frame: Frame, transform: RowTransform, comm: Communicator) -> Floats:
        """Transform each chunk immediately, so that the full descriptor table is never stored."""
        chunks = self._compute_chunks(frame, comm)
        with comm.synchronize_errors():
            outputs = [(atoms, np.ascontiguousarray(transform(rows))) for atoms, rows in chunks]
        template = transform(np.zeros((0, len(self.columns)), self.dtype))
        result = np.empty((len(frame), template.shape[1]), template.dtype)
        for _, (atom_indices, values) in allgather_items(outputs, comm):
            result[atom_indices] = values
        return result


class FittedDescriptors(Descriptors):
    """A set whose parameters `learn` and `describe` fit to their input frames."""

    @classmethod
    @abstractmethod
    def from_frames(
        cls, frames: Sequence[Frame], error_contexts: Sequence[ErrorContext] = ()
    ) -> Self:
        """Fit the set to `frames`, one per phase; `error_contexts` add their origin to errors."""

    @property
    @abstractmethod
    def summary(self) -> str:
        """A description of the fitted parameters, for the log."""

    @abstractmethod
    def augment_frame(
        self, frame: Frame, is_crystal: bool, rng: np.random.Generator
    ) -> list[Frame]:
        """Derive random training frames for other conditions. The first one is bulk material.

        Args:
            frame, is_crystal: A frame of one phase, and whether that phase is solid.
            rng: The random generator.
        """
