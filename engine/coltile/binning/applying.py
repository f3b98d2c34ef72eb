"""Turn values into codes, and codes into those of coarser bins."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.coercion import as_met, categories_as, points_as, rounding_type
from coltile.binning.search import BinJob, Search, bin_columns
from coltile.binning.search.strings import StringSet
from coltile.columns.arrow import column_from_arrow, decoded
from coltile.columns.column import Column
from coltile.devices import Array, Backend, backend_for
from coltile.errors import ColumnTypeError
from coltile.types.bins import Categories, FeatureBins, code_dtype
from coltile.types.dtypes import kind_of
from coltile.types.scalars import ceiling
from coltile.types.schema import Schema

SEARCH_BYTES = 16 * 1024
"""What a kernel's search index takes for one feature, beside a multiple of its edges."""


def searchable(values: Any) -> Any:
    """The same numbers in a dtype that the kernels take."""
    if values.dtype == np.float16:
        return values.astype(np.float32)
    return values.view(np.uint8) if values.dtype == np.bool_ else values


class _Search(NamedTuple):
    search: Search
    values: Array = None
    """For a categorical feature, the one value that each result of the search stands for."""
    codes: Array = None
    """And its code. The last is that of any other value."""


class StringCodes:
    """What finding a feature's strings needs, made once."""

    def __init__(self, feature: FeatureBins) -> None:
        points, codes = feature.spellings
        self.known = StringSet(points.type, len(points))
        _, firsts = np.unique(self.known.add(points), return_index=True)
        self.codes = np.append(feature.other, codes[firsts]).astype(feature.dtype)
        """That of all other strings, and then theirs."""

    def __call__(self, strings: pa.Array) -> NDArray[Any]:
        return self.codes.take(self.known.find(strings) + 1)


class Binner:
    """Bins batch after batch, building each feature's search index once for each type that it meets."""

    def __init__(self, bins: Mapping[str, FeatureBins], backend: Backend) -> None:
        self.bins = bins
        self._backend = backend
        self._strings: dict[str, StringCodes] = {}
        self._found_dtypes = {name: _found_dtype(feature) for name, feature in bins.items()}
        self._searches: dict[tuple[str, pa.DataType], _Search] = {}

    def __call__(self, columns: Mapping[str, Column]) -> dict[str, Column]:
        return self.some({name: columns[name] for name in self.bins})

    def some(self, columns: Mapping[str, Column]) -> dict[str, Column]:
        """The codes of just these columns."""
        codes = self._codes(columns)
        return {name: Column.of(self._backend, array) for name, array in zip(columns, codes, strict=True)}

    def plain_search(self, name: str, type: pa.DataType) -> Search | None:
        """The search, if all that a column of numbers takes is to run it. Otherwise None."""
        feature = self.bins[name]
        if feature.categorical or kind_of(feature.type) == "null" or rounding_type(feature, type) is not None:
            return None
        return self._prepare(feature, type).search

    def _codes(self, columns: Mapping[str, Column]) -> list[Array]:
        backend, xp = self._backend, self._backend.xp
        codes: list[Array] = []
        jobs: dict[int, BinJob] = {}
        searches: dict[int, _Search] = {}
        for place, (name, given) in enumerate(columns.items()):
            feature = self.bins[name]
            column = as_met(decoded(given), feature)
            if (search := self._searches.get((name, column.type))) is None:
                if "null" in (kind_of(column.type), kind_of(feature.type)) or feature.num_codes == 1:
                    codes.append(xp.zeros(len(column), feature.dtype))
                    continue
                if column.labels is not None:
                    codes.append(column.look_up(self.string_codes(name)(column.labels), 0))
                    continue
                search = self._searches[name, column.type] = self._prepare(feature, column.type)
            codes.append(xp.empty(len(column), self._found_dtypes[name]))
            values = searchable(column.values)
            searches[place] = search
            jobs[place] = BinJob(values, column.valid, search.search, feature.zero_as_missing, codes[place])
        if jobs:
            bin_columns(backend, list(jobs.values()))
        for place, job in jobs.items():
            search = searches[place]
            if search.values is not None:
                is_listed = (search.values[job.out] == job.values) | (job.out == 0)
                codes[place] = xp.where(is_listed, search.codes[job.out], search.codes[-1])
        return codes

    def string_codes(self, name: str) -> StringCodes:
        if name not in self._strings:
            self._strings[name] = StringCodes(self.bins[name])
        return self._strings[name]

    def _prepare(self, feature: FeatureBins, type: pa.DataType) -> _Search:
        if not feature.categorical:
            return _Search(Search(searchable(points_as(feature, type)[0])))
        # The search finds the last category at or below a value; a comparison then tells whether it is that one.
        listed = categories_as(feature, type)
        points = searchable(listed.points)
        values = np.zeros(len(points) + 2, points.dtype)
        codes = np.concatenate([[0], listed.codes, [feature.other]]).astype(feature.dtype)
        values[1:-1] = points
        upload = self._backend.upload
        return _Search(Search(points[1:]), upload(values), upload(codes))


