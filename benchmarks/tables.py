"""Tables and input files for the benchmarks: the example data, and larger synthetic data sets."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.mixture import GaussianMixture

from benchmarks.timing import run_command
from nn_class.arrays import Floats
from nn_class.evaluation.metrics import find_misclassified_rows
from nn_class.formats.weights import read_weights

ROOT = Path(__file__).resolve().parent.parent
EXAMPLE_TABLE = ROOT / "examples" / "train.dat"
INPUT_COUNT = 14
SMALL_NETWORK = (INPUT_COUNT, 25, 25, 5)
MEDIUM_NETWORK = (24, 50, 50, 10)
LARGE_NETWORK = (100, 200, 200, 10)
NN_CLASS_COMMAND: list[str | Path] = [sys.executable, "-m", "nn_class"]


def load_example_test_rows() -> Floats:
    """Return the rows of all tables in testdata/, with 14 inputs and 5 one-hot labels each."""
    return np.vstack([np.loadtxt(path) for path in sorted(ROOT.glob("testdata/test_*.txt"))])


def sample_mixture_rows(row_count: int) -> Floats:
    """Return `row_count` shuffled rows, sampled from a Gaussian mixture for each example class."""
    example_rows = np.loadtxt(EXAMPLE_TABLE)
    inputs, labels = example_rows[:, :INPUT_COUNT], example_rows[:, INPUT_COUNT:]
    mean, std = inputs.mean(axis=0), inputs.std(axis=0)
    blocks = []
    for index, one_hot in enumerate(np.eye(labels.shape[1])):
        mixture = GaussianMixture(8, random_state=index)
        mixture.fit((inputs[labels[:, index] == 1] - mean) / std)
        samples = mixture.sample(-(-row_count // len(one_hot)))[0] * std + mean
        blocks.append(np.hstack([samples, np.tile(one_hot, (len(samples), 1))]))
    return np.random.default_rng(0).permutation(np.vstack(blocks))[:row_count]


def generate_synthetic_rows(row_count: int, input_count: int, class_count: int = 10) -> Floats:
    """Return a table of shape (row_count, input_count + class_count), with one-hot labels.

    The inputs are correlated projections of overlapping clusters in 12 latent dimensions.
    """
    rng = np.random.default_rng(input_count)
    cluster_indices = rng.integers(8 * class_count, size=row_count)
    latent_factors = (
        rng.normal(size=(row_count, 12))
        * rng.uniform(0.4, 1, (8 * class_count, 12))[cluster_indices]
    )
    latent_factors += rng.normal(size=(8 * class_count, 12))[cluster_indices]
    inputs = np.logaddexp(0, latent_factors @ rng.normal(0, 0.3, (12, input_count)))
    inputs += rng.normal(0, 0.03, inputs.shape)
    return np.hstack([inputs, np.eye(class_count)[cluster_indices % class_count]])


def write_table(
    path: Path, rows: Floats, number_format: str = "%e", input_count: int = INPUT_COUNT
) -> None:
    """Write `rows` to `path` in the C++ tool's layout.

    The first `input_count` columns use `number_format`, and the rest are integer labels.
    """
    row_format = f"{number_format}  " * input_count + "%d  " * (rows.shape[1] - input_count) + "\n"
    with open(path, "w") as file:
        for start in range(0, len(rows), 1000):
            chunk = rows[start : start + 1000]
            file.write(row_format * len(chunk) % tuple(chunk.ravel().tolist()))


class Dataset(NamedTuple):
    """The path of a training table, and test rows from the same distribution."""

    table_path: Path
    test_inputs: Floats
    test_labels: Floats

    def compute_test_error(self, weights_path: Path) -> float:
        """Return the fraction of test rows that the network in `weights_path` misclassifies."""
        outputs = read_weights(weights_path).predict_proba(self.test_inputs)
        return float(find_misclassified_rows(outputs, self.test_labels).mean())


def prepare_dataset(directory: Path, layer_sizes: tuple[int, ...], row_count: int) -> Dataset:
    """Return `row_count` training rows for a network of `layer_sizes`, cached in `directory`.

    `SMALL_NETWORK` with 20,000 rows selects the example table.
    """
    table_path = directory / f"{layer_sizes[0]}x{row_count}.dat"
    test_rows_path = table_path.with_suffix(".npy")
    if not test_rows_path.exists():
        if (layer_sizes, row_count) == (SMALL_NETWORK, 20_000):
            table_path.symlink_to(EXAMPLE_TABLE)
            np.save(test_rows_path, load_example_test_rows())
        else:
            total_row_count = row_count + 50_000
            rows = (
                sample_mixture_rows(total_row_count)
                if layer_sizes == SMALL_NETWORK
                else generate_synthetic_rows(total_row_count, layer_sizes[0])
            )
            write_table(table_path, rows[:row_count], input_count=layer_sizes[0])
            np.save(test_rows_path, rows[row_count:])
    return Dataset(table_path, *np.hsplit(np.load(test_rows_path), [layer_sizes[0]]))


def write_input_file(
    directory: Path,
    table_path: str | Path,
    iterations: int = 0,
    optimizer_max: int = 1,
    nthreads: int = 1,
    layer_sizes: tuple[int, ...] = SMALL_NETWORK,
    **extra_settings: object,
) -> str:
    """Write an input file that both nn-class and the C++ tool accept, and return its name.

    Args:
        directory: The directory for the file.
        table_path: The training or test table.
        iterations: The number of training iterations, or 0 for a test job.
        optimizer_max: The maximum number of optimiser steps per iteration.
        nthreads: The number of workers.
        layer_sizes: The node counts of the input, two hidden and output layers.
        **extra_settings: Further keywords, with underscores for spaces.
    """
    hidden_nodes = " ".join(map(str, layer_sizes[1:-1]))
    settings = {
        "hidden_layers": 2,
        "input": layer_sizes[0],
        "hidden_nodes": hidden_nodes,
        "output": layer_sizes[-1],
    }
    if iterations:
        settings |= {"run_option": 1, "iterations": iterations, "optimizer_max": optimizer_max}
    settings |= {
        "nthreads": nthreads,
        "train_input" if iterations else "test_input": table_path,
        **extra_settings,
    }
    lines = [f"{key.replace('_', ' '):<18}{value}" for key, value in settings.items()]
    (directory / "input.dat").write_text("\n".join(["-", "benchmark", "-", *lines, ""]))
    return "input.dat"


def train_example_network(directory: Path) -> None:
    """Train on the example table, and write weights_old.dat to `directory` for test jobs."""
    input_file = write_input_file(
        directory, EXAMPLE_TABLE, 250, 200, weights_output="weights_old.dat"
    )
    run_command([*NN_CLASS_COMMAND, input_file], cwd=directory)
