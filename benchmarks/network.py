"""Training and prediction speed against baselines: ``python -m benchmarks.network [NAME ...]``."""

import argparse
import os
import tempfile
from pathlib import Path

lazy from benchmarks import (
    network_commands,
    network_gradient,
    network_scaling,
    network_time_to_error,
)

BENCHMARK_NAMES = ("defaults", "time-to-error", "gradient", "testing", "scaling", "memory")
AVX2_ENVIRONMENT = {
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",  # as NumPy 2.4 names them
    "OPENBLAS_CORETYPE": "Haswell",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", choices=BENCHMARK_NAMES, help="default: all")
    parser.add_argument("--avx2", action="store_true", help="restrict all libraries to AVX2")
    parser.add_argument("--cpp", type=Path, help="the C++ tool's executable")
    parser.add_argument(
        "--rounds", type=int, default=2, help="repetitions; the minimum is reported"
    )
    parser.add_argument("--cache-directory", type=Path, help="cache for tables and step counts")
    arguments = parser.parse_args()
    # Unset variables that slow programs down. This must precede the lazy import of NumPy.
    for variable in (*AVX2_ENVIRONMENT, "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(variable, None)
    os.environ.update(AVX2_ENVIRONMENT if arguments.avx2 else {})
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent.parent)

    cpp_path, round_count = arguments.cpp and arguments.cpp.resolve(), arguments.rounds
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (arguments.cache_directory or Path(temporary_directory)).resolve()
        directory.mkdir(exist_ok=True)
        benchmarks = {
            "defaults": lambda: network_commands.benchmark_defaults(directory, round_count),
            "time-to-error": lambda: network_time_to_error.benchmark_time_to_error(
                directory, round_count, cpp_path
            ),
            "gradient": lambda: network_gradient.benchmark_gradients(round_count),
            "testing": lambda: network_commands.benchmark_test_jobs(
                directory, round_count, cpp_path
            ),
            "scaling": lambda: network_scaling.benchmark_core_scaling(directory, round_count),
            "memory": lambda: network_scaling.benchmark_row_scaling(directory),
        }
        for name in arguments.benchmarks or BENCHMARK_NAMES:
            benchmarks[name]()


if __name__ == "__main__":
    main()
