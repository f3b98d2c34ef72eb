"""Score a Dataset, or measure a model on it, in a job. A Model imports this, and Dask, only when given one."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from coltile.binning.names import readable
from coltile.columns.arrow import column_from_arrow
from coltile.columns.batch import Batch
from coltile.dataset import Dataset, query_of
from coltile.devices import backend_for
from coltile.errors import ArgumentError, ColumnTypeError
from coltile.expr import bind, col
from coltile.jobs import hold
from coltile.jobs.evaluate import SEGMENT, Cell, FindSegments, Measure
from coltile.jobs.runner import Runner
from coltile.models.file import Trained
from coltile.models.formats import objective_name
from coltile.models.metrics import Metric, MetricOptions, Ndcg, metrics_for
from coltile.models.model import Model, trained_of
from coltile.models.preparation import Preparation
from coltile.models.scorer import Scorer, by_rows
from coltile.models.tables import BIN_FIRST, check_scorable
from coltile.models.targets import check_numbers
from coltile.plan import building, scoring
from coltile.plan.cost import WORD_BYTES
from coltile.plan.steps import MarkCodes
from coltile.plan.values import has_values, unbinned, without_raw
from coltile.training.features import Columns
from coltile.training.inputs import GROUP, require_dataset
from coltile.training.rows import checked_rows
from coltile.types.bins import Bins
from coltile.types.lineage import Recipe
from coltile.types.scalars import comparable
from coltile.types.schema import as_names

SAME_STEPS = "make these rows from the source's by the same steps as the model's training rows"
"""The advice where there is no `prepared` to pass."""
_WHAT = "the data to evaluate"
_OBJECTIVES = {
    "binary": "binary cross_entropy binary:logistic reg:logistic Logloss CrossEntropy Focal",
    "multiclass": "multiclass multiclassova multi:softprob MultiClass MultiClassOneVsAll",
    "class scores": "multi:softmax",
    "scores": "binary:logitraw binary:hinge",
    "ranking": "lambdarank rank_xendcg rank:ndcg rank:map rank:pairwise YetiRank YetiRankPairwise PairLogit "
    "PairLogitPairwise QueryRMSE QuerySoftMax QueryCrossEntropy LambdaMart StochasticRank StochasticFilter",
    "survival": "survival:cox survival:aft Cox SurvivalAft",
}
_TASK_OF = {name: task for task, names in _OBJECTIVES.items() for name in names.split()}
_DEFAULT_METRICS = {
    "binary": "binary_logloss,auc",
    "multiclass": "multi_logloss,multi_error",
    "class scores": "multi_error",
    "scores": "auc",
    "ranking": "ndcg@10",
    "regression": "rmse,l1",
}
_SETTINGS = {"quantile": "alpha", "huber": "alpha", "tweedie": "tweedie_variance_power"}
"""The metrics that depend on a parameter."""


def with_features(
    ds: Dataset, preparation: Preparation, prepared: bool | None = None, labels: Mapping[str, Recipe] | None = None
) -> Dataset:
    """And with those of `labels` made that it has raw. The Dataset itself, if it has them all."""
    query = query_of(ds)
    preparation = preparation.with_labels(labels, query.schema) if labels else preparation
    plan = scoring.with_features(query.plan, preparation, prepared)
    return ds if plan is query.plan else Dataset(replace(query, plan=plan))


def marked(ds: Dataset, bins: Bins) -> Dataset:
    """With the features that are not binned taken for codes."""
    query = query_of(ds)
    step = MarkCodes({name: feature for name, feature in bins.items() if name not in query.schema.bins})
    return Dataset(replace(query, plan=query.plan.then(step, query.schema.binned(step.bins))))


def predict(
    model: Model,
    ds: Dataset,
    preparation: Preparation,
    margin: bool,
    binned: bool | None,
    contribs: bool,
    prepared: bool | None,
) -> NDArray[Any]:
    ds, offsets = with_features(ds, preparation, prepared), trained_of(model).offsets
    check_scorable(query_of(ds).schema, model.bins, offsets, binned)
    ds = marked(ds, model.bins) if binned else ds
    if contribs:
        return _contributions(ds, trained_of(model).bins, offsets, model._adapter.contributions)
    return _predictions(ds, model._scorer(margin))


def _predictions(ds: Dataset, scorer: Scorer) -> NDArray[Any]:
    query, names = query_of(ds), [f"\0score {output}" for output in range(scorer.outputs)]
    # Like the array that it returns, the model is the caller's, and lies outside the budget.
    plan = scoring.scored(query.plan, replace(scorer, model_bytes=0), names)
    runner = replace(query, plan=building.select(plan, names)).runner()
    return by_rows(np.concatenate(hold.collect(runner, partial(_on_host, names)), axis=1))


def _on_host(names: Sequence[str], batch: Batch) -> NDArray[Any]:
    with batch.backend.activate():
        return np.stack([batch.backend.download(batch.column(name).values) for name in names])


def _contributions(ds: Dataset, bins: Bins, offsets: Sequence[str], explain: Callable[..., Any]) -> NDArray[Any]:
    query = query_of(ds.bin(bins).select(*bins, *offsets))
    # They are held in chunks and joined. With no batch, `explain` gives just their shape.
    sink = hold.Hold("explain", explain, 2 * WORD_BYTES * math.prod(explain().shape[1:]))
    return np.concatenate(hold.converted(replace(query, plan=unbinned(query.plan, offsets)).runner(), sink))


class Evaluation:
    """A model, its metrics and the rows that have a label. Making one checks them all, and reads no row."""

    def __init__(
        self,
        model: Model,
        ds: Dataset,
        label: str,
        metrics: Any,
        weight: str | None,
        group: str | None,
        prepared: bool | None,
        by: str | None = None,
    ) -> None:
        require_dataset(ds, _WHAT)
        trained, margins = trained_of(model), model._scorer(True)
        labels = {name: each for name, each in trained.labels.items() if name in (*as_names(label), weight)}
        preparation, given = Preparation(trained.recipes), query_of(ds).schema
        self._by = self._segment = None if by is None else as_names([by])[0]
        if by in given.types and by in preparation.with_labels(labels, given).expressions(given, prepared):
            # Segments go by the column as the rows have it, not by the feature that is about to take its place.
            ds, self._segment = ds.with_columns(**{SEGMENT: col(by)}), SEGMENT
        ds = with_features(ds, preparation, prepared, labels)
        schema, task = query_of(ds).schema, _task_of(trained, margins.outputs)
        chosen = _chosen_metrics(trained, task, metrics, group is not None)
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
        self._sink = Measure(margins, model._scorer(False), chosen, task, trained.classes, label, weight, queries)

    def table(self) -> pa.Table:
        """A row for all rows, or for each segment."""
        names = ["rows", *(metric.name for metric in self._sink.metrics)]
        if (by := self._by) is None:
            runner, rows, columns = self._runner(self._ds), {Cell(): self._count()}, {}
        else:
            if by in names:
                raise ArgumentError(f"the result has a column {by!r} of its own: rename() the one of the segments")
            runner, rows, values = self._segments(self._segment or by)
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
        (segments,) = Runner(runner.plan, (), runner.executor).merged(FindSegments(self._by or by))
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
            checked_rows(roles.select(self._ds, _WHAT), roles, _WHAT)
            ds = ds.with_columns(**{GROUP: col(roles.group or "")})
        query = query_of(ds)
        plan = building.bin(unbinned(query.plan, [name for _, name in roles.roles]), self._sink.margins.bins)
        return replace(query, plan=without_raw(plan)).runner(self._sink.reads)


def _task_of(trained: Trained, outputs: int) -> str:
    """What the predictions are, in the terms of `metrics_for`. `outputs` counts a row's margins."""
    name = objective_name(trained)
    task = _TASK_OF.get(name, "class scores" if name == "custom" and outputs > 1 else "regression")
    if task == "survival" or (outputs > 1 and task not in ("multiclass", "class scores")):
        cause = "times that may be censored" if task == "survival" else f"{outputs} values for each row"
        raise ArgumentError(f"no metric fits a model that predicts {cause}: measure what predict() gives")
    return task


