"""A wide table is read in many blocks of columns, and no block pays for the columns of the others."""

import pickle

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile.dataset import query_of
from tests.support.servers import http_server

COLUMNS = 1200


def table(seed, type="float32"):
    random = np.random.default_rng(seed)
    arrays = (pa.array(random.integers(0, 2, 60), mask=random.random(60) < 0.1) for _ in range(COLUMNS))
    return pa.table({f"f{number}": array.cast(type) for number, array in enumerate(arrays)})


@pytest.fixture
def parses(monkeypatch):
    """An item for each time that pyarrow opens a file."""
    calls, real = [], pq.ParquetFile.__init__
    monkeypatch.setattr(pq.ParquetFile, "__init__", lambda *args, **options: calls.append(real(*args, **options)))
    with dask.config.set(num_workers=1):
        yield calls


def test_no_task_parses_a_footer_whatever_the_order_of_each_files_columns(tmp_path, device, parses):
    tables = [table(0), table(1).select(range(COLUMNS - 1, 0, -1)), table(2)]
    for number, each in enumerate(tables):
        pq.write_table(each, tmp_path / str(number), row_group_size=25)
    expected = pa.concat_tables(tables, promote_options="default")
    rows = ct.read_parquet(tmp_path, memory="8MiB", missing_columns="null", device=device, partition_rows=70)
    picked, names = [179, 0, 61, 84, 85], ["f700", "f0", "f3"]
    assert rows.to_arrow() == expected
    assert rows.select(*names).take(picked).to_arrow() == expected.select(names).take(picked)
    assert len(parses) == len(tables)


def test_columns_that_pyarrow_decodes_share_one_opening_of_their_file(tmp_path, parses):
    expected = table(0, "bool").append_column("paged", pa.array(range(60)))
    pq.write_table(expected, tmp_path / "a", row_group_size=30)
    rows = ct.read_parquet(tmp_path, memory="4MiB")
    assert "column blocks:   1\n" not in rows.explain()
    assert rows.to_arrow() == expected and len(parses) == 2


def test_a_file_that_is_opened_again_after_a_rewrite_has_its_new_footer(tmp_path):
    with dask.config.set(scheduler="sync"):
        for seed, group_rows in ((0, 30), (1, 20)):
            pq.write_table(expected := table(seed, "bool"), tmp_path / "a", row_group_size=group_rows)
            assert ct.read_parquet(tmp_path, columns="f7").to_arrow() == expected.select(["f7"])


def test_a_task_carries_only_the_places_of_its_own_chunks_and_fetches_no_footer(tmp_path):
    pq.write_table(expected := table(0), tmp_path / "a", row_group_size=20)
    with http_server(tmp_path) as server:
        rows = ct.read_parquet(f"{server.url}/a", columns=["f5", "f6"], partition_rows=60)
        server.requests.clear()
        assert rows.to_arrow() == expected.select(["f5", "f6"])
    assert [method for method, _, _ in server.requests].count("GET") == 1
    assert len(pickle.dumps(query_of(rows).plan.narrow(["f5"]).cut(range(20), []).source)) < 3000
