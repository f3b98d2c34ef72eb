"""Teach Dask how large coltile's objects are, which are on a GPU, and how to move them.

Nothing heavy is imported until Dask first meets one of those objects, so `import coltile` can do this.
"""

import pickle
from typing import Any

from coltile.cluster.importing import after_import


def register_hooks() -> None:
    """Register with dask, distributed and dask-cuda, each now or whenever it is imported."""
    after_import("dask.sizeof", lambda module: _teach(module.sizeof, _size))
    after_import("distributed.protocol.serialize", _teach_serializers)
    after_import("dask_cuda.is_device_object", lambda module: _teach(module.is_device_object, _on_gpu))


def _teach_serializers(module: Any) -> None:
    _teach(module.dask_serialize, _serialize)
    _teach(module.dask_deserialize, _deserialize)


def _teach(dispatch: Any, function: Any) -> None:
    def register() -> None:
        from coltile.columns.column import Column
        from coltile.columns.matrix import Matrix
        from coltile.ops.fitting import Sketch
        from coltile.table.batch import Batch
        from coltile.table.column_store import ColumnStore

        dispatch.register((Batch, Column, ColumnStore, Matrix, Sketch), function)

    dispatch.register_lazy("coltile", register)


def _size(value: Any) -> int:
    return int(value.nbytes)


def _on_gpu(value: Any) -> bool:
    return getattr(value, "device", "cpu") != "cpu"


def _serialize(value: object) -> tuple[dict[str, Any], list[Any]]:
    """Host frames, with each array in one of its own so that it is not copied again."""
    buffers: list[pickle.PickleBuffer] = []
    skeleton = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return {}, [skeleton, *(buffer.raw() for buffer in buffers)]


def _deserialize(header: dict[str, Any], frames: list[Any]) -> object:
    return pickle.loads(frames[0], buffers=frames[1:])
