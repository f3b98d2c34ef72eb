"""Pack a stretch for a GPU on the host, and expand it there. Its pages stay packed on the way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.search.labels import copied
from coltile.columns.arrow import compacted
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.devices.cuda import SUMS_BYTES, CudaBackend, Kernel
from coltile.devices.cuda.staging import StagingBuffer, Transfer
from coltile.errors import DataError
from coltile.io.filesystem.files import Location
from coltile.io.parquet.pages.band import Band
from coltile.io.parquet.pages.pieces import NOWHERE, Packing
from coltile.io.parquet.paths import IrregularError
from coltile.types.dtypes import storage_dtype

PIECE_ROWS = 2**12
"""The rows of a page that one block expands."""
EXPAND_BYTES = SUMS_BYTES + (4 + 2) * PIECE_ROWS
"""Its shared memory, with an index and a place for each row."""
EXPAND = Kernel.of("io/parquet/pages/pages.cu", "expand_pieces", PIECE_ROWS=PIECE_ROWS, SUMS_BYTES=SUMS_BYTES)


class PackedBand(NamedTuple):
    names: Sequence[str]
    labels: Mapping[str, pa.Array]
    pieces: NDArray[Any]
    data: NDArray[np.uint8]


def packed_band(band: Band, rows: range) -> PackedBand:
    """Read and decompress some rows of a band, and release it up to their end. Raises `IrregularError`."""
    spans, loads = band.labels(rows, band.texts), band.loaded(rows)
    labels = {column.name: copied(spans[column.name], column.label_type) for column in band.texts.values()}
    pieces_per_chunk = len(rows) // PIECE_ROWS
    packing = Packing(
        [column.dtype.itemsize for column in band.columns],
        most_pieces=sum(load.pages.num_records for load in loads) + len(band.columns) * pieces_per_chunk,
        most_bytes=sum(load.pages.data_bytes for load in loads),
        piece_rows=PIECE_ROWS,
    )
    if not all(packing.add(load.pages, rows) for load in loads):
        raise IrregularError
    band.release(rows.stop)
    return PackedBand([column.name for column in band.columns], labels, *packing.finish())


class _Shape(NamedTuple):
    """A column without its arrays."""

    type: pa.DataType
    has_nulls: bool
    labels: pa.Array | None


@dataclass
class Shipment:
    """A batch on its way to a GPU, in one transfer. Its columns will lie in one allocation."""

    rows: int
    shapes: dict[str, _Shape]
    layout: StagingBuffer
    """Of that allocation."""
    ready_bytes: int
    """Its first bytes are the delivery's first: the columns that the host has decoded."""
    pieces_at: int
    num_pieces: int
    delivery: Transfer
    location: Location

    @classmethod
    def sent(
        cls,
        ready: Batch,
        bands: Sequence[PackedBand],
        types: Mapping[str, pa.DataType],
        gpu: CudaBackend,
        location: Location,
    ) -> "Shipment":
        """Begin the transfer, from any thread. `ready` is a host batch."""
        parcel, layout, shapes = StagingBuffer(), StagingBuffer(), {}
        for name, column in ready.columns(ready.entries).items():
            shapes[name] = _Shape(column.type, column.valid is not None, column.labels)
            for array in column.arrays():
                parcel.put(array)
                layout.reserve(len(array), array.dtype)
        ready_bytes = layout.size
        for names, labels, pieces, data in bands:
            with_nulls = set(pieces["chunk"][pieces["present"] < pieces["rows"]].tolist())
            places = []
            for chunk, name in enumerate(names):
                shapes[name] = _Shape(types[name], chunk in with_nulls, labels.get(name))
                out_at = layout.reserve(ready.rows, storage_dtype(types[name]))
                places.append((out_at, layout.reserve(ready.rows, np.bool_) if chunk in with_nulls else NOWHERE))
            pieces["out_at"], pieces["valid_at"] = np.array(places)[pieces["chunk"]].T
            pieces["base"] = parcel.put(data)
        table = np.concatenate([band.pieces for band in bands]) if bands else np.empty(0, np.int64)
        pieces_at = parcel.put(table.view(np.int64))
        return cls(ready.rows, shapes, layout, ready_bytes, pieces_at, len(table), gpu.send_aside(parcel), location)

    def expanded(self, gpu: CudaBackend) -> Batch:
        """Once, on the task's thread. An index outside its dictionary is an error at the next wait."""
        out = gpu.xp.empty(self.layout.size, np.uint8)
        with self.delivery.taken() as data:
            if self.ready_bytes:
                out[: self.ready_bytes] = data[: self.ready_bytes]
            if self.num_pieces:
                fault = gpu.fault_flag(
                    DataError(f"{self.location} is damaged: a page refers to a value that it lacks")
                )
                args = (data[self.pieces_at :], self.num_pieces, data, out, fault)
                gpu.launch(EXPAND, self.num_pieces, EXPAND_BYTES, *args)
        arrays, columns = iter(self.layout.arrays(out)), {}
        for name, (type, has_nulls, labels) in self.shapes.items():
            column = Column(gpu, type, next(arrays), next(arrays) if has_nulls else None, labels)
            # Later steps take time for each label, and plain pages reach beyond the batch.
            columns[name] = compacted(column) if labels is not None and len(labels) > 2 * self.rows else column
        return Batch(gpu, self.rows, columns)
