"""Change a store atomically: write parts beside the old ones, then create the next manifest."""

import errno
import os
import posixpath
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import pyarrow as pa

from coltile.errors import ArgumentError, ColumnTypeError, DestinationExistsError, StorageError
from coltile.errors.remedies import Message, Remedy
from coltile.io.files import Location, storage_errors
from coltile.io.store.manifest import (
    MANIFEST_NAME,
    OPENING_BYTES,
    SAVE_FOLDER,
    Manifest,
    Part,
    begins_as_manifest,
    manifest_name,
    newest_generation,
    read_manifest,
)
from coltile.io.store.part import PartFile, write_part
from coltile.table.batch import Batch
from coltile.types.dtypes import label_type, value_type
from coltile.types.schema import Schema

_MARKER = "begun"
_NO_HARD_LINKS = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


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
        saves = [bool(SAVE_FOLDER.fullmatch(name)) for name in names]
        if generation := newest_generation(names):
            # Other programs write files such as manifest-20240131.json. A damaged store is known by its parts.
            ours = _has_manifest(store, generation, names) or any(saves)
        else:
            ours = all(saves)
    if not ours:
        raise DestinationExistsError(f"{store} exists and is not a coltile store: choose another path")
    if generation and mode == "create":
        raise DestinationExistsError(
            Message(
                f"a store exists at {store}: ",
                Remedy("mode", "overwrite", "overwrite it"),
                " or ",
                Remedy("mode", "append", "append to it"),
                ", or choose another path",
            )
        )
    return generation


def _has_manifest(store: Location, generation: int, sizes: Mapping[str, int]) -> bool:
    name = manifest_name(generation)
    opening = store.fs.cat_file((store / name).path, start=0, end=OPENING_BYTES) if sizes.get(name) else b""
    return begins_as_manifest(opening, store / name)


