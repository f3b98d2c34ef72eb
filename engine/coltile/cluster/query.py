"""A plan with the settings to run it: all that a Dataset is, and all that hand-offs and commands see of one."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import dask
from dask.base import get_scheduler

from coltile.cluster.hooks import register_hooks
from coltile.cluster.settings import Settings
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
        return Runner(self.plan, self.check(names), open_executor(self.settings))


def open_executor(settings: Settings) -> Executor:
    """Checks the device, and on a cluster the workers."""
    register_hooks()
    if settings.in_process:
        return Threads(None, settings)
    if (client := current_client()) is None:
        return Threads(_scheduler(), settings)
    from coltile.cluster.client import Cluster

    return Cluster(client, settings)


def _scheduler() -> Any:
    # Dask imports distributed to look for a client, which takes 0.3 s. There can be none before that import.
    return get_scheduler() if "distributed" in sys.modules or dask.config.get("scheduler", None) else None


def current_client() -> Any:
    """The `distributed.Client` that Dask would use now, or None. Its scheduler is that client's `get` method."""
    return getattr(_scheduler(), "__self__", None)
