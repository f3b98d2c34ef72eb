"""The table in memory that users hold: it checks arguments, then works on a `Batch`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from coltile.binning.applying import Binner, recode, recoding_tables
from coltile.binning.folding import Counts, folded_rows, probes_of
from coltile.binning.histograms import Histogram
from coltile.binning.histograms.counting import Tally
from coltile.binning.names import readable
from coltile.columns.batch import Batch, held_column
from coltile.columns.column import Column
from coltile.columns.encoding.bundles import Member, Slot
from coltile.columns.layout import Matrix, matrix_dtype, to_matrix
from coltile.columns.subrow import as_index, device_rows, lie_in
from coltile.devices import Array, backend_for
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.expr import bind, col
from coltile.table.exchange import Export
from coltile.types.bins import Bins, FeatureBins, recipes_of
from coltile.types.display import Displayed, Summary
from coltile.types.dtypes import STRINGS, kind_of, storage_dtype
from coltile.types.layouts import Layout
from coltile.types.lineage import raw_name
from coltile.types.scalars import texts
from coltile.types.schema import Schema, as_names, require
from coltile.types.text import printable

_SHOWN_ROWS = 5
_CELL_LETTERS = 44


@dataclass(frozen=True)
class Feature:
    """The record of one binned column, in the terms of LightGBM's column store.

    A stored value v from `min_bin` to `max_bin` is the code ``v - min_bin + offset``.
    Any other stored value is `most_freq_bin`.
    """

    column: int
    """The number of the physical column, which bundled features share."""
    min_bin: int
    max_bin: int
    offset: int
    most_freq_bin: int
    default_bin: int
    """The code of the value zero."""
    missing_is_zero: bool
    """Whether zeros count as missing, along with nulls and NaN."""

    @property
    def missing_is_na(self) -> bool:
        """Whether only nulls and NaN count as missing."""
        return not self.missing_is_zero

    @property
    def mfb_is_zero(self) -> bool:
        """Whether the commonest code is the missing one, and zeros have it."""
        return self.most_freq_bin == 0 and self.missing_is_zero

    @property
    def mfb_is_na(self) -> bool:
        """Whether the commonest code is the missing one, and only nulls and NaN have it."""
        return self.most_freq_bin == 0 and self.missing_is_na


def _describe_feature(name: str, bins: FeatureBins, entry: Column | Member, column: int) -> Feature:
    """A bundled feature's slot is stored. For any other, the commonest code is counted now."""
    if isinstance(entry, Member):
        slot = entry.bundle.slots[name]
    else:
        tally = Tally({name: bins}, (), entry.backend)
        tally.add({name: entry})
        slot = Slot(0, bins.num_codes - 1, 0, int(tally.cells().argmax()))
    default_bin = 0
    if kind_of(bins.type) not in STRINGS:
        cpu = backend_for("cpu")
        zero = Column(cpu, bins.type, np.zeros(1, storage_dtype(bins.type)))
        default_bin = int(Binner({name: bins}, cpu)({name: zero})[name].values[0])
    return Feature(column, *slot, default_bin, bins.zero_as_missing)


