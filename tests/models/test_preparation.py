"""Preparation travels with the model. pandas makes the same features, and shares no code with it."""

import datetime
import importlib
import json
import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile import col, errors, when
from coltile.cli import main
from coltile.dataset import query_of
from tests.support.model_files import document_of, write

pd = pytest.importorskip("pandas")

ROWS = 400
PARAMS = {"objective": "regression", "min_data_in_leaf": 3, "num_threads": 1}
FEATURES = ["amount", "weekday", "hour", "ratio", "km", "size", "region", "kind", "plain"]
SHOPS = pa.table({"shop": ["a", "b", "c"], "size": [1.5, None, 9.0], "region": ["north", "south", None]})


def raw_table(seed=0):
    random = np.random.default_rng(seed)
    amount, items = random.lognormal(3, 1, ROWS), random.integers(0, 9, ROWS).astype(np.int16)
    seconds, shop = random.integers(1.6e9, 1.7e9, ROWS), random.choice(["a", "b", "c", "d"], ROWS)
    distance = random.random(ROWS).astype(np.float32)
    columns = {
        "amount": pa.array(amount, mask=random.random(ROWS) < 0.1),
        "items": pa.array(items, mask=random.random(ROWS) < 0.1),
        "at": pa.array(seconds * 1000, pa.timestamp("ms", "Asia/Tokyo"), mask=random.random(ROWS) < 0.05),
        "shop": pa.array(shop, mask=random.random(ROWS) < 0.05),
        "distance": distance,
        "plain": random.normal(size=ROWS),
        "y": np.log(amount) + items / 4 + (shop == "c") + distance + seconds // 3600 % 24 / 12,
    }
    return pa.table(columns)


def prepare(ds):
    ds = ds.with_columns(
        weekday=col("at").dt.weekday(), hour=col("at").dt.hour(), ratio=col("amount") / (col("items") + 1)
    )
    ds = ds.with_columns(amount=col("amount").log(), kind=when(col("items") > 4).then("many").otherwise("few"))
    return ds.rename({"distance": "km"}).join(SHOPS, on="shop")


def in_pandas(table):
    frame = table.to_pandas().merge(SHOPS.to_pandas(), on="shop", how="left").rename(columns={"distance": "km"})
    return frame.assign(
        weekday=frame["at"].dt.day_of_week,
        hour=frame["at"].dt.hour,
        ratio=frame["amount"] / (frame["items"] + 1),
        amount=np.log(frame["amount"]),
        kind=np.where(frame["items"] > 4, "many", "few"),
    )[FEATURES]


def rows(table):
    return ct.from_arrow(table, device="cpu")


def trained(ds, features=FEATURES, **options):
    return ct.train(PARAMS, ds, label="y", features=features, num_boost_round=15, **options)


def format_of(store):
    return json.loads(max(store.glob("manifest-*")).read_text())["version"]


@pytest.fixture(scope="module")
def model():
    return trained(prepare(rows(raw_table())))


@pytest.fixture(scope="module")
def new():
    return raw_table(1)


@pytest.fixture(scope="module")
def expected(model, new):
    return model.predict(in_pandas(new), prepared=True)


def test_every_kind_of_raw_rows_gets_the_scores_of_features_from_pandas(model, new, expected):
    assert sorted(model.inputs) == ["amount", "at", "distance", "items", "plain", "shop"]
    assert len(set(expected)) > ROWS / 2
    ds, in_utc = rows(new), new.set_column(2, "at", new["at"].cast(pa.timestamp("us", "UTC")))
    ready = prepare(ds)
    half = ds.with_columns(ratio=col("amount") / (col("items") + 1)).with_columns(amount=col("amount").log())
    binned = [ready.bin(model.bins), ready.bin(model.bins).persist(), ds.bin(ds.fit_bins(["amount"]))]
    for data in (ds, ds.collect(), rows(in_utc), half, ready, ready.collect(), ct.concat([ready]), *binned):
        np.testing.assert_array_equal(model.predict(data), expected)
    for data in (new, in_utc, new.to_reader(), new.to_pandas(), new.to_pylist(), in_utc.to_pylist()):
        np.testing.assert_array_equal(model.predict(data, prepared=False), expected)
    assert model.predict(new.to_pandas().iloc[3], prepared=False) == expected[3]
    assert len(model.predict(new[:0], prepared=False)) == 0
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(ds), expected)


