"""The simulations of compounds and uncommon crystals on which `learn` is evaluated.

Temperatures are 0.8 of the melting point. Throughout, `series` is a prefix of the run names, and
therefore determines the random seeds.
"""

from collections.abc import Iterator

import numpy as np
from ase import Atoms
from ase.build import make_supercell

from datasets.dynamics import Run, Stage
from datasets.prototypes import build_prototype
from datasets.training_runs import make_isothermal_stages

_HEXAGONAL_TO_ORTHORHOMBIC = [[1, 0, 0], [1, 2, 0], [0, 0, 1]]
_PLANE_SUPERCELLS = {
    "(001)": np.eye(3, dtype=int),
    "(110)": [[0, 0, 1], [1, -1, 0], [1, 1, 0]],
    "(111)": [[1, -1, 0], [1, 1, -2], [1, 1, 1]],
}
# Prototype, elements (for the most frequent site first), Å³ per atom, K, and spring constant.
# The spring constants, in eV/Å², give about the thermal displacements of a stable crystal.
_TETHERED_CRYSTALS = (
    ("omega", "Zr", 23.8, 1700, 0.5),
    ("C15 Laves", "Cu Zr", 15.6, 1000, 0.1),
    ("C14 Laves", "Cu Zr", 15.9, 1600, 0.1),  # hotter, since this crystal is stiff
    ("sigma", "Fe", 12.4, 1450, 0.5),
    ("alpha uranium", "Zr", 23.8, 1700, 3),
    ("white tin", "Si", 17.3, 1350, 0.5),
)
_NIAL, _NI3AL, _CUAU = (
    ("B2", "Ni Al", 12.6, 1530),
    ("L12", "Ni Al", 12.1, 1340),
    ("L10", "Cu Au", 15.2, 950),
)
_COMPOUNDS = (
    _NIAL,
    ("B2", "Co Al", 12.3, 1530),
    _CUAU,
    ("L10", "Cu Ni", 12.0, 1240),
    _NI3AL,
    ("L12", "Cu Au", 13.8, 990),
    ("zinc blende", "Cd Te", 34.5, 1090),
)
_RANDOM_ALLOYS = (
    ("L10", "Cu Ni", 12.0, 1240),
    _CUAU,
    _NI3AL,
    ("B2", "V Fe", 13.1, 1400),
)
# Compound, plane, and fractional shift. On (001) of L12, all nearest neighbours are unchanged.
_ANTIPHASE_BOUNDARIES = (
    (_NIAL, "(001)", (0.5, 0.5, 0.5)),
    (_NIAL, "(110)", (0.5, -0.5, 0.5)),
    (_NI3AL, "(111)", (0.5, -0.5, 0)),
    (_NI3AL, "(001)", (0.5, 0.5, 0)),
    (_CUAU, "(001)", (0.5, 0.5, 0.5)),
)


def generate_tethered_runs(series: str) -> Iterator[Run]:
    """Yield runs of crystals that are unstable with these potentials, and therefore tethered."""
    for name, elements, volume, temperature, spring_constant in _TETHERED_CRYSTALS:
        run_name = f"{series} {elements.replace(' ', '-')} {name} on springs, {temperature} K"
        atoms = _build_cubic_supercell(_build_unit_cell(name, elements, volume))
        yield Run(
            run_name,
            elements,
            atoms,
            make_isothermal_stages(temperature, 5),
            name,
            "none",
            3,
            spring_constant,
        )


def make_hexagonal_silicon_run(series: str) -> Run:
    """Return a run of hexagonal diamond silicon at 1690 K."""
    atoms = _build_cubic_supercell(_build_unit_cell("hexagonal diamond", "Si", 20.3))
    run_name = f"{series} Si hexagonal diamond, 1690 K"
    return Run(
        run_name, "Si", atoms, make_isothermal_stages(1690, 5), "hexagonal diamond", timestep_fs=3
    )


