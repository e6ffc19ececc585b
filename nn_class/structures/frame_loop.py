"""Iteration over trajectory frames, and their distribution among workers.

Workers either split each frame or take whole frames in turn. `FrameLoop` keeps them for a whole
command. `map_frames` is a generator, so it forks them per batch: they must not outlive a yield.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import partial
from itertools import count, groupby, starmap
from typing import Any

from nn_class.descriptors.base import Descriptors
from nn_class.descriptors.registry import UNFITTED_NAMES
from nn_class.errors import StrPath, UserError
from nn_class.formats.atomic import PathsByRole, TemporaryOutput, is_pipe
from nn_class.formats.sidecar import WarningCallback, add_sidecar_paths
from nn_class.formats.text import COMPRESSION_RATIO, split_compression_suffix
from nn_class.geometry.frame import Frame, as_frame
from nn_class.logger import Logger
from nn_class.parallel import (
    SERIAL,
    Communicator,
    fork_workers,
    get_cpu_count,
    resolve_worker_count,
)
from nn_class.parallel.partition import select_workers_per_frame
from nn_class.parallel.threads import limit_blas_threads
from nn_class.trajectories import reader
from nn_class.trajectories.formats import estimate_first_frame_size, validate_format
from nn_class.trajectories.reader import NO_CELL_WARNING, TrajectorySource
from nn_class.trajectories.text_frame import TextFrame, TruncatedFileError
from nn_class.validation import validate_integer

type FrameOutput[T] = tuple[Sequence[Callable[[], bytes]], T]  # a formatter per chunk; a result
type SourceMap = dict[int, TrajectorySource]  # keyed by the index of each source's first path
type _CompressedOutput[T] = tuple[Iterator[bytes | memoryview], T]

_MIN_BYTES_PER_WORKER = 1 << 16  # less input does not amortise a fork
_MEMORY_BYTES_PER_ATOM = 1000  # an upper bound
_FRAMES_PER_BATCH, _ATOMS_PER_BATCH = 32, 100_000  # per worker; either amortises a fork


def collect_input_files(
    paths: Sequence[StrPath], descriptors: Descriptors | StrPath | None, topology: StrPath | None
) -> PathsByRole:
    """Return the files behind `paths`, `descriptors` and `topology`, which outputs must avoid."""
    files = {f"trajectory '{path}'": path for path in paths} | {"topology": topology}
    if isinstance(descriptors, Descriptors | None) or str(descriptors).lower() in UNFITTED_NAMES:
        return files
    return add_sidecar_paths({"file of --descriptors": descriptors}) | files


def group_sources(
    paths: Sequence[StrPath], format: str | None, topology: StrPath | None, labels: Sequence[Any]
) -> SourceMap:
    """Group per-processor dumps into one source, and make every other file a source.

    Args:
        paths, labels: The files, and optionally a label for each. Only equal labels are grouped.
        format, topology: The reader options of all sources.
    """
    return {
        min(group): TrajectorySource(tuple(paths[index] for index in group), format, topology)
        for group in reader.group_processor_dumps(paths, labels)
    }


def _iter_frames(
    sources: SourceMap,
    warn: WarningCallback,
    on_truncation: WarningCallback,
    every: int = 1,
    comm: Communicator = SERIAL,
) -> Iterator[tuple[int, TextFrame]]:
    """Yield this worker's frames with their source indices. Workers take frames round-robin."""
    frame_offset = frame_count = 0  # selected in earlier sources, and read from the current one

    def is_local(frame_number: int) -> bool:
        nonlocal frame_count
        frame_count = frame_number
        selected_index, remainder = divmod(frame_number - 1, every)
        return not remainder and (frame_offset + selected_index) % comm.size == comm.rank

    for source_index, source in sources.items():
        has_warned = False
        try:
            for frame in reader.read_frames(source, is_local):
                if not (has_warned or frame.box.cell.any()):
                    has_warned = True
                    warn(f"{frame.path}: {NO_CELL_WARNING}")
                yield source_index, frame
        except TruncatedFileError as error:
            on_truncation(str(error))
            frame_count = error.complete_frame_count
        frame_offset += math.ceil(frame_count / every)


