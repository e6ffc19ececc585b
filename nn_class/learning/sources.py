"""The sources of each class: reading cells and trajectories, and characterising their frames."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
lazy from ase import Atoms

from nn_class.arrays import Floats, Labels
from nn_class.descriptors.base import Descriptors
from nn_class.descriptors.chemical_order import CHEMICAL_ORDER_COLUMNS, ChemicalOrderDescriptors
from nn_class.errors import StrPath, UserError, locate_frame_errors
from nn_class.formats.atomic import is_pipe
from nn_class.formats.sidecar import WarningCallback
from nn_class.geometry.frame import Frame, as_frame, select_types, validate_types_present
from nn_class.geometry.nearest import find_nearest_neighbours
from nn_class.parallel import Communicator
from nn_class.structures.frame_loop import group_sources
from nn_class.trajectories.reader import NO_CELL_WARNING, TrajectorySource, read_frames
from nn_class.trajectories.text_frame import TruncatedFileError

type SourceLike = StrPath | Atoms | Frame | Iterable[Atoms | Frame]

HOLDOUT_INTERVAL = 5  # one frame in five is held out
_FINGERPRINT_NEIGHBOUR_COUNT = 48
_MAX_DISTINCT_BONDS = 30  # more distinct nearest-neighbour distances indicate thermal motion
_AMPLITUDE_PER_BOND_STD = 2.7
_MIN_ALLOY_ATOMS, _MAX_ORDER_TEST_ATOMS = 30, 3000
_MAX_SNAPSHOT_ATOMS = 5000  # a larger thermal snapshot has enough rows without augmentation
_ATOMS_PER_CLASS = 150_000  # more than are trained on, so that the rows come from many frames
_MIN_FRAMES, _MAX_FRAMES = 5, 500
_MAX_CELL_FILES = 12  # more single-frame files of one class and size form a trajectory


def compute_lattice_fingerprint(frame: Frame) -> Floats:
    """Return the mean distances to the 48 nearest neighbours in `frame`, scaled to mean 1."""
    neighbours = find_nearest_neighbours(frame, _FINGERPRINT_NEIGHBOUR_COUNT)
    distances: Floats = np.linalg.norm(neighbours.vectors, axis=0).mean(axis=1)
    distances /= distances.mean()
    return distances


def is_alloy(frame: Frame) -> bool:
    """Return whether `frame` has more than one species."""
    return frame.species is not None and bool((frame.species != frame.species[:1]).any())


def has_chemical_order(frame: Frame) -> bool:
    """Return whether a permutation test distinguishes `frame` from a random alloy."""
    if not is_alloy(frame) or len(frame) < _MIN_ALLOY_ATOMS:
        return is_alloy(frame)
    distances = np.linalg.norm(frame.positions - frame.positions[len(frame) // 2], axis=1)
    region = frame.select_atoms(distances.argsort().argsort() < _MAX_ORDER_TEST_ATOMS)

    def compute_order(species: Labels) -> Floats:
        values = ChemicalOrderDescriptors().compute(replace(region, species=species))
        return values[:, -len(CHEMICAL_ORDER_COLUMNS) :]

    species, rng = np.asarray(region.species), np.random.default_rng(0)
    permutations = [rng.permutation(species) for _ in range(1 + 1000 // len(region))]
    observed_values, null_species = compute_order(species), np.concatenate(permutations)
    null_values = np.concatenate(list(map(compute_order, permutations)))
    for name, count in zip(*np.unique(species, return_counts=True), strict=True):
        null_rows = null_values[null_species == name]
        differences = observed_values[species == name].mean(axis=0) - null_rows.mean(axis=0)
        effect_sizes = np.abs(differences) / (null_rows.std(axis=0) + 0.01)
        if count > 3 and effect_sizes.max() > 0.5 + 7 / count**0.5:  # above the sampling noise
            return True
    return False


@dataclass(frozen=True, eq=False)
class ClassSource:
    """One NAME=FILE argument: the selected `frames` by number from 1, out of `frame_count`."""

    name: str
    path: StrPath | None
    frames: dict[int, Frame]
    frame_count: int

    @property
    def first_frame(self) -> Frame:
        """The first non-empty frame."""
        return next(filter(len, self.frames.values()))

    @cached_property
    def is_ordered(self) -> bool:
        """Whether the source is a compound or ordered alloy, not an element or random alloy."""
        with self.locate_errors(min(self.frames)):
            return has_chemical_order(self.first_frame)

    @cached_property
    def fingerprint(self) -> Floats:
        """The lattice fingerprint of the first frame, shape (48,)."""
        with self.locate_errors():
            return compute_lattice_fingerprint(self.first_frame)

    @cached_property
    def thermal_amplitude(self) -> float:
        """The estimated thermal displacement in bond lengths; 0 for a perfect cell."""
        with self.locate_errors(min(self.frames)):
            neighbours = find_nearest_neighbours(self.first_frame, 1)
        distances = np.linalg.norm(neighbours.vectors[:, 0, ~neighbours.is_isolated], axis=0)
        if len(distances) <= _MAX_DISTINCT_BONDS:
            return 0
        distances /= distances.mean()
        is_thermal = len(np.unique(distances.round(3))) > _MAX_DISTINCT_BONDS
        return _AMPLITUDE_PER_BOND_STD * float(distances.std()) if is_thermal else 0

    def is_unit_cell(self, descriptors: Descriptors) -> bool:
        """Return whether to augment the source as a cell; never for molecular `descriptors`."""
        if descriptors.row_name != "atoms" or self.frame_count > 1:
            return False
        return len(self.first_frame) <= _MAX_SNAPSHOT_ATOMS or not self.thermal_amplitude

    def is_held_out(self, frame_number: int) -> bool:
        """Return whether frame `frame_number` is in the last fifth. A single frame is not."""
        return frame_number > max(
            1, self.frame_count - max(1, self.frame_count // HOLDOUT_INTERVAL)
        )

    def locate_errors(self, frame_number: int = 1) -> AbstractContextManager[None]:
        """Add the source and the frame `frame_number` to a `UserError` raised in the block."""
        return locate_frame_errors(self.path or f"class {self.name}", frame_number)


class FrameSeries(NamedTuple):
    """The frames of one file, set of per-processor dumps, or list, and the first frame's size."""

    name: str
    frames: TrajectorySource | list[Frame]
    frame_count: int = 0
    atom_count: int = 0
    timestep: int | None = None
    warnings: tuple[str, ...] = ()


