"""What only the CPU backend has: code for any processor, a path for each kind of data, and raw pointers."""

import ctypes
import mmap
import os

import numpy as np
import psutil
import pytest

from coltile.binning.histograms.counting import count_codes
from coltile.binning.search import BinJob, Search, bin_columns
from coltile.binning.search import kernels as binning
from coltile.columns.layout import pack, relayout
from coltile.columns.subrow import gather_arrays
from coltile.devices import backend_for
from coltile.expr.rolling import reduce_windows
from coltile.models.forest import apply
from coltile.types.layouts import Layout
from tests.support.kernels import (
    FLOATS,
    INTEGERS,
    ORDERS,
    UNSIGNED,
    Output,
    around,
    check_bin,
    extremes,
    python,
    random_bits,
    reference_codes,
    reference_layout,
)

pytestmark = pytest.mark.filterwarnings("error::coltile.errors.ColtileWarning")
needs_mmap = pytest.mark.skipif(os.name != "posix", reason="uses POSIX memory maps")


@pytest.fixture
def cpu(form):
    return backend_for("cpu")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


# Instruction sets


@pytest.mark.slow
def test_kernels_without_the_instructions_of_this_processor():
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    chosen = ["-k", "not (plain or shim or gpu)", "-m", "not slow", "tests/devices/test_cpu_paths.py"]
    python("-m", "pytest", "-qx", "-p", "no:cacheprovider", *chosen, **target)


