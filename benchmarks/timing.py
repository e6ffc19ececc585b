"""Timing of commands and functions, and output of the results as Markdown tables."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class CommandResult(NamedTuple):
    """The wall time, peak memory and standard output of a command. Results sort by wall time."""

    seconds: float
    peak_megabytes: float  # resident set size of the largest process
    output: str


def run_command(
    command: Sequence[str | Path], core_count: int = 1, cwd: Path | None = None
) -> CommandResult:
    """Run `command` in `cwd`, pinned to `core_count` cores and limited to that many threads.

    Raises:
        RuntimeError: The command exited with a nonzero status.
    """
    core_ids = sorted(os.sched_getaffinity(0))[-core_count:]
    with tempfile.NamedTemporaryFile("r") as memory_file:
        # Use GNU time, because a direct child would inherit the peak memory of this process.
        timed_command = ["/usr/bin/time", "-f", "%M", "-o", memory_file.name, *command]
        start_time = time.perf_counter()
        process = subprocess.run(
            ["taskset", "-c", ",".join(map(str, core_ids)), *timed_command],
            cwd=cwd,
            env=os.environ | dict.fromkeys(_THREAD_VARIABLES, str(core_count)),
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - start_time
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{process.stderr}")
        return CommandResult(seconds, int(memory_file.read()) / 1024, process.stdout)


def measure_min_times[Key](
    calls: Mapping[Key, Callable[[], object]],
    round_count: int = 5,
    setup: Callable[[], object] = lambda: None,
) -> dict[Key, float]:
    """Return the minimum wall time in seconds of each of `calls` over `round_count` rounds.

    The calls are interleaved, so that background load affects all of them equally. `setup` runs
    before each call and is not timed.
    """
    min_times = dict.fromkeys(calls, float("inf"))
    for _ in range(round_count):
        for key, call in calls.items():
            setup()
            start_time = time.perf_counter()
            call()
            min_times[key] = min(min_times[key], time.perf_counter() - start_time)
    return min_times


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `header` and `rows` as a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
