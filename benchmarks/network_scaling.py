"""Scaling of the time and memory of nn-class with the number of cores and rows."""

import shutil
import sys
from functools import partial
from pathlib import Path

from benchmarks.tables import (
    NN_CLASS_COMMAND,
    SMALL_NETWORK,
    prepare_dataset,
    train_example_network,
    write_input_file,
)
from benchmarks.timing import measure_min_times, print_table, run_command

MPIRUN = shutil.which("mpirun", path=Path(sys.executable).parent) or "mpirun"


def benchmark_core_scaling(directory: Path, round_count: int) -> None:
    """Time training on one and two cores, in `directory` and for `round_count` rounds."""

    def run_training(table_path: Path, rank_count: int, nthreads: int) -> None:
        launcher = [MPIRUN, "-n", str(rank_count)] if rank_count else []
        input_file = write_input_file(directory, table_path, 250, 200, nthreads)
        run_command([*launcher, *NN_CLASS_COMMAND, input_file], rank_count or nthreads, directory)

    launch_modes = {"One core": (0, 1), "`nthreads 2`": (0, 2), "`mpirun -n 2`": (2, 1)}
    results = []
    for row_count in (20_000, 250_000, 2_000_000):
        table_path = prepare_dataset(directory, SMALL_NETWORK, row_count).table_path
        times = measure_min_times(
            {name: partial(run_training, table_path, *launch_modes[name]) for name in launch_modes},
            round_count,
        )
        serial_seconds, *parallel_times = times.values()
        results.append(
            [
                f"{row_count:,}",
                f"{serial_seconds:.2f} s",
                *(
                    f"{seconds:.2f} s ({serial_seconds / seconds:.2f}x)"
                    for seconds in parallel_times
                ),
            ]
        )
    print_table(["Rows, with defaults", *launch_modes], results)


def benchmark_row_scaling(directory: Path) -> None:
    """Measure time and peak memory for three table sizes, in `directory`."""
    train_example_network(directory)
    results = []
    for row_count in (20_000, 250_000, 2_000_000):
        table_path = prepare_dataset(directory, SMALL_NETWORK, row_count).table_path
        cells = []
        for settings in ({"test_output": "/dev/null"}, {"iterations": 250, "optimizer_max": 200}):
            result = run_command(
                [*NN_CLASS_COMMAND, write_input_file(directory, table_path, **settings)],
                cwd=directory,
            )
            cells.append(f"{result.seconds:.1f} s, {result.peak_megabytes:.0f} MB")
        results.append([f"{row_count:,}", *cells, f"{row_count * 19 * 4 / 2**20:.0f} MB"])
    header = ["Rows, one core", "Test job", "Training with defaults", "Table size in float32"]
    print_table(header, results)
