"""What `train` takes and gives: metrics, hooks, checkpoints, and its refusals."""

import subprocess
import sys
import time

import dask
import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics

import coltile as ct
from coltile import col
from coltile.errors import ArgumentError, DataError, LimitError, StorageError
from tests.support.boosting import CASES, binned, outcome, rows, text_of

TABLE, HELD_OUT = rows(), rows(1000, seed=1)


@pytest.fixture(scope="module")
def ds():
    return binned(TABLE)


def last_metrics(params, ds, table, **roles):
    seen = {}
    model = ct.train(
        params, ds, **roles, evals=[(ct.from_arrow(table), "raw")], evals_result=seen, num_boost_round=5
    )
    return model.predict(table), {name: values[-1] for name, values in seen["raw"].items()}


@pytest.mark.parametrize("weight", [None, "weight"])
def test_areas_are_close_with_more_scores_than_a_summary_keeps(ds, weight):
    table, params = rows(150_000, seed=2), {"objective": "binary", "metric": "auc,average_precision"}
    scores, ours = last_metrics(params, ds, table, label="yes", weight=weight, offset="start")
    given = {
        "y_true": table["yes"].to_numpy(),
        "y_score": scores,
        "sample_weight": weight and table[weight].to_numpy(),
    }
    expected = {
        "auc": metrics.roc_auc_score(**given),
        "average_precision": metrics.average_precision_score(**given),
    }
    assert ours == pytest.approx(expected, abs=1e-4)


