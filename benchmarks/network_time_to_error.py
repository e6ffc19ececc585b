"""Wall time of complete commands on one core, to train to a target test error.

A search first finds the minimum step count for each library. Its results are cached.
"""

import json
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.network_implementations import TrainingConfig, compute_saved_logits, fit_baseline
from benchmarks.tables import (
    LARGE_NETWORK,
    MEDIUM_NETWORK,
    NN_CLASS_COMMAND,
    SMALL_NETWORK,
    Dataset,
    prepare_dataset,
    write_input_file,
)
from benchmarks.timing import measure_min_times, print_table, run_command
from nn_class.activations import Activation
from nn_class.errors import UserError
from nn_class.evaluation.metrics import find_misclassified_rows

TARGET_ERROR_FACTOR = 1.07  # relative to the test error of a full run with default settings
CPP_TIMEOUT_FACTOR = 500  # relative to the time of nn-class on the example
SEARCH_TIMEOUT_SECONDS = 40
STEP_COUNT_RATIO = 2**0.25  # between consecutive step counts in the search
# The library, and the hyperparameters that differ from those of JAX.
ADDITIONAL_BASELINES = {
    "PyTorch, Adam": ("torch", {"batch_size": 1024}),
    "scikit-learn, Adam": ("sklearn", {"batch_size": 1024, "learning_rate": 0.01}),
    "scikit-learn, L-BFGS": ("sklearn", {"batch_size": 0}),
}


class BenchmarkCase(NamedTuple):
    """A network and table size, with hyperparameters.

    All libraries use `weight_decay`. `batch_size` and `learning_rate` are from a scan with Adam.
    """

    layer_sizes: tuple[int, ...]
    row_count: int
    is_softmax: bool
    batch_size: int
    learning_rate: float
    weight_decay: float
    initial_adam_step_count: int  # starting points of the searches
    initial_nn_class_step_count: int

    @property
    def name(self) -> str:
        return f"{'-'.join(map(str, self.layer_sizes))}{'' if self.is_softmax else ', sigmoid'}"


CASES = [
    BenchmarkCase(SMALL_NETWORK, 20_000, True, 256, 0.03, 17, 1800, 15),
    BenchmarkCase(SMALL_NETWORK, 250_000, True, 256, 0.02, 9.6, 20_000, 12),
    BenchmarkCase(SMALL_NETWORK, 2_000_000, True, 256, 0.02, 9.6, 19_000, 4),
    BenchmarkCase(SMALL_NETWORK, 250_000, False, 256, 0.02, 9.6, 17_000, 20),
    BenchmarkCase(MEDIUM_NETWORK, 250_000, True, 512, 0.02, 17, 67_000, 50),
    BenchmarkCase(LARGE_NETWORK, 100_000, True, 512, 0.02, 30, 700, 15),
]


def benchmark_time_to_error(directory: Path, round_count: int, cpp_path: Path | None) -> None:
    """Time all `CASES` in `directory` for `round_count` rounds. `cpp_path` adds the C++ tool."""
    table = []
    for case in CASES:
        dataset = prepare_dataset(directory, case.layer_sizes, case.row_count)
        calibration = _calibrate_step_counts(directory, case, dataset)
        input_file = _write_training_input(
            directory, case, dataset, calibration["steps"], case.weight_decay
        )
        commands = {"nn-class": [*NN_CLASS_COMMAND, input_file]}
        fit_command = [sys.executable, "-m", "benchmarks.network_implementations", "fit"]
        for name, (library, config) in calibration["baselines"].items():
            arguments = [library, dataset.table_path, "baseline.npz", json.dumps(config)]
            commands[name] = [*fit_command, *arguments]
        calls = {
            name: partial(run_command, command, cwd=directory) for name, command in commands.items()
        }
        times = measure_min_times(calls, round_count if calibration["seconds"] < 10 else 1)
        assert dataset.compute_test_error(directory / "weights.dat") <= calibration["target"]
        nn_class_seconds = times.pop("nn-class")
        baseline_cells = ["none"] * 3
        if times:
            name, seconds = min(times.items(), key=lambda item: item[1])
            baseline_cells = [name, f"{seconds:.2f} s", f"{seconds / nn_class_seconds:.1f}x"]
        table.append(
            [
                case.name,
                f"{case.row_count:,}",
                f"{calibration['target']:.2%}",
                f"{nn_class_seconds:.2f} s",
                *baseline_cells,
            ]
        )
        if cpp_path and case is CASES[0]:
            _benchmark_cpp_tool(
                cpp_path, directory, dataset, calibration["target"], nn_class_seconds
            )
    print("Time to the target test error, complete command, one core\n")
    print_table(
        ["Network", "Rows", "Target", "nn-class", "Fastest baseline", "Time", "Speedup"], table
    )


