"""Where each column is described in a wide file's footer, so that pyarrow can be given a footer of just a few."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from coltile.io.filesystem.ranges import Ranges
from coltile.io.parquet import thrift
from coltile.io.parquet.file import numbered

# The ids of fields in Parquet's FileMetaData, SchemaElement, RowGroup and KeyValue.
_VERSION, _SCHEMA, _ROWS, _GROUPS, _NOTES, _WRITER = range(1, 7)
_NAME, _CHILDREN = 4, 5
_CHUNKS, _GROUP_BYTES, _GROUP_ROWS = 1, 2, 3
_KEY, _VALUE = 1, 2
_MAGIC = b"PAR1"


@dataclass(frozen=True, eq=False)
class FooterIndex:
    numbers: Mapping[str, int]
    """Of the flat columns, in the file's order."""
    fields: Sequence[pa.Field]
    """Those columns, as pyarrow makes them of the whole footer."""
    groups: range
    spans: NDArray[np.int64]
    """By column, for the schema and then each row group: the start and the stop of its struct in the file."""
    writer: str
    """pyarrow makes up for the known faults of some."""

    def only(self, names: Iterable[str], groups: range) -> "FooterIndex | None":
        """Those of the names that it has, in some row groups. None if it lacks one of the groups."""
        if not self.groups.start <= groups.start <= groups.stop <= self.groups.stop:
            return None
        kept = sorted(filter(self.numbers.__contains__, names), key=self.numbers.__getitem__)
        columns = [self.numbers[name] for name in kept]
        rows = [0, *(1 + group - self.groups.start for group in groups)]
        fields = [self.fields[column] for column in columns]
        return FooterIndex(numbered(kept), fields, groups, self.spans[np.ix_(rows, columns)], self.writer)

    def excerpt(self, ranges: Ranges, group_rows: Sequence[int]) -> pq.FileMetaData:
        """A footer of what `only` has left, whose row groups count from 0. `group_rows` has all the file's."""
        wanted = [[range(*span) for span in spans] for spans in self.spans.tolist()]
        ranges.expect([list(chain.from_iterable(wanted))] if ranges.fetches else ())
        elements, *chunks = (ranges.read(each).tobytes() for each in wanted)
        columns, rows = len(self.numbers), group_rows[self.groups.start : self.groups.stop]
        root = thrift.struct({_NAME: thrift.binary(b"schema"), _CHILDREN: thrift.int32(columns)})
        groups = [
            _row_group(thrift.struct_list(columns, [data]), count) for data, count in zip(chunks, rows, strict=True)
        ]
        schema = base64.b64encode(pa.schema(self.fields).serialize())
        note = thrift.struct({_KEY: thrift.binary(b"ARROW:schema"), _VALUE: thrift.binary(schema)})
        own = {
            _VERSION: thrift.int32(1),
            _SCHEMA: thrift.struct_list(1 + columns, [root, elements]),
            _ROWS: thrift.int64(sum(rows)),
            _GROUPS: thrift.struct_list(len(groups), groups),
            _NOTES: thrift.struct_list(1, [note]),
            _WRITER: thrift.binary(self.writer.encode()),
        }
        footer = thrift.struct(own)
        return pq.read_metadata(pa.BufferReader(_MAGIC + footer + len(footer).to_bytes(4, "little") + _MAGIC))

    def describes(self, file: pq.ParquetFile) -> bool:
        """Whether pyarrow makes the same columns of the excerpt as of the whole footer."""
        return bool(file.schema_arrow.equals(pa.schema(self.fields)))


def _row_group(chunks: thrift.Value, rows: int) -> bytes:
    return thrift.struct({_CHUNKS: chunks, _GROUP_BYTES: thrift.int64(0), _GROUP_ROWS: thrift.int64(rows)})
