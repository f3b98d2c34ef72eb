"""Write Parquet files, and publish their folder so that no reader takes an unfinished one for a result.

Tasks write to a hidden folder inside it. No file system moves many files at once, and other programs look for no
marker, so for as long as the folder is not whole it has a file that is named like Parquet and that none can read.
"""

import base64
import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from coltile.columns.arrow import positions_of, seldom_repeats, to_arrow
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.devices import backend_for
from coltile.errors import ArgumentError, DestinationExistsError, Message, Remedy, StorageError, must_be
from coltile.io.filesystem import Location, for_each_file, in_doubt, storage_errors
from coltile.io.parquet.hints import DRAWS, PREPARATION
from coltile.io.parquet.statistics import PAGE_BYTES
from coltile.types.dtypes import STRINGS, is_ordered, kind_of, with_wide_index

_PART = re.compile(r"part-\d{5,}-[0-9a-f]{16}\.parquet")
_STAGING = re.compile(r"_writing-[0-9a-f]{16}")
UNFINISHED = re.compile(r"0-unfinished-[0-9a-f]{16}\.parquet")
"""It sorts first, since some readers take the columns from the first file and open the others late."""
_UNFINISHED_TEXT = b"coltile has not finished writing this folder. If its job has ended, run it again.\n"
_SUCCESS = "_SUCCESS"
_MARKER = "begun"
_WRITE_AGAIN = "the folder may be unreadable until it is overwritten"


@dataclass(frozen=True)
class Staging:
    """Where the tasks of one job put their files."""

    folder: Location

    def check_shared(self) -> None:
        with storage_errors("write", self.folder):
            if not self.folder.fs.exists((self.folder / _MARKER).path):
                raise self.unshared()

    def unshared(self) -> StorageError:
        return StorageError(
            f"the files at {self.folder} are not all there, so nothing was published: write to a file system that "
            "the client and the workers share, and from one job at a time"
        )

    def write(self, data: pa.Buffer) -> str:
        """Returns the file's name, which keeps a retry apart from a first attempt that is still running."""
        target = self.folder / (name := f"{secrets.token_hex(8)}.tmp")
        with storage_errors("write", target), target.fs.open(target.path, "wb") as file:
            file.write(memoryview(data))
        target.flush_file()
        return name


class ParquetFolder:
    """One `create` or `overwrite`. Making it checks the destination and changes nothing."""

    def __init__(self, location: Location, mode: str) -> None:
        if mode not in ("create", "overwrite"):
            raise ArgumentError(must_be("mode", "'create' or 'overwrite'", mode))
        location.check_writable()
        self._location, self._mode, self._run = location, mode, secrets.token_hex(8)
        self._unfinished = location / f"0-unfinished-{self._run}.parquet"
        self._created = location.missing_folders()
        self._replaces = bool(self._older_names())
        self._takes_success = False
        self.staging = Staging(location / f"_writing-{self._run}")

    def _older_names(self) -> list[str]:
        """What other jobs have left here, if this one may remove it."""
        location = self._location
        with storage_errors("read", location):
            is_file = location.fs.isfile(location.path)
            names = [name for name in location.listing() if self._run not in name and not name.startswith(".")]
        ours = (name == _SUCCESS or any(p.fullmatch(name) for p in (_PART, _STAGING, UNFINISHED)) for name in names)
        if is_file or not all(ours):
            raise DestinationExistsError(
                f"{location} is not a folder that write_parquet() made: remove it, or choose another path"
            )
        if names and self._mode == "create":
            what = "an unfinished job's files" if any(map(UNFINISHED.fullmatch, names)) else "Parquet files"
            overwrite = Remedy("mode", "overwrite", "pass mode='overwrite'")
            raise DestinationExistsError(Message(f"{location} has {what}: ", overwrite, ", or choose another path"))
        return names

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Make the hidden folder, for a block that ends with `place`. If it fails, all is put back."""
        try:
            with storage_errors("write", self._location):
                if not self._replaces:
                    self._unfinished.put(_UNFINISHED_TEXT)
                (self.staging.folder / _MARKER).put(b"")
            yield
        except BaseException as error:
            try:
                self._location.retry(self._undo)
            except OSError:
                if isinstance(error, StorageError):
                    raise in_doubt(self._location, error, _WRITE_AGAIN) from error
            for folder in self._created:
                with suppress(OSError):
                    os.rmdir(folder.path)
            raise

    def _undo(self) -> None:
        location = self._location
        own = [name for name in location.listing() if self._run in name]
        for_each_file(self._remove, [name for name in own if name != self._unfinished.name], location.local)
        if self._takes_success:
            (location / _SUCCESS).put(b"")
        if self._unfinished.name in own:
            self._remove(self._unfinished.name)

    def place(self, sizes: Mapping[str, int]) -> list[str]:
        """Move the staged files beside the older ones, in this order. Returns the names that they replace."""
        location, staged, digits = self._location, list(sizes), max(len(str(len(sizes))), 5)

        def move(number: int) -> None:
            part = location / f"part-{number:0{digits}d}-{self._run}.parquet"
            (self.staging.folder / staged[number]).move(part, sizes[staged[number]])

        with storage_errors("write", location):
            if not sizes.items() <= self.staging.folder.listing().items():
                raise self.staging.unshared()
            older = self._older_names()
            self._unfinished.put(_UNFINISHED_TEXT)
            location.flush_folder()
            if _SUCCESS in older:
                self._takes_success = True
                self._remove(_SUCCESS)
            for_each_file(move, range(len(staged)), location.local)
            location.flush_folder()
        return older

    def publish(self, count: int, older: list[str]) -> None:
        """Leave only the `count` files that were placed. This cannot be undone."""
        location = self._location

        def finish() -> None:
            self.staging.folder.remove_folder()
            for_each_file(self._remove, older, location.local)
            if [self._run in name for name in location.listing() if _PART.fullmatch(name)] != [True] * count:
                self._unfinished.put(_UNFINISHED_TEXT)
                raise DestinationExistsError(f"another job wrote to {location} at the same time: {_WRITE_AGAIN}")
            location.flush_folder()
            self._remove(self._unfinished.name)
            (location / _SUCCESS).put(b"")
            for changed in (location, *(made.parent for made in self._created)):
                changed.flush_folder()

        try:
            location.retry(finish)
        except StorageError as error:
            raise in_doubt(location, error, _WRITE_AGAIN) from error

    def _remove(self, name: str) -> None:
        if _STAGING.fullmatch(name):
            (self._location / name).remove_folder()
            return
        with suppress(FileNotFoundError):
            self._location.fs.rm_file((self._location / name).path)


_DICTIONARY_BYTES = 1 << 16
"""The encoder's hash table takes up to twenty times as much."""
_MOST_STEP_ROWS = 1024


