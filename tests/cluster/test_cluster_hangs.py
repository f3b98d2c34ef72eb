"""Set-ups in which a job could wait for ever, or take more memory than the process may have."""

import multiprocessing
import re
import subprocess
import sys

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dask.utils import parse_bytes
from distributed import Client

import coltile as ct
from coltile import col
from coltile.errors import ClusterError
from tests.support.fixtures import local_cluster

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.timeout(240)]

ROWS = 6_000


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("hangs") / "table.parquet"
    pq.write_table(pa.table({"x": np.arange(ROWS) % 50, "y": np.arange(ROWS) % 2}), path, row_group_size=1_000)
    return path


def budget(explained):
    return parse_bytes(re.search(r"memory: +(.*) for each task", explained)[1])


@pytest.mark.parametrize(("start", "options"), [("adapt", {"minimum": 0, "maximum": 1}), ("scale", {"n": 1})])
def test_a_job_waits_past_the_timeout_for_workers_that_are_coming(path, start, options):
    options = options | ({"interval": "1s", "wait_count": 1_000} if start == "adapt" else {})
    slow = local_cluster(n_workers=0, preload=["import time; time.sleep(1)"])
    with dask.config.set({"coltile.worker-timeout": "100ms"}), slow as client:
        getattr(client.cluster, start)(**options)
        with pytest.warns(ct.ColtileWarning, match="waiting for one to start"):
            assert ct.read_parquet(path).filter(col("x") < 5).count() == ROWS // 10
        assert len(client.nthreads()) == 1


def test_workers_that_have_gone_for_good_are_not_waited_for(path):
    ds = ct.read_parquet(path).filter(col("x") < 5)
    with dask.config.set({"coltile.worker-timeout": "100ms"}), local_cluster(n_workers=1) as client:
        assert ds.count() == ROWS // 10
        client.retire_workers(list(client.nthreads()), close_workers=True)
        with pytest.raises(ClusterError, match="no worker"):
            ds.count()


def test_a_cluster_that_is_known_by_its_address_alone_may_be_scaled_by_others(path, monkeypatch):
    ds = ct.read_parquet(path).filter(col("x") < 5)
    monkeypatch.setattr("coltile.cluster.client._TIMEOUT_SECONDS", 0.1)
    with local_cluster(n_workers=0) as owner:
        with pytest.raises(ClusterError, match="no worker"):
            ds.count()
        with Client(owner.scheduler.address):
            with (
                dask.config.set({"coltile.worker-timeout": "100ms"}),
                pytest.raises(ClusterError, match="no worker"),
            ):
                ds.count()
            monkeypatch.setattr("coltile.cluster.client.warn", lambda message: owner.cluster.scale(1))
            assert ds.count() == ROWS // 10


@pytest.mark.parametrize("held", ["files", "persisted", "frame"])
def test_jobs_inside_more_tasks_than_there_are_threads(client, path, held):
    ds = ct.read_parquet(path, partition_rows=2_000)
    if held == "persisted":
        ds = ds.persist()
    if held == "frame":
        ds = ct.from_dask(pytest.importorskip("dask.dataframe").read_parquet(path))

    def trial(max_bins):
        binned = ds.bin(ds.fit_bins(["x"], max_bins=max_bins))
        streamed = sum(len(store) for store in binned.batches(1_000))
        return binned.histogram()["x"].counts[1:].tolist(), streamed

    sizes = [2, 5, 10, 25, 50]
    assert client.gather(client.map(trial, sizes, pure=False)) == [([ROWS // n] * n, ROWS) for n in sizes]


def test_training_inside_tasks(client, path):
    pytest.importorskip("xgboost")

    def trial(depth):
        from coltile.interop import xgboost

        ds = ct.read_parquet(path)
        binned = ds.bin(ds.fit_bins(["x"]))
        model = xgboost.train({"max_depth": depth}, binned, label="y", num_boost_round=3)
        return model.booster.num_boosted_rounds()

    assert client.gather(client.map(trial, [1, 2, 3], pure=False)) == [3, 3, 3]


def in_forked_child(function):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def report():
        try:
            results.put(function())
        except Exception as error:
            results.put(error)

    child = context.Process(target=report)
    child.start()
    child.join(60)
    child.kill()
    assert not results.empty(), "the child hung"
    return results.get()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_client(client, path):
    ds = ct.read_parquet(path).filter(col("x") < 5)
    assert in_forked_child(ds.count) == ROWS // 10
    refusal = in_forked_child(ds.persist().to_arrow)
    assert isinstance(refusal, ClusterError)
    assert "save() it" in str(refusal)


@pytest.mark.parametrize("first", ["", "import distributed"])
def test_the_default_budget_follows_a_batch_jobs_memory_limit(path, first):
    program = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_RSS, (600 << 20, 600 << 20))
{first}
import dask, coltile
with dask.config.set(num_workers=2):
    print(coltile.read_parquet(sys.argv[1]).explain())
assert ("distributed" in sys.modules) == {bool(first)}
"""
    shown = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, check=True).stdout
    assert 2 * budget(shown) <= (600 << 20) // 3
