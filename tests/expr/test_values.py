"""Codes are never taken for values: a question gets the source's answer, or is refused."""

import datetime
import operator
import re
from functools import partial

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
    """All columns binned, beside the row numbers, and with their raw values gone."""
    ds = ct.from_arrow(pa.table(table).append_column("row", [np.arange(len(pa.table(table)))]), device=device)
    return ds.bin(ds.fit_bins(pa.table(table).column_names, **options)).persist()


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


def test_a_name_means_values_and_codes_are_asked_for(device):
    ds = binned({"x": np.arange(0, 2000, 10)}, device)
    assert ds.filter(col("x") > 1000).count() == ds.filter(col("x").raw() > 1000).count() == 99
    assert ds.filter(col("x").codes() > 150).count() == ds.codes().filter(col("x") > 150).count() == 50
    for expr in (col("x"), col("x").fill_null(0), col("x").rolling(1).sum(), col("x").clip(0), abs(-col("x"))):
        assert ds.with_columns(y=expr).to_arrow()["y"].to_pylist() == list(range(0, 2000, 10))
    assert ds.codes().bins is None and ds.collect().codes().bins is None


def test_the_raw_column_answers_for_as_long_as_the_plan_has_it(device):
    ds = ct.from_arrow({"x": np.arange(1000) / 8, "row": np.arange(1000)}, device=device)
    ranges = ds.bin(ds.fit_bins("x", max_bins=4))
    detours = [
        ranges.rename({"x": "y", "row": "x"}).rename({"y": "x", "x": "row"}),
        ranges.with_columns(before=col("x").shift(1)),
        ranges.filter(col("row") >= 0).take(np.arange(1000)),
        ct.concat([ranges.slice(0, 10), ranges.slice(10, None)]),
        ranges.bin(ds.fit_bins("x", max_bins=7)),
    ]
    for each in (ranges, *detours):
        assert rows(each.filter(col("x") * 8 == 333)) == [333] and "x" in each.bins
    with pytest.raises(ArgumentError, match="each hold a range"):
        ranges.persist().filter(col("x") * 8 == 333)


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


def test_what_hides_in_the_missing_code_is_refused(device):
    sparse = binned({"x": [0, 0, 3, None, 5]}, device, zero_as_missing=True)
    assert rows(sparse.filter(col("x") > 3)) == [4]
    for predicate in (col("x") < 4, col("x").is_null(), ~(col("x") > 3), col("x") == 0):
        with pytest.raises(ArgumentError, match="zero_as_missing"):
            sparse.filter(predicate)
    assert rows(binned({"x": [1.0, np.nan, None, 2.0]}, device).filter(col("x").is_null())) == [1, 2]


def test_categories_that_the_bins_lack_are_answered_for_or_refused(device, tmp_path):
    ds = ct.from_arrow({"c": ["a", "b", "z", None, "y"], "row": range(5)}, device=device)
    bins = ds.slice(0, 2).fit_bins("c")
    assert rows(ds.bin(bins).filter(col("c") != "a")) == [1, 2, 4]
    lost = ds.bin(bins).save(tmp_path / "lost")
    assert rows(lost.filter(col("c") == "a")) == rows(lost.split("c", {"a"}, missing="right")[0]) == [0]
    questions = [lost.filter(test) for test in (col("c") != "a", col("c") == "z", col("c").is_null())]
    for question in (*questions, lost.kfold(2, key="c")[0][0], lost.split("c", {"a"})[0]):
        with pytest.raises(
            ArgumentError, match=r"'c' .* may stand for values that its bins lack: keep an unbinned"
        ):
            question.count()
    # A save finds out that these bins lose nothing of other rows.
    whole = ds.take([0, 1, 3]).bin(ct.Bins.from_json(bins.to_json())).save(tmp_path / "whole")
    assert rows(whole.filter(col("c").is_null())) == [3]


