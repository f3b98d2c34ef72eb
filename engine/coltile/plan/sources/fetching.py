"""Have rows picked where their chunks are, so that a task of a `take` does not need all those chunks at once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.columns.batch import Batch
from coltile.columns.streams import slices
from coltile.plan.cost import Cost
from coltile.plan.sources.source import Context, Origin, Source, overlapping

# A run of rows that is no longer than a chunk can straddle two.
_DIRECT_CHUNKS = 2


@dataclass(frozen=True, eq=False)
class Fetch:
    """The handle of a batch that another task is to make: rising rows from one group of a source."""

    source: Source
    rows: NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class _Fetched(Origin):
    def describe(self) -> str:
        return "fetched rows"

    def cost(self) -> Cost:
        return Cost()

    def read(self, index: int, span: range, context: Context) -> Iterable[Batch]:
        return slices(context.inputs[self.chunks[index]], span, context.batch_rows)


def cut_for_index(source: Source, index: Any, inputs: list[Any]) -> tuple[Source, Any]:
    """`Source.cut` for the rows of a range or an array. Also returns their positions in what was cut."""
    if not len(index):
        return source.cut(range(0), inputs), index
    ends = [index[0], index[-1]] if isinstance(index, range) else [int(index.min()), int(index.max())]
    reach = range(min(ends), max(ends) + 1)
    if not source.remote or len(overlapping(cuts := _cuts(source), reach)) <= _DIRECT_CHUNKS:
        return source.cut(reach, inputs), index
    rows, places = np.unique(np.asarray(index), return_inverse=True)
    fences = np.unique(np.searchsorted(rows, cuts))
    fetches = [Fetch(source, rows[low:high]) for low, high in pairwise(fences)]
    chunks = range(len(inputs), len(inputs) + len(fetches))
    inputs.extend(fetches)
    starts = tuple(accumulate((len(fetch.rows) for fetch in fetches), initial=0))
    return _Fetched(names=(), chunks=chunks, starts=starts), places


def _cuts(source: Source) -> Sequence[int]:
    return source.boundaries() or [*range(0, source.length, source.longest_task or 1), source.length]
