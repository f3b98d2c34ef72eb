"""Find the queries of a ranking, and refuse sets that have each a part of one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.columns.arrow import decoded
from coltile.columns.batch import Batch
from coltile.columns.hashing import keys_of, mix
from coltile.errors import ArgumentError
from coltile.errors.remedies import Message, Remedy
from coltile.plan.plan import Plan
from coltile.plan.splits.draws import Fold, StratifiedFold
from coltile.training.inputs import GROUP


class Queries(NamedTuple):
    """Runs of consecutive rows that have one group."""

    keys: NDArray[np.uint64]
    sizes: NDArray[np.int64]
    digests: NDArray[np.uint64]
    """Of each one's labels, in any order."""

    @classmethod
    def of(cls, batch: Batch, group: str, label: str) -> "Queries":
        column = decoded(batch.column(GROUP))
        if column.null_count or (column.values != column.values).any():
            raise ArgumentError(
                f"the group {group!r} is missing in some rows, which belong to no query: filter them out"
            )
        keys, labels = (batch.backend.download(keys_of(each)) for each in (column, batch.column(label)))
        return cls.joined([cls(keys, np.ones(batch.rows, np.int64), mix(labels, 1))], group)

    @classmethod
    def joined(cls, pieces: Sequence["Queries"], group: str) -> "Queries":
        """A run that ends one piece and begins the next becomes one. A group may have no second run."""
        nothing = cls(np.empty(0, np.uint64), np.empty(0, np.int64), np.empty(0, np.uint64))
        keys, sizes, digests = map(np.concatenate, zip(nothing, *pieces, strict=True))
        starts = np.flatnonzero(np.append(len(keys) > 0, keys[1:] != keys[:-1]))
        ordered = np.sort(keys[starts])
        if (ordered[1:] == ordered[:-1]).any():
            raise ArgumentError(
                f"rows with the same {group!r} are not next to each other, so a query would be taken for several: "
                f"sort the source by {group!r}, in Polars or DuckDB for example"
            )
        return cls(keys[starts], np.add.reduceat(sizes, starts), np.add.reduceat(digests, starts))


def refuse_fold_of_rows(plan: Plan, group: str, what: str) -> None:
    folds = [step for step in plan.steps if isinstance(step, Fold)]
    if any(isinstance(fold, StratifiedFold) or fold.key == plan.identity for fold in folds):
        raise ArgumentError(
            f"{what} is a fold of single rows, so the test rows' queries are in training too: "
            f"pass key={group!r} to kfold()"
        )


def refuse_split_queries(train: Queries | None, held_out: Queries | None, group: str | None, what: str) -> None:
    """A query that both sets have whole is no mistake: a metric on training rows is often asked for."""
    if train is None or held_out is None:
        return
    _, ours, theirs = np.intersect1d(train.keys, held_out.keys, assume_unique=True, return_indices=True)
    if split := np.count_nonzero(train.digests[ours] != held_out.digests[theirs]):
        raise ArgumentError(
            Message(
                f"{split:,} of the {len(held_out.keys):,} queries of {what} have other rows in the training set, "
                "which would flatter the score: keep queries whole with ",
                Remedy("key", group),
                f" in samples and folds, or if they are different queries, give each its own {group!r}",
            )
        )


def query_weights(by_row: NDArray[np.float32], sizes: NDArray[np.int64]) -> NDArray[np.float32] | None:
    """Each query's weight, or None if the rows of some query differ in theirs."""
    by_query = by_row[np.cumsum(sizes) - 1]
    return by_query if (np.repeat(by_query, sizes) == by_row).all() else None