class Save:
    """One `create`, `overwrite` or `append`. Making it checks the destination and changes nothing."""

    def __init__(self, store: Location, mode: str, schema: Schema) -> None:
        self._generation = check_destination(store, mode)
        self._store, self._kept = store, Manifest(schema, {}, ())
        self._created = store.local and not os.path.exists(store.path)
        if mode == "append":
            self._generation, self._kept = read_manifest(store)
            old = self._kept.schema
            _check_appendable(old, schema, store)
            lineage = {name: old.lineage_of(name).beside(schema.lineage_of(name)) for name in old.types}
            self._kept = replace(self._kept, schema=old.noting(lineage))
        folder = f"data-{self._generation:08d}-{secrets.token_hex(8)}"
        self.destination = Destination(store, folder, durable=self._generation > 0)
        self._folder = store / folder
        self._in_doubt = False

    @property
    def schema(self) -> Schema:
        """The columns in the order in which the store has them."""
        return self._kept.schema

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Make the folder for the parts, and remove it again unless they get published."""
        try:
            with storage_errors("write", self._store):
                self._begin()
            yield
        except BaseException as error:
            overtaken = False
            # If the store cannot be examined now, the parts stay for a later save to clear.
            with suppress(OSError), storage_errors("clear", self._store):
                overtaken = newest_generation(self._store.listing()) > self._generation
                if overtaken and self.destination.folder in _folders_of(read_manifest(self._store)[1]):
                    overtaken = False
                elif overtaken or not self._in_doubt:
                    self._discard()
            if overtaken and isinstance(error, OSError):
                raise DestinationExistsError(
                    f"another writer changed the store at {self._store} first, so nothing was saved: try again"
                ) from error
            raise

    def _begin(self) -> None:
        fs, marker = self._store.fs, (self._folder / _MARKER).path
        if self._store.local:
            os.makedirs(self._folder.path)
        try:
            fs.pipe_file(marker, b"")
        except FileNotFoundError:
            # Not makedirs(), which on an object store would create a misspelt bucket.
            for folder in (self._store, self._folder):
                if not fs.exists(folder.path):
                    fs.mkdir(folder.path, create_parents=False)
            fs.pipe_file(marker, b"")

    def _discard(self) -> None:
        _remove(self._folder)
        if self._created:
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
        with suppress(OSError), storage_errors("clear", self._store):
            self._clear_strays(self.destination.folder, parts)
            if old.parts:
                self._clear_strays(posixpath.dirname(old.parts[-1].files[0].path), old.parts)
        with suppress(OSError), storage_errors("clear", self._store):
            self._clear_older(manifest)
        return self._generation + 1, manifest

    def _create(self, target: Location, text: bytes) -> None:
        """Create a file whole or not at all, and fail if it exists."""
        if not target.local:
            # A request that fails here may still take effect there, and must then find its parts.
            self._in_doubt = True
            target.fs.pipe_file(target.path, text, mode="create")
            return
        draft = (self._folder / "manifest").path
        with open(draft, "wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        self._flush_folder(self._folder)
        try:
            os.link(draft, target.path)
        except OSError as error:
            # FAT and many FUSE mounts have no hard links. A rename is as atomic, but would replace a rival's file.
            if error.errno not in _NO_HARD_LINKS or os.path.lexists(target.path):
                raise
            os.rename(draft, target.path)
        self._flush_folder(self._store)
        with suppress(FileNotFoundError):
            os.unlink(draft)

    def _flush_folder(self, folder: Location) -> None:
        # Windows cannot open a folder.
        if self.destination.durable and os.name == "posix":
            descriptor = os.open(folder.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _clear_strays(self, folder: str, parts: Sequence[Part]) -> None:
        """Remove the marker, and the files of tasks that ran twice, from a folder that has been published."""
        used, location = {file.path for part in parts for file in part.files}, self._store.inside(folder)
        for name in location.listing():
            if f"{folder}/{name}" not in used:
                location.fs.rm_file((location / name).path)

    def _clear_older(self, manifest: Manifest) -> None:
        """Remove what was begun against older manifests and is not in use. Its writers can no longer win."""
        used = _folders_of(manifest)
        for name, size in self._store.listing().items():
            match = MANIFEST_NAME.fullmatch(name) or SAVE_FOLDER.fullmatch(name)
            if not match or int(match[1]) > self._generation or name in used:
                continue
            # A writer that has lost may be removing its folder too, which must not keep the others from going.
            with suppress(OSError):
                if match.re is SAVE_FOLDER:
                    _remove(self._store / name)
                elif size:
                    # An old manifest keeps its name, or a slow writer could take that number again.
                    self._empty(self._store / name)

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
        if os.path.islink(folder.path):
            os.unlink(folder.path)
        shutil.rmtree(folder.path, ignore_errors=True)
        return
    for name in folder.listing():
        with suppress(FileNotFoundError):
            folder.fs.rm_file((folder / name).path)
    # Object stores have no folders, and say so in either way.
    with suppress(OSError, ValueError):
        folder.fs.rmdir(folder.path)


def _folders_of(manifest: Manifest) -> set[str]:
    return {posixpath.dirname(file.path) for part in manifest.parts for file in part.files}


def _check_appendable(old: Schema, new: Schema, store: Location) -> None:
    for name in {**old.types, **new.types}:
        if name not in old.types or name not in new.types:
            problem = f"only {'the store' if name in old.types else 'the new data'} has column {name!r}"
        elif old.bins.get(name) != new.bins.get(name):
            rebin = Remedy("store_bins", wording="bin the new rows with open_store(path).bins")
            problem = Message(f"column {name!r} has other bins; ", rebin)
        elif old.types[name] != new.types[name] and not _same_values(old.types[name], new.types[name]):
            problem = f"column {name!r} is {old.types[name]} there and {new.types[name]} here"
        else:
            continue
        raise ColumnTypeError(Message(f"cannot append to {store}: ", problem))


def _same_values(old: pa.DataType, new: pa.DataType) -> bool:
    """Whether the new type is stored like the old and fits it, as do all strings, in a dictionary or not."""
    if pa.types.is_fixed_size_binary(value_type(old)) and value_type(old) != value_type(new):
        return False
    return label_type(old) is not None and label_type(old) == label_type(new)
