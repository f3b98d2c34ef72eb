"""Read the footers of some Parquet files, and match their columns by name."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa

from coltile.errors import ColtileError, ColumnNotFoundError, ColumnTypeError
from coltile.errors.remedies import LEAVE_OUT, Message, Remedy
from coltile.io.decimals import settle
from coltile.io.files import SourceFile, for_each_file
from coltile.io.parquet.file import ParquetFile
from coltile.io.parquet.footers import Findings, Footers
from coltile.io.parquet.hive import Keys, hive_keys, hive_types
from coltile.io.parquet.paths import IrregularError, obstacle
from coltile.io.parquet.remarks import as_category
from coltile.io.parquet.sizes import ColumnSize
from coltile.io.ranges import open_ranges
from coltile.types.dtypes import common_type, kind_of, with_wide_index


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
    reader = Footers()
    footers = for_each_file(lambda pair: reader.read(*pair), given, sources[0].location.local)
    footers = [footer for footer in footers if footer.file.group_rows] or footers[:1]
    shapes: dict[object, Findings] = {}
    for footer in footers:
        shapes.setdefault((id(footer.types), *footer.file.keys), footer)
    distinct = list(shapes.values())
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
            for_each_file(lambda pair: _outlined(pair[0], pair[1].schema), pairs, sources[0].location.local)
        )
    row_labels = {name for footer in distinct for name in footer.remarks.row_labels}
    return Survey(files, types, sizes, max(footer.held_bytes for footer in footers), problems, doubts, row_labels)


def _outlined(file: ParquetFile, schema: pa.Schema) -> ParquetFile:
    # It imports Numba.
    from coltile.io.parquet.outline import Outline

    if file.places is not None:
        with suppress(IrregularError), open_ranges(file.source, checked=False) as ranges:
            return replace(file, outline=Outline.of(ranges, file.footer, file.leaves, schema))
    return file


def _key_types(footers: Sequence[Findings]) -> dict[str, pa.DataType]:
    types, categories = hive_types([footer.file.keys for footer in footers]), footers[0].remarks.categories
    return {name: as_category(type) if name in categories else type for name, type in types.items()}


def _matched(
    distinct: Sequence[Findings], key_types: Mapping[str, pa.DataType]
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


def _lacks(distinct: Sequence[Findings], types: Mapping[str, pa.DataType]) -> Iterator[tuple[str, ColtileError]]:
    unreported = dict(types)
    for footer in distinct:
        for name in footer.lacking(unreported):
            del unreported[name]
            problem = f"{footer.file.source.location} lacks column {name!r}: read it as null there with "
            message = Message(problem, Remedy("missing_columns", "null"), ", or leave out the file or the column")
            yield name, ColumnNotFoundError(message)


def _settle_decimals(footers: Sequence[Findings], types: dict[str, pa.DataType]) -> dict[str, str]:
    """Change the types of the decimals that need it. Returns the doubts about the others."""
    wide = {name for footer in footers for name in footer.reaches if name in types}
    reaches = {name: [each.reaches[name] for each in footers if name in each.reaches] for name in sorted(wide)}
    return settle(types, reaches, {name for name in wide if any(each.has_fractions(name) for each in footers)})
