"""Run a kernel's vector form, or its plain form where this release of Numba cannot build the other."""

import warnings
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from coltile.errors import ColtileWarning, DeviceError

_FOLDERS = {
    "binning": "binning.search",
    "gather": "columns.subrow",
    "histogram": "binning.histograms",
    "layout": "columns.layout",
}


class CompileError(DeviceError):
    """Numba cannot build a kernel."""


class Forms:
    """A family of kernels is two modules of one folder, `plain` and `simd`, with the same functions."""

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
        return getattr(import_module(f"coltile.{_FOLDERS[family]}.plain"), function)(*arguments)


@cache
def _vector_form(family: str) -> ModuleType:
    try:
        return import_module(f"coltile.{_FOLDERS[family]}.simd")
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {error}") from error
