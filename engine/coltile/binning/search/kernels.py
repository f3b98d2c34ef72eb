"""Turn many columns into codes in one call, through a table that leaves one or two comparisons for a value.

A float32's leading bits grow with its value, evenly within a power of two and as its logarithm beyond. They
number a cell, and the guide gives the least code that the cell can have. A binary search of the next few edges,
in the column's own type, settles the rest. Edges that crowd into one cell cost time, never accuracy.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.binning.search import BinJob, RunSearches, Search
from coltile.devices import jit
from coltile.devices.intrinsics import (
    AHEAD_BYTES,
    INT32,
    INT64,
    Emitter,
    Value,
    on_stack,
    prefetch_ahead,
    word_table,
)
from coltile.devices.jit import Loop, address, ir, least, pointer, types

RUN_ROWS = 256
"""How many values take each stage of a search together. The scratch space holds an int32 for each."""

# A guide starts with these int32 fields, and the codes of its cells follow.
_FLOOR, _SHIFT, _LOWEST, _HIGHEST, _FIELDS = range(5)
_LANES = 16
_HEADER_BYTES = 4 * _FIELDS
_CELLS_PER_CODE = 16
# More than this would not stay in the first-level cache, unless the edges themselves do not.
_CACHED_BYTES = 12 << 10
_ALL_BUT_SIGN = 2**31 - 1
_INFINITY = 0x7F800000
# Taken from a float32's bits, this halves it. It is also the bits of the least normal number.
_ONE_EXPONENT = 1 << 23

_BLOCK_ROWS = 4096
"""They are still in the cache when their missing rows are masked."""
_SCRATCH_BYTES = 4 * RUN_ROWS
# A job is a run, as `RUN_FIELDS` has it, and then a search. Any run uses the search of its column's job.
_COLUMN, _VALUES, _ROWS, _OUT, _VARIANT, _VALID, _ZERO_AS_MISSING, _GUIDE, _ENDS, _NUM_EDGES, _STEPS = range(11)
_JOB_FIELDS = _STEPS + 1
_JOB_BYTES = 8 * _JOB_FIELDS
_NO_VARIANT = -1


def make_guide(edges: NDArray[Any]) -> tuple[NDArray[np.uint8], Any, int]:
    """A guide to some edges, the type of its codes, and how many comparisons it leaves."""
    code = np.min_scalar_type(len(edges) + 1)
    cells = min(_CELLS_PER_CODE * (len(edges) + 2), (_CACHED_BYTES + edges.nbytes) // code.itemsize)
    points, guide = edges.astype(np.float64), np.empty(_HEADER_BYTES + cells * code.itemsize, np.uint8)
    steps: int = _guide_kernel(code.type)(address(points), len(points), address(guide), cells)
    return guide, code.type, steps


@jit.intrinsic
def _bits(_: Any, value: Any) -> Any:
    """The bits of the nearest float32, by way of float64 as the edges go."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        (number,) = arguments
        if isinstance(value, types.Integer):
            number = (builder.sitofp if value.signed else builder.uitofp)(number, ir.DoubleType())
        return builder.bitcast(builder.fptrunc(number, ir.FloatType()), INT32)

    return types.int32(value), emit


def _larger(builder: Any, first: Value, second: Value) -> Value:
    return builder.select(builder.icmp_signed(">", first, second), first, second)


def _smaller(builder: Any, first: Value, second: Value) -> Value:
    return builder.select(builder.icmp_signed("<", first, second), first, second)


