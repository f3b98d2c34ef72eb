"""The file that holds a trained model with its bins. docs/format.md specifies it."""

import hashlib
import json
import math
import os
import re
import uuid
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any

from coltile.errors import ArgumentError, DataError, SourceNotFoundError, StorageError
from coltile.limits import MAX_CLASSES
from coltile.types.bins import Bins, FeatureBins
from coltile.types.lineage import Recipe, recipes_from_json, recipes_to_json
from coltile.types.schema import as_names

VERSION = 3
_WITHOUT_PREPARATION = 2
"""The version of a model that has no record of it, which earlier releases can score."""
FORMATS = {"catboost": "catboost", "coltile": "lightgbm", "lightgbm": "lightgbm", "xgboost": "xgboost"}
"""For each trainer, the library in whose form its trees are kept."""
_KINDS: dict[str, tuple[type, ...]] = {
    "trainer": (str,),
    "bins": (dict,),
    "model": (str,),
    "best_iteration": (int, NoneType),
    "best_score": (int, float, NoneType),
    "classes": (dict, NoneType),
    "offsets": (list,),
    "trainer_only": (bool,),
    "history": (dict,),
    "metric_parameters": (dict,),
    "imported": (bool,),
    "matrix_names": (list,),
}
_ADDED: dict[str, Any] = {
    "best_score": None,
    "classes": None,
    "offsets": [],
    "trainer_only": False,
    "history": {},
    "metric_parameters": {},
    "imported": False,
    "matrix_names": [],
}
"""Keys that the first release did not write."""
_HEADER = re.compile(rb"coltile-model (\d{1,9}) (\S+)\n")

History = Mapping[str, Mapping[str, Sequence[float]]]
"""By evaluation set and metric, the value after each round."""


@dataclass(frozen=True, repr=False)
class Trained:
    """All that there is to a model."""

    trainer: str
    bins: Bins
    text: str
    """The trainer's own form of the trees, which split on codes less one, or in CatBoost on codes."""
    best_iteration: int | None
    best_score: float | None = None
    classes: FeatureBins | None = None
    """A classifier's classes, as categories."""
    offsets: tuple[str, ...] = ()
    """The columns that are added to the margin: one, or one for each output.

    In XGBoost they take the place of `base_score`, which is then no part of the margin.
    """
    trainer_only: bool = False
    """Whether the forest was found to disagree with the release of the trainer that made the model."""
    recipes: Mapping[str, Recipe] = field(default_factory=dict, compare=False)
    """How features and offsets were made, for those that are not the source's own columns."""
    labels: Mapping[str, Recipe] = field(default_factory=dict, compare=False)
    """How those labels and weights were made that took the place of a source's column."""
    history: History = field(default_factory=dict, compare=False)
    metric_parameters: Mapping[str, Sequence[float]] = field(default_factory=dict, compare=False)
    """Those that the built-in trainer was given. LightGBM has its own in `text`."""
    imported: bool = False
    """Whether it was trained without coltile."""
    matrix_names: tuple[str, ...] = field(default=(), compare=False)
    """If it was trained on a matrix with named columns, those in the matrix's order."""

    @property
    def format(self) -> str:
        return FORMATS[self.trainer]

    @property
    def possible_outputs(self) -> Container[int]:
        """How many margins a row can have. Two classes may share one."""
        counts: Collection[int] = range(1, MAX_CLASSES + 1)
        if self.classes is not None:
            counts = [1, 2] if len(self.classes.points) == 2 else [len(self.classes.points)]
        return [count for count in [len(self.offsets)] if count in counts] if self.offsets else counts


def local_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
        raise ArgumentError(f"a model is one local file, and {path!r} is not a local path")
    return Path(os.path.expanduser(path))


def is_model_file(path: Path) -> bool:
    """By its first line alone, so that a damaged or newer one counts."""
    with path.open("rb") as file:
        return _HEADER.fullmatch(file.readline(256)) is not None


