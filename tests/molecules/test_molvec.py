"""`nn-class molvec` against molvec_lib's results, and on inputs that molvec_lib mishandles."""

import re
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from molecules_support import DATA_DIRECTORY, read_columns, read_dump_frames, read_text, write_dump
from support import REPOSITORY_ROOT, assert_user_error, run_process

from nn_class.descriptors.molvec import MolvecDescriptors
from nn_class.formats.molvec_input import SymmetryFunction, read_molvec_input
from nn_class.formats.weights import read_weights
from nn_class.geometry.frame import Frame

CASES = sorted(path.parent.name for path in DATA_DIRECTORY.glob("*/file_type.txt"))
UREA_DIRECTORY = DATA_DIRECTORY / "urea_form1"
SIGN_FREE_EDIT = ("(vec_id +3 4.*)", r"\1\nsign_free true")
PUBLISHED_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "molecules" / "published"


def build_arguments(case, mode, dump="traj.dump.gz"):
    directory = DATA_DIRECTORY / case
    file_type = (directory / "file_type.txt").read_text().strip()
    return "molvec", directory / dump, file_type, directory / f"INPUT_{mode}.dat"


def assert_outputs_match(expected, directory, compare_box=True):
    paths = list(expected.iterdir())
    assert paths
    for path in paths:
        expected_lines = read_text(path).split("\n")
        lines = read_text(directory / path.stem).split("\n")
        assert len(lines) == len(expected_lines)
        for line, expected_line in zip(lines, expected_lines, strict=True):
            assert line == expected_line or (not compare_box and len(line.split()) == 3)


@pytest.fixture
def run_urea(run_cli, tmp_path):
    """A function that runs the urea case with other frames, or with an edited input file."""
    shutil.copy(UREA_DIRECTORY / "weight.txt", tmp_path)

    def run_case(frames=None, *changes, mode="symf", file_type="lammps_sym_new"):
        text = (UREA_DIRECTORY / f"INPUT_{mode}.dat").read_text()
        for pattern, replacement in changes:
            text, match_count = re.subn(pattern, replacement, text, flags=re.M)
            assert match_count
        Path("input.dat").write_text(text)
        dump = (
            UREA_DIRECTORY / "traj.dump.gz" if frames is None else write_dump("custom.dump", frames)
        )
        return run_cli("molvec", dump, file_type, "input.dat")

    run_case.frames = read_dump_frames(UREA_DIRECTORY / "traj.dump.gz")
    return run_case


@pytest.mark.parametrize("mode", ["symf", "nn"])
@pytest.mark.parametrize("case", CASES)
def test_outputs_are_byte_identical_to_molvec_lib(run_cli, tmp_path, case, mode):
    if mode == "nn":
        shutil.copy(DATA_DIRECTORY / case / "weight.txt", tmp_path)
    assert run_cli(*build_arguments(case, mode), "--nthreads", 1).returncode == 0
    expected = DATA_DIRECTORY / case / "expected" / mode
    assert_outputs_match(expected, tmp_path)
    output_names = {path.name for path in tmp_path.iterdir()} - {"weight.txt"}
    assert output_names == {path.stem for path in expected.iterdir()}


def test_general_triclinic_cell_matches_reference(run_cli, tmp_path):
    assert (
        run_cli(*build_arguments("triclinic", "symf", "traj_general_tilt.dump.gz")).returncode == 0
    )
    assert_outputs_match(DATA_DIRECTORY / "triclinic" / "expected" / "symf_general_tilt", tmp_path)


def test_running_means_match_reference_under_mpi(tmp_path):
    case = "random_split_shuffled"
    weights = ("--weights", DATA_DIRECTORY / case / "weight.txt")
    result = run_process(*build_arguments(case, "nn"), *weights, cwd=tmp_path, rank_count=2)
    assert result.returncode == 0, result.stderr
    assert_outputs_match(DATA_DIRECTORY / case / "expected" / "nn", tmp_path)


