"""The forest against each trainer's own scores, and predictions as a step of a Dataset."""

import importlib
import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile import errors
from examples.flights import FEATURES as FLIGHT_FEATURES
from tests.support.fixtures import local_cluster

ROWS = 1500
FEATURES = ["x", "fine", "tree", "shop", "unused"]
QUIET = {"xgboost": {"nthread": 1}, "lightgbm": {"num_threads": 1, "verbosity": -1, "min_data_per_group": 5}}


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    x, fine, shop = random.normal(size=ROWS), random.random(ROWS), random.integers(0, 300, ROWS)
    tree, gaps = random.choice(["ash", "elm", "oak", "yew", "fir"], ROWS), random.random((3, ROWS)) < 0.1
    y = np.where(gaps[0], 1, x) + np.sin(9 * fine) + np.isin(tree, ["ash", "yew"]) + shop % 3 + gaps[1]
    return pa.table(
        {
            "id": np.arange(ROWS),
            "x": pa.array(x, mask=gaps[0]),
            "fine": fine,
            "tree": pa.array(tree, mask=gaps[1]),
            "shop": pa.array(shop, mask=gaps[2]),
            "unused": np.zeros(ROWS),
            "y": y,
            "size": np.exp(y / 3),
            "flag": y > 1.5,
            "kind": np.digitize(y, [1, 2.5]),
            "word": np.array(["low", "mid", "top"])[np.digitize(y, [1, 2.5])],
            "query": np.arange(ROWS) // 10,
            "shift": random.normal(size=ROWS),
        }
    )


@pytest.fixture(scope="module")
def bins(table):
    return ct.from_arrow(table, device="cpu").fit_bins(FEATURES, max_bins=400, categorical="shop")


def train(name, table, bins, params=(), label="y", rounds=5, **options):
    module, ds = importlib.import_module(f"coltile.interop.{name}"), ct.from_arrow(table, device="cpu").bin(bins)
    return module.train(QUIET[name] | dict(params), ds, label=label, num_boost_round=rounds, **options)


def boosters_scores(name, model, table, margin=False):
    rows = model.booster_input(table)
    if name == "lightgbm":
        return model.booster.predict(rows, raw_score=margin)
    return model.booster.inplace_predict(rows, predict_type="margin" if margin else "value")


def without_trainer(model, tmp_path, monkeypatch):
    """The model as a server has it. Asking the trainer for anything fails."""
    model.save(tmp_path / "model")
    loaded = ct.load_model(tmp_path / "model")
    monkeypatch.setitem(vars(loaded), "_adapter", None)
    return loaded


def squared_error(scores, data):
    return scores - data.get_label(), np.ones(len(scores))


def cases(name, label, objectives, **params):
    return [(name, label, {"objective": objective, **params}) for objective in objectives.split()]


MODELS = [
    *cases("xgboost", "y", "reg:squarederror reg:pseudohubererror reg:absoluteerror"),
    *cases("xgboost", "size", "reg:squaredlogerror count:poisson reg:gamma reg:tweedie survival:cox"),
    *cases("xgboost", "flag", "binary:logistic reg:logistic binary:logitraw binary:hinge"),
    *cases("xgboost", "kind", "multi:softprob multi:softmax rank:ndcg rank:pairwise"),
    *cases("xgboost", "y", "reg:quantileerror", quantile_alpha=[0.48, 0.5, 0.52]),
    *cases("xgboost", "kind", "multi:softprob", multi_strategy="multi_output_tree"),
    *cases("xgboost", "kind", "multi:softprob", num_parallel_tree=2, subsample=0.7),
    *cases("xgboost", ["y", "size"], "reg:squarederror"),
    *cases("xgboost", ["y", "size"], "reg:squarederror", multi_strategy="multi_output_tree"),
    *cases("xgboost", "y", "reg:squarederror", max_depth=14, min_child_weight=0, reg_lambda=0),
    *cases("xgboost", "y", "reg:squarederror", gamma=5, max_cat_to_onehot=400),
    *cases("xgboost", "flag", "binary:logistic", booster="dart", rate_drop=0.5),
    *cases("lightgbm", "y", "regression regression_l1 huber fair quantile mape"),
    *cases("lightgbm", "size", "poisson gamma tweedie"),
    *cases("lightgbm", "flag", "binary", sigmoid=0.7),
    *cases("lightgbm", "flag", "cross_entropy cross_entropy_lambda"),
    *cases("lightgbm", "kind", "multiclass multiclassova lambdarank rank_xendcg"),
    *cases("lightgbm", "y", "regression", reg_sqrt=True),
    *cases("lightgbm", "y", "regression", num_leaves=700, min_data_in_leaf=1),
    *cases("lightgbm", "y", "regression", min_data_in_leaf=ROWS),
    *cases("lightgbm", "flag", "binary", boosting="dart", drop_rate=0.5),
    *cases("lightgbm", "kind", "multiclass", boosting="rf", bagging_freq=1, bagging_fraction=0.7),
    ("lightgbm", "y", {"objective": squared_error}),
]


