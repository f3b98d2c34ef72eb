"""Add rows to a store: bin them with its bins, fit them to its types, and measure what that loses."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from coltile.columns.column import Column
from coltile.errors import ColumnTypeError
from coltile.io.store.appending import appended_schema, is_read_as
from coltile.io.store.manifest import Manifest
from coltile.io.store.publishing import Save
from coltile.jobs.append_warnings import warn_of_earlier_rows, warn_of_losses
from coltile.jobs.new_labels import extended_bins
from coltile.jobs.runner import Runner
from coltile.jobs.writing import Write, Written, gathered
from coltile.ops.binning import Binner
from coltile.ops.comparing import converted
from coltile.ops.losses import Auditor, Loss
from coltile.plan import building
from coltile.plan.cost import WORD_BYTES, Cost, live_columns, scratch, width
from coltile.plan.partition import Partition
from coltile.plan.plan import Plan
from coltile.plan.sizing import size_streaming
from coltile.plan.sources.store import StoreSource
from coltile.plan.steps.columns import Bin
from coltile.plan.unbinning import unbinned
from coltile.table.batch import Batch, largest_label_bytes
from coltile.types.bins import Bins, FeatureBins
from coltile.types.lineage import Lineage
from coltile.types.schema import Schema


def append(runner: Runner, change: Save, new_categories: str) -> Manifest:
    old, given, extend = change.base, runner.unresolved, new_categories == "extend"
    schema = _with_longer_bins(old.schema, given.schema) if extend else old.schema
    schema = appended_schema(schema, given.schema, change.destination.store)
    raw = Bins({name: feature for name, feature in schema.bins.items() if name not in given.schema.bins})
    _refuse_codes(given.schema, raw)
    incoming = building.bin(given, raw).schema

    # Only the values tell what bins lose, so the sink does the binning wherever the plan would have.
    runner = Runner(unbinned(given), schema.names, runner.executor)
    audited = dict.fromkeys(name for name in schema.bins if name not in runner.plan.schema.bins)
    if extend and (labelled := [name for name in audited if _can_grow(schema.bins[name])]):
        schema = schema.binned(extended_bins(Runner(runner.plan, labelled, runner.executor), schema.bins))
    sink = _Append(runner.resources.budget, change.destination, old.ids, schema=schema)
    schedule = size_streaming(runner.plan, runner.names, sink, runner.resources)

    with change.writing():
        blocks = runner.executor.feed(sink.fitted(schedule), schedule.by_block())
        parts, label_bytes = gathered([result.written for result in block] for block in blocks)
        losses = _summed(chain(*blocks), schema, incoming, audited)
        # Before it is published, so that a program which takes warnings for errors keeps its store as it was.
        stored = StoreSource.of(change.destination.store, change.generation, old)
        warn_of_losses(losses, schema, sum(part.rows for part in parts), stored, extend)
        warn_of_earlier_rows(old, schema)
        if parts:
            known = {
                name: _lineage(name, schema, incoming, losses[name] if name in audited else None)
                for name in schema.types
            }
            schema = schema.noting({name: schema.lineage_of(name).beside(new) for name, new in known.items()})
        label_bytes = largest_label_bytes([old.label_bytes, label_bytes])
        change.publish(manifest := Manifest(schema, old.ids, label_bytes, (*old.parts, *parts)))
    return manifest


def _can_grow(feature: FeatureBins) -> bool:
    """Where other labels have a code, earlier rows and models have given it to the new ones already."""
    return feature.categorical and not feature.other


def _with_longer_bins(old: Schema, new: Schema) -> Schema:
    """With the new rows' bins wherever those extend the store's."""
    pairs = ((name, feature, new.bins[name]) for name, feature in old.bins.items() if name in new.bins)
    return old.binned({name: ours for name, theirs, ours in pairs if ours.extends(theirs) and ours != theirs})


def _refuse_codes(given: Schema, raw: Mapping[str, FeatureBins]) -> None:
    """Codes that have lost their bins are plain integers, and must not be binned again."""
    coded = given.binned(raw).types
    look_like_codes = all(given.types[name] == coded[name] for name in raw)
    for name, feature in raw.items():
        if name in given.from_codes or (look_like_codes and feature.type != coded[name]):
            raise ColumnTypeError(
                f"cannot append column {name!r}: it seems to hold codes that have lost their bins. Append the raw "
                "values; if these are they, say so with bin(open_store(path).bins)"
            )


def _summed(
    results: Iterable["_Result"], schema: Schema, incoming: Schema, audited: Collection[str]
) -> dict[str, Loss]:
    """The loss of each binned column. Codes of the very values that their bins were fitted on have none."""
    losses = dict.fromkeys(schema.bins, Loss())
    for result in results:
        for name, loss in result.losses.items():
            if name in audited or not incoming.lineage_of(name).covered:
                losses[name] += loss
    return losses


def _lineage(name: str, schema: Schema, incoming: Schema, loss: Loss | None) -> Lineage:
    """Of a column's new rows under the store's bins. `loss` is None unless they were binned on their way in."""
    known = incoming.lineage_of(name)
    if loss is not None:
        is_whole = not (loss.unseen or loss.unfitted or loss.below or loss.above)
        return replace(known, covered=is_whole, had_nan=loss.nan > 0)
    # Equal bins can have been fitted on other values.
    if name in schema.bins and not np.array_equal(schema.bins[name].values, incoming.bins[name].values):
        return replace(known, covered=False)
    return known


class _Result(NamedTuple):
    written: list[Written]
    losses: dict[str, Loss]


@dataclass(frozen=True, kw_only=True)
class _Append(Write):
    schema: Schema
    """The store's, as it will be."""

    def stored(self, schema: Schema) -> Schema:
        return self.schema.select(schema.names)

    def _raw(self, block: Schema) -> dict[str, FeatureBins]:
        return {name: feature for name, feature in self.stored(block).bins.items() if name not in block.bins}

    def _misfits(self, block: Schema) -> list[str]:
        plain = (name for name in block.types if name not in self.schema.bins)
        return [name for name in plain if not is_read_as(block.types[name], self.schema.types[name])]

    def cost(self, block: Plan) -> Cost:
        raw, misfits = self._raw(block.schema), self._misfits(block.schema)
        cost = super().cost(block) + Cost.of(
            live_columns("columns in the store's types", sum(width(self.schema.types[name]) for name in misfits)),
            scratch(
                "one column, converted and compared, or its lost rows", 4 * WORD_BYTES if raw or misfits else 0
            ),
        )
        return cost + Bin(raw).cost() if raw else cost

    def consume(self, partition: Partition) -> _Result:
        block, backend = partition.schema, partition.backend
        raw, misfits, bins = self._raw(block), self._misfits(block), self.stored(block).bins
        binner = Binner(raw, backend)
        auditors = {name: Auditor(feature, backend) for name, feature in bins.items()}
        losses = dict.fromkeys(auditors, Loss())

        def prepared(batch: Batch) -> Batch:
            values = batch.columns(raw)
            batch = batch.adding(binner(values), raw)
            for name, auditor in auditors.items():
                losses[name] += auditor(values.get(name), batch.column(name).values)
            fitted: dict[str, Column] = {
                name: converted(name, batch.column(name), self.schema.types[name]) for name in misfits
            }
            return batch.adding(fitted)

        return _Result(self.write(map(prepared, partition.scan()), partition), losses)
