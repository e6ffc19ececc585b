"""``nn-class label`` and ``nn-class init``."""

import gzip
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import PUBLISHED_DIRECTORY, assert_user_error, requires_published_files, run_process

from nn_class.activations import Activation
from nn_class.errors import UserError
from nn_class.formats.input_file import read_input_file
from nn_class.formats.numbers import format_labelled_rows
from nn_class.workflows.init import init
from nn_class.workflows.label import label

SOURCES = ("FCC=b.txt", "BCC=a.txt", "HCP=c.txt")


@pytest.fixture
def tables(tmp_path):
    """Write the tables of SOURCES, and return their rows by file name."""
    rng = np.random.default_rng(0)
    row_counts = {"b.txt": 50, "a.txt": 30, "c.txt": 20}
    rows_by_name = {name: rng.normal(count, 1, (count, 3)) for name, count in row_counts.items()}
    for name, rows in rows_by_name.items():
        np.savetxt(tmp_path / name, rows)
    return rows_by_name


def sort_rows(table):
    return sorted(map(tuple, table))


def read_cpp_table(path):
    """Parse as the C++ tool does: every value ends in a space, and lines are under 1,000 bytes."""
    lines = Path(path).read_bytes().splitlines()
    assert max(map(len, lines)) < 1000
    return np.array([[float(token) for token in re.split(rb" +", line)[:-1]] for line in lines])


def test_label_shuffles_rows_and_preserves_values_and_class_order(run_cli, tables):
    assert run_cli("label", *SOURCES, "-o", "train.dat").returncode == 0
    table = read_cpp_table("train.dat")
    for column, rows in enumerate(tables.values(), 3):
        assert sort_rows(table[table[:, column] == 1, :3]) == sort_rows(rows)
    assert (table[:, 3:].sum(axis=1) == 1).all()
    assert np.count_nonzero(np.diff(table[:, 3:].argmax(axis=1))) > 40
    run_cli("label", *SOURCES, "-o", "repeat.dat")
    run_cli("label", *SOURCES, "-o", "other.dat", "--seed", 1)
    assert Path("repeat.dat").read_text() == Path("train.dat").read_text()
    assert Path("other.dat").read_text() != Path("train.dat").read_text()


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=4),
    st.integers(0, 17),
)
def test_labelled_rows_round_trip_exactly(values, digit_count):
    inputs = np.array([[float(f"{value:.{digit_count}e}") for value in values]])
    inputs[np.isinf(inputs)] = 0
    line = format_labelled_rows(inputs, np.array([1]), 2)
    assert re.fullmatch(rb"(\S+ )+0 1 \n", line)
    assert np.array([float(token) for token in line.split()[:-2]]).tobytes() == inputs.tobytes()


def test_single_high_precision_value_is_preserved():
    inputs = np.full((100, 2), -1.25)
    inputs[-1, -1] = 0.12345678
    assert format_labelled_rows(inputs, np.zeros(100, int), 2).endswith(b" 0.12345678 1 0 \n")


@requires_published_files
def test_label_preserves_published_descriptors(run_cli):
    source = PUBLISHED_DIRECTORY / "nicotinamide-descriptors.dat"
    assert run_cli("label", f"I={source}", "--classes", "melt,I", "-o", "out.dat").returncode == 0
    expected = [(*row, 0, 1) for row in sort_rows(np.loadtxt(source))]
    assert sort_rows(read_cpp_table("out.dat")) == expected


@pytest.mark.parametrize(
    ("options", "train_counts", "test_counts"),
    [
        ([], [40, 24, 16], [10, 6, 4]),
        (["--balance", "--test-fraction", 0.25], [15] * 3, [5] * 3),
        (["--test-fraction", 0.001], [49, 29, 19], [1] * 3),
        (["--test-fraction", 0.999], [1] * 3, [49, 29, 19]),
    ],
)
def test_train_test_split_is_stratified_and_disjoint(
    run_cli, tables, options, train_counts, test_counts
):
    result = run_cli("label", *SOURCES, "-o", "train.dat", "--test", "test.dat", *options)
    assert result.returncode == 0
    splits = np.loadtxt("train.dat"), np.loadtxt("test.dat")
    assert [split[:, 3:].sum(axis=0).tolist() for split in splits] == [train_counts, test_counts]
    assert len(set(sort_rows(np.vstack(splits)))) == sum(train_counts + test_counts)


