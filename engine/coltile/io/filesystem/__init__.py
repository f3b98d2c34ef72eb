"""Resolve paths and URLs, act on the files there, and tell when one has changed."""

import errno
import os
import posixpath
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, TypeAlias, TypeVar

import xxhash
from fsspec import AbstractFileSystem
from fsspec.core import split_protocol, url_to_fs
from fsspec.implementations.local import LocalFileSystem

from coltile.errors import ArgumentError, ColtileError, DataError, SourceNotFoundError, StorageError, warn
from coltile.io.filesystem import web

PathLike: TypeAlias = str | os.PathLike[str]
Options: TypeAlias = Mapping[str, Any] | None
T = TypeVar("T")
R = TypeVar("R")
TAIL_BYTES = 1 << 16
"""What pyarrow reads of a Parquet file in the hope that it holds the whole footer."""
_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6)
_COPY_PAUSES = (*_PAUSES, *[3.0] * 200)
_CANNOT_FLUSH = (errno.EINVAL, errno.EBADF, errno.EACCES, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
"""From Windows and some mounts, which cannot flush a folder, and for a folder that may not be listed."""
_PASSWORD = re.compile(r"(?<=://)([^/:@]*):[^/]*@")


@dataclass(frozen=True)
class Location:
    """A path on a file system. Local paths are absolute, since workers have other working folders."""

    fs: AbstractFileSystem
    path: str

    @classmethod
    def of(cls, path: PathLike, storage_options: Options = None) -> "Location":
        if not isinstance(path, str | os.PathLike) or not (text := os.fspath(path)):
            raise ArgumentError(f"{path!r} is not a path or URL")
        if "://" not in text:
            fs = LocalFileSystem()
            return cls(fs, fs._strip_protocol(os.path.abspath(os.path.expanduser(text))))
        try:
            return cls(*_connect(text, dict(storage_options or {})))
        except (ImportError, TypeError, ValueError) as error:
            raise ArgumentError(f"cannot open {_shown(text)}: {error}") from error
        except Exception as error:
            # Some file systems connect at once, and have errors of their own.
            raise StorageError(errno.EIO, f"cannot open {_shown(text)}: {error}") from error

    @property
    def local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def concurrent(self) -> bool:
        """Whether requests gain from being made side by side."""
        return bool(self.fs.async_impl)

    @property
    def http(self) -> bool:
        return web.is_web(self.path)

    def check_writable(self) -> None:
        if self.http:
            raise ArgumentError(f"cannot write to {self}, since HTTP is only for reading: write to a folder")

    def fetch(self, wanted: range, size: int) -> bytes:
        """Some bytes of a file of `size` bytes, in one request."""
        with storage_errors("read", self):
            if self.http:
                data = web.fetch(self.fs, self.path, wanted, size)
            else:
                data = self.fs.cat_file(self.path, start=wanted.start, end=wanted.stop)
        if len(data) != len(wanted):
            raise DataError(f"{self} is damaged or has changed: it does not have the bytes that it should")
        return data

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return Location(self.fs, posixpath.dirname(self.path.rstrip("/")))

    def __str__(self) -> str:
        return self.path if self.local else _shown(self.fs.unstrip_protocol(self.path))

    def listing(self) -> Mapping[str, int]:
        """The names in this folder, with their sizes. Empty if there is no such folder."""
        if self.http:
            return web.Links(self.fs, self.path)
        try:
            found = self.fs.ls(self.path, detail=True)
        except FileNotFoundError:
            return {}
        # An object store may list the marker of the folder itself, with or without a slash.
        sizes = {info["name"].rstrip("/"): info["size"] for info in found}
        if not self.local and not sizes.get(own := self.path.rstrip("/")):
            sizes.pop(own, None)
        return {posixpath.basename(path): size for path, size in sizes.items()}

    def missing_folders(self) -> list["Location"]:
        """This local folder and those above it, as far as they do not exist."""
        if not self.local or os.path.exists(self.path):
            return []
        return [self, *self.parent.missing_folders()]

    def flush_file(self) -> None:
        """Wait until a local file is on the disk."""
        if self.local:
            with storage_errors("write", self), open(self.path, "r+b", buffering=0) as file:
                os.fsync(file.fileno())

    def flush_folder(self) -> None:
        """Wait until the names in a local folder are on the disk."""
        if not self.local:
            return
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in _CANNOT_FLUSH:
                raise

    def retry(self, change: Callable[[], R]) -> R:
        """Make a change that can be repeated. On a remote file system, a failure may be passing."""
        for pause in () if self.local else _PAUSES:
            try:
                with storage_errors("write", self):
                    return change()
            except StorageError:
                time.sleep(pause)
        with storage_errors("write", self):
            return change()

    def put(self, data: bytes) -> None:
        """Write a small file, and the folders above it if they are missing."""
        try:
            self.fs.pipe_file(self.path, data)
        except FileNotFoundError:
            # An object store has no folders, so there it is the bucket that is misspelt.
            if self.concurrent:
                raise
            self.fs.makedirs(posixpath.dirname(self.path), exist_ok=True)
            self.fs.pipe_file(self.path, data)

    def move(self, target: "Location", size: int) -> None:
        """Move a file. On an object store, fsspec's own mv() would take brackets in the path for a pattern."""
        if self.local:
            return os.replace(self.path, target.path)
        try:
            self.fs.cp_file(self.path, target.path)
        except NotImplementedError:
            self.fs.mv(self.path, target.path)
            return None
        # Azure only starts a copy, and its target is empty until that has ended.
        for pause in _COPY_PAUSES:
            with suppress(FileNotFoundError):
                if self.fs.size(target.path) == size:
                    self.fs.rm_file(self.path)
                    return None
            time.sleep(pause)
        raise TimeoutError(errno.ETIMEDOUT, f"the copy to {target} has not finished")

    def remove_folder(self) -> None:
        """Remove a folder of files. fsspec's recursive removal would take brackets in the path for a pattern."""
        if self.local:
            if os.path.islink(self.path):
                os.unlink(self.path)
            shutil.rmtree(self.path, ignore_errors=True)
            return
        for name in self.listing():
            with suppress(FileNotFoundError):
                self.fs.rm_file((self / name).path)
        # Object stores have no folders, and say so in either way.
        with suppress(OSError, ValueError):
            self.fs.rmdir(self.path)

    def inside(self, name: str) -> "Location":
        """A file under this folder, which no symbolic link may lead out of."""
        location = self / name
        if self.local:
            folder, target = os.path.realpath(self.path), os.path.realpath(location.path)
            if not target.startswith(os.path.join(folder, "")):
                raise DataError(f"{location} is a link out of the store's folder: put the file itself there")
        return location


def _shown(url: str) -> str:
    return _PASSWORD.sub(r"\1@", web.without_query(url))


@contextmanager
def storage_errors(action: str, location: Location) -> Iterator[None]:
    """Report a failure of the file system with the path."""
    try:
        yield
    except (ColtileError, MemoryError):
        raise
    except Exception as error:
        failure = f"cannot {action} {location}"
        if isinstance(error, FileNotFoundError):
            # Over HTTP, a refusal and a lost connection are reported as a missing file too.
            if location.http and (cause := error.__cause__) and getattr(cause, "status", None) != 404:
                raise StorageError(errno.EIO, f"{failure}: {web.reason(cause)}") from error
            raise SourceNotFoundError(f"{failure}: there is no such file or folder") from error
        if isinstance(error, OSError):
            raise StorageError(error.errno or errno.EIO, f"{failure}: {error.strerror or error}") from error
        if location.local:
            raise
        # The clients of object stores have errors of their own, for a lost connection or missing credentials.
        raise StorageError(errno.EIO, f"{failure}: {web.reason(error)}") from error


def in_doubt(place: Location, error: OSError, remedy: str) -> StorageError:
    """For a change that failed when it may already have taken effect."""
    problem = f"cannot tell whether the rows were saved to {place} ({error.strerror or error})"
    return StorageError(error.errno or errno.EIO, f"{problem}: {remedy}")


def for_each_file(function: Callable[[T], R], items: Sequence[T], local: bool) -> list[R]:
    """Map over files: on a remote file system with many requests in flight."""
    if local or len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, items))


