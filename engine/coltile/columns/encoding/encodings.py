"""The compact forms of a column of codes: two to a byte, and sparse."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.devices import Array
from coltile.types.bins import code_bits, code_dtype

_SPARSE_PERCENT = 70
_PROBED_ROWS = 64


class Survey(NamedTuple):
    code: int
    """The one that over half the rows have, if there is one."""
    other_rows: int
    longest_gap: int
    """Between those rows, the first of which counts from row 0."""


class Form(NamedTuple):
    """How a column is to be encoded. All but the encoding describe a sparse one."""

    encoding: str
    fill: int = 0
    other_rows: int = 0
    gap_bytes: int = 1


class Encoded(NamedTuple):
    """Host arrays from which `widen` makes the codes again."""

    encoding: str
    """"plain", "nibbles" or "sparse"."""
    arrays: tuple[NDArray[Any], ...]
    fill: int = 0
    """The code of the rows that a sparse column leaves out."""


def most_others(rows: int) -> int:
    """How many rows may lack a code that is to be *dominant*."""
    return (100 - _SPARSE_PERCENT) * rows // 100


def surveys_of(columns: Sequence[NDArray[Any]]) -> list[Survey | None]:
    """Of those host columns that have a dominant code. All have one length."""
    return [_survey(codes) for codes in columns]


def _survey(codes: NDArray[Any]) -> Survey | None:
    most, half = most_others(len(codes)), len(codes) // 2
    # Every other row spoils at most one pair, so this clears most dense columns, sorted or not.
    if not len(codes) or np.count_nonzero(codes[:half] != codes[half : 2 * half]) > most:
        return None
    # A code that over half the rows have is their median, and nearly always that of a few of them.
    for stride in (len(codes) // _PROBED_ROWS + 1, 1):
        probed = codes[::stride]
        code = np.partition(probed, len(probed) // 2)[len(probed) // 2]
        is_other = codes != code
        other_rows = int(np.count_nonzero(is_other))
        if other_rows <= most:
            return Survey(int(code), other_rows, int(_gaps(is_other.nonzero()[0]).max(initial=0)))
        if len(codes) - other_rows > most:
            # Too few rows are left for any other code.
            break
    return None


def _gaps(rows: NDArray[np.intp]) -> NDArray[np.intp]:
    gaps = rows.copy()
    gaps[1:] -= rows[:-1]
    return gaps


def smallest_form(codes: Array, num_codes: int, survey: Survey | None) -> Form:
    """Only a column with a dominant code has a `survey`."""
    bits = code_bits(num_codes)
    if survey is not None:
        gap_bytes = code_dtype(survey.longest_gap + 1).itemsize
        if 8 * survey.other_rows * (gap_bytes + codes.itemsize) < len(codes) * bits:
            return Form("sparse", survey.code, survey.other_rows, gap_bytes)
    return Form("plain" if bits > 4 else "nibbles")


def encode(columns: Sequence[NDArray[Any]], forms: Sequence[Form]) -> list[Encoded]:
    return [_encoded(codes, form) for codes, form in zip(columns, forms, strict=True)]


def _encoded(codes: NDArray[Any], form: Form) -> Encoded:
    if form.encoding == "nibbles":
        pairs = (np.append(codes, np.uint8(0)) if len(codes) % 2 else codes).view(np.uint16)
        return Encoded("nibbles", ((pairs | pairs >> np.uint16(4)).astype(np.uint8),))
    if form.encoding == "sparse":
        (rows,) = (codes != form.fill).nonzero()
        return Encoded("sparse", (_gaps(rows).astype(f"u{form.gap_bytes}"), codes.take(rows)), form.fill)
    return Encoded("plain", (codes,))


def widen(encoded: Encoded, rows: int) -> NDArray[Any]:
    """One code a row, on the host."""
    if encoded.encoding == "nibbles":
        pairs = encoded.arrays[0].astype(np.uint16)
        return ((pairs | (pairs << np.uint16(4))) & np.uint16(0x0F0F)).view(np.uint8)[:rows]
    if encoded.encoding == "sparse":
        gaps, others = encoded.arrays
        codes = np.full(rows, encoded.fill, others.dtype)
        codes[np.cumsum(gaps, dtype=np.int64)] = others
        return codes
    return encoded.arrays[0]


def fits(encoded: Encoded, rows: int, num_codes: int) -> bool:
    """Whether unsigned arrays make just that many rows, and no code outside the range."""
    items = encoded.arrays[-1]
    if encoded.encoding == "nibbles":
        in_range = num_codes >= 16 or max(items.max(initial=0) >> 4, (items & 15).max(initial=0)) < num_codes
        return bool(len(items) == (rows + 1) // 2 and in_range)
    length = len(encoded.arrays[0]) if encoded.encoding == "sparse" else rows
    return len(items) == length and (num_codes >= 256**items.itemsize or int(items.max(initial=0)) < num_codes)
