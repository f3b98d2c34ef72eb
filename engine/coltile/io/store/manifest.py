"""A store's manifest: the schema, the bins and the parts, as JSON that carries its own checksum."""

import json
import operator
import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise
from typing import Any

import pyarrow as pa
import xxhash

from coltile.errors import ColtileError, ColumnTypeError, DataError, SourceNotFoundError
from coltile.io.filesystem import PARQUET_NAME, Location, storage_errors
from coltile.io.store.part import PartFile
from coltile.limits import MAX_COLUMNS, MAX_MANIFEST_BYTES, MAX_ROWS, check_limit
from coltile.types.bins import FeatureBins, check_categories
from coltile.types.dtypes import (
    NUMBERS,
    STRINGS,
    arrow_type,
    common_type,
    dictionary_type,
    is_ordered,
    kind_of,
    type_from_json,
    type_to_json,
    value_type,
    widens,
)
from coltile.types.lineage import Lineage
from coltile.types.schema import Schema
from coltile.types.text import listed

VERSION = 3
_WITHOUT_PREPARATION = 2
"""The version of a store that has no record of it, which an earlier release would lose or leave stale."""
OPENING_BYTES = 100
MANIFEST_NAME = re.compile(r"manifest-(\d{8,})\.json")
SAVE_FOLDER = re.compile(r"data-(\d{8,})-[0-9a-f]{16}")
"""The folder of one save's files. The number is that of the newest manifest when the save began."""
_PART_PATH = re.compile(SAVE_FOLDER.pattern + r"/[0-9a-f-]+\.arrow")
_OPENING = re.compile(rb'\s*\{\s*"format":\s*"coltile",\s*"version":\s*(\d{1,9})\s*,')
_CHECKSUM = re.compile(rb'"checksum": "([0-9a-f]{16})"')
_BLANK = "0" * 16


@dataclass(frozen=True)
class Part:
    """A run of rows, and the files that hold its columns."""

    rows: int
    files: tuple[PartFile, ...]


@dataclass(frozen=True)
class Manifest:
    schema: Schema
    ids: Mapping[str, int]
    """A column that replaces another has a new id, which tells its files from those that still hold the old."""
    text_widths: Mapping[str, int]
    """For planning: the bytes of text that a row of each string column has, in its fullest part."""
    parts: tuple[Part, ...]

    def __post_init__(self) -> None:
        check_limit("rows", self.rows, MAX_ROWS)

    @classmethod
    def empty(cls, schema: Schema) -> "Manifest":
        return cls(schema, {name: id for id, name in enumerate(schema.types)}, {}, ())

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def files(self) -> Iterator[PartFile]:
        return (file for part in self.parts for file in part.files)

    def new_ids(self, names: Sequence[str]) -> dict[str, int]:
        """Ids that no column and no file has."""
        ends = [*(id + 1 for id in self.ids.values()), *(run.stop for file in self.files for run in file.ids)]
        return dict(zip(names, count(max(ends, default=0))))

    def to_bytes(self) -> bytes:
        check_categories(self.schema.bins)
        columns = [
            {"name": name, "id": self.ids[name], "type": type_to_json(type)}
            | ({"bins": self.schema.bins[name].to_dict()} if name in self.schema.bins else {})
            | ({"label_bytes": self.text_widths[name]} if name in self.text_widths else {})
            | self.schema.lineage_of(name).to_dict()
            for name, type in self.schema.types.items()
        ]
        parts = [{"rows": part.rows, "files": list(map(_file_record, part.files))} for part in self.parts]
        version = VERSION if self.schema.recipes else _WITHOUT_PREPARATION
        document = {"format": "coltile", "version": version, "checksum": _BLANK, "columns": columns, "parts": parts}
        text = json.dumps(document).encode()
        check_limit("bytes of the manifest", len(text), MAX_MANIFEST_BYTES)
        return text.replace(_BLANK.encode(), xxhash.xxh3_64_hexdigest(text).encode(), 1)


