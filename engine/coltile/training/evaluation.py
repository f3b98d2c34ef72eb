"""`Model.evaluate`, and the importance of features by shuffling. A Model imports this only when it is asked."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from coltile.binning.names import readable
from coltile.columns.arrow import column_from_arrow
from coltile.dataset import Dataset, query_of
from coltile.devices import backend_for
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.expr import bind, col
from coltile.jobs.evaluate import SEGMENT, Cell, FindSegments, Measure
from coltile.jobs.runner import Runner
from coltile.models.file import Trained
from coltile.models.metrics import Ndcg
from coltile.models.objectives import chosen_metrics, task_of
from coltile.models.preparation import Preparation
from coltile.models.scorer import Scorer
from coltile.models.tables import BIN_FIRST, check_scorable
from coltile.models.targets import check_numbers
from coltile.plan import building
from coltile.plan.values import has_values, unbinned, without_raw
from coltile.training.features import Columns
from coltile.training.inputs import GROUP, require_dataset
from coltile.training.scoring import with_features
from coltile.training.survey import survey
from coltile.types.bins import Bins
from coltile.types.scalars import comparable
from coltile.types.schema import as_names

_WHAT = "the data to evaluate"


class Measured(NamedTuple):
    """What is needed of a Model."""

    trained: Trained
    margins: Scorer
    predictions: Scorer


class Evaluation:
    """A model, its metrics and the rows that have a label. Making one checks them all, and reads no row."""

    def __init__(
        self,
        model: Measured,
        ds: Dataset,
        label: str,
        metrics: Any,
        weight: str | None,
        group: str | None,
        prepared: bool | None,
    ) -> None:
        require_dataset(ds, _WHAT)
        labels = {name: each for name, each in model.trained.labels.items() if name in as_names(label)}
        ds = with_features(ds, Preparation(model.trained.recipes), prepared, labels)
        trained, schema = model.trained, query_of(ds).schema
        task = task_of(trained, model.margins.outputs)
        chosen = chosen_metrics(trained, task, metrics, group is not None)
        roles = Columns(label, None, weight, group, trained.offsets).with_bins(Bins({}))
        if len(roles.labels) > 1:
            raise ArgumentError(f"a metric takes one label, not {len(roles.labels)}")
        (label,), self._roles = roles.labels, replace(roles, classes=trained.classes)
        roles.refuse_as_features(trained.bins)
        roles.check_targets(schema)
        check_scorable(schema, trained.bins, trained.offsets, None, BIN_FIRST)
        type = bind(col(label), schema).type
        if trained.classes is None:
            check_numbers("label", label, type)
        elif not comparable(type, trained.classes.type):
            raise ColumnTypeError(f"the label {label!r} has type {type}, but the classes {trained.classes.type}")
        self._ds = ds.filter(~col(label).is_null())
        # Bins that do not fit the columns are refused here.
        self._ds.bin(trained.bins)
        queries = GROUP if any(isinstance(metric, Ndcg) for metric in chosen) else None
        self._sink = Measure(
            model.margins, model.predictions, chosen, task, trained.classes, label, weight, queries
        )

    def table(self, by: str | None) -> pa.Table:
        """A row for all rows, or for each segment."""
        names = ["rows", *(metric.name for metric in self._sink.metrics)]
        if by is None:
            runner, rows, columns = self._runner(self._ds), {Cell(): self._count()}, {}
        else:
            if as_names([by])[0] in names:
                raise ArgumentError(f"the result has a column {by!r} of its own: rename() the one of the segments")
            runner, rows, values = self._segments(by)
            columns = {by: values}
        found = replace(self._sink, has_segments=by is not None).values(runner, rows)
        columns["rows"] = pa.array(rows.values(), pa.int64())
        for place, name in enumerate(names[1:]):
            columns[name] = pa.array([found[cell][place] for cell in rows], pa.float64(), from_pandas=True)
        return pa.table(columns)

    def losses(self) -> tuple[str, dict[str, float]]:
        """The first metric, and for each feature of the trees how much worse it is when that is shuffled."""
        metric, bins = self._sink.metrics[0], self._sink.margins.bins
        runner, rows = self._runner(self._ds), self._count()
        histogram: Mapping[str, Any] = self._ds.bin(bins).histogram(list(bins)) if bins else {}
        sink = replace(self._sink, metrics=[metric], code_counts={name: histogram[name].counts for name in bins})
        found = sink.values(runner, {Cell(shuffled=name): rows for name in (None, *bins)})
        sign, (usual,) = -1 if metric.greater_is_better else 1, found[Cell()]
        if usual != usual:
            raise ArgumentError(f"these rows do not define {metric.name}: give both classes some with a weight")
        return metric.name, {name: sign * (found[Cell(shuffled=name)][0] - usual) for name in bins}

    def _count(self) -> int:
        if not (rows := self._ds.count()):
            raise self._no_rows()
        return rows

    def _no_rows(self) -> ArgumentError:
        return ArgumentError(f"{_WHAT} has no row with a value of the label {self._sink.label!r}")

    def _segments(self, by: str) -> tuple[Runner, dict[Cell, int], pa.Array]:
        """In the order of their values. A column whose codes hide its values goes by its bins."""
        plan = query_of(self._ds).plan
        plan.schema.type_of(by)
        by_bins = not (has_values(plan, by) or plan.schema.has_raw(by))
        runner = self._runner(self._ds.with_columns(**{SEGMENT: col(by).codes() if by_bins else col(by)}))
        (segments,) = Runner(runner.plan, (), runner.executor).merged(FindSegments(by))
        if segments is None:
            raise self._no_rows()
        order = pc.array_sort_indices(segments.values).to_numpy()
        if by_bins and not segments.values[order[0]].as_py():
            order = order[[*range(1, len(order)), 0]]
        values = segments.values.take(order)
        if by_bins:
            codes = column_from_arrow(values, values.type, backend_for("cpu"))
            values = readable(codes, plan.schema.bins[by], plan.schema.lineage_of(by))
        return runner, {Cell(int(segments.keys[place])): int(segments.rows[place]) for place in order}, values

    def _runner(self, ds: Dataset) -> Runner:
        roles = self._roles
        if self._sink.group is not None:
            # It refuses a query whose rows lie apart.
            survey(roles.select(self._ds, _WHAT), roles, _WHAT)
            ds = ds.with_columns(**{GROUP: col(roles.group or "")})
        query = query_of(ds)
        plan = building.bin(unbinned(query.plan, [name for _, name in roles.roles]), self._sink.margins.bins)
        return replace(query, plan=without_raw(plan)).runner(self._sink.reads)
