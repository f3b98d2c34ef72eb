"""Lay codes out as the tiles of an int8 matrix product, and multiply them straight from the buffers.

cuBLASLt on Ampere computes A @ B.T from A in col32 and B in col32_2r_4r4. Here NumPy stands in for it.
"""

import numpy as np
from flights import FEATURES, flights

import coltile as ct

ds = ct.from_arrow(flights(), device="cpu").select(*FEATURES)
binned = ds.bin(ds.fit_bins())
left, right = binned.slice(0, 1000).collect(), binned.slice(200_000, 200_100).collect()
a, b = left.to_layout("col32", dtype="int8"), right.to_layout("col32_2r_4r4", dtype="int8")
print(a, b, sep="\n")

# Both orders cut the columns into groups of 32, `ld` elements apart. Their zero padding adds nothing to a sum.
groups_of_a = a.data.reshape(-1, a.ld // 32, 32)
# In a tile of B, row 8 i + 2 j + k is stored as row 8 j + 2 i + k.
groups_of_b = b.data.reshape(-1, b.ld // 1024, 4, 4, 2, 32).swapaxes(2, 3).reshape(-1, b.ld // 32, 32)
product = np.einsum("gmk,gnk->mn", groups_of_a, groups_of_b, dtype=np.int32)[:, : b.shape[0]]


def centred(store):
    """What int8 holds: each code less 128."""
    return np.column_stack([store[name] for name in FEATURES]).astype(np.int32) - 128


print(
    f"the {product.shape} product of the tiles is exact:", np.array_equal(product, centred(left) @ centred(right).T)
)
