"""On a GPU a batch takes the same few transfers, waits and launches, however many columns it has."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from tests.support import shim

ROWS = 200
FEW, MANY = 8, 800


def numbers(columns):
    """Four types, nulls, and codes that are stored plain, two to a byte, sparse and bundled."""
    random, row = np.random.default_rng(0), np.arange(ROWS)
    kinds = [
        lambda: random.normal(size=ROWS).astype("f4"),
        lambda: random.integers(0, 9, ROWS).astype("i2"),
        lambda: pa.array(random.normal(size=ROWS), mask=random.random(ROWS) < 0.2),
        lambda: (row == random.integers(ROWS)) * 7,
    ]
    return pa.table({f"c{place}": kinds[place % 4]() for place in range(columns)} | {"y": row % 2.0})


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}
    for columns in FEW, MANY:
        folder, table = tmp_path_factory.mktemp("counts"), numbers(columns)
        pq.write_table(table, folder / "rows.parquet")
        ds = ct.from_arrow(table, device="cpu", partition_rows=ROWS)
        bins = ds.fit_bins(table.column_names[:-1], max_bins=50)
        ds.bin(bins).save(folder / "store")
        made[columns] = folder, table, bins
    return made


def opened(origin, folder, table, bins):
    """The raw and the binned rows, as one batch."""
    options = {"device": "cuda", "partition_rows": ROWS, "memory": "2GiB"}
    if origin == "store":
        return None, ct.open_store(folder / "store", **options)
    raw = (
        ct.read_parquet(folder / "rows.parquet", **options)
        if origin == "parquet"
        else ct.from_arrow(table, **options)
    )
    return raw, raw.bin(raw.fit_bins(list(bins), max_bins=50))


JOBS = {
    "fit_bins": lambda raw, binned, path: raw.fit_bins(max_bins=50, sample_rows=60),
    "save": lambda raw, binned, path: binned.save(path),
    "histogram": lambda raw, binned, path: binned.histogram(weights="y"),
    "sample": lambda raw, binned, path: (binned if raw is None else raw).sample(0.5).to_arrow(),
}
CASES = [(origin, job) for origin in ("arrow", "parquet", "store") for job in JOBS]
CASES.remove(("store", "fit_bins"))


@pytest.fixture(autouse=True)
def one_block(monkeypatch):
    monkeypatch.setattr("coltile.jobs.fit.Fit.least_blocks", lambda self, columns: 1)


def counted(job, origin, made, path):
    with shim.installed():
        datasets = opened(origin, *made)
        with shim.counting() as counts:
            job(*datasets, path)
    return counts


@pytest.mark.parametrize(("origin", "job"), CASES)
def test_a_batch_takes_four_transfers_each_way_and_two_waits(origin, job, folders, tmp_path):
    few, many = (counted(JOBS[job], origin, folders[size], tmp_path / str(size)) for size in (FEW, MANY))
    for counts in few, many:
        assert (0 < counts.uploads <= 4, 0 < counts.downloads <= 4, counts.waits <= 2) == (True,) * 3, counts
    assert few.kernels == many.kernels


SUBSETS = {
    "kfold": lambda raw, binned, path: binned.kfold(3)[0][1].to_arrow(),
    "split": lambda raw, binned, path: binned.split("c1", 4)[0].to_arrow(),
}


@pytest.mark.filterwarnings("ignore::coltile.ColtileWarning")
@pytest.mark.parametrize("job", SUBSETS)
def test_a_subset_takes_all_columns_at_once(job, folders, tmp_path):
    few, many = (counted(SUBSETS[job], "store", folders[size], tmp_path) for size in (FEW, MANY))
    assert (few.kernels, few.uploads, few.waits) == (many.kernels, many.uploads, many.waits)
    assert (many.kernels["widen_columns"], many.kernels["list_rows"], many.waits) == (1, 1, 2)


def test_a_part_goes_up_and_comes_down_as_it_is_stored(tmp_path):
    rows, random = 50_000, np.random.default_rng(0)
    table = pa.table({"few": random.integers(0, 9, rows), "rare": (random.random(rows) < 0.01) * 1})
    with shim.installed():
        ds = ct.from_arrow(table, device="cuda", partition_rows=rows)
        binned = ds.bin(ds.fit_bins())
        with shim.counting() as saving:
            binned.save(tmp_path / "store")
        with shim.counting() as reading:
            ct.open_store(tmp_path / "store", device="cuda", partition_rows=rows).histogram()
    assert rows / 2 < saving.downloaded_bytes < 0.55 * rows
    assert rows / 2 < reading.uploaded_bytes < 0.55 * rows
