"""Find each value's bin with AVX-512: a vector of values goes down a binary tree of the edges at once.

Permutes stand in for the loads of a search, so the tree holds at most 255 edges. The time does not depend on
the data.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.devices import jit
from coltile.devices.jit import ir, types
from coltile.devices.vectors import AHEAD_BYTES, BIT, FEATURES, INT64, Emitter, Value, aligned_empty

HAS_PERMUTE = {"avx512f", "avx512bw", "avx512vl"} <= FEATURES

_VECTOR_BYTES = 64
_MAX_DEPTH = 8


def fits_tree(edges: NDArray[Any]) -> bool:
    return HAS_PERMUTE and len(edges).bit_length() <= _MAX_DEPTH


def make_tree(edges: NDArray[Any]) -> tuple[NDArray[Any], int]:
    """A full binary tree of some edges, and its depth."""
    # Narrow integers are compared as 32-bit lanes.
    dtype = np.dtype(f"{edges.dtype.kind}{max(edges.itemsize, 4)}")
    lanes = _VECTOR_BYTES // dtype.itemsize
    depth = max(len(edges).bit_length(), lanes.bit_length())
    order = _vector_order(depth, lanes)
    tree = aligned_empty(len(order) * dtype.itemsize).view(dtype)
    tree[:] = padded(edges, 1 << depth, dtype)[order]
    return tree, depth


def padded(edges: NDArray[Any], length: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The edges, and then the greatest value of a type."""
    longer = np.full(length, np.inf if dtype.kind == "f" else np.iinfo(dtype).max, dtype)
    longer[: len(edges)] = edges
    return longer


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
    """Emit the codes of values that are at least `passed` entries of the tree."""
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
    for level in range(_MAX_DEPTH):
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
            if level + 1 < _MAX_DEPTH:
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
def search_tree(values: Any, rows: int, tree_at: int, num_edges: int, depth: int, out: Any) -> None:
    row = 0
    while row < rows:
        row = _search_vector(values, row, rows, tree_at, num_edges, depth, out)
