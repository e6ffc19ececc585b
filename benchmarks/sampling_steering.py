"""Test with OVITO's template matching (PTM) whether a moving restraint produces stable BCC."""

import argparse
import itertools
import time
import warnings

from benchmarks import atoms_ovito
from benchmarks.sampling_systems import (
    build_bcc_crystal,
    create_simulation,
    gather_atoms,
    load_interface,
    set_npt_fixes,
    train_example_network,
)
from benchmarks.timing import print_table
from nn_class.sampling import Disagreement, PhaseFraction, Restraint, attach
from nn_class.sampling.variables import DEFAULT_SOFTENING

_BIASED_STEP_COUNTS = {"interface": 3000, "liquid": 10_000}
_UNBIASED_STEP_COUNT = 1500


def equilibrate_system(system: str, seed: int):
    """Return a LAMMPS instance of `system` ("interface" or "liquid"), equilibrated with `seed`."""
    if system == "interface":
        lmp = create_simulation(load_interface(), 600, seed)
        set_npt_fixes(lmp, 600, seed, "aniso")
        lmp.command("run 200")
        return lmp
    lmp = create_simulation(build_bcc_crystal(6), 2800, seed)
    for temperature in (7000, 2800):
        set_npt_fixes(lmp, temperature, seed)
        lmp.command("run 1000")
    return lmp


def format_ptm_bcc_fraction(lmp) -> str:
    """Return the fraction of the atoms in `lmp` that PTM classifies as BCC, to two decimals."""
    labels = atoms_ovito.classify_with_ptm(atoms_ovito.make_data_collection(gather_atoms(lmp)))
    return f"{(labels == 1).mean():.2f}"


def _run_steered_dynamics(lmp, system: str, variable: PhaseFraction) -> None:
    if system == "interface":
        with attach(lmp, Restraint(variable, 1, 3000, steps=2500)):
            lmp.command("run 3000")
        return
    with attach(lmp, Restraint(variable, 1, 500, steps=2000)):
        lmp.command("run 2000")
    # The crystal grows misaligned with the cell, so allow the cell to tilt. Then bias with the
    # built-in network, which is more sensitive to defects.
    lmp.commands_list(["unfix barostat", "change_box all triclinic"])
    lmp.command("fix barostat all nph tri 0 0 2")
    with attach(lmp, Restraint(PhaseFraction("BCC"), 1, 5000, steps=3000)):
        lmp.command("run 8000")


def _evaluate_steering(system: str, network: str, softening: float, seed: int) -> list[object]:
    start_time, lmp = time.process_time(), equilibrate_system(system, seed)
    initial_fraction = format_ptm_bcc_fraction(lmp)
    with warnings.catch_warnings(record=True) as recorded_warnings:
        warnings.simplefilter("always", Disagreement)
        if network == "none":
            lmp.command(f"run {_BIASED_STEP_COUNTS[system]}")
        else:
            options = train_example_network() if network == "example" else {}
            _run_steered_dynamics(lmp, system, PhaseFraction("BCC", softening=softening, **options))
    biased_fraction = format_ptm_bcc_fraction(lmp)
    lmp.command(f"run {_UNBIASED_STEP_COUNT}")
    has_warned = any(warning.category is Disagreement for warning in recorded_warnings)
    seconds = f"{time.process_time() - start_time:.0f} s"
    return [
        initial_fraction,
        biased_fraction,
        format_ptm_bcc_fraction(lmp),
        "yes" if has_warned else "no",
        seconds,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", default=list(_BIASED_STEP_COUNTS))
    parser.add_argument(
        "--networks", nargs="+", default=["none", "example"], help="none, example or built-in"
    )
    parser.add_argument("--softenings", nargs="+", type=float, default=[DEFAULT_SOFTENING])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    cases = itertools.product(*vars(parser.parse_args()).values())
    header = [
        "System",
        "Network",
        "Softening",
        "Seed",
        "Initial",
        "After bias",
        "After release",
        "Warned",
        "Time",
    ]
    print_table(header, ([*case, *_evaluate_steering(*case)] for case in cases))


if __name__ == "__main__":
    main()
