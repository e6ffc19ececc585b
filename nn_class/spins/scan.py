"""Samples of one lattice size over a range of beta, divided into independent runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nn_class.arrays import Floats, Integers
from nn_class.errors import UserError
from nn_class.logger import ProgressCallback, ignore_progress
from nn_class.parallel import SERIAL, Communicator, fork_workers, resolve_worker_count
from nn_class.parallel.threads import limit_blas_threads
from nn_class.spins.beta_estimator import count_patterns
from nn_class.spins.configurations import Configurations
from nn_class.spins.metropolis import MetropolisChains, make_rng
from nn_class.spins.model import BetaWindow, Model

RUN_COUNT = 8
BETA_COUNT = 32  # values of beta in a sampled scan
_MIN_BIN_COUNT, _MAX_BIN_COUNT, _MIN_BIN_SIZE = 4, 256, 4
_COARSE_SNAPSHOT_COUNT, _FINE_SNAPSHOT_COUNT, _STORED_SNAPSHOT_COUNT = 4, 48, 4  # per chain


@dataclass(frozen=True, eq=False)
class BetaScan:
    """Samples from `RUN_COUNT` runs, binned by beta. Each bin has samples from several runs."""

    beta: Floats  # (samples,)
    bin_indices: Integers  # (samples,), increasing with beta
    run_indices: Integers  # (samples,)
    pattern_counts: Floats  # (samples, 15)
    spins: Integers  # (stored, L, L), for the samples at `stored_indices`
    stored_indices: Integers

    @property
    def size(self) -> int:
        return int(self.spins.shape[1])

    def shuffle_labels(self, rng: np.random.Generator) -> Self:
        """Return a copy whose beta, bin and run labels are permuted by `rng`."""
        order = rng.permutation(len(self.beta))
        bins, runs = self.bin_indices[order], self.run_indices[order]
        return replace(self, beta=self.beta[order], bin_indices=bins, run_indices=runs)


def bin_configurations(data: Configurations) -> BetaScan:
    """Bin `data` by beta. Runs are contiguous in each bin, as adjacent samples may correlate."""
    _, ranks, multiplicities = np.unique(data.beta, return_inverse=True, return_counts=True)
    min_bin_size = _MIN_BIN_SIZE
    if len(multiplicities) > _MAX_BIN_COUNT:
        min_bin_size = max(min_bin_size, len(ranks) // _MAX_BIN_COUNT)
    bin_by_rank, bin_count, bin_size = np.empty_like(multiplicities), 0, 0
    for rank, multiplicity in enumerate(multiplicities.tolist()):
        bin_by_rank[rank] = bin_count
        bin_size += multiplicity
        if bin_size >= min_bin_size:
            bin_count, bin_size = bin_count + 1, 0
    if bin_count < _MIN_BIN_COUNT:
        raise UserError(
            f"too few samples to locate a peak: {len(ranks):,} at {len(multiplicities):,} values",
            f"Pass at least {_MIN_BIN_COUNT} values of the control parameter with {_MIN_BIN_SIZE} "
            "samples each; 20 values with 100 each are recommended.",
        )
    bins = np.minimum(bin_by_rank, bin_count - 1)[ranks]
    sizes = np.bincount(bins)
    offsets = np.argsort(np.argsort(bins, kind="stable")) - (np.cumsum(sizes) - sizes)[bins]
    runs = (offsets * RUN_COUNT // sizes[bins] + bins) % RUN_COUNT  # small bins omit different runs
    pattern_counts = count_patterns(data.states)
    return BetaScan(data.beta, bins, runs, pattern_counts, data.states, np.arange(len(bins)))


@dataclass(frozen=True)
class BetaScanner:
    """Samples `model` at `BETA_COUNT` evenly spaced values of beta, with runs spread on `comm`."""

    model: Model
    sweep_count: int | None  # per chain; None scales it with the model and the size
    seed: int
    shuffle: bool
    comm: Communicator

    def run_coarse_scan(self, size: int, window: BetaWindow, iteration: int) -> BetaScan:
        """Sample `window` at lattice `size` with short chains. `iteration` counts from 0."""
        sweep_count = self._resolve_sweep_count(size) // 10
        # The first window may include low temperatures, where a mixed start freezes into stripes.
        return self._run_scan(
            size, window, sweep_count, _COARSE_SNAPSHOT_COUNT, iteration + 1, iteration > 0
        )

    def run_fine_scan(self, size: int, window: BetaWindow, progress: ProgressCallback) -> BetaScan:
        """Sample `window` at lattice `size` with full-length chains, and report to `progress`."""
        sweep_count = self._resolve_sweep_count(size)
        return self._run_scan(size, window, sweep_count, _FINE_SNAPSHOT_COUNT, 0, True, progress)

    def _resolve_sweep_count(self, size: int) -> int:
        factor = 3 if self.model.state_count == 2 else 6  # Potts models relax more slowly
        return self.sweep_count or factor * max(size * min(size, 32), 400)

    def _run_scan(
        self,
        size: int,
        window: BetaWindow,
        sweep_count: int,
        snapshot_count: int,
        spawn_key: int,
        mixed_start: bool,
        progress: ProgressCallback = ignore_progress,
    ) -> BetaScan:
        """Take evenly spaced snapshots of the last two thirds of each chain."""
        chain_count = BETA_COUNT * (4 if size < 24 else 2)  # enough to amortise NumPy's overhead
        bins = np.arange(chain_count) % BETA_COUNT
        beta = np.linspace(*window, BETA_COUNT)[bins]
        stored_snapshots = np.linspace(0, snapshot_count - 1, _STORED_SNAPSHOT_COUNT).astype(int)

        def sample_run(run_index: int) -> tuple[Floats, Integers]:
            rng = make_rng(self.seed, size, spawn_key, run_index)
            chains = MetropolisChains(self.model, size, beta, rng, mixed_start)
            chains.run_sweeps(sweep_count // 3)
            counts, stored_spins = [], []
            for snapshot_index in range(snapshot_count):
                chains.run_sweeps(max(round(2 * sweep_count / 3 / snapshot_count), 1))
                spins = chains.get_spins()
                counts.append(count_patterns(spins))
                if snapshot_index in stored_snapshots:
                    stored_spins.append(spins)
            return np.concatenate(counts), np.concatenate(stored_spins)

        runs = self.comm.broadcast(self.comm.map_in_order(sample_run, range(RUN_COUNT), progress))
        counts, spins = map(np.concatenate, zip(*runs, strict=True))
        indices = np.arange(len(counts)).reshape(RUN_COUNT, snapshot_count, chain_count)
        run_indices, _, chain_indices = np.indices(indices.shape).reshape(3, -1)
        labels = beta[chain_indices], bins[chain_indices], run_indices
        scan = BetaScan(*labels, counts, spins, indices[:, stored_snapshots].ravel())
        return scan.shuffle_labels(make_rng(self.seed, size, spawn_key)) if self.shuffle else scan


@contextmanager
def open_worker_pool(workers: int | Communicator | None, task_count: int) -> Iterator[Communicator]:
    """Limit BLAS to one thread, and yield a communicator for independent tasks.

    Args:
        workers: A communicator to use as it is, or a number of processes to fork (None: all CPUs).
        task_count: The upper bound on the number of forked processes.
    """
    with limit_blas_threads():
        if isinstance(workers, Communicator):
            yield workers
        else:
            with fork_workers(SERIAL, min(resolve_worker_count(workers), task_count)) as comm:
                yield comm
