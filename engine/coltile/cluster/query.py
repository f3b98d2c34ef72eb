"""A plan with the settings to run it, which is all that a Dataset is, and how it would run, in words."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from dask.local import get_sync
from dask.utils import format_bytes

from coltile.cluster.graphs import Threads
from coltile.cluster.hooks import register_hooks
from coltile.cluster.settings import Settings
from coltile.cluster.surroundings import enclosing_worker, scheduler
from coltile.jobs.runner import Runner
from coltile.jobs.stores.writing import save_schedule
from coltile.plan.cost import Place, Share
from coltile.plan.plan import Plan
from coltile.plan.schedule import Executor, Schedule
from coltile.plan.sources.parquet import ParquetSource
from coltile.types.schema import Schema
from coltile.types.text import plural

_LISTED_COLUMNS = 40
_TITLE_WIDTH = 17


@dataclass(frozen=True)
class Query:
    plan: Plan
    settings: Settings

    @property
    def schema(self) -> Schema:
        return self.plan.schema

    def check(self, names: Iterable[str] | None = None) -> tuple[str, ...]:
        """Refuse columns that cannot be read, and data that has changed. By default all columns are meant."""
        names = self.schema.names if names is None else tuple(names)
        self.plan.narrow(names)
        for origin in self.plan.source.origins:
            origin.check_fresh()
        return names

    def runner(self, names: Iterable[str] | None = None) -> Runner:
        """Begin a job on some columns, where Dask would run one now."""
        return Runner(self.plan, self.check(names), open_executor(self.settings, self.plan.source.remote))


def open_executor(settings: Settings, remote: bool = False) -> Executor:
    """Checks the device, and on a cluster the workers. `remote` is as in `Source`."""
    register_hooks()
    if settings.in_process:
        return Threads(None, settings)
    if (worker := enclosing_worker()) and not remote:
        # Tasks that all waited for further tasks would leave no thread to run those.
        return Threads(get_sync, settings, worker)
    get = scheduler()
    if (client := getattr(get, "__self__", None)) is None:
        return Threads(get, settings)
    from coltile.cluster.client import Cluster

    return Cluster(client, settings)


def explain(runner: Runner) -> str:
    plan, resources = runner.unresolved, runner.resources
    source, origins = plan.source, plan.narrow(plan.schema.names).source.origins
    rows = "known after a counting pass" if source.rows is None else f"{source.rows:,}"
    if source.rows is not None and not plan.exact:
        rows += " before the steps that choose among them"
    lines = [
        explained("source", "; ".join(origin.describe() for origin in source.origins)),
        explained("device", f"{resources.device}, {plural(resources.threads, 'task')} at a time"),
        explained("columns read", _listed(list({name: None for origin in origins for name in origin.names}))),
        *_parquet_lines([origin for origin in origins if isinstance(origin, ParquetSource)]),
        explained("rows", rows),
        explained("memory", f"{format_bytes(resources.budget)} for each task"),
    ]
    if source.rows is None:
        lines.append(explained("partitions", "sized, with the batch size and the projected peak, after that pass"))
    elif any(step.pending for step in plan.steps):
        lines.append(
            explained("partitions", "sized, with the batch size and the projected peak, after a counting pass")
        )
    else:
        lines += _schedule_lines(save_schedule(runner))
    return "\n".join(lines)


def explained(title: str, text: str) -> str:
    """One line of an explanation."""
    return f"{title + ':':<{_TITLE_WIDTH - 1}} {text}"


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:_LISTED_COLUMNS])
    if len(names) > _LISTED_COLUMNS:
        return f"{shown} and {len(names) - _LISTED_COLUMNS:,} more"
    return shown or "none"


def _parquet_lines(sources: Sequence[ParquetSource]) -> Iterator[str]:
    if paged := {name: None for source in sources for name in source.paged}:
        yield explained("  from pages", _listed(list(paged)))
    by_obstacle: dict[str, dict[str, None]] = {}
    for source in sources:
        for name, obstacle in source.obstacles.items():
            by_obstacle.setdefault(obstacle, {})[name] = None
    if by_obstacle:
        yield explained(
            "  by pyarrow", "; ".join(f"{_listed(list(names))} ({why})" for why, names in by_obstacle.items())
        )


def _schedule_lines(schedule: Schedule) -> Iterator[str]:
    halo, peak = schedule.cost.halo, schedule.peak_bytes
    batch = f"{schedule.batch_rows:,} rows"
    yield explained("partitions", f"{len(schedule.spans):,}, of at most {max(map(len, schedule.spans)):,} rows")
    yield explained("column blocks", f"{len(schedule.blocks):,}")
    yield explained("batch size", f"{batch} and a halo of {halo:,}" if halo else batch)
    yield explained("projected peak", f"{format_bytes(peak)} ({peak:,} bytes) for each task of a save")
    for share in get_args(Share):
        yield from _share_lines(schedule, share)


def _share_lines(schedule: Schedule, share: Share) -> Iterator[str]:
    """A share's bytes in each place, and then its buffers."""
    by_place, by_buffer = Counter[Place](), Counter[tuple[str, Place]]()
    for buffer in schedule.cost.buffers:
        if buffer.share == share and (size := buffer.size(*schedule.held_rows)):
            place = "host" if schedule.resources.device == "cpu" else buffer.place
            by_place[place] += size
            by_buffer[buffer.name, place] += size
    totals = [f"{format_bytes(size)} on the {place}" for place, size in by_place.items()]
    yield explained(f"  {share}", ", ".join(totals) or "nothing")
    for (name, place), size in by_buffer.items():
        yield explained(f"    {name}", f"{format_bytes(size)} on the {place}")
