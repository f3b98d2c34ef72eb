"""What a Model asks of a trainer's library: a booster in raw units, and what the forest cannot work out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.applying import Binner
from coltile.binning.coercion import float_edges
from coltile.columns.arrow import decoded
from coltile.columns.batch import Batch, batch_from_arrow
from coltile.columns.column import Column
from coltile.columns.streams import slices
from coltile.devices import backend_for
from coltile.errors import ColumnTypeError, ExportError, optional_module
from coltile.models.file import Trained
from coltile.models.formats import reading_trees
from coltile.models.records import as_batch
from coltile.models.tables import check_raw, schema_of, table_columns
from coltile.models.targets import offset_values
from coltile.table.exchange import is_worded, noted_codes
from coltile.types.bins import Bins, FeatureBins
from coltile.types.dtypes import TEMPORAL, TICKS_PER_SECOND, kind_of, time_unit
from coltile.types.schema import Schema, flat_types

_CHUNK_CELLS = 1 << 21


class Adapter(ABC):
    """Each library's is the class `Booster` in `coltile.interop.<library>.booster`. Threads can share one."""

    def __init__(self, trained: Trained) -> None:
        self.trained, self.bins = trained, trained.bins

    @abstractmethod
    def in_raw_units(self) -> Any:
        """The library's own model, which gives on `input_of(rows)` what the Model gives on the rows."""

    @abstractmethod
    def input_of(self, rows: Any, names: Mapping[str, str]) -> Any:
        """A raw table as `booster_frame` gives it, with what else the library needs."""

    @abstractmethod
    def _scores(self, batch: Batch, margin: bool) -> Any:
        """On one thread, from a batch of codes and offsets, to an array on the host."""

    @abstractmethod
    def _contributions(self, batch: Batch, threads: int) -> Any:
        """SHAP values: rows by outputs, if several, by features and the bias. 0 threads means all."""

    def own_importances(self) -> Any:
        """For each feature, what stands in for the gain in a library whose models do not keep that."""
        raise NotImplementedError

    def scores(self, *batches: Batch, margin: bool) -> NDArray[Any]:
        """With no batch, this and `contributions` give just the shape."""
        with reading_trees(self.trained.trainer, "score"):
            return self._joined(lambda chunk: self._scores(chunk, margin), batches)

    def contributions(self, *batches: Batch, threads: int = 1) -> NDArray[Any]:
        with reading_trees(self.trained.trainer, "explain"):
            return self._joined(lambda chunk: self._contributions(chunk, threads), batches)

    def _joined(self, ask: Callable[[Batch], Any], batches: Sequence[Batch]) -> NDArray[Any]:
        parts = [ask(chunk) for batch in batches for chunk in chunks(batch, len(self.bins))]
        # A library loses the shape of an empty result.
        return np.concatenate(parts or [ask(self._missing_row())[:0]])

    def _missing_row(self) -> Batch:
        cpu = backend_for("cpu")
        offsets = Batch(cpu, 1, {name: Column.of(cpu, np.zeros(1)) for name in self.trained.offsets})
        return as_batch(np.zeros((len(self.bins), 1), np.uint32), self.bins, offsets)

    def _host_offsets(self, batch: Batch) -> Any:
        """What is added to the margins, if the library leaves that to its caller."""
        offsets = self.trained.offsets
        return offset_values(batch.only(offsets).to_backend(backend_for("cpu")), offsets) if offsets else 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.trained,)


