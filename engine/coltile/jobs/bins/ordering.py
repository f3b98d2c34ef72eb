"""Give the bins of an ordered category that order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from coltile.columns.arrow import common_order
from coltile.jobs.runner import Runner
from coltile.plan.partition import Partition
from coltile.plan.sink import MergingSink
from coltile.types.bins import FeatureBins
from coltile.types.dtypes import LABELS, kind_of

Dictionaries = dict[str, list[pa.Array]]


def in_order(runner: Runner, bins: Mapping[str, FeatureBins]) -> dict[str, FeatureBins]:
    """Text gets all categories of its dictionaries, which takes a pass. Numbers and times rise by their values."""
    ordered = {name: replace(feature, ordered=True) for name, feature in bins.items()}
    texts = [name for name, feature in bins.items() if kind_of(feature.type) in LABELS]
    for block in Runner(runner.plan, texts, runner.executor).merged(_Dictionaries()) if texts else ():
        for name, found in block.items():
            ordered[name] = replace(ordered[name], points=common_order(found), extended=True)
    return ordered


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