@pytest.mark.parametrize("trainer", ["lightgbm", "xgboost", "catboost"])
def test_the_other_trainers_keep_it(trainer, new, tmp_path):
    pytest.importorskip(trainer)
    params = {
        "lightgbm": PARAMS | {"verbosity": -1},
        "xgboost": {"nthread": 1},
        "catboost": {"loss_function": "RMSE", "thread_count": 1, "verbose": False},
    }[trainer]
    train = importlib.import_module(f"coltile.interop.{trainer}").train
    train(params, prepare(rows(raw_table())), label="y", features=FEATURES, num_boost_round=5).save(tmp_path / "m")
    model = ct.load_model(tmp_path / "m")
    wanted = model.predict(in_pandas(new), prepared=True)
    np.testing.assert_array_equal(model.predict(rows(new)), wanted)
    np.testing.assert_array_equal(model.predict(new[:20].to_pylist(), prepared=False), wanted[:20])


def test_a_feature_with_its_inputs_name_is_never_guessed_at(model, new, expected):
    for data in (new, new.to_pandas(), new.to_pylist()[0]):
        with pytest.raises(errors.ArgumentError, match=r"'amount' took the place.*prepared=False"):
            model.predict(data)
    with pytest.raises(errors.ArgumentError, match="'amount' was prepared otherwise"):
        model.predict(rows(new).with_columns(amount=col("amount").sqrt()))
    with pytest.raises(errors.ArgumentError, match="'ratio' is made from the raw 'amount'"):
        model.predict(prepare(rows(new)).drop("ratio"))
    with pytest.raises(errors.ColumnNotFoundError, match=r"no column 'at'.*'weekday'"):
        model.predict(rows(new).drop("at"))
    outside = pa.Table.from_pandas(in_pandas(new))
    np.testing.assert_array_equal(model.predict(rows(outside), prepared=True), expected)
    with pytest.raises(errors.ArgumentError, match="may be either"):
        model.predict(rows(outside))


def test_a_plan_that_prepares_goes_to_workers_and_devices(model, new, expected, device):
    scored = pickle.loads(pickle.dumps(ct.from_arrow(new, device=device).with_predictions(model)))
    np.testing.assert_array_equal(scored.to_arrow()["prediction"], expected)


@pytest.mark.parametrize(
    ("made", "needs_saying"),
    [
        (col("amount").cast("float32").fill_null(0).clip(1, 50), False),
        (col("amount").clip(1).fill_null(2), False),
        (col("amount").clip(10).fill_null(-1), True),
        (col("amount").cast("int32").fill_null(0.5), True),
        (col("plain") * 2, True),
    ],
)
def test_only_steps_that_change_nothing_a_second_time_need_no_word(made, needs_saying, new):
    ready = rows(new).with_columns(amount=made)
    model = trained(ready, ["amount"])
    for table, prepared in (new, False), (ready.to_arrow(), True):
        np.testing.assert_array_equal(
            model.predict(table, prepared=prepared if needs_saying else None), model.predict(ready)
        )
    if needs_saying:
        with pytest.raises(errors.ArgumentError, match="prepared="):
            model.predict(new)
        with pytest.raises(errors.ArgumentError, match="prepared="):
            model.predict(np.ones((2, 1)))


def test_what_cannot_travel_stays_an_input(new):
    large = pa.table({"items": np.arange(200_000), "far": np.arange(200_000.0)})
    ds = rows(new).with_columns(before=col("plain").shift(1)).join(large, on="items")
    model = trained(ds.with_columns(twice=col("before") * 2), ["twice", "far"])
    assert model.inputs == ["before", "far"]
    np.testing.assert_array_equal(model.predict(ds.to_arrow()), model.predict(ds))

    shifted = rows(new).with_columns(plain=col("plain").shift(1))
    model = trained(shifted, ["plain"])
    with pytest.raises(errors.ArgumentError, match="cannot repeat"):
        model.predict(rows(new))
    np.testing.assert_array_equal(model.predict(shifted.to_arrow(), prepared=True), model.predict(shifted))


