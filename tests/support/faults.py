"""Make a save fail at its nth step: any call that changes the files under a folder, or flushes them.

`python -m tests.support.faults FOLDER` kills a save at every step of every mode, and leaves the stores there.
"""

import builtins
import json
import os
import signal
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import dask
import pyarrow as pa

import coltile as ct

OLD, NEW = list(range(16)), list(range(100, 124))
UPDATED = NEW[: len(OLD)]
MODES = {
    "create": (None, NEW),
    "overwrite": (OLD, NEW),
    "append": (OLD, OLD + NEW),
    "update": (OLD, UPDATED),
    "compact": ([*OLD, 0], [*OLD, 0]),
}
"""The numbers in a store before and after each kind of change."""
_CALLS = ("mkdir", "link", "rename", "replace", "unlink", "remove", "rmdir", "fsync")


def numbers(values):
    """A column `x` that is saved in several parts."""
    return ct.from_arrow(pa.table({"x": pa.array(values, pa.int64())}), device="cpu", partition_rows=8)


def prepare(store, mode):
    if mode != "create":
        numbers(OLD).save(store)
    if mode == "compact":
        numbers([0]).save(store, mode="append")


def change(store, mode):
    if mode == "compact":
        # The first part stays, so its folder does too, and loses one file.
        return ct.compact_store(store, device="cpu", partition_rows=9)
    return numbers(UPDATED if mode == "update" else NEW).save(store, mode=mode, by_position=mode == "update")


class _HalvedWrites:
    """A file that takes a step in the middle of each write."""

    def __init__(self, file, step):
        self._file, self._step = file, step

    def write(self, data):
        data = bytes(data)
        self._file.write(data[: len(data) // 2])
        self._file.flush()
        self._step("write", self._file.name)
        self._file.write(data[len(data) // 2 :])
        return len(data)

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()


@contextmanager
def failing(folder, number, fail, lasting):
    """Call `fail` at step `number`, and if `lasting` at each later one. Yields the steps as they are taken."""
    steps, real_open, turn = [], open, threading.Lock()

    def step(name, path):
        # Parts are flushed on a thread of their own.
        with turn:
            steps.append((name, path))
            if len(steps) - 1 == number or (lasting and len(steps) > number):
                fail()

    def watched(name, call):
        def wrapper(path, *args, **options):
            if name == "fsync" or options.get("dir_fd") is not None or str(path).startswith(str(folder)):
                step(name, path)
            return call(path, *args, **options)

        return wrapper

    def watched_open(path, mode="r", *args, **options):
        if "r" in mode or not str(path).startswith(str(folder)):
            return real_open(path, mode, *args, **options)
        step("open", path)
        return _HalvedWrites(real_open(path, mode, *args, **options), step)

    def halved_writev(descriptor, pieces):
        data = b"".join(pieces)
        written = os.write(descriptor, data[: len(data) // 2])
        step("write", descriptor)
        return written + os.write(descriptor, data[written:])

    with ExitStack() as stack:
        stack.enter_context(patch.object(os, "writev", halved_writev))
        stack.enter_context(dask.config.set(scheduler="sync"))
        stack.enter_context(patch.object(builtins, "open", watched_open))
        for name in _CALLS:
            stack.enter_context(patch.object(os, name, watched(name, getattr(os, name))))
        yield steps


def _killed_save(store, mode, number):
    """The exit code of a child that saves and is killed at a step. A fork spares each child the imports."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with failing(store, number, lambda: os.kill(os.getpid(), signal.SIGKILL), False):
        change(store, mode)
    os._exit(0)


def _kill_everywhere(folder):
    endings = {mode: [] for mode in MODES}
    numbers(OLD).save(folder / "warm-up")
    for mode, codes in endings.items():
        while not codes or codes[-1] == -signal.SIGKILL:
            store = folder / f"{mode}-{len(codes)}"
            prepare(store, mode)
            codes.append(_killed_save(store, mode, len(codes)))
    return endings


if __name__ == "__main__":
    with dask.config.set(scheduler="sync"):
        print(json.dumps(_kill_everywhere(Path(sys.argv[1]))))
