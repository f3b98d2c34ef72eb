"""All that coltile uses of Numba beyond its documented API. It only saves time.

Any of it may fail on a later release. `jit` then compiles through the documented API alone, and without
`target` the backend uses the plain forms.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

LEAN_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True}
"""Leave out Numba's allocator and its C entry point. Numba refuses an option that it does not know."""
_EMPTY_FUNCTION = 'define void @"{}"() {{ ret void }}'

_dispatchers: list[Any] = []
"""They own the code of the entries."""


def skip_compiler_set_up(dispatcher: Any) -> None:
    """Let a function with `LEAN_OPTIONS` load straight from the cache.

    Numba sets up its whole compiler, and its allocator, before it looks there: 0.4 s and 50 MiB that such a
    function has no use for. One that must be compiled still gets them.
    """
    cache = dispatcher._cache
    cache.load_overload = cache._load_overload


def cache_no_bitcode(dispatcher: Any) -> None:
    """Save a function without the bitcode that lets others inline it, whose parsing is most of a load.

    Numba also learns from the bitcode which entry points there are, so an empty function stands for each.
    """
    from llvmlite.binding import Linkage, parse_assembly

    cache, save = dispatcher._cache, dispatcher._cache.save_overload

    def save_without_bitcode(signature: Any, result: Any) -> None:
        with suppress(AttributeError):
            library = result.library
            entries = [each.name for each in library.get_defined_functions() if each.linkage == Linkage.external]
            library._shared_module = parse_assembly("\n".join(map(_EMPTY_FUNCTION.format, entries)))
        save(signature, result)

    cache.save_overload = save_without_bitcode


def entry_of(dispatcher: Any, signature: tuple[Any, ...]) -> Callable[..., Any]:
    """A call that skips the search for its arguments' types, which holds the GIL four times as long as the rest."""
    _dispatchers.append(dispatcher)
    entry: Callable[..., Any] = dispatcher
    with suppress(AttributeError):
        entry = dispatcher.get_overload(signature)
    return entry


def subroutine_options() -> dict[str, bool]:
    """Leave out a subroutine's C entry point, which would be compiled with a copy of all that it calls."""
    with suppress(ImportError):
        from numba.core.cpu import CPUTargetOptions

        if hasattr(CPUTargetOptions, "no_cfunc_wrapper"):
            return {"no_cfunc_wrapper": True}
    return {}


def target() -> tuple[str, frozenset[str]]:
    """The CPU that Numba compiles for, and its features, which Numba's settings can restrict."""
    from numba.core.registry import cpu_target

    _, name, flags = cpu_target.target_context.codegen().magic_tuple()
    return name, frozenset(flag.removeprefix("+") for flag in flags.split(",") if flag.startswith("+"))
