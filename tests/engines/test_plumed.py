"""Collective variables in a real PLUMED kernel."""

import lammps_job
import numpy as np
import pytest
from sampling_support import assert_close, make_phase_fraction, make_triclinic_crystal

from nn_class.errors import UserError
from nn_class.formats.logs import read_colvar
from nn_class.sampling import BiasCalculator, Plumed, Restraint, attach
from nn_class.sampling.biases import EngineSettings

pytestmark = pytest.mark.filterwarnings("ignore::nn_class.sampling.Disagreement")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_plumed_restraint_matches_restraint():
    first_variable, second_variable = make_phase_fraction(), make_phase_fraction("scale-free")
    plumed_bias = Plumed(
        "RESTRAINT ARG=a,b AT=0.9,0.1 KAPPA=100,30",
        {"a": first_variable, "b": second_variable},
        timestep=1,
    )
    restraints, atoms = (
        Restraint(first_variable, 0.9, 100) + Restraint(second_variable, 0.1, 30),
        make_triclinic_crystal(),
    )
    for name in ("energy", "forces", "stress"):
        assert_close(
            *(BiasCalculator(bias).get_property(name, atoms) for bias in (plumed_bias, restraints))
        )


@pytest.mark.parametrize("boltzmann", [8.617333e-5, 0.0019872, 1.0])  # metal, real and lj units
def test_well_tempered_hill_height_is_correct_in_each_unit_system(boltzmann):
    height = 300 * boltzmann
    text = f"METAD ARG=q SIGMA=0.1 HEIGHT={height} PACE=1 BIASFACTOR=3 TEMP=300"
    bias = Plumed(text, {"q": make_phase_fraction()})
    bias.start_run(EngineSettings(boltzmann, 0.002))
    for step in (0, 1, 1, 2):  # there is no hill at the first step, nor at a repeated one
        bias.energy(np.array([0.5]), step)
    energy, gradient = bias.energy(np.array([0.6]), 3)
    bias.finish_run()
    expected = height * (1 + np.exp(-1 / 2)) * np.exp(-0.5)
    assert (energy, *gradient) == pytest.approx([expected, -10 * expected], rel=3e-3)


def test_metadynamics_resumes_after_restart():
    text = "METAD ARG=q SIGMA=0.1 HEIGHT=0.2 PACE=5"
    lmp = lammps_job.create_crystal()
    lmp.command("fix move all nve")
    for lines in (text, f"RESTART\n{text}"):
        with attach(lmp, Plumed(lines, {"q": make_phase_fraction()}), "COLVAR", every=5):
            lmp.commands_list(["run 10", "run 10"])
    assert read_colvar("HILLS")["time"] == pytest.approx(0.005 * np.arange(1, 9))
    assert read_colvar("COLVAR")["bias"][0] > 0.1


def test_extended_lagrangian_conserves_total_energy():
    text = """
        ex: EXTENDED_LAGRANGIAN ARG=q KAPPA=2000 TAU=0.1
        RESTRAINT ARG=ex.q_fict AT=0.2 KAPPA=50
        PRINT ARG=q,ex.q_fict,ex.q_vfict FILE=fictitious FMT=%.9f
    """
    lmp, total_energies = lammps_job.create_crystal(), []
    lmp.commands_list(["fix move all nve", "timestep 0.0005"])
    with attach(lmp, Plumed(text, {"q": make_phase_fraction()})):
        for _ in range(12):
            lmp.command("run 10")
            total_energies.append(lmp.get_thermo("pe") + lmp.get_thermo("ke"))
        lmp.command("run 1")  # PLUMED prints a velocity one step late
    mass = 2000 * (0.1 / (2 * np.pi)) ** 2
    kinetic_energies = mass / 2 * read_colvar("fictitious")["ex.q_vfict"][11::10] ** 2
    assert np.ptp(total_energies + kinetic_energies) < 0.05 * np.ptp(kinetic_energies)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("RESTRAINT ARG=absent AT=0 KAPPA=1", {"timestep": 1}, "absent"),
        ("UNITS LENGTH=A", {}, "sets UNITS"),
        ("", {}, "time step"),
        ("", {"timestep": 1, "kernel": "absent.so"}, "PLUMED_KERNEL"),
    ],
)
def test_invalid_arguments_raise_user_error(text, options, message):
    with pytest.raises(UserError, match=message):
        BiasCalculator(Plumed(text, {"q": make_phase_fraction()}, **options)).get_forces(
            make_triclinic_crystal()
        )
