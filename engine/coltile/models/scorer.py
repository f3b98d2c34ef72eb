"""All that a plan knows of a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from coltile.columns.batch import Batch
from coltile.devices import Array
from coltile.types.bins import Bins
from coltile.types.schema import Schema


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
    """A trained model."""

    @abstractmethod
    def _scorer_for(self, schema: Schema, margin: bool) -> Scorer:
        """Refuses a schema that the model cannot score."""

    @abstractmethod
    def _output_names(self, outputs: int) -> list[str]:
        """What tells the outputs of a model with several apart."""
