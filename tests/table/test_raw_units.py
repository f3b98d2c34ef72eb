"""Codes are never taken for values: a question in raw units gets the source's answer, or is told."""

import datetime
import operator
import re
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

import coltile as ct
from coltile import ColtileWarning, col
from coltile.errors import ArgumentError, ColumnTypeError

pytestmark = pytest.mark.filterwarnings("error::coltile.ColtileWarning")

COMPARISONS = {
    operator.lt: pc.less,
    operator.le: pc.less_equal,
    operator.gt: pc.greater,
    operator.ge: pc.greater_equal,
    operator.eq: pc.equal,
    operator.ne: pc.not_equal,
}


def binned(table, device="cpu", **options):
    """All columns binned, beside the row numbers."""
    ds = ct.from_arrow(pa.table(table).append_column("row", [np.arange(len(pa.table(table)))]), device=device)
    return ds.bin(ds.fit_bins(pa.table(table).column_names, **options))


def rows(ds):
    return ds.select("row").to_arrow()["row"].to_pylist()


@pytest.fixture(scope="module")
def flights(flights_folder, tmp_path_factory):
    ds = ct.read_parquet(flights_folder, device="cpu")
    path = tmp_path_factory.mktemp("raw") / "store"
    ds.bin(ds.fit_bins(["distance", "hour", "pressure", "carrier", "dep_delay"])).save(path)
    return ct.open_store(path, device="cpu")


def test_the_flights_give_their_true_rows(flights, flights_table):
    frame = flights_table.to_pandas()
    assert flights.filter(col("distance").raw() > 1000).count() == (frame.distance > 1000).sum()
    assert flights.filter(col("hour").raw() >= 12).count() == (frame.hour >= 12).sum()
    assert flights.filter(col("pressure").is_null()).count() == frame.pressure.isna().sum() > 0
    assert flights.filter(col("carrier") == "UA").count() == (frame.carrier == "UA").sum()
    assert flights.filter(~col("carrier").is_in(["UA", "??"])).count() == (frame.carrier != "UA").sum()
    restored = flights.with_columns(km=col("distance").raw() * 1.6, name=col("carrier").raw()).to_arrow()
    np.testing.assert_array_equal(restored["km"], frame.distance * 1.6)
    assert restored["name"].to_pylist() == frame.carrier.tolist()


def test_a_bare_binned_column_is_its_codes_and_is_told(flights):
    codes = flights.select("hour").to_arrow()["hour"].to_numpy()
    with pytest.warns(ColtileWarning, match=r"col\('hour'\).raw\(\).*col\('hour'\).codes\(\)") as told:
        late = flights.filter(col("hour") >= 12)
    assert told[0].filename == __file__
    assert late.count() == flights.filter(col("hour").codes() >= 12).count() == (codes >= 12).sum()
    for expr in (col("hour"), col("hour").fill_null(0), col("hour").shift(1), col("hour").is_in([5]), -col("hour")):
        with pytest.warns(ColtileWarning, match="stands for its codes"):
            flights.with_columns(new=expr)


def test_a_threshold_inside_a_bin_names_edges_that_work(flights, flights_table):
    with pytest.raises(ArgumentError, match="inside a bin") as refusal:
        flights.filter(col("pressure").raw() < 1012.345)
    for edge in map(float, re.search(r"edges are (\S+) and (\S+),", str(refusal.value)).groups()):
        assert abs(edge - 1012.345) < 1
        below = pc.sum(pc.less(flights_table["pressure"], edge)).as_py()
        assert flights.filter(col("pressure").raw() < edge).count() == below
        assert flights.split("pressure", edge, missing="right")[0].count() == below
    with pytest.raises(ArgumentError, match="each hold a range"):
        flights.with_columns(twice=col("pressure").raw() * 2)


def test_ten_midnights_split_at_a_midnight(device):
    days = [datetime.datetime(2024, 1, day) for day in range(1, 11)]
    ds = binned({"t": pa.array(days, pa.timestamp("s"))}, device)
    assert [side.count() for side in ds.split("t", days[4])] == [4, 6]
    assert rows(ds.filter(col("t") < days[4])) == [0, 1, 2, 3]
    assert rows(ds.filter(col("t") == days[4])) == [4]
    assert ds.with_columns(t=col("t") + datetime.timedelta(days=1)).to_arrow()["t"][0].as_py() == days[1]


