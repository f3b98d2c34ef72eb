"""Row-by-row operations on columns of matching types. A null operand gives a null unless stated."""

from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.binning.applying import searchable
from coltile.columns.arrow import concat_columns, decoded, host_array, host_values, used_labels
from coltile.columns.column import Column, both_valid
from coltile.devices import Array
from coltile.errors import ArgumentError
from coltile.types.dtypes import STRINGS, TEMPORAL, TICKS_PER_SECOND, kind_of, storage_dtype, time_unit
from coltile.types.text import listed


def _result(values: Array, *operands: Column, type: pa.DataType | None = None) -> Column:
    backend, valid = operands[0].backend, both_valid(operand.valid for operand in operands)
    return Column.of(backend, values, valid) if type is None else Column(backend, type, values, valid)


def unary(column: Column, ufunc: str) -> Column:
    return _result(getattr(column.backend.xp, ufunc)(column.values), column, type=column.type)


def binary(left: Column, right: Column, ufunc: str, type: pa.DataType) -> Column:
    return _result(getattr(left.backend.xp, ufunc)(left.values, right.values), left, right, type=type)


def checked(result: Column, *operands_and_ufunc: Any) -> Column:
    """Refuse a result of 64 bits that has wrapped round, and so lies far from the one in floats."""
    *operands, ufunc = operands_and_ufunc
    xp, estimates = result.backend.xp, [operand.values.astype(np.float64) for operand in operands]
    distances = xp.abs(getattr(xp, ufunc)(*estimates) - result.values.astype(np.float64))
    wrapped = both_valid([distances > 2.0**63, result.valid])
    assert wrapped is not None
    if wrapped.any():
        row = int(np.argmax(result.backend.download(wrapped)))
        values = " and ".join(str(result.backend.download(operand.values)[row]) for operand in operands)
        raise ArgumentError(f"{ufunc} of {values} overflows {result.type}: cast() to a wider type, such as float64")
    return result


def whole_division(left: Column, right: Column, ufunc: str, type: pa.DataType) -> Column:
    """Floor division or its remainder. An integer divided by zero is null."""
    if kind_of(type) == "float":
        quotient, remainder = _float_divmod(left.backend.xp, left.values, right.values)
        return _result((remainder if ufunc == "remainder" else quotient).astype(left.values.dtype), left, right)
    divisor = Column(right.backend, right.type, right.values, both_valid([right.valid, right.values != 0]))
    return binary(left, divisor, ufunc, type)


def _float_divmod(xp: Any, dividends: Array, divisors: Array) -> tuple[Array, Array]:
    """NumPy's results on both devices. CuPy floors the rounded quotient, so that its 1 // 0.1 is 10, not 9."""
    dividends, divisors = searchable(dividends), searchable(divisors)
    rest = xp.fmod(dividends, divisors)
    crossed = (rest != 0) & ((rest < 0) != (divisors < 0))
    near = (dividends - rest) / divisors - crossed
    whole = xp.floor(near)
    whole += near - whole > 0.5
    plain = dividends / divisors
    quotient = xp.where(divisors == 0, plain, xp.copysign(whole, plain))
    return quotient, xp.copysign(xp.where(crossed, rest + divisors, rest), divisors)


def compare_integers(left: Column, right: Column, ufunc: str) -> Column:
    """Exact for all widths and signs. CuPy would compare uint64 with a signed integer as float64."""
    xp, a, b = left.backend.xp, left.values, right.values
    compare = getattr(xp, ufunc)
    if np.result_type(a.dtype, b.dtype).kind != "f":
        return _result(compare(a, b), left, right)
    # A negative value is below any unsigned one, so the signs decide where there is one.
    signs = [side < 0 if side.dtype.kind == "i" else xp.zeros(len(side), np.bool_) for side in (a, b)]
    by_size = compare(a.astype(np.uint64), b.astype(np.uint64))
    return _result(xp.where(signs[0] | signs[1], compare(signs[1], signs[0]), by_size), left, right)


def compare_with_floats(integers: Column, floats: Column, ufunc: str) -> Column:
    """Exact for 64-bit integers, several of which round to one float."""
    xp, whole, numbers = integers.backend.xp, integers.values, floats.values.astype(np.float64)
    compare, near = getattr(xp, ufunc), whole.astype(np.float64)
    # The greatest integers round to a float that is above them all.
    is_beyond = numbers >= float(np.iinfo(whole.dtype).max)
    is_tied = (near == numbers) & ~is_beyond
    exactly = compare(whole, xp.where(is_tied, numbers, 0.0).astype(whole.dtype))
    return _result(
        xp.where(is_tied, exactly, compare(near, xp.where(is_beyond, np.inf, numbers))), integers, floats
    )


