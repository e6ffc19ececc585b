"""Test error of the defaults, fixed weight decays and scikit-learn.

Run ``python -m benchmarks.accuracy``. Both baselines are tuned on the test set, which favours them.
"""

import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from typing import Any

import numpy as np
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks.classification_problems import HELD_OUT_PROBLEMS, TUNING_PROBLEMS, Problem
from benchmarks.timing import print_table
from nn_class import Classifier

WEIGHT_DECAYS = (0.01, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
FIXED_ITERATIONS = 40
MAX_LBFGS_ROW_COUNT = 30_000  # scikit-learn's L-BFGS is too slow on larger tables


def _measure_test_error(model: Any, problem: Problem) -> float:
    model.fit(problem.inputs, problem.labels)
    return 1 - model.score(problem.test_inputs, problem.test_labels)


def _generate_sklearn_models(row_count: int) -> Iterator[Any]:
    batch_size = min(max(row_count // 50, 32), 1024)
    for activation, decay in product(("tanh", "relu"), (0.1, 1, 10, 100)):
        model = MLPClassifier((25, 25), activation, random_state=0)
        if row_count > MAX_LBFGS_ROW_COUNT or (activation == "relu" and decay < 1):
            model.set_params(
                batch_size=batch_size, learning_rate_init=0.01, alpha=decay * batch_size / row_count
            )
            model.set_params(max_iter=min(200, 6_000_000 // row_count))
        else:
            model.set_params(solver="lbfgs", alpha=decay, max_iter=400)
        yield make_pipeline(StandardScaler(), FunctionTransformer(np.float32), model)


def _evaluate_problem(name: str) -> list[str]:
    problem, classifier = (TUNING_PROBLEMS | HELD_OUT_PROBLEMS)[name](), Classifier()
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # outlier and convergence warnings
        default_error = _measure_test_error(classifier, problem)
        fixed_decay_error, best_decay = min(
            (
                _measure_test_error(
                    Classifier(weight_decay=decay, iterations=FIXED_ITERATIONS), problem
                ),
                decay,
            )
            for decay in WEIGHT_DECAYS
        )
        sklearn_error = min(
            _measure_test_error(model, problem)
            for model in _generate_sklearn_models(len(problem.inputs))
        )
    return [
        f"{name} *" if name in HELD_OUT_PROBLEMS else name,
        f"{len(problem.inputs):,}",
        f"{default_error:.1%} ({classifier.weight_decay_:g})",
        f"{classifier.estimated_error_:.1%}",
        f"{fixed_decay_error:.1%} ({best_decay:g})",
        f"{sklearn_error:.1%}",
    ]


def main() -> None:
    with ProcessPoolExecutor(os.process_cpu_count()) as pool:
        table = list(pool.map(_evaluate_problem, TUNING_PROBLEMS | HELD_OUT_PROBLEMS))
    print("Test error, with the weight decay in parentheses. * marks held-out problems.\n")
    header = [
        "Data",
        "Rows",
        "Defaults",
        "Estimated error",
        "Best fixed decay",
        "Best scikit-learn",
    ]
    print_table(header, table)


if __name__ == "__main__":
    main()
