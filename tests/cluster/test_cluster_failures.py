"""A job on a failing cluster gives the same result or a prompt error, and an interrupt stops it."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import KilledWorker

import coltile as ct
from coltile.errors import ClusterError, StorageError
from tests.support.fixtures import local_cluster

pytestmark = [pytest.mark.slow, pytest.mark.cluster, pytest.mark.timeout(240), pytest.mark.usefixtures("patience")]

ROWS = 24_000
IMPATIENT = {"coltile.worker-timeout": "1s"}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("failures") / "table.parquet"
    table = pa.table({"row": np.arange(ROWS), "x": np.random.default_rng(0).normal(size=ROWS)})
    pq.write_table(table, path, row_group_size=2_000)
    return path


@pytest.fixture
def cluster(client):
    """The file's cluster, once the workers that an earlier test lost have been replaced."""
    client.wait_for_workers(2)
    return client


def calling(action, path, **settings):
    """The table and a column `y`, for each batch of which `action(row numbers)` is called."""
    ds = ct.read_parquet(path, **{"partition_rows": 2_000, "device": "cpu", **settings})
    return ds.map_batches(partial(_call, action), reads="row", adds={"y": np.int64})


def _call(action, arrays):
    action(arrays["row"])
    return {"y": arrays["row"] % 1000}


def nothing(rows):
    pass


def die(rows=None):
    os.kill(os.getpid(), signal.SIGKILL)


def die_once(marker, rows):
    if 15_000 in rows:
        with suppress(FileExistsError):
            marker.touch(exist_ok=False)
            die()


def wait_at_gate(folder, rows):
    if 15_000 in rows:
        (folder / "reached").touch()
        until((folder / "open").exists)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def held_in_mid_job(job, path, folder):
    """Run a job in the background. It cannot end before the block does, or before the gate is opened."""
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(job, calling(partial(wait_at_gate, folder), path))
        try:
            until(lambda: (folder / "reached").exists() or outcome.done())
            yield outcome
        finally:
            (folder / "open").touch()


def on_threads(job, *args):
    with dask.config.set(scheduler="threads"):
        return job(*args)


def workers_of(client):
    return list(client.scheduler_info(n_workers=-1)["workers"])


def fit(ds, folder=None):
    return ds.fit_bins(sample_rows=5_000).to_json()


def save(ds, folder):
    table = ds.save(folder).to_arrow()
    # What the lost worker wrote has been cleared away.
    return table, len(list(folder.glob("*/*.arrow")))


def histogram(ds, folder=None):
    feature = ds.bin(ds.fit_bins("x")).histogram(weights="y")["x"]
    return feature.counts.tolist(), feature.sums["y"].tolist()


@pytest.mark.parametrize("job", [fit, save, histogram])
def test_a_job_survives_a_killed_worker(job, cluster, path, tmp_path):
    expected = on_threads(job, calling(nothing, path), tmp_path / "expected")
    assert job(calling(partial(die_once, tmp_path / "died"), path), tmp_path / "store") == expected
    assert (tmp_path / "died").exists()


def test_persisted_partitions_are_made_again_after_their_worker_is_killed(cluster, path):
    held = calling(nothing, path).sample(0.5).persist()
    expected = held.to_arrow()
    victim, _ = max(cluster.has_what().items(), key=lambda pair: len(pair[1]))
    os.kill(cluster.run(os.getpid, workers=[victim])[victim], signal.SIGKILL)
    assert held.to_arrow() == expected
    assert victim not in workers_of(cluster)


def test_a_task_that_kills_every_worker_is_reported(path):
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        local_cluster(n_workers=1),
        pytest.raises(ClusterError, match=r"workers kept dying at task .*coltile-collect") as caught,
    ):
        calling(die, path).to_arrow()
    assert isinstance(caught.value.__cause__, KilledWorker)


def test_a_retired_worker_changes_nothing_and_losing_the_last_is_an_error(path, tmp_path):
    expected = on_threads(fit, calling(nothing, path))
    with local_cluster() as client:
        held = calling(nothing, path).persist()
        with held_in_mid_job(fit, path, tmp_path) as outcome:
            busy = [address for address, keys in client.processing().items() if keys]
            client.retire_workers(busy[:1], close_workers=True)
        assert outcome.result() == expected
        assert len(workers_of(client)) == 1
        assert fit(held) == expected

        (gate := tmp_path / "again").mkdir()
        with dask.config.set(IMPATIENT):
            with held_in_mid_job(partial(save, folder=tmp_path / "store"), path, gate) as outcome:
                client.cluster.scale(0)
                with pytest.raises(ClusterError, match="no worker"):
                    outcome.result()
            assert not (tmp_path / "store").exists()
            with pytest.raises(ClusterError, match="no worker"):
                held.to_arrow()


