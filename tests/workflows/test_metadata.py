"""Propagation of class names and descriptor settings from ``describe`` to prediction."""

import csv
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from support import REPOSITORY_ROOT, assert_user_error, write_input_file

from nn_class import Classifier
from nn_class.atoms import (
    Descriptors,
    PrlDescriptors,
    Rows,
    classify,
    classify_frames,
    describe,
    pairs_within,
)
from nn_class.errors import UserError
from nn_class.formats.names import make_class_identifiers
from nn_class.workflows import classify as classify_workflow
from nn_class.workflows import describe as describe_workflow
from nn_class.workflows.init import init
from nn_class.workflows.label import label
from nn_class.workflows.run import run

FRAMES_DIRECTORY = REPOSITORY_ROOT / "tests" / "data" / "frames"
BCC_DUMP, FCC_DUMP = FRAMES_DIRECTORY / "BCC_3000.dump.gz", FRAMES_DIRECTORY / "FCC_3000.dump.gz"
SIDECAR_DIRECTORY = Path(__file__).parent / "data"


def read_atoms(path):
    return ase.io.read(path, format="lammps-dump-text")


@pytest.fixture
def run_checked(run_cli):
    def run_command(*arguments):
        result = run_cli(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    return run_command


def write_job(run_option, **overrides):
    files = {"train_input": "train.dat", "test_input": "train.dat", "weights_input": "weights.dat"}
    settings = {"input": 14, "hidden_nodes": 4, "output": 2, "optimizer_max": 30, "weight_decay": 1}
    return write_input_file(".", run_option=run_option, **files | settings | overrides)


def get_majority_class(run_checked, frame, *options):
    """Return the name of the most frequent class in the output of ``classify``."""
    output = run_checked("classify", frame, "--weights", "weights.dat", *options)
    names, values = (line.split()[3:] for line in output.splitlines()[:2])
    return max(zip((float(value[:-1]) for value in values), names, strict=True))[1]


@pytest.fixture
def trained_network(run_checked):
    """Train on tables that ``describe`` and ``label`` wrote with opposite class orders."""
    for name, frame in {"BCC": BCC_DUMP, "FCC": FCC_DUMP}.items():
        run_checked(
            "describe", frame, "--eta", 18, "--label", name, "--classes", "BCC", "FCC", "-o", name
        )
    run_checked("label", "FCC=FCC", "BCC=BCC*", "--columns", "1-14", "-o", "train.dat")
    run_checked(write_job(1, class_names="FCC BCC"))


def relabel_table(run_checked, *sources):
    run_checked("label", *sources or ("BCC=BCC", "FCC=FCC"), "--columns", "1-14", "-o", "train.dat")


def test_weights_and_sidecar_are_self_contained(run_checked, trained_network, monkeypatch):
    assert (
        get_majority_class(run_checked, BCC_DUMP, "--descriptors", "BCC.descriptors.json") == "BCC"
    )
    os.mkdir("other_directory")
    for path in Path().glob("weights.dat*"):
        shutil.copy(path, "other_directory")
    monkeypatch.chdir("other_directory")
    assert (
        get_majority_class(run_checked, BCC_DUMP),
        get_majority_class(run_checked, FCC_DUMP),
    ) == ("BCC", "FCC")
    classifier = Classifier.load("weights.dat")
    assert classifier.classes_.tolist() == ["FCC", "BCC"]
    assert tuple(classifier.feature_names_in_) == PrlDescriptors().columns
    classifier.save("copy.dat")
    for weights in ("weights.dat", classifier, "copy.dat"):
        assert classify(read_atoms(BCC_DUMP), weights).fractions["BCC"] > 0.9
    np.savetxt("no_sidecar.dat", describe(read_atoms(BCC_DUMP), "weights.dat"))
    run_checked("report", write_job(0, test_input="no_sidecar.dat"))
    assert {">BCC<", ">G2_5.3<"} <= set(re.findall(">[^<>]*<", Path("report.html").read_text()))


@pytest.mark.parametrize("run_option", [1, -1, 0])
@pytest.mark.parametrize("names", ["FCC BCC", "bcc fcc", None])
def test_reordered_label_columns_are_matched_by_name(
    run_checked, trained_network, run_option, names
):
    relabel_table(run_checked)
    run_checked(write_job(run_option, class_names=names))
    assert get_majority_class(run_checked, BCC_DUMP).upper() == "BCC"
    assert (
        float(re.search(r"L1 accuracy: (\S+)", run_checked(write_job(0, class_names=names)))[1])
        > 90
    )
    run_checked("report", "input.dat")
    assert re.search(r">(9\d|100)\.\d{3}%<", Path("report.html").read_text())


@pytest.mark.parametrize("run_option", [1, -1, 0])
def test_mismatched_class_names_are_rejected(run_cli, run_checked, trained_network, run_option):
    original_weights = Path("weights.dat").read_bytes()
    assert_user_error(run_cli(write_job(run_option, class_names="HCP BCC")), "FCC, BCC", "HCP, BCC")
    relabel_table(run_checked, "HCP=BCC", "FCC=FCC")
    assert_user_error(
        run_cli(write_job(run_option, class_names="FCC BCC")), "HCP, FCC", "label the table again"
    )
    assert_user_error(run_cli("report", "input.dat"), "HCP, FCC")
    assert_user_error(run_cli("init", "train.dat", "-o", "new", "--classes", "a", "b"), "HCP, FCC")
    assert Path("weights.dat").read_bytes() == original_weights


def test_mismatched_descriptor_settings_are_rejected(run_cli, run_checked, trained_network):
    run_checked("describe", BCC_DUMP, "--eta", 19, "-o", "other")
    assert_user_error(run_cli(write_job(0, test_input="other")), "eta 19.0, not 18.0")
    assert_user_error(run_cli("label", "A=other", "B=train.dat", "-o", "out"), "columns")
    run_checked("describe", FCC_DUMP, "--eta", 18, "-o", "same")
    assert_user_error(run_cli("label", "A=other", "B=same", "-o", "out"), "eta 18.0, not 19.0")
    for path in Path().glob("*.descriptors.json"):
        path.unlink()
    result = run_cli("classify", BCC_DUMP, "--weights", "weights.dat", "--eta", 19, "--extrapolate")
    assert_user_error(result, "eta 18.0, not 19.0")


def test_column_selection_propagates_to_weights(run_cli, run_checked, trained_network):
    run_checked("label", "FCC=FCC", "BCC=BCC", "--columns", "14,4-9,1", "-o", "train.dat")
    run_checked(write_job(1, input=8))
    assert (
        get_majority_class(run_checked, BCC_DUMP),
        get_majority_class(run_checked, FCC_DUMP),
    ) == ("BCC", "FCC")
    run_checked("label", "FCC=FCC", "BCC=BCC", "--columns", "1,4-9,14", "-o", "train.dat")
    assert_user_error(run_cli(write_job(0, input=8)), "in name or order")


def test_class_order_that_contradicts_sidecar_is_rejected(run_cli, run_checked, trained_network):
    result = run_cli("classify", BCC_DUMP, "--weights", "weights.dat", "--classes", "BCC", "FCC")
    assert_user_error(result, "outputs are FCC, BCC")
    with pytest.raises(UserError, match="outputs are FCC, BCC"):
        Classifier.load("weights.dat", ["BCC", "FCC"])
    assert get_majority_class(run_checked, BCC_DUMP, "--classes", "gamma", "alpha") == "alpha"
    assert Classifier.load("weights.dat", range(2)).classes_.tolist() == [0, 1]


def test_classes_are_numbered_without_sidecar(run_checked, trained_network):
    os.remove("weights.dat.classes.json")
    assert get_majority_class(run_checked, BCC_DUMP, "--descriptors", "BCC.descriptors.json") == "2"
    assert (
        get_majority_class(run_checked, BCC_DUMP, "--descriptors", "train.dat", "--classes", "f,b")
        == "b"
    )


def test_training_without_metadata_removes_sidecar(run_checked, trained_network):
    shutil.copy("train.dat", "no_sidecar.dat")
    run_checked(write_job(1, train_input="no_sidecar.dat"))
    assert not os.path.exists("weights.dat.classes.json")


def test_training_ignores_stale_table_sidecar(run_checked, trained_network):
    lines = Path("train.dat").read_text().splitlines(keepends=True)
    Path("train.dat").write_text("".join(lines[1:]))
    assert "has changed" in run_checked(write_job(1))
    assert Classifier.load("weights.dat").classes_.tolist() == [0, 1]


def test_reordered_header_labels_are_matched_by_name(run_checked):
    Path("train.dat").write_text("x,up,down\n1,1,0\n-1,0,1\n")
    run_checked(write_job(1, input=1, class_names="down up", weight_decay=0))
    assert Classifier.load("weights.dat").predict([[1], [-1]]).tolist() == ["up", "down"]


@pytest.mark.parametrize(
    ("names", "identifiers"),
    [
        (["γ", "γ'"], ["gamma", "gamma_prime"]),  # noqa: RUF001
        (["=1+1", "T=300 \N{MINUS SIGN} 'a' \"b\","], ["1_1", "T_300_prime_a_prime_b"]),
        (["固体", "液体"], ["1", "2"]),
        (["a", "A"], ["1_a", "2_A"]),
    ],
)
def test_class_names_may_contain_special_characters(run_checked, names, identifiers):
    options = ["--descriptors", "prl", *(f"--label={name}" for name in names), "--classes", *names]
    run_checked("describe", BCC_DUMP, FCC_DUMP, *options, "-o", "both")
    run_checked("init", "both", "-o", "both.in")
    for name, frame in {"b": BCC_DUMP, "f": FCC_DUMP}.items():
        run_checked("describe", frame, "--descriptors", "prl", "-o", name)
    run_checked("label", f"{names[0]}=b", f"{names[1]}=f", "-o", "train.dat")
    run_checked("init", "train.dat")
    Path("input.dat").write_text(
        re.sub(r"iterations +\d+", "iterations 2", Path("input.dat").read_text())
    )
    run_checked("input.dat")
    output = run_checked(write_job(0, hidden_nodes=None, test_input="both"))
    assert float(re.search(r"L1 accuracy: (\S+)", output)[1]) >= 90
    run_checked(
        "classify", BCC_DUMP, "--weights", "weights.dat", "-o", "out.xyz", "--fractions", "f.csv"
    )
    arrays = ase.io.read("out.xyz").arrays
    assert arrays[f"p_{identifiers[0]}"].mean() > 0.9 > arrays[f"p_{identifiers[1]}"].mean()
    header = next(csv.reader(Path("f.csv").read_text().splitlines()))
    assert header[3:] == [f"'{name}" if name.startswith("=") else name for name in names]


def test_simple_class_names_map_to_stable_identifiers():
    assert make_class_identifiers(["form I", "A15", "L1₀"]) == ["form_I", "A15", "L10"]


def test_fitted_classifier_classifies_atoms():
    frames = [read_atoms(BCC_DUMP), read_atoms(FCC_DUMP)]
    labels = np.repeat(["solid", "dense"], list(map(len, frames)))
    classifier = Classifier(4, iterations=1).fit(np.vstack(list(map(describe, frames))), labels)
    assert classify(frames[0], classifier).fractions["solid"] > 0.99
    assert [result.fractions["dense"] > 0.99 for result in classify_frames(frames, classifier)] == [
        0,
        1,
    ]


@pytest.mark.parametrize(("out_of_range_count", "is_rejected"), [(4, False), (5, True)])
def test_api_and_cli_apply_same_input_range_check(
    run_cli, trained_network, out_of_range_count, is_rejected
):
    os.remove("weights.dat.classes.json")
    frames = [bulk("Mo", a=2.2)] * out_of_range_count + [read_atoms(BCC_DUMP)]
    ase.io.write("run.xyz", frames)
    result = run_cli("classify", "run.xyz", "--weights", "weights.dat", "--eta", 18)
    assert result.returncode == is_rejected
    with pytest.raises(UserError) if is_rejected else pytest.warns(UserWarning) as exception_info:
        assert len(list(classify_frames(frames, "weights.dat", PrlDescriptors(eta=18)))) == 5
    assert str(exception_info.value if is_rejected else exception_info[0].message) in result.stderr


@dataclass
class UnlikeNeighbourCount(Descriptors):
    """Counts the neighbours of a different species, summed over each molecule's atoms."""

    name = "unlike"
    columns = ("unlike",)
    cutoff: float = 3.0

    def compute(self, frame):
        i, j, *_ = pairs_within(frame, self.cutoff)
        row_of_atom = frame.molecules - 1
        counts = np.bincount(row_of_atom[i] + 1, frame.species[i] != frame.species[j])[1:]
        return Rows(counts[:, None], row_of_atom)


@pytest.mark.filterwarnings("error")
def test_workflows_accept_custom_descriptor_set_and_print_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    salt_crystal = bulk("NaCl", "rocksalt", a=5.6, cubic=True).repeat(2)
    salt_crystal.arrays["mol"] = (
        np.arange(len(salt_crystal)) // 2
    )  # the first two atoms are in no molecule
    sodium_crystal = salt_crystal.copy()
    sodium_crystal.symbols = "Na64"
    for name, atoms in {"salt": salt_crystal, "pure": sodium_crystal}.items():
        ase.io.write(f"{name}.xyz", atoms)
        describe_workflow.describe([f"{name}.xyz"], name, descriptors=UnlikeNeighbourCount())
    assert (
        np.loadtxt("salt").tolist()
        == describe(salt_crystal, UnlikeNeighbourCount())[:, 0].tolist()
        == [12] * 31
    )
    label([("salt", "salt"), ("pure", "pure")], "train.dat")
    init("train.dat")
    run("input.dat")
    result = classify(salt_crystal, "weights.dat", UnlikeNeighbourCount())
    assert result.structure.tolist() == [0, 0] + [1] * 62
    (summary,) = classify_workflow.classify(
        ["pure.xyz"], weights="weights.dat", descriptors=UnlikeNeighbourCount()
    )
    assert summary.fractions == {"salt": 0, "pure": 1}
    for descriptors, message in [
        (None, "not built in"),
        (UnlikeNeighbourCount(4), "cutoff 3.0, not 4"),
    ]:
        with pytest.raises(UserError, match=message):
            classify(salt_crystal, "weights.dat", descriptors)
    assert capsys.readouterr() == ("", "")


def test_invalid_descriptor_sets_are_rejected():
    class WrongRowCount(UnlikeNeighbourCount):
        def compute(self, frame):
            return np.zeros((len(frame) + 1, 1))

    class PrlSubclass(PrlDescriptors):
        pass

    for descriptors, message in [
        (WrongRowCount(), "invalid rows"),
        (PrlSubclass(), "reserved for a built-in set"),
    ]:
        with pytest.raises(UserError, match=message):
            describe(bulk("Cu"), descriptors)


def test_version_1_and_2_sidecars_load():
    assert classify(read_atoms(BCC_DUMP), SIDECAR_DIRECTORY / "version-2.dat").fractions["β"] > 0.9
    # Only a warning, not an error, because the descriptor settings are known.
    with pytest.warns(UserWarning, match="outside the network's training range"):
        result = classify(
            bulk("Mo", a=2.2),
            SIDECAR_DIRECTORY / "version-1.dat",
            SIDECAR_DIRECTORY / "version-1-table",
        )
    assert result.classes == ("1", "2")
