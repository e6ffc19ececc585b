"""Collective variables against finite differences, `describe`, and the path's formulas."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from sampling_support import (
    assert_close,
    compute_central_differences,
    make_phase_fraction,
    make_triclinic_crystal,
    train_classifier,
)

from nn_class.atoms import Descriptors, Frame, PrlDescriptors, classify, describe, pairs_within
from nn_class.descriptors.registry import DESCRIPTOR_SETS
from nn_class.errors import UserError
from nn_class.parallel import Communicator
from nn_class.sampling import PathDistance, PathProgress, PhaseFraction

SMOOTH_PRL = PrlDescriptors(q_fade_start=3.9, q_cutoff=4.1)
ATOM_SETS = [name for name in DESCRIPTOR_SETS if name != "molecules"]


def assert_gradient_matches_differences(variable, atoms):
    gradient, (grad_positions, grad_strain) = (
        variable.gradient(atoms),
        compute_central_differences(variable, atoms),
    )
    assert_close(gradient.positions[:3], grad_positions)
    assert_close(gradient.strain, grad_strain)
    assert np.abs(gradient.positions.sum(axis=0)).max() < 1e-12


@pytest.mark.parametrize("name", ATOM_SETS)
def test_gradient_matches_differences_in_small_triclinic_cell(name):
    assert_gradient_matches_differences(
        make_phase_fraction(name), make_triclinic_crystal(symbols="Ni Al Al")
    )


@pytest.mark.parametrize("periodic", [True, (True, True, False), False])
@pytest.mark.parametrize("make_object", [make_phase_fraction, lambda: PhaseFraction("BCC")])
def test_gradient_matches_differences_for_each_periodicity(make_object, periodic):
    atoms = make_triclinic_crystal(3, noise=0.3)
    atoms.pbc = periodic
    assert_gradient_matches_differences(make_object(), atoms)


@pytest.mark.parametrize(
    "descriptors",
    [
        PrlDescriptors(degrees=(), kappas=()),
        PrlDescriptors(degrees=(1, 4, 12), centres=(), q_fade_start=2.0, q_cutoff=2.9),
        PrlDescriptors(q_fade_start=4.5, q_cutoff=5, fade_start=3, cutoff=4, centres=(2.8, 3.2)),
    ],
)
def test_prl_gradient_matches_differences_with_custom_parameters(descriptors):
    assert_gradient_matches_differences(make_phase_fraction(descriptors), make_triclinic_crystal())


def test_type_selection_with_sigmoid_outputs_excludes_other_atoms():
    atoms = make_triclinic_crystal(3, symbols="Mo Mo Mo Mo Mo C")
    variable = make_phase_fraction(activation="sigmoid", types="Mo")
    assert_gradient_matches_differences(variable, atoms)
    assert variable(atoms) == pytest.approx(variable(atoms[atoms.symbols == "Mo"]))
    assert not variable.gradient(atoms).positions[atoms.symbols == "C"].any()


@pytest.mark.parametrize("name", ATOM_SETS)
def test_gradient_is_zero_for_isolated_atom_and_finite_for_ideal_lattice(name):
    variable = make_phase_fraction(name)
    atoms = make_triclinic_crystal(3) + Atoms("Mo", [[80, 80, 80]])
    atoms.pbc = False
    assert not variable.gradient(atoms).positions[-1].any()
    assert np.isfinite(variable.gradient(bulk("Mo", cubic=True) * 2).positions).all()


@pytest.mark.parametrize(
    "descriptors", [SMOOTH_PRL, *(name for name in ATOM_SETS if name != "prl")]
)
def test_unsoftened_fraction_equals_mean_probability(descriptors):
    atoms = make_triclinic_crystal(3, symbols="Ni Al Al Ni Al")
    result = classify(atoms, train_classifier(descriptors), descriptors, extrapolate=True)
    expected = result.probabilities[:, 0].mean()
    assert make_phase_fraction(descriptors, softening=1)(atoms) == pytest.approx(expected, abs=2e-5)


def test_gradient_evaluator_smooths_sharp_cutoff():
    def compute_pair_rows(descriptors, distance):
        pair = Frame(np.array([[0, 0, 0], [distance, 0, 0.0]]), np.eye(3), np.zeros(3, bool))
        return describe(pair, descriptors), descriptors.make_gradient_evaluator(
            Communicator(), float
        )(pair)[0]

    (sharp_below, smooth_below), (sharp_above, smooth_above) = (
        compute_pair_rows(PrlDescriptors(), distance) for distance in (3.9999, 4.0001)
    )
    assert sharp_below[0, 0] - sharp_above[0, 0] == pytest.approx(1)
    assert smooth_below[0, 0] == pytest.approx(0.5, abs=1e-3) == smooth_above[0, 0]
    assert compute_pair_rows(SMOOTH_PRL, 4.05)[0][0, 0] == pytest.approx(
        (1 + np.cos(0.75 * np.pi)) / 2
    )


@pytest.mark.parametrize("periodic", [True, (True, False, True)])
def test_verlet_list_rows_match_describe_in_deforming_cell(periodic):
    atoms, rng = make_triclinic_crystal(3), np.random.default_rng(0)
    atoms.pbc = periodic
    evaluator, velocities = (
        SMOOTH_PRL.make_gradient_evaluator(Communicator(), float),
        rng.normal(0, 0.03, (len(atoms), 3)),
    )
    for _ in range(25):
        atoms.positions += velocities + 0.2
        atoms.set_cell(atoms.cell @ [[0.99, 0, 0], [0.01, 1, 0], [0, 0, 1.005]], scale_atoms=True)
        atoms.wrap()
        rows, _ = evaluator(Frame(atoms.positions, atoms.cell.array, atoms.pbc))
        np.testing.assert_allclose(rows, describe(atoms, SMOOTH_PRL), atol=1e-9)


def test_path_variables_match_formulas_and_differences():
    options = {"weights": train_classifier("prl"), "descriptors": "prl", "extrapolate": True}
    for variable_class in (PathProgress, PathDistance):
        nodes = [(0.2, 0.7), (0.45, 0.5), (0.55, 0.4), (0.9, 0.1)]
        assert_gradient_matches_differences(
            variable_class(["BCC", "other"], nodes, sharpness=50, **options),
            make_triclinic_crystal(),
        )
    squared_distances = (0.31 - 0.20 - 0.05 * np.arange(10)) ** 2 + (
        0.42 - 0.50 + 0.05 * np.arange(10)
    ) ** 2
    progress = np.average(np.arange(10) / 9, weights=np.exp(-200 * squared_distances))
    distance = -30 / 1000 * np.log(np.exp(-1000 * squared_distances).sum())
    assert PathProgress()._evaluate_fractions(np.array([0.31, 0.42]))[0] == pytest.approx(progress)
    assert PathDistance()._evaluate_fractions(np.array([0.31, 0.42]))[0] == pytest.approx(distance)
    assert np.isfinite(PathDistance()._evaluate_fractions(np.array([0.0, 5.0]))[0])


class DensityDescriptors(Descriptors):
    name, columns = "density", ("density",)

    def compute(self, frame):
        pairs = pairs_within(frame, 4.0)
        return np.bincount(pairs.i, (4.0 - pairs.distances) ** 2, len(frame))[:, None]


class DifferentiableDensityDescriptors(DensityDescriptors):
    def differentiate(self, frame):
        i, j, vectors, distances = pairs_within(frame, 4.0)

        def backward(grad_rows):
            grad_vectors = vectors * (-2 * grad_rows[i, 0] * (4.0 - distances) / distances)[:, None]
            positions = np.zeros((len(frame), 3))
            np.add.at(positions, j, grad_vectors)
            np.add.at(positions, i, -grad_vectors)
            return positions, vectors.T @ grad_vectors

        return self.compute(frame), backward


def test_custom_descriptors_need_differentiate_for_forces():
    assert_gradient_matches_differences(
        make_phase_fraction(DifferentiableDensityDescriptors()), make_triclinic_crystal()
    )
    with pytest.raises(UserError, match="cannot give forces"):
        make_phase_fraction(DensityDescriptors())(make_triclinic_crystal())


@pytest.mark.parametrize(
    ("make_object", "message"),
    [
        (lambda: PhaseFraction("liquid"), "BCC, FCC"),
        (lambda: PhaseFraction("BCC", softening=0), "> 0"),
        (lambda: PathProgress(["BCC"]), "nodes"),
        (lambda: PathProgress(nodes=[(20, 50), (60, 10)]), "percentages"),
        (
            lambda: PhaseFraction("BCC", types="Cu")(make_triclinic_crystal()),
            "no atom has the type",
        ),
        (lambda: PhaseFraction("BCC")(Atoms()), "no atoms"),
    ],
)
def test_invalid_arguments_raise_user_error(make_object, message):
    with pytest.raises(UserError, match=message):
        make_object()


def test_out_of_range_length_scale_raises():
    atoms = make_triclinic_crystal(3)
    atoms.set_cell(atoms.cell * 0.5, scale_atoms=True)
    with pytest.raises(UserError, match="does not match"):
        PhaseFraction("BCC", train_classifier("prl"), "prl")(atoms)


def test_prl_subclass_with_custom_constructor_inherits_gradient():
    class ShortRangeDescriptors(PrlDescriptors):
        name = "short-range"

        def __init__(self):
            super().__init__(q_cutoff=3.8)

    descriptors = ShortRangeDescriptors()
    assert_gradient_matches_differences(make_phase_fraction(descriptors), make_triclinic_crystal())
    assert (descriptors.q_fade_start, descriptors.q_cutoff) == (None, 3.8)
