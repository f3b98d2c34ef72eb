"""Compile kernels on first use, and give them pointers and vectors to work with.

A kernel's arguments are all int64: counts, flags and addresses. One signature then serves read-only and
writable arrays of any dtype, and compiles several times faster than Numba's array types do. Whoever passes
an address keeps the array alive for the call.

The other files reach Numba and llvmlite through this one, so that threads which start at once wait for one
import instead of entering Numba's circular imports from different ends.
"""

import hashlib
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cache, wraps
from importlib import resources
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numpy.typing import NDArray

__all__ = ["cgutils", "ir", "types"]

Loop: TypeAlias = Callable[..., Any]
Value: TypeAlias = Any
"""An LLVM value."""

BIT, BYTE, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
# How far ahead of a stream to prefetch. The CPU's own prefetcher stops at every page boundary.
AHEAD_BYTES = 2048
# How many columns to walk side by side. One stream alone does not fill the memory bus.
STREAMS = 4
UNSIGNED = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}

# What Numba compiles for, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can make less than the machine has.
_TRIPLE, CPU_NAME, _FLAGS = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(flag[1:] for flag in _FLAGS.split(",") if flag.startswith("+"))

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_compiling = threading.Lock()


def address(array: NDArray[Any]) -> int:
    """Where a contiguous array starts."""
    if not array.flags.c_contiguous:
        raise ValueError(f"a kernel needs a contiguous array, not one with strides {array.strides}")
    return array.ctypes.data


def addresses(arrays: Iterable[NDArray[Any]]) -> NDArray[np.int64]:
    return np.array([address(array) for array in arrays], np.int64)


def aligned_empty(size_bytes: int) -> NDArray[np.uint8]:
    """Scratch space that starts on a cache line, so that no vector straddles two."""
    spare = np.empty(size_bytes + 63, np.uint8)
    return spare[-address(spare) % 64 :][:size_bytes]


def kernel(factory: Callable[..., Loop]) -> Callable[..., Loop]:
    """Decorate a function that returns one variant of a loop, to compile each variant when first asked for.

    A variant is named by integers and NumPy scalar types. The loop may close over nothing fancier, since
    Numba keys its cache on the closure's pickle.
    """
    compiled: dict[tuple[Any, ...], Loop] = {}

    @wraps(factory)
    def variant(*key: Any) -> Loop:
        if key not in compiled:
            with _compiling:
                if key not in compiled:
                    compiled[key] = _compile(factory(*key), key)
        return compiled[key]

    return variant


def _compile(loop: Loop, key: tuple[Any, ...]) -> Loop:
    # Numba names its cache files and symbols after the function. Processes that compile different variants
    # under one name can overwrite each other's code, and a change to another file would go unnoticed.
    labels = [getattr(part, "__name__", str(part)) for part in key]
    loop.__qualname__ = "_".join([loop.__name__, *labels, _fingerprint()])
    signature = (types.int64,) * loop.__code__.co_argcount
    try:
        dispatcher = numba.njit(cache=True, **_OPTIONS)(loop)
        # Numba sets up its whole compiler, and its allocator, before it looks in the cache: 0.4 s and 50 MiB
        # that a cached kernel has no use for. A kernel that must be compiled still gets them.
        found = dispatcher._cache
        found.load_overload = getattr(found, "_load_overload", found.load_overload)
    except RuntimeError:
        # No folder for the cache is writable, as in a read-only container.
        dispatcher = numba.njit(**_OPTIONS)(loop)
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    compiled: Loop = dispatcher
    return compiled


@cache
def _fingerprint() -> str:
    files = sorted(resources.files("coltile.kernels.cpu").iterdir(), key=lambda file: file.name)
    sources = [file.read_bytes() for file in files if file.name.endswith(".py")]
    return hashlib.sha256(b"".join([*sources, f"{_TRIPLE} {CPU_NAME} {_FLAGS}".encode()])).hexdigest()[:12]


def subroutine(loop: Loop) -> Loop:
    """Decorate a loop that only kernels call. It is compiled, and cached, as a part of each of them."""
    dispatcher: Loop = numba.njit(no_cpython_wrapper=True, **_OPTIONS)(loop)
    return dispatcher


def intrinsic(definition: Callable[..., tuple[Any, Callable[..., Value]]]) -> Loop:
    """Numba's `intrinsic`: from argument types to a signature and a function that emits the LLVM."""
    defined: Loop = numba.extending.intrinsic(prefer_literal=True)(definition)
    return defined


class Emitter:
    """Emits operations on vectors of any width, which LLVM splits to fit the CPU's registers."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def call(self, name: str, result: Any, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)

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
def pointer(_: Any, place: Any, item: Any) -> Any:
    """``pointer(address, np.int32)`` can be indexed, with no bounds and no negative wrap-around."""
    result = types.CPointer(item.instance_type)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, item), emit


@intrinsic
def least(_: Any, first: Any, second: Any) -> Any:
    """`min` of two int64. The built-in costs a compilation of its own."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        return builder.select(builder.icmp_signed("<", *arguments), *arguments)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def prefetch(_: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        Emitter(builder).prefetch(builder.inttoptr(arguments[0], BYTE.as_pointer()))

    return types.void(types.int64), emit


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The position of the lowest set bit of an int64 that has one."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        return builder.cttz(arguments[0], BIT(1))

    return types.int64(types.int64), emit
