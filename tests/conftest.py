"""The devices that tests run on, and the settings that every test shares."""

import gc
import os
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from importlib.util import find_spec

import pytest

from coltile.devices import Backend, backend_for, forms, has_gpu
from coltile.errors import ColtileWarning, DeviceError
from tests.support import missing, shim

pytest_plugins = ["tests.support.fixtures", "tests.support.cases"]

# Left to itself, the choice would depend on the tests that ran before. The `form` fixture tries the other one too.
os.environ.setdefault(forms.SETTING, "compiled")

if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings
    from hypothesis.internal.conjecture import providers

    # Hypothesis draws constants from the modules that are imported, so examples would depend on the earlier tests.
    providers.is_local_module_file = lambda path: False
    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        # The first example pays for compiling kernels, and `device` is meant to span all examples.
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )
    settings.load_profile("seeded")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--require-gpu", action="store_true", help="fail the run when there is no usable GPU")
    parser.addoption("--skip-missing", action="store_true", help="skip what needs a package that is not installed")
    if not find_spec("pytest_timeout"):
        parser.addini("timeout", "has no effect without pytest-timeout")


def pytest_configure(config: pytest.Config) -> None:
    if not find_spec("pytest_timeout"):
        config.addinivalue_line("markers", "timeout: has no effect without pytest-timeout")
    # A machine with a GPU may have no network. Anywhere else, a missing package is an error.
    if config.getoption("--skip-missing") or config.getoption("--require-gpu") or config.getoption("-m") == "gpu":
        config.pluginmanager.register(missing)
    if config.getoption("--require-gpu"):
        try:
            backend_for("cuda")
        except DeviceError as error:
            raise pytest.UsageError(f"--require-gpu: {error}") from error


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    need_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if need_gpu and not has_gpu():
        config.hook.pytest_deselected(items=need_gpu)
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def pytest_collection_finish() -> None:
    # Each full collection would otherwise walk all that the test files have imported, which takes most of a second.
    gc.collect()
    gc.freeze()


@pytest.fixture(
    params=["cpu", pytest.param("shim", marks=pytest.mark.shim), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def device(request: pytest.FixtureRequest) -> Iterator[str]:
    """The device name to hand to the product. The shim stands in for "cuda:0" in this process only."""
    if request.param == "shim":
        with shim.installed():
            yield "cuda:0"
    else:
        yield "cpu" if request.param == "cpu" else "cuda:0"


@pytest.fixture(params=["plain", "compiled"])
def form(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """The form in which the CPU's work runs, here and in new processes."""
    monkeypatch.setenv(forms.SETTING, request.param)
    return request.param


@pytest.fixture(
    params=[
        "plain",
        "compiled",
        pytest.param("shim", marks=pytest.mark.shim),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def any_backend(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[Backend]:
    """For the tests of kernels: `backend`, with the CPU's in both forms."""
    is_cpu = request.param in ("plain", "compiled")
    if is_cpu:
        monkeypatch.setenv(forms.SETTING, request.param)
    with shim.installed() if request.param == "shim" else nullcontext():
        opened = backend_for("cpu" if is_cpu else "cuda:0")
        # A compiled form that gave way to the plain one would pass unseen.
        with opened.activate(), warnings.catch_warnings(action="error", category=ColtileWarning):
            yield opened


@pytest.fixture
def backend(device: str) -> Iterator[Backend]:
    """The backend of `device`, activated."""
    opened = backend_for(device)
    with opened.activate():
        yield opened
