"""A pytest plugin for machines that cannot install more: it skips, by name, what needs a package that is absent."""

from contextlib import contextmanager
from importlib.util import find_spec

import pytest

_OURS = ("benchmarks", "coltile", "examples", "tests", "tileplan")


def _absent_package(error):
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name:
            package = error.name.partition(".")[0]
            return package if package not in _OURS and find_spec(package) is None else None
        error = error.__cause__
    return None


@contextmanager
def _skipping(node):
    try:
        yield
    except (Exception, SystemExit) as error:
        if package := _absent_package(error):
            pytest.skip(f"{node.nodeid.partition('[')[0]} needs {package}", allow_module_level=True)
        raise


class _Module(pytest.Module):
    def collect(self):
        with _skipping(self):
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    with _skipping(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with _skipping(item):
        return (yield)