def case_id(value):
    return "-".join(str(getattr(v, "__name__", v)) for v in value.values()) if isinstance(value, dict) else None


@pytest.mark.parametrize(("name", "label", "params"), MODELS, ids=case_id)
def test_the_forest_gives_the_trainers_scores(name, label, params, table, bins, tmp_path, monkeypatch):
    if "multi_strategy" in params:
        # XGBoost has no splits by category for these.
        bins = ct.Bins({"x": bins["x"], "fine": bins["fine"]})
    model = train(name, table, bins, params, label, group="query" if "rank" in str(params["objective"]) else None)
    loaded = without_trainer(model, tmp_path, monkeypatch)
    for margin in False, True:
        expected = boosters_scores(name, model, table, margin)
        for rows in table, table[:3], table[:0]:
            found = loaded.predict(rows, margin=margin)
            np.testing.assert_array_equal(found, expected[: len(rows)], strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUIET)
def test_the_flights_get_the_trainers_scores_on_every_device(name, device, flights_table):
    table = flights_table.filter(pc.is_valid(flights_table["late"]))[::40]
    bins = ct.from_arrow(table, device="cpu").fit_bins(FLIGHT_FEATURES)
    model = train(name, table, bins, label="late", rounds=20)
    found = model.predict(ct.from_arrow(table, device=device), margin=True)
    np.testing.assert_array_equal(found, boosters_scores(name, model, table, margin=True))


@pytest.fixture(scope="module")
def model(table, bins):
    return train("xgboost", table, bins, {"objective": "binary:logistic"}, "flag")


def test_many_rows_are_shared_among_threads(model, table, monkeypatch):
    monkeypatch.setattr(pa, "cpu_count", lambda: 3)
    many = pa.concat_tables([table] * 100).combine_chunks()
    np.testing.assert_array_equal(model.predict(many), np.tile(model.predict(table), 100))


@pytest.fixture(params=["forest", "trainer"])
def either(request, model, monkeypatch):
    """The model, and the same as if it had an objective that only its trainer knows."""
    if request.param == "trainer":
        monkeypatch.setattr("coltile.models.formats.xgboost._SHAPES", {})
    return type(model)(model._trained)


def test_predictions_are_a_column_beside_raw_or_binned_features(either, table, bins, device):
    raw, expected = (
        ct.from_arrow(table, device=device, partition_rows=333),
        boosters_scores("xgboost", either, table),
    )
    for ds in raw, raw.bin(bins), raw.bin(ct.Bins({"x": bins["x"]})):
        scored = ds.with_predictions(either)
        assert scored.schema == ds.schema.append(pa.field("prediction", pa.float32()))
        store = scored.collect()
        assert store["prediction"].device == device
        assert store.codes().to_arrow().drop_columns("prediction") == ds.codes().to_arrow()
        np.testing.assert_allclose(store.codes().to_arrow()["prediction"], expected, rtol=1e-6)


@pytest.mark.parametrize("kept", [[], ["x"], FEATURES])
def test_parquet_is_scored_whichever_features_are_kept(model, table, kept, tmp_path):
    pq.write_table(table, tmp_path / "rows.parquet")
    ds = ct.read_parquet(tmp_path / "rows.parquet", device="cpu").filter(ct.col("fine") < 2)
    scored = ds.with_predictions(model).select("prediction", *kept).to_arrow()
    np.testing.assert_array_equal(scored["prediction"], boosters_scores("xgboost", model, table))
    assert scored.select(kept) == table.select(kept)


