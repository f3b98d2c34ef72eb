"""Dask knows the size and the device of coltile's objects, and can spill them and bring them back."""

import subprocess
import sys

import dask
import numpy as np
import pyarrow as pa
import pytest
from dask.sizeof import sizeof
from distributed.protocol import deserialize, serialize

import coltile as ct
from coltile import col
from coltile.dataset import query_of
from tests.support.fixtures import local_cluster

ROWS = 40_000


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    return pa.table(
        {
            "x": random.normal(size=ROWS),
            "n": pa.array(random.integers(0, 9, ROWS), mask=random.random(ROWS) < 0.2),
            "tree": pa.array(["ash", "elm", None]).take(random.integers(0, 3, ROWS)),
        }
    )


@pytest.fixture
def objects(table, device):
    store = ct.from_arrow(table, device=device).collect()
    return store, store["n"], store.select("x").to_layout("col32")


def test_dask_knows_sizes(objects):
    assert [sizeof(each) for each in objects[1:]] == [9 * ROWS, 32 * 8 * ROWS]
    assert sizeof(objects[0]) == objects[0].nbytes > 22 * ROWS


def test_dask_cuda_knows_devices(request, device):
    module = pytest.importorskip("dask_cuda.is_device_object")
    assert [module.is_device_object(each) for each in request.getfixturevalue("objects")] == [device != "cpu"] * 3


def contents(value):
    if isinstance(value, ct.ColumnStore):
        return value.to_arrow()
    return [array.tobytes() for array in ([value.data] if isinstance(value, ct.Matrix) else value.arrays())]


def test_objects_travel_as_host_frames(objects):
    for sent in objects:
        header, frames = serialize(sent, serializers=["dask", "pickle"], on_error="raise")
        assert len(frames[0]) < 2_000
        received = deserialize(header, [bytes(frame) for frame in frames])
        assert (type(received), received.device) == (type(sent), sent.device)
        assert contents(received) == contents(sent)


def test_persisted_partitions_spill_from_device_to_host_to_disk_and_back(table, device, tmp_path):
    spilling = pytest.importorskip("dask_cuda.device_host_file")
    ds = ct.from_arrow(table, device=device, partition_rows=ROWS // 8)
    binned = ds.bin(ds.fit_bins("x"))
    held = binned.persist()
    partitions = query_of(held).plan.source.chunks
    limit = 5 * partitions[0].nbytes // 2
    data = spilling.DeviceHostFile(str(tmp_path), device_memory_limit=limit, memory_limit=limit)
    for place, partition in enumerate(partitions):
        data[str(place)] = partition
    levels = [len(data.device), len(data.host), len(data.disk)]
    assert levels == ([0, 2, 6] if device == "cpu" else [2, 2, 4])

    partitions[:] = [data[str(place)] for place in range(8)]
    assert {partition.device for partition in partitions} == {device}
    assert held.codes().to_arrow() == binned.codes().to_arrow()
    assert np.array_equal(held.histogram()["x"].counts, binned.histogram()["x"].counts)


CHECK_HOOKS = """
import sys
import pyarrow as pa
from tests.support import shim

def make():
    import coltile
    with shim.installed():
        return coltile.from_arrow(pa.table({"x": range(1000)}), device="cuda").collect()

def load():
    global sizeof, is_device_object, serialize
    from dask.sizeof import sizeof
    from dask_cuda.is_device_object import is_device_object
    from distributed.protocol import serialize

assert not {"dask", "dask_cuda"} & set(sys.modules)
%s
assert sizeof(store) == 8000
assert is_device_object(store)
assert [len(frame.tobytes()) for frame in serialize(store)[1][1:]] == [8000]
assert sys.meta_path == [finder for finder in sys.meta_path if "coltile" not in type(finder).__module__]
"""


@pytest.mark.parametrize(
    "program",
    [
        CHECK_HOOKS % "store = make(); load()",
        CHECK_HOOKS % "load(); store = make()",
        "import dask_cuda\n" + CHECK_HOOKS.replace("assert not", "assert") % "load(); store = make()",
    ],
    ids=["after a job", "after coltile", "before coltile"],
)
def test_hooks_do_not_depend_on_the_order_of_imports(program, request):
    from tests.support import shim

    pytest.importorskip("dask_cuda")
    shim.require_compiler()
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=request.config.rootpath, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.cluster
@pytest.mark.slow
def test_a_worker_spills_persisted_partitions_to_disk(table):
    def job():
        held = ct.from_arrow(table, device="cpu", partition_rows=ROWS // 8).persist()
        return held, held.take(np.arange(ROWS)[::-1]).filter(col("x") > 0).to_arrow()

    expected = job()[1]
    # The target is a fraction of the worker's 2 GiB: room for one partition.
    with dask.config.set({"distributed.worker.memory.target": 1e-4}), local_cluster(n_workers=1) as client:
        held, result = job()
        (spilled,) = client.run(lambda dask_worker: len(dask_worker.data.slow)).values()
        assert spilled >= 6
        assert result == expected
        assert held.to_arrow() == table
