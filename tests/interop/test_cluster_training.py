"""XGBoost across the workers of a cluster, and scoring on them."""

import os
import time
from importlib.util import find_spec

import dask
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost
from dask.system import CPU_COUNT
from sklearn import metrics

import coltile as ct
from coltile import errors
from coltile.interop import xgboost as ctx
from coltile.training.placement import training_workers
from tests.support.fixtures import local_cluster
from tests.support.trainers import task_table

pytestmark = [pytest.mark.slow, pytest.mark.cluster, pytest.mark.timeout(180), pytest.mark.usefixtures("patience")]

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


def across(ds, *args, **kwargs):
    """XGBoost's workers then listen on every interface while they train, so only tests of just that do this."""
    return train(ds, *args, open_ports=True, **kwargs)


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


def listening(pids):
    sockets = [each for pid in pids for each in psutil.Process(pid).net_connections("inet")]
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


def test_on_a_loopback_cluster_it_trains_here_and_opens_no_port(client, ds, table):
    pids = [os.getpid(), *client.run(os.getpid).values()]
    before, during = listening(pids), []
    with pytest.warns(ct.ColtileWarning, match="trains in this process.*every interface.*open_ports=True"):
        model = train(ds, callbacks=each_round(lambda rank, epoch: during.append(listening(pids))))
    assert [ports - before for ports in during] == [set()] * 5
    np.testing.assert_array_equal(model.predict(table), alone(ds).predict(table))


@pytest.mark.parametrize(
    ("workers", "xgboost_can", "lightgbm_can"),
    [
        (["tcp://10.0.0.1:1", "tcp://node:1"], True, True),
        (["tcp://10.0.0.1:1", "tcp://127.0.1.1:1"], False, True),
        (["tcp://[::1]:1", "tcp://[::1]:2"], False, True),
        (["tcp://localhost:1", "tcp://localhost:2"], False, True),
        (["inproc://10.0.0.1/7/1", "inproc://10.0.0.1/7/2"], False, True),
        (["tls://10.0.0.1:1", "tls://10.0.0.2:1"], False, False),
        (["wss://10.0.0.1:1", "wss://10.0.0.2:1"], False, False),
        (["tls://127.0.0.1:1"], True, True),
    ],
)
@pytest.mark.filterwarnings("ignore::coltile.ColtileWarning")
def test_the_workers_addresses_tell_which_doors_are_shut(workers, xgboost_can, lightgbm_can, monkeypatch):
    # The addresses are only read as text.
    monkeypatch.setattr("coltile.cluster.client.running_workers", lambda client: workers)
    for listens_everywhere, can in (True, xgboost_can), (False, lightgbm_can):
        assert training_workers(object(), "it", None, False, listens_everywhere) == (workers if can else [])
        assert training_workers(object(), "it", None, True, listens_everywhere) == workers


def test_two_workers_give_the_model_of_one_process(client, ds, table, tmp_path):
    def note(rank, epoch):
        from distributed import get_worker

        (tmp_path / f"{os.getpid()}-{len(get_worker().data)}").touch()

    model = across(ds, weight="w", callbacks=each_round(note))
    pids = client.run(os.getpid).values()
    assert {file.name for file in tmp_path.iterdir()} == {f"{pid}-0" for pid in pids}, "both train, holding nothing"
    np.testing.assert_allclose(model.predict(table), alone(ds, weight="w").predict(table), atol=1e-6)
    np.testing.assert_array_equal(model.predict(ds), model.predict(table))
    assert model.predict(ds.filter(ct.col("row") < 0)).shape == (0,)
    assert_idle(client)


def test_every_metric_is_that_of_predict_on_the_whole_set(client, ds, table):
    # In the order of a feature, so that no worker's share resembles another's.
    table = table.sort_by("x[0]")
    rows, y, w = ct.from_arrow(table, device="cpu", partition_rows=2000), table["y"], table["w"]

    def largest_error(chances, matrix):
        return "worst", float(np.abs(chances - matrix.get_label()).max())

    def of_xgboost_alone(metric, chances, **fields):
        matrix = xgboost.DMatrix(np.zeros((ROWS, 1)), y.to_numpy(), base_margin=chances, **fields)
        booster = xgboost.train({"eval_metric": metric, "nthread": 1}, matrix, 0)
        return float(booster.eval(matrix).partition(":")[2])

    references = {
        "auc": lambda chances: metrics.roc_auc_score(y, chances, sample_weight=w),
        "aucpr": lambda chances: of_xgboost_alone("aucpr", chances, weight=w.to_numpy()),
        "logloss": lambda chances: metrics.log_loss(y, chances, sample_weight=w),
        "rmse": lambda chances: metrics.root_mean_squared_error(y, chances, sample_weight=w),
        "mae": lambda chances: metrics.mean_absolute_error(y, chances, sample_weight=w),
        "error@0.7": lambda chances: metrics.zero_one_loss(y, chances > 0.7, sample_weight=w),
        "ndcg": lambda chances: of_xgboost_alone("ndcg", chances),
        "worst": lambda chances: np.abs(chances - y.to_numpy()).max(),
    }
    for asked, custom in (
        (["auc", "aucpr"], None),
        (["logloss", "rmse", "mae", "error@0.7"], None),
        ("mae", largest_error),
        ("ndcg", None),
    ):
        history = {}
        model = across(
            ds,
            {"eval_metric": asked},
            weight=None if asked == "ndcg" else "w",
            evals=[rows],
            evals_result=history,
            custom_metric=custom,
        )
        for name, values in history["valid_0"].items():
            assert values[-1] == pytest.approx(references[name](model.predict(table)), abs=1e-5), name


