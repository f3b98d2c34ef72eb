"""Extend a plan by a step that chooses rows by position or at random."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.columns.hashing import salt
from coltile.columns.subrow import as_index, host_index, row_numbers
from coltile.errors import ArgumentError
from coltile.limits import MAX_FOLDS, MAX_REPEATS, whole_number
from coltile.plan.plan import Plan
from coltile.plan.sources import ROW, Memo
from coltile.plan.sources.counted import Counted
from coltile.plan.sources.taken import Taken
from coltile.plan.splits import Fold, Resample, Sample, StratifiedFold
from coltile.plan.splits.group_folds import GroupFold, GroupFolds
from coltile.plan.steps import Step
from coltile.plan.values import has_values, noting_draw, value_column
from coltile.types.schema import Schema, as_names


def take(plan: Plan, rows: Any) -> Plan:
    # A copy, since the plan must not change with the caller's array.
    index = host_index(as_index(rows)).copy()
    return replace(_positions(plan, index), repeats=plan.repeats or _may_repeat(index, plan.rows))


def _may_repeat(index: NDArray[Any], rows: int | None) -> bool:
    if index.dtype.kind == "b" or len(index) < 2:
        return False
    if rows is None and index.min() < 0 <= index.max():
        return True
    numbers = index if rows is None else row_numbers(index, rows)
    if (numbers[1:] > numbers[:-1]).all():
        return False
    numbers = np.sort(numbers)
    return bool((numbers[1:] == numbers[:-1]).any())


def take_slice(plan: Plan, start: int | None, stop: int | None, step: int) -> Plan:
    bounds = [None if value is None else whole_number("a bound of a slice", value) for value in (start, stop)]
    if not whole_number("step", step):
        raise ArgumentError("the step of a slice cannot be 0")
    return _positions(plan, slice(bounds[0], bounds[1], step))


def _positions(plan: Plan, index: Any) -> Plan:
    """Pick rows by position, ahead of the last steps that keep all rows, which then have fewer to work on."""
    cut = max((place + 1 for place, step in enumerate(plan.steps) if step.changes_rows), default=0)
    source, nesting = plan.source, plan.nesting
    if cut:
        source, nesting = Counted(Plan(source, Schema({}), plan.steps[:cut]), counts=plan.counts), nesting + 1
    if not isinstance(source, Taken):
        nesting += 1
    return replace(plan.as_subset(), source=Taken.of(source, index), steps=plan.steps[cut:], nesting=nesting)


def _draw(plan: Plan, seed: int, purpose: str, key: str | None) -> tuple[Plan, int, str | None]:
    """The plan with one more random step counted, that step's salt, and the column with the key's values."""
    bits = salt(whole_number("seed", seed), purpose, plan.draws)
    if key is None:
        return replace(plan, draws=plan.draws + 1), bits, None
    plan, held = value_column(plan, as_names([key])[0])
    # A store begins the count of draws anew, so the key may have met this salt on its way in.
    while bits in plan.schema.lineage_of(key).draws:
        bits = salt(bits, purpose, plan.draws)
    return replace(plan, draws=plan.draws + 1, schema=noting_draw(plan, key, bits)), bits, held


def _strata(plan: Plan, name: str) -> tuple[Plan, str]:
    """The plan and its column of classes: values where the bins are of single ones, and else codes."""
    schema = plan.schema
    schema.type_of(as_names([name])[0])
    if name in schema.bins and schema.bins[name].categorical and schema.has_raw(name):
        return value_column(plan, name)
    return value_column(plan, name, missing_matters=False) if has_values(plan, name) else (plan, name)


def sample(plan: Plan, fraction: float, seed: int, with_replacement: bool, key: str | None) -> Plan:
    most = MAX_REPEATS if with_replacement else 1
    if not isinstance(fraction, Real) or math.isnan(fraction) or not 0 <= fraction <= most:
        raise ArgumentError(f"fraction must be a number from 0 to {most}, not {fraction!r}")
    plan, bits, key = _draw(plan, seed, "sample", key)
    hashed = ROW if key is None else key
    if not with_replacement:
        return plan.then(Sample(bits, hashed, float(fraction)))
    return replace(plan.then(Resample(bits, hashed, float(fraction))), repeats=True, nesting=plan.nesting + 1)


def kfold(
    plan: Plan, k: int, seed: int, key: str | None, stratify: str | None, balanced: bool
) -> list[tuple[Plan, Plan]]:
    k = whole_number("k", k, 2, MAX_FOLDS)
    plan, bits, key = _draw(plan, seed, "kfold", key)
    group = plan.identity if key is None else key
    if stratify is not None:
        plan, stratify = _strata(plan, stratify)
    fold: Callable[[int, bool], Step]
    if stratify is None and not balanced:
        fold = partial(Fold, bits, group, k)
    elif stratify is not None and key is None and not plan.repeats:
        plan = replace(plan, source=Counted(plan, stratify), steps=(), nesting=plan.nesting + 1)
        fold = partial(StratifiedFold, bits, stratify, k)
    else:
        fold = partial(GroupFold, bits, group, k, assignment=GroupFolds(plan, bits, group, stratify, k, Memo()))
        plan = replace(plan, nesting=plan.nesting + 1)
    return [(plan.then(fold(number, False)), plan.then(fold(number, True))) for number in range(k)]
