"""Feed a binned Dataset to PyTorch: shuffled in bounded memory, and shared out over loader workers and ranks."""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

import cloudpickle
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.columns.arrow import decoded
from coltile.columns.batch import Batch
from coltile.dataset import Dataset, query_of
from coltile.devices import Array, backend_for, has_gpu
from coltile.errors import ArgumentError, ColumnTypeError, DeviceError, optional_module
from coltile.expr import bind, col
from coltile.expr.elementwise import nan_as_null
from coltile.jobs.hold import read_here
from coltile.limits import whole_number
from coltile.plan.cost import WORD_BYTES, width
from coltile.plan.plan import Plan
from coltile.plan.schedule import Resources
from coltile.plan.sources import Origin
from coltile.plan.splits import choosing
from coltile.table.column_store import ColumnStore
from coltile.training.inputs import default_features, require_dataset
from coltile.types.dtypes import NUMBERS, TEMPORAL, kind_of
from coltile.types.schema import as_names
from tileplan import ceil_div

if TYPE_CHECKING:
    import torch
else:
    torch = optional_module("torch", "torch")

__all__ = ["TorchDataset"]

# Not the machine's own default: ranks on unlike machines must cut the rows into the same chunks.
_DEFAULT_BYTES = 256 << 20
_CHUNKS_IN_A_BUFFER = 8
_LEAST_CHUNKS = 64
_ROW_COPIES = 4
"""A buffered row is there in pieces, joined, cast and in the matrix."""
_VALUES = "\0values of "
_ROW_INDEXES = 6
"""Its position is there in pieces, joined, in the plan's copy, within a batch, and shuffled from a count."""