def test_label_accepts_multiple_files_per_class_and_column_selection(run_cli, tables):
    Path("a2.txt.gz").write_bytes(gzip.compress(b"x,y,z\r\n1,2,3\r\n"))
    result = run_cli("label", "A=a*", "B=b.txt", "A=c.txt", "--columns", "3,1-1", "-o", "out.dat")
    assert result.returncode == 0, result.stderr
    table = np.loadtxt("out.dat")
    assert table[:, 2:].sum(axis=0).tolist() == [51, 50]
    assert [3, 1, 1, 0] in table.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["A=a.txt", "b.txt"], "not CLASS=FILE"),
        (["A=a.txt"], "only one class"),
        (["A=a.txt", "B=./a.txt"], "listed twice"),
        (["A=a.txt", "B=none.txt"], "none.txt: cannot read"),
        (["A=a.txt", "B=narrow.txt"], "has 2 columns, but 'a.txt' has 3"),
        (["A=a.txt", "B=nan.txt"], "nan.txt, line 2"),
        (["A=a.txt", "B=labelled.txt"], "--columns 1-1"),
        (["A=a.txt", "B=indexed.csv"], "--columns 2-3"),
        (["A=xyz.txt", "B=zyx.txt"], "in a different order"),
        (["A\n=a.txt", "B\tC=b.txt"], "unprintable"),
        ([*SOURCES, "--classes", "BCC", "FCC"], "not in --classes"),
        ([*SOURCES, "--columns", "2-4"], "columns 1-3"),
        ([*SOURCES, "--test", "a.txt"], "would overwrite"),
        ([*SOURCES, "--test", "out.dat"], "would overwrite"),
        ([*SOURCES, "--test", "nowhere/test.dat"], "cannot write"),
        ([*SOURCES, "--test-fraction", "0.1"], "requires --test"),
        ([*SOURCES, "--test", "t", "--test-fraction", "20"], "between 0 and 1"),
    ],
)
def test_label_rejects_invalid_arguments_without_modifying_files(
    run_cli, tables, arguments, message
):
    files = {
        "narrow.txt": "1 2\n",
        "nan.txt": "1 2 3\n1 nan 3\n",
        "labelled.txt": "0.5 0 1\n" * 10,
        "xyz.txt": "x y z\n1 2 3\n",
        "zyx.txt": "# z y x\n1 2 3\n",
        "indexed.csv": ",y,z\n0,2,3\n",
        "out.dat": "old",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    original_contents = {path: path.read_bytes() for path in Path().iterdir()}
    assert_user_error(run_cli("label", *arguments, "-o", "out.dat"), message)
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_contents


def test_label_warns_about_index_column_and_cpp_line_limit(run_cli):
    for name in "ab":
        values = np.random.default_rng(0).normal(0, 1e-9, (12, 49))
        np.savetxt(name, np.column_stack([np.arange(12), values]))
    result = run_cli("label", "A=a", "B=b", "-o", "out.dat")
    assert result.returncode == 0
    assert "--columns 2-50" in result.stderr
    assert "reads at most 999" in result.stderr


@pytest.mark.parametrize(
    "names",
    [("FCC", "BCC", "HCP"), ("form I", '5" disc', "#1!"), ("it's", "β,γ", ":<b>")],  # noqa: RUF001
)
def test_init_reads_class_names_and_test_table_from_sidecar(run_cli, tables, names):
    os.mkdir("my data")
    sources = [f"{name}={path}" for name, path in zip(names, tables, strict=True)]
    run_cli("label", *sources, "-o", "my data/train.dat", "--test", "test.dat")
    assert run_cli("init", "my data/train.dat").returncode == 0
    config = read_input_file("input.dat")
    assert (config.input, config.output, config.class_names) == (3, 3, names)
    assert (config.train_input, config.test_input) == ("my data/train.dat", "test.dat")


def test_init_writes_cpp_compatible_layout(run_cli, tables):
    sources = [f"{letter * 80}={path}" for letter, path in zip("xyz", tables, strict=True)]
    run_cli("label", *sources, "-o", "train.dat")
    assert "'class names' is omitted" in run_cli("init", "train.dat").stdout
    lines = Path("input.dat").read_text().splitlines()
    assert max(map(len, lines)) <= 200
    keywords = [line[:16].rstrip() for line in lines[3:] if line and line[0] != "#"]
    assert keywords == list(read_input_file("input.dat").keyword_lines)
    assert keywords[0] == "hidden layers"


def test_init_ignores_stale_sidecar(run_cli, tables):
    run_cli("label", *SOURCES, "-o", "train.dat")
    run_cli("label", *SOURCES[::-1], "-o", "other.dat")
    shutil.copy("other.dat", "train.dat")
    assert "has changed" in run_cli("init", "train.dat").stderr
    assert read_input_file("input.dat").class_names is None


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (".5 2 1 0\n.7 3 0 1\n", [], (2, 2, "SOFTMAX", None)),
        (".5 1 1 0\n.7 0 0 1\n", [], (2, 2, "SOFTMAX", None)),
        (".5 1 0 0\n.7 0 1 0\n", [], (1, 3, "SOFTMAX", None)),
        (".5 2 1\n.7 3 0\n", [], (2, 1, "SIGMOID", None)),
        (".5 1 1\n.7 0 0\n", [], (1, 2, "SIGMOID", None)),
        ("q,bcc,fcc\n.5,1,0\n.7,0,1\n", [], (1, 2, "SOFTMAX", ("bcc", "fcc"))),
        (".5 0 1 0\n.7 0 0 1\n", ["--outputs", 3], (1, 3, "SOFTMAX", None)),
        (".5 0 1 0\n.7 0 0 1\n", ["--classes", "a, b"], (2, 2, "SOFTMAX", ("a", "b"))),
    ],
)
def test_init_infers_label_columns_and_writes_valid_job(run_cli, text, options, expected):
    Path("train.dat").write_text(text)
    assert run_cli("init", "train.dat", *options).returncode == 0
    config = read_input_file("input.dat")
    actual = (config.input, config.output, Activation(config.activation).name)
    assert (*actual, config.class_names) == expected
    assert run_cli("input.dat").returncode == 0


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (".5 2\n.7 3\n", [], "nn-class label"),
        (".5 0 1 0\n.7 0 0 1\n", [], "last 2 to 3 columns"),
        ("1 1 1\n0 0 0\n", [], "--outputs"),
        (".5 1 0 0\n.6 0 1 0\n.7 0 0 1\n" * 9 + ".5 2 0 0\n", [], "line 28"),
        (".5 1 0\n.7 0 1\n", ["--outputs", 3], "must be from 1 to 2, got 3"),
        (".5 2 1 0\n.7 3 0 1\n", ["--outputs", 3], "line 1"),
        (".5 1 0\n.7 0 1\n", ["--test", "none.dat"], "cannot read"),
    ],
)
def test_init_rejects_ambiguous_or_invalid_labels(run_cli, text, options, message):
    Path("train.dat").write_text(text)
    assert_user_error(run_cli("init", "train.dat", *options), message)
    assert os.listdir() == ["train.dat"]


