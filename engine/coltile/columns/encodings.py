"""The compact forms of a column of codes: two to a byte, and sparse."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.kernels import Array, Backend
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


def encode(codes: NDArray[Any], num_codes: int, dominant: int | None) -> Encoded:
    """The smallest form of a column whose `dominant_code` is given."""
    bits = code_bits(num_codes)
    if dominant is not None:
        rows = np.flatnonzero(codes != dominant)
        gaps = np.diff(rows, prepend=0)
        gaps = gaps.astype(code_dtype(int(gaps.max(initial=0)) + 1))
        if 8 * len(rows) * (gaps.itemsize + codes.itemsize) < len(codes) * bits:
            return Encoded("sparse", (gaps, codes[rows]), dominant)
    if bits > 4:
        return Encoded("plain", (codes,))
    pairs = (np.append(codes, np.uint8(0)) if len(codes) % 2 else codes).view(np.uint16)
    return Encoded("nibbles", ((pairs | (pairs >> 4)).astype(np.uint8),))


def widen(encoded: Encoded, rows: int, backend: Backend) -> Array:
    """Upload the compact form and make one code a row from it, on the device."""
    xp = backend.xp
    arrays = [backend.upload(array) for array in encoded.arrays]
    if encoded.encoding == "nibbles":
        pairs = arrays[0].astype(np.uint16)
        return ((pairs | (pairs << np.uint16(4))) & np.uint16(0x0F0F)).view(np.uint8)[:rows]
    if encoded.encoding == "sparse":
        gaps, others = arrays
        codes = xp.full(rows, encoded.fill, others.dtype)
        codes[xp.cumsum(gaps, dtype=np.int64)] = others
        return codes
    return arrays[0]
