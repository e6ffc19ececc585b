"""Accuracy on simulations of `learn` trained on unit cells: ``python -m benchmarks.learn``.

Requires LAMMPS. ``--speed`` times `learn` and its networks instead, and requires `ovito`.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import ase.io
import numpy as np
lazy from matplotlib.figure import Figure

from benchmarks import learn_runs
from benchmarks.timing import measure_min_times, print_table, run_command
from datasets.dynamics import Run, load_snapshots
from datasets.evaluation_runs import (
    generate_dc3_runs,
    generate_evaluation_runs,
    generate_nonmetal_liquid_runs,
)
from datasets.prototypes import build_prototype
from nn_class.atoms import classify, classify_frames, learn
lazy from benchmarks import atoms_ovito
lazy from nn_class.plots import save_figure

LATTICES = ("BCC", "FCC", "HCP", "A15", "diamond", "hexagonal diamond")
TITANIUM_PHASES = ("omega", "BCC", "HCP")
UNCOMMON_CRYSTALS = ("C14 Laves", "C15 Laves", "sigma", "alpha uranium", "white tin")
COMPOUNDS = ("B2", "L10", "L12", "rock salt", "zinc blende")
_MAX_BOUNDARY_DISTANCE, _MIN_BULK_DISTANCE = 2.0, 6.0  # Å from an antiphase boundary


def _learn_prototypes(names: Sequence[str], directory: Path) -> Path:
    weights_path = directory / f"{names[-1]}.dat"
    learn({name: build_prototype(name) for name in names}, weights_path)
    return weights_path


def _compute_correct_mask(
    run: Run, phase: str, weights_path: Path, cache_directory: Path
) -> np.ndarray:
    """Return whether each atom of `run` is classified as `phase`, as (frame_count, atom_count)."""
    frames = (snapshot.atoms for snapshot in load_snapshots(run, cache_directory))
    results = list(classify_frames(frames, weights_path, workers=1))
    return np.array([result.structure == 1 + result.classes.index(phase) for result in results])


def _print_accuracy(
    names: Sequence[str], weights_path: Path, runs: Iterable[Run], cache_directory: Path
) -> None:
    """Print the accuracy for each class, skipping `runs` of crystals that are not in `names`."""
    results = defaultdict(list)
    for run in runs:
        phase = "rock salt" if run.phase == "simple cubic" else run.phase
        if phase in (*names, "other"):
            title = run.name.split(" ", 1)[1].removeprefix("DC3 ")
            category = (
                "random alloys" if "Random" in title else "liquids" if phase == "other" else phase
            )
            results[category].append(
                (
                    100 * _compute_correct_mask(run, phase, weights_path, cache_directory).mean(),
                    title,
                )
            )
    rows = []
    for category, scores in results.items():
        mean_accuracy = np.mean([accuracy for accuracy, _ in scores])
        rows.append(
            [category, len(scores), f"{mean_accuracy:.1f}", "{:.1f} ({})".format(*min(scores))]
        )
    print_table([", ".join(names), "Runs", "% correct", "Worst run"], rows)


def _print_boundary_detection(
    weights_path: Path, runs: Iterable[Run], cache_directory: Path
) -> None:
    rows = []
    for run in runs:
        heights = run.initial_atoms.get_scaled_positions()[:, 2]
        distances = np.abs(heights % 0.5 - 0.25) * run.initial_atoms.cell[2, 2]
        is_correct = _compute_correct_mask(run, run.phase, weights_path, cache_directory)
        region_masks = (distances < _MAX_BOUNDARY_DISTANCE, distances > _MIN_BULK_DISTANCE)
        rows.append(
            [
                run.name.split(" ", 1)[1],
                *(f"{100 * np.mean(~is_correct[:, mask]):.1f}" for mask in region_masks),
            ]
        )
    header = [
        f"% flagged within {_MAX_BOUNDARY_DISTANCE:g} Å",
        f"% flagged beyond {_MIN_BULK_DISTANCE:g} Å",
    ]
    print_table(["Antiphase boundaries", *header], rows)


def _plot_boundaries(weights_path: Path, run: Run, cache_directory: Path, path: Path) -> None:

    atoms = load_snapshots(run, cache_directory)[-1].atoms
    result = classify(atoms, weights_path)
    _, y, z = atoms.positions.T
    figure = Figure(figsize=(7, 2.4), layout="constrained")
    axes = figure.subplots()
    for label in np.unique(result.structure):
        mask, name = result.structure == label, result.classes[label - 1]
        colour = "#d55e00" if name == "other" else None
        axes.scatter(z[mask], y[mask], 45, colour, edgecolors="white", linewidths=0.5, label=name)
    axes.set(aspect="equal", xlabel="Å", ylabel="Å")
    figure.legend(loc="outside right center", frameon=False)
    save_figure(figure, path)


def _benchmark_accuracy(
    series: str, cache_directory: Path, directory: Path, figure_path: Path | None
) -> None:
    # The lithium potential is too slow.
    melting_point_runs = [
        run for run in list(generate_dc3_runs(series))[::2] if run.elements != "Li"
    ]
    runs = [run for run in generate_evaluation_runs(series) if run.phase in (*LATTICES, "other")]
    runs += [
        *melting_point_runs,
        learn_runs.make_hexagonal_silicon_run(series),
        *learn_runs.generate_tethered_runs(series),
    ]
    runs += generate_nonmetal_liquid_runs(series)
    for names in (LATTICES, TITANIUM_PHASES, UNCOMMON_CRYSTALS):
        _print_accuracy(names, _learn_prototypes(names, directory), runs, cache_directory)
    weights_path = _learn_prototypes(COMPOUNDS, directory)
    salt_runs = [run for run in runs if run.elements == "Na Cl"]
    _print_accuracy(
        COMPOUNDS,
        weights_path,
        [*salt_runs, *learn_runs.generate_alloy_runs(series)],
        cache_directory,
    )
    _print_boundary_detection(
        weights_path, learn_runs.generate_antiphase_runs(series), cache_directory
    )
    if figure_path:
        run = next(run for run in learn_runs.generate_antiphase_runs(series) if run.phase == "L12")
        _plot_boundaries(weights_path, run, cache_directory, figure_path)


def _benchmark_speed(series: str, cache_directory: Path, directory: Path) -> None:

    run = next(learn_runs.generate_alloy_runs(series))
    atoms = load_snapshots(run, cache_directory)[-1].atoms.repeat(4)
    calls = {"PTM": partial(atoms_ovito.classify_with_ptm, atoms_ovito.make_data_collection(atoms))}
    learn_results = {}
    for names in (("BCC", "HCP", "omega", "A15"), COMPOUNDS[:4]):
        for name in names:
            ase.io.write(directory / f"{name}.cif", build_prototype(name))
        title, sources = ", ".join(names), [f"{name}={name}.cif" for name in names]
        command = [sys.executable, "-m", "nn_class", "learn", *sources, "-o", title]
        learn_results[title] = run_command(command, core_count=2, cwd=directory)
        calls[title] = partial(classify, atoms, directory / title)
    seconds = measure_min_times(calls, round_count=3)
    print_table(
        ["Classes", "`learn`, s", "MB per worker", "`classify`, µs per atom", "Speedup over PTM"],
        [
            [
                title,
                f"{result.seconds:.1f}",
                f"{result.peak_megabytes:.0f}",
                f"{1e6 * seconds[title] / len(atoms):.1f}",
                f"{seconds['PTM'] / seconds[title]:.1f}",
            ]
            for title, result in learn_results.items()
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work-directory", type=Path, default=Path("build/datasets"), help="simulation cache"
    )
    parser.add_argument("--series", default="held-out", help="name that determines the seeds")
    parser.add_argument("--speed", action="store_true", help="measure speed instead of accuracy")
    parser.add_argument(
        "--figure", type=Path, help="output file for a plot of antiphase boundaries"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if arguments.speed:
            _benchmark_speed(arguments.series, arguments.work_directory, Path(temporary_directory))
        else:
            _benchmark_accuracy(
                arguments.series,
                arguments.work_directory,
                Path(temporary_directory),
                arguments.figure,
            )


if __name__ == "__main__":
    main()
