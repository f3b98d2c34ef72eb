"""Choose between the two forms of some work: the plain one, in NumPy or pyarrow, and the compiled one.

Both give the same results. Compiling takes seconds, and even loading Numba takes longer than a small table does.
So a process stays with a plain form until that has cost it as much as the compiled one would cost to get.
"""

import os
import sys
import time
import warnings
from collections.abc import Callable
from functools import cached_property, wraps
from importlib import import_module
from types import ModuleType
from typing import ParamSpec, TypeVar

from coltile.errors import ArgumentError, ColtileWarning, DeviceError

SETTING = "COLTILE_KERNELS"
"""An environment variable: "plain" or "compiled" makes every choice, and "auto" is the default."""

_LOAD_SECONDS = 0.1
"""What a plain form may cost before Numba is imported to look into its cache."""

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class CompileError(DeviceError):
    """Numba cannot build a kernel."""


class Kernels:
    """The kernels of one module, or of one package, and the account of what this process has lost without them.

    Make one at the top of a module that does not import Numba. Work that has to choose before it starts asks
    `pay_off`. A function that has a compiled twin is decorated with `plain_form`.
    """

    def __init__(self, module: str, compile_seconds: float) -> None:
        """`module` is a full name. `compile_seconds` is about what the kernels of one job take to compile."""
        self._module, self._compile_seconds = module, compile_seconds
        self._lost_seconds, self._are_broken = 0.0, False

    def pay_off(self, plain_seconds: float = 0.0) -> bool:
        """Whether to use the kernels for work that would take about `plain_seconds` longer without them.

        They pay off if they are in Numba's cache, or if this work and the earlier ones that were refused would
        together lose more than compiling takes. After one yes, the answer stays yes. Numba is not imported for
        very little work. Pass all the work that is known to come, such as a whole job's.
        """
        if (setting := os.environ.get(SETTING, "auto")) not in ("auto", "plain", "compiled"):
            raise ArgumentError(f"{SETTING} must be 'auto', 'plain' or 'compiled', not {setting!r}")
        if self._are_broken or setting != "auto":
            return setting == "compiled" and not self._are_broken
        self._lost_seconds += plain_seconds
        if self._lost_seconds >= self._compile_seconds:
            return True
        return (self._lost_seconds >= _LOAD_SECONDS or "coltile.devices.jit" in sys.modules) and self._are_cached

    @cached_property
    def _are_cached(self) -> bool:
        from coltile.devices.jit import is_cached

        return is_cached(self._module)

    def plain_form(self, plain: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        """Decorate a function, to call the module's one of the same name in its place once that pays off.

        A twin that fails to compile must leave its outputs fit for the plain form to start again.
        """

        @wraps(plain)
        def run(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
            if self.pay_off():
                try:
                    twin: Callable[_Arguments, _Result] = getattr(self._imported, plain.__name__.lstrip("_"))
                    return twin(*arguments, **options)
                except CompileError as error:
                    self.give_up(error)
            began = time.thread_time()
            result = plain(*arguments, **options)
            self._lost_seconds += time.thread_time() - began
            return result

        return run

    def give_up(self, error: CompileError) -> None:
        """Warn, and never pay off again."""
        self._are_broken = True
        warnings.warn(
            f"{self._module} is replaced by its plain form, which gives the same results more slowly. "
            f"A newer coltile or an older Numba may restore the speed. The cause: {error}",
            ColtileWarning,
            stacklevel=2,
        )

    @cached_property
    def _imported(self) -> ModuleType:
        try:
            return import_module(self._module)
        except Exception as error:
            raise CompileError(f"{type(error).__name__}: {error}") from error
