"""Turn columns into codes, a block of rows at a time, and skip the search for rows that need none.

Sorted and heavily tied columns have blocks that lie almost wholly in one bin. When two of a block's values
share a bin, so does all that lies between them, and only the strays outside that range are searched.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.binning.search import BinJob, RunSearches, Search
from coltile.binning.search.guide import RUN_ROWS, make_guide, search_guided
from coltile.binning.search.tree import fits_tree, make_tree, padded, search_tree
from coltile.devices import jit
from coltile.devices.buffers import lowest_bit, on_stack, word_table
from coltile.devices.jit import Loop, address, ir, least, pointer, types
from coltile.devices.vectors import AHEAD_BYTES, INT64, Emitter, Value, prefetch

_BLOCK_ROWS = 1024
_WORD_ROWS = 64
# A stray costs a few plain searches, so the short cut is dropped once more than one row in this many is one.
_ROWS_PER_STRAY = 4
_MAX_STRAYS = _BLOCK_ROWS // _ROWS_PER_STRAY + 2 * _WORD_ROWS
# The search of a tree this shallow already keeps up with memory.
_CHEAP_DEPTH = 5
# The strays, their codes and their rows, and then the guided search's own.
_SCRATCH_BYTES = 8 * (3 * _MAX_STRAYS + RUN_ROWS)
# A job is a run, as `RUN_FIELDS` has it, and then a search. Any run uses the search of its column's job.
_COLUMN, _VALUES, _ROWS, _OUT, _VARIANT, _VALID, _ZERO_AS_MISSING, _TABLE, _ENDS, _NUM_EDGES, _STEPS = range(11)
_JOB_FIELDS = _STEPS + 1
_JOB_BYTES = 8 * _JOB_FIELDS
_NO_VARIANT = -1


class _Index(NamedTuple):
    ends: NDArray[Any]
    """For each code, the edge at which it ends."""
    table: NDArray[Any]
    """A tree or a guide."""
    guide_code: Any
    """The type of a guide's codes, or None for a tree."""
    fields: tuple[int, int, int, int]
    """The addresses of `table` and `ends`, and the numbers of edges and steps."""


_indexing = threading.Lock()


def _index_of(search: Search) -> _Index:
    """Made once, since jobs hold its addresses."""
    with _indexing:
        if search.cpu_index is None:
            search.cpu_index = _indexed(search.edges)
        index: _Index = search.cpu_index
    return index


def _indexed(edges: NDArray[Any]) -> _Index:
    if fits_tree(edges):
        (table, steps), guide_code = make_tree(edges), None
    else:
        table, guide_code, steps = make_guide(edges)
    # The missing code has no end, but its searches read one.
    ends = padded(np.concatenate([edges[:1], edges]), max(len(edges) + 1, 1 << steps), edges.dtype)
    return _Index(ends, table, guide_code, (address(table), address(ends), len(edges), steps))


def bin_on_cpu(jobs: Sequence[BinJob]) -> None:
    """One call serves all the columns that share a kernel, so that threads seldom wait for the GIL."""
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


@jit.subroutine
def _by_tree(values: Any, rows: int, job: Any, item: Any, guide_code: Any, scratch_at: int, out: Any) -> None:
    search_tree(values, rows, job[_TABLE], job[_NUM_EDGES], job[_STEPS], out)


@jit.subroutine
def _by_guide(values: Any, rows: int, job: Any, item: Any, guide_code: Any, scratch_at: int, out: Any) -> None:
    ends, last = pointer(job[_ENDS], item), job[_NUM_EDGES] + 1
    search_guided(values, rows, job[_TABLE], guide_code, ends, last, job[_STEPS], scratch_at, out)


