"""drop, rename, concat and join, against pandas."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coltile as ct
from coltile import col
from coltile.dataset import query_of
from coltile.errors import ArgumentError, BudgetError, ColumnNotFoundError, ColumnTypeError, DataError

pytestmark = pytest.mark.filterwarnings("error::coltile.ColtileWarning")


def of(device="cpu", **columns):
    return ct.from_arrow(pa.table(columns), device=device, partition_rows=7)


def values(ds):
    return ds.codes().to_arrow().to_pydict()


def test_drop_and_rename(device):
    ds = of(device, a=[1, 2], b=["x", "y"], c=[0.5, None])
    assert values(ds.drop("b", "a")) == {"c": [0.5, None]}
    swapped = ds.rename({"a": "b", "b": "a"})
    assert list(values(swapped).items()) == [("b", [1, 2]), ("a", ["x", "y"]), ("c", [0.5, None])]
    assert values(swapped.filter(col("b") > 1).select("a")) == {"a": ["y"]}
    with pytest.raises(ColumnNotFoundError):
        ds.drop("d")
    with pytest.raises(ColumnNotFoundError):
        ds.rename({"d": "e"})
    with pytest.raises(ArgumentError, match="'c' is named more than once"):
        ds.rename({"a": "c"})


def test_renamed_features_keep_their_bins_also_out_of_a_bundle(device, tmp_path):
    ds = of(device, **{f"hot{n}": (np.arange(600) % 30 == n) * 5 for n in range(4)})
    stored = ct.from_arrow(ds.to_arrow(), device=device).bin(ds.fit_bins()).save(tmp_path / "store")
    assert stored.collect().feature("hot0").column == stored.collect().feature("hot1").column
    renamed = stored.rename({"hot0": "hot1", "hot1": "first"})
    assert renamed.bins["first"] == stored.bins["hot1"]
    assert values(renamed.save(tmp_path / "again"))["first"] == values(stored)["hot1"]
    assert renamed.split("hot1", 5)[1].count() == 20


def test_concat_widens_types_and_matches_columns_by_name(device, tmp_path):
    midnight = datetime.datetime(2024, 1, 1)
    first = of(device, n=pa.array([1, None], "int8"), s=["a", "b"], t=pa.array([midnight] * 2, "timestamp[s]"))
    second = of(device, s=pa.array(["c"]).dictionary_encode(), t=pa.array([midnight], "timestamp[ns]"), n=[0.5])
    third = first.with_columns(n=None, s=None).slice(0, 1)
    whole = ct.concat([first, second.save(tmp_path / "store"), first.filter(col("n") > 0).persist(), third])
    assert whole.schema == pa.schema({"n": pa.float64(), "s": pa.string(), "t": pa.timestamp("ns")})
    assert values(whole) == {"n": [1, None, 0.5, 1, None], "s": ["a", "b", "c", "a", None], "t": [midnight] * 5}
    assert values(whole.take([3, 2, 0]))["n"] == [1, 0.5, 1]
    assert values(whole.persist().with_columns(n=col("n").shift(2)))["n"] == [None, None, 1, None, 0.5]


def test_concat_refuses_what_does_not_fit():
    ds = of(n=[2**53 + 1])
    with pytest.raises(ColumnNotFoundError, match="Dataset 1 has column 'm'"):
        ct.concat([ds, ds.with_columns(m=1)])
    with pytest.raises(ColumnTypeError, match="string in Dataset 1"):
        ct.concat([ds, of(n=["a"])])
    with pytest.raises(ColumnTypeError, match="is binned in Dataset 1 and not in Dataset 0"):
        ct.concat([ds, ds.bin(ds.fit_bins())])
    with pytest.raises(DataError, match="does not fit"):
        ct.concat([ds, of(n=[0.5])]).to_arrow()
    for wrong in ([], ds, [ds, pa.table({"n": [1]})]):
        with pytest.raises(ArgumentError, match="list of one or more"):
            ct.concat(wrong)


@pytest.mark.slow
def test_a_thousand_concats_one_after_another():
    ds = of(n=[0])
    for number in range(1, 1_000):
        ds = ct.concat([ds, of(n=[number])])
    assert values(ds)["n"] == list(range(1_000))


def test_concat_keeps_sources_apart_and_copies_together():
    a, b = (ct.from_arrow(pa.table({"id": np.arange(400) + first, "y": np.arange(400) % 2})) for first in (0, 400))
    drawn = np.array(values(ct.concat([a, b]).sample(0.5))["id"])
    assert len(np.intersect1d(drawn, drawn - 400)) == pytest.approx(100, abs=35)
    oversampled = ct.concat([b, ct.concat([a, b]).slice(100, None), a.filter(col("y") == 1)])
    for options in ({}, {"stratify": "y"}):
        for train, test in oversampled.kfold(3, **options):
            assert set(values(train)["id"]).isdisjoint(values(test)["id"])


KEYS = {
    "int": lambda numbers: pa.array(numbers, pa.int16()),
    "wide": lambda numbers: pa.array(numbers, pa.uint64()),
    "float": lambda numbers: pa.array(numbers, pa.float32()),
    "text": lambda numbers: pa.array([number and f"k{number}" for number in numbers], pa.string()),
    "dictionary": lambda numbers: KEYS["text"](numbers).dictionary_encode(),
    "date": lambda numbers: pa.array(numbers, pa.int32()).cast(pa.date32()),
    "time": lambda numbers: KEYS["date"](numbers).cast(pa.timestamp("ms")),
    "coded": lambda numbers: pa.array(numbers, pa.int64()).dictionary_encode(),
}
FAMILIES = [["int", "wide", "float", "coded"], ["text", "dictionary"], ["date", "time"]]


@settings(max_examples=60)
@given(seed=st.integers(0, 2**32), how=st.sampled_from(["left", "inner"]))
def test_a_join_equals_pandas(device, seed, how):
    rng = np.random.default_rng(seed)
    on = ["a", "b", "c"][: rng.integers(1, 4)]

    def random_keys(rows):
        return pd.DataFrame({name: rng.choice([None, 1, 2, 3, 4], rows) for name in on}, dtype=object)

    left = random_keys(30).assign(row=range(30))
    right = random_keys(rng.choice([0, 3, 40])).drop_duplicates()
    right = right.assign(label=[f"l{row}" if row % 3 else None for row in right.index], size=right.index)
    tables = [{"row": left["row"]}, {"label": pa.array(right["label"], pa.string()), "size": right["size"]}]
    for name in on:
        family = FAMILIES[rng.integers(3)]
        for table, frame in zip(tables, (left, right), strict=True):
            table[name] = KEYS[rng.choice(family)](frame[name].tolist())
    ds = of(device, **tables[0])
    ds = ds.bin(ds.fit_bins(on)) if rng.random() < 0.3 and left[on].notna().any().all() else ds
    joined = ds.join(pa.table(tables[1]), on=on, how=how)
    expected = left.merge(right.dropna(subset=on), on=on, how=how).sort_values("row")
    assert joined.schema.names == ["row", *on, "label", "size"]
    for name, found in values(joined.select("row", "label", "size")).items():
        assert found == [None if pd.isna(value) else value for value in expected[name]]


def test_a_join_brings_bins_from_a_dataset(device):
    planes = of(device, tail=["a", "b"], seats=[100, 200])
    planes = planes.bin(planes.fit_bins())
    joined = of(device, tail=["b", "?", None, "a"]).join(planes, on="tail")
    assert joined.bins["seats"] == planes.bins["seats"]
    assert values(joined)["seats"] == [2, 0, 0, 1]
    assert values(joined.with_columns(seats=col("seats").raw()))["seats"] == [200, None, None, 100]


def test_keys_match_by_value_and_nan_matches_nothing():
    table = pd.DataFrame({"k": [2.0**53, 0.5, np.nan, np.nan, 1e300], "v": range(5)})
    assert values(of(k=[2**53 + 1, 2**53, 0]).join(table, on="k"))["v"] == [None, 0, None]
    tenths = of(k=pa.array([0.1, np.nan, -0.0], "float32"))
    assert values(tenths.join(pa.table({"k": [0.1, np.nan, 0.0], "v": [1, 2, 3]}), on="k"))["v"] == [1, None, 3]


def test_a_join_refuses_what_would_be_wrong():
    ds = of(k=[1, 2], v=[3, 4])
    with pytest.raises(ArgumentError, match="more than one row with k = 2"):
        ds.join(pa.table({"k": [1, 2, 2], "w": [1, 2, 3]}), on="k")
    with pytest.raises(ArgumentError, match="both sides of the join have a column 'v'"):
        ds.join(ds, on="k")
    with pytest.raises(ColumnTypeError, match="int64 here and string in the table"):
        ds.join(pa.table({"k": ["1"]}), on="k")
    with pytest.raises(ColumnNotFoundError, match="the table to join has no column 'k', only 'j'"):
        ds.join(pa.table({"j": [1]}), on="k")
    with pytest.raises(ArgumentError, match="same name on both sides"):
        ds.join(pa.table({"k": [1], "j": [2]}), on={"k": "j"})
    with pytest.raises(ArgumentError, match="'left' or 'inner'"):
        ds.join(pa.table({"k": [1]}), on="k", how="outer")
    many = ct.from_arrow(pa.table({"k": np.arange(100_000)}), memory="1MiB")
    with pytest.raises(BudgetError, match="table to join"):
        many.join(many, on="k")
    with pytest.raises(ArgumentError, match="each hold a range"):
        many.bin(ct.from_arrow(many).fit_bins()).persist().join(pa.table({"k": [1]}), on="k")
    zoned = of(t=pa.array([0], pa.timestamp("s", "UTC")))
    with pytest.raises(ColumnTypeError, match="cast"):
        zoned.join(pa.table({"t": pa.array([0], pa.timestamp("s"))}), on="t")


def test_concat_refuses_codes_of_other_bins():
    first, second = of(x=[1, 2]), of(x=[1, 3])
    with pytest.raises(ColumnTypeError, match="other bins in Dataset 1"):
        ct.concat([each.bin(each.fit_bins()) for each in (first, second)])


@pytest.mark.parametrize("reader", [ct.read_parquet, ct.open_store])
def test_rows_that_are_opened_twice_are_the_same_rows_until_they_change(tmp_path, reader):
    def write(words):
        table = pa.table({"id": np.arange(200), "word": words * 100})
        if reader is ct.read_parquet:
            pq.write_table(table, path)
        else:
            ct.from_arrow(table).save(path, mode="overwrite")

    path = tmp_path / "rows"
    write(["a", "b"])
    for train, test in ct.concat([reader(path), reader(path).filter(col("id") < 99)]).kfold(3):
        assert set(values(train)["id"]).isdisjoint(values(test)["id"])
    bins = reader(path).fit_bins("word")
    assert reader(path).bin(bins).filter(col("word") != "a").count() == 100
    write(["a", "c"])
    with pytest.raises(ArgumentError, match="values that its bins lack"):
        reader(path).bin(bins).persist().filter(col("word") != "a").count()


def test_a_concat_is_planned_with_all_that_one_of_its_stores_takes_on_a_gpu(tmp_path):
    def gpu_bytes(ds):
        return query_of(ds).plan.narrow(["a"]).cost().on("cuda:0").peak_bytes(100, 1_000)

    store = ct.from_arrow({"a": np.arange(1_000)}, device="cpu").save(tmp_path / "store")
    assert gpu_bytes(ct.concat([store, store])) == gpu_bytes(store)
