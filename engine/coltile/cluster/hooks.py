"""Teach Dask how large coltile's objects are, and dask-cuda which of them are on a GPU.

They travel and spill by pickle, whose protocol 5 leaves each array in a frame of its own. Nothing heavy is
imported until Dask first meets one of them, so `import coltile` and Dask's entry point can both come here.
"""

import sys
from typing import Any

_taught: set[str] = set()


def register_hooks() -> None:
    """Register with those of the two libraries that are loaded. Every job and task calls this again."""
    for name, function in ("dask.sizeof", _size), ("dask_cuda.is_device_object", _on_gpu):
        # Each module has a dispatcher of its own name, unless it is only half imported.
        dispatch = getattr(sys.modules.get(name), name.rpartition(".")[2], None)
        if dispatch is not None and name not in _taught:
            _taught.add(name)
            _teach(dispatch, function)


def sizeof_plugin(sizeof: Any) -> None:
    """The entry point that `dask.sizeof` calls as it is imported."""
    register_hooks()


def _teach(dispatch: Any, function: Any) -> None:
    def register() -> None:
        from coltile.binning.fitting.sketches import Sketch
        from coltile.columns.batch import Batch
        from coltile.columns.column import Column
        from coltile.columns.layout import Matrix
        from coltile.table.column_store import ColumnStore

        dispatch.register((Batch, Column, ColumnStore, Matrix, Sketch), function)
        # A worker sizes a result before it stores it, and dask-cuda may have been imported since coltile was.
        register_hooks()

    dispatch.register_lazy("coltile", register)


def _size(value: Any) -> int:
    return int(value.nbytes)


def _on_gpu(value: Any) -> bool:
    return getattr(value, "device", "cpu") != "cpu"
