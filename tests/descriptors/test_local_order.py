"""The local-order set, against its definition in docs/descriptors.md."""

import numpy as np
import pytest
from ase.neighborlist import neighbor_list
from atoms_support import make_rattled_crystal, make_unit_cell
from scipy.special import eval_legendre

from nn_class.atoms import LocalOrderDescriptors, describe

COLUMNS = LocalOrderDescriptors().columns


@pytest.mark.parametrize(("name", "repeat_count"), [("BCC", 3), ("diamond", 2)])
def test_local_order_descriptors_match_definitions(name, repeat_count):
    """The reference uses Legendre polynomials of bond angles instead of spherical harmonics."""
    atoms = make_rattled_crystal(name, repeat_count, noise=0.25)
    i, j, distances, vectors = neighbor_list("ijdD", atoms, 6.5)
    atom_count, expected = len(atoms), {}
    bonds = np.array(
        [
            (pair_indices := np.flatnonzero(i == atom_index))[
                distances[pair_indices].argsort()[:17]
            ]
            for atom_index in range(atom_count)
        ]
    )
    r = distances[bonds] / distances[bonds[:, :12]].mean(axis=1, keepdims=True)
    t = np.clip((np.minimum(r[:, 16], 1.55 * r[:, :4].mean(axis=1))[:, None] - r) / 0.25, 0, 1)
    w = 3 * t**2 - 2 * t**3
    expected["n"] = w.sum(axis=1)
    w /= np.maximum(expected["n"], 1)[:, None]
    for column in COLUMNS[1:11]:
        ranks = list(map(int, column[1:].split("_")))
        expected[column] = np.minimum(r, 2)[:, ranks[0] - 1 : ranks[-1]].mean(axis=1)
    mean_matrix = np.zeros((atom_count, atom_count))
    np.add.at(mean_matrix, (i[bonds], j[bonds]), w)
    directions = (vectors / distances[:, None])[bonds.ravel()]
    for degree in (1, 2, 3, 4, 5, 6, 8):
        legendre_values = eval_legendre(degree, directions @ directions.T).reshape(
            atom_count, 17, atom_count, 17
        )
        products = np.einsum("aj,ajbk,bk->ab", w, legendre_values, w)  # of the atoms' q_lm
        expected[f"q{degree}"] = np.sqrt(products.diagonal() + 1e-4)
        for (norm_prefix, projection_prefix), operator in (
            ("ac", mean_matrix),
            ("bd", mean_matrix @ mean_matrix),
        ):
            norm = np.sqrt((operator @ products @ operator.T).diagonal() + 1e-4)
            expected[f"{norm_prefix}{degree}"] = norm
            expected[f"{projection_prefix}{degree}"] = (operator @ products).diagonal() / norm
    expected |= {f"mean_{column}": mean_matrix @ values for column, values in expected.items()}
    rows = describe(atoms, "local-order")
    assert rows.shape == (atom_count, 66)
    assert rows == pytest.approx(
        np.column_stack([expected[column] for column in COLUMNS]), abs=5e-5
    )


@pytest.mark.parametrize(
    ("name", "bond_count", "q4", "q6"),
    [("FCC", 12, 0.19094, 0.57452), ("sc", 6, 0.76376, 0.35355), ("diamond", 4, 0.50918, 0.62854)],
)
def test_perfect_crystals_match_steinhardt_values(name, bond_count, q4, q6):
    row = dict(zip(COLUMNS, describe(make_unit_cell(name), "local-order")[0], strict=True))
    expected = [bond_count, *np.hypot([q4, q6], 0.01)]
    assert [row["n"], row["q4"], row["q6"]] == pytest.approx(expected, abs=1e-4)


def test_values_are_continuous_when_neighbours_change():
    """As an atom moves half way to the next site, changes must scale with the step length."""
    atoms, rows = make_rattled_crystal("BCC", 3, noise=0.2), []
    for _ in range(241):
        atoms.positions[0] += [0.005, 0.003, 0.001]
        rows.append(describe(atoms, "local-order"))
    small_step_change, large_step_change = (
        np.abs(np.diff(rows[::step], axis=0)).max(axis=(0, 1)) for step in (1, 4)
    )
    assert (small_step_change < 0.4 * large_step_change).all()
