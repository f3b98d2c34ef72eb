"""Make a text file local, uncompressed UTF-8."""

import codecs
import io
import lzma
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import pyarrow as pa
from fsspec.compression import compr
from fsspec.utils import infer_compression

from coltile.errors import DataError
from coltile.errors.remedies import Message, Remedy
from coltile.io.filesystem.files import Location, storage_errors
from coltile.io.filesystem.web import without_query


def plain_text(location: Location, encoding: str, copy: str) -> str:
    """The path of the file as local, uncompressed UTF-8, which is quick to read twice.

    A file that is not so already is written to the path `copy`.
    """
    name = without_query(location.path)
    compression = "zstd" if name.endswith(".zst") else infer_compression(name)
    if location.local and not compression and codecs.lookup(encoding).name == "utf-8":
        return location.path
    with storage_errors("read", location), open(copy, "w", encoding="utf-8", newline="") as target:
        try:
            with location.fs.open(location.path, "rb") as raw, _unpacked(raw, compression, location) as stream:
                shutil.copyfileobj(io.TextIOWrapper(stream, encoding, newline=""), target)
        except UnicodeError as error:
            raise DataError(
                Message(f"{location} is not {encoding} ({error}): pass the right ", Remedy("encoding"))
            ) from error
        except (EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(f"{location} is damaged: {error}") from error
    return copy


@contextmanager
def open_text(path: str, shown: str) -> Iterator[TextIO]:
    """A file from `plain_text`, with its line endings as they are."""
    try:
        with storage_errors("read", Location.of(path)), open(path, encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeError as error:
        raise not_utf8(shown, str(error)) from error


def not_utf8(shown: str, cause: str) -> DataError:
    remedy = Message("Pass ", Remedy("encoding"), ", such as 'cp1252' or 'utf-16'")
    return DataError(Message(f"{shown} is not UTF-8 ({cause}). ", remedy))


def _unpacked(raw: Any, compression: str | None, location: Location) -> Any:
    if compression == "zstd":
        # fsspec would need another package for it.
        return pa.CompressedInputStream(raw, compression)
    if compression != "zip":
        return compr[compression](raw, mode="rb")
    archive = zipfile.ZipFile(raw)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise DataError(f"{location} holds {len(names)} files, not one: unpack it and import those that you want")
    return archive.open(names[0])
