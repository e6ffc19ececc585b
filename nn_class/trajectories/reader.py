"""Streaming of frames in any format, including dumps that are split by processor."""

import os
import re
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from nn_class.arrays import Labels
from nn_class.errors import StrPath, UserError
from nn_class.formats.atomic import is_pipe
from nn_class.formats.text import open_decompressed
from nn_class.geometry.frame import Frame
from nn_class.geometry.nearest import find_nearest_neighbours
from nn_class.trajectories import dump, text_frame
from nn_class.trajectories.formats import iter_frame_loaders, validate_format
from nn_class.trajectories.lines import LineReader
from nn_class.trajectories.text_frame import FrameLoader, TextFrame, TruncatedFileError

NO_CELL_WARNING = (
    "there is no cell, so the atoms are treated as a cluster in vacuum\n"
    "  If the system is periodic, write a LAMMPS dump, or extended XYZ with a Lattice."
)
_DIGITS = re.compile(r"([0-9]+)")
_MAX_OPEN_GROUPS = 16  # bounds the time and memory if many runs share their first header


class TrajectorySource(NamedTuple):
    """The files that hold one sequence of frames."""

    paths: tuple[StrPath, ...]  # one file, or the per-processor dumps of one run
    format: str | None = None  # detected by default
    topology: StrPath | None = None  # its first frame names the atoms, if the format does not


def read_frames(
    source: StrPath | TrajectorySource, is_selected: Callable[[int], bool] | None = None
) -> Generator[TextFrame]:
    """Yield the selected frames of a trajectory.

    Args:
        source: A path, or several with their format and topology.
        is_selected: Called once with each frame number, in order from 1. None selects all.

    Raises:
        TruncatedFileError: After the complete frames, if a frame other than the first is truncated.
        UserError: For any other invalid input.
    """
    source = source if isinstance(source, TrajectorySource) else TrajectorySource((source,))
    paths, format_name, topology = source
    apply_topology = None if topology is None else _load_topology(topology)
    iterators = [_iter_complete_frames(path, validate_format(format_name)) for path in paths]
    for frame_number, loaders in enumerate(zip_longest(*iterators), 1):
        if None in loaders:
            raise _make_truncation_error(paths[loaders.index(None)], frame_number - 1)
        if is_selected is None or is_selected(frame_number):
            frame = _merge_frames(paths, loaders, frame_number)
            yield frame if apply_topology is None else apply_topology(frame)


def read_first_frame(source: StrPath | TrajectorySource) -> TextFrame:
    """Return the first frame of `source`, and close its files."""
    with closing(read_frames(source)) as frames:
        return next(frames)


def _iter_complete_frames(path: StrPath, format_name: str | None) -> Iterator[FrameLoader]:
    frame_count = 0
    try:
        for loader in iter_frame_loaders(path, format_name):
            frame_count += 1
            yield loader
    except EOFError:
        raise _make_truncation_error(path, frame_count) from None
    if not frame_count:
        raise UserError("the file has no frames", "Check its format, or pass --format.", path)


def _make_truncation_error(path: StrPath, frame_count: int) -> UserError:
    if not frame_count:
        hint = "Check the atom count, and that the last line is complete and ends with a newline."
        return UserError("frame 1 is truncated, so there is no complete frame", hint, path)
    description = "complete frame" if frame_count == 1 else f"{frame_count} complete frames"
    message = f"frame {frame_count + 1} is truncated; using the {description} before it"
    error = TruncatedFileError(message, path=path)
    error.complete_frame_count = frame_count
    return error


def _merge_frames(
    paths: Sequence[StrPath], loaders: Sequence[FrameLoader], frame_number: int
) -> TextFrame:
    frame, *subframes = (loader() for loader in loaders)
    frame.path, frame.frame_number = paths[0], frame_number
    for path, subframe in zip(paths[1:], subframes, strict=True):
        if (subframe.timestep, subframe.columns) != (frame.timestep, frame.columns):
            message = f"frame {frame_number} (timestep {subframe.timestep}) does not match that of "
            message += f"'{paths[0]}' (timestep {frame.timestep}), although the first frames match"
            raise UserError(message, "Pass the per-processor dumps of a single run.", path)
        frame.chunks += subframe.chunks
    if subframes:
        frame.header = dump.replace_atom_count(frame.header, len(frame))
    return frame


