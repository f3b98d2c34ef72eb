"""Ask deltalake which files make up a version of a Delta table, and what its log says about them."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.errors import ArgumentError, DataError, SourceNotFoundError, optional_module
from coltile.io.filesystem import Location, Options, SourceFile, for_each_file, storage_errors
from coltile.io.filesystem.finding import exact_files
from coltile.io.parquet.hints import Keys
from coltile.io.parquet.metadata import Catalog, TableMetadata
from coltile.table.exchange import reaches_of, settle
from coltile.types.schema import flat_types

_LOG = "_delta_log"
_NUMBERED = re.compile(r"(\d{20})\..*")
_VECTORS = re.compile(r".*/deletion_vector_[0-9a-f-]+\.bin")
_FEATURES = frozenset(
    {"columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "v2Checkpoint", "vacuumProtocolCheck"}
    | {"typeWidening-preview", "variantType", "variantType-preview"}
)
"""What a table may ask of its readers. Any other feature could change the meaning of the files."""


class Snapshot(NamedTuple):
    files: list[SourceFile]
    """In the order in which they were written."""
    catalog: Catalog
    """By the names that the files use."""
    names: dict[str, str]
    """The table's name for each of those."""
    selections: dict[str, NDArray[np.bool_]]
    """For the files that have deleted rows, by path: whether each of the first rows is still there."""

    def kept_rows(self, found: TableMetadata) -> NDArray[np.bool_]:
        masks = [np.ones(sum(file.group_rows), np.bool_) for file in found.files]
        for mask, file in zip(masks, found.files, strict=True):
            selection = self.selections.get(file.source.location.path, mask)
            mask[: len(selection)] = selection[: len(mask)]
        return np.concatenate(masks)


def snapshot(table: Location, version: int | None, storage_options: Options) -> Snapshot:
    deltalake = optional_module("deltalake", "delta")
    with _log_here(table, version) as folder:
        try:
            log = deltalake.DeltaTable(folder, version=version)
            _check_readable(log, table)
            schema, actions = pa.schema(log.schema().to_arrow()), pa.table(log.get_add_actions())
            actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
            selections = _selections(log, table, folder)
        except BaseException as error:
            # A panic in Rust, as at some damaged checkpoints, has no class that can be imported.
            is_panic = type(error).__name__ == "PanicException"
            if not (is_panic or isinstance(error, deltalake.exceptions.DeltaError | OSError)):
                raise
            raise DataError(f"cannot read the log of the Delta table at {table}: {error}") from error
    is_mapped = _column_mapping(log) == "name"
    stored = {field.name: _stored_name(field) if is_mapped else field.name for field in schema}
    types = {stored[name]: type for name, type in flat_types(schema, str(table)).items()}
    values = _partition_values(actions, stored)
    settle(types, reaches_of(values))
    keys: list[Keys] = [{name: values[name][row] for name in values.column_names} for row in range(len(actions))]
    # Delta's names have no case.
    in_files = {name.lower(): name for name in types if name not in values.column_names}
    locations = [_located(path, table, storage_options) for path in actions["path"].to_pylist()]
    kept = {_located(uri, table, storage_options).path: selection for uri, selection in selections.items()}
    if strays := kept.keys() - {location.path for location in locations}:
        raise DataError(
            f"the Delta table at {table} has deleted rows in {min(strays)}, which is not among its files"
        )
    catalog = Catalog(types, keys, lambda name: in_files.get(name.lower()))
    return Snapshot(exact_files(locations), catalog, {name: shown for shown, name in stored.items()}, kept)


def _located(uri: str, table: Location, storage_options: Options) -> Location:
    """A shallow clone names the files of another table, and Hadoop spells a local one as file:/x."""
    path = re.sub("^file:/+", "file:///", unquote(uri))
    return Location.of(path, storage_options) if "://" in path else table / path


