"""Copy chosen rows of many columns, by the method that suits the order of the rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.columns.subrow import squeeze
from coltile.columns.subrow.fetch import fetch
from coltile.columns.subrow.scattered import fetch_scattered
from coltile.devices import jit
from coltile.devices.jit import address

# Making the bitmap costs about as much as fetching two columns.
_MIN_BITMAP_COLUMNS = 3
# Few enough for the row numbers to stay in the cache while the columns take their turns.
_SORTED_CHUNK_ROWS = 1 << 15
_ORDER_PROBES = 16


def gather_on_cpu(sources: Sequence[NDArray[Any]], rows: NDArray[np.int64], outs: Sequence[NDArray[Any]]) -> None:
    by_size: dict[int, list[tuple[int, int]]] = {}
    for source, out in zip(sources, outs, strict=True):
        by_size.setdefault(source.itemsize, []).append((address(source), address(out)))

    # A wrong guess at the order costs only time.
    probes = rows[:: len(rows) // _ORDER_PROBES + 1].tolist()
    ordered = sorted(probes) in (probes, probes[::-1])
    dense = [size for size in by_size if ordered and squeeze.pays(rows, size)]
    shared = sum(len(by_size[size]) for size in dense) >= _MIN_BITMAP_COLUMNS
    bitmap = squeeze.mark(rows) if shared else None

    for size, places in by_size.items():
        pairs, item = np.array(places, np.int64), jit.UNSIGNED[size]
        if ordered:
            done = squeeze.squeeze(pairs, item, rows, bitmap) if bitmap is not None and size in dense else 0
            for start in range(done, len(rows), _SORTED_CHUNK_ROWS):
                fetch(pairs, item, rows[start : start + _SORTED_CHUNK_ROWS], start, side_by_side=True)
        else:
            fetch_scattered(pairs, item, rows, len(sources[0]))
