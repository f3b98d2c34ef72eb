"""Other programs read what `write_parquet` writes, and never an unfinished folder."""

import errno
import sys
from itertools import count

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile import col
from coltile.errors import ArgumentError, ColumnTypeError, DestinationExistsError, StorageError
from tests.data import format1
from tests.support.faults import NEW, OLD, failing, numbers
from tests.support.fixtures import local_cluster
from tests.support.peaks import measure, small_twin
from tests.support.stores import snapshot
from tests.support.tables import synthetic_table


def by_duckdb(folder):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        return connection.read_parquet(f"{folder}/*.parquet").to_arrow_table()


READERS = {
    "pandas": lambda folder: pa.table(pd.read_parquet(folder)),
    "polars": lambda folder: pl.read_parquet(folder).to_arrow(),
    "duckdb": by_duckdb,
    "dask": lambda folder: pa.Table.from_pandas(dd.read_parquet(folder).compute(), preserve_index=False),
    "coltile": lambda folder: ct.read_parquet(folder, device="cpu").to_arrow(),
}


@pytest.mark.parametrize("reader", READERS)
def test_each_program_reads_the_rows_in_order(tmp_path, device, reader):
    row = np.arange(1200)
    table = pa.table(
        {
            "id": row[::-1],
            "score": pa.array(row / 7, mask=row % 5 == 0),
            # Strings that repeat in the first files and not in the last.
            "text": pa.array([f"größe {number if number > 600 else number % 3}" for number in row]),
            "label": pa.array([f"l{number // 50}" for number in row]).dictionary_encode(),
            "time": pa.array(row * 10**6, pa.timestamp("us")),
        }
    )
    table = ct.from_arrow(table).save(tmp_path / "store").to_arrow()
    rows = ct.open_store(tmp_path / "store", device=device, partition_rows=100).filter(col("id") >= 150)
    rows.write_parquet(tmp_path / "out")
    assert len(list((tmp_path / "out").glob("part-*.parquet"))) > 10 and (tmp_path / "out" / "_SUCCESS").exists()
    assert READERS[reader](tmp_path / "out").to_pydict() == table[:1050].to_pydict()


@pytest.mark.parametrize("stored", [False, True])
def test_every_type_comes_back_as_from_pyarrows_own_file(tmp_path, device, stored):
    table = format1.values(40)
    pq.write_table(table, tmp_path / "reference")
    expected, rows = pq.read_table(tmp_path / "reference"), ct.from_arrow(table, device=device, partition_rows=17)
    (rows.save(tmp_path / "store") if stored else rows).write_parquet(tmp_path / "out")
    found = pq.read_table(tmp_path / "out")
    assert found.to_pydict() == expected.to_pydict()
    assert found.drop_columns("dictionary").schema == expected.drop_columns("dictionary").schema
    assert found["dictionary"].type == pa.dictionary(pa.int32(), pa.string(), ordered=True)


@pytest.mark.parametrize("reader", READERS)
def test_no_rows_still_tell_the_columns(tmp_path, reader):
    numbers(OLD).with_columns(half=col("x") / 2).filter(col("x") < 0).write_parquet(tmp_path)
    assert READERS[reader](tmp_path).to_pydict() == {"x": [], "half": []}


def test_columns_that_are_read_in_blocks_come_together(tmp_path, device):
    table = synthetic_table(20_000, 40, 0)
    pq.write_table(table, tmp_path / "wide")
    rows = ct.read_parquet(tmp_path / "wide", device=device, memory="8MiB")
    assert "column blocks:   1\n" not in rows.explain()
    rows.write_parquet(tmp_path / "out")
    assert pd.read_parquet(tmp_path / "out").equals(table.to_pandas())


