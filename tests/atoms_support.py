"""Shared test helpers that build crystals and format LAMMPS dumps."""

from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.build import bulk
from support import REPOSITORY_ROOT

FRAME_DIRECTORY = Path(__file__).parent / "data" / "frames"
INTERFACE_DUMP = REPOSITORY_ROOT / "examples" / "interface.dump.gz"


def read_dump(path):
    """Read a dump with ASE, which sorts the atoms by id."""
    return ase.io.read(path, format="lammps-dump-text")


def make_unit_cell(name):
    """Return the primitive cell of the structure `name`."""
    if name == "A15":
        chains = [np.roll((x, 0, 0.5), shift) for x in (0.25, 0.75) for shift in range(3)]
        sites = [(0, 0, 0), (0.5, 0.5, 0.5), *chains]
        return Atoms("Mo8", scaled_positions=sites, cell=[5.08] * 3, pbc=True)
    lattice_constant = {"BCC": 3.15, "FCC": 4.0, "HCP": 2.85, "sc": 2.9, "diamond": 6.0}[name]
    return bulk(
        "Mo", name.lower(), a=lattice_constant, covera=(8 / 3) ** 0.5 if name == "HCP" else None
    )


def make_rattled_crystal(name, repeat=3, noise=0.1, seed=0):
    atoms = make_unit_cell(name).repeat(repeat)
    atoms.rattle(noise, seed=seed)
    return atoms


def make_triclinic_crystal(name="FCC", seed=0):
    """Return a rattled crystal whose cell is lower triangular, with tilts of both signs."""
    atoms = make_rattled_crystal(name, 4, seed=seed)
    atoms.set_cell(atoms.cell.standard_form()[0], scale_atoms=True)
    atoms.set_cell([[1, 0, 0], [0, 1, 0], [-1, 0, 1]] @ atoms.cell.array)
    atoms.wrap()
    return atoms


def format_dump(atoms, columns="id type x y z", step=0, order=None, origin=(-3.0, 2.0, 0.5)):
    """Format one dump frame, using the formulas in the LAMMPS manual."""
    (lx, _, _), (xy, ly, _), (xz, yz, lz) = atoms.cell.array
    x, y, z = origin
    bounds = [
        (x + min(0, xy, xz, xy + xz), x + lx + max(0, xy, xz, xy + xz), xy),
        (y + min(0, yz), y + ly + max(0, yz), xz),
        (z, z + lz, yz),
    ]
    atom_count = len(atoms)
    image_flags = np.random.default_rng(1).integers(-2, 3, (atom_count, 3)) * atoms.pbc
    scaled_positions = atoms.get_scaled_positions(wrap=False)
    values = {
        "id": np.arange(atom_count) + 1,
        "type": [1] * atom_count,
        "element": ["Mo"] * atom_count,
    }
    values["c_pe[1]"] = np.arange(atom_count) / 8
    coordinates = {
        "": scaled_positions @ atoms.cell + origin,
        "u": (scaled_positions + image_flags) @ atoms.cell + origin,
    }
    for suffix, vectors in (
        coordinates | {"s": scaled_positions, "su": scaled_positions + image_flags}
    ).items():
        for axis, column in zip("xyz", vectors.T, strict=True):
            values[axis + suffix] = [f"{value:.10f}" for value in column]
    boundary_flags = " ".join("pp" if is_periodic else "fs" for is_periodic in atoms.pbc)
    lines = ["ITEM: TIMESTEP", step, "ITEM: NUMBER OF ATOMS", atom_count]
    lines += [
        f"ITEM: BOX BOUNDS xy xz yz {boundary_flags}",
        *(" ".join(map(str, row)) for row in bounds),
    ]
    lines += [f"ITEM: ATOMS {columns}"]
    for atom_index in range(atom_count) if order is None else order:
        lines.append(" ".join(str(values[name][atom_index]) for name in columns.split()))
    return "".join(f"{line}\n" for line in lines)


def get_error_message(result):
    """Assert that the command failed with a user error, and return its stderr."""
    assert result.returncode == 1
    assert result.stderr.startswith("nn-class: ")
    assert "Traceback" not in result.stderr
    return result.stderr
