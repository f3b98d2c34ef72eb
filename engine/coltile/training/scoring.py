"""Score a Dataset in a job. A Model imports this, and Dask with it, only when it is given one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.columns.batch import Batch
from coltile.dataset import Dataset, query_of
from coltile.jobs import hold
from coltile.models.preparation import Preparation
from coltile.models.scorer import Scorer, by_rows
from coltile.plan import building, scoring
from coltile.plan.cost import WORD_BYTES
from coltile.plan.steps.marking import MarkCodes
from coltile.plan.values import unbinned
from coltile.types.bins import Bins
from coltile.types.recipes import Recipe

SAME_STEPS = "make these rows from the source's by the same steps as the model's training rows"
"""The advice where there is no `prepared` to pass."""


def with_features(
    ds: Dataset, preparation: Preparation, prepared: bool | None = None, labels: Mapping[str, Recipe] | None = None
) -> Dataset:
    """And with those of `labels` made that it has raw. The Dataset itself, if it has them all."""
    query = query_of(ds)
    preparation = preparation.with_labels(labels, query.schema) if labels else preparation
    plan = scoring.with_features(query.plan, preparation, prepared)
    return ds if plan is query.plan else Dataset(replace(query, plan=plan))


def marked(ds: Dataset, bins: Bins) -> Dataset:
    """With the features that are not binned taken for codes."""
    query = query_of(ds)
    step = MarkCodes({name: feature for name, feature in bins.items() if name not in query.schema.bins})
    return Dataset(replace(query, plan=query.plan.then(step, query.schema.binned(step.bins))))


def predictions(ds: Dataset, scorer: Scorer) -> NDArray[Any]:
    query, names = query_of(ds), [f"\0score {output}" for output in range(scorer.outputs)]
    # Like the array that it returns, the model is the caller's, and lies outside the budget.
    plan = scoring.scored(query.plan, replace(scorer, model_bytes=0), names)
    runner = replace(query, plan=building.select(plan, names)).runner()
    return by_rows(np.concatenate(hold.collect(runner, partial(_on_host, names)), axis=1))


def _on_host(names: Sequence[str], batch: Batch) -> NDArray[Any]:
    with batch.backend.activate():
        return np.stack([batch.backend.download(batch.column(name).values) for name in names])


def contributions(ds: Dataset, bins: Bins, offsets: Sequence[str], explain: Callable[..., Any]) -> NDArray[Any]:
    query = query_of(ds.bin(bins).select(*bins, *offsets))
    # They are held in chunks and joined. With no batch, `explain` gives just their shape.
    sink = hold.Hold("explain", explain, 2 * WORD_BYTES * math.prod(explain().shape[1:]))
    return np.concatenate(hold.converted(replace(query, plan=unbinned(query.plan, offsets)).runner(), sink))
