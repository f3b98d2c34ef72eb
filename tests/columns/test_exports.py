"""Columns, matrices and tables as other libraries read them."""

import ctypes
import gc
import json
import weakref
from dataclasses import replace

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pytest
import xgboost
from xgboost.core import _LIB, _check_call

import coltile as ct

CONSUMERS = {
    "array interface": np.asarray,
    "NumPy's DLPack": np.from_dlpack,
    "PyTorch's DLPack": lambda exporter: pytest.importorskip("torch").from_dlpack(exporter).numpy(),
}
consumers = pytest.mark.parametrize("consume", CONSUMERS.values(), ids=CONSUMERS)


def store_of(device="cpu", **columns):
    return ct.from_arrow(pa.table(columns), device=device).collect()


@consumers
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float32", "float64"])
def test_a_column_is_shared(consume, dtype):
    values = np.array([0, 1, 0, 5], dtype)
    column = store_of(x=values)["x"]
    array = consume(column)
    assert (array.dtype, array.tolist()) == (values.dtype, values.tolist())
    assert np.shares_memory(array, column.values)


@consumers
def test_the_consumer_keeps_the_buffer_alive(consume):
    matrix = store_of(x=np.arange(1000)).to_layout("row")
    buffer, array = weakref.ref(matrix.data), consume(matrix)
    del matrix
    gc.collect()
    assert buffer() is not None
    assert array.sum() == 499_500
    del array
    gc.collect()
    assert buffer() is None


@consumers
def test_matrices(consume):
    store = store_of(a=[1, 2, 3], b=[4, 5, 6])
    for order in ("row", "col"):
        matrix = store.to_layout(order)
        assert consume(matrix).tolist() == [[1, 4], [2, 5], [3, 6]]
        assert np.shares_memory(consume(matrix), matrix.data)
    flat = consume(store.to_layout("col32"))
    assert flat.shape == (96,)
    assert flat[[0, 1, 32, 65]].tolist() == [1, 4, 2, 6]


@consumers
def test_times_are_integers_and_empty_columns_are_empty(consume):
    store = store_of(t=pa.array([1_700_000_000_123], pa.timestamp("ms")), d=pa.array([19_000], pa.date32()))
    assert [consume(store[name]).dtype.str for name in "td"] == ["<i8", "<i4"]
    assert consume(store["t"]).tolist() == [1_700_000_000_123]
    assert consume(store.take([])["t"]).shape == (0,)


@consumers
def test_nulls_and_labels_are_refused(consume):
    store = store_of(x=[1, None, 3], s=["a", "b", "c"])
    assert store["x"].null_count == 1
    with pytest.raises(ct.ColtileError, match=r"\.values and \.valid"):
        consume(store["x"])
    with pytest.raises(ct.ColtileError, match="bin it"):
        consume(store["s"])
    assert consume(store.take([0, 2])["x"]).tolist() == [1, 3]


def test_only_the_interface_of_its_own_device_is_offered(device):
    store = store_of(device, x=[1, 2])
    for exporter in (store["x"], store.to_layout("row")):
        assert hasattr(exporter, "__array_interface__") == (device == "cpu")
        assert hasattr(exporter, "__cuda_array_interface__") == (device != "cpu")
        if device != "cpu":
            with pytest.raises(ct.ColtileError, match="to_device"):
                np.asarray(exporter)


def read_by_xgboost(columns, function="XGDMatrixCreateFromColumnar"):
    """What XGBoost's C API sees, with NaN for a missing value."""
    text = "[" + ",".join(column.interface_json() for column in columns) + "]"
    gc.collect()
    handle, config = ctypes.c_void_p(), b'{"missing": NaN, "nthread": 1}'
    _check_call(getattr(_LIB, function)(text.encode(), config, ctypes.byref(handle)))
    found = xgboost.DMatrix(handle).get_data().tocoo()
    dense = np.full(found.shape, np.nan, np.float32)
    dense[found.row, found.col] = found.data
    return dense


