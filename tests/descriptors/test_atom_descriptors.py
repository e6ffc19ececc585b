"""Neighbours and descriptors, against reference files, exact values and direct formulas."""

import json
from itertools import product

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.neighborlist import neighbor_list
from atoms_support import (
    FRAME_DIRECTORY,
    INTERFACE_DUMP,
    make_rattled_crystal,
    make_unit_cell,
    read_dump,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from scipy.special import eval_legendre

from nn_class.atoms import PrlDescriptors, ScaleFreeDescriptors, describe, pairs_within
from nn_class.errors import UserError
from nn_class.formats.numbers import format_fixed
from nn_class.geometry.frame import Frame, as_frame
from nn_class.geometry.nearest import find_nearest_neighbours
from nn_class.parallel import SERIAL

COLUMNS = ScaleFreeDescriptors().columns


@pytest.mark.parametrize(
    ("frame", "name"),
    [
        (INTERFACE_DUMP, "INT_600"),
        (FRAME_DIRECTORY / "HCP_300_triclinic.dump.gz", "HCP_300_triclinic"),
    ],
)
def test_prl_table_matches_reference_file(run_cli, frame, name):
    assert run_cli("describe", frame, "--descriptors", "prl", "-o", "table.dat").returncode == 0
    reference = np.loadtxt(FRAME_DIRECTORY / f"{name}.descriptors.txt.gz")[:, 1:]
    assert np.abs(np.loadtxt("table.dat") - reference).max() < 1e-8


@pytest.mark.parametrize(
    ("name", "cutoff", "q4", "q6", "q8"),
    [
        ("FCC", 3.2, 0.19094065, 0.57452426, 0.40391456),
        ("HCP", 3.2, 0.09722222, 0.48476168, 0.31699245),
        ("BCC", 3.5, 0.03636965, 0.51068823, 0.42932247),
        ("sc", 3.2, 0.76376262, 0.35355339, 0.71807033),
    ],
)
def test_steinhardt_parameters_match_lattice_values(name, cutoff, q4, q6, q8):
    rows = describe(make_unit_cell(name), PrlDescriptors(degrees=(4, 6, 8), q_cutoff=cutoff))
    assert np.abs(rows[:, :3] - [q4, q6, q8]).max() < 1e-8


def make_random_atoms(seed, atom_count):
    rng = np.random.default_rng(seed)
    cell = np.diag(rng.uniform(2.5, 9, 3)) + rng.uniform(-1, 1, (3, 3))
    positions = rng.uniform(-1, 2, (atom_count, 3)) @ cell
    return Atoms(positions=positions, cell=cell, pbc=rng.random(3) < 0.7)


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(1, 12))
def test_prl_matches_formulas_in_small_triclinic_cells(seed, atom_count):
    atoms = make_random_atoms(seed, atom_count)
    descriptors = PrlDescriptors((3, 12), 4.5, (2.0, 4.9), 3.0, (1.5,), 4.0, 5.0)
    i, distances, vectors = neighbor_list("idD", atoms, 5.0)
    for atom_index, row in enumerate(describe(atoms, descriptors)):
        r, bonds = distances[i == atom_index], vectors[i == atom_index]
        directions = (bonds / r[:, None])[r < 4.5]
        squared_q_l = [
            eval_legendre(d, directions @ directions.T).sum() / max(1, len(directions)) ** 2
            for d in (3, 12)
        ]
        switch = np.where(r < 4, 1, (1 + np.cos(np.pi * (r - 4))) / 2)
        radial_terms = [np.exp(-3 * (r - 2) ** 2), np.exp(-3 * (r - 4.9) ** 2), np.cos(1.5 * r)]
        assert [*row[:2] ** 2, *row[2:]] == pytest.approx(
            [*squared_q_l, *(radial_terms @ switch)], abs=1e-10
        )


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(1, 12))
def test_pairs_match_ase_neighbour_list(seed, atom_count):
    atoms = make_random_atoms(seed, atom_count)
    pairs = pairs_within(Frame(atoms.positions, atoms.cell.array, atoms.pbc), 5.0)
    actual, expected = (
        sorted(map(tuple, np.column_stack(arrays).round(7)))
        for arrays in (pairs, neighbor_list("ijDd", atoms, 5.0))
    )
    np.testing.assert_allclose(actual, expected, atol=2e-7)
    assert (np.diff(pairs.i) >= 0).all()


