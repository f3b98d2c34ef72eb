"""The array functions of the shim. Each is in CuPy 14, with at least the keywords that it has here.

Before adding one, read its source there for keywords that it lacks and for whether it waits for the card.
"""

from types import SimpleNamespace

import numpy as np

from tests.support.shim.arrays import DeviceArray, allocate, elementwise, launch, operand, send, xp
from tests.support.shim.card import card

_UFUNCS = """
    abs absolute add bitwise_and bitwise_count bitwise_or bitwise_xor ceil copysign cos divide divmod equal exp
    expm1 floor floor_divide fmax fmin fmod greater greater_equal invert isfinite isinf isnan left_shift less
    less_equal log log10 log1p log2 logical_and logical_not logical_or logical_xor maximum minimum mod multiply
    negative nextafter not_equal power reciprocal remainder right_shift rint sign signbit sin sqrt square subtract
    tanh true_divide trunc
"""

# Functions of one array: their further parameters, in CuPy's order.
_OF_ONE_ARRAY = {
    **dict.fromkeys(("all", "any", "max", "min"), ("axis", None, "keepdims")),
    **dict.fromkeys(("argmax", "argmin"), ("axis", None, None, "keepdims")),
    **dict.fromkeys(("sum", "mean"), ("axis", "dtype", None, "keepdims")),
    **dict.fromkeys(("sort", "argsort"), ("axis", "kind")),
    **dict.fromkeys(("packbits", "unpackbits"), (None, "bitorder")),
    **dict.fromkeys(("nonzero", "flatnonzero"), ()),
    "count_nonzero": ("axis",),
    "diff": ("n", "axis"),
    "tile": ("reps",),
    "unique": ("return_index", "return_inverse", "return_counts"),
}
_WAITING = ("nonzero", "flatnonzero", "unique")


def _array(value):
    if not isinstance(value, DeviceArray):
        raise TypeError(f"Unsupported type {type(value)}")
    return value


def _of_one_array(name, parameters):
    def call(array, *args, **options):
        options |= dict(zip(parameters[: len(args)], args, strict=True))
        if unknown := [key for key in options if key is None or key not in parameters]:
            raise TypeError(f"{name}() takes no argument {unknown[0] or 'in that place'}")
        if options.get("kind") not in (None, "stable"):
            raise ValueError("kind can only be None or 'stable'")
        if "kind" in parameters:
            options["kind"] = "stable"
        function = getattr(np, name)
        return launch(name, lambda values: function(values, **options), [_array(array)], waits=name in _WAITING)

    return call


def _offered(function):
    setattr(xp, function.__name__, function)
    return function


@_offered
def empty(shape, dtype=float, order="C"):
    # CuPy reads a size from the card where it is given one there.
    array = allocate(int(shape) if isinstance(shape, DeviceArray) else shape, dtype, order)
    card.check_caller()
    return array


@_offered
def zeros(shape, dtype=float, order="C"):
    array = allocate(shape, dtype, order, dirty=False)
    card.queue("fill", [], [array.memory])
    return array


@_offered
def full(shape, fill_value, dtype=None, order="C"):
    array = empty(shape, np.asarray(operand(fill_value)).dtype if dtype is None else dtype, order)
    array.fill(fill_value)
    return array


@_offered
def ones(shape, dtype=float, order="C"):
    return full(shape, 1, dtype, order)


@_offered
def empty_like(prototype, dtype=None):
    return empty(prototype.shape, dtype or prototype.dtype)


@_offered
def zeros_like(a, dtype=None):
    return zeros(a.shape, dtype or a.dtype)


@_offered
def arange(start, stop=None, step=1, dtype=None):
    return launch("arange", lambda: np.arange(start, stop, step, dtype=dtype), [])


@_offered
def asarray(a, dtype=None, order=None):
    if isinstance(a, DeviceArray):
        return a.astype(dtype or a.dtype, order or "K", copy=False)
    return send(np.asarray(a, dtype, order))


@_offered
def ascontiguousarray(a, dtype=None):
    return _array(a).astype(dtype or a.dtype, "C", copy=False)


@_offered
def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return a.get(stream, order, out, blocking) if isinstance(a, DeviceArray) else np.asarray(a, order=order)


@_offered
def concatenate(tup, axis=0, *, dtype=None):
    return launch("concatenate", lambda *parts: np.concatenate(parts, axis, dtype=dtype), [*map(_array, tup)])


@_offered
def stack(tup, axis=0, *, dtype=None):
    return launch("stack", lambda *parts: np.stack(parts, axis, dtype=dtype), [*map(_array, tup)])


@_offered
def where(condition, x, y):
    return launch("where", np.where, [_array(condition), x, y])


@_offered
def clip(a, a_min, a_max):
    lower = a if a_min is None else xp.maximum(_array(a), a_min)
    return lower if a_max is None else xp.minimum(lower, a_max)


@_offered
def cumsum(a, axis=None, dtype=None, out=None):
    target = None if out is None else operand(out)
    return launch("cumsum", lambda values: np.cumsum(values, axis, dtype, target), [_array(a)], out)


@_offered
def searchsorted(a, v, side="left"):
    if not isinstance(v, DeviceArray | int | float):
        raise NotImplementedError("Only python scalars or ndarrays are supported for v")
    v = asarray(v)
    if {_array(a).dtype.kind, v.dtype.kind} == {"i", "u"}:
        signed, unsigned = sorted((a.dtype, v.dtype), key=lambda dtype: dtype.kind)
        if unsigned.itemsize >= max(signed.itemsize, 4):
            raise TypeError("CuPy's search compares as C++ does, where a negative number would become unsigned")
    return launch("searchsorted", lambda ordered, values: np.searchsorted(ordered, values, side), [a, v])


@_offered
def take(a, indices, axis=None):
    return launch("take", lambda values, places: np.take(values, places, axis), [_array(a), asarray(indices)])


@_offered
def repeat(a, repeats, axis=None):
    waits = isinstance(repeats, DeviceArray)
    return launch("repeat", lambda values, times: np.repeat(values, times, axis), [_array(a), repeats], waits=waits)


@_offered
def bincount(x, weights=None, minlength=0):
    inputs = [_array(x)] if weights is None else [_array(x), _array(weights)]
    return launch("bincount", lambda *values: np.bincount(*values, minlength=minlength), inputs, waits=True)


@_offered
def array_equal(a1, a2):
    return launch("array_equal", np.array_equal, [a1, a2])


@_offered
def allclose(a, b, rtol=1e-5, atol=1e-8):
    return launch("allclose", lambda *pair: np.allclose(*pair, rtol, atol), [a, b])


@_offered
def may_share_memory(a, b):
    return np.may_share_memory(_array(a).host, _array(b).host)


_random = np.random.RandomState()
xp.random = SimpleNamespace(
    seed=_random.seed,
    random=lambda size: launch("random", lambda: _random.random(size), []),
    standard_normal=lambda size: launch("random", lambda: _random.standard_normal(size), []),
    randint=lambda low, high, size, dtype: launch("random", lambda: _random.randint(low, high, size, dtype), []),
    permutation=lambda a: launch("random", _random.permutation, [_array(a)]),
)
xp.ndarray = DeviceArray
vars(xp).update({name: elementwise(getattr(np, name)) for name in _UFUNCS.split()})
vars(xp).update({name: _of_one_array(name, parameters) for name, parameters in _OF_ONE_ARRAY.items()})
