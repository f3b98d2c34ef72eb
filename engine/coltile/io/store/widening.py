"""Make a batch of a part's stored columns. They go to a GPU as they are stored, and are widened there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from coltile.columns.batch import Batch, Entry
from coltile.columns.column import Column
from coltile.columns.encoding.bundles import Bundle, Member
from coltile.columns.encoding.device_encodings import widened_on
from coltile.columns.encoding.encodings import Encoded, widen
from coltile.devices import Backend
from coltile.devices.cuda import CudaBackend
from coltile.types.bins import code_dtype
from coltile.types.schema import Schema


class Stored(NamedTuple):
    """One column of a file, on the host."""

    names: Sequence[str]
    """Its own, or those of the wanted features that share it."""
    content: Encoded | Column
    bundle: Bundle | None = None

    def code_dtype(self, schema: Schema) -> np.dtype[Any]:
        return schema.bins[self.names[0]].dtype if self.bundle is None else code_dtype(self.bundle.num_values)


def widened(stored: Sequence[Stored], rows: int, schema: Schema, backend: Backend) -> Batch:
    """All of the schema's columns are among the stored ones."""
    codes = [(each.content, each.code_dtype(schema)) for each in stored if isinstance(each.content, Encoded)]
    raw = [each.content for each in stored if isinstance(each.content, Column)]
    if isinstance(backend, CudaBackend):
        arrays, raw = widened_on(backend, rows, codes, raw)
    else:
        arrays = [widen(encoded, rows).astype(dtype, copy=False) for encoded, dtype in codes]
    next_codes, next_raw = iter(arrays), iter(raw)
    entries: dict[str, Entry] = {}
    for names, content, bundle in stored:
        column = next(next_raw) if isinstance(content, Column) else Column.of(backend, next(next_codes))
        entries |= {names[0]: column} if bundle is None else _members(Member(column, bundle), names, schema)
    return Batch(backend, rows, {name: entries[name] for name in schema.types}, schema.bins)


def _members(member: Member, names: Sequence[str], schema: Schema) -> dict[str, Entry]:
    """A feature whose codes have outgrown a byte since the file was written leaves its bundle."""
    entries: dict[str, Entry] = dict.fromkeys(names, member)
    if grown := [name for name in names if schema.bins[name].dtype.itemsize > 1]:
        for name, column in zip(grown, member.bundle.expand(member.column, grown), strict=True):
            entries[name] = Column.of(column.backend, column.values.astype(schema.bins[name].dtype))
    return entries
