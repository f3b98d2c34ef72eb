"""The trainer's parameters, with LightGBM's names, aliases and defaults."""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from coltile.errors import ArgumentError, Message, Remedy
from coltile.limits import MAX_CLASSES, MAX_LEAVES
from coltile.models.metrics import MetricOptions

Reader = Callable[[Any], Any]
"""It turns a given value into the one to use, or raises a ValueError that says what is wanted."""


def _number(
    least: float = -math.inf, most: float = math.inf, *, open_ends: str = "", whole: bool = False
) -> Reader:
    """`open_ends` has "(" or ")" for an end that is itself out of range. Text is read, as LightGBM does."""
    low = f"above {least:g}" if "(" in open_ends else f"at least {least:g}"
    high = f"below {most:g}" if ")" in open_ends else f"at most {most:,g}"
    bounds = " and ".join(words for words, end in ((low, least), (high, most)) if math.isfinite(end))

    def read(given: Any) -> float:
        number = math.nan
        with suppress(ValueError, OverflowError):
            number = float(given) if isinstance(given, Real | str) and not isinstance(given, bool) else math.nan
        on_an_open_end = (number == least and "(" in open_ends) or (number == most and ")" in open_ends)
        if not (math.isfinite(number) and least <= number <= most) or on_an_open_end or (whole and number % 1):
            raise ValueError(f"a {'whole ' * whole}number {f'that is {bounds}' if bounds else ''}".strip())
        return int(number) if whole else number

    return read


def _flag(given: Any) -> bool:
    if (word := str(given).lower()) not in ("true", "false", "1", "0"):
        raise ValueError("True or False")
    return word in ("true", "1")


def _list_of(item: Reader) -> Reader:
    def read(given: Any) -> tuple[Any, ...]:
        items = given.split(",") if isinstance(given, str) else given if isinstance(given, Iterable) else [given]
        return tuple(map(item, items)) or item(None)

    return read


def _as_given(given: Any) -> Any:
    return given


_WHOLE, _COUNT, _POSITIVE_COUNT = (_number(least, whole=True) for least in (-math.inf, 0, 1))
_AMOUNT, _POSITIVE, _SHARE = _number(0), _number(0, open_ends="("), _number(0, 1, open_ends="(")


def _parameter(default: Any, read: Reader, aliases: str = "", *, only_for: str = "") -> Any:
    """`only_for` names the objectives or metrics without which it has no effect."""
    return field(default=default, metadata={"read": read, "aliases": aliases.split(), "only_for": only_for.split()})


