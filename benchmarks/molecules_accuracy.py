"""Accuracy of `learn --molecules` at temperatures that it was not trained on.

Run ``python -m benchmarks.molecules_accuracy DIRECTORY [--urea DIRECTORY] [--figure PNG]``. It
requires LAMMPS, and caches its simulations in the first directory. The urea trajectories must be
named PHASE_KELVIN.dump.gz.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
lazy import matplotlib.pyplot as plt
lazy from matplotlib.collections import LineCollection

from benchmarks.timing import print_table
from datasets.molecules import WATER, build_ice, ensure_trajectory, simulate_molecules
from nn_class import atoms
from nn_class.geometry.frame import Frame
from nn_class.molecules.coordinates import unwrap_molecules
from nn_class.trajectories.reader import read_frames

# The training and test temperatures of each phase, in K.
TEMPERATURES = {
    "water": {"Ih": (100, 200), "Ic": (100, 200), "liquid": (350, 280)},
    "benzene": {"I": (100, 240), "liquid": (350, 290)},
}


def _load_frames(path: Path) -> list[Frame]:
    return [text_frame.parse_atoms() for text_frame in read_frames(path)]


def _swap_nitrogen_types(frame: Frame, rng: np.random.Generator) -> Frame:
    is_swapped = (rng.random(frame.molecules.max() + 1) < 0.5)[frame.molecules]
    swapped_species = np.select(
        [frame.species == "4", frame.species == "5"], ["5", "4"], frame.species
    )
    return replace(frame, species=np.where(is_swapped, swapped_species, frame.species))


def _evaluate_classifier(
    weights_path: Path, training_paths: dict[str, Path], test_runs: list[tuple[str, Path]]
) -> Iterator[list]:
    atoms.learn(training_paths, weights_path, descriptors="molecules", workers=1)
    rng = np.random.default_rng(0)
    for phase, path in test_runs:
        frames = _load_frames(path)
        variants = [frames]
        if weights_path.stem == "urea":
            variants.append([_swap_nitrogen_types(frame, rng) for frame in frames])
        accuracies = [
            np.mean(
                [atoms.classify(frame, weights=weights_path).fractions[phase] for frame in variant]
            )
            for variant in variants
        ]
        molecule_count = sum(len(set(frame.molecules)) for frame in frames)
        yield [
            path.name,
            molecule_count,
            ", swapped ".join(f"{accuracy:.2%}" for accuracy in accuracies),
        ]


def _get_water_indices(frame: Frame) -> np.ndarray:
    return np.argsort(frame.ids).reshape(-1, 3)


def _plot_ice_slab(directory: Path, figure_path: Path) -> None:
    """Plot a slab of ice Ih and Ic in water, classified by the network for the pure phases."""
    if not (path := directory / "water_slab.dump").exists():
        ice_positions, box_lengths = build_ice("ABABABABCABCABC", np.random.default_rng(0))
        frame = _load_frames(ensure_trajectory(directory, "water", "liquid", 280))[-1]
        liquid_positions, liquid_lengths = (
            unwrap_molecules(frame, _get_water_indices(frame)),
            frame.cell.diagonal(),
        )
        liquid_positions += (liquid_positions[:, :1] / liquid_lengths % 1) * [
            *box_lengths[:2],
            liquid_lengths[2],
        ] - liquid_positions[:, :1]
        z_axis = np.array([0, 0, 1])
        layers = [
            liquid_positions,
            ice_positions + (liquid_lengths[2] + 2) * z_axis,
            liquid_positions + (liquid_lengths[2] + box_lengths[2] + 4) * z_axis,
        ]
        box_lengths[2] += 2 * liquid_lengths[2] + 4
        simulate_molecules(path, WATER, (np.concatenate(layers), box_lengths), 210, is_liquid=False)
    frame = _load_frames(path)[-1]
    result, water_indices = (
        atoms.classify(frame, weights=directory / "water.dat"),
        _get_water_indices(frame),
    )
    positions = unwrap_molecules(frame, water_indices)[:, [1, 0, 2]][..., [2, 1]]
    figure, axes = plt.subplots(figsize=(10, 3.2), layout="constrained")
    for class_index, colour in enumerate(("#0072b2", "#d55e00", "#aaaaaa")):
        class_positions = positions[result.structure[water_indices[:, 0]] == class_index + 1]
        axes.add_collection(LineCollection(class_positions, colors=colour, linewidths=1))
        axes.scatter(*class_positions[:, 1].T, 14, colour, label=result.classes[class_index])
    axes.set(aspect=1, xlabel="z (Å)", ylabel="y (Å)", xmargin=0.01)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, markerscale=1.6)
    figure.savefig(figure_path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--urea", type=Path)
    parser.add_argument("--figure", type=Path)
    arguments, rows = parser.parse_args(), []
    arguments.directory.mkdir(parents=True, exist_ok=True)
    if arguments.urea:
        runs = [(path.name.split("_")[0], path) for path in sorted(arguments.urea.glob("*.dump*"))]
        training_paths = {
            phase: path for phase, path in runs if "_100." in path.name or "_600." in path.name
        }
        test_runs = [run for run in runs if run not in training_paths.items()]
        rows += _evaluate_classifier(arguments.directory / "urea.dat", training_paths, test_runs)
    for molecule, phases in TEMPERATURES.items():
        training_paths, test_paths = (
            {
                phase: ensure_trajectory(arguments.directory, molecule, phase, phases[phase][index])
                for phase in phases
            }
            for index in (0, 1)
        )
        rows += _evaluate_classifier(
            arguments.directory / f"{molecule}.dat", training_paths, list(test_paths.items())
        )
    print_table(["Run", "Molecules", "Accuracy"], rows)
    if arguments.figure:
        _plot_ice_slab(arguments.directory, arguments.figure)


if __name__ == "__main__":
    main()
