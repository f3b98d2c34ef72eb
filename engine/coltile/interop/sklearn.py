"""scikit-learn estimators over the built-in trainer, with the parameters of LightGBM's."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from coltile.boosting.objectives import objective_class
from coltile.boosting.parameters import Parameters
from coltile.dataset import Dataset
from coltile.errors import ArgumentError, ColumnTypeError, optional_module
from coltile.expr import col
from coltile.models.formats.lightgbm import Text, fields_of, gains
from coltile.models.model import Model, trained_of
from coltile.models.preparation import Preparation
from coltile.readers import from_arrow, from_numpy
from coltile.table.exchange import frame_to_arrow
from coltile.table.matrices import default_names, is_matrix, is_on_card, is_sparse, on_host
from coltile.training.builtin import train
from coltile.training.builtin.history import Callback
from coltile.training.features import replaced_labels
from coltile.training.inputs import Names
from coltile.training.scoring import SAME_STEPS, with_features

__all__ = ["Classifier", "Regressor"]

_base, _utils, _validation, _multiclass = (
    optional_module(f"sklearn.{name}", "sklearn")
    for name in ("base", "utils", "utils.validation", "utils.multiclass")
)

_LABEL, _WEIGHT = "(label)", "(weight)"
_METRIC = ("metric", "metrics", "metric_types")
_NOT_OF_TRAINER = ("importance_type", "device", "memory")


class _Estimator(_base.BaseEstimator):  # type: ignore[misc,name-defined]
    """Any other parameter of `coltile.train` can be given by keyword. `memory` is that of `train`."""

    model_: Model

    def __init__(
        self,
        *,
        boosting_type: str = "gbdt",
        num_leaves: int = 31,
        max_depth: int = -1,
        learning_rate: float = 0.1,
        n_estimators: int = 100,
        subsample_for_bin: int = 200_000,
        objective: str | None = None,
        class_weight: Mapping[Any, float] | str | None = None,
        min_split_gain: float = 0.0,
        min_child_weight: float = 1e-3,
        min_child_samples: int = 20,
        subsample: float = 1.0,
        subsample_freq: int = 0,
        colsample_bytree: float = 1.0,
        reg_alpha: float = 0.0,
        reg_lambda: float = 0.0,
        random_state: int | np.random.RandomState | np.random.Generator | None = None,
        n_jobs: int | None = None,
        importance_type: str = "split",
        device: str = "auto",
        memory: int | str | None = None,
        **others: Any,
    ) -> None:
        self.boosting_type = boosting_type
        self.num_leaves = num_leaves
        self.max_depth = max_depth
        self.learning_rate = learning_rate
        self.n_estimators = n_estimators
        self.subsample_for_bin = subsample_for_bin
        self.objective = objective
        self.class_weight = class_weight
        self.min_split_gain = min_split_gain
        self.min_child_weight = min_child_weight
        self.min_child_samples = min_child_samples
        self.subsample = subsample
        self.subsample_freq = subsample_freq
        self.colsample_bytree = colsample_bytree
        self.reg_alpha = reg_alpha
        self.reg_lambda = reg_lambda
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.importance_type = importance_type
        self.device = device
        self.memory = memory
        self._others = others

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {**super().get_params(deep), **self._others}

    def set_params(self, **params: Any) -> Self:
        named = super().get_params(False)
        self._others = self._others | {name: value for name, value in params.items() if name not in named}
        super().set_params(**{name: value for name, value in params.items() if name in named})
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        features: Names | None = None,
        eval_set: Sequence[tuple[Any, Any]] | None = None,
        eval_names: Sequence[str] | None = None,
        eval_sample_weight: Sequence[Any] | None = None,
        eval_metric: str | Sequence[str] | None = None,
        categorical_feature: Iterable[str | int] | str = "auto",
        callbacks: Iterable[Callback] = (),
        init_model: "Model | _Estimator | None" = None,
    ) -> Self:
        """`X` is an array, a frame or a sparse matrix, of which every column is a feature, or else a Dataset.

        With a Dataset, `y` and `sample_weight` name its columns, and `features` is as for `coltile.train`.
        """
        earlier = init_model.model_ if isinstance(init_model, _Estimator) else init_model
        self.__dict__.pop("model_", None)
        params, is_dataset = self._trainer_params(eval_metric, categorical_feature), isinstance(X, Dataset)
        if features is not None and not is_dataset:
            raise ArgumentError("features chooses among the columns of a Dataset: pass just those as X")
        pairs = [eval_set] if isinstance(eval_set, tuple) and not isinstance(eval_set[0], tuple) else eval_set or []
        names = eval_names or [f"valid_{place}" for place in range(len(pairs))]
        weights = eval_sample_weight or [None] * len(pairs)
        if not len(pairs) == len(names) == len(weights):
            raise ArgumentError("eval_names and eval_sample_weight need an item for each pair in eval_set")
        if any(isinstance(rows, Dataset) != is_dataset for rows, _ in pairs):
            raise ColumnTypeError("X and the rows in eval_set must all be Datasets, or none of them")
        is_weighted = any(each is not None for each in (sample_weight, *weights))
        # Once they are copied to names of their own, nothing shows that a label or weight has replaced a column.
        if is_dataset and isinstance(earlier, Model):
            X = with_features(
                X, Preparation(trained_of(earlier).recipes, SAME_STEPS), labels=trained_of(earlier).labels
            )
        ds = self._dataset(X, y, sample_weight, is_weighted, reset=True)
        if replaced := replaced_labels(X, y, sample_weight) if is_dataset else {}:
            pairs = [
                (with_features(rows, Preparation({}, SAME_STEPS), labels=replaced), each) for rows, each in pairs
            ]
        evals = [
            (self._dataset(rows, labels, weight, is_weighted, reset=False), name)
            for (rows, labels), weight, name in zip(pairs, weights, names, strict=True)
        ]
        if not is_dataset:
            features = self._names
        elif features is None and not ds.bins:
            # Else the columns of the label and the weight would be features, beside their copies.
            ds = ds.drop(*{y, sample_weight} - {None})
        elif features is None:
            features = [name for name in ds.bins or () if name not in (y, sample_weight)]
        self.evals_result_: dict[str, Any] = {}
        self.model_ = train(
            _with_metrics(params | self._objective(ds, None if is_dataset else y, earlier), eval_metric),
            ds,
            label=_LABEL,
            features=features,
            weight=_WEIGHT if is_weighted else None,
            evals=evals,
            init_model=earlier,
            callbacks=callbacks,
            evals_result=self.evals_result_,
            memory=self.memory,
        )
        self._take_classes(self.model_)
        if replaced:
            self.model_ = Model(replace(trained_of(self.model_), labels=replaced))
        if is_dataset:
            self.feature_names_in_ = np.array(list(self.model_.bins), object)
            self.n_features_in_ = len(self.feature_names_in_)
        return self

    def _objective(self, ds: Dataset, labels: Any, earlier: Any) -> dict[str, Any]:
        return {}

    def _take_classes(self, model: Model) -> None:
        pass

    def _trainer_params(self, metric: Any, categorical: Any) -> dict[str, Any]:
        """Without those that have their defaults, which would contradict the same parameter under another name."""
        if callable(self.objective) or any(map(callable, metric if isinstance(metric, list | tuple) else [metric])):
            raise ArgumentError("an objective or a metric must be a name here: coltile.train takes functions")
        if self.importance_type not in ("split", "gain"):
            raise ArgumentError(f"importance_type must be 'split' or 'gain', not {self.importance_type!r}")
        defaults = inspect.signature(_Estimator.__init__).parameters
        params = {
            name: value
            for name, value in self.get_params(False).items()
            if name not in _NOT_OF_TRAINER and (name not in defaults or value != defaults[name].default)
        }
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            params["random_state"] = int.from_bytes(self.random_state.bytes(3))
        if not (isinstance(categorical, str) and categorical == "auto"):
            params["categorical_feature"] = categorical
        return params

    @property
    def _names(self) -> Sequence[str]:
        names = getattr(self, "feature_names_in_", None)
        return default_names(self.n_features_in_) if names is None else names.tolist()

    def _dataset(self, X: Any, y: Any, weight: Any, is_weighted: bool, reset: bool) -> Dataset:
        """With the label, and if `is_weighted` a weight, under names of their own."""
        if isinstance(X, Dataset):
            if not isinstance(y, str) or not isinstance(weight, str | None):
                raise ColumnTypeError("with a Dataset, y and sample_weight are the names of its columns")
            weights = {_WEIGHT: 1.0 if weight is None else col(weight)} if is_weighted else {}
            return X.with_columns(**{_LABEL: col(y)}, **weights)
        if y is None:
            raise ArgumentError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        rows = self._checked(X, reset)
        columns = {_LABEL: self._labels(_validation.column_or_1d(on_host(y), warn=True))}
        if is_weighted:
            columns[_WEIGHT] = np.ones(rows.shape[0]) if weight is None else _weights(weight)
        if isinstance(rows, pa.Table):
            return from_arrow(dict(zip(self._names, rows.columns, strict=True)) | columns, device=self.device)
        return from_numpy(rows, names=self._names, device=self.device, **columns)

    def _labels(self, y: NDArray[Any]) -> Any:
        return _utils.check_array(y, ensure_2d=False, input_name="y")

    def _checked(self, X: Any, reset: bool) -> Any:
        """A matrix, or for a frame a table with the names of the features."""
        is_frame = hasattr(X, "__arrow_c_stream__") and not hasattr(X, "__array_interface__")
        if is_frame or is_on_card(X):
            _validation.validate_data(self, X, reset=reset, skip_check_array=True)
        if is_frame:
            return (frame_to_arrow(X) if hasattr(X, "iloc") else pa.table(X)).rename_columns(self._names)
        if is_on_card(X):
            return X
        if isinstance(X, np.ma.MaskedArray):
            X = np.where(np.ma.getmaskarray(X), np.nan, X.data)
        return _validation.validate_data(self, X, reset=reset, accept_sparse=is_sparse(X), ensure_all_finite=False)

    def _scores(self, X: Any, raw_score: bool, pred_contrib: bool, prepared: bool | None) -> NDArray[Any]:
        _validation.check_is_fitted(self)
        binned = None if isinstance(X, Dataset) else False
        # A model that makes its own features says itself which columns it needs.
        is_for_model = trained_of(self.model_).recipes and (is_matrix(X) or hasattr(X, "__arrow_c_stream__"))
        rows = X if isinstance(X, Dataset) or is_for_model else self._checked(X, False)
        return self.model_.predict(rows, margin=raw_score, binned=binned, contribs=pred_contrib, prepared=prepared)

    def _scored(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        """The arguments of `score`, with the values of a Dataset's columns in place of their names."""
        if not isinstance(X, Dataset):
            return X, y, sample_weight
        _validation.check_is_fitted(self)
        rows = with_features(X, Preparation({}), labels=trained_of(self.model_).labels)

        def values(given: Any) -> Any:
            if not isinstance(given, str):
                return given
            return np.asarray(rows.with_columns(**{_LABEL: col(given)}).select(_LABEL).to_arrow()[_LABEL])

        return X, values(y), values(sample_weight)

    @property
    def booster_(self) -> Any:
        """`model_.booster`, which needs LightGBM."""
        _validation.check_is_fitted(self)
        return self.model_.booster

    @property
    def best_iteration_(self) -> int | None:
        _validation.check_is_fitted(self)
        return self.model_.best_iteration

    @property
    def feature_importances_(self) -> NDArray[Any]:
        """For each feature its number of splits, or with `importance_type="gain"` the sum of their gains."""
        _validation.check_is_fitted(self)
        text, count = trained_of(self.model_).text, len(self.model_.bins)
        if self.importance_type == "gain":
            return gains(text, count)
        used = " ".join(fields_of(tree).get("split_feature", "") for tree in Text.of(text).trees)
        return np.bincount(np.array(used.split(), np.intp), minlength=count)


