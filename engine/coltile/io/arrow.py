"""Turn what other libraries hold into an Arrow table, or into a stream that is read a little at a time."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from coltile.errors import ArgumentError, ColtileError, ColumnTypeError, DataError
from coltile.io.filesystem import Location, Options, storage_errors
from coltile.io.parquet.hints import range_array, range_indexes
from coltile.table.exchange import Reach, frame_to_arrow, reaches_of, settle, with_named_index
from coltile.types.dtypes import admit, common_type, kind_of, with_wide_index
from coltile.types.schema import as_names

_FILE_MAGIC, _PARQUET_MAGIC = b"ARROW1", b"PAR1"
_GUESSED_VALUE_BYTES = 16
_BATCH_ROWS = range(1 << 10, 1 << 17)


class Stream(NamedTuple):
    schema: pa.Schema
    batches: Iterator[pa.RecordBatch]
    origin: str


def _is(data: Any, module: str, *classes: str) -> bool:
    """Nothing can be an instance of a library that has not been imported."""
    return module in sys.modules and isinstance(data, tuple(getattr(sys.modules[module], each) for each in classes))


def whole_table(data: Any, caller: str) -> pa.Table:
    if isinstance(data, Mapping):
        return _from_arrays(data)
    _require_stream(data, caller)
    try:
        if _is(data, "pandas", "DataFrame"):
            return frame_to_arrow(with_named_index(data))
        table = data if isinstance(data, pa.Table) else pa.RecordBatchReader.from_stream(data).read_all()
    except _UNCONVERTIBLE as error:
        raise ColumnTypeError(f"cannot read this {type(data).__name__} as an Arrow table: {error}") from error
    for name, index in range_indexes(table.schema.metadata, table.column_names).items():
        if len(index) == len(table):
            table = table.append_column(name, range_array(index, 0, len(table)))
    return table


def _require_stream(data: Any, caller: str) -> None:
    if not hasattr(data, "__arrow_c_stream__"):
        lazy = _is(data, "polars", "LazyFrame") or _is(data, "pyarrow.dataset", "Dataset", "Scanner")
        raise ColumnTypeError(
            f"{caller}() takes a table with __arrow_c_stream__ or a mapping of arrays, not {type(data).__name__}"
            + (": stream it into a store with import_arrow()" if lazy else "")
        )


def _from_arrays(arrays: Mapping[str, Any]) -> pa.Table:
    columns = {name: _array(name, arrays[name]) for name in as_names(arrays)}
    for name, column in columns.items():
        if len(column) != len(columns[first := next(iter(columns))]):
            raise ArgumentError(
                f"column {name!r} has {len(column):,} rows, and {first!r} has {len(columns[first]):,}"
            )
    return pa.table(columns)


def _array(name: str, values: Any) -> Any:
    try:
        # Arrow would take a text for its letters, and a set in any order.
        if isinstance(values, str | bytes | Mapping | Set):
            raise TypeError(f"it is a {type(values).__name__}")
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return values
        if _is(values, "pandas", "Series", "Index", "Categorical") or hasattr(values, "__arrow_array__"):
            return pa.array(values)
        if hasattr(values, "__arrow_c_stream__"):
            return pa.chunked_array(values)
        return pa.array(np.asanyarray(values) if hasattr(values, "__array__") else values)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise ColumnTypeError(f"column {name!r} must be a one-dimensional array on the host: {error}") from error


@contextmanager
def open_stream(data: Any, batch_bytes: int, storage_options: Options) -> Iterator[Stream]:
    """Where the producer lets its batches be sized, they are of about `batch_bytes`."""
    with ExitStack() as stack:
        if isinstance(data, str | os.PathLike):
            location = Location.of(data, storage_options)
            reader, shown = _from_file(location, stack), str(location)
        else:
            with _producer_errors(shown := f"this {type(data).__name__}"):
                reader = _reader(data, batch_bytes)
        try:
            yield Stream(reader.schema, _batches(reader, shown), shown)
        finally:
            # A scanner repeats the error that it has already given.
            with suppress(pa.ArrowException, OSError):
                reader.close()


@contextmanager
def _producer_errors(shown: str) -> Iterator[None]:
    """Every library has errors of its own, which a stream passes on as any of Arrow's."""
    try:
        yield
    except Exception as error:
        # Arrow runs out of memory for a size that is damaged.
        if isinstance(error, ColtileError | MemoryError) and not isinstance(error, pa.ArrowException):
            raise
        raise DataError(f"cannot read {shown}: {error}") from error


def _batches(reader: pa.RecordBatchReader, shown: str) -> Iterator[pa.RecordBatch]:
    with _producer_errors(shown):
        for records in reader:
            # Kernels trust offsets and indices, and Arrow's readers do not check them.
            records.validate(full=True)
            yield records
            del records


