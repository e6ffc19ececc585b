"""Regenerate the background data of `learn`: ``python -m datasets.background_data``."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from ase import Atoms

from datasets import crystals
from datasets.dynamics import load_snapshots
from datasets.prototypes import OTHER_PROTOTYPES, PROTOTYPES, build_prototype
from datasets.random_crystals import generate_random_crystals
from datasets.training_runs import generate_training_runs
from nn_class.atoms import Frame, pairs_within
from nn_class.geometry.displacement import (
    apply_deformation,
    compute_bond_length,
    generate_thermal_frames,
    make_supercell,
)
from nn_class.geometry.frame import as_frame
from nn_class.learning.augmentation import UNASSIGNED, LabelledFrame, generate_strained_frames
from nn_class.learning.background_data import (
    BACKGROUND_PATH,
    BackgroundStructure,
    save_background_data,
)
from nn_class.learning.sources import compute_lattice_fingerprint

# These get more frames and larger displacements, because they often occur in users' data.
_COMMON_PROTOTYPES = (
    "BCC",
    "FCC",
    "HCP",
    "A15",
    "diamond",
    "hexagonal diamond",
    "omega",
    "B2",
    "L10",
    "L12",
)
_RANDOM_CRYSTAL_COUNT = 400

# The `groups` of the frames are indices into the list of structures.
type StructureBatch = tuple[list[BackgroundStructure], list[LabelledFrame]]


def _generate_prototypes(rng: np.random.Generator) -> Iterator[StructureBatch]:
    for name in dict.fromkeys(PROTOTYPES + OTHER_PROTOTYPES):
        cell = as_frame(build_prototype(name))
        supercell = make_supercell(cell, 110)
        atom_count, max_amplitude = (2000, 0.1) if name in _COMMON_PROTOTYPES else (450, 0.085)
        amplitudes = [
            0.06,
            *max_amplitude * np.linspace(0, 1, max(3, atom_count // len(supercell))) ** 0.7,
        ]
        frames = list(generate_strained_frames(supercell, amplitudes, rng))
        if name == "HCP":  # cover the c/a ratios from beryllium to zinc
            for ratio in (1.57, 1.75, 1.86):
                strained_frame = apply_deformation(supercell, np.diag([1, 1, ratio / 1.623]))
                frames += generate_thermal_frames(strained_frame, [0.02, 0.07], rng, 0.01)
        samples = [LabelledFrame(frame, 0, index == 0) for index, frame in enumerate(frames)]
        yield [BackgroundStructure(name, True, compute_lattice_fingerprint(cell))], samples


def _generate_stacking_faults(rng: np.random.Generator) -> Iterator[StructureBatch]:
    """Yield mixed cubic and hexagonal stackings, which no perfect unit cell contains."""
    builders = {
        ("FCC", "HCP"): crystals.build_stacking,
        ("diamond", "hexagonal diamond"): crystals.build_diamond_stacking,
    }
    for names, build_layers in builders.items():
        samples = []
        for amplitude, hcp_fraction in zip(
            np.linspace(0, 0.09, 12), [0.25, 0.75, 0.5] * 4, strict=True
        ):
            letters = np.array(list(crystals.draw_stacking_sequence(10, hcp_fraction, rng)))
            supercell = build_layers("".join(letters), 1, (4, 2))
            # In diamond, an atom belongs to the close-packed layer of its second neighbours.
            layer_indices = np.floor(
                len(letters) * supercell.get_scaled_positions()[:, 2] + 0.01
            ).astype(int)
            is_hexagonal = np.roll(letters, 1) == np.roll(letters, -1)
            (frame,) = generate_thermal_frames(as_frame(supercell), [amplitude], rng, 0.01)
            samples.append(
                LabelledFrame(frame, is_hexagonal.astype(int)[layer_indices % len(letters)])
            )
        yield (
            [
                BackgroundStructure(
                    "", True, compute_lattice_fingerprint(as_frame(build_prototype(name)))
                )
                for name in names
            ],
            samples,
        )


def _generate_random_cells(rng: np.random.Generator) -> Iterator[StructureBatch]:
    for atoms in islice(generate_random_crystals(rng), _RANDOM_CRYSTAL_COUNT):
        (frame,) = generate_thermal_frames(
            make_supercell(as_frame(atoms), 36), [rng.uniform(0, 0.07)], rng
        )
        yield [BackgroundStructure("", True)], [LabelledFrame(frame, 0)]


def _generate_disordered_phases(
    cache_directory: Path, rng: np.random.Generator
) -> Iterator[StructureBatch]:
    """Yield liquids, glasses, surfaces and gases. Each melt's last frame is held out."""
    samples_by_name = defaultdict(list)
    for run in generate_training_runs():
        is_liquid = run.phase == "other" and run.name.endswith(("melt", "glass"))
        if not (is_liquid or run.name.endswith("particle")):
            continue
        frames = [as_frame(snapshot.atoms) for snapshot in load_snapshots(run, cache_directory)]
        if not is_liquid:
            samples_by_name["surfaces"].append(_label_surface(frames[-2]))
            continue
        frames_by_name = {
            "molten salts" if run.potential == "halide" else "simple liquids and glasses": frames
        }
        if run.elements == "Si":
            frames_by_name = {"liquid silicon": frames[:12], "amorphous silicon": frames[12:]}
        for name, phase_frames in frames_by_name.items():
            frame_indices = np.linspace(0, len(phase_frames) - 2, 6 - len(frames_by_name)).astype(
                int
            )
            samples_by_name[name] += [
                *(LabelledFrame(phase_frames[index], 0) for index in frame_indices),
                LabelledFrame(phase_frames[-1], 0, True),
            ]
    samples_by_name["gases"] = [LabelledFrame(_build_gas(300, rng), 0) for _ in range(3)]
    for name, samples in samples_by_name.items():
        yield [BackgroundStructure(name, False)], samples


def _label_surface(frame: Frame) -> LabelledFrame:
    """Label the atoms of `frame` that lack at least a quarter of the bulk coordination."""
    coordination = np.bincount(
        pairs_within(frame, 1.35 * compute_bond_length(frame)).i, minlength=len(frame)
    )
    return LabelledFrame(
        frame, np.where(coordination <= 0.75 * np.quantile(coordination, 0.75), 0, UNASSIGNED)
    )


def _build_gas(atom_count: int, rng: np.random.Generator) -> Frame:
    """Return a gas whose density decays outwards, so that some atoms have no neighbours."""
    return as_frame(Atoms(positions=rng.laplace(size=(atom_count, 3)), cell=[30] * 3, pbc=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work-directory", type=Path, default=Path("build/datasets"), help="simulation cache"
    )
    parser.add_argument("--output", type=Path, default=BACKGROUND_PATH)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    structures, samples = [], []
    for batch_structures, batch_samples in (
        *_generate_disordered_phases(arguments.work_directory, rng),
        *_generate_prototypes(rng),
        *_generate_stacking_faults(rng),
        *_generate_random_cells(rng),
    ):
        for sample in batch_samples:
            groups = np.where(
                np.equal(sample.groups, UNASSIGNED), UNASSIGNED, sample.groups + len(structures)
            )
            samples.append(sample._replace(groups=groups))
        structures += batch_structures
    save_background_data(arguments.output, structures, samples)


if __name__ == "__main__":
    main()