def encode(batch: Batch, preparation: str = "", draws: str = "") -> pa.Buffer:
    """A file of one row group. Its stored types do not depend on the rows, so all files of a job agree."""
    columns = batch.to_backend(backend_for("cpu")).columns(batch.entries)
    table = pa.Table.from_arrays([_array(column) for column in columns.values()], names=list(columns))
    # pyarrow gives a field's notes to the table that it reads, and writes them again. The file's it drops.
    notes = {
        name: {PREPARATION: json.dumps({name: record})}
        for name, record in json.loads(preparation or "{}").items()
        if record["replaces"]
    }
    schema = pa.schema(
        pa.field(name, _noted_type(each), metadata=notes.get(name)) for name, each in columns.items()
    )
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        table.schema,
        store_schema=False,
        write_page_checksum=True,
        dictionary_pagesize_limit=_DICTIONARY_BYTES,
        write_batch_size=_step_rows(table),
    ) as writer:
        writer.write_table(table, row_group_size=max(batch.rows, 1))
        # Not the table's own schema, which has a dictionary wherever strings repeat.
        writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(schema.serialize())})
        if preparation:
            writer.add_key_value_metadata({PREPARATION: preparation})
        if draws:
            writer.add_key_value_metadata({DRAWS: draws})
    return sink.getvalue()


def _noted_type(column: Column) -> pa.DataType:
    """A reader ranks ordered numbers or times by value, so another order is better left out than misread."""
    type = with_wide_index(column.type)
    if (
        is_ordered(type)
        and kind_of(type) not in STRINGS
        and column.labels
        and column.labels != column.labels.sort()
    ):
        return pa.dictionary(type.index_type, type.value_type)
    return type


def _step_rows(table: pa.Table) -> int:
    """The writer looks at the size of a page or a dictionary only every so many rows."""
    column_bytes = max((column.nbytes for column in table.columns), default=0)
    return min(max(PAGE_BYTES * table.num_rows // max(column_bytes, 1), 1), _MOST_STEP_ROWS)


def _array(column: Column) -> pa.Array:
    """Strings that repeat are never spelled out, which could take any multiple of the batch's memory."""
    labels = column.labels
    plain = not pa.types.is_dictionary(column.type) and not pa.types.is_fixed_size_binary(column.type)
    if labels is None or not plain or seldom_repeats(column):
        return to_arrow(column)
    distinct = pc.dictionary_encode(labels)
    return pa.DictionaryArray.from_arrays(distinct.indices.take(positions_of(column)), distinct.dictionary)
