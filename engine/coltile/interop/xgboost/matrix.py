"""Build an XGBoost matrix that has exactly our bins."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coltile.cluster.surroundings import scratch_folder
from coltile.columns.concat import check_same_rows
from coltile.devices import Backend, backend_for
from coltile.errors import ArgumentError, StorageError, optional_module
from coltile.models.formats import trainer_names
from coltile.training.inputs import Inputs, bin_count, missing_position, position_dtype, positions
from coltile.training.placement import Footprint
from coltile.training.rows import Reading, query_weights
from coltile.types.bins import Bins

xgb = optional_module("xgboost", "xgboost")
sparse = optional_module("scipy.sparse", "xgboost")
RELEASE = tuple(map(int, xgb.__version__.split(".")[:2]))

Arrays = dict[str, Any]
"""One batch, as the arguments of XGBoost's `input_data`."""

_FIELDS = {"label": "label", "weight": "weight", "offset": "base_margin"}


def max_bin(bins: Bins) -> int:
    """XGBoost's default wherever that is enough, since a matrix and its training must agree on it."""
    return max([256, *(bin_count(feature) for feature in bins.values() if not feature.nominal)])


def xgboost_device(backend: Backend) -> str:
    """Where XGBoost can take a backend's arrays. Some of its builds have no CUDA."""
    return backend.device if backend.device == "cpu" or xgb.build_info()["USE_CUDA"] else "cpu"


def cache_folder(external_memory: bool | str | os.PathLike[str]) -> str | None:
    """Where external memory goes: None for nowhere, and "" for each process's temporary folder."""
    if isinstance(external_memory, bool):
        return "" if external_memory else None
    if not isinstance(external_memory, str | os.PathLike):
        raise ArgumentError(f"external_memory must be True, False or a folder, not {external_memory!r}")
    return os.fspath(external_memory)


@dataclass(frozen=True)
class Builder:
    """How the matrices of one training are built."""

    inputs: Inputs
    device: str
    cache: str | None
    threads: int | None

    def footprint(self, outputs: int) -> Footprint:
        bins = self.inputs.bins
        if self.device != "cpu":
            # A card that runs out of memory is an error, and ends no process.
            return Footprint("XGBoost", 0, 0)
        if self.cache is not None:
            return Footprint("XGBoost", 36 + 13 * outputs, 20 + 6 * outputs)
        matrix_bytes = 20 + 3 * len(bins) * position_dtype(bins).itemsize
        remedy = "take fewer rows or features, give it more memory, or use external_memory=True"
        return Footprint("XGBoost", matrix_bytes + 13 * outputs, matrix_bytes + 6 * outputs, 4, remedy)

    def build(self, reading: Reading, ref: Any = None) -> Any:
        """An evaluation matrix needs the training matrix as `ref`."""
        matrix = self._of_rows(reading, ref)
        # XGBoost has an allocator of its own, and cannot have what CuPy's pool keeps.
        backend_for(self.device).trim(0)
        if reading.queries is not None and reading.rows:
            check_same_rows([matrix.num_row(), reading.rows])
            weights = None if self.inputs.weight is None else self._query_weights(matrix, reading.queries)
            matrix.set_info(group=reading.queries, weight=weights)
        return matrix

    def _query_weights(self, matrix: Any, sizes: NDArray[np.int64]) -> Any:
        if (by_query := query_weights(matrix.get_weight(), sizes)) is None:
            raise ArgumentError(
                f"XGBoost weighs whole queries: give all rows of one {self.inputs.group!r} "
                f"the same {self.inputs.weight!r}"
            )
        return by_query

    def _of_rows(self, reading: Reading, ref: Any) -> Any:
        bins, backend = self.inputs.bins, backend_for(xgboost_device(backend_for(self.device)))
        options: dict[str, Any] = {"max_bin": max_bin(bins), "nthread": self.threads, "enable_categorical": True}
        split = self._cache_split(backend, reading.rows) if ref is None else {}
        if ref is None:
            ref = xgb.QuantileDMatrix(_every_code(bins), **feature_info(bins), **options)
        options |= {"ref": ref, "missing": missing_position(bins)}
        arrays = partial(_arrays, reading, self.inputs, backend)
        with backend.activate():
            if self.cache is None:
                return self._in_memory(arrays, backend, options)
            folder = self._new_folder()
            try:
                feed = _Feed(arrays, backend, os.path.join(folder, "pages"))
                matrix = xgb.ExtMemQuantileDMatrix(feed, **options, **split)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        # Attributes are dropped after the matrix is freed, when XGBoost has done with its files.
        matrix._coltile_folder = owner = _Owner()
        weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
        return matrix

    def _cache_split(self, backend: Backend, rows: int) -> dict[str, float]:
        """Up to half of a card. For its `ref`, XGBoost would leave a training matrix wholly on the host."""
        if backend.card_bytes is None:
            return {}
        cache_bytes = max(rows, 1) * len(self.inputs.bins) * position_dtype(self.inputs.bins).itemsize
        return {"cache_host_ratio": max(1 - backend.card_bytes / 2 / cache_bytes, 0.0)}

    def _in_memory(self, arrays: Callable[[], Iterable[Arrays]], backend: Backend, options: dict[str, Any]) -> Any:
        if backend.device != "cpu":
            return xgb.QuantileDMatrix(_Feed(arrays, backend, None), **options)
        # XGBoost makes three passes. On the host, the codes are a fraction of its matrix: keep them until then.
        kept = list(arrays())
        try:
            return xgb.QuantileDMatrix(_Feed(lambda: kept, backend, None), **options)
        finally:
            kept.clear()

    def _new_folder(self) -> str:
        try:
            return tempfile.mkdtemp(prefix="coltile-", dir=self.cache or scratch_folder())
        except OSError as error:
            raise StorageError(f"cannot use {self.cache!r} for external memory: {error.strerror}") from error


