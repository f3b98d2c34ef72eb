"""`Model.evaluate` and `Model.importance`, against scikit-learn and the trainers' own figures."""

import json
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import coltile as ct
from coltile import errors
from coltile.cli import main
from tests.support.fixtures import local_cluster
from tests.support.validation import FEATURES, TRAINERS, shop_rows, training

sk = pytest.importorskip("sklearn.metrics")
TABLE = shop_rows()
LABELLED = TABLE.filter(TABLE["late"].is_valid())
LABELS = {"binary": "late", "multiclass": "size", "regression": "amount"}


@cache
def model_of(task, trainer="coltile"):
    train, params = training(trainer, task)
    ds = ct.from_arrow(LABELLED, device="cpu")
    return train(params, ds, label=LABELS[task], features=FEATURES, num_boost_round=8)


def pieces(table=TABLE, device="cpu", rows=170, **options):
    return ct.from_arrow(table, device=device, partition_rows=rows, **options)


def expected(model, task, table):
    y, p, w = table[LABELS[task]].to_numpy(), model.predict(table), {"sample_weight": table["w"].to_numpy()}
    if task == "regression":
        return {"l2": sk.mean_squared_error(y, p, **w), "l1": sk.mean_absolute_error(y, p, **w)}
    if task == "multiclass":
        error = 1 - sk.accuracy_score(y, model.classes[p.argmax(axis=1)], **w)
        return {"multi_logloss": sk.log_loss(y, p, **w), "multi_error": error}
    areas = {"auc": sk.roc_auc_score(y, p, **w), "average_precision": sk.average_precision_score(y, p, **w)}
    return {"binary_logloss": sk.log_loss(y, p, **w), **areas}


def check_segments(model, task, ds):
    table = LABELLED if task == "binary" else TABLE
    shops = np.array(table["shop"].to_pylist())
    parts = {shop: table.filter(shops == shop) for shop in ("a", "b", "c", None)}
    wanted = [{"shop": shop, "rows": len(part), **expected(model, task, part)} for shop, part in parts.items()]
    found = model.evaluate(ds, label=LABELS[task], metrics=list(wanted[0])[2:], weight="w", by="shop")
    assert found.to_pylist() == [pytest.approx(each, abs=1e-5) for each in wanted]


@pytest.mark.parametrize("task", LABELS)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_metrics_by_segment_are_scikit_learns(trainer, task):
    check_segments(model_of(task, trainer), task, pieces())


def test_every_device_measures_alike(device):
    model, ds = model_of("binary"), pieces(device=device, rows=800)
    check_segments(model, "binary", ds)
    assert model.importance(ds, label="late") == model.importance(pieces(), label="late")


def test_many_distinct_scores_and_segments_in_a_small_budget():
    random, rows = np.random.default_rng(0), 120_000
    offset = random.normal(-3, 2, rows)
    y = random.random(rows) < 1 / (1 + np.exp(-offset))
    table = pa.table({"x": random.random(rows), "o": offset, "y": y, "part": np.arange(rows) % 3})
    model = ct.train({"objective": "binary"}, ct.from_arrow(table[:500]), label="y", offset="o", num_boost_round=1)
    ds, p = pieces(table, rows=50_000, memory="32MiB"), model.predict(table)
    found = model.evaluate(ds, label="y", metrics="auc,average_precision", by="part").to_pydict()
    for name, metric in ("auc", sk.roc_auc_score), ("average_precision", sk.average_precision_score):
        assert found[name] == pytest.approx([metric(y[part::3], p[part::3]) for part in range(3)], abs=1e-4)


@pytest.mark.parametrize("rows", [7, 170])
def test_queries_are_whole_however_the_rows_are_cut(rows):
    model, table = model_of("regression"), TABLE[:260]
    gains, scores = 2.0 ** table["grade"].to_numpy().reshape(-1, 13) - 1, model.predict(table).reshape(-1, 13)
    each = [sk.ndcg_score([g], [s], k=5) if g.any() else 1 for g, s in zip(gains, scores, strict=True)]
    found = model.evaluate(pieces(table, rows=rows), label="grade", metrics="ndcg@5", group="query")
    assert found.to_pylist() == [{"rows": 260, "ndcg@5": pytest.approx(np.mean(each))}]


def test_a_store_goes_by_its_ranges(tmp_path):
    model = model_of("regression")
    ds = pieces().with_columns(band=ct.col("x"))
    store = ds.bin(model.bins | ds.fit_bins([], edges={"band": [0.0]})).save(tmp_path / "store")
    found = model.evaluate(store, label="amount", metrics="quantile:0.3", by="band")
    parts = [TABLE.filter((TABLE["x"].to_numpy() < 0) == is_low) for is_low in (True, False)]
    losses = [sk.mean_pinball_loss(part["amount"], model.predict(part), alpha=0.3) for part in parts]
    assert found["quantile:0.3"].to_pylist() == pytest.approx(losses)
    assert all("0" in name for name in found["band"].to_pylist())


def test_a_metric_that_a_segment_does_not_define_is_null():
    found = model_of("binary").evaluate(pieces(), label="late", by="late").to_pydict()
    assert (found["late"], found["auc"]) == ([False, True], [None, None])