@pytest.mark.slow
def test_categories_past_the_limit_are_not_null():
    ds = binned({"id": np.arange(70_000).astype(str)})
    assert ds.filter(col("id").is_null()).count() == 0 == ds.to_arrow()["id"].null_count
    assert ds.to_arrow()["id"].to_pylist().count("(other)") == 4_465


def test_a_value_between_the_fitted_ones_ends_what_the_codes_tell(tmp_path):
    ds = ct.from_arrow({"x": [10, 30, 20], "row": range(3)})
    bins = ds.slice(0, 2).fit_bins("x")
    first = ds.slice(0, 2).bin(bins).save(tmp_path / "store")
    assert first.to_arrow()["x"].to_pylist() == [10, 30]
    assert ds.bin(bins).to_arrow()["x"].to_pylist() == [10, 30, 20]
    with pytest.warns(ColtileWarning, match="1 in 'x'"):
        appended = ds.slice(2, 3).save(tmp_path / "store", mode="append")
    shifted = ds.slice(0, 2).with_columns(x=col("x") + 3)
    alike = ct.concat([first, shifted.slice(0, 1).bin(bins).persist(), ds.slice(2, 3).bin(bins)])
    for other in (appended, ct.open_store(tmp_path / "store"), ds.bin(bins).save(tmp_path / "saved"), alike):
        questions = [
            partial(other.with_columns, y=col("x").raw()),
            partial(other.filter, col("x") == 10),
            partial(other.split, "x", 15),
            partial(other.join, {"x": [10], "y": [1]}, on="x"),
            partial(other.sample, 0.5, key="x"),
        ]
        for question in questions:
            with pytest.raises(ArgumentError, match=r"inside a bin|values that its bins lack"):
                question()
        assert rows(other.filter(col("x") >= 30)) == [1]
        assert other.to_arrow()["x"].to_pylist()[:3] == ["< 30", ">= 30", "< 30"]


def test_equal_bins_of_other_values_do_not_pass_for_one_another(tmp_path):
    first, second = (binned({"x": [low, 30]}) for low in (10, 20))
    assert first.bins == second.bins
    first.save(tmp_path)
    for both in (ct.concat([first, second]), second.save(tmp_path, mode="append")):
        assert both.to_arrow()["x"].to_pylist() == ["< 30", ">= 30"] * 2


def test_a_function_gets_values(device):
    ds = binned({"x": [10, 20], "s": ["a", "b"]}, device)
    copied = ds.map_batches(lambda columns: {"y": columns["x"]}, reads="x", adds={"y": "int64"})
    assert copied.to_arrow()["y"].to_pylist() == [10, 20]
    with pytest.raises(ColumnTypeError, match=r"'s' is text.*codes\(\)"):
        ds.map_batches(dict, reads="s", adds={"y": "int64"})


def test_equal_keys_draw_alike_whatever_their_bins(device, tmp_path):
    def held_out(ds):
        return set(ds.kfold(5, key="shop")[0][1].to_arrow()["number"].to_pylist())

    shops = ct.from_arrow({"shop": [f"s{n}" for n in range(501)], "number": range(501)}, device=device)
    fewer = shops.slice(1, None)
    for ds in (fewer, shops):
        stored = ds.bin(ds.fit_bins("shop")).save(tmp_path, mode="overwrite")
        assert (
            held_out(stored) - {0} == held_out(ds.bin(shops.slice(0, 9).fit_bins("shop"))) - {0} == held_out(fewer)
        )
    with pytest.raises(ArgumentError, match="each hold a range"):
        binned({"id": np.arange(1_000)}).kfold(2, key="id")


