"""``nn-class report``, on a linear network whose results are known analytically."""

import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from support import write_input_file

from nn_class.activations import Activation
from nn_class.evaluation.report_statistics import (
    ReportStatistics,
    compute_report_statistics,
    estimate_input_importance,
)
from nn_class.formats.weights import format_weights
from nn_class.network import Network
from nn_class.workflows import predict_job
from nn_class.workflows import report as report_workflow

SECTION_TITLES = [
    "Cost curve",
    "Calibration",
    "Confusion matrix",
    "Inputs that matter",
    "Worst rows",
]


def write_weights(path, network):
    Path(path).write_bytes(format_weights(network))


def make_linear_network(weights, activation=Activation.SOFTMAX):
    """Return a network whose logits are inputs @ weights."""
    node_count = sum(np.shape(weights))
    layer = np.vstack([np.zeros(len(weights[0])), weights])
    return Network((layer,), np.zeros(node_count), np.ones(node_count), activation, iterations=2)


# Class 1 for x1 > 0, else class 2; x2 is ignored.
NETWORK = make_linear_network([[4.0, -4.0], [0, 0]])
TABLE_TEXT = "1 0 1 0\n# a comment\n-1 1 0 1\n0 0 1 0\n-2 0.25 1 0\n0.5 1 0 1\n1 1 1 0\n"


class ReportParser(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.tags, self.links, self.texts, self.rows = set(), [], [], []
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data)
            if self.lasttag in ("td", "th"):
                self.rows[-1].append(data)

    @property
    def titles(self):
        return [text for text in self.texts if text in SECTION_TITLES]


@pytest.fixture
def run_report(run_cli, tmp_path):
    write_weights("weights.dat", NETWORK)
    Path("test.dat").write_text(TABLE_TEXT)
    Path("cost.dat").write_text("     1  5.000000e-01\n     2  2.500000e-01\n")

    def run_command(*options, status=0, **settings):
        """Return the parsed page, or stderr if the expected exit status is nonzero."""
        write_input_file(
            tmp_path, **{"weights_input": "weights.dat", "test_input": "test.dat"} | settings
        )
        result = run_cli("report", "input.dat", *options)
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        return result.stderr if status else ReportParser()

    return run_command


def test_report_has_all_sections_and_correct_metrics(run_report):
    page = run_report(class_names="up down")
    assert page.titles == SECTION_TITLES
    assert [link[:19] for link in page.links] == ["data:image/svg+xml;"] * 2
    assert "50.000%" in page.texts
    assert page.rows[:3] == [
        ["true \\ predicted", "up", "down", "undecided", "precision", "recall"],
        ["up", "2", "1", "1", "66.7%", "50.0%"],
        ["down", "1", "1", "0", "50.0%", "50.0%"],
    ]
    assert page.rows[4] == ["4", "up (1.13e-07)", "down (1)", "16", "-2", "0.25"]
    assert [row[0] for row in page.rows[5:7]] == ["5", "3"]


def test_user_supplied_names_are_escaped(run_report):
    names = ["</title><script>alert(1)</script>", r"$\bad{$ &amp; 液体"]
    Path("<i>.dat").write_text("<img/src=x> <b> l1 l2\n" + TABLE_TEXT)
    page = run_report(class_names=" ".join(f'"{name}"' for name in names), test_input="<i>.dat")
    assert {*names, "<img/src=x>", "<b>"} <= set(page.texts)
    assert "rows of <i>.dat" in page.text
    assert not {"script", "i"} & page.tags
    assert len(page.links) == 2


@pytest.mark.parametrize("labels", ["", " 0 0"], ids=["no labels", "dummy labels"])
def test_unlabelled_rows_are_counted_by_class(run_report, labels):
    Path("test.dat").write_text("".join(f"{x} 0{labels}\n" for x in (1, 0.1, -1, 2)))
    page = run_report()
    assert page.titles == ["Cost curve", "Inputs that matter"]
    assert page.rows[1:4] == [["1", "3", "75.0%"], ["2", "1", "25.0%"], ["undecided", "0", "0.0%"]]
    assert page.rows[5][0] == "2"


def test_all_zero_labels_are_excluded_from_accuracy(run_report):
    Path("test.dat").write_text("1 0 0 0\n" + TABLE_TEXT)
    page = run_report()
    assert "50.000%" in page.texts
    assert "1 rows have labels that are all 0" in page.text


@pytest.mark.parametrize(
    "costs", [None, "", "    77  1.000000e-01\n"], ids=["none", "empty", "other"]
)
def test_cost_curve_is_omitted_without_matching_cost_file(run_report, costs):
    if costs is None:
        Path("cost.dat").unlink()
    else:
        Path("cost.dat").write_text(costs)
    page = run_report(weights_output="new.dat")
    assert page.titles == SECTION_TITLES[1:]
    assert "There is no cost curve" in page.text


