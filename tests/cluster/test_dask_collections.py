"""Dask frames in, and Dask frames and arrays out: lazily, and on the workers."""

import datetime as dt
import os
from decimal import Decimal
from functools import partial

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import coltile as ct
from coltile import col
from coltile.errors import ColumnTypeError, DataError

ROWS = 600


@pytest.fixture(params=["threads", pytest.param("distributed", marks=[pytest.mark.slow, pytest.mark.cluster])])
def scheduler(request):
    if request.param == "distributed":
        request.getfixturevalue("client")
    with dask.config.set(scheduler=request.param):
        yield request.param


@pytest.fixture(scope="module")
def frame():
    row = np.arange(ROWS)
    return pd.DataFrame(
        {
            "row": row,
            "x": np.where(row % 7 == 0, np.nan, row / 4),
            # Only the last partitions have nulls, and float64 cannot hold the values.
            "big": pd.array([None if n > 500 and n % 3 == 0 else 2**60 + n for n in range(ROWS)], "Int64"),
            "flag": pd.array([None if n == 599 else n % 2 == 0 for n in range(ROWS)], "boolean"),
            "text": pd.array([None if n < 200 else f"t{n % 5}" for n in range(ROWS)], "string"),
            "tree": pd.Categorical(np.array(["oak", "elm", None, "ash"], object)[row // 150]),
            "when": pd.to_datetime(np.where(row == 3, np.nan, row), unit="D", utc=True),
        }
    )


def values(frame):
    return pa.Table.from_pandas(frame, preserve_index=False).to_pydict()


def note_process(folder, data):
    (folder / str(os.getpid())).touch()
    return data


def assert_ran_in_the_right_place(folder, scheduler):
    assert {path.name == str(os.getpid()) for path in folder.iterdir()} == {scheduler == "threads"}


def test_from_dask_keeps_nulls_and_categories_across_empty_partitions(scheduler, frame):
    source = dd.from_pandas(frame, npartitions=6)
    ds = ct.from_dask(source[(source.row >= 100) & ((source.row < 300) | (source.row >= 400))])
    expected = frame.iloc[np.r_[100:300, 400:600]]
    assert ds.count() == 400
    assert ds.to_arrow().to_pydict() == values(expected)
    assert ds.take([399, 0, 200, 150, 0]).to_arrow().to_pydict() == values(expected.iloc[[399, 0, 200, 150, 0]])
    assert [store.num_rows for store in ds.batches(150)] == [150, 150, 100]
    assert ds.fit_bins().to_json() == ct.from_arrow(expected).fit_bins().to_json()


def test_from_dask_joins_categories_that_differ_between_partitions(scheduler):
    trees = pd.DataFrame({"tree": ["oak", "elm", "ash", None, "oak", "yew"]})
    ds = ct.from_dask(dd.from_pandas(trees, npartitions=3).astype("category"))
    assert ds.bin(ds.fit_bins()).codes().to_arrow()["tree"].to_pylist() == [3, 2, 1, 0, 3, 4]


def lazily(*columns, meta):
    """A frame with a partition for each, which Dask has not turned into text."""
    with dask.config.set({"dataframe.convert-string": False}):
        parts = [dask.delayed(pd.DataFrame({"x": pd.Series(each, dtype=object), "n": 1})) for each in columns]
        frame = dd.from_delayed(parts, meta={"x": meta, "n": "int64"}, verify_meta=False)
        return ct.from_dask(frame)


def test_unknown_categories_of_numbers_and_times_keep_their_types(scheduler):
    frame = pd.DataFrame({"k": [30, 4, 100, 4], "f": [np.nan, np.nan, 0.5, 2], "t": pd.to_datetime([1, 2, 3, 4])})
    ds = ct.from_dask(dd.from_pandas(frame, npartitions=2).astype("category"))
    assert ds.to_arrow().to_pydict() == values(frame)
    assert ds.fit_bins()["k"].categories.tolist() == [4, 30, 100]


@pytest.mark.parametrize(
    "columns",
    [
        ([Decimal("1.50")], [Decimal("-20.125")]),
        ([Decimal(1)], [Decimal(2**60 + 1)]),
        ([None], [], [1], [0.5]),
        ([dt.date(2024, 1, 2)], [None]),
        ([True, None], [False]),
        ([b"\xff"], [b"a"]),
        ([None], ["007"]),
    ],
    ids=str,
)
def test_an_object_column_has_the_type_of_its_values(scheduler, columns):
    assert lazily(*columns, meta=object).to_arrow()["x"].to_pylist() == [each for part in columns for each in part]


@pytest.mark.parametrize(
    ("columns", "meta"),
    [
        ((["a", 1],), object),
        ((["1"], [1]), object),
        (([1], ["1"]), object),
        (([1],), "string"),
        ((["1"],), "int64"),
    ],
    ids=str,
)
def test_text_and_numbers_are_not_taken_for_each_other(columns, meta):
    ds = lazily(*columns, meta=meta)
    assert set(ds.select("n").to_arrow()["n"].to_pylist()) == {1}
    with pytest.raises(DataError, match=r"column 'x'|column x"):
        ds.to_arrow()


def test_a_frame_without_rows_goes_both_ways(scheduler, frame):
    source = dd.from_pandas(frame, npartitions=3)
    ds = ct.from_dask(source[source.row < 0])
    assert ds.to_arrow().shape == ds.to_dask_dataframe().compute().shape == (0, 7)
    assert ds.select("x").to_dask_array().compute().shape == (0, 1)


def test_from_dask_is_lazy_and_reads_on_the_workers(scheduler, frame, tmp_path):
    source = dd.from_pandas(frame, npartitions=3)
    ds = ct.from_dask(source.map_partitions(partial(note_process, tmp_path), meta=source._meta)).select("row")
    assert "counting pass" in ds.explain()
    assert not list(tmp_path.iterdir())
    assert ds.to_arrow()["row"].to_pylist() == list(range(ROWS))
    assert_ran_in_the_right_place(tmp_path, scheduler)


def test_from_dask_reads_a_persisted_frame(scheduler, frame):
    ds = ct.from_dask(dd.from_pandas(frame, npartitions=4).persist())
    assert ds.slice(None, None, -1).to_arrow().to_pydict() == values(frame[::-1])
    assert ds.to_dask_dataframe()["row"].sum().compute() == frame["row"].sum()
    assert [store.num_rows for store in ds.batches(400)] == [400, 200]


def test_from_dask_refuses_what_it_cannot_read(scheduler, frame):
    with pytest.raises(ColumnTypeError, match="takes a Dask DataFrame"):
        ct.from_dask(frame)
    lying = dd.from_map(lambda _: pd.DataFrame({"n": [0.5]}), [0], meta={"n": "int64"}, enforce_metadata=False)
    with pytest.raises(DataError, match="'n'"):
        ct.from_dask(lying).to_arrow()


@pytest.mark.parametrize("persisted", [False, True])
def test_to_dask_dataframe_has_the_same_types_in_every_partition(persisted, scheduler, frame):
    ds = ct.from_arrow(frame, partition_rows=100)
    result = (
        (ds.persist() if persisted else ds).filter((col("row") < 100) | (col("row") >= 300)).to_dask_dataframe()
    )
    parts = dask.compute(*result.to_delayed())
    assert [len(part) for part in parts] == [100, 0, 0, 100, 100, 100]
    assert all(list(map(str, part.dtypes)) == list(map(str, result.dtypes)) for part in parts)
    assert values(result.compute()) == values(frame.iloc[np.r_[0:100, 300:600]])
    assert ct.from_dask(result).to_arrow().to_pydict() == values(frame.iloc[np.r_[0:100, 300:600]])


def test_an_array_holds_codes_and_a_frame_does_if_asked(scheduler, frame):
    ds = ct.from_arrow(frame, partition_rows=250).select("tree", "flag")
    binned = ds.bin(ds.fit_bins())
    expected = np.c_[np.repeat([3, 2, 0, 1], 150), np.r_[np.tile([2, 1], 300)[:-1], 0]].astype(np.uint8)
    np.testing.assert_array_equal(binned.codes().to_dask_dataframe().compute().to_numpy("u1"), expected)
    array = binned.to_dask_array()
    assert (array.shape, array.numblocks) == ((ROWS, 2), (3, 1))
    np.testing.assert_array_equal(array.compute(), expected, strict=True)
    assert array[260:, 0].sum().compute() == expected[260:, 0].sum()


@pytest.mark.parametrize("persisted", [False, True])
def test_an_array_of_a_subset_has_unknown_lengths_and_nan_for_nulls(persisted, scheduler, frame):
    ds = ct.from_arrow(frame, partition_rows=100)
    array = (ds.persist() if persisted else ds).filter(col("row") >= 250).select("x").to_dask_array()
    assert np.isnan(array.shape[0])
    np.testing.assert_array_equal(array.compute(), frame[["x"]][250:].to_numpy())
    assert array.compute_chunk_sizes().chunks[0] == (0, 0, 50, 100, 100, 100)


@pytest.mark.parametrize("export", [ct.Dataset.to_dask_dataframe, ct.Dataset.to_dask_array])
def test_exports_are_lazy_and_run_on_the_workers(export, scheduler, frame, tmp_path):
    ds = ct.from_arrow(frame, partition_rows=200)
    noted = ds.map_batches(partial(note_process, tmp_path), reads="row", adds={"row": np.int64})
    collection = export(noted.select("row"))
    assert not list(tmp_path.iterdir())
    assert np.asarray(collection.compute()).ravel().tolist() == list(range(ROWS))
    assert_ran_in_the_right_place(tmp_path, scheduler)


def test_the_folds_of_a_shuffled_frame_share_no_row():
    frames = pytest.importorskip("dask.dataframe")
    keys = np.random.default_rng(0).integers(0, 100, 2000)
    rows = frames.from_pandas(pa.table({"id": np.arange(2000), "g": keys}).to_pandas(), 8)
    groups = frames.from_pandas(pa.table({"g": np.arange(100), "z": np.arange(100)}).to_pandas(), 4)
    for frame in rows.merge(groups, on="g"), rows.sort_values("g"):
        sides = [side.to_arrow()["id"].to_pylist() for side in ct.from_dask(frame).kfold(4)[0]]
        assert sorted(sides[0] + sides[1]) == list(range(2000))
    for method in "disk", "p2p":
        with pytest.raises(ct.errors.ArgumentError, match="another order"):
            ct.from_dask(rows.shuffle("g", shuffle_method=method))
    with pytest.raises(ct.errors.ColumnTypeError, match="not Series"):
        ct.from_dask(rows["g"])


def test_a_frame_that_draws_its_rows_anew_is_refused():
    rows = dd.from_pandas(pd.DataFrame({"same": 1, "id": range(ROWS)}), npartitions=2)
    drawn = rows.map_partitions(lambda part: part.sample(frac=1, ignore_index=True))
    with pytest.raises(DataError, match="other rows in each pass"):
        ct.from_dask(drawn).kfold(2)[0][0].to_arrow()
    assert sorted(ct.from_dask(drawn.persist()).to_arrow()["id"].to_pylist()) == list(range(ROWS))
    noisy = rows.map_partitions(lambda part: part.assign(noise=np.random.default_rng().random(len(part))))
    assert ct.from_dask(noisy).to_arrow()["id"].to_pylist() == list(range(ROWS))


def test_times_and_bytes_stay_what_they_are():
    rows = {"time": [dt.time(1), dt.time(2)], "bytes": [b"ab", b"\xff"], "text": ["a", "b"]}
    assert ct.from_arrow(rows).to_dask_dataframe().compute().to_dict("list") == rows
