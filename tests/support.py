"""Shared test helpers: paths, job files and subprocess runners."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
DATA_DIRECTORY = REPOSITORY_ROOT / "tests" / "data"
EXAMPLE_TABLE = REPOSITORY_ROOT / "examples" / "train.dat"
PUBLISHED_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "original" / "published"

requires_published_files = pytest.mark.skipif(
    not PUBLISHED_DIRECTORY.is_dir(), reason="the files published with the C++ tool are missing"
)

# The `mpi` extra's launcher, unless NN_CLASS_TEST_MPIRUN overrides it.
MPIRUN = os.environ.get("NN_CLASS_TEST_MPIRUN", "").split() or [
    shutil.which("mpirun", path=Path(sys.executable).parent) or "mpirun"
]


def build_command(*arguments, rank_count=None):
    launcher = [] if rank_count is None else [*MPIRUN, "-n", str(rank_count)]
    return [*launcher, sys.executable, "-m", "nn_class", *map(str, arguments)]


def run_process(*arguments, cwd, rank_count=None, **options):
    """Run the program in a subprocess, under mpirun if `rank_count` is set."""
    return subprocess.run(
        build_command(*arguments, rank_count=rank_count),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        **options,
    )


def write_input_file(directory, name="input.dat", **settings):
    """Write an input file in the C++ tool's layout; `run_option=1` gives "run option  1"."""
    lines = ["---", "test job", "---"]
    for key, value in settings.items():
        keyword = key if key == "ran_seed" else key.replace("_", " ")
        if value is not None:
            lines.append(f"{keyword:<18}{value}")
    path = Path(directory) / name
    path.write_text("\n".join(lines) + "\n")
    return path


def read_example_rows(row_count):
    """Return the first `row_count` lines of the example table."""
    return "".join(EXAMPLE_TABLE.read_text().splitlines(keepends=True)[:row_count])


def write_training_job(directory, row_count=300, **overrides):
    """Write a short training job. With `row_count=None`, it uses the existing train.dat."""
    if row_count is not None:
        (Path(directory) / "train.dat").write_text(read_example_rows(row_count))
    network_settings = {"hidden_layers": 2, "input": 14, "hidden_nodes": "25 25", "output": 5}
    job_settings = {
        "run_option": 1,
        "iterations": 3,
        "optimizer_max": 5,
        "train_input": "train.dat",
    }
    return write_input_file(directory, **network_settings | job_settings | overrides)


def write_long_training_job(directory, **overrides):
    """Write a training job that saves after every step and runs until it is stopped."""
    defaults = {"row_count": 20_000, "iterations": 10**6, "optimizer_max": 1, "weight_decay": 0}
    return write_training_job(directory, **defaults | overrides)


def write_prediction_job(directory, table=None, **overrides):
    """Write a prediction job for the C++ tool's softmax case; `table` replaces its table."""
    case_directory = DATA_DIRECTORY / "cases" / "softmax"
    shutil.copy(case_directory / "weights_old.dat", directory)
    content = (case_directory / "test.dat").read_bytes() if table is None else table
    (Path(directory) / "test.dat").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return write_input_file(directory, **{"run_option": 0, "test_input": "test.dat"} | overrides)


def assert_user_error(result, *substrings):
    """Assert exit status 1 and exactly one error message, which contains all `substrings`."""
    assert result.returncode == 1, result.stdout + result.stderr
    assert result.stderr.count("nn-class: ") == 1, result.stderr
    assert "Traceback" not in result.stderr
    for substring in substrings:
        assert substring in result.stderr


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)
