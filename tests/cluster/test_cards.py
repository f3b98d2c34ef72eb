"""How jobs treat a card: its streams and its memory, and what stays on it."""

import gc
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import coltile as ct
from coltile.cluster.settings import Settings, task_share
from coltile.devices import backend_for, sees_gpu
from coltile.errors import BudgetError, DeviceError
from tests.support import shim
from tests.support.shim import xp
from tests.support.shim.card import card

pytestmark = pytest.mark.shim

GIB = 2**30


@pytest.fixture(autouse=True)
def settled_card():
    """The garbage of earlier tests would otherwise leave the card in the middle of a count."""
    if card.used_bytes:
        gc.collect()


def numbers(rows, **options):
    return ct.from_arrow(pa.table({"x": np.arange(rows)}), device="cuda", **options)


def mapped(ds, function):
    return ds.map_batches(lambda arrays: {"y": function(arrays["x"])}, reads="x", adds={"y": "int64"})


def test_tasks_run_on_streams_of_their_own_and_leave_nothing_queued():
    streams, both_running = [], threading.Barrier(2, timeout=60)

    def doubled(values):
        streams.append(xp.cuda.get_current_stream())
        both_running.wait()
        return 2 * values

    with shim.installed(), dask.config.set(num_workers=2):
        held = mapped(numbers(40, partition_rows=10), doubled).persist()
        assert (len(streams), len(set(streams))) == (4, 2)
        assert all(stream.done for stream in streams)
        assert held.to_arrow()["y"].to_pylist() == list(range(0, 80, 2))


def test_what_a_call_returns_can_go_to_any_stream():
    with shim.installed():
        store = numbers(9).collect()
        with xp.cuda.Stream():
            taken = store.take(xp.arange(9)[::-1])
            matrix, batch = taken.to_layout("row"), next(mapped(numbers(9), abs).batches(9))
        assert matrix.data.tolist() == batch["y"].values.tolist()[::-1] == list(range(9))[::-1]


@pytest.mark.parametrize(("card_gib", "budget_gib"), [(4, 0.2), (8, 0.6), (10, 1), (16, 2), (80, 2)])
def test_the_default_budget_leaves_room_for_the_context_beside_what_dask_cuda_keeps(card_gib, budget_gib):
    share = task_share(256 * GIB, card_gib * GIB, 1)
    budget = Settings.of("cuda", None, None).resources("cuda", 1, share).budget
    assert budget == pytest.approx(budget_gib * GIB)
    assert 0.8 * card_gib * GIB + budget + GIB / 2 < card_gib * GIB


def test_free_blocks_do_not_pile_up():
    held_bytes, pool = [], xp.get_default_memory_pool()

    def leave_a_block_of_a_new_size(values):
        xp.empty(20_000 + 512 * len(held_bytes), np.uint8)
        held_bytes.append(pool.used_bytes() + pool.free_bytes() - start_bytes)
        return values

    with shim.installed(), dask.config.set(num_workers=1):
        start_bytes = pool.used_bytes()
        ds = mapped(numbers(20_000, memory=2**18, partition_rows=500), leave_a_block_of_a_new_size)
        assert ds.filter(ct.col("y") >= 5).count() == 19_995
    assert len(held_bytes) >= 40
    # The pool is looked at between batches, so it can be over by one batch's new block.
    assert max(held_bytes) < 2**18 + 50_000


def test_kept_results_hold_no_large_blocks():
    def leave_a_large_block(values):
        xp.empty(2**24, np.uint8)
        return values

    with shim.installed(), dask.config.set(num_workers=1):
        start_bytes, kept = card.held_bytes(), []
        # Neither scratch nor a result that has been dropped may be cut up for them.
        mapped(numbers(2**17), leave_a_large_block).persist()
        kept.append(mapped(numbers(2**10), leave_a_large_block).persist())
        kept.append(pickle.loads(pickle.dumps(numbers(2**4).collect())))
        gc.collect()
        backend_for("cuda").trim(0)
        assert card.held_bytes() - start_bytes < 2**15


def test_another_allocator_also_serves_kept_results():
    pool = xp.cuda.MemoryPool()
    with shim.installed(), xp.cuda.using_allocator(pool.malloc), dask.config.set(scheduler="sync"):
        held = numbers(1024).persist()
        assert (held.count(), pool.used_bytes()) == (1024, 8192)


def test_a_spill_is_one_pinned_transfer_each_way_off_the_default_stream():
    table = pa.table({f"c{place}": pa.array(np.arange(9000), mask=np.arange(9000) == place) for place in range(9)})
    with shim.installed():
        store = ct.from_arrow(table, device="cuda").collect()
        with shim.counting() as counts:
            restored = pickle.loads(pickle.dumps(store, protocol=5))
        assert xp.cuda.get_current_stream() not in counts.streams
        assert (restored.device, restored.to_arrow()) == ("cuda:0", table)
    # One of the uploads is the list of the arrays to bring down.
    assert (counts.downloads, counts.uploads, counts.pageable_bytes) == (1, 2, 0)


def test_columns_and_matrices_spill_off_the_default_stream():
    with shim.installed():
        store = numbers(9).collect()
        results = store["x"], store.to_layout("row")
        with shim.counting() as counts:
            column, matrix = pickle.loads(pickle.dumps(results))
        assert xp.cuda.get_current_stream() not in counts.streams
        assert column.values.tolist() == matrix.data.tolist() == list(range(9))


