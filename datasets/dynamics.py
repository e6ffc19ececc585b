"""Molecular dynamics with LAMMPS. Completed runs are cached in a directory."""

import os
import subprocess
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ase.io
import numpy as np
from ase import Atoms
from ase.data import atomic_masses, atomic_numbers

from datasets.potentials import SALTS, make_pair_commands

_BAROSTATS = {
    "none": "",
    "isotropic": "iso 0 0 1",
    "anisotropic": "aniso 0 0 1",
    "semi-isotropic": "aniso 0 0 1 couple xy",
    "z only": "z 0 0 1",
}


class Stage(NamedTuple):
    """A linear temperature ramp in K. A frame is saved every `dump_interval` steps, unless 0.

    If `is_melting`, the crystal seeds are frozen, or the lower half of the cell if there are none.
    """

    start_temperature: float
    end_temperature: float
    step_count: int
    dump_interval: int = 0
    is_melting: bool = False


@dataclass(frozen=True)
class Run:
    """The specification of one simulation.

    Attributes:
        name: The cache file's stem. It determines the random seed and selects labelling rules, so
            changing it changes the generated data.
        elements: Space-separated symbols, assigned at random unless `initial_atoms` has them.
        initial_atoms: The initial structure, in an orthorhombic cell.
        stages: The temperature schedule.
        phase: The class of all atoms, or None to label each atom by common neighbour analysis.
        barostat: A key of `_BAROSTATS`.
        timestep_fs: The time step in fs.
        spring_constant: The strength in eV/Å² of the springs that tether the crystal seeds (or all
            atoms, if there are no seeds) to their sites. 0 disables them.
        potential: The name in `datasets.potentials`, if it differs from `elements`.
        seed_atom_count: The number of leading atoms that form crystal seeds in a liquid.
    """

    name: str
    elements: str
    initial_atoms: Atoms
    stages: tuple[Stage, ...]
    phase: str | None
    barostat: str = "isotropic"
    timestep_fs: float = 4
    spring_constant: float = 0
    potential: str = ""
    seed_atom_count: int = 0

    @property
    def seed(self) -> int:
        return zlib.crc32(self.name.encode()) % 10**8 + 1

    @property
    def symbols(self) -> list[str]:
        elements = self.elements.split()
        if set(self.initial_atoms.symbols) <= set(elements):
            return list(self.initial_atoms.symbols)
        return np.random.default_rng(self.seed).choice(elements, len(self.initial_atoms)).tolist()


class Snapshot(NamedTuple):
    """A frame, and the same atoms at their positions averaged since the previous frame."""

    atoms: Atoms
    averaged_atoms: Atoms


def simulate_runs(runs: Iterable[Run], cache_directory: Path) -> None:
    """Simulate the `runs` that are not in `cache_directory`, one per available core."""
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(lambda run: simulate_run(run, cache_directory), runs))


def has_pair_style(name: str) -> bool:
    """Return whether the installed LAMMPS supports the pair style `name`."""
    return name in subprocess.run(["lmp", "-h"], capture_output=True, text=True).stdout.split()


def simulate_run(run: Run, cache_directory: Path) -> Path:
    """Simulate `run` unless it is in `cache_directory`, and return the path of its frames."""
    cache_path = cache_directory / f"{run.name}.npz"
    if cache_path.exists():
        return cache_path
    cache_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_directory) as directory_name:
        temporary_directory = Path(directory_name)
        atoms, elements = run.initial_atoms.copy(), run.elements.split()
        atoms.symbols = run.symbols
        atoms.wrap()
        options = {"format": "lammps-data", "specorder": elements, "atom_style": "charge"}
        ase.io.write(temporary_directory / "start.data", atoms, **options)
        (temporary_directory / "in.run").write_text(
            "\n".join(_generate_script(run, temporary_directory)) + "\n"
        )
        process = subprocess.run(
            ["lmp", "-in", "in.run", "-log", "none"],
            cwd=temporary_directory,
            capture_output=True,
            text=True,
        )
        if process.returncode:
            raise RuntimeError(f"LAMMPS failed on '{run.name}':\n{process.stdout[-1000:]}")
        frames = [
            frame
            for path in sorted(temporary_directory.glob("*.dump"))
            for frame in ase.io.read(path, ":")
        ]
        np.savez(
            temporary_directory / "frames.npz",
            edges=[frame.cell.lengths() for frame in frames],
            now=[_get_vector_column(frame, "c_now") for frame in frames],
            mean=[_get_vector_column(frame, "f_mean") for frame in frames],
        )
        (temporary_directory / "frames.npz").replace(cache_path)
    print(f"simulated {run.name}", flush=True)
    return cache_path


