"""Give the bins of an ordered category that order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from coltile.columns.arrow import common_order, host_values
from coltile.expr import Term
from coltile.jobs import hold
from coltile.jobs.runner import Runner
from coltile.plan.partition import Partition
from coltile.plan.sink import MergingSink
from coltile.plan.splits import choosing
from coltile.plan.steps.columns import Assign
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import STRINGS, kind_of, label_type
from coltile.types.records import are_rising
from coltile.types.schema import Schema

Dictionaries = dict[str, list[pa.Array]]


def in_order(runner: Runner, bins: Mapping[str, FeatureBins]) -> dict[str, FeatureBins]:
    """With all categories of the columns' dictionaries. Numbers that rise by their values are in order already."""
    ordered = {}
    for name, order in orders(Runner(runner.plan, list(bins), runner.executor)).items():
        ordered[name] = replace(bins[name], ordered=True)
        if kind_of(bins[name].type) in STRINGS:
            ordered[name] = replace(ordered[name], points=order, extended=True)
        elif not are_rising(points := host_values(order)):
            ordered[name] = replace(ordered[name], points=points.copy(), extended=True)
    return ordered


def orders(runner: Runner) -> dict[str, pa.Array]:
    """The categories of each of a job's columns. Dictionaries that make no one order are refused."""
    blocks = runner.merged(_Dictionaries()) if runner.names else ()
    return {name: common_order(found) for block in blocks for name, found in block.items()}


def first_categories(runner: Runner, term: Term) -> pa.Array:
    """Those of an ordered term in the first rows of the job's plan."""
    plan = runner.unresolved.then(Assign({"categories": term}), Schema({"categories": term.type}))
    plan = choosing.take_slice(plan, 0, 1, 1) if plan.exact else plan
    batches = hold.stream(Runner(plan, plan.schema.names, runner.executor))
    first = next((batch for batch in batches if batch.rows), None)
    return pa.nulls(0, label_type(term.type)) if first is None else first.column("categories").labels


@dataclass(frozen=True)
class _Dictionaries(MergingSink):
    name = "orders"

    def consume(self, partition: Partition) -> Dictionaries:
        found: Dictionaries = {}
        for batch in partition.scan():
            found = self.merge([found, {name: [batch.column(name).labels] for name in partition.schema.names}])
        return found

    def merge(self, results: Sequence[Dictionaries]) -> Dictionaries:
        merged: Dictionaries = {}
        for name, dictionaries in (pair for result in results for pair in result.items()):
            known = merged.setdefault(name, [])
            known += [each for each in dictionaries if not any(map(each.equals, known))]
        return merged
