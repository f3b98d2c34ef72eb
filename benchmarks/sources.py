"""Sources that are far away."""

import tempfile
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import coltile as ct
from benchmarks.harness import DATA, Result, best_of, in_fresh_process, synthetic_table
from tests.support.servers import http_server

DELAY = 0.03
GROUP_ROWS = 49_152
SMALL_FILES = 100


def read_remote(url, local):
    """Seconds for coltile, for pyarrow on the same server, and for coltile from the disk."""
    files = fsspec.filesystem("http")
    urls = [f"{url}/{path.name}" for path in sorted(Path(local).iterdir())]
    contenders = [
        lambda: ct.read_parquet(urls, device="cpu").to_arrow(),
        lambda: pq.read_table(urls, filesystem=files),
        lambda: ct.read_parquet(local, device="cpu").to_arrow(),
    ]
    assert contenders[0]().to_pandas().equals(contenders[1]().to_pandas())
    return best_of(contenders, 2)


def histogram_remote(url, local):
    return best_of(
        [lambda place=place: ct.open_store(place, device="cpu").histogram() for place in (url, local)], 5
    )


def requests_of(server, job):
    server.requests.clear()
    job()
    return len(server.requests)


def remote(folder):
    random = np.random.default_rng(0)
    table = pa.table({f"f{number}": random.random(6 * GROUP_ROWS, np.float32) for number in range(32)})
    for name in ("large", "small"):
        (folder / name).mkdir()
    pq.write_table(table, folder / "large" / "0.parquet", row_group_size=GROUP_ROWS, use_dictionary=False)
    for number in range(SMALL_FILES):
        pq.write_table(synthetic_table(1000, 32, number), folder / "small" / f"{number:03d}.parquet")
    rows = ct.read_parquet(folder / "large", device="cpu")
    rows.bin(rows.fit_bins()).save(folder / "store")
    with http_server(folder, delay=DELAY) as server:
        far = f"{1000 * DELAY:.0f} ms a request"
        for name, work in (("large", "36 MiB in 6 row groups"), ("small", f"{SMALL_FILES} small files")):
            ours, peer, floor = in_fresh_process(read_remote, f"{server.url}/{name}", folder / name).value
            yield Result(f"open and read {work}, {far}", ours, "s", "pyarrow", peer, None, floor, "from the disk")
        ours, floor = in_fresh_process(histogram_remote, f"{server.url}/store", folder / "store").value
        yield Result(f"open and histogram a store, {far}", ours, "s", floor=floor, floor_name="from the disk")
        rows = ct.read_parquet(f"{server.url}/large/0.parquet", device="cpu")
        yield Result("a pass over those 36 MiB", requests_of(server, rows.fit_bins), "requests", target=19)
        store = ct.open_store(f"{server.url}/store", device="cpu")
        yield Result("a pass over that store", requests_of(server, store.histogram), "requests", target=19)


def run():
    DATA.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        return list(remote(Path(folder)))
