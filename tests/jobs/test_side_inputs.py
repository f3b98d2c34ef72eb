"""Counts are made once and remembered for as long as the data is known to be the same."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile import col
from coltile.errors import DataError

ROWS = 1000
TABLE = pa.table({"x": np.arange(ROWS), "y": np.arange(ROWS) % 3})


def watched(ds, seen):
    """Column `z` is a copy of `y`, and `seen` gets the number of rows that it is computed for."""

    def copy(columns):
        seen.append(len(columns["y"]))
        return {"z": columns["y"]}

    return ds.map_batches(copy, reads="y", adds={"z": "int64"})


def test_stratified_folds_share_one_counting_pass():
    seen = []
    folds = watched(ct.from_arrow(TABLE, partition_rows=300), seen).kfold(5, stratify="z")
    tests = [(train.select("x").to_arrow(), test.select("x").to_arrow())[1] for train, test in folds]
    assert sorted(pa.concat_tables(tests)["x"].to_pylist()) == list(range(ROWS))
    # Each of the ten jobs reads the classes itself, and one pass came before them all.
    assert sum(seen) == 11 * ROWS


def test_a_filter_is_counted_once_for_all_that_follows_it():
    seen = []
    kept = watched(ct.from_arrow(TABLE), seen).filter(col("z") == 0)
    assert kept.count() == kept.select("x").with_columns(w=col("x") + 1).count() == 334
    assert kept.slice(10, None).count() == 324
    assert sum(seen) == ROWS
    assert kept.filter(col("x") < 10).count() == 4
    assert kept.count() == 334


def test_a_remembered_count_is_not_given_for_a_file_that_has_changed(tmp_path):
    pq.write_table(TABLE, tmp_path / "rows.parquet")
    kept = ct.read_parquet(tmp_path).filter(col("y") == 0)
    assert kept.count() == 334
    pq.write_table(TABLE.slice(500), tmp_path / "rows.parquet")
    with pytest.raises(DataError, match="has changed"):
        kept.count()


def test_a_dask_frame_is_counted_anew_since_nothing_tells_when_it_changes(tmp_path):
    path = tmp_path / "rows.parquet"
    pq.write_table(TABLE, path)
    kept = ct.from_dask(dd.from_map(pd.read_parquet, [path])).filter(col("y") == 0)
    assert kept.count() == 334
    pq.write_table(TABLE.slice(500), path)
    assert kept.count() == 167