def test_ndcg_shares_the_ranks_of_tied_rows(ds):
    table = HELD_OUT.set_column(
        HELD_OUT.column_names.index("query"), "query", pa.array(np.arange(1000) // 20 + 1000)
    )
    params = {"objective": "lambdarank", "eval_at": [3, 10], "num_leaves": 3}
    scores, ours = last_metrics(params, ds, table, label="class", group="query")
    gains = 2 ** table["class"].to_numpy().reshape(-1, 20) - 1
    assert ours == pytest.approx(
        {f"ndcg@{k}": metrics.ndcg_score(gains, scores.reshape(-1, 20), k=k) for k in (3, 10)}
    )


def test_gamma_deviance_is_a_mean(ds):
    scores, ours = last_metrics({"objective": "gamma", "metric": "gamma_deviance"}, ds, HELD_OUT, label="positive")
    assert ours["gamma_deviance"] == pytest.approx(metrics.mean_gamma_deviance(HELD_OUT["positive"], scores))


def test_a_users_objective_and_metric(device):
    def quartic(margins, labels):
        return (margins - labels) ** 4

    ds = binned(TABLE, device=device)
    params = {"objective": lambda margins, labels: (margins - labels, np.ones(len(labels))), "metric": [quartic]}
    scores, ours = last_metrics(params, ds, HELD_OUT, label="real", weight="weight")
    np.testing.assert_array_equal(
        scores, last_metrics({"boost_from_average": False}, ds, HELD_OUT, label="real", weight="weight")[0]
    )
    assert ours == {
        "quartic": pytest.approx(
            np.average(quartic(scores, HELD_OUT["real"].to_numpy()), weights=HELD_OUT["weight"])
        )
    }


def test_a_users_objective_of_several_classes(ds):
    def softmax(margins, labels):
        chances = np.exp(margins) / np.exp(margins).sum(axis=1, keepdims=True)
        return chances - np.eye(4)[labels.astype(int)], 4 / 3 * chances * (1 - chances)

    own, stock = (
        ct.train(
            {"objective": each, "num_class": 4, "boost_from_average": False}, ds, label="class", num_boost_round=2
        )
        for each in (softmax, "multiclass")
    )
    np.testing.assert_allclose(own.predict(ds), stock.predict(ds, margin=True), atol=1e-6)


def test_text_labels_become_classes():
    raw = ct.from_arrow(TABLE)
    model = ct.train({"objective": "multiclass"}, raw.bin(raw.fit_bins(["real", "smooth"])), label="pair")
    assert model.classes.tolist() == ["p0", "p1", "p2"]
    assert np.mean(model.classes[model.predict(TABLE).argmax(axis=1)] == TABLE["pair"].to_numpy()) > 0.5


def test_a_callback_sees_each_round_and_can_stop(ds):
    calls, seen = [], {}
    callbacks = [lambda number, _: number == 3, lambda *given: calls.append(given)]
    model = ct.train({}, ds, label="real", evals=[(ds, "own")], callbacks=callbacks, evals_result=seen)
    assert calls == [(number, {"own": {"l2": loss}}) for number, loss in enumerate(seen["own"]["l2"], 1)]
    assert text_of(model) == text_of(ct.train({"n_estimators": 3}, ds, label="real"))
    assert (model.best_iteration, model.best_score) == (None, seen["own"]["l2"][2])


def test_early_stopping_keeps_the_best_round_of_the_held_out_rows(ds):
    evals, seen = [(ct.from_arrow(HELD_OUT), "held"), (ds, "own")], {}
    model = ct.train({"eta": 0.5}, ds, label="real", evals=evals, early_stopping_rounds=4, evals_result=seen)
    losses = seen["held"]["l2"]
    assert len(losses) - 4 == model.best_iteration == np.argmin(losses) + 1
    assert (
        model.best_score
        == min(losses)
        == pytest.approx(metrics.mean_squared_error(HELD_OUT["real"], model.predict(HELD_OUT)))
    )


def test_the_progress_bar_counts_rounds(ds, capsys):
    with dask.config.set({"coltile.progress": True}):
        ct.train({}, ds, label="real", evals=[ds], num_boost_round=3, callbacks=[lambda *_: time.sleep(0.3)])
    assert "3/3" in (shown := capsys.readouterr().err)
    assert "l2=" in shown


@pytest.mark.slow
def test_no_outside_trainer_is_needed(tmp_path):
    ct.from_arrow(TABLE).write_parquet(tmp_path / "rows")
    script = """
import sys
import time
sys.modules.update(dict.fromkeys(["lightgbm", "xgboost", "catboost", "sklearn"]))
import coltile as ct
ds = ct.read_parquet("rows")
ds = ds.bin(ds.fit_bins(["smooth", "kind"]))
ct.train({}, ds, label="real", num_boost_round=2).save("model")
print(ct.train({}, ds, label="real", num_boost_round=2, init_model=ct.load_model("model")).predict(ds).sum().hex())
"""
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    ds = binned(TABLE, ["smooth", "kind"], max_bins=255)
    assert printed.stdout.strip() == ct.train({}, ds, label="real", num_boost_round=4).predict(ds).sum().hex(), (
        printed.stderr
    )


def interrupt_at(round_number):
    def callback(number, _):
        if number == round_number:
            raise KeyboardInterrupt

    return [callback]


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_resumes_to_the_same_model(ds, case, tmp_path):
    path, seen = tmp_path / "checkpoint", []
    with pytest.raises(KeyboardInterrupt):
        outcome(case, ds, rounds=6, checkpoint=path, callbacks=interrupt_at(3))
    assert ct.load_model(path).predict(TABLE).shape[0] == len(TABLE)
    callbacks = [lambda number, _: seen.append(number)]
    for rounds in (6, 6, 2):
        assert outcome(case, ds, rounds=rounds, checkpoint=path, callbacks=callbacks) == outcome(
            case, ds, rounds=rounds
        )
    assert seen == [4, 5, 6]


def test_a_checkpoint_keeps_what_early_stopping_has_seen(ds, tmp_path):
    first = ct.train({}, ds, label="real", num_boost_round=2)
    given = {"label": "real", "evals": [ct.from_arrow(HELD_OUT)], "early_stopping_rounds": 5, "init_model": first}
    whole = ct.train({"eta": 0.5}, ds, **given)
    with pytest.raises(KeyboardInterrupt):
        ct.train(
            {"eta": 0.5}, ds, **given, checkpoint=tmp_path / "c", callbacks=interrupt_at(whole.best_iteration + 2)
        )
    resumed = ct.train({"learning_rate": 0.5}, ds, **given, checkpoint=tmp_path / "c")
    assert (text_of(resumed), resumed.best_iteration, resumed.best_score) == (
        text_of(whole),
        whole.best_iteration,
        whole.best_score,
    )


def test_a_checkpoint_of_another_training_is_refused_and_kept(ds, tmp_path):
    model = ct.train({}, ds, label="real", num_boost_round=2, checkpoint=(path := tmp_path / "checkpoint"))
    saved = path.read_bytes()
    for params, other, cause in [
        ({"num_leaves": 9}, ds, "parameters"),
        ({}, binned(TABLE, max_bins=9), "bins"),
        ({}, ds.slice(1, None), "other rows"),
        ({}, ds.with_columns(real=col("real") + 1), "other rows"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            ct.train(params, other, label="real", checkpoint=path)
    assert path.read_bytes() == saved
    path.write_bytes(saved[:-9])
    with pytest.raises(DataError, match="damaged"):
        ct.train({}, ds, label="real", checkpoint=path)
    model.save(path)
    with pytest.raises(ArgumentError, match="no checkpoint"):
        ct.train({}, ds, label="real", checkpoint=path)
    with pytest.raises(StorageError, match="cannot write"):
        ct.train({}, ds, label="real", checkpoint=tmp_path / "no" / "folder", callbacks=interrupt_at(1))


@pytest.mark.parametrize(
    ("params", "arguments", "message"),
    [
        ({"boosting": "dart"}, {}, "coltile.interop.lightgbm.train has"),
        ({"colsample_bylevel": 0.5}, {}, "coltile.interop.xgboost.train has"),
        ({"l2_leaf_reg": 3}, {}, "coltile.interop.catboost.train has"),
        ({"objective": "reg:squarederror"}, {}, "xgboost.train has"),
        ({"objective": "fair"}, {}, "lightgbm.train has"),
        ({"num_leafs": 3}, {}, "did you mean 'num_leaf"),
        ({"num_leaves": 1}, {}, "at least 2"),
        ({"learning_rate": float("nan")}, {}, "above 0"),
        ({"eta": 0.1, "learning_rate": 0.2}, {}, "pass only one"),
        ({"n_estimators": 5}, {"num_boost_round": 6}, "pass only one"),
        ({"subsample": 0.5}, {}, "bagging_freq"),
        ({"scale_pos_weight": 2}, {}, "no effect without binary"),
        ({"num_class": 3}, {}, "num_class is for"),
        ({"metric": "multi_logloss"}, {}, "does not fit this task"),
        ({"objective": "lambdarank"}, {"label": "class"}, "group="),
        ({"objective": "lambdarank"}, {"group": "query"}, "whole number from 0 to 30"),
        ({"objective": "poisson"}, {}, "labels of at least 0"),
        ({"objective": "cross_entropy"}, {}, "labels from 0 to 1"),
        ({"objective": "binary"}, {"label": "class"}, "has 4 classes"),
        ({"objective": "binary", "class_weight": {2: 1}}, {"label": "yes"}, "not among the classes"),
        ({"objective": "binary", "class_weight": [1, 2]}, {"label": "yes"}, "must be 'balanced'"),
        ({"objective": lambda margins, labels: margins}, {}, "gradients and hessians"),
        ({"objective": lambda margins, labels: (margins * np.nan, margins)}, {}, "NaN"),
        ({"objective": "l1", "monotone_constraints": {"smooth": 1}}, {}, "cannot hold"),
        ({"monotone_constraints": {"kind": 1}}, {}, "no order"),
        ({"monotone_constraints": [1]}, {}, "or a list of 6"),
        ({"interaction_constraints": 3}, {}, "list of lists"),
        ({}, {"early_stopping_rounds": 3}, "needs rows to watch"),
        ({}, {"callbacks": [lambda env: None]}, "round and its metrics"),
        ({}, {"init_model": "model.txt"}, "must be a Model"),
        ({}, {"label": ["real", "count"]}, "one label"),
        ({}, {"memory": "plenty"}, "such as '256MiB'"),
    ],
)
def test_refusals(ds, params, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        ct.train(params, ds, **{"label": "real"} | arguments)


def test_a_checkpoint_tells_functions_apart(ds, tmp_path):
    def train(steepness, rounds):
        params = {"objective": lambda margins, labels: (steepness * (margins - labels), np.ones(len(labels)))}
        return ct.train(params, ds, label="real", num_boost_round=rounds, checkpoint=tmp_path / "checkpoint")

    assert len(text_of(train(1, 1))) < len(text_of(train(1, 2)))
    with pytest.raises(ArgumentError, match="parameters"):
        train(2, 2)


@pytest.mark.parametrize("params", [{}, {"objective": "poisson"}, {"objective": "binary", "sigmoid": 2}], ids=str)
def test_a_model_is_not_continued_through_another_link(ds, params):
    first = ct.train({"objective": "binary"}, ds, label="yes", num_boost_round=1)
    with pytest.raises(ArgumentError, match="init_model has the objective 'binary"):
        ct.train(params, ds, label="yes", init_model=first)


@pytest.mark.parametrize("objective", ["l2", "l1"])
def test_large_labels_keep_their_digits(ds, objective):
    shifted = ds.with_columns(real=col("real").cast("float64") + 1.7e9)
    model = ct.train(
        {"objective": objective, "metric": "l2"}, shifted, label="real", evals=[shifted], num_boost_round=30
    )
    error = np.mean((model.predict(ds) - 1.7e9 - TABLE["real"].to_numpy()) ** 2)
    assert model.best_score == pytest.approx(error, rel=1e-4)
    assert error < 0.5


def test_the_parameters_of_lightgbms_wrapper_can_be_pasted(ds):
    params = (
        pytest.importorskip("lightgbm")
        .LGBMClassifier(objective="binary", n_estimators=2, class_weight={"true": 3})
        .get_params()
    )
    plain = {"objective": "binary", "class_weight": {True: 3}}
    assert text_of(ct.train(params, ds, label="yes")) == text_of(
        ct.train(plain, ds, label="yes", num_boost_round=2)
    )


def test_rows_that_cannot_be_trained_on(ds):
    for params, other, message in [
        ({}, ds.filter(col("real") > 99), "no rows"),
        ({}, ds.with_columns(real=ct.when(col("yes")).then(1.0)), "has nulls"),
        ({"objective": "binary"}, ds.with_columns(real=col("real") * 0 + 7), "rows of two"),
        ({"objective": "poisson"}, ds.with_columns(real=col("real") * 0), "all are 0"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            ct.train(params, other, label="real")
    long = binned(pa.table({"x": np.arange(50_001), "y": np.zeros(50_001), "q": np.zeros(50_001)}), ["x"])
    with pytest.raises(LimitError, match="one query"):
        ct.train({"objective": "lambdarank"}, long, label="y", group="q")