def assert_nearest_matches_kd_tree(atoms, image_count):
    shifts = np.array(
        list(product(*(range(-image_count * p, image_count * p + 1) for p in atoms.pbc)))
    )
    wrapped_positions = atoms.get_positions(wrap=True)
    points = ((shifts @ atoms.cell.array)[:, None] + wrapped_positions).reshape(-1, 3)
    result = find_nearest_neighbours(Frame(atoms.positions, atoms.cell.array, atoms.pbc), 17)
    expected = KDTree(points).query(wrapped_positions[result.atom_indices], 18)[0][:, 1:]
    median_distance = np.sort(expected[:, -1])[(len(atoms) - 1) // 2]
    assert (
        result.is_isolated
        == ~(np.isfinite(median_distance) & (expected[:, -1] <= 2 * median_distance))
    ).all()
    ratios = (np.linalg.norm(result.vectors, axis=0).T / expected)[~result.is_isolated]
    assert np.allclose(ratios, result.length_scale**-1, rtol=1e-4, atol=0)


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(1, 30))
def test_nearest_neighbours_match_kd_tree_in_small_triclinic_cells(seed, atom_count):
    assert_nearest_matches_kd_tree(make_random_atoms(seed, atom_count), image_count=10)


@pytest.mark.parametrize("gas_atom_count", [30, 5000])
def test_nearest_neighbours_match_kd_tree_for_droplet_in_gas(gas_atom_count):
    rng = np.random.default_rng(0)
    points = np.concatenate(
        [
            rng.uniform(0, 400, (gas_atom_count, 3)),
            make_rattled_crystal("FCC", 8).positions,
            [[1e9] * 3],
        ]
    )
    assert_nearest_matches_kd_tree(Atoms(positions=points), image_count=0)


def test_scale_free_descriptors_match_definitions():
    """The reference uses Legendre polynomials of bond angles instead of spherical harmonics."""
    atoms = make_rattled_crystal("BCC", 3, noise=0.25)
    i, j, distances, vectors = neighbor_list("ijdD", atoms, 6.5)
    nodes, node_weights = special.roots_legendre(12)
    z, angle = (grid.ravel() for grid in np.meshgrid(nodes, np.arange(24) * np.pi / 12))
    points = np.column_stack([*np.sqrt(1 - z**2) * [np.cos(angle), np.sin(angle)], z])
    areas, blends = np.tile(node_weights, 24) * np.pi / 12, {}
    directions, weights, neighbours, expected = [], [], [], [{} for _ in atoms]
    for atom_index, values in enumerate(expected):
        bonds = np.flatnonzero(i == atom_index)
        bonds = bonds[distances[bonds].argsort()][:17]
        r = distances[bonds] / distances[bonds][:12].mean()
        w = np.clip((min(r[16], 1.45) - r) / 0.25, 0, 1)
        values |= {"n": w.sum()} | {f"r{k}": min(r[k - 1], 2) for k in (1, 12, 13, 14, 15)}
        directions.append(vectors[bonds] / distances[bonds, None])
        weights.append(w / w.sum())
        neighbours.append(j[bonds])
    for atom_index, values in enumerate(expected):
        u, w = directions[atom_index], weights[atom_index]
        outer_u = np.concatenate([directions[j] for j in neighbours[atom_index]])
        outer_w = np.concatenate(
            [x * weights[j] for x, j in zip(w, neighbours[atom_index], strict=True)]
        )
        for d in range(1, 9):
            values[f"q{d}"] = np.sqrt(w @ eval_legendre(d, u @ u.T) @ w)
            a = values[f"a{d}"] = np.sqrt(outer_w @ eval_legendre(d, outer_u @ outer_u.T) @ outer_w)
            self_f, mean_f = (
                x @ eval_legendre(d, v @ points.T) for x, v in ((w, u), (outer_w, outer_u))
            )
            for key, self_weight in (
                (d, 0.25),
                (-d, 1),
            ):  # f_l on the sphere, blended and unblended
                f = self_weight * self_f + (1 - self_weight) * mean_f
                blends[key] = f / np.sqrt((2 * d + 1) / (4 * np.pi) * areas @ f**2 + 0.03**2)
            values[f"c{d}"] = w @ eval_legendre(d, u @ outer_u.T) @ outer_w / (a + 0.02)
        for name in ("w444", "w446", "w466", "w666"):
            values[name] = areas @ np.prod([blends[int(d)] for d in name[1:]], axis=0)
        values["w666_own"] = areas @ blends[-6] ** 3
    for atom_index, values in enumerate(expected):
        for name in COLUMNS:
            if name.startswith("mean_"):
                values[name] = weights[atom_index] @ [
                    expected[j][name[5:]] for j in neighbours[atom_index]
                ]
    rows = describe(atoms)
    assert rows.shape == (len(atoms), 50)
    for column, name in enumerate(COLUMNS):
        assert rows[:, column] == pytest.approx([values[name] for values in expected], abs=2e-5)


