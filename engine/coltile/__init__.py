"""Bin tables larger than memory once, slice them any way, and train from them, on Dask."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from coltile.cluster.hooks import register_hooks
from coltile.errors import ColtileError, ColtileWarning
from coltile.version import __version__

if TYPE_CHECKING:
    from coltile.binning.histograms import Histogram
    from coltile.columns.column import Column
    from coltile.columns.layout import Matrix
    from coltile.dataset import Dataset, concat
    from coltile.expr import Expr, col, when
    from coltile.interop.importing import import_model
    from coltile.models.model import Model, load_model
    from coltile.readers import (
        compact_store,
        from_arrow,
        from_dask,
        from_numpy,
        import_arrow,
        import_csv,
        open_store,
        read_delta,
        read_parquet,
    )
    from coltile.table.column_store import ColumnStore
    from coltile.training.builtin import train
    from coltile.training.validation import CrossValidation, cv
    from coltile.types.bins import Bins

__all__ = [
    "Bins",
    "ColtileError",
    "ColtileWarning",
    "Column",
    "ColumnStore",
    "CrossValidation",
    "Dataset",
    "Expr",
    "Histogram",
    "Matrix",
    "Model",
    "__version__",
    "col",
    "compact_store",
    "concat",
    "cv",
    "from_arrow",
    "from_dask",
    "from_numpy",
    "import_arrow",
    "import_csv",
    "import_model",
    "load_model",
    "open_store",
    "read_delta",
    "read_parquet",
    "train",
    "when",
]

# Names are imported on first use, so that the command line can start without NumPy, pyarrow and Dask.
_HOMES = {
    "Bins": "types.bins",
    "Column": "columns.column",
    "ColumnStore": "table.column_store",
    "CrossValidation": "training.validation",
    "Dataset": "dataset",
    "Expr": "expr",
    "Histogram": "binning.histograms",
    "Matrix": "columns.layout",
    "Model": "models.model",
    "col": "expr",
    "compact_store": "readers",
    "concat": "dataset",
    "cv": "training.validation",
    "from_arrow": "readers",
    "from_dask": "readers",
    "from_numpy": "readers",
    "import_arrow": "readers",
    "import_csv": "readers",
    "import_model": "interop.importing",
    "load_model": "models.model",
    "open_store": "readers",
    "read_delta": "readers",
    "read_parquet": "readers",
    "train": "training.builtin",
    "when": "expr",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'coltile' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"coltile.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)


# Not left to the first job: a worker can be handed a store before it has run any task of ours.
register_hooks()
