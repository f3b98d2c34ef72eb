"""The kernel protocol on a GPU: pointer tables, grid sizes and shared memory for each launch."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.binning.search.cuda import Search, search_tree
from coltile.columns.layout.panels import band_quads, panel_bytes, panel_rows
from coltile.devices.backend import Array, BinJob, Function, Reduction, Trees
from coltile.devices.cuda import catalog
from coltile.devices.cuda.faults import Faults
from coltile.devices.cuda.parcels import Parcel, loads
from coltile.devices.cuda.runtime import Delivery, Kernel, Runtime
from coltile.types.layouts import GROUP_COLUMNS, Layout
from tileplan import ceil_div

# Both are well under the 48 KiB limit, so that several blocks fit on a multiprocessor.
_TREE_SHARED_BYTES = 16 * 2**10
_HISTOGRAM_SHARED_BYTES = 32 * 2**10
_HISTOGRAM_COPIES = 8


def signed(word: int) -> int:
    """An unsigned 64-bit number as the argument of a launch."""
    return word - (word >> 63 << 64)


class CudaBackend:
    """Launches return before the work is done; `download` waits for it."""

    def __init__(self, runtime: Runtime) -> None:
        self.device = f"cuda:{runtime.index}"
        self.xp = runtime.xp
        self._runtime = runtime
        self._faults = Faults(runtime)

    def activate(self) -> AbstractContextManager[object]:
        return self._faults.watching(self._runtime.activate())

    def task(self) -> AbstractContextManager[object]:
        return self._faults.watching(self._runtime.task())

    def trim(self, task_bytes: int) -> None:
        self._runtime.trim(task_bytes)

    def upload(self, array: NDArray[Any]) -> Array:
        return self._runtime.upload(array)

    def download(self, array: Array) -> NDArray[Any]:
        return self._faults.download(array)

    def send(self, parcel: Parcel) -> Array:
        """A parcel's bytes on the device."""
        return self._runtime.send(parcel)

    def send_aside(self, parcel: Parcel) -> Delivery:
        """`send` from any thread, on a stream whose copies overlap with the kernels of tasks."""
        return self._runtime.send_aside(parcel)

    def stage_within(self, ring_bytes: int) -> None:
        """Set how much pinned memory this thread's uploads go through."""
        self._runtime.stage_within(ring_bytes)

    def fault_flag(self, error: Exception) -> Array:
        """A byte that a kernel sets to have `error` raised, at the next download or at the end of `activate`."""
        return self._faults.flag(error)

    def upload_all(self, arrays: Sequence[NDArray[Any]]) -> list[Array]:
        parcels = map(Parcel.of, loads(arrays))
        return [array for parcel in parcels for array in parcel.arrays(self.send(parcel))]

    def download_all(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        return [host for load in loads(arrays) for host in self._download_together(load)]

    def _download_together(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        if len(arrays) == 1:
            return [self.download(arrays[0])]
        parcel = Parcel()
        starts = [parcel.reserve(len(array), array.dtype) for array in arrays]
        data = self.xp.empty(parcel.size, np.uint8)
        self._copy(arrays, [self.address(data) + start for start in starts])
        return parcel.arrays(self.download(data))

    def concatenate(self, runs: Sequence[Sequence[Array]]) -> list[Array]:
        outs = [self.xp.empty(sum(map(len, run)), run[0].dtype) for run in runs]
        targets = [
            address
            for run, out in zip(runs, outs, strict=True)
            for address in accumulate((array.nbytes for array in run[:-1]), initial=self.address(out))
        ]
        self._copy([array for run in runs for array in run], targets)
        return outs

    def _copy(self, sources: Sequence[Array], targets: Sequence[int]) -> None:
        pairs = zip(sources, targets, strict=True)
        if records := [(self.address(source), target, source.nbytes) for source, target in pairs if len(source)]:
            chunks = ceil_div(max(size for _, _, size in records), catalog.COPY_CHUNK_BYTES)
            self.launch(catalog.COPY, len(records) * chunks, 0, self.table(records), len(records), chunks)

    def synchronize(self) -> None:
        self._faults.check()
        self._runtime.synchronize()

    def memory_bytes(self) -> int:
        """The card's total memory."""
        return self._runtime.memory_bytes()

    def prepare_search(self, edges: NDArray[Any]) -> Search:
        return Search(search_tree(edges), levels=len(edges).bit_length(), num_edges=len(edges))

    def bin(self, jobs: Sequence[BinJob]) -> None:
        if not jobs or not len(jobs[0].values):
            return
        by_type: defaultdict[tuple[str, int], list[BinJob]] = defaultdict(list)
        for job in jobs:
            by_type[job.values.dtype.kind, job.values.itemsize].append(job)
        # Trees are small beside a batch, so they travel with its tables.
        parcel = Parcel()
        starts = [
            parcel.put(np.array([self._bin_record(job, parcel.put(job.search.tree)) for job in alike], np.uint64))
            for alike in by_type.values()
        ]
        data, rows = self.send(parcel), len(jobs[0].values)
        for (value_type, alike), start in zip(by_type.items(), starts, strict=True):
            shared_bytes = min(max(job.search.nbytes for job in alike), _TREE_SHARED_BYTES)
            shared_levels = (shared_bytes // alike[0].search.tree.itemsize).bit_length() - 1
            work = len(alike) * ceil_div(rows, catalog.BIN_CHUNK_ROWS)
            args = (data[start:], len(alike), data, rows, shared_levels)
            self.launch(catalog.BIN[value_type], work, shared_bytes, *args)

    def _bin_record(self, job: BinJob, tree_at: int) -> tuple[int, ...]:
        inputs = self.address(job.values), 0 if job.valid is None else self.address(job.valid), tree_at
        search = job.search.levels, job.search.num_edges, job.zero_as_missing
        return (*inputs, self.address(job.out), job.out.itemsize, *search)

    def mix(self, keys: Array, salt: int) -> Array:
        """`ops.hashing.mix` in one launch."""
        hashes = self.xp.empty(len(keys), np.uint64)
        if len(keys):
            work = ceil_div(len(keys), self._runtime.block_threads)
            self.launch(catalog.MIX, work, 0, keys, len(keys), signed(salt), hashes)
        return hashes

    def select(self, mask: Array) -> Array:
        if not len(mask):
            return self.xp.empty(0, np.int64)
        counts = self.xp.empty(ceil_div(len(mask), catalog.SELECT_CHUNK_ROWS), np.int64)
        self.launch(catalog.COUNT_ROWS, len(counts), catalog.SUMS_BYTES, mask, len(mask), counts)
        rows = self.xp.empty(int(self.download(counts).sum()), np.int64)
        if len(rows):
            self.launch(catalog.LIST_ROWS, len(counts), catalog.SUMS_BYTES, mask, len(mask), counts, rows)
        return rows

    def gather(self, sources: Sequence[Array], rows: Array, outs: Sequence[Array]) -> None:
        if not sources or not len(rows):
            return
        address = self.address
        records = [
            (address(source), address(out), source.itemsize) for source, out in zip(sources, outs, strict=True)
        ]
        chunks = ceil_div(len(rows), self._runtime.block_threads * catalog.RUN_ROWS)
        work = chunks * ceil_div(len(sources), catalog.GATHER_COLUMNS)
        self.launch(catalog.GATHER, work, 0, self.table(records), len(sources), rows, len(rows))

    def pack(self, columns: Sequence[Array], layout: Layout, out: Array) -> None:
        if layout.size:
            pointers = self.table([self.address(column) for column in columns])
            self._lay_out((pointers, catalog.POINTERS, 0, 0), layout, out)

    def relayout(self, data: Array, source: Layout, target: Layout, out: Array) -> None:
        if target.size:
            self._lay_out(self._matrix_args(data, source), target, out)

    def _lay_out(self, source_args: Sequence[Array | int], target: Layout, out: Array) -> None:
        size = out.itemsize
        work = ceil_div(target.rows, panel_rows(size)) * ceil_div(target.columns, GROUP_COLUMNS)
        args = (*source_args, *self._matrix_args(out, target), target.rows, target.columns)
        self.launch(catalog.LAYOUT[size], work, panel_bytes(size), *args)

    def _matrix_args(self, data: Array, layout: Layout) -> tuple[Array, int, int, Array | int]:
        if layout.tiled:
            return data, catalog.TILES, layout.ld, self.upload(band_quads(layout.order))
        return data, catalog.ROWS if layout.order == "row" else catalog.COLUMNS, layout.ld, 0

    def histogram(
        self, columns: Sequence[Array], spans: Sequence[range], weights: Sequence[Array], cells: Array
    ) -> None:
        if not columns or not len(columns[0]):
            return
        address = self.address
        records = [
            (address(column), column.itemsize, span.start, len(span))
            for column, span in zip(columns, spans, strict=True)
        ]
        # The count is the first plane, and has no weight.
        table, planes = self.upload_all(
            [np.array(each, np.uint64) for each in (records, [0, *map(address, weights)])]
        )
        rows = len(columns[0])
        shared_bytes = min(8 * _HISTOGRAM_COPIES * max(map(len, spans)), _HISTOGRAM_SHARED_BYTES)
        work = len(columns) * len(planes) * ceil_div(rows, catalog.HISTOGRAM_CHUNK_ROWS)
        args = (table, len(columns), planes, len(planes), rows, cells, shared_bytes)
        self.launch(catalog.HISTOGRAM, work, shared_bytes, *args)

    def rolling(self, values: Array, window: int, dilation: int, reduction: Reduction, out: Array) -> None:
        rows = len(values)
        if not rows:
            return
        dilation = min(dilation, rows)
        steps = ceil_div(rows, dilation)
        window = min(window, steps)
        threads = self._runtime.block_threads

        # The middle of a long window is itself a window, over pieces. Each level is an eighth of the last,
        # so all of them together take less time than the first, and 2/7 of its space.
        middle_pieces = max(window // catalog.PIECE_STEPS - 1, 0)
        middles: Array | int = 0
        if middle_pieces:
            count = (steps - 1) // catalog.PIECE_STEPS * dilation
            middles = pieces = self.xp.empty(count, np.float64)
            work = ceil_div(count, threads)
            self.launch(catalog.PIECES[reduction], work, 0, values, dilation, pieces, count)
            if middle_pieces > 1:
                middles = self.xp.empty(count, np.float64)
                self.rolling(pieces, middle_pieces, dilation, reduction, middles)
        args = (values, rows, window, dilation, middles, middle_pieces, out)
        self.launch(catalog.WINDOWS[reduction], ceil_div(rows, threads), 0, *args)

    def prepare_trees(self, trees: Trees) -> Trees:
        uploaded = Trees(*map(self.upload, trees))
        # The result is kept and shared, perhaps with threads on other streams.
        self._runtime.synchronize()
        return uploaded

    def add_leaves(self, prepared: Trees, columns: Sequence[Array], totals: Array) -> None:
        if not totals.size:
            return
        nodes, sets, values, roots, outputs = prepared
        table = self.table([(self.address(column), column.itemsize) for column in columns])
        width, rows = values.shape[1], totals.shape[1]
        work = ceil_div(rows, self._runtime.block_threads)
        args = (nodes, sets, values, width, roots, outputs, len(outputs), table, totals, rows)
        self.launch(catalog.FOREST[values.itemsize], work, 0, *args)

    def apply(self, function: Function, values: Array) -> Array:
        with np.errstate(over="ignore", divide="ignore"):
            return getattr(self.xp, function)(values)

    def address(self, array: Array) -> int:
        """Where the first item is, for a table."""
        return self._runtime.address(array)

    def table(self, records: Sequence[int] | Sequence[tuple[int, ...]]) -> Array:
        """An array of structs whose fields are all 64 bits wide."""
        return self.upload(np.array(records, np.uint64))

    def launch(self, kernel: Kernel, work: int, shared_bytes: int, *args: Array | int) -> None:
        """Run `work` blocks' worth on a grid that may be smaller. A 0 is also the null pointer."""
        plain = [int(arg) if isinstance(arg, np.integer) else arg for arg in args]
        self._runtime.launch(kernel, int(min(work, self._runtime.max_blocks)), shared_bytes, plain)
