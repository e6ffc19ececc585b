"""The `molvec` command: per-molecule descriptors or network outputs, like molvec_lib's `sa`."""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from nn_class.arrays import Floats, Integers
from nn_class.descriptors.molvec import MolvecDescriptors, MolvecResult
from nn_class.errors import StrPath, UserError, quote_text
from nn_class.formats.atomic import TemporaryOutput, open_atomic, validate_outputs
from nn_class.formats.molvec_input import MolvecInput, read_molvec_input
from nn_class.formats.weights import read_weights
from nn_class.geometry.frame import get_atom_ids
from nn_class.logger import DEFAULT_LOGGER, Logger
from nn_class.molecules.coordinates import compute_surface_distances
from nn_class.network import Network
from nn_class.parallel import SERIAL, Communicator, signals
from nn_class.structures.frame_loop import FrameLoop, FrameOutput
from nn_class.trajectories.molvec import DumpTemplate, format_descriptors, parse_molvec_frame
from nn_class.trajectories.text_frame import TextFrame

FILE_TYPES = ("lammps_vec", "lammps_vec_tri", "lammps_sym_new", "lammps_sym_new_tri")
_DESCRIPTORS_FILE, _OUTPUTS_FILE = "symf_result.txt", "new_traj.dump"
_MEANS_FILE, _SURFACE_FILE = "run_ave_traj.dump", "NNrdf_result.dump"
_NO_SURFACE_DISTANCE = 2e7  # molvec_lib's value if no molecule is at a surface
_UNCLASSIFIED = -1  # n_nei and dist of a molecule without a centre atom


class _MoleculeTable(NamedTuple):
    """One frame's rows. The last two represent full-sized and small molecules without a centre."""

    template: DumpTemplate | None
    row_of_atom: Integers
    centre_ids: Integers
    properties: Floats  # shape (row_count, 3): n_nei, dist and sec_mol
    outputs: Floats  # shape (row_count, output_count)
    warnings: list[str]

    def format_dump(self, property_count: int, outputs: Floats) -> bytes:
        names = ["n_nei", "dist", "sec_mol"][:property_count]
        names += [f"NNout{index + 1}" for index in range(outputs.shape[1])]
        values = np.hstack([self.properties[:, :property_count], outputs])
        return self.template.format_frame(names, values, self.row_of_atom) if self.template else b""


@signals.defer_signals()
def molvec(
    dump: StrPath,
    file_type: str,
    input_file: StrPath,
    *,
    weights: StrPath = "weight.txt",
    nthreads: int | None = None,
    comm: Communicator = SERIAL,
    logger: Logger = DEFAULT_LOGGER,
) -> None:
    """Write molvec_lib's result files to the working directory.

    Args:
        dump: LAMMPS dump with a `mol` column.
        file_type: One of `FILE_TYPES`.
        input_file: molvec_lib's input file.
        weights: Weights file for NN mode.
        nthreads, comm, logger: As in the `classify` workflow.

    Raises:
        UserError: If an input is invalid, or `dump` is truncated; its complete frames are written.
    """
    job, network = comm.run_on_root(lambda: _read_job(file_type, input_file, weights, logger))
    descriptors = MolvecDescriptors(job.functions, job.centre_type, job.fade_start, job.cutoff)
    names = [_DESCRIPTORS_FILE] if network is None else [_OUTPUTS_FILE, _MEANS_FILE]
    if job.bulk_neighbour_count is not None:
        names.append(_SURFACE_FILE)
    loop = comm.run_on_root(lambda: FrameLoop([dump], nthreads, comm.size))
    inputs = {"dump": dump, "input file": input_file, "weights": weights}
    comm.run_on_root(lambda: validate_outputs({f"result '{name}'": name for name in names}, inputs))
    truncations: list[str] = []

    def process_frame(_: int, text: TextFrame, comm: Communicator) -> FrameOutput[_MoleculeTable]:
        frame, elements = parse_molvec_frame(text, "sym_new" in file_type, job.centre_type)
        result = descriptors.evaluate_frame(frame)
        template = DumpTemplate.from_frame(text, frame, elements) if len(names) > 1 else None
        table = _build_table(result, template, job, network)
        if text.frame_number == 1:
            table.warnings.extend(map(_format_ambiguity, descriptors.find_ambiguous_vectors(frame)))
        data = table.format_dump(1, table.outputs) if network else format_descriptors(result.values)
        return [lambda: data], table

    def open_outputs() -> dict[str, TemporaryOutput]:
        return {name: stack.enter_context(open_atomic(name)) for name in names}

    def finalise_outputs() -> None:
        if not writer.row_count:
            hint = "Check 'center atom', and that the file type matches the dump's columns."
            message = f"no atom has the centre type {quote_text(job.centre_type)}"
            raise UserError(message, hint, dump)
        stack.close()
        frame_text = "1 frame" if writer.frame_count == 1 else f"{writer.frame_count} frames"
        logger.info(f"Wrote {writer.row_count} molecules from {frame_text} to {', '.join(names)}")
        if truncations:
            raise UserError(truncations[0], "Remove that frame, or copy the file again.")

    with ExitStack() as stack:
        files = comm.run_on_root(open_outputs)
        writer = _RunningMeanWriter(files, logger)
        loop.process_frames(
            process_frame, files[names[0]], writer.write_frame, comm, logger, truncations.append
        )
        comm.run_on_root(finalise_outputs)


