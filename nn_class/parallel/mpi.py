"""Workers that an MPI launcher started. mpi4py is loaded only under a launcher."""

import os
from collections.abc import Sequence
from typing import Any, cast, override
lazy from importlib.metadata import distributions

import numpy as np
lazy from mpi4py import MPI

from nn_class.arrays import Floats
from nn_class.errors import UserError
from nn_class.parallel.communicator import SERIAL, Communicator
from nn_class.parallel.fork import get_cpu_count
from nn_class.parallel.launchers import LaunchInfo, detect_launcher, is_rank_subprocess


class MpiCommunicator(Communicator):
    """A wrapper of an mpi4py communicator."""

    def __init__(self, mpi_comm: MPI.Intracomm) -> None:
        self._mpi_comm, self.rank, self.size = mpi_comm, mpi_comm.Get_rank(), mpi_comm.Get_size()

    @override
    def send(self, message: object, rank: int) -> None:
        self._mpi_comm.send(message, rank)

    @override
    def receive(self, rank: int) -> Any:
        return self._mpi_comm.recv(source=rank)

    @override
    def abort(self, exit_status: int) -> None:
        self._mpi_comm.Abort(exit_status)

    @override
    def broadcast[T](self, value: T) -> T:
        return cast("T", self._mpi_comm.bcast(value))

    @override
    def allgather[T](self, value: T) -> list[T]:
        return self._mpi_comm.allgather(value)

    @override
    def alltoall[T](self, send_buffers: Sequence[T]) -> list[T]:
        return self._mpi_comm.alltoall(send_buffers)

    @override
    def broadcast_array(self, array: Floats) -> Floats:
        self._mpi_comm.Bcast(array)
        return array

    @override
    def reduce_sum(self, array: Floats) -> Floats:
        total = np.empty_like(array)
        self._mpi_comm.Reduce(array, total)
        return total


def create_communicator() -> Communicator:
    """Connect the processes that the launcher started, or return `SERIAL` without a launcher.

    Raises:
        UserError: No MPI library can be loaded, or the library does not match the launcher.
    """
    launch = detect_launcher()
    if launch == LaunchInfo() or os.environ.get("NN_CLASS_MPI") == "0" or is_rank_subprocess():
        return SERIAL
    if _is_open_mpi_required():
        os.environ.setdefault("MPI4PY_MPIABI", "openmpi")
    if _is_oversubscribed():
        # Otherwise a waiting MPICH rank busy-waits on a core that another rank needs.
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
    try:
        size = MPI.COMM_WORLD.Get_size()  # resolves the lazy import, which initialises MPI
    except (ImportError, RuntimeError) as error:
        if launch.size == 1:
            return SERIAL  # if there are other ranks, they report the error
        raise UserError(
            "a launcher started several processes, but no MPI library could be loaded "
            f"({str(error).splitlines()[0]})",
            "Load your site's MPI module, or install the 'mpi' extra.",
        ) from None
    if size < launch.size or (launch.is_exact and size > launch.size):
        process_count = launch.size if launch.is_exact else "several"
        library = " ".join(MPI.Get_library_version().split(",")[0].split()[:3])
        raise UserError(
            f"the launcher started {process_count} unconnected copies instead of one MPI job",
            f"Use the mpirun of the loaded MPI library ({library}), or pass the matching "
            "interface to srun: --mpi=pmi2 for MPICH, --mpi=pmix for Open MPI.",
        )
    return MpiCommunicator(MPI.COMM_WORLD)


def _is_open_mpi_required() -> bool:
    """mpi4py prefers the `mpi` extra's MPICH, which supports neither Open MPI's mpirun nor PMIx."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return True
    is_pmix = "PMIX_RANK" in os.environ and not {"PMI_FD", "PMI_PORT"} & os.environ.keys()
    return is_pmix and any(distributions(name="mpich"))


def _is_oversubscribed() -> bool:
    # A rank whose affinity mask has one core is probably bound to a dedicated core.
    core_count = get_cpu_count() if get_cpu_count() > 1 else os.cpu_count() or 1
    return int(os.environ.get("MPI_LOCALNRANKS", "1")) > core_count