def live_columns(file: PartFile, sorted_ids: Sequence[int]) -> int:
    """How many of a manifest's columns a file holds."""
    return sum(bisect_left(sorted_ids, run.stop) - bisect_left(sorted_ids, run.start) for run in file.ids)


def manifest_name(generation: int) -> str:
    return f"manifest-{generation:08d}.json"


def newest_generation(names: Collection[str]) -> int:
    """The highest manifest number among a folder's names, or 0."""
    return max((int(match[1]) for name in names if (match := MANIFEST_NAME.fullmatch(name))), default=0)


def read_manifest(store: Location) -> tuple[int, Manifest]:
    """The number and contents of a store's newest manifest."""
    with storage_errors("read", store):
        listing = store.listing()
        while generation := newest_generation(listing):
            location = store.inside(manifest_name(generation))
            check_limit(f"bytes of {location}", listing.get(manifest_name(generation), 0), MAX_MANIFEST_BYTES)
            text = store.fs.cat_file(location.path)
            # A writer empties the manifest that it has just replaced.
            if text or newest_generation(listing := store.listing()) == generation:
                return generation, _parse(text, location)
    if not listing:
        raise SourceNotFoundError(f"there is no store at {store}")
    if any(map(PARQUET_NAME.search, listing)):
        raise SourceNotFoundError(f"{store} is not a coltile store but Parquet, which read_parquet() opens")
    raise SourceNotFoundError(
        f"{store} is not a coltile store, or its first save did not finish: it has no manifest"
    )


def begins_as_manifest(text: bytes, location: Location) -> bool:
    """Whether the first `OPENING_BYTES` of a file are a manifest's. Those of a newer format are refused."""
    opening = _OPENING.match(text)
    if opening and int(opening[1]) > VERSION:
        raise DataError(
            f"{location} has format version {int(opening[1])}, and this coltile reads up to version {VERSION}: "
            "upgrade coltile"
        )
    return bool(opening and int(opening[1]))


