"""Regenerate examples/train.dat and testdata/: ``python -m datasets.molybdenum``."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from datasets.crystals import build_crystal
from datasets.dynamics import Run, Stage, simulate_runs
from datasets.labels import A15, BCC, OTHER
from datasets.samples import generate_labelled_snapshots
from datasets.training_runs import MO_A15, MO_BCC, MO_FCC, MO_HCP, make_interface_run
from nn_class.atoms import describe
from nn_class.formats.atomic import replace_file

_SOLID_TEMPERATURES = (300, 600, 1000, 1500, 2000, 2500, 3000)
_LIQUID_TEMPERATURES = (3000, 3500, 4000, 4500, 5000)
_INTERFACE_TEMPERATURES = (300, 600, 1000, 1500)
_SOLID_REPEATS = {MO_BCC: (7, 7, 7), MO_FCC: (5, 6, 6), MO_HCP: (8, 5, 5), MO_A15: (4, 4, 5)}
_SCALED_SOLIDS = {0.95: 1000, 0.975: 2000, 1.02: 600, 1.035: 2500}  # length scale factor: K
_SCALED_LIQUIDS = {15.9: 5000, 19.1: 4000}  # Å³ per atom: K
_ROWS_PER_CLASS, _ROWS_PER_TEST_FILE = 4000, 2000
_INTERFACE_FRACTIONS = {BCC: 0.1, A15: 0.1, OTHER: 0.3}


def _make_isothermal_stages(temperature: float) -> tuple[Stage, ...]:
    """Return 3 ps of equilibration, then three frames 0.3 ps apart, for a time step of 3 fs."""
    return Stage(temperature, temperature, 1000), Stage(temperature, temperature, 300, 100)


def _generate_runs(series: str) -> Iterator[tuple[str, Run]]:
    """Yield (test file name, run) for `series`, which is "train" or "test"."""
    is_training = series == "train"

    def make_run(name, atoms, stages, phase, barostat="isotropic"):
        return Run(f"table {series} {name}", "Mo", atoms, stages, phase, barostat, timestep_fs=3)

    for (_, lattice, bond_length, _), repeats in _SOLID_REPEATS.items():
        for temperature in _SOLID_TEMPERATURES:
            atoms = build_crystal(lattice, bond_length, repeats)
            yield (
                lattice,
                make_run(
                    f"{lattice} {temperature}", atoms, _make_isothermal_stages(temperature), lattice
                ),
            )
        for scale, temperature in _SCALED_SOLIDS.items() if is_training else ():
            atoms = build_crystal(lattice, scale * bond_length, repeats)
            yield (
                lattice,
                make_run(
                    f"{lattice} x{scale}",
                    atoms,
                    _make_isothermal_stages(temperature),
                    lattice,
                    "none",
                ),
            )
    melting_stage = Stage(7000, 7000, 700)
    for temperature in _LIQUID_TEMPERATURES:
        atoms = build_crystal("BCC", MO_BCC.bond_length, _SOLID_REPEATS[MO_BCC])
        yield (
            "LIQ",
            make_run(
                f"LIQ {temperature}",
                atoms,
                (melting_stage, *_make_isothermal_stages(temperature)),
                "other",
            ),
        )
    for volume, temperature in _SCALED_LIQUIDS.items() if is_training else ():
        # Simple cubic melts immediately, whereas a compressed BCC crystal might not melt.
        atoms = build_crystal("simple cubic", volume ** (1 / 3), (9, 9, 9))
        yield (
            "LIQ",
            make_run(
                f"LIQ {volume}",
                atoms,
                (melting_stage, *_make_isothermal_stages(temperature)),
                "other",
                "none",
            ),
        )
    rng = np.random.default_rng(list(series.encode()))
    for temperature in _INTERFACE_TEMPERATURES:
        yield (
            "INT",
            make_interface_run(
                f"table {series} interface {temperature}", _make_isothermal_stages(temperature), rng
            ),
        )


def _compute_tables(series: str, cache_directory: Path) -> dict[str, np.ndarray]:
    """Return a table for each test file name, with 14 descriptors and a label from 1 to 5."""
    simulate_runs((run for _, run in _generate_runs(series)), cache_directory)
    blocks: dict[str, list[np.ndarray]] = {}
    for name, run in _generate_runs(series):
        for (atoms, _), labels in generate_labelled_snapshots(run, cache_directory):
            blocks.setdefault(name, []).append(np.column_stack([describe(atoms, "prl"), labels]))
    tables = {name: np.concatenate(rows) for name, rows in blocks.items()}
    # Interface atoms that are neither BCC nor A15 count as disordered.
    labels = tables["INT"][:, -1]
    labels[~np.isin(labels, list(_INTERFACE_FRACTIONS))] = OTHER
    return tables


def _write_table(path: Path, rows: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    row_format = "%e  " * 14 + "%d  " * 5 + "\n"
    table = np.column_stack([rows[:, :-1], np.eye(5)[rows[:, -1].astype(int) - 1]])
    replace_file(path, "".join(row_format % tuple(row) for row in table).encode())
    print(f"wrote {len(rows)} rows to {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work-directory", type=Path, default=Path("build/datasets"), help="simulation cache"
    )
    parser.add_argument(
        "--root", type=Path, default=Path(), help="parent directory of examples/ and testdata/"
    )
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)

    tables = _compute_tables("train", arguments.work_directory)
    interface_rows, selected_rows = tables.pop("INT"), []
    for label, bulk_rows in enumerate(tables.values(), 1):
        interface_row_count = round(_ROWS_PER_CLASS * _INTERFACE_FRACTIONS.get(label, 0))
        selected_rows.append(
            rng.permutation(interface_rows[interface_rows[:, -1] == label])[:interface_row_count]
        )
        selected_rows.append(rng.permutation(bulk_rows)[: _ROWS_PER_CLASS - interface_row_count])
    _write_table(
        arguments.root / "examples" / "train.dat", rng.permutation(np.concatenate(selected_rows))
    )
    for name, rows in _compute_tables("test", arguments.work_directory).items():
        _write_table(
            arguments.root / "testdata" / f"test_{name}.txt",
            rng.permutation(rows)[:_ROWS_PER_TEST_FILE],
        )


if __name__ == "__main__":
    main()
