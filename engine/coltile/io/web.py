"""What is particular to HTTP: a path has a query, a folder is a page of links, and ranges are optional."""

from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from fsspec import AbstractFileSystem

from coltile.errors import StorageError


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def without_query(path: str) -> str:
    """A query is no part of a file's name or folders, and may hold a signature that messages must not show."""
    return path.partition("?")[0].partition("#")[0] if is_web(path) else path


def reason(error: BaseException) -> str:
    """An error's text, which for a status would repeat the URL with its query."""
    status, message = getattr(error, "status", None), getattr(error, "message", None)
    return f"the server answered {status} {message}" if status and message else str(error)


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