def _column_mapping(log: Any) -> str:
    """The table's setting counts only if its protocol has the feature."""
    protocol = log.protocol()
    if protocol.min_reader_version != 2 and "columnMapping" not in (protocol.reader_features or ()):
        return "none"
    return str(log.metadata().configuration.get("delta.columnMapping.mode", "none")).lower()


def _stored_name(field: pa.Field) -> str:
    return str(field.metadata[b"delta.columnMapping.physicalName"].decode())


def _check_readable(log: Any, table: Location) -> None:
    unknown = sorted(set(log.protocol().reader_features or ()) - _FEATURES)
    if _column_mapping(log) == "id":
        unknown.append("column mapping by id")
    if unknown:
        raise ArgumentError(
            f"the Delta table at {table} uses {unknown[0]}, which read_delta() cannot follow: "
            "stream it into a store with import_arrow(DeltaTable(path).scan(), dest)"
        )


def _partition_values(actions: pa.Table, stored: Mapping[str, str]) -> pa.Table:
    """A row for each file. Its folders need not spell them out."""
    values = actions.select([name for name in actions.column_names if name == "partition"]).flatten()
    return values.rename_columns([stored[name.removeprefix("partition.")] for name in values.column_names])


def _selections(log: Any, table: Location, folder: str) -> dict[str, NDArray[np.bool_]]:
    """By the file's URI, which inside the table is relative."""
    if "deletionVectors" not in (log.protocol().reader_features or ()):
        return {}
    if not table.local:
        with storage_errors("read", table):
            paths = [path for path in table.fs.find(table.path) if _VECTORS.fullmatch(path)]
        _copy(table, [path[len(table.path) :].lstrip("/") for path in paths], folder)
    vectors, root = pa.table(log.deletion_vectors()), unquote(log.table_uri)
    paths = [quote(unquote(uri).removeprefix(root)) for uri in vectors["filepath"].to_pylist()]
    selections = (selection.values.to_numpy(zero_copy_only=False) for selection in vectors["selection_vector"])
    return dict(zip(paths, selections, strict=True))


@contextmanager
def _log_here(table: Location, version: int | None) -> Iterator[str]:
    """A local folder with the table's log. deltalake's own clients would need other options than fsspec's."""
    with storage_errors("read", table):
        names = (table / _LOG).listing()
    if not (versions := [int(match[1]) for name in names if (match := _NUMBERED.fullmatch(name))]):
        raise SourceNotFoundError(f"there is no Delta table at {table}: it has no {_LOG} with a version in it")
    if version is not None and version > max(versions):
        raise ArgumentError(f"the Delta table at {table} has no version {version}: its newest is {max(versions)}")
    if table.local:
        yield Path(table.path).as_uri()
        return
    with tempfile.TemporaryDirectory(prefix="coltile-") as folder:
        _copy(table, [f"{_LOG}/{name}" for name in _needed(table / _LOG, names, version)], folder)
        yield folder


def _needed(log: Location, names: Mapping[str, int], version: int | None) -> list[str]:
    """The log from its last checkpoint on, or all of it for a version before that."""
    with storage_errors("read", log):
        last = log.fs.cat_file((log / "_last_checkpoint").path) if "_last_checkpoint" in names else b""
        sidecars = [f"_sidecars/{name}" for name in (log / "_sidecars").listing()] if "_sidecars" in names else []
    first = 0
    # It is only a hint, which may be half written or out of date.
    with suppress(ValueError, LookupError, TypeError):
        hint = json.loads(last)["version"]
        if (version is None or version >= hint) and any(
            name.startswith(f"{hint:020d}.checkpoint") for name in names
        ):
            first = hint
    return sidecars + [name for name in names if (match := _NUMBERED.fullmatch(name)) and int(match[1]) >= first]


def _copy(table: Location, names: list[str], folder: str) -> None:
    def copy(name: str) -> None:
        (target := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        with storage_errors("read", table / name):
            table.fs.get_file((table / name).path, str(target))

    for_each_file(copy, [name for name in names if ".." not in name.split("/")], local=False)
