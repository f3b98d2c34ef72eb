"""Every job gives the same answer on threads, on the synchronous scheduler and on a cluster."""

import logging
import re
from contextlib import contextmanager
from functools import partial

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dask.utils import key_split
from distributed import Client

import coltile as ct
from coltile import col
from coltile.columns.column import arrival_backend
from coltile.devices import has_gpu
from coltile.errors import ClusterError, DeviceError
from tests.support.fixtures import local_cluster

pytestmark = pytest.mark.cluster

ROWS = 20_000
INDEX = np.random.default_rng(1).integers(-ROWS, ROWS, 5_000)


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    return pa.table(
        {
            "row": np.arange(ROWS),
            "x": pa.array(random.normal(size=ROWS), mask=random.random(ROWS) < 0.1),
            "n": random.integers(0, 5, ROWS, np.int16),
            "tree": pa.array(["ash", "elm", "oak", None]).take(random.integers(0, 4, ROWS)),
        }
    )


@pytest.fixture(scope="module")
def path(table, tmp_path_factory):
    path = tmp_path_factory.mktemp("cluster") / "table.parquet"
    pq.write_table(table, path, row_group_size=2_000)
    return path


def read(path, **settings):
    return ct.read_parquet(path, **{"partition_rows": 2_000, "device": "cpu", **settings})


@contextmanager
def tasks_run(client):
    """Their names, once the block ends. Dask's own goes by the workers' clocks, which a busy machine skews."""
    names, earlier = [], len(client.get_task_stream())
    yield names
    names += [key_split(task["key"]) for task in client.get_task_stream()[earlier:]]


def binned(ds):
    return ds.bin(ds.fit_bins(["x", "n", "tree"], sample_rows=3_000))


def histogram(ds, folder):
    result = binned(ds).histogram(weights="row")
    return [(result[name].counts.tolist(), result[name].sums["row"].tolist()) for name in ("x", "n", "tree")]


def layouts(ds, folder):
    matrices = dask.compute(*binned(ds).select("x", "n").to_layout("col32"))
    return np.concatenate([np.asarray(matrix.data) for matrix in matrices]).tobytes()


def shaping(ds, folder):
    """A join, a concat of files with rows on the workers, and the folds that take a pass."""
    heights = ct.from_arrow(pa.table({"tree": ["oak", "ash"], "height": [40, 35]})).persist()
    both = ct.concat([ds.join(heights, on="tree"), ds.join(heights, on="tree", how="inner").persist()])
    folds = [*both.kfold(2, stratify="tree"), *both.take(INDEX).time_folds(2, by="row", gap=100)]
    return [test.select("row", "height").to_arrow().to_pydict() for _, test in folds]


def upkeep(ds, folder):
    """An append that extends the categories, an update and a compaction."""
    first = binned(ds.filter(col("tree") != "elm")).save(folder)
    with pytest.warns(ct.ColtileWarning, match="were not made for") as told:
        ds.with_columns(n=col("n") + 1).save(folder, mode="append", new_categories="extend")
    rows = ct.concat([first.select("row"), ds.select("row")]).with_columns(twice=col("row") * 2)
    with pytest.raises(ValueError, match="values of 'row' repeat"):
        rows.save(folder, mode="update", match="row")
    rows.save(folder, mode="update", match="row", by_position=True, drop="x")
    store = ct.compact_store(folder, device="cpu")
    return store.to_arrow(), store.bins, [str(each.message) for each in told if each.category is ct.ColtileWarning]


