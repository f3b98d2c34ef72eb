"""What this process can tell of Dask: where a job would run, the task that a thread is in, and its memory.

The last three functions go beyond Dask's public API. No result depends on them.
"""

import os
import runpy
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from weakref import WeakSet

import dask
import psutil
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


def memory_limit(worker: Any) -> int:
    """That of this process. `worker` is the Dask worker that it is, or None."""
    return int((worker and worker.memory_manager.memory_limit) or _process_memory_limit())


def spare_bytes(worker: Any, share: float) -> int:
    """What this process can still take, and stay within a share of its limit."""
    return max(int(memory_limit(worker) * share) - int(psutil.Process().memory_info().rss), 0)


def _note_inherited_client() -> None:
    # Half-imported, the package has no client yet.
    if client_class := getattr(sys.modules.get("distributed"), "Client", None):
        with suppress(ValueError):
            _inherited.add(client_class.current())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_inherited_client)


def task_was_cancelled() -> bool:
    """Whether this thread runs a worker's task that nobody wants any more. Dask lets such a task go on to its end.

    Where that cannot be told, the answer is no, and an interrupted task then finishes its partition.
    """
    try:
        # Most jobs have no worker, and an exception for each batch would hold the GIL for long.
        thread = vars(utils.thread_state) if (utils := sys.modules.get("distributed.utils")) else None
        return bool(thread and thread["execution_state"]["worker"].state.tasks[thread["key"]].state == "cancelled")
    except (AttributeError, LookupError, TypeError):
        return False


def adapts(cluster: Any) -> bool:
    """Whether `adapt()` is at work. Where that cannot be told, only workers that were asked for are waited for."""
    return getattr(getattr(cluster, "_adaptive", None), "periodic_callback", None) is not None


@cache
def _process_memory_limit() -> int:
    """What `distributed.system` says that this process may use, in a container or batch job too.

    That module needs nothing else of its package, whose import would add 0.3 s to a first job without a cluster.
    """
    if "distributed" not in sys.modules:
        with suppress(ImportError, LookupError, OSError):
            folder = Path(str(getattr(find_spec("distributed"), "origin", ""))).parent
            return int(runpy.run_path(str(folder / "system.py"))["MEMORY_LIMIT"])
    from distributed import system

    return int(system.memory_limit())
