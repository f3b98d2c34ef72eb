"""The stated limits, for users' programs."""

from coltile.types.limits import (
    MAX_BINS,
    MAX_CLASSES,
    MAX_COLUMNS,
    MAX_FOLDS,
    MAX_MANIFEST_BYTES,
    MAX_NESTING,
    MAX_REPEATS,
    MAX_ROWS,
    MAX_STEPS,
)

__all__ = [
    "MAX_BINS",
    "MAX_CLASSES",
    "MAX_COLUMNS",
    "MAX_FOLDS",
    "MAX_MANIFEST_BYTES",
    "MAX_NESTING",
    "MAX_REPEATS",
    "MAX_ROWS",
    "MAX_STEPS",
]
