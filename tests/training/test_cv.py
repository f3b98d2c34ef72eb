"""`cv`: its folds, scores and out-of-fold predictions."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile import errors
from coltile.cli import main
from tests.support.fixtures import local_cluster
from tests.support.validation import FEATURES, TRAINERS, shop_rows, training

sk = pytest.importorskip("sklearn.metrics")
TABLE = shop_rows(600)
KNOWN = TABLE["late"].is_valid().to_numpy()
LATE = TABLE["late"].fill_null(False).to_numpy()


def rows(device="cpu"):
    return ct.from_arrow(TABLE, device=device, partition_rows=250)


def cv(ds, task="binary", trainer="coltile", params=None, **options):
    train, usual = training(trainer, task)
    options = {"label": "late", "features": FEATURES, "folds": 3, "num_boost_round": 3, **options}
    return ct.cv(usual | (params or {}), ds, train=train, **options)


def spied(ds, **options):
    """The result, and for each fold the row numbers that the trainer was given to train and to test on."""
    seen, order = [], np.argsort(TABLE["w"].to_numpy())

    def train(params, train_rows, **kwargs):
        weights = (each.select("w").to_arrow()["w"] for each in (train_rows, kwargs["evals"][0][0]))
        seen.append([order[np.searchsorted(TABLE["w"].to_numpy(), each, sorter=order)] for each in weights])
        return ct.train(params, train_rows, **kwargs)

    options = {"label": "late", "features": FEATURES, "folds": 3, "num_boost_round": 3, **options}
    return ct.cv({"objective": "binary", "num_threads": 1}, ds, train=train, **options), seen


def predicted(ds):
    column = ds.to_arrow()["prediction"]
    assert column.null_count == np.isnan(column.to_numpy()).sum()
    return column.to_numpy()


def by_hand(models, tests):
    expected = np.full(len(TABLE), np.nan)
    for model, test in zip(models, tests, strict=True):
        expected[test] = model.predict(TABLE.take(test), prepared=False)
    return expected


@pytest.mark.parametrize("options", [{}, {"key": "query"}, {"time": "day", "gap": 2}], ids=["plain", "key", "time"])
def test_each_row_is_predicted_by_the_model_that_did_not_see_it(options, device):
    found, folds = spied(rows(device), **options)
    np.testing.assert_array_equal(predicted(found.predictions), by_hand(found.models, [test for _, test in folds]))
    assert found.predictions.to_arrow().drop_columns("prediction") == TABLE
    for train, test in folds:
        assert KNOWN[train].all()
        assert not set(train) & set(test)
        if "key" in options:
            assert not set(train // 13) & set(test // 13)
        elif "time" in options:
            assert TABLE["day"][train.max()].as_py() + 2 < TABLE["day"][test.min()].as_py()
        else:
            assert abs(LATE[test].sum() - LATE.sum() / 3) < 1
    if "time" not in options:
        np.testing.assert_array_equal(np.sort(np.concatenate([test for _, test in folds])), np.flatnonzero(KNOWN))


@pytest.mark.parametrize("trainer", TRAINERS)
def test_scores_are_those_of_the_predictions(trainer):
    found = cv(rows(), trainer=trainer, params={"max_bin": 16})
    scores = predicted(found.predictions)
    assert (np.isnan(scores) == ~KNOWN).all()
    tests = [model.predict(TABLE) == scores for model in found.models]
    assert found.scores == pytest.approx([sk.log_loss(LATE[test], scores[test]) for test in tests], abs=1e-5)
    assert all(model.bins == found.models[0].bins and model.best_iteration is None for model in found.models)
    assert found.models[0].bins["x"].num_codes == 17
    assert "flattered" not in repr(found)


def test_the_score_is_the_first_metric_at_the_best_round():
    params, stopping = {"eval_metric": ["mae", "rmse"]}, {"num_boost_round": 50, "early_stopping_rounds": 2}
    pairs = rows().kfold(2)
    found = cv(rows(), "regression", "xgboost", params, label="amount", folds=pairs, **stopping)
    tests = [test.to_arrow() for _, test in pairs]
    errors = [sk.mean_absolute_error(t["amount"], m.predict(t)) for m, t in zip(found.models, tests, strict=True)]
    assert found.scores == pytest.approx(errors, abs=1e-5)
    assert "flattered" in repr(found)


def test_classes_get_a_column_each():
    table = cv(rows(), "multiclass", label="size").predictions.to_arrow()
    assert table.column_names[-3:] == ["prediction_low", "prediction_mid", "prediction_top"]
    np.testing.assert_allclose(np.sum(table.columns[-3:], axis=0), 1)


@pytest.mark.parametrize("options", [{}, {"key": "shop"}], ids=["plain", "key"])
def test_predictions_update_the_store(tmp_path, options):
    ds = rows()
    store = ds.bin(ds.fit_bins([*FEATURES, "late"])).save(tmp_path / "store")
    found, folds = spied(store, features=None, **options)
    expected = by_hand(found.models, [test for _, test in folds])
    np.testing.assert_array_equal(predicted(found.predictions.slice(240, 300, 7)), expected[240:300:7])
    updated = found.predictions.select("prediction").save(tmp_path / "store", mode="update")
    np.testing.assert_array_equal(predicted(updated), expected)


def test_folds_that_are_given():
    ds = rows().with_columns(x=ct.col("x") + 0)
    order = np.random.default_rng(0).permutation(ds.count())
    taken = [(ds.take(order[200:]), ds.take(order[:200])), (ds.take(order[:300]), ds.take(order[300:]))]
    sliced = [(ds.slice(0, 300), ds.slice(300, None, 3)), (ds.slice(300, None), ds.slice(250, 7, -2))]
    for pairs in ds.kfold(2, stratify="size"), [ds.split("day", 30)], taken, sliced:
        found, folds = spied(ds, folds=pairs)
        np.testing.assert_array_equal(predicted(found.predictions), by_hand(found.models, [t for _, t in folds]))
    with pytest.raises(errors.ArgumentError, match="two folds"):
        predicted(cv(ds, folds=[ds.split("day", 30), ds.split("day", 40)]).predictions)
    some = ds.filter(ct.col("x") > 0)
    for pairs in [(some.slice(0, 100), some.slice(100, None))], some.kfold(2, stratify="late"):
        with pytest.raises(errors.ArgumentError, match="nothing tells where"):
            predicted(cv(ds, folds=pairs).predictions)


def test_queries_stay_whole():
    found = cv(rows(), "lambdarank", label="grade", group="query")
    assert min(found.scores) > 0.5


def test_bad_requests_are_refused_before_any_training():
    def unread(columns):
        raise AssertionError("a feature was read")

    ds = rows().map_batches(unread, reads="x", adds={"noise": "float64"})
    for options, message in [
        ({"label": "lat"}, "did you mean 'late'"),
        ({"features": ["noise", "absent"]}, "no column 'absent'"),
        ({"key": "absent"}, "no column 'absent'"),
        ({"params": {"metric": "multi_error"}}, "does not fit this task"),
        ({"key": "query", "time": "day"}, "either by key"),
        ({"gap": 1}, "either by key"),
        ({"folds": [ds]}, "list of"),
        ({"folds": [ds.split("day", 99)]}, "fold 1 of 1 has no rows with a label to test on"),
        ({"folds": [ds.split("day", -1)]}, "to train on"),
        ({"key": "shop", "folds": 9}, "take fewer folds"),
        ({"evals": [ds]}, "takes no evals"),
    ]:
        with pytest.raises(errors.ColtileError, match=message):
            cv(ds, **options)


def test_the_command_writes_the_same_predictions(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ds = rows().select("late", "w", *FEATURES)
    store = ds.bin(ds.fit_bins(FEATURES)).save("store")
    line = "train store model --label late --skip-unlabelled --rounds 3 --folds 3 --predictions scores"
    assert main(line.split()) == 0
    found = ct.cv({"objective": "binary"}, store, label="late", folds=3, num_boost_round=3)
    assert pq.read_table("scores") == found.predictions.select("late", "w", "prediction").to_arrow()
    capsys.readouterr()
    assert main(line.replace("model", "other").split()) == 1
    assert not capsys.readouterr().out
    assert main(line.replace("--folds 3", "--folds 0").split()) == 2


@pytest.mark.slow
@pytest.mark.cluster
def test_a_cluster_gives_the_same():
    here = cv(rows(), key="query")
    expected = predicted(here.predictions)
    with local_cluster():
        there = cv(rows(), key="query")
        assert there.scores == here.scores
        np.testing.assert_array_equal(predicted(there.predictions), expected)


def test_earlier_predictions_are_no_default_feature():
    values, options = np.arange(200.0) % 17, {"label": "y", "folds": 2, "num_boost_round": 1}
    scored = ct.cv({}, ct.from_arrow({"x": values, "y": values}, device="cpu"), **options).predictions
    with pytest.warns(ct.errors.ColtileWarning, match="passed over as predictions: 'prediction'"):
        assert ct.cv({}, scored, **options).models[0].inputs == ["x"]
    assert ct.cv({}, scored, features="prediction", **options).models[0].inputs == ["prediction"]
