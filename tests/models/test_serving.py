"""Scoring single records, in a process that has neither Dask nor the trainer."""

import datetime
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import coltile as ct
from coltile import errors
from coltile.interop import lightgbm, xgboost
from coltile.models.records import RecordReader
from tests.data import release1
from tests.support.kernels import python

UTC = datetime.UTC
FITTED = {
    "double": pa.array([-1.5, 0.0, 0.1, 0.2, 7.0, 1e300]),
    "single": pa.array([-1.5, 0.0, 0.1, 0.2, 0.7, 7.0], pa.float32()),
    "half": pa.array(np.array([0.1, 0.2, 7.0], np.float16)),
    "small": pa.array([-3, 0, 1, 7], pa.int8()),
    "large": pa.array([0, 2**53, 2**53 + 1, 2**63, 2**64 - 1], pa.uint64()),
    "flag": pa.array([False, True]),
    "text": pa.array(["", "ash", "émeu"]),
    "bytes": pa.array([b"ash", b"\xff", "émeu".encode()]),
    "zoned": pa.array([0, 1500, 86_400_000], pa.timestamp("ms", "Asia/Tokyo")),
    "naive": pa.array([0, 1, 1000, 86_400 * 10**9], pa.timestamp("ns")),
    "day": pa.array([0, 1, 5], pa.date32()),
    "clock": pa.array([0, 60, 3600], pa.time32("s")),
    "span": pa.array([-5, 0, 1000], pa.duration("ms")),
    "nothing": pa.nulls(3),
}
VALUES = [
    *(None, True, False, -3, 0, 1, 7, 2**53, 2**53 + 1, -(2**63), 2**63, 2**64 - 1),
    *(-1.5, -0.0, 0.0, 0.1, 0.15, 0.2, 0.7, 1.0, 7.0, 1e300, float("inf"), -float("inf")),
    *(np.float32(0.1), np.float32(0.7), np.float16(0.2), np.float64(0.1), np.int8(-3), np.True_),
    *(Decimal("0.1"), Decimal(7), "", "ash", "émeu", "oak", np.str_("ash"), b"ash", b"\xff"),
    *(
        datetime.datetime(1970, 1, 2),
        datetime.datetime(1970, 1, 1, 0, 0, 1, 500_000, UTC),
        datetime.date(1970, 1, 2),
    ),
    *(np.datetime64(1, "ns"), np.datetime64(1, "ms"), datetime.time(0, 1), datetime.timedelta(seconds=1)),
    np.timedelta64(-5, "ms"),
]