@dataclass(frozen=True)
class Parameters:
    objective: Any = _parameter("regression", _as_given, "objective_type app application loss")
    metric: Any = _parameter(None, _as_given, "metrics metric_types")
    num_iterations: int | None = _parameter(
        None,
        _POSITIVE_COUNT,
        "num_iteration n_iter num_tree num_trees num_round num_rounds nrounds num_boost_round "
        "n_estimators max_iter",
    )
    learning_rate: float = _parameter(0.1, _POSITIVE, "shrinkage_rate eta")
    boost_from_average: bool = _parameter(True, _flag)

    num_leaves: int = _parameter(
        31, _number(2, MAX_LEAVES, whole=True), "num_leaf max_leaves max_leaf max_leaf_nodes"
    )
    max_depth: int = _parameter(-1, _WHOLE)
    min_data_in_leaf: int = _parameter(20, _COUNT, "min_data_per_leaf min_data min_child_samples min_samples_leaf")
    min_sum_hessian_in_leaf: float = _parameter(
        1e-3, _AMOUNT, "min_sum_hessian_per_leaf min_sum_hessian min_hessian min_child_weight"
    )
    min_gain_to_split: float = _parameter(0.0, _AMOUNT, "min_split_gain")
    lambda_l1: float = _parameter(0.0, _AMOUNT, "reg_alpha l1_regularization")
    lambda_l2: float = _parameter(0.0, _AMOUNT, "reg_lambda lambda l2_regularization")
    max_delta_step: float = _parameter(0.0, _number(), "max_tree_output max_leaf_output")
    monotone_constraints: Any = _parameter((), _as_given, "mc monotone_constraint monotonic_cst")
    interaction_constraints: Any = _parameter((), _as_given)

    max_cat_to_onehot: int = _parameter(4, _POSITIVE_COUNT)
    max_cat_threshold: int = _parameter(32, _POSITIVE_COUNT)
    min_data_per_group: int = _parameter(100, _POSITIVE_COUNT)
    cat_smooth: float = _parameter(10.0, _AMOUNT)
    cat_l2: float = _parameter(10.0, _AMOUNT)

    bagging_fraction: float = _parameter(1.0, _SHARE, "sub_row subsample bagging")
    pos_bagging_fraction: float = _parameter(
        1.0, _SHARE, "pos_sub_row pos_subsample pos_bagging", only_for="binary"
    )
    neg_bagging_fraction: float = _parameter(
        1.0, _SHARE, "neg_sub_row neg_subsample neg_bagging", only_for="binary"
    )
    bagging_freq: int = _parameter(0, _COUNT, "subsample_freq")
    feature_fraction: float = _parameter(1.0, _SHARE, "sub_feature colsample_bytree")
    feature_fraction_bynode: float = _parameter(1.0, _SHARE, "sub_feature_bynode colsample_bynode")
    seed: int = _parameter(0, _WHOLE, "random_seed random_state")
    bagging_seed: int | None = _parameter(None, _WHOLE, "bagging_fraction_seed")
    feature_fraction_seed: int | None = _parameter(None, _WHOLE)

    num_class: int | None = _parameter(None, _number(1, MAX_CLASSES, whole=True), "num_classes")
    class_weight: Any = _parameter(None, _as_given, only_for="binary multiclass")
    is_unbalance: bool = _parameter(False, _flag, "unbalance unbalanced_sets", only_for="binary")
    scale_pos_weight: float = _parameter(1.0, _POSITIVE, only_for="binary")
    sigmoid: float = _parameter(1.0, _POSITIVE, only_for="binary lambdarank")
    alpha: float = _parameter(MetricOptions.alpha, _POSITIVE, only_for="huber quantile")
    poisson_max_delta_step: float = _parameter(0.7, _POSITIVE, only_for="poisson")
    tweedie_variance_power: float = _parameter(
        MetricOptions.tweedie_variance_power, _number(1, 2, open_ends=")"), only_for="tweedie"
    )
    lambdarank_truncation_level: int = _parameter(30, _POSITIVE_COUNT, only_for="lambdarank")
    lambdarank_norm: bool = _parameter(True, _flag, only_for="lambdarank")
    label_gain: Sequence[float] = _parameter(
        MetricOptions.label_gain, _list_of(_AMOUNT), only_for="lambdarank ndcg"
    )
    eval_at: Sequence[int] = _parameter(
        MetricOptions.eval_at, _list_of(_POSITIVE_COUNT), "ndcg_eval_at ndcg_at", only_for="ndcg"
    )

    early_stopping_round: int = _parameter(0, _WHOLE, "early_stopping_rounds early_stopping n_iter_no_change")
    early_stopping_min_delta: float = _parameter(0.0, _AMOUNT)
    first_metric_only: bool = _parameter(False, _flag)
    verbosity: int = _parameter(1, _WHOLE, "verbose")
    num_threads: int = _parameter(0, _WHOLE, "num_thread nthread nthreads n_jobs")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Parameters":
        """A value of None counts as not given."""
        values: dict[str, Any] = {}
        spelled: dict[str, str] = {}
        for name, value in given.items():
            if value is None or _changes_nothing(name, value):
                continue
            if name not in _BY_NAME:
                raise ArgumentError(_why_unknown(name, value))
            main = _BY_NAME[name].name
            try:
                value = _BY_NAME[name].metadata["read"](value)
            except ValueError as error:
                raise ArgumentError(f"{name} must be {error}, not {value!r}") from None
            if main in values and values[main] != value:
                raise ArgumentError(f"{spelled[main]} and {name} set one parameter: pass only one")
            values[main], spelled[main] = value, name
        return cls(**values)

    @property
    def metric_options(self) -> MetricOptions:
        return MetricOptions(self.alpha, self.tweedie_variance_power, self.eval_at, self.label_gain)

    @property
    def bag_fractions(self) -> tuple[float, float]:
        """Of the rows whose label is not above 0, and of the others."""
        by_class = self.neg_bagging_fraction, self.pos_bagging_fraction
        return by_class if by_class != (1, 1) else (self.bagging_fraction, self.bagging_fraction)

    @property
    def samples_rows(self) -> bool:
        return self.bag_fractions != (1, 1)

    @property
    def samples(self) -> bool:
        return self.samples_rows or min(self.feature_fraction, self.feature_fraction_bynode) < 1

    def check_against(self, in_use: Iterable[str]) -> None:
        """Refuse what would do nothing, or contradicts the rest. `in_use` names the objective and the metrics."""
        used = set(in_use)
        for each in fields(self):
            users = each.metadata["only_for"]
            if users and getattr(self, each.name) != each.default and used.isdisjoint(users):
                raise ArgumentError(
                    f"{each.name} has no effect without {' or '.join(users)}: choose that, or leave it out"
                )
        if "quantile" in used and self.alpha >= 1:
            raise ArgumentError(f"alpha must be below 1 for a quantile, not {self.alpha}")
        if self.samples_rows and not self.bagging_freq:
            raise ArgumentError("a bagging fraction has no effect without bagging_freq: set that to 1")
        if self.bagging_fraction != 1 and self.bag_fractions != (self.bagging_fraction,) * 2:
            raise ArgumentError("pass bagging_fraction, or the fractions for each class, but not both")
        if self.is_unbalance and self.scale_pos_weight != 1:
            raise ArgumentError("is_unbalance and scale_pos_weight both weigh the positive class: pass only one")


