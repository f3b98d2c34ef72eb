"""Models that meet other types than those that their bins were fitted on, also through ONNX."""

import datetime
import decimal
import warnings
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import coltile as ct
from coltile import errors
from tests.support.trainers import Trainer, as_matrix, binned

TENTHS = np.arange(1, 21) / 10
NUMBERS = ["bool", "int8", "uint16", "int32", "int64", "float16", "float32", "float64"]


@pytest.fixture(params=["xgboost", "lightgbm"])
def trainer(request):
    return Trainer(request.param)


def fitted(trainer, values, rounds=6, **options):
    """A model that gives each distinct value a score of its own."""
    places = np.tile(np.arange(len(values)), 40)
    table = pa.table({"x": pa.array(values).take(places), "y": places * (-1.0) ** places})
    params = {"learning_rate": 0.9} | (
        {"max_depth": 0} if trainer.name == "xgboost" else {"cat_smooth": 0, "min_data_per_group": 1}
    )
    return trainer.train(binned(table, **options), rounds=rounds, params=params)


@pytest.mark.parametrize("options", [{}, {"categorical": "x"}, {"zero_as_missing": True}])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_decimals_have_the_codes_of_the_narrow_floats_that_they_round_to(device, dtype, options):
    narrow = ct.from_arrow(pa.table({"x": (TENTHS - 1).round(1).astype(dtype)}), device=device)
    bins = narrow.fit_bins(**options)
    wide = np.where(TENTHS == 1, 1e-60, (TENTHS - 1).round(1))
    expected = narrow.bin(bins).codes().to_arrow()["x"].to_pylist()
    assert len(set(expected)) == 20
    exact = pa.array([decimal.Decimal(f"{value:.1f}") for value in wide])
    for column in (pa.array(wide), pa.array(wide).dictionary_encode(), exact):
        assert (
            ct.from_arrow(pa.table({"x": column}), device=device).bin(bins).codes().to_arrow()["x"].to_pylist()
            == expected
        )


@pytest.mark.parametrize("options", [{}, {"categorical": "x"}])
def test_a_model_of_float32_scores_the_same_decimals_as_float64(trainer, options):
    model = fitted(trainer, TENTHS.astype(np.float32), **options)
    expected, wide = model.predict(pa.table({"x": TENTHS.astype(np.float32)})), pa.table({"x": TENTHS})
    assert len(set(expected)) == 20
    for data in (wide, wide.to_pandas(), wide.to_pylist()):
        np.testing.assert_array_equal(model.predict(data), expected)
    np.testing.assert_allclose(trainer.raw(model.booster, model.booster_input(wide)), expected, atol=1e-5)


def around(values, dtype):
    """Numbers of `dtype` on and beside the values, and beside the points at which narrower floats round."""
    pool = [values.astype(np.float64)]
    with np.errstate(over="ignore", invalid="ignore"):
        for narrow in (np.float16, np.float32):
            near = values.astype(narrow)
            for side in (-np.inf, np.inf):
                pool.append((near.astype(np.float64) + np.nextafter(near, narrow(side)).astype(np.float64)) / 2)
        pool = np.concatenate(pool)
        pool = np.nan_to_num(pool, posinf=1e30, neginf=-1e30).astype(dtype)
        if pool.dtype.kind != "f":
            return pool if dtype == "bool" else np.concatenate([pool - 1, pool, pool + 1])
        pool = np.concatenate([pool, *(np.nextafter(pool, pool.dtype.type(side)) for side in (-np.inf, np.inf))])
    # LightGBM reads these as 0.
    return pool[(pool == 0) | (np.abs(pool.astype(np.float64)) > 1e-35)]