def test_literals_and_offsets_survive_the_file(new, tmp_path):
    start = datetime.datetime(2022, 1, 1, tzinfo=datetime.UTC)
    made = {
        "age": col("at") - start,
        "late": col("at") + pd.Timedelta(days=3) > pd.Timestamp(start),
        "near": (col("distance") * np.float64(0.1)).round(3) + col("distance") * 0.1,
        "known": col("shop").is_in({"a", "c"}) & (col("plain") < float("inf")) & (col("plain") > Decimal("0.1")),
        "named": col("shop").fill_null("none"),
        "pairs": col("items") // 2 % (col("items") - 3),
    }
    ready = rows(new).with_columns(**made, start=col("distance").log1p())
    trained(ready, list(made), offset="start").save(tmp_path / "model")
    model = ct.load_model(tmp_path / "model")
    wanted = model.predict(ready.select(*made, "start").to_arrow())
    for data in (rows(new), new, new.to_pylist()):
        np.testing.assert_array_equal(model.predict(data), wanted)


def test_the_loop_takes_raw_rows(model, new, expected):
    ds = rows(new)
    scored = ds.with_predictions(model).to_arrow()
    assert scored.drop_columns("prediction").equals(new)
    np.testing.assert_array_equal(scored["prediction"], expected)
    np.testing.assert_array_equal(ds.with_predictions(model, "amount").to_arrow()["amount"], expected)
    loss = np.mean((expected - new["y"].to_numpy()) ** 2)
    assert model.evaluate(ds, label="y", metrics="l2")["l2"][0].as_py() == pytest.approx(loss)
    assert model.importance(ds, label="y").equals(model.importance(prepare(ds), label="y"))
    assert trained(prepare(rows(raw_table())), evals=[ds]).best_score == pytest.approx(loss)
    more = [trained(each, init_model=model).predict(ds) for each in (ds, prepare(ds))]
    np.testing.assert_array_equal(*more)
    first = ct.cv(PARAMS, prepare(ds), label="y", features=FEATURES, folds=2, num_boost_round=3).models[0]
    np.testing.assert_array_equal(first.predict(ds), first.predict(in_pandas(new), prepared=True))


def test_stores_and_parquet_keep_it_while_all_rows_are_alike(model, new, expected, tmp_path):
    store, ready = tmp_path / "store", prepare(rows(raw_table()))
    rows(new).save(tmp_path / "raw")
    ready.slice(0, 200).drop("kind").bin(ready.fit_bins(["amount", "ratio"])).save(store)
    assert (format_of(tmp_path / "raw"), format_of(store)) == (2, 3)
    ready.slice(200, None).drop("kind").save(store, mode="append")
    kind = when(col("items") > 4).then("many").otherwise("few")
    ct.open_store(store).with_columns(kind=kind).select("kind").save(store, mode="update")
    assert main(["compact", str(store)]) == 0
    ready.write_parquet(tmp_path / "files")
    halves = ct.concat([ready.slice(0, 100), ready.slice(100, None)])
    for source in ct.open_store(store), ct.read_parquet(tmp_path / "files"), halves:
        np.testing.assert_array_equal(trained(source).predict(rows(new)), expected)

    other = ready.with_columns(amount=col("amount") + 1, hour=col("hour") + 1)
    other.write_parquet(tmp_path / "other")
    files = ct.read_parquet([tmp_path / "files", tmp_path / "other"])
    with pytest.warns(match="not made for"):
        appended = other.save(store, mode="append")
    for mixed in ct.concat([ready, other]), files, appended:
        assert trained(mixed, ["hour", "weekday"]).inputs == ["hour", "at"]
        with pytest.raises(errors.ArgumentError, match="cannot repeat"):
            trained(mixed, ["amount"]).predict(rows(new))


