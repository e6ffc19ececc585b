"""Number formats in the tables of `describe`, and single strings passed in place of lists."""

from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk

from nn_class import Classifier, atoms
from nn_class.errors import UserError
from nn_class.formats.table import open_table
from nn_class.workflows.classify import classify
from nn_class.workflows.describe import describe


class ScaledPositions(atoms.Descriptors):
    """Each atom's coordinates minus 1, with a scale factor for each axis."""

    name = "scaled-positions"
    columns = ("x", "y", "z")

    def __init__(self, scales, dtype="float64"):
        self.scales, self.dtype = scales, dtype

    def compute(self, frame):
        return ((frame.positions - 1) * self.scales).astype(self.dtype)


@pytest.fixture
def copper(tmp_path, monkeypatch):
    """A perfect crystal, also saved as copper.xyz in the working directory."""
    monkeypatch.chdir(tmp_path)
    crystal = bulk("Cu", cubic=True, a=3.5).repeat(2)
    ase.io.write("copper.xyz", crystal)
    return crystal


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("scales", [[3.4e13, 1, 1], [1, 2e-12, 1], [1e30, 1e-30, 0], [1, 1, 1e-8]])
def test_describe_preserves_extreme_custom_values(copper, scales, dtype):
    descriptors = ScaledPositions(scales, dtype)
    describe(["copper.xyz"], "table.dat", descriptors=descriptors, label=["FCC"])
    table = np.loadtxt("table.dat")
    assert np.array_equal(table[:, :3], atoms.describe(copper, descriptors))
    assert (table[:, 3:] == [0, 1, 0, 0, 0]).all()


class RenamedDescriptors(atoms.ScaleFreeDescriptors):
    name = "renamed"


@pytest.mark.parametrize("descriptors", [ScaledPositions([1, 100, 0]), "prl", RenamedDescriptors()])
def test_describe_uses_fixed_notation_for_ordinary_values(copper, descriptors):
    copper.positions[0, 0] = 1 + 1e-7  # a small value in a column of order 1
    ase.io.write("copper.xyz", copper)
    describe(["copper.xyz"], "table.dat", descriptors=descriptors)
    assert "e" not in Path("table.dat").read_text()


def test_mixed_notation_is_readable_and_independent_of_worker_count(copper):
    frames = [copper.repeat(3) for _ in range(12)]
    for frame in frames[1::2]:
        frame.positions[0, 0] = 1 + 1e-8
    ase.io.write("run.xyz", frames)
    descriptors = ScaledPositions([1e-3, 1, 1])
    for worker_count in (1, 2):
        describe(["run.xyz"], f"{worker_count}.dat", descriptors=descriptors, nthreads=worker_count)
    assert Path("1.dat").read_bytes() == Path("2.dat").read_bytes()
    table = open_table("1.dat").read_rows()
    assert 0 < Path("1.dat").read_text().count("e") < table.size
    expected = np.concatenate([atoms.describe(frame, descriptors) for frame in frames])
    np.testing.assert_allclose(table, expected, rtol=1e-6)


def test_describe_treats_string_as_one_item(copper):
    describe(["copper.xyz"] * 3, "list.dat", label=["FCC"])
    describe(["copper.xyz"] * 3, "string.dat", label="FCC")
    assert Path("string.dat").read_bytes() == Path("list.dat").read_bytes()
    describe(["copper.xyz"], "list.dat", label=["solid"], classes=["solid"])
    describe("copper.xyz", "string.dat", label="solid", classes="solid")
    assert Path("string.dat").read_bytes() == Path("list.dat").read_bytes()


@pytest.mark.parametrize("path", ["copper.xyz", Path("copper.xyz")])
def test_classify_treats_string_as_one_item(copper, path):
    (summary,) = classify(path, types="Cu", cluster_classes="FCC")
    assert summary.largest_cluster == {"FCC": len(copper)}


def test_classes_string_is_not_split_into_characters(copper):
    inputs = atoms.describe(copper)
    classifier = Classifier(iterations=1, optimizer_max=2).fit(inputs, np.arange(len(inputs)) % 2)
    with pytest.raises(UserError, match=r"\(AB\)"):
        atoms.classify(copper, classifier, classes="AB")


def test_descriptors_file_named_like_fitted_set_is_not_overwritten(copper):
    describe("copper.xyz", "molecules", descriptors="prl")
    with pytest.raises(UserError, match="would overwrite the file of --descriptors"):
        describe("copper.xyz", "molecules", descriptors=Path("molecules"))
