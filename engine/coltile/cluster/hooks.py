"""Teach Dask how large coltile's objects are, which are on a GPU, and how to move them."""

import pickle
import sys
from functools import cache
from typing import Any

from coltile.batch import Batch
from coltile.column import Column
from coltile.matrix import Matrix
from coltile.ops.fitting import Summary
from coltile.store import ColumnStore

_ON_DEVICE = (Batch, Column, ColumnStore, Matrix)


def register_hooks() -> None:
    """Register with whichever of dask, distributed and dask-cuda have been imported. Cheap to repeat."""
    for module, register in (("dask", _sizes), ("distributed", _serializers), ("dask_cuda", _devices)):
        if module in sys.modules:
            register()


@cache
def _sizes() -> None:
    from dask.sizeof import sizeof

    for kind in (*_ON_DEVICE, Summary):
        sizeof.register(kind, lambda value: int(value.nbytes))


@cache
def _serializers() -> None:
    from distributed.protocol.serialize import dask_deserialize, dask_serialize

    for kind in _ON_DEVICE:
        dask_serialize.register(kind, _serialize)
        dask_deserialize.register(kind, _deserialize)


@cache
def _devices() -> None:
    from dask_cuda.is_device_object import is_device_object

    for kind in _ON_DEVICE:
        is_device_object.register(kind, lambda value: value.device != "cpu")


def _serialize(value: object) -> tuple[dict[str, Any], list[Any]]:
    """Host frames, with each array in one of its own so that it is not copied again."""
    buffers: list[pickle.PickleBuffer] = []
    skeleton = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return {}, [skeleton, *(buffer.raw() for buffer in buffers)]


def _deserialize(header: dict[str, Any], frames: list[Any]) -> object:
    return pickle.loads(frames[0], buffers=frames[1:])
