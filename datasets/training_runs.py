"""The simulations that provide the training data of the built-in network."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from ase import Atoms

from datasets import crystals
from datasets.crystals import build_crystal
from datasets.dynamics import Run, Stage


class Material(NamedTuple):
    """A crystal, its shortest bond in Å, and a temperature in K, usually near its melting point."""

    element: str
    lattice: str
    bond_length: float
    temperature: float

    def __str__(self) -> str:
        return f"{self.element} {self.lattice}"

    def build_crystal(self, atom_count: int = 800) -> Atoms:
        """Return a nearly cubic supercell of about `atom_count` atoms."""
        return build_crystal(self.lattice, self.bond_length, atom_count)


MO_BCC, MO_A15 = Material("Mo", "BCC", 2.728, 3400), Material("Mo", "A15", 2.539, 2800)
MO_FCC, MO_HCP = Material("Mo", "FCC", 2.906, 3400), Material("Mo", "HCP", 2.91, 3400)
AL, CU = Material("Al", "FCC", 2.86, 900), Material("Cu", "FCC", 2.556, 1300)
FE, TA = Material("Fe", "BCC", 2.473, 1750), Material("Ta", "BCC", 2.86, 2900)
MG, ZR_HCP = Material("Mg", "HCP", 3.18, 890), Material("Zr", "HCP", 3.2, 1400)
ZR_BCC = Material("Zr", "BCC", 3.11, 2000)
SI, KR = Material("Si", "diamond", 2.352, 1690), Material("Kr", "FCC", 4.03, 110)
TRAINING_METALS = (MO_BCC, MO_FCC, MO_HCP, AL, CU, FE, MG)
_BOLTZMANN = 8.617e-5  # eV/K


def _make_heating_stages(
    start_temperature: float, end_temperature: float, frame_count: int
) -> tuple[Stage, ...]:
    return Stage(start_temperature, start_temperature, 400), Stage(
        start_temperature, end_temperature, 200 * frame_count, 200
    )


def make_isothermal_stages(
    temperature: float, frame_count: int, dump_interval: int = 200
) -> tuple[Stage, ...]:
    """Return stages that equilibrate at `temperature` in K, then save `frame_count` frames.

    The frames are `dump_interval` steps apart.
    """
    return Stage(temperature, temperature, 1000), Stage(
        temperature, temperature, dump_interval * frame_count, dump_interval
    )


def make_melting_stage(material: Material) -> Stage:
    """Return a stage at about twice the temperature of `material`."""
    return Stage(2.1 * material.temperature, 1.8 * material.temperature, 700)


def _increase_timestep(run: Run) -> Run:
    """Return `run` with a longer time step, for heavy and weakly bound atoms."""
    return replace(run, timestep_fs=12)


def make_interface_run(name: str, stages: tuple[Stage, ...], rng: np.random.Generator) -> Run:
    """Return a molybdenum BCC/A15 run called `name`, annealed at 1500 K before `stages`."""
    stages = (Stage(1500, 1500, 1500), *stages)
    return Run(name, "Mo", crystals.build_bcc_a15_interface(rng), stages, None, "semi-isotropic", 3)


def generate_training_runs() -> Iterator[Run]:
    """Yield all training runs, in a fixed order."""
    rng = np.random.default_rng(1)
    yield from _generate_bulk_runs(rng)
    yield from _generate_defect_runs(rng)
    for index in range(10):
        temperatures = ((1500, 300), (1500, 900), (1500, 1700))[index % 3]
        yield make_interface_run(f"interface {index}", (Stage(*temperatures, 1600, 100),), rng)
    yield from _generate_tetrahedral_runs(rng)
    yield from _generate_simple_cubic_runs()
    yield from _generate_seed_runs()
    for material in (MO_BCC, TA):
        cylinder = crystals.build_screw_dislocation(material.bond_length, 20)
        stages = (
            Stage(50, 5, 300),
            Stage(5, 5, 200, 200),
            Stage(50, 0.2 * material.temperature, 600, 100),
        )
        yield Run(f"{material} screw", material.element, cylinder, stages, None, "none")
    for material in (ZR_HCP._replace(temperature=1800), KR, KR._replace(lattice="HCP")):
        stages = _make_heating_stages(0.8 * material.temperature, 1.15 * material.temperature, 12)
        run = Run(
            f"{material} hot", material.element, material.build_crystal(), stages, material.lattice
        )
        yield run if material.element == "Zr" else _increase_timestep(run)
    stages = (
        Stage(2.5 * KR.temperature, 2 * KR.temperature, 500),
        Stage(1.3 * KR.temperature, 0.8 * KR.temperature, 2400, 150),
    )
    liquid = build_crystal("simple cubic", 3.7, 729)
    yield _increase_timestep(Run("Kr melt", "Kr", liquid, stages, "other", "none"))
    quench = (Stage(2500, 2000, 700), Stage(1400, 300, 3000, 200))
    yield Run("CuZr glass", "Cu Zr", build_crystal("FCC", 2.95), quench, "other", timestep_fs=3)


def _generate_bulk_runs(rng: np.random.Generator) -> Iterator[Run]:
    for material in (*TRAINING_METALS, MO_A15, TA, ZR_HCP, ZR_BCC):
        element, lattice, _, temperature = material
        # BCC zirconium transforms to HCP at lower temperatures.
        min_temperature_ratio = 0.65 if material is ZR_BCC else 0.03
        stages = (
            *_make_heating_stages(min_temperature_ratio * temperature, 0.9 * temperature, 10),
            Stage(0.9 * temperature, 1.1 * temperature, 3600, 150),
        )
        barostat = "anisotropic" if material in (MG, ZR_HCP) else "isotropic"
        yield Run(
            f"{material} heated", element, material.build_crystal(), stages, lattice, barostat
        )
    for material in (MO_BCC, MO_A15, AL, CU, FE, MG):
        deformation = np.diag(1.005 + rng.permutation([-0.035, 0, 0.035]))
        atoms = crystals.deform_cell(material.build_crystal(), deformation)
        stages = _make_heating_stages(0.1 * material.temperature, 0.9 * material.temperature, 7)
        yield Run(f"{material} strained", material.element, atoms, stages, material.lattice, "none")
    for material in (MO_BCC, AL, CU, FE, MG, TA, ZR_BCC):
        stages = (
            make_melting_stage(material),
            Stage(1.4 * material.temperature, 0.8 * material.temperature, 2400, 150),
        )
        yield Run(
            f"{material.element} melt",
            material.element,
            material.build_crystal(),
            stages,
            "other",
            timestep_fs=3,
        )


def _generate_defect_runs(rng: np.random.Generator) -> Iterator[Run]:
    fault_cases = ((CU, 0.2), (CU, 0.3), (CU, 0.5), (AL, 0.25), (MG, 0.8), (MG, 0.6), (MO_FCC, 0.4))
    for material, hcp_fraction in fault_cases:
        atoms = crystals.build_stacking(
            crystals.draw_stacking_sequence(20, hcp_fraction, rng), material.bond_length
        )
        stages = _make_heating_stages(0.1 * material.temperature, 0.85 * material.temperature, 10)
        yield Run(
            f"{material} faults {hcp_fraction}",
            material.element,
            atoms,
            stages,
            None,
            "semi-isotropic",
        )
    for material in (CU, FE, MG, MO_A15, AL, MO_BCC):
        element, lattice, bond_length, temperature = material
        stages = _make_heating_stages(0.1 * temperature, 0.65 * temperature, 5)
        particle = crystals.build_particle(lattice, bond_length, 900)
        yield Run(f"{material} particle", element, particle, stages, None, "none")
        if material in (AL, MO_BCC):
            continue
        yield Run(
            f"{material} slab",
            element,
            crystals.build_slab(material.build_crystal()),
            stages,
            None,
            "none",
        )
        defective_crystal = crystals.add_point_defects(material.build_crystal(), bond_length, rng)
        yield Run(
            f"{material} point defects",
            element,
            defective_crystal,
            _make_heating_stages(0.1 * temperature, 0.5 * temperature, 4),
            None,
        )
    for material in (CU, FE, MG):
        element, lattice, bond_length, temperature = material
        cooling_stages = (
            Stage(0.5 * temperature, 0.5 * temperature, 600),
            Stage(0.5 * temperature, 0.1 * temperature, 800, 200),
        )
        yield Run(
            f"{material} grains",
            element,
            crystals.build_bicrystal(lattice, bond_length, 3000, rng),
            cooling_stages,
            None,
        )
    for material in (CU, FE, MG, MO_BCC):
        atoms = crystals.deform_cell(
            material.build_crystal(500).repeat((1, 1, 3)), np.eye(3) * 1.018
        )
        melting_stage = Stage(
            2.2 * material.temperature, 1.6 * material.temperature, 700, is_melting=True
        )
        stages = (melting_stage, *make_isothermal_stages(0.95 * material.temperature, 6))
        yield Run(f"{material} in its melt", material.element, atoms, stages, None, "z only", 3)


def _generate_tetrahedral_runs(rng: np.random.Generator) -> Iterator[Run]:
    def make_silicon_run(name, atoms, stages, phase=None, barostat="isotropic", potential=""):
        return Run(name, "Si", atoms, stages, phase, barostat, 3, potential=potential)

    for lattice in ("diamond", "hexagonal diamond"):
        atoms = build_crystal(lattice, SI.bond_length, 512)
        yield make_silicon_run(
            f"Si {lattice} heated", atoms, _make_heating_stages(100, 2100, 14), lattice
        )
        stages = _make_heating_stages(2200, 3300, 14)
        yield make_silicon_run(
            f"stiff Si {lattice} heated", atoms, stages, lattice, potential="stiff Si"
        )
    atoms = crystals.build_compound("Cd Te", "diamond", 2.81, (4, 4, 4))
    yield Run(
        "CdTe heated", "Cd Te", atoms, _make_heating_stages(300, 1500, 10), "diamond", timestep_fs=6
    )
    for hcp_fraction in (0.2, 0.5, 0.8):
        atoms = crystals.build_diamond_stacking(
            crystals.draw_stacking_sequence(14, hcp_fraction, rng), SI.bond_length
        )
        yield make_silicon_run(
            f"Si faults {hcp_fraction}",
            atoms,
            _make_heating_stages(100, 1900, 9),
            None,
            "semi-isotropic",
        )
    particle = crystals.build_particle("diamond", SI.bond_length, 900)
    yield make_silicon_run(
        "Si particle", particle, _make_heating_stages(100, 1200, 5), None, "none"
    )
    atoms = crystals.build_bicrystal("diamond", SI.bond_length, 2500, rng)
    yield make_silicon_run("Si grains", atoms, (Stage(1400, 1400, 800), Stage(1400, 200, 800, 200)))
    unstable_crystal = build_crystal("simple cubic", 2.68, 729)
    for potential, scale in (("Si", 1), ("stiff Si", 1.5)):
        stages = (
            Stage(3500 * scale, 2500 * scale, 500),
            Stage(2200 * scale, 1200 * scale, 3000, 200),
        )
        stages += (Stage(1200 * scale, 300, 2400, 300),)
        yield make_silicon_run(
            f"{potential} melt", unstable_crystal, stages, "other", potential=potential
        )
    stages = (Stage(6000, 3000, 700, is_melting=True), *make_isothermal_stages(1650, 6))
    yield make_silicon_run(
        "Si in its melt", SI.build_crystal(216).repeat((1, 1, 5)), stages, None, "z only"
    )


def _generate_simple_cubic_runs() -> Iterator[Run]:
    stages = _make_heating_stages(100, 1200, 6)
    atoms = build_crystal("simple cubic", 2.45, 600)
    yield Run("Cu simple cubic", "Cu", atoms, stages, "simple cubic", "none", spring_constant=3)
    # With these spring constants, the atomic rows buckle.
    for bond_length, spring_constant in ((2.41, 2), (2.39, 1.9)):
        name, atoms = (
            f"Cu on springs of {spring_constant}",
            build_crystal("simple cubic", bond_length, 729),
        )
        yield Run(
            name,
            "Cu",
            atoms,
            _make_heating_stages(400, 1100, 6),
            "simple cubic",
            "none",
            spring_constant=spring_constant,
        )
    for elements, bond_length, temperature, timestep_fs in (
        ("K Cl", 3.18, 1040, 8),
        ("Li F", 2.05, 1010, 3),
    ):
        atoms = crystals.build_compound(elements, "simple cubic", bond_length, (8, 8, 8))
        make_salt_run = partial(Run, elements=elements, timestep_fs=timestep_fs)
        stages = (
            *_make_heating_stages(0.3 * temperature, temperature, 5),
            Stage(temperature, 1.2 * temperature, 1800, 100),
        )
        yield make_salt_run(
            f"{elements} heated", initial_atoms=atoms, stages=stages, phase="simple cubic"
        )
        stages = (
            Stage(3 * temperature, 1.4 * temperature, 500),
            Stage(1.4 * temperature, 0.9 * temperature, 1200, 100),
        )
        atoms = crystals.deform_cell(atoms, 1.12 * np.eye(3))
        yield make_salt_run(
            f"{elements} melt", initial_atoms=atoms, stages=stages, phase="other", barostat="none"
        )


def _generate_seed_runs() -> Iterator[Run]:
    """Yield runs of tethered crystal seeds in a liquid slightly above the melting point."""
    for material in (CU, AL, KR, FE, MO_BCC, MG, KR._replace(lattice="HCP"), SI):
        element, lattice, bond_length, temperature = material
        volume_ratio = {"Si": 0.93, "Kr": 1.12}.get(element, 1.06)
        atoms, seed_atom_count = crystals.build_seeded_liquid(
            lattice, 1.015 * bond_length, (43, 59, 87, 135), volume_ratio
        )
        melting_stage = Stage(3 * temperature, 2.5 * temperature, 700, is_melting=True)
        stages = (
            melting_stage,
            Stage(1.1 * temperature, 1.1 * temperature, 500),
            Stage(1.1 * temperature, 1.05 * temperature, 1500, 50),
        )
        # The spring alone gives an RMS displacement of 0.1 bond lengths along each axis.
        spring_constant = round(_BOLTZMANN * temperature / (0.1 * bond_length) ** 2, 3)
        run = Run(
            f"{material} seeds",
            element,
            atoms,
            stages,
            lattice,
            "none",
            3,
            spring_constant,
            "",
            seed_atom_count,
        )
        yield _increase_timestep(run) if element == "Kr" else run
