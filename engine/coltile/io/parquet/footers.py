"""Learn what one Parquet file holds from its footer."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from coltile.errors import DataError
from coltile.io.decimals import Reach, is_wide
from coltile.io.files import Location, SourceFile
from coltile.io.parquet.file import ParquetFile
from coltile.io.parquet.hive import Keys
from coltile.io.parquet.opening import OpenFile, footer_range, leaves_of, opened
from coltile.io.parquet.paths import IrregularError
from coltile.io.parquet.places import Leaf, Leaves
from coltile.io.parquet.remarks import Remarks, remarks_of
from coltile.io.parquet.sizes import ColumnSize, column_sizes
from coltile.io.ranges import Ranges, open_ranges
from coltile.types.dtypes import kind_of, value_type
from coltile.types.schema import flat_types

_WIDE_COLUMNS = 512
_MOST_PLACES = 1 << 22
"""They take 128 MiB, and outlines 64 more. Tasks read the footers of the files past this many chunks."""


class Findings(NamedTuple):
    file: ParquetFile
    schema: pa.Schema
    types: Mapping[str, pa.DataType]
    sizes: Mapping[str, ColumnSize]
    held_bytes: int
    remarks: Remarks
    whole_decimals: Collection[str]
    reaches: Mapping[str, Reach]
    """Of the decimals that float64 may be too short for."""

    def has_fractions(self, name: str) -> bool:
        return name in self.types and kind_of(self.types[name]) == "float" and name not in self.whole_decimals

    def lacking(self, names: Mapping[str, object]) -> set[str]:
        return names.keys() - self.types.keys() - self.file.keys.keys()


class _Shape(NamedTuple):
    schema: pa.Schema
    notes: Mapping[bytes, bytes]
    remarks: Remarks
    types: dict[str, pa.DataType]
    decimals: dict[str, pa.DataType]
    leaves: Leaves


class Footers:
    """Reads footers. Files with one schema, as most are, share one mapping of types."""

    def __init__(self) -> None:
        self._known: list[_Shape] = []
        self._spare_places = _MOST_PLACES

    def read(self, source: SourceFile, keys: Keys) -> Findings:
        with open_ranges(source, checked=False) as ranges, opened(ranges, keep=False) as file:
            metadata, shape = file.metadata, self._shape(file, source.location)
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            # The footer's own total is not to be trusted: some writers leave it at 0.
            group_rows = tuple(group.num_rows for group in groups)
            group_rows = group_rows if any(group_rows) else ()
            _check_rows(file, groups, source.location)
            sizes = column_sizes(file, groups, shape.types) if group_rows else {}
            reaches = _reaches(file, groups, shape.decimals)
            keys = {name: value for name, value in keys.items() if name not in shape.types}
            found = ParquetFile(source.with_digest(), group_rows, keys, footer_range(ranges), shape.leaves)
            found = self._with_places(found, ranges)
        whole = [name for name, type in shape.decimals.items() if type.scale <= 0]
        # A parsed footer takes about ten times its size on disk.
        return Findings(
            found, shape.schema, shape.types, sizes, 10 * metadata.serialized_size, shape.remarks, whole, reaches
        )

    def _with_places(self, file: ParquetFile, ranges: Ranges) -> ParquetFile:
        names, groups = file.leaves.flat, range(len(file.group_rows))
        if len(names) >= _WIDE_COLUMNS and 0 < len(names) * len(groups) <= self._spare_places:
            self._spare_places -= len(names) * len(groups)
            with suppress(IrregularError):
                return replace(file, places=file.places_of(names, groups, ranges))
        return file

    def _shape(self, file: OpenFile, location: Location) -> _Shape:
        schema, notes = file.schema_arrow, file.metadata.metadata or {}
        alike = [shape for shape in self._known[-8:] if schema.equals(shape.schema)]
        if alike and alike[-1].notes == notes:
            return alike[-1]
        stored = flat_types(schema, str(location))
        remarks = remarks_of(notes, stored)
        # pandas' notes differ from file to file, if only in the length of the index.
        types = next((shape.types for shape in alike if shape.remarks == remarks), stored | remarks.types)
        values = zip(schema.names, map(value_type, schema.types), strict=True)
        decimals = {name: type for name, type in values if pa.types.is_decimal(type)}
        # Files that are alike share the objects, and so the memory.
        schema, leaves = (alike[-1].schema, alike[-1].leaves) if alike else (schema, _leaves(file))
        self._known = [*self._known[-7:], shape := _Shape(schema, notes, remarks, types, decimals, leaves)]
        return shape


def _leaves(file: OpenFile) -> Leaves:
    column = file.schema.column
    flat = {name: Leaf(leaf, column(leaf).max_definition_level > 0) for name, leaf in file.leaves.items()}
    return Leaves(file.metadata.num_columns, flat)


def _check_rows(file: pq.ParquetFile, groups: Sequence[pq.RowGroupMetaData], location: Location) -> None:
    """Rows are counted and cut by what the row groups say, while pyarrow reads what their columns hold."""
    flat = next((leaf for leaf in range(file.metadata.num_columns) if not _repeats(file, leaf)), None)
    for number, group in enumerate(groups):
        if flat is not None and (values := group.column(flat).num_values) != group.num_rows:
            raise DataError(
                f"{location} is damaged: row group {number} claims {group.num_rows:,} rows and holds {values:,}"
            )


def _repeats(file: pq.ParquetFile, leaf: int) -> bool:
    return bool(file.schema.column(leaf).max_repetition_level)


def _reaches(
    file: pq.ParquetFile, groups: Sequence[pq.RowGroupMetaData], decimals: Mapping[str, pa.DataType]
) -> dict[str, Reach]:
    wide = {name: type for name, type in decimals.items() if is_wide(type)}
    reaches = {}
    for name, leaf in leaves_of(file, wide).items() if wide else ():
        found = [(group.column(leaf).statistics, group.num_rows) for group in groups if group.num_rows]
        filled = [each for each, rows in found if each is None or each.null_count != rows]
        known = all(each is not None and each.has_min_max for each in filled)
        ends = tuple(end for each in filled for end in (each.min, each.max)) if known else None
        reaches[name] = Reach(wide[name].scale, ends)
    return reaches
