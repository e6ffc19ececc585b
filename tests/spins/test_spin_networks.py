import copy

import numpy as np
import pytest

from nn_class.spins import Model, sample
from nn_class.spins.beta_estimator import BetaEstimatorLoss, count_patterns, train_filter
from nn_class.spins.paper import assign_beta_classes, fit_step
from nn_class.spins.paper.networks import CLASS_COUNT, SpinNetwork, encode_inputs


def compute_central_differences(function, array, step=1e-6):
    derivatives = []
    for index in np.ndindex(array.shape):
        original_value = array[index]
        array[index] = original_value + step
        upper_value = function()
        array[index] = original_value - step
        derivatives.append((upper_value - function()) / (2 * step))
        array[index] = original_value
    return np.reshape(derivatives, (*array.shape, *np.shape(derivatives[0])))


def make_networks(node_count, is_convolutional, size):
    """Return a float32 network, a float64 copy of it, and 30 random inputs."""
    rng = np.random.default_rng(0)
    inputs = encode_inputs(rng.choice(np.int8([-1, 1]), (30, 1, size, size)), is_convolutional)
    network = SpinNetwork(node_count, inputs, rng)
    reference = copy.copy(network)
    reference.filters = network.filters.astype(float)
    reference.weights = network.weights.astype(float)
    return network, reference, inputs


def compute_gradients(network, x, label):
    grad_hidden, activations, grad_logits = network.backward((network.filters @ x).ravel(), label)
    return grad_hidden @ x.T, activations @ grad_logits


@pytest.mark.parametrize(("node_count", "is_convolutional"), [(2, True), (7, False)])
def test_paper_network_gradients_match_central_differences(node_count, is_convolutional):
    _, network, inputs = make_networks(node_count, is_convolutional, 5)

    def compute_loss():
        return -np.log(network.forward((network.filters @ inputs[0]).ravel())[1][37])

    arrays = network.filters, network.weights
    for array, gradient in zip(arrays, compute_gradients(network, inputs[0], 37), strict=True):
        expected = compute_central_differences(compute_loss, array)
        np.testing.assert_allclose(gradient, expected, atol=1e-8)


@pytest.mark.parametrize(("node_count", "is_convolutional"), [(5, True), (80, False)])
def test_training_matches_reference_adam(node_count, is_convolutional):
    network, reference, inputs = make_networks(node_count, is_convolutional, 8)
    labels, sample_indices = 3 * np.arange(30), np.arange(131) * 7 % 30
    network.train_on_samples(inputs, labels, sample_indices)
    arrays = reference.filters, reference.weights
    moments = [np.zeros((2, *array.shape)) for array in arrays]
    for step, index in enumerate(sample_indices, 1):
        gradients = compute_gradients(reference, inputs[index], labels[index])
        for array, gradient, (momentum, variance) in zip(arrays, gradients, moments, strict=True):
            momentum += 0.1 * (gradient - momentum)
            variance += 0.001 * (gradient**2 - variance)
            denominator = np.sqrt(variance / (1 - 0.999**step)) + 1e-8
            array -= 1e-4 * momentum / (1 - 0.9**step) / denominator
    np.testing.assert_allclose(network.filters, reference.filters, atol=2e-6)
    np.testing.assert_allclose(network.weights, reference.weights, atol=2e-6)


def test_patches_have_quarter_lattice_stride_and_periodic_boundaries():
    lattice = np.arange(64).reshape(8, 8)
    patches = encode_inputs(lattice[None, None], True)[0]
    assert (patches[:, 1] == lattice[:3, 2:5].ravel()).all()
    assert (patches[:, 15] == np.roll(lattice, (2, 2), (0, 1))[:3, :3].ravel()).all()


def test_beta_classes_match_paper_definition():
    labels, centres = assign_beta_classes(np.array([0, 0.99 / 98, 1.01 / 98, 0.999, 1, 10]), 2)
    assert labels.tolist() == [1, 1, 2, 98, 99, 99]
    assert centres[0] < 0
    labels, _ = assign_beta_classes(np.append(centres[1:], 10), 2)
    assert labels[:-1].tolist() == list(range(1, CLASS_COUNT))


def test_step_fit_recovers_exact_parameters():
    beta = np.linspace(0.2, 1, 79)
    fit = fit_step(beta, -7 * np.tanh(13 * (beta - 0.81)) - 4)
    actual = [fit.amplitude, fit.offset, fit.steepness, fit.beta_c, fit.r_squared]
    np.testing.assert_allclose(actual, [-7, 4, 13, 0.81, 1])


def test_beta_estimator_derivatives_match_central_differences():
    rng = np.random.default_rng(0)
    loss = BetaEstimatorLoss(rng.normal(size=(40, 3)), np.arange(40) % 5, np.linspace(-1, 1, 5))
    point = rng.normal(size=8)
    gradient, hessian = loss.compute_derivatives(point)
    expected = compute_central_differences(lambda: loss.compute_value(point), point)
    np.testing.assert_allclose(gradient, expected, atol=1e-8)
    expected = compute_central_differences(lambda: loss.compute_derivatives(point)[0], point)
    np.testing.assert_allclose(hessian, expected, atol=1e-8)


@pytest.mark.parametrize("model", [Model(), Model(-1), Model(2, potts=4)], ids=str)
def test_beta_estimator_score_anticorrelates_with_energy(model):
    beta = np.tile(np.linspace(0.2, 0.7, 20), 100)
    spins = sample(model, 8, beta, sweeps=150)
    counts = count_patterns(spins)
    assert (counts.sum(1) == 64).all()
    scores = counts @ train_filter(counts, beta)
    assert np.corrcoef(scores, model.energy(spins))[0, 1] < -0.995