def test_predictions_feed_later_steps(either, table, device):
    margins = boosters_scores("xgboost", either, table, margin=True)
    scored = ct.from_arrow(table, device=device, partition_rows=400).with_predictions(either, "x", margin=True)
    likely = scored.filter(ct.col("x") > 0).select("id").to_arrow()
    assert likely["id"].to_pylist() == np.flatnonzero(margins > 0).tolist()
    assert scored.take([7, 3]).to_arrow()["x"].to_pylist() == margins[[7, 3]].tolist()
    assert scored.filter(ct.col("id") < 0).to_arrow().schema == scored.schema


def test_only_what_the_scores_need_is_read(model, table):
    scored = ct.from_arrow(table, device="cpu").with_predictions(model)
    assert "  x, fine, tree, shop\n" in scored.select("prediction").explain()
    assert "  id\n" in scored.select("id").explain()


@pytest.mark.parametrize("name", QUIET)
def test_each_class_gets_a_column(name, table, bins, device):
    model = train(
        name, table, bins, {"objective": "multiclass" if name == "lightgbm" else "multi:softprob"}, "word"
    )
    scored = ct.from_arrow(table.select(FEATURES), device=device).with_predictions(model, "p").to_arrow()
    assert scored.column_names == [*FEATURES, "p_low", "p_mid", "p_top"]
    np.testing.assert_allclose(np.stack(scored.columns[-3:], 1), boosters_scores(name, model, table), rtol=1e-6)


def test_each_label_gets_a_column(table, bins):
    model = train("xgboost", table, bins, label=["y", "size"])
    scored = ct.from_arrow(table, device="cpu").with_predictions(model).select("prediction_1").to_arrow()
    np.testing.assert_array_equal(scored["prediction_1"], boosters_scores("xgboost", model, table)[:, 1])


@pytest.mark.parametrize("name", QUIET)
def test_offsets_are_added_before_the_link(name, table, bins, device):
    objective = "poisson" if name == "lightgbm" else "count:poisson"
    model = train(name, table, bins, {"objective": objective}, "size", offset="shift")
    rows, shift = model.booster_input(table), table["shift"].to_numpy()
    if name == "xgboost":
        expected = model.booster.inplace_predict(rows, base_margin=shift)
    else:
        expected = np.exp(model.booster.predict(rows, raw_score=True) + shift)
    ds = ct.from_arrow(table, device=device)
    np.testing.assert_allclose(ds.with_predictions(model).to_arrow()["prediction"], expected, rtol=1e-6)
    np.testing.assert_allclose(model.predict(table[:40].to_pylist()), expected[:40], rtol=1e-6)
    with pytest.raises(errors.ColumnNotFoundError, match="'shift'"):
        ds.select(*FEATURES).with_predictions(model)
    with pytest.raises(errors.ColumnTypeError, match="offset 'shift' must be a number, not None"):
        model.predict(table[:1].to_pylist()[0] | {"shift": None})


def test_bundled_features_are_scored(device, tmp_path):
    random = np.random.default_rng(3)
    owner, values = random.integers(0, 8, ROWS), random.integers(1, 9, ROWS)
    table = pa.table({**{f"s{n}": values * (owner == n) for n in range(8)}, "y": values * np.sin(owner)})
    ds = ct.from_arrow(table, device=device)
    saved = ds.bin(ds.fit_bins(table.column_names[:-1])).save(tmp_path / "store")
    assert saved.collect().feature("s0").column == saved.collect().feature("s1").column
    model = train("lightgbm", table, saved.bins)
    np.testing.assert_array_equal(model.predict(saved), boosters_scores("lightgbm", model, table))


