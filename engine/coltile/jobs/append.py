"""Add rows to a store."""

from coltile.io.store.appending import appended_schema
from coltile.io.store.manifest import Manifest
from coltile.io.store.publishing import Save
from coltile.jobs.runner import Runner
from coltile.jobs.writing import Write, gathered
from coltile.plan.sizing import size_streaming
from coltile.table.batch import largest_label_bytes


def append(runner: Runner, change: Save) -> Manifest:
    old = change.base
    schema = appended_schema(old.schema, runner.unresolved.schema, change.destination.store)
    sink = Write(runner.resources.budget, change.destination, old.ids)
    schedule = size_streaming(runner.plan, schema.names, sink, runner.resources)
    with change.writing():
        parts, label_bytes = gathered(runner.executor.feed(sink.fitted(schedule), schedule.by_block()))
        label_bytes = largest_label_bytes([old.label_bytes, label_bytes])
        change.publish(manifest := Manifest(schema, old.ids, label_bytes, (*old.parts, *parts)))
    return manifest
