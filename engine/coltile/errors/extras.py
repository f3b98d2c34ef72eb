"""Import the packages that only some features need."""

import importlib
from typing import Any

from coltile.errors import DependencyError


def optional_module(name: str, extra: str) -> Any:
    """A module that the named extra installs."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise DependencyError(
            f'this needs {name} ({error}): run pip install ".[{extra}]" in a checkout of coltile'
        ) from error