class ColumnStore(Displayed):
    """Named columns of equal length on one device. Its methods run at once and start no Dask job.

    Stores come from `Dataset.collect`, `Dataset.batches` and `Dataset.to_delayed`.
    """

    def __init__(self, batch: Batch, schema: Schema | None = None, ancestry: tuple[str, ...] = ()) -> None:
        """`schema` has what is known of the batch's columns, and `ancestry` names its rows, as in `Plan`."""
        self._schema, self._ancestry = schema or batch.schema, ancestry
        self._batch = replace(batch, bins=self._schema.bins)
        self._buffers: list[Array] = []
        """The byte arrays that `take` wrote this store to, for a later `take(out=)`."""

    @property
    def num_rows(self) -> int:
        return self._batch.rows

    @property
    def device(self) -> str:
        return self._batch.device

    @property
    def nbytes(self) -> int:
        """The bytes of all values, null masks and strings. A shared column counts once."""
        return self._batch.nbytes

    @property
    def schema(self) -> pa.Schema:
        """That of `to_arrow()`."""
        return Export(self._schema).schema

    @property
    def bins(self) -> Bins | None:
        """The bins of the columns that hold codes, or None if none does."""
        return Bins(self._schema.bins, self._schema.recipes) or None

    def _summary(self) -> Summary:
        summary = self._schema.summary("ColumnStore", self.num_rows, f"{self.nbytes:,} bytes on {self.device}")
        first = self._batch.slice(0, _SHOWN_ROWS)
        header = (*summary.header, *(f"row {row}" for row in range(first.rows)))
        lines = (
            (*line, *_cells(first, name, self._schema))
            for name, line in zip(first.entries, summary.rows, strict=True)
        )
        return summary._replace(header=header, rows=lines)

    def __len__(self) -> int:
        return self.num_rows

    def __contains__(self, name: object) -> bool:
        return name in self._batch.entries

    def __getitem__(self, name: str) -> Column:
        """A column, without a copy unless the feature shares its column with others."""
        require(name, self._batch.entries)
        with self._batch.backend.activate():
            return self._batch.column(name)

    def feature(self, name: str) -> Feature:
        """Where a binned column's codes are held, and which of them are special."""
        batch = self._batch
        bins, entry = batch.schema.bins_of(name), batch.entries[name]
        with batch.backend.activate():
            return _describe_feature(name, bins, entry, batch.physical().index(held_column(entry)))

    def select(self, *names: str) -> "ColumnStore":
        """These columns in this order, sharing memory with this store."""
        for name in as_names(names):
            require(name, self._batch.entries)
        return ColumnStore(self._batch.only(names), self._schema.select(names), self._ancestry)

    def codes(self) -> "ColumnStore":
        """A store in which each binned column is plain unsigned integers, with 0 for missing."""
        batch, schema = self._batch, self._schema
        lineage = {name: schema.lineage_of(name).of_codes() for name in schema.bins}
        with batch.backend.activate():
            batch = batch.adding(batch.columns(schema.bins))
        return ColumnStore(batch, Schema(schema.types, {}, schema.lineage).noting(lineage), self._ancestry)

    def take(self, rows: Any, *, out: "ColumnStore | None" = None) -> "ColumnStore":
        """The rows that NumPy's integer or boolean indexing would pick.

        `out` is a store from an earlier `take`. It is overwritten and returned, and so is any array that
        still looks at its memory. Its buffers grow when they must and never shrink.
        """
        batch = self._batch
        with batch.backend.activate():
            numbers = device_rows(as_index(rows), batch.rows, batch.backend)
            if out is None:
                out = ColumnStore(batch, self._schema)
            else:
                self._check_reusable(out, numbers)
            out._batch = batch.gather(numbers, out._buffers)
        out._schema, out._ancestry = self._schema.of_subset(), self._ancestry
        return out

    def _check_reusable(self, out: "ColumnStore", numbers: Array) -> None:
        if not isinstance(out, ColumnStore) or out.device != self.device:
            raise ArgumentError(f"out must be a ColumnStore on {self.device}, such as an earlier take() returned")
        inputs = [numbers, *(array for column in self._batch.physical() for array in column.arrays())]
        if out is self or lie_in(inputs, out._buffers):
            raise ArgumentError("out shares memory with the store that is being read: use another buffer")

    def bin(self, bins: Bins) -> "ColumnStore":
        """A store in which the columns that `bins` names hold codes. The others are shared."""
        if raw := [name for name in self._schema.may_be_raw(recipes_of(bins)) if name not in self._schema.bins]:
            raise ArgumentError(
                f"the bins of {raw[0]!r} are for values that took the place of a source's column, and these may be "
                "the source's: bin the Dataset, with prepared="
            )
        store = self._binned(bins)
        schema = store._schema
        unknown = (name for name in bins if schema.has_raw(name) and schema.lineage_of(name).folded is None)
        due = (name for name in unknown if bins[name].lists_values)
        lineage = {name: replace(schema.lineage_of(name), folded=self._folded(name, store)) for name in due}
        return ColumnStore(store._batch, schema.noting(lineage).without_raw(), self._ancestry)

    def _folded(self, name: str, binned: "ColumnStore") -> dict[int, int]:
        feature, backend = binned._schema.bins[name], self._batch.backend
        probes, raw = probes_of(feature, self._schema.types[name]), self._batch.columns([name])
        with backend.activate():
            probed = [_counts(Binner({name: probe}, backend)(raw)[name], probe) for probe in probes]
            return folded_rows(feature, probed, _counts(binned._batch.column(name), feature))

    def _binned(self, bins: Bins) -> "ColumnStore":
        """For a caller that needs only the codes, and not what they can tell."""
        batch, schema = self._batch, self._schema
        pending, tables = schema.unbinned(bins), recoding_tables(schema, bins)
        coarser = {name: bins[name] for name in tables}
        with batch.backend.activate():
            batch = batch.adding(recode(batch.columns(coarser), tables))
            batch = batch.adding(Binner(pending, batch.backend)(batch.columns(pending)))
        return ColumnStore(batch, schema.recoded(coarser).coded(pending, self._ancestry))

    def histogram(
        self, columns: str | Iterable[str] | None = None, *, weights: str | Iterable[str] = ()
    ) -> Histogram:
        """Rows and sums of weight columns by code, for the named binned columns or for all of them."""
        batch = self._batch
        features, weights = histogram_inputs(self._schema, columns, weights)
        with batch.backend.activate():
            values = {raw_name(name): bind(col(name), self._schema).compute(batch) for name in weights}
            tally = Tally(features, list(values), batch.backend)
            tally.add({**batch.entries, **values})
            cells = tally.cells()
        labels = [name for name in weights if raw_name(name) in tally.labels]
        return Histogram(self._schema.select(features), weights, cells, labels)

    def to_layout(self, order: str, *, dtype: Any = None) -> Matrix:
        """All columns as one matrix.

        `dtype=int8` subtracts 128 from 8-bit codes. Any other cast that could lose a value is refused.
        """
        batch = self._batch
        layout, dtype = Layout(order, batch.rows, len(batch.entries)), matrix_dtype(batch.schema, dtype)
        with batch.backend.activate():
            return to_matrix(batch.backend, batch.columns(batch.entries), layout, dtype)

    def to_device(self, device: str) -> "ColumnStore":
        """This store on a device, sharing its memory if it is there already."""
        return ColumnStore(self._batch.to_backend(backend_for(device)), self._schema, self._ancestry)

    def to_arrow(self) -> pa.Table:
        """A host table. A binned column has its values if the codes tell them, and else its bins as text."""
        return Export(self._schema)(self._batch)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def __reduce__(self) -> tuple[Any, ...]:
        return ColumnStore, (self._batch, self._schema, self._ancestry)