def collect_series(
    sources: Sequence[tuple[str, Any]], format: str | None, topology: StrPath | None
) -> list[FrameSeries]:
    """Return the series of `sources` in order, with `format` and `topology` for the files."""
    indices = [i for i, (_, source) in enumerate(sources) if isinstance(source, str | os.PathLike)]
    names, paths = [sources[i][0] for i in indices], [sources[i][1] for i in indices]
    if pipes := list(filter(is_pipe, paths)):
        raise UserError("'learn' cannot read a pipe twice", "Pass a regular file.", pipes[0])
    files = group_sources(paths, format, topology, names)
    series_by_index = {indices[i]: FrameSeries(names[i], file) for i, file in files.items()}
    for index, (name, source) in enumerate(sources):
        if not isinstance(source, str | os.PathLike):
            is_frame = hasattr(source, "positions") or not isinstance(source, Iterable)
            frames = [source] if is_frame else list(source)
            if not frames or any(isinstance(frame, str | os.PathLike) for frame in frames):
                hint = "For several files, pass pairs: [('fcc', 'a.dump'), ('fcc', 'b.dump')]."
                raise UserError(f"class {name} must be a path, a cell or a list of frames", hint)
            frames = list(map(as_frame, frames))
            series_by_index[index] = FrameSeries(name, frames, len(frames), len(frames[0]))
    return [series_by_index[index] for index in sorted(series_by_index)]


def read_sources(
    all_series: list[FrameSeries], types: Sequence[str], comm: Communicator, warn: WarningCallback
) -> list[ClassSource]:
    """Read a sample of the frames of each class.

    Args:
        all_series: The result of `collect_series`.
        types: The atom types to keep, or empty for all.
        comm, warn: The workers, and the receiver of warnings on the root.

    Returns:
        The sources, on every worker.
    """
    scans = comm.broadcast(comm.map_in_order(_scan_file, all_series))
    all_series = [scan or series for scan, series in zip(scans, all_series, strict=True)]
    if comm.is_root:
        for warning in (warning for series in all_series for warning in series.warnings):
            warn(warning)
    trajectories = _group_trajectories(all_series)
    source_counts = Counter(trajectory[0].name for trajectory in trajectories)

    def read_source(trajectory: list[FrameSeries]) -> tuple[ClassSource, set[str]]:
        target_atom_count = _ATOMS_PER_CLASS // source_counts[trajectory[0].name]
        return _filter_types(_sample_frames(trajectory, target_atom_count), types)

    results = comm.broadcast(comm.map_in_order(read_source, trajectories))
    sources, type_sets = zip(*results, strict=True)
    if types:
        comm.run_on_root(lambda: validate_types_present(types, set().union(*type_sets), warn))
    return list(sources)


