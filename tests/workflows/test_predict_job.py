"""The outputs, warnings and start-up imports of a test job (run option 0)."""

import io
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import (
    DATA_DIRECTORY,
    REPOSITORY_ROOT,
    assert_user_error,
    read_example_rows,
    write_prediction_job,
)

from nn_class import __version__
from nn_class.cli import console
from nn_class.evaluation.metrics import compute_confusion_matrix, find_misclassified_rows

CASE_DIRECTORY = DATA_DIRECTORY / "cases" / "softmax"
TABLE = np.loadtxt(CASE_DIRECTORY / "test.dat")
EXPECTED_OUTPUT = np.loadtxt(CASE_DIRECTORY / "expected" / "output.dat")


def format_table(table):
    buffer = io.StringIO()
    np.savetxt(buffer, table)
    return buffer.getvalue()


def test_unlabelled_rows_are_classified(run_cli):
    Path("error.dat").write_text("from an earlier job")
    result = run_cli(write_prediction_job(".", format_table(TABLE[:, :14])))
    assert result.returncode == 0
    assert np.array_equal(np.loadtxt("output.dat"), EXPECTED_OUTPUT[:, :19])
    assert Path("error.dat").read_text() == ""
    assert "accuracy" not in result.stdout
    assert "Cost" not in result.stdout


def test_summary_lists_confusion_matrix_precision_and_recall(run_cli):
    names = ["BCC", "FCC", "HCP", "A15", "melt"]
    lines = run_cli(write_prediction_job(".", class_names=" ".join(names))).stdout.splitlines()
    cells_by_name = {line.split()[0]: line.split()[1:] for line in lines if line}
    is_predicted, is_actual = EXPECTED_OUTPUT[:, 14:19] > 0.5, EXPECTED_OUTPUT[:, 19:] == 1
    assert cells_by_name["true"][2:] == [*names, "undecided", "precision", "recall"]
    for index, name in enumerate(names):
        rows = is_predicted[is_actual[:, index]]
        true_positive_count = rows[:, index].sum()
        scores = [
            f"{true_positive_count / total:.1%}"
            for total in (is_predicted[:, index].sum(), len(rows))
        ]
        assert cells_by_name[name] == [
            *map(str, rows.sum(axis=0)),
            str((~rows.any(axis=1)).sum()),
            *scores,
        ]


def test_output_equal_to_threshold_counts_as_negative():
    outputs = np.array([[0.5, 0.5], [0.5, 0.6], [0.9, 0.9]])
    labels = np.array([[0.0, 1.0]] * 3)
    assert find_misclassified_rows(outputs, labels).tolist() == [True, False, True]
    assert compute_confusion_matrix(outputs, labels).tolist() == [[0, 0, 0], [0, 1, 2], [0, 0, 0]]


@pytest.mark.parametrize(
    "distort_table",
    [
        lambda table: table * ([10] * 14 + [1] * 5),
        lambda table: table * ([0.529] * 14 + [1] * 5),
        lambda table: table * ([1e-3] + [1] * 18),
        lambda table: table * ([1] * 4 + [1000] + [1] * 14),
        lambda table: table[:, [3, 1, 2, 0, *range(4, 19)]],
    ],
    ids=["all too large", "all too small", "one too small", "one too large", "column order"],
)
def test_out_of_range_inputs_cause_warning(run_cli, distort_table):
    result = run_cli(write_prediction_job(".", format_table(distort_table(TABLE))))
    assert result.returncode == 0
    assert "far outside" in result.stderr


@pytest.mark.parametrize(
    "path", sorted((REPOSITORY_ROOT / "testdata").glob("*.txt")), ids=lambda path: path.stem
)
def test_in_range_inputs_cause_no_warning(run_cli, path):
    assert run_cli(write_prediction_job(".", test_input=f'"{path}"')).stderr == ""


def test_inputs_that_overflow_network_are_rejected(run_cli):
    table = TABLE.copy()
    table[4, :3] = [1e308, -1e308, 1e308]
    assert_user_error(run_cli(write_prediction_job(".", format_table(table))), "line 5", "overflow")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bar_is_shown_only_on_terminal(run_cli, monkeypatch, is_terminal):
    read_fd, write_fd = pty.openpty() if is_terminal else os.pipe()
    monkeypatch.setattr(console, "_BAR_DELAY_SECONDS", -1)
    with (
        open(write_fd, "w") as stream,
        monkeypatch.context() as patch,
        open(read_fd, "rb") as captured_stderr,
    ):
        patch.setattr(sys, "stderr", stream)
        result = run_cli(write_prediction_job(".", read_example_rows(100)))
        print("end", file=stream, flush=True)
        assert (b"Classifying" in captured_stderr.readline()) == is_terminal
    assert "\r" not in result.stdout


def test_prediction_job_imports_no_unused_modules(tmp_path):
    write_prediction_job(tmp_path)
    command = [sys.executable, "-X", "importtime", "-m", "nn_class", "input.dat"]
    import_log = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stderr
    assert "numpy" in import_log
    for name in ("scipy", "mpi4py", "matplotlib", "tqdm", "nn_class.training", "nn_class.geometry"):
        assert name not in import_log


def test_cli_prints_help_version_and_usage_errors(run_cli, capsys):
    for option, substring in [("--version", __version__), ("--help", "mpirun")]:
        with pytest.raises(SystemExit, match="0"):
            run_cli(option)
        assert substring in capsys.readouterr().out
    assert_user_error(run_cli(), "--help")
    assert_user_error(run_cli("absent.dat"), "absent.dat: cannot read the file")
