"""Every backend's kernels against plain NumPy and literal values, through the protocol alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from coltile.binning.histograms.counting import count_codes
from coltile.binning.search import BinJob, Search, bin_columns
from coltile.columns.layout import pack, relayout
from coltile.columns.subrow import gather_arrays
from coltile.expr.rolling import reduce_windows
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
    put,
    random_bits,
    reference_codes,
    reference_layout,
    run_bin,
)


@pytest.fixture
def backend(any_backend):
    return any_backend


@pytest.fixture
def rng():
    return np.random.default_rng(0)


# Binning


@pytest.mark.parametrize("dtype", FLOATS)
def test_bin_literal_floats(backend, dtype):
    values = np.array([-np.inf, -1.5, -1, -0.0, 0, 2, 2.5, np.inf, np.nan, -np.nan], dtype)
    for zero in 0.0, -0.0:
        edges = np.array([-1, zero, 2.5], dtype)
        assert run_bin(backend, values, edges).tolist() == [1, 1, 2, 3, 3, 3, 4, 4, 0, 0]
        assert run_bin(backend, values, edges, zero_as_missing=True).tolist() == [
            1,
            1,
            2,
            0,
            0,
            3,
            4,
            4,
            0,
            0,
        ]


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_bin_tells_apart_integers_that_float64_cannot(backend, dtype):
    values = 2**62 + np.arange(4, dtype=dtype)
    assert run_bin(backend, values, values[[1, 3]]).tolist() == [1, 2, 2, 3]


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_bin_extreme_values_and_edges(backend, dtype):
    special = extremes(dtype)
    values = np.concatenate([around(special), np.full(3, np.nan if dtype in FLOATS else 0, dtype)])
    for edges in special, special[:0], special[:1], special[-1:], special[1:-1], np.repeat(special, 3):
        check_bin(backend, values, edges)
        check_bin(backend, values, edges, zero_as_missing=True)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
@pytest.mark.parametrize("code_dtype", UNSIGNED[:3])
def test_bin_any_bits_with_nulls(backend, rng, dtype, code_dtype):
    values = random_bits(rng, 1501, dtype)
    with np.errstate(invalid="ignore"):
        edges = np.sort(values[values == values][:254])
    values[rng.random(len(values)) < 0.1] = 0
    valid = rng.random(len(values)) < 0.8
    check_bin(backend, values, edges, code_dtype=code_dtype)
    check_bin(backend, values, edges, code_dtype=code_dtype, valid=valid, zero_as_missing=True)


DISTRIBUTIONS = {
    "normal": lambda rng, n: 1000 * rng.normal(size=n),
    "log-normal": lambda rng, n: rng.lognormal(0, 4, n),
    "latitude": lambda rng, n: rng.normal(40.7, 0.01, n),
    "small integers": lambda rng, n: rng.integers(0, 12, n),
    "outliers": lambda rng, n: rng.normal(500, 90, n) * rng.choice([1, 1e5, -1e5], n, p=[0.96, 0.02, 0.02]),
    "ties": lambda rng, n: np.where(rng.random(n) < 0.7, 0, 100 * rng.normal(size=n)),
    "clusters": lambda rng, n: rng.choice([-1e6, 3, 1e3, 1e9], n) + 50 * rng.random(n),
}


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize("shape", DISTRIBUTIONS)
def test_bin_quantile_edges(backend, rng, dtype, shape):
    values = DISTRIBUTIONS[shape](rng, 2551).astype(dtype)
    edges = np.sort(values)[10:-10:10]
    check_bin(backend, np.concatenate([values, around(edges), extremes(dtype)]), edges)
    check_bin(backend, values, np.unique(edges))


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint16", "int64"])
@pytest.mark.parametrize("count", [1, 2, 3, 15, 16, 31, 32, 127, 128, 254, 255, 256, 1023, 65_534, 70_001])
def test_bin_any_number_of_edges(backend, rng, dtype, count):
    edges = np.sort(rng.uniform(0, 65_000, count).astype(dtype))
    probes = np.concatenate([edges[:40], edges[-40:], rng.choice(edges, 300)])
    check_bin(backend, np.concatenate([around(probes), extremes(dtype)]), edges)


@pytest.mark.parametrize("length", [0, 1, 15, 17, 63, 64, 65, 1025, 9001])
def test_bin_mixed_jobs_in_one_call(backend, rng, length):
    jobs, checks = [], []
    for index, dtype in enumerate(INTEGERS + FLOATS):
        values = rng.integers(0, 100, length).astype(dtype)
        edges = np.sort(rng.integers(0, 100, 7 * index)).astype(dtype)
        valid = rng.random(length) < 0.5 if index % 2 else None
        out = Output(backend, length, UNSIGNED[index % 3])
        search = Search(edges)
        mask = None if valid is None else put(backend, valid)
        jobs.append(BinJob(put(backend, values), mask, search, index > 4, out.array))
        checks.append((out, reference_codes(values, edges, valid=valid, zero_as_missing=index > 4)))
    bin_columns(backend, jobs)
    for out, expected in checks:
        np.testing.assert_array_equal(out.read(), expected)


def test_threads_share_a_search(backend, rng):
    edges = np.sort(rng.normal(size=254))
    search = Search(edges)

    def work(values):
        with backend.activate():
            out = Output(backend, len(values), "uint8")
            bin_columns(backend, [BinJob(put(backend, values), None, search, False, out.array)])
            np.testing.assert_array_equal(out.read(), reference_codes(values, edges))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, rng.normal(size=(8, 3001))))


def test_no_columns(backend):
    bin_columns(backend, [])
    gather_arrays(backend, [], put(backend, np.arange(3)), [])
    count_codes(backend, [], [], [], backend.upload(np.zeros((0, 1))))
    for order in ORDERS:
        pack(backend, [], Layout(order, 5, 0), Output(backend, 0, "uint8").array)


# Moving and selecting


def test_many_arrays_travel_together(backend, rng):
    arrays = [random_bits(rng, length, dtype) for dtype in UNSIGNED for length in (0, 1, 17, 70_001)]
    arrays += [rng.random(33) < 0.5, rng.random(5).astype(np.float16)]
    for there, back in zip(arrays, backend.download_all(backend.upload_all(arrays)), strict=True):
        np.testing.assert_array_equal(back, there, strict=True)
    assert backend.download_all(backend.upload_all([])) == []


def test_concatenate(backend, rng):
    runs = [[random_bits(rng, length, dtype) for length in (3, 0, 70_001, 16)] for dtype in UNSIGNED]
    runs.append([np.zeros(0, np.float32)])
    joined = backend.concatenate([[put(backend, array) for array in run] for run in runs])
    for run, array in zip(runs, joined, strict=True):
        np.testing.assert_array_equal(backend.download(array), np.concatenate(run), strict=True)


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 1])
@pytest.mark.parametrize("length", [0, 1, 1000, 40_001])
def test_select(backend, rng, length, share):
    mask = rng.random(length) < share
    rows = backend.download(backend.select(put(backend, mask)))
    assert (rows.dtype, rows.tolist()) == (np.int64, [row for row in range(length) if mask[row]])


# Gather

SELECTIONS = {
    "none": lambda rng, n: np.zeros(0, np.int64),
    "last": lambda rng, n: np.array([n - 1]),
    "all": lambda rng, n: np.arange(n),
    "reversed": lambda rng, n: np.arange(n)[::-1],
    "run": lambda rng, n: np.arange(n // 3, n // 2),
    "random": lambda rng, n: rng.integers(0, n, 2 * n + 1),
    "sorted repeats": lambda rng, n: np.sort(rng.integers(0, n, n)),
    "sorted 2%": lambda rng, n: np.flatnonzero(rng.random(n) < 0.02),
    "sorted 50%": lambda rng, n: np.flatnonzero(rng.random(n) < 0.5),
    "sorted 95%": lambda rng, n: np.flatnonzero(rng.random(n) < 0.95),
    "sorted with a gap": lambda rng, n: np.r_[: n // 4, n - n // 4 : n],
    "sorted but one": lambda rng, n: np.r_[: n // 2, 0, n // 2 : n],
}


@pytest.mark.parametrize("length", [1, 65, 3001])
@pytest.mark.parametrize("selection", SELECTIONS)
def test_gather(backend, rng, length, selection):
    dtypes = [*INTEGERS, "float16", *FLOATS, "bool", *["uint8"] * 4]
    sources = [rng.random(length) < 0.5 if d == "bool" else random_bits(rng, length, d) for d in dtypes]
    rows = SELECTIONS[selection](rng, length)
    outs = [Output(backend, len(rows), dtype) for dtype in dtypes]
    gather_arrays(
        backend, [put(backend, source) for source in sources], put(backend, rows), [o.array for o in outs]
    )
    for source, out in zip(sources, outs, strict=True):
        assert out.read().tobytes() == source[rows].tobytes()


def test_gather_literal(backend):
    out = Output(backend, 4, "int16")
    source = put(backend, np.array([10, -11, 12, 13], np.int16))
    gather_arrays(backend, [source], put(backend, np.array([3, 1, 1, 0])), [out.array])
    assert out.read().tolist() == [13, -11, -11, 10]


# Layouts


def run_pack(backend, matrix, order):
    layout = Layout(order, *matrix.shape)
    out = Output(backend, layout.size, matrix.dtype)
    pack(backend, [put(backend, column) for column in matrix.T], layout, out.array)
    return out.read()


@pytest.mark.parametrize(
    ("order", "places"),
    [
        ("row", [4, 6, 12, 23]),
        ("col", [16, 1, 2, 23]),
        ("col32", [4, 32, 64, 101]),
        ("col4_4r2_8c_cann", [8, 4, 64, 77]),
        ("col4_4r2_8c_cublas", [16, 128, 4, 149]),
        ("col32_2r_4r4", [4, 32, 256, 293]),
    ],
)
def test_pack_literal_cells(backend, order, places):
    matrix = np.zeros((4, 6), np.uint8)
    matrix[[0, 1, 2, 3], [4, 0, 0, 5]] = [1, 2, 3, 4]
    data = run_pack(backend, matrix, order)
    assert data[places].tolist() == [1, 2, 3, 4]
    assert np.count_nonzero(data) == 4


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dtype", [*UNSIGNED, "int8", "float32"])
def test_pack(backend, rng, order, dtype):
    for shape in (0, 3), (1, 1), (7, 33), (64, 32), (41, 70), (531, 5), (300, 37):
        matrix = random_bits(rng, shape[0] * shape[1], dtype).reshape(shape)
        assert run_pack(backend, matrix, order).tobytes() == reference_layout(matrix, order).tobytes(), shape


@pytest.mark.parametrize("source", ORDERS)
@pytest.mark.parametrize("target", ORDERS)
@pytest.mark.parametrize("dtype", UNSIGNED)
def test_relayout(backend, rng, source, target, dtype):
    for shape in (0, 3), (3, 0), (1, 1), (64, 32), (75, 3), (137, 67):
        matrix = random_bits(rng, shape[0] * shape[1], dtype).reshape(shape)
        expected = reference_layout(matrix, target)
        out = Output(backend, len(expected), dtype)
        data = put(backend, reference_layout(matrix, source))
        relayout(backend, data, Layout(source, *shape), Layout(target, *shape), out.array)
        np.testing.assert_array_equal(out.read(), expected, str(shape))


# Histograms


def run_histogram(backend, columns, spans, weights, start):
    cells = backend.upload(start.copy())
    count_codes(backend, [put(backend, c) for c in columns], spans, [put(backend, w) for w in weights], cells)
    return backend.download(cells)


def test_histogram_literal(backend):
    codes, weight = np.array([2, 0, 2, 2], np.uint8), np.array([0.5, -1, 2, 4])
    cells = run_histogram(backend, [codes], [range(1, 4)], [weight], np.ones((5, 2)))
    assert cells.tolist() == [[1, 1], [2, 0], [1, 1], [4, 7.5], [1, 1]]


@pytest.mark.parametrize("length", [0, 1, 37, 5003])
@pytest.mark.parametrize("num_weights", [0, 1, 2, 3, 4, 9])
def test_histogram(backend, rng, length, num_weights):
    shapes = [("uint8", 256), ("uint16", 3), ("uint8", 1), ("uint32", 70_000), ("uint16", 900), ("uint32", 9)]
    shapes += [("uint8", size) for size in (2, 17, 255, 256, 100)]
    columns = [rng.integers(0, size, length).astype(dtype) for dtype, size in shapes]
    columns[-1][rng.random(length) < 0.9] = 5
    spans, stop = [], 0
    for _, size in shapes[::-1]:
        spans.insert(0, range(stop + 1, stop := stop + 1 + size))
    # Quarters add exactly, in any order.
    weights = list(rng.integers(-1000, 1000, (num_weights, length)) / 4)
    start = rng.integers(0, 5, (stop + 1, 1 + num_weights)).astype(np.float64)
    expected = start.copy()
    for codes, span in zip(columns, spans, strict=True):
        np.add.at(expected, span.start + codes.astype(np.int64), np.column_stack([np.ones(length), *weights]))
    np.testing.assert_array_equal(run_histogram(backend, columns, spans, weights, start), expected)


def test_histogram_keeps_infinite_and_nan_weights_in_their_cells(backend):
    codes, weight = np.arange(4, dtype=np.uint8), np.array([np.inf, np.nan, 1, -np.inf])
    cells = run_histogram(backend, [codes], [range(4)], [weight], np.zeros((4, 2)))
    np.testing.assert_array_equal(cells, np.column_stack([np.ones(4), weight]))


@pytest.mark.parametrize("dtype", UNSIGNED[:3])
@pytest.mark.parametrize("repeats", [1, 1000])
@pytest.mark.parametrize("num_weights", [0, 2])
def test_histogram_keeps_a_stray_code_inside_its_span(backend, dtype, repeats, num_weights):
    codes = np.tile(np.array([0, 3, 4, 200, np.iinfo(dtype).max], dtype), repeats)
    weights = [np.ones(len(codes))] * num_weights
    start = np.zeros((300, 1 + num_weights))
    cells = run_histogram(backend, [codes, codes], [range(2, 5), range(9, 9)], weights, start)
    assert cells[2, 0] >= repeats
    assert not cells[:2].any()
    assert not cells[5:].any()


# Rolling windows


def run_rolling(backend, values, window, dilation, reduction):
    out = Output(backend, len(values), "float64")
    reduce_windows(backend, put(backend, np.asarray(values, np.float64)), window, dilation, reduction, out.array)
    return out.read()


def test_rolling_literal(backend):
    values = [3, 1, 4, 1, 5, 9]
    assert run_rolling(backend, values, 3, 1, "sum").tolist() == [3, 4, 8, 6, 10, 15]
    assert run_rolling(backend, values, 2, 2, "max").tolist() == [3, 1, 4, 1, 5, 9]
    assert run_rolling(backend, values, 2, 2, "min").tolist() == [3, 1, 3, 1, 4, 1]


@pytest.mark.parametrize("reduction", ["sum", "min", "max"])
@pytest.mark.parametrize("dilation", [1, 2, 7, 2000])
@pytest.mark.parametrize("window", [1, 2, 5, 64, 300, 10**12])
def test_rolling(backend, rng, reduction, dilation, window):
    for length in 0, 1, 1031:
        values = rng.integers(-1000, 1000, length) / 4
        values[rng.random(length) < 0.003] = np.inf
        values[rng.random(length) < 0.003] = -np.inf
        with np.errstate(invalid="ignore"):
            expected = [getattr(np, reduction)(values[i::-dilation][:window]) for i in range(length)]
        np.testing.assert_array_equal(run_rolling(backend, values, window, dilation, reduction), expected)


def test_rolling_sum_forgets_a_huge_value(backend):
    values = np.ones(40)
    values[[5, 20]] = 1e300, np.inf
    sums = run_rolling(backend, values, 3, 1, "sum")
    assert sums[8:20].tolist() == [3] * 12
    assert sums[23:].tolist() == [3] * 17