@pytest.mark.skipif(
    not PUBLISHED_DIRECTORY.is_dir(), reason="molvec_lib's published files are missing"
)
@pytest.mark.parametrize(
    ("name", "dump", "file_type", "settings", "expected"),
    [
        ("urea", "traj", "lammps_sym_new", "urea", "expected"),
        (
            "nicotinamide",
            "nico_testtraj",
            "lammps_vec_tri",
            "nico_by_element",
            "expected_tilts_exchanged",
        ),
    ],
)
def test_published_examples_are_reproduced(
    run_cli, tmp_path, name, dump, file_type, settings, expected
):
    directory = PUBLISHED_DIRECTORY / name
    text = (directory / f"INPUT_{settings}.dat").read_text()
    for mode in ("symf_calc", "NN"):
        Path("in.dat").write_text(re.sub(r"(symf_calc_or_NN +)\w+", rf"\g<1>{mode}", text))
        weights = ("--weights", directory / f"weight_{name}.txt")
        assert (
            run_cli(
                "molvec", directory / f"{dump}.dump.gz", file_type, "in.dat", *weights
            ).returncode
            == 0
        )
    assert_outputs_match(directory / expected, tmp_path, compare_box=name == "urea")


@pytest.mark.parametrize("periodic", [(True, True, True), (True, False, True)])
def test_symmetry_functions_match_direct_sum_over_images(periodic):
    rng = np.random.default_rng(1)
    cell = np.array([[6, 0, 0], [2, 7, 0], [-1, 3, 5.0]])
    centres, axes = rng.random((5, 3)) @ cell, rng.normal(size=(2, 5, 3))
    axes /= np.linalg.norm(axes, axis=2, keepdims=True)
    positions = np.concatenate([centres, *(centres + axes)])
    frame = Frame(
        positions, cell, np.array(periodic), None, np.repeat(list("CON"), 5), np.arange(15) % 5
    )
    functions = (
        SymmetryFunction(("C", "O"), rs=0.3, eta=2),
        SymmetryFunction(("C", "N"), rs=0.6, eta=3, sign_free=True),
        SymmetryFunction(None, kappa=1.5),
        SymmetryFunction(("C", "O"), kappa=4),
    )
    expected = np.zeros((5, 4))
    shifts = product(*(range(-4, 5) if is_periodic else [0] for is_periodic in periodic))
    for shift, i, j in product(np.array(list(shifts)) @ cell, range(5), range(5)):
        if 0 < (r := np.linalg.norm(centres[j] + shift - centres[i])) < 9:
            cos_o, cos_n = (axes[:, i] * axes[:, j]).sum(axis=1)
            terms = [np.exp(-2 * (cos_o - 0.3) ** 2), np.exp(-3 * (abs(cos_n) - 0.6) ** 2)]
            switch = np.cos(np.pi * max(r - 7, 0) / 4) ** 2
            expected[i] += switch * np.array([*terms, np.cos(1.5 * r), np.cos(4 * cos_o)])
    values = MolvecDescriptors(functions, "C", 7, 9).compute_rows(frame).values
    np.testing.assert_allclose(values, expected, atol=1e-11)


def test_reordered_columns_and_sparse_ids_are_accepted(run_urea, tmp_path):
    frames = [
        (
            [*header[:8], "ITEM: ATOMS z y x sym_type mol id note"],
            [
                [z, y, x, "_CONnH"[min(int(atom_type), 5)], molecule_id, f"{i}0", "x" * 300]
                for i, molecule_id, _, atom_type, x, y, z in rows
            ],
        )
        for header, rows in run_urea.frames
    ]
    names = [("center atom .*", "center atom C"), ("vec_id +1 2", "vec_id C O")]
    assert run_urea(frames, *names, ("vec_id +3 4", "vec_id\tN n")).returncode == 0
    assert_outputs_match(UREA_DIRECTORY / "expected" / "symf", tmp_path)


def test_input_keys_accept_any_whitespace_and_order(tmp_path):
    path = DATA_DIRECTORY / "cluster_surface" / "INPUT_nn.dat"
    lines = [" ".join(line.split()) for line in path.read_text().splitlines()]
    lines.sort(key=lambda line: line.startswith(("fullNeigh", "num_sf")))
    (tmp_path / "in.dat").write_text("\r\n".join(lines).replace("cutoffmax ", "cutoffmax\t"))
    assert read_molvec_input(tmp_path / "in.dat", pytest.fail) == read_molvec_input(path, print)


