"""What the vector forms are written with: operations on LLVM's vectors."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from coltile.devices.jit import intrinsic, ir, types

Value: TypeAlias = Any
"""An LLVM value."""

BIT, BYTE, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
# How far ahead of a stream to prefetch. The CPU's own prefetcher stops at every page boundary.
AHEAD_BYTES = 2048
# How many columns to walk side by side. One stream alone does not fill the memory bus.
STREAMS = 4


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