def test_a_server_scores_a_raw_record_without_dask(model, new, expected, tmp_path):
    model.save(tmp_path / "model")
    trained(rows(new), ["plain"]).save(tmp_path / "plain")
    assert [(tmp_path / name).read_bytes()[:15] for name in ("model", "plain")] == [
        b"coltile-model 3",
        b"coltile-model 2",
    ]
    script = (
        "import json, sys, coltile; model = coltile.load_model(sys.argv[1]);"
        "print(model.predict(json.loads(sys.argv[2]), prepared=False).tolist()); assert 'dask' not in sys.modules"
    )
    records = json.dumps(new[:5].to_pylist(), default=datetime.datetime.isoformat)
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model", records])
    assert json.loads(output) == expected[:5].tolist()


@pytest.mark.parametrize(
    "step",
    [
        ["eval", [0], []],
        ["log", [1], []],
        ["log", [0, 0], []],
        ["dt", [0], ["hour"]],
        ["shift", [0], [1]],
        ["log"],
        7,
        ["cast", [0], ["os.system"]],
        ["round", [0], ["x"]],
        ["lookup", [0], [[], [], {}]],
        ["input", [], ["other"]],
        ["col", [], []],
        ["literal", [], [{"number": 1, "dtype": "O"}]],
    ],
)
def test_a_damaged_record_is_a_clear_error(model, step, tmp_path):
    model.save(path := tmp_path / "model")
    document = document_of(path)
    document["preparation"]["amount"]["steps"][-1] = step
    with pytest.raises(errors.DataError, match="recipe"):
        ct.load_model(write(path, document))


def test_a_damaged_record_in_parquet_is_a_clear_error(new, tmp_path):
    pq.write_table(new.replace_schema_metadata({"coltile.preparation": '{"amount": 1}'}), tmp_path / "a.parquet")
    with pytest.raises(errors.DataError, match="damaged recipe"):
        ct.read_parquet(tmp_path / "a.parquet")


