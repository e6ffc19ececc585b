"""A bias in LAMMPS, through ``fix external`` and the LAMMPS Python module."""

import traceback
from collections.abc import Callable, Sequence
from functools import wraps
from signal import SIGINT
from typing import Any, Self

import numpy as np

from nn_class.arrays import Floats, Integers
from nn_class.errors import Interrupted, StrPath, UserError
from nn_class.geometry.frame import Frame
from nn_class.parallel import SERIAL, Communicator, signals
from nn_class.parallel.mpi import MpiCommunicator
from nn_class.sampling.biases import Bias, EngineSettings
from nn_class.sampling.run import BiasedRun, Precision
lazy from nn_class.classifier import Classifier

_FIX_ID, _HALT_ID = "nn_class", "nn_class_stop"
_COMMAND_METHODS = ("command", "commands_list", "commands_string", "file")


def attach(
    lmp: Any,
    bias: Bias,
    log: StrPath | None = None,
    *,
    every: int = 100,
    judge: StrPath | Classifier | None = None,
    elements: Sequence[str] | None = None,
    precision: Precision = "single",
) -> LammpsAttachment:
    """Add a bias to the following runs of a LAMMPS instance. Every rank must call this.

    Args:
        lmp: A `lammps` object with a three-dimensional box.
        bias: The bias potential, in the simulation's units.
        log: Path of the log file, which has the layout of PLUMED's COLVAR files.
        every: Number of steps between log rows, and between checks by `judge`.
        judge: Weights of an independent network that checks the phases. The default is built in.
        elements: Name of each LAMMPS type, for networks and `types` that use element names.
        precision: "single" or "double", the floating-point precision of the descriptors.

    Returns:
        A context manager that removes the bias on exit, or when its `detach()` is called.

    Raises:
        UserError: If an argument is invalid, `log` cannot be written, or a bias is attached.
    """
    if not hasattr(lmp, "set_fix_external_callback"):
        raise UserError(f"lmp must be a lammps object, got {lmp!r:.60}", "Call attach(lmp, bias).")
    if not (lmp.extract_setting("box_exist") and lmp.extract_setting("dimension") == 3):
        raise UserError("LAMMPS has no three-dimensional box", "Create or read the atoms first.")
    if lmp.has_id("fix", _FIX_ID):
        raise UserError("a bias is already attached", "Detach it, or attach the sum of the biases.")
    type_count = lmp.extract_setting("ntypes")
    names = elements.split() if isinstance(elements, str) else elements
    if names is not None and len(names) != type_count:
        raise UserError(f"elements must name all {type_count} LAMMPS types, got {len(names)} names")

    def get_engine_settings() -> EngineSettings:
        return EngineSettings(lmp.extract_global("boltz"), lmp.extract_global("dt"))

    comm = _make_communicator(lmp)
    run = BiasedRun(bias, log, every, judge, get_engine_settings, precision, comm)
    return LammpsAttachment(lmp, run, comm, len(bias.variables), names)


