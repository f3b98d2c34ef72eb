"""A model is continued on rows that reach beyond its bins, and its old trees keep their meaning."""

from importlib import import_module

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile.errors import ArgumentError

QUIET = {
    "coltile": {"min_data_in_leaf": 5},
    "xgboost": {"nthread": 1},
    "lightgbm": {"verbosity": -1, "num_threads": 1, "min_data_in_leaf": 5},
    "catboost": {"verbose": False, "thread_count": 1},
}
FEATURES = ["x", "count", "tree"]
TREES = np.array(["ash", "elm", "oak", "yew", "fir", "box"])


def table(low, high, trees, seed):
    random = np.random.default_rng(seed)
    x, tree = random.uniform(low, high, 900), random.choice(trees, 900)
    count, is_missing = random.integers(2 * low, 2 * high, 900) * 2 + seed % 2, random.random(900) < 0.1
    y = np.where(is_missing, 3, x) + count / 4 + 3 * (tree % 2)
    return pa.table({"x": pa.array(x, mask=is_missing), "count": count, "tree": TREES[tree], "y": y})


OLD, NEW = table(0, 2, range(4), 0), table(-4, 6, range(6), 1)


@pytest.fixture(params=QUIET)
def name(request):
    pytest.importorskip(request.param)
    return request.param


def train(name, rows, rate=0.3, rounds=12, earlier=None, params=(), label="y", **options):
    module = ct if name == "coltile" else import_module(f"coltile.interop.{name}")
    if earlier is not None:
        options["xgb_model" if name == "xgboost" else "init_model"] = earlier
    ds = ct.from_arrow(rows, device="cpu") if isinstance(rows, pa.Table) else rows
    params = QUIET[name] | {"learning_rate": rate, **dict(params)}
    return module.train(params, ds, label=label, features=FEATURES, num_boost_round=rounds, **options)


def error(model, rows):
    return np.sqrt(np.mean((model.predict(rows) - rows["y"].to_numpy()) ** 2))


def test_the_old_trees_score_as_they_did(name, tmp_path):
    first = train(name, OLD)
    train(name, NEW, 1e-6, 1, first).save(tmp_path / "model")
    more = ct.load_model(tmp_path / "model")
    assert all(more.bins[each].num_codes > first.bins[each].num_codes for each in FEATURES)
    for rows in OLD, table(-4, 6, range(4), 3):
        np.testing.assert_allclose(more.predict(rows), first.predict(rows), atol=1e-4)
        np.testing.assert_allclose(more.predict(rows, contribs=True).sum(axis=1), first.predict(rows), atol=1e-4)


def test_new_values_and_categories_are_learned(name):
    held_out = table(-4, 6, range(6), 3)
    more = train(name, NEW, rounds=40, earlier=train(name, OLD), evals=[ct.from_arrow(held_out, device="cpu")])
    assert error(more, held_out) < 2 * error(train(name, NEW, rounds=40), held_out)
    power = 2 if name in ("coltile", "lightgbm") else 1
    assert error(more, held_out) ** power == pytest.approx(more.best_score, rel=1e-4)


def test_folds_continue_a_model_too():
    found = ct.cv({}, ct.from_arrow(NEW, device="cpu"), label="y", folds=2, init_model=train("coltile", OLD))
    assert max(found.scores) < 0.05 * NEW["y"].to_numpy().var()


def test_an_imported_model_learns_a_feature_that_it_never_split():
    lightgbm = pytest.importorskip("lightgbm")
    matrix = np.random.default_rng(0).normal(size=(900, 2))
    booster = lightgbm.train({"verbosity": -1, "num_leaves": 2}, lightgbm.Dataset(matrix, matrix[:, 0]), 3)
    ds = ct.from_numpy(matrix, names=["a", "b"], y=matrix.sum(axis=1))
    imported = ct.import_model(booster, names=["a", "b"])
    still = ct.train({"learning_rate": 1e-9}, ds, label="y", num_boost_round=1, init_model=imported)
    np.testing.assert_allclose(still.predict(ds), booster.predict(matrix), atol=1e-6)
    assert np.std(ct.train({}, ds, label="y", init_model=imported).predict(ds) - matrix.sum(axis=1)) < 0.2


def test_another_link_is_refused(name):
    poisson = {"xgboost": "count:poisson", "catboost": "Poisson"}.get(name, "poisson")
    with pytest.raises(ArgumentError, match="would misread"):
        train(name, OLD, earlier=train(name, OLD, rounds=1), params={"objective": poisson})


