"""Weights, sidecars and pickles from earlier commits load and give the recorded predictions."""

import json
import pickle
from pathlib import Path

import ase.io
import numpy as np
import pytest

from nn_class import Classifier
from nn_class.atoms import classify, describe
from nn_class.workflows.init import init
from nn_class.workflows.run import run

DATA_DIRECTORY = Path(__file__).parent / "data" / "stored"
COMMITS = ("a78cec2", "ec5fc7b")
EXPECTED = {
    commit: json.loads((DATA_DIRECTORY / commit / "expected.json").read_text())
    for commit in COMMITS
}
FEATURE_COUNT = 13
# Descriptors are computed in float32, so their rounding error depends on the CPU.
DESCRIPTOR_TOLERANCE = 1e-4


def list_cases(section):
    return [(commit, filename) for commit in COMMITS for filename in EXPECTED[commit][section]]


def load_classifier(path):
    return pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else Classifier.load(path)


def read_features(commit):
    return np.loadtxt(DATA_DIRECTORY / commit / "table.dat")[:, :FEATURE_COUNT]


def assert_matches_expected(classifier, commit, filename):
    expected = EXPECTED[commit]["classifier"][filename]
    features = read_features(commit)[::4]
    assert classifier.classes_.tolist() == expected["classes"]
    assert classifier.n_features_in_ == FEATURE_COUNT
    assert list(getattr(classifier, "feature_names_in_", [])) == expected["feature_names"]
    assert classifier.predict(features).tolist() == expected["predictions"]
    np.testing.assert_allclose(
        classifier.predict_proba(features), expected["probabilities"], rtol=1e-10
    )
    np.testing.assert_allclose(
        classifier.input_gradients(features[:1]), expected["input_gradients"], atol=1e-12
    )


@pytest.fixture
def atoms():
    return ase.io.read(DATA_DIRECTORY / "bcc.xyz")


@pytest.mark.parametrize(("commit", "filename"), list_cases("classifier"))
def test_stored_classifier_gives_recorded_names_and_predictions(commit, filename):
    assert_matches_expected(load_classifier(DATA_DIRECTORY / commit / filename), commit, filename)


@pytest.mark.parametrize(("commit", "filename"), list_cases("classifier"))
def test_stored_classifier_round_trips_through_save_and_load(commit, filename, tmp_path):
    load_classifier(DATA_DIRECTORY / commit / filename).save(tmp_path / "weights.dat")
    assert_matches_expected(Classifier.load(tmp_path / "weights.dat"), commit, filename)


@pytest.mark.parametrize(("commit", "filename"), list_cases("classify"))
def test_stored_network_gives_recorded_structures(commit, filename, atoms):
    path = DATA_DIRECTORY / commit / filename
    weights = load_classifier(path) if path.suffix == ".pickle" else path
    # Weights from a78cec2 do not record their descriptors, so the table's sidecar supplies them.
    descriptors = path.with_name("table.dat") if commit == "a78cec2" else None
    result = classify(atoms, weights, descriptors)
    expected = EXPECTED[commit]["classify"][filename]
    assert result.structure.tolist() == expected["structure"]
    np.testing.assert_allclose(
        result.probabilities, expected["probabilities"], atol=DESCRIPTOR_TOLERANCE
    )
    # A version 1 table sidecar has no digest, so it does not name the outputs.
    assert list(result.fractions) == (["1", "2"] if commit == "a78cec2" else expected["classes"])


@pytest.mark.parametrize("commit", COMMITS)
def test_table_sidecar_reproduces_stored_descriptors(commit, atoms):
    np.testing.assert_allclose(
        describe(atoms, DATA_DIRECTORY / commit / "table.dat"),
        read_features(commit)[: len(atoms)],
        atol=DESCRIPTOR_TOLERANCE,
    )


def test_training_copies_names_from_stored_table_sidecar(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    init(DATA_DIRECTORY / "ec5fc7b" / "table.dat")
    run("input.dat")
    classifier = Classifier.load("weights.dat")
    expected = EXPECTED["ec5fc7b"]["classifier"]["trained.dat"]
    assert classifier.classes_.tolist() == expected["classes"]
    assert list(classifier.feature_names_in_) == expected["feature_names"]
