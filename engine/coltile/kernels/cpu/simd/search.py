"""Find each value's bin by a binary search without branches, whose time does not depend on the data.

With AVX-512 and at most 255 edges, a vector of values goes down the tree at once, and permutes stand in for
its loads. Otherwise a few values go down side by side, so that their loads overlap.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coltile.kernels.cpu import jit
from coltile.kernels.cpu.jit import ir, types
from coltile.kernels.cpu.simd.vectors import (
    AHEAD_BYTES,
    BIT,
    FEATURES,
    INT64,
    Emitter,
    Value,
    aligned_empty,
)

HAS_PERMUTE = {"avx512f", "avx512bw", "avx512vl"} <= FEATURES

_VECTOR_BYTES = 64
_MAX_VECTOR_DEPTH = 8
_SIDE_BY_SIDE = 8


class Search(NamedTuple):
    """A full binary tree of edges, padded with the greatest value of their type."""

    edges: NDArray[Any]
    """As they were given, which is all that the plain form needs."""
    table: NDArray[Any]
    depth: int
    vectorised: bool

    @property
    def nbytes(self) -> int:
        return self.edges.nbytes + self.table.nbytes


def prepare_search(edges: NDArray[Any]) -> Search:
    depth = max(len(edges).bit_length(), 1)
    if not HAS_PERMUTE or depth > _MAX_VECTOR_DEPTH:
        padded = _padded(edges, depth, edges.dtype)
        # Node i has children 2i and 2i + 1, so entry 0 is unused.
        levels = [padded[(1 << height) - 1 :: 2 << height] for height in reversed(range(depth))]
        return Search(edges, np.concatenate([padded[:1], *levels]), depth, vectorised=False)
    # Narrow integers are compared as 32-bit lanes.
    dtype = np.dtype(f"{edges.dtype.kind}{max(edges.itemsize, 4)}")
    lanes = _VECTOR_BYTES // dtype.itemsize
    depth = max(depth, lanes.bit_length())
    order = _vector_order(depth, lanes)
    table = aligned_empty(len(order) * dtype.itemsize).view(dtype)
    table[:] = _padded(edges, depth, dtype)[order]
    return Search(edges, table, depth, vectorised=True)


def _padded(edges: NDArray[Any], depth: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    padded = np.full(1 << depth, np.inf if dtype.kind == "f" else np.iinfo(dtype).max, dtype)
    padded[: len(edges)] = edges
    return padded


@cache
def _vector_order(depth: int, lanes: int) -> NDArray[np.intp]:
    """Which edge goes where: in rows of two vectors, which one permute can index, a level after another.

    A value's first comparisons choose its lane, from the top bit down, so each of those levels is one row.
    Every later comparison doubles the number of rows in a level.
    """
    lane_bits = lanes.bit_length()
    rows = []
    for level in range(depth):
        later = max(level - lane_bits, 0)
        lane = np.arange(2 * lanes) >> max(lane_bits - level, 0)
        for choice in range(1 << later):
            node = lane << later | choice
            rows.append(((2 * node + 1) << (depth - 1 - level)) - 1)
    return np.concatenate(rows)


def _at_least(builder: Any, item: Any, value: Value, edge: Value) -> Value:
    if isinstance(item, types.Float):
        return builder.fcmp_ordered(">=", value, edge)
    return (builder.icmp_signed if item.signed else builder.icmp_unsigned)(">=", value, edge)


def _code(builder: Any, item: Any, value: Value, passed: Value, num_edges: Value) -> Value:
    """Emit the code of a scalar or vector that is at least `passed` entries of the tree."""
    # The greatest value of the type passes the padding too.
    passed = builder.select(builder.icmp_unsigned("<", passed, num_edges), passed, num_edges)
    return builder.select(
        _at_least(builder, item, value, value), builder.add(passed, passed.type(1)), passed.type(0)
    )


def _descend(emitter: Emitter, item: Any, values: Value, table: Value, depth: Value) -> Value:
    """Emit the number of entries of the tree that are at most each of `values`."""
    builder, lanes = emitter.builder, values.type.count
    lane_bits, bits = lanes.bit_length(), 8 * _VECTOR_BYTES // lanes
    integers = ir.VectorType(ir.IntType(bits), lanes)
    permute = f"llvm.x86.avx512.vpermi2var.{'d' if bits == 32 else 'q'}.512"
    depths = emitter.splat(builder.trunc(depth, integers.element), lanes)
    done = builder.append_basic_block()
    with builder.goto_block(done):
        result = builder.phi(integers)

    passed = lane = integers(0)
    choices: list[Value] = []
    offset = 0
    for level in range(_MAX_VECTOR_DEPTH):
        edges = []
        for _ in range(1 << len(choices)):
            low, high = (emitter.load(integers, table, offset + half) for half in (0, lanes))
            edges.append(emitter.call(permute, integers, low, lane, high))
            offset += 2 * lanes
        for choice in choices:
            half = len(edges) // 2
            edges = [builder.select(choice, *pair) for pair in zip(edges[half:], edges[:half], strict=True)]
        right = _at_least(builder, item, values, builder.bitcast(edges[0], values.type))
        step = builder.lshr(builder.shl(integers(1), depths), integers(level + 1))
        passed = builder.select(right, builder.add(passed, step), passed)
        if level < lane_bits:
            lane = builder.lshr(passed, builder.sub(depths, integers(lane_bits)))
        else:
            choices.append(right)
        if level + 1 >= lane_bits:
            result.add_incoming(passed, builder.block)
            if level + 1 < _MAX_VECTOR_DEPTH:
                deeper = builder.append_basic_block()
                builder.cbranch(builder.icmp_signed(">", depth, INT64(level + 1)), deeper, done)
                builder.position_at_end(deeper)
    builder.branch(done)
    builder.position_at_end(done)
    return result


@jit.intrinsic
def _search_vector(_: Any, values: Any, row: Any, rows: Any, table: Any, edges: Any, depth: Any, out: Any) -> Any:
    """Bin one vector of values from `row` on, stopping short at `rows`, and return the next row."""
    item = values.dtype
    bits = max(item.bitwidth, 32)
    lanes = 8 * _VECTOR_BYTES // bits
    integers = ir.VectorType(ir.IntType(bits), lanes)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        values, row, rows, table, edges, depth, out = arguments
        emitter = Emitter(builder)
        left = builder.sub(rows, row)
        inside = builder.sub(builder.shl(INT64(1), left), INT64(1))
        inside = builder.select(builder.icmp_signed("<", left, INT64(lanes)), inside, INT64(-1))
        inside = builder.bitcast(builder.trunc(inside, ir.IntType(lanes)), ir.VectorType(BIT, lanes))

        emitter.prefetch(builder.gep(values, [row]), AHEAD_BYTES)
        x = emitter.load_where(inside, ir.VectorType(context.get_value_type(item), lanes), values, row)
        if item.bitwidth < bits:
            x = emitter.resize(x, integers, signed=item.signed)
        passed = _descend(emitter, item, x, builder.inttoptr(table, integers.element.as_pointer()), depth)
        codes = _code(builder, item, x, passed, emitter.splat(builder.trunc(edges, integers.element), lanes))
        narrow = ir.VectorType(context.get_value_type(signature.args[-1].dtype), lanes)
        emitter.store_where(inside, emitter.resize(codes, narrow), out, row)
        return builder.add(row, INT64(lanes))

    return types.int64(values, *[types.int64] * 5, out), emit


@jit.subroutine
def search_vectors(values: Any, rows: int, table_at: int, edges: int, depth: int, out: Any) -> None:
    row = 0
    while row < rows:
        row = _search_vector(values, row, rows, table_at, edges, depth, out)


@jit.intrinsic
def _search_several(_: Any, values: Any, row: Any, count: Any, table: Any, edges: Any, depth: Any, out: Any) -> Any:
    """Bin a constant number of values from `row` on."""
    item, lanes = values.dtype, count.literal_value

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, row, _, table, edges, depth, out = arguments
        emitter, kind = Emitter(builder), context.get_value_type(item)
        table = builder.inttoptr(table, kind.as_pointer())
        rows = [builder.add(row, INT64(lane)) for lane in range(lanes)]
        xs = [emitter.load(kind, values, row) for row in rows]
        before, level, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(level)
        builder.position_at_end(level)
        nodes, children = [builder.phi(INT64) for _ in rows], []
        for x, node in zip(xs, nodes, strict=True):
            right = _at_least(builder, item, x, emitter.load(kind, table, node))
            children.append(builder.add(builder.add(node, node), builder.zext(right, INT64)))
            node.add_incoming(INT64(1), before)
            node.add_incoming(children[-1], level)
        first_leaf = builder.shl(INT64(1), depth)
        builder.cbranch(builder.icmp_unsigned("<", children[0], first_leaf), level, after)
        builder.position_at_end(after)
        for row, x, leaf in zip(rows, xs, children, strict=True):
            passed = builder.sub(leaf, first_leaf)
            code = _code(builder, item, x, passed, edges)
            emitter.store(builder.trunc(code, context.get_value_type(signature.args[-1].dtype)), out, row)

    return types.void(values, types.int64, count, *[types.int64] * 3, out), emit


@jit.subroutine
def search_scalars(values: Any, rows: int, table_at: int, edges: int, depth: int, out: Any) -> None:
    row = 0
    while row + _SIDE_BY_SIDE <= rows:
        _search_several(values, row, _SIDE_BY_SIDE, table_at, edges, depth, out)
        row += _SIDE_BY_SIDE
    while row < rows:
        _search_several(values, row, 1, table_at, edges, depth, out)
        row += 1
