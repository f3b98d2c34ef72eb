"""What is particular to XGBoost: its matrices, external memory, devices and parameters."""

import gc
import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
import xgboost

import coltile as ct
from coltile import errors
from coltile.interop import xgboost as ctx

PARAMS = {"nthread": 1, "max_depth": 4}
ROWS = 2001


def sample():
    """Whole numbers with gaps, in which being missing says more than any value does."""
    random = np.random.default_rng(0)
    matrix = np.where(random.random((ROWS, 3)) < 0.3, np.nan, random.integers(0, 30, (ROWS, 3)))
    y = np.where(np.isnan(matrix), 4, np.sin(matrix)).sum(axis=1) + random.random(ROWS)
    return matrix, y


def dataset(matrix, y, device="cpu", **options):
    table = pa.table({**dict(zip("abc", matrix.T, strict=True)), "y": y})
    ds = ct.from_arrow(table, device=device, partition_rows=700)
    return ds.bin(ds.fit_bins(["a", "b", "c"], **options))


def train(ds, params=(), rounds=5, **kwargs):
    return ctx.train(PARAMS | dict(params), ds, label="y", num_boost_round=rounds, verbose_eval=False, **kwargs)


@pytest.mark.parametrize("max_bins", [3, 255, 700])
def test_the_matrix_is_cut_at_every_code_whatever_rows_it_has(device, max_bins):
    matrix = np.random.default_rng(1).random((ROWS, 3))
    matrix[::5, 1] = np.nan
    built = ctx.dmatrix(dataset(matrix, matrix[:, 0], device, max_bins=max_bins).slice(0, 50), label="y")
    assert isinstance(built, xgboost.QuantileDMatrix)
    assert (built.num_row(), built.num_nonmissing(), built.feature_names) == (50, 140, ["a", "b", "c"])
    np.testing.assert_array_equal(built.get_label(), matrix[:50, 0].astype(np.float32))
    starts, cuts = built.get_quantile_cut()
    for feature in np.split(cuts, starts[1:-1]):
        np.testing.assert_array_equal(feature[1:-1], np.arange(1, max_bins))


def test_it_trains_as_xgboost_does_on_the_same_values():
    matrix, y = sample()
    theirs = xgboost.train(PARAMS, xgboost.QuantileDMatrix(matrix, y, nthread=1), 5)
    np.testing.assert_allclose(
        train(ds := dataset(matrix, y)).predict(ds), theirs.inplace_predict(matrix), rtol=1e-5
    )


def test_matrices_work_with_xgboosts_own_train():
    first, second = dataset(*sample()).kfold(3)[0]
    matrix, history = ctx.dmatrix(first, label="y"), {}
    evals = [(ctx.dmatrix(second, label="y", ref=matrix), "test")]
    xgboost.train(PARAMS, matrix, 5, evals=evals, evals_result=history, verbose_eval=False)
    error = train(first).predict(second) - second.codes().to_arrow()["y"].to_numpy()
    assert history["test"]["rmse"][-1] == pytest.approx(np.mean(error**2) ** 0.5, rel=1e-5)
    with pytest.raises(errors.ColumnTypeError, match="other bins"):
        ctx.dmatrix(dataset(*sample(), max_bins=4).persist(), label="y", ref=matrix)
    with pytest.raises(errors.ArgumentError, match="ref must be"):
        ctx.dmatrix(second, label="y", ref=xgboost.DMatrix(np.zeros((1, 3))))


@pytest.mark.parametrize(
    "params",
    [
        {"booster": "dart", "rate_drop": 0.3},
        {"grow_policy": "lossguide", "max_leaves": 20, "max_depth": 0},
        {"num_parallel_tree": 3, "subsample": 0.7, "tree_method": "hist", "max_bin": 256},
        {"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.8]},
        {"objective": "multi:softmax", "num_class": 20},
        {"objective": "multi:softprob", "num_class": 20, "multi_strategy": "multi_output_tree"},
    ],
)
def test_splits_of_present_from_missing_hold_for_infinities(params):
    matrix, y = sample()
    model = train(dataset(matrix, np.floor(y + 3), categorical=() if "multi_strategy" in params else "c"), params)
    rows = matrix.copy()
    rows[::3, 0], rows[1::3, 0], rows[::4, 1], rows[1::4, 1] = np.inf, -np.inf, np.inf, -np.inf
    assert b"-Infinity" in model.booster.save_raw("json")
    expected = model.predict(pa.table(dict(zip("abc", rows.T, strict=True))))
    np.testing.assert_array_equal(model.booster.inplace_predict(rows), expected)


def test_the_booster_explains_and_dumps_in_raw_units():
    matrix, y = sample()
    matrix = matrix * 100 + 1000
    booster = train(dataset(matrix, y)).booster
    rows = xgboost.DMatrix(matrix, feature_names=["a", "b", "c"], nthread=1)
    np.testing.assert_allclose(
        booster.predict(rows, pred_contribs=True).sum(axis=1), booster.predict(rows), atol=1e-4
    )
    for tree in json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]:
        inner = [node for node, left in enumerate(tree["left_children"]) if left != -1]
        assert {tree["split_conditions"][node] for node in inner} <= {-np.inf, *range(1100, 4000, 100)}
        assert all(tree["parents"][tree["left_children"][node]] == node for node in inner)
    assert len(booster.trees_to_dataframe())
    assert all(json.loads(tree) for tree in booster.copy().get_dump(dump_format="json"))
    pickled = pickle.dumps(booster)
    assert b"coltile.interop" not in pickled
    np.testing.assert_array_equal(pickle.loads(pickled).predict(rows), booster.predict(rows))