def _scan_file(series: FrameSeries) -> FrameSeries | None:
    """Count a file's frames and measure the first. Return None for frames in memory."""
    if isinstance(source := series.frames, list):
        return None
    frame_count, warnings = 0, []

    def is_first_frame(frame_number: int) -> bool:
        nonlocal frame_count
        frame_count = frame_number
        return frame_number == 1

    try:
        for text in read_frames(source._replace(topology=None), is_first_frame):
            frame = text
    except TruncatedFileError as error:
        warnings.append(str(error))
        frame_count = error.complete_frame_count
    if frame.field_count > 3:  # the topology applies only to files that store just positions
        source = source._replace(topology=None)
    if frame_count > 1 and not frame.box.cell.any():
        warnings.append(f"{frame.path}: {NO_CELL_WARNING}")
    return FrameSeries(series.name, source, frame_count, len(frame), frame.timestep, (*warnings,))


def _group_trajectories(all_series: Sequence[FrameSeries]) -> list[list[FrameSeries]]:
    """Group the files of a run that wrote one file per frame. Other series stay separate."""
    candidates: dict[Hashable, list[int]] = {}
    for index, series in enumerate(all_series):
        is_snapshot = series.frame_count == 1 and isinstance(series.frames, TrajectorySource)
        key = (series.name, series.atom_count) if is_snapshot else index
        candidates.setdefault(key, []).append(index)
    groups: list[list[int]] = []
    for indices in candidates.values():
        timesteps = {all_series[index].timestep for index in indices} - {None}
        if len(timesteps) == len(indices) > 2:
            groups.append(sorted(indices, key=lambda index: all_series[index].timestep or 0))
        else:
            groups += [indices] if len(indices) > _MAX_CELL_FILES else [[i] for i in indices]
    return [[all_series[index] for index in group] for group in sorted(groups, key=min)]


def _sample_frames(trajectory: list[FrameSeries], target_atom_count: int) -> ClassSource:
    """Read evenly spaced frames that contain about `target_atom_count` atoms."""
    name, source, frame_count, atom_count, *_ = trajectory[0]
    frame_count *= len(trajectory)
    sample_size = int(np.clip(target_atom_count // max(atom_count, 1), _MIN_FRAMES, _MAX_FRAMES))
    start = 2 if frame_count > 2 else 1  # even a melt's first frame is often the initial lattice
    frame_numbers = sorted(
        {*np.linspace(start, frame_count, sample_size).round().astype(int).tolist()}
    )
    if isinstance(source, list):
        return ClassSource(name, None, {n: source[n - 1] for n in frame_numbers}, frame_count)
    if len(trajectory) == 1:
        return ClassSource(name, source.paths[0], _parse_frames(source, frame_numbers), frame_count)
    files = [series.frames for series in trajectory if isinstance(series.frames, TrajectorySource)]
    frames = {
        frame_number: _parse_frames(files[frame_number - 1], [1])[1]
        for frame_number in frame_numbers
    }
    return ClassSource(name, f"{files[0].paths[0]} to {files[-1].paths[0]}", frames, frame_count)


def _parse_frames(source: TrajectorySource, frame_numbers: list[int]) -> dict[int, Frame]:
    frames = {}
    for text in read_frames(source, frame_numbers.__contains__):
        with text.locate_errors():
            frames[text.frame_number] = text.parse_atoms()
        if text.frame_number == frame_numbers[-1]:  # the next frame may be truncated
            break
    return frames


def _filter_types(source: ClassSource, types: Sequence[str]) -> tuple[ClassSource, set[str]]:
    """Return `source` with only the atoms of `types`, and all the types that it contained."""
    frames, present_types = {}, set[str]()
    for frame_number, frame in source.frames.items():
        with source.locate_errors(frame_number):
            frames[frame_number], _, frame_types = select_types(frame, types)
        present_types |= frame_types
    if not any(map(len, frames.values())):
        location = source.path or f"class {source.name}"
        if present_types:
            hint = f"Choose among its types: {' '.join(sorted(present_types))}."
            raise UserError(f"the source has no atoms of type {' or '.join(types)}", hint, location)
        raise UserError("the source has no atoms", "Pass a cell or a trajectory.", location)
    return replace(source, frames=frames), present_types