@pytest.mark.parametrize("name", ["new.parquet", "new.csv"])
def test_commands_take_the_sources_files(name, model, new, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (pq.write_table if name.endswith("parquet") else pyarrow.csv.write_csv)(new, name)
    model.save("model")
    assert main(["score", "model", name, "scores", "--keep", "amount"]) == 0
    scores = pq.read_table("scores")
    np.testing.assert_array_equal(scores["prediction"], expected)
    assert scores["amount"].equals(new["amount"])
    assert main(["evaluate", "model", name, "--label", "y"]) == 0
    prepare(rows(new)).bin(model.bins).save("store")
    capsys.readouterr()
    assert main(["drift", "store", name, "--json"]) == 0
    assert [each["psi"] for each in json.loads(capsys.readouterr().out)["columns"]] == [0] * len(FEATURES)


def logged(table):
    return rows(table).with_columns(amount=col("amount").log())


def with_column(table, name, values):
    return table.set_column(table.column_names.index(name), name, values)


def same(found, wanted):
    assert len(set(wanted)) > 3
    np.testing.assert_array_equal(found, wanted)


def test_an_input_gets_the_unit_and_type_of_the_training(new):
    days = with_column(new, "at", new["at"].cast(pa.date32()))
    for table, other in (new, pa.timestamp("ns", "UTC")), (days, pa.timestamp("us")):
        model = trained(rows(table).with_columns(q=col("at").cast("int64")), ["q"])
        wanted = model.predict(pa.table({"q": table["at"].cast(f"int{table['at'].type.bit_width}")}))
        given = with_column(table, "at", table["at"].cast(other))
        for data in (given, given.to_pandas(), given.to_pylist(), rows(given)):
            same(model.predict(data), wanted)
        with pytest.raises(errors.ArgumentError, match="prepared otherwise"):
            model.predict(rows(given).with_columns(q=col("at").cast("int64")))
    model = trained(ready := rows(new).with_columns(at=col("at").cast("date")), ["at"])
    same(model.predict(ready.to_arrow()), model.predict(new))
    model = trained(rows(new).with_columns(q=col("items") * 100), ["q"])
    same(model.predict(with_column(new, "items", new["items"].cast("int8"))), model.predict(new))


def test_a_raw_matrix_has_the_inputs(new):
    model = trained(rows(new).with_columns(w=col("amount").log()), ["w", "plain"])
    amount, plain = new["amount"].to_numpy(), new["plain"].to_numpy()
    wanted = model.predict(np.column_stack([np.log(amount), plain]), prepared=True)
    same(model.predict(np.column_stack([amount, plain]), prepared=False), wanted)
    with pytest.raises(errors.ArgumentError, match="prepared=False for the inputs"):
        model.predict(np.column_stack([amount, plain]))


def test_a_feature_of_a_new_name_is_checked_too(model, new, expected):
    finer, utc = (
        rows(with_column(new, "at", new["at"].cast(pa.timestamp("us", zone)))) for zone in ("Asia/Tokyo", "UTC")
    )
    same(model.predict(prepare(finer)), expected)
    for other in prepare(utc), rows(new).with_columns(hour=col("at").dt.minute()):
        with pytest.raises(errors.ArgumentError, match="prepared otherwise"):
            model.predict(other)
        same(model.predict(other, prepared=False), expected)
        with pytest.raises(errors.ArgumentError, match="in evals, make these rows"):
            trained(prepare(rows(new)), evals=[other])
    newer = prepare(rows(new)).drop("size").join(pa.table({"shop": ["a"], "size": [9.0]}), on="shop")
    for ds in newer, prepare(rows(new)).with_columns(hour=3):
        same(model.predict(ds), model.predict(ds.to_pandas(), prepared=True))


def test_a_column_that_was_replaced_on_the_way_is_not_guessed_at(new, tmp_path):
    table = pa.table({"items": range(10), "w": np.arange(10.0)})
    key = rows(new).with_columns(items=col("items") + 1).join(table, on="items")
    for made in logged(new).with_columns(w=col("amount") * 2), key:
        trained(made.select("w", "plain", "y"), ["w", "plain"]).save(tmp_path / "model")
        model, half = ct.load_model(tmp_path / "model"), made.drop("w")
        for data, prepared in (half, None), (half.to_arrow(), None), (rows(new), None), (new, False):
            same(model.predict(data, prepared=prepared), model.predict(made.to_pandas()))
        for prepared in None, True:
            with pytest.raises(errors.ArgumentError, match="'w' is made from the raw"):
                model.predict(half.to_pandas(), prepared=prepared)
    half = rows(new).with_columns(plain=col("plain").shift(1))
    model = trained(made := half.with_columns(w=col("plain") * 2), ["w"])
    same(model.predict(half.to_pandas(), prepared=True), model.predict(made))


def test_booster_input_prepares(model, new, expected):
    pytest.importorskip("lightgbm")
    frame = new.to_pandas().set_axis(range(5, ROWS + 5))
    assert model.booster_input(frame, prepared=False).index.equals(frame.index)
    for data, prepared in (frame, False), (in_pandas(new), True), (rows(new), None), (rows(new).collect(), None):
        np.testing.assert_allclose(model.booster.predict(model.booster_input(data, prepared=prepared)), expected)
    with pytest.raises(errors.ArgumentError, match="may be either"):
        model.booster_input(frame)


def test_rows_that_are_said_to_be_raw_are_so_whatever_their_record(model, new, expected):
    renamed = rows(new.rename_columns([name.upper() for name in new.column_names]))
    renamed = renamed.rename({name.upper(): name for name in new.column_names})
    for ds in rows(new).with_columns(amount=col("amount").cast("float64")), renamed:
        with pytest.raises(errors.ArgumentError, match="prepared=False"):
            model.predict(ds)
        same(model.predict(ds, prepared=False), expected)


def test_prepared_rows_keep_their_record_on_a_way_through_arrow_or_dask(new, tmp_path):
    model = trained(made := logged(new), ["amount", "plain"])
    wanted, table = model.predict(made.to_pandas(), prepared=True), made.to_arrow()
    assert table.schema == made.schema == new.schema
    for data in table, rows(table), rows(made), rows(made.collect()), ct.import_arrow(table, tmp_path / "store"):
        same(model.predict(data), wanted)
    same(model.predict(rows(with_column(table, "amount", new["amount"]))), wanted)
    assert (
        trained(made, ["amount"], evals=[rows(table)]).best_score
        == trained(made, ["amount"], evals=[made]).best_score
    )
    with pytest.raises(errors.DataError, match="damaged recipe"):
        rows(table.set_column(0, table.field(0).with_metadata({"coltile.preparation": "{"}), table[0]))
    pytest.importorskip("dask.dataframe")
    same(model.predict(ct.from_dask(frame := made.to_dask_dataframe())), wanted)
    frame["amount"] = frame["amount"] * 0 + 20
    same(model.predict(ct.from_dask(frame)), model.predict(frame.compute(), prepared=False))


def test_a_label_that_replaced_a_column_is_made_too(new, tmp_path):
    made = rows(new).with_columns(y=col("y") * 3)
    (fitted := trained(made, ["amount"], evals=[rows(new)])).save(tmp_path / "model")
    model = ct.load_model(tmp_path / "model")
    loss = np.mean((model.predict(new) - 3 * new["y"].to_numpy()) ** 2)
    assert fitted.best_score == pytest.approx(loss)
    for ds, prepared in (rows(new), None), (made, None), (rows(made.to_pandas()), True):
        assert model.evaluate(ds, label="y", metrics="l2", prepared=prepared)["l2"][0].as_py() == pytest.approx(
            loss
        )
    same(*(trained(each, ["amount"], init_model=model).predict(new) for each in (rows(new), made)))


def test_build_prepares_rows_for_the_bins_of_a_store(model, new, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare(rows(raw_table())).bin(model.bins).save("store")
    pq.write_table(new, "raw.parquet")
    in_pandas(new).to_parquet("ready.parquet")
    for name, *flags in ["raw"], ["ready", "--prepared"]:
        assert main(["build", f"{name}.parquet", name, "--bins", "store", *flags]) == 0
        same(model.predict(ct.open_store(name)), expected)


def test_the_estimators_take_raw_rows(new):
    pytest.importorskip("sklearn")
    from coltile.interop.sklearn import Classifier, Regressor

    made, frame = prepare(rows(new)).with_columns(y=col("y") * 3, high=col("y") > 5), new.to_pandas()
    regressor = Regressor(n_estimators=3, n_jobs=1).fit(made, "y", features=FEATURES, eval_set=[(rows(new), "y")])
    wanted = regressor.predict(in_pandas(new), prepared=True)
    same(regressor.predict(frame, prepared=False), wanted)
    assert regressor.model_.best_score == pytest.approx(np.mean((wanted - 3 * frame["y"]) ** 2))
    measured = regressor.model_.evaluate(rows(new), label="y", metrics="l2")
    assert measured["l2"][0].as_py() == pytest.approx(np.mean((wanted - 3 * frame["y"]) ** 2))
    more = Regressor(n_estimators=2, n_jobs=1)
    same(
        *(more.fit(each, "y", features=FEATURES, init_model=regressor).predict(made) for each in (rows(new), made))
    )
    classifier = Classifier(n_estimators=3, n_jobs=1).fit(made, "high", features=FEATURES)
    for method in classifier.predict, classifier.predict_proba, classifier.decision_function:
        np.testing.assert_array_equal(method(frame, prepared=False), method(made))


def logged_by_numpy(table):
    return with_column(table, "amount", pa.array(np.log(table["amount"].to_numpy()), from_pandas=True))


def test_an_append_or_update_never_mixes_scales(new, tmp_path):
    store, wanted = tmp_path / "store", np.log(new["amount"].to_numpy())
    logged(new).save(store)
    for raw in rows(new), rows(new).with_columns(amount=col("amount").fill_null(0)):
        with pytest.raises(errors.ArgumentError, match=r"'amount' took the place.*prepared=False"):
            raw.save(store, mode="append")
    rows(new).save(store, mode="append", prepared=False)
    logged(new).save(store, mode="append", prepared=False)
    stored = rows(logged_by_numpy(new)).save(store, mode="append", prepared=True)
    np.testing.assert_allclose(stored.to_arrow()["amount"], np.tile(wanted, 4))
    model = trained(stored, ["amount"])
    same(model.predict(rows(new)), model.predict(logged_by_numpy(new), prepared=True))

    binned = logged(new).bin(model.bins).save(store, mode="overwrite").codes().to_arrow()
    update = {"mode": "update", "by_position": True}
    with pytest.raises(errors.ArgumentError, match="may be either"):
        rows(new).select("amount").save(store, **update)
    for table, prepared in (new, False), (logged_by_numpy(new), True):
        stored = rows(table).select("amount").save(store, prepared=prepared, **update)
        assert stored.codes().to_arrow().equals(binned)
        same(model.predict(stored), model.predict(rows(new)))
    with pytest.raises(errors.ArgumentError, match="no meaning"):
        rows(new).save(tmp_path / "other", prepared=True)


@pytest.mark.filterwarnings("ignore:.*not made for")
def test_an_append_makes_the_stores_columns_of_the_sources(model, new, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    prepare(rows(new)).bin(model.bins).save("store")
    rows(new).save("store", mode="append", prepared=False)
    pq.write_table(new, "new.parquet")
    pyarrow.csv.write_csv(new, "new.csv")
    assert main(["build", "new.parquet", "store", "--append"]) != 0
    assert "--no-prepared" in capsys.readouterr().err
    for name in "new.parquet", "new.csv":
        assert main(["build", name, "store", "--append", "--no-prepared"]) == 0
    stored = ct.import_csv("new.csv", "store", mode="append", prepared=False)
    same(model.predict(stored), np.tile(expected, 5))
    rows(new).with_columns(month=1).save("months")
    with pytest.raises(errors.ColumnTypeError, match="only the store has column 'month'"):
        rows(new).save("months", mode="append", prepared=False)


def test_an_append_of_an_empty_column_leaves_a_store_raw(new, tmp_path):
    rows(new).save(tmp_path)
    rows(with_column(new, "shop", pa.nulls(ROWS, pa.float64()))).save(tmp_path, mode="append")
    assert len(trained(rows(new).save(tmp_path, mode="append"), ["shop"]).predict(rows(new))) == ROWS


def test_bins_know_that_their_column_replaced_the_sources(new, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = logged(new).with_columns(high=col("y") > 5)
    fitted = made.fit_bins(["amount"])
    store, model = made.bin(fitted).save("store"), trained(made, ["amount"])
    merged = store.histogram(weights="high").merge_bins("high")
    kinds = store.bins, store.collect().bins, model.bins, merged, ct.Bins.from_json(fitted.to_json())
    for bins in fitted, fitted | made.fit_bins(["plain"]), *kinds:
        for raw in rows(new), rows(new).collect():
            with pytest.raises(errors.ArgumentError, match="took the place of a source's column"):
                raw.bin(bins)
        codes = 1 + np.searchsorted(bins["amount"].edges, logged_by_numpy(new)["amount"].drop_null(), "right")
        for table, prepared in (new, False), (logged_by_numpy(new), True):
            binned = rows(table).bin(bins, prepared=prepared)
            np.testing.assert_array_equal(
                binned.codes().to_arrow()["amount"].filter(new["amount"].is_valid()), codes
            )
    same(trained(rows(new).bin(fitted, prepared=False), None).predict(rows(new)), model.predict(rows(new)))
    rows(new).bin(fitted | rows(new).fit_bins(["amount"]))
    pq.write_table(new, "raw.parquet")
    (tmp_path / "bins.json").write_text(fitted.to_json())
    assert main(["build", "raw.parquet", "built", "--bins", "bins.json"]) == 0
    same(model.predict(ct.open_store("built")), model.predict(rows(new)))


def test_from_booster_takes_the_records_of_its_bins(new, tmp_path):
    lightgbm, interop = pytest.importorskip("lightgbm"), importlib.import_module("coltile.interop.lightgbm")
    binned = logged(new).bin(logged(new).fit_bins(["amount"]))
    booster = lightgbm.train({"verbosity": -1, "num_threads": 1}, interop.dataset(binned, label="y"), 3)
    interop.from_booster(booster, binned.bins).save(tmp_path / "model")
    model = ct.load_model(tmp_path / "model")
    same(model.predict(rows(new)), model.predict(logged_by_numpy(new), prepared=True))
    assert model.predict(rows(logged_by_numpy(new)), prepared=True, contribs=True).shape == (ROWS, 2)


def test_a_stale_feature_among_raw_rows_is_made_anew(model, new, expected):
    stale = new.append_column("hour", pa.array(np.zeros(ROWS, np.int64)))
    for data in stale, rows(stale), stale.to_pylist():
        same(model.predict(data, prepared=False), expected)
    same(model.predict(new.drop_columns("distance").append_column("km", new["distance"]), prepared=False), expected)


def test_parquet_that_pyarrow_has_rewritten_keeps_the_record(new, tmp_path):
    model = trained(made := logged(new), ["amount"])
    made.write_parquet(tmp_path / "files")
    read = pq.read_table(tmp_path / "files")
    for table in read, made.to_arrow(), with_column(read, "amount", new["amount"]):
        pq.write_table(table, tmp_path / "again.parquet")
        same(model.predict(ct.read_parquet(tmp_path / "again.parquet")), model.predict(rows(new)))


def test_raw_folds_and_weights_are_prepared(new):
    raw = rows(new)
    made = logged(new).with_columns(y=col("y") * 3, distance=col("distance") * col("distance"))
    options = {"label": "y", "features": ["amount"], "weight": "distance", "num_boost_round": 3}
    found, wanted = (ct.cv(PARAMS, made, folds=[each.split("plain", 0)], **options) for each in (raw, made))
    assert found.scores == wanted.scores
    (model,) = found.models
    loss = np.average((model.predict(raw) - 3 * new["y"].to_numpy()) ** 2, weights=new["distance"].to_numpy() ** 2)
    assert model.evaluate(raw, label="y", weight="distance", metrics="l2")["l2"][0].as_py() == pytest.approx(loss)


def test_a_joined_table_counts_in_the_budget_of_the_scores(new):
    table = pa.table({"items": np.arange(50_000), "far": np.arange(50_000.0)})
    plans = []
    for each in table, table[:9]:
        model = trained(rows(new).join(each, on="items"), ["far"])
        plans.append(query_of(rows(new).with_predictions(model)).plan)
    assert plans[0].cost().fixed_bytes - plans[1].cost().fixed_bytes > table.nbytes


def test_segments_go_by_the_column_that_the_rows_have(new):
    model = trained(rows(new).with_columns(items=col("items") // 3), ["items"])
    losses = (pd.Series(model.predict(rows(new))) - new["y"].to_numpy()) ** 2
    wanted = losses.groupby(new["items"].to_pandas(), dropna=False).mean()
    found = model.evaluate(rows(new), label="y", metrics="l2", by="items")
    assert found["items"].to_pylist() == [*range(9), None]
    np.testing.assert_allclose(found["l2"], wanted)


def test_bins_make_all_their_features_of_raw_rows(model, new, expected):
    same(model.predict(rows(new).bin(model.bins, prepared=False).persist()), expected)


def test_an_update_cannot_lose_the_record_of_a_column_that_is_not_binned(tmp_path):
    values, update = np.arange(1.0, 201), {"mode": "update", "by_position": True}
    raw = ct.from_arrow({"x": values, "y": values}, device="cpu")
    store = raw.with_columns(x=col("x").log()).save(tmp_path / "store")
    model = ct.train({}, store, label="y", num_boost_round=2)
    expected, same = model.predict(store), ct.from_arrow({"x": np.log(values)}, device="cpu")
    with pytest.raises(errors.ArgumentError, match="'x' took the place of a source's column"):
        same.save(tmp_path / "store", **update)
    for given, prepared in (same, True), (raw.select("x"), False):
        updated = given.save(tmp_path / "store", prepared=prepared, **update)
        np.testing.assert_array_equal(model.predict(updated), expected)


def test_rows_that_were_prepared_in_two_zones_share_no_recipe(tmp_path):
    def hours(zone, unit="s"):
        times = pa.array(3600 * np.arange(48), pa.timestamp("s", zone)).cast(pa.timestamp(unit, zone))
        return ct.from_arrow(pa.table({"t": times, "y": np.arange(48)})).with_columns(h=col("t").dt.hour())

    def inputs(ds):
        return ct.train({}, ds, label="y", features=["h"], num_boost_round=1).inputs

    for other, expected in (hours("Asia/Tokyo", "ms"), ["t"]), (hours("UTC"), ["h"]):
        hours("Asia/Tokyo").save(tmp_path / "store", mode="overwrite")
        assert inputs(other.save(tmp_path / "store", mode="append")) == expected
        assert inputs(ct.concat([hours("Asia/Tokyo"), other])) == expected