@pytest.mark.parametrize(
    "params",
    [
        {"objective": "reg:absoluteerror"},
        {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
        {"objective": "survival:cox", "eval_metric": "cox-nloglik"},
    ],
    ids=str,
)
def test_what_needs_all_rows_at_once_trains_here(client, ds, table, params):
    options = {"params": params, "label": "row", "evals": [ds]}
    with pytest.warns(ct.ColtileWarning, match=f"trains in this process.*would get {params['objective']} wrong"):
        model = train(ds, **options)
    np.testing.assert_array_equal(model.predict(table), alone(ds, **options).predict(table))


def test_early_stopping_with_an_evaluation_set_on_one_worker(client, ds):
    histories, first, last = ({}, {}), ds.filter(ct.col("row") < 1000), ds.filter(ct.col("row") >= 3600)
    params = {"objective": "multi:softprob", "num_class": 2, "eval_metric": "mlogloss"}
    options = {"params": params, "rounds": 60, "evals": [(last, "last")], "early_stopping_rounds": 2}
    model = across(first, evals_result=histories[0], external_memory=True, **options)
    assert model.best_iteration == alone(first, evals_result=histories[1], **options).best_iteration < 50
    np.testing.assert_allclose(*(list(history["last"].values()) for history in histories), rtol=1e-5)


def test_bad_rows_on_one_worker_are_refused(client, ds, table):
    label = pa.array(table["w"].to_numpy(), mask=np.arange(ROWS) == 3999)
    bad = ct.from_arrow(table.append_column("gappy", label), device="cpu", partition_rows=500).bin(ds.bins)
    with pytest.raises(errors.ArgumentError, match="'gappy' has nulls"):
        train(bad, label="gappy")
    assert_idle(client)


def test_an_error_in_mid_training_comes_back(client, ds):
    def fail(rank, epoch):
        if (rank, epoch) == (1, 2):
            raise ZeroDivisionError("in a callback")

    with pytest.raises(ZeroDivisionError, match="in a callback"):
        across(ds, callbacks=each_round(fail))
    assert_idle(client)


def test_a_worker_that_fails_before_joining_leaves_nobody_waiting(client, ds):
    def break_once():
        from coltile.training import placement

        def broken(device):
            placement.backend_for = working
            raise errors.DeviceError("the card fell off the bus")

        working, placement.backend_for = placement.backend_for, broken

    client.run(break_once, workers=[min(client.nthreads())])
    with pytest.raises(errors.DeviceError, match="fell off"):
        across(ds)
    assert_idle(client)


def test_an_interrupt_stops_the_workers(client, ds, monkeypatch, tmp_path):
    def interrupt(futures, seconds):
        time.sleep(seconds)
        if len(list(tmp_path.iterdir())) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("coltile.cluster.gangs._wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        across(ds, rounds=10**6, callbacks=each_round(lambda rank, epoch: (tmp_path / str(rank)).touch()))
    assert_idle(client)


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
    ds = ds.bin(ds.fit_bins(["a", "b", "c"])).sample(0.9)
    params = {"objective": "rank:pairwise", "eval_metric": "ndcg@3"}
    evals = [ds.filter(ct.col("query") == 7), ds]
    options = {"params": params, "label": "grade", "group": "query", "evals": evals}
    model, expected = across(ds.persist(), **options), alone(ds, **options)
    np.testing.assert_allclose(model.predict(table), expected.predict(table), atol=1e-5)
    assert model.best_score == pytest.approx(expected.best_score, rel=1e-5)
    with pytest.warns(ct.ColtileWarning, match="would get the weights of queries wrong"):
        train(ds, weight="query", **options)


def test_offsets_bounds_and_several_labels_are_those_of_one_process(client, ds, table):
    named = ds.with_columns(end=ct.col("w") + ct.col("row") // 1500, second=ct.col("w") > 0.5)
    for options in [
        {"label": ["y", "second"], "offset": ["w", "second"]},
        {"label": ["w", "end"], "params": {"objective": "survival:aft", "eval_metric": "aft-nloglik"}},
    ]:
        evals = [named.slice(0, 100)]
        model, expected = across(named, evals=evals, **options), alone(named, evals=evals, **options)
        np.testing.assert_allclose(model.predict(named), expected.predict(named), atol=1e-5)
        assert model.best_score == pytest.approx(expected.best_score, rel=1e-5)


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
        across(ds, callbacks=each_round(die))
    client.wait_for_workers(2)
    assert_idle(client)
    assert across(ds).booster.num_boosted_rounds() == 5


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
