"""A wide table is read in many blocks of columns, and no block pays for the columns of the others."""

import pickle

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile.dataset import query_of
from tests.support import pages, reference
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


@pytest.fixture
def footers(monkeypatch):
    """For each footer that pyarrow parses, how many columns it has."""
    widths, real = [], pq.ParquetFile.__init__

    def counted(file, *args, metadata=None, **options):
        real(file, *args, metadata=metadata, **options)
        widths.extend([] if metadata else [file.metadata.num_columns])

    monkeypatch.setattr(pq.ParquetFile, "__init__", counted)
    return widths


def test_pyarrow_is_given_footers_of_only_the_columns_that_it_is_to_decode(tmp_path, device, footers):
    tables = [table(seed, "bool").append_column("paged", pa.array(range(60))) for seed in range(3)]
    tables[1] = tables[1].select(range(COLUMNS, -1, -1))
    for number, each in enumerate(tables):
        pq.write_table(each, tmp_path / str(number), row_group_size=25)
    expected = pa.concat_tables(tables, promote_options="default")
    rows = ct.read_parquet(tmp_path, memory="4MiB", device=device, partition_rows=70)
    picked, names = [179, 0, 61, 84, 85], ["f700", "paged", "f3"]
    assert rows.to_arrow() == expected
    assert rows.select(*names).take(picked).to_arrow() == expected.select(names).take(picked)
    assert sum(width > COLUMNS for width in footers) == len(tables)


@pytest.mark.parametrize("spark_times", [False, True])
@pytest.mark.parametrize("store_schema", [False, True])
def test_a_cut_footer_keeps_every_type(store_schema, spark_times, tmp_path, monkeypatch, footers):
    numbers, words = pa.array([3, None, 1, 4, 1]), pa.array(["oak", "elm", None, "ash", "oak"])
    types = [pa.timestamp("s"), pa.timestamp("ms", "Asia/Tokyo"), pa.duration("ms"), pa.time64("us"), pa.float16()]
    columns = {str(type): numbers.cast(type) for type in [*types, pa.decimal128(22, 2), pa.bool_(), pa.uint8()]}
    columns = {
        "nested": pa.array([{"a": 1, "b": [2]}] * 5),
        "a.b": words,
        "tree": words.dictionary_encode(),
        **columns,
    }
    options = {"store_schema": store_schema, "use_deprecated_int96_timestamps": spark_times}
    pq.write_table(pa.table(columns), tmp_path / "a", row_group_size=2, compression="lz4", **options)
    names = list(columns)[1:]
    expected = ct.read_parquet(tmp_path, columns=names, device="cpu").to_arrow()
    assert expected["timestamp[ms, tz=Asia/Tokyo]"].cast(pa.timestamp("ms")) == pa.chunked_array(
        [numbers.cast("timestamp[ms]")]
    )

    monkeypatch.setattr("coltile.io.parquet.footers._WIDE_COLUMNS", 1)
    rows = ct.read_parquet(tmp_path, columns=names, device="cpu", partition_rows=3)
    footers.clear()
    reference.assert_same(rows.to_arrow(), expected)
    assert set(footers) == {len(names)}


@pytest.mark.parametrize("writer", pages.WRITERS)
def test_the_footer_of_every_writer_can_be_cut(writer, tmp_path, monkeypatch, footers):
    monkeypatch.setattr("coltile.io.parquet.footers._WIDE_COLUMNS", 1)
    random = np.random.default_rng(len(writer))
    written = pages.random_table(random, 5_000, 20).append_column("flag", pa.array(random.random(5_000) < 0.5))
    pages.WRITERS[writer](random, written, tmp_path / "a", 2_048)
    rows = ct.read_parquet(tmp_path, columns=written.column_names[3:], device="cpu", partition_rows=1_500)
    expected = pq.read_table(tmp_path / "a", columns=rows.schema.names).cast(rows.schema)
    footers.clear()
    reference.assert_same(rows.to_arrow(), expected)
    assert set(footers) == {expected.num_columns}


def test_a_remote_task_fetches_only_its_own_share_of_a_footer(tmp_path):
    pq.write_table(expected := table(0, "bool"), tmp_path / "a", row_group_size=20)
    with http_server(tmp_path) as server:
        rows = ct.read_parquet(f"{server.url}/a", columns=["f5", "f6"], partition_rows=60)
        server.requests.clear()
        assert rows.to_arrow() == expected.select(["f5", "f6"])
    assert [method for method, _, _ in server.requests].count("GET") <= 3


def test_files_past_the_limit_on_offsets_share_one_footer_among_their_blocks(tmp_path, footers, monkeypatch):
    monkeypatch.setattr("coltile.io.parquet.footers._MOST_OFFSETS", 0)
    expected = table(0, "bool").append_column("paged", pa.array(range(60)))
    pq.write_table(expected, tmp_path / "a", row_group_size=30)
    rows = ct.read_parquet(tmp_path, memory="4MiB")
    assert "column blocks:   1\n" not in rows.explain()
    with dask.config.set(num_workers=1):
        assert rows.to_arrow() == expected and len(footers) == 2


def test_a_file_that_is_opened_again_after_a_rewrite_has_its_new_footer(tmp_path):
    with dask.config.set(scheduler="sync"):
        for seed, group_rows in ((0, 30), (1, 20)):
            pq.write_table(expected := table(seed, "bool"), tmp_path / "a", row_group_size=group_rows)
            assert ct.read_parquet(tmp_path, columns="f7").to_arrow() == expected.select(["f7"])


def test_a_task_carries_only_the_offsets_of_its_own_chunks_and_fetches_no_footer(tmp_path):
    pq.write_table(expected := table(0), tmp_path / "a", row_group_size=20)
    with http_server(tmp_path) as server:
        rows = ct.read_parquet(f"{server.url}/a", columns=["f5", "f6"], partition_rows=60)
        server.requests.clear()
        assert rows.to_arrow() == expected.select(["f5", "f6"])
    assert [method for method, _, _ in server.requests].count("GET") == 1
    assert len(pickle.dumps(query_of(rows).plan.narrow(["f5"]).cut(range(20), []).source)) < 3000
