"""The PyTorch dataset: every row once, whatever the ranks and loader workers."""

import tracemalloc
from unittest import mock

import dask.dataframe
import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader

import coltile as ct
from coltile.interop.torch import TorchDataset
from tests.support import shim
from tests.support.fixtures import local_cluster

ROWS = 10_007

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def expected_codes(ids):
    return np.stack([1 + ids % 7, 1 + ids % 3, 1 + ids % 300], axis=1)


@pytest.fixture(scope="module")
def raw():
    ids = np.arange(ROWS)
    columns = {"a": ids % 7, "id": ids, "b": np.array(["x", "y", "z"])[ids % 3], "c": ids % 300, "w": ids / 2}
    return ct.from_arrow(pa.table(columns), device="cpu", partition_rows=1500)


@pytest.fixture(scope="module")
def store(raw, tmp_path_factory):
    return raw.bin(raw.fit_bins(["a", "b", "c"], max_bins=300)).save(tmp_path_factory.mktemp("torch") / "store")


def ids_of(batches):
    """The rows in the order they came, after checking that each has its own codes."""
    codes, ids = (torch.cat(tensors).numpy() for tensors in zip(*batches, strict=True))
    np.testing.assert_array_equal(codes, expected_codes(ids))
    return ids.tolist()


def test_without_shuffling_rows_come_in_order(store):
    data = TorchDataset(store, label="id", batch_rows=100, shuffle=False, buffer_rows=1234)
    assert (data.features, data.num_codes) == (("a", "b", "c"), (8, 4, 301))
    assert ids_of(data) == list(range(ROWS))


def test_a_binned_label_weight_or_float_is_its_values():
    rows = ct.from_arrow({"x": [5, 7, 5], "y": [0, 1, 1], "w": [10.0, 20.0, 30.0]}, device="cpu")
    data = TorchDataset(rows.bin(rows.fit_bins()).persist(), label="y", weight="w", floats="x", shuffle=False)
    assert [tensor.flatten().tolist() for tensor in next(iter(data))] == [
        [1, 2, 1],
        [5, 7, 5],
        [0, 1, 1],
        [10, 20, 30],
    ]


def test_what_a_batch_holds(store):
    classes = store.with_columns(b=ct.col("b").codes().cast("int64"))
    codes, label, weight = next(iter(TorchDataset(classes, label="b", weight="w")))
    assert (codes.dtype, label.dtype, weight.dtype) == (torch.int64, torch.int64, torch.float64)
    expected = expected_codes((2 * weight).long().numpy())
    assert codes.tolist() == expected[:, [0, 2]].tolist()
    assert label.tolist() == expected[:, 1].tolist()
    assert [tuple(tensor.shape) for tensor in next(iter(TorchDataset(store, batch_rows=ROWS)))] == [(ROWS, 3)]


def test_the_order_follows_seed_and_epoch(store):
    def order(seed, epoch):
        data = TorchDataset(store, label="id", batch_rows=100, seed=seed, buffer_rows=1000)
        data.set_epoch(epoch)
        return ids_of(data)

    first = order(0, 0)
    assert sorted(first) == list(range(ROWS))
    assert first == order(0, 0)
    assert len({tuple(first), tuple(order(0, 1)), tuple(order(1, 0)), tuple(order(-1, 0))}) == 4
    assert np.ptp(first[:100]) > ROWS / 2
    assert (np.diff(first) == 1).mean() < 0.01