class FrameLoop:
    """A parallel pass over trajectory files, with as many workers as cores, size and memory allow.

    Args:
        paths: Trajectory files. The constructor checks their names and formats.
        nthreads: Maximum number of forked workers; None for all available cores.
        rank_count: Number of MPI ranks. If it is above 1, no workers are forked.
        every: Stride between the selected frames of each source.
        format, topology, labels: As in `group_sources`.
        allow_split: Whether several workers may share one frame.
    """

    def __init__(
        self,
        paths: Sequence[StrPath],
        nthreads: int | None,
        rank_count: int,
        every: int = 1,
        format: str | None = None,
        topology: StrPath | None = None,
        labels: Sequence[int] = (),
        allow_split: bool = False,
    ) -> None:
        self.every, format = validate_integer("--every", every, 1), validate_format(format)
        worker_count = resolve_worker_count(nthreads, "--nthreads")
        pipes = list(filter(is_pipe, paths))
        if pipes and rank_count > 1:
            raise UserError("several ranks cannot read one pipe", "Pass a regular file.", pipes[0])
        frame_sizes = {
            path: (0, 0) if path in pipes else estimate_first_frame_size(path, format)
            for path in paths
        }
        self.sources = group_sources(paths, format, topology, labels)
        max_atoms, frame_count, total_bytes = 1, 0, 0
        for source in self.sources.values():
            byte_count = sum(map(_estimate_text_size, source.paths))
            frame_bytes = sum(frame_sizes[path][1] for path in source.paths)
            frame_count += math.ceil(max(1, round(byte_count / max(1, frame_bytes))) / self.every)
            max_atoms = max(max_atoms, sum(frame_sizes[path][0] for path in source.paths))
            total_bytes += byte_count
        max_workers = 1 if pipes else total_bytes // _MIN_BYTES_PER_WORKER
        worker_count = min(worker_count, max_workers, get_cpu_count())
        if not nthreads:
            memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
            worker_count = min(worker_count, memory_bytes // (_MEMORY_BYTES_PER_ATOM * max_atoms))
        comm_size = rank_count if rank_count > 1 else worker_count
        workers_per_frame = select_workers_per_frame(max_atoms, frame_count, comm_size)
        self._is_frame_split = allow_split and workers_per_frame > 0
        self._worker_count = workers_per_frame if self._is_frame_split else worker_count

    def process_frames[T](
        self,
        process: Callable[[int, TextFrame, Communicator], FrameOutput[T]],
        output: TemporaryOutput | None,
        on_result: Callable[[T], None],
        comm: Communicator,
        logger: Logger,
        on_truncation: WarningCallback | None = None,
    ) -> None:
        """Process the frames in parallel, and write and report them in order.

        Args:
            process: Called with the source index, the frame, and the workers that share the frame.
            output: File for the formatted chunks, or None.
            on_result: Called on the root with the result of each frame.
            comm: MPI ranks, or a serial communicator from which workers are forked.
            logger: Receives progress and warnings.
            on_truncation: Receives the messages about truncated files, in place of `logger`.
        """

        def process_frame(source_index: int, frame: TextFrame) -> _CompressedOutput[T]:
            with frame.locate_errors():
                formatters, result = process(source_index, frame, frame_comm)
            texts = (formatter() for formatter in formatters[frame_comm.rank :: frame_comm.size])
            chunks = map(output.compress_data, texts) if output else iter(())
            # Formatting during the write saves memory, but would block workers on other frames.
            return iter(list(chunks)) if loop_comm.size > 1 else chunks, result

        def report_results(pending_results: list[T]) -> None:
            while pending_results and loop_comm.is_root:
                result = pending_results.pop(0)
                if workers.is_root:
                    on_result(result)
                    progress(next(frame_counter))

        def commit_frame(pending_results: list[T], frame_output: _CompressedOutput[T]) -> list[T]:
            chunks, result = frame_output
            if output is not None:
                append = output.append_compressed
                frame_comm.reduce_in_order(chunks, lambda _, data: append(data), None)
            pending_results.append(result)  # passed from worker to worker until the root has it
            with frame_comm.synchronize_errors():
                report_results(pending_results)
            return pending_results

        warnings, truncations, frame_counter = set[str](), set[str](), count(1)
        with fork_workers(comm, self._worker_count) as workers:
            frame_comm, loop_comm = (workers, SERIAL) if self._is_frame_split else (SERIAL, workers)
            frames = _iter_frames(
                self.sources, warnings.add, truncations.add, self.every, loop_comm
            )
            with logger.track_progress("Frames", None, " frames") as progress:
                if self._is_frame_split:
                    for source_index, frame in frames:
                        commit_frame([], process_frame(source_index, frame))
                else:
                    outputs = starmap(process_frame, frames)
                    last_results = workers.reduce_in_order(outputs, commit_frame, list[T]())
                    workers.run_on_root(lambda: report_results(last_results))
            # A frame or the end of a file may have been read by only one worker.
            warnings = warnings.union(*workers.allgather(warnings))
            truncations = truncations.union(*workers.allgather(truncations))
        if comm.is_root:
            for message in sorted(warnings):
                logger.warning(message)
            for message in sorted(truncations):
                (on_truncation or logger.warning)(message)


def _estimate_text_size(path: StrPath) -> int:
    return os.path.getsize(path) * (COMPRESSION_RATIO if split_compression_suffix(path)[1] else 1)


def iter_input_frames(
    inputs: Iterable[Any],
    positions_only: bool,
    format: str | None,
    topology: StrPath | None,
    warn: WarningCallback,
) -> Iterator[TextFrame | Frame]:
    """Yield the frames of files and of objects in memory, in order.

    Args:
        inputs: Paths, `ase.Atoms` or `Frame` objects.
        positions_only: Whether to omit the species and types of `ase.Atoms`.
        format, topology: The reader options.
        warn: Receives warnings about missing cells and truncated files.
    """
    for is_path, items in groupby(inputs, lambda item: isinstance(item, str | os.PathLike)):
        if is_path:
            sources = group_sources(list(items), format, topology, ())
            yield from (frame for _, frame in _iter_frames(sources, warn, warn))
        else:
            yield from (as_frame(atoms, positions_only) for atoms in items)


def map_frames[T](
    process: Callable[[Frame, Communicator], T],
    frames: Iterable[TextFrame | Frame],
    worker_count: int,
    allow_split: bool,
    positions_only: bool = False,
) -> Iterator[T]:
    """Yield a result for each frame, in order. An error is raised after the preceding results.

    Args:
        process: Called with a frame and the workers that share it.
        frames: Frames, of which the unparsed ones are parsed by the workers.
        worker_count: Maximum number of forked workers.
        allow_split: Whether several workers may share one frame.
        positions_only: Whether to skip species and types when parsing.
    """

    def process_frame(frame: TextFrame | Frame, comm: Communicator) -> T | Exception:
        try:
            if isinstance(frame, Frame):
                return process(frame, comm)
            with frame.locate_errors():
                return process(frame.parse_atoms(positions_only, comm), comm)
        except Exception as error:
            if comm.size > 1 and not isinstance(error, UserError):
                raise  # only a UserError reaches all workers that share the frame
            return error

    for batch in filter(None, _iter_batches(frames, worker_count)):
        workers_per_frame = select_workers_per_frame(min(map(len, batch)), len(batch), worker_count)
        is_frame_split = allow_split and workers_per_frame > 0
        comm_size = workers_per_frame if is_frame_split else min(worker_count, len(batch))
        with limit_blas_threads(), fork_workers(SERIAL, comm_size) as comm:
            if is_frame_split:
                results = [process_frame(frame, comm) for frame in batch]
            else:
                results = comm.map_in_order(partial(process_frame, comm=SERIAL), batch)
        for result in results:
            if isinstance(result, Exception):
                raise result
            yield result


def _iter_batches[T: Sized](frames: Iterable[T], worker_count: int) -> Iterator[list[T]]:
    """Yield batches that divide evenly among workers. A read error follows the frames before it."""
    batch: list[T] = []
    try:
        for frame in frames:
            batch.append(frame)
            frames_per_worker, remainder = divmod(len(batch), worker_count)
            min_frames = min(_FRAMES_PER_BATCH, _ATOMS_PER_BATCH / (len(frame) + 1))
            if worker_count == 1 or (not remainder and frames_per_worker >= min_frames):
                yield batch
                batch = []
    except Exception:
        yield batch
        raise
    yield batch