@pytest.mark.parametrize(
    ("name", "w4", "w6"), [("FCC", -0.159317, -0.013161), ("HCP", 0.134097, -0.012442)]
)
def test_third_order_invariants_match_steinhardt_w_l(name, w4, w6):
    row = dict(zip(COLUMNS, describe(make_unit_cell(name))[0], strict=True))

    def compute_scale_factor(wigner, q):
        """Return the ratio to the normalised w_l, from Gaunt's integral and the softened norm."""
        return 4 * np.pi * wigner * (q / np.hypot(q, 0.03)) ** 3

    assert row["w666_own"] == pytest.approx(
        w6 * compute_scale_factor(-0.093060, row["q6"]), rel=1e-3
    )
    if name == "FCC":  # in FCC, all atoms have the same harmonics
        assert row["w444"] == pytest.approx(
            w4 * compute_scale_factor(0.134097, row["q4"]), rel=1e-3
        )


@pytest.mark.parametrize("descriptors", ["prl", "scale-free", "local-order"])
@pytest.mark.parametrize("name", ["BCC", "FCC", "HCP", "A15", "sc", "diamond", "liquid"])
def test_descriptors_are_invariant_to_rotation_translation_permutation_and_cell(name, descriptors):
    atoms = (
        read_dump(FRAME_DIRECTORY / "LIQ_3500.dump.gz")
        if name == "liquid"
        else make_unit_cell(name)
    )
    if name == "FCC":  # its second neighbours lie exactly at the default q_cutoff
        atoms.set_cell(atoms.cell * 1.02, scale_atoms=True)
    rng = np.random.default_rng(0)
    transformed_atoms = atoms.repeat((2, 1, 1))
    transformed_atoms.set_cell([[1, 0, 0], [7, 1, 0], [-12, 5, 1]] @ transformed_atoms.cell.array)
    rotation = Rotation.random(None, rng).as_matrix() * (1 if descriptors == "prl" else -1e-10)
    transformed_atoms.positions += rng.normal(0, 50, 3)
    transformed_atoms.set_cell(transformed_atoms.cell @ rotation, scale_atoms=True)
    order = rng.permutation(len(transformed_atoms))
    expected = np.tile(describe(atoms, descriptors), (2, 1))[order]
    tolerance = 1e-9 if descriptors == "prl" else 1e-4
    assert np.abs(describe(transformed_atoms[order], descriptors) - expected).max() < tolerance


