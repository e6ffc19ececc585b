import numpy as np
import pytest

from nn_class.spins import Model, sample


@pytest.fixture(scope="session")
def ising_samples():
    """Spins (2600, 16, 16) and their beta: 100 independent samples at each of 26 values."""
    beta = np.repeat(np.linspace(0.2, 0.7, 26), 100)
    return sample(Model(), 16, beta, sweeps=300), beta