@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_shares_are_the_trainers_own(trainer):
    pytest.importorskip("lightgbm")
    model = model_of("regression", trainer)
    if trainer == "xgboost":
        sizes = np.array([model.booster.get_score(importance_type="total_gain").get(name, 0) for name in FEATURES])
    else:
        booster = model.booster
        sizes = booster.get_feature_importance() if trainer == "catboost" else booster.feature_importance("gain")
    names, shares = model.importance().to_pydict().values()
    assert shares == sorted(shares, reverse=True)
    assert shares == pytest.approx([sizes[FEATURES.index(name)] / sizes.sum() for name in names], abs=1e-5)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_shuffling_reaches_across_sorted_rows(trainer):
    model, random, y = model_of("regression", trainer), np.random.default_rng(0), TABLE["amount"]
    found = dict(zip(*model.importance(pieces(), label="amount", metric="l1").to_pydict().values(), strict=True))
    for place, name in enumerate(FEATURES):
        shuffled = [TABLE.set_column(place, name, TABLE[name].take(random.permutation(len(y)))) for _ in range(3)]
        usual, *errors = (sk.mean_absolute_error(y, model.predict(each)) for each in (TABLE, *shuffled))
        assert found[name] == pytest.approx(np.mean(errors) - usual, rel=0.2, abs=0.02)


def test_bad_requests_are_refused_before_any_row_is_read():
    def unread(columns):
        raise AssertionError("a row was read")

    ds = pieces().map_batches(unread, reads="x", adds={"z": "float64"}).filter(ct.col("z") > 0)
    for task, rows, options, message in [
        ("binary", ds.drop("noise"), {}, "no column 'noise'"),
        ("binary", ds, {"by": "shp"}, "did you mean 'shop'"),
        ("binary", ds, {"weight": "absent"}, "no column 'absent'"),
        ("binary", ds, {"label": "size"}, "but the classes"),
        ("binary", ds, {"metrics": "multi_error"}, "does not fit this task"),
        ("binary", ds, {"metrics": []}, "at least one"),
        ("binary", TABLE, {}, "must be a coltile Dataset"),
        ("regression", ds, {"metrics": "quantile"}, "quantile:0.9"),
        ("regression", ds, {"label": "size"}, "has type"),
        ("regression", pieces().slice(0, 0), {}, "has no row"),
        ("regression", pieces().slice(0, 0), {"by": "shop"}, "has no row"),
        ("regression", pieces(), {"label": "grade", "metrics": "ndcg", "group": "size"}, "not next to each other"),
    ]:
        with pytest.raises(errors.ColtileError, match=message):
            model_of(task).evaluate(rows, **{"label": LABELS[task], **options})
    with pytest.raises(errors.ArgumentError, match="pass both"):
        model_of("binary").importance(ds)


@pytest.mark.parametrize("trainer", ["coltile", "lightgbm"])
def test_a_saved_model_brings_the_parameters_of_its_metrics(trainer, tmp_path):
    train, params = training(trainer, "regression")
    table = TABLE.append_column("one", pa.array(np.zeros(len(TABLE), np.int64)))

    def measured(metric, label, group=None, **given):
        ds, path = pieces(table), tmp_path / "model"
        train(params | given, ds, label=label, features=FEATURES, group=group, num_boost_round=3).save(path)
        model = ct.load_model(path)
        return model.evaluate(ds, label=label, metrics=metric, group=group)[metric][0].as_py(), model.predict(ds)

    found, scores = measured("quantile", "amount", objective="quantile", alpha=0.3)
    assert found == pytest.approx(sk.mean_pinball_loss(table["amount"], scores, alpha=0.3))
    grades = table["grade"].to_numpy()
    found, scores = measured("tweedie", "grade", objective="tweedie", tweedie_variance_power=1.2)
    assert found == pytest.approx(np.mean(scores**0.8 / 0.8 + grades * scores**-0.2 / 0.2))
    found, scores = measured("ndcg@500", "grade", "one", objective="lambdarank", label_gain=list(range(31)))
    assert found == pytest.approx(sk.ndcg_score([grades], [scores], k=500))


def test_the_commands(tmp_path, capsys):
    model, path, rows = model_of("multiclass"), str(tmp_path / "model"), str(tmp_path / "rows.csv")
    model.save(path)
    pyarrow.csv.write_csv(TABLE, rows)

    def run(*words):
        assert main(words) == 0
        return capsys.readouterr().out

    wanted = pytest.approx({"rows": len(TABLE), **expected(model, "multiclass", TABLE)})
    assert json.loads(run("evaluate", path, rows, "--label", "size", "--weight", "w", "--json")) == [wanted]
    lines = run("evaluate", path, rows, "--label", "size", "--by", "shop", "--metric", "multi_error").splitlines()
    assert [line.split()[0] for line in lines] == ["shop", "a", "b", "c", "null"]
    report = json.loads(run("info", path, "--json"))
    assert (report["objective"], report["classes"]) == ("multiclass", ["low", "mid", "top"])
    assert run("info", path).partition("importance\n")[2].startswith("x ")


def test_plots(tmp_path):
    pytest.importorskip("matplotlib").use("Agg")
    pyplot, history, ds = pytest.importorskip("matplotlib.pyplot"), {}, pieces()
    options = {"evals": [(ds, "$all")], "evals_result": history, "num_boost_round": 3}
    model = ct.train({}, ds, label="amount", features=FEATURES, **options)
    model.save(tmp_path / "model")
    curve, bars = ct.load_model(tmp_path / "model").plot_learning_curve(), model.plot_importance()
    assert list(curve.axes[0].lines[0].get_ydata()) == history["$all"]["l2"]
    assert [bar.get_width() for bar in bars.axes[0].patches] == model.importance()["importance"].to_pylist()
    curve.savefig(tmp_path / "curve.png")
    pyplot.close("all")
    with pytest.raises(errors.ArgumentError, match="no learning curve"):
        model_of("binary").plot_learning_curve()


@pytest.mark.slow
@pytest.mark.cluster
def test_a_cluster_measures_alike():
    model = model_of("binary")
    importance = model.importance(pieces(), label="late")
    with local_cluster():
        check_segments(model, "binary", pieces())
        assert model.importance(pieces(), label="late") == importance
