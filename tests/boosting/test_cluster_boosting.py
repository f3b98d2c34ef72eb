"""On Dask's workers the model is that of one process, whatever happens to them or to the client."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import dask
import numpy as np
import psutil
import pytest

import coltile as ct
from coltile.errors import ArgumentError, ClusterError
from tests.support.boosting import CASES, binned, outcome, rows, text_of
from tests.support.fixtures import local_cluster

pytestmark = [pytest.mark.slow, pytest.mark.cluster, pytest.mark.timeout(300), pytest.mark.usefixtures("patience")]

TABLE = rows(12_000)


@cache
def alone(case, rounds=4):
    with dask.config.set(scheduler="threads"):
        return outcome(case, binned(TABLE), rounds=rounds)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with dask.config.set(scheduler="threads"):
        binned(TABLE, partition_rows=750).save(path := tmp_path_factory.mktemp("boosting") / "store")
    return path


@pytest.fixture
def ds(client, store):
    client.wait_for_workers(2)
    return ct.open_store(store, device="cpu", partition_rows=750)


def trainer_threads():
    return [each.name for each in threading.enumerate() if each.name.startswith(("coltile-team", "coltile-train"))]


def assert_left_nothing(client):
    deadline = time.monotonic() + 30
    while any(client.run(trainer_threads).values()) or client.run_on_scheduler(
        lambda dask_scheduler: len(dask_scheduler.tasks)
    ):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize("case", CASES)
def test_two_workers_give_the_model_of_one_process(client, ds, case):
    assert outcome(case, ds) == alone(case)
    assert_left_nothing(client)


def test_persisted_rows_and_rows_of_the_client(ds):
    assert outcome("ranking", ds.persist()) == alone("ranking")
    assert outcome("sampled", binned(TABLE, partition_rows=5000)) == alone("sampled")


def test_two_trainings_at_once(ds):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(partial(outcome, ds=ds), ["binary", "classes"])) == [alone("binary"), alone("classes")]


@pytest.mark.parametrize("persisted", [False, True])
def test_inside_a_task_on_each_worker(client, ds, persisted):
    ds = ds.persist() if persisted else ds
    futures = [
        client.submit(partial(outcome, "binary", ds), workers=[each], pure=False) for each in client.nthreads()
    ]
    assert client.gather(futures) == [alone("binary")] * 2


@pytest.mark.parametrize("victim", [0, 1], ids=["the root", "another"])
def test_a_killed_worker_changes_no_bit(client, ds, victim):
    pids, seen = client.run(os.getpid), []

    def kill(number, _):
        seen.append(number)
        if number == 3:
            os.kill(pids[sorted(pids)[victim]], signal.SIGKILL)

    assert outcome("sampled", ds, rounds=6, callbacks=[kill]) == alone("sampled", 6)
    assert seen == [1, 2, 3, 4, 5, 6]


def _die_once(marker, arrays):
    if len(arrays["real"]) and arrays["query"][0] > 300 and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return {"extra": arrays["real"]}


def test_a_worker_that_dies_while_the_rows_are_read(ds, tmp_path):
    with dask.config.set(scheduler="threads"):
        bins = ds.with_columns(extra=ct.col("real")).fit_bins(["extra"])
        expected = text_of(
            ct.train({}, ds.with_columns(extra=ct.col("real")).bin(bins), label="count", num_boost_round=3)
        )
    mapped = ds.map_batches(
        partial(_die_once, tmp_path / "died"), reads=["real", "query"], adds={"extra": np.float32}
    )
    assert text_of(ct.train({}, mapped.bin(bins), label="count", num_boost_round=3)) == expected
    assert (tmp_path / "died").exists()


def test_errors_and_interrupts_leave_nothing_on_the_workers(client, ds):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(ArgumentError, match="labels of at least 0"):
        ct.train({"objective": "poisson"}, ds, label="real")
    with pytest.raises(ZeroDivisionError):
        ct.train({"objective": lambda margins, labels: 1 / 0}, ds, label="real")
    with pytest.raises(KeyboardInterrupt):
        ct.train({}, ds, label="real", callbacks=[interrupt])
    assert_left_nothing(client)


def test_a_checkpoint_outlives_a_killed_client(client, ds, store, tmp_path):
    script = f"""
import os, signal, dask, distributed, coltile as ct
from tests.support.boosting import outcome
dask.config.set({{"coltile.checkpoint-interval": "0s"}})
with distributed.Client({client.scheduler.address!r}):
    die = lambda number, _: number == 4 and os.kill(os.getpid(), signal.SIGKILL)
    outcome("sampled", ct.open_store({str(store)!r}), rounds=6, callbacks=[die], checkpoint={str(tmp_path / "c")!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert_left_nothing(client)
    seen = []
    resumed = outcome("sampled", ds, rounds=6, checkpoint=tmp_path / "c", callbacks=[lambda n, _: seen.append(n)])
    assert (resumed, seen) == (alone("sampled", 6), [5, 6])


def test_no_port_is_opened(client, ds):
    def ports(*_):
        processes = map(psutil.Process, [os.getpid(), *client.run(os.getpid).values()])
        seen.append(
            {link.laddr for each in processes for link in each.net_connections() if link.status == "LISTEN"}
        )

    seen = []
    ports()
    ct.train({}, ds, label="real", num_boost_round=1, callbacks=[ports])
    assert seen[1] <= seen[0]


def test_workers_that_keep_dying_are_an_error(ds):
    with pytest.raises(ClusterError, match="kept failing in round 1"):
        ct.train({"objective": lambda *_: os.kill(os.getpid(), signal.SIGKILL)}, ds, label="real")


def test_with_tls(store):
    pytest.importorskip("cryptography")
    with local_cluster(security=True, processes=False, protocol="tls://"):
        assert outcome("binary", ct.open_store(store, partition_rows=750)) == alone("binary")


def test_a_workers_traffic_does_not_grow_with_the_cluster(store, monkeypatch):
    from distributed.comm.tcp import TCP

    sent, write = Counter(), TCP.write

    async def counted(comm, *args, **options):
        size = await write(comm, *args, **options)
        sent[frozenset([comm.local_address, comm.peer_address])] += size
        return size

    monkeypatch.setattr(TCP, "write", counted)

    def busiest_and_model(workers):
        with local_cluster(n_workers=workers, processes=False, protocol="tcp://") as client:
            ds, marks = ct.open_store(store, partition_rows=250), []
            model = ct.train(
                {}, ds, label="real", num_boost_round=4, callbacks=[lambda *_: marks.append(sent.copy())]
            )
            # A worker sends its histograms over a connection that its parent has opened to it.
            links = [
                sum(size for ends, size in (marks[-1] - marks[0]).items() if each in ends)
                for each in client.nthreads()
            ]
        assert np.count_nonzero(links) > workers // 2
        return max(links), text_of(model)

    (two, four, sixteen), models = zip(*map(busiest_and_model, (2, 4, 16)), strict=True)
    assert len(set(models)) == 1
    assert max(four, sixteen) < 1.2 * two
