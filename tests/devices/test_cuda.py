"""What is particular to the CUDA backend: compiling, launching, staging, and opening a card."""

import ctypes
import math
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import coltile
from coltile import devices
from coltile.binning import search as searching
from coltile.binning.histograms.counting import GPU_CHUNK_ROWS, count_codes
from coltile.binning.search import BinJob, Search, bin_columns
from coltile.columns.encoding import Form
from coltile.columns.encoding import cuda as encoding
from coltile.columns.layout import pack, relayout
from coltile.columns.subrow import gather_arrays
from coltile.devices import backend_for
from coltile.devices.cuda import BLOCK_THREADS, Kernel, _probe, open_gpu
from coltile.devices.cuda.memory import STAGING_BYTES, StagingBuffer, StagingRing
from coltile.errors import DeviceError
from coltile.expr.rolling import reduce_windows
from coltile.types.layouts import ORDERS, Layout
from tests.support import shim

# Compiling


def kernels_in(value):
    if isinstance(value, Kernel):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from kernels_in(item)


def package_kernels():
    """Those at the top level of any module, alone or in containers."""
    package = Path(coltile.__file__).parent
    paths = [path for path in package.rglob("*.py") if re.search(r"\bKernel\b", path.read_text())]
    names = [".".join(path.relative_to(package.parent).with_suffix("").parts) for path in paths]
    found = {kernel for name in names for kernel in kernels_in(vars(import_module(name.removesuffix(".__init__"))))}
    return sorted(found, key=repr)


KERNELS = package_kernels()
WIDE_KERNELS = ("bin_columns", "lay_out", "copy_arrays", "widen_columns", "encode_columns")


def compile_to_ptx(kernel, architecture):
    return _compiled(kernel.source(), kernel.file, architecture)


@cache
def _compiled(source, file, architecture):
    """The kernels of one file share their source, unless their macros differ."""
    if not os.environ.get("CI"):
        pytest.importorskip("cuda.bindings.nvrtc")
    from cuda.bindings import nvrtc

    def text(get_size, get):
        buffer = bytearray(get_size(program)[1])
        get(program, buffer)
        return buffer.decode().rstrip("\0")

    # The options that CuPy adds. A real architecture runs the assembler as well.
    options = [f"-arch={architecture}".encode(), b"-std=c++17", b"-ftz=true"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), file.encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        assert (status, text(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)) == (0, "")
        return text(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def name_of(kernel):
    return "-".join([kernel.name, *(v.strip("'") for _, v in kernel.macros if isinstance(v, str) and len(v) < 10)])


def test_every_source_has_a_kernel():
    sources = {str(file.relative_to(files("coltile"))) for file in files("coltile").rglob("*.cu")}
    assert sources == {"devices/cuda/common.cu", *(kernel.file for kernel in KERNELS)}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_nvrtc_compiles(kernel, architecture):
    ptx = compile_to_ptx(kernel, architecture)
    assert f".entry {kernel.name}(" in ptx
    assert ".ftz" not in ptx, "an instruction flushes subnormal floats"
    assert ".local" not in ptx, "an array has left the registers"


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [each for each in KERNELS if each.name in WIDE_KERNELS], ids=name_of)
def test_wide_accesses_survive_the_compiler(kernel):
    ptx = compile_to_ptx(kernel, "sm_90")
    assert re.search(r"ld\.global\S*\.v[24]\.[ub]32", ptx)
    assert re.search(r"st\.global\S*\.v4\.[ub]32", ptx)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_no_kernel_spins_on_shared_memory(kernel):
    # Each of these becomes a loop of compare and swap.
    assert not re.search(r"(atom|red)\S*\.shared\S*\.add\S*\.(f32|[fu]64)", compile_to_ptx(kernel, "sm_90"))


# Launching


