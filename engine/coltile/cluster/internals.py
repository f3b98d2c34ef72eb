"""All that coltile takes from Dask beyond its public API. No result depends on it."""

import sys


def task_was_cancelled() -> bool:
    """Whether this thread runs a worker's task that nobody wants any more. Dask lets such a task go on to its end.

    Where that cannot be told, the answer is no, and an interrupted task then finishes its partition.
    """
    try:
        thread = sys.modules["distributed.utils"].thread_state
        return bool(thread.execution_state["worker"].state.tasks[thread.key].state == "cancelled")
    except (AttributeError, LookupError, TypeError):
        return False
