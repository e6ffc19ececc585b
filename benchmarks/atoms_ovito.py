"""OVITO's polyhedral template matching (PTM).

As a script, it classifies a trajectory: ``python atoms_ovito.py INPUT OUTPUT``.
"""

import os
import sys

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
os.environ.setdefault("OVITO_THREAD_COUNT", "1")

import numpy as np
from ase import Atoms
from ovito.data import DataCollection
from ovito.io import export_file, import_file
from ovito.modifiers import PolyhedralTemplateMatchingModifier

RMSD_CUTOFF = 0.15
# The nn-class label of OVITO's other, FCC, HCP, BCC, icosahedral, simple cubic and diamond types.
_NN_CLASS_LABELS = np.array([5, 2, 3, 1, 5, 8, 6, 7])


def make_data_collection(atoms: Atoms) -> DataCollection:
    """Return the cell and positions of `atoms` in OVITO's representation."""
    data = DataCollection()
    data.create_cell(np.column_stack([*atoms.cell, np.zeros(3)]), pbc=tuple(map(bool, atoms.pbc)))
    data.create_particles().create_property("Position", data=atoms.positions)
    return data


def classify_with_ptm(
    data: DataCollection, include_open_lattices: bool = False, rmsd_cutoff: float = RMSD_CUTOFF
) -> np.ndarray:
    """Return the structure of each atom in `data` as an nn-class label, of shape (atom_count,).

    `include_open_lattices` adds the simple cubic and diamond templates, which is slower. An
    `rmsd_cutoff` of 0 disables the cutoff.
    """
    result, modifier = data.clone(), PolyhedralTemplateMatchingModifier(rmsd_cutoff=rmsd_cutoff)
    for structure_type in (5, 6, 7):
        modifier.structures[structure_type].enabled = include_open_lattices
    result.apply(modifier)
    return _NN_CLASS_LABELS[result.particles["Structure Type"][...]]


if __name__ == "__main__":
    pipeline = import_file(sys.argv[1])
    pipeline.modifiers.append(PolyhedralTemplateMatchingModifier(rmsd_cutoff=RMSD_CUTOFF))
    columns = ["Particle Identifier", "Particle Type", "Position.X", "Position.Y", "Position.Z"]
    export_file(
        pipeline,
        sys.argv[2],
        "lammps/dump",
        columns=[*columns, "Structure Type"],
        multiple_frames=True,
    )
