"""Built-in and custom networks on frames outside their training data."""

import shutil
import subprocess
import sys

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.cluster import Icosahedron
from atoms_support import (
    FRAME_DIRECTORY,
    INTERFACE_DUMP,
    format_dump,
    get_error_message,
    make_rattled_crystal,
    make_triclinic_crystal,
    make_unit_cell,
    read_dump,
)
from scipy.spatial.transform import Rotation
from support import DATA_DIRECTORY, EXAMPLE_TABLE, write_input_file

from nn_class import Classifier
from nn_class.atoms import PrlDescriptors, classify, classify_frames, describe
from nn_class.descriptors.registry import resolve_descriptors
from nn_class.errors import UserError

CLASS_NUMBERS = {"BCC": 1, "FCC": 2, "HCP": 3, "A15": 4, "LIQ": 5, "sc": 8, "diamond": 6}
INTERFACE_LABELS = np.loadtxt(FRAME_DIRECTORY / "INT_600.labels.txt")[:, 1]


@pytest.mark.parametrize("name", ["BCC_3000", "FCC_3000", "HCP_3000", "A15_3000", "LIQ_3500"])
def test_molybdenum_phases_are_recognised_at_high_temperature(name):
    result = classify(read_dump(FRAME_DIRECTORY / f"{name}.dump.gz"))
    assert np.mean(result.structure == CLASS_NUMBERS[name[:3]]) >= 0.995
    assert result.probabilities.sum(axis=1) == pytest.approx(1)


def test_interface_matches_reference_labels():
    assert np.mean(classify(read_dump(INTERFACE_DUMP)).structure == INTERFACE_LABELS) >= 0.95


@pytest.mark.parametrize("name", ["BCC", "FCC", "HCP", "A15", "sc", "diamond"])
def test_perfect_and_rattled_lattices_are_recognised(name):
    for atoms in (
        make_unit_cell(name),
        make_rattled_crystal(name, 4, noise=0.1 if name == "diamond" else 0.15),
    ):
        assert set(classify(atoms).structure) == {CLASS_NUMBERS[name]}


@pytest.mark.parametrize("element", ["Be", "Ti", "Zn", "Cd"])
def test_hcp_is_recognised_at_any_axial_ratio(element):
    assert classify(bulk(element)).fractions["HCP"] == 1


def test_twin_boundaries_and_stacking_fault_are_one_layer_thick():
    layers = "ABCABCABCBACBACBABCABABC"
    cell = np.array([[1, 0, 0], [0.5, 0.75**0.5, 0], [0, 0, len(layers) * (2 / 3) ** 0.5]]) * 2.56
    sites = [["ABC".index(layer) / 3] * 2 + [i / len(layers)] for i, layer in enumerate(layers)]
    atoms = Atoms(scaled_positions=sites, cell=cell, pbc=True).repeat((5, 5, 1))
    atoms.rattle(0.1)
    expected = [2 + (layers[i - 1] == layers[(i + 1) % len(layers)]) for i in range(len(layers))]
    assert classify(atoms).structure.tolist() == expected * 25


def test_surfaces_and_isolated_atoms_are_classified_as_other():
    slab = bulk("Cu", cubic=True).repeat(4) + Atoms(positions=[[0, 0, 90]])
    slab.pbc = [True, True, False]
    heights = slab.positions[:, 2]
    assert (classify(slab).structure == np.where((heights < 1) | (heights > 12), 5, 2)).all()
    assert classify(Atoms("Cu")).structure.tolist() == [5]


@pytest.mark.parametrize("vacuum", [None, 4, 12, 5000])
def test_molecules_and_icosahedra_are_classified_as_other(vacuum):
    for atoms in (Icosahedron("Cu", 2), Icosahedron("Au", 3), *map(molecule, ["C6H6", "N2"])):
        if vacuum:
            atoms.center(vacuum=vacuum)
            atoms.pbc = True
        assert set(classify(atoms).structure) == {5}


