"""Type selection, crystalline clusters, planar frames, and the labels of `describe`."""

import csv
import json
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from atoms_support import (
    FRAME_DIRECTORY,
    format_dump,
    get_error_message,
    make_triclinic_crystal,
    make_unit_cell,
    read_dump,
)
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from nn_class import Classifier
from nn_class.atoms import Descriptors, Rows, classify, describe
from nn_class.errors import UserError
from nn_class.geometry import components
from nn_class.geometry.frame import as_frame


def make_fluorite():
    atoms = bulk("CaF2", "fluorite", a=5.46, cubic=True).repeat(3)
    atoms.rattle(0.05)
    return atoms


def test_types_select_sublattice(run_cli):
    atoms = make_fluorite()
    is_calcium = atoms.symbols == "Ca"
    result = classify(atoms, types="ca")
    assert (result.structure == 2 * is_calcium).all()
    assert (result.row_count, result.fractions["FCC"]) == (108, 1)
    assert not result.probabilities[~is_calcium].any()
    assert (describe(atoms, types=["Ca"]) == describe(atoms[is_calcium])).all()

    atoms.arrays["type"] = np.where(is_calcium, 7, 1)
    ase.io.write("in.xyz", atoms)
    for name in ("Ca", "7"):
        process = run_cli("classify", "in.xyz", "-o", "out.xyz", "--types", name)
        assert process.stdout.splitlines()[1].split()[2:5] == ["108", "0.00%", "100.00%"]
        assert (ase.io.read("out.xyz").arrays["structure"] == result.structure).all()
    label_options = ["--label-column", "structure", "--types", "Ca"]
    assert run_cli("describe", "out.xyz", "-o", "t.dat", *label_options).returncode == 0
    table = np.loadtxt("t.dat")
    assert table[:, :50] == pytest.approx(describe(atoms[is_calcium]), abs=1e-5)
    assert (table[:, 50:] == [0, 1, 0, 0, 0]).all()


@pytest.mark.parametrize("command", ["classify", "describe"])
def test_absent_types_are_listed_in_message(run_cli, command):
    ase.io.write("in.xyz", make_fluorite())
    for name in ("Fe", "1"):
        assert "Ca F" in get_error_message(run_cli(command, "in.xyz", "-o", "out", "--types", name))
        assert not Path("out").exists()
    process = run_cli(command, "in.xyz", "-o", "out", "--types", "Ca", "Sr")
    assert (process.returncode, "no atom has the type 'Sr'" in process.stderr) == (0, True)


@pytest.mark.parametrize("cutoff", [0.8, 1.05, 1.4])
def test_clusters_match_scipy_connected_components(monkeypatch, cutoff):
    monkeypatch.setattr(components, "_MIN_EDGES_PER_BATCH", 0)
    box_lengths = np.array([20, 25, 30])
    points = np.random.default_rng(0).random((9000, 3)) * box_lengths
    i, j = KDTree(points, boxsize=box_lengths).query_pairs(cutoff, output_type="ndarray").T
    _, labels = connected_components(coo_array((np.ones(len(i)), (i, j)), shape=(9000, 9000)))
    atoms = Atoms(positions=points, cell=box_lengths, pbc=True)
    cluster_ids = components.compute_cluster_ids(as_frame(atoms), cutoff)
    assert len(set(zip(cluster_ids, labels, strict=True))) == cluster_ids.max() == labels.max() + 1
    assert (np.diff(np.bincount(cluster_ids)[1:]) <= 0).all()


def make_two_grains():
    """Return an FCC cube that crosses the periodic boundaries, and a smaller BCC cube."""
    fcc_grain, bcc_grain = bulk("Cu", cubic=True).repeat(5), bulk("Fe", cubic=True).repeat(5)
    fcc_grain.translate(-9)
    bcc_grain.translate(20)
    atoms = bcc_grain + fcc_grain
    atoms.cell = [50, 50, 50]
    atoms.rattle(0.05)
    atoms.wrap()
    return atoms


