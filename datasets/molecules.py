"""Molecular dynamics of crystalline and liquid rigid water (SPC/E) and benzene (OPLS-AA)."""

import shutil
import subprocess
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from nn_class.arrays import Floats


class ForceField(NamedTuple):
    """The force field of a rigid molecule.

    Attributes:
        types: The type of each atom, from 1.
        parameters: Each type's mass (g/mol), charge (e), epsilon (kcal/mol) and sigma (Å).
        liquid_volume: The volume per molecule in the liquid, in Å³.
    """

    types: list[int]
    parameters: list[tuple[float, float, float, float]]
    liquid_volume: float


WATER = ForceField([1, 2, 2], [(15.999, -0.8476, 0.1553, 3.166), (1.008, 0.4238, 0, 1)], 30)
BENZENE = ForceField(
    [1] * 6 + [2] * 6, [(12.011, -0.115, 0.07, 3.55), (1.008, 0.115, 0.03, 2.42)], 148
)
_FCC_SITES = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2

# Positions of shape (molecule_count, atoms_per_molecule, 3) and box lengths of shape (3,), in Å.
type Configuration = tuple[Floats, Floats]


def _tile_unit_cell(
    scaled_positions: Floats, cell_lengths: Floats, repeats: tuple[int, int, int]
) -> tuple[Floats, Floats]:
    shifts = np.array(list(np.ndindex(repeats)))
    return ((shifts[:, None] + scaled_positions) * cell_lengths).reshape(
        -1, 3
    ), cell_lengths * repeats


def build_ice(stacking: str, rng: np.random.Generator) -> Configuration:
    """Return proton-disordered ice with the layer sequence `stacking`: ABAB is Ih, ABC is Ic."""
    sites = [
        (centring, centring + "ABC".index(letter) / 3, (layer_index + height) / len(stacking))
        for layer_index, letter in enumerate(stacking)
        for centring, height in product((0, 0.5), (1 / 8, 7 / 8))
    ]
    cell_lengths = np.array([4.49, 7.78, 3.665 * len(stacking)])
    oxygens, box_lengths = _tile_unit_cell(np.array(sites), cell_lengths, (4, 3, 1))
    vectors = oxygens - oxygens[:, None]
    vectors -= np.rint(vectors / box_lengths) * box_lengths
    is_unassigned = np.abs(np.linalg.norm(vectors, axis=2) - 2.75) < 0.3
    bonds: list[list[Floats]] = [[] for _ in oxygens]
    # A closed walk leaves each oxygen as often as it enters, which satisfies the ice rules.
    for donor in range(len(oxygens)):
        while is_unassigned[donor].any():
            acceptor = rng.choice(np.flatnonzero(is_unassigned[donor]))
            is_unassigned[donor, acceptor] = is_unassigned[acceptor, donor] = False
            bonds[donor].append(vectors[donor, acceptor] / np.linalg.norm(vectors[donor, acceptor]))
            donor = acceptor
    return np.concatenate([oxygens[:, None], oxygens[:, None] + bonds], axis=1), box_lengths


def build_benzene() -> Configuration:
    """Return benzene form I, in the space group Pbca."""
    angles = np.arange(6) * np.pi / 3
    ring = np.column_stack([np.cos(angles), np.sin(angles), np.zeros(6)])
    planar_molecule, cell_lengths = np.vstack([1.40 * ring, 2.48 * ring]), np.array([7.4, 9.4, 6.8])
    carbons = np.array([[-0.057, 0.139, -0.005], [-0.134, 0.046, 0.126]]) * cell_lengths
    oriented_molecule = Rotation.align_vectors(carbons, planar_molecule[:2])[0].apply(
        planar_molecule
    )
    centres, box_lengths = _tile_unit_cell(_FCC_SITES, cell_lengths, (3, 3, 3))
    axis_signs = np.resize([[1, 1, 1], [-1, 1, -1], [-1, -1, 1], [1, -1, -1]], centres.shape)
    return centres[:, None] + oriented_molecule * axis_signs[:, None], box_lengths


