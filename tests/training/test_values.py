"""Trainers and models take a binned column for its values, and never take codes for values."""

import importlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import coltile as ct
from coltile import col
from coltile.errors import ArgumentError, ColumnTypeError
from tests.support.trainers import Trainer

ROW = np.arange(600)
TABLE = pa.table(
    {
        "day": ROW % 7,
        "x": ROW * 7 % 200 * 10.0,
        "y": (ROW % 7 > 2) * 1,
        "w": ROW % 3 * 5 + 1,
        "shift": ROW % 2 * 0.25,
    }
)


@pytest.fixture(params=["xgboost", "lightgbm"])
def trainer(request):
    pytest.importorskip(request.param)
    return Trainer(request.param)


@pytest.fixture
def rows():
    return ct.from_arrow(TABLE, device="cpu")


def test_a_binned_label_weight_and_offset_are_their_values_and_no_features(trainer, rows, tmp_path):
    roles = {"weight": "w", "offset": "shift", "rounds": 3}
    expected = trainer.train(rows.bin(rows.fit_bins(["day", "x"])), "binary", **roles).predict(TABLE)
    everything = rows.bin(rows.fit_bins())
    for ds in (everything, everything.save(tmp_path)):
        model = trainer.train(ds, "binary", **roles)
        assert list(model.bins) == ["day", "x"] and model.classes.tolist() == [0, 1]
        for data in (ds, ds.collect(), ds.to_arrow()):
            np.testing.assert_array_equal(model.predict(data), expected)
        margins = model.predict(ds, contribs=True).sum(axis=1)
        np.testing.assert_allclose(margins, model.predict(TABLE, margin=True), atol=1e-5)
    with pytest.raises(ArgumentError, match="the label 'y' cannot also be a feature"):
        trainer.train(everything, features=["x", "y"])
    with pytest.raises(ArgumentError, match="'x' is binned, and its bins each hold a range"):
        trainer.train(rows.bin(rows.fit_bins(max_bins=9)).persist(), label="x")


def test_a_feature_that_was_replaced_is_not_passed_over(trainer, rows, tmp_path):
    clipped = rows.bin(rows.fit_bins(["day", "x"])).with_columns(x=col("x").raw().clip(0, 1500))
    for ds in (clipped, clipped.with_columns(x=col("x") + 1).rename({"x": "z"}), clipped.save(tmp_path)):
        with pytest.raises(ArgumentError, match=r"was binned, but has been replaced.*bin it again, or drop it"):
            trainer.train(ds)
    assert list(trainer.train(clipped.bin(clipped.fit_bins("x")), rounds=1).bins) == ["day", "x"]
    assert list(trainer.train(clipped, label="x", rounds=1).bins) == ["day"]
    assert list(trainer.train(clipped, features="day", rounds=1).bins) == ["day"]


def test_codes_are_never_scored_as_values(trainer, rows):
    binned = rows.bin(rows.fit_bins(["day", "x"]))
    model = trainer.train(binned, rounds=2)
    partly, computed = (binned.with_columns(day=day) for day in (col("day").codes(), col("day").codes() * 1.0))
    for ds in (binned.codes(), partly, computed):
        for data in (ds, ds.collect(), ds.to_arrow(), pa.table(ds), ct.from_arrow(ds)):
            for binned_option in (None, False):
                with pytest.raises(ColumnTypeError, match="'day' holds codes or was computed from some"):
                    model.predict(data, binned=binned_option)
    frame = partly.to_arrow().to_pandas()
    for data in (frame, ct.from_arrow(frame), {"day": frame["day"][0], "x": 10.0}):
        with pytest.raises(ArgumentError, match="'day' has the type of its codes"):
            model.predict(data)


def test_values_are_never_scored_as_codes(trainer, rows):
    for ds in (rows, rows.with_columns(day=col("day").cast("uint8"))):
        binned = ds.bin(ds.fit_bins("day"))
        model = trainer.train(binned, rounds=2)
        for codes in (binned.codes(), binned.codes().to_arrow(), binned.codes().to_arrow().to_pandas()):
            np.testing.assert_array_equal(model.predict(codes, binned=True), model.predict(TABLE))
        with pytest.raises(ArgumentError, match="'day' must hold codes, as uint8, and it seems to hold values"):
            model.predict(binned.to_arrow(), binned=True)


def test_rows_with_other_bins_are_scored_by_their_raw_values(trainer, rows):
    model = trainer.train(rows.bin(rows.fit_bins(["day", "x"])), rounds=2)
    coarse = rows.bin(rows.fit_bins(["day", "x"], max_bins=3))
    scored = coarse.with_predictions(model)
    np.testing.assert_array_equal(scored.select("prediction").to_arrow()["prediction"], model.predict(TABLE))
    assert scored.drop("prediction").to_arrow() == coarse.to_arrow()
    with pytest.raises(ColumnTypeError, match="do not nest"):
        model.predict(coarse.persist())


def test_a_named_index_is_a_feature_like_any_column(trainer, rows):
    model = trainer.train(rows.bin(rows.fit_bins(["day", "x"])), rounds=2)
    np.testing.assert_array_equal(model.predict(TABLE.to_pandas().set_index("day")), model.predict(TABLE))


@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "catboost"])
@pytest.mark.parametrize("order", [["low", "medium", "high", "extreme"], [0, 5, 10, 20]], ids=["text", "numbers"])
def test_an_ordered_category_takes_a_monotone_constraint(name, order, tmp_path):
    pytest.importorskip(name)
    module = importlib.import_module(f"coltile.interop.{name}")
    level = pd.Categorical.from_codes(ROW % 5 - 1, order, ordered=True)
    frame = pd.DataFrame(
        {"level": level, "kind": np.array(list("abc"))[ROW % 3], "y": np.array([0, 0, 3, 2, 9])[ROW % 5]}
    )
    rows = ct.from_arrow(frame, device="cpu")
    quiet = {"xgboost": {}, "lightgbm": {"verbosity": -1}, "catboost": {"verbose": False}}[name]
    params = {"monotone_constraints": {"level": 1}, "learning_rate": 0.5, **quiet}
    module.train(params, rows.bin(rows.fit_bins(["level", "kind"])), label="y", num_boost_round=20).save(
        tmp_path / "m"
    )
    model = module.load(tmp_path / "m")
    scores = model.predict([{"level": each, "kind": "a"} for each in order])
    assert (np.diff(scores) >= 0).all() and scores[0] < 1 < scores[1] < 3 < 7 < scores[3]
    given = model.booster_input(frame)
    theirs = model.booster.inplace_predict(given) if name == "xgboost" else model.booster.predict(given)
    np.testing.assert_allclose(theirs, model.predict(frame), atol=1e-5)