_BY_NAME = {name: each for each in fields(Parameters) for name in (each.name, *each.metadata["aliases"])}

_ALWAYS_SO = {
    "boosting boosting_type boost": ("gbdt", "gbrt"),
    "data_sample_strategy": ("bagging",),
    "monotone_constraints_method monotone_constraining_method mc_method": ("basic",),
    "deterministic force_col_wise force_row_wise feature_pre_filter": ("true", "false", "1", "0"),
    "use_missing": ("true", "1"),
    "extra_trees linear_tree use_quantized_grad reg_sqrt zero_as_missing bagging_by_query": ("false", "0"),
    "path_smooth monotone_penalty": ("0", "0.0"),
    "tree_learner": ("serial", "data", "data_parallel"),
    "task": ("train",),
    "device device_type": ("cpu",),
    "metric": ("",),
    "subsample_for_bin bin_construct_sample_cnt": ("200000",),
    "importance_type": ("split", "gain"),
}
"""LightGBM's parameters, with the values that give the model that this trainer gives anyway."""

_ELSEWHERE = {
    "lightgbm": """
        auc_mu_weights bagging_by_query boost boosting boosting_type cegb_penalty_feature_coupled
        cegb_penalty_feature_lazy cegb_penalty_split cegb_tradeoff data_sample_strategy drop_rate drop_seed
        extra_seed extra_tree extra_trees fair_c fc feature_contri feature_contrib feature_penalty
        forcedsplits_filename lambdarank_position_bias_regularization map_at map_eval_at max_drop mc_method
        mc_penalty monotone_constraining_method monotone_constraints_method monotone_penalty multi_error_top_k
        num_grad_quant_bins objective_seed other_rate path_smooth quant_train_renew_leaf reg_sqrt skip_drop
        stochastic_rounding top_k top_rate tree_learner uniform_drop use_quantized_grad xgboost_dart_mode
    """,
    "xgboost": """
        aft_loss_distribution aft_loss_distribution_scale base_score booster colsample_bylevel eval_metric gamma
        grow_policy huber_slope lambdarank_num_pair_per_sample lambdarank_pair_method min_split_loss
        multi_strategy normalize_type num_parallel_tree one_drop quantile_alpha rate_drop sample_type
        sampling_method tree_method
    """,
    "catboost": """
        auto_class_weights bagging_temperature bootstrap_type class_weights depth iterations l2_leaf_reg
        leaf_estimation_iterations leaf_estimation_method loss_function od_type od_wait one_hot_max_size
        random_strength rsm score_function thread_count
    """,
}
_INSTEAD = {
    "device device_type num_gpu gpu_device_id gpu_platform_id": "it trains on the Dataset's device, so open the "
    "source with device=",
    "histogram_pool_size hist_pool_size two_round": "pass memory= to train()",
    "max_bin max_bins categorical_feature max_bin_by_feature min_data_in_bin bin_construct_sample_cnt "
    "subsample_for_bin zero_as_missing use_missing forcedbins_filename": "that is decided by fit_bins()",
    "is_provide_training_metric training_metric is_training_metric": "pass the training set in evals",
    "linear_tree linear_trees linear_lambda": "linear leaves need raw values, which only LightGBM itself takes",
}


def _changes_nothing(name: str, value: Any) -> bool:
    return any(name in names.split() and str(value).lower() in values for names, values in _ALWAYS_SO.items())


def lacks(what: str, trainer: str) -> str:
    other = Remedy("trainer", trainer, f"coltile.interop.{trainer}.train")
    return Message(f"the built-in trainer has no {what}, but ", other, " has")


def _why_unknown(name: str, value: Any) -> str:
    for trainer, names in _ELSEWHERE.items():
        if name in names.split():
            return lacks(f"{name}={value!r}", trainer)
    for names, remedy in _INSTEAD.items():
        if name in names.split():
            return f"{name} is no parameter of the built-in trainer: {remedy}"
    close = difflib.get_close_matches(str(name), _BY_NAME, 1)
    return f"{name!r} is no parameter of the built-in trainer: " + (
        f"did you mean {close[0]!r}?" if close else "remove it"
    )
