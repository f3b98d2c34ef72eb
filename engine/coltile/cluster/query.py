"""A plan with the settings to run it: all that a Dataset is, and all that hand-offs and commands see of one."""

from collections.abc import Iterable
from dataclasses import dataclass

from dask.local import get_sync

from coltile.cluster.hooks import register_hooks
from coltile.cluster.settings import Settings
from coltile.cluster.surroundings import enclosing_worker, scheduler
from coltile.cluster.threads import Threads
from coltile.jobs.executor import Executor
from coltile.jobs.runner import Runner
from coltile.plan.plan import Plan
from coltile.types.schema import Schema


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
