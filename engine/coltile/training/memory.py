"""Refuse a training whose containers would get its process killed."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import psutil
from dask.utils import format_bytes

from coltile.cluster.internals import process_memory_limit
from coltile.cluster.surroundings import enclosing_worker
from coltile.errors import BudgetError
from coltile.training.survey import Rows

_KILLED_AT = 0.95
"""The share of its limit at which Dask ends a worker."""


class Footprint(NamedTuple):
    """What a trainer takes of the host's memory at its peak. The figures are fitted to measured peaks."""

    trainer: str
    train_row_bytes: float
    eval_row_bytes: float
    index_bytes: int = 0
    """If any value of a set is missing, what each present one takes in place of a byte."""
    remedy: str = "take fewer rows or features, or give it more memory"


class Load(NamedTuple):
    """What one process is to hold."""

    process: str
    spare_bytes: int
    rows: Sequence[int]
    """Of the training set, and of each evaluation set."""


def spare_bytes(worker: Any) -> int:
    """What this process can still take. `worker` is the Dask worker that it is, or None."""
    limit = (worker and worker.memory_manager.memory_limit) or process_memory_limit()
    return max(int(limit * _KILLED_AT) - int(psutil.Process().memory_info().rss), 0)


def check_fits_here(footprint: Footprint, sets: Sequence[Rows]) -> None:
    here = Load("this process", spare_bytes(enclosing_worker()), [rows.count for rows in sets])
    check_fits(footprint, sets, [here])


def check_fits(footprint: Footprint, sets: Sequence[Rows], loads: Sequence[Load]) -> None:
    """The first of `sets` is trained on. Their features are read only if the missing values decide the matter."""
    row_bytes = np.array([footprint.train_row_bytes] + [footprint.eval_row_bytes] * (len(sets) - 1))
    features = len(sets[0].ds.bins or ())

    @cache
    def index_row_bytes() -> list[float]:
        present = [_present_values(rows) for rows in sets]
        return [max(footprint.index_bytes * each - features, 0) if each < features else 0 for each in present]

    for process, spare, rows in loads:
        needed = row_bytes @ rows
        if needed <= spare < needed + sum(rows) * features * (footprint.index_bytes - 1):
            needed += np.dot(index_row_bytes(), rows)
        if needed > spare:
            raise BudgetError(
                f"{footprint.trainer} needs about {format_bytes(int(needed))} for the {sum(rows):,} rows of "
                f"{process}, which has {format_bytes(spare)} to spare: {footprint.remedy}"
            )


def _present_values(rows: Rows) -> float:
    """How many features of an average row are not missing."""
    histogram = rows.ds.histogram()
    return sum(1 - int(histogram[name].counts[0]) / rows.count for name in rows.ds.bins or ())
