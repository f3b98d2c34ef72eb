"""Change a store atomically: write parts beside the old ones, then create the next manifest."""

import errno
import os
import posixpath
import secrets
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

from coltile.errors import ArgumentError, DestinationExistsError, StorageError
from coltile.errors.remedies import Message, Remedy
from coltile.io.files import Location, storage_errors
from coltile.io.store import clearing
from coltile.io.store.manifest import (
    OPENING_BYTES,
    SAVE_FOLDER,
    Manifest,
    begins_as_manifest,
    manifest_name,
    newest_generation,
    read_manifest,
)
from coltile.io.store.part import PartFile, fewest_runs
from coltile.io.store.part_writing import write_part
from coltile.table.batch import Batch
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

    @contextmanager
    def writer(self, ids: Mapping[str, int]) -> Iterator[Callable[[Batch, int], PartFile]]:
        """A function that makes a file of a batch, given its first row. `ids` may name other columns too.

        The disk takes one file while the next is being made, and has them all when the block ends.
        """
        flushes: list[Future[None]] = []

        @cache
        def ids_of(names: tuple[str, ...]) -> tuple[range, ...]:
            return fewest_runs(ids[name] for name in names)

        def write(batch: Batch, first_row: int) -> PartFile:
            # The random ending keeps a retry apart from a first attempt that is still running.
            path = f"{self.folder}/{first_row:013d}-{secrets.token_hex(6)}.arrow"
            file = write_part(batch, ids_of(tuple(batch.entries)), self.store, path)
            if self.durable and self.store.local:
                flushes.append(flusher.submit(_flush_file, self.store / path))
            return file

        with ThreadPoolExecutor(1, "coltile-flush") as flusher:
            yield write
        for flush in flushes:
            flush.result()


def _flush_file(location: Location) -> None:
    with storage_errors("write", location), open(location.path, "r+b", buffering=0) as file:
        os.fsync(file.fileno())


def check_destination(store: Location, mode: str) -> int:
    """Refuse a path that a save in this mode must not write to. Returns the number of its newest manifest."""
    if mode not in ("create", "overwrite", "append", "update"):
        raise ArgumentError(f"mode must be 'create', 'overwrite', 'append' or 'update', not {mode!r}")
    store.check_writable()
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
    """One change of a store. Making it checks the destination and changes nothing."""

    def __init__(self, store: Location, mode: str) -> None:
        self._generation = check_destination(store, mode)
        self._store = store
        self._created = store.local and not os.path.exists(store.path)
        self.base = Manifest.empty(Schema({}))
        """What an append or an update starts from."""
        if mode in ("append", "update"):
            self._generation, self.base = read_manifest(store)
        folder = f"data-{self._generation:08d}-{secrets.token_hex(8)}"
        self.destination = Destination(store, folder, durable=self._generation > 0)
        self._folder = store / folder
        self._in_doubt = self._published = False

    @property
    def generation(self) -> int:
        """The number of the manifest that it starts from, or of its own once that is published."""
        return self._generation + self._published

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
                if self._published or (overtaken and self._is_in_use()):
                    overtaken = False
                elif overtaken or not self._in_doubt:
                    self._discard()
            if overtaken and isinstance(error, OSError):
                raise DestinationExistsError(
                    f"another writer changed the store at {self._store} first, so nothing was saved: try again"
                ) from error
            raise

    def _is_in_use(self) -> bool:
        return self.destination.folder in clearing.folders_of(read_manifest(self._store)[1].files)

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
        self._folder.remove_folder()
        if self._created:
            os.rmdir(self._store.path)

    def publish(self, manifest: Manifest) -> None:
        """Make it the store's manifest, if its new files are all there and nobody else has published meanwhile."""
        folder = self.destination.folder
        written = [file for file in manifest.files if posixpath.dirname(file.path) == folder]
        with storage_errors("write", self._store):
            found = self._folder.listing()
            if any(found.get(posixpath.basename(file.path)) != file.size for file in written):
                raise self.destination.unshared()
            self._create(self._store / manifest_name(self._generation + 1), manifest.to_bytes())
        # The save has happened. Whatever cannot be cleared now, the next one clears.
        with suppress(OSError), storage_errors("clear", self._store):
            clearing.clear(self._folder, self._generation, self.base, manifest)

    def _create(self, target: Location, text: bytes) -> None:
        """Create a file whole or not at all, and fail if it exists."""
        if not target.local:
            # A request that fails here may still take effect there, and must then find its parts.
            self._in_doubt = True
            target.fs.pipe_file(target.path, text, mode="create")
            self._published = True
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
        self._published = True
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
