"""Rows as the trainer holds them: blocks of up to 65,536 on the CPU, each with its codes and its rows' state.

Blocks lie on the card while it has room, then in the host's memory, and then in a file.
"""

import mmap
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.boosting.tree import Features
from coltile.columns.batch import Batch
from coltile.devices import Array, Backend
from coltile.devices.addresses import LINE_BYTES, aligned
from coltile.errors import StorageError
from tileplan import align_up

WIDTH, START, STRIDE = range(3)
"""The fields of a dense column: the bytes of a code, the first one's place in `dense`, and the step to the next."""
STOP = STRIDE
"""A sparse column has no width, and the entries from its start to its stop."""

TILE_FEATURES = 8
"""So many one-byte features lie side by side, row after row, and so in one line of the cache."""
LEAST_TILE_LANES = 4
"""Fewer features are summed quicker one by one."""

NO_DEFAULT = -1
SPARSE_SHARE = 1 / 8
"""An entry takes seven bytes, so a feature is sparse only if fewer rows than this leave its default."""
WIDENED_FEATURES = 64
"""How many bundled features have a column of their own at one time, while a block is made."""
_LEAST_SPARSE_FEATURES = 8
_SAMPLE_ROWS = 1024
_SLAB_BYTES = 32 << 20
_LEAST_MAPPED_BYTES = 1 << 16
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)

Kept = Any
"""An array wherever a `Storage` has put it."""


class Codes(NamedTuple):
    """A dense feature is a column of codes. A sparse one has an entry for each row that leaves its default code."""

    columns: Kept
    dense: Kept
    entry_rows: Kept
    entry_codes: Kept
    """The entries by feature and then by row, to split by."""
    row_starts: Kept
    row_cells: Kept
    """The entries by row, as cells of a histogram, to sum. Both are empty if no feature is sparse."""


class Block(NamedTuple):
    codes: Codes
    labels: Kept
    weights: Kept | None
    positions: Kept | None
    """Each row's number in its set, by which it is sampled."""
    queries: Kept | None
    margins: Kept
    """Outputs by rows."""
    gradients: Kept | None
    """float32, outputs by rows by the gradient and the hessian. An evaluation set has none."""
    order: Kept
    """The rows, in an order in which each node of the growing tree is a range."""
    ranges: Kept
    """int32, nodes by the start and the stop."""

    @property
    def rows(self) -> int:
        return int(self.labels.shape[0])


class View(NamedTuple):
    """What a wave needs of a block, on the device."""

    codes: Codes
    gradients: Array
    """Those of one output."""
    order: Array
    ranges: Array


class Share(NamedTuple):
    """One thread's work in a wave."""

    parts: range
    """The blocks are dealt out to as many parts as there are threads."""
    copy: int
    """Of the histograms."""
    features: range


def _columns(batches: Sequence[Batch], names: Sequence[str]) -> Iterator[list[NDArray[Any]]]:
    """For each feature, its codes in each of the host batches."""
    for first in range(0, len(names), WIDENED_FEATURES):
        some = names[first : first + WIDENED_FEATURES]
        parts = [batch.columns(some) for batch in batches]
        yield from ([part[name].values for part in parts] for name in some)


