"""What the models of both trainers share: predicting through the bins, saving and loading."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from coltile.dataset import Dataset, query_of
from coltile.errors import ArgumentError
from coltile.interop.training.inputs import chunks
from coltile.interop.training.model_file import Trained, read_model, write_model
from coltile.interop.training.names import trainer_names
from coltile.interop.training.tables import refuse_unmarked_codes, table_codes
from coltile.jobs.hold import Hold, converted
from coltile.kernels import backend_for
from coltile.present.text import plural
from coltile.table.batch import Batch
from coltile.table.column_store import ColumnStore, batch_of
from coltile.table.making import empty_batch
from coltile.types.bins import Bins
from coltile.types.schema import Schema

Scorer = Callable[[Batch], NDArray[Any]]


class BaseModel(ABC):
    """Trees that were trained on codes, and the bins that give those codes."""

    _TRAINER: ClassVar[str]
    _REJECTED: ClassVar[str]

    def __init__(self, trained: Trained) -> None:
        self._trained = trained
        self._scorers: dict[tuple[bool, int], Scorer] = {}

    @abstractmethod
    def _scorer(self, margin: bool, threads: int) -> Scorer:
        """A function from a batch of codes to its predictions on the host. 0 threads means all."""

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

    def predict(self, data: Any, *, margin: bool = False, binned: bool | None = None) -> NDArray[Any]:
        """A prediction for each row, in row order. `margin` gives scores from before the link function.

        A Dataset is scored in a job. A ColumnStore, an Arrow table or a pandas frame is scored here. Features
        are found by name and categories by label. A Dataset or ColumnStore knows which columns hold codes;
        a table is taken for raw values unless `binned` is true. If every feature has the type of its codes,
        `binned` must be given.
        """
        if isinstance(data, Dataset | ColumnStore):
            self._check_raw_columns(data, binned)
        if isinstance(data, Dataset):
            return self._predict_dataset(data.bin(self.bins).select(*self.bins), margin)
        if isinstance(data, ColumnStore):
            return self._score([batch_of(data.bin(self.bins))], margin, 0)
        return self._score(table_codes(data, self.bins, binned), margin, 0)

    def _check_raw_columns(self, data: Dataset | ColumnStore, binned: bool | None) -> None:
        coded = data.bins or ()
        raw = {field.name: field.type for field in data.schema if field.name not in coded}
        if binned is None:
            refuse_unmarked_codes(raw, self.bins)
        elif binned and (strays := [name for name in self.bins if name in raw]):
            raise ArgumentError(
                f"column {strays[0]!r} of this {type(data).__name__} is not binned: "
                "leave out binned=True, or pass to_arrow() if it holds codes"
            )

    def _predict_dataset(self, ds: Dataset, margin: bool) -> NDArray[Any]:
        sink = Hold("predict", partial(_predict, self, margin))
        return np.concatenate(converted(query_of(ds).runner(), sink))

    def _score(self, batches: Iterable[Batch], margin: bool, threads: int) -> NDArray[Any]:
        if (margin, threads) not in self._scorers:
            self._scorers[margin, threads] = self._scorer(margin, threads)
        score = self._scorers[margin, threads]
        scores = [score(chunk) for batch in batches for chunk in chunks(batch, len(self.bins))]
        # The trainers lose the shape of an empty result.
        return np.concatenate(scores) if scores else score(self._missing_row())[:0]

    def _missing_row(self) -> Batch:
        empty = empty_batch(Schema({}).binned(self.bins), backend_for("cpu"))
        columns = {n: c.with_arrays([np.zeros(1, c.values.dtype)]) for n, c in empty.columns(self.bins).items()}
        return Batch(empty.backend, 1, columns, self.bins)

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


def _predict(model: BaseModel, margin: bool, batch: Batch) -> NDArray[Any]:
    # Dask supplies the threads.
    return model._score([batch], margin, 1)