def test_a_cut_at_minus_infinity_parts_missing_from_present():
    matrix, _ = sample()
    ds = dataset(matrix, np.isnan(matrix[:, 0]))
    booster = xgboost.train(PARAMS | {"max_depth": 1}, ctx.dmatrix(ds, label="y"), 1)
    document = json.loads(booster.save_raw("json"))
    (tree,) = document["learner"]["gradient_booster"]["model"]["trees"]
    # As a GPU writes the same split from 3.3 on.
    _, present, missing = tree["split_conditions"]
    tree |= {"split_conditions": [-np.inf, missing, present], "default_left": [1, 0, 0]}
    model = ctx.from_booster(xgboost.Booster(model_file=bytearray(json.dumps(document).encode())), ds.bins)
    rows = np.array([[value, 0, 0] for value in (np.nan, -np.inf, 0, 29, np.inf)])
    expected = booster.inplace_predict(np.where(np.isnan(rows), np.nan, 0))
    np.testing.assert_array_equal(model.predict(pa.table(dict(zip("abc", rows.T, strict=True)))), expected)
    np.testing.assert_array_equal(model.booster.inplace_predict(rows), expected)


@pytest.mark.parametrize("alpha", [0.2, [0.2, 0.8]])
def test_expectiles_need_a_release_that_has_them(alpha, tmp_path):
    (matrix, y), params = sample(), {"objective": "reg:expectileerror", "expectile_alpha": alpha}
    ds = dataset(matrix, y)
    if xgboost.__version__.startswith("3.2."):
        with pytest.raises(errors.ArgumentError, match=r"needs XGBoost 3\.3"):
            train(ds, params)
        return
    train(ds, params).save(tmp_path / "model")
    theirs = xgboost.train(PARAMS | params, xgboost.QuantileDMatrix(matrix, y, nthread=1), 5)
    np.testing.assert_allclose(
        ct.load_model(tmp_path / "model").predict(ds), theirs.inplace_predict(matrix), rtol=1e-5
    )


def survival(device="cpu"):
    matrix, y = sample()
    lower = np.exp(y / 5)
    upper = np.choose(np.arange(ROWS) % 3, [lower, 2 * lower, np.inf])
    table = pa.table({**dict(zip("abc", matrix.T, strict=True)), "lower": lower, "upper": upper})
    ds = ct.from_arrow(table, device=device, partition_rows=700)
    theirs = xgboost.QuantileDMatrix(matrix, label_lower_bound=lower, label_upper_bound=upper, nthread=1)
    return ds.bin(ds.fit_bins(["a", "b", "c"])), theirs


@pytest.mark.parametrize("external_memory", [False, True])
def test_survival_takes_two_bounds(device, external_memory):
    (ds, matrix), history = survival(device), {}
    params = PARAMS | {"objective": "survival:aft", "aft_loss_distribution": "logistic"}
    options = {"num_boost_round": 5, "verbose_eval": False}
    theirs = xgboost.train(params, matrix, evals=[(matrix, "a")], evals_result=history, **options)
    model = ctx.train(params, ds, label=["lower", "upper"], evals=[ds], external_memory=external_memory, **options)
    np.testing.assert_allclose(model.predict(ds), theirs.predict(matrix), rtol=1e-4)
    assert model.best_score == pytest.approx(history["a"]["aft-nloglik"][-1], rel=1e-5)