def _load_topology(path: StrPath) -> Callable[[TextFrame], TextFrame]:
    """Return a function that adds the species, types and ids in `path`, by id, to a frame."""
    atoms = read_first_frame(path).parse_atoms()
    arrays = {} if atoms.species is None else text_frame.make_species_columns(atoms.species)
    if atoms.types is not None:
        arrays["type" if all(map(str.isdecimal, atoms.types)) else "typelabel"] = atoms.types
    if "type" in arrays:
        arrays["type"] = arrays["type"].astype(int)
    order = slice(None) if atoms.ids is None else atoms.ids.argsort(kind="stable")
    optional_arrays = arrays | {"id": atoms.ids, "mol": atoms.molecules}
    arrays = {name: array[order] for name, array in optional_arrays.items() if array is not None}
    atom_count = len(atoms)

    def apply_topology(frame: TextFrame) -> TextFrame:
        if frame.field_count > 3:
            message = "the file already has per-atom columns, so a topology cannot be applied"
            raise UserError(message, "Omit --topology.", frame.path)
        if len(frame) != atom_count:
            message = f"the topology has {atom_count} atoms, but frame {frame.frame_number} of "
            message += f"'{frame.path}' has {len(frame)}"
            raise UserError(message, "Pass a topology with the same atoms.", path)
        with frame.locate_errors():
            columns: dict[str, Labels] = arrays | {"pos": frame.parse_atoms().positions}
            result = text_frame.make_text_frame(frame.box, columns, frame.timestep)
        return replace(result, path=frame.path, frame_number=frame.frame_number)

    return apply_topology


def group_processor_dumps(
    paths: Sequence[StrPath], labels: Sequence[Hashable] = ()
) -> list[list[int]]:
    """Group the indices of `paths` by trajectory, joining the dumps that LAMMPS writes for '%'.

    Files are joined if they have equal `labels` and the same first timestep, box and columns,
    their names differ in exactly one number, and they have no atom in common.
    """
    names = [_DIGITS.split(os.fspath(path)) for path in paths]
    indices_by_pattern: dict[Hashable, list[int]] = {}
    for index, name in enumerate(names):
        label = labels[index % len(labels)] if labels else None
        indices_by_pattern.setdefault((label, *name[::2]), []).append(index)
    candidates: dict[Hashable, list[int]] = {}
    for pattern, indices in indices_by_pattern.items():
        for index in indices:
            header_key = _read_header_key(paths[index]) if len(indices) > 1 else None
            candidates.setdefault((pattern, header_key or index), []).append(index)
    groups = sorted(*_split_by_run(indices, paths, names) for indices in candidates.values())
    return [sorted(group, key=lambda i: list(map(int, names[i][1::2]))) for group in groups]


def _read_header_key(path: StrPath) -> Hashable:
    """Return the header values that all dumps of a run share, or None if `path` is not a dump."""
    if is_pipe(path):
        return None
    with open_decompressed(path) as file, suppress(EOFError, UserError):
        reader = LineReader(file, path)
        frame, _ = dump.read_header(reader, reader.read_nonblank_line() or "")
        return frame.timestep, frame.box.cell.tobytes(), frame.box.origin.tobytes(), *frame.columns
    return None


def _split_by_run(
    indices: list[int], paths: Sequence[StrPath], names: list[list[str]]
) -> list[list[int]]:
    """Partition files with equal headers into groups that have disjoint atoms."""
    if len(indices) == 1:
        return [indices]
    groups: list[list[int]] = []
    samples: dict[int, Frame] = {}  # one frame for each open group
    for index in indices:
        first_frame = read_first_frame(paths[index])
        with first_frame.locate_errors():
            frame = first_frame.parse_atoms(positions_only=True)
        for group_index, sample in reversed(samples.items()):
            differences = map(str.__ne__, names[index], names[groups[group_index][0]], strict=True)
            if sum(differences) == 1 and not _has_common_atoms(frame, sample):
                groups[group_index].append(index)
                samples[group_index] = sample if len(sample) else frame
                break
        else:
            samples[len(groups)] = frame
            samples.pop(len(groups) - _MAX_OPEN_GROUPS, None)
            groups.append([index])
    return groups


def _has_common_atoms(frame: Frame, other: Frame) -> bool:
    """Compare the atoms by id if both frames have ids, and otherwise by position."""
    if not (len(frame) and len(other)):
        return False
    if frame.ids is not None and other.ids is not None:
        return bool(np.isin(frame.ids, other.ids).any())
    # If two runs occupy the same region, most nearest neighbours belong to the other run.
    union = Frame(np.concatenate([frame.positions, other.positions]), frame.cell, frame.periodic)
    try:
        atom_indices, neighbours, *_ = find_nearest_neighbours(union, 1)
    except UserError:  # coincident atoms
        return True
    is_in_frame = atom_indices < len(frame)
    return bool((is_in_frame != is_in_frame[neighbours[0]]).mean() > 0.5)
