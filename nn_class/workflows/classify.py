"""The `classify` command: per-atom structures and per-frame phase fractions of trajectories."""

import csv
import io
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from itertools import pairwise
from typing import NamedTuple

from nn_class.descriptors.base import Descriptors
from nn_class.errors import StrPath
from nn_class.formats.atomic import open_atomic, replace_file, validate_outputs
from nn_class.formats.names import escape_csv_formula
from nn_class.formats.sidecar import add_sidecar_paths
from nn_class.geometry.frame import TypeSelection
from nn_class.logger import DEFAULT_LOGGER, Logger
from nn_class.parallel import SERIAL, Communicator, signals
from nn_class.structures.analysis import (
    ClassifyOptions,
    DiagnosticsCollector,
    FrameDiagnostics,
    StructureAnalysis,
)
from nn_class.structures.frame_loop import FrameLoop, FrameOutput, collect_input_files
from nn_class.structures.model import WEIGHTS_PATH
from nn_class.trajectories.annotate import infer_output_layout, make_chunk_formatters
from nn_class.trajectories.text_frame import TextFrame
from nn_class.validation import as_sequence
lazy from nn_class.plots import get_figure_format, save_figure
lazy from nn_class.plots.fractions import make_fractions_figure

type _ClassifiedFrame = tuple[int, FrameSummary, FrameDiagnostics]  # with the source index


def __dir__() -> list[str]:
    return ["FrameSummary", "classify"]  # help() resolves each listed name, and plots is optional


class FrameSummary(NamedTuple):
    """The per-frame fields of `Structures`. `row_name` is "atoms" or "molecules"."""

    frame_number: int
    timestep: int | None
    row_count: int
    fractions: dict[str, float]
    cluster_count: int | None
    largest_cluster: dict[str, int] | None
    row_name: str


@signals.defer_signals()
def classify(
    trajectories: StrPath | Sequence[StrPath],
    output: StrPath | None = None,
    *,
    fractions: StrPath | None = None,
    plot: StrPath | None = None,
    weights: StrPath | None = None,
    descriptors: Descriptors | StrPath | None = None,
    classes: Sequence[str] | None = None,
    extrapolate: bool = False,
    types: TypeSelection | None = None,
    clusters: bool = False,
    cluster_classes: Sequence[str] | None = None,
    cluster_cutoff: float | None = None,
    format: str | None = None,
    topology: StrPath | None = None,
    every: int = 1,
    nthreads: int | None = None,
    on_frame: Callable[[FrameSummary], None] = lambda summary: None,
    comm: Communicator = SERIAL,
    logger: Logger = DEFAULT_LOGGER,
) -> list[FrameSummary]:
    """Classify each atom in trajectory files.

    Args:
        trajectories: Files to read, in order.
        output: LAMMPS dump or extended XYZ file for the frames with their structures.
        fractions, plot: CSV file and figure for the phase fractions of each frame.
        weights, descriptors, classes, extrapolate, types: As in `nn_class.atoms.classify`.
        clusters, cluster_classes, cluster_cutoff: As in `nn_class.atoms.classify`.
        format, topology: As in `nn_class.atoms.classify_frames`.
        every: Stride between the selected frames.
        nthreads: Maximum number of processes; by default one per available core.
        on_frame: Called on the root with each frame's `summary`.
        comm, logger: The MPI ranks, and the receiver of progress and warnings.

    Returns:
        A summary of each frame on the root, and an empty list on other ranks.

    Raises:
        UserError: If an option or input file is invalid, or an output is not writable.

    Example:
        >>> classify("examples/interface.dump.gz", "out.dump")[0].row_name
        'atoms'
    """
    paths, layout = as_sequence(trajectories), infer_output_layout(output or "")
    if plot:  # on every rank, so that all fail together if matplotlib is missing
        get_figure_format(plot)
    options = ClassifyOptions(
        weights, descriptors, classes, extrapolate, types, clusters, cluster_classes, cluster_cutoff
    )
    analysis = comm.run_on_root(lambda: StructureAnalysis(options, logger.warning))
    allow_split = analysis.model.descriptors.is_parallel
    loop = comm.run_on_root(
        lambda: FrameLoop(paths, nthreads, comm.size, every, format, topology, (), allow_split)
    )
    inputs = add_sidecar_paths({"weights": weights or WEIGHTS_PATH})
    inputs |= collect_input_files(paths, descriptors, topology)
    outputs = {"output": output, "fractions file": fractions, "plot": plot}
    comm.run_on_root(lambda: validate_outputs(outputs, inputs))
    collector = DiagnosticsCollector[FrameSummary](analysis, logger.warning)
    row_name = analysis.model.descriptors.row_name
    summaries: list[FrameSummary] = []
    timesteps: list[tuple[int, int | None]] = []

    def process_frame(
        index: int, text: TextFrame, comm: Communicator
    ) -> FrameOutput[_ClassifiedFrame]:
        frame = text.parse_atoms(analysis.positions_only, comm)
        result, diagnostics = analysis.classify_frame(frame, comm)
        cluster_count = None if result.cluster is None else int(result.cluster.max(initial=0))
        fields = result.row_count, result.fractions, cluster_count, result.largest_cluster
        summary = FrameSummary(text.frame_number, text.timestep, *fields, row_name)
        formatters = make_chunk_formatters(text, frame, result, layout) if output else []
        return formatters, (index, summary, diagnostics)

    def collect_result(result: _ClassifiedFrame) -> None:
        index, summary, diagnostics = result
        timesteps.append((index, summary.timestep))
        emit_summaries(collector.add_result(summary, diagnostics))

    def emit_summaries(accepted_summaries: list[FrameSummary]) -> None:
        for summary in accepted_summaries:
            if len(loop.sources) > 1:
                summary = summary._replace(frame_number=len(summaries) + 1)
            summaries.append(summary)
            on_frame(summary)

    with ExitStack() as stack:
        context = open_atomic(output) if output else nullcontext()
        file = comm.run_on_root(lambda: stack.enter_context(context))
        loop.process_frames(process_frame, file, collect_result, comm, logger)
        _check_file_order(timesteps, loop, logger)
        comm.run_on_root(lambda: emit_summaries(collector.flush_results()))
        if file is not None:
            comm.run_on_root(file.merge_compressed_streams)
        comm.run_on_root(stack.close)
    if fractions:
        comm.run_on_root(lambda: replace_file(fractions, _format_csv(summaries)))
    if plot:
        comm.run_on_root(lambda: _plot_fractions(summaries, plot))
    return summaries