def _stamp(info: Mapping[str, Any]) -> str:
    values = (info.get(key) for key in ("size", "mtime", "modify", "ETag", "etag", "Last-Modified", "ino"))
    return repr(list(map(_stamp_text, values)))


def _stamp_text(value: Any) -> str:
    # Some file systems give a time as a number in a listing, and as a datetime for a single file.
    return str(value.timestamp() if isinstance(value, datetime) else value)


class SourceFile(NamedTuple):
    """A file as it was when it was listed."""

    location: Location
    size: int
    stamp: str
    touched: str
    """A local file's change time. A copy that keeps the modification time cannot keep it, but nor can chmod."""
    folders: tuple[str, ...]
    """The folders between the path that the user gave and the file."""
    listing: str
    """Random. Some file systems have stamps too coarse to tell a rewritten file from one that is remembered."""
    digest: int | None = None
    """Of a local file's last bytes, which tell those two apart."""
    content: bytes | None = None
    """All of a small remote file, which a task has fetched ahead and found unchanged."""

    @classmethod
    def of(
        cls, location: Location, info: Mapping[str, Any], folders: tuple[str, ...], listing: str
    ) -> "SourceFile":
        return cls(location, info["size"], _stamp(info), _stamp_text(info.get("created")), folders, listing)

    def with_digest(self) -> "SourceFile":
        if not self.location.local:
            return self
        with storage_errors("read", self.location), open(self.location.path, "rb") as file:
            file.seek(max(self.size - TAIL_BYTES, 0))
            return self._replace(digest=xxhash.xxh3_64_intdigest(file.read(TAIL_BYTES)))

    def check_unchanged(self) -> None:
        with storage_errors("read", self.location):
            info = self.location.fs.info(self.location.path)
        untouched = _stamp_text(info.get("created")) == self.touched
        if _stamp(info) != self.stamp or not (
            untouched or (self.digest is not None and self.with_digest() == self)
        ):
            raise DataError(f"{self.location} has changed since it was opened: open it again")


