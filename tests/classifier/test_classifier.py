"""Fitting and prediction with `Classifier`."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from classifier_support import SMALL_X, SMALL_Y, make_small_classifier
from support import (
    DATA_DIRECTORY,
    EXAMPLE_TABLE,
    MPIRUN,
    write_input_file,
)

from nn_class import Classifier

ROWS = np.loadtxt(EXAMPLE_TABLE, max_rows=3000)
X, ONE_HOT = ROWS[:, :14], ROWS[:, 14:]
Y = ONE_HOT.argmax(axis=1)


class DataFrameStub:
    """The subset of the pandas DataFrame interface that `Classifier` uses."""

    def __init__(self, values, columns):
        self.values, self.columns = values, columns

    def __array__(self, dtype=None, copy=None):
        return self.values


def run_python(program, *arguments, launcher=(), cwd=None):
    command = [*launcher, sys.executable, "-c", program, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("labels", "y", "activation"),
    [
        (ONE_HOT, Y, "auto"),
        (ONE_HOT, ONE_HOT, "auto"),
        (ONE_HOT, Y, "sigmoid"),
        (ONE_HOT[:, :2], ONE_HOT[:, :2], "auto"),
        (ONE_HOT[:, :1], ONE_HOT[:, :1], "sigmoid"),
    ],
    ids=["labels", "one-hot", "sigmoid", "multi-label", "one output"],
)
def test_weights_match_command_line(run_cli, tmp_path, labels, y, activation):
    np.savetxt("train.dat", np.hstack([X, labels]), "%.6e")
    is_softmax = activation == "auto" and labels is ONE_HOT
    network = {
        "input": 14,
        "hidden_nodes": "7 6",
        "output": labels.shape[1],
        "activation": +is_softmax,
    }
    iteration_settings = {"iterations": 3, "optimizer_max": 7}
    write_input_file(
        tmp_path, run_option=1, train_input="train.dat", ran_seed=5, **network, **iteration_settings
    )
    assert run_cli("input.dat").returncode == 0
    classifier = Classifier((7, 6), activation=activation, random_state=5, **iteration_settings)
    classifier.fit(np.asfortranarray(X), y).save("api.dat")
    assert Path("api.dat").read_bytes() == Path("weights.dat").read_bytes()
    assert classifier.n_iter_ == 21
    assert classifier.loss_ == pytest.approx(np.loadtxt("cost.dat")[-1, 1], rel=1e-6)
    loaded_classifier = Classifier.load("api.dat")
    np.testing.assert_array_equal(loaded_classifier.predict_proba(X), classifier.predict_proba(X))
    np.testing.assert_array_equal(loaded_classifier.predict(X), classifier.predict(X))
    assert loaded_classifier.score(X, y) == classifier.score(X, y) > 0.7


def test_defaults_match_init_command(run_cli):
    np.savetxt("train.dat", ROWS[:80], "%.6e")
    assert run_cli("init", "train.dat").returncode == run_cli("input.dat").returncode == 0
    Classifier().fit(X[:80], Y[:80]).save("api.dat")
    assert Path("api.dat").read_bytes() == Path("weights.dat").read_bytes()


@pytest.mark.parametrize("case", ["softmax", "sigmoid", "manual-layout", "tiny-probabilities"])
def test_probabilities_match_cpp_tool(case):
    classifier = Classifier.load(DATA_DIRECTORY / "cases" / case / "weights_old.dat")
    input_count, output_count = classifier.n_features_in_, len(classifier.classes_)
    x = np.loadtxt(DATA_DIRECTORY / "cases" / case / "test.dat")[:, :input_count]
    expected = np.loadtxt(DATA_DIRECTORY / "cases" / case / "expected" / "output.dat")[
        :, input_count:-output_count
    ]
    np.testing.assert_allclose(classifier.predict_proba(x), expected, rtol=6e-7)


def test_predictions_are_independent_of_batch():
    classifier = make_small_classifier(hidden_nodes=(30, 9)).fit(X, Y)
    for method in (classifier.predict_proba, classifier.input_gradients):
        batch_result = method(X)
        for row in (0, 1500, len(X) - 1):
            np.testing.assert_allclose(method(X[row : row + 1])[0], batch_result[row], atol=1e-13)
        assert method(X[:0]).shape == (0, *batch_result.shape[1:])


def test_predictions_are_independent_of_memory_order():
    wide_inputs = np.tile(X[:900], 4)
    classifier = make_small_classifier().fit(wide_inputs, Y[:900])
    fortran_result = classifier.predict_proba(np.asfortranarray(wide_inputs))
    np.testing.assert_allclose(classifier.predict_proba(wide_inputs), fortran_result, rtol=1e-11)


def test_predict_returns_matrix_after_fit_to_label_matrix():
    multi_label = np.array([[0, 0], [1, 0], [1, 1]])[SMALL_Y]
    for y in (np.eye(3, dtype=bool)[SMALL_Y], multi_label, multi_label.tolist()):
        classifier = make_small_classifier().fit(SMALL_X, y)
        np.testing.assert_array_equal(classifier.predict(SMALL_X), y)
        assert classifier.score(SMALL_X[:12], y[6:]) == 0


def test_score_applies_sample_weight():
    noisy_labels = [1, *SMALL_Y[1:]]
    score = (
        make_small_classifier()
        .fit(SMALL_X, SMALL_Y)
        .score(SMALL_X, noisy_labels, sample_weight=[51] + [1] * 17)
    )
    assert score == 0.25


def test_feature_names_must_match_fit():
    classifier = make_small_classifier().fit(DataFrameStub(SMALL_X, ["q4", "q6"]), SMALL_Y)
    assert classifier.score(DataFrameStub(SMALL_X, ["q4", "q6"]), SMALL_Y) == 1
    with pytest.raises(ValueError, match="same order"):
        classifier.predict(DataFrameStub(SMALL_X, ["q6", "q4"]))
    with pytest.raises(ValueError, match="unseen at fit time:\n- q8"):
        classifier.predict(DataFrameStub(SMALL_X, ["q4", "q8"]))
    assert not hasattr(classifier.fit(SMALL_X, SMALL_Y), "feature_names_in_")


@pytest.mark.parametrize(
    ("settings", "x", "y", "message"),
    [
        ({}, [[0], [np.nan]], [0, 1], r"X\[1, 0\] is nan"),
        ({}, np.ma.masked_equal([[0], [1]], 1), [0, 1], "masked"),
        ({}, [[0], [1, 2]], [0, 1], "same number of inputs"),
        ({}, [[0], [1e200]], [0, 1], "exceeds 1e"),
        ({}, [[0], [1]], ["a", None], r"y\[1\] is None"),
        ({}, [[0], [1]], ["a", np.nan], r"y\[1\] is nan"),
        ({}, [[0], [1]], [0, 1, 1], "X has 2 rows"),
        ({}, [[0], [1]], [[0.2, 0.8], [0, 1]], r"y\[0, 0\] is 0.2"),
        ({}, [[0], [1]], ["a", "a"], "only one class"),
        ({"activation": "softmax"}, [[0], [1]], [[0, 1], [1, 1]], r"y\[1\] has 2 labels"),
        ({"activation": "relu"}, [[0], [1]], [0, 1], "hidden nodes are sigmoid"),
        ({"hidden_nodes": (5, 0)}, [[0], [1]], [0, 1], "hidden_nodes"),
        ({"hidden_nodes": (9999, 9999)}, [[0], [1]], [0, 1], "exceeds the limit"),
        ({"iterations": 1.5}, [[0], [1]], [0, 1], "iterations"),
        ({"weight_decay": -1}, [[0], [1]], [0, 1], "weight_decay"),
        ({"comm": "world"}, [[0], [1]], [0, 1], "intracommunicator"),
    ],
)
def test_invalid_input_raises_and_preserves_previous_fit(settings, x, y, message):
    classifier = make_small_classifier().fit(SMALL_X, SMALL_Y)
    with pytest.raises(ValueError, match=message):
        classifier.set_params(**settings).fit(x, y)
    assert pickle.loads(pickle.dumps(classifier)).score(SMALL_X, SMALL_Y) == 1


def test_optional_libraries_are_imported_lazily():
    program = """
