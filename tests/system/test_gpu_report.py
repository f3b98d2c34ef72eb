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
