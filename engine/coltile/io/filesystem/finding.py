"""Find the data files that paths name, and pass over what other programs keep beside them."""

import glob
import os
import posixpath
import re
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Any, TypeAlias
from urllib.parse import unquote, urlsplit

from coltile.errors import ArgumentError, Message, Remedy, SourceNotFoundError
from coltile.io.filesystem import Location, Options, PathLike, SourceFile, for_each_file, storage_errors
from coltile.io.filesystem.web import Links, without_query
from coltile.io.store.manifest import MANIFEST_NAME, SAVE_FOLDER

Entries: TypeAlias = Mapping[str, Mapping[str, Any]]
_WILDCARD = re.compile(r"[*?[]")
_DELTA = "Delta Lake"
_LOGS = {"_delta_log": _DELTA, ".hoodie": "Hudi", "_spark_metadata": "Spark Structured Streaming"}
"""The folders in which table formats say which of their files count."""
_ICEBERG_LOG = re.compile(r".*\.metadata\.json(\.gz)?")
_DIGITS = re.compile(r"[0-9]+")


def find_files(paths: PathLike | Iterable[PathLike], storage_options: Options = None) -> list[SourceFile]:
    """The files that a file, folder, glob or list of them names, each once.

    A list keeps its order, and the files of a folder or glob come in natural order. Among those, names that begin
    with "_" or "." are not data, and nor are coltile's stores. A table that has a log is refused.
    """
    given = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if isinstance(paths, Set):
        given.sort(key=lambda path: _natural(str(path)))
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
        for path in sorted(search.files, key=_natural):
            location = Location(search.root.fs, path)
            files[path, system] = SourceFile.of(location, search.files[path], _folders(location)[depth:-1], listing)
    return list(files.values())


def _natural(path: str) -> tuple[str, str]:
    """A key by which part.9 comes before part.10. Each number is led by its length."""

    def with_length(digits: re.Match[str]) -> str:
        number = digits[0].lstrip("0")
        return f"{len(number):04d}{number}"

    # The digits of an escape such as %3D are no part of a number.
    return _DIGITS.sub(with_length, unquote(path)), path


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
            search._look_for_logs(found)
            search._take(found)
        if search.store is not None and not search.files:
            store = Location(fs, search.store)
            raise ArgumentError(f"the only files at {location} are those of {store}, which is a coltile store")
        if not search.files:
            raise SourceNotFoundError(f"no data file is found at {location}")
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
                # An object store lists the markers of folders as if they were files.
                under = fs.find(name, detail=True).items()
                self._take({key: each for key, each in under if key != name and not key.endswith("/")})

    def _passes_over(self, path: str) -> bool:
        folder = self.root.path
        for name in filter(None, path[len(folder) :].split("/")):
            if name in _LOGS:
                raise _table_error(Location(self.root.fs, folder), _LOGS[name])
            if _ICEBERG_LOG.fullmatch(name) and posixpath.basename(folder) == "metadata":
                raise _table_error(Location(self.root.fs, posixpath.dirname(folder)), "Iceberg")
            if SAVE_FOLDER.fullmatch(name) or MANIFEST_NAME.fullmatch(name):
                self.store = folder
                return True
            if _hidden(name):
                return True
            folder = posixpath.join(folder, name)
        return False

    def _look_for_logs(self, found: Entries) -> None:
        """Refuse a table of which only some folders, or only some names, were asked for."""
        fs = self.root.fs
        paths = [path for path in found if not self._passes_over(path)]
        if self.root.local:
            paths += [os.path.realpath(self.root.path)]
        children = defaultdict(set)
        for folder, name in chain.from_iterable(map(_steps_to, paths)):
            # Hive folders can be very many, and lie inside a table.
            if "=" not in posixpath.basename(folder):
                children[folder].add(name)

        def look(folder: str) -> None:
            if format := _format_of(Location(fs, folder), children[folder], folder.startswith(self.root.path)):
                raise _table_error(Location(fs, folder), format)

        for_each_file(look, list(children), self.root.local)


def _steps_to(path: str) -> Iterator[tuple[str, str]]:
    """Each folder above a path, with the name in it that leads there."""
    folder, name = posixpath.split(without_query(path).rstrip("/"))
    while folder and name and not folder.endswith(":"):
        yield folder, name
        folder, name = posixpath.split(folder)


def _format_of(folder: Location, children: Collection[str], was_listed: bool) -> str | None:
    """That of the table which these names in a folder belong to, if any. Other folders may be too large to list."""
    # What lies outside the path may be closed to this user.
    with suppress(OSError), storage_errors("read", folder):
        if "data" in children and any(map(_ICEBERG_LOG.fullmatch, (folder / "metadata").listing())):
            return "Iceberg"
        names = folder.listing() if was_listed else [name for name in _LOGS if _has_folder(folder / name)]
        return next((format for name, format in _LOGS.items() if name in names), None)
    return None


def _has_folder(location: Location) -> bool:
    # Some web servers answer any URL.
    return location.fs.exists(location.path) and bool(location.listing())


def _table_error(table: Location, format: str) -> ArgumentError:
    remedy = Remedy("delta", wording="read_delta()") if format == _DELTA else "a list of its current files"
    problem = f"{table} is a table of {format}, whose folder can also hold deleted, replaced and uncommitted rows"
    return ArgumentError(Message(problem, ": use ", remedy))


def _is_folder(info: Mapping[str, Any], location: Location) -> bool:
    # A server that is asked for a folder leads on to its name with a slash.
    page = location.http and info.get("mimetype") == "text/html" and urlsplit(info["url"]).path[-1:] in ("", "/")
    return bool(info["type"] == "directory" or page)


def _hidden(name: str) -> bool:
    """Spark's rule, which covers Hadoop's unfinished copies, and Hadoop's markers on object stores."""
    is_private = name.startswith(".") or (name.startswith("_") and "=" not in name)
    return is_private or name.endswith(("._COPYING_", "_$folder$"))
