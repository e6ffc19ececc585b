"""Biases in ASE, and their log."""

import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.mixing import SumCalculator
from ase.md import VelocityVerlet
from sampling_support import (
    assert_close,
    compute_central_differences,
    make_phase_fraction,
    make_triclinic_crystal,
    train_classifier,
)
from support import REPOSITORY_ROOT

from nn_class.errors import UserError
from nn_class.formats.logs import read_colvar
from nn_class.geometry.frame import as_frame
from nn_class.plots.colvar import make_log_figure, plot_log
from nn_class.sampling import Bias, BiasCalculator, Disagreement, PhaseFraction, Restraint
from nn_class.sampling.biases import EngineSettings
from nn_class.sampling.run import BiasMonitor


def test_bias_sum_forces_and_stress_match_central_differences():
    shared_variable = make_phase_fraction()
    restraint_arguments = [
        (shared_variable, 0.9, 300),
        (shared_variable, 0.1, 50),
        (make_phase_fraction("scale-free"), 0.2, 100),
    ]
    first_restraint, second_restraint, third_restraint = (
        Restraint(*arguments) for arguments in restraint_arguments
    )
    atoms = make_triclinic_crystal()
    atoms.calc = calculator = BiasCalculator(first_restraint + second_restraint + third_restraint)
    expected = sum(
        strength / 2 * (variable(atoms) - at) ** 2 for variable, at, strength in restraint_arguments
    )
    assert atoms.get_potential_energy() == pytest.approx(expected)
    forces, stress = atoms.get_forces(), atoms.get_stress(voigt=False)
    grad_positions, grad_strain = compute_central_differences(
        calculator.get_potential_energy, atoms
    )
    assert_close(forces[:3], -grad_positions)
    assert_close(stress * atoms.get_volume(), grad_strain)


@pytest.mark.parametrize("name", ["prl", "scale-free"])
def test_single_precision_forces_match_double(name):
    bias, atoms = Restraint(make_phase_fraction(name), 0.9, 100), make_triclinic_crystal(3)
    actual, expected = (
        BiasCalculator(bias, precision=precision).get_forces(atoms)
        for precision in ("single", "double")
    )
    assert_close(actual, expected, 2e-4)


def test_moving_restraint_interpolates_centre():
    for start, centres in [(None, [0.2, 0.35, 0.8, 0.8]), (0, [0, 0.2, 0.8, 0.8])]:
        bias = Restraint(make_phase_fraction(), at=0.8, strength=10, steps=100, start=start)
        bias.start_run(EngineSettings(1, 1))
        for step, centre in zip([500, 525, 600, 900], centres, strict=True):
            energy, gradient = bias.energy(np.array([0.2]), step)
            assert (energy, *gradient) == pytest.approx([5 * (0.2 - centre) ** 2, 2 - 10 * centre])


def test_biased_dynamics_conserve_energy_and_write_log(tmp_path):
    atoms, log_path = bulk("Cu", cubic=True) * 2, tmp_path / "COLVAR"
    atoms.rattle(0.12, seed=1)
    log_path.write_text("an earlier run")
    calculator = BiasCalculator(Restraint(PhaseFraction("FCC"), 0.3, 2000), log_path, every=5)
    atoms.calc = SumCalculator([EMT(), calculator])
    dynamics = VelocityVerlet(atoms, 0.25 * units.fs)
    calculator.follow(dynamics)
    initial_energy = atoms.get_total_energy()
    dynamics.run(10)
    dynamics.run(10)
    columns = read_colvar(log_path)
    assert columns["step"].tolist() == [0, 5, 10, 15, 20]
    assert columns["bias"] == pytest.approx(1000 * (columns["Q_FCC"] - 0.3) ** 2, rel=1e-5)
    assert abs(atoms.get_total_energy() - initial_energy) < 0.05 * np.ptp(columns["bias"])
    assert columns["judge.FCC"][0] > 0.9 < columns["biased.FCC"][0]
    assert (tmp_path / "COLVAR.bak1").read_text() == "an earlier run"
    labels = [line.get_label() for line in make_log_figure(columns).axes[0].lines]
    assert labels[:2] == ["FCC, biased network", "FCC, judge"]
    plot_log(log_path, tmp_path / "log.png")
    assert (tmp_path / "log.png").read_bytes().startswith(b"\x89PNG")


def evaluate_displaced_frames(atoms, calculator, step_count):
    for _ in range(step_count):
        atoms.rattle(1e-3, rng=np.random.default_rng(0))
        calculator.get_forces(atoms)


@pytest.mark.filterwarnings("error")
def test_persistent_misclassification_warns():
    variable = make_phase_fraction()
    solid = bulk("Mo", cubic=True, a=3.15) * 3
    solid.rattle(0.08, seed=0)
    evaluate_displaced_frames(solid, BiasCalculator(Restraint(variable, 1, 1), every=1), 4)
    # With its outputs swapped, the network misclassifies every liquid as BCC.
    liquid = ase.io.read(
        REPOSITORY_ROOT / "tests/data/frames/LIQ_3500.dump.gz", format="lammps-dump-text"
    )
    variable.output_indices = [1]
    calculator = BiasCalculator(Restraint(variable, 1, 1), every=1)
    evaluate_displaced_frames(liquid, calculator, 2)
    with pytest.warns(Disagreement, match="at step 2, .* BCC, but the judge network 0%"):
        evaluate_displaced_frames(liquid, calculator, 1)


class NonFiniteBias(Bias):
    variables = (PhaseFraction("BCC"),)

    def energy(self, values, step):
        return np.nan, values


@pytest.mark.parametrize(
    ("make_object", "message"),
    [
        (lambda: Restraint("BCC", 0.8, 500), "must be a collective variable"),
        (lambda: Restraint(make_phase_fraction(), 0.8, -5), ">= 0"),
        (lambda: Restraint(make_phase_fraction(), np.nan, 5), "finite"),
        (lambda: BiasCalculator(make_phase_fraction()), "must be a Bias"),
        (lambda: BiasCalculator(NonFiniteBias(), "/absent/COLVAR"), "cannot write"),
        (lambda: BiasCalculator(NonFiniteBias()).get_forces(make_triclinic_crystal()), "at step 0"),
        (
            lambda: BiasCalculator(
                Restraint(make_phase_fraction("scale-free"), 1, 1),
                judge=train_classifier("scale-free"),
            ),
            "must differ from the biased network",
        ),
    ],
)
def test_invalid_arguments_raise_user_error(make_object, message):
    with pytest.raises(UserError, match=message):
        make_object()


@pytest.mark.filterwarnings("error")
def test_intermittent_misclassification_does_not_warn():
    monitor = BiasMonitor([PhaseFraction("BCC")], None, 1, None)
    frame = as_frame(bulk("Mo", cubic=True))

    # The judge finds only BCC, so at most two consecutive checks disagree.
    for step, bcc_fraction in enumerate([0, 0, 1, 0, 0]):
        monitor.record_step(frame, step, np.zeros(1), 0, [np.array([bcc_fraction])])
