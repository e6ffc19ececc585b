"""Parsing and validation of the keyword input file."""

from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import REPOSITORY_ROOT, assert_user_error, write_prediction_job, write_training_job

from nn_class.errors import UserError
from nn_class.formats.input_file import JobConfig, read_input_file

MANUAL_PATH = REPOSITORY_ROOT.parent / "shared" / "sources" / "nn-class-manual.txt"
HEADER = "---\nA title\n---\n"


@pytest.fixture(scope="module")
def parse_config(tmp_path_factory):
    path = tmp_path_factory.mktemp("input") / "input.dat"

    def parse_text(text):
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return replace(read_input_file(path), path="", keyword_lines={})

    return parse_text


def test_defaults_match_cpp_manual(parse_config):
    config = parse_config("input 3")
    assert (config.ran_seed, config.run_option, config.nthreads) == (42, 0, 1)
    assert (config.iterations, config.optimizer_max, config.save_frequency) == (1, 1, 1)
    assert (config.weights_input, config.weights_output) == ("weights_old.dat", "weights.dat")
    assert (config.test_output, config.test_error) == ("output.dat", "error.dat")
    assert config.cost_output == "cost.dat"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("run option 1", {"run_option": 1}),
        ("  RUN\tOption\t-1\t! train on", {"run_option": -1}),
        ("run_option = 1", {"run_option": 1}),
        ("run option: \N{MINUS SIGN}1!note", {"run_option": -1}),
        ("iterations 1e3", {"iterations": 1000}),
        ("iterations 20 at most", {"iterations": 20}),
        ("hidden nodes 25\t30 # two", {"hidden_nodes": (25, 30)}),
        ("hidden nodes 25, 30\nhidden layers 2", {"hidden_nodes": (25, 30), "hidden_layers": 2}),
        ("output 5\noutput 5", {"output": 5}),
        ("activation sigmoid", {"activation": 0}),
        ('train input "my rows!.dat" ! note', {"train_input": "my rows!.dat"}),
        ("train input run#2/Mo's.dat", {"train_input": "run#2/Mo's.dat"}),
        ("train input a.dat the rows", {"train_input": "a.dat"}),
        ("class names BCC, 'A 15'", {"class_names": ("BCC", "A 15")}),
        ("weight decay 1.0d-2\r\ninput 3\r\n", {"weight_decay": 0.01, "input": 3}),
    ],
)
@pytest.mark.parametrize("header", [HEADER, "", "Input File for a fit\n", "\ufeff"])
def test_value_syntax_variants_are_parsed(parse_config, header, text, expected):
    assert parse_config(header + text) == JobConfig("", **expected)


def test_title_and_comments_accept_arbitrary_bytes(parse_config):
    text = b"Test input file\nrun 3 of Mo at 300 K\n\xc5ngstr\xf6m\ntest input a.dat ! \xc5\n"
    assert parse_config(text) == JobConfig("", test_input="a.dat")


@pytest.mark.parametrize(
    ("text", "line", "substring"),
    [
        (HEADER + "\nitterations 5", 5, "nearest is 'iterations'"),
        ("run opton 1\ninput 3", 1, "nearest is 'run option'"),
        (HEADER + "learning rate 0.1", 4, "no keyword"),
        (HEADER + "output 5\noutput 6", 5, "different value on line 4"),
        ("output 5\noutput 6", 2, "different value on line 1"),
        (HEADER + "iterations 2.5", 4, "must be an integer"),
        (HEADER + "iterations 1,000", 4, "not a number"),
        (HEADER + "iterations 1 000", 4, "2 values"),
        (HEADER + "iterations 1e999", 4, "must be an integer"),
        (HEADER + "hidden nodes 25 2O", 4, "not a number"),
        (HEADER + "save frequency -1", 4, "must be an integer"),
        ("run option 2", 1, "from -1 to 1"),
        (HEADER + "weight decay -1", 4, "or from 0 to 1e.09, got -1"),
        (HEADER + "weight decay 0,5", 4, "decimal point"),
        (HEADER + "test output ! none", 4, "no value"),
        (HEADER + "weights output my weights.dat", 4, "quotes"),
        (HEADER + "hidden layers 101", 4, "0 to 100"),
        ("input 3".encode("utf-16"), 1, "UTF-8"),
        (HEADER, None, "no settings"),
    ],
)
def test_errors_report_line_number(parse_config, text, line, substring):
    with pytest.raises(UserError, match=substring) as exc_info:
        parse_config(text)
    assert exc_info.value.line == line


