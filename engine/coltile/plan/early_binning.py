"""Let a source give codes where it can make them more quickly than values."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from coltile.plan.sources.source import Source
from coltile.plan.steps.columns import Bin
from coltile.plan.steps.predicting import Predict
from coltile.plan.steps.step import Keep, Step


def binned_early(source: Source, steps: Sequence[Step]) -> tuple[Source, list[Step]]:
    """A source and steps with the same result. A column is binned early unless an earlier step uses it."""
    used: set[str] = set()
    kept: list[Step] = []
    for step in _with_plain_binning(steps):
        rest = step
        if type(step) is Bin:
            source, taken = source.binning({name: bins for name, bins in step.bins.items() if name not in used})
            rest = replace(step, bins={name: bins for name, bins in step.bins.items() if name not in taken})
        if not isinstance(step, Keep):
            used.update(step.reads, step.writes)
        kept.append(rest)
    return source, kept


def _with_plain_binning(steps: Sequence[Step]) -> Iterator[Step]:
    """A model's features are binned by a step of their own, where nothing later needs their values."""
    for step, following in pairwise([*steps, None]):
        if isinstance(step, Predict) and isinstance(following, Keep):
            yield from step.apart(following.names)
        elif step is not None:
            yield step
