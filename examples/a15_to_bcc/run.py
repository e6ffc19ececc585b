"""Transform A15 molybdenum to BCC at 600 K, with a moving restraint on a network's BCC fraction.

Run ``python run.py`` or ``mpirun -n 2 python run.py``. Output goes to the working directory.
"""

import gzip
from pathlib import Path

import numpy as np
from mpi4py import MPI  # import first, because it loads the MPI library that LAMMPS needs

from lammps import lammps  # isort: skip

from nn_class import Classifier
from nn_class.plots.colvar import plot_log
from nn_class.sampling import PhaseFraction, Restraint, attach

EXAMPLES = Path(__file__).resolve().parent.parent
is_root = MPI.COMM_WORLD.rank == 0

if is_root:
    compressed_files = {
        "Mo.eam.alloy": "../datasets/Mo.eam.alloy.gz",
        "before.dump": "interface.dump.gz",
    }
    for name, source in compressed_files.items():
        Path(name).write_bytes(gzip.decompress((EXAMPLES / source).read_bytes()))

table = np.loadtxt(EXAMPLES / "train.dat")
phases = np.array(["BCC", "FCC", "HCP", "A15", "disordered"])[table[:, 14:].argmax(axis=1)]
classifier = Classifier(comm=MPI.COMM_WORLD).fit(table[:, :14], phases)
bcc_fraction = PhaseFraction("BCC", weights=classifier, descriptors="prl")

lmp = lammps()
lmp.commands_string("""
    units metal
    region box block 0 1 0 1 0 1
    create_box 1 box
    read_dump before.dump 700 x y z add keep
    reset_timestep 0
    pair_style eam/alloy
    pair_coeff * * Mo.eam.alloy Mo
    timestep 0.004
    velocity all create 600 1 loop geom
    fix barostat all nph aniso 0 0 2.0
    fix thermostat all langevin 600 600 0.3 1 zero yes
    thermo 250
""")
restraint = Restraint(bcc_fraction, at=1.0, strength=3000, steps=2500)
with attach(lmp, restraint, log="COLVAR", every=50):
    lmp.command("run 3000")

# Continue without the bias, to check that the BCC crystal is stable.
lmp.commands_list(["run 1500", "write_dump all custom after.dump id type x y z"])
if is_root:
    plot_log("COLVAR", "COLVAR.png")
    print("See COLVAR.png, and run: nn-class classify before.dump after.dump")