def _parse(text: bytes, location: Location) -> Manifest:
    begun, checksum = begins_as_manifest(text, location), _CHECKSUM.search(text, 0, OPENING_BYTES)
    try:
        if not begun or not checksum:
            raise ValueError("it does not begin as a manifest does")
        if xxhash.xxh3_64_hexdigest(text.replace(checksum[1], _BLANK.encode(), 1)) != checksum[1].decode():
            raise ValueError("it does not match its checksum")
        return _from_document(json.loads(text))
    except (ColtileError, LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise DataError(f"{location} is damaged: {error}") from error


def _file_record(file: PartFile) -> dict[str, Any]:
    return {**vars(file), "ids": [[run.start, run.stop] for run in file.ids]}


def _part_file(record: Mapping[str, Any], ids: tuple[range, ...]) -> PartFile:
    # Unknown keys are passed over, so that a later release can add one without a new version.
    size, head, tail = (operator.index(record[key]) for key in ("size", "head", "tail"))
    if not _PART_PATH.fullmatch(record["path"]):
        raise ValueError(f"{record['path']!r} is not the name of a part inside the store's folder")
    if not ids or not all(0 < len(run) <= MAX_COLUMNS for run in ids) or not 0 < head <= tail < size:
        raise ValueError(f"the record of {record['path']} is out of range")
    return PartFile(record["path"], ids, size, head, tail, record["checksum"])


def _part(record: Mapping[str, Any], version: int, sorted_ids: Sequence[int]) -> Part:
    files: list[PartFile] = []
    for file in record["files"]:
        if version == 1:
            first = files[-1].ids[0].stop if files else 0
            runs = [(first, first + file["columns"])]
        else:
            runs = file["ids"]
        files.append(_part_file(file, tuple(range(start, stop) for start, stop in runs)))
    held = sorted((run.start, run.stop) for file in files for run in file.ids)
    if any(stop > start for (_, stop), (start, _) in pairwise(held)):
        raise ValueError("a part has a column twice")
    rows = record["rows"]
    if not isinstance(rows, int) or rows < 1 or sum(live_columns(f, sorted_ids) for f in files) != len(sorted_ids):
        raise ValueError("a part has no rows, or not all columns")
    return Part(rows, tuple(files))


def _from_document(document: Mapping[str, Any]) -> Manifest:
    columns = document["columns"]
    check_limit("columns", len(columns), MAX_COLUMNS)
    types = {column["name"]: type_from_json(column["type"]) for column in columns}
    bins = {column["name"]: FeatureBins.from_dict(column["bins"]) for column in columns if "bins" in column}
    for name, type in types.items():
        if (
            not isinstance(name, str)
            or kind_of(type) == "nested"
            or (name in bins and type != arrow_type(bins[name].dtype))
        ):
            raise ValueError(f"column {name!r} cannot have type {type}")
    version = document["version"]
    ids = {
        column["name"]: place if version == 1 else operator.index(column["id"])
        for place, column in enumerate(columns)
    }
    sorted_ids = sorted(set(ids.values()))
    if len(sorted_ids) < len(columns):
        raise ValueError("two columns have one name or one id")
    parts = tuple(_part(part, version, sorted_ids) for part in document["parts"])
    text_widths = {column["name"]: int(column["label_bytes"]) for column in columns if "label_bytes" in column}
    if not all(0 <= size < 1 << 32 for size in text_widths.values()):
        raise ValueError("the size of a column's text is out of range")
    lineage = {column["name"]: Lineage.from_dict(column) for column in columns}
    return Manifest(Schema(types, bins, lineage), ids, text_widths, parts)


def appended_schema(old: Schema, new: Schema, store: Location) -> Schema:
    """The store's schema, with wider types where the new rows have them. They may be raw where it has codes."""
    _check_names(old, new, store)
    types = dict(old.types)
    for name in old.types:
        if name in new.bins and name not in old.bins:
            problem = f"column {name!r} is binned here and not there"
        elif name in new.bins and not old.bins[name].extends(new.bins[name]):
            problem = f"column {name!r} has other bins; leave it unbinned, and it gets the store's"
        elif name in old.bins:
            continue
        elif (type := _joint_type(old.types[name], new.types[name])) is None:
            problem = f"column {name!r} is {old.types[name]} there and {new.types[name]} here"
        else:
            types[name] = type
            continue
        raise ColumnTypeError(f"cannot append to {store}: {problem}")
    return replace(old, types=types)


def _check_names(old: Schema, new: Schema, store: Location) -> None:
    """Both sides at once, which shows a column that has been renamed."""
    problems = [
        f"only {side} has column {listed(names)}"
        for side, ours, theirs in (("the store", old, new), ("the new data", new, old))
        if (names := [name for name in ours.types if name not in theirs.types])
    ]
    if problems:
        raise ColumnTypeError(
            f"cannot append to {store}: {', and '.join(problems)}; an append needs the same columns"
        )


def _joint_type(old: pa.DataType, new: pa.DataType) -> pa.DataType | None:
    """The old type, unless a wider one holds all that it can. New values must then fit, each on its own."""
    if is_ordered(old) and not pa.types.is_null(new) and not (is_ordered(new) and is_read_as(new, old)):
        old = pa.dictionary(old.index_type, old.value_type)
    if is_read_as(new, old):
        return old
    if (common := common_type(old, new)) is None or kind_of(old) in STRINGS:
        return None
    if kind_of(old) in NUMBERS:
        common = value_type(common)
    return common if widens(old, common) else old


def is_read_as(written: pa.DataType, declared: pa.DataType) -> bool:
    """Whether a file's column of one type is read as the other, as are all strings, in a dictionary or not."""
    if written == declared or widens(written, declared):
        return True
    if pa.types.is_fixed_size_binary(value_type(declared)) and value_type(declared) != value_type(written):
        return False
    return dictionary_type(declared) is not None and dictionary_type(declared) == dictionary_type(written)
