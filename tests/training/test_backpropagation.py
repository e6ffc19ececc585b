"""The training kernel compared with finite differences and with `Network`."""

import numpy as np
import pytest

from nn_class.activations import Activation
from nn_class.network import Network
from nn_class.parallel import SERIAL
from nn_class.training import backpropagation
from nn_class.training.dataset import TrainingSet
from nn_class.training.fit import create_network
from nn_class.training.objective import DataShard, Objective
from nn_class.training.parametrisation import Parametrisation
from nn_class.training.preconditioner import Preconditioner
from nn_class.validation import count_weights

HIDDEN_SIZES = [(), (6,), (6, 4), (3, 7, 4)]


def make_problem(hidden_sizes, activation, row_count=1400, n_inputs=4):
    rng = np.random.default_rng(1)
    inputs = rng.normal(size=(row_count, n_inputs)) @ rng.normal(size=(n_inputs,) * 2) + 7
    labels = np.eye(3)[rng.integers(3, size=row_count)]
    dataset = TrainingSet.from_arrays(inputs, labels, SERIAL)
    template = create_network(dataset, hidden_sizes, activation)
    weights = rng.normal(size=count_weights(template.sizes)) * 0.5
    parametrisation = Parametrisation(dataset.input_statistics, template)
    return inputs, labels, Objective(dataset, template, SERIAL), parametrisation, weights


def compute_central_differences(function, point, step):
    return np.array(
        [function(point + h) - function(point - h) for h in np.eye(len(point)) * step]
    ) / (2 * step)


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("hidden_sizes", HIDDEN_SIZES)
def test_gradient_matches_central_differences_of_saved_network(hidden_sizes, activation):
    inputs, labels, objective, parametrisation, weights = make_problem(hidden_sizes, activation)

    def compute_cost(point):  # an independent implementation of the documented formulas
        outputs = parametrisation.to_network(point, 0).predict_proba(inputs)
        log_likelihoods = labels * np.log(outputs)
        if activation is Activation.SIGMOID:
            log_likelihoods += (1 - labels) * np.log1p(-outputs)
        return -log_likelihoods.sum() / len(inputs)

    expected = compute_central_differences(compute_cost, weights, 1e-5)
    total_cost, gradient = objective(weights)
    assert total_cost / len(inputs) == pytest.approx(compute_cost(weights), rel=2e-6)
    np.testing.assert_allclose(gradient / len(inputs), expected, atol=2e-6)
    assert objective.call_on_workers(DataShard.compute_cost, weights, True) == pytest.approx(
        compute_cost(weights), rel=2e-7
    )


@pytest.mark.parametrize("activation", Activation)
def test_validation_rows_are_scored_and_excluded_from_gradient(activation):
    inputs, labels, objective, parametrisation, weights = make_problem(
        (5,), activation, row_count=1403
    )
    total_cost, gradient = objective(weights)
    scores, gradients = [], []
    for fold in [(0, 0.3), (0.3, 1)]:
        objective.call_on_workers(DataShard.hold_out_fold, fold, None)
        scores.append(objective.call_on_workers(DataShard.compute_score, weights))
        gradients.append(objective(weights)[1])
    np.testing.assert_allclose(sum(gradients), gradient, atol=1e-3)
    assert [score.row_count for score in scores] == pytest.approx([421, 982], abs=2)
    outputs = parametrisation.to_network(weights, 0).predict_proba(inputs)
    threshold_error = ((outputs > 0.5) != labels).any(axis=1).mean()
    argmax_error = (outputs.argmax(axis=1) != labels.argmax(axis=1)).mean()
    squared_error = np.square(outputs - labels).sum() / 1403
    expected = (
        1403,
        total_cost / 1403,
        squared_error,
        threshold_error,
        argmax_error if activation else threshold_error,
    )
    assert scores[0].from_folds(scores) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("activation", Activation)
def test_cost_is_exact_for_large_logits(activation):
    inputs, labels, objective, parametrisation, weights = make_problem((), activation)
    logits = parametrisation.to_network(300 * weights, 0).compute_logits(inputs)
    expected = activation.compute_cross_entropy(logits, labels).sum()
    assert objective(300 * weights)[0] == pytest.approx(expected, rel=1e-5)


def test_split_matmul_gives_same_gradient(monkeypatch):
    gradients = []
    for has_small_matmul in (False, True):
        monkeypatch.setattr(
            backpropagation,
            "_has_small_matmul",
            lambda has_small_matmul=has_small_matmul: has_small_matmul,
        )
        *_, objective, _, weights = make_problem((50, 50), Activation.SOFTMAX, n_inputs=24)
        gradients.append(objective(weights)[1] / 1400)
    np.testing.assert_allclose(*gradients, atol=1e-5)


