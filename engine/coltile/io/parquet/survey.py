"""Learn what Parquet files hold from their footers, and match their columns by name."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from coltile.errors import ColtileError, ColumnNotFoundError, ColumnTypeError, DataError
from coltile.errors.remedies import LEAVE_OUT, Message, Remedy
from coltile.io.decimals import Reach, is_wide, settle
from coltile.io.files import Location, SourceFile, for_each_file
from coltile.io.parquet.hive import Keys, hive_keys, hive_types
from coltile.io.parquet.opening import OpenFile, footer_range, leaves_of, opened
from coltile.io.parquet.paths import IrregularError, obstacle
from coltile.io.parquet.places import Footer, Leaf, Places
from coltile.io.parquet.remarks import Remarks, as_category, remarks_of
from coltile.io.parquet.sizes import ColumnSize, column_sizes
from coltile.io.ranges import Ranges, open_ranges
from coltile.types.dtypes import common_type, kind_of, value_type, with_wide_index
from coltile.types.schema import flat_types

if TYPE_CHECKING:
    from coltile.io.parquet.outline import Outline

_WIDE_COLUMNS = 512
_MOST_PLACES = 1 << 22
"""They take 128 MiB, and outlines 64 more. Tasks read the footers of the files past this many chunks."""


@dataclass(frozen=True)
class ParquetFile:
    """What a task must know of one file, without its bulky footer."""

    source: SourceFile
    group_rows: tuple[int, ...]
    keys: Keys
    """The columns that the file does not store, with the one value of each: hive keys, and nulls."""
    footer: Footer
    places: Places | None = None
    """Of a wide file."""
    outline: "Outline | None" = None
    """Of a file with `places`, in a table that has columns for pyarrow to decode."""

    def only(self, names: Collection[str], span: range, decodes: bool) -> "ParquetFile":
        """What a task must know to read some rows of some columns. `decodes` is whether pyarrow takes any."""
        if len(self.footer.leaves) < _WIDE_COLUMNS and self.places is None:
            return self
        places = outline = None
        if self.places is not None and (groups := self.groups_in(span)):
            reach = range(groups[0], groups[-1] + 1)
            places = self.places.only(names, reach)
            outline = self.outline.only(names, reach) if self.outline and decodes else None
        return replace(self, footer=self.footer.only(names), places=places, outline=outline)

    def places_of(self, names: Collection[str], groups: range, ranges: Ranges) -> Places:
        """From the open file, unless they have been noted. Raises `IrregularError`."""
        noted = self.places and self.places.only(names, groups)
        return noted or Places.of(ranges, self.footer, self.group_rows, names, groups)

    @cached_property
    def group_starts(self) -> list[int]:
        return list(accumulate(self.group_rows, initial=0))

    def groups_in(self, span: range) -> list[int]:
        """The row groups that have some of the file's rows in `span`."""
        groups = range(bisect_right(self.group_starts, span.start) - 1, bisect_left(self.group_starts, span.stop))
        return [group for group in groups if span and self.group_rows[group]]


@dataclass(frozen=True)
class Survey:
    """Files whose columns have been matched by name."""

    files: tuple[ParquetFile, ...]
    types: Mapping[str, pa.DataType]
    sizes: Mapping[str, ColumnSize]
    footer_bytes: int
    problems: Mapping[str, ColtileError]
    """The error to raise if a result turns out to need the column."""
    doubts: Mapping[str, str] = field(default_factory=dict)
    """The warning to give if the column is among those asked for."""
    row_labels: Collection[str] = ()


class Catalog(NamedTuple):
    """What a table's log says, in place of what the files and their folders suggest."""

    types: Mapping[str, pa.DataType]
    keys: Sequence[Keys]
    """For each file."""


def survey(sources: Sequence[SourceFile], fill_missing: bool = False, catalog: Catalog | None = None) -> Survey:
    """Read the footers. Files without rows have a say in the columns only when no file has any."""
    all_keys = catalog.keys if catalog else [hive_keys(source.folders) for source in sources]
    given = list(zip(sources, all_keys, strict=True))
    # A log names only files that have rows, so an empty one there is damaged.
    given = [(source, keys) for source, keys in given if source.size != 0 or catalog] or given
    reader = _Footers()
    footers = for_each_file(lambda pair: reader.read(*pair), given, sources[0].location.local)
    footers = [footer for footer in footers if footer.file.group_rows] or footers[:1]
    shapes = {(id(footer.types), *footer.file.keys): footer for footer in reversed(footers)}
    distinct = sorted(shapes.values(), key=lambda footer: footer.file.source.location.path)
    types, problems = (dict(catalog.types), {}) if catalog else _matched(distinct, _key_types(footers))
    files = tuple(footer.file for footer in footers)
    if fill_missing:
        files = tuple(
            replace(each.file, keys=each.file.keys | dict.fromkeys(each.lacking(types))) for each in footers
        )
    else:
        problems = dict(_lacks(distinct, types)) | problems
    sizes = dict.fromkeys(types, ColumnSize(0))
    for footer in footers:
        for name in footer.sizes.keys() & sizes.keys():
            sizes[name] = sizes[name].joined(footer.sizes[name])
    if len(footers) > 1:
        types = {name: with_wide_index(type) for name, type in types.items()}
    doubts = _settle_decimals(footers, types)
    if any(file.places for file in files) and any(obstacle(sizes[name].forms, types[name]) for name in types):
        pairs = list(zip(files, footers, strict=True))
        files = tuple(
            for_each_file(lambda pair: _outlined(pair[0], pair[1].leaves), pairs, sources[0].location.local)
        )
    row_labels = {name for footer in distinct for name in footer.remarks.row_labels}
    return Survey(files, types, sizes, max(footer.held_bytes for footer in footers), problems, doubts, row_labels)