@pytest.mark.parametrize("options", [{}, {"zero_as_missing": True}, {"categorical": "x"}, {"max_bins": 2}], ids=str)
@pytest.mark.parametrize("fitted", FITTED)
def test_a_value_gets_the_code_that_it_gets_in_a_table(fitted, options):
    table = pa.table({"x": FITTED[fitted]})
    bins = ct.from_arrow(table.append_column("n", [range(len(table))]), device="cpu").fit_bins(**options)
    bins = ct.Bins({"x": bins["x"]})
    reader = RecordReader(bins, ())

    def outcome(find_code):
        try:
            return find_code()
        except ct.ColtileError as error:
            return type(error)

    for value in VALUES:
        column = pa.array([value], pa.uint64() if type(value) is int and value >= 2**63 else None)
        store = ct.from_arrow(pa.table({"x": column}), device="cpu").collect()
        expected = outcome(lambda: store.bin(bins)["x"].values[0])  # noqa: B023
        assert outcome(lambda: reader.read([{"x": value}], None)[0].item()) == expected, value  # noqa: B023
    missing = [None, float("nan"), np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT"), pa.scalar(None)]
    assert not reader.read([{"x": value} for value in missing], None)[0].any()


def test_pandas_times_keep_their_nanoseconds():
    bins = ct.from_arrow(pa.table({"x": FITTED["naive"]}), device="cpu").fit_bins()
    records = [{"x": pd.Timestamp(ticks)} for ticks in (0, 1, 1000)]
    assert RecordReader(bins, ()).read(records, None)[0].tolist() == [[1, 2, 3]]


@pytest.fixture(params=["xgboost", "lightgbm"])
def name(request):
    return request.param


@pytest.fixture
def model(name):
    return ct.load_model(release1.FOLDER / f"{name}.model")


@pytest.fixture
def expected(name):
    return json.loads((release1.FOLDER / "expected.json").read_text())["predictions"][name]


def test_dicts_and_rows_give_the_first_releases_scores(model, expected):
    table = release1.scored_rows()
    records, frame = table.to_pylist(), table.to_pandas()
    for place, score in enumerate(expected):
        for record in records[place] | {"other": object(), 3: None}, frame.iloc[place]:
            assert model.predict(record).tolist() == pytest.approx([score], rel=1e-6)
    assert model.predict(records * 9).tolist() == model.predict(table).tolist() * 9
    assert model.predict([]).shape == (0,)
    for options in {"margin": True}, {"contribs": True}:
        np.testing.assert_array_equal(
            model.predict(records, **options), model.predict(table, **options), strict=True
        )


def test_tables_of_other_types_can_follow_each_other(model):
    table = release1.scored_rows()
    floats = table.set_column(1, "count", table["count"].cast("float32"))
    nulls = table.set_column(1, "count", pa.nulls(len(table)))
    for rows in table, floats, nulls, table:
        np.testing.assert_array_equal(model.predict(rows), model.predict(rows.to_pylist()))


def test_records_of_codes_are_not_taken_for_values(model, expected):
    codes = ct.from_arrow(release1.scored_rows()).bin(model.bins).codes().to_arrow()
    row = codes.to_pandas().iloc[1]
    assert model.predict(codes.to_pylist(), binned=True) == pytest.approx(expected, rel=1e-6)
    assert model.predict(row, binned=True) == pytest.approx(expected[1:2], rel=1e-6)
    with pytest.raises(errors.ArgumentError, match="type of its codes"):
        model.predict(row)
    with pytest.raises(errors.ArgumentError, match="'wood' must be a code from 0 to 3"):
        model.predict(row.to_dict() | {"wood": 4}, binned=True)


def test_a_frames_misspelt_column_is_suggested(model):
    pytest.importorskip("pandas")
    frame = release1.scored_rows().to_pandas().rename(columns={"size": "sise"})
    with pytest.raises(KeyError, match="'size'; did you mean 'sise'"):
        model.predict(frame)


def test_bad_records_are_refused(model):
    good = release1.scored_rows().to_pylist()[0]
    for data, message in [
        (
            {"sise" if name == "size" else name: value for name, value in good.items()},
            "'size'; did you mean 'sise'",
        ),
        ([good, {}], "no column 'size'; there are no columns"),
        (good | {"size": "1.5"}, "'size' has type string"),
        (good | {"wood": 1.5}, "'wood' has type double"),
        (good | {"size": [1, 2]}, "'size' has several"),
        (good | {"size": object()}, "not a value"),
        (good | {"count": 10**30}, "not a value"),
        ([[1.0, 2, 3, "oak"]], "must hold dicts, not list"),
        (pd.Series([1, 2], ["size", "size"]), "two values named 'size'"),
    ]:
        with pytest.raises(ct.ColtileError, match=message):
            model.predict(data)


def test_threads_can_share_a_new_model(model, expected):
    records = release1.scored_rows().to_pylist()
    with ThreadPoolExecutor(8) as pool:
        scores = list(pool.map(model.predict, [*records, records * 9] * 30))
    assert np.concatenate(scores) == pytest.approx(expected * 300, rel=1e-6)


def test_a_loaded_model_can_do_all_that_its_trainers_can(model, name, tmp_path):
    module, rows = {"xgboost": xgboost, "lightgbm": lightgbm}[name], release1.scored_rows()
    own = module.load(release1.FOLDER / f"{name}.model")
    assert (repr(model), model.feature_names, type(model.booster)) == (
        repr(own),
        own.feature_names,
        type(own.booster),
    )
    model.save(tmp_path / "model")
    for copy in module.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(copy.predict(rows), own.predict(rows))
    ds, earlier = (
        ct.from_arrow(release1.training_rows()).bin(model.bins),
        "xgb_model" if module is xgboost else "init_model",
    )
    first, second = (
        module.train(release1.PARAMETERS[name], ds, label="y", num_boost_round=1, **{earlier: each})
        for each in (model, own)
    )
    np.testing.assert_array_equal(first.predict(rows), second.predict(rows))


SERVER = """
import datetime, sys
import coltile as ct, pyarrow as pa
record = {"size": 6.25, "count": 3, "day": datetime.date(2022, 1, 23), "wood": "elm"}
for path in sys.argv[1:]:
    model = ct.load_model(path)
    print(model.predict(record)[0], model.predict(pa.Table.from_pylist([record] * 50))[49])
assert not {"dask", "distributed", "xgboost", "lightgbm", "catboost"} & set(sys.modules)
"""


@pytest.mark.slow
def test_a_server_imports_neither_dask_nor_a_trainer():
    scores = json.loads((release1.FOLDER / "expected.json").read_text())["predictions"]
    printed = python("-c", SERVER, *(str(release1.FOLDER / f"{name}.model") for name in scores))
    assert list(map(float, printed.split())) == pytest.approx(
        [each[1] for each in scores.values() for _ in range(2)]
    )
