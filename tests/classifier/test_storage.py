"""Saving, loading and unpickling a `Classifier` with its labels."""

import datetime
import enum
import json
import pickle
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from classifier_support import SMALL_X, SMALL_Y, make_small_classifier

from nn_class import Classifier

STORED_WEIGHTS = Path(__file__).parent / "data" / "version-1.dat"


class Phase(str, enum.Enum):  # noqa: UP042
    SOLID, LIQUID, GAS = "s", "l", "g"


@pytest.mark.parametrize(
    "classes",
    [
        ["BCC", 'fcc "α"\n', ""],  # noqa: RUF001
        [7, -1, 2**70],
        [0.5, 2.25, 1.0],
        [b"a", b"\xff", b"c"],
        [1, "1", 2.5],
        [("BCC", 300), ("BCC", 600), ("FCC", 300)],
        list(Phase),
        [Decimal("0.1"), datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3)],
        np.array([3, 2, 1], np.uint8),
        np.array([0.1, 0.2, 0.3], np.float32),
        np.array(["2020-01", "2021-01", "2019-01"], "datetime64[ns]"),
        np.array([3, 1, 2], "timedelta64[ps]"),
        np.array(["b", "a", "c"], object),
        np.array(["b", "a", "c"], "T"),
    ],
    ids=lambda classes: type(classes[0]).__name__,
)
def test_label_types_round_trip(classes, tmp_path):
    y = (
        classes[SMALL_Y]
        if isinstance(classes, np.ndarray)
        else [classes[index] for index in SMALL_Y]
    )
    fitted_classifier = make_small_classifier().fit(SMALL_X, y)
    fitted_classifier.save(tmp_path / "weights.dat")
    for classifier in (fitted_classifier, Classifier.load(tmp_path / "weights.dat")):
        predictions = classifier.predict(SMALL_X)
        assert list(predictions) == list(y)
        assert list(map(type, predictions)) == list(map(type, fitted_classifier.predict(SMALL_X)))
        assert classifier.score(SMALL_X, y) == 1


def test_unserializable_labels_require_classes_argument(tmp_path):
    classes = [range(1), range(2), range(3)]
    make_small_classifier().fit(SMALL_X, [classes[index] for index in SMALL_Y]).save(tmp_path / "w")
    with pytest.raises(
        ValueError, match=r"classes=\[range\(0, 1\), range\(0, 2\), range\(0, 3\)\]"
    ):
        Classifier.load(tmp_path / "w")
    assert Classifier.load(tmp_path / "w", classes).predict(SMALL_X)[-1] == range(3)
    with pytest.raises(ValueError, match="has 3 classes"):
        Classifier.load(tmp_path / "w", ["a", "a", "b"])


def test_stale_sidecar_labels_are_ignored(tmp_path):
    path = tmp_path / "weights.dat"
    make_small_classifier().fit(SMALL_X, np.array(list("abc"))[SMALL_Y]).save(path)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert Classifier.load(path).classes_.tolist() == ["a", "b", "c"]
    make_small_classifier().fit(SMALL_X, SMALL_Y).save(path)  # identical weights
    assert Classifier.load(path).classes_.tolist() == [0, 1, 2]

    make_small_classifier().fit(SMALL_X, np.array(list("abc"))[SMALL_Y]).save(path)
    make_small_classifier(random_state=1).fit(SMALL_X, SMALL_Y).save(tmp_path / "other.dat")
    shutil.copy(tmp_path / "other.dat", path)
    with pytest.warns(UserWarning, match="has changed"):
        loaded_classifier = Classifier.load(path)
    assert loaded_classifier.classes_.tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="labels like 'a'"):
        loaded_classifier.score(SMALL_X, np.array(list("abc"))[SMALL_Y])


def test_version_1_sidecar_loads():
    classifier = Classifier.load(STORED_WEIGHTS)
    assert classifier.predict(SMALL_X[::6]).tolist() == ["liquid", ("BCC", 300), b"\xff"]
    assert classifier.feature_names_in_.tolist() == ["q4", "q6"]


@pytest.mark.parametrize(
    "overrides", [{"version": 3}, {"labels": "abc"}, {"labels": [1]}, {"dtype": "?!"}, None]
)
def test_corrupt_sidecar_error_includes_path(overrides, tmp_path):
    shutil.copy(STORED_WEIGHTS, tmp_path / "w")
    content = json.loads(Path(f"{STORED_WEIGHTS}.classes.json").read_text())
    (tmp_path / "w.classes.json").write_text(json.dumps(content | overrides) if overrides else "{")
    with pytest.raises(ValueError, match=r"w\.classes\.json: "):
        Classifier.load(tmp_path / "w")


def test_failed_save_preserves_existing_weights(tmp_path):
    (tmp_path / "w").write_text("old")
    (tmp_path / "w.classes.json").mkdir()
    with pytest.raises(ValueError, match="cannot write"):
        make_small_classifier().fit(SMALL_X, SMALL_Y).save(tmp_path / "w")
    assert (tmp_path / "w").read_text() == "old"


def test_pickle_from_a78cec2_loads(tmp_path):
    classifier = pickle.loads(STORED_WEIGHTS.with_name("a78cec2.pickle").read_bytes())
    assert classifier.predict(SMALL_X[::6]).tolist() == ["BCC", "FCC", "melt"]
    expected = np.loadtxt(STORED_WEIGHTS.with_name("a78cec2.probabilities.txt"))
    np.testing.assert_allclose(classifier.predict_proba(SMALL_X[::6]), expected, rtol=1e-12)
    classifier.save(tmp_path / "w")
    assert Classifier.load(tmp_path / "w").classes_.tolist() == ["BCC", "FCC", "melt"]
    assert b"nn_class.classifier\x94" in pickle.dumps(classifier, 4)
