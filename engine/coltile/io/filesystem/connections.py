"""Open the file system of a URL, in a form that any number of threads can use."""

import threading
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.core import split_protocol, url_to_fs

from coltile.io.filesystem import web

_SSH = ("sftp", "ssh")
_ONE_CONNECTION = (*_SSH, "ftp")
"""Their clients mix up the answers to requests from several threads, and then wait for ever."""
_TURNS = threading.RLock()


def connect(url: str, options: dict[str, Any]) -> tuple[AbstractFileSystem, str]:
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
