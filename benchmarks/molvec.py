"""Speed of `nn-class molvec` and molvec_lib: ``python -m benchmarks.molvec --sa PATH``.

Times complete commands in NN mode on one core, for urea form I with Gaussian noise, 24 symmetry
functions with a 10 Å cutoff, and a 24-25-25-7 network. Without ``--sa``, it measures time and
memory for large frames, which molvec_lib cannot read.
"""

import argparse
import filecmp
import gzip
import re
import sys
import tempfile
from itertools import pairwise, product
from pathlib import Path

import numpy as np

from benchmarks.timing import print_table, run_command
from nn_class.activations import Activation
from nn_class.formats.weights import format_weights
from nn_class.network import Network

CASE_DIRECTORY = Path(__file__).parent.parent / "tests" / "molecules" / "data" / "urea_form1"
CELL_LENGTHS = np.array([5.565, 5.565, 4.684])  # Å; the unit cell holds the first 16 atoms
ARGUMENTS = ("traj.dump", "lammps_sym_new", "INPUT.dat")
NN_CLASS_COMMAND = (sys.executable, "-m", "nn_class", "molvec", *ARGUMENTS)


def _write_inputs(directory: Path, repeats: int, frame_count: int) -> int:
    """Write the input files to `directory`, and return the number of molecules per frame.

    The trajectory has `frame_count` frames of `repeats` unit cells along each axis.
    """
    rng = np.random.default_rng(0)
    settings = (CASE_DIRECTORY / "INPUT_nn.dat").read_text()
    for key, value in (("cutoffmin", 9.8), ("cutoffmax", 10.0)):
        settings = re.sub(rf"({key} +)\S+", rf"\g<1>{value}", settings)
    (directory / "INPUT.dat").write_text(settings)
    layers = tuple(
        rng.normal(size=(input_count + 1, output_count))
        for input_count, output_count in pairwise((24, 25, 25, 7))
    )
    stretch = np.repeat([0.1, 1], [24, 7])
    network = Network(layers, np.zeros(31), stretch, Activation.SIGMOID)
    (directory / "weight.txt").write_bytes(format_weights(network))

    with gzip.open(CASE_DIRECTORY / "traj.dump.gz") as file:
        unit_cell = np.loadtxt(file, skiprows=9, max_rows=16).reshape(2, 8, 7)
    offsets = unit_cell[..., 4:] - unit_cell[:, :1, 4:]
    unwrapped_positions = (
        unit_cell[:, :1, 4:] + offsets - np.rint(offsets / CELL_LENGTHS) * CELL_LENGTHS
    )
    shifts = np.array(list(product(range(repeats), repeat=3))) * CELL_LENGTHS
    positions = (unwrapped_positions.reshape(-1, 3) + shifts[:, None]).reshape(-1, 3)
    atom_indices, box_lengths = np.arange(len(positions)), CELL_LENGTHS * repeats
    integer_columns = [
        atom_indices + 1,
        atom_indices // 8 + 1,
        unit_cell.reshape(16, 7)[atom_indices % 16, 2:4],
    ]
    with open(directory / "traj.dump", "w") as file:
        for frame_index in range(frame_count):
            file.write(
                f"ITEM: TIMESTEP\n{frame_index}\nITEM: NUMBER OF ATOMS\n{len(atom_indices)}\n"
            )
            file.write(
                "ITEM: BOX BOUNDS pp pp pp\n" + "".join(f"0 {length:g}\n" for length in box_lengths)
            )
            file.write("ITEM: ATOMS id mol element sym_type x y z\n")
            noisy_positions = (positions + rng.normal(0, 0.08, positions.shape)) % box_lengths
            np.savetxt(
                file, np.column_stack([*integer_columns, noisy_positions]), "%d %d %d %d %g %g %g"
            )
    return len(atom_indices) // 8


def _compare_with_molvec_lib(
    directory: Path, executable: Path, repeats: int, frame_count: int
) -> list[object]:
    molecule_count = _write_inputs(directory, repeats, frame_count)
    first_result = run_command(NN_CLASS_COMMAND, cwd=directory)
    (directory / "run_ave_traj.dump").rename(directory / "nn_class.dump")
    molvec_lib_result = run_command([executable, *ARGUMENTS], cwd=directory)
    is_identical = filecmp.cmp(
        directory / "run_ave_traj.dump", directory / "nn_class.dump", shallow=False
    )
    nn_class_result = min(first_result, run_command(NN_CLASS_COMMAND, cwd=directory))
    cells = [
        f"{result.seconds:.2f} s, {result.peak_megabytes:.0f} MB"
        for result in (molvec_lib_result, nn_class_result)
    ]
    return [
        molecule_count,
        frame_count,
        *cells,
        f"{molvec_lib_result.seconds / nn_class_result.seconds:.1f}x",
        is_identical,
    ]


def _benchmark_large_frames(directory: Path, repeats: int) -> list[object]:
    frame_count = max(2, 100_000 // repeats**3)
    molecule_count = _write_inputs(directory, repeats, frame_count)
    result = run_command(NN_CLASS_COMMAND, cwd=directory)
    microseconds = f"{1e6 * result.seconds / molecule_count / frame_count:.0f}"
    return [molecule_count, frame_count, microseconds, f"{result.peak_megabytes:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sa", type=Path, help="molvec_lib's executable; omit to time large frames"
    )
    parser.add_argument("--frames", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.sa:
            rows = [
                _compare_with_molvec_lib(
                    Path(directory), arguments.sa.resolve(), repeats, arguments.frames
                )
                for repeats in (6, 8)
            ]
            print_table(
                ["Molecules", "Frames", "molvec_lib", "nn-class", "Speedup", "Identical output"],
                rows,
            )
        else:
            rows = [_benchmark_large_frames(Path(directory), repeats) for repeats in (8, 17, 37)]
            print_table(["Molecules", "Frames", "µs per molecule and frame", "MB"], rows)


if __name__ == "__main__":
    main()