def _calibrate_step_counts(
    directory: Path, case: BenchmarkCase, dataset: Dataset
) -> dict[str, Any]:
    """Return the target error of `case`, and the step count with which each library reaches it."""
    cache_path = directory / f"{case.name} {case.row_count}.json"
    calibration = json.loads(cache_path.read_text()) if cache_path.exists() else {}

    def measure_nn_class_error(step_count: int, weight_decay: float | str) -> float:
        input_file = _write_training_input(
            directory, case, dataset, step_count, weight_decay, nthreads=2
        )
        run_command([*NN_CLASS_COMMAND, input_file], 2, directory)
        return dataset.compute_test_error(directory / "weights.dat")

    if "target" not in calibration:
        calibration["target"] = TARGET_ERROR_FACTOR * measure_nn_class_error(50_000, "auto")
    if "baselines" not in calibration:
        calibration["baselines"], calibration["seconds"] = _calibrate_baselines(
            directory, case, dataset, calibration
        )
        cache_path.write_text(json.dumps(calibration))
    # Repeat this search every time, because rounding differs between processors.
    measure_error = partial(measure_nn_class_error, weight_decay=case.weight_decay)
    calibration["steps"] = _find_min_step_count(
        measure_error,
        calibration["target"],
        calibration.get("steps", case.initial_nn_class_step_count),
    )
    cache_path.write_text(json.dumps(calibration))
    return calibration


def _calibrate_baselines(
    directory: Path, case: BenchmarkCase, dataset: Dataset, calibration: dict[str, Any]
) -> tuple[dict[str, Any], float]:
    """Return the configurations of JAX and of baselines that are no slower, and JAX's seconds."""
    rows, seconds_by_step_count = np.loadtxt(dataset.table_path, "f4"), {}

    def measure_error(library: str, config: TrainingConfig, step_count: int) -> float:
        start_time = time.perf_counter()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            fit_baseline(
                library, rows, directory / "baseline.npz", config._replace(step_count=step_count)
            )
        seconds_by_step_count[step_count] = time.perf_counter() - start_time
        logits = compute_saved_logits(directory / "baseline.npz", dataset.test_inputs)
        outputs = Activation(case.is_softmax).compute_probabilities(logits)
        return float(find_misclassified_rows(outputs, dataset.test_labels).mean())

    config = TrainingConfig(
        case.layer_sizes, case.is_softmax, case.weight_decay, case.batch_size, case.learning_rate, 0
    )
    step_count = _find_min_step_count(
        partial(measure_error, "jax", config), calibration["target"], case.initial_adam_step_count
    )
    # The additional second accounts for JAX's import time.
    time_budget = (
        seconds_by_step_count[step_count] + 1 if step_count else SEARCH_TIMEOUT_SECONDS / 4
    )
    baselines = {"JAX, Adam": ("jax", config._replace(step_count=step_count))} if step_count else {}
    for name, (library, overrides) in ADDITIONAL_BASELINES.items():
        baseline_config = config._replace(**overrides)
        measure_baseline_error = partial(measure_error, library, baseline_config)
        trial_step_count = (
            max(case.row_count // baseline_config.batch_size, 100)
            if baseline_config.batch_size
            else 1 + 400_000 // case.row_count
        )
        measure_baseline_error(1)  # warm-up, which imports the library
        measure_baseline_error(trial_step_count)
        max_step_count = int(
            trial_step_count * time_budget / seconds_by_step_count[trial_step_count]
        )
        if max_step_count > 20 and measure_baseline_error(max_step_count) <= calibration["target"]:
            step_count = _find_min_step_count(
                measure_baseline_error, calibration["target"], max_step_count
            )
            baselines[name] = (library, baseline_config._replace(step_count=step_count))
    return baselines, time_budget


def _write_training_input(
    directory: Path,
    case: BenchmarkCase,
    dataset: Dataset,
    step_count: int,
    weight_decay: object,
    nthreads: int = 1,
) -> str:
    extra_settings = {"activation": int(case.is_softmax), "weight_decay": weight_decay}
    return write_input_file(
        directory, dataset.table_path, 1, step_count, nthreads, case.layer_sizes, **extra_settings
    )


def _find_min_step_count(
    measure_error: Callable[[int], float], target_error: float, initial_step_count: int
) -> int | None:
    """Return the minimum step count that reaches `target_error`, or None after a timeout.

    The search increases `initial_step_count` in large ratios, then decreases it in small ones.
    """
    step_count, failed_step_count = initial_step_count, 0
    while True:
        start_time = time.perf_counter()
        if measure_error(step_count) <= target_error:
            break
        if time.perf_counter() - start_time > SEARCH_TIMEOUT_SECONDS / 2:
            return None
        failed_step_count = step_count
        step_count = max(step_count + 1, round(step_count * STEP_COUNT_RATIO**3))
    while True:
        next_step_count = min(step_count - 1, round(step_count / STEP_COUNT_RATIO))
        if next_step_count <= failed_step_count or measure_error(next_step_count) > target_error:
            return step_count
        step_count = next_step_count


def _benchmark_cpp_tool(
    cpp_path: Path, directory: Path, dataset: Dataset, target_error: float, nn_class_seconds: float
) -> None:
    """Run the C++ tool until its weights reach `target_error` or it times out."""
    (directory / "weights.dat").unlink()
    input_file = write_input_file(directory, dataset.table_path.name, 10**6, 10)
    command = ["taskset", "-c", "0", cpp_path, input_file]
    timeout = CPP_TIMEOUT_FACTOR * nn_class_seconds
    start_time, error = time.perf_counter(), 1.0
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process:
        while error > target_error and time.perf_counter() - start_time < timeout:
            time.sleep(2)
            try:
                error = min(error, dataset.compute_test_error(directory / "weights.dat"))
            except UserError:  # the weights file is missing or partially written
                continue
        process.kill()
    seconds = time.perf_counter() - start_time
    ratio = seconds / nn_class_seconds
    print(f"C++ tool: {error:.2%} test error after {seconds:.0f} s ({ratio:.0f}x)\n")
