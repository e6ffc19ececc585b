"""The communicator: collective operations among the workers of one job."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from nn_class.arrays import Floats
from nn_class.errors import UserError
from nn_class.logger import ProgressCallback, ignore_progress
from nn_class.parallel import signals


class Communicator:
    """The serial communicator. Subclasses connect more workers by overriding `send` and `receive`.

    The other methods, except `abort`, are collective: all workers must call them in the same order.
    """

    rank = 0
    size = 1

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def send(self, message: object, rank: int) -> None:
        """Send `message` to `rank`, which must be adjacent unless either worker is the root."""
        raise LookupError(f"the serial communicator has no rank {rank}")

    def receive(self, rank: int) -> Any:
        """Return the next message from `rank`."""
        raise LookupError(f"the serial communicator has no rank {rank}")

    def abort(self, exit_status: int) -> None:
        """Terminate all workers with `exit_status`, after a failure on this worker only."""

    def broadcast[T](self, value: T) -> T:
        """Return the root's `value` on every worker."""
        if self.is_root:
            for rank in range(1, self.size):
                self.send(value, rank)
        else:
            value = self.receive(0)
        return value

    def allgather[T](self, value: T) -> list[T]:
        """Return each worker's `value` in rank order, on every worker."""
        return self.broadcast(self._gather_on_root(value))

    def alltoall[T](self, send_buffers: Sequence[T]) -> list[T]:
        """Send item r of `send_buffers` to rank r, and return the received items in rank order."""
        remote_items = [
            None if rank == self.rank else item for rank, item in enumerate(send_buffers)
        ]
        matrix = self._gather_on_root(remote_items)
        for rank in range(1, len(matrix)):
            self.send([row[rank] for row in matrix], rank)
        received_items: list[Any] = [row[0] for row in matrix] if self.is_root else self.receive(0)
        received_items[self.rank] = send_buffers[self.rank]
        return received_items

    def broadcast_array(self, array: Floats) -> Floats:
        """Broadcast a contiguous `array` of the same shape on all workers, possibly in place."""
        return self.broadcast(array)

    def reduce_sum(self, array: Floats) -> Floats:
        """Sum the float64 `array` over the workers. The result is valid on the root only."""
        local_array, *remote_arrays = self._gather_on_root(array)
        return sum(remote_arrays, local_array)

    def allreduce_sum(self, array: Floats) -> Floats:
        """Sum the contiguous float64 `array` over the workers, with the result on every worker."""
        return self.broadcast_array(self.reduce_sum(array))

    @contextmanager
    def synchronize_errors(self) -> Iterator[None]:
        """End the block with a barrier, and raise the lowest rank's `UserError` on all workers."""
        local_error = None
        try:
            yield
        except UserError as error:
            local_error = error
        for rank, rank_error in enumerate(self.allgather(local_error)):
            if rank_error is not None:
                raise local_error if local_error is not None and rank == self.rank else rank_error

    def run_on_root[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the root only, and broadcast its result or its `UserError`."""
        with self.synchronize_errors():
            results = [function()] if self.is_root else []
        return self.broadcast(results)[0]

    def reduce_in_order[T, S](
        self, items: Iterable[T], reducer: Callable[[S, T], S], state: S
    ) -> S:
        """Produce items in parallel and reduce them in sequence. All workers get the final state.

        Args:
            items: Produces this worker's items of the sequence: rank, rank + size, and so on.
            reducer: Returns the next state. It runs on the worker that produced the item.
            state: The initial state, which is passed around the ring of workers.

        Raises:
            UserError: The first error in sequence order, or `Interrupted` after a stop signal.
        """
        iterator = iter(items)
        next_rank, previous_rank = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        has_state = self.is_root
        final_rank: int | None = None
        first_error: UserError | None = None
        while final_rank is None:
            pending_items, local_error = [], None
            try:
                signals.raise_if_interrupted()
                pending_items = list(islice(iterator, 1))
            except UserError as error:
                local_error = error
            if not has_state:
                state, final_rank, first_error = self.receive(previous_rank)
            if final_rank is None and not pending_items:
                final_rank, first_error = self.rank, local_error
            if final_rank is None:
                try:
                    state = reducer(state, pending_items.pop())
                except UserError as error:
                    final_rank, first_error = self.rank, error
            has_state = self.size == 1
            if not has_state and next_rank != final_rank:
                self.send((state, final_rank, first_error), next_rank)
        if first_error is not None:
            raise first_error
        return state

    def map_in_order[T, R](
        self,
        function: Callable[[T], R],
        items: Sequence[T],
        progress: ProgressCallback = ignore_progress,
    ) -> list[R]:
        """Apply a function to items that are assigned to the workers round-robin.

        Args:
            function, items: The same on all workers.
            progress: Receives the completed fraction.

        Returns:
            The results in the order of `items`. Only the root's list is complete.
        """
        local_results: list[R] = []

        def store_result(result_count: int, result: R) -> int:
            local_results.append(result)
            progress((result_count + 1) / len(items))
            return result_count + 1

        self.reduce_in_order(map(function, items[self.rank :: self.size]), store_result, 0)
        results = self._gather_on_root(local_results)
        return [results[i % len(results)][i // len(results)] for i in range(sum(map(len, results)))]

    def _gather_on_root[T](self, value: T) -> list[T]:
        if not self.is_root:
            self.send(value, 0)
            return [value]
        return [value, *(self.receive(rank) for rank in range(1, self.size))]


SERIAL = Communicator()
