"""`coltile build` keeps keys out of the features."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile.cli import main


def built(tmp_path, capsys, table, *flags):
    """The binned columns, and what the command said."""
    pq.write_table(pa.table(table), tmp_path / "in.parquet", row_group_size=700)
    assert main(["build", str(tmp_path / "in.parquet"), str(tmp_path / "store"), "--overwrite", *flags]) == 0
    store = ct.open_store(tmp_path / "store")
    assert store.schema.names == list(table)
    return list(store.bins), capsys.readouterr().err


def columns(rows):
    row, random = np.arange(rows), np.random.default_rng(0)
    names = np.char.add("user ", random.permutation(rows).astype(str))
    return {
        "id": 3 * row + 7,
        "name": pa.array(names, mask=row == 5),
        "falls": -row,
        "rises, then falls": np.where(row < rows - 1, row, 0),
        "from several writers": np.argsort(row + random.integers(0, 100, rows)),
        "with a null": np.where(row == 5, np.nan, row),
        "shuffled": random.permutation(rows),
        "month": row // 100,
        "hour": row % 24,
        "repeats at last": np.where(row < rows - 1, names, names[0]),
        "time": row / 7,
        "y": row < rows // 2,
    }


def test_keys_are_kept_unbinned_and_named(tmp_path, capsys):
    table = columns(3000)
    binned, said = built(tmp_path, capsys, table, "--keep", "y")
    assert binned == list(table)[6:-1] and "kept unbinned as keys: 'id', 'name', 'falls'" in said
    binned, said = built(tmp_path, capsys, table, "--feature", "id", "--categorical", "name")
    assert binned == ["id", "name", *list(table)[6:]] and "keys: 'falls'" in said


@pytest.mark.parametrize("rows", [0, 999])
def test_few_rows_have_no_keys(tmp_path, capsys, rows):
    table = columns(999)
    assert built(tmp_path, capsys, {name: column[:rows] for name, column in table.items()}) == (list(table), "")
