"""Which columns can go under a store's."""

import pyarrow as pa

from coltile.errors import ColumnTypeError
from coltile.errors.remedies import Message, Remedy
from coltile.io.files import Location
from coltile.types.dtypes import label_type, value_type
from coltile.types.schema import Schema


def appended_schema(old: Schema, new: Schema, store: Location) -> Schema:
    """The schema of a store with the rows of both."""
    _check_appendable(old, new, store)
    return old.noting({name: old.lineage_of(name).beside(new.lineage_of(name)) for name in old.types})


def _check_appendable(old: Schema, new: Schema, store: Location) -> None:
    for name in {**old.types, **new.types}:
        if name not in old.types or name not in new.types:
            problem = f"only {'the store' if name in old.types else 'the new data'} has column {name!r}"
        elif old.bins.get(name) != new.bins.get(name):
            rebin = Remedy("store_bins", wording="bin the new rows with open_store(path).bins")
            problem = Message(f"column {name!r} has other bins; ", rebin)
        elif old.types[name] != new.types[name] and not _same_values(old.types[name], new.types[name]):
            problem = f"column {name!r} is {old.types[name]} there and {new.types[name]} here"
        else:
            continue
        raise ColumnTypeError(Message(f"cannot append to {store}: ", problem))


def _same_values(old: pa.DataType, new: pa.DataType) -> bool:
    """Whether the new type is stored like the old and fits it, as do all strings, in a dictionary or not."""
    if pa.types.is_fixed_size_binary(value_type(old)) and value_type(old) != value_type(new):
        return False
    return label_type(old) is not None and label_type(old) == label_type(new)