@pytest.mark.parametrize("descriptors", ["prl", "scale-free", "local-order"])
def test_isolated_atoms_have_zero_descriptors(descriptors):
    cluster = make_rattled_crystal("FCC", 5)
    cluster.pbc = False
    rows = describe(cluster + Atoms(positions=[[300, 0, 0]]), descriptors)
    assert not rows[-1].any()
    assert rows[:-1] == pytest.approx(describe(cluster, descriptors), abs=1e-4)
    assert not describe(Atoms("Cu"), descriptors).any()
    assert len(describe(Atoms(), descriptors)) == 0


@pytest.mark.parametrize("descriptors", ["prl", "scale-free", "local-order"])
def test_coincident_atoms_raise_error_with_atom_ids(descriptors):
    atoms = make_rattled_crystal("BCC")
    atoms.positions[20] = atoms.positions[4] + atoms.cell[1] + 1e-5
    with pytest.raises(UserError, match="atoms 5 and 21 are at the same position"):
        describe(atoms, descriptors)
    for atom_count in (2, 3000):
        with pytest.raises(UserError, match="same position"):
            describe(Atoms(positions=np.ones((atom_count, 3))), descriptors)


def test_invalid_frames_are_rejected():
    with pytest.raises(UserError, match="no volume"):
        describe(Atoms("Cu", pbc=True))
    with pytest.raises(UserError, match="atom 2 is not finite"):
        describe(Atoms(positions=[[0, 0, 0], [np.nan, 0, 0]]))
    with pytest.raises(UserError, match="cell is too small"):
        describe(Atoms("Cu", cell=[3e-10] * 3, pbc=True), "prl")


@given(st.lists(st.integers(-(10**12), 10**12), min_size=1, max_size=5), st.integers(0, 10))
def test_format_fixed_matches_python_formatting(integers, decimals):
    values = np.array([integers]) / 10**decimals
    tokens = format_fixed(values, decimals).tobytes().decode().split()
    assert tokens == [f"{value:.{decimals}f}" for value in values[0]]


@pytest.mark.parametrize("name", ["scale-free", "local-order", "chemical-order"])
def test_released_set_reproduces_stored_values(name):
    expected = json.loads((FRAME_DIRECTORY / "released-values.json").read_text())[name]
    actual = describe(ase.io.read(FRAME_DIRECTORY / "A2_NiAl.xyz.gz"), name)[0]
    np.testing.assert_allclose(actual, expected, atol=3e-5)


def compute_gradient(descriptors):
    frame = as_frame(make_rattled_crystal("BCC"))
    rows, backward = descriptors.make_gradient_evaluator(SERIAL, float)(frame)
    return backward(np.ones_like(rows)).positions


@pytest.mark.parametrize("base_class", [PrlDescriptors, ScaleFreeDescriptors])
def test_subclass_inherits_built_in_gradient(base_class):
    class RenamedDescriptors(base_class):
        name = "renamed"

    actual = compute_gradient(RenamedDescriptors())
    np.testing.assert_array_equal(actual, compute_gradient(base_class()))


@pytest.mark.parametrize("base_class", [PrlDescriptors, ScaleFreeDescriptors])
def test_subclass_overriding_compute_requires_differentiate(base_class):
    class DoubledDescriptors(base_class):
        def compute(self, frame):
            return 2 * super().compute(frame)

    with pytest.raises(UserError, match="cannot give forces"):
        compute_gradient(DoubledDescriptors())


@pytest.mark.parametrize("base_class", [PrlDescriptors, ScaleFreeDescriptors])
def test_custom_differentiate_overrides_built_in_gradient(base_class):
    class CustomDescriptors(base_class):
        def differentiate(self, frame):
            return self.compute(frame), lambda _: (np.ones((len(frame), 3)), np.eye(3))

    assert (compute_gradient(CustomDescriptors()) == 1).all()
