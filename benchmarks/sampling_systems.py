"""Molybdenum systems in LAMMPS, for the benchmarks of biased simulations."""

import gzip
import tempfile
from functools import cache
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.build import bulk
from mpi4py import MPI  # noqa: F401  (it loads the MPI library that LAMMPS needs)

from lammps import lammps  # isort: skip

from nn_class import Classifier

ROOT = Path(__file__).resolve().parent.parent
PHASES = ("BCC", "FCC", "HCP", "A15", "disordered")


@cache
def train_example_network() -> dict:
    """Train on the example table with default settings, and return `PhaseFraction` keywords."""
    table = np.loadtxt(ROOT / "examples" / "train.dat")
    classifier = Classifier().fit(table[:, :14], np.array(PHASES)[table[:, 14:].argmax(axis=1)])
    return {"weights": classifier, "descriptors": "prl"}


def build_bcc_crystal(repeats: int | tuple[int, int, int], lattice_constant: float = 3.2) -> Atoms:
    """Return `repeats` cubic unit cells of BCC molybdenum, with `lattice_constant` in Å."""
    return bulk("Mo", cubic=True, a=lattice_constant) * repeats


def load_interface() -> Atoms:
    """Return the example frame of a BCC/A15 interface."""
    return ase.io.read(ROOT / "examples" / "interface.dump.gz", format="lammps-dump-text")


def create_simulation(
    atoms: Atoms, temperature: float, seed: int = 1, timestep: float = 0.004
) -> lammps:
    """Return a LAMMPS instance with `atoms` in an orthorhombic cell, and no integrator.

    Velocities are drawn at `temperature` in K with `seed`. `timestep` is in ps.
    """
    lmp = lammps(cmdargs=["-screen", "none", "-log", "none"])
    x, y, z = atoms.cell.lengths()
    lmp.commands_list(["units metal", f"region box block 0 {x} 0 {y} 0 {z}", "create_box 1 box"])
    positions = atoms.get_positions(wrap=True).ravel().tolist()
    lmp.create_atoms(len(atoms), list(range(1, len(atoms) + 1)), [1] * len(atoms), positions)
    with tempfile.NamedTemporaryFile() as potential:
        potential.write(gzip.decompress((ROOT / "datasets" / "Mo.eam.alloy.gz").read_bytes()))
        potential.flush()
        lmp.commands_list(["pair_style eam/alloy", f"pair_coeff * * {potential.name} Mo"])
    lmp.commands_list(["neighbor 1.0 bin", "neigh_modify delay 0 every 1 check yes"])
    lmp.commands_list(
        [f"timestep {timestep}", f"velocity all create {temperature} {seed} loop geom"]
    )
    return lmp


def set_npt_fixes(lmp: lammps, temperature: float, seed: int, coupling: str = "iso") -> None:
    """Add to `lmp` a Langevin thermostat at `temperature` in K with `seed`, and a barostat.

    The pressure is zero, and `coupling` is LAMMPS's "iso" or "aniso".
    """
    lmp.command(f"fix barostat all nph {coupling} 0 0 2.0")
    lmp.command(f"fix thermostat all langevin {temperature} {temperature} 0.3 {seed} zero yes")


def gather_atoms(lmp: lammps) -> Atoms:
    """Return the current configuration of `lmp`."""
    lower_bounds, upper_bounds, xy, yz, xz, *_ = lmp.extract_box()
    cell = np.diag(np.subtract(upper_bounds, lower_bounds)) + np.array(
        [[0, 0, 0], [xy, 0, 0], [xz, yz, 0]]
    )
    positions = np.reshape(lmp.gather_atoms("x", 1, 3), (-1, 3)) - lower_bounds
    return Atoms(["Mo"] * len(positions), positions, cell=cell, pbc=True)
