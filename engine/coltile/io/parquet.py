"""Learn what Parquet files hold from their footers, and stream their rows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from coltile.arrow import single_column
from coltile.batch import Batch
from coltile.dtypes import LABELS, admit, kind_of, widen
from coltile.errors import ColtileError, ColumnNotFoundError, ColumnTypeError, DataError
from coltile.io.files import Location, SourceFile, for_each_file, storage_errors
from coltile.io.hive import Keys, hive_keys, hive_types
from coltile.joining import batch_from_arrow, clip
from coltile.kernels import Backend
from coltile.limits import MAX_COLUMNS, check_limit

_READ_BUFFER_BYTES = 1 << 16
_PAGE_BYTES = 1 << 20
_SMALL_PAGE_WRITERS = re.compile("parquet-(cpp|mr|rs)|polars", re.IGNORECASE)
UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
"""How pandas stores row labels that nobody named. As a feature they would leak the row order."""


class ColumnSize(NamedTuple):
    open_bytes: int
    """What reading the column holds whatever the batch size: its pages and its dictionary."""
    label_bytes: int = 0
    """The mean length of a string."""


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


@contextmanager
def _opened(location: Location, **options: Any) -> Iterator[pq.ParquetFile]:
    """Open a file so that memory does not grow with its row groups. Spark's INT96 times are microseconds."""
    fs, path = location.fs, location.path
    with storage_errors("read", location):
        handle = pa.OSFile(path) if location.local else fs.open(path, "rb", cache_type="none")
    try:
        with handle:
            yield pq.ParquetFile(
                handle,
                pre_buffer=False,
                buffer_size=_READ_BUFFER_BYTES if location.local else _PAGE_BYTES,
                coerce_int96_timestamp_unit="us",
                page_checksum_verification=True,
                **options,
            )
    except (ColtileError, MemoryError):
        raise
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"cannot read {location} as Parquet: {error}") from error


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
            if (wider := widen(types.setdefault(name, type), type)) is not None:
                types[name] = wider
            elif name not in problems:
                other = next(f for f in distinct if name in f.types or name in f.file.keys).file.source.location
                problems[name] = ColumnTypeError(
                    f"column {name!r} has type {type} in {footer.file.source.location} but {types[name]} in "
                    f"{other}: rewrite one of them, or leave the column out with select()"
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
        with _opened(source.location) as file:
            metadata, types = file.metadata, self._types(file.schema_arrow, source.location)
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            sizes = _column_sizes(file, groups, types) if metadata.num_rows else {}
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


def flat_types(schema: pa.Schema, origin: str) -> dict[str, pa.DataType]:
    """The types that an outside table's columns have in coltile."""
    check_limit(f"columns in {origin}", len(schema), MAX_COLUMNS)
    types: dict[str, pa.DataType] = {}
    for name, type in zip(schema.names, schema.types, strict=True):
        if name in types:
            raise DataError(f"{origin} has two columns named {name!r}: rename one")
        types[name] = admit(type)
    return types


def _column_sizes(
    file: pq.ParquetFile, groups: Sequence[pq.RowGroupMetaData], types: Mapping[str, pa.DataType]
) -> dict[str, ColumnSize]:
    # DuckDB and fastparquet write a whole column chunk as one page.
    small_pages = _SMALL_PAGE_WRITERS.search(file.metadata.created_by or "")
    longest = [max(groups, key=lambda group: group.num_rows)]
    sizes = {}
    for name, leaf in _leaves(file, types).items():
        labelled = kind_of(types[name]) in LABELS
        open_bytes = label_bytes = 0
        for group in groups if labelled else longest:
            chunk = group.column(leaf)
            size, stored = chunk.total_uncompressed_size, chunk.total_compressed_size
            width = size // max(group.num_rows, 1) + 1
            if labelled and chunk.is_stats_set and chunk.statistics.has_min_max:
                # A dictionary page hides the length of strings that the later pages spell out.
                width = max(width, (len(chunk.statistics.min_raw) + len(chunk.statistics.max_raw)) // 2)
            # Writers close a page at 1 MiB, but look only every 1,024 values.
            held = min(size, 2 * max(_PAGE_BYTES, 1024 * width)) if small_pages else size
            open_bytes = max(open_bytes, (3 if labelled else 2) * held + min(stored, _READ_BUFFER_BYTES))
            label_bytes = max(label_bytes, width if labelled else 0)
        sizes[name] = ColumnSize(open_bytes, label_bytes)
    return sizes


def _leaves(file: pq.ParquetFile, types: Mapping[str, pa.DataType]) -> dict[str, int]:
    """Where the flat ones among some columns are. pyarrow's own lookup takes a dot in a name for nesting."""
    paths = file.reader.column_paths
    return {path[0]: leaf for leaf, path in enumerate(paths) if len(path) == 1 and path[0] in types}


def read_file(
    file: ParquetFile, span: range, types: Mapping[str, pa.DataType], backend: Backend, batch_rows: int
) -> Iterator[Batch]:
    """The rows of the file in `span`, which may reach outside it, as batches of the columns in `types`."""
    file.source.check_unchanged()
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
    for batch in clip(_decode(file.source.location, groups, types, backend, batch_rows), starts[groups[0]], span):
        yield batch.adding({name: batch.repeated(single) for name, single in constants.items()})
        del batch
    file.source.check_unchanged()


def _decode(
    location: Location, groups: Sequence[int], types: Mapping[str, pa.DataType], backend: Backend, batch_rows: int
) -> Iterator[Batch]:
    with _opened(location) as file:
        leaves = _leaves(file, types)
        text = [leaf for name, leaf in leaves.items() if kind_of(types[name]) in LABELS]
        coded = [leaf for leaf in text if all(_few_labels(file.metadata.row_group(g).column(leaf)) for g in groups)]
        if not coded:
            yield from _read_groups(file, groups, leaves, types, backend, batch_rows, location)
            return
    with _opened(location, metadata=file.metadata, read_dictionary=coded) as file:
        yield from _read_groups(file, groups, leaves, types, backend, batch_rows, location)


def _few_labels(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether to read strings as a dictionary. That grows over a row group, so it must be known to stay small."""
    # A spelled-out string takes at least four bytes, and a dictionary's index at most two and a half.
    small = (
        chunk.total_uncompressed_size < 3 * chunk.num_values and chunk.total_uncompressed_size < 16 * _PAGE_BYTES
    )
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