def test_a_binned_flag_is_a_predicate(device):
    ds = binned({"flag": [True, False, None, True]}, device)
    assert rows(ds.filter(col("flag"))) == [0, 3]
    assert rows(ds.filter(~col("flag"))) == [1]
    assert rows(ds.filter(col("flag") | col("flag").is_null())) == [0, 2, 3]


def test_raw_leaves_an_unbinned_column_alone_and_codes_refuses_it():
    ds = binned({"x": [1, 2, 3]})
    assert rows(ds.filter(col("row").raw() > 0)) == [1, 2]
    with pytest.raises(ColumnTypeError, match="not binned"):
        ds.filter(col("row").codes() > 0)
    with pytest.raises(ColumnTypeError, match="follow col"):
        (col("x") + 1).raw()


def test_what_hides_in_the_missing_code_is_told():
    sparse = binned({"x": [0, 0, 3, None, 5]}, zero_as_missing=True)
    assert rows(sparse.filter(col("x").raw() > 3)) == [4]
    for predicate in (col("x").raw() < 4, col("x").is_null(), ~(col("x").raw() > 3), col("x").raw() == 0):
        with pytest.raises(ArgumentError, match="zero_as_missing"):
            sparse.filter(predicate)
    with_nan = binned({"x": [1.0, np.nan, None, 2.0]})
    assert rows(with_nan.filter(col("x").raw() > 1)) == [3]
    with pytest.warns(ColtileWarning, match="had NaN"):
        assert rows(with_nan.filter(col("x").is_null())) == [1, 2]
    with pytest.warns(ColtileWarning, match="max_categories"):
        capped = binned({"s": ["a", "a", "b", "c", "c"]}, max_categories=2)
    assert rows(capped.filter(col("s") == "a")) == [0, 1]
    for predicate in (col("s") == "b", col("s") != "a", col("s").is_null()):
        with pytest.warns(ColtileWarning, match="labels that its bins lack"):
            capped.filter(predicate)
    with pytest.warns(ColtileWarning, match="go left with its nulls"):
        capped.split("s", {"a"})
    with pytest.warns(ColtileWarning, match="zeros go right"):
        sparse.split("x", 5, missing="right")
    assert rows(capped.split("s", {"a"}, missing="right")[0]) == [0, 1]


def test_bins_from_other_rows_are_told_unless_an_edge_decides(tmp_path):
    ds = ct.from_arrow(pa.table({"x": [10, 20, 30, 25], "row": range(4)}))
    early = ds.slice(0, 3)
    bins = early.fit_bins(["x"])
    assert rows(early.sample(1.0).bin(bins).filter(col("x").raw() > 22)) == [2]
    changed = early.with_columns(x=col("x") + 3).bin(bins)
    appended = early.bin(bins).save(tmp_path / "store")
    with warnings.catch_warnings(action="ignore"):
        appended = ds.bin(bins).save(tmp_path / "store", mode="append")
    for other in (ds.bin(bins), changed, appended):
        with pytest.warns(ColtileWarning, match="not known to have been fitted on these rows"):
            other.filter(col("x").raw() > 22)
        with pytest.warns(ColtileWarning, match="not known to have been fitted on these rows"):
            other.split("x", 22)
    assert rows(ds.bin(bins).filter(col("x").raw() >= 20)) == [1, 2, 3]


def test_a_function_that_gets_codes_for_numbers_is_told():
    ds = binned({"x": [10, 20], "s": ["a", "b"]})
    with pytest.warns(ColtileWarning, match="passes its codes"):
        ds.map_batches(lambda columns: {"y": columns["x"]}, reads="x", adds={"y": "int64"})
    raw = ds.with_columns(x=col("x").raw())
    summed = raw.map_batches(lambda columns: {"y": columns["x"] + columns["s"]}, reads=["x", "s"], adds={"y": "i8"})
    assert summed.to_arrow()["y"].to_pylist() == [11, 22]


