"""Long jobs show a progress bar on a terminal, and stay quiet in a pipe."""

import os
import re
import subprocess
import sys
from contextlib import suppress

import pytest

JOB = """
import contextlib, sys, time
import dask, pyarrow as pa
import coltile as ct
from tests.support.fixtures import local_cluster

def slowly(arrays):
    time.sleep(0.3)
    return {"y": arrays["x"]}

ds = ct.from_arrow(pa.table({"x": range(8000)}), partition_rows=1000, device="cpu")
dask.config.set(num_workers=1, scheduler="sync" if sys.argv[1] == "sync" else None)
with local_cluster(n_workers=1) if sys.argv[1] == "cluster" else contextlib.nullcontext():
    print(ds.map_batches(slowly, reads="x", adds={"y": "i8"}).to_arrow().num_rows)
"""
BAR = re.compile(r"collect: +\d+%.* [1-7]\.00k/8\.00k \[\d\d:\d\d<\d\d:\d\d, .*rows")
pytestmark = pytest.mark.slow

SCHEDULERS = ["threads", "sync", pytest.param("cluster", marks=pytest.mark.cluster)]


def stderr_of(scheduler, root, *, terminal, **environment):
    if terminal:
        termios = pytest.importorskip("termios")
        ours, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (24, 100))
    else:
        ours, theirs = os.pipe()
    command, text = [sys.executable, "-c", JOB, scheduler], b""
    with subprocess.Popen(
        command, cwd=root, env=os.environ | environment, stdout=subprocess.PIPE, stderr=theirs
    ) as job:
        os.close(theirs)
        # A terminal ends with an error instead of an empty read.
        with open(ours, "rb", buffering=0) as stream, suppress(OSError):
            while chunk := stream.read(4096):
                text += chunk
        assert job.stdout.read() == b"8000\n", text
    return text.decode()


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_terminal_shows_rows_and_time_left(scheduler, pytestconfig):
    assert BAR.search(stderr_of(scheduler, pytestconfig.rootpath, terminal=True))


def test_a_pipe_gets_nothing(pytestconfig):
    assert stderr_of("threads", pytestconfig.rootpath, terminal=False) == ""


@pytest.mark.parametrize("wanted", [False, True])
def test_the_configuration_overrides_the_guess(wanted, pytestconfig):
    text = stderr_of("threads", pytestconfig.rootpath, terminal=not wanted, DASK_COLTILE__PROGRESS=str(wanted))
    assert bool(BAR.search(text)) == wanted
