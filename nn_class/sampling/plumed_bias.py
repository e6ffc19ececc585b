"""PLUMED's biases on collective variables, which PLUMED receives through EXTRACV."""

import os
import re
from collections.abc import Mapping
from typing import Any, override

import numpy as np
lazy import plumed

from nn_class.arrays import Floats
from nn_class.errors import StrPath, UserError
from nn_class.sampling.biases import Bias, EngineSettings, validate_variable
from nn_class.sampling.variables import Variable
from nn_class.validation import validate_float

_PLUMED_BOLTZMANN = 0.00831446261815324  # kJ/mol/K, in PLUMED's default units
_RESTART_PATTERN = re.compile(r"^\s*RESTART\b.*$", re.MULTILINE)


class Plumed(Bias):
    """A bias that PLUMED computes (extra `plumed`).

    Args:
        text: PLUMED input in the simulation's units, such as "RESTRAINT ARG=bcc AT=0.8 KAPPA=500".
        variables: The collective variables, by their label in `text`.
        kernel: Path of the PLUMED library. The default is the value of PLUMED_KERNEL.
        log: Path of PLUMED's log file.
        timestep: Time step (ps for ASE). It is required only if the engine does not provide one.

    Raises:
        UserError: If a label or `timestep` is invalid, or `text` contains a UNITS action.
    """

    def __init__(
        self,
        text: str,
        variables: Mapping[str, Variable],
        *,
        kernel: StrPath | None = None,
        log: StrPath = "plumed.log",
        timestep: float | None = None,
    ) -> None:
        if not (variables and all(re.fullmatch(r"[A-Za-z_]\w*", x, re.ASCII) for x in variables)):
            raise UserError(
                "variables must map identifiers to variables", 'Pass {"bcc": variable}.'
            )
        if re.search(r"^\s*(\w+:\s+)?UNITS\b", text, re.MULTILINE):
            raise UserError("text sets UNITS", "Remove UNITS; PLUMED uses the simulation's units.")
        self.variables = tuple(map(validate_variable, variables.values()))
        self._text, self._labels, self._log_path = text, list(variables), os.fspath(log)
        self._kernel_path = None if kernel is None else os.fspath(kernel)
        if timestep is not None:
            timestep = validate_float("timestep", timestep, greater_than=0)
        self._timestep = timestep
        self._instance: Any = None
        self._cache: tuple[int, Floats, tuple[float, Floats]] | None = None  # step, values, result
        # PLUMED keeps pointers to these arrays.
        self._values, self._forces = np.zeros((2, len(variables), 1))
        self._mass, self._position, self._force = np.ones(1), np.zeros((1, 3)), np.zeros((1, 3))

    @override
    def start_run(self, engine: EngineSettings) -> None:
        """Load PLUMED and send it the input.

        Args:
            engine: The simulation's Boltzmann constant and time step.

        Raises:
            UserError: If the time step is unknown, or PLUMED cannot be loaded or rejects the input.
        """
        if (timestep := self._timestep or engine.timestep) is None:
            hint = "Call the calculator's follow(dynamics), or pass Plumed a timestep in ps."
            raise UserError("PLUMED needs the time step, but timestep is None", hint)
        self.finish_run()
        try:
            self._instance = instance = plumed.Plumed(kernel=self._kernel_path)
        except (ImportError, RuntimeError) as error:
            raise UserError(
                f"PLUMED could not be loaded ({error})",
                "Install the 'plumed' extra, and set PLUMED_KERNEL to your libplumedKernel.so.",
            ) from None
        energy_unit = _PLUMED_BOLTZMANN / engine.boltzmann
        instance.cmd("setMDEngine", "nn-class")
        instance.cmd("setMDEnergyUnits", energy_unit)
        instance.cmd("setTimestep", float(timestep))
        instance.cmd("setNatoms", 1)  # a required dummy atom; BiasedRun applies the chain rule
        instance.cmd("setNoVirial")
        instance.cmd("setLogFile", self._log_path)
        instance.cmd("init")
        for name, value, force in zip(self._labels, self._values, self._forces, strict=True):
            instance.cmd(f"setExtraCV {name}", value)
            instance.cmd(f"setExtraCVForce {name}", force)
        # PLUMED does not convert EXTRACV forces, so its energy unit must equal the engine's.
        lines = [f"UNITS ENERGY={energy_unit!r}"]
        lines += _RESTART_PATTERN.findall(self._text)  # RESTART must precede the other actions
        lines += [f"{name}: EXTRACV NAME={name}" for name in self._labels]
        lines += [_RESTART_PATTERN.sub("", self._text), ""]
        self._send_command("readInputLines", "\n".join(lines))

    @override
    def energy(self, values: Floats, step: int) -> tuple[float, Floats]:
        # Consecutive runs evaluate their common step twice, but PLUMED must update only once.
        is_repeated = self._cache is not None and self._cache[0] == step
        if self._cache is not None and is_repeated and np.array_equal(self._cache[1], values):
            return self._cache[2]
        self._values[:, 0], self._forces[:], energy = values, 0, np.zeros(1)
        self._send_command("setStepLong", np.array([step], np.long))
        self._send_command("setMasses", self._mass)
        self._send_command("setPositions", self._position)
        self._send_command("setForces", self._force)
        self._send_command("prepareCalc")
        self._send_command("performCalcNoUpdate")
        self._send_command("getBias", energy)
        if not is_repeated:
            self._send_command("update")
        self._cache = step, values.copy(), (float(energy[0]), -self._forces[:, 0])
        return self._cache[2]

    @override
    def finish_run(self) -> None:
        if self._instance is not None:
            self._instance.cmd("runFinalJobs")
            self._instance.finalize()
        self._instance = self._cache = None

    def _send_command(self, *arguments: object) -> None:
        try:
            self._instance.cmd(*arguments)
        except plumed.PlumedError as error:
            hint = f"See {self._log_path}."
            raise UserError(f"PLUMED reported an error: {str(error).strip()}", hint) from None
