import itertools
from functools import partial

import numpy as np
import pytest
from scipy.special import logsumexp

from nn_class.errors import UserError
from nn_class.spins import Model, sample
from nn_class.spins.metropolis import MetropolisChains, make_rng


def compute_kaufman_log_z(size, beta):
    """Return Kaufman's log partition function of the periodic Ising lattice, with J = 1."""
    angles = np.pi * np.arange(2 * size) / size
    gamma = np.arccosh(np.cosh(2 * beta) / np.tanh(2 * beta) - np.cos(angles))
    gamma[0] = 2 * beta + np.log(np.tanh(beta))
    arguments = size * gamma[0::2] / 2, size * gamma[1::2] / 2
    product_sum = sum(
        np.prod(2 * function(x)) for x in arguments for function in (np.cosh, np.sinh)
    )
    return size**2 / 2 * np.log(2 * np.sinh(2 * beta)) + np.log(product_sum / 2)


def compute_transfer_log_z(model, size, beta):
    """Return the log partition function of any model from the row-to-row transfer matrix."""
    values = range(model.potts) if model.potts else (-1, 1)
    rows = np.array(list(itertools.product(values, repeat=size)))
    bond = np.equal if model.potts else np.multiply
    field_sums = (rows == 0 if model.potts else rows).sum(1)
    row_terms = model.coupling * bond(rows, np.roll(rows, 1, 1)).sum(1) + model.field * field_sums
    interrow_terms = model.coupling * bond(rows[:, None], rows).sum(2)
    eigenvalues = np.linalg.eigvalsh(
        np.exp(beta * (interrow_terms + (row_terms[:, None] + row_terms) / 2))
    )
    return logsumexp(size * np.log(np.abs(eigenvalues) + 1e-300), b=np.sign(eigenvalues) ** size)


def assert_mean_energy(model, size, beta, compute_log_z, chain_count, sweep_count):
    energies = model.energy(sample(model, size, np.full(chain_count, beta), sweeps=sweep_count))
    expected_energy = (compute_log_z(beta - 1e-5) - compute_log_z(beta + 1e-5)) / 2e-5
    assert abs(energies.mean() - expected_energy) < 3.5 * energies.std() / np.sqrt(chain_count)


@pytest.mark.parametrize(("size", "beta"), [(8, 0.3), (8, 0.44), (9, 0.44), (16, 0.44), (8, 0.7)])
def test_ising_energy_matches_kaufman_solution(size, beta):
    assert_mean_energy(
        Model(), size, beta, partial(compute_kaufman_log_z, size), 2000, size**2 + 50
    )


@pytest.mark.parametrize(
    ("model", "size", "beta"),
    [
        (Model(), 4, 0.42),
        (Model(), 6, 0.001),
        (Model(0.7, -0.3), 6, 0.4),
        (Model(-1), 7, 0.5),
        (Model(-1, 2.5), 6, 0.6),
        (Model(-0.5, 3), 5, 0.6),
        (Model(0, 0.4), 4, 1),
        (Model(potts=2, field=0.2), 5, 0.8),
        (Model(potts=3), 5, 1),
        (Model(1, 0.3, 3), 4, 0.8),
        (Model(1, -1.5, 4), 4, 0.9),
        (Model(-1, 0.5, 3), 5, 1.5),
        (Model(potts=5), 4, 1.1),
    ],
    ids=str,
)
def test_energy_matches_transfer_matrix(model, size, beta):
    assert_mean_energy(model, size, beta, partial(compute_transfer_log_z, model, size), 6000, 150)


@pytest.mark.parametrize("model", [Model(0), Model(0, potts=3)], ids=str)
def test_free_spins_are_uniform_and_independent(model):
    spins = sample(model, 16, np.ones(200), sweeps=200).reshape(200, -1)
    assert (spins == 1).mean() == pytest.approx(1 / model.state_count, abs=0.01)
    assert (spins[1:] == spins[:-1]).mean() == pytest.approx(1 / model.state_count, abs=0.01)


@pytest.mark.parametrize(("model", "beta"), [(Model(potts=3), 0.7), (Model(), 0.9)], ids=str)
def test_chains_in_one_block_are_uncorrelated(model, beta):
    chains, energies = MetropolisChains(model, 6, np.full(1024, beta), make_rng(0), False), []
    for _ in range(420):
        chains.run_sweeps(8)
        energies.append(model.energy(chains.get_spins()))
    energies = np.array(energies[20:])
    assert 1024 * energies.mean(1).var() / energies.var() == pytest.approx(1, abs=0.25)


def test_seed_determines_samples():
    spins, same_seed_spins, other_seed_spins = (
        sample(Model(), 6, [0.3] * 5, sweeps=9, seed=seed) for seed in (1, 1, 2)
    )
    assert (spins == same_seed_spins).all() and (spins != other_seed_spins).any()


@pytest.mark.parametrize("beta", [[-1], [np.nan], [[0.1, 0.2]]])
def test_invalid_beta_is_rejected(beta):
    with pytest.raises(UserError, match="beta"):
        sample(Model(), 8, beta)
