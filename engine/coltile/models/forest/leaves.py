"""Take rows through trees, and add up the leaves that they reach."""

from collections.abc import Sequence
from typing import Any

from coltile.devices import Array, Backend
from coltile.devices.cuda import CudaBackend, Kernel
from coltile.models.forest.building import Trees
from coltile.models.forest.top_levels import Prepared
from tileplan import ceil_div

ADD_LEAVES = {
    size: Kernel.of("models/forest/forest.cu", "add_leaves", VALUE=name)
    for size, name in {4: "float", 8: "double"}.items()
}


def prepare_trees(backend: Backend, trees: Trees) -> Any:
    """Lay trees out for `add_leaves`. The result is reused for many batches, and by several threads."""
    if not isinstance(backend, CudaBackend):
        return Prepared(trees)
    uploaded = Trees(*map(backend.upload, trees))
    # Those threads may be on other streams.
    backend.synchronize()
    return uploaded


def add_leaves(backend: Backend, prepared: Any, columns: Sequence[Array], totals: Array) -> None:
    """Add to each row's totals the values of the leaf that it reaches, tree after tree.

    `totals` is a C-ordered matrix of outputs by rows, with the dtype of the values. There is a column for each
    feature, and at least one: uint8, uint16 or uint32, in any mix. The rows of a matrix serve as well.
    """
    if not isinstance(backend, CudaBackend):
        from coltile.models.forest.kernels import add_leaves_on_cpu

        add_leaves_on_cpu(prepared, columns, totals)
    elif totals.size:
        nodes, sets, values, roots, outputs = prepared
        table = backend.table([(backend.address(column), column.itemsize) for column in columns])
        width, rows = values.shape[1], totals.shape[1]
        args = (nodes, sets, values, width, roots, outputs, len(outputs), table, totals, rows)
        backend.launch(ADD_LEAVES[values.itemsize], ceil_div(rows, backend.block_threads), 0, *args)