def test_xgboost_keeps_the_objective_and_the_classes():
    rows = OLD.append_column("word", [np.where(OLD["y"].to_numpy() > 3, "high", "low")])
    first = train("xgboost", rows, rounds=2, params={"objective": "binary:logistic"}, label="word")
    more = train("xgboost", rows, rounds=2, earlier=first, label="word")
    whole = train("xgboost", rows, rounds=4, params={"objective": "binary:logistic"}, label="word")
    assert more.classes.tolist() == ["high", "low"]
    np.testing.assert_allclose(more.predict(rows), whole.predict(rows), atol=1e-6)


def test_what_catboost_cannot_continue():
    pytest.importorskip("catboost")
    with pytest.raises(ArgumentError, match="would average new counters"):
        train("catboost", NEW, earlier=train("catboost", OLD), params={"one_hot_max_size": 2})
    rows = ct.from_arrow(OLD.append_column("grade", [np.arange(900) % 3]), device="cpu")
    options = {"rounds": 1, "params": {"loss_function": "MultiClass"}, "label": "grade"}
    with pytest.raises(ArgumentError, match="all its classes"):
        train("catboost", rows.filter(ct.col("grade") > 0), earlier=train("catboost", rows, **options), **options)


def continued(first, later, earlier=None, **params):
    """On one feature, whose value tells the label."""
    old, new = (ct.from_arrow(pa.table({"x": x, "y": y}), device="cpu") for x, y in (first, later))
    earlier = earlier or ct.train(params, old, label="y", features=["x"], num_boost_round=5)
    return ct.train({}, new, label="y", init_model=earlier, evals=[new])


def test_one_far_value_does_not_keep_the_bins_coarse():
    x = np.random.default_rng(0).random(2000)
    assert continued((np.append(x[1:], 9999), np.sin(6 * x)), (5 * x, np.sin(30 * x))).best_score < 0.01


def test_an_imported_model_gains_whole_numbers_and_can_be_exported():
    lightgbm, x = pytest.importorskip("lightgbm"), np.arange(2000) % 14
    for categorical, shift in ([0], 0), ([], -3):
        rows = lightgbm.Dataset((x % 6 + shift)[:, None] * 1.0, x % 2, categorical_feature=categorical)
        imported = ct.import_model(lightgbm.train({"verbosity": -1}, rows, 5), names=["x"])
        more = continued((x, x), (x + shift, x % 2), imported)
        assert more.best_score < 1e-4
        table = pa.table({"x": x + shift})
        np.testing.assert_allclose(more.booster.predict(more.booster_input(table)), more.predict(table))


def test_values_that_the_bins_cannot_take_are_refused():
    row = np.arange(300) % 6
    ordered = [pa.DictionaryArray.from_arrays(row % count, TREES[:count], ordered=True) for count in (3, 6)]
    for first, later, params in [
        (*ordered, {}),
        (row.astype("i1"), row * 101, {}),
        (row.astype("i1"), row * -101, {}),
        (row.astype("u4"), row - 1, {}),
        (row // 3, row / 5, {}),
        (row.astype("i1"), row * 101, {"categorical_feature": ["x"]}),
        (pa.nulls(300), row, {}),
    ]:
        with pytest.raises(ArgumentError, match="have no place for some values"):
            continued((first, row), (later, row), **params)
        assert continued((first, row), (first, row), **params).best_score < 3


def test_rows_too_few_to_split_still_have_a_score():
    first = train("coltile", OLD)
    more = train("coltile", OLD.slice(0, 6), earlier=first, evals=[ct.from_arrow(OLD, device="cpu")])
    assert more.best_score == pytest.approx(error(first, OLD) ** 2)


def test_a_start_that_would_shift_the_scores_is_refused():
    first = train("xgboost", OLD, rounds=1, params={"base_score": 0.3})
    train("xgboost", OLD, rounds=1, earlier=first, params={"base_score": 0.3})
    with pytest.raises(ArgumentError, match="another would shift"):
        train("xgboost", OLD, earlier=first, params={"base_score": 5})
    pytest.importorskip("catboost")
    options = {"rounds": 1, "params": {"loss_function": "RMSEWithUncertainty"}}
    with pytest.raises(ArgumentError, match="a second time"):
        train("catboost", OLD, earlier=train("catboost", OLD, **options), **options)


@pytest.mark.parametrize("spelled", [np.float64, np.float32, lambda values: pa.array(values).dictionary_encode()])
def test_whole_numbers_of_another_type_grow_the_bins(spelled):
    few, many = np.arange(600) % 3, np.arange(600) % 12
    first = ct.train({}, ct.from_arrow({"x": few.astype("u1"), "y": few}), label="y", num_boost_round=5)
    later = pa.table({"x": spelled(many), "y": many})
    model = ct.train({"learning_rate": 0.5}, ct.from_arrow(later), label="y", num_boost_round=30, init_model=first)
    np.testing.assert_allclose(model.predict(later), many, atol=0.01)
