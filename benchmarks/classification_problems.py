"""Classification problems for evaluating the default training settings.

The defaults were tuned on `TUNING_PROBLEMS` only. Never tune on `HELD_OUT_PROBLEMS`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits, make_classification

from benchmarks.tables import EXAMPLE_TABLE, INPUT_COUNT, load_example_test_rows
from nn_class.arrays import Floats, Labels

TEST_ROW_COUNT = 10_000


class Problem(NamedTuple):
    """Training and test data.

    Inputs have shape (row_count, input_count). Labels are class indices of shape (row_count,), or
    binary indicators of shape (row_count, output_count).
    """

    inputs: Floats
    labels: Labels
    test_inputs: Floats
    test_labels: Labels


def _split_train_test(inputs: Floats, labels: Labels, row_count: int) -> Problem:
    order = np.random.default_rng(0).permutation(len(inputs))
    return Problem(
        *(array[indices] for indices in np.split(order, [row_count]) for array in (inputs, labels))
    )


def _make_rng(seed: int) -> np.random.Generator:
    return np.random.default_rng(seed)


def _compute_teacher_logits(
    inputs: Floats, output_count: int, seed: int, hidden_node_count: int = 12
) -> Floats:
    """Return the logits of a random network for `inputs`, of shape (len(inputs), output_count)."""
    rng, input_count = _make_rng(seed), inputs.shape[1]
    hidden_activations = np.tanh(
        inputs @ rng.normal(size=(input_count, hidden_node_count)) * 1.5 / input_count**0.5
    )
    return hidden_activations @ rng.normal(size=(hidden_node_count, output_count))


def _load_molybdenum(row_count: int) -> Problem:
    tables = np.loadtxt(EXAMPLE_TABLE, max_rows=row_count), load_example_test_rows()
    return Problem(
        *(
            array
            for table in tables
            for array in (table[:, :INPUT_COUNT], table[:, INPUT_COUNT:].argmax(axis=1))
        )
    )


def _make_duplicate_rows() -> Problem:
    inputs, labels, *test_data = _load_molybdenum(1000)
    return Problem(np.tile(inputs, (3, 1)), np.tile(labels, 3), *test_data)


def _make_outlier_rows() -> Problem:
    problem = _load_molybdenum(8000)
    problem.inputs[[17, 3000, 7000]] *= np.array([[1e6], [-1e3], [1e30]])
    return problem


def _make_checkerboard(row_count: int, squares_per_side: int) -> Problem:
    points = _make_rng(1).uniform(0, 1, (row_count + TEST_ROW_COUNT, 2))
    return _split_train_test(
        points, (points * squares_per_side).astype(int).sum(axis=1) % 2, row_count
    )


def _make_small_difference(row_count: int) -> Problem:
    common_mode, signal, noise = _make_rng(2).normal(size=(3, row_count + TEST_ROW_COUNT))
    inputs = np.column_stack([common_mode, common_mode + 0.001 * (np.sign(signal) + 0.3 * noise)])
    return _split_train_test(inputs, (signal > 0).astype(int), row_count)


def _make_noisy_labels(row_count: int) -> Problem:
    dataset = make_classification(
        row_count + TEST_ROW_COUNT, n_informative=6, n_classes=3, flip_y=0.2, random_state=1
    )
    return _split_train_test(*dataset, row_count)


def _make_near_duplicates() -> Problem:
    inputs, labels, *test_data = _make_noisy_labels(600)
    duplicates = np.repeat(inputs, 20, axis=0)
    return Problem(
        duplicates + _make_rng(3).normal(0, 0.1, duplicates.shape),
        np.repeat(labels, 20),
        *test_data,
    )


def _make_noise_inputs() -> Problem:
    dataset = make_classification(
        1500 + TEST_ROW_COUNT, 200, n_informative=15, n_classes=3, random_state=4
    )
    return _split_train_test(*dataset, 1500)


def _make_multilabel() -> Problem:
    inputs = _make_rng(5).normal(size=(5000 + TEST_ROW_COUNT, 10))
    logits = 4 * _compute_teacher_logits(inputs, 4, 5) + _make_rng(6).logistic(
        size=(len(inputs), 4)
    )
    return _split_train_test(inputs, (logits > 0).astype(int), 5000)


def _make_low_variance_input() -> Problem:
    inputs = _make_rng(7).normal(size=(2000 + TEST_ROW_COUNT, 4))
    problem = _split_train_test(
        inputs, (inputs[:, 0] > inputs[:, 1] * inputs[:, 2]).astype(int), 2000
    )
    problem.inputs[:, 3], problem.test_inputs[:, 3] = 0, 1e-6
    problem.inputs[5, 3] = 1e-9
    return problem


def _make_spirals() -> Problem:
    rng, row_count = _make_rng(8), 2000 + TEST_ROW_COUNT
    radius, arm = np.sqrt(rng.uniform(0.01, 1, row_count)), rng.integers(3, size=row_count)
    points = radius * np.exp(2j * np.pi * (2 * radius + arm / 3))
    noise = rng.normal(0, 0.025, (row_count, 2))
    return _split_train_test(np.column_stack([points.real, points.imag]) + noise, arm, 2000)


def _make_sorted_imbalanced() -> Problem:
    class_fractions = [0.8, 0.15, 0.03, 0.015, 0.005]
    dataset = make_classification(
        30_000 + TEST_ROW_COUNT,
        16,
        n_informative=8,
        n_classes=5,
        weights=class_fractions,
        random_state=9,
    )
    inputs, labels, *test_data = _split_train_test(*dataset, 30_000)
    order = np.argsort(labels, kind="stable")
    return Problem(inputs[order], labels[order], *test_data)


def _make_correlated_frames() -> Problem:
    """Return 400 atoms with fixed labels, whose descriptors drift over 30 frames."""
    rng = _make_rng(10)
    initial_inputs = rng.normal(size=(400 + TEST_ROW_COUNT, 12))
    labels = (
        _compute_teacher_logits(initial_inputs, 3, 10)
        + 1.5 * rng.gumbel(size=(len(initial_inputs), 3))
    ).argmax(axis=1)
    frames = initial_inputs[:400] + rng.normal(0, 0.04, (30, 400, 12)).cumsum(axis=0)
    return Problem(
        frames.reshape(-1, 12), np.tile(labels[:400], 30), initial_inputs[400:], labels[400:]
    )


def _make_nested_shells() -> Problem:
    points = _make_rng(11).uniform(-1, 1, (200_000 + TEST_ROW_COUNT, 3))
    return _split_train_test(points, (5 * np.linalg.norm(points, axis=1)).astype(int) % 2, 200_000)


def _make_skewed_inputs() -> Problem:
    """Return correlated, heavy-tailed columns whose scales differ by orders of magnitude."""
    rng = _make_rng(12)
    latent_factors = rng.normal(size=(6000 + TEST_ROW_COUNT, 6))
    log_inputs = latent_factors @ rng.normal(0, 0.4, (6, 40)) + rng.normal(
        0, 0.1, (len(latent_factors), 40)
    )
    inputs = np.exp(log_inputs) * 10.0 ** rng.integers(-3, 4, 40)
    return _split_train_test(
        inputs, _compute_teacher_logits(latent_factors, 4, 12).argmax(axis=1), 6000
    )


def _make_checkerboard_with_separable_class() -> Problem:
    points = _make_rng(13).uniform(0, 1, (12_000 + TEST_ROW_COUNT, 3))
    checkerboard_labels = (points[:, :2] * 6).astype(int).sum(axis=1) % 2
    return _split_train_test(points, np.where(points[:, 2] > 0.5, 2, checkerboard_labels), 12_000)


def _make_difference_interaction() -> Problem:
    signal, *columns = _make_rng(14).normal(size=(13, 2000 + TEST_ROW_COUNT))
    columns[1] = columns[0] + 0.001 * (np.sign(signal) + 0.3 * columns[1])
    return _split_train_test(np.column_stack(columns), (signal * columns[2] > 0).astype(int), 2000)


def _make_boolean_rules() -> Problem:
    inputs = _make_rng(15).integers(2, size=(4000 + TEST_ROW_COUNT, 16))
    labels = 2 * (inputs[:, :4].sum(axis=1) % 2) + (inputs[:, 4:11].sum(axis=1) > 3)
    is_flipped = _make_rng(16).uniform(size=len(labels)) < 0.05
    return _split_train_test(inputs.astype(float), labels ^ is_flipped, 4000)


def _make_corrupted_multilabel() -> Problem:
    rng = _make_rng(17)
    inputs = rng.normal(size=(10_000 + TEST_ROW_COUNT, 9))
    logits = 5 * _compute_teacher_logits(inputs[:, :8], 3, 17) - [0, 10, 20]
    labels = (logits + rng.logistic(size=logits.shape) > 0).astype(int)
    problem = _split_train_test(inputs + 1000 * np.arange(9), labels, 10_000)
    problem.inputs[:, 8] = 3 + rng.normal(0, 1e-8, 10_000)
    problem.test_inputs[:, 8] = 3.0001
    problem.inputs[rng.integers(10_000, size=8), rng.integers(8, size=8)] = -999_999
    return problem


def _load_swapped_molybdenum() -> Problem:
    inputs, labels, test_inputs, test_labels = _load_molybdenum(TEST_ROW_COUNT)
    return Problem(test_inputs, test_labels, inputs, labels)


TUNING_PROBLEMS: dict[str, Callable[[], Problem]] = {
    "Molybdenum": lambda: _load_molybdenum(20_000),
    "Molybdenum, few rows": lambda: _load_molybdenum(150),
    "Molybdenum, each row three times": _make_duplicate_rows,
    "Molybdenum, three outlier rows": _make_outlier_rows,
    "A 6 x 6 checkerboard": lambda: _make_checkerboard(12_000, 6),
    "A small difference of two columns": lambda: _make_small_difference(12_000),
    "A fifth of the labels random": lambda: _make_noisy_labels(3000),
    "20 near duplicates of each row": _make_near_duplicates,
    "200 inputs, most of them noise": _make_noise_inputs,
    "Several labels in a row": _make_multilabel,
    "A nearly constant column": _make_low_variance_input,
    "Handwritten digits": lambda: _split_train_test(*load_digits(return_X_y=True), 1000),
    "Breast cancer": lambda: _split_train_test(*load_breast_cancer(return_X_y=True), 250),
    "A checkerboard and a separable class": _make_checkerboard_with_separable_class,
    "A small difference times a column": _make_difference_interaction,
}
HELD_OUT_PROBLEMS: dict[str, Callable[[], Problem]] = {
    "Three spirals": _make_spirals,
    "Rare classes, sorted": _make_sorted_imbalanced,
    "Consecutive frames": _make_correlated_frames,
    "Nested shells": _make_nested_shells,
    "Skewed, correlated columns": _make_skewed_inputs,
    "Rules on 16 bits": _make_boolean_rules,
    "Rare labels, outliers, a constant column": _make_corrupted_multilabel,
    "Molybdenum's test files, sorted": _load_swapped_molybdenum,
}
