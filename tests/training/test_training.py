"""Training jobs: accuracy with defaults, stopping, saving and resuming."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import (
    EXAMPLE_TABLE,
    PUBLISHED_DIRECTORY,
    REPOSITORY_ROOT,
    assert_user_error,
    read_example_rows,
    requires_published_files,
    write_input_file,
    write_training_job,
)

from nn_class import Classifier
from nn_class.formats.weights import read_weights

STEP_LIMITS = {"iterations": 250, "optimizer_max": 200}


def evaluate_saved_network(table):
    """Return the error rate and the mean cross-entropy of weights.dat on `table`."""
    network = read_weights("weights.dat")
    outputs = network.predict_proba(table[:, : network.n_inputs])
    labels = table[:, network.n_inputs :]
    error_rate = ((outputs > 0.5) != labels).any(axis=1).mean()
    return error_rate, -np.log(outputs[labels == 1]).mean()


def parse_costs(result):
    return [float(line.split()[-2]) for line in result.stdout.splitlines() if "ETA:" in line]


@pytest.fixture(scope="module")
def held_out_table():
    return np.vstack(
        [np.loadtxt(path) for path in (REPOSITORY_ROOT / "testdata").glob("test_*.txt")]
    )


@pytest.mark.parametrize(
    ("row_count", "max_error_rate", "max_loss"), [(20_000, 0.063, 0.165), (2000, 0.088, 0.25)]
)
def test_defaults_do_not_overfit(run_cli, held_out_table, row_count, max_error_rate, max_loss):
    result = run_cli(write_training_job(".", row_count, **STEP_LIMITS))
    assert "the cost has converged" in result.stdout
    error_rate, loss = evaluate_saved_network(held_out_table)
    assert error_rate <= max_error_rate
    assert loss <= max_loss


@requires_published_files
@pytest.mark.parametrize("decay", [None, 0])
def test_published_rows_are_fitted(run_cli, decay):
    shutil.copy(PUBLISHED_DIRECTORY / "train.dat", ".")
    run_cli(write_training_job(".", None, weight_decay=decay, **STEP_LIMITS))
    error_rate, loss = evaluate_saved_network(np.loadtxt("train.dat"))
    assert error_rate == 0
    assert decay is None or loss < 1e-6


def test_sharp_boundary_selects_weak_decay_that_works_as_explicit_setting(run_cli):
    points = np.random.default_rng(0).uniform(-1, 1, (3000, 2))
    table = np.hstack([points, np.eye(2)[(np.floor(2 * points).sum(axis=1) % 2).astype(int)]])
    np.savetxt("train.dat", table[:1000])
    result = run_cli(write_training_job(".", None, input=2, output=2, **STEP_LIMITS))
    assert evaluate_saved_network(table[1000:])[0] < 0.05
    selected_decay = re.search(r"Weight decay (\S+), selected by cross-validation", result.stdout)[
        1
    ]
    assert float(selected_decay) < 1.5
    run_cli(
        write_training_job(".", None, input=2, output=2, weight_decay=selected_decay, **STEP_LIMITS)
    )
    assert evaluate_saved_network(table[1000:])[0] < 0.05


@pytest.mark.parametrize(
    ("row_count", "overrides"), [(300, {}), (60, {"weight_decay": 0, "iterations": 5})]
)
def test_final_cost_matches_saved_weights(run_cli, row_count, overrides):
    result = run_cli(write_training_job(".", row_count, save_frequency=2, **overrides))
    assert parse_costs(result)[-1] == pytest.approx(
        evaluate_saved_network(np.loadtxt("train.dat"))[1], rel=2e-6
    )
    assert np.loadtxt("cost.dat")[:, 1].tolist() == parse_costs(result)
    assert read_weights("weights.dat").iterations == len(parse_costs(result))


def test_zero_decay_trains_until_cost_is_near_zero(run_cli):
    result = run_cli(write_training_job(".", 60, weight_decay=0, **STEP_LIMITS))
    assert parse_costs(result)[-1] < 1e-6
    assert "no step lowers the cost" in result.stdout


def test_weights_depend_only_on_total_step_count(run_cli):
    layers = []
    for iterations, step_count in [(1, 24), (24, 1), (4, 6)]:
        assert (
            "after 24 steps"
            in run_cli(
                write_training_job(".", iterations=iterations, optimizer_max=step_count)
            ).stdout
        )
        layers.append(read_weights("weights.dat").layers[0])
    assert np.array_equal(layers[0], layers[1])
    assert np.array_equal(layers[0], layers[2])


def test_resuming_preserves_scaling_activation_and_cost_history(run_cli):
    initial_costs = parse_costs(run_cli(write_training_job(".", activation=0)))
    initial_network = read_weights("weights.dat")
    with open("cost.dat", "a") as file:
        file.write("     4  9.000000e+00\n     5  8.0")  # a truncated line from a killed run
    Path("train.dat").write_text(read_example_rows(320))
    resumed_costs = parse_costs(
        run_cli(write_training_job(".", None, run_option=-1, weights_input="weights.dat"))
    )
    resumed_network = read_weights("weights.dat")
    assert np.loadtxt("cost.dat").tolist() == [
        list(row) for row in enumerate(initial_costs + resumed_costs, 1)
    ]
    assert resumed_costs[0] < initial_costs[-1]
    assert (resumed_network.activation, resumed_network.iterations) == (0, 6)
    assert np.array_equal(resumed_network.translation, initial_network.translation)
    assert np.array_equal(resumed_network.stretch, initial_network.stretch)


def test_seed_zero_logs_random_seed_that_reproduces_fit(run_cli):
    seed = int(re.search(r"seed = (\d+)", run_cli(write_training_job(".", ran_seed=0)).stdout)[1])
    assert 1 <= seed <= 1000
    expected_bytes = Path("weights.dat").read_bytes()
    for explicit_seed, is_identical in [(seed, True), (seed + 1, False)]:
        run_cli(write_training_job(".", ran_seed=explicit_seed))
        assert (Path("weights.dat").read_bytes() == expected_bytes) == is_identical


def test_manual_weights_format_requires_sigmoid_outputs(run_cli):
    assert_user_error(
        run_cli(write_training_job(".", weights_format="manual")), "sigmoid outputs only"
    )
    run_cli(write_training_job(".", weights_format="manual", activation=0))
    assert len(Path("weights.dat").read_text().splitlines()[2].split()) == 2 * (14 + 5)


@pytest.mark.parametrize("hidden_nodes", ["", "60", "8 8 8 8"])
def test_training_supports_any_depth_and_width(run_cli, hidden_nodes):
    result = run_cli(
        write_training_job(
            ".", hidden_layers=len(hidden_nodes.split()), hidden_nodes=hidden_nodes, iterations=8
        )
    )
    assert parse_costs(result)[-1] < 0.5
    assert ("C++ tools cannot load" in result.stdout) == (hidden_nodes == "60")


def test_constant_column_and_empty_class_are_reported_and_do_not_affect_accuracy(run_cli):
    table = np.loadtxt(EXAMPLE_TABLE, max_rows=500)
    table = table[table[:, 16] == 0]
    table[:, 4] = 0.1
    np.savetxt("train.dat", table)
    result = run_cli(write_training_job(".", None, iterations=20))
    assert "input 5 is constant" in result.stdout
    assert "class 3 has no rows" in result.stdout
    table[:, 4] = 1e6  # predictions must not depend on this column
    assert evaluate_saved_network(table)[0] < 0.05


def test_constant_inputs_predict_class_frequencies(run_cli):
    Path("train.dat").write_text("2 1 0\n" * 3 + "2 0 1\n")
    run_cli(write_training_job(".", None, input=1, output=2, iterations=10))
    outputs = read_weights("weights.dat").predict_proba(np.array([[2.0]]))
    np.testing.assert_allclose(outputs, [[0.75, 0.25]], atol=1e-3)


def test_cost_is_invariant_to_input_scale_and_offset(run_cli):
    table = np.loadtxt(EXAMPLE_TABLE, max_rows=1500)
    np.savetxt("train.dat", table)
    unscaled_cost = parse_costs(run_cli(write_training_job(".", None, iterations=40)))[-1]
    table[:, :3] = table[:, :3] * [1e-60, 1e60, 1] + [0, 0, 1e7]
    np.savetxt("train.dat", table)
    scaled_cost = parse_costs(run_cli(write_training_job(".", None, iterations=40)))[-1]
    assert scaled_cost == pytest.approx(unscaled_cost, rel=0.1)
    assert scaled_cost == pytest.approx(evaluate_saved_network(table)[1], rel=1e-5)


def test_training_works_above_whitening_input_limit(run_cli):
    inputs = np.random.default_rng(0).normal(size=(40, 600))
    table = np.hstack([inputs, np.eye(2)[np.arange(40) % 2]])
    np.savetxt("train.dat", table)
    result = run_cli(write_training_job(".", None, input=600, output=2))
    assert parse_costs(result)[-1] == pytest.approx(evaluate_saved_network(table)[1], rel=1e-4)
    assert evaluate_saved_network(table)[0] == 0


def test_sigmoid_outputs_learn_multilabel_targets(run_cli):
    Path("train.dat").write_text("0 0 0 0\n0 1 1 1\n1 0 1 1\n1 1 0 1\n")  # XOR and OR
    settings = {"run_option": 1, "train_input": "train.dat", "activation": 0}
    run_cli(write_input_file(".", input=2, hidden_nodes=8, output=2, **settings, **STEP_LIMITS))
    assert evaluate_saved_network(np.loadtxt("train.dat"))[0] == 0


def test_warmup_lowers_cost_of_large_table_within_few_steps():
    """Warm-up steps do not count towards `optimizer_max`, and only a large table gets many."""
    table = np.tile(np.loadtxt(EXAMPLE_TABLE), (3, 1))
    classifier = Classifier(iterations=1, optimizer_max=20, weight_decay=10)
    assert classifier.fit(table[:, :14], table[:, 14:]).n_iter_ == 20
    small_table_classifier = Classifier(iterations=1, optimizer_max=20, weight_decay=10)
    assert (
        classifier.loss_
        < 0.9 * small_table_classifier.fit(table[:20_000, :14], table[:20_000, 14:]).loss_
    )


@pytest.mark.filterwarnings("ignore::UserWarning")  # constant inputs cannot beat the baseline
def test_final_fit_includes_validation_rows():
    """With a constant input, the fitted probability is the class frequency of the fitted rows.

    Without one of the five validation folds, the frequency differs from 3 / 31 by over 0.01.
    """
    inputs, labels = np.ones((31, 1)), np.arange(31) < 3
    classifier = Classifier(hidden_nodes=2).fit(inputs, labels)
    assert classifier.estimated_error_ is not None  # cross-validation ran
    assert classifier.predict_proba(inputs)[0, 1] == pytest.approx(3 / 31, abs=1e-3)
