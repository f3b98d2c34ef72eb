"""What a backend provides: bare arrays in, bare arrays out.

Callers validate and allocate; a kernel only loops. Arrays are one-dimensional and contiguous unless stated,
live on the backend's device, and need no alignment beyond their item size. Inputs may be read-only or empty.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from coltile.types.layouts import Layout

Array: TypeAlias = Any
"""A NumPy array on the CPU, a CuPy array on a GPU."""

Reduction: TypeAlias = Literal["sum", "min", "max"]

Function: TypeAlias = Literal["exp", "log", "log1p"]


class BinJob(NamedTuple):
    """One column to bin."""

    values: Array
    valid: Array | None
    """One bool per row, or None when no row is null."""
    search: Any
    """What `Backend.prepare_search` made of edges that have the dtype of `values`."""
    zero_as_missing: bool
    out: Array
    """uint8, uint16 or uint32, wide enough for `len(edges) + 1`."""


class Survey(NamedTuple):
    code: int
    """The one that over half the rows have, if there is one."""
    other_rows: int
    longest_gap: int
    """Between those rows, the first of which counts from row 0. One below 64 may be given as less."""


class Form(NamedTuple):
    """How a column is to be encoded. All but the encoding describe a sparse one."""

    encoding: str
    fill: int = 0
    other_rows: int = 0
    gap_bytes: int = 1


FEATURE, FIRST, COUNT, CHILD = range(4)
"""The fields of a node."""


class Trees(NamedTuple):
    """One or more decision trees over codes, as host arrays.

    A row goes from a node to ``CHILD + 1`` if its code of `FEATURE` is inside the node's set, and else to `CHILD`.
    The set is the `COUNT` codes from `FIRST` on. Where `FIRST` is negative, it is those codes below `COUNT` whose
    bit is 1 in the bytes that start at ``sets[~FIRST]``. A leaf has an empty set and is its own child.
    """

    nodes: NDArray[Any]
    """int32, nodes by fields. Each tree's nodes lie together, level by level."""
    sets: NDArray[Any]
    """uint8, least significant bit first."""
    values: NDArray[Any]
    """float32 or float64, nodes by the outputs that one tree adds to."""
    roots: NDArray[Any]
    """int32: each tree's first node, and then the number of nodes."""
    outputs: NDArray[Any]
    """int32: each tree's first output."""


class Backend(Protocol):
    """The hot loops, and the movement of arrays, for one device. Safe to call from several threads."""

    device: str
    """"cpu" or "cuda:N"."""
    xp: Any
    """The array module, NumPy or CuPy, for elementwise work and allocation."""

    def activate(self) -> AbstractContextManager[object]:
        """Make this the current device. Callers hold it around every use of `xp` and of the kernels.

        A thread's outermost block waits for its work as it ends, so what it made can go to any thread or stream.
        It also turns a lack of device memory into a BudgetError.
        """

    def task(self) -> AbstractContextManager[object]:
        """`activate` for a whole task, whose work can then overlap with that of other tasks."""

    def trim(self, task_bytes: int) -> None:
        """Give back freed device memory, if keeping it would carry the running tasks past `task_bytes` each."""

    def upload(self, array: NDArray[Any]) -> Array:
        """A host array on this device. The CPU returns its argument."""

    def download(self, array: Array) -> NDArray[Any]:
        """A device array on the host. The CPU returns its argument."""

    def upload_all(self, arrays: Sequence[NDArray[Any]]) -> list[Array]:
        """Host arrays on this device, in one transfer. The results may be views of one allocation."""

    def download_all(self, arrays: Sequence[Array]) -> list[NDArray[Any]]:
        """The reverse of `upload_all`."""

    def concatenate(self, runs: Sequence[Sequence[Array]]) -> list[Array]:
        """For each run of one or more arrays of one dtype, a new array that has them end to end."""

    def synchronize(self) -> None:
        """Wait until all earlier work on the device is over."""

    def prepare_search(self, edges: NDArray[Any]) -> Any:
        """Index non-decreasing host edges, free of NaN, for `bin`.

        The dtype is any integer, float32 or float64. The result has `nbytes`, and is reused for many batches.
        """

    def bin(self, jobs: Sequence[BinJob]) -> None:
        """Write ``1 + searchsorted(edges, x, side="right")``, or 0 where x is missing.

        Null and NaN are missing, and so are 0 and -0.0 under `zero_as_missing`. On a GPU, all jobs have one
        length.
        """

    def select(self, mask: Array) -> Array:
        """The rising int64 numbers of the rows where a bool is true."""

    def gather(self, sources: Sequence[Array], rows: Array, outs: Sequence[Array]) -> None:
        """Set ``outs[c][i] = sources[c][rows[i]]`` for all columns.

        Sources have one length and any mix of items of 1, 2, 4 and 8 bytes. `rows` is int64 and in range.
        """

    def pack(self, columns: Sequence[Array], layout: Layout, out: Array) -> None:
        """Write columns of one item size (1, 2, 4 or 8 bytes) to `out` in a layout, padding as zero."""

    def relayout(self, data: Array, source: Layout, target: Layout, out: Array) -> None:
        """Write a matrix to `out` in another order, padding as zero."""

    def histogram(
        self, columns: Sequence[Array], spans: Sequence[range], weights: Sequence[Array], cells: Array
    ) -> None:
        """Add each row to ``cells[spans[c].start + columns[c][row]]``, for all columns.

        `cells` is a C-ordered float64 matrix of ``1 + len(weights)`` columns: the count, then each weight's
        sum. Columns are uint8, uint16 or uint32, in any mix. Weights are float64. Spans do not overlap, and a
        code of ``len(spans[c])`` or more is never written outside its span.
        """

    def rolling(self, values: Array, window: int, dilation: int, reduction: Reduction, out: Array) -> None:
        """Set ``out[i]`` to the reduction of ``values[i - j * dilation]`` for j < window, from index 0 on.

        Both arrays are float64; values may be infinite but not NaN. The time does not grow with the window,
        nothing is ever subtracted, so a value outside the window has no effect, and the scratch space is at
        most the size of `values`.
        """

    def prepare_trees(self, trees: Trees) -> Any:
        """Lay trees out for `add_leaves`. The result is reused for many batches, and by several threads."""

    def add_leaves(self, prepared: Any, columns: Sequence[Array], totals: Array) -> None:
        """Add to each row's totals the values of the leaf that it reaches, tree after tree.

        `totals` is a C-ordered matrix of outputs by rows, with the dtype of the values. There is a column for each
        feature, and at least one: uint8, uint16 or uint32, in any mix. The rows of a matrix serve as well.
        """

    def apply(self, function: Function, values: Array) -> Array:
        """A function of each float of a C-ordered array. The CPU uses the C library's, as the trainers do."""
