"""An array that computes with NumPy, and accepts only what CuPy 14's does."""

import ctypes
from types import SimpleNamespace

import numpy as np

from tests.support.shim.card import BLOCK_BYTES, card, current_stream, get_allocator

_DTYPES = "?bhilqBHILQefdFD"
_SCALARS = (bool, int, float, complex, np.bool_, np.number)
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_MOST_DIRTY_BYTES = 2**26

xp = SimpleNamespace()
"""What stands for the module `cupy`. `functions` and `driver` fill it."""


def allocate(shape, dtype, order="C", *, dirty=True):
    dtype = np.dtype(dtype)
    if dtype.char not in _DTYPES or not dtype.isnative:
        raise ValueError(f"Unsupported dtype {dtype}")
    nbytes = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    memory, block = get_allocator()(nbytes), np.zeros(nbytes + BLOCK_BYTES, np.uint8)
    if dirty:
        block[:_MOST_DIRTY_BYTES] = 0xA5
    return DeviceArray(np.ndarray(shape, dtype, block, -block.ctypes.data % BLOCK_BYTES, order=order), memory)


def _holding(values):
    values = np.asarray(values)
    array = allocate(values.shape, values.dtype, "F" if values.flags.fnc else "C", dirty=False)
    array.host[...] = values
    return array


def send(values):
    """A copy of host values on the card."""
    array = _holding(values)
    card.queue(None, [], [array.memory])
    card.count(uploads=1, uploaded_bytes=array.nbytes)
    return array


def operand(value):
    """What NumPy is to compute with, for an argument of a kernel."""
    if isinstance(value, DeviceArray):
        if not value.host.flags.aligned:
            raise RuntimeError("cudaErrorMisalignedAddress: a view is off its item's alignment")
        return value.host
    if not isinstance(value, _SCALARS) or isinstance(value, np.timedelta64):
        raise TypeError(f"Unsupported type {type(value)}")
    return value


def launch(name, function, inputs, out=None, *, waits=False):
    """Run a function of the inputs as one kernel. With `waits`, the host must learn the size of the result."""
    values = [operand(value) for value in inputs]
    if out is not None and not isinstance(out, DeviceArray):
        raise TypeError(f"Unsupported type {type(out)} for an output")
    with np.errstate(all="ignore"):
        result = function(*values)
    several = isinstance(result, tuple)
    outs = [out] if out is not None else [_holding(part) for part in (result if several else [result])]
    reads = [value.memory for value in inputs if isinstance(value, DeviceArray)]
    if waits:
        card.queue(None, reads)
        current_stream().synchronize()
    card.queue(name, reads, [array.memory for array in outs])
    return tuple(outs) if several else outs[0]


def elementwise(ufunc):
    def call(*args, out=None, dtype=None, casting="same_kind"):
        if len(args) > ufunc.nin:
            *args, out = args
        options = {"dtype": dtype, "casting": casting} | ({} if out is None else {"out": operand(out)})

        def compute(*values):
            types = {value.dtype for value in values if hasattr(value, "dtype")}
            if ufunc.__name__ in _COMPARISONS and {type.kind for type in types} == {"i", "u"}:
                # CuPy has no loop for int64 beside uint64, and so compares them as floats.
                values = [np.asarray(value, np.result_type(*types)) for value in values]
            return ufunc(*values, **options)

        return launch(ufunc.__name__, compute, args, out)

    return call


class Pointer:
    def __init__(self, ptr, memory, offset=0):
        self.ptr, self._memory, self._offset = ptr, memory, offset

    def __add__(self, offset):
        return Pointer(self.ptr + offset, self._memory, self._offset + offset)

    def copy_from_host_async(self, mem, size, stream=None):
        """The pieces of one array count as one upload."""
        with stream or current_stream():
            card.queue(None, [], [self._memory])
        card.count(uploads=int(not self._offset), uploaded_bytes=size)
        ctypes.memmove(self.ptr, mem, size)

    def copy_to_host_async(self, mem, size, stream=None):
        """The pieces of one array count as one download."""
        with stream or current_stream():
            card.queue(None, [self._memory])
        card.count(downloads=int(not self._offset), downloaded_bytes=size)
        ctypes.memmove(mem, self.ptr, size)

    def copy_from_device_async(self, src, size):
        card.queue("copy", [src._memory], [self._memory])
        ctypes.memmove(self.ptr, src.ptr, size)


