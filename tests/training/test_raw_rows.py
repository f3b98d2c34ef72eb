"""Every trainer takes raw rows, and gives the model of the same rows binned by hand."""

from functools import partial
from importlib import import_module

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile import errors

ROWS = 1200
RANDOM = np.random.default_rng(3)
SHOP, X = RANDOM.integers(0, 9, ROWS), RANDOM.normal(size=ROWS)
TABLE = pa.table(
    {
        "id": 3 * np.arange(ROWS),
        "x": X,
        "ticket": [f"t{number}" for number in RANDOM.permutation(ROWS)],
        "shop": SHOP,
        "tree": RANDOM.choice(["ash", "elm", "oak"], ROWS),
        "w": RANDOM.random(ROWS),
        "y": X + SHOP % 3 + np.arange(ROWS) / ROWS,
    }
)
FEATURES = ["x", "shop", "tree"]
QUIET = {
    "coltile": {},
    "xgboost": {"nthread": 1},
    "lightgbm": {"verbosity": -1, "num_threads": 1},
    "catboost": {"verbose": False, "thread_count": 1},
}


@pytest.fixture(params=QUIET)
def name(request):
    pytest.importorskip(request.param)
    return request.param


@pytest.fixture
def train(name):
    module = ct if name == "coltile" else import_module(f"coltile.interop.{name}")
    function = partial(module.train, label="y", weight="w", num_boost_round=3)
    return lambda ds, params=(), **options: function(QUIET[name] | dict(params), ds, **options)


@pytest.fixture
def raw():
    return ct.from_arrow(TABLE, device="cpu")


def test_keys_are_passed_over_and_the_parameters_of_bins_go_to_the_fit(train, raw):
    with pytest.warns(ct.ColtileWarning, match="as keys: 'id', 'ticket'"):
        model = train(raw, {"max_bin": 7, "categorical_feature": ["shop"]}, evals=[raw.slice(0, 50)])
    assert list(model.bins) == FEATURES
    assert (len(model.bins["x"].edges), model.bins["shop"].categories.tolist()) == (6, list(range(9)))
    binned = raw.bin(raw.fit_bins(FEATURES, max_bins=7, categorical="shop"))
    np.testing.assert_array_equal(model.predict(TABLE), train(binned, evals=[raw.slice(0, 50)]).predict(TABLE))


@pytest.mark.filterwarnings("error::coltile.ColtileWarning")
def test_named_features_may_be_keys_and_raw_beside_binned(train, raw):
    some = raw.bin(raw.fit_bins("x", max_bins=4))
    assert list(train(some).bins) == ["x"]
    model = train(some, {"cat_features": [2]}, features=["id", "x", "shop"])
    assert [(each.categorical, each.num_codes) for each in model.bins.values()][1:] == [(False, 5), (True, 10)]
    assert list(train(raw.slice(0, 999).drop("ticket")).bins) == ["id", *FEATURES]


def test_a_model_is_continued_with_its_own_features_and_bins(name, train, raw):
    first = train(raw.slice(0, 600), {"max_bin": 9}, features=["shop", "x"])
    given = {"xgb_model" if name == "xgboost" else "init_model": first}
    more = train(raw.slice(600, ROWS), {"max_bin": 9}, **given)
    assert list(more.bins) == ["shop", "x"]
    assert more.bins["x"] == first.bins["x"]
    by_hand = train(raw.slice(600, ROWS).bin(more.bins), features=["shop", "x"], **given)
    np.testing.assert_array_equal(more.predict(TABLE), by_hand.predict(TABLE))


def test_mistakes_are_refused(train, raw):
    some = raw.bin(raw.fit_bins("x"))
    for ds, params, features, message in [
        (raw.select("id", "w", "y"), {}, None, r"are keys \('id'\)"),
        (raw, {"categorical_feature": ["shoe"]}, FEATURES, "did you mean 'shop'"),
        (raw, {"categorical_feature": [1]}, None, "takes names"),
        (raw, {"max_bin": 7, "max_bins": 9}, FEATURES, "set one parameter"),
        (raw, {}, ["x", "y"], "cannot also be a feature"),
        (some, {"categorical_feature": "x"}, FEATURES, "bins of a number"),
        (some, {"max_bin": 7}, None, "fit_bins"),
        (some.codes(), {}, None, "was binned"),
    ]:
        with pytest.raises(errors.ArgumentError, match=message):
            train(ds, params, features=features)
