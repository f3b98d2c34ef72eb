"""Resolve paths and URLs, list the files under them, and tell when one has changed."""

import errno
import glob
import os
import posixpath
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, TypeAlias, TypeVar

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from coltile.errors import ArgumentError, ColtileError, DataError, SourceNotFoundError, StorageError

PathLike: TypeAlias = str | os.PathLike[str]
Options: TypeAlias = Mapping[str, Any] | None
T = TypeVar("T")
R = TypeVar("R")
_WILDCARD = re.compile(r"[*?[]")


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
            # A cached listing would hide another writer's manifest, or a rewritten file.
            return cls(*url_to_fs(text, **{"use_listings_cache": False, **(storage_options or {})}))
        except (ImportError, ValueError) as error:
            raise ArgumentError(f"cannot open {text}: {error}") from error

    @property
    def local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def concurrent(self) -> bool:
        """Whether requests gain from being made side by side."""
        return bool(self.fs.async_impl)

    @property
    def http(self) -> bool:
        return self.path.startswith(("http://", "https://"))

    def fetch(self, wanted: range, size: int) -> bytes:
        """Some bytes of a file of `size` bytes, in one request."""
        with storage_errors("read", self):
            if self.http:
                # Where a server ignores the range, cat_file() would download the whole file.
                with self.fs.open(self.path, size=size, cache_type="none") as file:
                    file.seek(wanted.start)
                    try:
                        data: bytes = file.read(len(wanted))
                    except ValueError as error:
                        raise StorageError(
                            f"the server of {self} does not answer requests for a range of bytes: download it first"
                        ) from error
            else:
                data = self.fs.cat_file(self.path, start=wanted.start, end=wanted.stop)
        if len(data) != len(wanted):
            raise DataError(f"{self} is damaged or has changed: it does not have the bytes that it should")
        return data

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path if self.local else str(self.fs.unstrip_protocol(self.path))

    def listing(self) -> dict[str, int]:
        """The names in this folder, with their sizes. Empty if there is no such folder."""
        try:
            found = self.fs.ls(self.path, detail=True)
        except FileNotFoundError:
            return {}
        # An object store may list the marker of the folder itself.
        return {
            posixpath.basename(info["name"].rstrip("/")): info["size"]
            for info in found
            if info["name"] != f"{self.path}/"
        }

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

    def move(self, target: "Location") -> None:
        """Move a file. On an object store, fsspec's own mv() would take brackets in the path for a pattern."""
        try:
            if self.local:
                return os.replace(self.path, target.path)
            self.fs.cp_file(self.path, target.path)
        except NotImplementedError:
            self.fs.mv(self.path, target.path)
        else:
            self.fs.rm_file(self.path)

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


@contextmanager
def storage_errors(action: str, location: Location) -> Iterator[None]:
    """Report a failure of the file system with the path."""
    try:
        yield
    except ColtileError:
        raise
    except FileNotFoundError as error:
        raise SourceNotFoundError(f"cannot {action} {location}: there is no such file or folder") from error
    except OSError as error:
        raise StorageError(
            error.errno or errno.EIO, f"cannot {action} {location}: {error.strerror or error}"
        ) from error
    except Exception as error:
        # The clients of object stores have errors of their own, for a lost connection or missing credentials.
        if location.local or isinstance(error, MemoryError):
            raise
        raise StorageError(errno.EIO, f"cannot {action} {location}: {error}") from error


def for_each_file(function: Callable[[T], R], items: Sequence[T], local: bool) -> list[R]:
    """Map over files: on a remote file system with many requests in flight."""
    if local:
        return [function(item) for item in items]
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, items))


def _stamp(info: Mapping[str, Any]) -> str:
    # A local file's "created" is its change time, which a copy that keeps the modification time cannot keep.
    values = (info.get(key) for key in ("size", "mtime", "ETag", "etag", "created", "ino"))
    # Some file systems give a time as a number in a listing, and as a datetime for a single file.
    return repr([str(value.timestamp() if isinstance(value, datetime) else value) for value in values])


class SourceFile(NamedTuple):
    """A file as it was when it was listed."""

    location: Location
    size: int
    stamp: str
    folders: tuple[str, ...]
    """The folders between the path that the user gave and the file."""
    listing: str
    """Random. Some file systems have stamps too coarse to tell a rewritten file from one that is remembered."""

    def check_unchanged(self) -> None:
        with storage_errors("read", self.location):
            if _stamp(self.location.fs.info(self.location.path)) != self.stamp:
                raise DataError(f"{self.location} has changed since it was opened: open it again")


def find_files(paths: PathLike | Iterable[PathLike], storage_options: Options = None) -> list[SourceFile]:
    """The files that a file, folder, glob or list of them names, in sorted path order.

    In a folder or a glob's matches, names that begin with "_" or "." are markers and checksums, not data.
    """
    given = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not given:
        raise ArgumentError("the list of paths is empty")
    locations = [Location.of(path, storage_options) for path in given]
    matches = for_each_file(_matches, locations, locations[0].local)
    shared = posixpath.commonpath([root.lstrip("/") for root, _ in matches])
    depth = len(shared.split("/")) if shared else 0
    listing = secrets.token_hex(8)
    files = {
        (path, str(location.fs.protocol)): SourceFile(
            Location(location.fs, path),
            info["size"],
            _stamp(info),
            tuple(path.lstrip("/").split("/")[depth:-1]),
            listing,
        )
        for location, (_, found) in zip(locations, matches, strict=True)
        for path, info in found.items()
    }
    return [files[key] for key in sorted(files)]


def _matches(location: Location) -> tuple[str, dict[str, Mapping[str, Any]]]:
    """The deepest folder that a path spells out, and the files that it names."""
    fs, path = location.fs, location.path
    with storage_errors("read", location):
        # A name is taken literally first, so brackets in it stay text.
        if not _WILDCARD.search(path) or fs.exists(path):
            if (info := fs.info(path))["type"] != "directory":
                return posixpath.dirname(path), {path: info}
            root, found = path, {path: info}
        else:
            root = posixpath.dirname(path)
            while _WILDCARD.search(root) and not fs.exists(root):
                root = posixpath.dirname(root)
            found = fs.glob(glob.escape(root) + path[len(root) :], detail=True)
        files = dict(_data_files(fs, root, found))
    if not files:
        raise SourceNotFoundError(f"no data file is found at {location}")
    return root, files


def _data_files(
    fs: AbstractFileSystem, root: str, found: Mapping[str, Mapping[str, Any]]
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The files among and under some entries, through symbolic links too."""
    for name, info in found.items():
        if any(_hidden(part) for part in name[len(root) :].split("/")):
            continue
        if info.get("islink"):
            with storage_errors("read", Location(fs, name)):
                info = fs.info(name)
        if info["type"] != "directory":
            yield name, info
        else:
            below = fs.find(name, detail=True)
            yield from _data_files(
                fs, root, {key: entry for key, entry in below.items() if key.rstrip("/") != name}
            )


def _hidden(name: str) -> bool:
    """Spark's rule, and the markers that Hadoop leaves on object stores."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith("_$folder$")