JOBS = {
    "shaping": shaping,
    "upkeep": upkeep,
    "head": lambda ds, _: binned(ds).filter(col("row") % 1000 == 0).head(7),
    "describe": lambda ds, _: binned(ds).describe().drop_columns(["mean", "std"]),
    "count": lambda ds, _: ds.filter(col("x") > 0).count(),
    "fit_bins": lambda ds, _: ds.fit_bins(sample_rows=3_000).to_json(),
    "histogram": histogram,
    "collect": lambda ds, _: binned(ds).collect().codes().to_arrow(),
    "batches": lambda ds, _: [store.to_arrow() for store in ds.batches(3_333)],
    "save": lambda ds, folder: binned(ds).save(folder).codes().to_arrow(),
    "persist": lambda ds, _: ds.sample(0.5).persist().sample(2, replace=True).to_arrow(),
    "take": lambda ds, _: ds.take(INDEX).to_arrow(),
    "slice after filter": lambda ds, _: ds.filter(col("n") == 1).slice(-5, 5, -3).to_arrow(),
    "stratified folds": lambda ds, _: ds.kfold(3, stratify="tree")[1][1].to_arrow(),
    "window": lambda ds, _: ds.with_columns(most=col("x").rolling(2_500).max()).to_arrow(),
    "map_batches": lambda ds, _: ds.map_batches(
        lambda a: {"y": a["n"] + 1}, reads="n", adds={"y": "i4"}
    ).to_arrow(),
    "no rows": lambda ds, folder: ds.filter(col("n") > 9).persist().save(folder).to_arrow(),
    "to_delayed": lambda ds, _: pa.concat_tables(store.to_arrow() for store in dask.compute(*ds.to_delayed())),
    "to_layout": layouts,
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_gives_one_answer_on_every_scheduler(name, client, path, tmp_path):
    job = JOBS[name]
    with dask.config.set(scheduler="threads"):
        expected = job(read(path, partition_rows=None), tmp_path / "threads")
    with dask.config.set(scheduler="sync"):
        assert job(read(path, partition_rows=7_001), tmp_path / "sync") == expected
    with tasks_run(client) as names:
        assert job(read(path), tmp_path / "cluster") == expected
    assert names
    assert job(read(path).persist(), tmp_path / "persisted") == expected


def test_a_table_in_the_client_reaches_the_workers(client, table):
    assert ct.from_arrow(table, partition_rows=3_000).take(INDEX).to_arrow() == table.take(INDEX % ROWS)


def test_rows_stay_on_the_workers(client, path, tmp_path, monkeypatch):
    arrivals = []
    monkeypatch.setattr("coltile.columns.column.arrival_backend", partial(_noting, arrivals, arrival_backend))
    held = binned(read(path)).persist()
    held.take(INDEX).save(tmp_path / "store").sample(0.5).histogram()
    assert not arrivals
    assert sum(key_split(key) == "coltile-persist" for keys in client.has_what().values() for key in keys) >= 10
    held.slice(0, 1).collect()
    assert arrivals


def _noting(calls, function, *args):
    calls.append(args)
    return function(*args)


def test_persisted_partitions_outlive_their_source_and_have_their_true_size(client, table, tmp_path):
    pq.write_table(table, tmp_path / "gone.parquet")
    held = read(tmp_path / "gone.parquet").select("row").persist()
    (tmp_path / "gone.parquet").unlink()
    stores = client.compute(held.to_delayed())
    assert [store.num_rows for store in client.gather(stores)] == [2_000] * 10
    assert set(client.nbytes([store.key for store in stores], summary=False).values()) == {8 * 2_000}
    matrices = dask.compute(*held.to_layout("row"))
    assert np.concatenate([matrix.data for matrix in matrices]).tolist() == list(range(ROWS))


TAKES = {
    "unsorted": lambda take, rows: take(rows, INDEX % ROWS),
    "sparse": lambda take, rows: take(rows, np.arange(0, ROWS, 1_500).repeat(2)),
    "twice": lambda take, rows: take(take(rows, INDEX % ROWS), INDEX % len(INDEX)),
}


@pytest.mark.parametrize("name", TAKES)
def test_no_task_of_a_take_needs_more_than_two_persisted_partitions(name, client, path, table):
    taken = TAKES[name](ct.Dataset.take, read(path).persist())
    for part in taken.to_delayed():
        for task in part.dask.values():
            assert sum(key_split(key) == "coltile-persist" for key in task.dependencies) <= 2
    assert taken.to_arrow() == TAKES[name](pa.Table.take, table)
    with dask.config.set(scheduler="threads"):
        expected = TAKES[name](ct.Dataset.take, read(path)).sample(0.5).to_arrow()
    assert taken.sample(0.5).to_arrow() == expected


def test_tasks_have_readable_names(client, path, tmp_path):
    with tasks_run(client) as names:
        held = binned(read(path)).persist()
        held.take(INDEX).save(tmp_path / "store").sample(0.5).count()
        held.histogram()
    kinds = {"fit-bins", "fit-bins-merge", "persist", "take", "save", "count", "histogram", "histogram-merge"}
    assert set(names) >= {f"coltile-{kind}" for kind in kinds}
    assert all(re.fullmatch("coltile(-[a-z]+)+", name) for name in names)


def test_batches_are_read_only_a_little_ahead_and_quietly(client, path, caplog):
    logger = logging.getLogger("distributed.scheduler")
    logger.addHandler(caplog.handler)
    try:
        with tasks_run(client) as names:
            batches = binned(read(path, partition_rows=500)).batches(500)
            assert [next(batches).num_rows for _ in range(3)] == [500] * 3
    finally:
        logger.removeHandler(caplog.handler)
    assert 3 <= names.count("coltile-load") <= 6
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_default_budget_follows_the_smallest_worker(client, path):
    assert "256.00 MiB for each task" in read(path).explain()
    with local_cluster(n_workers=1, threads_per_worker=2, memory_limit="640MiB"):
        assert "64.00 MiB for each task" in read(path).explain()


@pytest.mark.parametrize("kind", ct.ColtileError.__subclasses__(), ids=lambda kind: kind.__name__)
def test_an_error_in_a_task_keeps_its_type(kind, client, path):
    def fail(arrays):
        raise kind("the message")

    with pytest.raises(kind, match=r"^the message"):
        read(path, partition_rows=None).map_batches(fail, reads="n", adds={"y": "i4"}).to_arrow()


@pytest.mark.parametrize("job", [ct.Dataset.to_arrow, lambda ds: next(ds.batches(10))])
def test_persisted_data_needs_its_own_cluster(job, client, path):
    with Client(client.scheduler.address):
        held = read(path).persist()
        with dask.config.set(scheduler="threads"), pytest.raises(ClusterError, match="persisted on a cluster"):
            job(held)
    with pytest.raises(ClusterError, match="persisted on a cluster"):
        job(held)


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
@pytest.mark.parametrize("scheduler", ["threads", "distributed"])
def test_cuda_without_a_gpu_says_what_to_install(scheduler, client, path):
    with dask.config.set(scheduler=scheduler):
        with pytest.raises(DeviceError, match=r"pip install.*cuda12.*cuda13"):
            read(path, device="cuda").collect()
        assert read(path, device="auto").collect().device == "cpu"


@pytest.mark.gpu
def test_jobs_on_a_local_cuda_cluster_agree_with_the_cpu(path, tmp_path):
    from dask_cuda import LocalCUDACluster

    def run(device):
        held = read(path, device=device).persist()
        names = ["fit_bins", "histogram", "save", "take", "persist", "stratified folds", "to_delayed"]
        devices = dask.compute(*(part.device for part in held.to_delayed()))
        return set(devices), [JOBS[name](held, tmp_path / f"{device}-{name}") for name in names]

    with dask.config.set(scheduler="threads"):
        expected = run("cpu")[1]
    # The limit is below the size of the table, so that partitions spill to the host and come back.
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "device_memory_limit": 100_000}
    with LocalCUDACluster(n_workers=1, **options) as cluster, Client(cluster):
        assert run("auto") == ({"cuda:0"}, expected)