def simulate_molecules(
    path: Path,
    force_field: ForceField,
    configuration: Configuration,
    temperature: int,
    is_liquid: bool,
) -> None:
    """Simulate `configuration` at `temperature` in K, and write ten frames 0.2 ps apart to `path`.

    If `is_liquid`, the system is melted at `force_field.liquid_volume`. Otherwise it is at 1 atm.
    """
    positions, box_lengths = configuration
    if is_liquid:
        scale = (force_field.liquid_volume * len(positions) / box_lengths.prod()) ** (1 / 3)
        positions = positions + (scale - 1) * positions.mean(axis=1, keepdims=True)
        box_lengths = box_lengths * scale
    lines = ["", "", f"{positions.size // 3} atoms", f"{len(force_field.parameters)} atom types"]
    lines += [f"0 {edge} {axis}lo {axis}hi" for edge, axis in zip(box_lengths, "xyz", strict=True)]
    lines += ["", "Atoms", ""]
    for atom_id, (molecule_index, atom_index) in enumerate(
        product(*map(range, positions.shape[:2])), 1
    ):
        atom_type, (x, y, z) = force_field.types[atom_index], positions[molecule_index, atom_index]
        charge = force_field.parameters[atom_type - 1][1]
        lines.append(f"{atom_id} {molecule_index + 1} {atom_type} {charge} {x} {y} {z}")
    script = ["units real", "atom_style full", "read_data start.data"]
    script += ["pair_style lj/cut/coul/dsf 0.2 8.5", "pair_modify mix geometric"]
    for atom_type, (mass, _, epsilon, sigma) in enumerate(force_field.parameters, 1):
        script += [
            f"mass {atom_type} {mass}",
            f"pair_coeff {atom_type} {atom_type} {epsilon} {sigma}",
        ]
    script += ["neigh_modify exclude molecule/intra all delay 0", "neighbor 1 bin", "timestep 4"]
    script += [f"velocity all create {temperature} {temperature}"]
    if is_liquid:
        melting_fix = "fix 1 all rigid/small molecule langevin 1500 1500 100 1"
        script += [melting_fix, "timestep 2", "run 1500", "unfix 1", "timestep 4"]
        thermostat = f"langevin {temperature} {temperature} 300 {temperature}"
        script += [f"fix 1 all rigid/small molecule {thermostat}"]
    else:
        thermostat = f"temp {temperature} {temperature} 100"
        script += [f"fix 1 all rigid/npt/small molecule {thermostat} aniso 1 1 1000"]
    script += ["run 1000", "dump 1 all custom 50 out.dump id mol type x y z", "run 450"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        Path(temporary_directory, "start.data").write_text("\n".join(lines) + "\n")
        Path(temporary_directory, "in.run").write_text("\n".join(script) + "\n")
        command = ["lmp", "-in", "in.run", "-log", "none"]
        process = subprocess.run(command, cwd=temporary_directory, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(f"LAMMPS failed on '{path}':\n{process.stdout[-2000:]}")
        shutil.move(Path(temporary_directory, "out.dump"), path)


def ensure_trajectory(directory: Path, molecule: str, phase: str, temperature: int) -> Path:
    """Return the path of a trajectory in `directory`, simulating it if the file is missing.

    `molecule` is "water" or "benzene", and `phase` is "liquid", "Ih", "Ic" or "I". `temperature` is
    in K, and is also the random seed.
    """
    path = directory / f"{molecule}_{phase}_{temperature}.dump"
    if not path.exists():
        if molecule == "water":
            stacking = "ABCABC" if phase == "Ic" else "ABABAB"
            force_field, configuration = (
                WATER,
                build_ice(stacking, np.random.default_rng(temperature)),
            )
        else:
            force_field, configuration = BENZENE, build_benzene()
        simulate_molecules(path, force_field, configuration, temperature, phase == "liquid")
    return path