def with_nulls(types, device="cpu"):
    """A store whose rows begin in mid-byte of Arrow's bitmap, and its values as float32."""
    random = np.random.default_rng(0)
    values = random.integers(0, 100, (77, len(types))).astype(np.float32)
    values[random.random(values.shape) < 0.3] = np.nan
    arrays = [pa.array(column, from_pandas=True) for column in values.T]
    columns = {str(type): array.cast(type)[3:] for type, array in zip(types, arrays, strict=True)}
    return store_of(device, **columns), values[3:]


NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)] + ["float32", "float64"]


def test_xgboost_reads_numbers_and_their_nulls():
    store, expected = with_nulls(NUMBERS)
    np.testing.assert_array_equal(read_by_xgboost([store[name] for name in NUMBERS]), expected)


def test_xgboost_reads_booleans_times_and_strided_values():
    store = store_of(
        flag=[True, None, False],
        time=pa.array([1_700_000_000, 5, None], pa.timestamp("s")),
        day=pa.array([None, 19_000, -1], pa.date32()),
        full=[1.5, 2.5, 3.5],
    )
    columns = [store[name] for name in store.schema.names]
    columns.append(replace(columns[-1], values=columns[-1].values[::-1]))
    interfaces = [json.loads(column.interface_json()) for column in columns]
    assert [interface["typestr"] for interface in interfaces] == ["<i1", "<i8", "<i4", "<f8", "<f8"]
    assert "mask" not in interfaces[3]
    assert interfaces[3]["data"][0] == store["full"].values.ctypes.data
    assert columns[0].interface_json() is columns[0].interface_json()
    expected = [[1, 1.7e9, np.nan, 1.5, 3.5], [np.nan, 5, 19_000, 2.5, 2.5], [0, np.nan, -1, 3.5, 1.5]]
    np.testing.assert_array_equal(read_by_xgboost(columns), np.array(expected, np.float32))


@pytest.mark.parametrize(
    ("values", "message"), [(["a"], "bin it"), ([None], "null"), (np.ones(1, "f2"), "float32")]
)
def test_types_that_xgboost_cannot_read(values, message):
    with pytest.raises(ct.ColtileError, match=message):
        store_of(x=values)["x"].interface_json()


@pytest.mark.parametrize("collected", [False, True])
def test_polars_and_duckdb_read_the_stream(collected, device):
    table = pa.table({"x": [3.0, None, 1.0, 3.0], "s": ["a", None, "b", "a"], "n": [1, 2, None, 4]})
    ds = ct.from_arrow(table, device=device, partition_rows=3)
    ds = ds.bin(ds.fit_bins("x"))
    source = ds.collect() if collected else ds
    expected = [(3.0, "a", 1), (None, None, 2), (1.0, "b", None), (3.0, "a", 4)]
    assert polars.DataFrame(source).rows() == expected
    assert duckdb.connect().sql("select * from source").fetchall() == expected
    assert pa.table(source).schema == ds.schema


def test_a_stream_without_rows_has_its_columns():
    ds = ct.from_arrow(pa.table({"x": [1], "s": ["a"]})).filter(ct.col("x") > 1)
    assert polars.DataFrame(ds).schema == {"x": polars.Int64, "s": polars.String}


@pytest.mark.gpu
def test_cupy_shares_device_memory():
    import cupy

    store = store_of("cuda", a=[1, 2, 3], b=[4, 5, 6], gaps=[1, None, 3])
    column, matrix = store["a"], store.select("a", "b").to_layout("col")
    interface = column.__cuda_array_interface__
    assert interface["version"] == 3
    assert interface["stream"] != 0
    assert store.take([])["a"].__cuda_array_interface__["data"][0] == 0
    for consume in (cupy.asarray, cupy.from_dlpack):
        assert consume(column).data.ptr == column.values.data.ptr
        assert consume(matrix).tolist() == [[1, 4], [2, 5], [3, 6]]
        with pytest.raises(ct.ColtileError, match=r"\.valid"):
            consume(store["gaps"])


@pytest.mark.gpu
def test_xgboost_reads_device_columns():
    store, expected = with_nulls(NUMBERS, "cuda")
    found = read_by_xgboost([store[name] for name in NUMBERS], "XGDMatrixCreateFromCudaColumnar")
    np.testing.assert_array_equal(found, expected)