class DeviceArray:
    """`host` and `memory` are the shim's own. Whatever else is not defined here, the product may not use."""

    # The product knows a CuPy array by its module, so as not to import CuPy.
    __module__ = "cupy"
    __slots__ = ("__weakref__", "host", "memory")
    __array_priority__ = 100
    __hash__ = None
    device = SimpleNamespace(id=0)

    def __init__(self, host, memory):
        self.host, self.memory = host, memory

    shape = property(lambda self: self.host.shape)
    strides = property(lambda self: self.host.strides)
    dtype = property(lambda self: self.host.dtype)
    ndim = property(lambda self: self.host.ndim)
    size = property(lambda self: self.host.size)
    itemsize = property(lambda self: self.host.itemsize)
    nbytes = property(lambda self: self.host.nbytes)
    data = property(lambda self: Pointer(self.host.ctypes.data, self.memory))
    T = property(lambda self: DeviceArray(self.host.T, self.memory))

    @property
    def flags(self):
        flags = self.host.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    def __len__(self):
        return len(self.host)

    def __iter__(self):
        return (self[place] for place in range(len(self)))

    def __repr__(self):
        return f"DeviceArray({self.host!r})"

    # Views and copies

    def view(self, dtype=None):
        if dtype is not None and np.dtype(dtype).char not in _DTYPES:
            raise ValueError(f"Unsupported dtype {dtype}")
        return DeviceArray(self.host.view(dtype or self.dtype), self.memory)

    def reshape(self, *shape, order="C"):
        shaped = self.host.reshape(*shape, order=order)
        if shaped.size and not np.may_share_memory(shaped, self.host):
            return launch("copy", lambda _: shaped, [self])
        return DeviceArray(shaped, self.memory)

    def transpose(self, *axes):
        return DeviceArray(self.host.transpose(*axes), self.memory)

    def ravel(self, order="C"):
        return (self if self.host.flags[order] else self.copy(order)).reshape(-1, order=order)

    def copy(self, order="C"):
        return launch("copy", lambda values: values.copy(order), [self])

    def astype(self, dtype, order="K", *, copy=True):
        if not copy and self.dtype == dtype and (order == "K" or self.host.flags[order]):
            return self
        return launch("astype", lambda values: values.astype(dtype, order), [self])

    def fill(self, value):
        self[...] = value

    def sort(self, axis=-1, kind=None):
        if not self.host.flags.c_contiguous:
            raise NotImplementedError("CuPy sorts only contiguous arrays in place")
        self[...] = xp.sort(self, axis, kind)

    def _index(self, key):
        """The key for NumPy, and the arrays in it. CuPy uploads a list or a host array that it finds there."""
        parts = key if isinstance(key, tuple) else (key,)
        parts = [send(part) if isinstance(part, list | np.ndarray) else part for part in parts]
        arrays = [part for part in parts if isinstance(part, DeviceArray)]
        plain = [part.host if isinstance(part, DeviceArray) else part for part in parts]
        # The ellipsis makes one item a view with no dimensions.
        return (*plain, *([] if any(part is ... for part in plain) else [...])), arrays

    def __getitem__(self, key):
        key, arrays = self._index(key)
        if not arrays:
            return DeviceArray(self.host[key], self.memory)
        masked = any(array.dtype == np.bool_ for array in arrays)
        return launch("take", lambda values, *_: values[key], [self, *arrays], waits=masked)

    def __setitem__(self, key, value):
        key, arrays = self._index(key)
        if isinstance(value, np.ndarray) and not value.ndim:
            value = value[()]
        masked = any(array.dtype == np.bool_ for array in arrays)
        launch("put", lambda new, *_: operand(self).__setitem__(key, new), [value, *arrays], self, waits=masked)

    # Leaving the card

    def get(self, stream=None, order="C", out=None, blocking=True):
        with stream or current_stream() as used:
            card.queue(None, [self.memory])
            card.count(downloads=1, downloaded_bytes=self.nbytes, pageable_bytes=self.nbytes)
            if blocking:
                used.synchronize()
        if out is None:
            return self.host.copy(order)
        if (out.shape, out.dtype) != (self.shape, self.dtype):
            raise ValueError("out differs from the array in shape or dtype")
        out[...] = self.host
        return out

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def tobytes(self, order="C"):
        return self.get().tobytes(order)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)

    def __reduce__(self):
        return send, (self.get(),)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    @property
    def __cuda_array_interface__(self):
        """The address is the host's, so a test can read what a consumer would."""
        if not current_stream().is_after(*self.memory.written):
            card.queue(None, [self.memory])
        data = (self.host.ctypes.data if self.size else 0, False)
        return {**self.host.__array_interface__, "data": data, "stream": current_stream().ptr}

    def __dlpack__(self, *, stream=None, **options):
        """The consumer gets host memory, so that PyTorch's CPU build can stand in for its CUDA one."""
        if not current_stream().is_after(*self.memory.written):
            card.queue(None, [self.memory])
        return self.host.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.host.__dlpack_device__()

    # NumPy's functions, which CuPy hands to its own

    def __array_ufunc__(self, ufunc, method, *inputs, out=(None,), **options):
        if method != "__call__" or not hasattr(xp, ufunc.__name__):
            return NotImplemented
        return getattr(xp, ufunc.__name__)(*inputs, out=out[0], **options)

    def __array_function__(self, function, types, args, options):
        if not hasattr(xp, function.__name__) or set(types) != {DeviceArray}:
            return NotImplemented
        return getattr(xp, function.__name__)(*args, **options)


def _define(method, function):
    setattr(DeviceArray, method, function)


def _define_operator(operator, ufunc):
    call = elementwise(ufunc)
    _define(f"__{operator}__", lambda *operands: call(*operands))
    if ufunc.nin == 2 and ufunc.__name__ not in _COMPARISONS:
        _define(f"__r{operator}__", lambda self, other: call(other, self))
        _define(f"__i{operator}__", lambda self, other: call(self, other, out=self))


_OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "pow": np.power,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "divmod": np.divmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "neg": np.negative,
    "abs": np.abs,
    "invert": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_METHODS = "all any argmax argmin argsort clip cumsum max mean min nonzero repeat searchsorted sum take"

for _operator, _ufunc in _OPERATORS.items():
    _define_operator(_operator, _ufunc)
for _name in _METHODS.split():
    _define(_name, lambda *args, _name=_name, **options: getattr(xp, _name)(*args, **options))
