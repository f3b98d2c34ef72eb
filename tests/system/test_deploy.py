"""The files in deploy/, on real Dask processes where that needs no container engine or cluster."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask
import distributed
import jsonschema
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from distributed.cli import dask_scheduler, dask_worker

import coltile as ct

DEPLOY = Path(__file__).parents[2] / "deploy"
BIN = Path(sys.executable).parent
ENV = {**os.environ, "DASK_CONFIG": str(DEPLOY / "dask.yaml")}
LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]


def documents(name):
    return list(yaml.safe_load_all((DEPLOY / name).read_text()))


@contextmanager
def started(*args, **env):
    with subprocess.Popen([BIN / "dask", *map(str, args), *LOOPBACK], env=ENV | env) as process:
        try:
            yield process
        finally:
            process.terminate()


def coltile(*args):
    return subprocess.run([BIN / "coltile", *map(str, args)], env=ENV, capture_output=True, text=True)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A client, which is not the current one, of `dask scheduler` and two `dask worker` processes."""
    file = tmp_path_factory.mktemp("deploy") / "scheduler.json"
    with ExitStack() as stack:
        scheduler = stack.enter_context(started("scheduler", "--port", 0, "--scheduler-file", file))
        while not file.exists() or not file.read_text().rstrip().endswith("}"):
            assert scheduler.poll() is None
            time.sleep(0.1)
        address = json.loads(file.read_text())["address"]
        for _ in range(2):
            stack.enter_context(started("worker", address, "--nthreads", 1, "--memory-limit", "2GiB"))
        client = stack.enter_context(distributed.Client(address, set_as_default=False))
        client.wait_for_workers(2, timeout=120)
        yield client


@pytest.mark.slow
@pytest.mark.cluster
def test_build_on_real_dask_processes(cluster, flights_folder, flights_table, tmp_path):
    on_cluster = ["--scheduler", cluster.scheduler.address]
    done = coltile("build", flights_folder, tmp_path / "store", "--keep", "late", *on_cluster)
    assert (done.returncode, done.stderr) == (0, "")
    assert "336,776 rows" in coltile("verify", tmp_path / "store", *on_cluster).stdout
    assert all(cluster.run(lambda dask_worker: dask_worker.state.executed_count).values())
    store = ct.open_store(tmp_path / "store")
    assert store.to_arrow().equals(ct.from_arrow(flights_table).bin(store.bins).to_arrow())


@pytest.mark.slow
@pytest.mark.cluster
def test_the_settings_take_effect(cluster):
    def seen():
        return os.environ["MALLOC_TRIM_THRESHOLD_"], pa.cpu_count(), dask.config.get("coltile.worker-timeout")

    assert list(cluster.run(seen).values()) == [("65536", 1, "120s")] * 2
    assert cluster.run_on_scheduler(lambda dask_scheduler: dask_scheduler.allowed_failures) == 5


@pytest.mark.slow
@pytest.mark.cluster
@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("sitecustomize.py", "import sys; sys.modules['coltile'] = None", "does not have coltile"),
        ("coltile.py", "__version__ = '0.0.1'", "has coltile 0.0.1"),
    ],
)
def test_a_worker_without_this_coltile(cluster, flights_folder, tmp_path, file, text, expected):
    (tmp_path / file).write_text(text)
    # This hides the entry points of the real one, which Dask loads as it is imported.
    (record := tmp_path / "coltile-0.0.1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: coltile\nVersion: 0.0.1\n")
    address = cluster.scheduler.address
    with started("worker", address, "--no-nanny", PYTHONPATH=str(tmp_path)):
        cluster.wait_for_workers(3, timeout=120)
        done = coltile("build", flights_folder, tmp_path / "store", "--scheduler", address)
    while len(cluster.nthreads()) > 2:
        time.sleep(0.1)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert f"{expected}: install coltile {ct.__version__}" in line


def test_the_settings_fit_dasks_schema():
    schema = yaml.safe_load(Path(distributed.__file__).with_name("distributed-schema.yaml").read_text())
    (settings,) = documents("dask.yaml")
    jsonschema.validate(settings, schema)
    for section, keys in settings["distributed"].items():
        assert keys.keys() <= schema["properties"]["distributed"]["properties"][section]["properties"].keys()


def parsed(command, args):
    """The options as the command's own parser reads them. An unknown one would end up among the last."""
    options = command.make_context("dask", list(args)).params
    assert not options.get("preload_argv")
    return options


def test_compose_opens_no_port():
    (compose,) = documents("compose.yaml")
    services = compose["services"]
    assert compose["networks"] == {"cluster": {"internal": True}}
    for service in services.values():
        assert not service.keys() & {"ports", "network_mode"}
        assert (service["networks"], service["volumes"]) == (["cluster"], services["worker"]["volumes"])
    parsed(dask_scheduler.main, services["scheduler"]["command"][2:])
    assert parsed(dask_worker.main, services["worker"]["command"][2:])["scheduler"] == "tcp://scheduler:8786"


def test_kubernetes_admits_only_named_pods():
    cluster, policy = documents("kubernetes.yaml")
    assert cluster["spec"]["scheduler"]["service"]["type"] == "ClusterIP"
    assert policy["spec"]["podSelector"]["matchLabels"] == {"dask.org/cluster-name": cluster["metadata"]["name"]}
    peers = [peer for rule in policy["spec"]["ingress"] for peer in rule["from"]]
    assert all(selector["matchLabels"] for peer in peers for selector in peer.values())


def test_the_gpu_worker_stays_within_its_pod():
    worker = pytest.importorskip("dask_cuda.cli").worker
    (container,) = documents("kubernetes.yaml")[0]["spec"]["worker"]["spec"]["containers"]
    assert container["args"][:3] == ["dask", "cuda", "worker"]
    limit = parsed(worker, container["args"][3:])["memory_limit"]
    assert dask.utils.parse_bytes(limit) < dask.utils.parse_bytes(container["resources"]["limits"]["memory"] + "B")


@pytest.mark.slow
@pytest.mark.cluster
def test_slurm_recipe_with_stand_ins_for_slurm(tmp_path):
    # The job's script runs on this machine, and its process id serves as the job's.
    stand_ins = {
        "sbatch": 'sed "s|^[^#].* -m distributed|exec &|" "$1" >job.sh; bash job.sh >job.log 2>&1 & echo $!',
        "scancel": 'kill "$1"',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    loopback = next(
        name for name, found in psutil.net_if_addrs().items() if "127.0.0.1" in [a.address for a in found]
    )
    recipe = [sys.executable, DEPLOY / "slurm.py", "--interface", loopback, "--jobs", "1", "--cores", "2"]
    env = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "HOME": str(tmp_path)}
    # The workers start with no kernel, and compile those of each type of column.
    pq.write_table(pa.table({"x": range(10_000)}), tmp_path / "rows.parquet")
    command = ["build", tmp_path / "rows.parquet", "store"]
    subprocess.run([*recipe, *command], cwd=tmp_path, env=env, check=True, timeout=300)
    script = (tmp_path / "job.sh").read_text()
    assert "#SBATCH --cpus-per-task=2" in script
    assert "tls://127.0.0.1:" in script
    assert list((tmp_path / ".cache" / "coltile").rglob("*.nbi")) or "NUMBA_CACHE_DIR" in os.environ
    assert ct.open_store(tmp_path / "store").count() == 10_000