def test_equal_keys_draw_alike_whatever_their_type_or_unit(device):
    days, instants = np.arange(-50, 50), [pa.timestamp(unit) for unit in ("s", "ms", "us", "ns")]
    families = [
        [pa.array(days.astype("M8[D]")).cast(type) for type in (pa.date32(), pa.date64(), *instants)],
        [pa.array(days, pa.duration("s")).cast(pa.duration(unit)) for unit in ("s", "ms", "ns")],
        [pa.array(days + 50, pa.int32()).cast(pa.time32("s")).cast(t) for t in (pa.time32("s"), pa.time64("ns"))],
        [pa.array(days), pa.array(days, pa.float32()), pa.array(days, pa.int8()).dictionary_encode()],
    ]
    for family in families:
        datasets = [ct.from_arrow({"key": keys, "row": range(100)}, device=device) for keys in family]
        first, *others = (rows(ds.sample(0.5, key="key")) for ds in datasets)
        assert 30 < len(first) < 70 and all(other == first for other in others)
    nanoseconds = ct.from_arrow({"key": pa.array(days, pa.timestamp("ns"))}, device=device)
    assert 30 < nanoseconds.sample(0.5, key="key").count() < 70


def test_strata_go_by_values_or_by_ranges_and_must_have_rows_to_spread(device):
    ds = ct.from_arrow({"y": np.arange(300) % 3 * 10, "x": np.arange(300) / 7, "row": range(300)}, device=device)
    stored = ds.bin(ds.fit_bins(["y", "x"], max_bins=5)).persist()
    assert rows(stored.kfold(3, stratify="y")[0][1]) == rows(ds.kfold(3, stratify="y")[0][1])
    assert stored.kfold(3, stratify="x")[0][1].histogram()["x"].counts.tolist() == [0, 20, 20, 20, 20, 20]
    for options in ({}, {"key": "row"}):
        with pytest.raises(ArgumentError, match="stratify by column 'x', in which 300 of 300 rows"):
            ds.kfold(3, stratify="x", **options)[0][0].count()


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
    column = pc.if_else(column.is_null(nan_is_null=True), None, column)
    some = [thresholds[place] for place in rng.integers(len(thresholds), size=2)]
    scalars = [pa.scalar(value).cast(column.type) for value in some]
    match rng.integers(6):
        case 0:
            return col("x").is_null(), column.is_null()
        case 1:
            return col("x").is_in(some), pc.or_(*(pc.equal(column, scalar) for scalar in scalars))
        case 2:
            (first, a), (second, b) = (random_test(rng, column, thresholds) for _ in range(2))
            return (first | second, pc.or_kleene(a, b)) if rng.random() < 0.5 else (~first, pc.invert(a))
    compare = list(COMPARISONS)[rng.integers(4 if pa.types.is_string(column.type) else 0, 6)]
    return compare(col("x"), some[0]), COMPARISONS[compare](column, scalars[0])


@settings(max_examples=150)
@given(seed=st.integers(0, 2**32))
def test_a_filter_on_codes_equals_that_on_the_source_or_is_refused(device, seed):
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
    options["zero_as_missing"] &= kind != "text"
    bins = (ds.slice(0, 10) if rng.random() < 0.3 else ds).fit_bins(["x"], **options)
    coded = ds.bin(bins).persist()
    thresholds = [value for value in random_column(rng, kind, 9).drop_null().to_pylist() if value == value]
    thresholds += [] if bins["x"].categorical else bins["x"].edges.tolist()
    for _ in range(6):
        predicate, expected = random_test(rng, column, thresholds)
        try:
            found = rows(coded.filter(predicate))
        except ArgumentError:
            event("refused")
        else:
            event("answered")
            assert found == pc.indices_nonzero(expected.fill_null(False)).to_pylist(), predicate


def test_bins_that_meet_a_finer_type_decide_only_at_their_edges():
    bins = ct.from_arrow(pa.table({"x": range(100)})).fit_bins(max_bins=4)
    ds = ct.from_arrow(pa.table({"x": [24.5, 25.0, 49.5], "row": range(3)})).bin(bins).persist()
    assert rows(ds.filter(col("x") >= 25)) == [1, 2]
    for predicate in (col("x") > 24, col("x") >= 24.2):
        with pytest.raises(ArgumentError, match="inside a bin"):
            ds.filter(predicate)