def logic(left: Column, right: Column, deciding: bool) -> Column:
    """| if True decides, else &. As in SQL, a deciding operand settles the result even beside a null."""
    decided = [both_valid([side.values == deciding, side.valid]) for side in (left, right)]
    settled, valid = decided[0] | decided[1], both_valid([left.valid, right.valid])  # type: ignore[operator]
    return Column.of(left.backend, settled == deciding, None if valid is None else valid | settled)


def rounded(column: Column, decimals: int) -> Column:
    xp, values = column.backend.xp, column.values
    if not decimals:
        return unary(column, "rint")
    scaled = values.astype(np.float64) * 10.0**decimals
    # From 2**52 on, a float64 has no fraction left to round.
    result = xp.where(xp.abs(scaled) < 2.0**52, (xp.rint(scaled) / 10.0**decimals).astype(values.dtype), values)
    return _result(result, column)


def compare_to(column: Column, ufunc: str, stored: Any) -> Column:
    """Compare with one stored value of the column's own type."""
    return _result(getattr(column.backend.xp, ufunc)(column.values, column.values.dtype.type(stored)), column)


def compare_ranks(column: Column, ufunc: str, category: Any) -> Column:
    """Compare an ordered dictionary with one of its categories."""
    ranks, rank = _ranks(column, category)
    return _result(column.look_up(getattr(np, ufunc)(ranks, rank), False), column)


def compare_ordered_numbers(column: Column, by_value: Column, ufunc: str, stored: Any) -> Column:
    """Categories that rise by their values can be compared with any number."""
    return by_value if _rises(column) else compare_ranks(column, ufunc, stored)


def rising_values(column: Column) -> Column:
    """An ordered dictionary of numbers or times as plain ones, for an operation that needs their order."""
    if not _rises(column):
        known = listed(column.labels[:6].to_pylist())  # type: ignore[index]
        raise ArgumentError(
            f"the ordered categories {known} do not rise by their values: compare with one, or cast() the column"
        )
    return decoded(column)


def _rises(column: Column) -> bool:
    values = host_values(column.labels)
    return bool((values[1:] >= values[:-1]).all())


def as_categories(column: Column, categories: pa.Array, type: pa.DataType) -> Column:
    """Values that are all among some categories, as a dictionary of those."""
    if column.labels is None:
        order = np.argsort(points := host_values(categories))
        found = column.backend.xp.searchsorted(column.backend.upload(points[order][:-1]), column.values)
        positions = column.backend.upload(order.astype(np.int32))[found]
    else:
        positions = column.look_up(host_values(pc.index_in(column.labels, categories).fill_null(0)), 0)
    return Column(column.backend, type, positions, column.valid, categories)


def _ranks(column: Column, category: Any) -> tuple[NDArray[Any], int]:
    """The place in the order of each item of a dictionary, and of a category as a column holds it."""
    assert column.labels is not None
    if kind_of(column.type) in STRINGS:
        items, wanted = column.labels.view(pa.large_binary()), pa.scalar(category, pa.large_binary())
    else:
        items = host_array(searchable(host_values(column.labels)))
        wanted = pa.scalar(category, items.type)
    ranks = pc.dictionary_encode(items)
    if (rank := pc.index(ranks.dictionary, wanted).as_py()) < 0 and len(items):
        what, known = "the value" if category is None else repr(category), listed(column.labels[:6].to_pylist())
        raise ArgumentError(f"{what} has no place among the ordered categories {known}: compare with one of them")
    return host_values(ranks.indices), rank


def always(column: Column, answer: bool) -> Column:
    return _result(column.backend.xp.full(len(column), answer, np.bool_), column)


def nan_as_null(column: Column) -> Column:
    return only_where(column, column.values == column.values) if column.values.dtype.kind == "f" else column


def only_where(column: Column, rows: Array) -> Column:
    """Null outside the rows of a mask."""
    valid = rows if column.valid is None else rows & column.valid
    return Column(column.backend, column.type, column.values, valid, column.labels)


def is_null(column: Column) -> Column:
    xp = column.backend.xp
    return Column.of(column.backend, xp.zeros(len(column), np.bool_) if column.valid is None else ~column.valid)


def in_numbers(column: Column, members: NDArray[Any]) -> Column:
    """`members` is sorted, not empty, and in the column's dtype."""
    xp, values = column.backend.xp, searchable(column.values)
    table = column.backend.upload(searchable(members))
    return _result(table[xp.searchsorted(table[:-1], values)] == values, column)


def in_strings(column: Column, members: pa.Array) -> Column:
    assert column.labels is not None
    found = pc.is_in(column.labels.view(pa.large_binary()), members)
    return _result(column.look_up(host_values(found), False), column)


