"""Change a store atomically: write parts beside the old ones, then create the next manifest."""

import os
import posixpath
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from coltile.batch import Batch
from coltile.dtypes import label_type
from coltile.errors import ArgumentError, ColumnTypeError, DestinationExistsError, StorageError
from coltile.io.files import Location, storage_errors
from coltile.io.manifest import (
    MANIFEST_NAME,
    SAVE_FOLDER,
    Manifest,
    Part,
    manifest_name,
    newest_generation,
    read_manifest,
)
from coltile.io.part import PartFile, write_part
from coltile.schema import Schema

_MARKER = "begun"


@dataclass(frozen=True)
class Destination:
    """Where the tasks of one save put their files."""

    store: Location
    folder: str
    durable: bool
    """Whether files are flushed to the disk, as they must be before they replace or extend older data."""

    def check_shared(self) -> None:
        """Fail on a worker that does not see the folder that the client has made."""
        if not self.store.fs.exists((self.store / self.folder / _MARKER).path):
            raise self.unshared()

    def unshared(self) -> StorageError:
        return StorageError(
            f"the client and the workers do not see the same files at {self.store}, so nothing was published: "
            "save to a shared file system or an object store"
        )

    def write(self, batch: Batch, first_row: int) -> PartFile:
        # The random ending keeps a retry apart from a first attempt that is still running.
        path = f"{self.folder}/{first_row:013d}-{secrets.token_hex(6)}.arrow"
        return write_part(batch, self.store, path, self.durable)


def check_destination(store: Location, mode: str) -> int:
    """Refuse a path that a save in this mode must not write to. Returns the number of its newest manifest."""
    if mode not in ("create", "overwrite", "append"):
        raise ArgumentError(f"mode must be 'create', 'overwrite' or 'append', not {mode!r}")
    with storage_errors("read", store):
        names = store.listing()
    generation = newest_generation(names)
    if not generation and not all(SAVE_FOLDER.fullmatch(name) for name in names):
        raise DestinationExistsError(f"{store} exists and is not a coltile store: choose another path")
    if generation and mode == "create":
        raise DestinationExistsError(
            f"a store exists at {store}: overwrite it, append to it, or choose another path"
        )
    return generation


