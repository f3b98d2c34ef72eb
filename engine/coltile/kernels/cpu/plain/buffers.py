"""What loops over raw bytes need beside indexing. All of it obeys `NUMBA_BOUNDSCHECK`, unlike `jit.pointer`."""

from typing import Any

import numpy as np

from coltile.kernels.cpu import jit
from coltile.kernels.cpu.jit import carray, ir, types

WORD_BYTES = 8
_BYTE, _WORD = ir.IntType(8), ir.IntType(64)


def record(*names: str, **nested: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of a table that Python and the loops share. Its fields are int64, or records of them."""
    return np.dtype([*((name, np.int64) for name in names), *nested.items()])


@jit.intrinsic
def _void_pointer(_: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], _BYTE.as_pointer())

    return types.voidptr(types.int64), emit


@jit.subroutine
def view(address: int, count: int, dtype: Any) -> Any:
    """The array of `count` items at an address."""
    return carray(_void_pointer(address), count, dtype)


@jit.intrinsic
def _word_from(_: Any, data: Any, at: Any, last_byte: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = context.make_array(data)(context, builder, arguments[0]).data
        place = builder.bitcast(builder.gep(start, [arguments[1]]), _WORD.as_pointer())
        return builder.load(place, align=1, typ=_WORD)

    return types.int64(data, types.int64, last_byte), emit


@jit.subroutine
def word_at(data: Any, at: int) -> Any:
    """The little-endian int64 at any place in an array of bytes."""
    # The last byte is indexed only so that a bounds check sees it.
    return _word_from(data, at, data[at + WORD_BYTES - 1])


@jit.intrinsic
def move(_: Any, target: Any, source: Any) -> Any:
    """Copy as many bytes as both arrays have. They may overlap."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, of = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args, arguments, strict=True)
        )
        size = builder.select(builder.icmp_signed("<", to.nitems, of.nitems), to.nitems, of.nitems)
        memmove = builder.module.declare_intrinsic("llvm.memmove", [to.data.type, of.data.type, _WORD])
        builder.call(memmove, [to.data, of.data, size, ir.IntType(1)(0)])

    return types.void(target, source), emit


@jit.intrinsic
def count_ones(_: Any, word: Any) -> Any:
    """How many bits of an int64 are set."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), emit
