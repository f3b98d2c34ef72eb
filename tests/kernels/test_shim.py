"""The shim refuses what a GPU would refuse, so that a pass on it means something."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from coltile.kernels import backend_for
from coltile.kernels.cuda.runtime import Kernel
from tests.support import shim
from tests.support.shim import xp


class Snippet(Kernel):
    """A kernel whose `file` is the text of its body."""

    def source(self):
        return f"""
            extern __shared__ unsigned char shared_memory[];
            extern "C" void probe(long long* data, long long number) {{ {self.file} }}"""


def launch(body, args=None, blocks=2, shared_bytes=16):
    shim.require_compiler()
    data = xp.zeros(4, np.int64)
    with (runtime := shim.ShimRuntime()).activate():
        runtime.launch(Snippet(body, "probe", ()), blocks, shared_bytes, args or (data, 2**40))
    return data


def test_each_block_finds_shared_memory_dirty():
    body = "if (!threadIdx.x) { data[blockIdx.x] = number + shared_memory[0]; shared_memory[0] = 0; }"
    assert launch(body).tolist() == [2**40 + 0xA5, 2**40 + 0xA5, 0, 0]


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("", {"args": (xp.zeros(1),)}, "signature"),
        ("", {"args": (np.zeros(1), 1)}, "signature"),
        ("", {"args": (7, 1)}, "signature"),
        ("", {"args": (xp.zeros(1), xp.zeros(1))}, "signature"),
        ("", {"args": (xp.zeros(1), 1.0)}, "signature"),
        ("", {"args": (xp.zeros(4)[::2], 1)}, "strided"),
        ("", {"blocks": 0}, "cannot launch"),
        ("", {"blocks": 2**31}, "cannot launch"),
        ("", {"shared_bytes": 48 * 1024 + 1}, "shared memory"),
        ("if (!threadIdx.x) shared_memory[16] = 0;", {}, "past its shared memory"),
        ("if (threadIdx.x) __syncthreads();", {}, "others waited"),
    ],
)
def test_a_bad_launch_is_refused(body, options, message):
    with pytest.raises(shim.LaunchError, match=message):
        launch(body, **options)


def test_a_misaligned_access_ends_the_process():
    shim.require_compiler()
    body = "data[0] = __ldg(reinterpret_cast<uint4*>(shared_memory + number / (1ll << 38))).x;"
    code = (
        "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        f"from tests.kernels.test_shim import launch; launch({body!r})"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True)
    assert -done.returncode in (signal.SIGILL, signal.SIGTRAP), done.stderr


def test_the_shim_is_gone_after_its_block():
    with shim.installed():
        first = backend_for("auto")
        assert (first.device, first.xp) == ("cuda:0", xp)
    assert backend_for("auto") is not first
