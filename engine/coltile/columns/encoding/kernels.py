"""Survey columns of codes and make their compact forms, all that have one dtype in one call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.columns.encoding.encodings import Form, Survey
from coltile.devices import jit
from coltile.devices.buffers import (
    WORD_BYTES,
    WORD_ITEMS,
    count_ones,
    highest_bit,
    lowest_bit,
    record,
    set_item,
    unequal_at,
    view,
    word_table,
    words_of,
)
from coltile.devices.jit import Loop, address, least

_JOB = record(
    "code_bytes", "address", "rows", "task", "code", "other_rows", "longest_gap", "items_at", "gaps_at", "gap_bytes"
)
"""A survey is given the most `other_rows` that are of interest. Its `code` becomes -1 if there are more."""
_JOB_WORDS = _JOB.itemsize // WORD_BYTES
_FOUND = words_of(_JOB, "code", "longest_gap")
_SURVEY, _NIBBLES, _SPARSE = range(3)
_PAIRED_ROWS = 1 << 12
_VOTERS = 64


def survey(columns: Sequence[NDArray[Any]], most_others: int) -> list[Survey | None]:
    """For each column that has one code in all but `most_others` rows, under half of them."""
    jobs: list[int] = []
    for column in columns:
        jobs += column.itemsize, address(column), len(column), _SURVEY, 0, most_others, 0, 0, 0, 0
    table = _run(jobs)
    return [
        Survey(*table[at : at + len(Survey._fields)]) if table[at] >= 0 else None
        for at in range(_FOUND.start, len(table), _JOB_WORDS)
    ]


def encode(columns: Sequence[NDArray[Any]], forms: Sequence[Form]) -> list[tuple[NDArray[Any], ...]]:
    """The arrays of each column's form."""
    results: list[tuple[NDArray[Any], ...]] = []
    jobs: list[int] = []
    for column, (encoding, fill, other_rows, gap_bytes) in zip(columns, forms, strict=True):
        if encoding == "plain":
            results.append((column,))
            continue
        jobs += column.itemsize, address(column), len(column)
        if encoding == "nibbles":
            results.append((items := np.empty((len(column) + 1) // 2, np.uint8),))
            jobs += _NIBBLES, 0, 0, 0, address(items), 0, 0
        else:
            gaps, items = np.empty(other_rows, jit.UNSIGNED[gap_bytes]), np.empty(other_rows, column.dtype)
            results.append((gaps, items))
            jobs += _SPARSE, fill, other_rows, 0, address(items), address(gaps), gap_bytes
    _run(jobs)
    return results


def _run(jobs: list[int]) -> Sequence[int]:
    table, table_at = word_table(jobs)
    for code_bytes in set(jobs[::_JOB_WORDS]):
        _working(jit.UNSIGNED[code_bytes])(table_at, len(jobs) // _JOB_WORDS)
    return table


@jit.subroutine
def _is_varied(codes: Any, most_others: int) -> bool:
    """Every other row spoils at most one pair, so a part of one pass clears most dense columns, sorted or not."""
    half, spoiled = len(codes) >> 1, np.int64(0)
    for start in range(0, half, _PAIRED_ROWS):
        front, back, count = codes[start : least(start + _PAIRED_ROWS, half)], codes[half + start :], np.uint16(0)
        for row in range(np.uint64(len(front))):
            count = np.uint16(count + (front[row] != back[row]))
        spoiled += np.int64(count)
        if spoiled > most_others:
            return True
    return False


@jit.subroutine
def _elected(codes: Any, stride: int) -> Any:
    """The code that most of every so many rows have, if there is one: Boyer and Moore's vote."""
    code, lead = codes[0], 0
    for row in range(0, len(codes), stride):
        code = code if lead else codes[row]
        lead += 1 if codes[row] == code else -1
    return code


@jit.subroutine
def _measure(codes: Any, code: Any) -> tuple[int, int]:
    """How many rows have another code, and their longest gap from one word's rows to another's."""
    count = previous = longest = 0
    for start in range(0, len(codes), WORD_ITEMS):
        bits = unequal_at(codes, start, code)
        if bits:
            gap = start + lowest_bit(bits) - previous
            longest = gap if gap > longest else longest
            count, previous = count + count_ones(bits), start + highest_bit(bits)
    return count, longest


@jit.subroutine
def _list_others(codes: Any, code: Any, job: Any, items: Any) -> None:
    place, previous, gaps_at, gap_bytes = np.uint64(0), 0, job.gaps_at, job.gap_bytes
    for start in range(0, len(codes), WORD_ITEMS):
        bits = unequal_at(codes, start, code)
        while bits:
            row = start + lowest_bit(bits)
            set_item(gaps_at, len(items), gap_bytes, place, row - previous)
            items[place] = codes[np.uint64(row)]
            place, previous, bits = place + np.uint64(1), row, bits & (bits - 1)


@jit.subroutine
def _pair_up(codes: Any, out: Any) -> None:
    for pair in range(np.uint64(len(codes) >> 1)):
        out[pair] = codes[pair + pair] | codes[pair + pair + np.uint64(1)] << 4
    if len(codes) & 1:
        out[len(codes) >> 1] = codes[len(codes) - 1]


@jit.kernel
def _working(code_type: Any) -> Loop:
    code_bytes = np.dtype(code_type).itemsize

    def work(jobs_at: int, num_jobs: int) -> None:
        jobs = view(jobs_at, num_jobs, _JOB)
        for number in range(num_jobs):
            job = jobs[number]
            if job.code_bytes != code_bytes:
                continue
            codes, most_others = view(job.address, job.rows, code_type), job.other_rows
            if job.task == _NIBBLES:
                _pair_up(codes, view(job.items_at, (job.rows + 1) >> 1, np.uint8))
            elif job.task == _SPARSE:
                _list_others(codes, code_type(job.code), job, view(job.items_at, job.other_rows, code_type))
            elif job.rows == 0 or _is_varied(codes, most_others):
                job.code = -1
            else:
                for stride in (job.rows // _VOTERS + 1, 1):
                    code = _elected(codes, stride)
                    job.other_rows, job.longest_gap = _measure(codes, code)
                    # A good guess either has enough rows or leaves too few for any other code.
                    if job.rows - job.other_rows > most_others:
                        break
                job.code = np.int64(code) if job.other_rows <= most_others else -1

    return work
