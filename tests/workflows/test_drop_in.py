"""Compatibility with reference files written by the C++ tool."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import DATA_DIRECTORY, PUBLISHED_DIRECTORY, requires_published_files, run_process

from nn_class.formats.input_file import read_input_file
from nn_class.formats.weights import format_weights, read_weights

CASE_DIRECTORIES = sorted((DATA_DIRECTORY / "cases").iterdir())


@pytest.mark.parametrize("case_directory", CASE_DIRECTORIES, ids=lambda path: path.name)
def test_prediction_outputs_match_cpp_tool_byte_for_byte(case_directory, tmp_path):
    shutil.copytree(case_directory, tmp_path, dirs_exist_ok=True)
    result = run_process("input.dat", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for name in ("output.dat", "error.dat"):
        assert (tmp_path / name).read_bytes() == (case_directory / "expected" / name).read_bytes()
    assert result.stdout.endswith((case_directory / "expected" / "summary.txt").read_text())
    assert result.stdout.count("L1 accuracy") == 1


@pytest.mark.parametrize(
    "path", sorted(DATA_DIRECTORY.glob("**/weights*.dat")), ids=lambda path: path.parent.name
)
def test_weights_round_trip_byte_for_byte(path):
    is_manual_layout = path.parent.name == "manual-layout"
    assert format_weights(read_weights(path), is_manual_layout) == path.read_bytes()


@requires_published_files
@pytest.mark.parametrize(
    "name", ["nicotinamide-manual-layout.txt", "nicotinamide-softmax.txt", "urea-sigmoid.txt"]
)
def test_published_weights_round_trip_exactly(name):
    network = read_weights(PUBLISHED_DIRECTORY / name)
    assert network.activation.name == ("SOFTMAX" if "softmax" in name else "SIGMOID")
    tokens = format_weights(network, "manual" in name).split()
    expected_tokens = (PUBLISHED_DIRECTORY / name).read_bytes().split()
    assert list(map(float, tokens)) == list(map(float, expected_tokens))


@requires_published_files
def test_published_input_file_is_parsed():
    config = read_input_file(PUBLISHED_DIRECTORY / "input.dat")
    assert (config.input, config.hidden_nodes, config.output) == (14, (25, 25), 5)
    assert (config.ran_seed, config.nthreads, config.run_option) == (123, 4, 0)
    assert (config.iterations, config.optimizer_max) == (250, 200)
    assert config.test_input == "test_A15.dat"


def test_training_output_layout_matches_cpp_tool(run_cli, tmp_path):
    reference_directory = DATA_DIRECTORY / "training-run"
    for name in ("input.dat", "train.dat"):
        shutil.copy(reference_directory / name, tmp_path)
    result = run_cli("input.dat")
    assert result.returncode == 0, result.stderr

    def get_layout(line):
        """Replace each number with its field width and whether it is a float."""
        number_pattern = r" *-?\d+(\.\d{6}e[-+]\d\d)?"
        return re.sub(number_pattern, lambda match: f"<{len(match[0])}{bool(match[1])}>", line)

    def get_layouts(lines):
        return {get_layout(line) for line in lines}

    iteration_lines = [line for line in result.stdout.splitlines() if "ETA:" in line]
    assert get_layouts(iteration_lines) == get_layouts(
        (reference_directory / "iteration-lines.txt").read_text().splitlines()
    )
    assert iteration_lines[0].endswith("1.000000e+10")

    cost_lines = Path("cost.dat").read_text().splitlines()
    assert get_layouts(cost_lines) == get_layouts(
        (reference_directory / "cost.dat").read_text().splitlines()
    )
    assert np.loadtxt(cost_lines)[:, 0].tolist() == list(range(1, len(iteration_lines) + 1))

    actual_lines = Path("weights.dat").read_text().splitlines()
    expected_lines = (reference_directory / "weights.dat").read_text().splitlines()
    assert actual_lines[:4] == expected_lines[:4]  # shape, activation and scaling
    assert int(actual_lines[4]) == len(iteration_lines)
    assert list(map(get_layout, actual_lines[5:])) == list(map(get_layout, expected_lines[5:]))
