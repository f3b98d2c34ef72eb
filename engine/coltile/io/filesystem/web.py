"""What is particular to HTTP: a path has a query, a folder is a page of links, and ranges are optional."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

from fsspec import AbstractFileSystem

from coltile.errors import StorageError

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_PAUSES = (0.2, 0.4, 0.8, 1.6, 3.2)
_LONGEST_PAUSE = 60


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def without_query(path: str) -> str:
    """A query is no part of a file's name or folders, and may hold a signature that messages must not show."""
    return path.partition("?")[0].partition("#")[0] if is_web(path) else path


def reason(error: BaseException) -> str:
    """An error's text, which for a status would repeat the URL with its query."""
    status, message = getattr(error, "status", None), getattr(error, "message", None)
    return f"the server answered {status} {message}" if status and message else str(error)


def with_retries(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options for fsspec's HTTP file system, which of itself gives up at the first failure."""
    client = dict(options.get("client_kwargs") or {})
    client["middlewares"] = (_retry, *client.get("middlewares", ()))
    return {**options, "client_kwargs": client}


async def _retry(request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
    import aiohttp

    # fsspec follows a HEAD that has failed by a GET.
    for pause in () if request.method == "HEAD" else _PAUSES:
        with suppress(aiohttp.ClientOSError, aiohttp.ServerConnectionError, aiohttp.ClientPayloadError):
            response = await send(request)
            if response.status == HTTPStatus.PARTIAL_CONTENT:
                # The response keeps it. Other bodies may be streams of any length.
                await response.read()
            if response.status not in _PASSING_STATUSES:
                return response
            response.close()
            if (asked := response.headers.get("Retry-After", "")).isdecimal():
                pause = min(max(pause, int(asked)), _LONGEST_PAUSE)
        await asyncio.sleep(pause)
    return await send(request)


def fetch(fs: AbstractFileSystem, url: str, wanted: range, size: int) -> bytes:
    # Where a server ignores the range, cat_file() would download the whole file.
    with fs.open(url, size=size, cache_type="none") as file:
        file.seek(wanted.start)
        try:
            return bytes(file.read(len(wanted)))
        except ValueError as error:
            problem = f"the server of {without_query(url)} does not answer requests for a range of bytes"
            raise StorageError(f"{problem}: download the files first") from error


class Links(Mapping[str, int]):
    """The names on a folder's page. Each size is a request, made when it is asked for."""

    def __init__(self, fs: AbstractFileSystem, url: str) -> None:
        self._fs, folder = fs, f"{url.rstrip('/')}/"
        try:
            links = fs.ls(folder, detail=False)
        except Exception as error:
            if getattr(error, "status", None) != 403 and not isinstance(error, FileNotFoundError):
                raise
            raise StorageError(
                f"the server shows no list of files at {without_query(url)}: check the URL, have the server list "
                "its folders, or download the folder"
            ) from error
        names = ((link.removeprefix(folder).removeprefix("./").rstrip("/"), link) for link in links)
        # Such pages also link to their parent, and to themselves in other orders.
        self.urls: dict[str, str] = {unquote(name): link for name, link in names if name and not {*"/?#"} & {*name}}

    def __getitem__(self, name: str) -> int:
        return self._fs.size(self.urls[name]) or 0

    def __contains__(self, name: object) -> bool:
        return name in self.urls

    def __iter__(self) -> Iterator[str]:
        return iter(self.urls)

    def __len__(self) -> int:
        return len(self.urls)
