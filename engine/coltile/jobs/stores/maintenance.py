"""Look after a store: compact its parts, and verify them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from coltile.columns.batch import widest_texts
from coltile.io.store.manifest import Manifest, Part
from coltile.io.store.publishing import Save
from coltile.jobs.runner import Runner
from coltile.jobs.stores.writing import Write, WriteAt, gathered, save_schedule
from coltile.plan.partition import Partition
from coltile.plan.schedule import MergingSink
from coltile.plan.sizing import size_streaming


def compact(runner: Runner, change: Save) -> Manifest:
    """`runner` reads the whole store. If there is nothing to do, nothing is published."""
    old, resources = change.base, runner.resources
    as_saved = save_schedule(runner)
    assert isinstance(as_saved.sink, Write)
    longest = min(map(as_saved.sink.longest_part, as_saved.blocks))
    groups = _grouped(old.parts, min(longest, resources.partition_rows or longest))
    cuts = list(accumulate((sum(part.rows for part in group) for group in groups), initial=0))
    stale = [number for number, group in enumerate(groups) if len(group) > 1 or _has_dead_columns(group[0], old)]
    if not stale:
        return old
    spans = tuple(range(cuts[number], cuts[number + 1]) for number in stale)
    # Files hold their text as it is.
    text_bytes = max(sum(file.size for part in groups[number] for file in part.files) for number in stale)
    sink = WriteAt(resources.budget, change.destination, old.ids, max(map(len, spans)), 0, text_bytes, cuts=cuts)
    schedule = replace(size_streaming(runner.plan, runner.names, sink, resources), spans=spans)
    with change.writing():
        written, text_widths = gathered(runner.executor.feed(sink, schedule.by_block()))
        merged = dict(zip(stale, written, strict=True))
        parts = tuple(merged.get(number, group[0]) for number, group in enumerate(groups))
        if len(stale) < len(groups):
            text_widths = widest_texts([old.text_widths, text_widths])
        change.publish(manifest := replace(old, parts=parts, text_widths=text_widths))
    return manifest


def _grouped(parts: Sequence[Part], most_rows: int) -> list[list[Part]]:
    """Runs of whole parts, each as long as it can be. No two neighbours could then be joined."""
    groups: list[list[Part]] = []
    free_rows = 0
    for part in parts:
        if part.rows > free_rows:
            groups.append([])
            free_rows = most_rows
        groups[-1].append(part)
        free_rows -= part.rows
    return groups


def _has_dead_columns(part: Part, manifest: Manifest) -> bool:
    return sum(len(run) for file in part.files for run in file.ids) > len(manifest.ids)


def verify(runner: Runner) -> int:
    """Returns the number of rows."""
    return int(min(runner.merged(_Read())))


class _Read(MergingSink):
    name = "verify"

    def consume(self, partition: Partition) -> int:
        return sum(map(lambda batch: batch.rows, partition.scan()))

    def merge(self, results: Sequence[int]) -> int:
        return sum(results)
