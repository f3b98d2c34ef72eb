"""Count rows and sum weights by code, and count what the bins fold away."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from coltile.binning.folding import folded_rows, probes_of
from coltile.binning.histograms import Histogram
from coltile.binning.histograms.counting import Cells, Tally, spans_of
from coltile.jobs.runner import Runner
from coltile.plan.cost import WORD_BYTES, Buffer, Cost, scratch
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.schedule import FAN_IN, MergingSink
from coltile.plan.steps import Bin, Rename
from coltile.plan.values import value_column
from coltile.types.lineage import raw_name
from coltile.types.schema import Schema


def histogram(runner: Runner, weights: Sequence[str]) -> Histogram:
    runner = confirmed(runner)
    plan, held = runner.unresolved, {}
    for name in weights:
        plan, held[name] = value_column(plan, name)
    plan, probes = _probed(plan, runner.names)
    names = [*runner.names, *chain(*probes.values())]
    cells, labels = _tabulated(Runner(plan, names, runner.executor), tuple(held.values()))
    schema = _with_folded(runner.unresolved.schema, probes, cells).select(runner.names)
    own_cells = np.concatenate([cells[name] for name in runner.names])
    return Histogram(schema, weights, own_cells, [name for name in weights if held[name] in labels])


def audited(runner: Runner, ranges: bool = False) -> Runner:
    """The same job, after a pass that counts what bins from other rows fold away of the values that it bins.

    That decides what the codes can tell once the values are gone. Bins of ranges are looked at only if asked for.
    """
    bins = runner.unresolved.schema.bins
    names = [name for name in runner.names if name in bins and (ranges or bins[name].lists_values)]
    return _counted(confirmed(runner), names)


def confirmed(runner: Runner) -> Runner:
    """The same job, in which bins from these very rows are checked if the source may have changed since."""
    plan, schema = runner.unresolved, runner.unresolved.schema
    due = {}
    for name in filter(schema.has_raw, runner.names):
        feature = schema.bins[name]
        is_unknown = schema.lineage_of(name).folded is None
        if is_unknown and feature.fitted and schema.is_among_fitted(name, feature, plan.ancestry):
            due[name] = feature.fitted.stamps
    if not due:
        return runner
    stamps = plan.source.stamps() if plan.source.may_change else []
    covered = {name: replace(schema.lineage_of(name), folded={}) for name in due if due[name] == stamps}
    return _counted(Runner(replace(plan, schema=schema.noting(covered)), runner.names, runner.executor), due)


def _counted(runner: Runner, names: Iterable[str]) -> Runner:
    plan = runner.unresolved
    probing, probes = _probed(plan, names)
    if not probes:
        return runner
    discrete = [name for name in probes if plan.schema.bins[name].values is not None]
    cells, _ = _tabulated(Runner(probing, [*discrete, *chain(*probes.values())], runner.executor), ())
    return Runner(replace(plan, schema=_with_folded(plan.schema, probes, cells)), runner.names, runner.executor)


def _probed(plan: Plan, names: Iterable[str]) -> tuple[Plan, dict[str, list[str]]]:
    """The plan with probes' codes for the columns that can be counted and have not been, and the probes' names."""
    probes: dict[str, list[str]] = {}
    hidden = {}
    for name in names:
        lineage = plan.schema.lineage_of(name)
        if lineage.folded is None and lineage.raw_type is not None:
            for number, probe in enumerate(probes_of(plan.schema.bins[name], lineage.raw_type)):
                hidden[probe_name := f"\0probe {number} of {name}"] = probe
                probes.setdefault(name, []).append(probe_name)
    if probes:
        plan = plan.then(Rename({each: raw_name(name) for name in probes for each in probes[name]}, 0))
        plan = plan.then(Bin(hidden), plan.schema.binned(hidden))
    return plan, probes


def _with_folded(schema: Schema, probes: Mapping[str, list[str]], cells: Mapping[str, Cells]) -> Schema:
    counts = {name: each[:, 0].astype(np.int64) for name, each in cells.items()}
    folded = {
        name: folded_rows(schema.bins[name], [counts[each] for each in probes[name]], counts.get(name))
        for name in probes
    }
    return schema.noting({name: replace(schema.lineage_of(name), folded=rows) for name, rows in folded.items()})


def _tabulated(runner: Runner, weights: tuple[str, ...]) -> tuple[dict[str, Cells], set[str]]:
    """The cells of each column, and the weights that are labels."""
    blocks = runner.merged(_Tabulate(weights))
    cells = np.concatenate([block.cells for block in blocks])
    spans = spans_of([runner.plan.schema.bins[name].num_codes for name in runner.names])
    return {name: cells[s.start : s.stop] for name, s in zip(runner.names, spans, strict=True)}, blocks[0].labels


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
            gpu_only=[Buffer("scratch", "integer sums", "device", 2 * WORD_BYTES * codes * len(self.weights))],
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