class LammpsAttachment:
    """A bias that acts until `detach` is called or a ``with`` block ends."""

    def __init__(
        self,
        lmp: Any,
        run: BiasedRun,
        comm: Communicator,
        variable_count: int,
        elements: Sequence[str] | None,
    ) -> None:
        self._lmp, self._run, self._comm, self._is_attached = lmp, run, comm, True
        self._type_names = np.arange(lmp.extract_setting("ntypes") + 1).astype(str)
        self._elements = self._type_names if elements is None else np.array(["", *elements])
        self._error: BaseException | None = None
        self._error_flag_index = variable_count + 1  # in the fix's vector, counted from 1
        lmp.command(f"fix {_FIX_ID} all external pf/callback 1 1")
        lmp.command(f"fix_modify {_FIX_ID} energy yes virial yes")
        lmp.set_fix_external_callback(_FIX_ID, self._apply_bias)
        lmp.fix_external_set_vector_length(_FIX_ID, self._error_flag_index)
        # Exceptions cannot propagate through LAMMPS, so a flag halts the run before re-raising.
        lmp.command(f"variable {_HALT_ID} equal f_{_FIX_ID}[{self._error_flag_index}]")
        lmp.command(f"fix {_HALT_ID} all halt 1 v_{_HALT_ID} > 0 error hard")
        for name in _COMMAND_METHODS:
            setattr(lmp, name, self._wrap_command_method(getattr(lmp, name)))

    def detach(self) -> None:
        """Remove the bias from LAMMPS. Further calls have no effect."""
        if self._is_attached:
            self._is_attached = False
            for name in _COMMAND_METHODS:
                delattr(self._lmp, name)
            self._run.finish_run()
            if self._lmp.lmp and self._lmp.has_id("fix", _FIX_ID):  # neither closed nor cleared
                commands = [f"unfix {_HALT_ID}", f"unfix {_FIX_ID}", f"variable {_HALT_ID} delete"]
                self._lmp.commands_list(commands)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def _wrap_command_method(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call_and_reraise(*args: Any, **kwargs: Any) -> Any:
            try:
                with signals.defer_signals([SIGINT]):  # ctypes would discard a KeyboardInterrupt
                    result = method(*args, **kwargs)
                    if signals.get_pending_signal():
                        raise KeyboardInterrupt
                    return result
            finally:
                error, self._error = self._error, None
                if error is not None:
                    raise KeyboardInterrupt if isinstance(error, Interrupted) else error from None

        return call_and_reraise

    def _apply_bias(
        self, _: object, step: int, atom_count: int, ids: Integers, x: Floats, forces: Floats
    ) -> None:
        """Fill `forces` for this rank's atoms at the positions `x`; both are (atom_count, 3)."""
        lmp = self._lmp
        try:
            if self._error is None:
                frame, local_indices = self._gather_frame(atom_count, ids, x)
                result = self._run.compute_bias(frame, step)
                if atom_count:
                    forces[:] = result.forces[local_indices]
                virial = result.virial[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]]
                lmp.fix_external_set_energy_global(_FIX_ID, result.energy)
                lmp.fix_external_set_virial_global(_FIX_ID, virial.tolist())
                for index, value in enumerate(result.values.tolist(), 1):
                    lmp.fix_external_set_vector(_FIX_ID, index, value)
        except BaseException as error:
            self._error = error
            if self._comm.size > 1 and not isinstance(error, UserError):
                traceback.print_exc()
                self._comm.abort(1)  # the error may be local, and the other ranks would deadlock
        if self._error is not None and atom_count:
            forces[:] = 0
        lmp.fix_external_set_vector(_FIX_ID, self._error_flag_index, float(self._error is not None))

    def _gather_frame(self, atom_count: int, ids: Integers, x: Floats) -> tuple[Frame, Integers]:
        """Return the atoms of all ranks, sorted by id, and the indices of this rank's atoms."""
        lmp, columns = self._lmp, [ids, x]
        if self._run.is_species_required:
            names = ["type", "molecule"] if lmp.extract_setting("molecule_flag") else ["type"]
            columns += [lmp.numpy.extract_atom(name) for name in names]
        local_columns = [column[:atom_count] for column in columns] if atom_count else None
        messages = self._comm.allgather((local_columns, signals.get_pending_signal()))
        for _, signal_number in messages:
            if signal_number:
                raise Interrupted(signal_number)
        blocks = [block for block, _ in messages if block]
        if not blocks:
            raise UserError("the simulation has no atoms to bias")
        columns = [np.concatenate(arrays) for arrays in zip(*blocks, strict=True)]
        order = np.argsort(columns[0])
        inverse_order = np.empty_like(order)
        inverse_order[order] = np.arange(len(order))
        offset = sum(len(block[0]) for block, _ in messages[: self._comm.rank] if block)
        ids, x, *type_columns = (column.take(order, axis=0) for column in columns)
        type_ids, molecules, *_ = *type_columns, None, None
        lower_bounds, upper_bounds, xy, yz, xz, periodic, _ = lmp.extract_box()
        tilts = np.array([[0, 0, 0], [xy, 0, 0], [xz, yz, 0]])
        cell = np.diag(np.subtract(upper_bounds, lower_bounds)) + tilts
        species = types = None
        if type_ids is not None:
            species, types = self._elements[type_ids], self._type_names[type_ids]
        frame = Frame(x, cell, np.array(periodic, bool), ids, species, molecules, types)
        return frame, inverse_order[offset : offset + atom_count]


def _make_communicator(lmp: Any) -> Communicator:
    if lmp.extract_setting("world_size") == 1:
        return SERIAL
    if (mpi_comm := lmp.get_mpi_comm()) is None:
        message = "LAMMPS runs on several ranks, but cannot use mpi4py"
        raise UserError(message, "Install mpi4py for the MPI library that LAMMPS uses.")
    return MpiCommunicator(mpi_comm.Dup())
