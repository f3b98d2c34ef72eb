"""coltile resolves beside users' other tools, and each CUDA extra gives one CUDA release. Nothing is installed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
IMAGE_PYTHON = re.search(r"FROM python:([\d.]+)", (ROOT / "deploy" / "Dockerfile").read_text())[1]

pytestmark = pytest.mark.slow


def resolved(python, extras, *others):
    """The version of each package that an install on Linux would get."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--no-header", "--no-annotate", "-"]
    target = ["--python-version", python, "--python-platform", "x86_64-manylinux_2_28"]
    wanted = "\n".join([f".[{extras}]", *others])
    done = subprocess.run([*command, *target], input=wanted, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(line.split("==") for line in done.stdout.splitlines() if "==" in line)


def cuda_releases(packages):
    """The CUDA releases that packages name, as in nvidia-nccl-cu12, or have for their own version."""
    named = re.findall(r"-cu(?:da)?(\d\d)x?\b", " ".join(packages))
    return {*named, *(packages[name].split(".")[0] for name in ("cuda-toolkit", "cuda-bindings"))}


@pytest.mark.parametrize("python", ["3.11", "3.13"])
def test_beside_mlflow_and_cudf(python):
    extras = "cuda13,dataframe,lightgbm,plot,s3"
    packages = resolved(python, extras, "mlflow==3.18.*", "cudf-cu13==26.10.*")
    assert packages.keys() >= {"mlflow", "cudf-cu13", "numba", "pyarrow"}
    assert cuda_releases(packages) == {"13"}


@pytest.mark.parametrize(
    ("python", "extras", "others", "release"),
    [
        (IMAGE_PYTHON, "cuda13,torch,xgboost", [], "13"),
        ("3.11", "cuda13,torch", ["xgboost-cu13"], "13"),
        ("3.12", "cuda12,xgboost", [], "12"),
        ("3.12", "cuda12,torch,xgboost", [], "12"),
        ("3.11", "cuda12,torch,xgboost", [], "12"),
    ],
)
def test_one_cuda_release_throughout(python, extras, others, release):
    assert cuda_releases(resolved(python, extras, *others)) == {release}
