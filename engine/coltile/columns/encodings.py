"""The compact forms of a column of codes: two to a byte, and sparse."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.types.bins import code_bits, code_dtype

SPARSE_PERCENT = 70
_GUESSING_ROWS = 64


class Encoded(NamedTuple):
    """Host arrays from which `widen` makes the codes again."""

    encoding: str
    """"plain", "nibbles" or "sparse"."""
    arrays: tuple[NDArray[Any], ...]
    fill: int = 0
    """The code of the rows that a sparse column leaves out."""


def dominant_code(codes: NDArray[Any]) -> int | None:
    """The code that at least 70% of the rows have, if there is one."""
    rows, half = len(codes), len(codes) // 2
    # Every other row spoils at most one pair, so one cheap pass clears most dense columns, sorted or not.
    if not rows or 100 * np.count_nonzero(codes[:half] != codes[half : 2 * half]) > (100 - SPARSE_PERCENT) * rows:
        return None
    # A good guess either has enough rows or leaves too few for any other code.
    few = np.sort(codes[:: rows // _GUESSING_ROWS + 1])
    guess = few[len(few) // 2]
    if 100 * (count := np.count_nonzero(codes == guess)) > (100 - SPARSE_PERCENT) * rows:
        return int(guess) if 100 * count >= SPARSE_PERCENT * rows else None
    # A majority has the majority of every bit.
    bits = (1 << place for place in range(int(codes.max()).bit_length()))
    code = sum(bit for bit in bits if 2 * np.count_nonzero(codes & bit) > rows)
    return code if 100 * np.count_nonzero(codes == code) >= SPARSE_PERCENT * rows else None


def gap_dtype(longest_gap: int) -> np.dtype[Any]:
    return code_dtype(longest_gap + 1)


def smallest_encoding(rows: int, num_codes: int, sparse_bytes: int | None) -> str:
    """`sparse_bytes` is the size of the sparse form, which only a column with a dominant code has."""
    bits = code_bits(num_codes)
    if sparse_bytes is not None and 8 * sparse_bytes < rows * bits:
        return "sparse"
    return "plain" if bits > 4 else "nibbles"


def encode(codes: NDArray[Any], num_codes: int, dominant: int | None) -> Encoded:
    """The smallest form of a column whose `dominant_code` is given."""
    if dominant is not None:
        rows = np.flatnonzero(codes != dominant)
        gaps = np.diff(rows, prepend=0)
        gaps = gaps.astype(gap_dtype(int(gaps.max(initial=0))))
        if smallest_encoding(len(codes), num_codes, len(rows) * (gaps.itemsize + codes.itemsize)) == "sparse":
            return Encoded("sparse", (gaps, codes[rows]), dominant)
    if smallest_encoding(len(codes), num_codes, None) == "plain":
        return Encoded("plain", (codes,))
    pairs = (np.append(codes, np.uint8(0)) if len(codes) % 2 else codes).view(np.uint16)
    return Encoded("nibbles", ((pairs | (pairs >> 4)).astype(np.uint8),))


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
