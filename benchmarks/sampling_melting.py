"""The melting point of molybdenum, by metadynamics on Q_BCC and by coexistence. Requires PLUMED."""

import argparse
import os
from pathlib import Path

import numpy as np

from benchmarks.sampling_systems import (
    build_bcc_crystal,
    create_simulation,
    gather_atoms,
    set_npt_fixes,
)
from benchmarks.timing import print_table
from nn_class import Classifier
from nn_class.atoms import PrlDescriptors, classify, describe
from nn_class.formats.logs import read_colvar
from nn_class.sampling import PhaseFraction, Plumed, attach

_BOLTZMANN = 8.617333e-5  # eV/K
_TIMESTEP = 0.005  # ps
_LOG_INTERVAL = 50
_BURN_IN_FRACTION = 0.3  # discarded, because the bias is still growing quickly
_BLOCK_COUNT = 4


def _run_coexistence(initial_temperature: float = 3850) -> list[str]:
    """Relax a half-molten cell at constant enthalpy and zero pressure to the melting point."""
    lmp = create_simulation(
        build_bcc_crystal((6, 6, 24), 3.25), 2 * initial_temperature, timestep=_TIMESTEP
    )
    lmp.commands_string(f"""
        fix move all npt temp {initial_temperature} {initial_temperature} 0.2 aniso 0 0 2
        run 600
        unfix move
        region half block INF INF INF INF {12 * 3.25} INF
        group half region half
        fix move half npt temp 7500 7500 0.2 z 0 0 2
        run 600
        fix move half npt temp {initial_temperature} {initial_temperature} 0.1 z 0 0 2
        run 400
        unfix move
        velocity all create {initial_temperature} 2
        fix move all nph aniso 0 0 2
        run 6000
        fix mean all ave/time 10 400 4000 c_thermo_temp start 7601
    """)
    lmp.command("run 400")
    block_temperatures = []
    for _ in range(_BLOCK_COUNT):
        lmp.command("run 4000")
        block_temperatures.append(lmp.extract_fix("mean", 0, 0))
    solid_fraction = classify(gather_atoms(lmp)).fractions["BCC"]
    return [
        "Coexistence",
        _format_mean_and_error(block_temperatures),
        f"{solid_fraction:.0%} BCC at the end",
    ]


def _train_solid_fraction(lmp, temperature: float) -> PhaseFraction:
    """Train on 5 ps each of crystal and melt at `temperature`, which the example data lack."""
    descriptors, rows = PrlDescriptors(degrees=(4, 6, 8), q_fade_start=3.7, q_cutoff=4.1), []
    for initial_temperature in (temperature, 2 * temperature):
        for stage_temperature in (initial_temperature, temperature):
            set_npt_fixes(lmp, stage_temperature, seed=1)
            lmp.command("run 600")
        for _ in range(40):
            lmp.command("run 25")
            rows.append(describe(gather_atoms(lmp), descriptors))
    table = np.concatenate(rows)
    classifier = Classifier().fit(table, np.repeat(["BCC", "liquid"], len(table) // 2))
    return PhaseFraction("BCC", classifier, descriptors)


def _run_metadynamics(temperature: float, step_count: int, directory: Path) -> None:
    lmp = create_simulation(build_bcc_crystal(5, 3.25), temperature, timestep=_TIMESTEP)
    variable = _train_solid_fraction(lmp, temperature)
    os.chdir(directory)
    plumed_input = f"""
        metad: METAD ARG=bcc SIGMA=0.02 HEIGHT=0.5 PACE=50 BIASFACTOR=20 TEMP={temperature} ...
            GRID_MIN=-0.1 GRID_MAX=1.1 GRID_BIN=600
        ...
    """
    bias = Plumed(plumed_input, {"bcc": variable})
    with attach(lmp, bias, "COLVAR", every=_LOG_INTERVAL):
        lmp.command("thermo_style custom step pe")
        lmp.command("variable unbiased equal pe-f_nn_class")
        lmp.command(
            f"fix energies all print {_LOG_INTERVAL} '${{unbiased}}' file energies screen no"
        )
        lmp.command(f"run {step_count}")
    lmp.close()


def _estimate_melting_point(temperature: float, directory: Path) -> list[str]:
    """Solve G(liquid) - G(solid) = dH (1 - T / Tm) for Tm. The hills sum to -G."""
    log, hills = read_colvar(directory / "COLVAR"), read_colvar(directory / "HILLS")
    bcc_fraction, energies = (
        log["judge.BCC"],
        np.loadtxt(directory / "energies")[-len(log["step"]) :],
    )
    is_liquid, is_solid = bcc_fraction < 0.05, bcc_fraction > 0.8
    transition_count = np.count_nonzero(
        np.diff(bcc_fraction[is_liquid | (bcc_fraction > 0.95)] > 0.5)
    )
    if not is_solid.any():
        return [f"Metadynamics at {temperature:.0f} K", "", "No crystallisation"]
    grid, thermal_energy = np.linspace(0, 1, 201), _BOLTZMANN * temperature
    gaussians = np.exp(-(((grid - hills["bcc"][:, None]) / hills["sigma_bcc"][:, None]) ** 2) / 2)
    log_weights = np.cumsum(hills["height"][:, None] * gaussians, axis=0) / thermal_energy
    threshold = (np.median(log["Q_BCC"][is_liquid]) + np.median(log["Q_BCC"][is_solid])) / 2
    liquid_log_weight, solid_log_weight = (
        np.logaddexp.reduce(log_weights[:, mask], axis=1)
        for mask in (grid < threshold, grid >= threshold)
    )
    free_energy_differences = (
        thermal_energy
        * (solid_log_weight - liquid_log_weight)[int(_BURN_IN_FRACTION * len(liquid_log_weight)) :]
    )
    latent_heat = energies[is_liquid].mean() - energies[is_solid].mean()
    melting_points = [
        temperature / (1 - block.mean() / latent_heat)
        for block in np.array_split(free_energy_differences, _BLOCK_COUNT)
    ]
    mean_difference = free_energy_differences.mean()
    note = f"{transition_count} complete transitions; liquid minus solid {mean_difference:.1f} eV"
    return [f"Metadynamics at {temperature:.0f} K", _format_mean_and_error(melting_points), note]


def _format_mean_and_error(values: list[float]) -> str:
    return f"{np.mean(values):.0f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.0f} K"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--temperatures", type=float, nargs="*", default=[3650, 3750, 3950])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--output-directory", type=Path, default=Path("build/melting"))
    parser.add_argument("--no-coexistence", action="store_true")
    arguments = parser.parse_args()
    rows, output_directory = (
        [] if arguments.no_coexistence else [_run_coexistence()],
        arguments.output_directory.resolve(),
    )
    for temperature in arguments.temperatures:
        (directory := output_directory / f"{temperature:.0f}").mkdir(parents=True, exist_ok=True)
        _run_metadynamics(temperature, arguments.steps, directory)
        rows.append(_estimate_melting_point(temperature, directory))
    print_table(["Method", "Melting point", "Notes"], rows)


if __name__ == "__main__":
    main()