@pytest.fixture(params=["small blocks", "real blocks", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request):
    if request.param != "gpu":
        shim.require_compiler()
    opened = {
        "small blocks": shim.ShimBackend,
        "real blocks": lambda: shim.ShimBackend(block_threads=BLOCK_THREADS, max_blocks=2**31 - 1),
        "gpu": lambda: open_gpu(0),
    }[request.param]()
    with opened.activate(), mock.patch.object(opened, "launch", wraps=opened.launch):
        yield opened


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def dirty(cuda, length, dtype):
    return cuda.upload(np.full(length, 77, dtype))


def test_bin_launches_once_for_each_value_type(cuda, rng):
    rows = searching.CHUNK_ROWS + 13
    jobs, expected = [], []
    for dtype in ("f4", "f8", "i2"):
        # The largest tree goes on from shared to global memory.
        for count, code_dtype in ((0, "u1"), (254, "u1"), (256, "u2"), (70_000, "u4")):
            values, edges = (rng.normal(0, 5000, size).astype(dtype) for size in (rows, count))
            edges.sort()
            valid = rng.random(rows) < 0.9
            search, out = Search(edges), dirty(cuda, rows, code_dtype)
            jobs.append(BinJob(cuda.upload(values), cuda.upload(valid), search, False, out))
            expected.append(valid * (1 + np.searchsorted(edges, values, side="right")))
    bin_columns(cuda, jobs)
    assert cuda.launch.call_count == 3
    np.testing.assert_array_equal([cuda.download(job.out) for job in jobs], expected)


def test_gather_launches_once(cuda, rng):
    sources = [rng.integers(0, 2**63, 3000).astype(f"u{2 ** (c % 4)}") for c in range(70)]
    rows = rng.integers(0, 3000, 4101)
    outs = [dirty(cuda, len(rows), source.dtype) for source in sources]
    gather_arrays(cuda, [cuda.upload(source) for source in sources], cuda.upload(rows), outs)
    assert cuda.launch.call_count == 1
    for source, out in zip(sources, outs, strict=True):
        np.testing.assert_array_equal(cuda.download(out), source[rows])


def test_gather_reaches_past_four_billion_rows(cuda):
    # On the host, pages that are never touched take no memory.
    source, out = cuda.xp.zeros(2**32 + 9, np.uint8), dirty(cuda, 3, np.uint8)
    source[2**32 + 8], source[2**31], source[8] = 1, 2, 3
    gather_arrays(cuda, [source], cuda.upload(np.array([2**32 + 8, 2**31, 8])), [out])
    assert cuda.download(out).tolist() == [1, 2, 3]


def laid_out(matrix, order, padding=0):
    if order in ("row", "col"):
        return matrix.ravel("C" if order == "row" else "F")
    layout = Layout(order, *matrix.shape)
    r, c = np.indices(matrix.shape)
    k = c % 32
    inside = {
        "col32": 32 * r + k,
        "col4_4r2_8c_cann": 256 * (r // 8) + 64 * (r % 8 // 2) + 8 * (k // 4) + 4 * (r % 2) + k % 4,
        "col4_4r2_8c_cublas": 256 * (r // 8) + 128 * (r % 2) + 16 * (k // 4) + 4 * (r % 8 // 2) + k % 4,
        "col32_2r_4r4": 1024 * (r // 32) + 256 * (r % 8 // 2) + 64 * (r % 32 // 8) + 32 * (r % 2) + k,
    }[order]
    flat = np.full(layout.size, padding, matrix.dtype)
    flat[c // 32 * layout.ld + inside] = matrix
    return flat


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
@pytest.mark.parametrize("shape", [(528, 36), (515, 35)], ids=["aligned lines", "ragged lines"])
def test_layouts_launch_once(cuda, rng, shape, dtype):
    matrix = rng.integers(0, 2**63, shape).astype(dtype)
    columns = [cuda.upload(column) for column in matrix.T]
    for source, target in zip(ORDERS, ORDERS[1:] + ORDERS[:1], strict=True):
        layout = Layout(target, *shape)
        packed, moved = (dirty(cuda, layout.size, dtype) for _ in range(2))
        pack(cuda, columns, layout, packed)
        relayout(cuda, cuda.upload(laid_out(matrix, source, 99)), Layout(source, *shape), layout, moved)
        np.testing.assert_array_equal(cuda.download(packed), laid_out(matrix, target))
        np.testing.assert_array_equal(cuda.download(moved), laid_out(matrix, target))
    assert cuda.launch.call_count == 2 * len(ORDERS)


def test_histogram_launches_three_times_for_all_columns_and_weights(cuda, rng):
    rows = GPU_CHUNK_ROWS + 13
    # Shared memory holds many copies of the first span, one of the next, the third's counts, and no more.
    spans = [range(3), range(3, 2051), range(5000, 13192), range(20_000, 90_000)]
    columns = [rng.integers(0, len(span), rows).astype(np.min_scalar_type(len(span))) for span in spans]
    weights = [rng.integers(-9, 9, rows).astype(float) for _ in range(2)]
    expected = np.ones((90_000, 3))
    cells = cuda.upload(expected)
    count_codes(cuda, [*map(cuda.upload, columns)], spans, [*map(cuda.upload, weights)], cells)
    for column, span in zip(columns, spans, strict=True):
        for plane, weight in enumerate([None, *weights]):
            expected[span.start : span.stop, plane] += np.bincount(column, weight, len(span))
    assert cuda.launch.call_count == 3
    np.testing.assert_array_equal(cuda.download(cells), expected)


def sums_by_code(cuda, codes, weights, num_codes):
    cells = cuda.xp.zeros((num_codes, 2))
    count_codes(cuda, [cuda.upload(codes)], [range(num_codes)], [cuda.upload(weights)], cells)
    return cuda.download(cells)[:, 1]


@pytest.mark.parametrize("num_codes", [5, 3000])
def test_weights_have_one_sum_in_any_order(cuda, rng, num_codes):
    rows = GPU_CHUNK_ROWS + 13
    codes, weights = rng.integers(0, 5, rows).astype("u2"), rng.lognormal(0, 2, rows) * rng.choice([-1, 1], rows)
    sums, shuffled = sums_by_code(cuda, codes, weights, num_codes), rng.permutation(rows)
    np.testing.assert_array_equal(sums_by_code(cuda, codes[shuffled], weights[shuffled], num_codes), sums)
    np.testing.assert_allclose(sums[:5], [math.fsum(weights[codes == code]) for code in range(5)], rtol=5e-16)


@pytest.mark.parametrize("greatest", [1e307, 1e280, 1.0, 1e-290])
def test_small_weights_survive_beside_great_ones(cuda, greatest):
    weights = np.array([greatest, -greatest / 3, greatest / 3e9, greatest / 7e18, 1e-300, 5e-324, 0])
    sums = sums_by_code(cuda, np.tile(np.arange(7, dtype="u1"), 2), np.tile(weights, 2), 7)
    np.testing.assert_allclose(sums, 2 * weights, rtol=5e-16)


def test_copies_at_every_pair_of_alignments(backend, rng):
    source = rng.integers(0, 256, 100, dtype=np.uint8)
    there = backend.upload(source)
    cuts = [(lead, start, start + size) for lead in range(17) for start in range(17) for size in (3, 21, 39, 80)]
    joined = backend.concatenate([[there[:lead], there[start:stop], there[:5]] for lead, start, stop in cuts])
    expected = [source[rows] for lead, start, stop in cuts for rows in (slice(lead), slice(start, stop), slice(5))]
    np.testing.assert_array_equal(np.concatenate(backend.download_all(joined)), np.concatenate(expected))


def test_a_sparse_column_is_the_work_of_many_blocks(cuda, rng):
    rows, fill, dtype = 60_001, 2**16 - 1, np.uint16
    # The last two have chunks without another code, and the first chunk of one has no fill.
    others = [
        np.flatnonzero(rng.random(rows) < 0.05),
        np.arange(0),
        np.array([40_000, rows - 1]),
        np.arange(17_000),
    ]
    columns = np.full((len(others), rows), fill, dtype)
    for column, chosen in zip(columns, others, strict=True):
        column[chosen] = rng.integers(0, 200, len(chosen))
    there = [cuda.upload(column) for column in columns]
    dominants, earlier = encoding.dominants_of(cuda, there)
    assert dominants == [(fill, len(each), np.diff(each, prepend=0).max(initial=0)) for each in others]
    encoded = encoding.encode(cuda, there, [Form("sparse", fill, len(each), 2) for each in others], earlier)
    for (gaps, items), column, chosen in zip(encoded, columns, others, strict=True):
        assert (gaps.cumsum().tolist(), items.tolist()) == (chosen.tolist(), column[chosen].tolist())
    outs = [dirty(cuda, rows, dtype) for _ in others]
    encoding.widen(cuda, [("sparse", arrays, fill) for arrays in encoded], outs)
    np.testing.assert_array_equal(cuda.download_all(outs), columns)
    assert all(call.args[1] > len(others) for call in cuda.launch.call_args_list)


@pytest.mark.parametrize("dilation", [1, 3])
def test_rolling_at_the_windows_where_a_level_begins(cuda, rng, dilation):
    values = rng.integers(-999, 999, 5003).astype(float)
    totals = np.concatenate([values, np.zeros(1)]).reshape(-1, dilation).cumsum(axis=0).ravel()[:-1]
    for window in (8, 15, 16, 23, 24, 135, 136, 199, 200, 1096, 1608, 10**30):
        reach = min(window * dilation, len(values))
        expected = totals - np.concatenate([np.zeros(reach), totals[:-reach]])
        out = dirty(cuda, len(values), float)
        reduce_windows(cuda, cuda.upload(values), window, dilation, "sum", out)
        np.testing.assert_array_equal(cuda.download(out), expected)


def test_more_columns_than_a_second_grid_dimension_holds(backend, rng):
    matrix = rng.integers(0, 256, (100_000, 2), dtype=np.uint8)
    columns, outs = list(backend.upload(matrix)), dirty(backend, matrix.shape, np.uint8)
    gather_arrays(backend, columns, backend.upload(np.array([1, 0])), list(outs))
    packed = dirty(backend, matrix.size, np.uint8)
    pack(backend, list(outs), Layout("row", 2, len(matrix)), packed)
    np.testing.assert_array_equal(backend.download(packed), matrix.T[::-1].ravel())


# Staging


def test_staging_waits_only_for_the_bytes_that_it_overwrites(rng):
    queued = []

    def start_copy(staged, target, offset, to_host):
        # The slowest device there can be: it copies only when the host waits for it.
        def synchronize():
            target[offset : offset + len(staged)] = staged
            queued.remove(synchronize)

        queued.append(synchronize)
        return SimpleNamespace(synchronize=synchronize)

    ring = StagingRing(np.zeros(4096, np.uint8), start_copy)
    sizes = [4096, *rng.integers(0, 700, 300), 20_000, *[1] * 100]
    arrays = [rng.integers(0, 256, size, dtype=np.uint8) for size in sizes]
    targets = [np.zeros_like(array) for array in arrays]
    ring.send(StagingBuffer.of(arrays[:1]), targets[0])
    assert not targets[0].any()
    for array, target in zip(arrays[1:], targets[1:], strict=True):
        ring.send(StagingBuffer.of([array]), target)
    while queued:
        queued[0]()
    np.testing.assert_array_equal(np.concatenate(targets), np.concatenate(arrays))


@pytest.mark.parametrize("ring_bytes", [2**10, 2**17])
def test_downloads_go_round_the_ring_between_uploads(cuda, rng, ring_bytes):
    cuda.stage_within(ring_bytes)
    for shape in (70_001,), (300, 257), (3,), (90_000, 1):
        array = rng.integers(0, 2**16, shape, dtype=np.uint16)
        np.testing.assert_array_equal(cuda.download(cuda.upload(array).T), array.T, strict=True)


# Opening


@pytest.fixture
def fresh_probe():
    _probe.cache_clear()
    yield
    _probe.cache_clear()


def test_importing_the_backend_leaves_cupy_alone(tmp_path):
    (tmp_path / "cupy.py").write_text("raise SystemExit('CuPy was imported')")
    subprocess.run([sys.executable, "-c", "import coltile.devices.cuda"], cwd=tmp_path, check=True)


def test_without_cupy_the_error_says_what_to_install(monkeypatch, fresh_probe):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match=r'not installed.*pip install "\.\[cuda12\]".*"\.\[cuda13\]"'):
        open_gpu(0)


@pytest.mark.parametrize(
    ("count", "compiler", "message"),
    [
        (RuntimeError("cudaErrorInsufficientDriver"), None, "working driver.*InsufficientDriver"),
        (2, RuntimeError("no libnvrtc"), "no CUDA compiler.*pip install"),
        (2, None, "no GPU cuda:2: this process sees 2"),
    ],
)
def test_a_failed_probe_is_explained_and_not_repeated(monkeypatch, fresh_probe, count, compiler, message):
    cupy = mock.Mock()
    cupy.cuda.runtime.getDeviceCount.side_effect = [count]
    cupy.cuda.nvrtc.getVersion.side_effect = [compiler]
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    for _ in range(2):
        with pytest.raises(DeviceError, match=message):
            open_gpu(2)


def test_a_card_for_which_nothing_compiles_is_passed_over_or_refused(monkeypatch, fresh_probe):
    cupy = mock.MagicMock()
    cupy.cuda.runtime.getDeviceCount.return_value = 1
    cupy.RawKernel().compile.side_effect = [Exception("nvrtc: error: invalid value for --gpu-architecture")]
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(devices, "_open", devices._open.__wrapped__)
    assert backend_for("auto").device == "cpu"
    with pytest.raises(DeviceError, match=r"no kernel compiles for cuda:0 \(nvrtc: .*compute capability"):
        backend_for("cuda")


# On a card


@pytest.mark.gpu
def test_any_array_goes_to_the_card_and_back():
    gpu = backend_for("cuda")
    assert gpu.card_bytes > 2**30
    grid = np.arange(24).reshape(4, 6)
    for array in (grid, grid.T, grid[:0], grid[1, ::2], grid > 7, grid.astype(">f4"), np.array(3)):
        np.testing.assert_array_equal(gpu.download(gpu.upload(array)), array)


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_uploads_from_threads_are_ordered_before_their_kernels(own_stream):
    gpu = backend_for("cuda")

    def work(seed):
        host, outs = np.empty(STAGING_BYTES // 3, np.int64), []
        with gpu.activate(), gpu.xp.cuda.Stream(null=not own_stream, non_blocking=own_stream):
            for turn in range(8):
                host[:] = 100 * seed + turn
                outs.append(gpu.xp.empty(len(host), np.int64))
                gather_arrays(gpu, [gpu.upload(host)], gpu.xp.arange(len(host)), outs[-1:])
            return all((gpu.download(out) == 100 * seed + turn).all() for turn, out in enumerate(outs))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.gpu
@pytest.mark.parametrize(("order", "number"), [("col32", 2), ("col4_4r2_8c_cublas", 3), ("col32_2r_4r4", 4)])
def test_layouts_agree_with_cublaslt(rng, order, number):
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    pointer, byref, int64 = ctypes.c_void_p, ctypes.byref, ctypes.c_int64
    float32, int8, order_attribute, row_order, not_supported = 0, 3, 1, 1, 15
    gpu, cleanup = backend_for("cuda"), ExitStack()

    def call(name, *args):
        status = getattr(library, f"cublasLt{name}")(*args)
        if status == not_supported:
            pytest.skip(f"cuBLASLt does not support {order} on this card")
        assert status == 0, name

    def create(kind, *args):
        handle = pointer()
        call(f"{kind}Create", byref(handle), *args)
        cleanup.callback(call, f"{kind}Destroy", handle)
        return handle

    def describe(layout, number):
        handle = create("MatrixLayout", int8, int64(layout.rows), int64(layout.columns), int64(layout.ld))
        call("MatrixLayoutSetAttribute", handle, order_attribute, byref(ctypes.c_int32(number)), int64(4))
        return handle

    # Whole tiles, since cuBLASLt promises nothing about padding.
    source, target = Layout("row", 96, 64), Layout(order, 96, 64)
    with gpu.activate(), cleanup:
        data = gpu.upload(rng.integers(-128, 128, source.size, dtype=np.int8))
        ours, theirs = (dirty(gpu, target.size, np.int8) for _ in range(2))
        relayout(gpu, data, source, target, ours)
        call(
            "MatrixTransform",
            *(create(""), create("MatrixTransformDesc", float32)),
            *(byref(ctypes.c_float(1)), pointer(data.data.ptr), describe(source, row_order)),
            *(byref(ctypes.c_float(0)), None, None),
            *(pointer(theirs.data.ptr), describe(target, number)),
            pointer(gpu.xp.cuda.get_current_stream().ptr),
        )
        np.testing.assert_array_equal(gpu.download(ours), gpu.download(theirs))
