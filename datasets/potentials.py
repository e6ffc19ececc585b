"""The interatomic potentials of the simulations, as LAMMPS commands in metal units."""

import gzip
import os
from pathlib import Path

POTENTIALS_DIRECTORY = Path(os.environ.get("LAMMPS_POTENTIALS", "/usr/share/lammps/potentials"))
SALTS = ("Na Cl", "K Cl", "Li F")  # ionic charges of +1 and -1

_MOLYBDENUM_PATH = Path(__file__).with_name("Mo.eam.alloy.gz")
_POTENTIAL_FILES = {
    "Al": "Al_mm.eam.fs",
    "Au": "Au_u3.eam",
    "Cd Te": "CdTe.sw",
    "Co": "CoAl.eam.alloy",
    "Co Al": "CoAl.eam.alloy",
    "Cu": "Cu_mishin1.eam.alloy",
    "Cu Ni": "CuNi.eam.alloy",
    "Cu Zr": "CuZr_mm.eam.fs",
    "Fe": "Fe_mm.eam.fs",
    "Ga N": "GaN.sw",
    "Ge": "Ge.tersoff",
    "Mg": "Mg_mm.eam.fs",
    "Ni": "Ni_u3.eam",
    "Ni Al": "NiAlH_jea.eam.alloy",
    "Si": "Si.sw",
    "Si EDIP": "Si.edip",
    "Ta": "CuTa.eam.alloy",
    "Ti": "Ti.meam.spline",
    "V": "VFe_mm.eam.fs",
    "V Fe": "VFe_mm.eam.fs",
    "W": "W_zhou.eam.alloy",
    "Zr": "Zr_mm.eam.fs",
}
_PAIR_STYLES = {
    ".alloy": "eam/alloy/opt",
    ".eam": "eam/opt",
    ".edip": "edip",
    ".fs": "eam/fs/opt",
    ".spline": "meam/spline",
    ".sw": "sw",
    ".tersoff": "tersoff",
}
# Epsilon (eV), sigma (Å) and the three-body strength lambda.
# Water is the mW model (Molinero and Moore, J. Phys. Chem. B 113, 4008 (2009)).
_STILLINGER_WEBER_PARAMETERS = {
    "water": (0.268381, 2.3925, 23.15),
    "stiff Si": (2.1683, 2.0951, 25),
}
_LITHIUM_PREFIX = POTENTIALS_DIRECTORY / "Li_Zuo_JPCA2020"
_PAIR_COMMANDS = {
    "Ar": ["pair_style lj/cut 10.2", "pair_modify tail yes", "pair_coeff * * 0.010341 3.4"],
    "Cu Au": [
        "pair_style eam/opt",
        f'pair_coeff 1 1 "{POTENTIALS_DIRECTORY}/Cu_u3.eam"',
        f'pair_coeff 2 2 "{POTENTIALS_DIRECTORY}/Au_u3.eam"',
    ],
    "Kr": ["pair_style morse/opt 8.5", "pair_coeff * * 0.014 1.35 4.05"],
    "Li": [
        "pair_style snap",
        f'pair_coeff * * "{_LITHIUM_PREFIX}.snapcoeff" "{_LITHIUM_PREFIX}.snapparam" Li',
    ],
    # Born-Mayer ions after Tosi and Fumi. Sodium chloride has the constants of the DC3 benchmark.
    "K Cl": [
        "pair_style born/coul/dsf 0.25 8.5",
        "pair_coeff 1 1 0.264 0.337 2.926 15.2 0",
        "pair_coeff 1 2 0.211 0.337 3.048 30 0",
        "pair_coeff 2 2 0.158 0.337 3.170 77.7 0",
    ],
    "Li F": [
        "pair_style born/coul/dsf 0.33 6.5",
        "pair_coeff 1 1 0.422 0.299 1.632 0 0",
        "pair_coeff 1 2 0.290 0.299 1.995 0.5 0",
        "pair_coeff 2 2 0.158 0.299 2.358 9 0",
    ],
    "Na Cl": [
        "pair_style born/coul/long 10 8",
        "pair_coeff 1 1 0.2640625 0.317 2.340 1.05 0.5",
        "pair_coeff 1 2 0.21125 0.317 2.755 7 8.6875",
        "pair_coeff 2 2 0.1584375 0.317 3.170 72.5 145.625",
        "kspace_style ewald 1e-4",
    ],
}


def make_pair_commands(name: str, elements: str, directory: Path) -> list[str]:
    """Return the LAMMPS commands for the potential `name` and the space-separated `elements`.

    Potential files that LAMMPS does not include are written to `directory`.
    """
    if name in _PAIR_COMMANDS:
        return _PAIR_COMMANDS[name]
    if name == "Mo":
        path = directory / _MOLYBDENUM_PATH.stem
        path.write_bytes(gzip.decompress(_MOLYBDENUM_PATH.read_bytes()))
    elif name in _STILLINGER_WEBER_PARAMETERS:
        path, (epsilon, sigma, lambda_) = (
            directory / "custom.sw",
            _STILLINGER_WEBER_PARAMETERS[name],
        )
        shared_parameters = "1.2 -0.333333333333 7.049556277 0.6022245584 4 0 0"
        path.write_text(
            f"{elements} " * 3 + f"{epsilon} {sigma} 1.8 {lambda_} {shared_parameters}\n"
        )
    else:
        path = POTENTIALS_DIRECTORY / _POTENTIAL_FILES[name]
    element_mapping = "" if path.suffix == ".eam" else elements
    return [
        f"pair_style {_PAIR_STYLES[path.suffix]}",
        f'pair_coeff * * "{path.resolve()}" {element_mapping}',
    ]
