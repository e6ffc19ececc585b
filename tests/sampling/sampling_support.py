"""Small systems and networks that the tests of forces share."""

from functools import cache

import numpy as np
from ase.build import bulk

from nn_class import Classifier
from nn_class.atoms import describe
from nn_class.sampling import PhaseFraction


def make_triclinic_crystal(repeats=(2, 2, 1), noise=0.2, seed=0, symbols="Mo"):
    """Return a hot crystal in a triclinic cell that is much thinner than any cutoff."""
    atoms = bulk("Mo", cubic=True, a=3.15) * repeats
    atoms.symbols = np.resize(symbols.split(), len(atoms))
    atoms.set_cell(atoms.cell @ [[1, 0, 0], [0.12, 1, 0], [-0.08, 0.15, 1]], scale_atoms=True)
    atoms.rattle(noise, seed=seed)
    return atoms


@cache
def train_classifier(descriptors, activation="softmax"):
    """Train a network, with no zero weights, on weakly and strongly displaced crystals."""
    frames = [make_triclinic_crystal(3, noise, symbols="Ni Al Al Ni Al") for noise in (0.1, 0.35)]
    rows = np.concatenate([describe(atoms, descriptors) for atoms in frames])
    labels = np.repeat(["BCC", "other"], len(rows) // 2)
    settings = {"iterations": 1, "optimizer_max": 5, "weight_decay": 1, "activation": activation}
    return Classifier(hidden_nodes=(8, 6), **settings).fit(rows, labels)


def make_phase_fraction(descriptors="prl", activation="softmax", **options):
    weights = train_classifier(descriptors, activation)
    return PhaseFraction("BCC", weights, descriptors, extrapolate=True, **options)


def compute_central_differences(function, atoms, step=1e-6):
    """Differentiate `function` with respect to the first three positions and the strain."""

    def differentiate_along(displacement, strain):
        values = []
        for signed_step in (step, -step):
            displaced_atoms = atoms.copy()
            displaced_atoms.positions[:3] += signed_step * displacement
            deformation = np.eye(3) + signed_step * strain
            displaced_atoms.positions, displaced_atoms.cell = (
                displaced_atoms.positions @ deformation,
                displaced_atoms.cell @ deformation,
            )
            values.append(function(displaced_atoms))
        return (values[0] - values[1]) / (2 * step)

    basis = np.eye(9).reshape(9, 3, 3)
    return (
        np.reshape([differentiate_along(direction, 0 * direction) for direction in basis], (3, 3)),
        np.reshape([differentiate_along(0 * direction, direction) for direction in basis], (3, 3)),
    )


def assert_close(actual, expected, tolerance=1e-6):
    """Compare with `tolerance` relative to the largest `expected` value, which must exceed 1e-6."""
    scale = np.abs(expected).max()
    assert scale > 1e-6
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
