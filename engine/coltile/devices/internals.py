"""All that coltile uses of Numba beyond its documented API. It only saves time and memory.

Any of it may fail on a later release. `jit` then compiles through the documented API alone.
"""

from contextlib import suppress
from typing import Any

LEAN_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True}
"""Leave out Numba's allocator and its C entry point. Numba refuses an option that it does not know."""


def skip_compiler_set_up(dispatcher: Any) -> None:
    """Let a function with `LEAN_OPTIONS` load straight from the cache.

    Numba sets up its whole compiler, and its allocator, before it looks there: 55 MiB, a fifth of a build's
    peak, that such a function has no use for. One that must be compiled still gets them.
    """
    cache = dispatcher._cache
    cache.load_overload = cache._load_overload


def subroutine_options() -> dict[str, bool]:
    """Leave out a subroutine's C entry point, which would be compiled with a copy of all that it calls."""
    with suppress(ImportError):
        from numba.core.cpu import CPUTargetOptions

        if hasattr(CPUTargetOptions, "no_cfunc_wrapper"):
            return {"no_cfunc_wrapper": True}
    return {}
