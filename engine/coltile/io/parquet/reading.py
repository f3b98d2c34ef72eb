"""Stream the rows of one Parquet file."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq

from coltile.columns.arrow import single_column
from coltile.io.files import Location
from coltile.io.parquet.opening import PAGE_BYTES, announce, leaves_of, opened
from coltile.io.parquet.survey import ParquetFile
from coltile.io.ranges import Ranges, open_ranges
from coltile.kernels import Backend
from coltile.table.batch import Batch
from coltile.table.making import batch_from_arrow
from coltile.table.streams import clip
from coltile.types.dtypes import LABELS, kind_of


def read_file(
    file: ParquetFile,
    span: range,
    types: Mapping[str, pa.DataType],
    backend: Backend,
    batch_rows: int,
    ahead_bytes: int,
) -> Iterator[Batch]:
    """The rows of the file in `span`, which may reach outside it, as batches of the columns in `types`."""
    starts = list(accumulate(file.group_rows, initial=0))
    groups = [
        g for g, rows in enumerate(file.group_rows) if max(starts[g], span.start) < min(starts[g] + rows, span.stop)
    ]
    if not groups:
        return
    constants = {
        name: single_column(pa.scalar(value, pa.string()), types[name])
        for name, value in file.keys.items()
        if name in types
    }
    with open_ranges(file.source, ahead_bytes) as ranges:
        for batch in clip(_decode(ranges, groups, types, backend, batch_rows), starts[groups[0]], span):
            yield batch.adding({name: batch.repeated(single) for name, single in constants.items()})
            del batch


def _decode(
    ranges: Ranges, groups: Sequence[int], types: Mapping[str, pa.DataType], backend: Backend, batch_rows: int
) -> Iterator[Batch]:
    location = ranges.source.location
    with opened(ranges) as file:
        leaves = leaves_of(file, types)
        batch_rows = announce(ranges, file.metadata, groups, leaves.values(), batch_rows)
        text = [leaf for name, leaf in leaves.items() if kind_of(types[name]) in LABELS]
        coded = [leaf for leaf in text if all(_few_labels(file.metadata.row_group(g).column(leaf)) for g in groups)]
        if not coded:
            yield from _read_groups(file, groups, leaves, types, backend, batch_rows, location)
            return
    with opened(ranges, metadata=file.metadata, read_dictionary=coded) as file:
        yield from _read_groups(file, groups, leaves, types, backend, batch_rows, location)


def _few_labels(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether to read strings as a dictionary. That grows over a row group, so it must be known to stay small."""
    # A spelled-out string takes at least four bytes, and a dictionary's index at most two and a half.
    small = chunk.total_uncompressed_size < 3 * chunk.num_values and chunk.total_uncompressed_size < 16 * PAGE_BYTES
    plain = not any("DELTA" in encoding for encoding in chunk.encodings)
    return bool(small and plain and chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY")


def _read_groups(
    file: pq.ParquetFile,
    groups: Sequence[int],
    leaves: Mapping[str, int],
    types: Mapping[str, pa.DataType],
    backend: Backend,
    batch_rows: int,
    location: Location,
) -> Iterator[Batch]:
    # Dask supplies the threads; Arrow's own pool would ignore the worker's settings.
    reader = file.reader.iter_batches(batch_rows, groups, list(leaves.values()), use_threads=False)
    return map(lambda records: batch_from_arrow(records, types, backend, str(location)), reader)
