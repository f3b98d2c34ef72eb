"""Model files of the second release open whole, and no damaged one ends the process."""

import json
import random
import shutil
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import coltile as ct
from coltile import errors
from tests.data import release1, release2, release3
from tests.support import model_files

ROWS = release2.scored_rows()
EXPECTED = json.loads((release2.FOLDER / "expected.json").read_text())


def document_of(name):
    return model_files.document_of(release2.FOLDER / f"{name}.model")


def test_the_bins_give_the_same_codes():
    bins = ct.Bins.from_json((release2.FOLDER / "bins.json").read_text())
    store = ct.from_arrow(release1.scored_rows(), device="cpu").bin(bins).collect()
    assert {name: store[name].values.tolist() for name in bins} == EXPECTED["codes"]


@pytest.mark.parametrize("name", release2.MODELS)
def test_a_saved_model_gives_the_same_scores(name, tmp_path):
    (trainer, task), expected = name.split("-"), EXPECTED[name]
    ct.load_model(release2.FOLDER / f"{name}.model").save(tmp_path / "again")
    for model in ct.load_model(release2.FOLDER / f"{name}.model"), ct.load_model(tmp_path / "again"):
        for rows in ROWS, ROWS.to_pylist(), ct.from_arrow(ROWS, device="cpu"):
            np.testing.assert_allclose(model.predict(rows), expected["scores"], rtol=1e-6)
        assert (model.best_score, model.best_iteration) == (expected["best_score"], expected["best_iteration"])
        assert model.classes is None if task == "offset" else model.classes.tolist() == release2.GRADES
    if find_spec(trainer):
        margins = model.predict(ROWS, margin=True)
        np.testing.assert_allclose(model.predict(ROWS, contribs=True).sum(axis=-1), margins, atol=1e-5)
        assert trainer in type(model.booster).__module__


@pytest.mark.parametrize("name", ["lightgbm-classes", "lightgbm-offset"])
def test_a_built_in_model_needs_lightgbm_only_for_what_the_forest_cannot_do(name, tmp_path, monkeypatch):
    path = model_files.write(tmp_path / "model", document_of(name) | {"trainer": "coltile"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lightgbm", None)
        ct.load_model(path).save(path)
        model = ct.load_model(path)
        np.testing.assert_allclose(model.predict(ROWS), EXPECTED[name]["scores"], rtol=1e-6)
    assert model_files.document_of(path)["trainer"] == "coltile"
    lightgbm = pytest.importorskip("lightgbm")
    margins = model.predict(ROWS, margin=True)
    np.testing.assert_allclose(model.predict(ROWS, contribs=True).sum(axis=-1), margins, atol=1e-9)
    assert type(model.booster) is lightgbm.Booster
    if name == "lightgbm-classes":
        np.testing.assert_allclose(model.booster.predict(model.booster_input(ROWS)), model.predict(ROWS))


def test_a_model_of_an_unknown_trainer_asks_for_a_newer_release(tmp_path):
    path = model_files.write(tmp_path / "model", document_of("lightgbm-offset") | {"trainer": "later"})
    with pytest.raises(errors.DataError, match="'later', which needs a newer coltile"):
        ct.load_model(path)


SIZES = "model", "learner", "learner_model_param"


@pytest.mark.parametrize(
    ("name", "where", "new"),
    [
        ("xgboost-offset", (*SIZES, "num_target"), "10000000"),
        ("xgboost-classes", (*SIZES, "num_class"), "60000"),
        ("xgboost-classes", (*SIZES, "num_feature"), "2000000000"),
        ("lightgbm-offset", "num_tree_per_iteration=1", "num_tree_per_iteration=10000000"),
        ("lightgbm-classes", "num_class:3", "num_class:10000000"),
        ("lightgbm-classes", "num_leaves=4", "num_leaves=2000000000"),
        ("catboost-offset", ("model", "scale_and_bias", 1), [0] * 100_000),
        ("catboost-classes", ("model", "oblivious_trees", 0, "splits"), [{"split_index": 0}] * 40),
        ("catboost-offset", ("model", "scale_and_bias", 0), float("nan")),
        ("xgboost-offset", ("model",), 7),
        ("xgboost-offset", ("model",), "[" * 100_000),
        ("xgboost-offset", ("offsets",), "log_years"),
        ("xgboost-offset", ("offsets",), ["a", "b"]),
        ("lightgbm-offset", ("offsets",), [7]),
        ("lightgbm-offset", ("best_iteration",), "3"),
        ("lightgbm-offset", ("best_score",), [1]),
        ("lightgbm-offset", ("trainer",), ["lightgbm"]),
        ("lightgbm-offset", ("bins", "features"), []),
        ("catboost-classes", ("classes", "categories"), ["a", "b", "c", "d"]),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("trainer_only", [False, True])
def test_absurd_sizes_and_wrong_types_are_refused_on_loading(name, where, new, trainer_only, tmp_path, monkeypatch):
    document = document_of(name) | {"trainer_only": trainer_only}
    monkeypatch.setitem(sys.modules, document["trainer"], None)
    if isinstance(where, str):
        where = slice(start := document["model"].index(where), start + len(where))
    path = model_files.write(tmp_path / "model", model_files.damaged(document, where, new))
    with pytest.raises(errors.DataError, match="cannot read"):
        ct.load_model(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", release2.MODELS)
def test_a_model_that_is_damaged_anywhere_is_refused_or_scores(name, tmp_path):
    document = document_of(name)
    pytest.importorskip(document["trainer"])
    damages = random.Random(0).sample(model_files.damages(document), 150)
    paths = (model_files.write(tmp_path / "model", model_files.damaged(document, *each)) for each in damages)
    assert 10 < sum(model_files.is_refused(path, ROWS) for path in paths) < 150


@pytest.mark.parametrize("name", release3.MODELS)
def test_a_model_of_the_third_release_makes_its_features(name):
    expected = json.loads((release3.FOLDER / "expected.json").read_text())[name]
    model, rows = ct.load_model(release3.FOLDER / f"{name}.model"), release3.raw_rows(range(300, 312))
    assert model.inputs == ["amount", "tree", "when"]
    for data, prepared in (rows, False), (rows.to_pylist(), False), (release3.prepared(rows), None):
        np.testing.assert_allclose(model.predict(data, prepared=prepared), expected, rtol=1e-12)


def test_a_store_of_the_third_release_prepares_new_rows(tmp_path):
    store = shutil.copytree(release3.FOLDER / "store", tmp_path / "store")
    rows = release3.raw_rows([*range(300), *range(20)])
    longer = ct.import_arrow(rows.slice(300), store, mode="append", prepared=False).to_arrow()
    assert longer["hour"].to_pylist() == [time.hour for time in rows["when"].to_pylist()]
    assert longer["size"].to_pylist() == [release3.SIZES.get(tree) for tree in rows["tree"].to_pylist()]
    assert longer.slice(300).equals(longer.slice(0, 20))
