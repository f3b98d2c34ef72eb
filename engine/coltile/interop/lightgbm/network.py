"""Carry LightGBM's collective operations over a Mesh.

LightGBM's own sockets listen on every interface, and spin for ever on a connection that a peer has closed. Its
C API takes two functions in their place.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_int32, c_void_p
from typing import Any

from coltile.cluster.mesh import Mesh
from coltile.interop.lightgbm.container import LIBRARY

_Sizes = POINTER(c_int32)
_Reduce = CFUNCTYPE(None, c_void_p, c_void_p, c_int32, c_int32)
_ReduceScatter = CFUNCTYPE(
    None, c_void_p, c_int32, c_int32, _Sizes, _Sizes, c_int32, c_void_p, c_int32, POINTER(_Reduce)
)
_Allgather = CFUNCTYPE(None, c_void_p, c_int32, _Sizes, _Sizes, c_int32, c_void_p, c_int32)


def _view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B") if size else memoryview(bytearray())


def _blocks(address: int, starts: Any, sizes: Any, count: int) -> list[memoryview]:
    whole = _view(address, starts[count - 1] + sizes[count - 1])
    return [whole[start : start + size] for start, size in zip(starts[:count], sizes[:count], strict=True)]


class Network:
    """An error cannot pass through LightGBM. It is kept, and LightGBM is given empty sums, which end its round."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._failure: BaseException | None = None

    def check(self) -> None:
        """Raise what has gone wrong, after which nothing that LightGBM has computed is of use."""
        if self._failure is not None:
            raise self._failure

    def _trade(self, outgoing: Sequence[memoryview], incoming: Sequence[memoryview]) -> bool:
        if self._failure is None:
            try:
                self._mesh.trade(outgoing, incoming)
            except BaseException as error:
                self._failure = error
        return self._failure is None

    def allgather(self, source: int, size: int, starts: Any, sizes: Any, count: int, target: int, _: int) -> None:
        """Each member's bytes become its block of `target`, which may be `source`."""
        own, blocks = memoryview(bytes(_view(source, size))), _blocks(target, starts, sizes, count)
        if not self._trade([own] * count, blocks):
            for block in blocks:
                block[:] = own if len(block) == size else bytes(len(block))

    def reduce_scatter(
        self,
        source: int,
        _: int,
        item_bytes: int,
        starts: Any,
        sizes: Any,
        count: int,
        target: int,
        __: int,
        add: Any,
    ) -> None:
        """`target` becomes the sum of this member's block of every member's `source`, in the order of ranks."""
        size = sizes[self._mesh.rank]
        parts = [ctypes.create_string_buffer(size) for _ in range(count)]
        if not self._trade(
            _blocks(source, starts, sizes, count), [_view(ctypes.addressof(p), size) for p in parts]
        ):
            ctypes.memset(target, 0, size)
            return
        ctypes.memmove(target, parts[0], size)
        for part in parts[1:]:
            add[0](part, target, item_bytes, size)


@contextmanager
def joined_network(mesh: Mesh) -> Iterator[Network]:
    """Within it, the boosters of this thread train together with those of the other members."""
    network = Network(mesh)
    functions = _ReduceScatter(network.reduce_scatter), _Allgather(network.allgather)
    LIBRARY.LGBM_NetworkInitWithFunctions(mesh.size, mesh.rank, *functions)
    try:
        yield network
    finally:
        LIBRARY.LGBM_NetworkFree()
        network.check()