@jit.intrinsic
def _cell(_: Any, bits: Any, floor: Any, shift: Any, lowest: Any, highest: Any) -> Any:
    """A number from `lowest` to `highest` that never falls as a float32 grows, or one more for NaN.

    Magnitudes up to `floor` count as zero, or most cells would go to the tiny numbers between the two signs.
    This is LLVM only to keep it in 32 bits, which Numba would widen.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        bits, floor, shift, lowest, highest = arguments
        magnitude = builder.and_(bits, INT32(_ALL_BUT_SIGN))
        size = _larger(builder, builder.sub(magnitude, floor), INT32(0))
        key = builder.select(builder.icmp_signed("<", bits, INT32(0)), builder.neg(size), size)
        cell = _smaller(builder, _larger(builder, builder.ashr(key, shift), lowest), highest)
        is_nan = builder.icmp_signed(">", magnitude, INT32(_INFINITY))
        return builder.select(is_nan, builder.add(highest, INT32(1)), cell)

    return types.int32(*[types.int32] * 5), emit


@jit.subroutine
def _lay_out_cells(edges: Any, count: int, per_cell: int, cells: int, header: Any) -> bool:
    """Choose the header for `per_cell` edges in a cell, fewer than `count`, and tell whether no cell has more."""
    # The cell of zero takes what is well inside the least circle that holds too many edges.
    floor = _ALL_BUT_SIGN
    for edge in range(count - per_cell):
        radius = -edges[edge] if -edges[edge] > edges[edge + per_cell] else edges[edge + per_cell]
        floor = least(floor, _cell(_bits(radius), _ONE_EXPONENT, 0, 0, _ALL_BUT_SIGN))
    # Subnormal numbers are never told apart, since a library may have set the CPU to take them for zero.
    floor = floor if floor > _ONE_EXPONENT else _ONE_EXPONENT

    # The first and last cells take the outliers, and the others are as narrow as their number allows.
    outliers = least(per_cell, (count - 1) >> 1)
    low = _cell(_bits(edges[outliers]), floor, 0, -_ALL_BUT_SIGN, _ALL_BUT_SIGN)
    high = _cell(_bits(edges[count - 1 - outliers]), floor, 0, -_ALL_BUT_SIGN, _ALL_BUT_SIGN)
    shift = 0
    while (high >> shift) - (low >> shift) + 4 > cells:
        shift += 1
    lowest, highest = (low >> shift) - 1, (high >> shift) + 1
    header[_FLOOR], header[_SHIFT], header[_LOWEST], header[_HIGHEST] = floor, shift, lowest, highest

    for edge in range(count - per_cell):
        cell = _cell(_bits(edges[edge]), floor, shift, lowest, highest)
        if cell == _cell(_bits(edges[edge + per_cell]), floor, shift, lowest, highest):
            return False
    return True


@jit.kernel
def _guide_kernel(code: Any) -> Loop:
    def fill_guide(edges_at: int, count: int, guide_at: int, cells: int) -> int:
        edges, header = pointer(edges_at, np.float64), pointer(guide_at, np.int32)
        header[_FLOOR] = header[_SHIFT] = header[_LOWEST] = header[_HIGHEST] = 0
        # One more comparison doubles the room for edges in a cell.
        steps = per_cell = 1 if count else 0
        while per_cell < count and not _lay_out_cells(edges, count, per_cell, cells, header):
            steps, per_cell = steps + 1, 2 * per_cell + 1

        floor, shift, lowest, highest = header[_FLOOR], header[_SHIFT], header[_LOWEST], header[_HIGHEST]
        codes, below = pointer(guide_at + _HEADER_BYTES, code), 0
        for cell in range(lowest, highest + 1):
            # The last searches start early, so that they need no padding unless all do.
            while below < count - per_cell and _cell(_bits(edges[below]), floor, shift, lowest, highest) < cell:
                below += 1
            codes[cell - lowest] = below + 1
        # NaN passes no edge, so it keeps the missing code.
        codes[highest + 1 - lowest] = 0
        return steps

    return fill_guide


@jit.intrinsic
def _settle(_: Any, values: Any, row: Any, cells: Any, first_codes: Any, ends: Any, out: Any) -> Any:
    """Write the codes of `_LANES` values from a row on, whose `cells` each hold one edge at most.

    Only the look-ups go lane by lane. They are quicker than a gather instruction, which few CPUs do well.
    """
    item, kinds = values.dtype, (values.dtype, first_codes.dtype, out.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, row, cells, first_codes, ends, out = arguments
        emitter = Emitter(builder)
        items, codes, results = (ir.VectorType(context.get_data_type(kind), _LANES) for kind in kinds)
        firsts, edges = codes(None), items(None)
        for lane in range(_LANES):
            cell = emitter.load(INT32, cells, lane)
            first = emitter.load(codes.element, first_codes, builder.zext(cell, INT64))
            edge = emitter.load(items.element, ends, builder.zext(first, INT64))
            firsts = builder.insert_element(firsts, first, INT32(lane))
            edges = builder.insert_element(edges, edge, INT32(lane))
        if isinstance(item, types.Float):
            compare = builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if item.signed else builder.icmp_unsigned
        passed = compare(">=", emitter.load(items, values, row), edges)
        emitter.store(emitter.resize(builder.add(firsts, builder.zext(passed, codes)), results), out, row)
        for line in range(0, _LANES * item.bitwidth // 8, 64):
            emitter.prefetch(builder.gep(values, [row]), AHEAD_BYTES + line)

    return types.void(values, types.int64, cells, first_codes, ends, out), emit


@jit.subroutine
def search_guided(
    values: Any, rows: int, guide_at: int, code: Any, ends: Any, last: int, steps: int, scratch_at: int, out: Any
) -> None:
    """`ends[c]` is the edge at which code c ends, up to the `last` code. It has at least ``2 ** steps`` items.

    A loop for each stage lets LLVM vectorise the first two, and the CPU overlap the loads of the others.
    """
    header, found = pointer(guide_at, np.int32), pointer(scratch_at, np.int32)
    floor, shift, lowest, highest = header[_FLOOR], header[_SHIFT], header[_LOWEST], header[_HIGHEST]
    first_codes = pointer(guide_at + _HEADER_BYTES, code)
    start = 0
    while start < rows:
        run = least(RUN_ROWS, rows - start)
        for row in range(run):
            found[row] = _bits(values[start + row])
        for row in range(run):
            found[row] = _cell(found[row], floor, shift, lowest, highest) - lowest
        # One or two comparisons are the usual cases, and quicker in one loop with the look-up.
        if steps == 1 and run >= _LANES:
            run -= run % _LANES
            for row in range(0, run, _LANES):
                _settle(values, start + row, pointer(scratch_at + 4 * row, np.int32), first_codes, ends, out)
        elif steps == 2 and last > 3:
            for row in range(run):
                prefetch_ahead(values, start + row)
                value, first = values[start + row], first_codes[found[row]]
                half = first + 2 * (value >= ends[first + 1])
                out[start + row] = half + (value >= ends[half])
        else:
            for row in range(run):
                prefetch_ahead(values, start + row)
                found[row] = first_codes[found[row]]
            for step in range(steps - 1, -1, -1):
                for row in range(run):
                    # LLVM would turn a product or a choice into a branch.
                    found[row] += (values[start + row] >= ends[found[row] + (1 << step) - 1]) << step
            for row in range(run):
                # The greatest value of the type passes the padding too.
                out[start + row] = least(found[row], last)
        start += run


class _Index(NamedTuple):
    ends: NDArray[Any]
    """For each code, the edge at which it ends."""
    guide: NDArray[Any]
    guide_code: Any
    """The type of its codes."""
    fields: tuple[int, int, int, int]
    """The addresses of `guide` and `ends`, and the numbers of edges and steps."""


_indexing = threading.Lock()


def _index_of(search: Search) -> _Index:
    """Made once, since jobs hold its addresses."""
    with _indexing:
        if search.cpu_index is None:
            search.cpu_index = _indexed(search.edges)
        index: _Index = search.cpu_index
    return index


def _indexed(edges: NDArray[Any]) -> _Index:
    guide, guide_code, steps = make_guide(edges)
    greatest = np.inf if edges.dtype.kind == "f" else np.iinfo(edges.dtype).max
    ends = np.full(max(len(edges) + 1, 1 << steps), greatest, edges.dtype)
    # The missing code has no end, but its searches read one.
    ends[: len(edges) + bool(len(edges))] = np.concatenate([edges[:1], edges])
    return _Index(ends, guide, guide_code, (address(guide), address(ends), len(edges), steps))


def bin_on_cpu(jobs: Sequence[BinJob]) -> None:
    variants: dict[tuple[Any, Any, Any], int] = {}
    fields: list[int] = []
    for number, (values, valid, search, zero_as_missing, out) in enumerate(jobs):
        index = search.cpu_index or _index_of(search)
        variant = variants.setdefault((values.dtype.type, out.dtype.type, index.guide_code), len(variants))
        fields += number, address(values), len(values), address(out)
        fields += variant, 0 if valid is None else address(valid), zero_as_missing, *index.fields
    _table, table_at = word_table(fields)
    for key, variant in variants.items():
        _kernel(*key)(table_at, len(jobs), _JOB_BYTES, table_at, variant)


def bin_runs(searches: RunSearches, runs_at: int, count: int, stride_bytes: int) -> None:
    if searches.compiled is None:
        searches.compiled = _run_jobs(searches)
    _table, table_at, kernels = searches.compiled
    for variant, kernel in enumerate(kernels):
        kernel(runs_at, count, stride_bytes, table_at, variant)


def _run_jobs(searches: RunSearches) -> tuple[Any, int, list[Loop]]:
    """A table of jobs without runs, its address, and the kernel of each variant."""
    variants: dict[tuple[Any, Any, Any], int] = {}
    fields: list[int] = []
    for column in searches.columns:
        if column is None:
            fields += [_NO_VARIANT] * _JOB_FIELDS
            continue
        search, zero_as_missing, code_dtype = column
        index = _index_of(search)
        variant = variants.setdefault((search.edges.dtype.type, code_dtype.type, index.guide_code), len(variants))
        fields += 0, 0, 0, 0, variant, 0, zero_as_missing, *index.fields
    return *word_table(fields), [_kernel(*key) for key in variants]


@jit.kernel
def _kernel(item: Any, code: Any, guide_code: Any) -> Loop:
    item_bytes, code_bytes = np.dtype(item).itemsize, np.dtype(code).itemsize

    def bin_jobs(runs_at: int, runs: int, stride_bytes: int, jobs_at: int, variant: int) -> None:
        scratch_at = on_stack(_SCRATCH_BYTES)
        for number in range(runs):
            run = pointer(runs_at + stride_bytes * number, np.int64)
            job = pointer(jobs_at + _JOB_BYTES * run[_COLUMN], np.int64)
            if job[_VARIANT] != variant:
                continue
            ends, last = pointer(job[_ENDS], item), job[_NUM_EDGES] + 1
            for first in range(0, run[_ROWS], _BLOCK_ROWS):
                rows = least(_BLOCK_ROWS, run[_ROWS] - first)
                values = pointer(run[_VALUES] + first * item_bytes, item)
                out = pointer(run[_OUT] + first * code_bytes, code)
                search_guided(values, rows, job[_GUIDE], guide_code, ends, last, job[_STEPS], scratch_at, out)
                if job[_ZERO_AS_MISSING]:
                    for row in range(rows):
                        out[row] *= values[row] != 0
                if job[_VALID]:
                    valid = pointer(job[_VALID] + first, np.uint8)
                    for row in range(rows):
                        out[row] *= valid[row] != 0

    return bin_jobs
