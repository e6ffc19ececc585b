import numpy as np
import pytest

from nn_class.errors import UserError
from nn_class.spins import Configurations, configurations

SPINS = np.random.default_rng(0).choice([-1, 1], (12, 5, 5))
BETA = np.repeat([0.2, 0.4, 0.5, 0.8], 3)


def save_and_load(tmp_path, **arrays):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    return Configurations.load(tmp_path / "data.npz")


@pytest.mark.parametrize(
    "arrays",
    [
        {"spins": SPINS, "beta": BETA},
        {"spins": SPINS > 0, "beta": BETA.astype("f4")},
        {"spins": (SPINS + 1).astype("u1") // 2, "temperature": 1 / BETA},
        {"Configs": np.asfortranarray(SPINS / 2, ">f8"), "T": 1 / BETA, "L": 5, "energy": BETA},
        {"spins": SPINS.reshape(12, 25), "betas": BETA[:, None]},
        {"spins": SPINS[..., None], "parameter": BETA},
        {"spins": SPINS[:, None], "beta": BETA, "temperature": 1 / BETA},
        {"spins": SPINS.reshape(4, 3, 5, 5), "temps": 1 / BETA[::3]},
        {"spins": SPINS.reshape(4, 3, 5, 5), "beta": BETA.reshape(4, 3)},
        {"arr_0": SPINS, "arr_1": BETA},
    ],
    ids=lambda arrays: "-".join(arrays),
)
def test_array_layouts_load_as_equal_configurations(tmp_path, arrays):
    data = save_and_load(tmp_path, **arrays)
    assert (data.states == (SPINS > 0)).all()
    np.testing.assert_allclose(data.beta, BETA)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"spins": SPINS.astype(object), "beta": BETA}, "pickled"),
        ({"spins": SPINS, "beta": BETA, "notes": {"a": 1}}, "pickled"),
        ({}, "cannot identify the spin array"),
        ({"a": SPINS, "b": SPINS, "beta": BETA}, "cannot identify the spin array"),
        ({"spins": SPINS}, "cannot identify the control array"),
        ({"spins": SPINS, "a": BETA, "b": BETA}, "cannot identify the control array"),
        ({"spins": SPINS, "beta": BETA[1:]}, r"\(12, 5, 5\), and beta has shape \(11,\)"),
        ({"spins": SPINS[:, :4], "beta": BETA}, "4 x 5"),
        ({"spins": SPINS[:, :3, :3], "beta": BETA}, "3 x 3"),
        ({"spins": np.ones((12, 4, 4, 4)), "beta": BETA}, "cubic"),
        ({"spins": SPINS * np.nan, "beta": BETA}, "NaN"),
        ({"spins": SPINS, "beta": BETA * np.inf}, "infinity"),
        ({"spins": SPINS, "beta": -BETA}, "beta must be non-negative, got -0.8"),
        ({"spins": SPINS, "T": BETA - 0.2}, "temperature must be positive, got 0"),
        ({"spins": SPINS.astype(str), "beta": BETA}, "real numbers"),
        ({"spins": np.arange(300.0).reshape(12, 5, 5), "beta": BETA}, "discrete"),
    ],
)
def test_invalid_arrays_are_rejected(tmp_path, arrays, message):
    with pytest.raises(UserError, match=f"(?s)data.npz: .*{message}"):
        save_and_load(tmp_path, **arrays)


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: b"", lambda data: data[:-40], lambda data: data[:70] + b"????" + data[74:]],
)
def test_corrupt_files_are_rejected(tmp_path, corrupt_bytes):
    save_and_load(tmp_path, spins=SPINS, beta=BETA)
    path = tmp_path / "data.npz"
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(UserError, match=r"invalid or truncated \.npz"):
        Configurations.load(path)


def test_file_over_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(configurations, "MAX_FILE_BYTES", 1000)
    with pytest.raises(UserError, match="uncompressed size exceeds"):
        save_and_load(tmp_path, spins=SPINS, beta=BETA)


def test_window_selection_includes_bounds():
    data = Configurations.of(SPINS, BETA.astype("f4"))
    assert len(configurations.select_window(data, (0.4, 0.8)).beta) == 9
    with pytest.raises(UserError, match="no sample"):
        configurations.select_window(data, (1, 2))
