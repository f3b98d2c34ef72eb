"""Read these rows of this plan: the one way in which tasks, trainers and loaders get at data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from coltile.columns.batch import Batch, empty_batch
from coltile.columns.column import Column
from coltile.columns.concat import concat, side_by_side
from coltile.devices import Array, Backend, backend_for
from coltile.devices.cuda import CudaBackend
from coltile.io.parquet.scanner import PageBatch
from coltile.plan.allocator import Allowance
from coltile.plan.plan import Plan, unique_name
from coltile.plan.sources import Context, Feeding, Source
from coltile.plan.sources.memory import MatrixSource
from coltile.plan.sources.parquet import ParquetSource
from coltile.plan.sources.taken import Fetch, Taken
from coltile.plan.steps import Step
from coltile.table.matrices import Sparse
from coltile.types.schema import Schema

T = TypeVar("T")


class Block(NamedTuple):
    """A plan for a run of columns, without its source."""

    schema: Schema
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class _Shipped:
    """It has a name of its own, since a scheduler would otherwise hash all that it holds, for every task."""

    _name: str = field(default_factory=unique_name, init=False, compare=False)

    def __dask_tokenize__(self) -> str:
        return self._name


@dataclass(frozen=True)
class Work(_Shipped):
    """What all partitions of a job share. It is shipped once, since bins and side inputs can be large."""

    blocks: tuple[Block, ...]
    device: str
    batch_rows: int
    kept_rows: int
    allowance: Allowance
    ahead_bytes: int
    feeding: Feeding

    def cut(self, sources: Sequence[Source], span: range) -> "Partition":
        """The partition of a span, given each block's source."""
        handles: list[Any] = []
        piece = Piece(span, tuple(source.cut(span, handles) for source in sources))
        return Partition(self, piece, handles)


@dataclass(frozen=True)
class Piece(_Shipped):
    """What is one partition's own: its span, and as little of each block's source as can read it."""

    span: range
    sources: tuple[Source, ...]


def _never_cancelled() -> None:
    pass


@dataclass(frozen=True)
class Partition:
    """It can be pickled, and reads in whichever thread asks."""

    work: Work
    piece: Piece
    inputs: Sequence[Any] = ()
    """Data that other tasks make. Whoever ships the partition puts the values in place of their handles."""
    stop_if_cancelled: Callable[[], None] = _never_cancelled

    @property
    def span(self) -> range:
        return self.piece.span

    @property
    def backend(self) -> Backend:
        return backend_for(self.work.device)

    @property
    def schema(self) -> Schema:
        """That of a partition of one block."""
        (block,) = self.work.blocks
        return block.schema

    def scan(self, block: int = 0) -> Iterator[Batch]:
        """The batches of one block, with any hidden columns. The caller has made the device current."""
        plan = Plan(self.piece.sources[block], *self.work.blocks[block])
        return plan.scan(self.span, self._context())

    def fold_pages(self, consume: Callable[[Iterator[PageBatch]], T]) -> T | None:
        """What `consume` makes of the pages of one block. None unless the CPU gets them straight from Parquet."""
        (source,), (block,) = self.piece.sources, self.work.blocks
        if block.steps or self.work.device != "cpu" or not isinstance(source, ParquetSource) or not source.paged:
            return None
        assert tuple(source.types) == tuple(block.schema.names)
        return source.fold_pages(self.span, self._context(), consume)

    def entries(self) -> Iterator[tuple[str, Array, Column]] | None:
        """As `MatrixSource.entries`. None unless one block has nothing but a sparse matrix's own columns."""
        (source,), (block,) = self.piece.sources, self.work.blocks
        if block.steps or not isinstance(source, MatrixSource) or not isinstance(source.chunks[0], Sparse):
            return None
        if len(source.places) < len(block.schema.types):
            return None
        self._pulse()
        return source.entries(self.span, self.work.batch_rows)

    def _context(self) -> Context:
        self._pulse()
        work = self.work
        if isinstance(backend := self.backend, CudaBackend):
            backend.stage_within(work.feeding.ring_bytes)
        return Context(
            backend, work.batch_rows, work.kept_rows, self.inputs, self._pulse, work.feeding, work.ahead_bytes
        )

    def _pulse(self) -> None:
        self.stop_if_cancelled()
        self.work.allowance.check()
        self.backend.trim(self.work.allowance.peak_bytes)

    def whole(self) -> Batch:
        """All rows and columns, read a block at a time."""
        with self.backend.activate():
            return side_by_side([self._whole_block(block) for block in range(len(self.work.blocks))])

    def _whole_block(self, block: int) -> Batch:
        schema = self.work.blocks[block].schema
        batches: list[Batch] = []
        for batch in map(Batch.compacted, self.scan(block)):
            batches[-1:] = [*map(Batch.detached, batches[-1:]), batch]
        with self.backend.keeping():
            return concat(batches).only(schema.names) if batches else empty_batch(schema, self.backend)

    def batches(self) -> Iterator[Batch]:
        """All columns, streamed if they are one block. The device is current only while a batch is made."""
        if len(self.work.blocks) > 1:
            yield self.whole()
            return
        backend, names = self.backend, self.schema.names
        with backend.activate():
            batches = self.scan()
        while True:
            with backend.activate():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch.only(names)

    def fetching(self, fetch: Fetch) -> "Partition":
        """The partition whose `scan` gives the rows that one of the inputs stands for."""
        work = replace(self.work, blocks=(Block(Schema({}), ()),))
        return work.cut([Taken(fetch.source, fetch.rows, rising=True)], range(len(fetch.rows)))
