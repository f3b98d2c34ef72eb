"""Read the footers of some Parquet files, and match their columns by name."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa

from coltile.errors import LEAVE_OUT, ColtileError, ColumnNotFoundError, ColumnTypeError, DataError, Message, Remedy
from coltile.expr.recording import joint_recipe
from coltile.io.filesystem import SourceFile, for_each_file
from coltile.io.parquet.file import ParquetFile
from coltile.io.parquet.footers import ColumnSize, FileMetadata, Footers, Naming
from coltile.io.parquet.hints import Keys, as_category, hive_keys, hive_types
from coltile.table.exchange import settle
from coltile.types.dtypes import common_type, is_ordered, kind_of, with_wide_index
from coltile.types.lineage import Recipe, recipes_from_json


@dataclass(frozen=True)
class TableMetadata:
    """Files whose columns have been matched by name."""

    files: tuple[ParquetFile, ...]
    types: Mapping[str, pa.DataType]
    sizes: Mapping[str, ColumnSize]
    footer_bytes: int
    problems: Mapping[str, ColtileError]
    """The error to raise if a result turns out to need the column."""
    index_columns: Collection[str] = ()
    recipes: Mapping[str, Recipe | None] = field(default_factory=dict)
    draws: Mapping[str, frozenset[int]] = field(default_factory=dict)


class Catalog(NamedTuple):
    """What a table's log says, in place of what the files and their folders suggest."""

    types: Mapping[str, pa.DataType]
    keys: Sequence[Keys]
    """For each file. They count even where it stores such a column."""
    name_of: Naming


def read_metadata(
    sources: Sequence[SourceFile], fill_missing: bool = False, catalog: Catalog | None = None
) -> TableMetadata:
    """Read the footers. Files without rows have a say in the columns only when no file has any."""
    all_keys = catalog.keys if catalog else [hive_keys(source.folders) for source in sources]
    given = list(zip(sources, all_keys, strict=True))
    # A log names only files that have rows, so an empty one there is damaged.
    given = [(source, keys) for source, keys in given if source.size != 0 or catalog] or given
    footers, distinct = _read(given, catalog.name_of if catalog else str)
    if not catalog and (respelled := _respellings(distinct)):
        given = [(source, {respelled.get(name, name): keys[name] for name in keys}) for source, keys in given]
        footers, distinct = _read(given, lambda name: respelled.get(name, name))
    types, problems = (dict(catalog.types), {}) if catalog else _matched(distinct, _key_types(footers))
    files = tuple(footer.file for footer in footers)
    if fill_missing:
        files = tuple(
            replace(each.file, keys=each.file.keys | dict.fromkeys(each.lacking(types))) for each in footers
        )
    else:
        problems = dict(_lacks(distinct, types)) | problems
    problems |= _encrypted(footers)
    sizes = dict.fromkeys(types, ColumnSize(0))
    for footer in footers:
        for name in footer.sizes.keys() & sizes.keys():
            sizes[name] = sizes[name].joined(footer.sizes[name])
    if len(footers) > 1:
        types = {name: with_wide_index(type) for name, type in types.items()}
    # The order of text categories is that of their dictionary page.
    unordered = {name: type for name, type in types.items() if is_ordered(type) and sizes[name].is_spelled_out}
    types |= {name: pa.dictionary(type.index_type, type.value_type) for name, type in unordered.items()}
    _settle_decimals(footers, types)
    index_columns = {name for footer in distinct for name in footer.hints.index_columns}
    footer_bytes = max(footer.held_bytes for footer in footers)
    drawn = {pair for footer in footers for pair in footer.hints.draws}
    draws = {name: frozenset(salt for key, salt in drawn if key == name) for name, _ in drawn}
    recipes = _recipes(footers, types)
    return TableMetadata(files, types, sizes, footer_bytes, problems, index_columns, recipes, draws)


