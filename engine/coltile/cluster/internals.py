"""All that coltile takes from Dask beyond its public API. No result depends on it."""

import runpy
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any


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
def process_memory_limit() -> int:
    """What `distributed.system` says that this process may use, in a container or batch job too.

    That module needs nothing else of its package, whose import would add 0.3 s to a first job without a cluster.
    """
    if "distributed" not in sys.modules:
        with suppress(ImportError, LookupError, OSError):
            folder = Path(str(getattr(find_spec("distributed"), "origin", ""))).parent
            return int(runpy.run_path(str(folder / "system.py"))["MEMORY_LIMIT"])
    from distributed.system import memory_limit

    return int(memory_limit())