def _check_file_order(
    timesteps: list[tuple[int, int | None]], loop: FrameLoop, logger: Logger
) -> None:
    for (i, step), (j, next_step) in pairwise(timesteps):
        if i != j and step is not None and next_step is not None and next_step < step:
            path, next_path = loop.sources[i].paths[0], loop.sources[j].paths[0]
            logger.warning(
                f"the timesteps decrease, from {step} in '{path}' to {next_step} in "
                f"'{next_path}'\n  Files are read in argument order. A shell sorts 1000 before "
                "200; $(printf '%s\\n' dump.* | sort -V) sorts numerically."
            )
            return


def _format_csv(summaries: list[FrameSummary]) -> bytes:
    buffer, first_summary = io.StringIO(), summaries[0]
    writer = csv.writer(buffer, lineterminator="\n")
    header = ["frame", "timestep", first_summary.row_name]
    header += map(escape_csv_formula, first_summary.fractions)
    if (composition := first_summary.largest_cluster) is not None:
        header += ["clusters", "largest_cluster", *(f"largest_{name}" for name in composition)]
    writer.writerow(header)
    for summary in summaries:
        row = [*summary[:3], *(f"{fraction:.8f}" for fraction in summary.fractions.values())]
        if (composition := summary.largest_cluster) is not None:
            row += [summary.cluster_count, sum(composition.values()), *composition.values()]
        writer.writerow(row)
    return buffer.getvalue().encode(errors="surrogateescape")


def _plot_fractions(summaries: list[FrameSummary], path: StrPath) -> None:
    frame_numbers, timesteps, _, fractions, _, compositions, row_names = zip(
        *summaries, strict=True
    )
    clusters = () if None in compositions else compositions
    save_figure(
        make_fractions_figure(frame_numbers, timesteps, fractions, clusters, row_names[0]), path
    )