class _Owner:
    """An object whose end removes a folder."""


def feature_info(bins: Bins) -> dict[str, list[str]]:
    return {
        "feature_names": list(trainer_names(bins, "xgboost").values()),
        "feature_types": ["c" if feature.nominal else "q" for feature in bins.values()],
    }


def _every_code(bins: Bins) -> Any:
    """A sparse matrix that has each feature's codes less one, once each. XGBoost cuts at every one."""
    counts = [bin_count(feature) for feature in bins.values()]
    rows = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
    return sparse.csc_matrix((rows.astype(np.float32), rows, np.cumsum([0, *counts]))).tocsr()


def _arrays(reading: Reading, inputs: Inputs, backend: Backend) -> Iterator[Arrays]:
    info, empty = feature_info(inputs.bins), True
    for batch in filter(lambda batch: batch.rows, reading.batches()):
        batch, empty = batch.to_backend(backend), False
        targets = {_FIELDS[role]: values for role, values in inputs.targets(batch).items()}
        yield {"data": positions(batch, inputs.bins), **_with_bounds(targets, inputs), **info}
    if empty:
        # XGBoost learns the number of features from the first batch.
        data = backend.xp.empty((0, len(inputs.bins)), position_dtype(inputs.bins))
        labels = backend.xp.empty((0, len(inputs.labels)), np.float32)
        yield {"data": data, **_with_bounds({"label": labels}, inputs), **info}


def _with_bounds(targets: Arrays, inputs: Inputs) -> Arrays:
    if inputs.bounds:
        targets["label_lower_bound"], targets["label_upper_bound"] = targets.pop("label").T.copy()
    return targets


class _Feed(xgb.DataIter):  # type: ignore[misc,name-defined]
    """Gives XGBoost one batch at a time, in each of its passes."""

    def __init__(self, arrays: Callable[[], Iterable[Arrays]], backend: Backend, cache_prefix: str | None) -> None:
        super().__init__(cache_prefix, on_host=backend.device != "cpu")
        self._arrays = arrays
        self._pass: Iterator[Arrays] | None = None

    def reset(self) -> None:
        self._pass = None

    def next(self, input_data: Callable[..., None]) -> bool:
        if self._pass is None:
            self._pass = iter(self._arrays())
        if (arrays := next(self._pass, None)) is not None:
            input_data(**arrays)
        return arrays is not None