@jit.intrinsic
def _outside(_: Any, bits: Any, row: Any, one: Any, other: Any) -> Any:
    """A bit for each of 64 unsigned items from `row` on: whether it lies outside the range of two others."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        bits, row, one, other = arguments
        emitter, ascending = Emitter(builder), builder.icmp_unsigned("<", one, other)
        low, high = builder.select(ascending, one, other), builder.select(ascending, other, one)
        for line in range(one.type.width // 8):
            emitter.prefetch(builder.gep(bits, [row]), AHEAD_BYTES + 64 * line)
        items = emitter.load(ir.VectorType(one.type, _WORD_ROWS), bits, row)
        above = builder.sub(items, emitter.splat(low, _WORD_ROWS))
        width = emitter.splat(builder.sub(high, low), _WORD_ROWS)
        return builder.bitcast(builder.icmp_unsigned(">", above, width), INT64)

    return types.int64(bits, types.int64, bits.dtype, bits.dtype), emit


@jit.subroutine
def _sift(bits: Any, rows: int, one: Any, other: Any, strays: Any, places: Any) -> int:
    """Copy out the items that are not between two others, with their rows. Count them: -1 if too many."""
    count, row = 0, 0
    while row < rows:
        word = _outside(bits, row, one, other)
        if word == -1:
            return -1
        while word:
            place = places[count] = row + lowest_bit(word)
            strays[count] = bits[place]
            word &= word - 1
            count += 1
        row += _WORD_ROWS
        if count * _ROWS_PER_STRAY > row + _WORD_ROWS:
            return -1
    return count


@jit.kernel
def _kernel(item: Any, code: Any, guide_code: Any) -> Loop:
    item_bytes, code_bytes = np.dtype(item).itemsize, np.dtype(code).itemsize
    unsigned, sign_bit = jit.UNSIGNED[item_bytes], 8 * item_bytes - 1
    by_tree = guide_code is None
    cheap_steps = _CHEAP_DEPTH if by_tree else -1

    def bin_jobs(runs_at: int, runs: int, stride_bytes: int, jobs_at: int, variant: int) -> None:
        search, scratch_at = _by_tree if by_tree else _by_guide, on_stack(_SCRATCH_BYTES)
        strays, stray_bits = pointer(scratch_at, item), pointer(scratch_at, unsigned)
        stray_codes = pointer(scratch_at + 8 * _MAX_STRAYS, code)
        places = pointer(scratch_at + 16 * _MAX_STRAYS, np.int64)
        spare_at = scratch_at + 24 * _MAX_STRAYS
        for number in range(runs):
            run = pointer(runs_at + stride_bytes * number, np.int64)
            job = pointer(jobs_at + _JOB_BYTES * run[_COLUMN], np.int64)
            values_at, valid_at, out_at = run[_VALUES], job[_VALID], run[_OUT]
            first, length = 0, run[_ROWS] if job[_VARIANT] == variant else 0
            while first < length:
                rows = least(_BLOCK_ROWS, length - first)
                if rows > _WORD_ROWS:
                    rows -= rows % _WORD_ROWS
                values = pointer(values_at + first * item_bytes, item)
                bits = pointer(values_at + first * item_bytes, unsigned)
                out = pointer(out_at + first * code_bytes, code)

                count, common = -1, stray_codes[0]
                if job[_STEPS] > cheap_steps and rows >= _WORD_ROWS:
                    next_at = values_at + (first + rows) * item_bytes
                    prefetch(next_at + _BLOCK_ROWS // 2 * item_bytes)
                    prefetch(next_at + (_BLOCK_ROWS - 1) * item_bytes)
                    stray_bits[0], stray_bits[1], stray_bits[2] = bits[0], bits[rows - 1], bits[rows >> 1]
                    search(strays, 3, job, item, guide_code, spare_at, stray_codes)
                    one, other = 0, 1
                    if stray_codes[0] != stray_codes[1]:
                        one, other = 1 if stray_codes[1] == stray_codes[2] else 0, 2
                    # Among values of one sign, bit patterns are in order too, and NaNs lie side by side.
                    same_sign = not (stray_bits[one] ^ stray_bits[other]) >> sign_bit
                    common = stray_codes[one]
                    if same_sign and common == stray_codes[other]:
                        count = _sift(bits, rows, stray_bits[one], stray_bits[other], stray_bits, places)

                if count < 0:
                    search(values, rows, job, item, guide_code, spare_at, out)
                else:
                    search(strays, count, job, item, guide_code, spare_at, stray_codes)
                    for row in range(rows):
                        out[row] = common
                    for stray in range(count):
                        out[places[stray]] = stray_codes[stray]

                if job[_ZERO_AS_MISSING]:
                    for row in range(rows):
                        out[row] *= values[row] != 0
                if valid_at:
                    valid = pointer(valid_at + first, np.uint8)
                    for row in range(rows):
                        out[row] *= valid[row] != 0
                first += rows

    return bin_jobs
