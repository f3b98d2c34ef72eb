"""The settings that a source is opened with, and the defaults for those that were left out."""

from dataclasses import dataclass

import dask
from dask.utils import parse_bytes

from coltile.devices import check_device
from coltile.errors import ArgumentError, must_be
from coltile.limits import whole_number
from coltile.plan.schedule import Resources

# More would buy little speed. The rest of a machine's memory is for results, and for the user.
_DEFAULT_CPU_BYTES = 256 << 20
_DEFAULT_GPU_BYTES = 2 << 30
_IDLE_WORKER_BYTES = 320 << 20
# The context, with the code of CuPy's and XGBoost's kernels and the stacks of their threads.
_CUDA_CONTEXT_BYTES = 1 << 30


@dataclass(frozen=True)
class Settings:
    device: str
    memory: int | None
    partition_rows: int | None
    in_process: bool = False
    """Whether jobs run on this process's threads even when there is a cluster."""
    most_threads: int | None = None
    """For jobs that run in this process."""
    training_bytes: int | None = None
    """As in `Resources`."""

    @classmethod
    def of(cls, device: str, memory: int | str | None, partition_rows: int | None) -> "Settings":
        return cls(
            check_device(device),
            None if memory is None else memory_bytes(memory),
            None if partition_rows is None else whole_number("partition_rows", partition_rows, 1),
        )

    def resources(self, device: str, threads: int, share: int, cores: int = 1) -> Resources:
        """`share` is the most memory that a task can have, from `task_share`."""
        default = min(share, _DEFAULT_CPU_BYTES if device == "cpu" else _DEFAULT_GPU_BYTES)
        if (readers := dask.config.get("coltile.reading-threads", None)) is not None:
            readers = whole_number("coltile.reading-threads", readers, 0)
        return Resources(
            device,
            self.memory or default,
            threads,
            self.partition_rows,
            reading_threads=readers,
            cores=cores,
            training_bytes=self.training_bytes,
        )


def memory_bytes(memory: int | str) -> int:
    try:
        size = parse_bytes(memory) if isinstance(memory, str | float) else memory
    except (ValueError, OverflowError) as error:
        raise ArgumentError(must_be("memory", "bytes, or a size such as '256MiB'", memory)) from error
    return whole_number("memory", size, 1)


def task_share(host_bytes: int, gpu_bytes: int | None, threads: int) -> int:
    """What each thread of a process can use and leave the process under 70% of its limit, where Dask spills."""
    spare_bytes = max(host_bytes * 7 // 10 - _IDLE_WORKER_BYTES, host_bytes // 10)
    if gpu_bytes:
        # dask-cuda fills four fifths of the card with results before it spills, and counts nothing else.
        spare_bytes = min(spare_bytes, max(gpu_bytes // 5 - _CUDA_CONTEXT_BYTES, gpu_bytes // 20))
    return min(spare_bytes, host_bytes // 3) // threads