@pytest.mark.parametrize("run_option", [1, -1])
def test_report_on_training_job_uses_output_weights(run_report, run_option):
    write_weights("old.dat", make_linear_network([[-4.0, 4.0], [0, 0]]))
    settings = {"run_option": run_option, "weights_input": "old.dat", "train_input": "test.dat"}
    page = run_report(**settings, test_input="missing.dat")
    assert "50.000%" in page.texts
    assert "These are the training rows" in page.text
    assert "33.333%" in run_report("--weights", "old.dat", **settings).texts


@pytest.mark.parametrize("output_count", [1, 3, 70])
def test_report_supports_any_sigmoid_output_count(run_report, output_count):
    write_weights(
        "weights.dat", make_linear_network(np.full((1, output_count), 9.0), Activation.SIGMOID)
    )
    labels = np.repeat([[1], [0], [1], [0]], output_count, axis=1)
    np.savetxt("test.dat", np.column_stack([[1, -1, -1, -1], labels]))
    page = run_report()
    assert page.titles == SECTION_TITLES
    assert "75.000%" in page.texts


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        (["-o", "cost.dat"], {}, "would overwrite the cost output"),
        (["-o", "output.dat"], {}, "would overwrite the test output"),
        (["-o", "bad.dat", "--table", "bad.dat"], {}, "would overwrite the table"),
        (["--table", "bad.dat"], {}, "bad.dat, line 8"),
        ([], {"weights_input": "none.dat"}, "Run the training job first"),
        ([], {"test_input": None}, "--table"),
        ([], {"input": 3}, "does not match"),
    ],
)
def test_invalid_arguments_are_rejected(run_report, options, settings, message):
    Path("bad.dat").write_text(TABLE_TEXT + "1 1 2 0\n")
    assert message in run_report(*options, status=1, **settings)
    assert not Path("report.html").exists()


def test_report_is_independent_of_chunk_size_and_worker_count(run_report, monkeypatch):
    rng = np.random.default_rng(0)
    labels = np.eye(3)[rng.integers(0, 3, 900), :2]
    np.savetxt("test.dat", np.hstack([rng.normal(size=(900, 2)), labels]), "%g")
    serial_page = run_report()
    monkeypatch.setattr(predict_job, "CHUNK_BYTES", 700)
    monkeypatch.setattr(report_workflow, "_BYTES_PER_WORKER", 1)
    assert run_report(nthreads=2).texts == serial_page.texts


def test_labels_sampled_from_outputs_are_calibrated():
    rng = np.random.default_rng(0)
    inputs = rng.normal(0, 0.3, (40_000, 2))
    is_first_class = rng.random(len(inputs)) < 1 / (1 + np.exp(-8 * inputs[:, 0]))
    table = np.column_stack([inputs, is_first_class, ~is_first_class])
    statistics = sum(
        (compute_report_statistics(NETWORK, chunk) for chunk in np.split(table, 4)),
        ReportStatistics(),
    )
    row_counts, output_sums, label_sums = statistics.labelled.calibration_bins
    assert row_counts.sum(axis=1).tolist() == [40_000] * 2
    np.testing.assert_array_equal(np.floor(10 * output_sums / row_counts), [range(10)] * 2)
    np.testing.assert_allclose(label_sums / row_counts, output_sums / row_counts, atol=0.03)


def test_input_importance_is_scale_invariant():
    network = make_linear_network([[1e4, 0, 0], [0, 1e-2, 0], [0, 0, 0]], Activation.SIGMOID)
    sample = np.random.default_rng(0).choice([-1, 1], (999, 3)) * [1e-2, 1e4, 1]
    importance = estimate_input_importance(network, sample)
    np.testing.assert_allclose(importance[:2], [[0.5, 0, 0], [0, 0.5, 0]], atol=0.04)
    assert np.isnan(importance[2]).all()


@pytest.mark.parametrize("duplicate_count", [10, 450])
def test_duplicate_inputs_share_importance(duplicate_count):
    network = make_linear_network([[20, -20]] * duplicate_count + [[0, 0]], Activation.SOFTMAX)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (999, 2))
    importance = estimate_input_importance(network, signs[:, [0] * duplicate_count + [1]])
    # Half of the rows get the other class's inputs, so their probability drops to 0.
    np.testing.assert_allclose(importance.sum(axis=1), 0.5, atol=0.04)
    assert importance[:, :-1].max() < 4 * 0.5 / duplicate_count
    assert importance[:, -1].max() < 1e-9


def test_report_names_out_of_range_input(run_report):
    Path("test.dat").write_text("volume q6\n50 0\n")
    assert re.search("far outside .*: see volume", run_report().text)
