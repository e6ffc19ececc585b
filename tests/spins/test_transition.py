import numpy as np
import pytest
from scipy.stats import sem

from nn_class.errors import UserError
from nn_class.spins import Configurations, Model, find_transition, find_transition_in, sample
from nn_class.spins.configurations import select_window
from nn_class.spins.peak import compute_jackknife_error

ISING_BETA_C = np.log(1 + np.sqrt(2)) / 2


def assert_critical_point(result, exact_beta_c, max_relative_error):
    assert result.found, result.reason
    assert (
        abs(result.beta_c - exact_beta_c) < 2 * result.error < 2 * max_relative_error * exact_beta_c
    )


@pytest.mark.parametrize(
    ("model", "size", "window", "exact_beta_c"),
    [
        (Model(0.5), 16, None, 2 * ISING_BETA_C),
        (Model(-1), 16, (0, 500), ISING_BETA_C),
        (Model(), 7, (0.425, 0.455), ISING_BETA_C),
        (Model(potts=3), 16, (0.5, 1.4), np.log(1 + np.sqrt(3))),
    ],
    ids=str,
)
def test_estimate_matches_exact_critical_point(model, size, window, exact_beta_c):
    result = find_transition(model, size, window, sweeps=400, workers=1)
    assert_critical_point(result, exact_beta_c, 0.015)
    assert [lattice.peak.size % 2 for lattice in result.lattice_results] == [size % 2] * 2


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (Model(), {"shuffle": True}, "chance"),
        (Model(0), {}, "chance"),
        (Model(field=0.1), {}, "crossover"),
        (Model(), {"window": (0.05, 0.2)}, "upper end"),
        (Model(), {"window": (0.48, 1)}, "outside the window"),
        (Model(-1, potts=3), {}, "lower end"),
    ],
    ids=str,
)
def test_negative_controls_report_no_transition(model, options, reason):
    result = find_transition(model, 16, sweeps=200, workers=1, **options)
    assert result.beta_c is None and result.error is None
    assert str(result).startswith("no transition found") and reason in result.reason


def test_estimate_is_invariant_to_spin_and_control_encoding(ising_samples):
    spins, beta = ising_samples
    result = find_transition_in(Configurations.of(spins, beta))
    assert_critical_point(result, ISING_BETA_C, 0.05)
    recoded_result = find_transition_in(Configurations.of(spins < 0, temperature=1 / beta))
    assert recoded_result.beta_c == pytest.approx(result.beta_c)
    assert_critical_point(
        find_transition_in(Configurations.of(spins, parameter=-1 / beta + 9)),
        9 - 1 / ISING_BETA_C,
        0.02,
    )


def test_second_lattice_size_reduces_finite_size_error(ising_samples):
    beta = np.repeat(ising_samples[1], 3)
    small_lattices = Configurations.of(sample(Model(), 8, beta, sweeps=100), beta)
    large_lattices = Configurations.of(*ising_samples)
    result = find_transition_in(large_lattices, small_lattices)
    assert_critical_point(result, ISING_BETA_C, 0.03)
    assert result.finite_size_error < find_transition_in(large_lattices).finite_size_error / 2
    with pytest.raises(UserError, match="sizes"):
        find_transition_in(large_lattices, large_lattices)


@pytest.mark.parametrize(
    "beta_indices",
    [[0, 5, 10, 15, 20, 25], [0, 6, 9, 10, 11, 12, 13, 15, 25]],
    ids=["evenly-spaced", "uneven"],
)
def test_sparse_beta_grid_locates_transition(ising_samples, beta_indices):
    spins, beta = ising_samples
    mask = np.isin(np.arange(2600) // 100, beta_indices)
    assert_critical_point(
        find_transition_in(Configurations.of(spins[mask], beta[mask])), ISING_BETA_C, 0.12
    )


def test_continuous_beta_values_locate_transition():
    beta = np.random.default_rng(0).uniform(0.1, 0.9, 2000)
    data = Configurations.of(sample(Model(), 16, beta, sweeps=200), beta)
    assert_critical_point(find_transition_in(data), ISING_BETA_C, 0.05)


def test_samples_with_fixed_magnetisation_sign_locate_transition(ising_samples):
    spins, beta = ising_samples
    flipped_spins = spins * np.where(spins.sum((1, 2), keepdims=True) > 0, -1, 1)
    assert_critical_point(
        find_transition_in(Configurations.of(flipped_spins, beta)), ISING_BETA_C, 0.05
    )


def test_negative_controls_in_user_data_report_no_transition(ising_samples):
    spins, beta = ising_samples
    data = Configurations.of(spins, beta)
    assert "chance" in find_transition_in(data, shuffle=True).reason
    assert "chance" in find_transition_in(Configurations.of(0 * spins, beta)).reason
    assert "upper end" in find_transition_in(select_window(data, (0, 0.4))).reason
    assert "lower end" in find_transition_in(select_window(data, (0.48, 1))).reason
    field_spins = sample(Model(field=0.1), 16, beta, sweeps=100)
    assert "crossover" in find_transition_in(Configurations.of(field_spins, beta)).reason
    with pytest.raises(UserError, match="too few"):
        find_transition_in(select_window(data, (0.4, 0.44)))


def test_one_dimensional_ising_model_has_no_transition():
    rng, beta = np.random.default_rng(0), np.repeat(np.linspace(0.1, 2.5, 30), 100)
    domain_walls = rng.random((3000, 16, 16)) < 1 / (1 + np.exp(2 * beta[:, None, None]))
    spins = (domain_walls.cumsum(2) + rng.integers(2, size=(3000, 16, 1))) % 2
    assert not find_transition_in(Configurations.of(spins, beta)).found


@pytest.mark.parametrize("shape", [(3,), (8,), (8, 5)], ids=str)
def test_jackknife_error_of_mean_equals_standard_error(shape):
    values = np.random.default_rng(0).normal(size=shape)
    leave_one_out_means = (values.sum(axis=0) - values) / (len(values) - 1)
    np.testing.assert_allclose(compute_jackknife_error(leave_one_out_means), sem(values, axis=0))
