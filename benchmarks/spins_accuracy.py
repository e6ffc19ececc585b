"""Accuracy of `nn-class spins`: python -m benchmarks.spins_accuracy [CASE ...]

A case is a key of `TRANSITIONS` or `CONTROLS`, or "paper". Without any, all are run.
"""

import math
import sys

import numpy as np

from benchmarks.timing import print_table
from nn_class.spins import Model, find_transition, paper, paper_method

FIRST_SEED = 7001
TRANSITIONS = {  # model, size, window
    "ising": (Model(), 32, (0.25, 0.85)),
    "ising-low": (Model(), 32, (0.12, 0.47)),
    "ising-weak": (Model(0.6), 32, (0.65, 2.2)),
    "ising-strong": (Model(1.7), 32, (0.07, 1.3)),
    "antiferromagnet": (Model(-1.2), 32, (0.15, 0.6)),
    "potts3": (Model(potts=3), 32, (0.55, 1.65)),
    "ising-8": (Model(), 8, (0.25, 0.85)),
    "ising-24": (Model(), 24, (0.25, 0.85)),
    "ising-64": (Model(), 64, (0.25, 0.85)),
    "antiferromagnet-21": (Model(-1), 21, (0.25, 0.85)),
    "potts4-16": (Model(potts=4), 16, (0.55, 1.65)),
    "potts7-16": (Model(potts=7), 16, (0.55, 1.65)),
}
CONTROLS = {  # model, window, shuffled labels; all at L = 32
    "shuffled": (Model(), (0.25, 0.85), True),
    "free": (Model(0), (0.25, 0.85), False),
    "field": (Model(field=0.1), (0.15, 0.85), False),
    "too-hot": (Model(), (0.14, 0.39), False),
    "too-cold": (Model(), (0.52, 1.1), False),
}
PUBLISHED_BETA_C = {8: (0.478915, 0.462494), 16: (0.448562, 0.433915), 32: (0.451887, 0.415596)}


def measure_transition(name: str) -> list[str]:
    model, size, window = TRANSITIONS[name]
    potts_coupling = model.coupling if model.potts else 2 * model.coupling
    exact_beta_c = math.log(1 + math.sqrt(model.state_count)) / abs(potts_coupling)
    results = [find_transition(model, size, window, seed=FIRST_SEED + n) for n in range(5)]
    deviations = np.array([result.beta_c or np.nan for result in results]) / exact_beta_c - 1
    errors = np.array([result.error or np.nan for result in results]) / exact_beta_c
    return [
        name,
        str(size),
        f"{window[0]} to {window[1]}",
        f"{exact_beta_c:.4f}",
        f"{deviations.mean():+.2%}",
        f"{np.abs(deviations).max():.2%}",
        f"{errors.mean():.2%}",
        f"{np.abs(deviations / errors).max():.1f}",
    ]


def measure_control(name: str) -> list[str]:
    model, window, shuffle = CONTROLS[name]
    seeds = range(FIRST_SEED, FIRST_SEED + 20)
    results = [find_transition(model, 32, window, seed=seed, shuffle=shuffle) for seed in seeds]
    negative_count = sum(not result.found for result in results)
    return [name, f"{window[0]} to {window[1]}", f"{negative_count} of {len(seeds)}"]


def reproduce_paper_table() -> list[list[str]]:
    rows = []
    for size, published_values in PUBLISHED_BETA_C.items():
        results = paper_method(Model(field=paper.DEFAULT_FIELD), size, seed=FIRST_SEED).values()
        for result, value in zip(results, published_values, strict=True):
            cells = f"{value:.3f}", f"{result.beta_c:.3f}", f"{result.beta_c - value:+.3f}"
            rows.append([str(size), result.name, *cells, f"{result.control_beta_c:.2f}"])
    return rows


if __name__ == "__main__":
    cases = sys.argv[1:] or [*TRANSITIONS, *CONTROLS, "paper"]
    if unknown_cases := set(cases) - {*TRANSITIONS, *CONTROLS, "paper"}:
        sys.exit(f"unknown cases: {sorted(unknown_cases)}")
    if rows := [measure_transition(name) for name in cases if name in TRANSITIONS]:
        headers = "Mean deviation", "Max deviation", "Error bar", "Max deviation / error"
        print_table(["Case", "L", "Window", "Exact", *headers], rows)
    if rows := [measure_control(name) for name in cases if name in CONTROLS]:
        print_table(["Control", "Window", "No transition found"], rows)
    if "paper" in cases:
        print_table(
            ["L", "Network", "Paper", "nn-class", "Difference", "Shuffled"], reproduce_paper_table()
        )