def test_classes_are_invariant_to_rigid_motion_permutation_basis_and_scale():
    atoms, rng = read_dump(INTERFACE_DUMP), np.random.default_rng(0)
    order = rng.permutation(len(atoms))
    transformed_atoms = atoms[order]
    transformed_atoms.set_cell([[1, 0, 0], [-3, 1, 0], [2, 4, 1]] @ atoms.cell.array)
    transformed_atoms.translate([31.0, -200.0, 7.0])
    transformed_atoms.set_cell(
        transformed_atoms.cell @ Rotation.random(None, rng).as_matrix() * 0.1, scale_atoms=True
    )
    assert (classify(transformed_atoms).structure == classify(atoms).structure[order]).all()


@pytest.mark.parametrize("worker_count", [1, 2])
def test_classify_frames_yields_results_in_order(tmp_path, worker_count):
    names = ["BCC", "FCC", "HCP", "A15", "sc"]
    results = classify_frames((make_unit_cell(name) for name in names), workers=worker_count)
    assert [result.structure[0] for result in results] == [1, 2, 3, 4, 8]
    path = tmp_path / "truncated.dump"
    path.write_text("".join(format_dump(make_triclinic_crystal(name)) for name in names)[:-200])
    with pytest.warns(UserWarning, match="frame 5 is truncated"):
        structures = [result.structure[0] for result in classify_frames(path, workers=worker_count)]
    assert structures == [1, 2, 3, 4]


@pytest.fixture(scope="module")
def prl_weights(tmp_path_factory):
    table = np.loadtxt(EXAMPLE_TABLE)
    path = tmp_path_factory.mktemp("custom") / "weights.dat"
    names = np.array(["bcc", "fcc", "hcp", "a15", "melt"])[table[:, 14:].argmax(axis=1)]
    Classifier(iterations=3).fit(table[:, :14], names).save(path)
    return path


def test_stale_sidecar_class_names_are_ignored(prl_weights, tmp_path):
    shutil.copy(DATA_DIRECTORY / "training-run" / "weights.dat", tmp_path)
    shutil.copy(f"{prl_weights}.classes.json", tmp_path)
    frame = read_dump(FRAME_DIRECTORY / "HCP_300_triclinic.dump.gz")
    with pytest.warns(UserWarning, match="has changed"):
        assert classify(frame, tmp_path / "weights.dat", "prl").classes == tuple("12345")


def test_custom_network_uses_saved_class_names(prl_weights):
    result = classify(read_dump(FRAME_DIRECTORY / "HCP_300_triclinic.dump.gz"), prl_weights, "prl")
    assert result.classes == ("a15", "bcc", "fcc", "hcp", "melt")
    assert result.fractions["hcp"] > 0.99


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "no sidecar records the network's descriptors"),
        (["--descriptors", "scale-free"], "14 inputs, but these settings give 50"),
        (["--eta", "2"], "does not match these descriptors"),
        (["--descriptors", "prl", "--classes", "a", "b"], "5 outputs for 2 classes"),
    ],
)
def test_descriptor_or_class_mismatch_is_rejected(run_cli, tmp_path, prl_weights, options, message):
    result = run_cli(
        "classify", INTERFACE_DUMP, "-o", "out.dump", "--weights", prl_weights, *options
    )
    assert message in get_error_message(result)
    assert not list(tmp_path.iterdir())


def test_extrapolate_turns_range_error_into_warning(run_cli, prl_weights):
    with pytest.raises(UserError, match="does not match"):
        classify(make_unit_cell("BCC"), prl_weights, PrlDescriptors(eta=2))
    with pytest.warns(UserWarning, match="frames have descriptors outside"):
        classify(make_unit_cell("BCC"), prl_weights, PrlDescriptors(eta=2), extrapolate=True)
    result = run_cli(
        "classify", INTERFACE_DUMP, "--weights", prl_weights, "--eta", 2, "--extrapolate"
    )
    assert (result.returncode, "frames have descriptors outside" in result.stderr) == (0, True)
    assert "built-in network has fixed descriptors" in get_error_message(
        run_cli("classify", INTERFACE_DUMP, "--eta", 2)
    )