def _reader(data: Any, batch_bytes: int) -> pa.RecordBatchReader:
    def rows_for(columns: int) -> int:
        return min(max(batch_bytes // max(_GUESSED_VALUE_BYTES * columns, 1), _BATCH_ROWS.start), _BATCH_ROWS.stop)

    if _is(data, "duckdb", "DuckDBPyRelation"):
        return data.to_arrow_reader(rows_for(len(data.columns)))
    if _is(data, "polars", "LazyFrame"):
        return pa.RecordBatchReader.from_stream(
            data.collect_batches(chunk_size=rows_for(len(data.collect_schema())))
        )
    if _is(data, "pyarrow.dataset", "Dataset"):
        data = _frugal_scanner(data, rows_for(len(data.schema)))
    if _is(data, "pyarrow.dataset", "Scanner"):
        return data.to_reader()
    if isinstance(data, pa.ipc.RecordBatchFileReader):
        return _in_turn(data)
    if isinstance(data, Mapping) or _is(data, "pandas", "DataFrame"):
        data = whole_table(data, "import_arrow")
    _require_stream(data, "import_arrow")
    return pa.RecordBatchReader.from_stream(data)


def _frugal_scanner(dataset: Any, batch_rows: int) -> Any:
    """With its defaults, a scanner holds several whole files."""
    module, options = sys.modules["pyarrow.dataset"], {}
    if isinstance(getattr(dataset, "format", None), module.ParquetFileFormat):
        options["fragment_scan_options"] = module.ParquetFragmentScanOptions(
            pre_buffer=False, use_buffered_stream=True
        )
    return dataset.scanner(
        batch_size=batch_rows, use_threads=False, batch_readahead=0, fragment_readahead=0, **options
    )


def _in_turn(file: pa.ipc.RecordBatchFileReader) -> pa.RecordBatchReader:
    return pa.RecordBatchReader.from_batches(file.schema, map(file.get_batch, range(file.num_record_batches)))


def _from_file(location: Location, stack: ExitStack) -> pa.RecordBatchReader:
    """Arrow's file format, which Feather is, or its stream format. A memory map would stay resident."""
    with storage_errors("read", location):
        file = stack.enter_context(pa.OSFile(location.path) if location.local else location.fs.open(location.path))
        opening = file.read(len(_FILE_MAGIC))
        file.seek(0)
    if opening.startswith(_PARQUET_MAGIC):
        raise DataError(f"{location} is not an Arrow IPC file but Parquet, which read_parquet() opens")
    try:
        return _in_turn(pa.ipc.open_file(file)) if opening == _FILE_MAGIC else pa.ipc.open_stream(file)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"cannot read {location} as an Arrow IPC file: {error}") from error


_UNCONVERTIBLE = (pa.ArrowException, ValueError, TypeError, OverflowError)


class Seen(NamedTuple):
    """What one partition holds in a column."""

    type: pa.DataType
    reaches: list[Reach]


def seen_in(keys: Sequence[Any], frame: Any) -> dict[str, Seen]:
    """Of those columns that have values of one type. The others are refused if they are ever read."""
    seen = {}
    for key in keys:
        with suppress(KeyError, *_UNCONVERTIBLE):
            table = frame_to_arrow(frame[[key]])
            if table[0].null_count < len(table):
                seen[str(key)] = Seen(with_wide_index(admit(table[0].type)), reaches_of(table).get(str(key), []))
    return seen


def seen_types(partitions: Sequence[Mapping[str, Seen]]) -> dict[str, pa.DataType]:
    """For the columns that have turned out not to be text. Where types conflict, the first stands."""
    types: dict[str, pa.DataType] = {}
    reaches: dict[str, list[Reach]] = {}
    for name, seen in (item for partition in partitions for item in partition.items()):
        types[name] = common_type(types.setdefault(name, seen.type), seen.type) or types[name]
        reaches.setdefault(name, []).extend(seen.reaches)
    settle(types, reaches)
    return {name: type for name, type in types.items() if kind_of(type) != "text"}


class Measures(NamedTuple):
    """Of a Dask frame's partition."""

    rows: int
    row_bytes: dict[str, int]
    head: frozenset[int]


def measured(names: Collection[str], frame: Any) -> Measures:
    """The bytes in a row are those of some columns."""
    columns = {str(key): frame.iloc[:, place] for place, key in enumerate(frame.columns) if str(key) in names}
    sizes = {name: int(column.memory_usage(index=False, deep=True)) for name, column in columns.items()}
    return Measures(len(frame), {name: size // max(len(frame), 1) for name, size in sizes.items()}, head_of(frame))


def head_of(frame: Any) -> frozenset[int]:
    """A hash of each column that varies in a partition's top left corner. Other rows would change them all."""
    corner = frame.iloc[:32, :8]
    corner = corner.to_pandas() if hasattr(corner, "to_pandas") else corner
    columns = (list(map(str, column.dropna().tolist())) for _, column in corner.items())
    return frozenset(xxhash.xxh3_64_intdigest(ascii(texts).encode()) for texts in columns if len(set(texts)) > 1)


def partition_to_arrow(frame: Any, rows: range, types: Mapping[str, pa.DataType]) -> pa.Table:
    """Some rows and columns of a Dask frame's partition. Text is never made of other values, nor they of text."""
    positions = {str(key): place for place, key in enumerate(frame.columns)}
    try:
        table = frame_to_arrow(frame.iloc[rows.start : rows.stop, [positions[name] for name in types]])
    except (KeyError, *_UNCONVERTIBLE) as error:
        raise DataError(f"a partition of the Dask frame lacks a column, or mixes types in one: {error}") from error
    for (name, type), column in zip(types.items(), table.columns, strict=True):
        if (kind_of(type) == "text") != (kind_of(admit(column.type)) == "text") and column.null_count < len(column):
            raise DataError(
                f"column {name!r} of the Dask frame is {type}, but {column.type} in one partition: give it one "
                "dtype with astype()"
            )
    return table