def _set_pause_fraction(fraction, dask_worker):
    dask_worker.memory_manager.memory_pause_fraction = fraction


@contextmanager
def paused(client, addresses):
    def statuses():
        workers = client.scheduler_info(n_workers=-1)["workers"]
        return {workers[address]["status"] for address in addresses}

    client.run(_set_pause_fraction, 0.001, workers=addresses)
    try:
        until(lambda: statuses() == {"paused"})
        yield
    finally:
        client.run(_set_pause_fraction, 0.8, workers=addresses)
        until(lambda: statuses() == {"running"})


def test_a_cluster_whose_workers_are_all_paused_is_an_error(cluster, path):
    with (
        paused(cluster, workers_of(cluster)),
        dask.config.set(IMPATIENT),
        pytest.raises(ClusterError, match="every worker has been paused"),
    ):
        fit(calling(nothing, path))


def test_one_paused_worker_leaves_the_job_to_the_others(cluster, path):
    expected = on_threads(fit, calling(nothing, path))
    with paused(cluster, workers_of(cluster)[:1]):
        assert fit(calling(nothing, path)) == expected


def test_a_worker_that_pauses_with_tasks_in_hand_does_not_hang_the_job(cluster, path, tmp_path):
    expected = on_threads(fit, calling(nothing, path))
    with dask.config.set(IMPATIENT), held_in_mid_job(fit, path, tmp_path) as outcome:
        until(lambda: sum(map(bool, cluster.processing().values())) == 1)
        with paused(cluster, [address for address, keys in cluster.processing().items() if keys]):
            (tmp_path / "open").touch()
            # Whether the other worker can take over is up to Dask's work stealing.
            if (error := outcome.exception()) is None:
                assert outcome.result() == expected
            else:
                assert isinstance(error, ClusterError)
                assert "while paused" in str(error)


def dawdle(folder, rows):
    (folder / str(rows[0])).touch()
    time.sleep(0.25)


@pytest.mark.parametrize("scheduler", ["threads", "distributed"])
def test_an_interrupt_stops_the_tasks_of_a_job(scheduler, cluster, path, tmp_path):
    (begun := tmp_path / "begun").mkdir()
    pq.write_table(pa.table({"row": np.arange(4_000_000)}), tmp_path / "long.parquet", row_group_size=2_000_000)
    ds = calling(partial(dawdle, begun), tmp_path / "long.parquet", partition_rows=None)

    def interrupt():
        until(lambda: any(begun.iterdir()))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A process that was started in the background inherits an ignored SIGINT.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        with dask.config.set(scheduler=scheduler), pytest.raises(KeyboardInterrupt):
            ds.save(tmp_path / "store")
    finally:
        signal.signal(signal.SIGINT, handler)
    until(lambda: not any(cluster.run(lambda dask_worker: dask_worker.state.executing_count).values()))
    assert not any(cluster.processing().values())
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("coltile_")]
    # Each of the two tasks has over 30 batches.
    assert len(list(begun.iterdir())) < 30
    assert not list(tmp_path.glob("store/manifest*"))


def test_a_destination_that_the_workers_do_not_share_is_reported(cluster, path, tmp_path):
    # Every process has a memory file system of its own.
    url = f"memory://{tmp_path.name}"
    with pytest.raises(StorageError, match="do not see the same files"):
        calling(nothing, path).save(url)
    with pytest.raises(FileNotFoundError):
        ct.open_store(url)


def test_a_worker_without_this_version_of_coltile_is_named(path):
    with local_cluster(n_workers=1) as client:
        (worker,) = workers_of(client)
        client.run(exec, "import sys; sys.modules['coltile'] = None", {})
        with pytest.raises(ClusterError, match=f"worker {worker} does not have coltile: install coltile"):
            fit(calling(nothing, path))
        client.run(
            exec, "import sys; del sys.modules['coltile']; import coltile; coltile.__version__ = '0.0.0'", {}
        )
        with pytest.raises(ClusterError, match=f"worker {worker} has coltile 0.0.0: install coltile"):
            fit(calling(nothing, path))


def test_a_worker_that_joins_in_mid_job_is_checked_too(path, tmp_path):
    with local_cluster(n_workers=1) as client, held_in_mid_job(fit, path, tmp_path) as outcome:
        program = (
            "import coltile; coltile.__version__ = '0.0.0'; from distributed.cli.dask_worker import main; main()"
        )
        options = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-nanny", "--nthreads=1"]
        with subprocess.Popen([sys.executable, "-c", program, client.scheduler.address, *options]) as newcomer:
            try:
                with pytest.raises(ClusterError, match=r"has coltile 0\.0\.0"):
                    outcome.result(100)
            finally:
                newcomer.kill()