def _read_job(
    file_type: str, input_file: StrPath, weights: StrPath, logger: Logger
) -> tuple[MolvecInput, Network | None]:
    if file_type not in FILE_TYPES:
        raise UserError(f"file_type must be one of {FILE_TYPES}, got {quote_text(file_type)}")
    job = read_molvec_input(input_file, logger.warning)
    if job.is_triclinic not in (None, file_type.endswith("_tri")):
        message = f"'triclinic {str(job.is_triclinic).lower()}' contradicts file type {file_type}"
        raise UserError(message, "A triclinic cell needs 'true' and a type *_tri.", input_file)
    if not job.has_network:
        return job, None
    network = read_weights(weights, scale_outputs=False)
    if network.n_inputs != len(job.functions):
        raise UserError(
            f"the network has {network.n_inputs} inputs, "
            f"but '{input_file}' has {len(job.functions)} symmetry functions",
            "Pass the input file that produced the network's training table.",
            weights,
        )
    return job, network


def _build_table(
    result: MolvecResult, template: DumpTemplate | None, job: MolvecInput, network: Network | None
) -> _MoleculeTable:
    values, rows, centres, neighbour_counts, molecule_sizes = result
    warnings = []
    if len(values) and (rows < 0).any():
        warnings.append(
            f"molecules without an atom of the centre type {job.centre_type} are not classified\n"
            f"  They do not count as neighbours, and have n_nei {_UNCLASSIFIED} and outputs of 0."
        )
    is_small = molecule_sizes < (job.molecule_size or molecule_sizes.max(initial=0))
    rows = np.where(rows < 0, len(values) + is_small, rows)
    properties = np.full((len(values) + 2, 3), float(_UNCLASSIFIED))
    properties[:-2, 0] = neighbour_counts
    if job.bulk_neighbour_count is not None:
        depths = compute_surface_distances(centres, neighbour_counts < job.bulk_neighbour_count)
        properties[:-2, 1], properties[rows, 2] = np.minimum(depths, _NO_SURFACE_DISTANCE), is_small
    outputs = np.zeros((len(values), 0)) if network is None else network.predict_proba(values)
    outputs = np.pad(outputs, ((0, 2), (0, 0)))
    return _MoleculeTable(template, rows, get_atom_ids(centres), properties, outputs, warnings)


def _format_ambiguity(vector: tuple[str, str]) -> str:
    return (
        f"the vector {' '.join(vector)} ends at an atom that has an equivalent in its molecule\n"
        "  Swapping the two atoms' types changes the results, and can make a crystal look molten.\n"
        "  For a new network, use 'nn-class learn --molecules', or add 'sign_free true' to the "
        "blocks of a vector between the two atoms."
    )


class _RunningMeanWriter:
    """Writes the dumps with running means of the outputs. Frames must arrive in order."""

    def __init__(self, files: dict[str, TemporaryOutput], logger: Logger) -> None:
        self._files, self._logger = files, logger
        self._logged_warnings: set[str] = set()
        self._ids: Integers = np.zeros(0, int)
        self._sums: Floats = np.zeros((0, 1))  # per molecule: the output sums, then the frame count
        self.frame_count = self.row_count = 0

    def write_frame(self, table: _MoleculeTable) -> None:
        for warning in table.warnings:
            if warning not in self._logged_warnings:
                self._logger.warning(warning)
                self._logged_warnings.add(warning)
        means = np.pad(self._update_means(table.centre_ids, table.outputs[:-2]), ((0, 2), (0, 0)))
        for name, property_count in ((_MEANS_FILE, 1), (_SURFACE_FILE, 3)):
            if name in self._files:
                self._files[name].append(table.format_dump(property_count, means))
        self.frame_count += 1
        self.row_count += len(table.centre_ids)

    def _update_means(self, ids: Integers, outputs: Floats) -> Floats:
        """Return each molecule's mean outputs over the frames that have contained it."""
        if not (self.frame_count and np.array_equal(ids, self._ids)):
            all_ids = np.union1d(ids, self._ids)
            sums = np.zeros((len(all_ids), outputs.shape[1] + 1))
            sums[all_ids.searchsorted(self._ids)] = self._sums
            self._ids, self._sums = all_ids, sums
        indices = self._ids.searchsorted(ids)
        self._sums[indices] += np.column_stack([outputs, np.ones(len(ids))])
        return self._sums[indices, :-1] / self._sums[indices, -1:]