def _recipes(footers: Sequence[FileMetadata], types: Mapping[str, pa.DataType]) -> dict[str, Recipe | None]:
    """The recipes that hold for all files."""
    sides = []
    for text, footer in {footer.hints.preparation: footer for footer in footers}.items():
        try:
            sides.append(recipes_from_json(json.loads(text)))
        except (RecursionError, ValueError) as error:
            where = footer.file.source.location
            raise DataError(f"{where} has a damaged recipe, so write it again: {error}") from error
    names = {name for side in sides for name in side if name in types}
    return {name: joint_recipe(name, types[name], [side.get(name) for side in sides]) for name in names}


def _read(
    given: Sequence[tuple[SourceFile, Keys]], naming: Naming
) -> tuple[list[FileMetadata], list[FileMetadata]]:
    """The footers that count, and the first of them that has each set of columns."""
    reader = Footers(naming)
    footers = for_each_file(lambda pair: reader.read(*pair), given, given[0][0].location.local)
    footers = [footer for footer in footers if footer.file.group_rows] or footers[:1]
    distinct: dict[object, FileMetadata] = {}
    for footer in footers:
        distinct.setdefault((id(footer.types), footer.int96, *footer.file.keys), footer)
    return footers, list(distinct.values())


def _respellings(distinct: Sequence[FileMetadata]) -> dict[str, str]:
    """Names that differ only in case get the first spelling, unless some file has them as two columns."""
    first: dict[str, str] = {}
    respelled, ambiguous = dict[str, str](), set[str]()
    for footer in distinct if len(distinct) > 1 else ():
        names = [*footer.types, *footer.file.keys]
        ambiguous.update(name for name, count in Counter(map(str.lower, names)).items() if count > 1)
        respelled |= {name: first[name.lower()] for name in names if first.setdefault(name.lower(), name) != name}
    return {name: spelling for name, spelling in respelled.items() if name.lower() not in ambiguous}


def _key_types(footers: Sequence[FileMetadata]) -> dict[str, pa.DataType]:
    types, categories = hive_types([footer.file.keys for footer in footers]), footers[0].hints.categories
    return {name: as_category(type) if name in categories else type for name, type in types.items()}


def _matched(
    distinct: Sequence[FileMetadata], key_types: Mapping[str, pa.DataType]
) -> tuple[dict[str, pa.DataType], dict[str, ColtileError]]:
    """The narrowest type of each column, and the errors of those that have none."""
    types: dict[str, pa.DataType] = {}
    problems: dict[str, ColtileError] = {}
    for footer in distinct:
        keys = {key: key_types[key] for key in footer.file.keys}
        for name, type in {**footer.types, **_instants(footer, distinct), **keys}.items():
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


def _instants(footer: FileMetadata, distinct: Sequence[FileMetadata]) -> dict[str, pa.DataType]:
    """INT96 does not say whether its times are in UTC. They are where another file has the column with a zone."""

    def zoned(name: str, other: FileMetadata) -> bool:
        return getattr(other.types.get(name), "tz", None) is not None

    unsaid = (name for name in footer.int96 if not zoned(name, footer))
    return {name: pa.timestamp("us", "UTC") for name in unsaid if any(zoned(name, other) for other in distinct)}


def _encrypted(footers: Sequence[FileMetadata]) -> dict[str, ColtileError]:
    locations = {name: footer.file.source.location for footer in footers for name in footer.encrypted}
    return {
        name: DataError(Message(f"column {name!r} of {place} is encrypted: leave it out with ", LEAVE_OUT))
        for name, place in locations.items()
    }


def _lacks(
    distinct: Sequence[FileMetadata], types: Mapping[str, pa.DataType]
) -> Iterator[tuple[str, ColtileError]]:
    unreported = dict(types)
    for footer in distinct:
        for name in footer.lacking(unreported):
            del unreported[name]
            problem = f"{footer.file.source.location} lacks column {name!r}: read it as null there with "
            message = Message(problem, Remedy("missing_columns", "null"), ", or leave out the file or the column")
            yield name, ColumnNotFoundError(message)


def _settle_decimals(footers: Sequence[FileMetadata], types: dict[str, pa.DataType]) -> None:
    wide = {name for footer in footers for name in footer.reaches if name in types}
    reaches = {name: [each.reaches[name] for each in footers if name in each.reaches] for name in sorted(wide)}
    settle(types, reaches, {name for name in wide if any(each.has_fractions(name) for each in footers)})
