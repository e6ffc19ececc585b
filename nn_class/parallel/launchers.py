"""Detection of the MPI launcher that started this process, from environment variables."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# (rank variable, size variable, is_exact). Launchers that run inside another launcher's job come
# first. is_exact is False if the size variable is missing or counts only this node's ranks.
_LAUNCHER_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", True),
    ("PMI_RANK", "PMI_SIZE", True),  # MPICH, Intel MPI, srun --mpi=pmi2, Flux
    ("PMI_ID", "MPI_LOCALNRANKS", False),  # mpiexec -pmi-port
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", True),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", True),
    ("PALS_RANKID", "PALS_LOCAL_SIZE", False),
    ("PMIX_RANK", "", False),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", True),
)
_LAUNCHER_PROGRAM = re.compile(r"hydra_|mpiexec|mpirun|[op]rted|prterun|srun|slurmstepd|flux|palsd")


class LaunchInfo(NamedTuple):
    """This process's rank, and the number of ranks, which is a lower bound unless `is_exact`."""

    rank: int = 0
    size: int = 1
    is_exact: bool = True


def detect_launcher() -> LaunchInfo:
    """Return the rank and size that the innermost launcher set, or the serial defaults."""
    for rank_key, size_key, is_exact in _LAUNCHER_VARIABLES:
        if not os.environ.get(size_key if is_exact else rank_key, "").isdecimal():
            continue
        if rank_key == "PMIX_RANK" and os.environ.get("PMIX_NAMESPACE", "").startswith("slurm."):
            continue  # Slurm's variables also give the size
        if rank_key == "SLURM_PROCID" and "SLURM_PTY_PORT" in os.environ:
            continue  # a shell from `srun --pty` has the step's variables, but starts one process
        rank = int(os.environ.get(rank_key, "0"))
        return LaunchInfo(rank, max(rank + 1, int(os.environ.get(size_key, "1"))), is_exact)
    return LaunchInfo()


def is_rank_subprocess() -> bool:
    """Return whether the launcher's variables were inherited from a parent that is an MPI rank."""
    if os.environ.get("PMI_FD", "").isdecimal() and not _is_socket(int(os.environ["PMI_FD"])):
        return True
    with suppress(OSError):  # /proc exists only on Linux, and hides other users' processes
        pid = os.getppid()
        while pid > 1:
            directory = Path("/proc", str(pid))
            stat_line = (directory / "stat").read_text("latin-1")
            program_name, _, fields = stat_line.partition("(")[2].rpartition(")")
            if _LAUNCHER_PROGRAM.match(program_name) or not _has_same_rank(directory):
                break
            if re.search(rb"/libmpi(ch|_\w+)?\.so", (directory / "maps").read_bytes()):
                return True
            pid = int(fields.split()[1])
    return False


def _has_same_rank(process_directory: Path) -> bool:
    environment = (process_directory / "environ").read_bytes().split(b"\0")
    rank_keys = (key for key, _, _ in _LAUNCHER_VARIABLES if key in os.environ)
    return all(os.fsencode(f"{key}={os.environ[key]}") in environment for key in rank_keys)


def _is_socket(file_descriptor: int) -> bool:
    with suppress(OSError):
        return stat.S_ISSOCK(os.fstat(file_descriptor).st_mode)
    return False
