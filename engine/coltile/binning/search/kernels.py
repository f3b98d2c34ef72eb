"""Turn many columns into codes in one call, so that threads seldom wait for the GIL."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.binning.search import BinJob, RunSearches, Search
from coltile.binning.search.guide import RUN_ROWS, make_guide, search_guided
from coltile.devices import jit
from coltile.devices.buffers import on_stack, word_table
from coltile.devices.jit import Loop, address, least, pointer

_BLOCK_ROWS = 4096
"""They are still in the cache when their missing rows are masked."""
_SCRATCH_BYTES = 4 * RUN_ROWS
# A job is a run, as `RUN_FIELDS` has it, and then a search. Any run uses the search of its column's job.
_COLUMN, _VALUES, _ROWS, _OUT, _VARIANT, _VALID, _ZERO_AS_MISSING, _GUIDE, _ENDS, _NUM_EDGES, _STEPS = range(11)
_JOB_FIELDS = _STEPS + 1
_JOB_BYTES = 8 * _JOB_FIELDS
_NO_VARIANT = -1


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
