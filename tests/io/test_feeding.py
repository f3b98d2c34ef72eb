"""A GPU task reads ahead on host threads and expands pages on the card, and gets the rows that pyarrow gives."""

import threading
from functools import partial

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile.devices.cuda import BLOCK_THREADS
from coltile.errors import ArgumentError, DataError
from coltile.io.filesystem.prefetch import abreast
from coltile.io.parquet.pages import feeding
from coltile.io.parquet.statistics import IrregularError
from tests.support import pages, reference, servers, shim


@pytest.fixture(params=["shim", pytest.param("gpu", marks=pytest.mark.gpu)])
def card(request):
    with shim.installed() if request.param == "shim" else dask.config.set():
        yield "cuda"


def reading_threads(count):
    return dask.config.set({"coltile.reading-threads": count})


def helpers():
    return [each for each in threading.enumerate() if each.name.startswith(("coltile-read", "coltile-ahead"))]


@pytest.mark.parametrize(
    ("writer", "seed"), [(name, seed) for name in pages.WRITERS for seed in range(12 if name == "pyarrow" else 3)]
)
def test_a_random_table_is_expanded_to_pyarrows_rows(card, writer, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(IrregularError, "__init__", lambda _: pytest.fail("the page reader gave up"))
    random, path = np.random.default_rng([seed, len(writer), 1]), tmp_path / "rows.parquet"
    rows = int(random.choice([9, 700, 11_000]))
    table = pages.random_table(random, rows, 7)
    pages.WRITERS[writer](random, table, path, int(random.integers(rows // 3, 2 * rows)))
    if seed % 2:
        pages.shrink_windows(monkeypatch, 4_000)
    if seed % 3:
        monkeypatch.setattr("coltile.plan.sizing._GPU_BATCH_ROWS", 32 + rows // 7)
    ds = ct.read_parquet(path, device=card, partition_rows=rows)
    expected = pq.read_table(path).cast(ds.schema)
    start, stop = sorted(random.integers(0, rows, 2).tolist())
    with reading_threads([4, 1, 3, 0][seed % 4]):
        reference.assert_same(ds.to_arrow(), expected)
        reference.assert_same(ds.slice(start, stop).to_arrow(), expected[start:stop])


def test_blocks_of_the_real_size_expand_the_same_rows(tmp_path, monkeypatch):
    random, rows = np.random.default_rng(0), 5_000
    keys = np.repeat(random.integers(0, 700, rows), random.choice([1, 1, 30], rows))[:rows]
    table = pa.table({"indexed": pa.array(keys, mask=keys % 3 == 0), "plain": pa.array(keys / 2, mask=keys < 99)})
    pq.write_table(table, tmp_path / "rows.parquet", use_dictionary=["indexed"])
    with shim.installed(), monkeypatch.context() as patch:
        patch.setattr("coltile.devices.cuda.open_gpu", partial(shim.ShimBackend, block_threads=BLOCK_THREADS))
        assert ct.read_parquet(tmp_path, device="cuda", partition_rows=rows).to_arrow().equals(table)


def test_remote_files_are_fetched_once(card, tmp_path):
    pytest.importorskip("aiohttp")
    random = np.random.default_rng(0)
    tables = [pa.table({name: random.random(60_000) for name in "abc"}) for _ in range(2)]
    for number, table in enumerate(tables):
        pq.write_table(table, tmp_path / f"{number}.parquet", row_group_size=15_000)
    with servers.http_server(tmp_path) as server, reading_threads(4):
        urls = [f"{server.url}/{number}.parquet" for number in range(2)]
        ds = ct.read_parquet(urls, device=card, partition_rows=120_000)
        server.requests.clear()
        assert ds.to_arrow().equals(pa.concat_tables(tables))
    assert sum(size for *_, size in server.requests) < 1.1 * sum(file.stat().st_size for file in tmp_path.iterdir())


def test_pages_go_up_packed_and_beside_the_tasks_stream(tmp_path):
    rows = 40_000
    pq.write_table(pa.table({"x": np.random.default_rng(0).integers(0, 4, rows)}), tmp_path / "rows.parquet")
    with shim.installed(), shim.counting() as counts:
        assert len(ct.read_parquet(tmp_path, device="cuda", partition_rows=rows).fit_bins()["x"].values) == 4
    assert rows / 4 < counts.uploaded_bytes < rows / 3
    assert (counts.kernels["expand_pieces"], len(counts.streams)) == (1, 2)


@pytest.mark.parametrize("threads", [0, 3])
def test_row_groups_are_read_at_once_by_as_many_threads_as_are_set(card, threads, tmp_path, monkeypatch):
    table = pa.table({"x": np.arange(600)})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=100)
    together, names, original = threading.Barrier(max(threads, 1), timeout=60), set(), feeding.packed_chunks

    def packed(*args, **options):
        names.add(threading.current_thread().name)
        together.wait()
        return original(*args, **options)

    monkeypatch.setattr(feeding, "packed_chunks", packed)
    with reading_threads(threads):
        assert ct.read_parquet(tmp_path, device=card, partition_rows=600).to_arrow().equals(table)
    assert sum(name.startswith("coltile-read") for name in names) == threads
    assert not helpers()


def test_a_task_has_its_share_of_the_cores(monkeypatch):
    monkeypatch.setattr("coltile.cluster.graphs.CPU_COUNT", 12)
    query = ct.from_arrow(pa.table({"x": [1]}), device="cpu")._query
    for workers, share in (1, 12), (5, 2), (20, 1):
        with dask.config.set(num_workers=workers):
            assert query.runner().resources.feeding.threads == share
    with reading_threads(-1), pytest.raises(ArgumentError, match="reading-threads"):
        query.runner()


@pytest.mark.slow
def test_a_slow_consumer_keeps_the_card_and_pinned_memory_within_the_budget(tmp_path):
    budget, random = 4 << 20, np.random.default_rng(0)
    table = pa.table({name: random.random(400_000) for name in "abcd"})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=5_000, use_dictionary=False)
    with shim.installed(), reading_threads(64), shim.counting() as counts:
        batches = ct.read_parquet(tmp_path, device="cuda", memory=budget, partition_rows=len(table)).batches(5_000)
        next(batches)
        threading.Event().wait(0.3)
        ahead_bytes = counts.uploaded_bytes
        assert sum(map(len, batches)) == len(table) - 5_000
    assert ahead_bytes < budget // 4
    assert 0 < counts.pinned_bytes <= budget // 16
    assert counts.peak_bytes < budget // 2


@pytest.mark.parametrize("job", ["save", "persist"])
def test_a_kept_column_does_not_keep_those_that_came_with_it(job, tmp_path):
    table = pa.table({f"c{place}": np.arange(40_000.0) for place in range(20)})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=5_000, use_dictionary=False)
    with shim.installed(), reading_threads(0), shim.counting() as counts:
        ds = ct.read_parquet(tmp_path / "rows.parquet", device="cuda", partition_rows=len(table))
        total = sum(map(ct.col, table.column_names), ct.col("c0"))
        JOBS[job](ds.with_columns(total=total).select("c0", "total"), tmp_path / "store")
    assert counts.peak_bytes < 0.6 * table.nbytes


def test_streams_run_one_item_ahead_and_end_with_their_consumer():
    made, closed = [], []

    def stream(name):
        try:
            for number in range(3):
                made.append((name, number))
                yield (name, number), number == 2
        finally:
            closed.append(name)

    assert list(abreast(map(stream, "abc"), 2)) == [(name, number) for name in "abc" for number in range(3)]
    made.clear(), closed.clear()
    items = abreast(map(stream, "abc"), 2)
    assert next(items) == ("a", 0)
    items.close()
    assert set(made) <= {("a", 0), ("a", 1), ("b", 0)}
    assert set(closed) == {name for name, _ in made}
    assert not helpers()


def test_pyarrow_takes_over_for_one_row_group(card, tmp_path, monkeypatch):
    table = pages.random_table(np.random.default_rng(0), 3_000, 6)
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=1_100)
    pages.give_up_on_short_groups(monkeypatch, 1_100)
    with reading_threads(3):
        reference.assert_same(ct.read_parquet(tmp_path, device=card).to_arrow(), table)


JOBS = {
    "to_arrow": lambda ds, path: ds.to_arrow(),
    "fit_bins": lambda ds, path: ds.fit_bins(),
    "persist": lambda ds, path: ds.persist(),
    "first batch": lambda ds, path: next(ds.batches(4)),
    "save": lambda ds, path: ds.save(path),
}


@pytest.mark.parametrize("job", JOBS)
def test_an_index_outside_its_dictionary_is_refused(card, job, tmp_path):
    path, sound = tmp_path / "rows.parquet", pa.table({"x": [7.5, 0.0, 1.5, 0.0]})
    pq.write_table(sound, path, compression="none")
    packed = bytes([2, 3, 0b01_10_01_00])
    assert path.read_bytes().count(packed) == 1
    path.write_bytes(path.read_bytes().replace(packed, bytes([2, 3, 0b01_11_01_00])))
    for device in "cpu", card:
        with pytest.raises(DataError, match=r"rows\.parquet"):
            JOBS[job](ct.read_parquet(path, device=device), tmp_path / "store")
    assert ct.from_arrow(sound, device=card).to_arrow().equals(sound)


def test_changed_bytes_give_the_same_rows_or_an_error_on_both_backends(card, tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "rows.parquet"
    keys = np.repeat(random.integers(0, 5, 150), random.choice([1, 1, 12], 150))
    table = pa.table({"x": pa.array(keys, mask=keys == 2), "s": pa.array(keys).cast(pa.string())})
    pq.write_table(table, path, compression="none", write_statistics=False)
    sound, outcomes = path.read_bytes(), set()
    footer_at = len(sound) - 8 - int.from_bytes(sound[-8:-4], "little")

    def read(device):
        try:
            return ct.read_parquet(path, device=device, partition_rows=len(table)).to_arrow().to_pydict()
        except (DataError, UnicodeDecodeError):
            return None

    for _ in range(60):
        data = bytearray(sound)
        data[random.integers(4, footer_at)] ^= 1 << random.integers(8)
        path.write_bytes(data)
        found = read(card)
        assert found == read("cpu")
        outcomes.add(found is None)
    assert outcomes == {True, False}