def _with_metrics(params: dict[str, Any], added: str | Sequence[str] | None) -> dict[str, Any]:
    """As in LightGBM's wrappers, they come before those of the parameters, or the objective's own."""
    if added is None:
        return params
    given = Parameters.of({name: value for name, value in params.items() if name in ("objective", *_METRIC)})
    own = objective_class(given.objective).metric if given.metric is None else given.metric
    metrics = [name for each in (added, own) for name in (each.split(",") if isinstance(each, str) else each)]
    return {name: value for name, value in params.items() if name not in _METRIC} | {"metric": metrics}


def _weights(given: Any) -> NDArray[np.float64]:
    weights: NDArray[np.float64] = _utils.check_array(
        on_host(given), ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.ndim != 1:
        raise ArgumentError(f"sample_weight must have one number for each row, not the shape {weights.shape}")
    if not weights.any():
        raise ArgumentError("every sample weight is zero: at least one must be above that")
    return weights


class Regressor(_base.RegressorMixin, _Estimator):  # type: ignore[misc,name-defined]
    """Gradient-boosted trees for a number. After `fit`, `model_` is the `coltile.Model`."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R². With a Dataset, `y` and `sample_weight` may name its columns."""
        return float(super().score(*self._scored(X, y, sample_weight)))

    def predict(
        self, X: Any, *, raw_score: bool = False, pred_contrib: bool = False, prepared: bool | None = None
    ) -> NDArray[Any]:
        return self._scores(X, raw_score, pred_contrib, prepared)


class Classifier(_base.ClassifierMixin, _Estimator):  # type: ignore[misc,name-defined]
    """Gradient-boosted trees for two or more classes. After `fit`, `model_` is the `coltile.Model`."""

    def _labels(self, y: NDArray[Any]) -> Any:
        _utils.assert_all_finite(y, input_name="y")
        _multiclass.check_classification_targets(y)
        return y

    def _objective(self, ds: Dataset, labels: Any, earlier: Any) -> dict[str, Any]:
        if labels is None:
            self.classes_ = ds.fit_bins([_LABEL], categorical=[_LABEL])[_LABEL].categories
        else:
            self.classes_ = np.unique(np.asarray(on_host(labels)))
        if isinstance(earlier, Model):
            self._take_classes(earlier)
        if len(self.classes_) < 2:
            raise ArgumentError("y has only one class, and a classifier needs rows of two")
        if self.objective not in (None, "binary", "multiclass", "softmax"):
            raise ArgumentError(f"objective must be 'binary' or 'multiclass', not {self.objective!r}")
        return {"objective": self.objective or ("binary" if len(self.classes_) == 2 else "multiclass")}

    def _take_classes(self, model: Model) -> None:
        """A model can have classes that no row has: by `num_class`, or from a model that it continues."""
        if model.classes is not None and len(model.classes) > len(self.classes_):
            self.classes_ = model.classes
        self.n_classes_ = len(self.classes_)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy. With a Dataset, `y` and `sample_weight` may name its columns."""
        return float(super().score(*self._scored(X, y, sample_weight)))

    def predict_proba(self, X: Any, *, prepared: bool | None = None) -> NDArray[Any]:
        """Rows by `classes_`."""
        chances = self._scores(X, False, False, prepared)
        return np.column_stack([1 - chances, chances]) if chances.ndim == 1 else chances

    def decision_function(self, X: Any, *, prepared: bool | None = None) -> NDArray[Any]:
        margins = self._scores(X, True, False, prepared)
        return margins[:, 1] - margins[:, 0] if margins.shape[1:] == (2,) else margins

    def predict(
        self, X: Any, *, raw_score: bool = False, pred_contrib: bool = False, prepared: bool | None = None
    ) -> NDArray[Any]:
        if raw_score or pred_contrib:
            return self._scores(X, raw_score, pred_contrib, prepared)
        likeliest = self.predict_proba(X, prepared=prepared).argmax(axis=1)
        classes: NDArray[Any] = self.classes_[likeliest]
        return classes