def test_tanh_via_exp_gives_same_gradient(monkeypatch):
    gradients = []
    for is_tanh_slow in (False, True):
        monkeypatch.setattr(
            backpropagation, "_is_tanh_slow", lambda is_tanh_slow=is_tanh_slow: is_tanh_slow
        )
        *_, objective, _, weights = make_problem((6, 4), Activation.SOFTMAX)
        weights[:5] *= 200  # a node on which exp overflows
        gradients.append(objective(weights)[1] / 1400)
    np.testing.assert_allclose(*gradients, atol=1e-5)


@pytest.mark.parametrize("hidden_sizes", HIDDEN_SIZES)
def test_network_round_trips_through_training_weights(hidden_sizes):
    inputs, _, _, parametrisation, _ = make_problem(hidden_sizes, Activation.SIGMOID)
    rng = np.random.default_rng(2)
    layers = tuple(rng.normal(size=layer.shape) for layer in parametrisation.template.layers)
    network = Network(layers, rng.normal(size=7), rng.uniform(0.1, 2, 7), Activation(0))
    parametrisation = Parametrisation(parametrisation.input_statistics, network)
    restored_network = parametrisation.to_network(parametrisation.to_weights(network), 0)
    np.testing.assert_allclose(
        restored_network.compute_logits(inputs), network.compute_logits(inputs), atol=1e-11
    )


@pytest.mark.parametrize("activation", Activation)
def test_importance_sample_gradient_is_unbiased(activation):
    *_, objective, _, weights = make_problem((), activation, row_count=6000)
    weights *= 6  # so that some rows have low importance
    total_cost, gradient = objective(weights)
    samples = []
    for seed in range(60):
        objective.call_on_workers(DataShard.evaluate_pool, weights, 1, seed)
        objective.call_on_workers(DataShard.draw_sample, 0.3, seed)
        samples.append(np.append(*objective(weights)))
    errors = np.mean(samples, axis=0) - np.append(total_cost, gradient)
    assert (np.abs(errors) < 4 * np.std(samples, axis=0) / np.sqrt(60)).all()
    assert 0 < np.std(samples, axis=0)[0] < 0.05 * total_cost


@pytest.mark.parametrize("activation", Activation)
def test_preconditioned_hessian_is_near_identity(activation):
    rng = np.random.default_rng(3)
    inputs = rng.normal(size=(4, 4)) @ (rng.normal(size=(4, 4000)) * [[30], [5], [1], [1]])
    labels = np.eye(3)[rng.integers(3, size=4000)].T
    values = np.vstack([np.ones(4000), inputs, labels, np.full(4000, 1 / 4000)]).astype("f4")
    loss, weights = backpropagation.CrossEntropyLoss((4, 3), activation), rng.normal(0, 0.003, 15)
    loss.set_weights(weights)
    factors = loss.compute_fisher_factors(values, rng.choice([-1, 1], (3, 4000)).astype("f4"))
    preconditioner = Preconditioner(factors, np.full(15, 0.01), (4, 3))

    def compute_gradient(point):
        loss.set_weights(point)
        return loss.sum_gradient_and_cost([(0, values)], 2.0**40)[:-1] / 2.0**40 + 0.01 * point

    def compute_preconditioned_gradient(variables):
        return preconditioner.transform_gradient(
            compute_gradient(weights + preconditioner.compute_update(variables))
        )

    assert np.linalg.cond(compute_central_differences(compute_gradient, weights, 1e-3)) > 1000
    curvatures = np.linalg.eigvalsh(
        compute_central_differences(compute_preconditioned_gradient, np.zeros(15), 0.02)
    )
    assert 0.6 < curvatures.min() < curvatures.max() < 1.5


def test_penalty_equals_that_of_standardised_input_weights():
    inputs, _, _, parametrisation, weights = make_problem((6, 4), Activation.SOFTMAX)
    network = parametrisation.to_network(weights, 0)
    input_weights, hidden_weights, output_weights = (layer[1:] for layer in network.layers)
    standardised_weights = input_weights * (network.stretch[:4] * inputs.std(axis=0))[:, None]
    correlation = np.corrcoef(inputs.T)
    regularised_weights = np.linalg.solve(
        correlation + 0.05 * np.eye(4), correlation @ standardised_weights
    )
    # A tanh unit has half a sigmoid unit's incoming weights, and half its outgoing ones.
    expected = (
        np.vdot(standardised_weights, regularised_weights) / 4 + (hidden_weights**2).sum() / 16
    )
    expected += 0.2 * (output_weights**2).sum() / 4
    assert parametrisation.compute_penalty_factors() @ weights**2 == pytest.approx(
        expected, rel=1e-5
    )