class Save:
    """One `create`, `overwrite` or `append`. Making it checks the destination and changes nothing."""

    def __init__(self, store: Location, mode: str, schema: Schema) -> None:
        self._generation = check_destination(store, mode)
        self._store, self._kept = store, Manifest(schema, {}, ())
        self._existed = store.fs.exists(store.path)
        if mode == "append":
            self._generation, self._kept = read_manifest(store)
            _check_appendable(self._kept.schema, schema, store)
        folder = f"data-{self._generation:08d}-{secrets.token_hex(8)}"
        self.destination = Destination(store, folder, durable=self._generation > 0)
        self._folder = store / folder

    @property
    def schema(self) -> Schema:
        """The columns in the order in which the store has them."""
        return self._kept.schema

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Make the folder for the parts, and remove it again unless they get published."""
        try:
            with storage_errors("write", self._store):
                self._store.fs.makedirs(self._folder.path, exist_ok=True)
                self._store.fs.pipe_file((self._folder / _MARKER).path, b"")
            yield
        except BaseException as error:
            overtaken = False
            # If the store cannot be examined now, the parts stay for a later save to clear.
            with suppress(OSError):
                overtaken = newest_generation(self._store.listing()) > self._generation
                if not overtaken or self._folder_name not in _folders_of(read_manifest(self._store)[1]):
                    self._discard()
                else:
                    overtaken = False
            if overtaken and isinstance(error, OSError):
                raise DestinationExistsError(
                    f"another writer changed the store at {self._store} first, so nothing was saved: try again"
                ) from error
            raise

    @property
    def _folder_name(self) -> str:
        return self.destination.folder

    def _discard(self) -> None:
        with suppress(FileNotFoundError):
            _remove(self._folder)
        if not self._existed and self._store.local:
            os.rmdir(self._store.path)

    def publish(self, parts: Sequence[Part], label_bytes: Mapping[str, int]) -> tuple[int, Manifest]:
        """Make the parts the store's, if they are all there and nobody else has published meanwhile."""
        old = self._kept
        label_bytes = {name: max(size, old.label_bytes.get(name, 0)) for name, size in label_bytes.items()}
        manifest = Manifest(old.schema, {**old.label_bytes, **label_bytes}, (*old.parts, *parts))
        written = {posixpath.basename(file.path): file.size for part in parts for file in part.files}
        with storage_errors("write", self._store):
            found = self._folder.listing()
            if any(found.get(name) != size for name, size in written.items()):
                raise self.destination.unshared()
            self._create(self._store / manifest_name(self._generation + 1), manifest.to_bytes())
        # The save has happened. Whatever cannot be cleared now, the next one clears.
        with suppress(OSError):
            for name in found.keys() - written.keys():
                self._store.fs.rm_file((self._folder / name).path)
        with suppress(OSError):
            self._clear_older(manifest)
        return self._generation + 1, manifest

    def _create(self, target: Location, text: bytes) -> None:
        """Create a file whole or not at all, and fail if it exists."""
        if not target.local:
            target.fs.pipe_file(target.path, text, mode="create")
            return
        draft = (self._folder / "manifest").path
        with open(draft, "wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        self._flush_folder(self._folder)
        os.link(draft, target.path)
        self._flush_folder(self._store)
        with suppress(FileNotFoundError):
            os.unlink(draft)

    def _flush_folder(self, folder: Location) -> None:
        if self.destination.durable:
            descriptor = os.open(folder.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _clear_older(self, manifest: Manifest) -> None:
        """Remove what was begun against older manifests and is not in use. Its writers can no longer win."""
        used = _folders_of(manifest)
        for name, size in self._store.listing().items():
            # An old manifest is emptied but keeps its name, or a slow writer could take that number again.
            if (match := MANIFEST_NAME.fullmatch(name)) and int(match[1]) <= self._generation and size:
                self._empty(self._store / name)
            if (match := SAVE_FOLDER.fullmatch(name)) and int(match[1]) <= self._generation and name not in used:
                _remove(self._store / name)

    def _empty(self, target: Location) -> None:
        if not target.local:
            target.fs.pipe_file(target.path, b"")
            return
        # Replaced, not truncated: a reader may be half way through it, and a backup may be a hard link to it.
        blank = (self._folder / "blank").path
        target.fs.makedirs(self._folder.path, exist_ok=True)
        target.fs.pipe_file(blank, b"")
        os.replace(blank, target.path)


def _remove(folder: Location) -> None:
    """Remove a save's folder. fsspec's own recursive removal would take brackets in the path for a pattern."""
    if folder.local:
        folder.fs.rm(folder.path, recursive=True)
        return
    for name in folder.listing():
        folder.fs.rm_file((folder / name).path)
    with suppress(OSError):
        folder.fs.rmdir(folder.path)


def _folders_of(manifest: Manifest) -> set[str]:
    return {posixpath.dirname(file.path) for part in manifest.parts for file in part.files}


def _check_appendable(old: Schema, new: Schema, store: Location) -> None:
    for name in {**old.types, **new.types}:
        if name not in old.types or name not in new.types:
            problem = f"only {'the store' if name in old.types else 'the new data'} has column {name!r}"
        elif old.bins.get(name) != new.bins.get(name):
            problem = f"column {name!r} has other bins; bin the new rows with open_store(path).bins"
        elif old.types[name] != new.types[name] and not _same_values(old.types[name], new.types[name]):
            problem = f"column {name!r} is {old.types[name]} there and {new.types[name]} here"
        else:
            continue
        raise ColumnTypeError(f"cannot append to {store}: {problem}")


def _same_values(first: object, second: object) -> bool:
    """Whether two types are stored alike, as are all strings, in a dictionary or not."""
    return label_type(first) is not None and label_type(first) == label_type(second)
