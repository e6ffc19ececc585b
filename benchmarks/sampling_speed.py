"""The cost of a bias relative to EAM, JAX and PLUMED, its MPI scaling, and its energy drift."""

import argparse
import json
import os
import sys
import time
from functools import partial

import numpy as np
lazy from mpi4py import MPI

from benchmarks.timing import measure_min_times, print_table, run_command
lazy from benchmarks import sampling_baselines
lazy from benchmarks.sampling_systems import (
    build_bcc_crystal,
    create_simulation,
    gather_atoms,
    train_example_network,
)
lazy from nn_class.geometry.frame import as_frame
lazy from nn_class.parallel import SERIAL
lazy from nn_class.sampling import PhaseFraction, Restraint, attach
lazy from nn_class.sampling.variables import FractionEvaluator

_STEP_COUNT = 40


def _create_hot_crystal(repeats, timestep=0.002):

    lmp = create_simulation(build_bcc_crystal(repeats, 3.17), 3000, timestep=timestep)
    lmp.commands_list(["fix move all nve", "run 100"])
    return lmp


def _make_bcc_fraction(network: str):

    return PhaseFraction("BCC", **(train_example_network() if network == "PRL" else {}))


def _create_biased_simulation(repeats, network: str):

    lmp, variable = _create_hot_crystal(repeats), _make_bcc_fraction(network)
    attach(lmp, Restraint(variable, at=0.8, strength=500))
    lmp.command("run 1")
    return lmp


def _measure_costs(repeats, library_path: str | None) -> list[str]:
    """Return a table row of costs in µs per atom, for a crystal of `repeats` unit cells.

    The costs within a run include neighbour list rebuilds, the callback and the reference model.
    """
    simulations = {
        "EAM": _create_hot_crystal(repeats),
        **{name: _create_biased_simulation(repeats, name) for name in ("PRL", "built-in")},
    }
    atoms, variable = gather_atoms(simulations["EAM"]), _make_bcc_fraction("PRL")
    evaluators = {
        "JAX harmonics": sampling_baselines.make_jax_evaluator(
            atoms, variable, use_bond_angles=False
        ),
        "JAX angles": sampling_baselines.make_jax_evaluator(atoms, variable, use_bond_angles=True),
    }
    expected_gradient = variable.gradient(atoms).positions.T
    for evaluate_baseline in evaluators.values():
        assert (
            np.abs(evaluate_baseline()[1] - expected_gradient).max()
            < 0.01 * np.abs(expected_gradient).max()
        )
    evaluators["Q6"] = sampling_baselines.make_plumed_evaluator(atoms, library_path)
    frame = as_frame(atoms, True)
    evaluate = FractionEvaluator(variable.softened_model, SERIAL, np.float32)
    evaluators["fixed lists"] = lambda: evaluate(frame).backward(
        np.eye(5)[variable.output_indices[0]]
    )
    step_counts = {"EAM": _STEP_COUNT, "PRL": _STEP_COUNT, "built-in": _STEP_COUNT // 4}
    calls = {
        name: partial(lmp.command, f"run {step_counts[name]} pre no post no")
        for name, lmp in simulations.items()
    }
    min_times = measure_min_times(calls, round_count=3) | measure_min_times(
        evaluators, round_count=7
    )
    costs = {
        name: 1e6 * seconds / step_counts.get(name, 1) / len(atoms)
        for name, seconds in min_times.items()
    }
    eam_cost, jax_cost = costs["EAM"], min(costs["JAX harmonics"], costs["JAX angles"])
    prl_cost, built_in_cost = costs["PRL"] - eam_cost, costs["built-in"] - eam_cost
    return [
        f"{len(atoms):,}",
        f"{eam_cost:.1f}",
        *(
            f"{cost:.1f} ({cost / eam_cost:.1f} EAM steps)"
            for cost in (costs["fixed lists"], prl_cost, built_in_cost)
        ),
        *(f"{cost:.0f} ({cost / costs['fixed lists']:.1f}x)" for cost in (jax_cost, costs["Q6"])),
    ]


def _run_mpi_worker() -> None:
    """Print the seconds per biased step and the forces of the first step, as JSON."""
    lmp = _create_biased_simulation((18, 18, 19), "PRL")
    forces = list(lmp.gather_atoms("f", 1, 3))
    step_times = []
    for _ in range(3):
        start_time = time.perf_counter()
        lmp.command(f"run {_STEP_COUNT} pre no post no")
        step_times.append((time.perf_counter() - start_time) / _STEP_COUNT)
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps([min(step_times), forces]))


def _benchmark_mpi_scaling() -> None:
    command = [sys.executable, "-m", "benchmarks.sampling_speed", "--benchmarks", "mpi-worker"]
    (serial_seconds, serial_forces), (parallel_seconds, parallel_forces) = (
        json.loads(run_command(["mpirun", "-n", str(rank_count), *command], rank_count).output)
        for rank_count in (1, 2)
    )
    max_difference = np.abs(np.subtract(serial_forces, parallel_forces)).max()
    row = [
        f"{1e3 * serial_seconds:.0f} ms",
        f"{1e3 * parallel_seconds:.0f} ms",
        f"{serial_seconds / parallel_seconds:.2f}",
    ]
    header = [
        "One step of 12,312 atoms, one rank",
        "Two ranks",
        "Speedup",
        "Maximum force difference",
    ]
    print_table(header, [[*row, f"{max_difference:.0e} eV/Å"]])


def _measure_energy_drift(network: str, timestep_fs: int) -> list[str]:
    """Return a table row with the drift of 686 atoms over 5 ps of NVE dynamics.

    The restraint's derivative with respect to the variable is 0.2 eV per atom.
    """
    lmp, total_energies = _create_hot_crystal(7, timestep_fs / 1000), []
    if network != "No bias":
        variable = _make_bcc_fraction(network)
        attach(lmp, Restraint(variable, at=variable(gather_atoms(lmp)) + 1, strength=0.2 * 686))
    lmp.command("run 100")
    for _ in range(100):
        lmp.command(f"run {50 // timestep_fs}")
        total_energies.append((lmp.get_thermo("pe") + lmp.get_thermo("ke")) / 686 * 1000)
    slope = np.polyfit(0.05 * np.arange(100), total_energies, 1)[0]
    return [network, f"{timestep_fs} fs", f"{slope:.4f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--q6", help="a library with PLUMED's Q6, if the kernel lacks it")
    parser.add_argument("--benchmarks", nargs="+", default=["scaling", "costs", "drift"])
    arguments = parser.parse_args()
    if "mpi-worker" in arguments.benchmarks:
        return _run_mpi_worker()
    # Run this first: mpirun cannot be started once a lazy import has initialised MPI.
    if "scaling" in arguments.benchmarks:
        _benchmark_mpi_scaling()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    if "costs" in arguments.benchmarks:
        header = [
            "Atoms",
            "EAM, µs per atom",
            "PRL set",
            "In a run",
            "Built-in",
            "JAX",
            "PLUMED's Q6",
        ]
        print_table(
            header, [_measure_costs(repeats, arguments.q6) for repeats in (6, 9, (18, 18, 19))]
        )
    if "drift" in arguments.benchmarks:
        cases = [("No bias", 2), ("PRL", 2), ("built-in", 2), ("built-in", 1)]
        print_table(
            ["Network", "Time step", "Drift, meV per atom per ps"],
            [_measure_energy_drift(*case) for case in cases],
        )


if __name__ == "__main__":
    main()
