"""Error rates of the built-in network and OVITO's PTM: ``python -m benchmarks.atoms_accuracy``.

Requires LAMMPS and the `ovito` package.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ase import Atoms

from benchmarks import atoms_ovito
from benchmarks.timing import print_table
from datasets import evaluation_runs
from datasets.crystals import build_crystal
from datasets.dynamics import Run, has_pair_style, load_snapshots, simulate_runs
from datasets.labels import LABEL_BY_NAME, OTHER, compute_cna_labels
from datasets.prototypes import OTHER_PROTOTYPES, build_prototype
from datasets.samples import copy_as_frame, generate_labelled_snapshots
from nn_class.atoms import classify
from nn_class.geometry.displacement import compute_bond_length, make_supercell
from nn_class.structures import model as built_in

_HELD_OUT_ELEMENTS = {material.element for material in evaluation_runs.HELD_OUT_METALS}
_DISPLACEMENT_AMPLITUDES = (0, 0.03, 0.05)  # in bond lengths, along each axis
_SCREW_RADIUS = 22  # Å; excludes the surface of the cylinder
_NO_RMSD_CUTOFF = 0  # most accurate for hot crystals
_DEFAULT_RMSD_CUTOFF = 0.1  # OVITO's default

type Row = list[object]


def _classify_with_both_methods(
    frames: list[Atoms], rmsd_cutoff: float = atoms_ovito.RMSD_CUTOFF
) -> np.ndarray:
    """Return the labels from nn-class and from PTM, of shape (2, len(frames), atom_count)."""
    nn_class_labels = [classify(atoms).structure for atoms in frames]
    ptm_labels = [
        atoms_ovito.classify_with_ptm(atoms_ovito.make_data_collection(atoms), True, rmsd_cutoff)
        for atoms in frames
    ]
    return np.array([nn_class_labels, ptm_labels])


def _format_title(run: Run) -> str:
    title = run.name.split(" ", 1)[1]
    return f"{title} (held out)" if run.elements in _HELD_OUT_ELEMENTS else title


def _make_error_row(
    title: str, frames: list[Atoms], labels: object, rmsd_cutoff: float = atoms_ovito.RMSD_CUTOFF
) -> Row:
    is_misclassified = _classify_with_both_methods(frames, rmsd_cutoff) != labels
    return [
        title,
        f"{is_misclassified[0].size:,}",
        *(f"{100 * mask.mean():.2f}" for mask in is_misclassified),
    ]


def _generate_bulk_rows(runs: list[Run], cache_directory: Path) -> Iterator[Row]:
    for run in runs:
        if labelled_snapshots := list(generate_labelled_snapshots(run, cache_directory)):
            frames = [snapshot.atoms for snapshot, _ in labelled_snapshots]
            yield _make_error_row(
                _format_title(run), frames, [labels for _, labels in labelled_snapshots]
            )
    for lattice in ("diamond", "simple cubic"):
        yield _make_error_row(
            f"Perfect {lattice}", [build_crystal(lattice, 2.35, 512)], LABEL_BY_NAME[lattice]
        )


def _generate_dc3_rows(runs: list[Run], cache_directory: Path) -> Iterator[Row]:
    for run in runs:  # as in DC3, every atom counts as the crystal
        frames = [snapshot.atoms for snapshot in load_snapshots(run, cache_directory)]
        yield _make_error_row(
            _format_title(run).removeprefix("DC3 "),
            frames,
            LABEL_BY_NAME[run.phase],
            _NO_RMSD_CUTOFF,
        )


def _generate_defect_rows(runs: list[Run], cache_directory: Path) -> Iterator[Row]:
    """Yield the mean defect atoms per frame, and each method's true and false positives."""
    for run in runs:
        frames, averaged_frames = zip(*load_snapshots(run, cache_directory), strict=True)
        rmsd_cutoff = _DEFAULT_RMSD_CUTOFF if "screw" in run.name else atoms_ovito.RMSD_CUTOFF
        predictions, is_evaluated = (
            _classify_with_both_methods(list(frames), rmsd_cutoff),
            np.ones(len(run.initial_atoms), bool),
        )
        if run.seed_atom_count:
            is_defect = np.tile(
                np.arange(len(run.initial_atoms)) < run.seed_atom_count, (len(frames), 1)
            )
            detections = predictions == LABEL_BY_NAME[run.phase]
        else:
            labels = np.array([compute_cna_labels(atoms) for atoms in averaged_frames])
            defect_label = LABEL_BY_NAME["hexagonal diamond"] if "faults" in run.name else OTHER
            is_defect, detections = labels == defect_label, predictions == defect_label
        if "screw" in run.name:
            centred_positions = run.initial_atoms.positions - run.initial_atoms.cell.lengths() / 2
            is_evaluated = np.hypot(*centred_positions.T[:2]) < _SCREW_RADIUS
        masks = [is_defect]
        for is_detected in detections:
            masks += [is_detected & is_defect, is_detected & ~is_defect]
        yield [
            _format_title(run),
            *(f"{mask[:, is_evaluated].sum() / len(frames):.1f}" for mask in masks),
        ]


