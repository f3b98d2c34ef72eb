"""Learn what Parquet files hold from their footers, and match their columns by name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from coltile.errors import ColtileError, ColumnNotFoundError, ColumnTypeError
from coltile.errors.remedies import LEAVE_OUT, Message
from coltile.io.files import Location, SourceFile, for_each_file
from coltile.io.parquet.hive import Keys, hive_keys, hive_types
from coltile.io.parquet.opening import opened
from coltile.io.parquet.sizes import ColumnSize, column_sizes
from coltile.io.ranges import open_ranges
from coltile.types.dtypes import common_type, kind_of
from coltile.types.schema import flat_types

UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
"""How pandas stores row labels that nobody named. As a feature they would leak the row order."""


@dataclass(frozen=True)
class ParquetFile:
    """What a task must know of one file, without its bulky footer."""

    source: SourceFile
    group_rows: tuple[int, ...]
    keys: Keys
    """The hive keys that are not also stored in the file."""


@dataclass(frozen=True)
class Survey:
    """Files whose columns have been matched by name."""

    files: tuple[ParquetFile, ...]
    types: Mapping[str, pa.DataType]
    sizes: Mapping[str, ColumnSize]
    footer_bytes: int
    problems: Mapping[str, ColtileError]
    """The error to raise if a result turns out to need the column."""


def survey(sources: Sequence[SourceFile]) -> Survey:
    """Read the footers. Files without rows have a say in the columns only when no file has any."""
    sources = [source for source in sources if source.size] or sources
    footers = for_each_file(_Footers().read, sources, sources[0].location.local)
    footers = [footer for footer in footers if footer.file.group_rows] or footers[:1]
    key_types = hive_types([footer.file.keys for footer in footers])
    types: dict[str, pa.DataType] = {}
    problems: dict[str, ColtileError] = {}
    shapes = {(id(footer.types), *footer.file.keys): footer for footer in reversed(footers)}
    distinct = sorted(shapes.values(), key=lambda footer: footer.file.source.location.path)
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
    sizes = dict.fromkeys(types, ColumnSize(0))
    for footer in distinct:
        for name in types.keys() - footer.types.keys() - footer.file.keys.keys() - problems.keys():
            problems[name] = ColumnNotFoundError(
                f"{footer.file.source.location} lacks column {name!r}: leave out the file, or the column"
            )
    for footer in footers:
        for name, size in footer.sizes.items():
            sizes[name] = ColumnSize(*map(max, size, sizes[name]))
    if len(footers) > 1:
        # Each file has its own dictionary, and together they may outgrow a narrow index.
        for name, type in types.items():
            if pa.types.is_dictionary(type):
                types[name] = pa.dictionary(pa.int32(), type.value_type, type.ordered)
    files = tuple(footer.file for footer in footers)
    return Survey(files, types, sizes, max(footer.held_bytes for footer in footers), problems)


class _Footer(NamedTuple):
    file: ParquetFile
    types: Mapping[str, pa.DataType]
    sizes: Mapping[str, ColumnSize]
    held_bytes: int


class _Footers:
    """Reads footers. Files with one schema, as most are, share one mapping of types."""

    def __init__(self) -> None:
        self._known: list[tuple[pa.Schema, dict[str, pa.DataType]]] = []

    def read(self, source: SourceFile) -> _Footer:
        with open_ranges(source, checked=False) as ranges, opened(ranges) as file:
            metadata, types = file.metadata, self._types(file.schema_arrow, source.location)
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            sizes = column_sizes(file, groups, types) if metadata.num_rows else {}
        keys = {name: value for name, value in hive_keys(source.folders).items() if name not in types}
        group_rows = tuple(group.num_rows for group in groups) if metadata.num_rows else ()
        # A parsed footer takes about ten times its size on disk.
        return _Footer(ParquetFile(source, group_rows, keys), types, sizes, 10 * metadata.serialized_size)

    def _types(self, schema: pa.Schema, location: Location) -> dict[str, pa.DataType]:
        for known, types in self._known[-8:]:
            if schema.equals(known):
                return types
        types = flat_types(schema, str(location))
        self._known.append((schema, types))
        return types
