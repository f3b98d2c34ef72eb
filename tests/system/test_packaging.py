"""The wheel, the sdist and a git URL give one install, which does the main job, far from the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import coltile as ct

ROOT = Path(__file__).parents[2]
UV = sys.executable, "-m", "uv"

pytestmark = [pytest.mark.slow, pytest.mark.cluster]

JOB = """
import sys
from importlib.util import find_spec

import dask
from distributed import Client

import coltile as ct
import engine

if __name__ == "__main__":
    assert ct.__file__.startswith(sys.prefix), ct.__file__
    extras = ["pandas", "cupy", "dask_cuda", "duckdb", "xgboost", "lightgbm", "torch", "matplotlib"]
    assert not list(filter(find_spec, extras))
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        ds = ct.read_parquet(sys.argv[1]).select("distance", "time_hour", "temp", "carrier", "late")
        ds.bin(ds.fit_bins(["distance", "time_hour", "temp", "carrier"])).save("store")
        bag = ct.open_store("store").sample(0.5, seed=1).select("distance", "carrier")
        matrices = dask.compute(*bag.to_layout("col32_2r_4r4", dtype="int8"))
        print(engine.NAME, sum(matrix.shape[0] for matrix in matrices), bag.collect().take([7, 3, 3]).num_rows)
"""

COMPILED_JOB = """
import warnings
from importlib import import_module

import pyarrow as pa

import coltile as ct
from coltile.cli.compile import kernel_modules

# A kernel that gave way to its plain form would only warn.
warnings.simplefilter("error", ct.ColtileWarning)
for module in kernel_modules():
    import_module(module)
ds = ct.from_arrow(pa.table({"x": [0.5, 1.5, 0.5]}), device="cpu")
print(ds.bin(ds.fit_bins()).histogram()["x"].counts.tolist())
"""


def run(*args, cwd=None, **env):
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, args)), cwd=cwd, env=outside | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """What pip can be given. The repository holds the working tree, so uncommitted changes are tested too."""
    work = tmp_path_factory.mktemp("releases")
    run(sys.executable, "-m", "build", "--installer", "uv", "--outdir", work, ROOT)
    repository = work / "repository"
    ignored = shutil.ignore_patterns(".git", ".venv*", ".*_cache", "__pycache__", ".hypothesis", "build")
    shutil.copytree(ROOT, repository, ignore=ignored)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Release"]):
        run("git", *command, cwd=repository)
    return {
        "wheel": next(work.glob("*.whl")),
        "sdist": next(work.glob("*.tar.gz")),
        "git": f"git+{repository.as_uri()}",
    }


@pytest.fixture(scope="module")
def venv(tmp_path_factory, releases):
    """The `bin` of an environment with the base dependencies, none of which had to be compiled."""
    folder = tmp_path_factory.mktemp("venv")
    run(*UV, "venv", "--python", sys.executable, folder)
    run(*UV, "pip", "install", "--python", folder, "--only-binary", ":all:", releases["wheel"])
    yield folder / "bin"
    shutil.rmtree(folder)


def test_what_ships(releases):
    kernels = {str(path.relative_to(ROOT / "engine")) for path in (ROOT / "engine").rglob("*.cu")}
    with zipfile.ZipFile(releases["wheel"]) as wheel, tarfile.open(releases["sdist"]) as sdist:
        names, sources = set(wheel.namelist()), sdist.getnames()
    assert "coltile/binning/search/bin.cu" in kernels
    assert names >= {*kernels, "coltile/py.typed", "tileplan/py.typed"}
    assert {name.split("/")[0] for name in names} == {"coltile", "tileplan", f"coltile-{ct.__version__}.dist-info"}
    assert releases["wheel"].name.endswith("-py3-none-any.whl")
    assert not [name for name in sources if ".venv" in name or "__pycache__" in name]


@pytest.mark.parametrize("kind", ["sdist", "git"])
def test_a_source_installs_the_wheels_files(kind, releases, tmp_path):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, releases[kind])
    with zipfile.ZipFile(releases["wheel"]) as wheel:
        # pip rewrites the RECORD.
        names = [name for name in wheel.namelist() if not name.endswith("/RECORD")]
        assert [name for name in names if (tmp_path / name).read_bytes() != wheel.read(name)] == []


def test_the_main_job_beside_a_users_engine(venv, flights_folder, tmp_path):
    (tmp_path / "engine.py").write_text("NAME = 'mine'")
    (tmp_path / "job.py").write_text(JOB)
    options = {"cwd": tmp_path, "PATH": str(venv), "COLTILE_KERNELS": "auto"}
    rows = ct.read_parquet(flights_folder).sample(0.5, seed=1).count()
    assert run(venv / "python", "job.py", flights_folder, **options).split() == ["mine", str(rows), "3"]
    run(venv / "coltile", "build", flights_folder, "store", "--append", **options)
    assert "673,552 rows" in run(venv / "coltile", "info", "store", **options)


def test_kernels_compile_with_no_compiler_on_the_path(venv, tmp_path):
    options = {"cwd": tmp_path, "PATH": str(venv), "NUMBA_CACHE_DIR": str(tmp_path), "COLTILE_KERNELS": "compiled"}
    assert run(venv / "python", "-c", COMPILED_JOB, **options).strip() == "[0, 2, 1]"
    assert list(tmp_path.rglob("*.nbc"))
