"""Open what a command is given: its cluster, Parquet as it is, and CSV by way of a temporary store."""

import logging
import posixpath
import secrets
import signal
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from multiprocessing import resource_tracker
from typing import Any

import dask

from coltile.cli.commands import SiteFlags, SourceFlags
from coltile.cluster.settings import Settings
from coltile.dataset import Dataset
from coltile.devices import sees_gpu
from coltile.errors import ArgumentError, ClusterError, optional_module
from coltile.io.csv import IfPresent, type_for
from coltile.io.filesystem import CSV_NAME, PARQUET_NAME, Location, SourceFile, storage_errors
from coltile.io.filesystem.finding import find_files
from coltile.io.filesystem.web import without_query
from coltile.io.store.manifest import newest_generation
from coltile.models.preparation import Preparation
from coltile.readers import import_csv, open_store, read_delta, read_parquet
from coltile.types.dtypes import kind_of, value_type
from coltile.types.schema import Schema


def settings_of(flags: SiteFlags) -> Settings:
    return Settings.of(flags.device, flags.memory, None)


@contextmanager
def connected(flags: SiteFlags) -> Iterator[None]:
    """Within it, jobs run in this process, or on the cluster that the flags start or name."""
    device = settings_of(flags).device
    if flags.scheduler is None and flags.workers is None:
        yield
        return
    from distributed import Client

    # Dask logs each failure with a traceback, and the job then raises it anyway.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    with ExitStack() as stack:
        target = flags.scheduler
        if target is None:
            with _interrupts_blocked():
                target = stack.enter_context(_local_cluster(flags.workers, device))
        try:
            # A default Client that fails to start can stay the default.
            client = stack.enter_context(Client(target, set_as_default=False))
        except (OSError, TypeError, ValueError) as error:
            raise ClusterError(f"cannot reach a scheduler at {target}: {error}") from error
        with dask.config.set(scheduler=client):
            yield


def _local_cluster(workers: int | None, device: str) -> Any:
    from distributed import LocalCluster

    cluster = optional_module("dask_cuda", "cuda13").LocalCUDACluster if sees_gpu(device) else LocalCluster
    return cluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
    )


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """Processes started here never see Ctrl-C, which a terminal sends to all. The command stops them itself."""
    # Starting the tracker unblocks the signal, so it must be running already.
    resource_tracker.ensure_running()
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


class Files:
    """Sources that have been found, and whose flags suit their kind. None has been read."""

    def __init__(self, flags: SourceFlags) -> None:
        if flags.delta and (len(flags.sources) > 1 or flags.csv):
            raise ArgumentError("--delta takes one source, the table's folder, and no CSV flags")
        self._flags = flags
        self.found = [] if flags.delta else find_files(flags.sources)
        self.csv = _are_csv(self.found, bool(flags.csv))
        if self.csv and flags.missing_columns != "error":
            raise ArgumentError("--missing-columns is for Parquet files")

    def parquet(self) -> Dataset:
        flags = self._flags
        if flags.delta:
            return read_delta(flags.sources[0], **flags.options)
        return read_parquet(flags.sources, missing_columns=flags.missing_columns, **flags.options)

    def opened(self, store: Location, types: Mapping[str, Any]) -> AbstractContextManager[Dataset]:
        """CSV columns get `types` unless a flag says otherwise."""
        if not self.csv:
            return nullcontext(self.parquet())
        csv = {**self._flags.csv, "types": {**types, **self._flags.csv.get("types", {})}}
        return _imported(self._flags.sources, store, csv | self._flags.options)


def store_or_files(
    flags: SourceFlags, beside: Location, types: Mapping[str, Any]
) -> AbstractContextManager[Dataset]:
    """For a command that also takes a store as its source. CSV is converted next to `beside`."""
    first = Location.of(flags.sources[0])
    is_store = False
    # Whatever keeps a path from being listed, the reader of files has the better message.
    with suppress(OSError), storage_errors("read", first):
        is_store = len(flags.sources) == 1 and newest_generation(first.listing()) > 0
    if is_store:
        return nullcontext(open_store(flags.sources[0], **flags.options))
    return Files(flags).opened(beside, types)


def flag_names(given: Sequence[str] | None, known: Collection[str]) -> list[str]:
    """A comma separates names, unless it is part of a column's name."""
    names = (name for text in given or () for name in ([text] if text in known else text.split(",")))
    return list(dict.fromkeys(names))


def check_store_name(dest: Location) -> None:
    if CSV_NAME.search(dest.path) or PARQUET_NAME.search(dest.path):
        raise ArgumentError(f"the last path is the store to write, a folder: {dest} is named like a source")


def _are_csv(files: Sequence[SourceFile], csv_flags: bool) -> bool:
    """Names decide. A name that says nothing is Parquet's, unless a CSV flag was given."""
    csv, parquet = (
        [file.location for file in files if pattern.search(without_query(file.location.path))]
        for pattern in (CSV_NAME, PARQUET_NAME)
    )
    if csv and parquet:
        raise ArgumentError(f"the sources mix text and Parquet, as in {csv[0]} and {parquet[0]}: name one kind")
    if csv_flags and parquet:
        raise ArgumentError(f"{parquet[0]} is Parquet: leave out the CSV flags")
    return bool(csv) or csv_flags


def implied_types(expected: Schema) -> dict[str, Any]:
    """The types that CSV columns must be read as to fit a store or its bins, whatever the new rows look like.

    None leaves a type to be found, and gives only the spelling of the name.
    """
    kept = {name: value_type(type) for name, type in expected.types.items() if name not in expected.bins}
    readable = ("text", "int", "float", "bool", "time", "instant")
    typed = {name: type for name, type in kept.items() if kind_of(type) in readable}
    return {name: type_for(feature) for name, feature in expected.bins.items()} | typed


def input_types(expected: Schema, preparation: Preparation, prepared: bool | None) -> dict[str, Any]:
    """As `implied_types`, for files that may have the columns from which the features were made."""
    plain_features = expected.bins.keys() - preparation.recipes.keys()
    sources = {name: type for name, type in preparation.types.items() if name not in plain_features}
    inputs = {name: "string" if kind_of(type) == "text" else None for name, type in sources.items()}
    types = inputs | implied_types(expected) if prepared else implied_types(expected) | inputs
    optional = {*inputs, *preparation.recipes}
    return {name: IfPresent(type) if type and name in optional else type for name, type in types.items()}


@contextmanager
def _imported(sources: Sequence[str], dest: Location, options: Mapping[str, Any]) -> Iterator[Dataset]:
    """The CSV files as a store that lies beside the destination, since the workers are known to see that place."""
    parent, name = posixpath.split(dest.path.rstrip("/"))
    # The dot hides it from a reader of the folder, which may hold the sources too.
    scratch = Location(dest.fs, posixpath.join(parent or name, f".{name}-csv-{secrets.token_hex(4)}"))
    try:
        yield import_csv(sources, str(scratch), **options)
    finally:
        with suppress(FileNotFoundError):
            # Outside a local folder, fsspec would take brackets in the path for a pattern.
            for path in [] if scratch.local else scratch.fs.find(scratch.path):
                scratch.fs.rm_file(path)
            scratch.fs.rm(scratch.path, recursive=True)