def test_early_stopping_seeks_the_highest_accuracy_of_intervals():
    (ds, _), history = survival(), {}
    params = PARAMS | {"objective": "survival:aft", "eval_metric": "interval-regression-accuracy"}
    options = {"evals": [ds], "evals_result": history, "early_stopping_rounds": 3, "verbose_eval": False}
    model = ctx.train(params, ds, label=["lower", "upper"], **options)
    assert model.best_score == pytest.approx(max(history["valid_0"]["interval-regression-accuracy"]))


def test_bad_bounds_are_refused():
    ds, _ = survival()
    for data, label, message in [
        (ds, "lower", r"label=\[lower, upper\]"),
        (ds.with_columns(upper=ct.col("lower") / 2), ["lower", "upper"], "0 <= 'lower' <= 'upper'"),
        (ds.with_columns(lower=-ct.col("lower")), ["lower", "upper"], "0 <= 'lower' <= 'upper'"),
        (ds, ["upper", "lower"], "'upper' has values that are NaN or infinite"),
    ]:
        with pytest.raises(errors.ArgumentError, match=message):
            ctx.train({"objective": "survival:aft"}, data, label=label)


def test_dropout_needs_no_other_booster():
    ds = dataset(*sample())
    dropped, dart = (train(ds, {"rate_drop": 0.5, **more}).predict(ds) for more in ({}, {"booster": "dart"}))
    np.testing.assert_array_equal(dropped, dart)
    assert np.abs(dropped - train(ds).predict(ds)).max() > 0.1


def test_external_memory_gives_the_same_model_and_cleans_up(device, tmp_path):
    ds = dataset(*sample(), device, categorical="c")
    matrix = ctx.dmatrix(ds, label="y", external_memory=tmp_path)
    assert isinstance(matrix, xgboost.ExtMemQuantileDMatrix)
    assert list(tmp_path.iterdir())
    del matrix
    for where in (tmp_path, True):
        model = train(ds, evals=[ds.slice(0, 99)], external_memory=where)
        np.testing.assert_allclose(model.predict(ds), train(ds).predict(ds), rtol=1e-5)
    with pytest.raises(errors.ArgumentError, match="no rows"):
        train(ds.slice(0, 0), external_memory=tmp_path)
    gc.collect()
    assert not list(tmp_path.iterdir())
    with pytest.raises(errors.StorageError, match="external memory"):
        train(ds, external_memory=tmp_path / "absent")


def test_training_continues_from_a_model():
    ds = dataset(*sample())
    first = train(ds, rounds=2)
    np.testing.assert_allclose(train(ds, rounds=3, xgb_model=first).predict(ds), train(ds).predict(ds), rtol=1e-5)
    for rows, earlier in (ds, first.booster), (dataset(*sample(), max_bins=4), first):
        with pytest.raises(errors.ArgumentError, match="xgb_model must be a Model with the same"):
            train(rows, xgb_model=earlier)


@pytest.mark.parametrize(
    ("name", "value"),
    [("tree_method", "approx"), ("booster", "gblinear"), ("updater", "grow_colmaker"), ("process_type", "update")],
)
def test_conflicting_parameters_are_refused(name, value):
    with pytest.raises(errors.ArgumentError, match=f"^{name}='{value}'"):
        train(dataset(*sample()), {name: value})


def test_ranking_is_refused():
    with pytest.raises(errors.ArgumentError, match="without groups"):
        train(dataset(*sample()), {"objective": "rank:pairwise"})


@pytest.mark.parametrize("name", ["held out", "held-out", "fold:1", ""])
def test_a_name_that_xgboost_would_misread_is_refused(name):
    ds = dataset(*sample())
    with pytest.raises(errors.ArgumentError, match="no space, colon or hyphen"):
        train(ds, evals=[(ds, name)])


@pytest.mark.gpu
def test_a_gpu_hands_over_device_arrays_and_trains_there(monkeypatch):
    class Devices(xgboost.callback.TrainingCallback):
        def after_training(self, model):
            seen.append(json.loads(model.save_config())["learner"]["generic_param"]["device"])
            return model

    def recording(proxy, data):
        seen.append(type(data).__module__.partition(".")[0])
        dispatch(proxy, data)

    seen, dispatch, (matrix, y) = [], xgboost.data.dispatch_proxy_set_data, sample()
    monkeypatch.setattr(xgboost.data, "dispatch_proxy_set_data", recording)
    ds = dataset(matrix, y, "cuda", categorical="c")
    model = train(ds, callbacks=[Devices()])
    assert seen[-2:] == ["cupy", "cuda:0"]
    np.testing.assert_allclose(model.predict(ds), model.booster.inplace_predict(matrix), rtol=1e-5)
    train(ds, {"device": "cpu"}, callbacks=[Devices()])
    assert seen[-2:] == ["numpy", "cpu"]
