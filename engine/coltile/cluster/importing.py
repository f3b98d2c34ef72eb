"""Act on a module once it has been imported, without importing it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_actions: dict[str, Callable[[Any], None]] = {}


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """Call `action` with the named submodule, now if it is loaded."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    if not _actions:
        sys.meta_path.insert(0, _Finder())
    _actions[name] = action


class _Finder:
    """Leaves every module alone but those that have an action."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _actions or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_act(module: Any) -> None:
            execute(module)
            # The loader of a zip file serves all its modules.
            if module.__name__ == name:
                _actions[name](module)

        loader.exec_module = execute_and_act
        return spec