@given(st.data())
def test_keyword_order_case_and_spacing_are_ignored(parse_config, data):
    values = {"input": 14, "run option": -1, "optimizer max": 200, "train input": "Mo.dat"}
    whitespace = st.text(" \t", min_size=1, max_size=3)
    lines = []
    for keyword in data.draw(st.permutations(list(values))):
        cased_keyword = data.draw(st.sampled_from([str.lower, str.upper, str.title]))(keyword)
        comment = data.draw(st.sampled_from(["", " ", "! 7", " # input 9"]))
        lines.append(
            data.draw(whitespace).join([*cased_keyword.split(), str(values[keyword])]) + comment
        )
    text = data.draw(st.sampled_from(["\n", "\r\n", "\n\n", "\r"])).join(lines)
    assert parse_config(text) == JobConfig(
        "", **{key.replace(" ", "_"): values[key] for key in values}
    )


@given(
    st.lists(
        st.sampled_from(
            [
                "input",
                "hidden nodes",
                "class names",
                "test error",
                " ",
                "\n",
                "1",
                "-",
                "e9",
                ",",
                '"',
                "!",
                "x",
                "=",
            ]
        ),
        max_size=12,
    )
)
def test_random_text_returns_config_or_raises_user_error(parse_config, fragments):
    try:
        assert isinstance(parse_config("".join(fragments)), JobConfig)
    except UserError as error:
        assert "input.dat" in str(error)


@pytest.mark.skipif(not MANUAL_PATH.exists(), reason="the C++ tool's manual is missing")
def test_cpp_manual_example_runs_unmodified(run_cli):
    text = MANUAL_PATH.read_text()
    write_prediction_job(".")
    Path("test.dat").rename("test_A15.dat")
    Path("input.dat").write_text(text[text.index("-----") : text.index("The first 3 lines are")])
    assert "L1 accuracy: 91.667" in run_cli("input.dat").stdout


@pytest.mark.parametrize(
    ("overrides", "substring"),
    [
        ({"train_input": None}, "needs a 'train input' line"),
        ({"run_option": None}, "run option 0 (the default) needs a 'test input' line"),
        ({"train_input": "absent.dat"}, "absent.dat: cannot read the file"),
        ({"train_input": "."}, "cannot read the file"),
        ({"save_frequency": 0}, "'save frequency' must be an integer >= 1, got 0"),
        ({"train_input": "! none"}, "needs a 'train input' line"),
        ({"input": None}, "requires an 'input' line"),
        ({"hidden_nodes": "25"}, "line 6: 'hidden layers' is 2, but 'hidden nodes' gives 1"),
        ({"hidden_nodes": "25 0"}, "nodes must be an integer from 1 to 10,000, got 0"),
        ({"hidden_nodes": "10000 10000"}, "exceeds the limit of 5,000,000"),
        ({"input": 18, "output": 1}, "single output"),
        ({"input": 13}, "train.dat, line 1: the row has 19 columns"),
        ({"class_names": "a b"}, "2 class names for 5 outputs"),
    ],
)
def test_inconsistent_settings_are_rejected(run_cli, overrides, substring):
    assert_user_error(run_cli(write_training_job(".", **overrides)), substring)
    assert sorted(path.name for path in Path().iterdir()) == ["input.dat", "train.dat"]


def test_prediction_job_ignores_invalid_training_settings(run_cli):
    assert (
        run_cli(write_prediction_job(".", iterations=0, train_input="", hidden_nodes="")).returncode
        == 0
    )


def test_extra_hidden_node_counts_are_ignored_as_in_cpp_tool(run_cli):
    result = run_cli(write_training_job(".", hidden_layers=1))
    assert "14-25-5" in result.stdout
    assert "unused" in result.stdout


def test_architecture_mismatch_error_lists_both_values(run_cli):
    result = run_cli(write_prediction_job(".", input=14, hidden_nodes="25 30", activation=0))
    assert_user_error(result, "weights_old.dat", "input file")
    rows = [" ".join(line.split()) for line in result.stderr.splitlines()]
    assert "input 14 14" in rows
    assert "hidden nodes 25 30 25 25 <- differs" in rows
    assert "activation 0 (sigmoid) 1 (softmax) <- differs" in rows
