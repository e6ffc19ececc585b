"""Outputs are written atomically, and never overwrite other files of the job."""

import os
import random
import resource
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from support import (
    DATA_DIRECTORY,
    assert_user_error,
    build_command,
    read_example_rows,
    run_process,
    wait_until,
    write_long_training_job,
    write_prediction_job,
    write_training_job,
)

from nn_class.formats.weights import read_weights

EXPECTED_OUTPUT = (DATA_DIRECTORY / "cases" / "softmax" / "expected" / "output.dat").read_bytes()


def read_directory(directory="."):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("write_job", "overrides", "substring"),
    [
        (write_prediction_job, {"test_output": "./test.dat"}, "would overwrite the test input"),
        (write_prediction_job, {"test_output": "link"}, "would overwrite the input file"),
        (write_prediction_job, {"test_error": "output.dat"}, "would overwrite the test output"),
        (
            write_prediction_job,
            {"test_error": "weights_old.dat"},
            "would overwrite the weights input",
        ),
        (write_prediction_job, {"test_error": "absent/error.dat"}, "cannot write the file"),
        (write_training_job, {"weights_output": "train.dat"}, "would overwrite the train input"),
        (write_training_job, {"cost_output": "weights.dat"}, "would overwrite the weights output"),
        (
            write_training_job,
            {"cost_output": "a", "test_input": "a"},
            "would overwrite the test input",
        ),
        (write_training_job, {"weights_output": "absent/weights.dat"}, "cannot write the file"),
        (write_training_job, {"cost_output": "."}, "cannot write the file"),
    ],
)
def test_invalid_output_paths_are_rejected_before_job_starts(
    run_cli, write_job, overrides, substring
):
    write_job(".", **overrides)
    Path("link").symlink_to("input.dat")
    original_files = read_directory()
    result = run_cli("input.dat")
    assert_user_error(result, substring)
    assert result.stdout == ""
    assert read_directory() == original_files


def test_error_in_last_row_preserves_previous_outputs(run_cli):
    run_cli(write_prediction_job("."))
    write_prediction_job(".", read_example_rows(12_000) + "1 2 3\n")
    original_files = read_directory()
    assert_user_error(run_cli("input.dat"), "line 12001")
    assert read_directory() == original_files


@pytest.mark.parametrize("write_job", [write_prediction_job, write_training_job])
def test_failed_write_preserves_previous_outputs(tmp_path, write_job):
    write_job(tmp_path)
    for name in ("weights.dat", "output.dat", "error.dat"):
        (tmp_path / name).write_text("previous")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    assert_user_error(
        run_process("input.dat", cwd=tmp_path, preexec_fn=limit_file_size), "cannot write the file"
    )
    final_files = read_directory(tmp_path)
    assert (
        final_files["weights.dat"]
        == final_files["output.dat"]
        == final_files["error.dat"]
        == b"previous"
    )
    assert not [name for name in final_files if name.endswith(".part")]


def test_device_outputs_are_not_replaced(run_cli):
    assert (
        "91.667"
        in run_cli(
            write_prediction_job(".", test_output="/dev/null", test_error="/dev/null")
        ).stdout
    )
    assert (
        run_cli(
            write_training_job(".", weights_output="/dev/null", cost_output="/dev/null")
        ).returncode
        == 0
    )
    assert Path("/dev/null").is_char_device()


def test_named_pipe_receives_output(run_cli):
    os.mkfifo("output.dat")
    with subprocess.Popen(["cat", "output.dat"], stdout=subprocess.PIPE) as reader:
        run_cli(write_prediction_job("."))
        assert reader.stdout.read() == EXPECTED_OUTPUT


def test_redirected_stdout_receives_output(tmp_path):
    write_prediction_job(tmp_path, test_output="/dev/stdout")
    with open(tmp_path / "log", "w") as log_file:
        subprocess.run(build_command("input.dat"), cwd=tmp_path, stdout=log_file, check=True)
    assert EXPECTED_OUTPUT in (tmp_path / "log").read_bytes()


def test_symlinks_and_permissions_are_preserved(run_cli):
    Path("store").mkdir()
    Path("store/output").touch(mode=0o640)
    Path("output.dat").symlink_to("store/output")
    Path("error.dat").symlink_to("store/not-there-yet")
    run_cli(write_prediction_job("."))
    assert Path("output.dat").is_symlink()
    assert Path("store/output").read_bytes() == EXPECTED_OUTPUT
    assert Path("store/output").stat().st_mode & 0o777 == 0o640
    assert Path("store/not-there-yet").exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_stdout_write_error_is_reported_and_weights_are_saved(tmp_path):
    write_training_job(tmp_path)
    with open("/dev/full", "w") as full_device:
        result = subprocess.run(
            build_command("input.dat"),
            cwd=tmp_path,
            stdout=full_device,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert_user_error(result, "screen output")
    assert read_weights(tmp_path / "weights.dat").iterations == 3


def test_weights_file_is_complete_during_training_and_after_sigkill(tmp_path):
    write_long_training_job(tmp_path, row_count=5000)
    weights_path = tmp_path / "weights.dat"
    with subprocess.Popen(
        build_command("input.dat"), cwd=tmp_path, stdout=subprocess.DEVNULL
    ) as process:
        try:
            wait_until(weights_path.exists)
            snapshots = set()
            wait_until(
                lambda: (
                    snapshots.update(weights_path.read_bytes() for _ in range(500))
                    or len(snapshots) > 20
                )
            )
            time.sleep(random.Random(0).uniform(0, 0.05))
        finally:
            process.kill()
    assert {content.count(b"e") for content in snapshots} == {2 * 19 + 1155}
    assert len(np.loadtxt(tmp_path / "cost.dat")) >= read_weights(weights_path).iterations