import inspect, pydoc, sys, nn_class
def print_loaded_modules():
    print(*sorted({"numpy", "mpi4py", "matplotlib", "sklearn"} & sys.modules.keys()))
print_loaded_modules()
try:
    nn_class.Classifier().predict([[0]])
except AttributeError as error:
    print(type(error).__name__)
inspect.signature(nn_class.Classifier)
pydoc.render_doc(nn_class.classifier)
nn_class.Classifier(iterations=1).fit([[0], [1]], ["a", "b"]).predict([[0]])
print_loaded_modules()
"""
    assert run_python(program).splitlines() == ["", "NotFittedError", "numpy"]


def test_mpi_ranks_produce_identical_weights_and_errors(tmp_path):
    program = """
import json, pickle, sys
import numpy as np
from mpi4py import MPI
from nn_class import Classifier

comm = MPI.COMM_WORLD.Dup()
rows = np.loadtxt(sys.argv[1], max_rows=3000)
x, y, is_rank_1 = rows[:, :14], rows[:, 14:].argmax(axis=1), comm.rank == 1
model = Classifier(4, iterations=1, comm=comm).__sklearn_clone__()
model.fit(np.asfortranarray(x) if is_rank_1 else x, y)
pickle.loads(pickle.dumps(model)).save(f"w{comm.rank}")
results = [model.comm is comm, model.set_params(random_state=None).fit(x, y).loss_]
perturbed = x.copy()
perturbed[-1, -1] += 1e-9 * is_rank_1
for arrays in [
    (perturbed, y), (x[is_rank_1:], y[is_rank_1:]), (x, y[::-1] if is_rank_1 else y),
    (x, y + is_rank_1), (x * np.nan if is_rank_1 else x, y), ([[{}]] if is_rank_1 else x, y),
]:
    try:
        model.fit(*arrays)
    except ValueError as error:
        results.append(error.message)
open(f"results{comm.rank}", "w").write(json.dumps(results))
"""
    run_python(program, EXAMPLE_TABLE, launcher=[*MPIRUN, "-n", "2"], cwd=tmp_path)
    Classifier(4, iterations=1).fit(X, Y).save(tmp_path / "serial")
    assert len({(tmp_path / name).read_bytes() for name in ("w0", "w1", "serial")}) == 1
    root_results, other_results = (
        json.loads((tmp_path / f"results{rank}").read_text()) for rank in (0, 1)
    )
    assert root_results == other_results
    assert root_results[0] is True
    expected_messages = [
        f"ranks 0 and 1 differ in {names}" for names in ("X", "X and y", "y", "classes")
    ]
    assert root_results[2:6] == expected_messages
    assert "X[0, 0] is nan" in root_results[6]
    assert "must be a matrix of real numbers" in root_results[7]
