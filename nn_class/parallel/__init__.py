"""One communicator interface for serial, forked and MPI workers."""

from nn_class.parallel.communicator import SERIAL, Communicator
from nn_class.parallel.fork import fork_workers, get_cpu_count, resolve_worker_count

__all__ = ["SERIAL", "Communicator", "fork_workers", "get_cpu_count", "resolve_worker_count"]