def chunks(batch: Batch, columns: int) -> Iterator[Batch]:
    """Views of a batch that stay small as floats."""
    return slices(batch, range(batch.rows), max(_CHUNK_CELLS // columns, 1))


def booster_frame(data: Any, bins: Bins, names: Mapping[str, str], named: bool) -> Any:
    """A pandas frame with a float64 or categorical column for each feature, under its name in the booster.

    Unless `named`, categories are their positions, for a booster that holds none and may not take them.
    """
    pd = optional_module("pandas", "dataframe")
    if (schema := schema_of(data)) and (worded := [name for name in bins if is_worded(schema, name)]):
        raise ColumnTypeError(f"column {worded[0]!r} holds codes, and a booster takes values: pass the source")
    table, cpu = table_columns(data, list(bins)), backend_for("cpu")
    types = flat_types(table.schema, "the table")
    check_raw(Schema(types, lineage=noted_codes(table.schema)), bins, True, "")
    records = pa.RecordBatch.from_arrays([column.combine_chunks() for column in table.columns], list(bins))
    columns = batch_from_arrow(records, types, cpu, "the table").columns(bins)
    codes, frame = Binner(bins, cpu)(columns), {}
    for name, feature in bins.items():
        if feature.ordered:
            frame[names[name]] = np.where(codes[name].values, codes[name].values - 1.0, np.nan)
        elif feature.categorical:
            # XGBoost refuses a column without categories.
            positions = np.arange(max(feature.num_codes - 1, 1))
            categories = feature.categories if named and not feature.merges_categories else positions
            frame[names[name]] = pd.Categorical.from_codes(codes[name].values.astype(np.int32) - 1, categories)
        else:
            frame[names[name]] = np.where(codes[name].values, _numbers(decoded(columns[name]), feature), np.nan)
    return pd.DataFrame(frame, index=data.index if isinstance(data, pd.DataFrame) else None)


def _numbers(column: Column, feature: FeatureBins) -> NDArray[np.float64]:
    """Times become whole ticks of the bins' type, rounded down, which keeps each on its side of every edge."""
    values = column.values
    if kind_of(column.type) in TEMPORAL and kind_of(feature.type) in TEMPORAL:
        scale = Fraction(TICKS_PER_SECOND[time_unit(feature.type)]) / TICKS_PER_SECOND[time_unit(column.type)]
        return np.asarray((values.astype(np.int64) // scale.denominator).astype(np.float64) * scale.numerator)
    return np.asarray(values, np.float64)


def rounded_edges(feature: FeatureBins, dtype: type[np.floating[Any]]) -> NDArray[Any]:
    """A numeric feature's edges as floats. Times count their type's ticks, and ordered categories from 0."""
    if feature.ordered:
        return np.arange(1, len(feature.points)).astype(dtype)
    with np.errstate(over="ignore"):
        return float_edges(feature).astype(dtype)


def blurred_edges(feature: FeatureBins, dtype: type[np.floating[Any]] = np.float32) -> NDArray[np.bool_]:
    """For each edge, whether it and the value just below it become one number as `dtype`."""
    edges = feature.points
    if feature.ordered or edges.dtype == np.bool_:
        return np.zeros(max(feature.num_codes - 2, 0), np.bool_)
    with np.errstate(over="ignore"):
        below = np.nextafter(edges, edges.dtype.type(-np.inf)) if edges.dtype.kind == "f" else edges - 1
        # `booster_input` gives float64, so an integer can be rounded twice.
        return np.asarray(below.astype(np.float64).astype(dtype) >= rounded_edges(feature, dtype))


class Thresholds:
    """A trainer's thresholds in raw units, for a booster that is to score as its Model does."""

    def __init__(
        self,
        bins: Bins,
        of_edges: Callable[[FeatureBins], NDArray[Any]],
        blurred: Callable[[FeatureBins], NDArray[np.bool_]],
        reads: str,
    ) -> None:
        """The two functions give an item for each edge. `reads` says what the trainer makes of a value."""
        self._names, self._reads = list(bins), reads
        self._tables = [None if f.nominal else (of_edges(f).tolist(), blurred(f)) for f in bins.values()]

    def at(self, place: int, bins_left: float, below_all: float, above_all: float) -> float:
        """For a split with so many of a numeric feature's bins on its left. The last two are for none and all."""
        thresholds, blurred = self._tables[place] or ((), ())
        if not 1 <= bins_left <= len(thresholds):
            return below_all if bins_left < 1 else above_all
        if blurred[int(bins_left) - 1]:
            raise ExportError(
                f"a booster would score wrongly, since {self._reads}, and so cannot tell apart values of "
                f"{self._names[place]!r} that the trees do: use Model.predict, or train on that feature in "
                "another form, such as float32, a date or the distance from a starting point"
            )
        return float(thresholds[int(bins_left) - 1])
