"""What the vector forms are written with: the CPU's features, and operations on LLVM's vectors."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from coltile.devices import internals
from coltile.devices.jit import address, intrinsic, ir, types

Value: TypeAlias = Any
"""An LLVM value."""

CPU_NAME, FEATURES = internals.target()

BIT, BYTE, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
# How far ahead of a stream to prefetch. The CPU's own prefetcher stops at every page boundary.
AHEAD_BYTES = 2048
# How many columns to walk side by side. One stream alone does not fill the memory bus.
STREAMS = 4


def aligned_empty(size_bytes: int) -> NDArray[np.uint8]:
    """Scratch space that starts on a cache line, so that no vector straddles two."""
    spare = np.empty(size_bytes + 63, np.uint8)
    return spare[-address(spare) % 64 :][:size_bytes]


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

    def load_where(self, mask: Value, kind: Any, base: Value, offset: Value) -> Value:
        """Like `load`, with zero in the lanes outside `mask`, whose memory is not touched."""
        place = self._at(base, offset, kind)
        return self.call(f"llvm.masked.load.{suffix(kind)}.p0", kind, place, INT32(1), mask, kind(None))

    def store_where(self, mask: Value, value: Value, base: Value, offset: Value) -> None:
        place = self._at(base, offset, value.type)
        self.call(f"llvm.masked.store.{suffix(value.type)}.p0", ir.VoidType(), value, place, INT32(1), mask)

    def prefetch(self, base: Value, ahead_bytes: int = 0) -> None:
        """Start to bring a line into the cache. Its address need not be valid."""
        line = self.builder.gep(self.builder.bitcast(base, BYTE.as_pointer()), [INT64(ahead_bytes)])
        for_reading, keep, data = INT32(0), INT32(3), INT32(1)
        self.call("llvm.prefetch.p0", ir.VoidType(), line, for_reading, keep, data)

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(list(lanes)))

    def splat(self, scalar: Value, lanes: int) -> Value:
        single = self.builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INT32(0))
        return self.shuffle(single, single, [0] * lanes)

    def resize(self, value: Value, kind: Any, *, signed: bool = False) -> Value:
        """Widen or narrow the lanes of an integer vector."""
        if kind.element.width < value.type.element.width:
            return self.builder.trunc(value, kind)
        return (self.builder.sext if signed else self.builder.zext)(value, kind)


def suffix(vector: Any) -> str:
    """How the name of an LLVM intrinsic spells a vector type."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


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