def write_model(path: str | os.PathLike[str], trained: Trained) -> None:
    """Replace the file at `path` in one step: a reader finds the old model or the new one."""
    document = {
        "trainer": trained.trainer,
        "bins": json.loads(trained.bins.to_json()),
        "model": trained.text,
        "best_iteration": trained.best_iteration,
        "best_score": trained.best_score if math.isfinite(trained.best_score or 0) else None,
        "classes": None if trained.classes is None else trained.classes.to_dict(),
        "offsets": trained.offsets,
        "trainer_only": trained.trainer_only,
    }
    version = VERSION if trained.recipes or trained.labels else _WITHOUT_PREPARATION
    if trained.recipes:
        document["preparation"] = recipes_to_json(trained.recipes)
    if trained.labels:
        document["label_preparation"] = recipes_to_json(trained.labels)
    if trained.history:
        document["history"] = _mapped(trained.history, lambda value: float(value) if math.isfinite(value) else None)
    if trained.metric_parameters:
        document["metric_parameters"] = trained.metric_parameters
    if trained.imported:
        document["imported"] = True
    if trained.matrix_names:
        document["matrix_names"] = trained.matrix_names
    body, target = json.dumps(document).encode(), local_path(path)
    draft = target.parent / f".coltile-{uuid.uuid4().hex}.tmp"
    try:
        file = draft.open("xb")
        try:
            with file:
                file.write(f"coltile-model {version} {hashlib.sha256(body).hexdigest()}\n".encode())
                file.write(body)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"cannot write the model to {target}: {error.strerror}") from error


def read_model(path: str | os.PathLike[str], trainer: str | None = None) -> Trained:
    """A model of the given trainer, or of any."""
    try:
        with local_path(path).open("rb") as file:
            header = _HEADER.fullmatch(file.readline(256))
            body = file.read() if header else b""
    except FileNotFoundError as error:
        raise SourceNotFoundError(f"there is no model at {path}") from error
    except OSError as error:
        raise StorageError(f"cannot read the model at {path}: {error.strerror}") from error
    if header is None:
        raise DataError(f"{path} is not a file that Model.save() wrote")
    if not 1 <= int(header[1]) <= VERSION:
        raise DataError(f"{path} has format version {int(header[1])}, which needs a newer coltile")
    if hashlib.sha256(body).hexdigest().encode() != header[2]:
        raise DataError(f"{path} is damaged: its checksum does not match")
    try:
        trained = _trained_of(_ADDED | json.loads(body))
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DataError(f"cannot read the model in {path}: {error!r}") from error
    if trained.trainer not in FORMATS:
        raise DataError(f"{path} is a model of {trained.trainer!r}, which needs a newer coltile")
    if trainer not in (None, trained.trainer):
        raise DataError(f"{path} is a model of {trained.trainer}: open it with coltile.load_model()")
    return trained


def _trained_of(document: dict[str, Any]) -> Trained:
    if wrong := [key for key, kinds in _KINDS.items() if type(document[key]) not in kinds]:
        raise TypeError(f"{wrong[0]} is a {type(document[wrong[0]]).__name__}")
    bins, best, score = (
        Bins.from_json(json.dumps(document["bins"])),
        document["best_iteration"],
        document["best_score"],
    )
    classes = None if document["classes"] is None else FeatureBins.from_dict(document["classes"])
    if not as_names(bins) or not 0 <= (best or 0) < 2**31:
        raise ValueError("it has no features, or an impossible best_iteration")
    if classes is not None and not (classes.categorical and 2 <= len(classes.points) <= MAX_CLASSES):
        raise ValueError("its classes are no list of labels")
    score, offsets = None if score is None else float(score), as_names(document["offsets"])
    recipes = recipes_from_json(document.get("preparation", {}))
    if not recipes.keys() <= {*bins, *offsets}:
        raise ValueError("it has a recipe for a column that it does not read")
    return Trained(
        document["trainer"],
        bins,
        document["model"],
        best,
        score,
        classes,
        offsets,
        document["trainer_only"],
        recipes,
        recipes_from_json(document.get("label_preparation", {})),
        _mapped(document["history"], lambda value: math.nan if value is None else float(value)),
        {name: list(map(float, values)) for name, values in document["metric_parameters"].items()},
        document["imported"],
        as_names(document["matrix_names"]),
    )


def _mapped(history: History, function: Callable[[Any], Any]) -> History:
    return {
        name: {metric: list(map(function, values)) for metric, values in curves.items()}
        for name, curves in history.items()
    }
