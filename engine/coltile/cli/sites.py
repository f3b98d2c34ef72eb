"""Where a command's jobs run: in its own threads, on a cluster that it starts, or on one that it joins."""

import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing import resource_tracker
from typing import Any

import dask

from coltile.cli.flags import SiteFlags
from coltile.cluster.settings import Settings
from coltile.devices import sees_gpu
from coltile.errors import ClusterError
from coltile.errors.extras import optional_module


@dataclass(frozen=True)
class Site:
    scheduler: str | None
    workers: int | None
    settings: Settings

    @classmethod
    def of(cls, flags: SiteFlags) -> "Site":
        return cls(flags.scheduler, flags.workers, Settings.of(flags.device, flags.memory, None))

    @property
    def options(self) -> dict[str, Any]:
        """The settings, as a reader takes them."""
        return {"device": self.settings.device, "memory": self.settings.memory}

    @contextmanager
    def connected(self) -> Iterator[None]:
        if self.scheduler is None and self.workers is None:
            yield
            return
        from distributed import Client

        # Dask logs each failure with a traceback, and the job then raises it anyway.
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        with ExitStack() as stack:
            target = self.scheduler
            if target is None:
                with _interrupts_blocked():
                    target = stack.enter_context(self._local_cluster())
            try:
                # A default Client that fails to start can stay the default.
                client = stack.enter_context(Client(target, set_as_default=False))
            except (OSError, TypeError, ValueError) as error:
                raise ClusterError(f"cannot reach a scheduler at {target}: {error}") from error
            with dask.config.set(scheduler=client):
                yield

    def _local_cluster(self) -> Any:
        from distributed import LocalCluster

        on_gpus = sees_gpu(self.settings.device)
        cluster = optional_module("dask_cuda", "cuda13").LocalCUDACluster if on_gpus else LocalCluster
        return cluster(
            n_workers=self.workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        )


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """Processes started here never see Ctrl-C, which a terminal sends to all. The command stops them itself."""
    # Starting the tracker unblocks the signal, so it must be running already.
    resource_tracker.ensure_running()
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