@pytest.mark.parametrize("source", ["parquet", "store"])
def test_no_stream_waits_for_two_tasks(source, tmp_path):
    streams, both_running = set(), threading.Barrier(2, timeout=60)

    def noted(values):
        streams.add(xp.cuda.get_current_stream())
        both_running.wait()
        return values

    pq.write_table(pa.table({"x": np.arange(200)}), tmp_path / "rows.parquet", row_group_size=100)
    ct.read_parquet(tmp_path / "rows.parquet", device="cpu", partition_rows=100).save(tmp_path / "store")
    read, path = (ct.open_store, "store") if source == "store" else (ct.read_parquet, "rows.parquet")
    with shim.installed(), dask.config.set(num_workers=2), shim.counting() as counts:
        mapped(read(tmp_path / path, device="cuda", partition_rows=100), noted).persist()
    assert sorted(len(streams & set(each.follows)) for each in counts.streams - streams) == [1, 1]


def test_a_card_gets_few_persisted_partitions_whatever_the_cores(tmp_path):
    pq.write_table(pa.table({"x": np.arange(16_000) % 9}), tmp_path / "rows.parquet", row_group_size=1000)
    with shim.installed(), dask.config.set(num_workers=16):
        ds = ct.read_parquet(tmp_path, device="cuda")
        held = ds.bin(ds.fit_bins()).persist()
        with shim.counting() as counts:
            assert held.histogram()["x"].counts.sum() == 16_000
            held.sample(0.8).persist()
    assert (counts.kernels["add_rows"], counts.kernels["gather_rows"]) == (2, 2)


def test_a_full_card_is_a_budget_error_and_the_next_job_runs():
    card_bytes = card.used_bytes + 2**20
    with shim.installed(card_bytes), dask.config.set(num_workers=1):
        with pytest.raises(BudgetError, match=r"cuda:0 ran out of memory .* lower memory="):
            numbers(2**18).persist()
        assert numbers(2**18, memory=2**18).filter(ct.col("x") < 7).count() == 7


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (MemoryError("std::bad_alloc: out_of_memory: RMM failure"), BudgetError),
        (xp.cuda.runtime.CUDARuntimeError(2), BudgetError),
        (xp.cuda.runtime.CUDARuntimeError(700), xp.cuda.runtime.CUDARuntimeError),
        (MemoryError("Unable to allocate 8 TiB"), MemoryError),
    ],
)
def test_only_the_card_s_lack_of_memory_is_blamed_on_it(error, raised):
    with shim.installed(), pytest.raises(raised) as caught, backend_for("cuda").activate():
        raise error
    assert caught.type is raised


def test_a_forked_process_is_told_to_spawn():
    def child():
        with pytest.raises(DeviceError, match="spawn"):
            store.to_arrow()

    with shim.installed():
        store = numbers(3).collect()
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
    assert process.exitcode == 0


def test_threads_open_no_context_on_another_card(tmp_path):
    ds = ct.from_arrow({"x": np.arange(900)}, device="cpu", partition_rows=300)
    ds.bin(ds.fit_bins()).save(tmp_path)
    with shim.installed(), dask.config.set(num_workers=2), ThreadPoolExecutor(1) as pool:
        assert sees_gpu("auto") and not card.contexts
        counted = pool.submit(lambda: ct.open_store(tmp_path, device="cuda:1").histogram()).result()
        assert (counted["x"].counts.sum(), card.contexts) == (900, {1})


@pytest.fixture
def trainer():
    return pytest.importorskip("coltile.interop.xgboost", exc_type=ImportError)


def labelled():
    ds = numbers(4000).with_columns(y=ct.col("x") >= 2000)
    return ds.bin(ds.fit_bins("x")).persist()


def test_xgboost_s_input_and_predictions_stay_on_the_card(trainer):
    with shim.installed():
        unused_bytes = card.held_bytes() - card.used_bytes
        held = labelled()
        with shim.counting() as training:
            model = trainer.train({"objective": "binary:logistic"}, held, label="y", num_boost_round=3)
        assert card.held_bytes() - card.used_bytes <= unused_bytes
        with shim.counting() as scoring:
            scored = held.with_predictions(model).collect()
        assert ((scored["prediction"].values > 0.5) == scored["y"].values).mean() > 0.99
    # What comes down is the answers to checks of the label.
    assert training.downloaded_bytes < 1000
    assert (scoring.downloads, scored.device) == (0, "cuda:0")


def test_xgboost_caches_its_training_rows_on_the_card(trainer):
    with shim.installed():
        held = labelled()
        trainer.train({}, held, label="y", evals=[held.slice(0, 100)], num_boost_round=1, external_memory=True)
        assert card.host_ratios == [0, 1]


def test_an_xgboost_without_cuda_gets_host_arrays(trainer):
    with shim.installed(), mock.patch("xgboost.build_info", lambda: {"USE_CUDA": False}):
        held = labelled()
        with shim.counting() as counts:
            assert trainer.dmatrix(held, label="y").get_label().sum() == 2000
    assert counts.downloaded_bytes >= 8000
