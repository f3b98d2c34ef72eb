"""What the models of all trainers share: predicting through the bins, saving and loading.

A server imports this file, so Dask and the trainers are imported only where they are needed.
"""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from coltile.binning.applying import Binner
from coltile.columns.batch import Batch
from coltile.columns.column import Column
from coltile.devices import backend_for
from coltile.errors import warn
from coltile.models.forest.forest import Forest
from coltile.models.formats import read_forest, reading_trees
from coltile.models.scorer import Predictor, Scorer
from coltile.table.column_store import ColumnStore
from coltile.training.booster_input import booster_frame
from coltile.training.model_file import Trained, read_model, write_model
from coltile.training.names import trainer_names
from coltile.training.records import Record, RecordReader, as_records
from coltile.training.scorers import ForestScorer, TrainerScorer, by_rows, score_here
from coltile.training.tables import BIN_FIRST, check_scorable, schema_of, store_codes, table_codes
from coltile.types.bins import Bins
from coltile.types.schema import Schema
from coltile.types.text import plural

Score = Callable[[Batch], NDArray[Any]]
Output = Literal["value", "margin", "contribs"]

_PROBE_ROWS = 32


class BaseModel(Predictor):
    """Trees that were trained on codes, and the bins that give those codes."""

    _TRAINER: ClassVar[str | None] = None
    """None for the class that holds a model of any trainer, and does not import it."""
    _REJECTED: ClassVar[str]

    def __init__(self, trained: Trained) -> None:
        self._trained = trained
        self._scorers: dict[bool, Scorer] = {}
        self._trainer_calls: dict[tuple[Output, int], tuple[Score, NDArray[Any]]] = {}

    @abstractmethod
    def _scorer(self, margin: bool, threads: int) -> Score:
        """The trainer's function from a batch of codes to its predictions on the host. 0 threads means all.

        The batch also has the model's offset columns.
        """

    @abstractmethod
    def _explainer(self, threads: int) -> Score:
        """Like `_scorer`, but it gives SHAP values: rows by outputs, if several, by features and the bias."""

    @property
    def bins(self) -> Bins:
        """The features, in the booster's order."""
        return self._trained.bins

    @property
    def feature_names(self) -> dict[str, str]:
        """For each feature's column, its name in the booster."""
        return trainer_names(self.bins, self._REJECTED)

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
        """A classifier's labels, sorted, or else None. A binary score is that of the second."""
        return None if self._trained.classes is None else self._trained.classes.categories

    def predict(
        self, data: Any, *, margin: bool = False, binned: bool | None = None, contribs: bool = False
    ) -> NDArray[Any]:
        """A prediction for each row, in row order. `margin` gives scores from before the link function.

        `contribs` gives SHAP values instead, with a last column for the bias, so that a row sums to its margin.

        A Dataset is scored in a job. A ColumnStore, an Arrow table, a pandas frame or row, a dict or a list of
        dicts is scored here, and one record gives an array of one row. Features are found by name and categories
        by label. A Dataset or ColumnStore knows which columns are binned; all else is taken for raw values
        unless `binned` is true. If a feature has the type of its codes, `binned` must be given.
        """
        offsets = self._trained.offsets
        if (records := as_records(data)) is not None:
            return self._predict_records(records, margin, binned, contribs)
        if (schema := schema_of(data)) is None:
            return self._predict_here(table_codes(data, self.bins, self._binner, binned, offsets), margin, contribs)
        check_scorable(schema, self.bins, offsets, binned)
        if isinstance(data, ColumnStore):
            return self._predict_here([store_codes(data, self.bins, binned, offsets)], margin, contribs)
        from coltile.training import datasets

        data = datasets.marked(data, self.bins) if binned else data
        if contribs:
            return datasets.contributions(data, self.bins, offsets, partial(self._ask_trainer, "contribs", 1))
        return datasets.predictions(data, self._batch_scorer(margin))

    def _predict_records(
        self, records: Sequence[Record], margin: bool, binned: bool | None, contribs: bool
    ) -> NDArray[Any]:
        codes, offsets = self._records.read(records, binned)
        if not contribs and isinstance(scorer := self._batch_scorer(margin), ForestScorer):
            return by_rows(scorer.of_codes(codes[self._forest_features], offsets))
        return self._predict_here([self._records.as_batch(codes, offsets)], margin, contribs)

    def _predict_here(self, batches: Iterable[Batch], margin: bool, contribs: bool) -> NDArray[Any]:
        if not contribs and self._forest is not None:
            return score_here(self._batch_scorer(margin), batches)
        return self._ask_trainer("contribs" if contribs else "margin" if margin else "value", 0, *batches)

    @cached_property
    def _forest(self) -> Forest | None:
        trained = self._trained
        forest = checked_forest(trained)
        if forest is None or self._TRAINER is None or self._agrees_with_trainer(forest):
            return forest
        warn(
            f"this release of {trained.trainer} scores the model in a way that coltile does not know, so it has to "
            "do the scoring itself, which is slower: a newer coltile may know it"
        )
        self._trained = replace(trained, trainer_only=True)
        return None

    def _agrees_with_trainer(self, forest: Forest) -> bool:
        """On some random codes. A new release of a trainer may give the same saved trees another meaning."""
        plain, counts = replace(self._trained, offsets=()), [[feature.num_codes] for feature in self.bins.values()]
        codes = np.random.default_rng(0).integers(0, counts, (len(counts), _PROBE_ROWS), np.uint32)
        batch = self._records.as_batch(codes, Batch(backend_for("cpu"), _PROBE_ROWS, {}))
        ours = by_rows(ForestScorer.of(plain, forest, margin=False)(batch))
        theirs = type(self)(plain)._ask_trainer("value", 1, batch)
        tolerance = 1e-5 * np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        return ours.shape == theirs.shape and np.allclose(ours, theirs, 0, tolerance, equal_nan=True)

    @cached_property
    def _forest_features(self) -> NDArray[np.intp]:
        """Where the features that the forest uses are among all."""
        used = set(self._batch_scorer(False).bins)
        return np.flatnonzero([name in used for name in self.bins])

    @cached_property
    def _binner(self) -> Binner:
        """Kept, since its search indexes take longer to build than a small table does to score."""
        return Binner(self.bins, backend_for("cpu"))

    @cached_property
    def _records(self) -> RecordReader:
        return RecordReader(self.bins, self._trained.offsets)

    def _batch_scorer(self, margin: bool) -> Scorer:
        if margin not in self._scorers:
            if self._forest is not None:
                self._scorers[margin] = ForestScorer.of(self._trained, self._forest, margin)
            else:
                # Dask supplies the threads.
                score = partial(self._ask_trainer, "margin" if margin else "value", 1)
                self._scorers[margin] = TrainerScorer.of(self._trained, score, score())
        return self._scorers[margin]

    def _scorer_for(self, schema: Schema, margin: bool) -> Scorer:
        check_scorable(schema, self.bins, self._trained.offsets, None, BIN_FIRST)
        return self._batch_scorer(margin)

    def _output_names(self, outputs: int) -> list[str]:
        classes = [] if self.classes is None else self.classes.tolist()
        return [str(each) for each in (classes if len(classes) == outputs else range(outputs))]

    def _ask_trainer(self, output: Output, threads: int, *batches: Batch) -> NDArray[Any]:
        from coltile.training.inputs import chunks

        with reading_trees(self._trained.trainer, "explain" if output == "contribs" else "score"):
            if (output, threads) not in self._trainer_calls:
                made = (
                    self._explainer(threads) if output == "contribs" else self._scorer(output == "margin", threads)
                )
                # A trainer may find fault with a model only as it scores, and loses the shape of an empty result.
                self._trainer_calls[output, threads] = made, made(self._missing_row())[:0]
        score, nothing = self._trainer_calls[output, threads]
        return np.concatenate(
            [nothing, *(score(chunk) for batch in batches for chunk in chunks(batch, len(self.bins)))]
        )

    def _missing_row(self) -> Batch:
        cpu = backend_for("cpu")
        offsets = Batch(cpu, 1, {name: Column.of(cpu, np.zeros(1)) for name in self._trained.offsets})
        return self._records.as_batch(np.zeros((len(self.bins), 1), np.uint32), offsets)

    def booster_input(self, frame: Any) -> Any:
        """The features of a raw table, as the pandas frame on which `booster` gives what `predict` does."""
        return booster_frame(frame, self.bins, self.feature_names, self._booster_has_labels())

    def _booster_has_labels(self) -> bool:
        return True

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and its bins to one local file, which replaces any older one atomically."""
        # The file has to say whether the forest can be trusted where there is no trainer to ask.
        self._forest  # noqa: B018
        write_model(path, self._trained)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """A model that `save` wrote, in this or any earlier release."""
        model = cls(read_model(path, cls._TRAINER))
        # The file says whether the forest can be trusted, so the trainer is not asked again.
        model._forest = checked_forest(model._trained)
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._trained,)

    def __repr__(self) -> str:
        return f"<{self._trained.trainer} Model of {plural(len(self.bins), 'feature')}>"


def checked_forest(trained: Trained) -> Forest | None:
    """None if only the trainer may score the model. Its trees are checked either way."""
    forest = read_forest(trained.format, trained.text, trained.bins, trained.possible_outputs)
    return None if trained.trainer_only else forest


def trained_by(trainer: str, model: object) -> Trained | None:
    """The contents of a Model of this trainer, however it was loaded. None for anything else."""
    return model._trained if isinstance(model, BaseModel) and model._trained.trainer == trainer else None
