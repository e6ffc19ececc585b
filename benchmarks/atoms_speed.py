"""Speed of nn-class and OVITO's PTM: ``python -m benchmarks.atoms_speed``.

Requires the `ovito` package. The frames are supercells of examples/interface.dump.gz.
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms

from benchmarks import atoms_ovito
from benchmarks.timing import CommandResult, measure_min_times, print_table, run_command
from nn_class.atoms import classify, describe
from nn_class.formats.numbers import format_fixed, join_columns

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
# Supercell repeats, frame count, core counts, and the round counts for nn-class and for OVITO.
CASES = {
    "small": (1, 1, [1], 3, 3),
    "many": (1, 64, [1, 2], 2, 2),
    "medium": (4, 1, [1, 2], 3, 2),
    "million": ((8, 8, 10), 1, [1, 2], 4, 1),
    "ten-million": ((20, 20, 16), 1, [1], 1, 0),
}


def _write_dump(path: Path, atoms: Atoms, frame_count: int = 1) -> Path:
    """Write `atoms` to `path` `frame_count` times, shuffled, which is the worst case for caches."""
    order = np.random.default_rng(0).permutation(len(atoms))[:, None]
    bounds = "".join(f"0 {length}\n" for length in atoms.cell.lengths())
    id_and_type_columns = format_fixed(order + 1, 0), format_fixed(np.ones_like(order), 0)
    lines = join_columns(*id_and_type_columns, format_fixed(atoms.positions[order[:, 0]], 6))
    with path.open("wb") as file:
        for step in range(frame_count):
            file.write(f"ITEM: TIMESTEP\n{step}\nITEM: NUMBER OF ATOMS\n{len(atoms)}\n".encode())
            file.write(f"ITEM: BOX BOUNDS pp pp pp\n{bounds}ITEM: ATOMS id type x y z\n".encode())
            file.write(lines)
    return path


def _benchmark_in_memory(atoms: Atoms) -> None:
    data = atoms_ovito.make_data_collection(atoms)
    calls = {
        "OVITO's PTM": lambda: atoms_ovito.classify_with_ptm(data),
        "`classify`": lambda: classify(atoms, workers=1),
    }
    for name in ("local-order", "scale-free", "prl"):
        calls[f"`describe`, `{name}`"] = partial(describe, atoms, name, workers=1)
    times = measure_min_times(calls, round_count=3)
    ptm_seconds = times["OVITO's PTM"]
    print_table(
        [f"In memory, {len(atoms):,} atoms, one core", "µs per atom", "Speedup over PTM"],
        [
            [name, f"{seconds / len(atoms) * 1e6:.1f}", f"{ptm_seconds / seconds:.1f}"]
            for name, seconds in times.items()
        ],
    )


def _benchmark_commands(
    input_path: Path, core_counts: list[int], round_count: int, ovito_round_count: int
) -> list[list[object]]:
    """Return a table row for each of `core_counts`, with the minimum times of interleaved runs."""
    output_path = input_path.with_name("out.dump")
    nn_class_command = [sys.executable, "-m", "nn_class", "classify", input_path, "-o", output_path]
    ovito_command = [sys.executable, atoms_ovito.__file__, input_path, output_path]
    results_by_core_count: dict[int, tuple[list[CommandResult], list[CommandResult]]] = {
        core_count: ([], []) for core_count in core_counts
    }
    for round_index, core_count in product(range(round_count), core_counts):
        os.environ["OVITO_THREAD_COUNT"] = str(core_count)
        commands = (
            [nn_class_command, ovito_command]
            if round_index < ovito_round_count
            else [nn_class_command]
        )
        for command, results in zip(commands, results_by_core_count[core_count], strict=False):
            output_path.unlink(missing_ok=True)
            results.append(run_command(command, core_count))
    rows = []
    for core_count, (nn_class_results, ovito_results) in results_by_core_count.items():
        nn_class_result, comparison_cells = min(nn_class_results), ["", ""]
        if ovito_result := min(ovito_results, default=None):
            comparison_cells = [
                f"{ovito_result.seconds:.2f}",
                f"{ovito_result.seconds / nn_class_result.seconds:.1f}",
            ]
        rows.append(
            [
                core_count,
                f"{nn_class_result.seconds:.2f}",
                *comparison_cells,
                f"{nn_class_result.peak_megabytes:.0f}",
            ]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=["memory", *CASES], help="default: all")
    selected_cases = parser.parse_args().cases or ["memory", *CASES]
    interface = ase.io.read(EXAMPLES / "interface.dump.gz", format="lammps-dump-text")
    if "memory" in selected_cases:
        _benchmark_in_memory(interface.repeat(4))
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for repeats, frame_count, core_counts, *round_counts in (
            CASES[name] for name in CASES if name in selected_cases
        ):
            atoms = interface.repeat(repeats)
            input_path = _write_dump(Path(directory) / "in.dump", atoms, frame_count)
            size = f"{frame_count} x {len(atoms):,}"
            rows += [
                [size, *row] for row in _benchmark_commands(input_path, core_counts, *round_counts)
            ]
    header = ["Frames x atoms", "Cores", "nn-class, s", "OVITO, s", "Speedup over OVITO"]
    print_table([*header, "nn-class, MB"], rows)


if __name__ == "__main__":
    main()
