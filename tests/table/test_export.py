"""Tables that leave coltile hold values, or words for their bins, and never codes."""

import datetime

import duckdb
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest

import coltile as ct
from coltile import col

TABLE = pa.table(
    {
        "word": ["b", None, "a", "b", "c", "b"],
        "day": pa.array([0, 1, 2, 2, None, 0], pa.int16()),
        "date": [datetime.date(2024, 1, day) for day in (3, 1, 2, 2, 1, 3)],
        "flag": [True, False, None, True, True, False],
        "size": [1.0, 2.0, 3.0, 4.0, np.nan, 6.0],
        "y": [1, 0, 0, 1, 1, 0],
    }
)


@pytest.fixture
def binned(device, tmp_path):
    ds = ct.from_arrow(TABLE, device=device, partition_rows=4)
    bins = ds.fit_bins(["word", "day", "date", "flag"], edges={"size": [2, 4]})
    return ds.bin(bins).save(tmp_path / "store")


def test_every_way_out_gives_the_same_values_under_the_same_schema(binned):
    sizes = ["< 2.0", "[2.0, 4.0)", "[2.0, 4.0)", ">= 4.0", None, ">= 4.0"]
    expected = TABLE.to_pydict() | {"size": sizes}
    store, stream = binned.collect(), pa.concat_tables(each.to_arrow() for each in binned.batches(4))
    for table in (binned.to_arrow(), pa.table(binned), store.to_arrow(), pa.table(store), stream):
        assert table.to_pydict() == expected and table.schema == binned.schema == store.schema
    assert polars.DataFrame(binned).to_dict(as_series=False) == expected
    assert ct.from_arrow(binned).to_arrow().to_pydict() == binned.persist().to_arrow().to_pydict() == expected
    assert binned.schema.remove(4) == TABLE.schema.remove(4)
    assert binned.head(6)["size"].to_pylist() == sizes


def test_a_dask_frame_holds_values(binned):
    frame = binned.to_dask_dataframe()
    found = frame.compute(scheduler="sync").reset_index(drop=True)
    assert [str(dtype) for dtype in found.dtypes] == [str(dtype) for dtype in frame.dtypes]
    assert pa.Table.from_pandas(found[["word", "day", "flag"]]).to_pydict() == TABLE.select([0, 1, 3]).to_pydict()
    assert found["size"].sort_values().tolist()[:3] == ["< 2.0", "[2.0, 4.0)", "[2.0, 4.0)"]


def test_a_group_by_in_duckdb_joins_back_to_its_own_rows(binned):
    means = duckdb.connect().sql("select day, avg(y) as mean from binned group by day")
    expected = TABLE.to_pandas().groupby("day")["y"].transform("mean")
    pd.testing.assert_series_equal(
        binned.join(means, on="day").to_arrow()["mean"].to_pandas(), expected, check_names=False
    )


def test_codes_are_plain_integers_in_every_buffer(binned):
    codes = binned.codes().to_arrow()
    assert codes["word"].to_pylist() == [2, 0, 1, 2, 3, 2] and codes["y"] == TABLE["y"]
    assert binned.collect().codes().to_arrow() == codes
    assert binned.collect().to_device("cpu")["word"].values.tolist() == codes["word"].to_pylist()
    assert binned.select("word").to_dask_array().compute(scheduler="sync")[:, 0].tolist() == [2, 0, 1, 2, 3, 2]


def test_merged_and_other_categories_are_words_that_bin_as_their_rows_did(device):
    ds = ct.from_arrow({"c": list("aaabbbcccd"), "y": [0, 0, 1, 0, 0, 1, 0, 1, 1, 1]}, device=device)
    capped = ds.bin(ds.fit_bins("c", max_categories=3))
    merged = capped.bin(capped.histogram(weights="y").merge_bins("y", max_bins=2))
    assert capped.to_arrow()["c"].to_pylist() == [*"aaabbbccc", "(other)"]
    assert merged.to_arrow()["c"].to_pylist() == ["a, b"] * 6 + ["c, (other)"] * 4
    for each in (capped, merged):
        assert (
            ct.from_arrow(each.to_arrow().to_pandas()).bin(each.bins).codes().to_arrow() == each.codes().to_arrow()
        )


def test_a_store_in_memory_finds_out_what_its_new_codes_tell(device):
    bins = ct.from_arrow({"x": [10, 30]}).fit_bins()
    for values, expected in (([30, 10], [30, 10]), ([30, 20], [">= 30", "< 30"])):
        rows = ct.from_arrow({"x": values}, device=device)
        assert rows.collect().bin(bins).to_arrow()["x"].to_pylist() == expected
        assert rows.bin(bins).collect().take([0, 1]).to_arrow()["x"].to_pylist() == expected


def test_codes_are_not_binned_as_if_they_were_values(binned):
    for codes in (binned.codes(), binned.collect().codes(), ct.from_arrow(binned.codes().to_arrow())):
        with pytest.raises(TypeError, match="'day' holds codes"):
            codes.bin(ct.Bins({"day": binned.bins["day"]}))
    crossed = binned.with_columns(day=col("day").codes() * 10 + col("flag").codes())
    assert crossed.bin(crossed.fit_bins("day")).to_arrow()["day"].to_pylist() == [12, 21, 30, 32, 2, 11]


@pytest.mark.parametrize("other", [False, True])
def test_the_raw_column_gives_categories_that_the_bins_never_saw(other, tmp_path):
    bins = ct.from_arrow({"c": ["a", "b"]}).fit_bins(other=other)
    binned = ct.from_arrow({"c": ["z", None, "a"]}).bin(bins)
    binned.write_parquet(tmp_path / "out")
    for table in (binned.to_arrow(), pa.table(binned), binned.head(), ct.read_parquet(tmp_path / "out").to_arrow()):
        assert table["c"].to_pylist() == ["z", None, "a"]
    assert binned.describe().to_pylist()[0].items() >= {"count": 2, "missing": 1, "max": "z"}.items()

    # Without the raw column, "z" leaves as null or as a word, which only these bins read rightly.
    left = ct.from_arrow(binned.save(tmp_path / "store").to_arrow())
    assert left.bin(bins).codes().to_arrow() == binned.codes().to_arrow()
    with pytest.raises(TypeError, match="'c' comes from other bins"):
        left.bin(ct.from_arrow({"c": ["a", "z"]}).fit_bins())


def test_zeros_that_are_binned_as_missing_do_not_falsify_a_description(tmp_path):
    ds = ct.from_arrow({"x": [0, 0, 4, 8, None], "never zero": [1, 1, 2, 3, 3]})
    binned = ds.bin(ds.fit_bins(zero_as_missing=True))
    assert binned.describe().drop_columns("type") == ds.describe().drop_columns("type")
    hidden, known = binned.save(tmp_path).describe().drop_columns(["column", "type"]).to_pylist()
    assert set(hidden.values()) == {None}
    assert known == {"count": 5, "missing": 0, "mean": 2, "std": 1, "min": "1", "max": "3"}
