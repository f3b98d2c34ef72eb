"""From codes to scores: by the forest, or by the trainer where a forest cannot say what the model does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.columns.batch import Batch
from coltile.columns.streams import slices
from coltile.devices import Array
from coltile.models.file import Trained
from coltile.models.forest import Forest
from coltile.models.preparation import Preparation
from coltile.models.targets import offset_values
from coltile.types.bins import Bins
from coltile.types.schema import Schema

_FLOAT_BYTES = 8
_SCORE_COPIES = 4
"""Offsets, margins, and two steps of the link."""
_THREAD_ROWS = 1 << 16


@dataclass(frozen=True, eq=False, repr=False)
class Scorer(ABC):
    """A function from a batch to its scores. It is shipped to the workers, once for each job."""

    bins: Bins
    """The features whose codes it reads."""
    offsets: tuple[str, ...]
    """The columns whose values it reads."""
    outputs: int
    dtype: np.dtype[Any]
    model_bytes: int
    scratch_bytes: int
    """For each row of a batch."""

    @abstractmethod
    def __call__(self, batch: Batch) -> Array:
        """Outputs by rows, on the batch's device, which the caller has made current."""


class Predictor(ABC):
    """All that a plan knows of a model."""

    _preparation: Preparation

    @abstractmethod
    def _scorer_for(self, schema: Schema, margin: bool) -> Scorer:
        """Refuses a schema that the model cannot score."""

    @abstractmethod
    def _output_names(self, outputs: int) -> list[str]:
        """What tells the outputs of a model with several apart."""


@dataclass(frozen=True, eq=False, repr=False)
class ForestScorer(Scorer):
    forest: Forest
    margin: bool

    @classmethod
    def of(cls, trained: Trained, forest: Forest, margin: bool) -> "ForestScorer":
        bins, margins = Bins({name: trained.bins[name] for name in forest.features}), len(forest.base)
        outputs = 1 if forest.link.shape == "argmax" and not margin else margins
        scratch_bytes = len(bins) + (_SCORE_COPIES * margins + 1) * _FLOAT_BYTES
        return cls(bins, trained.offsets, outputs, forest.base.dtype, forest.nbytes, scratch_bytes, forest, margin)

    def __call__(self, batch: Batch) -> Array:
        return self.of_codes([column.values for column in batch.columns(self.bins).values()], batch)

    def of_codes(self, columns: Sequence[Array] | Array, others: Batch) -> Array:
        """With the codes of `bins` apart from the batch that has the offsets."""
        offsets = offset_values(others, self.offsets).T if self.offsets else None
        return self.forest.scores(others.backend, columns, self.margin, offsets)


@dataclass(frozen=True, eq=False, repr=False)
class TrainerScorer(Scorer):
    score: Callable[[Batch], NDArray[Any]]
    """It gives what `Model.predict` does, on the host."""

    @classmethod
    def of(cls, trained: Trained, score: Callable[[Batch], NDArray[Any]], none: NDArray[Any]) -> "TrainerScorer":
        """`none` is the scores of no rows."""
        outputs = 1 if none.ndim == 1 else none.shape[1]
        # The trainer gets codes in a matrix, and that as floats.
        scratch_bytes = 2 * _FLOAT_BYTES * len(trained.bins) + _SCORE_COPIES * outputs * _FLOAT_BYTES
        return cls(trained.bins, trained.offsets, outputs, none.dtype, len(trained.text), scratch_bytes, score)

    def __call__(self, batch: Batch) -> Array:
        return batch.backend.upload(np.ascontiguousarray(self.score(batch).reshape(batch.rows, self.outputs).T))


def by_rows(scores: NDArray[Any]) -> NDArray[Any]:
    """From outputs by rows to what `Model.predict` returns."""
    return scores[0] if len(scores) == 1 else np.ascontiguousarray(scores.T)


def score_here(scorer: Scorer, batches: Iterable[Batch]) -> NDArray[Any]:
    """Many rows are shared among as many threads as a trainer would take."""
    pieces = [piece for batch in batches for piece in slices(batch, range(batch.rows), _THREAD_ROWS)]
    score = partial(_host_scores, scorer)
    if len(pieces) < 2 or pieces[0].device != "cpu" or pa.cpu_count() == 1:
        scores = list(map(score, pieces))
    else:
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            scores = list(pool.map(score, pieces))
    return by_rows(np.concatenate([np.empty((scorer.outputs, 0), scorer.dtype), *scores], axis=1))


def _host_scores(scorer: Scorer, batch: Batch) -> NDArray[Any]:
    with batch.backend.activate():
        return batch.backend.download(scorer(batch))