def _found_dtype(feature: FeatureBins) -> np.dtype[Any]:
    """Of the results of a search, which tells apart the categories that share a code."""
    return feature.dtype if feature.shared is None else code_dtype(len(feature.listed.codes) + 1)


def nested_table(name: str, old: FeatureBins, new: FeatureBins, covered: bool) -> NDArray[Any]:
    """The new code for each old one, if each new bin is a union of old ones. `covered` is as in `Lineage`."""
    if old.extends(new):
        return code_table(old, new)
    if old.type != new.type or old.zero_as_missing != new.zero_as_missing:
        raise _not_nested(name, "were fitted on another type, or differ in zero_as_missing")
    if old.categorical and not covered and not _hides_no_new_category(old, new):
        raise _not_nested(name, "may have lost categories that these tell apart")
    if old.categorical:
        members = old.listed
    elif covered and old.values is not None:
        members = Categories(old.values, np.arange(1, old.num_codes))
    elif not new.categorical and np.isin(new.points, old.points).all():
        lowest = np.array([ceiling(-math.inf, old.type)], old.points.dtype)
        members = Categories(np.concatenate([lowest, old.points]), np.arange(1, old.num_codes))
    else:
        raise _not_nested(name, "lack an edge of these")
    # The lowest value of a bin may be zero.
    codes = _codes(members.points, replace(new, zero_as_missing=False))
    table = np.zeros(old.num_codes, new.dtype)
    table[members.codes] = codes
    if old.other > len(old.points):
        table[old.other] = new.other
    if (table[members.codes] != codes).any() or (not covered and table[old.other] != new.other):
        raise _not_nested(name, "merge categories that these tell apart")
    return table


def _hides_no_new_category(old: FeatureBins, new: FeatureBins) -> bool:
    """Whether the categories that `old` does not list would all get one new code."""
    if not new.categorical:
        return False
    categories, codes = new.listed
    unlisted = _codes(categories, replace(old, other=0, zero_as_missing=False)) == 0
    return bool((codes[unlisted] == new.other).all())


def _codes(points: Any, feature: FeatureBins) -> NDArray[Any]:
    host = backend_for("cpu")
    if isinstance(points, pa.Array):
        column = column_from_arrow(points, points.type, host)
    else:
        column = Column(host, feature.type, np.ascontiguousarray(points))
    return np.asarray(Binner({"": feature}, host)({"": column})[""].values)


def _not_nested(name: str, reason: str) -> ColumnTypeError:
    return ColumnTypeError(
        f"column {name!r} already holds the codes of other bins, which {reason}, so these bins do not nest in "
        "them: bin the raw values"
    )


def code_table(old: FeatureBins, new: FeatureBins) -> NDArray[Any]:
    """The new code for each old one, where `old` extends `new`: the later categories are missing."""
    codes = np.arange(old.num_codes)
    return np.where(codes < new.num_codes, codes, 0).astype(new.dtype)


def recoding_tables(schema: Schema, bins: Mapping[str, FeatureBins]) -> dict[str, NDArray[Any]]:
    """For those of `bins` whose columns hold the codes of other ones."""
    return {
        name: nested_table(name, schema.bins[name], feature, schema.lineage_of(name).covered)
        for name, feature in bins.items()
        if schema.bins.get(name, feature) != feature
    }


def recode(columns: Mapping[str, Column], tables: Mapping[str, NDArray[Any]]) -> dict[str, Column]:
    return {name: Column.of(column.backend, column.look_up(tables[name], 0)) for name, column in columns.items()}
