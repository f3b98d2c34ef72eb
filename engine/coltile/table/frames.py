"""The columns of a pandas or cuDF frame, as coltile sees them."""

from typing import Any

import pyarrow as pa


def frame_to_arrow(frame: Any) -> pa.Table:
    """A pandas or cuDF frame's columns, without its index."""
    if hasattr(type(frame), "to_arrow"):
        return frame.to_arrow(preserve_index=False)
    return pa.Table.from_pandas(frame.rename(columns=str), preserve_index=False, nthreads=1)


def with_named_index(frame: Any) -> Any:
    """A pandas or cuDF frame with the named levels of its index as its last columns, unless it has such columns."""
    index, columns = frame.index, [str(key) for key in frame.columns]
    names = [name for name in index.names if name is not None and str(name) not in columns]
    if not names:
        return frame
    levels = {str(name): index.get_level_values(name) if index.nlevels > 1 else index for name in names}
    # Under columns of several levels, a name would be filled up to a tuple.
    return (frame.set_axis(columns, axis=1) if frame.columns.nlevels > 1 else frame).assign(**levels)
