"""From the sums of leaves to predictions. Each step is rounded as the trainers round it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from coltile.devices import Array, Backend

Shape = Literal["identity", "sigmoid", "softmax", "exp", "softplus", "signed square", "sorted", "step", "argmax"]


@dataclass(frozen=True)
class Link:
    shape: Shape = "identity"
    divisor: int = 1
    """For a model that averages its rounds, how many it has."""
    scale: float = 1.0
    """What the margins are then multiplied by."""

    def __call__(self, backend: Backend, margins: Array) -> Array:
        """Both are matrices of outputs by rows. The margins may be overwritten."""
        if self.divisor != 1:
            margins /= self.divisor
        if self.scale != 1:
            margins *= self.scale
        match self.shape:
            case "identity":
                return margins
            case "sigmoid":
                return 1 / (1 + apply(backend, "exp", -margins))
            case "softmax":
                powers = apply(backend, "exp", margins - margins.max(axis=0))
                total = powers[0].astype(np.float64)
                for power in powers[1:]:
                    total += power
                powers /= total.astype(powers.dtype)
                return powers
            case "exp":
                return apply(backend, "exp", margins)
            case "softplus":
                return apply(backend, "log1p", apply(backend, "exp", margins))
            case "signed square":
                return margins * abs(margins)
            case "sorted":
                return backend.xp.sort(margins, axis=0)
            case "step":
                return (margins > 0).astype(margins.dtype)
            case "argmax":
                return margins.argmax(axis=0).astype(margins.dtype)[None]


def apply(backend: Backend, function: Literal["exp", "log", "log1p"], values: Array) -> Array:
    """A function of each float of a C-ordered array.

    The CPU uses the C library's, as the trainers do. NumPy has its own, which differ in the last bit.
    """
    if backend.device == "cpu":
        from coltile.models.forest.kernels import apply_on_cpu

        return apply_on_cpu(function, values)
    with np.errstate(over="ignore", divide="ignore"):
        return getattr(backend.xp, function)(values)
