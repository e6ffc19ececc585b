"""The simulations on which the built-in network is evaluated.

Throughout, `series` is a prefix of the run names, and therefore determines the random seeds.
"""

from collections.abc import Iterator

import numpy as np

from datasets import crystals
from datasets.crystals import build_crystal
from datasets.dynamics import Run, Stage
from datasets.training_runs import (
    AL,
    CU,
    FE,
    MG,
    MO_A15,
    MO_BCC,
    TRAINING_METALS,
    Material,
    make_interface_run,
    make_isothermal_stages,
    make_melting_stage,
)

HELD_OUT_METALS = (
    Material("Ni", "FCC", 2.489, 1700),
    Material("Au", "FCC", 2.885, 1080),
    Material("W", "BCC", 2.741, 3650),
    Material("V", "BCC", 2.624, 2150),
    Material("Co", "HCP", 2.507, 1750),
)
# Two twin planes, and an intrinsic stacking fault: four HCP layers in all.
FAULTED_SEQUENCE = "ABCABCABCBACBACBABCABABC"

# The DC3 benchmark (Chung, Freitas, Cheon and Reed, 2022): the material with its bond length at
# the melting point, the potential, the atom count and the time step in fs.
_DC3_SYSTEMS = {
    "Al": (Material("Al", "FCC", 2.92, 933), "", 800, 4),
    "Ar": (Material("Ar", "FCC", 3.85, 83.8), "", 800, 10),
    "Fe": (Material("Fe", "BCC", 2.53, 1811), "", 800, 3),
    "Li": (Material("Li", "BCC", 3.02, 454), "", 250, 3),
    "Mg": (Material("Mg", "HCP", 3.24, 923), "", 800, 4),
    "Ti": (Material("Ti", "HCP", 2.97, 1941), "", 800, 4),
    "Si": (Material("Si", "diamond", 2.355, 1687), "Si EDIP", 512, 2),
    "Ge": (Material("Ge", "diamond", 2.47, 1211), "", 512, 4),
    "ice": (Material("O", "hexagonal diamond", 2.71, 273), "water", 800, 5),
    "NaCl": (Material("Na Cl", "simple cubic", 2.94, 1074), "", 512, 6),
}


def generate_evaluation_runs(series: str) -> Iterator[Run]:
    """Yield runs of hot crystals, liquid metals, interfaces and stacking faults."""
    rng = np.random.default_rng(list(series.encode()))
    for material in (*TRAINING_METALS, *HELD_OUT_METALS, MO_A15, MO_A15._replace(temperature=1500)):
        name = f"{series} {material}, {material.temperature} K"
        yield Run(
            name,
            material.element,
            material.build_crystal(),
            make_isothermal_stages(material.temperature, 5),
            material.lattice,
        )
    for material in (MO_BCC._replace(temperature=3250), AL, CU, FE, MG, *HELD_OUT_METALS):
        name, stages = (
            f"{series} {material.element} liquid, {material.temperature} K",
            make_isothermal_stages(material.temperature, 3),
        )
        melting_stage = make_melting_stage(
            material._replace(temperature=1.3 * material.temperature)
            if material.element in "WV"
            else material
        )
        yield Run(
            name,
            material.element,
            material.build_crystal(),
            (melting_stage, *stages),
            "other",
            timestep_fs=3,
        )
    for temperature in (600, 1250):
        name = f"{series} Mo BCC-A15 interface, {temperature} K"
        yield make_interface_run(name, make_isothermal_stages(temperature, 5, 100), rng)
    faulted_crystal = crystals.build_stacking(FAULTED_SEQUENCE, CU.bond_length)
    yield Run(
        f"{series} Cu twins and fault, 600 K",
        "Cu",
        faulted_crystal,
        make_isothermal_stages(600, 5),
        None,
        "semi-isotropic",
    )
    diamond, simple_cubic = (
        build_crystal("diamond", 2.35, 512),
        build_crystal("simple cubic", 2.35, 729),
    )
    yield Run(
        f"{series} Si diamond, 1200 K", "Si", diamond, make_isothermal_stages(1200, 3), "diamond"
    )
    name = f"{series} Ni simple cubic on springs, 800 K"
    yield Run(
        name,
        "Ni",
        simple_cubic,
        make_isothermal_stages(800, 3),
        "simple cubic",
        "none",
        spring_constant=3,
    )