@pytest.mark.parametrize("trained_on", NUMBERS)
def test_predict_equals_the_booster_for_every_type_of_number(trainer, trained_on):
    values = np.array([0, 0.1, 0.7, 1, 2, 3, 7.3, 100, -0.3, -1, -5, 2049, 2**24, 10**9 + 1, 10**12])
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.unique(values.astype(trained_on))
    model = fitted(trainer, values)
    for dtype in NUMBERS:
        x = around(np.concatenate([values, model.bins["x"].edges]), dtype)
        expected = trainer.raw(model.booster, x.astype(dtype if dtype == "float32" else np.float64)[:, None])
        table, frame = pa.table({"x": x}), pd.DataFrame({"x": x})
        np.testing.assert_array_equal(trainer.raw(model.booster, model.booster_input(frame)), expected)
        ds, scalars = ct.from_arrow(table, device="cpu"), [{"x": value} for value in x]
        polars = [pytest.importorskip("polars").DataFrame({"x": x})] if find_spec("polars") else []
        for data in (table, frame, *polars, ds, ds.collect(), table.to_pylist(), scalars):
            np.testing.assert_allclose(model.predict(data, binned=False), expected, atol=1e-4, err_msg=dtype)


@pytest.mark.parametrize(
    ("trained_on", "others"),
    [
        (pa.date32(), [pa.date64(), pa.timestamp("s"), pa.timestamp("ns")]),
        (pa.timestamp("s"), [pa.date32(), pa.timestamp("us")]),
        (pa.timestamp("ms", "UTC"), [pa.timestamp("s", "Asia/Tokyo"), pa.timestamp("ns", "UTC")]),
        (pa.duration("s"), [pa.duration("ns")]),
    ],
    ids=str,
)
def test_predict_equals_the_booster_for_every_unit_of_time(trainer, trained_on, others):
    def times(seconds, type):
        plain = pa.duration("s") if pa.types.is_duration(type) else pa.timestamp("s", getattr(type, "tz", None))
        return pa.array(seconds, pa.int64()).cast(plain).cast(type, safe=False)

    days = 86_400 * np.arange(-3, 9)
    model = fitted(trainer, times(days, trained_on))
    expected = model.predict(pa.table({"x": times(days, trained_on)}))
    assert len(set(expected)) == len(days)
    for type in (trained_on, *others):
        np.testing.assert_array_equal(model.predict(pa.table({"x": times(days, type)})), expected)
        rows = pa.table({"x": times([*(days - 1), *days, *(days + 40_000), None], type)})
        theirs = trainer.raw(model.booster, model.booster_input(rows))
        for data in (rows, rows.to_pandas(), rows.to_pylist()):
            np.testing.assert_allclose(model.predict(data), theirs, atol=1e-5)


def test_zoned_and_naive_times_do_not_meet():
    noon = [datetime.datetime(2024, 1, day, 12) for day in (1, 2)]
    types = [pa.timestamp("s"), pa.timestamp("s", "America/New_York")]
    naive, zoned = (ct.from_arrow(pa.table({"t": pa.array(noon, type)}), device="cpu") for type in types)
    days = ct.from_arrow(pa.table({"t": [time.date() for time in noon]}), device="cpu")
    for first, second in [(naive, zoned), (zoned, naive), (days, zoned), (zoned, days)]:
        with pytest.raises(errors.ColumnTypeError, match="only one has a time zone"):
            first.bin(second.fit_bins())


@pytest.mark.parametrize(
    "labels",
    [
        ["ash", "émeu", "oak"],
        [b"\xff", b"a", b"b"],
        [-5, 3, 10**10],
        [False, True],
        [0.5, 1.5, 2.5],
        [datetime.date(2024, 1, n) for n in (1, 2, 3)],
    ],
    ids=lambda labels: type(labels[0]).__name__,
)
def test_booster_input_serves_any_kind_of_category(trainer, labels):
    model = fitted(trainer, labels, categorical="x")
    column = pa.array([*labels[::-1], None])
    for each in (column, column.dictionary_encode(), column[:1], pa.nulls(2)):
        rows = pa.table({"other": np.zeros(len(each)), "x": each})
        np.testing.assert_allclose(
            trainer.raw(model.booster, model.booster_input(rows)), model.predict(rows), atol=1e-5
        )
    assert len(set(model.predict(pa.table({"x": labels})))) == len(labels)


