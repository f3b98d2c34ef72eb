"""A plan's partitions as Dask's own collections: delayed matrices, a frame and an array."""

import math
import uuid
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import numpy as np
import pyarrow as pa
from dask.delayed import Delayed
from dask.task_spec import Alias
from dask.utils import key_split

from coltile.cluster.graphs import Graph
from coltile.cluster.query import Query
from coltile.columns.batch import Batch, empty_batch
from coltile.columns.layout import Matrix, matrix_dtype
from coltile.devices import Array, backend_for
from coltile.errors import ArgumentError, optional_module
from coltile.jobs.histogram import confirmed
from coltile.jobs.hold import Hold, as_store
from coltile.plan.cost import WORD_BYTES
from coltile.plan.values import for_export
from coltile.table.column_store import ColumnStore
from coltile.table.exchange import Export, noted_recipes
from coltile.types.dtypes import kind_of
from coltile.types.layouts import Layout
from coltile.types.lineage import Recipe
from coltile.types.schema import Schema

_UNORDERED_SHUFFLES = {"diskshuffle", "shuffle-barrier"}
"""The names of tasks that only those have."""


def _matrix(order: str, dtype: np.dtype[Any], batch: Batch) -> Matrix:
    return ColumnStore(batch).to_layout(order, dtype=dtype)


def _matrix_row_bytes(schema: Schema, order: str, dtype: np.dtype[Any]) -> int:
    """A row of the matrix with its padding, and of the columns once they are cast."""
    columns = len(schema.types)
    return (Layout(order, 32, columns).size // 32 + columns) * dtype.itemsize


def delayed(query: Query, sink: Hold) -> tuple[list[Delayed], tuple[range, ...]]:
    """What the sink makes of each partition, and the partitions' spans."""
    runner = query.runner()
    graph, schedule = Graph(sink.name, runner.resources.threads), sink.schedule(runner)
    return [graph.delayed(key) for key in graph.feed(sink, schedule.partitions())], schedule.spans


def stores(query: Query) -> list[Delayed]:
    return delayed(query, Hold("load", as_store(confirmed(query.runner()).unresolved)))[0]


def matrices(query: Query, order: str, dtype: Any) -> list[Delayed]:
    dtype = matrix_dtype(query.schema, dtype)
    row_bytes = _matrix_row_bytes(query.schema, order, dtype)
    return delayed(query, Hold("layout", partial(_matrix, order, dtype), row_bytes))[0]


def _rows(dtype: np.dtype[Any], batch: Batch) -> Array:
    # On the host, since distributed cannot move a bare CuPy array without RMM or Numba's CUDA target.
    matrix = _matrix("row", dtype, batch)
    return batch.backend.download(matrix.data).reshape(matrix.shape)


def array(query: Query) -> Any:
    import dask.array

    dtype, columns = matrix_dtype(query.schema, None), len(query.schema.types)
    row_bytes = _matrix_row_bytes(query.schema, "row", dtype)
    parts, spans = delayed(query, Hold("to-array", partial(_rows, dtype), row_bytes))
    lengths = [len(span) if query.plan.exact else math.nan for span in spans]
    name = f"coltile-array-{uuid.uuid4().hex}"
    graph: dict[Any, Any] = {}
    for place, part in enumerate(parts):
        graph |= {**part.dask, (name, place, 0): Alias((name, place, 0), part.key)}
    return dask.array.Array(graph, name, (tuple(lengths), (columns,)), meta=np.empty((0, 0), dtype))


def _frame(export: Export, batch: Batch) -> Any:
    return pandas_frame(export(batch))


def pandas_frame(table: pa.Table) -> Any:
    """Integers and booleans get pandas' nullable types, so that every partition has the same ones."""
    pandas = optional_module("pandas", "dataframe")
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        nullable = None
        if not pa.types.is_dictionary(column.type):
            spelling = str(column.type).replace("u", "U").replace("int", "Int")
            nullable = {"bool": "boolean", "int": spelling}.get(kind_of(column.type))
        mapper = None if nullable is None else {column.type: pandas.api.types.pandas_dtype(nullable)}.get
        # A view of Arrow's memory could not be written to.
        columns[name] = column.to_pandas(types_mapper=mapper, date_as_object=False).copy()
    return pandas.DataFrame(columns, index=pandas.RangeIndex(table.num_rows), copy=False)


def dataframe(query: Query) -> Any:
    frames = optional_module("dask.dataframe", "dataframe")
    # Each value is there in Arrow and in pandas, as up to a word and a mask.
    row_bytes = 2 * (WORD_BYTES + 1) * len(query.schema.types)
    query = replace(query, plan=for_export(query.plan))
    to_frame = partial(_frame, export := Export(query.schema))
    parts, _ = delayed(query, Hold("to-frame", to_frame, row_bytes))
    meta = frames.utils.clear_known_categories(to_frame(empty_batch(query.schema, backend_for("cpu"))))
    # Dask takes every column of objects for text.
    has_objects = any(kind_of(type) in ("time", "binary") for type in export.schema.types)
    with dask.config.set({"dataframe.convert-string": False} if has_objects else {}):
        frame = frames.from_delayed(parts, meta=meta, verify_meta=False)
    vars(frame)["_coltile_recipes"] = frame.expr, noted_recipes(export.schema)
    return frame


def partitions_of(frame: Any) -> list[Delayed]:
    """Those of a Dask frame. Folds go by row numbers, so every job must find the rows in the same order."""
    # Dask's other shuffles give rows in the order in which they happen to arrive.
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        partitions: list[Delayed] = frame.to_delayed()
    if partitions and not _UNORDERED_SHUFFLES.isdisjoint(map(key_split, partitions[0].dask)):
        raise ArgumentError(
            "this Dask frame is shuffled by 'disk' or 'p2p', so each job would find its rows in another order: "
            "persist() it first, or pass shuffle_method='tasks' to the step that shuffles, such as drop_duplicates"
        )
    return partitions


def frame_recipes(frame: Any) -> dict[str, Recipe]:
    """The recipes of what `dataframe` gave, unless a column has been assigned to since."""
    expr, recipes = vars(frame).get("_coltile_recipes", (None, {}))
    return recipes if recipes and expr is frame.expr else {}
