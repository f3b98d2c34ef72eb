"""LightGBM across the workers of a cluster, against LightGBM in one process."""

import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile import errors
from tests.support.fixtures import local_cluster
from tests.support.trainers import task_table

lightgbm = pytest.importorskip("lightgbm")
ctl = pytest.importorskip("coltile.interop.lightgbm")

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(180), pytest.mark.usefixtures("patience")]

# Across workers LightGBM estimates a leaf's rows, so these limit leaves by their hessians, which it sums exactly.
PARAMS = {"num_threads": 1, "verbose": -1, "num_leaves": 8, "min_data_in_leaf": 1, "min_sum_hessian_in_leaf": 5}
ROWS = 2500


@pytest.fixture(scope="module")
def table():
    """The label rises with the row, so that no share resembles another."""
    table, _ = task_table(ROWS)
    y = table["y"].to_numpy() + np.linspace(0, 5, ROWS)
    columns = {
        "y": y,
        "count": np.floor(np.exp(y / 4)),
        "kind": np.array(["ash", "elm", "oak"])[np.digitize(y, [2, 4])],
    }
    return pa.table({**table.to_pydict(), **columns, "late": y > 3, "row": np.arange(ROWS)})


@pytest.fixture(scope="module")
def ds(table, tmp_path_factory):
    pq.write_table(table, path := tmp_path_factory.mktemp("rows") / "rows.parquet", row_group_size=900)
    raw = ct.read_parquet(path, device="cpu", partition_rows=900)
    with dask.config.set(scheduler="sync"):
        return raw.bin(raw.fit_bins(["a", "b", "c"]))


def train(ds, params=(), rounds=5, label="y", **kwargs):
    return ctl.train(
        PARAMS | {"tree_learner": "data"} | dict(params), ds, label=label, num_boost_round=rounds, **kwargs
    )


def alone(ds, *args, **kwargs):
    with dask.config.set(scheduler="sync"):
        return train(ds, *args, **kwargs)


def on_worker(address, action):
    """A callback that runs `action(round)` on one worker."""

    def callback(env):
        from distributed import get_worker

        if get_worker().address == address:
            action(env.iteration)

    return [callback]


