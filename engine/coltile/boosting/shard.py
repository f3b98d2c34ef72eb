"""The rows that one process trains on, and the passes over them. The results of shards add up, by `merged`."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.boosting import blocks, cpu, cuda
from coltile.boosting.blocks import Block, Codes, Share, Storage, Threads, View
from coltile.boosting.objectives import Objective, Rows
from coltile.boosting.quantiles import Buckets, Windows, count_residuals
from coltile.boosting.sizing import Sizes
from coltile.boosting.tree import NO_ROUTES, OUT_OF_BAG, ROOT, Features, Routes, Wave, most_nodes
from coltile.columns.batch import Batch
from coltile.columns.hashing import chosen, mix, mix_on, salt
from coltile.devices import Backend
from coltile.devices.cuda import CudaBackend
from coltile.models.arithmetic import Exact, Floats, exact_sum
from coltile.models.metrics import Metric, Scored

TRAINING = 0
"""The number of the set that is trained on."""

LABEL, WEIGHT, POSITION, STARTS_QUERY, MARGIN = "\0label", "\0weight", "\0position", "\0query", "\0margin"
"""The columns that a batch has beside the codes. Each output's margin has its number after the name."""
OFFSET = "\0offset"
"""The first offset. Its place in the margin is for the caller to fill."""


@dataclass(frozen=True)
class Setup:
    """What all processes of a training know."""

    objective: Objective
    metrics: Sequence[Metric]
    names: Sequence[str]
    features: Features
    sets: int
    weighted: bool
    classes: int
    """0 if the label is no class."""


class Leaves(NamedTuple):
    """A finished tree, as the rows need it."""

    output: int
    nodes: NDArray[np.int64]
    values: Floats
    unrouted: Routes
    """What the rows that the tree was grown on have yet to go through."""
    routes: Routes


class _Part(NamedTuple):
    """Some of the blocks, for one tree."""

    resident: Any
    """Those that lie on the device, as the kernels have prepared them."""
    streamed: Sequence[Block]


def merged(first: Any, second: Any) -> Any:
    """The sum of two results. None is that of no rows, and lists are added item by item."""
    if first is None or second is None:
        return second if first is None else first
    return list(map(merged, first, second)) if isinstance(first, list) else first + second


