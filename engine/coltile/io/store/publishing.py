"""Change a store atomically: write parts beside the old ones, create the next manifest, and clear the rest."""

import errno
import os
import posixpath
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from coltile.columns.batch import Batch
from coltile.errors import ArgumentError, DestinationExistsError, Message, Remedy, StorageError
from coltile.io.filesystem import Location, in_doubt, storage_errors
from coltile.io.store.manifest import (
    MANIFEST_NAME,
    OPENING_BYTES,
    SAVE_FOLDER,
    Manifest,
    begins_as_manifest,
    manifest_name,
    newest_generation,
    read_manifest,
)
from coltile.io.store.part import PartFile, fewest_runs, write_part
from coltile.types.schema import Schema

_MARKER = "begun"
_NO_HARD_LINKS = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


@dataclass(frozen=True)
class Destination:
    """Where the tasks of one save put their files."""

    store: Location
    folder: str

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

        def write(batch: Batch, first_row: int) -> PartFile:
            # The random ending keeps a retry apart from a first attempt that is still running.
            path = f"{self.folder}/{first_row:013d}-{secrets.token_hex(6)}.arrow"
            file = write_part(batch, fewest_runs(ids[name] for name in batch.entries), self.store, path)
            flushes.append(flusher.submit((self.store / path).flush_file))
            return file

        with ThreadPoolExecutor(1, "coltile-flush") as flusher:
            yield write
        for flush in flushes:
            flush.result()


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
        self._created = store.missing_folders()
        self.base = Manifest.empty(Schema({}))
        """What an append or an update starts from."""
        if mode in ("append", "update"):
            self._generation, self.base = read_manifest(store)
        folder = f"data-{self._generation:08d}-{secrets.token_hex(8)}"
        self.destination = Destination(store, folder)
        self._folder, self._draft = store / folder, store / folder / "manifest"
        self._published = False
        self._in_doubt = False
        """Whether the manifest may be there, or may yet arrive, although that is not known."""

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
            if self._published or self._in_doubt:
                if isinstance(error, OSError):
                    raise in_doubt(self._store, error, "open the store and look before you save again") from error
                raise
            overtaken = False
            # If the store cannot be examined now, the parts stay for a later save to clear.
            with suppress(OSError), storage_errors("clear", self._store):
                overtaken = newest_generation(self._store.listing()) > self._generation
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
        self._folder.remove_folder()
        for folder in self._created:
            with suppress(OSError):
                os.rmdir(folder.path)

    def publish(self, manifest: Manifest) -> None:
        """Make it the store's manifest, if its new files are all there and nobody else has published meanwhile."""
        folder, text = self.destination.folder, manifest.to_bytes()
        sizes = {posixpath.basename(f.path): f.size for f in manifest.files if posixpath.dirname(f.path) == folder}
        with storage_errors("write", self._store):
            if not {_MARKER: 0, **sizes}.items() <= self._folder.listing().items():
                raise self.destination.unshared()
            if self._store.local:
                self._draft.put(text)
                self._draft.flush_file()
                self._folder.flush_folder()
            self._store.retry(lambda: self._try_to_create(text))
            for changed in (self._store, *(made.parent for made in self._created)):
                changed.flush_folder()
        # The save has happened. Whatever cannot be cleared now, the next one clears.
        with suppress(OSError), storage_errors("clear", self._store):
            _clear(self._folder, self._generation, self.base, manifest)

    def _try_to_create(self, text: bytes) -> None:
        """An error may be only a lost reply, or a client's own second attempt that met its first. So look."""
        target = self._store / manifest_name(self._generation + 1)
        may_arrive, self._in_doubt = self._in_doubt, True
        try:
            self._create(target, text)
        except Exception as error:
            try:
                found = target.fs.cat_file(target.path)
            except FileNotFoundError:
                # A request that was not refused may still take effect, and must then find its parts.
                self._in_doubt = may_arrive or not (target.local or isinstance(error, PermissionError))
                raise error from None
            if found != text and (target.local or not text.startswith(found)):
                self._in_doubt = False
                raise DestinationExistsError(f"{target} is another writer's") from error
            # If it is not whole, it was cut short, or a later save has emptied it.
            if found != text and not self._is_in_use():
                raise
        self._published = True

    def _is_in_use(self) -> bool:
        return self.destination.folder in _folders_of(read_manifest(self._store)[1].files)

    def _create(self, target: Location, text: bytes) -> None:
        """Create a file whole or not at all, and fail if it exists."""
        if not target.local:
            target.fs.pipe_file(target.path, text, mode="create")
            return
        try:
            os.link(self._draft.path, target.path)
        except OSError as error:
            # FAT and many FUSE mounts have no hard links. A rename is as atomic, but would replace a rival's file.
            if error.errno not in _NO_HARD_LINKS or os.path.lexists(target.path):
                raise
            os.rename(self._draft.path, target.path)


def _folders_of(files: Iterable[PartFile]) -> set[str]:
    return {posixpath.dirname(file.path) for file in files}


def _clear(own: Location, generation: int, old: Manifest, new: Manifest) -> None:
    """After the save whose folder is `own` has replaced manifest `generation` by `new`.

    Old manifests are emptied last, so one that is not empty tells the next save that this did not finish.
    """
    store, used = own.parent, _folders_of(new.files)
    listing = store.listing()
    matches = (MANIFEST_NAME.fullmatch(name) or SAVE_FOLDER.fullmatch(name) for name in listing)
    older = {match.string: int(match[1]) for match in matches if match and int(match[1]) <= generation}
    manifests = [name for name in older if MANIFEST_NAME.fullmatch(name) and listing[name]]
    for name in older:
        if SAVE_FOLDER.fullmatch(name) and name not in used:
            # Its writer can no longer win. It may be removing the folder too, which must not stop this.
            with suppress(OSError), storage_errors("clear", store):
                (store / name).remove_folder()

    if any(older[name] < generation for name in manifests):
        unswept = used
    else:
        # A task of the save before may have run twice, and finished late.
        recent = {name for name in used if older.get(name, generation) >= generation - 1}
        unswept = recent | (used & _folders_of(set(old.files).difference(new.files)))
    paths = {file.path for file in new.files}
    for folder in sorted(unswept):
        _sweep(store, folder, paths)

    for name in manifests:
        # An old manifest keeps its name, or a slow writer could take that number again.
        with suppress(OSError):
            _empty(store / name, own)
    if own.name not in used:
        own.remove_folder()


def _sweep(store: Location, folder: str, used: Collection[str]) -> None:
    """Remove a published folder's marker, its files of tasks that ran twice, and those with no live column."""
    location = store.inside(folder)
    for name in location.listing():
        if f"{folder}/{name}" not in used:
            location.fs.rm_file((location / name).path)


def _empty(target: Location, scratch: Location) -> None:
    if not target.local:
        target.fs.pipe_file(target.path, b"")
        return
    # Replaced, not truncated: a reader may be half way through it, and a backup may be a hard link to it.
    blank = (scratch / "blank").path
    target.fs.makedirs(scratch.path, exist_ok=True)
    target.fs.pipe_file(blank, b"")
    os.replace(blank, target.path)