class _Leaves(NamedTuple):
    flat: Mapping[str, int]
    schema: pa.Schema
    total: int


def _outlined(file: ParquetFile, leaves: _Leaves) -> ParquetFile:
    # It imports Numba.
    from coltile.io.parquet.outline import Outline

    if file.places is not None:
        with suppress(IrregularError), open_ranges(file.source, checked=False) as ranges:
            return replace(file, outline=Outline.of(ranges, *leaves))
    return file


class _Findings(NamedTuple):
    file: ParquetFile
    leaves: _Leaves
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


def _key_types(footers: Sequence[_Findings]) -> dict[str, pa.DataType]:
    types, categories = hive_types([footer.file.keys for footer in footers]), footers[0].remarks.categories
    return {name: as_category(type) if name in categories else type for name, type in types.items()}


def _matched(
    distinct: Sequence[_Findings], key_types: Mapping[str, pa.DataType]
) -> tuple[dict[str, pa.DataType], dict[str, ColtileError]]:
    """The narrowest type of each column, and the errors of those that have none."""
    types: dict[str, pa.DataType] = {}
    problems: dict[str, ColtileError] = {}
    for footer in distinct:
        for name, type in {**footer.types, **{key: key_types[key] for key in footer.file.keys}}.items():
            if (wider := common_type(types.setdefault(name, type), type)) is not None:
                types[name] = wider
            elif name not in problems:
                other = next(f for f in distinct if name in f.types or name in f.file.keys).file.source.location
                problems[name] = ColumnTypeError(
                    Message(
                        f"column {name!r} has type {type} in {footer.file.source.location} but {types[name]} in "
                        f"{other}: rewrite one of them, or leave the column out with ",
                        LEAVE_OUT,
                    )
                )
                # A nested type would be refused first, by an error that names no file.
                types[name] = type if kind_of(types[name]) == "nested" else types[name]
    return types, problems


def _lacks(distinct: Sequence[_Findings], types: Mapping[str, pa.DataType]) -> Iterator[tuple[str, ColtileError]]:
    unreported = dict(types)
    for footer in distinct:
        for name in footer.lacking(unreported):
            del unreported[name]
            problem = f"{footer.file.source.location} lacks column {name!r}: read it as null there with "
            message = Message(problem, Remedy("missing_columns", "null"), ", or leave out the file or the column")
            yield name, ColumnNotFoundError(message)


def _settle_decimals(footers: Sequence[_Findings], types: dict[str, pa.DataType]) -> dict[str, str]:
    """Change the types of the decimals that need it. Returns the doubts about the others."""
    wide = {name for footer in footers for name in footer.reaches if name in types}
    reaches = {name: [each.reaches[name] for each in footers if name in each.reaches] for name in sorted(wide)}
    return settle(types, reaches, {name for name in wide if any(each.has_fractions(name) for each in footers)})


class _Shape(NamedTuple):
    schema: pa.Schema
    notes: Mapping[bytes, bytes]
    remarks: Remarks
    types: dict[str, pa.DataType]
    decimals: dict[str, pa.DataType]
    flat: dict[str, Leaf]
    leaves: _Leaves


class _Footers:
    """Reads footers. Files with one schema, as most are, share one mapping of types."""

    def __init__(self) -> None:
        self._known: list[_Shape] = []
        self._spare_places = _MOST_PLACES

    def read(self, source: SourceFile, keys: Keys) -> _Findings:
        with open_ranges(source, checked=False) as ranges, opened(ranges, keep=False) as file:
            metadata, shape = file.metadata, self._shape(file, source.location)
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            # The footer's own total is not to be trusted: some writers leave it at 0.
            group_rows = tuple(group.num_rows for group in groups)
            _check_rows(file, groups, source.location)
            sizes = column_sizes(file, groups, shape.types) if any(group_rows) else {}
            reaches = _reaches(file, groups, shape.decimals)
            footer = Footer(footer_range(ranges), metadata.num_columns, shape.flat)
            places = self._places(ranges, footer, group_rows)
        keys = {name: value for name, value in keys.items() if name not in shape.types}
        found = ParquetFile(source.with_digest(), group_rows if any(group_rows) else (), keys, footer, places)
        whole = [name for name, type in shape.decimals.items() if type.scale <= 0]
        # A parsed footer takes about ten times its size on disk.
        return _Findings(
            found, shape.leaves, shape.types, sizes, 10 * metadata.serialized_size, shape.remarks, whole, reaches
        )

    def _places(self, ranges: Ranges, footer: Footer, group_rows: Sequence[int]) -> Places | None:
        count = len(footer.leaves) * len(group_rows)
        if len(footer.leaves) >= _WIDE_COLUMNS and count <= self._spare_places:
            self._spare_places -= count
            with suppress(IrregularError):
                return Places.of(ranges, footer, group_rows, footer.leaves, range(len(group_rows)))
        return None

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
        flat = alike[-1].flat if alike else _flat_leaves(file)
        leaves = alike[-1].leaves if alike else _Leaves(file.leaves, schema, file.metadata.num_columns)
        self._known = [*self._known[-7:], shape := _Shape(schema, notes, remarks, types, decimals, flat, leaves)]
        return shape


def _flat_leaves(file: OpenFile) -> dict[str, Leaf]:
    column = file.schema.column
    return {name: Leaf(leaf, column(leaf).max_definition_level > 0) for name, leaf in file.leaves.items()}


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
