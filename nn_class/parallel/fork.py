"""Workers on one machine without a launcher: forked processes connected by sockets.

Threads would contend for the GIL, because NumPy calls on cache-sized blocks are short.
"""

import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override
lazy from multiprocessing.connection import Connection, Pipe

from nn_class.errors import UserError
from nn_class.parallel.communicator import Communicator
from nn_class.parallel.launchers import detect_launcher
from nn_class.validation import validate_integer

type _ConnectionsByRank = dict[int, Connection[Any, Any]]

_MAX_WORKERS = 128  # four sockets per worker must fit the usual limit of 1,024 open files


class WorkerLostError(Exception):
    """Another worker died. This is not a `UserError`, because those are raised collectively."""


class ForkCommunicator(Communicator):
    """Each worker is connected to the root and to both adjacent ranks."""

    def __init__(self, rank: int, connections: list[_ConnectionsByRank]) -> None:
        self.rank, self.size, self._connections = rank, len(connections), connections[rank]
        # Close the other workers' sockets, so that a worker's exit causes EOF on its peers.
        for sockets in connections[:rank] + connections[rank + 1 :]:
            for socket in sockets.values():
                socket.close()

    @override
    def send(self, message: object, rank: int) -> None:
        try:
            self._connections[rank].send(message)
        except OSError as error:
            raise WorkerLostError from error

    @override
    def receive(self, rank: int) -> Any:
        try:
            return self._connections[rank].recv()
        except (EOFError, OSError) as error:
            raise WorkerLostError from error


def get_cpu_count() -> int:
    """Return the number of cores in this process's affinity mask."""
    return os.process_cpu_count() or 1


def resolve_worker_count(worker_count: int | None, name: str = "workers") -> int:
    """Validate `worker_count`, the option `name`. None selects one worker per available core."""
    if worker_count is None:
        return get_cpu_count()
    return validate_integer(name, worker_count, 1)


def resolve_api_worker_count(workers: int | None) -> int:
    """Limit `workers` to the available cores. None selects all, or one under an MPI launcher."""
    is_launched = workers is None and detect_launcher().size > 1
    return 1 if is_launched else min(resolve_worker_count(workers), get_cpu_count())


@contextmanager
def fork_workers(comm: Communicator, worker_count: int) -> Iterator[Communicator]:
    """Run the block in up to `worker_count` processes. Only the caller continues after it.

    If `comm` already has several workers, it is used unchanged, to avoid oversubscription.
    """
    size = min(worker_count, get_cpu_count(), _MAX_WORKERS)
    if comm.size > 1 or size <= 1:
        yield comm
        return
    connections: list[_ConnectionsByRank] = [{} for _ in range(size)]
    for rank in range(1, size):
        for peer in {0, rank - 1}:
            connections[rank][peer], connections[peer][rank] = Pipe()
    sys.stdout.flush()
    child_pids = []
    for rank in range(1, size):
        if (pid := _fork_process()) == 0:
            exit_status = 1
            try:
                yield ForkCommunicator(rank, connections)
                exit_status = 0
            except UserError, WorkerLostError, MemoryError, KeyboardInterrupt:
                pass  # the root reports these exceptions
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(exit_status)
        child_pids.append(pid)
    try:
        yield ForkCommunicator(0, connections)
    except WorkerLostError:
        hint = "If memory ran out, use fewer workers or request more memory."
        raise UserError("a worker process terminated unexpectedly", hint) from None
    finally:
        for pid in child_pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        for socket in connections[0].values():
            socket.close()


def _fork_process() -> int:
    """Fork without Python's warning that the child may deadlock on another thread's lock.

    Workers use their own files and sockets, and exit through `os._exit`. They share only the locks
    of imports, malloc and OpenBLAS with other threads, and those are reinitialised in a child.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        return os.fork()