def test_booster_input_serves_labels_that_share_a_code(trainer):
    with warnings.catch_warnings(action="ignore"):
        model = fitted(trainer, ["ash", "elm", "ash", "elm", "oak", "yew"], max_categories=2, other=True)
    rows = pa.table({"x": ["yew", "box", "ash", None, "elm"]})
    found = trainer.raw(model.booster, model.booster_input(rows))
    np.testing.assert_allclose(found, model.predict(rows), atol=1e-5)
    assert found[0] == found[1] != found[2]


def test_booster_input_keeps_the_index_and_drops_what_the_bins_call_missing(trainer):
    table = pa.table({"a[0]": [0, 1, 2] * 50, "tree": ["ash", "elm", "oak"] * 50, "y": [9.0, 1.0, 2.0] * 50})
    model = trainer.train(ds := binned(table, zero_as_missing=True))
    frame = pd.DataFrame({"tree": ["box", "elm"], "a[0]": [0, 1]}, index=[7, 3])
    given = model.booster_input(frame)
    assert (list(given.columns), list(given.index)) == (["a%5B0%5D", "tree"], [7, 3])
    assert given.isna().to_numpy().tolist() == [[True, True], [False, False]]
    np.testing.assert_allclose(trainer.raw(model.booster, given), model.predict(frame), atol=1e-5)
    ranges = binned(table, max_bins=2)
    for codes in (ranges, ranges.collect(), ds.codes()):
        with pytest.raises(errors.ColumnTypeError, match="holds codes"):
            model.booster_input(codes)


def through_onnx(trainer, booster, matrix):
    tools, runtime = pytest.importorskip("onnxmltools"), pytest.importorskip("onnxruntime")
    types = [("rows", tools.convert.common.data_types.FloatTensorType([None, matrix.shape[1]]))]
    if trainer.name == "xgboost":
        booster = booster.copy()
        booster.feature_names = None
    exported = getattr(tools, f"convert_{trainer.name}")(booster, initial_types=types)
    session = runtime.InferenceSession(exported.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {"rows": matrix.astype(np.float32)})[0].ravel()


@pytest.mark.parametrize("dtype", NUMBERS)
def test_onnx_gives_the_boosters_scores_on_float32(trainer, dtype):
    values = np.unique(np.array([0, 0.1, 1, 2, 3, 7.3, 100]).astype(dtype))
    model = fitted(trainer, [*pa.array(values), pa.scalar(None, dtype)])
    x = np.append(around(values, "float32"), np.float32([np.nan, np.inf, -np.inf]))
    found = through_onnx(trainer, model.booster, x[:, None])
    np.testing.assert_allclose(found, model.predict(pa.table({"x": x})), atol=1e-4)


def test_chosen_edges_that_onnx_would_blur_are_told_and_the_remedy_works():
    trainer, x = Trainer("lightgbm"), np.tile([0.05, 0.1, 24, 25, 26], 50)
    ds = ct.from_arrow(pa.table({"x": x, "y": x}), device="cpu")
    narrow = ds.with_columns(x=ct.col("x").cast("float32"))
    told, mended = (trainer.train(each.bin(each.fit_bins("x", edges={"x": [0.1, 25]}))) for each in (ds, narrow))
    with pytest.warns(ct.ColtileWarning, match="'x', an export that rounds thresholds to float32"):
        np.testing.assert_allclose(told.booster.predict(x[:, None]), told.predict(ds))
    with warnings.catch_warnings(action="error", category=ct.ColtileWarning):
        np.testing.assert_allclose(through_onnx(trainer, mended.booster, x[:, None]), told.predict(ds), atol=1e-4)


@pytest.mark.slow
def test_onnx_gives_the_boosters_scores_on_the_flights(trainer, flights_table):
    features = ["month", "day", "sched_dep_time", "distance", "temp", "wind_gust", "pressure", "precip"]
    table = flights_table[::20].select(features + ["carrier"] * (trainer.name == "lightgbm"))
    table = table.append_column("y", flights_table["arr_delay"][::20].fill_null(0))
    model = trainer.train(binned(table), rounds=20)
    found = through_onnx(trainer, model.booster, as_matrix(table, model.bins))
    np.testing.assert_allclose(found, model.predict(table), atol=1e-3)