def assert_idle(client):
    deadline = time.monotonic() + 30
    while any(client.run(lambda dask_worker: dask_worker.state.executing_count).values()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_each_worker_trains_on_a_share_of_its_own(client, ds, table, tmp_path):
    def note(env):
        (tmp_path / f"{os.getpid()} {env.model.train_set.num_data()}").touch()

    model = train(ds, callbacks=[note])
    pids, rows = zip(*(map(int, file.name.split()) for file in tmp_path.iterdir()), strict=True)
    assert (sorted(pids), sum(rows)) == (sorted(client.run(os.getpid).values()), ROWS)
    np.testing.assert_allclose(model.predict(table), alone(ds).predict(table), atol=1e-6)
    np.testing.assert_allclose(model.booster.predict(model.booster_input(table)), model.predict(table))
    assert_idle(client)


def test_without_a_tree_learner_it_trains_here(client, ds):
    pids = []
    train(ds, {"tree_learner": None}, rounds=1, callbacks=[lambda env: pids.append(os.getpid())])
    assert pids == [os.getpid()]


@pytest.mark.parametrize(
    ("params", "options"),
    [
        ({"objective": "poisson"}, {"label": "count", "weight": "w"}),
        ({"objective": "poisson"}, {"label": "count", "offset": "offset"}),
        ({"objective": "binary", "is_unbalance": True}, {"label": "late", "weight": "w"}),
        ({"objective": "ova"}, {"label": "kind"}),
        ({"objective": "huber", "monotone_constraints": {"a": 1}}, {}),
        ({"objective": "xentropy"}, {"label": "late"}),
        ({"objective": "binary", "min_data_in_leaf": 0}, {"label": "late"}),
        ({"objective": "multiclass"}, {"label": "kind"}),
        ({"objective": "lambdarank", "min_sum_hessian_in_leaf": 1}, {"label": "grade", "group": "query"}),
        ({"reg_sqrt": True, "feature_fraction": 0.7, "max_cat_threshold": 2000}, {}),
        ({"min_gain_to_split": 1e9}, {}),
    ],
    ids=str,
)
def test_tasks_give_the_model_of_one_process(client, ds, table, params, options):
    model, expected = (call(ds, params, evals=[ds], **options) for call in (train, alone))
    np.testing.assert_allclose(model.predict(table), expected.predict(table), atol=1e-5)
    assert model.best_score == pytest.approx(expected.best_score, rel=1e-5)


def test_a_model_is_continued(client, ds, table):
    model = train(ds, rounds=2, init_model=alone(ds, rounds=3))
    np.testing.assert_allclose(model.predict(table), alone(ds).predict(table), atol=1e-5)


def test_voting_comes_near(client, ds, table):
    voting = train(ds, {"tree_learner": "voting"}).predict(table)
    assert np.corrcoef(voting, alone(ds).predict(table))[0, 1] > 0.95


@pytest.mark.parametrize(
    "params",
    [
        {"objective": "l1"},
        {"application": "mean_absolute_percentage_error"},
        {"objective": "quantile", "tree_learner": "voting"},
        {"boosting": "dart", "drop_rate": 0.5, "skip_drop": 0},
        {"boosting_type": "random_forest", "feature_fraction": 0.7},
        {"monotone_constraints": {"a": 1}, "mc_method": "advanced"},
        {"cegb_penalty_feature_lazy": {"a": 0.1}},
    ],
    ids=str,
)
def test_what_workers_would_get_wrong_trains_here(client, ds, table, params):
    with pytest.warns(ct.ColtileWarning, match="LightGBM trains in this process.*would get .* wrong"):
        model = train(ds, params)
    np.testing.assert_array_equal(model.predict(table), alone(ds, params).predict(table))


@pytest.mark.parametrize("source", ["arrow", "persisted", "store", "frame"])
def test_every_source_trains(client, ds, table, source, tmp_path):
    import dask.dataframe

    data = {
        "arrow": lambda: ct.from_arrow(table, device="cpu", partition_rows=700).bin(ds.bins),
        "persisted": ds.persist,
        "store": lambda: ds.save(tmp_path / "store"),
        "frame": lambda: ct.from_dask(dask.dataframe.from_pandas(table.to_pandas(), 3), device="cpu").bin(ds.bins),
    }[source]()
    np.testing.assert_allclose(
        train(data.sample(0.8)).predict(table), alone(ds.sample(0.8)).predict(table), atol=1e-6
    )


def test_a_training_outlasts_the_clients_cache_of_workers(client, ds, monkeypatch):
    # This is what a client's timer leaves there every two seconds.
    emptied = {**client.scheduler_info(), "workers": {}}
    monkeypatch.setattr(client, "scheduler_info", lambda **_: emptied)
    assert train(ds, callbacks=[lambda env: time.sleep(0.2)]).booster.current_iteration() == 5


def test_workers_that_cannot_hold_their_shares_are_refused_and_live_on(client, ds):
    def set_limit(limit, dask_worker):
        dask_worker.memory_manager.memory_limit = limit or psutil.Process().memory_info().rss + (30 << 20)
        dask_worker.memory_manager.memory_pause_fraction = False

    workers, many = set(client.nthreads()), ds.sample(100, replace=True).sample(20, replace=True)
    client.run(set_limit, None)
    try:
        with pytest.raises(
            errors.BudgetError, match=r"LightGBM needs about .* MiB for the .* rows of worker tcp://127"
        ):
            train(many)
    finally:
        client.run(set_limit, 2 << 30)
    assert set(client.nthreads()) == workers


def test_early_stopping_watches_the_whole_evaluation_set(client, ds):
    histories, (first, second) = ({}, {}), ds.kfold(3)[0]
    params = {"objective": "binary", "metric": "auc", "early_stopping": 2, "learning_rate": 0.5}
    options = {"rounds": 50, "label": "late", "evals": [second.persist()]}
    model = train(first, params, callbacks=[lightgbm.record_evaluation(histories[0])], **options)
    expected = alone(first, params, evals_result=histories[1], **options | {"evals": [second]})
    assert model.best_iteration == expected.best_iteration < 40
    np.testing.assert_allclose(*(history["valid_0"]["auc"] for history in histories))


@pytest.mark.parametrize("rows", [300, 901])
def test_idle_workers_and_tiny_shares(client, ds, table, rows):
    few = ds.filter(ct.col("row") < rows)
    np.testing.assert_allclose(train(few).predict(table), alone(few).predict(table), atol=1e-6)


@pytest.mark.parametrize("place", [0, 1])
def test_one_workers_callback_can_stop_or_fail_all(client, ds, place):
    def stop(round):
        if round == 2:
            raise lightgbm.EarlyStopException(1, [])

    worker = sorted(client.nthreads())[place]
    assert train(ds, rounds=50, callbacks=on_worker(worker, stop)).booster.current_iteration() == 2
    with pytest.raises(ZeroDivisionError):
        train(ds, callbacks=on_worker(worker, lambda round: 1 / (2 - round)))
    assert_idle(client)


def test_a_worker_that_fails_inside_a_round_frees_the_others(client, ds):
    worker = min(client.nthreads())

    def objective(margins, rows):
        from distributed import get_worker

        if get_worker().address == worker and margins.any():
            raise ZeroDivisionError
        return margins - rows.get_label(), np.ones(len(margins))

    with pytest.raises(ZeroDivisionError):
        train(ds, {"objective": objective})
    assert_idle(client)


def test_a_worker_that_cannot_read_leaves_nobody_waiting(client, ds):
    def failing(columns):
        return {"d": 1 // int(columns["row"][0] - 900) * columns["row"]}

    bins = ct.from_arrow(pa.table({"d": [0, 1]}), device="cpu").fit_bins()
    with pytest.raises(ZeroDivisionError):
        train(ds.map_batches(failing, reads="row", adds={"d": "int64"}).bin(bins))
    assert_idle(client)


def test_an_interrupt_stops_the_workers(client, ds, monkeypatch, tmp_path):
    def interrupt(futures, seconds):
        time.sleep(seconds)
        if len(list(tmp_path.iterdir())) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("coltile.cluster.gangs._wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(ds, rounds=10**6, callbacks=[lambda env: (tmp_path / str(os.getpid())).touch()])
    assert_idle(client)


def test_two_trainings_at_once_do_not_wait_for_each_other(client, ds):
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(lambda rounds: train(ds, rounds=rounds), [3, 4]))
    assert [model.booster.current_iteration() for model in models] == [3, 4]


def test_a_worker_that_is_killed_as_it_reads_leaves_no_file(ds, tmp_path):
    def dying(columns):
        if list(tmp_path.rglob("codes")):
            os._exit(1)
        return {"d": columns["row"] * 0}

    bins = ct.from_arrow(pa.table({"d": [0, 1]}), device="cpu").fit_bins()
    with local_cluster(n_workers=1, local_directory=tmp_path, env={"TMPDIR": str(tmp_path)}) as client:
        with pytest.raises(errors.ClusterError, match="left during training"):
            train(ds.map_batches(dying, reads="row", adds={"d": "int64"}).bin(bins))
        client.wait_for_workers(1)
        assert not list(tmp_path.rglob("codes"))


def test_with_tls_no_trainer_goes_round_it_unless_told_to(ds, table):
    from coltile.interop import xgboost

    pytest.importorskip("cryptography")
    with local_cluster(security=True, processes=False, protocol="tls://"):
        rows = []
        note = {"rounds": 1, "callbacks": [lambda env: rows.append(env.model.train_set.num_data())]}
        with pytest.warns(ct.ColtileWarning, match="LightGBM trains in this process.*TLS.*open_ports=True"):
            train(ds, **note)
        with pytest.warns(ct.ColtileWarning, match="XGBoost trains in this process.*TLS"):
            xgboost.train({"nthread": 1}, ds, label="y", num_boost_round=1)
        assert rows == [ROWS]
        with warnings.catch_warnings(action="error", category=ct.ColtileWarning):
            model = train(ds, open_ports=True)
    np.testing.assert_allclose(model.predict(table), alone(ds).predict(table), atol=1e-6)


def test_a_killed_worker_is_an_error_and_the_cluster_recovers(client, ds):
    with pytest.raises(errors.ClusterError, match="left during training"):
        train(ds, callbacks=on_worker(max(client.nthreads()), lambda round: round == 2 and os._exit(1)))
    client.wait_for_workers(2)
    assert_idle(client)
    assert train(ds).booster.current_iteration() == 5


def test_more_workers_than_features_as_threads_of_one_process(ds, table):
    with local_cluster(n_workers=3, processes=False, protocol="tcp://"):
        model = train(ds, features="b")
    np.testing.assert_allclose(model.predict(table), alone(ds, features="b").predict(table), atol=1e-6)
