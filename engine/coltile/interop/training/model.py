"""What the models of both trainers share: predicting through the bins, saving and loading."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from coltile.columns.column import Column
from coltile.dataset import Dataset, query_of
from coltile.interop.training.booster_input import booster_frame
from coltile.interop.training.inputs import chunks, with_codes
from coltile.interop.training.model_file import Trained, read_model, write_model
from coltile.interop.training.names import trainer_names
from coltile.interop.training.tables import table_codes
from coltile.jobs.hold import Hold, converted
from coltile.kernels import backend_for
from coltile.present.text import plural
from coltile.table.batch import Batch
from coltile.table.column_store import ColumnStore, batch_of
from coltile.table.making import empty_batch
from coltile.types.bins import Bins
from coltile.types.schema import Schema, require

Scorer = Callable[[Batch], NDArray[Any]]
Output = Literal["value", "margin", "contribs"]


class BaseModel(ABC):
    """Trees that were trained on codes, and the bins that give those codes."""

    _TRAINER: ClassVar[str]
    _REJECTED: ClassVar[str]

    def __init__(self, trained: Trained) -> None:
        self._trained = trained
        self._scorers: dict[tuple[Output, int], Scorer] = {}

    @abstractmethod
    def _scorer(self, margin: bool, threads: int) -> Scorer:
        """A function from a batch of codes to its predictions on the host. 0 threads means all.

        The batch also has the model's offset columns.
        """

    @abstractmethod
    def _explainer(self, threads: int) -> Scorer:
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

        A Dataset is scored in a job. A ColumnStore, an Arrow table or a pandas frame is scored here. Features
        are found by name and categories by label. A Dataset or ColumnStore knows which columns are binned;
        others are taken for raw values unless `binned` is true. If every feature has the type of its codes,
        `binned` must be given.
        """
        output: Output = "contribs" if contribs else "margin" if margin else "value"
        offsets = self._trained.offsets
        if isinstance(data, Dataset | ColumnStore):
            for name in offsets:
                require(name, data.schema.names)
            data = with_codes(data, self.bins, binned)
        if isinstance(data, Dataset):
            return self._predict_dataset(data.select(*self.bins, *offsets), output)
        if isinstance(data, ColumnStore):
            return self._score([batch_of(data)], output, 0)
        return self._score(table_codes(data, self.bins, binned, offsets), output, 0)

    def _predict_dataset(self, ds: Dataset, output: Output) -> NDArray[Any]:
        sink = Hold("predict", partial(_predict, self, output))
        return np.concatenate(converted(query_of(ds).runner(), sink))

    def _score(self, batches: Iterable[Batch], output: Output, threads: int) -> NDArray[Any]:
        if (output, threads) not in self._scorers:
            made = self._explainer(threads) if output == "contribs" else self._scorer(output == "margin", threads)
            self._scorers[output, threads] = made
        score = self._scorers[output, threads]
        scores = [score(chunk) for batch in batches for chunk in chunks(batch, len(self.bins))]
        # The trainers lose the shape of an empty result.
        return np.concatenate(scores) if scores else score(self._missing_row())[:0]

    def _missing_row(self) -> Batch:
        empty = empty_batch(Schema({}).binned(self.bins), backend_for("cpu"))
        columns = {n: c.with_arrays([np.zeros(1, c.values.dtype)]) for n, c in empty.columns(self.bins).items()}
        columns |= {name: Column.of(empty.backend, np.zeros(1)) for name in self._trained.offsets}
        return Batch(empty.backend, 1, columns, self.bins)

    def booster_input(self, frame: Any) -> Any:
        """The features of a raw table, as the pandas frame on which `booster` gives what `predict` does."""
        return booster_frame(frame, self.bins, self.feature_names, self._booster_has_labels())

    def _booster_has_labels(self) -> bool:
        return True

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and its bins to one local file, which replaces any older one atomically."""
        write_model(path, self._trained)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """A model that `save` wrote, in this or any earlier release."""
        return cls(read_model(path, cls._TRAINER))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._trained,)

    def __repr__(self) -> str:
        return f"<{self._TRAINER} Model of {plural(len(self.bins), 'feature')}>"


def _predict(model: BaseModel, output: Output, batch: Batch) -> NDArray[Any]:
    # Dask supplies the threads.
    return model._score([batch], output, 1)
