"""Regenerate docs/images/interface.png: ``python -m datasets.interface_figure``."""

from pathlib import Path

import ase.io
import numpy as np
from matplotlib.collections import EllipseCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from nn_class.atoms import classify
from nn_class.plots import save_figure
from nn_class.plots.fractions import PHASE_COLOURS

ROOT = Path(__file__).resolve().parent.parent
_SLICE_DEPTH = 7.6  # Å, or 1.5 A15 unit cells


def main() -> None:
    atoms = ase.io.read(ROOT / "examples" / "interface.dump.gz", format="lammps-dump-text")
    result = classify(atoms)
    atoms.translate([0, 0.8, 10.0])  # so that both interfaces are in view
    depth, y, z = atoms.get_positions(wrap=True).T
    visible_indices = np.argsort(-depth)[np.sort(-depth) > -_SLICE_DEPTH]
    colours = np.array([to_rgb(PHASE_COLOURS[name]) for name in result.classes])[
        result.structure - 1
    ]
    whitening = 0.55 * depth[:, None] / _SLICE_DEPTH
    _, height, length = atoms.cell.lengths()

    figure = Figure(figsize=(6.4, 4.5), layout="constrained")
    axes = figure.subplots()
    discs = EllipseCollection(
        1.9,
        1.9,
        0,
        units="xy",
        offsets=np.column_stack([z, y])[visible_indices],
        offset_transform=axes.transData,
        facecolors=(colours * (1 - whitening) + whitening)[visible_indices],
        edgecolors="white",
        linewidths=0.5,
    )
    axes.add_collection(discs)
    axes.set(xlim=(-1, length + 1), ylim=(-1, height + 1), aspect="equal")
    axes.set_axis_off()
    fractions = {name: fraction for name, fraction in result.fractions.items() if fraction}
    figure.legend(
        [Line2D([], [], color=PHASE_COLOURS[name], marker="o", ms=10, ls="") for name in fractions],
        [f"{name} {fraction:.0%}" for name, fraction in fractions.items()],
        loc="outside lower center",
        ncols=len(fractions),
        frameon=False,
    )
    save_figure(figure, ROOT / "docs" / "images" / "interface.png")


if __name__ == "__main__":
    main()
