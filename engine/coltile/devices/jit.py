"""Compile loops on first use, to run without the GIL, and keep them in Numba's cache where that works.

A `loop` takes ordinary arrays. A `kernel` takes only int64: counts, flags and addresses, which lets one call
reach many columns. Whoever passes an address keeps the array alive for the call. Neither may allocate.

The other files reach Numba and llvmlite through this one, so that threads which start at once wait for one
import instead of entering Numba's circular imports from different ends.
"""

import gc
import hashlib
import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, wraps
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import llvmlite
import numba
import numpy as np
from llvmlite import binding, ir
from numba import extending, types
from numpy.typing import NDArray

from coltile.devices import internals
from coltile.devices.addresses import UNSIGNED, address, addresses, contiguous, unsigned
from coltile.devices.forms import CompileError
from coltile.version import __version__

__all__ = ["UNSIGNED", "address", "addresses", "ir", "types", "unsigned"]

Loop: TypeAlias = Callable[..., Any]
Input: TypeAlias = Annotated[NDArray[Any], "read"]
"""A contiguous array that a `loop` only reads, so that it may be read-only."""
Output: TypeAlias = Annotated[NDArray[Any], "written"]

WITHOUT_VARIANTS = defaultdict[str, list[Callable[[], Loop]]](list)
"""By their module, the kernels that can be compiled without knowing any data."""

