"""The GPU report outlives its sections. CI runs the sections themselves, with `make gpu-report SHIM=1`."""

import os
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_a_section_that_fails_does_not_stop_the_next(tmp_path, request):
    path = tmp_path / "report.md"
    command = [sys.executable, "-m", "benchmarks.gpu_report", "kernels", "persisted", "--output", path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "COLTILE_BENCH_DATA": str(tmp_path)}
    done = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True)
    text = path.read_text()
    assert done.returncode == 1
    assert "| Kernels | failed" in text
    assert "| A persisted store | failed" in text
    assert "DeviceError" in text


def test_what_needs_a_missing_package_is_skipped_by_name(tmp_path, request):
    bodies = {
        "whole": "import no_such_package.inside",
        "part": "def test_lacking(): import no_such_package\ndef test_other(): pass",
        "broken": "def test_ours(): import coltile.no_such_module\ndef test_theirs(): import json.no_such_module",
    }
    for name, body in bodies.items():
        (tmp_path / f"test_{name}.py").write_text(body)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "tests.support.missing",
        "-rs",
        "--rootdir",
        tmp_path,
        tmp_path,
    ]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True)
    assert "2 failed, 1 passed, 2 skipped" in done.stdout
    assert "test_whole.py needs no_such_package" in done.stdout
    assert "test_part.py::test_lacking needs no_such_package" in done.stdout
