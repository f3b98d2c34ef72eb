"""XGBoost across the workers of a cluster, and scoring on them."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost
from dask.system import CPU_COUNT

import coltile as ct
from coltile import errors
from coltile.interop import xgboost as ctx
from tests.support.fixtures import local_cluster
from tests.support.trainers import task_table

pytestmark = [pytest.mark.slow, pytest.mark.cluster, pytest.mark.timeout(180)]

ROWS = 4000
PARAMS = {"nthread": 1, "max_depth": 4, "objective": "binary:logistic", "eval_metric": "logloss"}


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    x, tree = random.normal(size=ROWS), random.choice(["ash", "elm", "oak", "yew", "fir"], ROWS)
    y = x + 2 * np.isin(tree, ["ash", "oak"]) + random.normal(size=ROWS) > 1
    x = np.where(random.random(ROWS) < 0.1, np.nan, x)
    return pa.table({"x[0]": x, "tree": tree, "y": y, "w": random.random(ROWS), "row": np.arange(ROWS)})


@pytest.fixture(scope="module")
def ds(table, tmp_path_factory):
    pq.write_table(table, path := tmp_path_factory.mktemp("rows") / "rows.parquet", row_group_size=500)
    raw = ct.read_parquet(path, device="cpu", partition_rows=500)
    with dask.config.set(scheduler="sync"):
        return raw.bin(raw.fit_bins(["x[0]", "tree"]))


def train(ds, params=(), rounds=5, **kwargs):
    options = {"tracker_host": "127.0.0.1", "verbose_eval": False, "label": "y", **kwargs}
    return ctx.train(PARAMS | dict(params), ds, num_boost_round=rounds, **options)


def alone(ds, **kwargs):
    """The model of one process."""
    with dask.config.set(scheduler="sync"):
        return train(ds, **kwargs)


def each_round(action):
    """A callback that runs `action(rank, round)` on the workers."""

    class Callback(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            action(xgboost.collective.get_rank(), epoch)

    return [Callback()]


def assert_idle(client):
    """No thread is still waiting in the collective, and nothing of the training is left."""
    deadline = time.monotonic() + 30
    while any(client.run(lambda dask_worker: dask_worker.state.executing_count).values()):
        assert time.monotonic() < deadline
        time.sleep(0.1)

    def trackers():
        from coltile.interop.xgboost.cluster import _trackers

        return len(_trackers)

    assert client.run_on_scheduler(trackers) == 0


def test_two_workers_give_the_model_of_one_process(client, ds, table, tmp_path):
    def note(rank, epoch):
        from distributed import get_worker

        (tmp_path / f"{os.getpid()}-{len(get_worker().data)}").touch()

    model = train(ds, weight="w", callbacks=each_round(note), tracker_host=None)
    pids = client.run(os.getpid).values()
    assert {file.name for file in tmp_path.iterdir()} == {f"{pid}-0" for pid in pids}, "both train, holding nothing"
    np.testing.assert_allclose(model.predict(table), alone(ds, weight="w").predict(table), atol=1e-6)
    np.testing.assert_array_equal(model.predict(ds), model.predict(table))
    assert model.predict(ds.filter(ct.col("row") < 0)).shape == (0,)
    assert_idle(client)


@pytest.mark.parametrize("source", ["arrow", "persisted", "store", "frame", "external"])
def test_every_source_trains(client, ds, table, source, tmp_path):
    import dask.dataframe

    data = {
        "arrow": lambda: ct.from_arrow(table, device="cpu", partition_rows=700).bin(ds.bins),
        "persisted": ds.persist,
        "store": lambda: ds.save(tmp_path / "store"),
        "frame": lambda: ct.from_dask(dask.dataframe.from_pandas(table.to_pandas(), 3), device="cpu").bin(ds.bins),
        "external": lambda: ds,
    }[source]()
    model = train(data.sample(0.8), external_memory=source == "external")
    np.testing.assert_allclose(model.predict(table), alone(ds.sample(0.8)).predict(table), atol=1e-6)


@pytest.mark.parametrize("rows", [100, 600])
def test_empty_partitions_and_idle_workers(client, ds, table, rows):
    few = ds.filter(ct.col("row") < rows)
    np.testing.assert_allclose(train(few).predict(table), alone(few).predict(table), atol=1e-6)
    with pytest.raises(errors.ArgumentError, match="training set has no rows"):
        train(ds.filter(ct.col("row") < 0))


@pytest.mark.parametrize("external_memory", [False, True])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"eval_metric": "auc"},
        {"objective": "multi:softprob", "num_class": 2, "eval_metric": "mlogloss"},
    ],
)
def test_early_stopping_with_an_evaluation_set_on_one_worker(client, ds, params, external_memory):
    histories, first, last = ({}, {}), ds.filter(ct.col("row") < 1000), ds.filter(ct.col("row") >= 3600)
    options = {"params": params, "rounds": 60, "evals": [(last, "last")], "early_stopping_rounds": 2}
    model = train(first, evals_result=histories[0], external_memory=external_memory, **options)
    assert model.best_iteration == alone(first, evals_result=histories[1], **options).best_iteration < 50
    np.testing.assert_allclose(*(list(history["last"].values()) for history in histories), rtol=1e-5)


def test_bad_rows_on_one_worker_stop_all_of_them(client, ds, table):
    label = pa.array(table["w"].to_numpy(), mask=np.arange(ROWS) == 3999)
    bad = ct.from_arrow(table.append_column("gappy", label), device="cpu", partition_rows=500).bin(ds.bins)
    with pytest.raises(errors.ArgumentError, match="'gappy' has nulls"):
        train(bad, label="gappy")
    assert_idle(client)


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_mid_training_comes_back(client, ds, failing):
    def fail(rank, epoch):
        if (rank, epoch) == (failing, 2):
            raise ZeroDivisionError("in a callback")

    with pytest.raises(ZeroDivisionError, match="in a callback"):
        train(ds, callbacks=each_round(fail))
    assert_idle(client)


def test_a_worker_that_fails_before_joining_leaves_nobody_waiting(client, ds):
    def break_once():
        from coltile.interop.xgboost import cluster

        def broken(device):
            cluster.backend_for = working
            raise errors.DeviceError("the card fell off the bus")

        working, cluster.backend_for = cluster.backend_for, broken

    client.run(break_once, workers=[min(client.nthreads())])
    with pytest.raises(errors.DeviceError, match="fell off"):
        train(ds)
    assert_idle(client)


def test_an_interrupt_stops_the_workers(client, ds, monkeypatch, tmp_path):
    def interrupt(futures, seconds):
        time.sleep(seconds)
        if len(list(tmp_path.iterdir())) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("coltile.cluster.gangs._wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(ds, rounds=10**6, callbacks=each_round(lambda rank, epoch: (tmp_path / str(rank)).touch()))
    assert_idle(client)


def test_two_trainings_at_once_do_not_wait_for_each_other(client, ds, table):
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(lambda rounds: train(ds, rounds=rounds), [3, 4, 5]))
    assert [model.booster.num_boosted_rounds() for model in models] == [3, 4, 5]


@pytest.mark.skipif(find_spec("lightgbm") is None, reason="needs LightGBM")
def test_lightgbm_reads_from_and_scores_on_the_workers(client, ds, table):
    from coltile.interop import lightgbm as ctl

    model = ctl.train({"num_threads": 1, "verbose": -1}, ds.sample(0.5), label="y", num_boost_round=3)
    np.testing.assert_array_equal(model.predict(ds), model.predict(table))


def test_dmatrix_brings_the_codes_to_the_client(client, ds, table):
    np.testing.assert_array_equal(ctx.dmatrix(ds, label="w").get_label(), table["w"].to_numpy().astype(np.float32))


def test_no_query_straddles_two_workers(client):
    table, _ = task_table(1500)
    ds = ct.from_arrow(table, device="cpu", partition_rows=400)
    ds = ds.bin(ds.fit_bins(["a", "b", "c"])).with_columns(w=ct.col("query") * 0 + 2).sample(0.9)
    params = {"objective": "rank:pairwise", "eval_metric": "ndcg@3"}
    evals = [ds.filter(ct.col("query") == 7), ds]
    options = {"params": params, "label": "grade", "group": "query", "weight": "w", "evals": evals}
    model, expected = train(ds.persist(), **options), alone(ds, **options)
    np.testing.assert_allclose(model.predict(table), expected.predict(table), atol=1e-5)
    assert model.best_score == pytest.approx(expected.best_score, rel=1e-5)


def test_classes_offsets_and_several_labels_are_those_of_one_process(client, ds, table):
    named = ds.with_columns(kind=ct.col("row") // 1500 + 1, second=ct.col("w") > 0.5)
    for options in [
        {"label": "kind", "params": {"objective": "multi:softprob", "eval_metric": "mlogloss"}},
        {"offset": "w"},
        {"label": ["y", "second"], "offset": ["w", "second"]},
    ]:
        evals = [named.slice(0, 100)]
        model, expected = train(named, evals=evals, **options), alone(named, evals=evals, **options)
        np.testing.assert_allclose(model.predict(named), expected.predict(named), atol=1e-5)
        assert model.best_score == pytest.approx(expected.best_score, rel=1e-5)
        assert repr(model.classes) == repr(expected.classes)


def test_a_training_outlasts_the_clients_cache_of_workers(client, ds, monkeypatch):
    # This is what a client's timer leaves there every two seconds.
    emptied = {**client.scheduler_info(), "workers": {}}
    monkeypatch.setattr(client, "scheduler_info", lambda **_: emptied)
    slow = each_round(lambda rank, epoch: time.sleep(0.2))
    assert train(ds, callbacks=slow).booster.num_boosted_rounds() == 5


def test_trials_inside_tasks_train_where_they_run(client, ds):
    def trial(depth):
        params = {"nthread": 1, "max_depth": depth}
        return ctx.train(params, ds, label="w", evals=[ds], num_boost_round=2, verbose_eval=False).best_score

    scores = client.gather(client.map(trial, [1, 3, 5]))
    assert scores[0] > scores[1] > scores[2]


def test_a_killed_worker_is_an_error_and_the_cluster_recovers(client, ds):
    def die(rank, epoch):
        if (rank, epoch) == (1, 2):
            os._exit(1)

    with pytest.raises(errors.ClusterError, match="left during training"):
        train(ds, callbacks=each_round(die))
    client.wait_for_workers(2)
    assert_idle(client)
    assert train(ds).booster.num_boosted_rounds() == 5


def test_workers_that_are_threads_of_one_process(ds, table):
    with local_cluster(processes=False, protocol="tcp://", memory_limit=None):
        model = train(ds, tracker_host=None)
    np.testing.assert_allclose(model.predict(table), alone(ds).predict(table), atol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(CPU_COUNT < 2, reason="needs two cores")
def test_a_worker_of_two_threads_lends_xgboost_both(ds, tmp_path):
    def openmp_threads():
        import threadpoolctl

        return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "openmp")

    pytest.importorskip("threadpoolctl")
    note = each_round(lambda rank, epoch: (tmp_path / str(openmp_threads())).touch())
    with local_cluster(n_workers=1, threads_per_worker=2) as client:
        train(ds, {"nthread": None}, rounds=1, callbacks=note)
        assert [file.name for file in tmp_path.iterdir()] == ["2"]
        assert {client.submit(openmp_threads, pure=False).result() for _ in range(4)} == {1}
