"""Matrices in the six orders."""

import pickle

import dask
import numpy as np
import pyarrow as pa
import pytest

import coltile as ct
from coltile.errors import ArgumentError, ColumnTypeError
from tests.support import reference
from tests.support.reference import ORDERS


def dataset(matrix, **options):
    return ct.from_arrow(pa.table({f"c{n}": column for n, column in enumerate(matrix.T)}), **options)


def host(matrix):
    return matrix.backend.download(matrix.data)


def assert_holds(found, matrix, order):
    flat, ld = reference.laid_out(matrix, order)
    assert (found.shape, found.order, found.ld) == (matrix.shape, order, ld)
    np.testing.assert_array_equal(host(found), flat, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "int64"])
@pytest.mark.parametrize("shape", [(0, 2), (1, 1), (32, 32), (77, 35)])
def test_every_order_and_every_conversion(device, dtype, shape):
    matrix = np.random.default_rng(0).integers(1, 2**62, shape).astype(dtype)
    store = dataset(matrix, device=device).collect()
    for order in ORDERS:
        laid = store.to_layout(order)
        assert_holds(laid, matrix, order)
        for target in ORDERS:
            assert_holds(laid.to_layout(target), matrix, target)
    assert_holds(pickle.loads(pickle.dumps(laid)), matrix, order)


@pytest.mark.parametrize(
    ("order", "offsets"),
    [
        ("row", [4, 40, 80, 125, 393]),
        ("col", [40, 1, 2, 53, 339]),
        ("col32", [4, 32, 64, 101, 609]),
        ("col4_4r2_8c_cann", [8, 4, 64, 77, 773]),
        ("col4_4r2_8c_cublas", [16, 128, 4, 149, 897]),
        ("col32_2r_4r4", [4, 32, 256, 293, 1121]),
    ],
)
def test_known_cells(device, order, offsets):
    matrix = np.zeros((10, 40), np.int8)
    matrix[[0, 1, 2, 3, 9], [4, 0, 0, 5, 33]] = [1, 2, 3, 4, 5]
    data = host(dataset(matrix, device=device).collect().to_layout(order))
    assert data[offsets].tolist() == [1, 2, 3, 4, 5]
    assert np.count_nonzero(data) == 5


def test_a_dataset_gives_a_matrix_for_each_partition(device):
    matrix = np.arange(300, dtype=np.uint16).reshape(100, 3)
    found = dask.compute(*dataset(matrix, device=device, partition_rows=40).to_layout("col32_2r_4r4"))
    assert len(found) == 3
    for each, rows in zip(found, np.split(matrix, np.cumsum([each.shape[0] for each in found[:-1]])), strict=True):
        assert_holds(each, rows, "col32_2r_4r4")


def test_int8_shifts_codes_and_leaves_the_padding_zero(device):
    ds = dataset(np.append(np.arange(255.0), np.nan)[:, None], device=device)
    found = ds.bin(ds.fit_bins()).collect().to_layout("col32", dtype="int8")
    assert_holds(found, np.array([*range(-127, 128), -128], np.int8)[:, None], "col32")


def test_mixed_columns_widen_and_nulls_become_nan(device):
    table = pa.table({"a": pa.array([1, None], "int16"), "b": np.array([0.5, 2], "float16"), "c": [True, False]})
    store = ct.from_arrow(table, device=device).collect()
    assert_holds(store.to_layout("row"), np.array([[1, 0.5, 1], [np.nan, 2, 0]], np.float32), "row")
    with pytest.raises(ColumnTypeError, match="'a' has nulls"):
        store.select("a").to_layout("row")


@pytest.mark.parametrize(
    ("type", "dtype"),
    [
        ("uint8", "int8"),
        ("uint16", "uint8"),
        ("int8", "uint64"),
        ("int32", "float32"),
        ("int64", "float64"),
        ("float64", "float32"),
        ("float32", "int64"),
        ("string", None),
    ],
)
def test_a_cast_that_could_lose_a_value_is_refused_at_plan_time(type, dtype):
    with pytest.raises(ColumnTypeError, match="column 'x'"):
        ct.from_arrow(pa.table({"x": pa.array([1]).cast(type)})).to_layout("row", dtype=dtype)


@pytest.mark.parametrize(
    ("order", "message"), [("col4_4r2_8c", "col4_4r2_8c_cann.*col4_4r2_8c_cublas"), ("C", "row, col, col32")]
)
def test_an_unclear_order_is_refused(order, message):
    ds = dataset(np.ones((1, 1)))
    for owner in (ds, ds.collect(), ds.collect().to_layout("row")):
        with pytest.raises(ArgumentError, match=message):
            owner.to_layout(order)


@pytest.mark.slow
def test_offsets_past_2_to_the_31():
    rows, columns = 2_200_000, 1_000
    plain, marked = np.zeros(rows, np.uint8), np.zeros(rows, np.uint8)
    plain[-1], marked[[0, -2, -1]] = 1, [2, 3, 4]
    table = pa.table({f"c{n}": pa.array(marked if n == columns - 1 else plain) for n in range(columns)})
    store = ct.from_arrow(table, device="cpu").collect()
    assert [column.to_pylist() for column in store.take([-1, -2]).to_arrow().columns[-2:]] == [[1, 0], [4, 3]]
    for order in ORDERS:
        data = store.to_layout(order).data
        cells = [(rows - 1, columns - 2), (0, columns - 1), (rows - 2, columns - 1), (rows - 1, columns - 1)]
        assert [data[reference.offset(*cell, (rows, columns), order)] for cell in cells] == [1, 2, 3, 4]
        assert np.count_nonzero(data) == columns + 2
        del data