_SSH = ("sftp", "ssh")
_ONE_CONNECTION = (*_SSH, "ftp")
"""Their clients mix up the answers to requests from several threads, and then wait for ever."""
_TURNS = threading.RLock()


def _connect(url: str, options: dict[str, Any]) -> tuple[AbstractFileSystem, str]:
    protocol = split_protocol(url)[0]
    if web.is_web(url):
        options = web.with_retries(options)
    elif web.is_web(archive := url.rpartition("::")[2]):
        scheme = split_protocol(archive)[0]
        options = {**options, scheme: web.with_retries(options.get(scheme, {}))}
    # A cached listing would hide another writer's manifest, or a rewritten file. SSH has no cache, nor its option.
    fs, path = url_to_fs(url, **(options if protocol in _SSH else {"use_listings_cache": False, **options}))
    return _InTurns(fs) if protocol in _ONE_CONNECTION else fs, path


class _InTurns:
    """A file system, or a file that it has opened, whose methods run one at a time."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared

    def __getattr__(self, name: str) -> Any:
        if not callable(found := getattr(self._shared, name)):
            return found

        def in_turn(*args: Any, **options: Any) -> Any:
            with _TURNS:
                result = found(*args, **options)
            return _InTurns(result) if name == "open" else result

        return in_turn

    def __enter__(self) -> "_InTurns":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _InTurns, (self._shared,)


CSV_NAME = re.compile(r"\.(csv|tsv|tab|txt)(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE)
PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE)
_OTHER_NAME = re.compile(r"\.(arrow|feather|ipc|orc|avro|json|jsonl|xlsx|h5|npy|npz|pkl)$", re.IGNORECASE)


def warn_of_parquet_name(folder: Location) -> None:
    """A folder of Parquet files may be named like one of them, as Spark's often are."""
    if match := CSV_NAME.search(folder.path) or _OTHER_NAME.search(folder.path):
        problem = f"{folder} is written as a folder of Parquet files, and not as a {match[0]} file"
        warn(f"{problem}: give it another name")


def warn_of_store_name(store: Location) -> None:
    """Other programs would call a store that is named like one of their files corrupt."""
    if match := PARQUET_NAME.search(store.path) or CSV_NAME.search(store.path) or _OTHER_NAME.search(store.path):
        warn(
            f"{store} is saved as a coltile store, a folder that only open_store() reads, and not as a {match[0]} "
            "file: use write_parquet() for other programs, or give the store another name"
        )