def strings_equal(left: Column, right: Column) -> Column:
    assert left.labels is not None and right.labels is not None
    labels = pa.concat_arrays([side.view(pa.large_binary()) for side in (left.labels, right.labels)])
    numbers = host_values(pc.dictionary_encode(labels).indices)
    split = len(left.labels)
    return _result(left.look_up(numbers[:split], 0) == right.look_up(numbers[split:], 0), left, right)


def fill_null(column: Column, filler: Column, type: pa.DataType) -> Column:
    if column.valid is None:
        return replace(column, type=type)
    filled = _either(column.valid, column, filler, type)
    return replace(filled, valid=None) if filler.valid is None else filled


def choose(test: Column, first: Column, second: Column, type: pa.DataType) -> Column:
    """The first where the test is true, and the second where it is false or null."""
    return _either(both_valid([test.values, test.valid]), first, second, type)


def _either(mask: Array, first: Column, second: Column, type: pa.DataType) -> Column:
    xp, rows, valid = first.backend.xp, len(first), None
    if first.valid is not None or second.valid is not None:
        valid = xp.where(mask, *(True if side.valid is None else side.valid for side in (first, second)))
    values, others, labels = first.values, second.values, None
    if first.labels is not None:
        both = concat_columns([replace(first, type=type), second])
        values, others, labels = both.values[:rows], both.values[rows:], both.labels
    return Column(first.backend, type, xp.where(mask, values, others), valid, labels)


def cast(column: Column, type: pa.DataType) -> Column:
    """Convert among numbers, booleans and times. A value that an integer type cannot hold is an error."""
    xp, dtype, values, valid = column.backend.xp, storage_dtype(type), column.values, column.valid
    if kind_of(column.type) == "null":
        return Column.nulls(column.backend, type, len(column))
    if dtype.kind not in "iu" or (kind_of(column.type) in ("bool", "int") and np.can_cast(values.dtype, dtype)):
        return Column(column.backend, type, values.astype(dtype), valid)
    scale = 1
    if kind_of(type) in TEMPORAL and kind_of(column.type) in TEMPORAL:
        ticks, target = (Fraction(TICKS_PER_SECOND[time_unit(each)]) for each in (column.type, type))
        # date64 counts milliseconds, but holds whole days.
        coarsest = min(ticks, TICKS_PER_SECOND["D"] if pa.types.is_date(type) else target)
        values, scale = values.astype(np.int64) // int(ticks / coarsest), int(target / coarsest)
    if values.dtype.kind == "f":
        values, valid = xp.trunc(values.astype(np.float64)), both_valid([valid, values == values])
    if valid is not None:
        values = xp.where(valid, values, values.dtype.type(0))
    for extreme in (values.min().item(), values.max().item()) if len(values) else ():
        if not np.iinfo(dtype).min <= extreme * scale <= np.iinfo(dtype).max:
            raise ArgumentError(f"the {column.type} value {extreme} is out of range for {type}: clip() it first")
    values = values.astype(dtype)
    return Column(column.backend, type, values if scale == 1 else values * scale, valid)


def parsed(column: Column, type: pa.DataType) -> Column:
    """Read text as numbers, booleans or ISO 8601 times."""
    used, labels = used_labels(column)
    try:
        values = host_values(pc.utf8_trim_whitespace(labels).cast(type))
    except pa.ArrowInvalid as error:
        raise ArgumentError(f"cannot cast text to {type}: {error}") from error
    table = np.zeros(len(used) or 1, values.dtype)
    table[used.nonzero()] = values
    return Column(column.backend, type, column.look_up(table, 0), column.valid)


def is_missing_code(codes: Column) -> Column:
    return Column.of(codes.backend, codes.values == 0)


def never_missing(codes: Column, refusal: str) -> Column:
    if both_valid([codes.values == 0, codes.valid]).any():  # type: ignore[union-attr]
        raise ArgumentError(refusal)
    return codes


def by_code(codes: Column, answers: NDArray[np.bool_]) -> Column:
    """The answer for each row's code, and null for the missing code."""
    return Column.of(codes.backend, codes.look_up(answers, False), codes.values != 0)


def uncoded(codes: Column, points: Any, type: pa.DataType) -> Column:
    """The category or fitted value that each code stands for, and null for the missing code."""
    backend, present = codes.backend, codes.values != 0
    if points is None or not len(points):
        return Column.nulls(backend, type, len(codes))
    if pa.types.is_dictionary(type) and not isinstance(points, pa.Array):
        points = host_array(points, type=type.value_type)
    if isinstance(points, pa.Array):
        positions = backend.xp.maximum(codes.values.astype(np.int32) - 1, 0)
        return Column(backend, type, positions, present, points)
    return Column(backend, type, codes.look_up(np.concatenate([points[:1], points]), 0), present)
