"""Which columns can go under a store's, and the types that hold both."""

from dataclasses import replace

import pyarrow as pa

from coltile.errors import ColumnTypeError
from coltile.io.filesystem.files import Location
from coltile.types.dtypes import LABELS, NUMBERS, common_type, is_ordered, kind_of, label_type, value_type, widens
from coltile.types.schema import Schema
from coltile.types.text import listed


def appended_schema(old: Schema, new: Schema, store: Location) -> Schema:
    """The store's schema, with wider types where the new rows have them. They may be raw where it has codes."""
    _check_names(old, new, store)
    types = dict(old.types)
    for name in old.types:
        if name in new.bins and name not in old.bins:
            problem = f"column {name!r} is binned here and not there"
        elif name in new.bins and not old.bins[name].extends(new.bins[name]):
            problem = f"column {name!r} has other bins; leave it unbinned, and it gets the store's"
        elif name in old.bins:
            continue
        elif (type := _joint_type(old.types[name], new.types[name])) is None:
            problem = f"column {name!r} is {old.types[name]} there and {new.types[name]} here"
        else:
            types[name] = type
            continue
        raise ColumnTypeError(f"cannot append to {store}: {problem}")
    return replace(old, types=types)


def _check_names(old: Schema, new: Schema, store: Location) -> None:
    """Both sides at once, which shows a column that has been renamed."""
    problems = [
        f"only {side} has column {listed(names)}"
        for side, ours, theirs in (("the store", old, new), ("the new data", new, old))
        if (names := [name for name in ours.types if name not in theirs.types])
    ]
    if problems:
        raise ColumnTypeError(
            f"cannot append to {store}: {', and '.join(problems)}; an append needs the same columns"
        )


def _joint_type(old: pa.DataType, new: pa.DataType) -> pa.DataType | None:
    """The old type, unless a wider one holds all that it can. New values must then fit, each on its own."""
    if is_read_as(new, old):
        loses_order = is_ordered(old) and not is_ordered(new) and kind_of(new) in LABELS
        return pa.dictionary(old.index_type, old.value_type) if loses_order else old
    if (common := common_type(old, new)) is None or kind_of(old) in LABELS:
        return None
    if kind_of(old) in NUMBERS:
        common = value_type(common)
    return common if widens(old, common) else old


def is_read_as(written: pa.DataType, declared: pa.DataType) -> bool:
    """Whether a file's column of one type is read as the other, as are all strings, in a dictionary or not."""
    if written == declared or widens(written, declared):
        return True
    if pa.types.is_fixed_size_binary(value_type(declared)) and value_type(declared) != value_type(written):
        return False
    return label_type(declared) is not None and label_type(declared) == label_type(written)
