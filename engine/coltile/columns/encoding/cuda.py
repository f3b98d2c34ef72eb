"""Make and widen the compact forms of codes on a GPU, for all columns of a part at once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.columns.column import Column
from coltile.columns.encoding import Dominant, Encoded, Form, most_others, smallest_form
from coltile.devices import Array, backend_for
from coltile.devices.cuda import BLOCK_THREADS, SUMS_BYTES, CudaBackend, Kernel
from coltile.devices.cuda.memory import StagingBuffer
from tileplan import ceil_div

_CHUNK_ROWS = 2**14
_ENCODINGS = {"plain": 0, "nibbles": 1, "sparse": 2}
_JOIN_BYTES = 16 * BLOCK_THREADS
_OTHERS_BYTES = _JOIN_BYTES + _CHUNK_ROWS // 8
"""The shared memory of `join_over_block` in encode.cu, and with that of `other_bits`."""
_MACROS = {name.upper(): number for name, number in _ENCODINGS.items()}
VOTE, COUNT, ENCODE, WIDEN, SCATTER = (
    Kernel.of("columns/encoding/encode.cu", name, CHUNK_ROWS=_CHUNK_ROWS, JOIN_BYTES=_JOIN_BYTES, **_MACROS)
    for name in ("vote_codes", "count_others", "encode_columns", "widen_columns", "scatter_others")
)


def dominants_of(gpu: CudaBackend, columns: Sequence[Array]) -> tuple[list[Dominant], NDArray[np.int64]]:
    """The dominant codes, and the `Earlier` of encode.cu for each chunk of each column. There is a row."""
    if not columns:
        return [], np.empty(0, np.int64)
    rows, work = len(columns[0]), _work(len(columns), len(columns[0]))
    args = gpu.table([(gpu.address(column), column.itemsize) for column in columns]), len(columns), rows
    votes, chunks = gpu.xp.empty((work, 2), np.int64), gpu.xp.empty((work, 5), np.uint32)
    gpu.launch(VOTE, work, _JOIN_BYTES, *args, votes)
    gpu.launch(COUNT, work, _OTHERS_BYTES, *args, votes, chunks)
    codes, counts, firsts, lasts, gaps = gpu.download(chunks).astype(np.int64).T.reshape(5, len(columns), -1)

    starts = np.arange(0, rows, _CHUNK_ROWS)
    earlier_lasts = np.zeros_like(lasts)
    earlier_lasts[:, 1:] = np.maximum.accumulate(np.where(counts, starts + lasts, 0), axis=1)[:, :-1]
    longest_gaps = np.maximum(gaps, np.where(counts, starts + firsts - earlier_lasts, 0)).max(axis=1)
    dominants = list(map(Dominant, codes[:, 0].tolist(), counts.sum(axis=1).tolist(), longest_gaps.tolist()))
    return dominants, np.stack([counts.cumsum(axis=1) - counts, earlier_lasts], axis=2)


def encode(
    gpu: CudaBackend, columns: Sequence[Array], forms: Sequence[Form], earlier: NDArray[np.int64]
) -> list[tuple[NDArray[Any], ...]]:
    """The host arrays of each column's form. There is a column and a row, and a plain column has any dtype.

    `earlier` is from the `dominants_of` the first columns, among which are all sparse ones.
    """
    rows, buffer, records = len(columns[0]), StagingBuffer(), []
    for column, (encoding, fill, other_rows, gap_bytes) in zip(columns, forms, strict=True):
        items = {"plain": rows, "nibbles": ceil_div(rows, 2), "sparse": other_rows}[encoding]
        gaps = buffer.reserve(other_rows, f"u{gap_bytes}"), gap_bytes, other_rows
        stored = _ENCODINGS[encoding], buffer.reserve(items, column.dtype), column.itemsize
        records.append((gpu.address(column), column.itemsize, *stored, *gaps, fill))
    data = gpu.xp.empty(buffer.size, np.uint8)
    table, starts = gpu.upload_all([np.array(records, np.uint64), earlier])
    gpu.launch(ENCODE, _work(len(records), rows), _OTHERS_BYTES, table, len(records), rows, starts, data)
    arrays = buffer.arrays(gpu.download(data))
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
    buffer, records = StagingBuffer(), []
    for (encoding, arrays, fill), out in zip(columns, outs, strict=True):
        gaps = (buffer.put(arrays[0]), arrays[0].itemsize, len(arrays[0])) if encoding == "sparse" else (0, 0, 0)
        stored = _ENCODINGS[encoding], buffer.put(arrays[-1]), arrays[-1].itemsize
        records.append((gpu.address(out), out.itemsize, *stored, *gaps, fill))
    table_at = buffer.put(np.array(records, np.uint64))
    rows, work = len(outs[0]), _work(len(outs), len(outs[0]))
    distances = gpu.xp.empty(work, np.int64)
    with gpu.send_aside(buffer, gpu.copy_stream()).taken() as data:
        args = data[table_at:], len(outs), rows, data, distances
        gpu.launch(WIDEN, work, SUMS_BYTES, *args)
        if any(encoding == "sparse" for encoding, _, _ in columns):
            gpu.launch(SCATTER, work, SUMS_BYTES, *args)


def _work(columns: int, rows: int) -> int:
    return columns * ceil_div(rows, _CHUNK_ROWS)


def encoded_on(
    gpu: CudaBackend, codes: Mapping[str, tuple[Array, int]], others: Sequence[Column]
) -> tuple[dict[str, Encoded], dict[str, Dominant | None], list[Column]]:
    """Bring columns to the host: `codes`, each given with its number of codes, in their smallest forms.

    Returns those forms, the dominant codes, and the `others` as they are. There is a row.
    """
    arrays = [array for array, _ in codes.values()]
    (found, earlier), most = dominants_of(gpu, arrays), most_others(len(arrays[0]))
    dominants = {name: each if each.other_rows <= most else None for name, each in zip(codes, found, strict=True)}
    forms = [smallest_form(*codes[name], dominants[name]) for name in codes]
    plain = [array for column in others for array in column.arrays()]
    results = iter(encode(gpu, arrays + plain, forms + [Form("plain")] * len(plain), earlier))
    encoded = {
        name: Encoded(form.encoding, next(results), form.fill) for name, form in zip(codes, forms, strict=True)
    }
    host = backend_for("cpu")
    return (
        encoded,
        dominants,
        [each.with_arrays([next(results)[0] for _ in each.arrays()], host) for each in others],
    )


def widened_on(
    gpu: CudaBackend, rows: int, codes: Sequence[tuple[Encoded, np.dtype[Any]]], others: Sequence[Column]
) -> tuple[list[Array], list[Column]]:
    """Upload checked codes as they are stored, and widen them to their dtypes. Host `others` go along."""
    plain = [(Encoded("plain", (array,)), array.dtype) for column in others for array in column.arrays()]
    outs = [gpu.xp.empty(rows, dtype) for _, dtype in (*codes, *plain)]
    widen(gpu, [encoded for encoded, _ in (*codes, *plain)], outs)
    results = iter(outs[len(codes) :])
    return outs[: len(codes)], [each.with_arrays([next(results) for _ in each.arrays()], gpu) for each in others]
