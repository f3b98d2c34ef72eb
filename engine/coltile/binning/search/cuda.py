"""Edges as the binning kernel reads them: integer keys in a breadth-first tree."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Search:
    """A tree from `search_tree`, on the host."""

    tree: NDArray[Any]
    levels: int
    num_edges: int

    @property
    def nbytes(self) -> int:
        return int(self.tree.nbytes)


def order_keys(values: NDArray[Any]) -> NDArray[Any]:
    """Unsigned integers of at least 32 bits that sort as the values do. `key_of` in bin.cu is its twin."""
    bits = values.view(f"u{values.itemsize}")
    sign = bits.dtype.type(1 << (8 * values.itemsize - 1))
    if values.dtype.kind == "f":
        magnitude = bits & ~sign
        bits = np.where(bits >= sign, sign - magnitude, sign + magnitude)
    elif values.dtype.kind == "i":
        bits = bits ^ sign
    return bits.astype(np.uint64 if values.itemsize == 8 else np.uint32)


def search_tree(edges: NDArray[Any]) -> NDArray[Any]:
    """A full binary tree of the edges' keys: node 1 is the root, and node n has children 2n and 2n + 1.

    Nodes past the last edge hold the largest key. A search of a sorted array strides by powers of two, which
    puts a warp's reads in one bank of shared memory; here the nodes of a level lie side by side.
    """
    keys = order_keys(edges)
    levels = len(keys).bit_length()
    padded = np.full(2**levels, np.iinfo(keys.dtype).max, keys.dtype)
    padded[1 : 1 + len(keys)] = keys
    tree = padded.copy()
    for level in range(levels):
        stride = 2 ** (levels - level)
        tree[2**level : 2 ** (level + 1)] = padded[stride // 2 :: stride]
    return tree
