"""Run a kernel's vector form, or its plain form where this release of Numba cannot build the other."""

import warnings
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from coltile.errors import ColtileWarning, DeviceError


class CompileError(DeviceError):
    """Numba cannot build a kernel."""


class Forms:
    """A family of kernels is a module of one name, and with the same functions, in `plain` and in `simd`."""

    def __init__(self, *, vectors: bool) -> None:
        self._vectors = vectors
        self._failed: set[str] = set()

    def run(self, family: str, function: str, *arguments: Any) -> Any:
        """A vector form that fails to compile must leave its outputs fit for the plain form to start again."""
        if self._vectors and family not in self._failed:
            try:
                return getattr(_vector_form(family), function)(*arguments)
            except CompileError as error:
                self._failed.add(family)
                warnings.warn(
                    f"the {family} kernels run in their plain form, which gives the same results more slowly. "
                    f"A newer coltile or an older Numba may restore the speed. The cause: {error}",
                    ColtileWarning,
                    stacklevel=2,
                )
        return getattr(import_module(f"{__package__}.plain.{family}"), function)(*arguments)


@cache
def _vector_form(family: str) -> ModuleType:
    try:
        return import_module(f"{__package__}.simd.{family}")
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {error}") from error