# Kinds of data


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_bin_blocks_that_lie_mostly_in_one_bin(cpu, rng, dtype):
    pool = np.concatenate([random_bits(rng, 5000, dtype), np.repeat(extremes(dtype), 50)])
    with np.errstate(invalid="ignore"):
        edges = np.sort(pool[pool == pool][:200])
    valid = rng.random(len(pool)) < 0.9
    for common in [*extremes(dtype), edges[100], *([np.nan, -np.nan] if dtype in FLOATS else [])]:
        for share in 0.7, 0.8, 0.97, 1:
            values = rng.permutation(pool)
            values[rng.random(len(pool)) < share] = common
            check_bin(cpu, values, edges)
            check_bin(cpu, values, edges, valid=valid, zero_as_missing=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize("num_edges", [40, 1000])
def test_bin_sorted_values_with_strays(cpu, rng, dtype, num_edges):
    # The wide middle bin holds both signs.
    edges = np.sort(rng.choice([-1, 1], num_edges) * rng.lognormal(11, 1, num_edges)).astype(dtype)
    values = np.arange(-100_000, 100_000).astype(dtype)
    strays = rng.random(len(values)) < 0.02
    values[strays] = random_bits(rng, strays.sum(), dtype)
    check_bin(cpu, values, edges)
    check_bin(cpu, values[::-1], edges)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint8"])
def test_bin_by_a_guide_however_the_edges_crowd(cpu, rng, dtype):
    special, comparisons = extremes(dtype), set()
    missing = np.array([np.nan, -np.nan] if dtype in FLOATS else [], dtype)
    for count in 0, 1, 2, 3, 4, 7, 30, 254:
        for ties in 1, 2, 6, 12, 24, 48, 100, 300:
            for pool in special, np.arange(1, 256).astype(dtype), random_bits(rng, 300, dtype):
                with np.errstate(invalid="ignore"):
                    edges = np.sort(np.resize(np.repeat(rng.permutation(pool[pool == pool]), ties), count))
                check_bin(cpu, np.concatenate([around(edges), special, missing]), edges)
                comparisons.add(binning._indexed(edges).fields[-1])
    assert comparisons == set(range(9))


def check_gather(cpu, sources, rows):
    outs = [Output(cpu, len(rows), source.dtype) for source in sources]
    gather_arrays(cpu, sources, rows, [out.array for out in outs])
    for source, out in zip(sources, outs, strict=True):
        np.testing.assert_array_equal(out.read(), source[rows])


def test_gather_scattered_rows(cpu, rng):
    source_rows, count = 50_001, 40_001
    sources = [random_bits(rng, source_rows, dtype) for dtype in ["uint8"] * 9 + ["uint16"] * 4 + ["int64"]]
    check_gather(cpu, sources, np.r_[source_rows - 1, 0, rng.integers(0, source_rows, count)])


@pytest.mark.parametrize("share", [0.04, 0.3, 1])
def test_gather_rows_that_only_seem_to_increase(cpu, rng, share):
    sources = [random_bits(rng, 100_000, dtype) for dtype in ["uint8"] * 4 + UNSIGNED]
    rows = np.flatnonzero(rng.random(90_000) < share) + 5000
    check_gather(cpu, sources, rows)
    for place in 1, len(rows) // 2 + 1, len(rows) - 70, len(rows) - 2:
        for row in 0, rows[place - 1], rows[-1], 99_999:
            spoiled = rows.copy()
            spoiled[place] = row
            check_gather(cpu, sources, spoiled)


@pytest.mark.parametrize("order", ORDERS)
def test_layouts_of_many_blocks(cpu, rng, order):
    for shape in (2051, 3), (1301, 65):
        matrix = random_bits(rng, shape[0] * shape[1], "uint8").reshape(shape)
        layout, rows = Layout(order, *shape), Layout("row", *shape)
        packed, back = Output(cpu, layout.size, "uint8"), Output(cpu, rows.size, "uint8")
        pack(cpu, list(matrix.T.copy()), layout, packed.array)
        np.testing.assert_array_equal(packed.read(), reference_layout(matrix, order))
        relayout(cpu, packed.array, layout, rows, back.array)
        np.testing.assert_array_equal(back.read(), matrix.ravel())


@pytest.mark.parametrize(("dtype", "size"), [("uint8", 256), ("uint8", 300), ("uint16", 1024), ("uint32", 1025)])
def test_histogram_of_many_blocks(cpu, rng, dtype, size):
    columns = list(rng.integers(0, size + 9, (5, 70_003)).astype(dtype))
    weights = list(rng.integers(-99, 99, (5, 70_003)) / 4)
    cells = np.zeros((5, size, 6))
    count_codes(cpu, columns, [range(i * size, (i + 1) * size) for i in range(5)], weights, cells.reshape(-1, 6))
    for codes, found in zip(columns, cells, strict=True):
        expected = [np.bincount(codes, weight, size)[:size] for weight in [None, *weights]]
        np.testing.assert_array_equal(found.T, expected)


# Raw pointers


def fenced(array):
    """A copy that ends where a page that may not be touched begins: overrunning it is a crash."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype)
    copy[:] = array
    return copy


@needs_mmap
@pytest.mark.parametrize("dtype", UNSIGNED)
@pytest.mark.parametrize("length", [1, 7, 64, 129, 1100])
def test_bin_gather_and_the_rest_stay_inside_their_arrays(cpu, rng, dtype, length):
    values, codes = fenced(random_bits(rng, length, dtype)), fenced(np.zeros(length, np.uint8))
    edges = np.sort(values[:200])
    bin_columns(cpu, [BinJob(values, fenced(np.ones(length, bool)), Search(edges), False, codes)])
    np.testing.assert_array_equal(codes, reference_codes(values, edges))

    for rows in np.arange(length), np.arange(length)[::-2][::-1], rng.permutation(length):
        out = fenced(np.zeros(len(rows), dtype))
        gather_arrays(cpu, [values] * 5, fenced(rows), [out] * 5)
        np.testing.assert_array_equal(out, values[rows])

    for order in ORDERS:
        layout = Layout(order, length, 3)
        data, back = fenced(np.zeros(layout.size, dtype)), fenced(np.zeros(3 * length, dtype))
        pack(cpu, [values] * 3, layout, data)
        relayout(cpu, data, layout, Layout("col", length, 3), back)
        np.testing.assert_array_equal(back, np.tile(values, 3))

    ones, cells, sums = (fenced(np.ones(size)) for size in (length, 3, length))
    count_codes(cpu, [fenced(np.zeros(length, np.uint8))], [range(1)], [ones, ones], cells.reshape(1, 3))
    assert cells.tolist() == [1 + length] * 3
    reduce_windows(cpu, ones, 5, 3, "max", sums)
    assert (sums == 1).all()


def test_a_strided_array_is_refused(cpu):
    with pytest.raises(ValueError, match="contiguous"):
        apply(cpu, "exp", np.arange(10.0)[::2])


def untouched_zeros(length, dtype):
    """Zeros that take no memory until they are written."""
    size = length * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype)


@needs_mmap
@pytest.mark.slow
@pytest.mark.parametrize("length", [2**32, 2**32 + 5000])
def test_gather_past_32_bits(cpu, rng, length):
    source = untouched_zeros(length, "uint8")
    rows = np.flatnonzero(rng.random(9000) < 0.5) + (length - 9000)
    source[rows] = random_bits(rng, len(rows), "uint8")
    for chosen in rows, np.repeat(rows, 3), rng.permutation(rows):
        check_gather(cpu, [source] * 5, chosen)
    check_gather(cpu, [source.view(np.uint64)] * 5, np.unique(rows // 8))


@needs_mmap
@pytest.mark.slow
def test_bin_past_32_bits(cpu):
    values = untouched_zeros(2**29 + 100, "float64")
    values[-1] = 2.0
    codes = np.empty(len(values), np.uint8)
    bin_columns(cpu, [BinJob(values, None, Search(np.array([1.0])), False, codes)])
    assert (codes[-1], codes[:-1].min(), codes[:-1].max()) == (2, 1, 1)


@needs_mmap
@pytest.mark.slow
# The plain form takes slices of the column, and so has no index that could overflow.
@pytest.mark.parametrize("form", ["compiled"], indirect=True)
def test_histogram_past_32_bits(cpu):
    items, cells = untouched_zeros(2**32 + 800, "uint8"), np.zeros((256, 1))
    items[-1] = 0x40
    count_codes(cpu, [items], [range(256)], [], cells)
    assert cells[[0, 0x40], 0].tolist() == [len(items) - 1, 1]


@pytest.mark.slow
def test_pack_past_31_bits(cpu):
    if psutil.virtual_memory().available < 3 * 2**30:
        pytest.skip("needs 3 GiB of free memory")
    rows = 2**25 + 8
    column = np.zeros(rows, np.uint8)
    column[-1] = 7
    layout = Layout("col4_4r2_8c_cann", rows, 33)
    out = np.empty(layout.size, np.uint8)
    pack(cpu, [column] * 33, layout, out)
    assert out[64 * rows - 256 + 196] == 7
    assert np.count_nonzero(out) == 33
