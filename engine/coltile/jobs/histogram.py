"""Count rows and sum weights by code."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from coltile.jobs.runner import Runner
from coltile.ops.histogram import Cells, Tally
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, scratch
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.sink import FAN_IN, MergingSink
from coltile.table.histogram import Histogram


def histogram(runner: Runner, weights: tuple[str, ...]) -> Histogram:
    features = {name: runner.plan.schema.bins[name] for name in runner.names}
    blocks = runner.merged(_Tabulate(weights))
    covered = {name for name in features if runner.plan.schema.lineage_of(name).covered}
    return Histogram(features, weights, np.concatenate([each.cells for each in blocks]), blocks[0].labels, covered)


class _Tallied(NamedTuple):
    cells: Cells
    labels: set[str]
    """As in `Tally`."""


@dataclass(frozen=True)
class _Tabulate(MergingSink):
    name = "histogram"
    weights: tuple[str, ...]

    @property
    def reads(self) -> Collection[str]:
        return self.weights

    def cost(self, block: Plan) -> Cost:
        codes = sum(feature.num_codes for feature in block.schema.bins.values())
        cell_bytes = WORD_BYTES * codes * (1 + len(self.weights))
        return Cost.of(
            scratch("weights: decoded, as float64, and without nulls", 3 * WORD_BYTES * len(self.weights)),
            Buffer("output", "the histogram", "device", cell_bytes),
            Buffer("output", "the histograms that a merge takes in", "host", FAN_IN * cell_bytes),
        )

    def consume(self, partition: Partition) -> _Tallied:
        tally = Tally(partition.schema.bins, self.weights, partition.backend)
        for batch in partition.scan():
            tally.add(batch.entries)
            del batch
        return _Tallied(tally.cells(), tally.labels)

    def merge(self, results: Sequence[_Tallied]) -> _Tallied:
        total = results[0].cells.copy()
        for result in results[1:]:
            total += result.cells
        return _Tallied(total, set.intersection(*(result.labels for result in results)))