@pytest.mark.filterwarnings("ignore:earlier rows may have had")
def test_categories_that_were_added_after_the_training_are_missing(either, table, bins, device, tmp_path):
    newer = table.set_column(3, "tree", pc.replace_substring(table["tree"], "ash", "box"))
    newer = newer.set_column(4, "shop", pc.multiply(table["shop"], 2))
    ct.from_arrow(table, device=device).bin(bins).save(tmp_path / "store")
    store = ct.from_arrow(newer, device=device).save(tmp_path / "store", mode="append", new_categories="extend")
    assert store.bins["tree"].categories[-1] == "box"
    expected = boosters_scores("xgboost", either, pa.concat_tables([table, newer]), margin=True)
    scored = store.with_predictions(either, margin=True)
    assert scored.bins == store.bins
    np.testing.assert_array_equal(scored.codes().to_arrow()["prediction"], expected)
    np.testing.assert_array_equal(either.predict(store.collect(), margin=True), expected)
    np.testing.assert_allclose(
        either.predict(store.slice(-9, None), contribs=True).sum(1), expected[-9:], atol=1e-5
    )
    # A model of the extended bins finds its categories in any order.
    later, records = train("xgboost", newer, store.bins), newer[:40].to_pylist()
    np.testing.assert_array_equal(later.predict(records), later.predict(store.slice(ROWS, ROWS + 40)))


def test_what_cannot_be_scored_is_refused_at_once(model, table, bins):
    raw = ct.from_arrow(table, device="cpu")
    for ds, given, message in [
        (raw, model.booster, "takes a Model, not .*Booster"),
        (raw.select(*FEATURES[:-1]), model, "no column 'unused'"),
        (raw.with_columns(x=ct.col("tree")), model, "'x' has type string"),
        (raw.bin(raw.fit_bins("x", max_bins=3)).persist(), model, "codes of other bins"),
        (ct.from_arrow(raw.bin(bins).codes().to_arrow().to_pandas()), model, "type of its codes"),
        (raw.bin(bins).codes().map_batches(dict, reads="x", adds={"x": "f8"}), model, "computed from some"),
    ]:
        with pytest.raises(ct.ColtileError, match=message):
            ds.with_predictions(given)
        if given is model:
            with pytest.raises(ct.ColtileError, match=message):
                model.predict(ds)


def test_a_trainer_that_disagrees_with_the_forest_does_the_scoring(model, table, tmp_path, monkeypatch):
    monkeypatch.setattr("coltile.models.formats.xgboost._SHAPES", {"binary:logistic": "exp"})
    with pytest.warns(ct.ColtileWarning, match="has to do the scoring itself"):
        type(model)(model._trained).save(tmp_path / "model")
    found = ct.load_model(tmp_path / "model").predict(table)
    np.testing.assert_array_equal(found, boosters_scores("xgboost", model, table))


def test_damaged_trees_are_an_error_and_no_crash(model, table):
    document = json.loads(model._trained.text)
    document["learner"]["gradient_booster"]["model"]["trees"][0]["left_children"][0] = 10**9
    with pytest.raises(errors.DataError, match="cannot read the trees"):
        type(model)(replace(model._trained, text=json.dumps(document))).predict(table)


@pytest.mark.slow
def test_scoring_stays_in_the_budget(table, bins):
    model = train("lightgbm", table, bins, {"objective": "multiclass"}, "query", rounds=1)
    ds = ct.from_arrow(pa.concat_tables([table] * 30).combine_chunks(), device="cpu", memory="16MiB")
    scored = ds.with_predictions(model).select("prediction_0")
    # Imports and compiling are not to count.
    list(scored.slice(0, 2000).batches(1000))
    tracemalloc.start()
    rows = sum(len(store) for store in scored.batches(1000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The scores of all 150 classes are three times as large.
    assert (rows, peak < 16 << 20) == (30 * ROWS, True)


@pytest.mark.slow
@pytest.mark.cluster
def test_workers_write_scores_without_the_trainer(model, table, tmp_path):
    with local_cluster() as client:
        ds = ct.from_arrow(table, device="cpu", partition_rows=400)
        ds.with_predictions(model).select("id", "prediction").write_parquet(tmp_path / "scores")
        assert not any(client.run(lambda: "xgboost" in importlib.sys.modules).values())
    written = pq.read_table(tmp_path / "scores")
    assert written["id"] == table["id"]
    np.testing.assert_array_equal(written["prediction"], boosters_scores("xgboost", model, table))