def _generate_other_crystal_rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for name in OTHER_PROTOTYPES:
        supercell = make_supercell(copy_as_frame(build_prototype(name)), 400)
        displacements = compute_bond_length(supercell) * rng.normal(size=supercell.positions.shape)
        position_sets = [
            supercell.positions + amplitude * displacements
            for amplitude in _DISPLACEMENT_AMPLITUDES
        ]
        nn_class_labels, ptm_labels = _classify_with_both_methods(
            [
                Atoms(positions=positions, cell=supercell.cell, pbc=True)
                for positions in position_sets
            ],
            _DEFAULT_RMSD_CUTOFF,
        )
        error_counts = np.bincount(nn_class_labels[nn_class_labels != OTHER], minlength=2)
        most_frequent_error = (
            built_in.CLASSES[error_counts.argmax() - 1] if error_counts.any() else ""
        )
        fractions = [*(nn_class_labels == OTHER).mean(axis=1), np.mean(ptm_labels[1] == OTHER)]
        yield [name, *(f"{100 * fraction:.1f}" for fraction in fractions), most_frequent_error]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work-directory", type=Path, default=Path("build/datasets"), help="simulation cache"
    )
    parser.add_argument("--series", default="held-out", help="name that determines the seeds")
    arguments = parser.parse_args()
    series, cache_directory = arguments.series, arguments.work_directory
    bulk_runs = [
        *evaluation_runs.generate_evaluation_runs(series),
        *evaluation_runs.generate_nonmetal_liquid_runs(series),
    ]
    dc3_runs, defect_runs = (
        list(evaluation_runs.generate_dc3_runs(series)),
        list(evaluation_runs.generate_defect_runs(series)),
    )
    if not has_pair_style("snap"):
        print("Skipping lithium, because this LAMMPS lacks the ML-SNAP package.")
        dc3_runs = [run for run in dc3_runs if run.elements != "Li"]
    simulate_runs([*bulk_runs, *dc3_runs, *defect_runs], cache_directory)
    error_header = ["Frames", "Atoms", "nn-class, % error", "PTM, % error"]
    print_table(error_header, list(_generate_dc3_rows(dc3_runs, cache_directory)))
    print_table(error_header, list(_generate_bulk_rows(bulk_runs, cache_directory)))
    detection_header = ["nn-class detected", "False positives", "PTM detected", "False positives"]
    print_table(
        ["Defect", "Atoms", *detection_header],
        list(_generate_defect_rows(defect_runs, cache_directory)),
    )
    amplitude_header = [
        f"% other, displaced by {amplitude:.0%}" for amplitude in _DISPLACEMENT_AMPLITUDES
    ]
    print_table(
        [
            "Crystal",
            *amplitude_header,
            f"PTM, {_DISPLACEMENT_AMPLITUDES[1]:.0%}",
            "Misclassified as",
        ],
        list(_generate_other_crystal_rows()),
    )


if __name__ == "__main__":
    main()