def _chosen_metrics(trained: Trained, task: str, wanted: Any, has_group: bool) -> list[Metric]:
    """From a name, a function or a list of those, or None for the task's own."""
    tasks = [task]
    if task == "regression" and objective_name(trained) == "custom":
        tasks.append("scores")
    if has_group and task not in ("multiclass", "class scores"):
        tasks.append("ranking")
    if wanted is None:
        wanted = "cross_entropy" if task == "binary" and trained.classes is None else _DEFAULT_METRICS[task]
    if isinstance(wanted, str):
        wanted = wanted.split(",")
    listed = list(wanted) if isinstance(wanted, list | tuple) else [wanted]
    metrics = [metric for each in listed for metric in _with_setting(trained, tasks, each)]
    names = [metric.name for metric in metrics]
    if not names or len(set(names)) < len(names):
        raise ArgumentError(f"metrics must name at least one metric, and each only once, not {names}")
    if not has_group and (ranking := [name for name in names if name.startswith("ndcg@")]):
        raise ArgumentError(f"{ranking[0]} is a mean over queries: name their column as the group")
    return metrics


def _with_setting(trained: Trained, tasks: list[str], wanted: Any) -> list[Metric]:
    """A metric's parameter follows a colon, unless the model has it, as LightGBM's and the built-in ones do."""
    name, _, given = wanted.strip().lower().partition(":") if isinstance(wanted, str) else ("", "", "")
    if name not in _SETTINGS or "regression" not in tasks:
        gains = tuple(_parameter(trained, "label_gain")) or MetricOptions.label_gain
        return metrics_for(tasks, wanted, MetricOptions(label_gain=gains))
    setting = _SETTINGS[name]
    try:
        (value,) = [float(given)] if given else _parameter(trained, setting)
    except ValueError:
        value = float("nan")
    if not {"quantile": 0 < value < 1, "huber": value > 0, "tweedie": 1 <= value < 2}[name]:
        example = f"{name}:{getattr(MetricOptions, setting)}"
        raise ArgumentError(f"the metric {wanted!r} needs a possible {setting} after a colon, as in {example!r}")
    options: dict[str, Any] = {setting: value}
    (metric,) = metrics_for(tasks, name, MetricOptions(**options))
    return [replace(metric, name=f"{name}:{given}" if given else name)]


def _parameter(trained: Trained, name: str) -> Sequence[float]:
    """The numbers that the training had for it. Empty if the model does not say."""
    saved = re.search(rf"^\[{name}: ([-+.,e\d]+)\]$", trained.text, re.MULTILINE)
    return list(map(float, saved[1].split(","))) if saved else trained.metric_parameters.get(name, ())


def metric_parameters(options: MetricOptions, used: Collection[str]) -> dict[str, list[float]]:
    """Those that a built-in model keeps. `used` names its objective and metrics."""
    kept = {setting: [float(getattr(options, setting))] for name, setting in _SETTINGS.items() if name in used}
    if tuple(options.label_gain) != MetricOptions.label_gain:
        kept["label_gain"] = list(map(float, options.label_gain))
    return kept