def test_describe_train_classify_pipeline_preserves_metadata(run_cli, tmp_path):
    solid_path, melt_path = (
        FRAME_DIRECTORY / "FCC_3000.dump.gz",
        FRAME_DIRECTORY / "LIQ_3500.dump.gz",
    )
    labels = ["--label", "solid", "--label", "melt", "--classes", "melt", "solid"]
    describe_result = run_cli(
        "describe", solid_path, melt_path, "--degrees", 4, 6, "-o", "train.dat", *labels
    )
    assert describe_result.returncode == 0
    network_settings = {
        "hidden_layers": 1,
        "hidden_nodes": 5,
        "input": 13,
        "output": 2,
        "run_option": 1,
    }
    write_input_file(
        tmp_path, **network_settings, iterations=1, optimizer_max=50, train_input="train.dat"
    )
    assert run_cli("input.dat").returncode == 0
    model_options = ["--weights", "weights.dat", "--descriptors", "train.dat.descriptors.json"]
    assert run_cli("classify", solid_path, "-o", "out.xyz", *model_options).returncode == 0
    arrays = ase.io.read("out.xyz").arrays
    assert np.mean(arrays["structure"] == 2) > 0.85
    assert ((arrays["p_solid"] > 0.5) == (arrays["structure"] == 2)).all()

    # This change is too small for the range check, so only the sidecar detects it.
    mismatch_result = run_cli(
        "classify", solid_path, "--weights", "weights.dat", "--degrees", 4, 6, "--eta", 19
    )
    assert "eta 20.0, not 19.0" in get_error_message(mismatch_result)


def test_version_1_sidecar_restores_descriptors(tmp_path):
    sidecar_path = FRAME_DIRECTORY / "version-1.descriptors.json"
    descriptors, sidecar = resolve_descriptors(sidecar_path)
    assert descriptors == PrlDescriptors()
    assert sidecar.class_names == ("BCC", "FCC", "HCP", "A15", "other")
    shutil.copy(sidecar_path, tmp_path / "table.dat.descriptors.json")
    assert describe(make_unit_cell("BCC"), tmp_path / "table.dat").shape == (1, 14)
    for old_text, new_text in [
        ('"version": 1', '"version": 3'),
        ("20.0", '"x"'),
        ('"eta": 20.0,', ""),
    ]:
        (tmp_path / "bad.json").write_text(sidecar_path.read_text().replace(old_text, new_text))
        with pytest.raises(UserError, match=r"bad\.json"):
            resolve_descriptors(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("module", "name"),
    [("atoms", "classify_frames"), ("sampling", "attach"), ("workflows.classify", "classify")],
)
def test_module_help_does_not_require_extras(module, name):
    script = "import sys; sys.modules.update(ase=None, matplotlib=None)"
    script += f"; import nn_class.{module} as m; help(m)"
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert f"    {name}(" in result.stdout, result.stderr


@pytest.mark.parametrize("worker_count", [1, 2])
@pytest.mark.parametrize(
    ("invalid_frame", "message"),
    [(None, "must be an ase.Atoms"), (Atoms(positions=np.ones((2, 3))), "same position")],
)
def test_classify_frames_yields_preceding_results_before_error(
    worker_count, invalid_frame, message
):
    frames = [make_unit_cell("BCC"), make_unit_cell("FCC"), invalid_frame]
    results = classify_frames(frames, workers=worker_count)

    assert [next(results).structure[0] for _ in range(2)] == [1, 2]
    with pytest.raises(UserError, match=message):
        next(results)
