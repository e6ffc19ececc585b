"""`Classifier.input_gradients` against central differences and exact values."""

import numpy as np
import pytest
from support import (
    DATA_DIRECTORY,
    PUBLISHED_DIRECTORY,
    requires_published_files,
)

from nn_class import Classifier
from nn_class.formats.weights import read_weights


def assert_gradients_match_central_differences(path):
    classifier, network = Classifier.load(path), read_weights(path)
    input_count = classifier.n_features_in_
    input_scale = 1 / network.stretch[:input_count]
    x = network.translation[:input_count] + input_scale * np.random.default_rng(0).normal(
        0, 0.3, (300, input_count)
    )
    steps = np.diag(1e-6 * input_scale)
    differences = [classifier.predict_proba(x + h) - classifier.predict_proba(x - h) for h in steps]
    expected = np.stack(differences, axis=2) / 2e-6
    gradients = classifier.input_gradients(x)
    assert gradients.shape == (300, len(classifier.classes_), input_count)
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(gradients * input_scale, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("case", ["softmax", "sigmoid", "manual-layout", "no-hidden-layer"])
def test_input_gradients_match_central_differences(case):
    assert_gradients_match_central_differences(DATA_DIRECTORY / "cases" / case / "weights_old.dat")


@requires_published_files
@pytest.mark.parametrize(
    "name", ["nicotinamide-manual-layout.txt", "nicotinamide-softmax.txt", "urea-sigmoid.txt"]
)
def test_published_network_gradients_match_central_differences(name):
    assert_gradients_match_central_differences(PUBLISHED_DIRECTORY / name)


def test_single_sigmoid_output_loads_as_two_classes(tmp_path):
    path = tmp_path / "weights.dat"
    path.write_text("0\n1 1\n0\n1.0 2.0 0.5 4.0\n1\n3.0\n6.0\n")
    x = np.array([[-20.0], [0.0], [1.0], [20.0]])
    logits = (3 + 6 * (x - 1) * 2) / 4 + 0.5
    classifier = Classifier.load(path, classes=["liquid", "solid"])
    np.testing.assert_allclose(classifier.predict_proba(x), 1 / (1 + np.exp(logits * [1, -1])))
    assert classifier.predict(x).tolist() == ["liquid", "liquid", "solid", "solid"]
    assert classifier.score(x, [[0], [1], [1], [1]]) == 0.75
    assert_gradients_match_central_differences(path)


def test_saturated_output_gradient_keeps_precision(tmp_path):
    (tmp_path / "weights.dat").write_text("0\n1 2\n1\n0.0 1.0 0 1 0 1\n1\n0 0\n1.0 3.0\n")
    gradients = Classifier.load(tmp_path / "weights.dat").input_gradients([[50]])
    np.testing.assert_allclose(gradients.ravel(), np.array([-2, 2]) * np.exp(-100))
