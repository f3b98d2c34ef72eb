"""Write the rows as a new store, or in place of an old one."""

from collections.abc import Collection
from dataclasses import replace

from coltile.errors import ArgumentError, Message, Remedy, argument, must_be
from coltile.io.store.manifest import Manifest
from coltile.io.store.publishing import Save
from coltile.jobs.bins.histogram import audited
from coltile.jobs.runner import Runner
from coltile.jobs.stores.writing import Write, gathered
from coltile.plan.schedule import Schedule
from coltile.plan.sizing import size_streaming


def check_options(
    mode: str,
    new_categories: str,
    match: str | None,
    drop: Collection[str],
    by_position: bool,
    prepared: bool | None,
) -> None:
    _only_with_mode("append", mode, new_categories=new_categories != "extend")
    _only_with_mode("update", mode, match=match is not None, drop=bool(drop), by_position=bool(by_position))
    if mode != "update":
        _only_with_mode("append", mode, prepared=prepared is not None)
    if new_categories not in ("missing", "extend"):
        raise ArgumentError(must_be("new_categories", "'missing' or 'extend'", new_categories))


def _only_with_mode(needed: str, mode: str, **given: bool) -> None:
    """Refuse options that another mode would pass over."""
    for option in (option for option, is_given in given.items() if is_given and mode != needed):
        raise ArgumentError(Message(argument(option), " has no meaning without ", Remedy("mode", needed)))


def save_schedule(runner: Runner) -> Schedule:
    return size_streaming(runner.plan, runner.names, Write(runner.resources.budget), runner.resources)


def save(runner: Runner, change: Save) -> Manifest:
    runner = audited(runner)
    schedule, empty = save_schedule(runner), Manifest.empty(runner.plan.schema)
    sink = Write(runner.resources.budget, change.destination, empty.ids).fitted(schedule)
    with change.writing():
        parts, label_bytes = gathered(runner.executor.feed(sink, schedule.by_block()))
        change.publish(manifest := replace(empty, parts=tuple(parts), label_bytes=label_bytes))
    return manifest
