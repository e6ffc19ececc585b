"""Compare `Classifier` with `MLPClassifier`: ``python -m benchmarks.classifier [NAME ...]``."""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks.tables import EXAMPLE_TABLE, load_example_test_rows
from benchmarks.timing import measure_min_times, print_table
from nn_class import Classifier
from nn_class.arrays import Floats, Integers

HIDDEN_NODES = (25, 25)
NN_CLASS_KEY = "nn-class"


def _make_molybdenum_data(row_count: int) -> tuple[Floats, Integers]:
    """Return `row_count` standardised example rows with 5% noise, and their class indices."""
    table = np.loadtxt(EXAMPLE_TABLE)
    rows = table[np.arange(row_count) % len(table)]
    inputs = StandardScaler().fit_transform(rows[:, :14])
    inputs += np.random.default_rng(0).normal(0, 0.05, inputs.shape)
    return inputs, rows[:, 14:].argmax(axis=1)


def _make_sklearn_model(activation: str, step_count: int) -> Any:
    return MLPClassifier(
        HIDDEN_NODES,
        activation=activation,
        solver="lbfgs",
        max_iter=step_count,
        tol=0,
        random_state=0,
    )


def _benchmark_fit() -> None:
    """Time both classifiers on one core, with default settings except for the hidden nodes."""
    table, test_table = np.loadtxt(EXAMPLE_TABLE), load_example_test_rows()
    results = []
    for model in (
        Classifier(HIDDEN_NODES),
        make_pipeline(StandardScaler(), MLPClassifier(HIDDEN_NODES)),
    ):
        fit = partial(model.fit, table[:, :14], table[:, 14:].argmax(axis=1))
        with threadpool_limits(1):
            seconds = measure_min_times({"fit": fit}, 2)["fit"]
        test_error = 1 - model.score(test_table[:, :14], test_table[:, 14:].argmax(axis=1))
        results.append(f"{seconds:.2f} s, {test_error:.1%} test error")
    print_table(["`fit`", "`Classifier`", "`MLPClassifier`"], [["The example", *results]])


def _benchmark_prediction() -> None:
    inputs, labels = _make_molybdenum_data(1_000_000)
    results = []
    for row_count, dtype in product((1, 1000, len(inputs)), (np.float64, np.float32)):
        x = inputs.astype(dtype)
        models = {name: _make_sklearn_model(name, 50) for name in ("relu", "logistic")}
        models[NN_CLASS_KEY] = Classifier(HIDDEN_NODES, iterations=2)
        calls = {
            name: partial(model.fit(x[:5000], labels[:5000]).predict_proba, x[:row_count])
            for name, model in models.items()
        }
        seconds = measure_min_times(calls, 5 if row_count > 1000 else 1000)
        scale, unit = (1e3, "ms") if row_count > 1000 else (1e6, "µs")
        results.append([f"{row_count:,}", x.dtype, *_format_comparison(seconds, scale, unit)])
    print_table(
        ["Rows", "X", "`predict_proba`", "Fastest baseline", "Activation", "Speedup"], results
    )


def _format_comparison(seconds: dict[str, float], scale: float, unit: str) -> list[str]:
    nn_class_seconds = seconds.pop(NN_CLASS_KEY)
    fastest_baseline = min(seconds, key=seconds.__getitem__)
    times = [
        f"{value * scale:.3g} {unit}" for value in (nn_class_seconds, seconds[fastest_baseline])
    ]
    return [*times, fastest_baseline, f"{seconds[fastest_baseline] / nn_class_seconds:.1f}"]


def _benchmark_accuracy() -> None:
    results = []
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    for name, load in {
        "wine": load_wine,
        "cancer": load_breast_cancer,
        "digits": load_digits,
    }.items():
        models = [Classifier()] + [
            make_pipeline(StandardScaler(), MLPClassifier(solver=solver, random_state=0))
            for solver in ("adam", "lbfgs")
        ]
        scores = (cross_val_score(model, *load(return_X_y=True), cv=folds) for model in models)
        results.append([name, *(f"{score.mean():.1%}" for score in scores)])
    print_table(["Data", "`Classifier()`", "`MLPClassifier()`", 'with `solver="lbfgs"`'], results)


BENCHMARKS: dict[str, Callable[[], None]] = {
    "accuracy": _benchmark_accuracy,
    "fit": _benchmark_fit,
    "predict": _benchmark_prediction,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", choices=BENCHMARKS, help="default: all")
    names = parser.parse_args().benchmarks or list(BENCHMARKS)
    warnings.simplefilter("ignore", ConvergenceWarning)
    for name in names:
        BENCHMARKS[name]()


if __name__ == "__main__":
    main()