def test_binned_columns_are_written_as_values_or_refused(tmp_path, device):
    table = pa.table({"id": [7, 8, 9], "": [10.5, 20.5, 30.5], "y": ["a", "b", None]})
    rows = ct.from_arrow(table, device=device)
    binned = rows.bin(rows.fit_bins(["", "y"]))
    unseen = rows.bin(rows.slice(0, 1).fit_bins(["", "y"]))
    for each in (binned, binned.save(tmp_path / "store"), unseen):
        each.write_parquet(tmp_path / "out", mode="overwrite")
        assert pq.read_table(tmp_path / "out") == table
    ranges = rows.bin(rows.fit_bins(["", "id"], max_bins=2))
    with pytest.raises(ColumnTypeError, match=r"column 'id' and 1 other stand for .*select.*codes\(\)"):
        ranges.write_parquet(tmp_path / "refused")
    with pytest.raises(ArgumentError, match=r"'y' .* may stand for values that its bins lack"):
        unseen.persist().select("y").write_parquet(tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    ranges.codes().write_parquet(tmp_path / "codes")
    assert pq.read_table(tmp_path / "codes")["id"].to_pylist() == ranges.collect()["id"].values.tolist()


def test_only_its_own_folders_are_replaced(tmp_path):
    numbers(OLD).write_parquet(tmp_path / "own")
    numbers(OLD).save(tmp_path / "store")
    pq.write_to_dataset(pa.table({"x": [1]}), tmp_path / "foreign")
    (tmp_path / "file.parquet").write_text("years of work")
    before = snapshot(tmp_path)
    for name in ("store", "foreign", "file.parquet", ""):
        with pytest.raises(DestinationExistsError, match="not a folder that write_parquet"):
            numbers(NEW).write_parquet(tmp_path / name, mode="overwrite")
    with pytest.raises(DestinationExistsError, match="has Parquet files: pass mode='overwrite'"):
        numbers(NEW).write_parquet(tmp_path / "own")
    with pytest.raises(ArgumentError, match="'create' or 'overwrite', not 'append'"):
        numbers(NEW).write_parquet(tmp_path / "own", mode="append")
    assert snapshot(tmp_path) == before
    ct.read_parquet(tmp_path / "own").filter(col("x") > 12).write_parquet(tmp_path / "own", mode="overwrite")
    assert pd.read_parquet(tmp_path / "own")["x"].tolist() == [13, 14, 15]


def test_a_job_that_fails_leaves_things_as_they_were(tmp_path):
    def fail_late(columns):
        if columns["x"][-1] == NEW[-1]:
            raise ZeroDivisionError
        return columns

    numbers(OLD).write_parquet(tmp_path / "old")
    before = snapshot(tmp_path)
    for name in ("old", "new"):
        with pytest.raises(ZeroDivisionError):
            rows = numbers(NEW).map_batches(fail_late, reads="x", adds={"x": "int64"})
            rows.write_parquet(tmp_path / name, mode="overwrite")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("mode", ["create", "overwrite"])
@pytest.mark.slow
def test_a_job_that_is_cut_off_at_any_step_leaves_all_rows_or_an_error(tmp_path, mode):
    def fail():
        raise OSError(errno.EIO, "gone")

    outcomes = set()
    for number in count():
        folder = tmp_path / str(number)
        if mode == "overwrite":
            numbers(OLD).write_parquet(folder)
        with failing(folder, number, fail, lasting=True) as steps:
            try:
                numbers(NEW).write_parquet(folder, mode=mode)
            except ct.ColtileError as error:
                assert "gone" in str(error)
        for reader in ("pandas", "polars", "duckdb", "coltile") if any(folder.glob("*")) else ():
            try:
                found = READERS[reader](folder).to_pydict()
            except (OSError, ValueError, duckdb.Error, pl.exceptions.PolarsError):
                outcomes.add("error")
            else:
                assert found in ({"x": OLD}, {"x": NEW}), (number, reader)
                outcomes.add(found["x"][0])
        if len(steps) <= number:
            break
        numbers([1]).write_parquet(folder, mode="overwrite")
        assert len(list(folder.iterdir())) == 2
    assert outcomes >= {"error", NEW[0]} and number > 10


@pytest.mark.parametrize("mode", ["create", "overwrite"])
def test_a_job_that_fails_at_any_one_step_changes_nothing_or_says_that_it_cannot_tell(tmp_path, mode):
    def fail():
        raise OSError(errno.EIO, "gone")

    undone = 0
    for number in count():
        folder = tmp_path / str(number) / "out"
        if mode == "overwrite":
            numbers(OLD).write_parquet(folder)
        before = snapshot(tmp_path)
        try:
            with failing(folder, number, fail, lasting=False) as steps:
                numbers(NEW).write_parquet(folder, mode=mode)
        except StorageError as error:
            undone += snapshot(tmp_path) == before
            assert snapshot(tmp_path) == before or "cannot tell" in str(error), steps[number]
        else:
            assert pq.read_table(folder)["x"].to_pylist() == NEW
        if len(steps) <= number:
            break
    assert undone > 15


@pytest.mark.parametrize("mode", ["create", "overwrite"])
def test_of_two_writers_one_is_told_and_the_rows_are_the_others(tmp_path, mode):
    def overtake(columns):
        numbers(NEW).write_parquet(tmp_path, mode="overwrite")
        return columns

    with pytest.raises(ct.ColtileError, match=str(tmp_path)):
        numbers([7]).map_batches(overtake, reads="x", adds={"x": "int64"}).write_parquet(tmp_path, mode=mode)
    assert pd.read_parquet(tmp_path)["x"].tolist() == NEW


@pytest.mark.cluster
@pytest.mark.slow
def test_workers_write_the_files(tmp_path, flights_folder, flights_table):
    with local_cluster():
        ct.read_parquet(flights_folder, partition_rows=30_000).write_parquet(tmp_path)
    assert pd.read_parquet(tmp_path).equals(flights_table.to_pandas())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="peaks are read from /proc")
@pytest.mark.parametrize(("rows", "columns"), [(6_000_000, 2), (300_000, 64)])
def test_it_stays_in_the_budget(tmp_path, rows, columns):
    table = synthetic_table(rows, columns, 0)
    pq.write_table(table, tmp_path / "source", row_group_size=100_000)
    pq.write_table(table[:2000], small_twin(tmp_path / "source"))
    peak = measure("write", tmp_path / "source", memory="48MiB")
    assert peak.value == rows and peak.used < 48 << 20


def test_a_key_is_drawn_anew_after_it_was_written(tmp_path):
    ds = ct.from_arrow(pa.table({"g": np.arange(4000) // 10}))
    ds.kfold(4, key="g")[0][0].write_parquet(tmp_path / "train")
    assert all(500 < test.count() < 1000 for _, test in ct.read_parquet(tmp_path / "train").kfold(4, key="g"))
