"""Every option does its job, or is refused."""

import importlib

import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile import errors

QUIET = {
    "xgboost": {"nthread": 1},
    "lightgbm": {"num_threads": 1, "verbosity": -1},
    "catboost": {"thread_count": 1, "verbose": False, "learning_rate": 0.3},
}


@pytest.fixture(scope="module")
def ds():
    random = np.random.default_rng(0)
    x, z = random.integers(0, 9, (2, 600))
    y = 5 + np.sin(x) + z / 3 + random.normal(size=600)
    labels = {"y": y, "flag": y > 7, "kind": np.digitize(y, [6, 7]), "chance": y / 20}
    raw = ct.from_arrow(pa.table({"x": x, "z": z, **labels, "query": np.arange(600) // 20}), device="cpu")
    return raw.bin(raw.fit_bins(["x", "z"]))


def train(name, ds, label, params, **options):
    pytest.importorskip(name)
    module = importlib.import_module(f"coltile.interop.{name}")
    return module.train(QUIET[name] | params, ds, label=label, **{"num_boost_round": 6, **options})


BINARY, LAMBDARANK = {"objective": "binary"}, {"objective": "lambdarank"}
# The trainer, a label, the option, parameters with which it does nothing, and those with which it works.
OPTIONS = [
    ("xgboost", "flag", {"scale_pos_weight": 4}, {"objective": "binary:hinge"}, {"objective": "binary:logistic"}),
    ("xgboost", "flag", {"scale_pos_weight": 4}, {"objective": "multi:softprob"}, {"objective": "binary:logitraw"}),
    ("xgboost", "y", {"huber_slope": 9}, {}, {"objective": "reg:pseudohubererror"}),
    ("xgboost", "y", {"tweedie_variance_power": 1.1}, {"objective": "count:poisson"}, {"objective": "reg:tweedie"}),
    ("xgboost", "y", {"skip_drop": 0.9}, {"booster": "dart"}, {"rate_drop": 0.9}),
    ("xgboost", "y", {"sampling_method": "gradient_based"}, {}, {"subsample": 0.5}),
    ("xgboost", "kind", {"lambdarank_num_pair_per_sample": 1}, {}, {"objective": "rank:pairwise"}),
    ("xgboost", "kind", {"ndcg_exp_gain": False}, {"objective": "rank:pairwise"}, {"objective": "rank:ndcg"}),
    ("lightgbm", "flag", {"scale_pos_weight": 4}, {"objective": "xentropy"}, BINARY),
    ("lightgbm", "kind", {"is_unbalance": True}, {"objective": "multiclass"}, {"objective": "ova"}),
    ("lightgbm", "flag", {"unbalanced_sets": "true"}, {}, BINARY),
    ("lightgbm", "y", {"subsample": 0.5}, {}, {"subsample_freq": 1}),
    ("lightgbm", "flag", {"neg_bagging_fraction": 0.5}, BINARY, BINARY | {"bagging_freq": 1}),
    ("lightgbm", "flag", {"neg_bagging": 0.5}, {"bagging_freq": 1}, BINARY | {"bagging_freq": 1}),
    ("lightgbm", "y", {"rate_drop": 0.9}, {}, {"boosting_type": "dart", "skip_drop": 0}),
    ("lightgbm", "y", {"top_rate": 0.5}, {}, {"data_sample_strategy": "goss", "learning_rate": 0.5}),
    ("lightgbm", "y", {"alpha": 0.1}, {"objective": "mae"}, {"objective": "quantile"}),
    ("lightgbm", "y", {"fair_c": 9}, {}, {"objective": "fair"}),
    ("lightgbm", "y", {"tweedie_variance_power": 1.1}, {"objective": "gamma"}, {"objective": "tweedie"}),
    ("lightgbm", "y", {"reg_sqrt": True}, {"objective": "huber"}, {"objective": "l2"}),
    ("lightgbm", "kind", {"label_gain": [0, 1, 99]}, {}, LAMBDARANK),
    ("lightgbm", "y", {"num_grad_quant_bins": 2}, {}, {"use_quantized_grad": True}),
    ("catboost", "y", {"min_data_in_leaf": 200}, {}, {"grow_policy": "Depthwise"}),
    ("catboost", "y", {"bagging_temperature": 9}, {}, {"bootstrap_type": "Bayesian"}),
]


@pytest.mark.parametrize(("name", "label", "option", "idle", "working"), OPTIONS, ids=str)
def test_an_option_works_or_is_refused(ds, name, label, option, idle, working):
    with pytest.raises(errors.ArgumentError, match=f"^{next(iter(option))}=.* cannot be used"):
        train(name, ds, label, idle | option, group="query")
    plain, changed = (train(name, ds, label, working | more, group="query").predict(ds) for more in ({}, option))
    assert np.abs(plain - changed).max() > 1e-4


@pytest.mark.parametrize(
    ("name", "label", "params", "options", "message"),
    [
        ("xgboost", "y", {"scale_pos_weight": 4}, {}, "name a column as weight"),
        ("xgboost", "chance", {"objective": "binary:logistic", "scale_pos_weight": 4}, {}, "on two classes"),
        ("xgboost", "y", {"quantile_alpha": 0.9}, {}, "without reg:quantileerror"),
        ("xgboost", "y", {"num_class": 3}, {}, "without multi:softprob"),
        ("xgboost", "y", {"base_score": 5}, {"offset": "chance"}, "the offset takes its place"),
        ("xgboost", "y", {"missing": -999}, {}, "make such values null"),
        ("xgboost", "y", {"eta": 0.1, "learning_rate": 0.2}, {}, "set one parameter"),
        ("xgboost", "y", {}, {"early_stopping_rounds": 2}, "needs rows to watch"),
        ("xgboost", "y", {}, {"group": "query", "weight": "query"}, "only a ranker can"),
        ("lightgbm", "y", {"n_iter_no_change": 2}, {}, "needs rows to watch"),
        ("lightgbm", "y", {"min_data_in_leaf": 5, "min_child_samples": 9}, {}, "set one parameter"),
        ("lightgbm", "y", {"n_estimators": 9}, {}, "n_estimators=9 and num_boost_round=6"),
        ("lightgbm", "y", {"query": "name:query"}, {}, "weight and group"),
        ("lightgbm", "y", {"input_model": "old.txt"}, {}, "does not read it"),
        ("catboost", "y", {}, {"early_stopping_rounds": 2}, "needs rows to watch"),
        ("catboost", "y", {"od_type": "Iter", "od_wait": 2}, {}, "needs rows to watch"),
        ("catboost", "y", {"use_best_model": True}, {}, "needs rows to watch"),
        ("catboost", "y", {"iterations": 9}, {}, "set one parameter"),
        ("catboost", "y", {"loss_function": "RMSE", "objective": "MAE"}, {}, "set one parameter"),
        ("catboost", "y", {"class_weights": [1, 5]}, {}, "without Logloss"),
        ("catboost", "kind", {"loss_function": "MultiClass", "scale_pos_weight": 5}, {}, "without Logloss"),
    ],
    ids=str,
)
def test_options_that_would_be_passed_over_are_refused(ds, name, label, params, options, message):
    with pytest.raises(errors.ArgumentError, match=message):
        train(name, ds, label, params, **options)


def test_xgboost_never_takes_margins_for_chances(ds):
    for metric in None, "error@0.5":
        with pytest.raises(errors.ArgumentError, match="would take the margins"):
            train("xgboost", ds, "flag", {"objective": "binary:logitraw", "eval_metric": metric}, evals=[ds])
    raw, linked = ({"objective": f"binary:{name}", "eval_metric": "auc"} for name in ("logitraw", "logistic"))
    scores = [train("xgboost", ds, "flag", params, evals=[ds]).best_score for params in (raw, linked)]
    assert scores[0] == pytest.approx(scores[1], abs=0.01)


def test_lightgbms_dart_refuses_early_stopping(ds):
    callbacks = [pytest.importorskip("lightgbm").early_stopping(2)]
    for params, options in ({"early_stopping": 2}, {}), ({}, {"callbacks": callbacks}):
        with pytest.raises(errors.ArgumentError, match="dart has no early stopping"):
            train("lightgbm", ds, "y", {"boosting": "dart", **params}, evals=[ds], **options)


CONSTRAINED = {
    "xgboost": {
        "y": "reg:squarederror reg:absoluteerror reg:quantileerror reg:pseudohubererror count:poisson survival:cox",
        "flag": "binary:logistic binary:hinge",
        "kind": "multi:softprob rank:ndcg",
    },
    "lightgbm": {"y": "l2 l1 quantile mape huber poisson", "flag": "binary", "kind": "multiclass ova lambdarank"},
    "catboost": {"y": "RMSE MAE Quantile MAPE Poisson", "flag": "Logloss", "kind": "MultiClass YetiRank"},
}


@pytest.mark.parametrize(
    ("name", "label", "objective"),
    [
        (name, label, each)
        for name, tasks in CONSTRAINED.items()
        for label in tasks
        for each in tasks[label].split()
    ],
)
def test_a_monotone_constraint_holds_or_is_refused(ds, name, label, objective):
    params = {"objective": objective, "monotone_constraints": {"x": 1}}
    params |= {"quantile_alpha": 0.7} if objective == "reg:quantileerror" else {}
    try:
        model = train(name, ds, label, params, group="query", num_boost_round=20)
    except errors.ArgumentError as error:
        assert "monotone_constraints cannot hold" in str(error)
        assert objective.lower().startswith(("multi", "reg:abs", "reg:quant", "l1", "quantile", "mape"))
    else:
        scores = model.predict([{"x": x, "z": z} for z in range(9) for x in range(9)])
        assert np.diff(scores.reshape(9, 9, -1), axis=1).min() >= -1e-6
