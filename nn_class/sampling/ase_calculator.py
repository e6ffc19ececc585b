"""A bias as an ASE calculator (extra `atoms`)."""

from collections.abc import Sequence

from ase import Atoms, units
from ase.calculators.calculator import Calculator, all_changes
lazy from ase.md.md import MolecularDynamics

from nn_class.errors import StrPath
from nn_class.geometry.frame import as_frame
from nn_class.parallel import SERIAL
from nn_class.sampling.biases import Bias, EngineSettings
from nn_class.sampling.run import BiasedRun, Precision
lazy from nn_class.classifier import Classifier


class BiasCalculator(Calculator):
    """Energy (eV), forces (eV/Å) and stress (eV/Å³) of a bias, for ASE's `SumCalculator`.

    Each new configuration counts as one step, unless `follow` was called.

    Args:
        bias, log, every, judge, precision: As in `attach`, which also lists the errors.

    Example:
        >>> from ase.build import bulk
        >>> from nn_class.sampling import PhaseFraction, Restraint
        >>> calculator = BiasCalculator(Restraint(PhaseFraction("FCC"), at=1, strength=10))
        >>> calculator.get_forces(bulk("Fe", cubic=True)).shape
        (2, 3)
    """

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(
        self,
        bias: Bias,
        log: StrPath | None = None,
        *,
        every: int = 100,
        judge: StrPath | Classifier | None = None,
        precision: Precision = "double",
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dynamics: MolecularDynamics | None = None
        self._step = -1
        self._run = BiasedRun(bias, log, every, judge, self._get_engine_settings, precision, SERIAL)

    def follow(self, dynamics: MolecularDynamics) -> None:
        """Take the step number and the time step from an integrator.

        Args:
            dynamics: The ASE molecular dynamics object that moves the atoms.
        """
        self._dynamics, self._step = dynamics, dynamics.nsteps

        def advance_step() -> None:  # ASE calls this before the first step and after each step
            self._step = dynamics.nsteps + 1

        dynamics.attach(advance_step)  # type: ignore[no-untyped-call]

    def close(self) -> None:
        """Finalise the bias, so that PLUMED flushes its files."""
        self._run.finish_run()

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        """Store all properties in `results`.

        Args:
            atoms, properties, system_changes: As in ASE's `Calculator.calculate`.
        """
        super().calculate(atoms, properties, system_changes)  # type: ignore[no-untyped-call]
        assert self.atoms is not None
        if self._dynamics is None and system_changes:
            self._step += 1
        frame = as_frame(self.atoms, not self._run.is_species_required)
        energy, forces, virial, _ = self._run.compute_bias(frame, self._step)
        self.results = {"energy": energy, "free_energy": energy, "forces": forces}
        if self.atoms.cell.rank == 3:
            voigt_virial = virial[[0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]]
            self.results["stress"] = -voigt_virial / self.atoms.cell.volume

    def _get_engine_settings(self) -> EngineSettings:
        timestep_ps = None if self._dynamics is None else self._dynamics.dt / (1000 * units.fs)
        return EngineSettings(units.kB, timestep_ps)