def test_clusters_appear_in_all_outputs(run_cli):
    atoms = make_two_grains()
    result = classify(atoms, clusters=True)
    expected = np.select([result.structure == 2, result.structure == 1], [1, 2])
    assert (result.cluster == expected).all()
    cluster_size = int((expected == 1).sum())
    assert (
        cluster_size == result.largest_cluster["FCC"] == sum(result.largest_cluster.values()) > 200
    )
    assert classify(atoms, cluster_classes=["bcc"]).largest_cluster.keys() == {"BCC"}
    assert classify(atoms, cluster_cutoff=30).cluster.max() == 1
    assert (classify(atoms, clusters=True, types="Fe").cluster == expected // 2).all()

    melt = read_dump(FRAME_DIRECTORY / "LIQ_3500.dump.gz")
    Path("in.dump").write_text(format_dump(atoms) + format_dump(melt[:40], step=5))
    options = ["--clusters", "-o", "out.xyz", "--fractions", "f.csv", "--plot", "f.svg"]
    lines = run_cli("classify", "in.dump", *options).stdout.splitlines()
    assert lines[0].endswith("clusters  largest  made of")
    assert lines[1].split()[-4:] == ["2", str(cluster_size), str(cluster_size), "FCC"]
    assert (ase.io.read("out.xyz", 0).arrays["cluster"] == expected).all()
    rows = csv.DictReader(Path("f.csv").read_text().splitlines())
    assert [
        [int(row[key]) for key in ("clusters", "largest_cluster", "largest_FCC")] for row in rows
    ] == [[2, cluster_size, cluster_size], [0, 0, 0]]
    assert "Atoms in the largest cluster" in Path("f.svg").read_text()


@pytest.mark.parametrize("name", ["BCC_3000", "FCC_3000", "HCP_3000", "A15_3000"])
def test_high_temperature_crystal_forms_one_cluster(name):
    assert (
        classify(read_dump(FRAME_DIRECTORY / f"{name}.dump.gz"), clusters=True).cluster.max() == 1
    )


class HeightDescriptors(Descriptors):
    """The z coordinate of the first atom of each pair. The last pair has no row."""

    name, row_name, columns = "heights", "molecules", ("z",)

    def compute(self, frame):
        return Rows(frame.positions[:-2:2, 2:], np.append(np.arange(len(frame) - 2) // 2, [-1, -1]))


def test_cluster_sizes_count_molecules(run_cli):
    sites = bulk("Po", "sc", a=5).repeat((4, 4, 12))
    pairs = sites.positions[:, None] + [[-0.6, 0, 0], [0.6, 0, 0]]
    atoms = Atoms(positions=pairs.reshape(-1, 3), cell=sites.cell, pbc=True)
    atoms.wrap()
    heights = np.arange(0, 60, 5.0).repeat(20)
    names = np.where(heights < 22, "form I", "melt")
    network = Classifier(iterations=3).fit(heights[:, None], names)
    result = classify(atoms, network, HeightDescriptors(), clusters=True)
    assert (result.row_count, result.largest_cluster) == (191, {"form I": 80})
    assert (result.cluster == (atoms.positions[:, 2] < 22)).all()
    network = Classifier(iterations=1).fit(heights[:, None], np.where(heights < 22, "a", "b"))
    with pytest.raises(UserError, match="cannot infer the crystal classes"):
        classify(atoms, network, HeightDescriptors(), clusters=True)
    assert classify(atoms, network, HeightDescriptors(), cluster_classes="b").largest_cluster == {
        "b": 111
    }


@pytest.mark.parametrize("height", [0.5, 20])
def test_planar_frame_triggers_one_warning(run_cli, height):
    monolayer = Atoms("Ar2", [[0, 0, 0], [0.56, 0.97, 0]], cell=[1.12, 1.94, height], pbc=True)
    monolayer = monolayer.repeat((9, 6, 1))
    monolayer.positions[:, :2] += np.random.default_rng(0).normal(0, 0.04, (108, 2))
    Path("in.dump").write_text(format_dump(monolayer) * 2)
    assert run_cli("classify", "in.dump").stderr.count("lie in one plane") == 1
    monolayer.rotate(50, (1, 1, 0), rotate_cell=True)
    with pytest.warns(UserWarning, match="lie in one plane"):
        classify(monolayer)


@pytest.mark.filterwarnings("error")
def test_thin_cells_and_melts_trigger_no_planar_warning():
    assert classify(make_unit_cell("FCC").repeat((6, 6, 1))).fractions["FCC"] == 1
    assert classify(read_dump(FRAME_DIRECTORY / "LIQ_3500.dump.gz")).fractions["other"] > 0.9


@pytest.mark.parametrize(
    ("labels", "classes", "columns"),
    [
        ("solid melt Solid", "solid melt", [0, 1, 0]),
        ("FCC melt omega", "FCC melt omega", [0, 1, 2]),
        ("FCC liquid bcc", "BCC FCC HCP A15 other", [1, 4, 0]),
    ],
)
def test_labels_determine_class_names(run_cli, labels, classes, columns):
    Path("in.dump").write_text(format_dump(make_triclinic_crystal()))
    options = [f"--label={label}" for label in labels.split()]
    assert run_cli("describe", *["in.dump"] * len(options), *options, "-o", "t.dat").returncode == 0
    assert json.loads(Path("t.dat.descriptors.json").read_text())["labels"] == classes.split()
    assert np.loadtxt("t.dat")[::64, 50:].argmax(axis=1).tolist() == columns