def generate_dc3_runs(series: str) -> Iterator[Run]:
    """Yield runs of the ten DC3 crystals, at their melting points and 8% above."""
    for name, (material, potential, atom_count, timestep_fs) in _DC3_SYSTEMS.items():
        atoms = material.build_crystal(atom_count)
        if name == "NaCl":
            atoms = crystals.build_compound(
                material.element, material.lattice, material.bond_length, (8, 8, 8)
            )
        dump_interval = 60 if name == "Li" else 150  # the SNAP potential is 100 times slower
        for temperature in (round(material.temperature), round(1.08 * material.temperature)):
            stages = (
                Stage(temperature, temperature, 5 * dump_interval),
                Stage(temperature, temperature, 5 * dump_interval, dump_interval),
            )
            yield Run(
                f"{series} DC3 {name}, {temperature} K",
                material.element,
                atoms,
                stages,
                material.lattice,
                timestep_fs=timestep_fs,
                potential=potential,
            )


def generate_nonmetal_liquid_runs(series: str) -> Iterator[Run]:
    """Yield runs of nonmetallic liquids at their melting points, with held-out potentials."""
    for name, volume in (("Ar", 47), ("Si", 19.5), ("ice", 30), ("NaCl", 31)):  # Å³ per atom
        material, potential, _, timestep_fs = _DC3_SYSTEMS[name]
        atoms = build_crystal("simple cubic", volume ** (1 / 3), 512)
        if name == "NaCl":
            atoms = crystals.build_compound(
                material.element, "simple cubic", volume ** (1 / 3), (8, 8, 8)
            )
        stages = (
            Stage(3 * material.temperature, 2 * material.temperature, 500),
            *make_isothermal_stages(material.temperature, 5),
        )
        yield Run(
            f"{series} {name.replace('ice', 'Water')} liquid, {material.temperature:.0f} K",
            material.element,
            atoms,
            stages,
            "other",
            "none",
            timestep_fs,
            potential=potential,
        )


def generate_defect_runs(series: str) -> Iterator[Run]:
    """Yield runs of screw dislocations, vacancies, seeds in a liquid and stacking faults in ice."""
    nickel, _, tungsten, *_ = HELD_OUT_METALS
    for material in (FE, tungsten):
        cylinder = crystals.build_screw_dislocation(material.bond_length, 30)
        stages = (Stage(20, 1, 400), Stage(1, 1, 300, 300))
        yield Run(
            f"{series} {material.element} screw", material.element, cylinder, stages, None, "none"
        )
    for material in (CU._replace(temperature=1000), nickel._replace(temperature=1300)):
        name = f"{series} {material.element} vacancy, {material.temperature} K"
        yield Run(
            name,
            material.element,
            material.build_crystal()[1:],
            make_isothermal_stages(material.temperature, 10, 100),
            None,
        )
    for atom_count in (55, 141):
        atoms, seed_atom_count = crystals.build_seeded_liquid("FCC", 3.83, (atom_count,), 1.14)
        stages = (Stage(250, 200, 500, is_melting=True), *make_isothermal_stages(84, 10, 100))
        name = f"{series} Ar seed of {atom_count}"
        yield Run(
            name,
            "Ar",
            atoms,
            stages,
            "FCC",
            "none",
            10,
            spring_constant=0.05,
            seed_atom_count=seed_atom_count,
        )
    ice, name = (
        crystals.build_diamond_stacking(FAULTED_SEQUENCE, 2.7, (4, 2)),
        f"{series} Ice faults, 260 K",
    )
    yield Run(
        name, "O", ice, make_isothermal_stages(260, 5), None, "semi-isotropic", 5, potential="water"
    )
