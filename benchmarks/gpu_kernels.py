"""Time each CUDA kernel against the same work in plain CuPy, and against a copy on the device."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from coltile.binning.histograms.counting import count_codes
from coltile.binning.search import BinJob, Search, bin_columns
from coltile.columns.layout import pack, relayout
from coltile.columns.subrow import gather_arrays
from coltile.devices import Array, Backend, backend_for
from coltile.devices.cuda.memory import ALIGNMENT
from coltile.expr.rolling import reduce_windows
from coltile.types.layouts import Layout
from tileplan import align_up

COLUMNS = 32
TARGET_SPEEDUP = 3.0
TARGET_BANDWIDTH = 0.6

# Each tiled order as a shape that splits the (row, column) axes of a matrix, and a permutation of that.
TRANSPOSES = {
    "col32": ((-1, COLUMNS // 32, 32), (1, 0, 2)),
    "col4_4r2_8c_cann": ((-1, 4, 2, COLUMNS // 32, 8, 4), (3, 0, 1, 4, 2, 5)),
    "col4_4r2_8c_cublas": ((-1, 4, 2, COLUMNS // 32, 8, 4), (3, 0, 2, 4, 1, 5)),
    "col32_2r_4r4": ((-1, 4, 4, 2, COLUMNS // 32, 32), (4, 0, 2, 1, 3, 5)),
}


@dataclass(frozen=True)
class Case:
    name: str
    kernel: Callable[[], object]
    out: Array
    """Where `kernel` leaves its result."""
    plain: Callable[[], Array]
    moved_bytes: int
    """The inputs and outputs, each counted once."""
    has_bandwidth_target: bool = True


def bin_case(backend: Backend, rows: int, dtype: str) -> Case:
    xp = backend.xp
    values = xp.random.standard_normal((COLUMNS, rows)).astype(dtype)
    values[:, ::20] = np.nan
    edges = np.sort(np.random.default_rng(0).standard_normal(254)).astype(dtype)
    search, device_edges = Search(edges), backend.upload(edges)
    out = xp.empty(values.shape, np.uint8)
    jobs = [BinJob(values[c], None, search, False, out[c]) for c in range(COLUMNS)]

    def plain() -> Array:
        codes = xp.empty_like(out)
        for c in range(COLUMNS):
            found = xp.searchsorted(device_edges, values[c], side="right")
            codes[c] = xp.where(xp.isnan(values[c]), 0, found + 1)
        return codes

    return Case(f"bin, {dtype}", lambda: bin_columns(backend, jobs), out, plain, values.nbytes + out.nbytes)


def gather_case(backend: Backend, codes: Array, fraction: float, *, ordered: bool) -> Case:
    xp = backend.xp
    rows = xp.flatnonzero(xp.random.random(codes.shape[1]) < fraction)
    if not ordered:
        rows = xp.random.permutation(rows)
    # Each column of the output is aligned, as the product's are.
    sources, out = list(codes), xp.empty((COLUMNS, align_up(len(rows), ALIGNMENT)), np.uint8)[:, : len(rows)]
    outs = list(out)
    return Case(
        f"gather, {fraction:.0%} {'sorted' if ordered else 'random'}",
        lambda: gather_arrays(backend, sources, rows, outs),
        out,
        lambda: xp.take(codes, rows, axis=1),
        codes.nbytes + rows.nbytes + out.nbytes,
        has_bandwidth_target=ordered,
    )


def layout_case(backend: Backend, codes: Array, order: str, *, from_rows: bool = False) -> Case:
    xp = backend.xp
    layout = Layout(order, codes.shape[1], COLUMNS)
    source = Layout("row", layout.rows, COLUMNS)
    matrix = xp.ascontiguousarray(codes.T) if from_rows else codes.T
    columns, out = list(codes), xp.empty(layout.size, np.uint8)
    shape, axes = TRANSPOSES.get(order, ((-1, COLUMNS), (0, 1)))

    def kernel() -> None:
        if from_rows:
            relayout(backend, matrix.ravel(), source, layout, out)
        else:
            pack(backend, columns, layout, out)

    def plain() -> Array:
        return xp.ascontiguousarray(matrix.reshape(shape).transpose(axes)).ravel()

    return Case(f"{'row' if from_rows else 'columns'} to {order}", kernel, out, plain, 2 * out.nbytes)


def histogram_case(backend: Backend, codes: Array) -> Case:
    xp = backend.xp
    columns, weights = list(codes), list(xp.random.random((2, codes.shape[1])))
    spans = [range(256 * c, 256 * (c + 1)) for c in range(COLUMNS)]
    cells = xp.empty((256 * COLUMNS, 3))

    def kernel() -> None:
        cells.fill(0)
        count_codes(backend, columns, spans, weights, cells)

    def plain() -> Array:
        planes = [xp.concatenate([xp.bincount(c, w, 256) for c in columns]) for w in (None, *weights)]
        return xp.stack(planes, axis=1)

    moved_bytes = codes.nbytes + 2 * weights[0].nbytes
    return Case("histogram, two weights", kernel, cells, plain, moved_bytes, has_bandwidth_target=False)


def rolling_case(backend: Backend, rows: int, window: int) -> Case:
    xp = backend.xp
    values, out = xp.random.random(rows), xp.empty(rows)

    def plain() -> Array:
        # Doubling the window each time, which is the quickest exact way in array operations.
        result, covered = values, 1
        while covered < window:
            shift = min(covered, window - covered)
            longer = xp.empty_like(values)
            longer[:shift] = result[:shift]
            xp.maximum(result[shift:], result[:-shift], out=longer[shift:])
            result, covered = longer, covered + shift
        return result

    def kernel() -> None:
        reduce_windows(backend, values, window, 1, "max", out)

    return Case(f"rolling max of {window:,}", kernel, out, plain, 2 * out.nbytes, has_bandwidth_target=False)


def cases(backend: Backend, rows: int) -> Iterator[Case]:
    backend.xp.random.seed(0)
    for dtype in ("float32", "float64"):
        yield bin_case(backend, rows, dtype)
    codes = backend.xp.random.randint(0, 256, (COLUMNS, rows), dtype=np.int32).astype(np.uint8)
    for fraction, ordered in ((0.8, True), (0.5, True), (0.5, False)):
        yield gather_case(backend, codes, fraction, ordered=ordered)
    for order in ("row", *TRANSPOSES):
        yield layout_case(backend, codes, order)
    yield layout_case(backend, codes, "col4_4r2_8c_cublas", from_rows=True)
    yield histogram_case(backend, codes)
    for window in (100, 100_000):
        yield rolling_case(backend, rows, window)


def agrees(xp: Any, case: Case) -> bool:
    case.kernel()
    if case.out.dtype.kind == "f":
        return bool(xp.allclose(case.out, case.plain(), rtol=1e-9, atol=0))
    return bool(xp.array_equal(case.out, case.plain()))


def milliseconds(xp: Any, work: Callable[[], object], calls: int = 5, rounds: int = 3) -> float:
    """The median time of a call. Calls are queued back to back, as the batches of a job are."""
    work()
    times = []
    for _ in range(rounds):
        start, stop = xp.cuda.Event(), xp.cuda.Event()
        start.record()
        for _ in range(calls):
            work()
        stop.record()
        stop.synchronize()
        times.append(float(xp.cuda.get_elapsed_time(start, stop)) / calls)
    return statistics.median(times)


def copy_milliseconds(xp: Any, moved_bytes: int) -> float:
    """The time of a copy that reads half of those bytes and writes the other half."""
    source, target = xp.zeros(moved_bytes // 2, np.uint8), xp.empty(moved_bytes // 2, np.uint8)
    return milliseconds(xp, lambda: target.data.copy_from_device_async(source.data, source.nbytes))


def table_row(xp: Any, case: Case) -> str:
    ours, plain = milliseconds(xp, case.kernel), milliseconds(xp, case.plain)
    speedup, share = plain / ours, copy_milliseconds(xp, case.moved_bytes) / ours
    missed = ["CuPy"] if speedup < TARGET_SPEEDUP else []
    if case.has_bandwidth_target and share < TARGET_BANDWIDTH:
        missed.append("bandwidth")
    verdict = f"missed: {', '.join(missed)}" if missed else "met"
    return f"| {case.name} | {ours:.3f} | {plain:.3f} | {speedup:.1f}x | {share:.0%} | {verdict} |"


def table(rows: int) -> Iterator[str]:
    """Lines of Markdown. `rows` is a multiple of 32."""
    backend = backend_for("cuda")
    yield (
        f"{rows:,} rows x {COLUMNS} columns. Targets: {TARGET_SPEEDUP:.0f}x plain CuPy, and "
        f"{TARGET_BANDWIDTH:.0%} of copy bandwidth for binning, sorted rows and layouts.\n"
    )
    yield "| work | coltile, ms | plain CuPy, ms | speed-up | of copy bandwidth | targets |"
    yield "|---|--:|--:|--:|--:|---|"
    wrong = []
    with backend.activate():
        for case in cases(backend, rows):
            if agrees(backend.xp, case):
                yield table_row(backend.xp, case)
            else:
                wrong.append(case.name)
    assert not wrong, f"the kernel and plain CuPy disagree: {wrong}"
