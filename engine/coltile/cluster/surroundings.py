"""Find out where Dask would run a job now, and whether waiting for that place could ever end."""

import os
import sys
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import dask
from dask.base import get_scheduler

_inherited: WeakSet[Any] = WeakSet()
"""The clients of a parent process. Their threads did not come through the fork, so they never answer."""


def scheduler() -> Any:
    """The `get` function that Dask would use now, or None for its default."""
    # Dask imports distributed to look for a client, which takes 0.3 s. There can be none before that import.
    get = get_scheduler() if "distributed" in sys.modules or dask.config.get("scheduler", None) else None
    return None if getattr(get, "__self__", None) in _inherited else get


def current_client() -> Any:
    """The `distributed.Client` to spread work over, or None. Inside a worker's task there is none."""
    return None if enclosing_worker() else getattr(scheduler(), "__self__", None)


def enclosing_worker() -> Any:
    """The Dask worker whose task this thread is running, or None."""
    if "distributed" in sys.modules:
        with suppress(ValueError):
            return sys.modules["distributed"].get_worker()
    return None


def scratch_folder() -> str | None:
    """Where temporary files go: None for TMPDIR, or a worker's folder, which Dask clears after a kill."""
    return None if (worker := enclosing_worker()) is None else str(worker.local_directory)


def _note_inherited_client() -> None:
    # Half-imported, the package has no client yet.
    if client_class := getattr(sys.modules.get("distributed"), "Client", None):
        with suppress(ValueError):
            _inherited.add(client_class.current())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_inherited_client)
