"""Time of one full-batch loss and gradient in nn-class, JAX, PyTorch and scikit-learn."""

import json
import sys

import numpy as np

from benchmarks.tables import LARGE_NETWORK, MEDIUM_NETWORK, SMALL_NETWORK
from benchmarks.timing import print_table, run_command

IMPLEMENTATIONS = {
    "nn_class": "nn-class",
    "jax": "JAX",
    "torch": "PyTorch",
    "sklearn": "scikit-learn",
    "sgemm": "sgemm limit",
}
ROW_COUNT = 50_000
CASES = [
    (layer_sizes, True, ROW_COUNT) for layer_sizes in (SMALL_NETWORK, MEDIUM_NETWORK, LARGE_NETWORK)
]


def benchmark_gradients(round_count: int) -> None:
    """Print the minimum time of each of `IMPLEMENTATIONS` over `round_count` rounds."""

    def measure_times(library: str) -> list[float]:
        command = [sys.executable, "-m", "benchmarks.network_implementations", "gradients", library]
        return list(map(float, run_command([*command, json.dumps(CASES)]).output.split()))

    min_times = np.min(
        [[measure_times(library) for library in IMPLEMENTATIONS] for _ in range(round_count)],
        axis=0,
    )
    table = [
        [
            "-".join(map(str, layer_sizes)),
            *(f"{seconds / ROW_COUNT * 1e9:,.0f}" for seconds in times),
            f"{times[1:-1].min() / times[0]:.1f}x",
        ]
        for (layer_sizes, _, _), times in zip(CASES, min_times.T, strict=True)
    ]
    print_table(["Gradient, ns per row", *IMPLEMENTATIONS.values(), "Speedup"], table)