def test_a_key_in_ranges_is_told():
    ds = binned({"id": np.arange(1_000)})
    for draw in (lambda: ds.sample(0.5, key="id"), lambda: ds.kfold(2, key="id")):
        with pytest.warns(ColtileWarning, match="count as one group"):
            draw()
    names = ct.from_arrow(pa.table({"id": ["a", "b", "c"]}))
    assert names.bin(names.fit_bins()).sample(1.0, key="id").count() == 3
    with pytest.warns(ColtileWarning, match="labels that its bins lack"):
        names.bin(names.slice(0, 1).fit_bins()).kfold(2, key="id")


def random_column(rng, kind, size):
    numbers = rng.integers(-6, 7, size) * int(rng.choice([1, 3]))
    values = {
        "int": numbers,
        "large": numbers + 2**40,
        "float32": (numbers / 10).astype(np.float32),
        "float64": numbers / 10,
        "nan": np.where(numbers == 3, np.nan, numbers / 4),
        "time": (numbers * 86_400 + 1_700_000_000).astype("M8[s]"),
        "text": np.array([f"n{number}" for number in numbers]),
    }[kind]
    return pa.array(values, mask=rng.random(size) < 0.1)


def random_test(rng, column, thresholds):
    """A predicate on "x", and pyarrow's answer to it."""
    some = [thresholds[place] for place in rng.integers(len(thresholds), size=2)]
    scalars = [pa.scalar(value).cast(column.type) for value in some]
    match rng.integers(6):
        case 0:
            return col("x").raw().is_null(), column.is_null()
        case 1:
            return col("x").raw().is_in(some), pc.or_(*(pc.equal(column, scalar) for scalar in scalars))
        case 2:
            (first, a), (second, b) = (random_test(rng, column, thresholds) for _ in range(2))
            return (first | second, pc.or_kleene(a, b)) if rng.random() < 0.5 else (~first, pc.invert(a))
    compare = list(COMPARISONS)[rng.integers(4 if pa.types.is_string(column.type) else 0, 6)]
    return compare(col("x").raw(), some[0]), COMPARISONS[compare](column, scalars[0])


@settings(max_examples=150)
@given(seed=st.integers(0, 2**32))
def test_a_filter_in_raw_units_equals_that_on_the_source_or_is_told(device, seed):
    rng = np.random.default_rng(seed)
    kind = rng.choice(["int", "large", "float32", "float64", "nan", "time", "text"])
    column = random_column(rng, kind, 40)
    ds = ct.from_arrow(pa.table({"x": column, "row": np.arange(40)}), device=device)
    options = {
        "max_bins": int(rng.choice([4, 255])),
        "max_categories": int(rng.choice([4, 99, 99])),
        "categorical": ["x"] * int(kind != "nan" and rng.random() < 0.2),
        "zero_as_missing": bool(rng.random() < 0.2),
    }
    with warnings.catch_warnings(action="ignore"):
        # Only a fit can see NaN, which is otherwise missing by definition.
        bins = (ds.slice(0, 10) if rng.random() < 0.3 and kind != "nan" else ds).fit_bins(["x"], **options)
    thresholds = [value for value in random_column(rng, kind, 9).drop_null().to_pylist() if value == value]
    thresholds += [] if bins["x"].categorical else bins["x"].edges.tolist()
    for _ in range(6):
        predicate, expected = random_test(rng, column, thresholds)
        try:
            found = rows(ds.bin(bins).filter(predicate))
        except (ArgumentError, ColtileWarning):
            event("told")
        else:
            event("answered")
            assert found == pc.indices_nonzero(expected.fill_null(False)).to_pylist(), predicate


def test_bins_that_meet_a_finer_type_decide_only_at_their_edges():
    bins = ct.from_arrow(pa.table({"x": range(100)})).fit_bins(max_bins=4)
    ds = ct.from_arrow(pa.table({"x": [24.5, 25.0, 49.5], "row": range(3)})).bin(bins)
    assert rows(ds.filter(col("x").raw() >= 25)) == [1, 2]
    for predicate in (col("x").raw() > 24, col("x").raw() >= 24.2):
        with pytest.raises(ArgumentError, match="inside a bin"):
            ds.filter(predicate)