def generate_alloy_runs(series: str) -> Iterator[Run]:
    """Yield runs of ordered compounds, random alloys on the same lattices, and molten compounds."""
    rng = np.random.default_rng(list(series.encode()))
    for name, elements, volume, temperature in _COMPOUNDS:
        run_name = f"{series} {elements.replace(' ', '-')} {name}, {temperature} K"
        atoms = _build_cubic_supercell(_build_unit_cell(name, elements, volume))
        yield Run(
            run_name, elements, atoms, make_isothermal_stages(temperature, 5), name, timestep_fs=3
        )
    for name, elements, volume, temperature in _RANDOM_ALLOYS:
        atoms = _build_cubic_supercell(_build_unit_cell(name, elements, volume))
        atoms.numbers = rng.permutation(atoms.numbers)
        run_name = f"{series} Random {atoms.get_chemical_formula('metal', True)}, {temperature} K"
        yield Run(
            run_name,
            elements,
            atoms,
            make_isothermal_stages(temperature, 5),
            "other",
            timestep_fs=3,
        )
    for name, elements, volume, temperature in (
        ("B2", "Ni Al", 14, 1910),
        ("rock salt", "Cd Te", 35, 1370),
    ):
        run_name = f"{series} {elements.replace(' ', '-')} liquid, {temperature} K"
        stages = (
            Stage(3 * temperature, 2 * temperature, 700),
            *make_isothermal_stages(temperature, 5),
        )
        yield Run(
            run_name,
            elements,
            _build_cubic_supercell(_build_unit_cell(name, elements, volume)),
            stages,
            "other",
            "none",
            2,
        )


def generate_antiphase_runs(series: str) -> Iterator[Run]:
    """Yield runs with two antiphase boundaries, at 1/4 and 3/4 of the cell height."""
    for (name, elements, volume, temperature), plane, shift in _ANTIPHASE_BOUNDARIES:
        unit_cell = _build_unit_cell(name, elements, volume)
        supercell = make_supercell(unit_cell, _PLANE_SUPERCELLS[plane])
        supercell *= np.rint([15, 15, 30] / supercell.cell.lengths()).astype(int) * [1, 1, 2]
        supercell.positions += supercell.cell[2] * (0.25 - _find_layer_midpoint(supercell, 0.25))
        heights = supercell.get_scaled_positions()[:, 2]
        origin = supercell.positions[0] - unit_cell.positions[0]
        shifted_positions = unit_cell.cell.scaled_positions(supercell.positions - origin) + shift
        site_distances = np.abs(
            (shifted_positions[:, None] - unit_cell.get_scaled_positions() + 0.5) % 1 - 0.5
        ).sum(axis=2)
        is_shifted = np.abs(heights - 0.5) < 0.25
        supercell.numbers[is_shifted] = unit_cell.numbers[site_distances.argmin(axis=1)][is_shifted]
        run_name = (
            f"{series} {elements.replace(' ', '-')} {name} boundary on {plane}, {temperature} K"
        )
        yield Run(
            run_name,
            elements,
            _align_with_axes(supercell),
            make_isothermal_stages(temperature, 3),
            name,
            timestep_fs=3,
        )


def _find_layer_midpoint(supercell: Atoms, height: float) -> float:
    """Return the fractional height midway between two layers that is nearest to `height`."""
    layer_heights = np.unique(supercell.get_scaled_positions()[:, 2].round(5))
    midpoints = (layer_heights[1:] + layer_heights[:-1]) / 2
    return midpoints[np.abs(midpoints - height).argmin()]


def _build_unit_cell(name: str, elements: str, volume: float) -> Atoms:
    unit_cell = build_prototype(name)
    _, species_indices, counts = np.unique(
        unit_cell.numbers, return_inverse=True, return_counts=True
    )
    ranks = np.argsort(-counts, kind="stable").argsort()
    unit_cell.symbols = np.array(elements.split())[ranks[species_indices]]
    unit_cell.set_cell(
        unit_cell.cell * (volume * len(unit_cell) / unit_cell.get_volume()) ** (1 / 3),
        scale_atoms=True,
    )
    return unit_cell


def _build_cubic_supercell(unit_cell: Atoms) -> Atoms:
    """Return a nearly cubic supercell of `unit_cell` with about 700 atoms."""
    if unit_cell.cell.angles()[2] > 91:
        unit_cell = make_supercell(unit_cell, _HEXAGONAL_TO_ORTHORHOMBIC)
    edge_length = (700 * unit_cell.get_volume() / len(unit_cell)) ** (1 / 3)
    return _align_with_axes(
        unit_cell.repeat(np.rint(edge_length / unit_cell.cell.lengths()).astype(int))
    )


def _align_with_axes(supercell: Atoms) -> Atoms:
    """Return `supercell` rotated so that its cell vectors lie along the Cartesian axes."""
    scaled_positions = supercell.get_scaled_positions()
    return Atoms(
        supercell.symbols,
        scaled_positions=scaled_positions,
        cell=supercell.cell.lengths(),
        pbc=True,
    )
