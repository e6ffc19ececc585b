"""Checkerboard Metropolis sampling, vectorised over chains.

States are bytes of shape (sites, chains), with the sites sorted by colour. No two sites of a
colour are neighbours, so one pass over contiguous memory updates them all, in every chain.
"""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nn_class.arrays import Floats, Integers, allocate_aligned
from nn_class.errors import UserError
from nn_class.parallel import signals
from nn_class.spins.model import Model, validate_sampling_arguments

type Bytes = NDArray[np.uint8]

# A move is attempted if a random byte is below this. If every move were attempted, spins whose
# flip costs no energy would flip synchronously, and high-temperature chains would never mix.
_ATTEMPT_THRESHOLD = np.uint8(248)
_BLOCK_SITE_COUNT = 1 << 18  # with the work buffers, about the size of one core's cache
_MAX_BLOCK_CHAIN_COUNT = 2048


class MetropolisChains:
    """One chain for each of `beta`, on a `size` x `size` lattice, started from a ground state.

    With `mixed_start`, half of each lattice is initially random. Either phase can then grow
    without nucleation, which removes most of the hysteresis of a first-order transition.
    """

    def __init__(
        self, model: Model, size: int, beta: Floats, rng: np.random.Generator, mixed_start: bool
    ) -> None:
        self._model, self._size, self._rng = model, size, rng
        self._site_order, self._sublattices = _build_sublattices(size)
        # The Ising model is sampled as the equivalent Potts model, whose state 0 is spin +1.
        potts = model if model.potts else Model(2 * model.coupling, 2 * model.field, 2)
        state_count, chain_count = potts.state_count, len(beta)
        states = np.repeat(_find_ground_state(potts, size).reshape(-1, 1), chain_count, axis=1)
        if mixed_start:
            first_half = states[: size * (size // 2)]
            first_half[:] = rng.integers(state_count, size=first_half.shape, dtype=np.uint8)
        self._states = allocate_aligned(states.shape, np.uint8).view(np.uint8)
        self._states[:] = states[self._site_order]
        site_counts = [neighbours.shape[1] for _, neighbours in self._sublattices]
        buffers = allocate_aligned((6, max(site_counts), chain_count), np.uint8).view(np.uint8)
        self._buffers = [tuple(buffers[:, :site_count]) for site_count in site_counts]
        # Each table row holds a different value for each chain, so that chains are uncorrelated.
        offsets = rng.integers(256, size=chain_count, dtype=np.uint8)
        low_bytes = np.add.outer(np.arange(256, dtype=np.uint8), offsets)
        self._acceptance_tables = list(_build_acceptance_tables(potts, beta, low_bytes))
        if state_count > 2:
            shifts = np.tile(np.arange(1, state_count, dtype=np.uint8), 128 // (state_count - 1))
            self._shifts = rng.permuted(np.tile(shifts, (chain_count, 1)), axis=1).T.copy()

    def run_sweeps(self, sweep_count: int) -> None:
        """Propose `sweep_count` moves for each spin of each chain."""
        for _ in range(sweep_count):
            signals.raise_if_interrupted()
            for (sites, neighbours), buffers in zip(self._sublattices, self._buffers, strict=True):
                self._update_sublattice(self._states[sites], neighbours, *buffers)

    def get_spins(self) -> Integers:
        """Return the current configurations, (chains, size, size), as int8."""
        states = np.empty_like(self._states)
        states[self._site_order] = self._states
        spins = np.ascontiguousarray(states.T).view(np.int8).reshape(-1, self._size, self._size)
        return spins if self._model.potts else 1 - 2 * spins

    def _update_sublattice(self, states: Bytes, neighbours: Integers, *buffers: Bytes) -> None:
        """Propose a move for every spin of one colour.

        Random numbers dominate the run time, so each update draws only the high byte of a 16-bit
        number. The low byte and the proposal come from tables, of which each site draws a row.
        Each individual chain is still an exact Metropolis chain.
        """
        scratch, mask, cost, proposals, cost_limit, field_limit = buffers
        bool_mask, state_count = mask.view(np.bool_), self._model.state_count
        random_bits: Any = self._rng.bit_generator.random_raw(len(states) + states.size // 8 + 1)
        high_bytes = random_bits[len(states) :].view(np.uint8)[: states.size].reshape(states.shape)
        site_bits = random_bits[: len(states)].view(np.int64)
        if state_count == 2:
            self._compute_flip_costs(states, neighbours, cost, scratch)
        else:
            self._shifts.take((site_bits >> 8) % len(self._shifts), 0, proposals, "clip")
            proposals += states
            # Reduce modulo state_count, using the wrap-around of unsigned bytes.
            np.subtract(proposals, state_count, out=mask)
            np.minimum(proposals, mask, out=proposals)
            self._compute_move_costs(states, proposals, neighbours, cost, scratch, mask)

        table_rows = site_bits & 255
        for move_type, (downhill_count, thresholds) in enumerate(self._acceptance_tables):
            limit = field_limit if move_type else cost_limit
            np.less(high_bytes, _ATTEMPT_THRESHOLD, out=bool_mask)
            np.multiply(mask, downhill_count, out=limit)
            for threshold in thresholds:
                np.less(high_bytes, threshold.take(table_rows, 0, scratch, "clip"), out=bool_mask)
                limit += mask
            if move_type:  # use field_limit where the move leaves (1) or enters (2) state 0
                np.equal(states if move_type == 1 else proposals, 0, out=bool_mask)
                field_limit -= cost_limit
                field_limit *= mask
                cost_limit += field_limit
        np.less(cost, cost_limit, out=bool_mask)
        if state_count > 2:
            proposals ^= states
            mask *= proposals
        states ^= mask

    def _compute_flip_costs(
        self, states: Bytes, neighbours: Integers, cost: Bytes, scratch: Bytes
    ) -> None:
        """Fill `cost` with the number of satisfied bonds of each two-state spin, 0 to 4."""
        self._states.take(neighbours[0], 0, cost, "clip")
        for indices in neighbours[1:]:
            cost += self._states.take(indices, 0, scratch, "clip")
        # Where bonds to state 0 are the satisfied ones, the mask is 255 and maps cost to 4 - cost.
        is_ferromagnet = self._model.coupling > 0
        mask = np.subtract(states, 1, scratch) if is_ferromagnet else np.negative(states, scratch)
        cost ^= mask
        mask &= 5
        cost += mask

    def _compute_move_costs(
        self, states: Bytes, proposals: Bytes, neighbours: Integers, cost: Bytes, *buffers: Bytes
    ) -> None:
        """Fill `cost` with 4 plus the net number of satisfied bonds that a move breaks, 0 to 8."""
        scratch, mask = buffers
        bool_mask, is_ferromagnet = mask.view(np.bool_), self._model.coupling > 0
        cost.fill(4)
        for indices in neighbours:
            self._states.take(indices, 0, scratch, "clip")
            np.equal(scratch, states if is_ferromagnet else proposals, out=bool_mask)
            cost += mask
            np.equal(scratch, proposals if is_ferromagnet else states, out=bool_mask)
            cost -= mask


def _build_acceptance_tables(
    potts: Model, beta: Floats, low_bytes: Bytes
) -> Iterator[tuple[np.uint8, list[Bytes]]]:
    """Tabulate min(1, exp(-beta dH)) as thresholds that decrease with the cost of a move.

    A move is accepted if its cost is less than the number of thresholds above its random number,
    so a few comparisons replace an exponential. Each table is the number of costs with dH <= 0,
    and the other costs' thresholds for `low_bytes`, (256, chains). A nonzero field needs a table
    for each move type: between nonzero states (if q > 2), out of state 0, and into state 0.
    """
    is_binary = potts.state_count == 2
    broken_bond_counts = np.arange(-4, 5, 2 if is_binary else 1)
    field_signs = [-1, 1] if is_binary else [0, 1, -1]
    for field_sign in field_signs if potts.field else [0]:
        energy_changes = abs(potts.coupling) * broken_bond_counts + potts.field * field_sign
        probabilities = np.exp(-np.outer(energy_changes[energy_changes > 0], beta))
        thresholds = np.rint(256.0 * _ATTEMPT_THRESHOLD * probabilities).astype(np.uint16)
        high_bytes = (thresholds[:, None] + low_bytes) >> 8
        yield np.uint8((energy_changes <= 0).sum()), list(high_bytes.astype(np.uint8))


@cache
def _build_sublattices(size: int) -> tuple[Integers, list[tuple[slice, Integers]]]:
    """Return the sites sorted by colour, and each colour's slice and neighbours (4, sites)."""
    axis_colours = np.arange(size) % 2
    colour_count = 2 + size % 2  # a cycle of odd length needs a third colour
    axis_colours[-1] = colour_count - 1
    colours = (np.add.outer(axis_colours, axis_colours) % colour_count).ravel()
    order = np.argsort(colours, kind="stable")
    ranks = np.argsort(order).reshape(size, size)
    neighbours = np.array([np.roll(ranks, step, axis).flat for axis in (0, 1) for step in (1, -1)])
    bounds = np.searchsorted(colours[order], np.arange(colour_count + 1))
    return order, [(slice(i, j), neighbours[:, order[i:j]].copy()) for i, j in pairwise(bounds)]


def _find_ground_state(potts: Model, size: int) -> Bytes:
    """Return the uniform or checkerboard configuration (size, size) of lowest energy."""
    parity = np.indices((size, size)).sum(0) % 2
    candidates = np.array([0 * parity, 0 * parity + 1, parity, (parity + 1) % potts.state_count])
    return np.asarray(candidates[potts.energy(candidates).argmin()], np.uint8)


def make_rng(seed: int, *spawn_key: int) -> np.random.Generator:
    """Return a generator whose stream is independent for each `seed` and `spawn_key`."""
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=spawn_key)))


def sample(
    model: Model, size: int, beta: ArrayLike, *, sweeps: int = 1000, seed: int = 0
) -> Integers:
    """Run one Metropolis chain from a ground state for each inverse temperature.

    Args:
        model, size, sweeps, seed: As in `find_transition`.
        beta: Inverse temperatures, (samples,).

    Returns:
        The final configuration of each chain, (samples, size, size), as int8.

    Raises:
        UserError: If an argument is out of range.

    Example:
        >>> from nn_class.spins import Model
        >>> sample(Model(potts=3), 8, [0.5, 1.0], sweeps=100).shape
        (2, 8, 8)
    """
    validate_sampling_arguments(size, seed, sweeps)
    beta = np.atleast_1d(np.asarray(beta, float))
    if beta.ndim > 1 or not (np.isfinite(beta) & (beta >= 0)).all():
        raise UserError(f"beta must be finite, non-negative and at most 1-D, got {beta}")
    spins = np.empty((len(beta), size, size), np.int8)
    block_size = min(max(_BLOCK_SITE_COUNT // size**2 // 64, 1) * 64, _MAX_BLOCK_CHAIN_COUNT)
    for start in range(0, len(beta), block_size):
        block, rng = slice(start, start + block_size), make_rng(seed, size, start)
        chains = MetropolisChains(model, size, beta[block], rng, mixed_start=False)
        chains.run_sweeps(sweeps)
        spins[block] = chains.get_spins()
    return spins
