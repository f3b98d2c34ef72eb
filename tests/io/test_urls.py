"""URLs that are no object store's: HTTP, SFTP and archives. The servers are on the loopback address."""

import gzip
import os
import pickle
import zipfile
from collections import defaultdict
from itertools import cycle

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile.errors import ArgumentError, DataError, SourceNotFoundError, StorageError
from tests.support.faults import NEW, OLD, numbers
from tests.support.servers import faulty_relay, http_server

LARGE = pa.table({name: np.random.default_rng(0).random(40_000) for name in "abcd"})


@pytest.fixture
def folder(tmp_path):
    for year, values in ((2013, [1, 2]), (2014, [3])):
        (tmp_path / "my data" / f"year={year}").mkdir(parents=True)
        pq.write_table(pa.table({"x": values}), tmp_path / "my data" / f"year={year}" / "a.parquet")
    (tmp_path / "my data" / "_SUCCESS").touch()
    pq.write_table(LARGE, tmp_path / "large.parquet", row_group_size=5000)
    return tmp_path


def read(paths, **options):
    return ct.read_parquet(paths, **options).to_arrow().to_pydict()


def test_files_folders_globs_and_lists_over_http(folder, device):
    with http_server(folder) as server:
        root = f"{server.url}/my%20data"
        files = [f"{root}/year={year}/a.parquet" for year in (2013, 2014)]
        for paths in (root, f"{root}/", f"{root}/*/*.parquet", files):
            assert read(paths, device=device) == {"x": [1, 2, 3], "year": [2013, 2013, 2014]}
        assert read(files[1]) == {"x": [3]}
        with pytest.raises(SourceNotFoundError, match=r"lost\.parquet"):
            read(f"{root}/lost.parquet")


@pytest.mark.parametrize("query", ["?path=/k=v/file", "?a=[1]*&b=/_c/.d", "#/k=v/"])
def test_a_query_is_neither_folders_nor_a_pattern(folder, query):
    (folder / "a.csv.gz").write_bytes(gzip.compress(b"x,y\n1,2\n"))
    with http_server(folder) as server:
        urls = [f"{server.url}/my%20data/year={year}/a.parquet{query}" for year in (2013, 2014)]
        assert read(urls[0]) == {"x": [1, 2]}
        assert read([urls[0], urls[1].replace("k=v", "k=w")]) == {"x": [1, 2, 3], "year": [2013, 2013, 2014]}
        assert ct.import_csv(f"{server.url}/a.csv.gz{query}", folder / "store").schema.names == ["x", "y"]


def test_a_refusal_is_no_missing_file_and_its_signature_is_not_shown(folder):
    with http_server(folder) as server, pytest.raises(StorageError, match=r"large\.parquet: .*403") as caught:
        read(f"{server.url}/large.parquet?signature=stale")
    assert "stale" not in str(caught.value)


@pytest.mark.parametrize("fault", [(503, "Busy"), (429, "SlowDown"), "lose the reply", "cut the body"], ids=str)
def test_a_passing_failure_over_http_is_retried(folder, monkeypatch, fault):
    def two_of_three(method, path):
        if fault != "cut the body" or (method == "GET" and path.endswith(".parquet")):
            return next(turns[method, path])
        return None

    monkeypatch.setattr("coltile.io.filesystem.web._PAUSES", (0,) * 9)
    numbers(OLD).save(folder / "store")
    turns = defaultdict(lambda: cycle([fault, fault, None]))
    with http_server(folder) as server, faulty_relay(server.url) as relay, dask.config.set(scheduler="sync"):
        relay.fault = two_of_three
        assert read(f"{relay.url}/large.parquet", columns="b") == LARGE.select(["b"]).to_pydict()
        assert read(f"{relay.url}/my%20data")["x"] == [1, 2, 3]
        assert ct.open_store(f"{relay.url}/store").to_arrow()["x"].to_pylist() == OLD
        relay.fault = lambda *_: (503, "Busy")
        with pytest.raises(StorageError, match=r"large\.parquet: the server answered 503"):
            read(f"{relay.url}/large.parquet")