@pytest.mark.parametrize(("rows", "ranks", "batch_rows"), [(ROWS, 3, 256), (201, 2, 100), (3, 3, 8), (6, 2, 1)])
def test_ranks_share_out_the_rows_in_equally_many_batches(store, rows, ranks, batch_rows):
    options = {"label": "id", "batch_rows": batch_rows, "buffer_rows": 900, "world_size": ranks}
    shards = [TorchDataset(store.slice(0, rows), rank=rank, **options) for rank in range(ranks)]
    batches = [list(shard) for shard in shards]
    assert {*map(len, batches), *map(len, shards)} == {-(-rows // (ranks * batch_rows))}
    sizes = [len(ids) for shard in batches for _, ids in shard]
    assert 1 <= min(sizes) <= max(sizes) <= min(batch_rows, min(sizes) + 1)
    assert sorted(row for shard in batches for row in ids_of(shard)) == list(range(rows))


def test_ranks_default_to_the_process_group(store, monkeypatch):
    expected = ids_of(TorchDataset(store, label="id", rank=2, world_size=3))
    for name, answer in {"is_initialized": True, "get_rank": 2, "get_world_size": 3}.items():
        monkeypatch.setattr(torch.distributed, name, lambda answer=answer: answer)
    assert ids_of(TorchDataset(store, label="id")) == expected


@pytest.mark.parametrize("persisted", [False, True])
def test_a_bag_keeps_its_rows(store, persisted):
    bag = store.filter(ct.col("id") > 500).sample(0.7, replace=True)
    data = TorchDataset(bag.persist() if persisted else bag, label="id", buffer_rows=2048)
    assert sorted(ids_of(data)) == bag.codes().to_arrow()["id"].to_pylist()


def test_no_rows_give_no_batches(store):
    data = TorchDataset(store.filter(ct.col("id") < 0))
    assert (len(data), list(data)) == (0, [])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_persistent_loader_workers_share_out_each_epoch(store, method):
    plan = store.map_batches(lambda batch: {"same": batch["id"]}, reads="id", adds={"same": "int64"})
    data = TorchDataset(plan, label="same", buffer_rows=2048)
    loader = DataLoader(data, None, num_workers=2, multiprocessing_context=method, persistent_workers=True)
    first = list(loader)
    data.set_epoch(1)
    second = ids_of(loader)
    assert len(first) == len(loader)
    assert sorted(ids_of(first)) == sorted(second) == list(range(ROWS))
    assert ids_of(first) != second


@pytest.mark.cluster
def test_forked_workers_beside_a_client(store):
    with local_cluster(n_workers=1):
        data = TorchDataset(store.filter(ct.col("id") >= 7), label="id")
        loader = DataLoader(data, None, num_workers=2, multiprocessing_context="fork")
        assert sorted(ids_of(loader)) == list(range(7, ROWS))
        with pytest.raises(ValueError, match=r"save\(\)"):
            TorchDataset(store.persist())


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(tmp_path):
    ds = ct.from_arrow(pa.table({"a": np.arange(4_000_000) % 7, "y": np.zeros(4_000_000)}), memory="8MiB")
    data = TorchDataset(
        ds.bin(ds.fit_bins("a", sample_rows=1000)).save(tmp_path / "store"), label="y", batch_rows=8192
    )
    next(iter(data))
    tracemalloc.start()
    rows = sum(len(codes) for codes, _ in data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 4_000_000
    assert peak < 16 << 20


def test_floats_and_several_labels_stay_with_their_rows(store):
    ds = store.with_columns(before=ct.col("id").shift(), odd=ct.col("id") % 2 == 1)
    data = TorchDataset(ds, floats=["before", "odd"], label=["id", "odd"], weight="w", buffer_rows=3000)
    codes, floats, labels, weights = (torch.cat(tensors).numpy() for tensors in zip(*data, strict=True))
    ids = labels[:, 0]
    assert sorted(ids) == list(range(ROWS)) != ids.tolist()
    assert (floats.dtype, labels.dtype) == (np.float32, np.int64)
    np.testing.assert_array_equal(codes, expected_codes(ids))
    np.testing.assert_array_equal(floats, np.stack([np.where(ids, ids - 1, np.nan), ids % 2], axis=1))
    np.testing.assert_array_equal([labels[:, 1], weights], [ids % 2, ids / 2])


def test_floats_need_no_binned_column_and_a_list_of_one_label_is_a_column(raw):
    codes, floats, labels = next(iter(TorchDataset(raw.slice(2, 4), floats="w", label=["id"], shuffle=False)))
    assert (codes.shape, floats.tolist(), labels.tolist()) == ((2, 0), [[1.0], [1.5]], [[2], [3]])


def test_refusals(raw, store):
    frame = ct.from_dask(dask.dataframe.from_pandas(raw.to_arrow().to_pandas(), 2)).bin(store.bins)
    for ds, options, message in [
        (raw, {}, r"call bin\(\)"),
        (raw, {"label": "b"}, "'b' has type"),
        (raw, {"floats": "b"}, "'b' has type"),
        (store, {"label": "b"}, r"'b' has type string.*codes\(\)"),
        (raw.bin(raw.fit_bins("a", max_bins=2)).persist(), {"floats": "a"}, "'a' is binned"),
        (store.with_columns(a=1), {}, "'a' was binned, but has been replaced"),
        (store, {"label": []}, "must name a column"),
        (store, {"label": "di"}, "no column 'di'"),
        (store, {"rank": 2, "world_size": 2}, "below world_size"),
        (store, {"rank": 0}, "world_size"),
        (store, {"batch_rows": 0}, "batch_rows"),
        (store.slice(0, 2), {"rank": 0, "world_size": 3}, "2 rows cannot give 3 ranks"),
        (store.collect(), {}, "not ColumnStore"),
        (frame, {}, r"save\(\)"),
    ]:
        with pytest.raises(ct.ColtileError, match=message):
            TorchDataset(ds, **options)
    with pytest.raises(ct.ColtileError, match="'y' has nulls"):
        list(TorchDataset(store.with_columns(y=ct.col("id").shift()), label="y"))


def test_a_label_that_is_a_category_of_numbers_gives_its_values():
    rows = ct.from_arrow(pa.table({"x": [1, 2, 3], "y": pa.array([7, 5, 7]).dictionary_encode()}), device="cpu")
    ((_, labels),) = TorchDataset(rows.bin(rows.fit_bins("x")), label="y", batch_rows=3, shuffle=False)
    assert labels.tolist() == [7, 5, 7]


@pytest.mark.parametrize("shuffle", [False, True])
def test_every_device_gives_the_same_batches(store, device, shuffle):
    ds = store.with_columns(before=ct.col("id").shift(), odd=ct.col("id") % 2 == 1).slice(0, 900)
    options = {"floats": "before", "label": ["id", "odd"], "weight": "w", "batch_rows": 64, "buffer_rows": 300}
    found = list(TorchDataset(ds, shuffle=shuffle, device=torch.device(device), **options))
    assert sorted(ids_of((codes.cpu(), labels[:, 0].cpu()) for codes, _, labels, _ in found)) == list(range(900))
    expected = list(TorchDataset(ds, shuffle=shuffle, **options))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_device=False)
    codes, floats = next(iter(TorchDataset(ds.select("w"), floats="w", batch_rows=9, device=device)))
    assert (codes.shape, floats.shape) == ((9, 0), (9, 1))


@pytest.mark.gpu
def test_batches_are_on_the_card(store):
    assert all(tensor.is_cuda for tensor in next(iter(TorchDataset(store, label="id", device="cuda"))))


def persisted_ids(device):
    return ct.from_arrow(pa.table({"id": np.arange(900)}), device=device, partition_rows=300).persist()


def with_codes(ids):
    columns = {"a": ct.col("id") % 7, "b": ct.col("id") % 3, "c": ct.col("id") % 300}
    ds = ids.with_columns(**columns)
    return ds.bin(ds.fit_bins(list(columns), max_bins=300))


@pytest.mark.shim
def test_an_epoch_on_the_card_moves_only_row_numbers_however_many_batches_it_has():
    def epoch(batch_rows):
        data = TorchDataset(held, label="id", batch_rows=batch_rows, device="cuda")
        with shim.counting() as counts:
            assert sorted(ids_of(data)) == list(range(900))
        return counts

    with shim.installed():
        held = with_codes(persisted_ids("cuda")).persist()
        few, many = epoch(450), epoch(3)
    assert (many.launches, many.waits, many.uploads) == (few.launches, few.waits, few.uploads)
    assert many.downloads == 0
    assert many.kernels["gather_rows"] >= 1


def test_forked_workers_read_rows_that_were_persisted_on_any_device(device):
    held = persisted_ids(device)
    windowed = held.with_columns(before=ct.col("id").shift()).filter(ct.col("before") >= 99)
    ds = with_codes(ct.concat([windowed.select("id"), held.take(np.arange(100)[::-1])]))
    loader = DataLoader(TorchDataset(ds, label="id"), None, num_workers=2, multiprocessing_context="fork")
    assert sorted(ids_of(loader)) == list(range(900))


@pytest.mark.shim
def test_refusals_on_a_card(store, monkeypatch):
    with shim.installed():
        loader = DataLoader(TorchDataset(store, device="cuda"), None, num_workers=1, multiprocessing_context="fork")
        with pytest.raises(ct.ColtileError, match="num_workers=0"):
            list(loader)
        monkeypatch.setattr(
            torch.utils.dlpack, "from_dlpack", mock.Mock(side_effect=RuntimeError("not linked with CUDA"))
        )
        with pytest.raises(ct.ColtileError, match="its CUDA build"):
            TorchDataset(store, device="cuda")
