"""A trained model with its bins: predicting, saving and loading.

A server imports this file, so Dask and the trainers are imported only where they are needed.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.binning.applying import Binner
from coltile.columns.batch import Batch
from coltile.devices import backend_for
from coltile.errors import ArgumentError, optional_module, warn
from coltile.models.adapter import Adapter
from coltile.models.file import History, Trained, read_model, write_model
from coltile.models.forest import Forest
from coltile.models.formats import objective_name, read_forest, read_gains, reading_trees, trainer_names
from coltile.models.preparation import Preparation
from coltile.models.records import Record, RecordReader, as_batch, as_records
from coltile.models.scorer import ForestScorer, Predictor, Scorer, TrainerScorer, by_rows, score_here
from coltile.models.tables import BIN_FIRST, check_scorable, matrix_tables, schema_of, store_codes, table_codes
from coltile.table.column_store import ColumnStore, held_schema
from coltile.table.matrices import is_matrix
from coltile.types.bins import Bins, recipes_of
from coltile.types.display import Displayed, Summary, for_display, shown_once
from coltile.types.schema import Schema
from coltile.types.text import listed, plural, printable

_PROBE_ROWS = 32

_SHOWN_FEATURES = 20


class Model(Predictor, Displayed):
    """Trees that were trained on codes, by any trainer, and the bins that give those codes."""

    def __init__(self, trained: Trained, is_compared: bool = False) -> None:
        """`is_compared` if `trained` says already whether the forest scores as its trainer does."""
        if of_bins := recipes_of(trained.bins):
            trained = replace(trained, bins=Bins(trained.bins), recipes={**of_bins, **trained.recipes})
        self._trained = trained
        self._is_compared = is_compared or trained.trainer == "coltile"
        self._scorers: dict[bool, Scorer] = {}
        self._preparation = Preparation(trained.recipes)

    @cached_property
    def bins(self) -> Bins:
        """The features, in the booster's order."""
        return Bins(self._trained.bins, self._trained.recipes)

    @property
    def inputs(self) -> list[str]:
        """The columns that raw rows need. The model makes its features and offsets from them."""
        return self._preparation.inputs([*self.bins, *self._trained.offsets])

    @property
    def feature_names(self) -> dict[str, str]:
        """For each feature's column, its name in the booster."""
        return trainer_names(self.bins, self._trained.format)

    @property
    def best_iteration(self) -> int | None:
        """The best round as the trainer counts it, or None without early stopping. Later rounds are dropped."""
        return self._trained.best_iteration

    @property
    def best_score(self) -> float | None:
        """The metric on the last evaluation set, at the model's last round. None without evaluation sets."""
        return self._trained.best_score

    @property
    def classes(self) -> NDArray[Any] | None:
        """A classifier's classes, sorted, or else None. A binary score is that of the second."""
        return None if self._trained.classes is None else self._trained.classes.categories

    @cached_property
    def booster(self) -> Any:
        """The trainer's own model in raw units, or for the built-in trainer a `lightgbm.Booster`.

        Refused if it would score differently. Changing it does not change this Model.
        """
        with reading_trees(self._trained.trainer):
            return self._adapter.in_raw_units()

    def booster_input(self, frame: Any, *, prepared: bool | None = None) -> Any:
        """The features of a raw table, as the pandas frame on which `booster` gives what `predict` does.

        They are made from `inputs` as in `predict`, and `prepared` means what it does there.
        """
        preparation = Preparation({name: each for name, each in self._trained.recipes.items() if name in self.bins})
        if schema_of(frame) is None:
            rows = preparation.of_table(frame, list(self.bins), prepared)
        elif isinstance(frame, ColumnStore):
            rows = preparation.of_store(frame, prepared)
        else:
            from coltile.training import scoring

            rows = scoring.with_features(frame, preparation, prepared)
        ready = self._adapter.input_of(rows, self.feature_names)
        return ready.set_axis(frame.index) if rows is not frame and hasattr(frame, "iloc") else ready

    def predict(
        self,
        data: Any,
        *,
        margin: bool = False,
        binned: bool | None = None,
        contribs: bool = False,
        prepared: bool | None = None,
    ) -> NDArray[Any]:
        """A prediction for each row, in row order. `margin` gives scores from before the link function.

        `contribs` gives SHAP values instead, with a last column for the bias, so that a row sums to its margin.

        A Dataset is scored in a job. A ColumnStore, an Arrow table, a pandas frame or row, a dict or a list of
        dicts is scored here, and one record gives an array of one row. Features are found by name and categories
        by value. A Dataset or ColumnStore knows which columns are binned; all else is taken for raw values
        unless `binned` is true. If a feature has the type of its codes, `binned` must be given.
        A NumPy, CuPy or SciPy matrix has a column for each feature, in the order of `bins`, and then any offsets.
        With `prepared=False` it has those of `inputs`.

        A feature that the rows lack is made from `inputs`. Where one took the place of a column of its name,
        `prepared` says which of the two a table or record has. A Dataset knows, and is raw if it has no record.
        """
        offsets, preparation = self._trained.offsets, self._preparation
        if binned:
            preparation = Preparation({name: each for name, each in preparation.recipes.items() if name in offsets})
        if is_matrix(data):
            return self._predict_matrix(data, margin, binned, contribs, prepared)
        if (records := as_records(data)) is not None:
            return self._predict_records(preparation.of_records(records, prepared), margin, binned, contribs)
        if schema_of(data) is None:
            data = preparation.of_table(data, [*self.bins, *offsets], prepared)
            return self._predict_here(table_codes(data, self.bins, self._binner, binned, offsets), margin, contribs)
        if isinstance(data, ColumnStore):
            data = preparation.of_store(data, prepared)
            check_scorable(held_schema(data), self.bins, offsets, binned)
            return self._predict_here([store_codes(data, self.bins, binned, offsets)], margin, contribs)
        from coltile.training import scoring

        return scoring.predict(self, data, preparation, margin, binned, contribs, prepared)

    def evaluate(
        self,
        ds: Any,
        *,
        label: str,
        metrics: Any = None,
        weight: str | None = None,
        group: str | None = None,
        by: str | None = None,
        prepared: bool | None = None,
    ) -> pa.Table:
        """Metrics of the rows of a Dataset that have a label, from a job: for all, or for each value of `by`.

        `metrics` has LightGBM's names, or functions from margins and labels to a loss for each row. The table has
        `rows` and a column for each metric, which is null where the rows do not define it.
        """
        return for_display(self._evaluation(ds, label, metrics, weight, group, prepared, by).table())

    def importance(
        self,
        ds: Any = None,
        *,
        label: str | None = None,
        metric: Any = None,
        weight: str | None = None,
        group: str | None = None,
        prepared: bool | None = None,
    ) -> pa.Table:
        """A table of `feature` and `importance`, greatest first: each feature's share of the gain.

        With a Dataset and its label, it is how much worse `metric` gets when the feature is shuffled.
        """
        return for_display(self._importance(ds, label, metric, weight, group, prepared)[1])

    def plot_importance(
        self,
        ds: Any = None,
        *,
        label: str | None = None,
        metric: Any = None,
        weight: str | None = None,
        group: str | None = None,
        prepared: bool | None = None,
    ) -> Any:
        """A Matplotlib figure of the leading features in `importance`."""
        quantity, table = self._importance(ds, label, metric, weight, group, prepared)
        return plot_importance(table, quantity)

    def plot_learning_curve(self) -> Any:
        """A Matplotlib figure of the metrics of `evals` after each round."""
        return plot_learning_curve(self._trained.history)

    def _importance(
        self, ds: Any, label: str | None, metric: Any, weight: str | None, group: str | None, prepared: bool | None
    ) -> tuple[str, pa.Table]:
        """With words for what it measures."""
        if ds is not None and label is not None:
            name, losses = self._evaluation(ds, label, metric, weight, group, prepared).losses()
            return f"loss in {name} when shuffled", _ranked({each: losses.get(each, 0.0) for each in self.bins})
        if any(each is not None for each in (ds, label, metric, weight, group)):
            raise ArgumentError("importance by shuffling needs a Dataset and its label: pass both, or nothing")
        quantity = "share of the gain"
        if (sizes := read_gains(self._trained)) is None:
            with reading_trees(self._trained.trainer):
                quantity, sizes = "share of the change in predictions", np.array(self._adapter.own_importances())
        return quantity, _ranked(dict(zip(self.bins, sizes / (sizes.sum() or 1), strict=True)))

    def _evaluation(self, *arguments: Any) -> Any:
        from coltile.training import scoring

        return scoring.Evaluation(self, *arguments)

    def _predict_records(
        self, records: Sequence[Record], margin: bool, binned: bool | None, contribs: bool
    ) -> NDArray[Any]:
        codes, offsets = self._records.read(records, binned)
        if not contribs and isinstance(scorer := self._scorer(margin), ForestScorer):
            return by_rows(scorer.of_codes(codes[self._forest_features], offsets))
        return self._predict_here([as_batch(codes, self.bins, offsets)], margin, contribs)

    def _predict_matrix(
        self, matrix: Any, margin: bool, binned: bool | None, contribs: bool, prepared: bool | None
    ) -> NDArray[Any]:
        may_be_raw = bool(self._trained.recipes) and not binned
        bins = self.bins if contribs or may_be_raw else self._scorer(margin).bins or self.bins
        names = [*self.bins, *self._trained.offsets]
        inputs = self.inputs if may_be_raw else names
        if prepared is None and inputs != names and matrix.shape[1:] == (len(inputs),):
            raise ArgumentError(
                f"the matrix may have the model's inputs ({listed(inputs)}) or its features ({listed(names)}): "
                "pass prepared=False for the inputs, or prepared=True for the features"
            )
        if may_be_raw and prepared is False:
            tables = matrix_tables(matrix, self._trained, inputs, set(inputs))
        else:
            tables = matrix_tables(matrix, self._trained, names, {*bins, *self._trained.offsets})
        if may_be_raw:
            tables = (self._preparation.of_table(each, each.column_names, prepared) for each in tables)
        runs = (table_codes(table, bins, self._binner, binned, self._trained.offsets) for table in tables)
        return np.concatenate([self._predict_here(batches, margin, contribs) for batches in runs])

    def _predict_here(self, batches: Iterable[Batch], margin: bool, contribs: bool) -> NDArray[Any]:
        if contribs:
            return self._adapter.contributions(*batches, threads=0)
        return score_here(self._scorer(margin), batches)

    def _scorer(self, margin: bool) -> Scorer:
        if margin not in self._scorers:
            if self._forest is not None:
                self._scorers[margin] = ForestScorer.of(self._trained, self._forest, margin)
            else:
                score = partial(self._adapter.scores, margin=margin)
                self._scorers[margin] = TrainerScorer.of(self._trained, score, score())
        return self._scorers[margin]

    def _scorer_for(self, schema: Schema, margin: bool) -> Scorer:
        check_scorable(schema, self.bins, self._trained.offsets, None, BIN_FIRST)
        return self._scorer(margin)

    def _output_names(self, outputs: int) -> list[str]:
        classes = [] if self.classes is None else self.classes.tolist()
        return [str(each) for each in (classes if len(classes) == outputs else range(outputs))]

    @cached_property
    def _forest(self) -> Forest | None:
        """None if only the trainer may score the model. Its trees are checked either way."""
        trained = self._trained
        forest = read_forest(trained)
        if forest is None or trained.trainer_only:
            return None
        if self._is_compared or _agrees_with_trainer(forest, trained):
            return forest
        warn(
            f"this release of {trained.trainer} scores the model in a way that coltile does not know, so it has to "
            "do the scoring itself, which is slower: a newer coltile may know it"
        )
        self._trained = replace(trained, trainer_only=True)
        return None

    @cached_property
    def _forest_features(self) -> NDArray[np.intp]:
        """Where the features that the forest uses are among all."""
        used = set(self._scorer(False).bins)
        return np.flatnonzero([name in used for name in self.bins])

    @cached_property
    def _adapter(self) -> Adapter:
        return _adapter_of(self._trained)

    @cached_property
    def _binner(self) -> Binner:
        """Kept, since its search indexes take longer to build than a small table does to score."""
        return Binner(self.bins, backend_for("cpu"))

    @cached_property
    def _records(self) -> RecordReader:
        return RecordReader(self.bins, self._trained.offsets)

    def _checked(self) -> Trained:
        """Once the trees are read. It then says whether the forest can be trusted where there is no trainer."""
        self._forest  # noqa: B018
        return self._trained

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and its bins to one local file, which replaces any older one atomically."""
        write_model(path, self._checked())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Model":
        """The same as `load_model`."""
        return opened(path, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._checked(), True)

    def _summary(self) -> Summary:
        """The features by their gain, where the model has that."""
        trained, gains = self._trained, read_gains(self._trained)
        title = (
            f"{trained.trainer} Model of {plural(len(self.bins), 'feature')}: {printable(objective_name(trained))}"
        )
        if trained.classes is not None:
            title += f", for {trained.classes.preview()}"
        header = ["feature", "type", "bins"]
        rows = [[name, feature.type, f"{feature.num_codes - 1:,}"] for name, feature in self.bins.items()]
        if gains is not None:
            shares = gains / (gains.sum() or 1)
            header.append("gain")
            rows = [[*rows[place], f"{shares[place]:.1%}"] for place in np.argsort(-shares, kind="stable")]
        return Summary(title, header, rows, len(rows))


def load_model(path: str | os.PathLike[str]) -> Model:
    """The model that `Model.save` wrote, in this or any earlier release. Imports neither Dask nor the trainer."""
    return opened(path, None)


def opened(path: str | os.PathLike[str], trainer: str | None) -> Model:
    """A saved model of the given trainer, or of any."""
    model = Model(read_model(path, trainer), is_compared=True)
    model._preparation.check(str(path))
    Preparation(model._trained.labels).check(str(path))
    model._checked()
    return model


def trained_of(model: Model) -> Trained:
    return model._trained


def _ranked(importances: Mapping[str, float]) -> pa.Table:
    names = sorted(importances, key=lambda name: -importances[name])
    return pa.table({"feature": names, "importance": [float(importances[name]) for name in names]})


def _adapter_of(trained: Trained) -> Adapter:
    adapter: Adapter = import_module(f"coltile.interop.{trained.format}.booster").Booster(trained)
    return adapter


def _agrees_with_trainer(forest: Forest, trained: Trained) -> bool:
    """On some random codes. A new release of a trainer may give the same saved trees another meaning."""
    plain, counts = replace(trained, offsets=()), [[feature.num_codes] for feature in trained.bins.values()]
    codes = np.random.default_rng(0).integers(0, counts, (len(counts), _PROBE_ROWS), np.uint32)
    batch = as_batch(codes, trained.bins, Batch(backend_for("cpu"), _PROBE_ROWS, {}))
    ours = by_rows(ForestScorer.of(plain, forest, margin=False)(batch))
    theirs = _adapter_of(plain).scores(batch, margin=False)
    tolerance = 1e-5 * np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, 0, tolerance, equal_nan=True)


def plot_importance(table: pa.Table, quantity: str) -> Any:
    shown = table.slice(0, _SHOWN_FEATURES).to_pydict()
    places = range(len(shown["feature"]))
    pyplot = optional_module("matplotlib.pyplot", "plot")
    figure, axes = pyplot.subplots(figsize=(6, 1 + 0.3 * len(places)), layout="constrained")
    axes.barh(places, shown["importance"])
    axes.set_yticks(places, [printable(name, 30) for name in shown["feature"]], parse_math=False)
    axes.set_ylim(len(places) - 0.5, -0.5)
    note = "" if len(places) == len(table) else f", largest {len(places)} of {len(table):,}"
    axes.set_xlabel(quantity + note, parse_math=False)
    return shown_once(figure)


def plot_learning_curve(history: History) -> Any:
    """A panel for each metric, with a line for each evaluation set."""
    if not (metrics := list(dict.fromkeys(name for curves in history.values() for name in curves))):
        raise ArgumentError("this model has no learning curve: train it with evals")
    pyplot = optional_module("matplotlib.pyplot", "plot")
    size = 4.6 * len(metrics), 3.2
    figure, (panels,) = pyplot.subplots(1, len(metrics), figsize=size, layout="constrained", squeeze=False)
    for axes, metric in zip(panels, metrics, strict=True):
        curves = {name: each[metric] for name, each in history.items() if metric in each}
        lines = [axes.plot(range(1, len(values) + 1), values)[0] for values in curves.values()]
        for text in axes.legend(lines, [printable(name, 30) for name in curves]).get_texts():
            text.set_parse_math(False)
        axes.locator_params(axis="x", integer=True)
        axes.set_xlabel("round")
        axes.set_ylabel(printable(metric), parse_math=False)
    return shown_once(figure)
