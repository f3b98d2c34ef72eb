"""What kernels need beside indexing: raw bytes, bits, and operations on LLVM's vectors.

The functions over arrays of bytes obey `NUMBA_BOUNDSCHECK`, unlike `jit.pointer` and the `Emitter`.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from coltile.devices import jit
from coltile.devices.addresses import WORD_BYTES, record, word_table, words_of
from coltile.devices.jit import intrinsic, ir, types

__all__ = ["WORD_BYTES", "record", "word_table", "words_of"]

WORD_ITEMS = 64
_WORD = ir.IntType(64)

Value: TypeAlias = Any
"""An LLVM value."""

BIT, BYTE, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
# How far ahead of a stream to prefetch. The CPU's own prefetcher stops at every page boundary.
AHEAD_BYTES = 2048
# How many columns to walk side by side. One stream alone does not fill the memory bus.
STREAMS = 4


@jit.intrinsic
def view(_: Any, address: Any, count: Any, dtype: Any) -> Any:
    """The array of `count` items at an address. Numba's own `carray` needs its allocator, which is slow to load."""
    result = types.Array(dtype.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(result)(context, builder)
        size = _WORD(context.get_abi_sizeof(context.get_data_type(result.dtype)))
        data = builder.inttoptr(arguments[0], array.data.type)
        context.populate_array(array, data=data, shape=[arguments[1]], strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return result(types.int64, types.int64, dtype), emit


@jit.intrinsic
def on_stack(_: Any, size_bytes: Any) -> Any:
    """The address of a constant number of unset bytes, which last until the calling function returns."""
    words = -(-size_bytes.literal_value // WORD_BYTES)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            space = builder.alloca(ir.ArrayType(_WORD, words))
        return builder.ptrtoint(space, _WORD)

    return types.int64(size_bytes), emit


@jit.subroutine
def item_at(address: int, count: int, size: int, place: Any) -> Any:
    """One of `count` unsigned items of `size` bytes, as a uint64. So one loop serves all sizes."""
    if size == 8:
        return view(address, count, np.uint64)[place]
    if size == 4:
        return np.uint64(view(address, count, np.uint32)[place])
    if size == 2:
        return np.uint64(view(address, count, np.uint16)[place])
    return np.uint64(view(address, count, np.uint8)[place])


@jit.subroutine
def set_item(address: int, count: int, size: int, place: Any, item: Any) -> None:
    if size == 8:
        view(address, count, np.uint64)[place] = item
    elif size == 4:
        view(address, count, np.uint32)[place] = item
    elif size == 2:
        view(address, count, np.uint16)[place] = item
    else:
        view(address, count, np.uint8)[place] = item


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
    return _word_from(data, at, data[np.uint64(at + WORD_BYTES - 1)])


@jit.intrinsic
def _unequal_from(_: Any, items: Any, at: Any, item: Any, last_item: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, item = context.make_array(items)(context, builder, arguments[0]).data, arguments[2]
        block = ir.VectorType(item.type, WORD_ITEMS)
        found = builder.load(
            builder.bitcast(builder.gep(start, [arguments[1]]), block.as_pointer()), align=1, typ=block
        )
        first = builder.insert_element(block(None), item, _WORD(0))
        repeated = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WORD_ITEMS)(None))
        return builder.bitcast(builder.icmp_unsigned("!=", found, repeated), _WORD)

    return types.int64(items, types.int64, items.dtype, last_item), emit


@jit.subroutine
def unequal_at(items: Any, at: int, item: Any) -> Any:
    """A bit for each of up to `WORD_ITEMS` integers from a place on: whether it differs from `item`."""
    if at + WORD_ITEMS <= len(items):
        return _unequal_from(items, at, item, items[np.uint64(at + WORD_ITEMS - 1)])
    bits = 0
    for place in range(len(items) - at):
        bits |= (items[at + place] != item) << place
    return bits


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


@jit.intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The position of the lowest set bit of an int64 that has one."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit


@jit.intrinsic
def highest_bit(_: Any, word: Any) -> Any:
    """The position of the highest set bit of an int64 that has one."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sub(_WORD(63), builder.ctlz(arguments[0], ir.IntType(1)(1)))

    return types.int64(types.int64), emit


class Emitter:
    """Emits operations on vectors of any width, which LLVM splits to fit the CPU's registers."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def call(self, name: str, result: Any, *arguments: Value) -> Value:
        module = self.builder.module
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return self.builder.call(function, arguments)

    def items(self, group: Value) -> list[Value]:
        """The items of a tuple."""
        return [self.builder.extract_value(group, place) for place in range(len(group.type.elements))]

    def _at(self, base: Value, offset: Value | int, kind: Any) -> Value:
        place = self.builder.gep(base, [INT64(offset) if isinstance(offset, int) else offset])
        return self.builder.bitcast(place, kind.as_pointer())

    def load(self, kind: Any, base: Value, offset: Value | int = 0) -> Value:
        """Read from ``base + offset``, counted in the pointer's items, at any alignment."""
        return self.builder.load(self._at(base, offset, kind), align=1, typ=kind)

    def store(self, value: Value, base: Value, offset: Value | int = 0) -> None:
        self.builder.store(value, self._at(base, offset, value.type), align=1)

    def prefetch(self, base: Value, ahead_bytes: int = 0) -> None:
        """Start to bring a line into the cache. Its address need not be valid."""
        line = self.builder.gep(self.builder.bitcast(base, BYTE.as_pointer()), [INT64(ahead_bytes)])
        for_reading, keep, data = INT32(0), INT32(3), INT32(1)
        self.call("llvm.prefetch.p0", ir.VoidType(), line, for_reading, keep, data)

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(list(lanes)))

    def resize(self, value: Value, kind: Any) -> Value:
        """Widen or narrow the lanes of an unsigned vector."""
        if kind.element.width < value.type.element.width:
            return self.builder.trunc(value, kind)
        return self.builder.zext(value, kind)


@intrinsic
def prefetch(_: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        Emitter(builder).prefetch(builder.inttoptr(arguments[0], BYTE.as_pointer()))

    return types.void(types.int64), emit


@intrinsic
def prefetch_ahead(_: Any, items: Any, row: Any) -> Any:
    """Prefetch for a stream that has reached ``items[row]``."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        items, row = arguments
        Emitter(builder).prefetch(builder.gep(items, [row]), AHEAD_BYTES)

    return types.void(items, types.int64), emit
