"""One forest over codes for the models of all trainers, and the way from codes to predictions.

Every Dataset imports this file, so the kernels, and Numba with them, are imported only when rows are scored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from coltile.devices import Array, Backend
from coltile.devices.cuda import CudaBackend, Kernel
from coltile.devices.forms import Kernels
from coltile.models.forest.building import Tree, Trees, lay_out
from coltile.types.bins import Bins
from tileplan import ceil_div

Shape = Literal["identity", "sigmoid", "softmax", "exp", "softplus", "signed square", "sorted", "step", "argmax"]
ADD_LEAVES = {
    size: Kernel.of("models/forest/forest.cu", "add_leaves", VALUE=name)
    for size, name in {4: "float", 8: "double"}.items()
}
_PREPARED_TREE_BYTES = 14 * 1024
"""The most moves and exits of a tree's top levels."""
_KERNELS = Kernels("coltile.models.forest.kernels", compile_seconds=2)
_FEW_ROWS = 32
_PLAIN_SPLIT_SECONDS, _PLAIN_ROW_SECONDS = 1e-5, 2e-10
"""What NumPy takes for a split, and more for each row."""


@dataclass(frozen=True)
class Link:
    """From the sums of leaves to predictions. Each step is rounded as the trainers round it."""

    shape: Shape = "identity"
    divisor: int = 1
    """For a model that averages its rounds, how many it has."""
    scale: float = 1.0
    """What the margins are then multiplied by."""

    def __call__(self, backend: Backend, margins: Array) -> Array:
        """Both are matrices of outputs by rows. The margins may be overwritten."""
        if self.divisor != 1:
            margins /= self.divisor
        if self.scale != 1:
            margins *= self.scale
        match self.shape:
            case "identity":
                return margins
            case "sigmoid":
                return 1 / (1 + apply(backend, "exp", -margins))
            case "softmax":
                powers = apply(backend, "exp", margins - margins.max(axis=0))
                total = powers[0].astype(np.float64)
                for power in powers[1:]:
                    total += power
                powers /= total.astype(powers.dtype)
                return powers
            case "exp":
                return apply(backend, "exp", margins)
            case "softplus":
                return apply(backend, "log1p", apply(backend, "exp", margins))
            case "signed square":
                return margins * abs(margins)
            case "sorted":
                return backend.xp.sort(margins, axis=0)
            case "step":
                return (margins > 0).astype(margins.dtype)
            case "argmax":
                return margins.argmax(axis=0).astype(margins.dtype)[None]


def apply(backend: Backend, function: Literal["exp", "log", "log1p"], values: Array) -> Array:
    """A function of each float of a C-ordered array."""
    if backend.device == "cpu":
        from coltile.models.forest.functions import apply_on_cpu

        return apply_on_cpu(function, values)
    with np.errstate(over="ignore", divide="ignore"):
        return getattr(backend.xp, function)(values)


@dataclass(frozen=True, eq=False, repr=False)
class Forest:
    """It is safe to use from several threads. Margins are the same to the bit on every device."""

    features: tuple[str, ...]
    """Those that some split uses."""
    trees: Trees
    base: NDArray[Any]
    """Each output's margin before the first tree. Leaves are summed in its dtype."""
    link: Link
    _prepared: dict[Backend, tuple[Any, Array]] = field(default_factory=dict)

    @classmethod
    def of(cls, trees: Sequence[Tree], bins: Bins, base: NDArray[Any], link: Link) -> "Forest":
        names = list(bins)
        laid_out, used = lay_out(trees, [feature.num_codes for feature in bins.values()], base)
        return cls(tuple(names[place] for place in used), laid_out, base, link)

    @property
    def nbytes(self) -> int:
        """With what a backend prepares."""
        return 2 * sum(array.nbytes for array in self.trees) + _PREPARED_TREE_BYTES * len(self.trees.outputs)

    def scores(self, backend: Backend, columns: Sequence[Array], margin: bool, start: Array | None = None) -> Array:
        """Outputs by rows, from the codes of `features`. `start` has a margin for each row, in place of `base`."""
        if backend not in self._prepared:
            base = backend.upload(self.base[:, None])
            self._prepared[backend] = _prepare_trees(backend, self.trees), base
        prepared, base = self._prepared[backend]
        margins = backend.xp.empty((len(base), len(columns[0])), base.dtype)
        margins[:] = base if start is None else start
        add_leaves(backend, prepared, columns, margins)
        return margins if margin else self.link(backend, margins)

    def __reduce__(self) -> tuple[Any, ...]:
        return Forest, (self.features, self.trees, self.base, self.link)


def _prepare_trees(backend: Backend, trees: Trees) -> Any:
    """Lay trees out for `add_leaves`. The result is reused for many batches, and by several threads."""
    if not isinstance(backend, CudaBackend):
        from coltile.models.forest.kernels import Prepared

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
        _add_leaves_on_cpu(prepared, columns, totals)
    elif totals.size:
        nodes, sets, values, roots, outputs = prepared
        table = backend.table([(backend.address(column), column.itemsize) for column in columns])
        width, rows = values.shape[1], totals.shape[1]
        args = (nodes, sets, values, width, roots, outputs, len(outputs), table, totals, rows)
        backend.launch(ADD_LEAVES[values.itemsize], ceil_div(rows, backend.block_threads), 0, *args)


def _add_leaves_on_cpu(prepared: Any, columns: Sequence[NDArray[Any]], totals: NDArray[Any]) -> None:
    from coltile.models.forest import kernels

    rows, splits = totals.shape[1], len(prepared.trees.nodes) // 2
    if rows <= _FEW_ROWS:
        kernels.add_to_few_rows(prepared, columns, totals)
    elif _KERNELS.pay_off(splits * (_PLAIN_SPLIT_SECONDS + rows * _PLAIN_ROW_SECONDS)):
        kernels.add_to_batch(prepared, columns, totals)
    else:
        _add_plainly(prepared.trees, columns, totals)


def _add_plainly(trees: Trees, columns: Sequence[NDArray[Any]], totals: NDArray[Any]) -> None:
    """All rows are tested at each split, parents first, and those that are at the split move on."""
    for (root, stop), first_output in zip(pairwise(trees.roots.tolist()), trees.outputs.tolist(), strict=True):
        reached = np.zeros(totals.shape[1], np.min_scalar_type(stop - root))
        for node, (feature, first, count, child) in enumerate(trees.nodes[root:stop].tolist()):
            if step := child - root - node:
                inside = _is_inside(columns[feature], first, count, trees.sets)
                reached += (reached == node).view(np.uint8) * (inside.view(np.uint8) + reached.dtype.type(step))
        for output, values in enumerate(trees.values[root:stop].T, first_output):
            totals[output] += values[reached]


def _is_inside(codes: NDArray[Any], first: int, count: int, sets: NDArray[np.uint8]) -> NDArray[np.bool_]:
    if first >= 0:
        return (codes >= first) & (codes < first + count)
    members = np.zeros(count + 1, np.bool_)
    members[:count] = np.unpackbits(sets[~first:][: count // 8 + 1], count=count, bitorder="little")
    return np.asarray(members.take(codes, mode="clip"))
