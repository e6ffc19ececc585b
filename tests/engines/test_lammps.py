"""Biases in a real LAMMPS."""

import os
import signal
import subprocess
import sys

import lammps_job
import numpy as np
import pytest
from ase import units
from sampling_support import assert_close, make_phase_fraction
from support import MPIRUN, REPOSITORY_ROOT

from nn_class import Classifier
from nn_class.errors import UserError
from nn_class.formats.logs import read_colvar
from nn_class.sampling import BiasCalculator, PhaseFraction, Restraint, attach
from nn_class.trajectories.reader import read_first_frame

pytestmark = pytest.mark.filterwarnings("ignore::nn_class.sampling.Disagreement")


@pytest.fixture
def lmp():
    with lammps_job.create_crystal() as instance:
        instance.command("fix move all nve")
        yield instance


def test_energy_forces_and_pressure_match_ase_calculator():
    lmp = lammps_job.create_crystal("zero 3.0", "")
    bias = Restraint(make_phase_fraction("chemical-order"), 0.9, 100) + Restraint(
        make_phase_fraction(types="Ni"), 0, 9
    )
    lmp.command("velocity all set 0 0 0")
    with attach(lmp, bias, elements=["Ni", "Al"], precision="double"):
        lmp.command("run 0")
        atoms, forces = lammps_job.gather_atoms_and_forces(lmp)
        atoms.calc = BiasCalculator(bias)
        assert lmp.get_thermo("pe") == pytest.approx(atoms.get_potential_energy())
        assert_close(forces, atoms.get_forces())
        pressure = [lmp.get_thermo(f"p{axes}") for axes in ("xx", "yy", "zz", "yz", "xz", "xy")]
        assert_close(pressure, -atoms.get_stress() / units.bar, 1e-5)
        assert lmp.extract_fix("nn_class", 0, 1, 0) == pytest.approx(bias.variables[0](atoms))
    lmp.command("run 0")
    assert lmp.get_thermo("pe") == 0


@pytest.mark.parametrize("name", ["prl", "scale-free"])
def test_energy_is_conserved(lmp, name):
    attach(lmp, Restraint(make_phase_fraction(name), 0.1, 100))
    total_energies, bias_energies = [], []
    for _ in range(6):
        lmp.command("run 20")
        total_energies.append(lmp.get_thermo("pe") + lmp.get_thermo("ke"))
        bias_energies.append(lmp.extract_fix("nn_class", 0, 0))
    assert np.ptp(total_energies) < 0.03 * np.ptp(bias_energies)


class FailingRestraint(Restraint):
    error_class = ZeroDivisionError

    def energy(self, values, step):
        if step == self.failing_step and self.error_class is KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
        elif step == self.failing_step:
            raise self.error_class
        return super().energy(values, step)


@pytest.mark.parametrize(
    ("command", "step", "error_class"),
    [
        ("run 500", 3, ZeroDivisionError),
        ("run 0", 0, ZeroDivisionError),
        ("minimize 0 0 500 500", 2, ZeroDivisionError),
        ("run 500", 3, KeyboardInterrupt),
    ],
)
def test_exception_in_bias_halts_run(lmp, command, step, error_class):
    bias = FailingRestraint(make_phase_fraction(), 0.1, 100)
    bias.failing_step, bias.error_class = step, error_class
    with attach(lmp, bias), pytest.raises(error_class):
        lmp.commands_string(command)
    final_step = lmp.extract_global("ntimestep")
    assert step <= final_step <= step + 1
    lmp.command("run 5")
    assert lmp.extract_global("ntimestep") == final_step + 5


def test_two_ranks_match_serial_forces_and_both_raise(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    serial_forces = lammps_job.compute_biased_forces()
    result = subprocess.run(
        [*MPIRUN, "-n", "2", sys.executable, lammps_job.__file__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.stdout.count("stopped: cannot write") == 2, result.stderr
    assert_close(np.load("forces.npy"), serial_forces, 1e-9)
    assert read_colvar("COLVAR")["step"].tolist() == [0, 5, 10]


def test_invalid_arguments_raise_user_error(lmp):
    bias = Restraint(make_phase_fraction(), 0.1, 100)
    with pytest.raises(UserError, match="must be a lammps object"):
        attach(bias, lmp)
    with pytest.raises(UserError, match="all 2 LAMMPS types, got 1"):
        attach(lmp, bias, elements="Mo")
    attach(lmp, bias)
    with pytest.raises(UserError, match="already attached"):
        attach(lmp, bias)


def test_molecular_forces_match_variable_gradient():
    directory = REPOSITORY_ROOT / "tests" / "molecules" / "data"
    frame = read_first_frame(directory / "I_200.dump.gz").parse_atoms()
    variable = PhaseFraction(
        str(Classifier.load(directory / "urea.dat").classes_[0]), directory / "urea.dat"
    )
    (x, _, _), (xy, y, _), (xz, yz, z) = frame.cell
    lmp = lammps_job.lammps(cmdargs=["-screen", "none", "-log", "none"])
    lmp.commands_list(["atom_style molecular", "atom_modify map yes", "units real"])
    lmp.commands_list([f"region box prism 0 {x} 0 {y} 0 {z} {xy} {xz} {yz}", "create_box 5 box"])
    type_ids = frame.species.astype(int).tolist()
    lmp.create_atoms(len(frame), frame.ids.tolist(), type_ids, frame.positions.ravel().tolist())
    for atom, molecule in zip(frame.ids, frame.molecules, strict=True):
        lmp.command(f"set atom {atom} mol {molecule}")
    lmp.commands_list(["mass * 12", "pair_style zero 3.0", "pair_coeff * *"])
    with (
        attach(lmp, Restraint(variable, 0, 100)),
        pytest.warns(UserWarning, match="no independent"),
    ):
        lmp.command("run 0")
    forces = np.reshape(lmp.gather_atoms("f", 1, 3), (-1, 3))[frame.ids - 1]
    assert_close(forces, -100 * variable(frame) * variable.gradient(frame).positions)
