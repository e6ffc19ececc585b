"""Training with default options on data with outliers, duplicates or ill-conditioned inputs."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import EXAMPLE_TABLE, run_process, write_training_job

from nn_class import Classifier
from nn_class.activations import Activation
from nn_class.evaluation.input_range import InputRange
from nn_class.formats.weights import read_weights
from nn_class.parallel import SERIAL
from nn_class.training.callbacks import TrainingCallback
from nn_class.training.dataset import TrainingSet
from nn_class.training.duplicates import compute_fold_keys, find_duplicate_groups
from nn_class.training.fit import TrainingConfig, create_network, train_network
from nn_class.training.objective import DataShard

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

EXAMPLE_ROWS = np.loadtxt(EXAMPLE_TABLE, max_rows=12_000)
STEP_LIMITS = {"iterations": 250, "optimizer_max": 200}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_test_error(inputs, labels, row_count, **settings):
    classifier = Classifier(**settings).fit(inputs[:row_count], labels[:row_count])
    return 1 - classifier.score(inputs[row_count:], labels[row_count:])


def make_dataset(inputs, labels):
    return TrainingSet.from_arrays(inputs, np.eye(labels.max() + 1)[labels], SERIAL)


def test_sharp_boundary_is_learnt_alongside_linear_boundary(rng):
    points = rng.uniform(0, 1, (15_000, 3))
    square_parity = (6 * points[:, :2]).astype(int).sum(axis=1) % 2
    assert compute_test_error(points, np.where(points[:, 2] > 0.7, 2, square_parity), 12_000) < 0.04


@pytest.mark.parametrize("row_count", [2000, 60_000])
def test_small_difference_of_two_columns_is_learnt(rng, row_count):
    inputs, labels = rng.normal(size=(row_count + 2000, 5)), rng.integers(2, size=row_count + 2000)
    inputs[:, 1] = inputs[:, 0] + 1e-3 * (2 * labels - 1 + 0.3 * inputs[:, 1])
    assert compute_test_error(inputs, labels, row_count) < 0.01


def test_outliers_are_reported_by_line_and_do_not_reduce_accuracy(run_cli):
    table = EXAMPLE_ROWS[:6000].copy()
    table[[3, 1281, 5999], :14] *= [[1e6], [-300], [1e95]]
    lines = [" ".join(map(repr, row_format)) for row_format in table.tolist()]
    Path("train.dat").write_text("\n".join(["a title", *lines[:9], "", "# note", *lines[9:]]))
    input_path = write_training_job(".", None, iterations=1, optimizer_max=100)
    result = run_cli(input_path)
    assert "excludes 3 extreme outliers" in result.stderr
    assert "lines 5, 1285, 6003." in result.stderr
    outputs = read_weights("weights.dat").predict_proba(EXAMPLE_ROWS[6000:, :14])
    assert (outputs.argmax(axis=1) != EXAMPLE_ROWS[6000:, 14:].argmax(axis=1)).mean() < 0.075


def test_classifier_warns_with_outlier_row_index():
    inputs = EXAMPLE_ROWS[:200, :14].copy()
    inputs[7, 3] = 1e30
    with pytest.warns(UserWarning, match="excludes 1 extreme outlier: row 7\\."):
        Classifier(iterations=2).fit(inputs, EXAMPLE_ROWS[:200, 14:])


@pytest.mark.parametrize("scenario", ["heavy tails", "a distant rare class", "a sparse column"])
def test_valid_extreme_values_are_not_outliers(rng, scenario):
    inputs, labels = rng.normal(size=(20_000, 10)), rng.integers(2, size=20_000)
    if scenario == "heavy tails":
        inputs = np.exp(inputs)
    elif scenario == "a distant rare class":
        inputs[:20], labels[:20] = inputs[:20] + 1e4, 2
    else:
        inputs[30:, 0] = 0
    assert not len(make_dataset(inputs, labels).outlier_rows)


@pytest.mark.parametrize(("distant_count", "expected_count"), [(8, 8), (9, 0)])
def test_moderately_distant_rows_are_outliers_only_if_rare(rng, distant_count, expected_count):
    """At a distance of about 100 widths, the limit is one row in 250."""
    inputs, labels = rng.normal(size=(2000, 3)), rng.integers(2, size=2000)
    inputs[:distant_count, 0] += 300
    assert len(make_dataset(inputs, labels).outlier_rows) == expected_count


def find_groups(inputs, labels):
    dataset = make_dataset(inputs, labels)
    shard = DataShard(dataset, create_network(dataset, (), Activation.SOFTMAX), SERIAL)
    return dataset, find_duplicate_groups(
        shard.gather_rows(30_000), dataset.input_statistics, dataset.row_count
    )


@pytest.mark.parametrize(("repeat_count", "noise_std"), [(2, 0), (3, 0.02), (20, 0.15)])
def test_shuffled_duplicates_share_a_fold(rng, repeat_count, noise_std):
    source_indices = rng.permutation(np.repeat(np.arange(400), repeat_count))
    inputs = rng.normal(size=(400, 15))[source_indices] + rng.normal(
        0, noise_std, (len(source_indices), 15)
    )
    dataset, groups = find_groups(inputs, source_indices % 2)
    assert groups.duplication_factor == pytest.approx(repeat_count, rel=0.15)
    is_validation = (
        np.concatenate([compute_fold_keys(block, groups) for block in dataset.blocks]) < 0.2
    )
    assert is_validation.mean() == pytest.approx(0.2, abs=0.02)
    assert np.isin(source_indices[is_validation], source_indices[~is_validation]).mean() < 0.05


@pytest.mark.parametrize("scenario", ["a line", "a plane", "real", "bits", "one cluster per class"])
def test_independent_rows_are_not_grouped_as_duplicates(rng, scenario):
    labels = rng.integers(30, size=3000)
    inputs = {
        "a line": rng.normal(size=(3000, 1)),
        "a plane": rng.uniform(size=(3000, 2)),
        "real": EXAMPLE_ROWS[:3000, :14],
        "bits": rng.integers(2, size=(3000, 9)).astype(float),
    }.get(scenario, rng.normal(size=(30, 8))[labels] + rng.normal(0, 0.01, (3000, 8)))
    assert find_groups(inputs, labels if "cluster" in scenario else labels % 2)[1] is None


def test_duplicate_rows_do_not_bias_estimated_error():
    inputs, labels = EXAMPLE_ROWS[:, :14], EXAMPLE_ROWS[:, 14:].argmax(axis=1)
    classifier = Classifier().fit(np.tile(inputs[:500], (3, 1)), np.tile(labels[:500], 3))
    outputs = classifier.predict_proba(inputs[500:])
    assert -np.log(outputs[np.arange(len(outputs)), labels[500:]]).mean() < 0.36
    error = 1 - classifier.score(inputs[500:], labels[500:])
    assert classifier.estimated_error_ == pytest.approx(error, abs=0.04)


@pytest.mark.parametrize(
    ("scenario", "decay"),
    [("spike", "auto"), ("spike", 3), ("noise", "auto"), ("offset", "auto"), ("collinear", "auto")],
)
def test_uninformative_low_variance_input_does_not_affect_predictions(rng, scenario, decay):
    inputs = rng.normal(size=(800, 4))
    labels = inputs[:, 0] + 0.3 * rng.normal(size=800) > inputs[:, 1]
    inputs[:, 3] = {
        "spike": 1e-9 * (np.arange(800) == 5),
        "noise": 1e-9 * inputs[:, 3],
        "offset": 5 + 1e-6 * inputs[:, 3],
        "collinear": inputs[:, 2] + 1e-4 * inputs[:, 3],
    }[scenario]
    classifier = Classifier(8, weight_decay=decay).fit(inputs, labels)
    probability_change = classifier.predict_proba(
        inputs + np.eye(4)[3] * 0.01
    ) - classifier.predict_proba(inputs)
    assert np.abs(probability_change).max() < 0.01


def test_informative_low_variance_input_is_kept(rng):
    inputs = rng.normal(size=(1600, 4))
    labels = inputs[:, 0] * inputs[:, 3] > 0
    inputs[:, 3] *= 1e-9
    assert compute_test_error(inputs, labels, 800, hidden_nodes=8) < 0.06


def test_fit_no_better_than_baseline_warns(run_cli, rng):
    inputs = np.tile(rng.normal(size=(300, 3)), (2, 1))
    np.savetxt("train.dat", np.hstack([inputs, np.repeat(np.eye(2), 300, axis=0)]))
    result = run_cli(
        write_training_job(".", None, input=3, output=2, hidden_nodes="5 5", **STEP_LIMITS)
    )
    assert (result.returncode, result.stderr.count("no better than")) == (0, 1)
    with pytest.warns(UserWarning, match="no better than.*weight decay 1e\\+06 is too strong"):
        Classifier(weight_decay=1e6).fit(EXAMPLE_ROWS[:300, :14], EXAMPLE_ROWS[:300, 14:])


def test_estimated_error_matches_test_error_and_classifier_logs_same_lines(run_cli, capsys):
    cli_output = run_cli(write_training_job(".", 6000, **STEP_LIMITS)).stdout
    estimate, margin = map(float, re.search(r"new rows: (\S+)% \+- (\S+)%", cli_output).groups())
    outputs = read_weights("weights.dat").predict_proba(EXAMPLE_ROWS[6000:, :14])
    error = 100 * ((outputs > 0.5) != EXAMPLE_ROWS[6000:, 14:]).any(axis=1).mean()
    assert abs(estimate - error) < 2.5 * margin < 2.5
    Classifier(4, verbose=True).fit(EXAMPLE_ROWS[:100, :14], EXAMPLE_ROWS[:100, 14:])
    classifier_output = capsys.readouterr().out
    for substring in ("Trial of weight decay", "ETA:", "Estimated error on new rows"):
        assert substring in cli_output
        assert substring in classifier_output


def test_progress_fraction_is_linear_in_step_count(monkeypatch):
    fractions = []

    class ProgressRecorder(TrainingCallback):
        def on_step(self, fraction_done, remaining_seconds):
            fractions.append(fraction_done)

    monkeypatch.setattr("nn_class.training.callbacks.time.perf_counter", lambda: len(fractions))
    dataset = TrainingSet.from_arrays(EXAMPLE_ROWS[:, :14], EXAMPLE_ROWS[:, 14:], SERIAL)
    train_network(
        dataset,
        create_network(dataset, (25, 25), Activation.SOFTMAX),
        TrainingConfig(),
        SERIAL,
        ProgressRecorder(),
    )
    assert np.abs(fractions - np.linspace(0, 1, len(fractions))).max() < 0.3


@pytest.mark.parametrize("scenario", ["small class", "two values", "large offset"])
def test_training_rows_trigger_no_input_range_warning(rng, scenario):
    labels = (rng.uniform(size=1000) < 0.1).astype(int)
    inputs = rng.normal(size=(1000, 6))
    if scenario == "small class":
        inputs = np.where(labels[:, None], 0.1, 5) + 0.03 * inputs
    elif scenario == "two values":
        inputs[:, :2] = np.column_stack([labels, 1 - labels])
    else:
        inputs[:, 0] += 1_234_567_890 + labels
    network = Classifier(3, iterations=1).fit(inputs, labels)._network
    for subset in (inputs, inputs[labels == 0], inputs[labels == 1]):
        assert InputRange.from_inputs(network, subset).format_warning() is None
    assert InputRange.from_inputs(network, inputs + 1e5).format_warning() is not None


def test_outputs_with_sampling_duplicates_and_outliers_are_independent_of_rank_count(tmp_path, rng):
    table = np.tile(EXAMPLE_ROWS, (3, 1))
    table[:, :14] += rng.normal(0, 1e-3, (len(table), 14))
    table[[20_000, 30_001], :14] *= 1e9
    table[:, 0] = 1e-9 * np.tile(rng.normal(size=len(EXAMPLE_ROWS)), 3)
    row_format = "%e " * 14 + "%d " * 5 + "\n"
    (tmp_path / "train.dat").write_text(row_format * len(table) % tuple(table.ravel().tolist()))
    output_files = []
    for rank_count, nthreads in [(None, 2), (3, 1)]:
        write_training_job(tmp_path, None, hidden_nodes="6 6", nthreads=nthreads, iterations=100)
        result = run_process("input.dat", cwd=tmp_path, rank_count=rank_count)
        assert result.stderr.count("lines 20001, 30002.") == 1
        assert "near duplicates" in result.stdout
        assert "input 1 is ignored" in result.stdout
        output_files.append(
            [(tmp_path / name).read_bytes() for name in ("weights.dat", "cost.dat")]
        )
    assert output_files[0] == output_files[1]