def load_snapshots(run: Run, cache_directory: Path) -> list[Snapshot]:
    """Return the frames of `run`, simulating it unless it is in `cache_directory`.

    Atoms are in the order of `run.initial_atoms`.
    """
    make_atoms = partial(Atoms, run.symbols, pbc=True)
    with np.load(simulate_run(run, cache_directory)) as archive:
        return [
            Snapshot(
                make_atoms(scaled_positions=positions, cell=cell_lengths),
                make_atoms(scaled_positions=mean_positions, cell=cell_lengths),
            )
            for cell_lengths, positions, mean_positions in zip(
                archive["edges"], archive["now"], archive["mean"], strict=True
            )
        ]


def _get_vector_column(frame: Atoms, name: str) -> np.ndarray:
    return np.column_stack([frame.arrays[f"{name}[{axis}]"] for axis in (1, 2, 3)])


def _generate_script(run: Run, temporary_directory: Path) -> Iterator[str]:
    yield from ("units metal", "atom_style charge", "read_data start.data")
    yield from make_pair_commands(run.potential or run.elements, run.elements, temporary_directory)
    for atom_type, element in enumerate(run.elements.split(), 1):
        yield f"mass {atom_type} {atomic_masses[atomic_numbers[element]]}"
    if run.elements in SALTS:
        yield from ("set type 1 charge 1", "set type 2 charge -1")
    yield from ("neighbor 1.0 bin", "neigh_modify delay 0 every 2")
    if run.spring_constant:
        yield f"group held id <= {run.seed_atom_count or len(run.initial_atoms)}"
        yield f"fix tether held spring/self {run.spring_constant}"
    else:
        yield "minimize 0 1e-3 20 40"
    yield f"timestep {run.timestep_fs / 1000}"
    # Atoms start on their sites, so half of the kinetic energy becomes potential energy.
    initial_temperature = 1.8 * run.stages[0].start_temperature
    yield f"velocity all create {initial_temperature} {run.seed} mom yes rot yes"
    # Average unwrapped fractional coordinates, which cell fluctuations do not affect.
    yield "compute now all property/atom xs ys zs"
    yield "compute image all property/atom ix iy iz"
    yield from (f"variable s{axis} atom c_now[{axis}]+c_image[{axis}]" for axis in (1, 2, 3))
    yield f"region upper block INF INF INF INF {run.initial_atoms.cell[2, 2] / 2} INF"
    molten_group = f"id > {run.seed_atom_count}" if run.seed_atom_count else "region upper"
    yield f"group molten {molten_group}"
    for stage_index, stage in enumerate(run.stages):
        barostat = "" if stage.is_melting else _BAROSTATS[run.barostat]
        yield "reset_timestep 0"
        group, ensemble = "molten" if stage.is_melting else "all", "npt" if barostat else "nvt"
        temperatures = f"{stage.start_temperature} {stage.end_temperature}"
        yield f"fix move {group} {ensemble} temp {temperatures} 0.1 {barostat}"
        if stage.dump_interval:
            interval = stage.dump_interval
            yield f"fix mean all ave/atom 5 {interval // 5} {interval} v_s1 v_s2 v_s3"
            columns = "id type x y z c_now[*] f_mean[*]"
            yield f"dump out all custom {interval} {stage_index:02}.dump {columns}"
            yield f"dump_modify out sort id delay {interval} format float %.7f"
        yield from (f"run {stage.step_count}", "unfix move")
        if stage.is_melting:  # otherwise the frozen atoms would start far too hot
            next_temperature = run.stages[stage_index + 1].start_temperature
            yield f"velocity all create {next_temperature} {run.seed} mom yes"
        if stage.dump_interval:
            yield from ("undump out", "unfix mean")
