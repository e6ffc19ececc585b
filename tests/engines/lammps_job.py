"""A hot crystal in LAMMPS. As a script under mpirun, it saves the biased forces."""

import sys

import numpy as np
from ase import Atoms
from mpi4py import MPI

from lammps import lammps  # isort: skip

from sampling_support import make_phase_fraction

from nn_class.errors import UserError
from nn_class.sampling import Restraint, attach


def create_crystal(pair_style="morse 5.0", coefficients="0.8 1.5 2.9"):
    """Return LAMMPS with a triclinic box, non-contiguous ids, two types and a vacuum along x."""
    lmp = lammps(cmdargs=["-screen", "none", "-log", "none"])
    lmp.commands_string(f"""
        units metal
        atom_modify map yes
        processors * 1 1
        lattice bcc 3.15
        region box prism 0 7 0 3 0 3 0.2 -0.1 0.15
        create_box 2 box
        region left block 0.1 3.1 INF INF INF INF
        create_atoms 1 region left
        mass * 96
        set atom 1*9 type 2
        group gone id 20
        delete_atoms group gone compress no
        displace_atoms all random 0.06 0.06 0.06 1
        pair_style {pair_style}
        pair_coeff * * {coefficients}
        pair_modify shift yes
        velocity all create 600 1 loop geom
        thermo_style custom step pe ke pxx pyy pzz pxy pxz pyz
    """)
    return lmp


def gather_atoms_and_forces(lmp):
    """Return the atoms sorted by id, and their forces."""
    local_count = lmp.extract_setting("nlocal")
    local_arrays = (
        [lmp.numpy.extract_atom(name)[:local_count].copy() for name in ("id", "type", "x", "f")]
        if local_count
        else None
    )
    blocks = [block for block in MPI.COMM_WORLD.allgather(local_arrays) if block]
    ids, type_ids, positions, forces = map(np.concatenate, zip(*blocks, strict=True))
    lower_bounds, upper_bounds, xy, yz, xz, *_ = lmp.extract_box()
    cell = np.diag(np.subtract(upper_bounds, lower_bounds)) + np.array(
        [[0, 0, 0], [xy, 0, 0], [xz, yz, 0]]
    )
    order = ids.argsort()
    symbols = np.array(["", "Ni", "Al"])[type_ids[order]]
    return Atoms(symbols, positions[order], cell=cell, pbc=True), forces[order]


def compute_biased_forces():
    lmp = create_crystal()
    names = ["prl", "chemical-order"]
    first_restraint, second_restraint = (
        Restraint(make_phase_fraction(name), 0.1, 30) for name in names
    )
    with attach(lmp, first_restraint + second_restraint, "COLVAR", every=5, precision="double"):
        lmp.commands_list(["fix move all nve", "run 10"])
        return gather_atoms_and_forces(lmp)[1]


if __name__ == "__main__":
    forces = compute_biased_forces()
    if MPI.COMM_WORLD.rank == 0:
        np.save("forces.npy", forces)
    lmp = create_crystal()
    attach(lmp, Restraint(make_phase_fraction(), 0.1, 30), "/dev/full")
    try:
        lmp.commands_list(["fix move all nve", "run 10"])
    except UserError as error:
        sys.stdout.write(f"stopped: {error.message}\n")
