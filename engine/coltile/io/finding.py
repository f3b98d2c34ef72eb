"""Find the data files that paths name, and pass over what other programs keep beside them."""

import glob
import posixpath
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, TypeAlias
from urllib.parse import unquote, urlsplit

from coltile.errors import ArgumentError, SourceNotFoundError, warn
from coltile.errors.remedies import Message, Remedy
from coltile.io.files import Location, Options, PathLike, SourceFile, for_each_file, storage_errors
from coltile.io.store.manifest import MANIFEST_NAME, SAVE_FOLDER
from coltile.io.web import Links, without_query

Entries: TypeAlias = Mapping[str, Mapping[str, Any]]
_WILDCARD = re.compile(r"[*?[]")
_DELTA = "Delta Lake"
_LOGS = {"_delta_log": _DELTA, ".hoodie": "Hudi", "_spark_metadata": "Spark Structured Streaming"}
"""The folders in which table formats say which of their files count."""
_ICEBERG_LOG = re.compile(r".*\.metadata\.json(\.gz)?")


@dataclass
class Found:
    files: list[SourceFile]
    tables: dict[str, str]
    """The format of each table whose files were taken by folder or pattern, without a look at its log."""

    def warn_of_tables(self) -> None:
        for table, format in self.tables.items():
            remedy = Remedy("delta", wording="read_delta()") if format == _DELTA else "a list of its current files"
            problem = (
                f"{table} is a table of {format}, whose folder can also hold deleted, replaced and uncommitted"
            )
            warn(Message(problem, " rows, and all of them are being read: use ", remedy))


def find_files(paths: PathLike | Iterable[PathLike], storage_options: Options = None) -> list[SourceFile]:
    return find(paths, storage_options).files


def find(paths: PathLike | Iterable[PathLike], storage_options: Options = None) -> Found:
    """The files that a file, folder, glob or list of them names, in sorted path order.

    In a folder or a glob's matches, names that begin with "_" or "." are not data, and nor are coltile's stores.
    """
    given = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not given:
        raise ArgumentError("the list of paths is empty")
    locations = [Location.of(path, storage_options) for path in given]
    searches = for_each_file(_Search.of, locations, locations[0].local)
    levels = zip(*(_folders(search.root) for search in searches), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    listing, files = secrets.token_hex(8), {}
    for search in searches:
        # Hosts and archives can have the same paths.
        system = "" if search.root.local else repr((search.root.fs.protocol, search.root.fs.storage_options))
        for path, info in search.files.items():
            location = Location(search.root.fs, path)
            files[path, system] = SourceFile.of(location, info, _folders(location)[depth:-1], listing)
    tables = {table: format for search in searches for table, format in search.tables.items()}
    return Found([files[key] for key in sorted(files)], tables)


def exact_files(locations: Sequence[Location]) -> list[SourceFile]:
    """Files that a log has named, in its order."""
    listing = secrets.token_hex(8)

    def look_up(location: Location) -> SourceFile:
        with storage_errors("read", location):
            return SourceFile.of(location, location.fs.info(location.path), (), listing)

    return for_each_file(look_up, locations, all(location.local for location in locations))


def _folders(location: Location) -> tuple[str, ...]:
    names = filter(None, without_query(location.path).split("/"))
    return tuple(map(unquote, names) if location.http else names)


@dataclass
class _Search:
    """What one path names."""

    root: Location
    """The deepest folder that the path spells out."""
    files: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    tables: dict[str, str] = field(default_factory=dict)
    store: str | None = None

    @classmethod
    def of(cls, location: Location) -> "_Search":
        fs, path = location.fs, location.path
        with storage_errors("read", location):
            # A name is taken literally first, so brackets in it stay text.
            if not _WILDCARD.search(without_query(path)) or fs.exists(path):
                if not _is_folder(info := fs.info(path), location):
                    return cls(Location(fs, posixpath.dirname(without_query(path))), {path: info})
                root, found = path.rstrip("/") or path, {path: {**info, "type": "directory"}}
            else:
                root = posixpath.dirname(path)
                while _WILDCARD.search(root) and not fs.exists(root):
                    root = posixpath.dirname(root)
                found = fs.glob(glob.escape(root) + path[len(root) :], detail=True)
            search = cls(Location(fs, root))
            search._take(found)
        if search.store is not None and not search.files:
            store = Location(fs, search.store)
            raise ArgumentError(f"the only files at {location} are those of {store}, which is a coltile store")
        if not search.files:
            raise SourceNotFoundError(f"no data file is found at {location}")
        search._look_above(listed=root == path.rstrip("/"))
        return search

    def _take(self, found: Entries) -> None:
        """Add the files among and under some entries, through symbolic links too."""
        fs = self.root.fs
        for name, info in found.items():
            if self._passes_over(name):
                continue
            if info.get("islink") or info["type"] == "link" or (info["type"] == "file" and info["size"] is None):
                with storage_errors("read", Location(fs, name)):
                    info = fs.info(name)
            if not _is_folder(info, Location(fs, name)):
                self.files[name] = info
            elif self.root.http:
                self._take({url: {"type": "file", "size": None} for url in Links(fs, name).urls.values()})
            else:
                self._take(
                    {key: each for key, each in fs.find(name, detail=True).items() if key.rstrip("/") != name}
                )

    def _passes_over(self, path: str) -> bool:
        folder = self.root.path
        for name in filter(None, path[len(folder) :].split("/")):
            if name in _LOGS:
                self.tables[str(Location(self.root.fs, folder))] = _LOGS[name]
            if SAVE_FOLDER.fullmatch(name) or MANIFEST_NAME.fullmatch(name):
                self.store = folder
                return True
            if _hidden(name):
                return True
            folder = posixpath.join(folder, name)
        return False

    def _look_above(self, listed: bool) -> None:
        """Find the log of a table of which only some partitions, or only some names, were asked for."""
        fs, top = self.root.fs, self.root.path
        while "=" in posixpath.basename(top):
            top, listed = posixpath.dirname(top), False
        # What lies outside the path may be closed to this user.
        with suppress(OSError), storage_errors("read", self.root):
            for name in () if listed else _LOGS:
                if fs.exists(posixpath.join(top, name)):
                    self.tables[str(Location(fs, top))] = _LOGS[name]
            table = Location(fs, posixpath.dirname(top))
            if posixpath.basename(top) == "data" and any(
                map(_ICEBERG_LOG.fullmatch, (table / "metadata").listing())
            ):
                self.tables[str(table)] = "Iceberg"


def _is_folder(info: Mapping[str, Any], location: Location) -> bool:
    # A server that is asked for a folder leads on to its name with a slash.
    page = location.http and info.get("mimetype") == "text/html" and urlsplit(info["url"]).path[-1:] in ("", "/")
    return bool(info["type"] == "directory" or page)


def _hidden(name: str) -> bool:
    """Spark's rule, and the markers that Hadoop leaves on object stores."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith("_$folder$")