def test_init_and_generated_job_preserve_existing_files(run_cli):
    Path("train.dat").write_text(".5 1 0\n.7 0 1\n")
    for name in ("input.dat", "weights.dat"):
        Path(name).write_text("original")
    os.symlink("nowhere", "link.dat")
    assert_user_error(run_cli("init", "train.dat"), "already exists")
    assert_user_error(run_cli("init", "train.dat", "-o", "link.dat"), "already exists")
    assert run_cli("init", "train.dat", "-o", "new.dat").returncode == 0
    assert run_cli("new.dat").returncode == 0
    assert Path("input.dat").read_text() == Path("weights.dat").read_text() == "original"
    assert Path("weights-2.dat").exists()


def test_string_classes_argument_is_one_class_name(tables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="class 'A' is not in --classes"):
        label([("A", "a.txt"), ("B", "b.txt")], "out.dat", classes="AB")
    Path("train.dat").write_text(".5 2 1\n.7 3 0\n")
    init("train.dat", classes="solid")
    assert read_input_file("input.dat").class_names == ("solid",)


def test_serial_commands_run_once_under_mpirun(run_cli, tables, tmp_path):
    for arguments in (["label", *SOURCES, "-o", "train.dat"], ["init", "train.dat"]):
        result = run_process(*arguments, cwd=tmp_path, rank_count=2)
        assert (result.returncode, result.stdout.count("Next:")) == (0, 1), result.stderr
    assert run_cli("input.dat").returncode == 0
    result = run_process("report", "input.dat", cwd=tmp_path, rank_count=2)
    assert (result.returncode, result.stdout.count("Wrote")) == (0, 1), result.stderr