def test_a_server_without_ranges_serves_small_files_and_is_told_of_large_ones(folder):
    # More threads would write parts so small that each is fetched whole.
    with dask.config.set(num_workers=2):
        ct.from_arrow(LARGE).save(folder / "store")
    with http_server(folder, ranges=False) as server:
        assert read(f"{server.url}/my%20data")["x"] == [1, 2, 3]
        store = ct.open_store(f"{server.url}/store")
        assert store.to_arrow() == LARGE
        for job in (lambda: read(f"{server.url}/large.parquet"), store.select("c").to_arrow):
            with pytest.raises(StorageError, match="does not answer requests for a range of bytes: download"):
                job()


def test_a_file_that_is_rewritten_at_the_same_size_is_told_and_can_be_opened_again(folder):
    with http_server(folder) as server:
        rows = ct.read_parquet(url := f"{server.url}/my%20data/year=2014/a.parquet")
        pq.write_table(pa.table({"x": [4]}), path := folder / "my data" / "year=2014" / "a.parquet")
        os.utime(path, (1, 1))
        with pytest.raises(DataError, match="has changed"):
            rows.to_arrow()
        assert read(url) == {"x": [4]}


def test_a_store_is_read_over_http_and_not_written(folder, device):
    numbers(OLD).save(folder / "störe 1")
    numbers(NEW).save(folder / "störe 1", mode="append")
    with http_server(folder) as server:
        for url in (f"{server.url}/störe 1", f"{server.url}/st%C3%B6re%201/"):
            assert ct.open_store(url, device=device).to_arrow()["x"].to_pylist() == OLD + NEW
        for write in (numbers(OLD).save, numbers(OLD).write_parquet):
            with pytest.raises(ArgumentError, match="HTTP is only for reading"):
                write(f"{server.url}/new")
    with http_server(folder, lists=False) as server, pytest.raises(StorageError, match="shows no list of files"):
        ct.open_store(f"{server.url}/störe 1")


def test_the_same_path_in_two_archives_is_two_files(folder):
    for year in (2013, 2014):
        with zipfile.ZipFile(folder / f"{year}.zip", "w") as archive:
            archive.write(folder / "my data" / f"year={year}" / "a.parquet", "a.parquet")
    assert read([f"zip://a.parquet::file://{folder}/{year}.zip" for year in (2013, 2014)]) == {"x": [1, 2, 3]}
    with http_server(folder) as server, faulty_relay(server.url) as relay:
        faults = iter([(503, "Busy")] * 2)
        relay.fault = lambda *_: next(faults, None)
        assert read(f"zip://a.parquet::{relay.url}/2014.zip") == {"x": [3]}


@pytest.fixture
def sftp(folder):
    pytest.importorskip("paramiko")
    from tests.support.sftp import sftp_server

    with sftp_server(folder) as found:
        yield found


@pytest.mark.slow
def test_many_threads_read_and_write_over_sftp(sftp, folder):
    url, options = sftp
    assert read(f"{url}/my data", storage_options=options) == {"x": [1, 2, 3], "year": [2013, 2013, 2014]}
    with dask.config.set(num_workers=4):
        rows = ct.read_parquet(f"{url}/large.parquet", storage_options=options)
        saved = rows.save(f"{url}/store", storage_options=options)
        saved.write_parquet(f"{url}/copy", storage_options=options)
        assert pickle.loads(pickle.dumps(rows)).select("c").to_arrow() == LARGE.select(["c"])
    assert pq.read_table(folder / "copy") == ct.open_store(folder / "store").to_arrow() == LARGE


def test_a_failed_login_and_an_unknown_option_are_told_without_the_password(sftp):
    url, options = sftp
    with pytest.raises(StorageError, match=r"cannot open sftp://user@127.*Authentication failed"):
        read(url.replace("testing", "wrong") + "/a", storage_options=options)
    with pytest.raises(ArgumentError, match=r"cannot open sftp://user@127.*'colour'"):
        read(f"{url}/a", storage_options=options | {"colour": 1})