_OPTIONS = {"nogil": True, "error_model": "numpy"}
_SUBROUTINE_OPTIONS = _OPTIONS | internals.subroutine_options()
_CODE_SETTINGS = ("NUMBA_BOUNDSCHECK", "NUMBA_CPU_FEATURES", "NUMBA_CPU_NAME", "NUMBA_ENABLE_AVX")
_OWN_IMPORT = re.compile(r"^from (coltile[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_PACKAGES = Path(__file__).parents[2]
_compiling = threading.Lock()


def loop(function: Loop) -> Loop:
    """Decorate a function of `Input`, `Output`, `int`, `float` and `bool`, to compile it for each set of dtypes."""
    kinds = [kind for name, kind in function.__annotations__.items() if name != "return"]
    array_places = [place for place, kind in enumerate(kinds) if kind in (Input, Output)]

    def numba_type(kind: Any, argument: Any) -> Any:
        if kind in (Input, Output):
            return types.Array(numba.from_dtype(argument.dtype), argument.ndim, "C", readonly=kind == Input)
        return {int: types.int64, float: types.float64, bool: types.boolean}[kind]

    compiled: dict[tuple[Any, ...], Loop] = {}

    @wraps(function)
    def run(*arguments: Any) -> Any:
        key = tuple(contiguous(arguments[place]).dtype for place in array_places)
        if key not in compiled:
            with _compiling:
                if key not in compiled:
                    compiled[key] = _compile(function, key, tuple(map(numba_type, kinds, arguments)))
        return compiled[key](*arguments)

    return run


def kernel(factory: Callable[..., Loop]) -> Callable[..., Loop]:
    """Decorate a function that returns one variant of a kernel, to compile each variant when first asked for.

    A variant is named by integers and NumPy scalar types. It may close over nothing fancier, since Numba keys
    its cache on the closure's pickle.
    """
    compiled: dict[tuple[Any, ...], Loop] = {}

    @cache
    @wraps(factory)
    def variant(*key: Any) -> Loop:
        with _compiling:
            if key not in compiled:
                function = factory(*key)
                signature = (types.int64,) * function.__code__.co_argcount
                compiled[key] = _compile(function, key, signature)
        return compiled[key]

    if not factory.__code__.co_argcount:
        WITHOUT_VARIANTS[factory.__module__].append(variant)
    return variant


def subroutine(function: Loop) -> Loop:
    """Decorate a function that only loops and kernels call. It is compiled, and cached, as a part of each."""
    registered: Loop = extending.register_jitable(**_SUBROUTINE_OPTIONS)(function)
    return registered


def inlined(function: Loop) -> Loop:
    """Like `subroutine`, for one that an inner loop calls."""
    registered: Loop = extending.register_jitable(forceinline=True, **_SUBROUTINE_OPTIONS)(function)
    return registered


@contextmanager
def _without_collections() -> Iterator[None]:
    """Numba's compiler makes so many objects that collecting garbage meanwhile would take a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def _compile(function: Loop, key: tuple[Any, ...], signature: tuple[Any, ...]) -> Loop:
    """Try the quickest way first. Neither a cache that is out of order nor a change inside Numba stops a job."""
    # Numba names its cache files and symbols after the function. Processes that compile different variants
    # under one name can overwrite each other's code, and a change to another file would go unnoticed.
    # The variant is a digest, since the fields of a record would make too long a name for a file.
    variant = hashlib.sha256(repr(key).encode()).hexdigest()[:12]
    fingerprint = _fingerprint(function.__module__)
    for cached, lean in (True, True), (True, False), (False, False):
        function.__qualname__ = "_".join([function.__name__, variant, "lean" if lean else "full", fingerprint])
        options = _OPTIONS | internals.LEAN_OPTIONS if lean else _OPTIONS
        try:
            # With `cache`, this fails where no folder is writable, as in a read-only container.
            dispatcher = numba.njit(cache=cached, **options)(function)
            if lean:
                internals.skip_compiler_set_up(dispatcher)
            if cached:
                with _turn(f"{function.__module__}-{fingerprint}-{function.__qualname__}"):
                    _load_or_compile(dispatcher, signature)
            else:
                dispatcher.compile(signature)
            dispatcher.disable_compile()
        except Exception as error:
            failure = error
        else:
            compiled: Loop = dispatcher
            return compiled
    raise CompileError(f"Numba {numba.__version__} cannot compile {function.__name__}: {failure}") from failure


def _load_or_compile(dispatcher: Any, signature: tuple[Any, ...]) -> None:
    """A fault in saving, such as a full disk, comes after the code is ready. Any other leaves none."""
    with suppress(Exception):
        dispatcher.compile(signature)
    if not dispatcher.signatures:
        # This empties the function's index, so that damaged files are replaced.
        dispatcher.recompile()
        dispatcher.compile(signature)


@contextmanager
def _turn(name: str) -> Iterator[None]:
    """Let one process at a time compile a kernel, which the others then load. The file stays, for `is_cached`."""
    with ExitStack() as stack:
        with suppress(OSError, RuntimeError, ImportError):
            lock = stack.enter_context((cache_folder() / f"{name}.lock").open("a"))
            import fcntl

            fcntl.lockf(lock, fcntl.LOCK_EX)
        yield


@cache
def cache_folder() -> Path:
    """Where Numba would keep this file's code. It raises a RuntimeError if it can write nowhere."""
    return Path(numba.njit(cache=True)(_host_features).stats.cache_path)


def is_cached(module: str) -> bool:
    """Whether some kernel of a module, or of a package, has been compiled as it now is. A hint: it may be gone."""
    with suppress(OSError, RuntimeError):
        locks = {tuple(lock.name.split("-")[:2]) for lock in cache_folder().glob(f"{module}[-.]*.lock")}
        return any(fingerprint == _fingerprint(owner) for owner, fingerprint in locks)
    return False


@cache
def _fingerprint(module: str) -> str:
    """Stands for all that a module's machine code depends on: the sources, the CPU and Numba's settings."""
    settings = {name: os.environ[name] for name in _CODE_SETTINGS if name in os.environ}
    is_portable = "NUMBA_CPU_NAME" in settings and "NUMBA_CPU_FEATURES" in settings
    machine = binding.get_process_triple(), is_portable or (binding.get_host_cpu_name(), _host_features())
    # The release that is running counts too, since an upgrade may have replaced its files meanwhile.
    releases = __version__, sys.version, numba.__version__, llvmlite.__version__, np.__version__
    digest = hashlib.sha256(repr((releases, machine, settings)).encode())
    for source in _sources(module):
        digest.update(source)
    return digest.hexdigest()[:12]


def _host_features() -> str:
    try:
        return str(binding.get_host_cpu_features().flatten())
    except RuntimeError:
        # LLVM cannot list them on every system.
        return ""


def _sources(module: str) -> list[bytes]:
    """A module's file and all that it imports from coltile at its top, whose constants are frozen into the code."""
    sources, waiting = dict[str, bytes](), [__name__, module]
    while waiting:
        if (name := waiting.pop()) in sources:
            continue
        origin = _PACKAGES.joinpath(*name.split("."))
        paths = [path for path in (origin.with_suffix(".py"), origin / "__init__.py") if path.is_file()]
        sources[name] = paths[0].read_bytes() if paths else b""
        for imported, names in _OWN_IMPORT.findall(sources[name].decode()):
            waiting += [imported, *(f"{imported}.{each}" for each in re.findall(r"\w+", names))]
    return [sources[name] for name in sorted(sources)]


def intrinsic(definition: Callable[..., tuple[Any, Callable[..., Any]]]) -> Loop:
    """Numba's `intrinsic`: from argument types to a signature and a function that emits the LLVM."""
    defined: Loop = extending.intrinsic(prefer_literal=True)(definition)
    return defined


@intrinsic
def pointer(_: Any, place: Any, item: Any) -> Any:
    """``pointer(address, np.int32)`` can be indexed, with no bounds and no negative wrap-around."""
    result = types.CPointer(item.instance_type)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, item), emit


@intrinsic
def least(_: Any, first: Any, second: Any) -> Any:
    """`min` of two int64. The built-in costs a compilation of its own."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.icmp_signed("<", *arguments), *arguments)

    return types.int64(types.int64, types.int64), emit
