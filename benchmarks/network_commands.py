"""Wall times of complete commands with default settings, including start-up and file output."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.tables import (
    NN_CLASS_COMMAND,
    ROOT,
    SMALL_NETWORK,
    prepare_dataset,
    sample_mixture_rows,
    train_example_network,
    write_input_file,
    write_table,
)
from benchmarks.timing import measure_min_times, print_table, run_command

BASELINE_COMMIT = "a78cec2"  # plain L-BFGS on all rows, as in release 0.1.0


def benchmark_defaults(directory: Path, round_count: int) -> None:
    """Compare training with `BASELINE_COMMIT`, in `directory` and for `round_count` rounds."""
    baseline_directory = directory / BASELINE_COMMIT
    baseline_directory.mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "archive", BASELINE_COMMIT, "nn_class"], cwd=ROOT)
    # `python -m` imports the package from the working directory first.
    subprocess.run(["tar", "-x"], input=archive, cwd=baseline_directory, check=True)
    table = []
    for row_count, repeat_count in ((20_000, 3 * round_count), (250_000, 1)):
        dataset = prepare_dataset(directory, SMALL_NETWORK, row_count)
        calls = {
            job_directory: partial(
                run_command,
                [*NN_CLASS_COMMAND, write_input_file(job_directory, dataset.table_path, 250, 200)],
                1,
                job_directory,
            )
            for job_directory in (directory, baseline_directory)
        }
        times = measure_min_times(calls, repeat_count)
        cells = []
        for job_directory, seconds in times.items():
            test_error = dataset.compute_test_error(job_directory / "weights.dat")
            cells.append(f"{seconds:.2f} s, {test_error:.2%} test error")
        table.append(
            [f"{row_count:,}", *cells, f"{times[baseline_directory] / times[directory]:.1f}x"]
        )
    print_table(["Rows, with defaults", "nn-class", f"Commit {BASELINE_COMMIT}", "Speedup"], table)


def benchmark_test_jobs(directory: Path, round_count: int, cpp_path: Path | None) -> None:
    """Time test jobs in `directory` for `round_count` rounds. `cpp_path` adds the C++ tool."""
    train_example_network(directory)
    rows = sample_mixture_rows(1_000_000)
    write_table(directory / "million.dat", rows)
    write_table(directory / "decimals.dat", rows, "%.8f")
    write_table(directory / "hundred.dat", rows[:100])

    def run_test_job(program: list[str | Path], table_name: str, core_count: int) -> None:
        run_command(
            [*program, write_input_file(directory, table_name, nthreads=core_count)],
            core_count,
            directory,
        )

    def remove_outputs() -> None:
        for name in ("output.dat", "error.dat"):
            (directory / name).unlink(missing_ok=True)

    numpy_script = (
        "import numpy as np; np.savetxt('output.dat', np.loadtxt('million.dat'), '%15.6e')"
    )
    calls = {
        "nn-class, 2 cores": partial(run_test_job, NN_CLASS_COMMAND, "million.dat", 2),
        "nn-class, 1 core": partial(run_test_job, NN_CLASS_COMMAND, "million.dat", 1),
        "nn-class, 2 cores, `%.8f` numbers": partial(
            run_test_job, NN_CLASS_COMMAND, "decimals.dat", 2
        ),
        "`np.loadtxt` and `np.savetxt` alone": partial(
            run_command, [sys.executable, "-c", numpy_script], 2, directory
        ),
    }
    if cpp_path:
        calls["C++ tool, `nthreads 2`"] = partial(run_test_job, [cpp_path], "million.dat", 2)
    times = measure_min_times(calls, round_count, setup=remove_outputs)
    nn_class_seconds = times["nn-class, 2 cores"]
    print_table(
        ["Test job of a million rows", "Seconds", "Ratio"],
        [
            [name, f"{seconds:.2f}", f"{seconds / nn_class_seconds:.1f}"]
            for name, seconds in times.items()
        ],
    )

    startup_calls = {
        "Test job of 100 rows": partial(run_test_job, NN_CLASS_COMMAND, "hundred.dat", 1),
        "`import numpy`": partial(run_command, [sys.executable, "-c", "import numpy"]),
    }
    times = measure_min_times(startup_calls, 15, setup=remove_outputs)
    print_table(
        ["Whole process", "Seconds"], [[name, f"{seconds:.3f}"] for name, seconds in times.items()]
    )