def _cells(batch: Batch, name: str, schema: Schema) -> list[str]:
    column = batch.only([name]).to_backend(backend_for("cpu")).column(name)
    found = texts(readable(column, batch.bins.get(name), schema.lineage_of(name)))
    return ["null" if text is None else printable(text, _CELL_LETTERS) for text in found]


def _counts(codes: Column, feature: FeatureBins) -> Counts:
    tally = Tally({"": feature}, (), codes.backend)
    tally.add({"": codes})
    return tally.cells()[:, 0].astype(np.int64)


# The ways in for hand-offs. They are no part of the public API.


def batch_of(store: ColumnStore) -> Batch:
    return store._batch


def held_schema(store: ColumnStore) -> Schema:
    return store._schema


def codes_of(store: ColumnStore, bins: Bins) -> Batch:
    return store._binned(bins)._batch


def histogram_inputs(
    schema: Schema, columns: str | Iterable[str] | None, weights: str | Iterable[str]
) -> tuple[dict[str, FeatureBins], tuple[str, ...]]:
    """The features and the weight columns that the arguments of `histogram` name."""
    names, weights = tuple(schema.bins) if columns is None else as_names(columns), as_names(weights)
    if not names:
        raise ColumnTypeError("a histogram needs a binned column: call bin() first")
    for name in weights:
        if kind_of(type := bind(col(name), schema).type) not in ("bool", "int", "float"):
            raise ColumnTypeError(f"weight column {name!r} holds {type}: a weight must be a column of numbers")
    return {name: schema.bins_of(name) for name in names}, weights
