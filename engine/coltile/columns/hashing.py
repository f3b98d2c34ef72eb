"""Random choices as hashes, so that they do not depend on partitions, devices or retries.

Users' samples and folds are defined by these numbers: they must never change.
"""

import math
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from coltile.columns.arrow import compacted, decoded
from coltile.columns.column import Column
from coltile.columns.subrow import MIX
from coltile.devices import Array, Backend
from coltile.devices.cuda import CudaBackend, signed
from coltile.types.dtypes import TEMPORAL, TICKS_PER_SECOND, kind_of, time_unit
from tileplan import ceil_div

_HOST_PIECE_ROWS = 1 << 15
_NULL_KEY = 0x6E756C6C_6E756C6C


def salt(seed: int, purpose: str, earlier_draws: int) -> int:
    """The 64 bits that make one random step independent of every other."""
    return xxhash.xxh3_64_intdigest(f"{seed}/{purpose}/{earlier_draws}".encode())


def mix(keys: Array, salt: int) -> Array:
    """A uniform uint64 for each 64-bit key: output number `key` of SplitMix64 started at `salt`."""
    state = keys.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(salt)
    # On the host, pieces that stay in the cache are three times as quick.
    step = _HOST_PIECE_ROWS if isinstance(state, np.ndarray) else max(len(state), 1)
    for start in range(0, len(state), step):
        piece = state[start : start + step]
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            piece ^= piece >> np.uint64(shift)
            piece *= np.uint64(factor)
        piece ^= piece >> np.uint64(31)
    return state


def mix_on(backend: Backend, keys: Array, salt: int) -> Array:
    """`mix` for the keys of a batch, which a GPU takes in one launch."""
    if not isinstance(backend, CudaBackend):
        return mix(keys, salt)
    hashes = backend.xp.empty(len(keys), np.uint64)
    if len(keys):
        backend.launch(MIX, ceil_div(len(keys), backend.block_threads), 0, keys, len(keys), signed(salt), hashes)
    return hashes


def keys_of(column: Column) -> Array:
    """A uint64 for each row that depends on its value alone, not on its type, its unit or its dictionary."""
    column, xp = decoded(column), column.backend.xp
    if column.labels is not None:
        column = compacted(column)
        assert column.labels is not None
        digests = map(xxhash.xxh3_64_intdigest, column.labels.cast("large_binary").to_pylist())
        return column.look_up(np.fromiter(digests, np.uint64, len(column.labels)), _NULL_KEY)
    values, valid = column.values, column.valid
    if kind_of(column.type) in TEMPORAL:
        values = _microseconds(values.astype(np.int64), time_unit(column.type))
    if values.dtype.kind == "f":
        values = values.astype(np.float64) + 0.0
        valid = values == values if valid is None else valid & (values == values)
        # A whole float hashes as its integer, since pandas turns integers with nulls into floats.
        whole = (xp.floor(values) == values) & (xp.abs(values) < 2.0**63)
        values = xp.where(whole, xp.where(whole, values, 0.0).astype(np.int64), values.view(np.int64))
    keys = values.astype(np.int64, copy=False).view(np.uint64)
    return keys if valid is None else xp.where(valid, keys, np.uint64(_NULL_KEY))


def _microseconds(ticks: Array, unit: str) -> Array:
    """They may wrap round. Nanoseconds beyond whole microseconds go into the highest bits."""
    if unit == "ns":
        return ticks // 1000 + ((ticks % 1000) << 54)
    return ticks * int(TICKS_PER_SECOND["us"] / TICKS_PER_SECOND[unit])


def chosen(hashes: Array, fraction: float) -> Array:
    """True for that share of uniform hashes."""
    limit = 2 * int(fraction * 2**63)
    return hashes <= np.uint64(limit - 1) if limit else hashes < np.uint64(0)


def poisson_limits(mean: float) -> NDArray[Any]:
    """Rising hash values. The number of them that a uniform hash reaches is Poisson distributed."""
    limits, term = [], math.exp(-mean)
    total = term
    while total < 1 - 2**-45:
        limits.append(int(total * 2**64))
        term *= mean / len(limits)
        total += term
    return np.array(limits, np.uint64)
