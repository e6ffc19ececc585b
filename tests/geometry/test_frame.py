"""Conversion and validation of the arguments of `Frame`."""

import numpy as np
import pytest
from ase.build import bulk

from nn_class.atoms import Frame, describe, pairs_within
from nn_class.errors import UserError

POSITIONS = np.array([[0, 0, 0], [0, 2, 2], [2, 0, 2], [2, 2, 0]], float)  # FCC
CELL = 4.0 * np.eye(3)
PERIODIC = np.ones(3, bool)


@pytest.mark.parametrize(
    "arguments",
    [
        (POSITIONS, CELL, np.array([1, 1, 1])),
        (POSITIONS, CELL, True),
        (POSITIONS, CELL, np.True_),
        (POSITIONS.tolist(), CELL.tolist(), [True, True, True]),
        (tuple(map(tuple, POSITIONS)), tuple(map(tuple, CELL)), (1, 1, 1)),
        (POSITIONS.astype(int), CELL.astype(int), PERIODIC),
        (POSITIONS, bulk("Cu", a=4, cubic=True).cell, PERIODIC),
    ],
)
def test_array_likes_give_same_descriptors_as_arrays(arguments):
    frame = Frame(*arguments)
    assert (frame.positions.dtype, frame.cell.dtype, frame.periodic.dtype) == (float, float, bool)
    np.testing.assert_array_equal(describe(frame), describe(Frame(POSITIONS, CELL, PERIODIC)))


@pytest.mark.parametrize(("periodic", "pair_count"), [([1, 0, 0], 20), (False, 12), (1, 48)])
def test_periodic_is_converted_to_boolean_mask(periodic, pair_count):
    assert len(pairs_within(Frame(POSITIONS, CELL, periodic), 3).i) == pair_count


def test_per_atom_lists_are_converted_to_arrays():
    frame = Frame(POSITIONS, CELL, True, [7, 8, 9, 10], [1, 1, 2, 2], (1.0, 1.0, 2.0, 2.0))
    subset = frame.select_atoms(frame.species == "2")
    assert (subset.ids.tolist(), subset.molecules.tolist()) == ([9, 10], [2, 2])
    assert subset.types is None


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_valid_arrays_are_not_copied(dtype):
    ids, species = np.arange(4, dtype=np.int32), np.array(["Cu"] * 4)
    arrays = [POSITIONS.astype(dtype), CELL, PERIODIC, ids, species, ids, species]
    frame = Frame(*arrays)
    assert all(field is array for field, array in zip(vars(frame).values(), arrays, strict=True))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"positions": POSITIONS[:, :2]}, r"positions must have shape \(4, 3\), got \(4, 2\)"),
        ({"positions": None}, "positions must have shape"),
        ({"positions": [[0, 0, 0], [1, 1]]}, "positions must be an array of float"),
        ({"cell": [4, 4, 4]}, r"cell must have shape \(3, 3\), got \(3,\)"),
        ({"periodic": [True, True]}, r"periodic must have shape \(3,\), got \(2,\)"),
        ({"species": ["Cu"]}, r"species must have shape \(4,\), got \(1,\)"),
    ],
)
def test_invalid_argument_is_named_in_error(arguments, message):
    with pytest.raises(UserError, match=message):
        Frame(**{"positions": POSITIONS, "cell": CELL, "periodic": True} | arguments)


def test_column_vectors_are_accepted_for_per_atom_fields():
    ids = np.arange(1, len(POSITIONS) + 1)
    frame = Frame(POSITIONS, 4 * np.eye(3), True, ids[:, None], molecules=ids[:, None])
    assert frame.ids.tolist() == frame.molecules.tolist() == ids.tolist()