def test_running_means_handle_inserted_molecules(run_urea):
    first_frame, (header, rows) = run_urea.frames
    frames = [(first_frame[0], [row for row in first_frame[1] if row[1] != "1"]), (header, rows)]
    assert run_urea(frames, ("atm in molec.*", "atm in molec 2"), mode="nn").returncode == 0
    outputs = read_columns("new_traj.dump", "NNout1")[:, 0]
    means = read_columns("run_ave_traj.dump", "NNout1")[-len(rows) :, 0]
    first_outputs, second_outputs = outputs[: -len(rows)], outputs[-len(rows) :]
    np.testing.assert_allclose(
        means, [*second_outputs[:8], *(first_outputs + second_outputs[8:]) / 2], rtol=2e-5
    )


def test_molecule_without_centre_atom_is_unclassified(run_urea):
    header, rows = run_urea.frames[0]
    result = run_urea([(header, rows[1:])], mode="nn")
    assert "are not classified" in result.stderr
    values = read_columns("new_traj.dump", "n_nei", "NNout1")
    assert (values[:7] == [-1, 0]).all()
    assert (values[7:] > 0).all()


def test_equivalent_atoms_trigger_warning_unless_sign_free(run_urea):
    assert re.findall("the vector (. .) ends", run_urea().stderr) == ["3 4"]
    assert run_urea(None, SIGN_FREE_EDIT).stderr == ""
    expected = np.loadtxt("symf_result.txt")
    for _, rows in run_urea.frames:
        for row in rows:
            row[3] = {"3": "4", "4": "3"}.get(row[3], row[3]) if int(row[1]) % 3 else row[3]
    run_urea(run_urea.frames, SIGN_FREE_EDIT)
    np.testing.assert_array_equal(np.loadtxt("symf_result.txt"), expected)


@pytest.mark.parametrize(
    ("new_type", "message"), [("9", "has no atom of type 2"), ("1", "has more than one atom")]
)
def test_invalid_molecule_error_names_molecule_and_frame(run_urea, new_type, message):
    next(row for row in run_urea.frames[1][1] if row[1] == "5" and row[3] == "2")[3] = new_type
    assert_user_error(run_urea(run_urea.frames, SIGN_FREE_EDIT), f"frame 2: molecule 5 {message}")
    assert not Path("symf_result.txt").exists()


def test_truncated_dump_fails_after_writing_complete_frames(run_cli):
    Path("truncated.dump").write_text(read_text(UREA_DIRECTORY / "traj.dump.gz")[:-500])
    result = run_cli(
        "molvec", "truncated.dump", "lammps_sym_new", UREA_DIRECTORY / "INPUT_symf.dat"
    )
    assert result.returncode == 1
    assert "nn-class: truncated.dump: frame 2 is truncated" in result.stderr
    assert np.loadtxt("symf_result.txt").shape == (72, 24)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (("num_sf .*", "num_sf 23"), "num_sf is 23, but the blocks have 24"),
        (("^Rs +[-.0-9]+", "Rs "), "'Rs' has 3 numbers"),
        (("vec_id +3 4", "vec_id 3 3"), "begins and ends at type '3'"),
        (("cutoffmax.*", ""), "no line 'cutoffmax'"),
        (("center atom.*", "center atom 77"), "no atom has the centre type '77'"),
        (("triclinic.*", "triclinic true"), "contradicts file type"),
    ],
)
def test_invalid_input_file_is_rejected(run_urea, replacement, message):
    assert_user_error(run_urea(None, replacement), message)


def test_input_count_mismatch_is_rejected(run_urea):
    shutil.copy(DATA_DIRECTORY / "cluster_surface" / "weight.txt", ".")
    assert_user_error(run_urea(mode="nn"), "weight.txt: the network has", "24 symmetry functions")


@pytest.mark.parametrize("flag", [[], ["1"]])
def test_activation_flag_is_inferred_from_token_count(tmp_path, flag):
    tokens = ["0", "1 2", *flag, "1 0.5", "7 0 7 0", "10", "0.1 0.2", "0.3 0.4"]
    (tmp_path / "weight.txt").write_text(" ".join(tokens))
    network = read_weights(tmp_path / "weight.txt", scale_outputs=False)
    assert network.activation == len(flag)
    np.testing.assert_allclose(network.compute_logits(np.array([[3.0]])), [[0.4, 0.6]])
