"""Table dialects, chunked reading and error reporting."""

import gzip
import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import assert_user_error, read_example_rows, write_prediction_job, write_training_job

from nn_class.errors import UserError
from nn_class.formats import table as table_module
from nn_class.formats.numbers import parse_scientific_rows
from nn_class.formats.table import make_row_validator, open_table
from nn_class.validation import MAX_LINE_BYTES

VALID_TEXT = read_example_rows(40)
ROWS = [line.split() for line in VALID_TEXT.splitlines()]
COLUMN_NAMES = [f"g{index}" for index in range(14)] + ["BCC", "FCC", "HCP", "A15", "liquid"]


def format_table(separator, rows=ROWS, line_ending="\n"):
    return "".join(separator.join(row) + line_ending for row in rows)


def replace_field(line, column, field):
    rows = [list(row) for row in ROWS]
    rows[line - 1][column - 1] = field
    return rows


@pytest.fixture(scope="module")
def make_table(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "table.dat"

    def write_and_open(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return open_table(path)

    return write_and_open


def read_round_robin(table, worker_count, chunk_bytes):
    chunks_by_rank = [
        list(table.iter_chunks(None, rank, worker_count, chunk_bytes))
        for rank in range(worker_count)
    ]
    chunk_count = sum(map(len, chunks_by_rank))
    return np.concatenate(
        [
            chunks_by_rank[index % worker_count][index // worker_count]
            for index in range(chunk_count)
        ]
    )


DIALECTS = {
    "single spaces": format_table(" "),
    "leading space": format_table(" ", [["", *row] for row in ROWS]),
    "tabs": format_table("\t"),
    "commas": format_table(","),
    "commas and spaces": format_table(", "),
    "trailing commas": format_table(",", line_ending=",\n"),
    "mixed separators": format_table("\t", [[", ".join(row[:14]), *row[14:]] for row in ROWS]),
    "semicolons": format_table(";"),
    "quoted": format_table(",", [[f'"{field}"' for field in row] for row in [COLUMN_NAMES, *ROWS]]),
    "windows": format_table(" ", line_ending="\r\n"),
    "old mac": format_table(" ", line_ending="\r"),
    "no last line end": VALID_TEXT.rstrip(),
    "byte-order mark": "\ufeff" + VALID_TEXT,
    "blank lines": "\n" + format_table(" ", line_ending="\n \n"),
    "empty spreadsheet rows": format_table(",", line_ending="\n,,,,\n"),
    "comments": "# 1 2 3\n" + format_table(" ", line_ending=" ! 4\n# 5\n"),
    "latin-1 comment": b"# \xc5\n" + VALID_TEXT.encode() + b"# \xb5\n",
    "title and names": "Mo at 300 K, run 2\n-----\n\n" + format_table(" ", [COLUMN_NAMES, *ROWS]),
    "numbered names": format_table(",", [list(map(str, range(19))), *ROWS]),
    "concatenated files": "\ufeff"
    + format_table(",", [COLUMN_NAMES, *ROWS[:9]])
    + "\ufeff"
    + format_table(",", [COLUMN_NAMES, *ROWS[9:]]),
    "fortran": VALID_TEXT.replace("e", "D"),
    "fortran later": VALID_TEXT[:500] + VALID_TEXT[500:].replace("e", "d"),
    "typeset minus": VALID_TEXT.replace(" -", " \N{MINUS SIGN}").replace(
        "  ", "\N{NO-BREAK SPACE}"
    ),
    "gzip": gzip.compress(VALID_TEXT.encode()),
}


@pytest.mark.parametrize("name", DIALECTS)
def test_all_dialects_parse_to_same_rows(make_table, name):
    table = make_table(DIALECTS[name])
    expected = np.loadtxt(io.StringIO(VALID_TEXT))
    assert np.array_equal(table.read_rows(), expected)
    assert np.array_equal(read_round_robin(table, 3, 700), expected)


@pytest.mark.parametrize(
    "name", ["single spaces", "commas", "semicolons", "windows", "fortran", "gzip"]
)
def test_regular_files_skip_line_parser(make_table, monkeypatch, name):
    monkeypatch.setattr(table_module.TableFile, "_parse_line", None)
    assert len(make_table(DIALECTS[name]).read_rows()) == len(ROWS)


def test_three_digit_fortran_exponents_are_parsed(make_table):
    assert make_table("1.5-101 2.0D+02\n").read_rows().tolist() == [[1.5e-101, 200]]


ERROR_CASES = {
    "nan": (
        format_table(" ", replace_field(7, 3, "NaN")),
        7,
        "column 3 is 'NaN', which is not finite",
    ),
    "nan in first row": (format_table(" ", [["nan"] * 19, *ROWS]), 1, "not finite"),
    "infinity": (format_table(" ", replace_field(40, 1, "-inf")), 40, "not finite"),
    "overflow": (format_table(" ", replace_field(2, 1, "1e999")), 2, "not finite"),
    "typo": (format_table(" ", replace_field(30, 2, "1.O")), 30, "column 2 is '1.O'"),
    "typo in first row": (format_table(" ", replace_field(1, 2, "1.O")), 1, "column 2 is '1.O'"),
    "missing in first row": (format_table(",", [["NA"] * 14 + ROWS[0][14:], *ROWS]), 1, "no value"),
    "fortran stars": (format_table(" ", replace_field(4, 2, "*******")), 4, "no value"),
    "empty cell": (format_table(",", replace_field(5, 2, "")), 5, "column 2 has no value"),
    "spreadsheet error": (
        format_table("\t", replace_field(5, 1, "#DIV/0!")),
        5,
        "column 1 has no value",
    ),
    "short row": (format_table(" ", replace_field(9, 4, "")), 9, "18 columns, but line 1 has 19"),
    "truncated row": (VALID_TEXT[:-50], 40, "truncated"),
    "text below": (VALID_TEXT + "total 40\n", 41, "start it with #"),
    "after comments": (
        "# a\n\n" + format_table(" ", replace_field(20, 1, "x"), "\r\n\r\n"),
        41,
        "'x'",
    ),
    "decimal comma": (format_table(";").replace(".", ","), 1, "decimal comma"),
    "decimal comma, spaces": (VALID_TEXT.replace(".", ","), 1, "decimal comma"),
    "quoted decimal comma": ('"1,5","2,5"\n"3,5","4,5"\n', 1, "decimal comma"),
    "nul bytes": (VALID_TEXT + "\0" * 99 + VALID_TEXT, 41, "binary"),
    "utf-16": (VALID_TEXT.encode("utf-16"), 1, "UTF-8"),
    "empty": ("", None, "empty"),
    "names only": ("a b c\n", 1, "no rows of numbers"),
    "comments only": ("# nothing\n\n", None, "empty"),
    "truncated gzip": (DIALECTS["gzip"][:-30], None, "gzip"),
}


@pytest.mark.parametrize("name", ERROR_CASES)
@pytest.mark.parametrize("chunk_bytes", [500, 1 << 20])
def test_errors_report_line_number_for_any_chunk_size(make_table, name, chunk_bytes):
    content, line, substring = ERROR_CASES[name]
    with pytest.raises(UserError, match=substring) as exc_info:
        list(make_table(content).iter_chunks(chunk_bytes=chunk_bytes))
    assert exc_info.value.line == line
    assert exc_info.value.hint


def test_validator_error_counts_comments_and_blank_lines_in_line_number(make_table):
    table = make_table("0.5 1\n# comment\n\n0.7 2\n0.9 typo\n")
    with pytest.raises(UserError, match="line 4: the label in column 2 is 2"):
        table.read_rows(make_row_validator(input_count=1))


@pytest.mark.parametrize("prefix", ["", VALID_TEXT], ids=["first", "later"])
def test_line_over_length_limit_is_rejected(make_table, prefix):
    with pytest.raises(UserError, match="longer than the limit") as exc_info:
        make_table(prefix + "1 " * 2 * MAX_LINE_BYTES).read_rows()
    assert exc_info.value.line == prefix.count("\n") + 1


@pytest.mark.parametrize(
    ("write_job", "column", "field", "substring"),
    [
        (write_training_job, 15, "2", "line 12: the label in column 15 is 2"),
        (write_prediction_job, 19, "0.5", "line 12: the label in column 19 is 0.5"),
        (
            write_training_job,
            15 + ROWS[11][14:].index("0"),
            "1",
            "line 12: the row has 2 labels of 1",
        ),
        (
            write_training_job,
            15 + ROWS[11][14:].index("1"),
            "0",
            "line 12: the row has 0 labels of 1",
        ),
        (write_training_job, 2, "-1e200", "line 12: column 2 is -1e+200"),
    ],
)
def test_invalid_rows_fail_job_without_creating_files(run_cli, write_job, column, field, substring):
    write_job(".")
    for name in ("train.dat", "test.dat"):
        Path(name).write_text(format_table(" ", replace_field(12, column, field)))
    original_paths = set(Path().iterdir())
    assert_user_error(run_cli("input.dat"), substring)
    assert set(Path().iterdir()) == original_paths


FINITE_FLOATS = st.floats(allow_nan=False, allow_infinity=False)
TABLE_SHAPES = st.tuples(st.integers(1, 12), st.integers(1, 5))


@given(
    arrays(float, TABLE_SHAPES, elements=FINITE_FLOATS),
    st.sampled_from([" ", "\t", ",", "; "]),
    st.sampled_from(["\n", "\r\n", " \n\n", " # note\n"]),
    st.booleans(),
    st.integers(1, 4),
    st.integers(1, 200),
)
def test_table_round_trips_for_any_chunking(
    make_table, values, separator, line_ending, is_compressed, worker_count, chunk_bytes
):
    content = format_table(
        separator, [map(repr, row) for row in values.tolist()], line_ending
    ).encode()
    table = make_table(gzip.compress(content) if is_compressed else content)
    assert np.array_equal(read_round_robin(table, worker_count, chunk_bytes), values)


@given(
    arrays(
        float,
        TABLE_SHAPES,
        elements=st.floats(-1e98, 1e98).filter(lambda x: not 0 < abs(x) < 1e-98),
    )
)
def test_scientific_parser_is_bit_identical_to_loadtxt(values):
    text = "".join(" ".join(f"{value:e}" for value in row) + "\t7 0 \r\n" for row in values)
    rows = parse_scientific_rows(text.encode(), values.shape[1] + 2, values.shape[1])
    assert rows.tobytes() == np.loadtxt(io.StringIO(text)).tobytes()


def test_scientific_parser_is_exact_across_exponents():
    rng = np.random.default_rng(0)
    values = rng.uniform(-10, 10, 20_000) * 10.0 ** rng.integers(-40, 40, 20_000)
    fields = [f"{value:e}" for value in values]
    assert parse_scientific_rows("\n".join(fields).encode(), 1, 1).ravel().tolist() == list(
        map(float, fields)
    )


def test_scientific_parser_rejects_or_correctly_parses_corrupted_bytes():
    text = b"-1.250000e+01 3.000000e-02 1 \n4.500000e+00 -6.000000e+30 0\n"
    accepted_count = 0
    for index in range(len(text)):
        for byte in b" \n\t\0+,-./09:Ee\xff":
            corrupted_text = text[:index] + bytes([byte]) + text[index + 1 :]
            rows = parse_scientific_rows(corrupted_text, 3, 2)
            if rows is not None:
                accepted_count += 1
                assert np.array_equal(rows, np.loadtxt(io.BytesIO(corrupted_text)))
    assert accepted_count > 50
