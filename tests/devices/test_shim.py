"""The shim refuses what a GPU would refuse, so that a pass on it means something."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from coltile.columns.subrow import gather_arrays
from coltile.devices import backend_for
from coltile.devices.cuda import Kernel
from coltile.models.forest import apply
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
    with (gpu := shim.ShimBackend(max_blocks=2**31)).activate():
        gpu.launch(Snippet(body, "probe", ()), blocks, shared_bytes, *(args or (data, 2**40)))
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
        f"from tests.devices.test_shim import launch; launch({body!r})"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True)
    assert -done.returncode in (signal.SIGILL, signal.SIGTRAP), done.stderr


def test_the_shim_is_gone_after_its_block():
    with shim.installed():
        first = backend_for("auto")
        assert (first.device, first.xp) == ("cuda:0", xp)
    assert backend_for("auto") is not first


# Arrays


@pytest.mark.parametrize(
    "use",
    [
        lambda array: array + np.arange(3),
        lambda array: np.arange(3) < array,
        lambda array: array * [1, 2, 3],
        lambda array: array.__setitem__(slice(None), np.arange(3)),
        lambda array: xp.where(np.ones(3, bool), array, 0),
        lambda array: xp.concatenate([array, np.arange(3)]),
        lambda array: xp.searchsorted(np.arange(3), array),
        lambda array: xp.searchsorted(array, np.int64(1)),
        lambda array: xp.searchsorted(array, array.view(np.uint64)),
        lambda array: np.asarray(array),
        lambda array: np.arange(3)[array],
        lambda array: memoryview(array),
        lambda array: range(array.sum()),
        lambda array: np.insert(array, 0, 1),
        lambda array: np.maximum.accumulate(array),
        lambda array: xp.add(array, 1, where=array > 0),
        lambda array: array.max(initial=0),
        lambda array: array.argsort(kind="quicksort"),
        lambda array: array.astype(np.int8, casting="safe"),
        lambda array: array.astype("datetime64[s]"),
        lambda array: array.astype(">i8"),
        lambda array: xp.zeros(3, object),
        lambda array: array.flags.writeable,
        lambda array: array.ctypes,
        lambda array: array[::2].sort(),
    ],
)
def test_what_cupy_refuses_is_refused(use):
    with pytest.raises((TypeError, ValueError, AttributeError, NotImplementedError)):
        use(xp.arange(3))


def test_like_cupy_it_rounds_where_numpy_compares_exactly():
    assert xp.full(1, 2**53 + 1, np.int64) == xp.full(1, 2**53, np.uint64)


def test_work_is_counted():
    with shim.installed(), shim.counting() as counts, (gpu := backend_for("cuda")).activate():
        values = gpu.upload(np.arange(128))
        out = xp.empty(2, np.int64)
        gather_arrays(gpu, [values + 1], values[5:7], [out])
        assert (counts.waits, counts.kernels) == (0, {"add": 1, "gather_rows": 1})
        assert gpu.download(out).tolist() == [6, 7]
        assert int(out.sum()) == 13
        out.nonzero()
    # The second upload is the kernel's table of pointers, and the last wait is the end of the block.
    assert (counts.launches, counts.uploads, counts.downloads, counts.waits) == (4, 2, 2, 4)
    assert (counts.uploaded_bytes, counts.downloaded_bytes, counts.peak_bytes) == (1024 + 24, 24, 3072)


# Streams


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def on_another_stream(function):
    with xp.cuda.Stream():
        return function()


@pytest.mark.parametrize("elsewhere", [in_another_thread, on_another_stream])
def test_an_array_crosses_only_after_a_wait(elsewhere):
    array = xp.arange(3)
    with pytest.raises(shim.StreamError, match="that wrote it"):
        elsewhere(array.get)
    xp.cuda.get_current_stream().synchronize()
    assert elsewhere(array.tolist) == [0, 1, 2]
    array.sum()
    with pytest.raises(shim.StreamError, match="that reads it"):
        elsewhere(lambda: array.fill(0))


def test_a_kernel_s_output_crosses_only_after_an_event():
    with shim.installed(), (gpu := backend_for("cuda")).activate():
        values, out = xp.arange(3), xp.empty(3, np.int64)
        gpu.synchronize()
        gather_arrays(gpu, [values], values, [out])
        event = xp.cuda.get_current_stream().record()
        with xp.cuda.Stream() as other:
            assert values.tolist() == [0, 1, 2]
            with pytest.raises(shim.StreamError):
                out.get()
            other.wait_event(event)
            assert out.tolist() == [0, 1, 2]


def test_an_array_may_not_be_freed_while_another_stream_reads_it():
    with pytest.raises(shim.StreamError, match="back to the pool"), shim.installed():
        arrays = [xp.arange(3)]
        xp.cuda.get_current_stream().synchronize()
        on_another_stream(lambda: arrays.pop().sum())


def test_the_product_must_make_the_device_current():
    with shim.installed(), pytest.raises(shim.StreamError, match="outside"):
        apply(backend_for("cuda"), "exp", xp.zeros(1))