class TorchDataset(torch.utils.data.IterableDataset[tuple[torch.Tensor, ...]]):
    """Batches of `(codes, floats, label, weight)`, without the last three unless they are named.

    `codes` is int64, with a column for each of `features`: the binned columns other than the label and weight.
    `floats` is float32, with a column for each of the numbers named, and NaN for a null. A list of
    labels gives a column for each.

    Give it to a `DataLoader` with `batch_size=None`. An epoch has every row once over all ranks, in batches of
    at most `batch_rows` that differ by at most one row, so that each rank takes the same number of steps.

    Making it runs a counting pass where the number of rows is unknown. Iterating reads the source in the
    loader's own processes, never on a cluster. `rank` and `world_size` default to those of `torch.distributed`.

    With `device="cuda"` the same batches are read, shuffled and cut on PyTorch's current GPU, without loader
    workers. With "cpu", columns that were persisted on a GPU are copied to the host now.
    """

    def __init__(
        self,
        ds: Dataset,
        *,
        label: str | Iterable[str] | None = None,
        weight: str | None = None,
        floats: str | Iterable[str] = (),
        batch_rows: int = 1024,
        shuffle: bool = True,
        seed: int = 0,
        buffer_rows: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        device: "str | torch.device" = "cpu",
    ) -> None:
        require_dataset(ds, "the data")
        schema = query_of(ds).schema
        self._labels, self._one_label = () if label is None else as_names(label), isinstance(label, str)
        self._weights, self.floats = () if weight is None else as_names([weight]), as_names(floats)
        if label is not None and not self._labels:
            raise ArgumentError("label must name a column, or be None")
        targets = as_names([*self._labels, *self._weights])
        for name in (*targets, *self.floats):
            _check_numbers(name, bind(col(name), schema).type, takes_times=name not in self.floats)
        unbinned_floats = [name for name in self.floats if name not in schema.bins]
        self.features = default_features(schema, [*targets, *unbinned_floats])
        if not self.features and not self.floats:
            raise ColumnTypeError("the features are the binned columns, and there is none: call bin() first")
        self.num_codes = tuple(schema.bins[name].num_codes for name in self.features)
        """For each feature, the rows that its embedding needs."""

        batch_rows = whole_number("batch_rows", batch_rows, 1)
        self._shuffle, self._seed = shuffle, whole_number("seed", seed) % 2**64
        self._rank, self._world_size = _place(rank, world_size)
        values = {_VALUES + name: col(name) for name in (*self.floats, *targets)}
        self._reader = _Reader(ds.with_columns(**values).select(*self.features, *values), _device(device))
        if buffer_rows is None:
            buffer_rows = self._reader.fitting_rows
        self._buffer_batches = max(whole_number("buffer_rows", buffer_rows, 1) // batch_rows, 1)
        self._rows = self._reader.plan.source.length
        self._chunk_rows = max(min(buffer_rows // _CHUNKS_IN_A_BUFFER, self._rows // _LEAST_CHUNKS), 1)
        self._steps = ceil_div(self._rows, batch_rows * self._world_size)
        if self._rows < self._steps * self._world_size:
            raise ArgumentError(
                f"{self._rows:,} rows cannot give {self._world_size} ranks equally many batches of {batch_rows:,}"
            )
        # In shared memory, so that persistent loader workers see each new epoch.
        self._epoch = torch.zeros((), dtype=torch.int64)
        self._epoch.share_memory_()  # type: ignore[no-untyped-call]

    def __len__(self) -> int:
        """The batches that this rank gets in an epoch."""
        return self._steps

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Call it on every rank, between passes."""
        self._epoch.fill_(whole_number("epoch", epoch, 0))

    def __iter__(self) -> Iterator[tuple[torch.Tensor, ...]]:
        info = torch.utils.data.get_worker_info()
        if info is not None and self._reader.device != "cpu":
            raise ArgumentError(
                'batches on a GPU are made in the training process: use num_workers=0, or device="cpu"'
            )
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        first, stop = (self._rank * self._steps + self._steps * n // workers for n in (worker, worker + 1))
        epoch = int(self._epoch)
        self._reader.check_fresh()
        # Every process puts the chunks in the same order, and takes its own run of the batches that they make.
        starts = np.arange(0, self._rows, self._chunk_rows)
        if self._shuffle:
            np.random.default_rng([self._seed, epoch, 0]).shuffle(starts)
        ends = np.cumsum(np.minimum(self._chunk_rows, self._rows - starts))
        for start in range(first, stop, self._buffer_batches):
            numbers = range(start, min(start + self._buffer_batches, stop) + 1)
            cuts = [number * self._rows // (self._steps * self._world_size) for number in numbers]
            random = np.random.default_rng([self._seed, epoch, 1 + start])
            yield from self._buffer(_source_rows(starts, ends, cuts[0], cuts[-1]), cuts, random)

    def _buffer(
        self, rows: NDArray[np.int64], cuts: list[int], random: np.random.Generator
    ) -> Iterator[tuple[torch.Tensor, ...]]:
        order = random.permutation(len(rows)) if self._shuffle else np.arange(len(rows))
        spans = [slice(start - cuts[0], stop - cuts[0]) for start, stop in pairwise(cuts)]
        cut = self._cut_on_host if self._reader.device == "cpu" else self._cut_on_card
        return cut(rows, order, spans)

    def _cut_on_host(
        self, rows: NDArray[np.int64], order: NDArray[np.int64], spans: list[slice]
    ) -> Iterator[tuple[torch.Tensor, ...]]:
        arrays = self._arrays(self._reader.read(rows))
        for span in spans:
            codes, *others = (array[order[span]] for array in arrays)
            yield tuple(map(torch.from_numpy, (codes.astype(np.int64), *others)))

    def _cut_on_card(
        self, rows: NDArray[np.int64], order: NDArray[np.int64], spans: list[slice]
    ) -> Iterator[tuple[torch.Tensor, ...]]:
        """One gather shuffles the whole buffer, so that no batch waits for the training's queued work."""
        codes, *others = self._shuffled_tensors(rows, order)
        try:
            for span in spans:
                # Copies, since a view would keep the whole buffer alive.
                yield codes[span].long(), *(tensor[span].clone() for tensor in others)
        finally:
            # CuPy is about to reuse the buffer, and knows nothing of PyTorch's stream.
            if codes.is_cuda:
                torch.cuda.current_stream(codes.device).synchronize()

    def _shuffled_tensors(self, rows: NDArray[np.int64], order: NDArray[np.int64]) -> list[torch.Tensor]:
        backend = backend_for(self._reader.device)
        with backend.activate():
            batch = self._reader.read(rows)
            if self._shuffle:
                batch = batch.gather(backend.upload(order))
            arrays = self._arrays(batch)
        return [torch.utils.dlpack.from_dlpack(array) for array in arrays]

    def _arrays(self, batch: Batch) -> list[Array]:
        """What the tensors of a buffer are cut from. The codes are still narrow."""
        xp, store = batch.backend.xp, ColumnStore(batch).select(*self.features)
        codes = store.to_layout("row").data if self.features else xp.empty(0, np.uint8)
        arrays = [codes.reshape(batch.rows, len(self.features))]
        if self.floats:
            arrays.append(xp.stack([_floats(batch, name) for name in self.floats], axis=1))
        if labels := [_target(batch, name) for name in self._labels]:
            arrays.append(labels[0] if self._one_label else xp.stack(labels, axis=1))
        return arrays + [_target(batch, name) for name in self._weights]


def _device(device: "str | torch.device") -> str:
    name = str(device)
    if name in ("cuda", "auto") and torch.cuda.is_available() and has_gpu():
        name = f"cuda:{torch.cuda.current_device()}"
    backend = backend_for(name)
    with backend.activate():
        try:
            torch.utils.dlpack.from_dlpack(backend.xp.zeros(1)).clone()
        except (AssertionError, RuntimeError) as error:
            raise DeviceError(
                f'PyTorch cannot use {backend.device} ({error}): install its CUDA build, or use device="cpu"'
            ) from error
    return backend.device


def _check_numbers(name: str, type: pa.DataType, takes_times: bool) -> None:
    if kind_of(type) not in ("bool", *NUMBERS, *(TEMPORAL if takes_times else ())):
        raise ColumnTypeError(
            f"column {name!r} has type {type}, which no tensor holds: bin it, and for a label replace it by "
            f"col({name!r}).codes().cast('int64') with with_columns()"
        )


def _floats(batch: Batch, name: str) -> Array:
    column = decoded(batch.column(_VALUES + name))
    values = column.values.astype(np.float32)
    return values if column.valid is None else batch.backend.xp.where(column.valid, values, np.float32(np.nan))


def _target(batch: Batch, name: str) -> Array:
    if (column := nan_as_null(decoded(batch.column(_VALUES + name)))).null_count:
        raise ColumnTypeError(f"column {name!r} has nulls or NaN: use filter() or fill_null()")
    return column.values


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
        return (torch.distributed.get_rank(), torch.distributed.get_world_size()) if grouped else (0, 1)
    rank, world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size, 1)
    if rank >= world_size:
        raise ArgumentError(f"rank must be below world_size={world_size}, not {rank}")
    return rank, world_size


def _source_rows(starts: NDArray[np.int64], ends: NDArray[np.int64], low: int, high: int) -> NDArray[np.int64]:
    """The sorted rows at places `low` to `high` of the chunks laid end to end, each ending at its `ends`."""
    pieces = []
    for chunk in range(np.searchsorted(ends, low, "right"), np.searchsorted(ends, high) + 1):
        begins = ends[chunk - 1] if chunk else 0
        pieces.append(starts[chunk] - begins + np.arange(max(low, begins), min(high, ends[chunk])))
    return np.concatenate(sorted(pieces, key=lambda piece: piece[0]))


def _is_on_card(origin: Origin) -> bool:
    return any(isinstance(chunk, Batch) and chunk.device != "cpu" for chunk in origin.chunks)


class _Reader:
    """Reads rows by position in the calling thread, without Dask: a Client does not survive a fork."""

    def __init__(self, ds: Dataset, device: str) -> None:
        # A slice numbers the rows that come out, so that they can be taken by position.
        query = query_of(ds.slice(None, None))
        self.plan: Plan = query.runner().plan
        self.resources = Resources(device, query.settings.memory or _DEFAULT_BYTES, 1, None)
        if self.plan.source.remote:
            raise ArgumentError("loader workers cannot reach rows that Dask holds: save() the dataset first")
        self.device = device
        if device == "cpu" and any(map(_is_on_card, self.plan.source.origins)):
            # CUDA does not survive a fork, and a spawned worker would put its own copy on the card.
            self.plan = replace(self.plan, source=self.plan.narrow(self.plan.schema.names).source.on_host())

    def check_fresh(self) -> None:
        for origin in self.plan.source.origins:
            origin.check_fresh()

    @property
    def fitting_rows(self) -> int:
        row_bytes = _ROW_COPIES * sum(map(width, self.plan.schema.types.values())) + _ROW_INDEXES * WORD_BYTES
        return max(self.resources.budget // row_bytes, 1)

    def read(self, rows: NDArray[np.int64]) -> Batch:
        return read_here(choosing.take(self.plan, rows), self.resources)

    def __getstate__(self) -> bytes:
        # A spawned worker gets this through plain pickle, which cannot carry a lambda given to map_batches.
        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))
