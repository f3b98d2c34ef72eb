"""Fit a training into its memory: the rows of a block, the nodes of a wave, and how much may stay in memory."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import tileplan
from coltile.boosting import quantiles
from coltile.boosting.blocks import TILE_FEATURES, WIDENED_FEATURES
from coltile.boosting.cpu import MOST_BLOCK_ROWS
from coltile.boosting.tree import most_nodes
from coltile.errors import BudgetError, Message, Remedy
from tileplan import ceil_div

_MIB = 1 << 20
_MOST_GPU_BLOCK_ROWS = 1 << 24
_LEAST_BLOCK_ROWS = 1 << 10
_LEAST_THREAD_CODES = 1 << 18
"""A thread takes as long to wake as to sum a tenth of so many."""
_MOST_WAVE_NODES = 128
_OWN_COPY_BYTES = _MIB
"""Threads share a copy of larger histograms, since clearing and adding up copies would take most of their time."""
_BLOCK_RECORD_BYTES = 3 << 10
_FEATURE_BYTES = 6 << 10
"""Its bins, and its part in the plans that read it."""
_NODE_BYTES = 600
_METRIC_BYTES = 4 * _MIB


class Shape(NamedTuple):
    """All that the memory of one process depends on."""

    rows: int
    """Of all sets. On a cluster it is an estimate."""
    features: int
    code_bytes: int
    """Of one row."""
    cells: int
    outputs: int
    leaves: int
    longest_query: int
    finds_quantiles: bool
    measures: bool
    peers: int
    """How many other processes send it their histograms."""


class Buffer(NamedTuple):
    name: str
    fixed_bytes: int = 0
    row_bytes: int = 0
    """For each row of a block."""


@dataclass(frozen=True)
class Sizes:
    threads: int
    block_rows: int
    wave_nodes: int
    copies: int
    """Of a wave's histograms."""
    pool_slots: int
    readers: int
    """How many tasks may read the Dataset at once."""
    kept_bytes: int
    """What is left for blocks. The rest go to disk."""
    working_bytes: int


def _passing(shape: Shape, threads: int) -> list[Buffer]:
    """What the threads hold during a pass."""
    state_bytes = 16 * shape.outputs + 28
    return [
        Buffer("the blocks in use", row_bytes=threads * (shape.code_bytes + TILE_FEATURES + state_bytes)),
        Buffer("gathered gradients", row_bytes=threads * 20),
        Buffer("the steps of the objective", row_bytes=threads * 8 * (4 * shape.outputs + 6)),
        Buffer("metrics", *(shape.measures * threads * size for size in (_METRIC_BYTES, 64))),
        Buffer(
            "counts of residuals", shape.finds_quantiles * (3 * threads + 2) * shape.leaves * quantiles.LEAF_BYTES
        ),
        Buffer("the growing tree", most_nodes(shape.leaves) * _NODE_BYTES + 4 * shape.leaves * shape.features),
    ]


def _packing(shape: Shape, readers: int) -> Buffer:
    """The rows of a block as they came, as columns and packed."""
    row_bytes = 3 * (shape.code_bytes + 16 * shape.outputs + 28) + min(shape.features, WIDENED_FEATURES)
    return Buffer("blocks that are being made", row_bytes=readers * row_bytes)


def _histograms(shape: Shape, wave_nodes: int, copies: int, pool_slots: int) -> Buffer:
    # One that arrives from a peer is decoded from its message.
    count = wave_nodes * (copies + 2 * shape.peers) + pool_slots
    return Buffer(f"{count} histograms of {shape.cells:,} cells", count * 16 * shape.cells)


def _records(shape: Shape, block_rows: int) -> Buffer:
    blocks = ceil_div(shape.rows, block_rows)
    return Buffer(
        "the records of blocks and features", blocks * _BLOCK_RECORD_BYTES + shape.features * _FEATURE_BYTES
    )


def _total(buffers: list[Buffer], block_rows: int) -> int:
    return sum(buffer.fixed_bytes + buffer.row_bytes * block_rows for buffer in buffers)


def size_training(shape: Shape, memory: int, threads: int, on_gpu: bool, reader_bytes: int) -> Sizes:
    """`reader_bytes` is the peak of a task that reads the Dataset. No size changes the model."""
    usable = memory - memory // 8
    least_rows = max(min(_LEAST_BLOCK_ROWS, shape.rows), shape.longest_query, 1)
    least_histograms = _histograms(shape, 2, 1, 2)
    # Reading comes first and has up to half of the memory. The last batch of a task waits for the next one's.
    reader_bytes += reader_bytes // 2
    readers = max(min(memory // 2 // (reader_bytes + _total([_packing(shape, 1)], least_rows)), threads), 1)
    threads = 1 if on_gpu else max(min(threads, shape.rows * shape.features // _LEAST_THREAD_CODES), 1)
    while threads > 1 and _total([*_passing(shape, threads), least_histograms], 4 * least_rows) > usable:
        threads //= 2

    passing, packing = _passing(shape, threads), _packing(shape, readers)
    most_rows = _MOST_GPU_BLOCK_ROWS if on_gpu else MOST_BLOCK_ROWS
    row_bytes = max(sum(buffer.row_bytes for buffer in passing), packing.row_bytes)
    spare = min(usable // 3, usable - _total([*passing, least_histograms], 0) - shape.features * _FEATURE_BYTES)
    budget = max(min(spare, most_rows * row_bytes), (least_rows + 64) * row_bytes)
    # Every thread gets as many blocks as the others.
    tiling = tileplan.plan(ceil_div(max(shape.rows, 1), threads), row_bytes=row_bytes, budget=budget, align=64)
    block_rows = max(tiling.batch_rows, least_rows)
    records = _records(shape, block_rows)
    reading = [packing, records, Buffer("reading", readers * reader_bytes)]
    phases = reading, [*passing, records, least_histograms]
    _check_fits(memory, usable, max(phases, key=lambda buffers: _total(buffers, block_rows)), block_rows)

    histograms = (usable - _total([*passing, records], block_rows)) // (16 * shape.cells)
    # Histograms give way to rows beyond a half: summing a node again is dear, but so is reading all rows again.
    histograms = max(histograms // 2, min(histograms, 16))
    copies = int(np.clip(min(threads * _OWN_COPY_BYTES // (16 * shape.cells), histograms // 8), 1, threads))
    copies = max(count for count in range(1, copies + 1) if threads % count == 0)
    per_node = copies + 2 * shape.peers + 3
    wave_nodes = max(min(histograms // per_node, ceil_div(shape.leaves, 2), _MOST_WAVE_NODES), 2)
    pool_slots = max(min(histograms - wave_nodes * (per_node - 3), 2 * shape.leaves), 2)
    working = _total([*passing, records, _histograms(shape, wave_nodes, copies, pool_slots)], block_rows)
    kept_bytes = max(usable - max(working, _total(reading, block_rows)), 0)
    return Sizes(threads, block_rows, wave_nodes, copies, pool_slots, readers, kept_bytes, working)


def _check_fits(memory: int, usable: int, buffers: list[Buffer], block_rows: int) -> None:
    if (needed := _total(buffers, block_rows)) > usable:
        sizes = sorted(((_total([buffer], block_rows), buffer.name) for buffer in buffers), reverse=True)
        listed = ", ".join(f"{size / _MIB:,.1f} MiB for {name}" for size, name in sizes[:3])
        enough = Remedy("memory", f"{ceil_div(2 * needed, _MIB)}MiB")
        raise BudgetError(
            Message(f"training cannot fit in {memory / _MIB:,.1f} MiB, as it needs {listed}: try ", enough)
        )