class Shard:
    """Threads may `add` at once. Its other methods are called one at a time."""

    def __init__(self, setup: Setup, sizes: Sizes, backend: Backend, card_bytes: int, folder: str | None) -> None:
        self.setup, self.sizes, self.backend = setup, sizes, backend
        self._params = setup.objective.params
        card_bytes = min(max(card_bytes - sizes.working_bytes, 0), sizes.kept_bytes)
        self._storage = Storage(backend, card_bytes, sizes.kept_bytes - card_bytes, folder)
        self._kernels: cpu.Kernels | cuda.Kernels
        if isinstance(backend, CudaBackend):
            self._kernels = cuda.Kernels(backend, setup.features)
        else:
            self._kernels = cpu.Kernels(
                setup.features, sizes.block_rows, sizes.threads, sizes.copies, sizes.wave_nodes
            )
        self._sets: list[list[Block]] = [[] for _ in range(setup.sets)]
        self._waiting: list[list[Batch]] = []
        self._defaults: Any = None
        self._lock = threading.Lock()
        self._readers = threading.Semaphore(sizes.readers)
        self._sealed_sets = 0
        self._has_sparse_features = False
        self._bag_salt = 0
        self._parts: list[_Part] = []
        self._shares = [
            Share(range(copy, sizes.threads, sizes.copies), copy, run)
            for copy in range(sizes.copies)
            for run in setup.features.runs(sizes.threads // sizes.copies)
        ]
        self.threads = Threads(sizes.threads)

    def close(self) -> None:
        self.threads.close()
        self._sets, self._parts = [], []
        self._storage.close()

    def add(self, number: int, batches: Iterable[Batch]) -> None:
        """Host batches of a set, with whole queries in all. Sets come in order, and each ends with `seal`."""
        # Dask repeats the tasks of a worker that it has lost, also once that has ended the training.
        if number < self._sealed_sets:
            return
        with self._readers:
            with self._lock:
                waiting = self._waiting.pop() if self._waiting else []
            for batch in batches:
                waiting.append(batch)
                while sum(each.rows for each in waiting) > self.sizes.block_rows:
                    waiting = self._cut_block(number, waiting)
            with self._lock:
                self._waiting.append(waiting)

    def seal(self, number: int) -> int:
        """Make blocks of the rows that are still waiting, and count those of the set."""
        batches, self._waiting = [batch for waiting in self._waiting for batch in waiting], []
        self.add(number, batches)
        if rest := [batch for batch in self._waiting.pop() if batch.rows]:
            self._add_block(number, rest)
        self._sealed_sets = number + 1
        return sum(block.rows for block in self._sets[number])

    def _cut_block(self, number: int, batches: list[Batch]) -> list[Batch]:
        """Returns the rows that are left."""
        rows = self.sizes.block_rows
        if (starts := _joined(batches, STARTS_QUERY)) is not None:
            rows = int(np.flatnonzero(starts[: rows + 1])[-1])
        taken = []
        while rows:
            first = batches.pop(0)
            taken.append(first.slice(0, rows))
            batches[:0] = [first.slice(rows, first.rows)] * (first.rows > rows)
            rows -= taken[-1].rows
        self._add_block(number, taken)
        return batches

    def _add_block(self, number: int, batches: Sequence[Batch]) -> None:
        setup, rows, trains = self.setup, sum(batch.rows for batch in batches), number == TRAINING
        with self._lock:
            if self._defaults is None:
                self._defaults = blocks.default_codes(batches, setup.names)
                self._has_sparse_features = self._defaults.max() != blocks.NO_DEFAULT
        labels, weights, starts = (_joined(batches, name) for name in (LABEL, WEIGHT, STARTS_QUERY))
        margins = np.zeros((setup.objective.outputs, rows))
        for output in range(len(margins) * (f"{MARGIN} 0" in batches[0].entries)):
            margins[output] = _joined(batches, f"{MARGIN} {output}")
        queries, order = None, None
        if starts is not None:
            queries = np.append(np.flatnonzero(starts), rows)
            order = self._query_order(batches, starts, [labels, weights, _joined(batches, OFFSET)])
            labels, weights = labels[order], None if weights is None else weights[order]
            margins = np.ascontiguousarray(margins[:, order])
        row_type = self._kernels.row_type
        codes = blocks.packed(batches, setup.names, setup.features, self._defaults, row_type, order)
        ranges = np.zeros((most_nodes(self._params.num_leaves) + 2, 2), np.int32)
        ranges[ROOT if trains else OUT_OF_BAG] = 0, rows
        gradients = np.zeros((len(margins), rows, 2), np.float32) if trains else None
        state = margins, gradients, np.arange(rows, dtype=row_type), ranges
        with self.backend.activate():
            arrays = labels, weights, _joined(batches, POSITION), queries, *state
            kept = [None if array is None else self._storage.keep(array) for array in (*codes, *arrays)]
        self._sets[number].append(Block(Codes(*kept[: len(codes)]), *kept[len(codes) :]))

    def _query_order(self, batches: Sequence[Batch], starts: Any, others: Sequence[Any]) -> NDArray[np.intp]:
        """Each query's rows by a hash of their contents, since rows with equal margins rank in their order."""
        digests = blocks.row_digests(batches, self.setup.names)
        for values in others:
            digests = (
                digests if values is None else mix(digests, 0) ^ (values.astype(np.float64) + 0).view(np.uint64)
            )
        return np.lexsort((mix(digests, 0), np.cumsum(starts)))

    def _total(self, number: int, of_block: Callable[[int, Block], Any]) -> Any:
        """A pass over a set. The function gets the number of its thread."""
        totals: list[Any] = [None] * self.threads.count

        def add(thread: int, block: Block) -> None:
            totals[thread] = merged(totals[thread], of_block(thread, block))

        self.threads.map(add, self._sets[number])
        return reduce(merged, totals)

    def _host(self, kept: Any) -> Any:
        return None if kept is None else self._storage.on_host(kept)

    def _read(self, kept: Any) -> Any:
        return None if kept is None else self._storage.read(kept)

    def ask(self, name: str, *arguments: Any) -> Any:
        """Run one of the passes below."""
        with self.backend.activate():
            return getattr(self, name)(*arguments)

    def label_totals(self, number: int) -> list[Any] | None:
        """The weight, the weighted label, and for each class its rows and their weight."""

        def of_block(_: int, block: Block) -> list[Any]:
            labels, weights = self._host(block.labels).astype(np.float64), self._host(block.weights)
            counts = np.bincount(labels.astype(np.intp), minlength=self.setup.classes) if self.setup.classes else ()
            by_class: list[Exact] = [
                int(count) if weights is None or not count else exact_sum(weights[labels == each])
                for each, count in enumerate(counts)
            ]
            if weights is None:
                return [block.rows, exact_sum(labels), np.array(counts), by_class]
            return [exact_sum(weights), exact_sum(labels * weights), np.array(counts), by_class]

        totals: list[Any] | None = self._total(number, of_block)
        return totals

    def raise_margins(self, start: Floats) -> None:
        def of_block(_: int, block: Block) -> None:
            with self._storage.changing(block.margins) as margins:
                margins += self.backend.upload(start[:, None])

        for number in range(len(self._sets)):
            self._total(number, of_block)

    def compute_gradients(self, round_number: int, class_weights: Floats | None) -> NDArray[np.int64]:
        """Returns how many gradients and hessians of each output have each exponent."""
        params, backend, objective = self._params, self.backend, self.setup.objective
        seed = params.seed if params.bagging_seed is None else params.bagging_seed
        self._bag_salt = salt(seed, "bag", round_number // max(params.bagging_freq, 1))
        exponents = backend.xp.zeros((self.threads.count, objective.outputs, 2, cpu.EXPONENTS), np.int64)

        def of_block(thread: int, block: Block) -> None:
            rows = Rows(backend, *map(self._read, (block.margins, block.labels, block.queries)))
            weights = None if block.weights is None else self._read(block.weights).astype(np.float64)
            if class_weights is not None:
                factors = backend.upload(class_weights)[rows.labels.astype(np.int32)]
                weights = factors if weights is None else weights * factors
            with self._storage.changing(block.gradients) as stored, np.errstate(over="ignore", invalid="ignore"):
                for output, pair in enumerate(objective.gradients(rows)):
                    self._kernels.store_gradients(*pair, weights, stored[output], exponents[thread, output])

        self._total(TRAINING, of_block)
        return np.asarray(backend.download(exponents).sum(axis=0))

    def sum_wave(self, wave: Wave) -> NDArray[np.int64] | None:
        """The histograms of a wave's nodes, which last until the next wave. One without routes begins a tree."""
        if not self._sets[TRAINING]:
            return None
        if not len(wave.routes.table):
            self._parts = self.threads.map(partial(self._begin_tree, wave.output), range(self.threads.count))
        elif self.sizes.copies < len(self._shares):
            # Several threads sum each block, so it is split first.
            self.route(wave.routes)
            wave = wave._replace(routes=NO_ROUTES)

        def of_share(thread: int, share: Share) -> None:
            self._kernels.clear(wave, share)
            self._advance(wave, thread, share)

        self.threads.map(of_share, self._shares)
        histograms = self._kernels.histograms(wave)
        if self._has_sparse_features:
            cpu.fill_defaults(histograms, self.setup.features.first_cells, self._defaults)
        return histograms

    def route(self, routes: Routes) -> None:
        """Split leaves without summing any."""
        parts = [Share(range(part, part + 1), 0, range(0)) for part in range(len(self._parts))]
        self.threads.map(partial(self._advance, Wave.splitting(routes)), parts)

    def _begin_tree(self, output: int, thread: int, part: int) -> _Part:
        storage, views, streamed = self._storage, list[View](), list[Block]()
        for block in self._sets[TRAINING][part :: self.threads.count]:
            assert block.gradients is not None
            with storage.changing(block.order) as order, storage.changing(block.ranges) as ranges:
                self._fill_bag(block, order, ranges)
            if all(map(storage.is_on_device, (*block.codes, block.gradients, block.order, block.ranges))):
                views.append(View(block.codes, block.gradients[output], order, ranges))
            else:
                streamed.append(block)
        return _Part(self._kernels.prepared(views), streamed)

    def _advance(self, wave: Wave, thread: int, share: Share) -> None:
        storage, kernels = self._storage, self._kernels
        opened = storage.changing if len(wave.routes.table) else lambda kept: nullcontext(storage.read(kept))
        for part in map(self._parts.__getitem__, share.parts):
            kernels.advance(thread, part.resident, self._defaults, wave, share)
            for block in part.streamed:
                assert block.gradients is not None
                with opened(block.order) as order, opened(block.ranges) as ranges:
                    view = View(self._codes(block), storage.read(block.gradients[wave.output]), order, ranges)
                    kernels.advance(thread, kernels.prepared([view]), self._defaults, wave, share)
                del view

    def _codes(self, block: Block) -> Codes:
        return Codes(*map(self._storage.read, block.codes))

    def _fill_bag(self, block: Block, order: Any, ranges: Any) -> None:
        """Put the rows that the next tree is grown on into its root, and the others behind them."""
        backend, inside = self.backend, block.rows
        if not self._params.samples_rows:
            order[:] = backend.xp.arange(block.rows, dtype=order.dtype)
        else:
            hashes = mix_on(backend, self._read(block.positions), self._bag_salt)
            negative, positive = self._params.bag_fractions
            in_bag = chosen(hashes, positive)
            if negative != positive:
                in_bag = backend.xp.where(self._read(block.labels) > 0, in_bag, chosen(hashes, negative))
            inside = len(rows := backend.select(in_bag))
            order[:inside], order[inside:] = rows, backend.select(~in_bag)
        ranges[: OUT_OF_BAG + 1] = backend.upload(np.array([(0, inside), (inside, block.rows)], np.int32))

    def count_residuals(self, windows: Windows) -> Buckets | None:
        def of_block(_: int, block: Block) -> Buckets:
            arrays = block.labels, block.margins[0], block.weights, block.order, block.ranges
            return count_residuals(windows, *map(self._host, arrays))

        buckets: Buckets | None = self._total(TRAINING, of_block)
        return buckets

    def add_leaves(self, leaves: Leaves) -> NDArray[np.int64] | None:
        """Add a tree to the margins of all sets. Returns how many rows of its bag each leaf has."""

        def follow(thread: int, block: Block, routes: Routes, order: Any, ranges: Any, margins: Any) -> None:
            if len(routes.table):
                prepared = self._kernels.prepared([View(self._codes(block), margins, order, ranges)])
                self._kernels.advance(thread, prepared, self._defaults, Wave.splitting(routes), self._shares[0])
            self._kernels.add_leaves(leaves.nodes, leaves.values, order, ranges, margins)

        def of_block(thread: int, block: Block) -> Any:
            storage, counts = self._storage, None
            # The order is of no further use, so what changes in a copy of it is not written back.
            order, ranges = storage.copy(block.order), storage.copy(block.ranges)
            with storage.changing(block.margins[leaves.output]) as margins:
                if block.gradients is not None:
                    follow(thread, block, leaves.unrouted, order, ranges, margins)
                    counts = (ranges[:, 1] - ranges[:, 0]).astype(np.int64)
                if block.gradients is None or self._params.samples_rows:
                    ranges[ROOT] = ranges[OUT_OF_BAG]
                    follow(thread, block, leaves.routes, order, ranges, margins)
            return counts

        counts, *_ = [self._total(number, of_block) for number in range(len(self._sets))]
        return None if counts is None else np.asarray(self.backend.download(counts)[leaves.nodes])

    def measure(self, number: int, weight_unit: float) -> list[Any] | None:
        """Each metric's summary of a set."""

        def of_block(_: int, block: Block) -> list[Any]:
            margins, labels, weights, queries = map(
                self._host, (block.margins, block.labels, block.weights, block.queries)
            )
            if weights is not None:
                weights = np.rint(weights.astype(np.float64) / weight_unit) * weight_unit
            rows = Scored(margins, self.setup.objective.predictions(margins), labels, weights, queries)
            return [metric.summary(rows) for metric in self.setup.metrics]

        summaries: list[Any] | None = self._total(number, of_block)
        return summaries


def _joined(batches: Sequence[Batch], name: str) -> Any:
    """One column of all the batches, or None if they lack it."""
    return np.concatenate([batch.column(name).values for batch in batches]) if name in batches[0].entries else None
