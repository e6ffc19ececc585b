"""The effect of softening on a variable's range and gradient, in liquid molybdenum at 2800 K."""

import warnings

import numpy as np

from benchmarks.sampling_steering import equilibrate_system, format_ptm_bcc_fraction
from benchmarks.sampling_systems import (
    build_bcc_crystal,
    create_simulation,
    gather_atoms,
    set_npt_fixes,
    train_example_network,
)
from benchmarks.timing import print_table
from nn_class.sampling import Disagreement, PhaseFraction, Restraint, attach


def _evaluate_softening(network: str, softening: float, solid) -> list[object]:
    options = train_example_network() if network == "example" else {}
    variable, lmp = (
        PhaseFraction("BCC", softening=softening, **options),
        equilibrate_system("liquid", 4),
    )
    liquid = gather_atoms(lmp)
    gradient_norm = np.linalg.norm(variable.gradient(liquid).positions) * len(liquid) ** 0.5
    with attach(lmp, Restraint(variable, 1, 500, steps=2000)):
        lmp.command("run 2000")
    value_range = f"{variable(liquid):.2f} to {variable(solid):.2f}"
    return [network, softening, value_range, f"{gradient_norm:.2g}", format_ptm_bcc_fraction(lmp)]


def main() -> None:
    warnings.simplefilter("ignore", Disagreement)
    lmp = create_simulation(build_bcc_crystal(6), 2800)
    set_npt_fixes(lmp, 2800, seed=4)
    lmp.command("run 500")
    cases = [
        (network, softening) for network in ("built-in", "example") for softening in (1, 2, 3, 5)
    ]
    header = [
        "Network",
        "Softening",
        "Q, liquid to crystal",
        "Gradient in the liquid",
        "BCC by PTM",
    ]
    print_table(header, [_evaluate_softening(*case, gather_atoms(lmp)) for case in cases])


if __name__ == "__main__":
    main()