def default_codes(batches: Sequence[Batch], names: Sequence[str]) -> NDArray[np.int64]:
    """Guess which code each sparse feature has in most rows. A wrong guess costs only time and memory."""
    defaults = np.full(len(names), NO_DEFAULT)
    for feature, parts in enumerate(_columns(batches, names)):
        if parts[0].itemsize == 1:
            step = max(sum(map(len, parts)) // _SAMPLE_ROWS, 1)
            counts = np.bincount(np.concatenate([part[::step] for part in parts]))
            if counts.max() >= (1 - 2 * SPARSE_SHARE) * counts.sum():
                defaults[feature] = counts.argmax()
    # Each row costs a sparse block as much as several dense features do.
    return defaults if np.count_nonzero(defaults != NO_DEFAULT) >= _LEAST_SPARSE_FEATURES else defaults * 0 - 1


def row_digests(batches: Sequence[Batch], names: Sequence[str]) -> NDArray[np.uint64]:
    """A number for each row that depends on its codes alone."""
    digests = np.zeros(sum(batch.rows for batch in batches), np.uint64)
    for parts in _columns(batches, names):
        digests *= np.uint64(0x9E3779B97F4A7C15)
        digests += np.concatenate(parts)
    return digests


def packed(
    batches: Sequence[Batch],
    names: Sequence[str],
    features: Features,
    defaults: NDArray[np.int64],
    row_type: Any,
    order: NDArray[np.intp] | None = None,
) -> Codes:
    """The codes of host batches, end to end and then in `order`."""
    rows, columns = sum(batch.rows for batch in batches), np.empty((len(names), 3), np.int64)
    dense: dict[int, NDArray[Any]] = {}
    entry_rows, entry_codes, entries = [np.empty(0, row_type)], [np.empty(0, np.uint8)], 0
    for feature, parts in enumerate(_columns(batches, names)):
        codes = np.concatenate(parts) if len(parts) > 1 else parts[0]
        codes = codes if order is None else codes[order]
        default = int(defaults[feature])
        if default != NO_DEFAULT and np.count_nonzero(others := codes != default) < SPARSE_SHARE * rows:
            entry_rows.append(np.flatnonzero(others).astype(row_type))
            entry_codes.append(codes[entry_rows[-1]])
            columns[feature] = 0, entries, entries + len(entry_rows[-1])
            entries += len(entry_rows[-1])
        else:
            # A view would keep all the features that were widened with it.
            dense[feature] = codes.copy() if default != NO_DEFAULT else codes
    buffer = _laid_out(dense, rows, columns)
    by_feature = np.concatenate(entry_rows), np.concatenate(entry_codes)
    return Codes(columns, buffer, *by_feature, *_by_row(columns, *by_feature, features, rows))


def _laid_out(dense: dict[int, NDArray[Any]], rows: int, columns: NDArray[np.int64]) -> NDArray[np.uint8]:
    """The codes of the dense features in one buffer. It fills in their `columns`."""
    narrow = [feature for feature, codes in dense.items() if codes.itemsize == 1]
    tiles = [narrow[first : first + TILE_FEATURES] for first in range(0, len(narrow), TILE_FEATURES)]
    if tiles and len(tiles[-1]) < LEAST_TILE_LANES:
        tiles[-1:] = [[feature] for feature in tiles[-1]]
    size = 0
    for tile in [*tiles, *([feature] for feature, codes in dense.items() if codes.itemsize > 1)]:
        width = dense[tile[0]].itemsize
        stride = TILE_FEATURES if len(tile) > 1 else width
        columns[tile] = [(width, size + lane, stride) for lane in range(len(tile))]
        size += align_up(rows * stride, LINE_BYTES)
    # The kernels read four bytes for a code of any width.
    buffer = np.zeros(size + LINE_BYTES, np.uint8)
    for feature, codes in dense.items():
        np.ndarray(rows, codes.dtype, buffer, columns[feature, START], (columns[feature, STRIDE],))[:] = codes
    return buffer


def _by_row(
    columns: NDArray[np.int64], entry_rows: NDArray[Any], entry_codes: NDArray[Any], features: Features, rows: int
) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    if not len(entry_rows):
        return np.empty(0, np.uint32), np.empty(0, np.uint32)
    counts = np.where(columns[:, WIDTH] == 0, columns[:, STOP] - columns[:, START], 0)
    cells = np.repeat(features.first_cells[:-1].astype(np.uint32), counts) + entry_codes
    starts = np.append(0, np.cumsum(np.bincount(entry_rows, minlength=rows)))
    return starts.astype(np.uint32), cells[np.argsort(entry_rows, kind="stable")]


class Spilled:
    """An array in the file."""

    __slots__ = ("dtype", "offset", "shape")

    def __init__(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.offset, self.shape, self.dtype = offset, shape, dtype

    @property
    def nbytes(self) -> int:
        size = self.dtype.itemsize
        for length in self.shape:
            size *= length
        return size

    def __getitem__(self, index: int) -> "Spilled":
        return Spilled(self.offset + index * self.nbytes // self.shape[0], self.shape[1:], self.dtype)


class Storage:
    """Threads can share one, but not an array that one of them changes.

    The file has no name, so no other user can open it, and the system clears it however the process ends.
    """

    def __init__(self, backend: Backend, card_bytes: int, host_bytes: int, folder: str | None) -> None:
        self._backend, self._folder = backend, folder
        self._card_bytes, self._host_bytes = card_bytes, host_bytes
        self._slab: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        self.spilled_bytes = 0

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def keep(self, array: NDArray[Any]) -> Kept:
        """A copy of a host array."""
        size = align_up(array.nbytes, LINE_BYTES)
        with self._lock:
            place = self._reserve(size)
        if place is None:
            return self._backend.upload(array)
        if isinstance(place, int):
            self._write(spilled := Spilled(place, array.shape, array.dtype), array)
            return spilled
        kept = place[: array.nbytes].view(array.dtype).reshape(array.shape)
        kept[...] = array
        return kept

    def _reserve(self, size: int) -> NDArray[np.uint8] | int | None:
        """Bytes of the host's memory, an offset in the file, or None for the card."""
        if self._backend.device != "cpu" and size <= self._card_bytes:
            self._card_bytes -= size
            return None
        if len(self._slab) < size <= self._host_bytes:
            # Large slabs get the system's huge pages, and lie apart from the batches that come and go.
            slab_bytes = min(max(size, _SLAB_BYTES), self._host_bytes)
            self._host_bytes -= slab_bytes - len(self._slab)
            self._slab = aligned((slab_bytes,), np.uint8, np.zeros)
        if size <= len(self._slab):
            place, self._slab = self._slab[:size], self._slab[size:]
            return place
        if self._file is None:
            with self._explaining_faults():
                self._file = tempfile.TemporaryFile(prefix="coltile-", dir=self._folder)  # noqa: SIM115
        self.spilled_bytes += size
        return self.spilled_bytes - size

    def is_on_device(self, kept: Kept) -> bool:
        return not isinstance(kept, Spilled) and isinstance(kept, np.ndarray) == (self._backend.device == "cpu")

    def on_host(self, kept: Kept) -> NDArray[Any]:
        """To read. One in the file takes memory only for as long as the result lives."""
        if not isinstance(kept, Spilled):
            return kept if isinstance(kept, np.ndarray) else self._backend.download(kept)
        if kept.nbytes < _LEAST_MAPPED_BYTES:
            return self._copy(kept)
        assert self._file is not None
        skipped = kept.offset % mmap.ALLOCATIONGRANULARITY
        with self._explaining_faults():
            length, start = skipped + kept.nbytes, kept.offset - skipped
            pages = mmap.mmap(self._file.fileno(), length, _MAP_FLAGS, mmap.PROT_READ, offset=start)
        return np.frombuffer(pages, kept.dtype, offset=skipped).reshape(kept.shape)

    def read(self, kept: Kept) -> Array:
        """On the device, to read."""
        if isinstance(kept, Spilled):
            kept = self.on_host(kept)
        return self._backend.upload(kept) if isinstance(kept, np.ndarray) else kept

    def copy(self, kept: Kept) -> Array:
        """On the device, to write to without a lasting effect."""
        return self.read(self._copy(kept) if isinstance(kept, Spilled) else kept.copy())

    @contextmanager
    def changing(self, kept: Kept) -> Iterator[Array]:
        """On the device, to write to."""
        # Writing through a map would end the process if the disk were full.
        host = self._copy(kept) if isinstance(kept, Spilled) else kept
        yield (array := self.read(host))
        if isinstance(kept, Spilled):
            self._write(kept, self._backend.download(array))
        elif array is not kept:
            kept[...] = self._backend.download(array)

    def _copy(self, spilled: Spilled) -> NDArray[Any]:
        assert self._file is not None
        array = np.empty(spilled.shape, spilled.dtype)
        with self._explaining_faults():
            if os.preadv(self._file.fileno(), [array.data], spilled.offset) < array.nbytes:
                raise OSError(0, "the file has been cut short")
        return array

    def _write(self, spilled: Spilled, array: NDArray[Any]) -> None:
        assert self._file is not None
        left = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with self._explaining_faults():
            while len(left):
                left = left[os.pwrite(self._file.fileno(), left.data, spilled.offset + array.nbytes - len(left)) :]

    @contextmanager
    def _explaining_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"cannot keep the rows that exceed the memory, {self.spilled_bytes:,} bytes so far, in "
                f"{self._folder or tempfile.gettempdir()} ({error.strerror}): make room there, name another folder "
                "as Dask's temporary-directory, or raise memory"
            ) from error


class Threads:
    """They share the blocks of a pass, which can be far shorter than a task of Dask's.

    The caller is thread 0, and the others wait between passes. One caller at a time.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._orders = [SimpleQueue[Any]() for _ in range(count - 1)]
        for number, orders in enumerate(self._orders, 1):
            threading.Thread(target=_serve, args=(number, orders), name="coltile-train", daemon=True).start()

    def close(self) -> None:
        for orders in self._orders:
            orders.put(None)

    def map(self, function: Callable[[int, Any], Any], items: Sequence[Any]) -> list[Any]:
        """The function also gets the number of its thread. None is at work once this returns or raises."""
        results: list[Any] = [None] * len(items)
        waiting, done = list(reversed(range(len(items)))), SimpleQueue[BaseException | None]()

        def work(thread: int) -> None:
            try:
                for place in _popped(waiting):
                    results[place] = function(thread, items[place])
            finally:
                waiting.clear()

        helpers = self._orders[: max(len(items) - 1, 0)]
        for orders in helpers:
            orders.put((work, done))
        try:
            work(0)
        finally:
            errors = [done.get() for _ in helpers]
        for error in filter(None, errors):
            raise error
        return results


def _popped(items: list[int]) -> Iterator[int]:
    try:
        while True:
            yield items.pop()
    except IndexError:
        return


def _serve(number: int, orders: "SimpleQueue[Any]") -> None:
    while (order := orders.get()) is not None:
        work, done = order
        try:
            work(number)
        except BaseException as error:
            done.put(error)
        else:
            done.put(None)
        del order, work
