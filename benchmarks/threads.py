"""How much of their time a build's tasks hold the GIL. Its inverse bounds the cores that one process can use.

A timer interrupts the building thread, and a compiled handler asks whether that has the GIL. `py-spy --gil` is too
rough here: with `--nonblocking` it loses a quarter of such samples, and without it its pauses add up to half.
"""

import ctypes
import signal
import time

from benchmarks.bare import BareBuild
from benchmarks.build import flights_folder
from benchmarks.harness import DATA, Result, in_fresh_process, synthetic_folder
from benchmarks.waiting import build_alone

PERIOD_SECONDS = 0.001


class GilClock:
    """For the main thread. It takes over the process's SIGALRM."""

    def __init__(self):
        import numba
        import numpy as np

        from coltile.devices.jit import pointer

        self._ticks = ctypes.c_int64()
        has_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))
        ticks_at = ctypes.addressof(self._ticks)

        @numba.cfunc("void(intc)")
        def on_timer(_):
            pointer(ticks_at, np.int64)[0] += has_gil()

        self._handler = on_timer
        ctypes.CDLL(None).signal(signal.SIGALRM, on_timer.ctypes)
        signal.setitimer(signal.ITIMER_REAL, PERIOD_SECONDS, PERIOD_SECONDS)

    def stop(self):
        signal.setitimer(signal.ITIMER_REAL, 0)

    def held_seconds(self):
        return self._ticks.value * PERIOD_SECONDS


class Tally:
    """Sums the time between each `begin` and `end`, and how much of it the GIL was held."""

    def __init__(self, clock):
        self._clock, self.seconds, self.held_seconds = clock, 0, 0

    def begin(self, *_):
        self.seconds -= time.perf_counter()
        self.held_seconds -= self._clock.held_seconds()

    def end(self, *_):
        self.held_seconds += self._clock.held_seconds()
        self.seconds += time.perf_counter()


def shares(source, builds):
    """The percentage for the tasks of warm builds on one thread, and with a bare build's Python for theirs."""
    from dask.callbacks import Callback

    build_alone(source, "built.coltile")
    bare_build, clock = BareBuild(source, DATA / "built.coltile"), GilClock()
    tasks, bare = Tally(clock), Tally(clock)
    # Taking turns, both meet the same noise.
    for _ in range(builds):
        with Callback(pretask=tasks.begin, posttask=tasks.end):
            build_alone(source, "built.coltile")
        bare_build.clear()
        bare.begin()
        bare_build.run()
        bare.end()
    clock.stop()
    free_seconds = tasks.seconds - tasks.held_seconds
    return 100 * tasks.held_seconds / tasks.seconds, 100 * bare.held_seconds / (free_seconds + bare.held_seconds)


def gil_share(work, source, builds):
    share, floor = in_fresh_process(shares, source, builds).value
    work = f"build {work}: time that tasks hold the GIL"
    return Result(work, share, "%", target=4, floor=floor, floor_name="library calls alone")


def run():
    return [gil_share("8M x 32 float32", synthetic_folder(), 12), gil_share("10M flights", flights_folder(), 24)]
