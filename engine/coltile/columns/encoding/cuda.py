"""Launch the kernels that make and widen the compact forms of codes, for all columns of a part at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices.backend import Array, Form, Survey
from coltile.devices.cuda import catalog
from coltile.devices.cuda.backend import CudaBackend
from coltile.devices.cuda.parcels import Parcel
from tileplan import ceil_div


def survey(gpu: CudaBackend, columns: Sequence[Array]) -> list[Survey]:
    if not columns:
        return []
    table = gpu.table([(gpu.address(column), column.itemsize) for column in columns])
    out = gpu.xp.empty((len(columns), len(Survey._fields)), np.int64)
    gpu.launch(catalog.SURVEY, len(columns), catalog.OTHERS_BYTES, table, len(columns), len(columns[0]), out)
    return list(map(Survey._make, gpu.download(out).tolist()))


def encode(gpu: CudaBackend, columns: Sequence[Array], forms: Sequence[Form]) -> list[tuple[NDArray[Any], ...]]:
    """The host arrays of each column's form. There is a column and a row, and a plain column has any dtype."""
    rows, parcel, records = len(columns[0]), Parcel(), []
    for column, (encoding, fill, other_rows, gap_bytes) in zip(columns, forms, strict=True):
        items = {"plain": rows, "nibbles": ceil_div(rows, 2), "sparse": other_rows}[encoding]
        gaps = parcel.reserve(other_rows, f"u{gap_bytes}"), gap_bytes, other_rows
        stored = catalog.ENCODINGS[encoding], parcel.reserve(items, column.dtype), column.itemsize
        records.append((gpu.address(column), column.itemsize, *stored, *gaps, fill))
    data = gpu.xp.empty(parcel.size, np.uint8)
    args = (gpu.table(records), len(records), rows, data)
    gpu.launch(catalog.ENCODE, _work(len(records), rows), catalog.OTHERS_BYTES, *args)
    arrays = parcel.arrays(gpu.download(data))
    return [
        (gaps, items) if form.encoding == "sparse" else (items,)
        for form, gaps, items in zip(forms, arrays[::2], arrays[1::2], strict=True)
    ]


def widen(
    gpu: CudaBackend, columns: Sequence[tuple[str, Sequence[NDArray[Any]], int]], outs: Sequence[Array]
) -> None:
    """Upload checked columns, each an encoding, its host arrays and a fill, and write an item a row to `outs`."""
    if not outs or not len(outs[0]):
        return
    parcel, records = Parcel(), []
    for (encoding, arrays, fill), out in zip(columns, outs, strict=True):
        gaps = (parcel.put(arrays[0]), arrays[0].itemsize, len(arrays[0])) if encoding == "sparse" else (0, 0, 0)
        stored = catalog.ENCODINGS[encoding], parcel.put(arrays[-1]), arrays[-1].itemsize
        records.append((gpu.address(out), out.itemsize, *stored, *gaps, fill))
    table_at = parcel.put(np.array(records, np.uint64))
    rows = len(outs[0])
    with gpu.send_aside(parcel).taken() as data:
        gpu.launch(
            catalog.WIDEN, _work(len(outs), rows), catalog.SUMS_BYTES, data[table_at:], len(outs), rows, data
        )


def _work(columns: int, rows: int) -> int:
    return columns * ceil_div(rows, catalog.ENCODE_CHUNK_ROWS)
