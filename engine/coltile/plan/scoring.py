"""Extend a plan by a model's scores."""

from collections.abc import Sequence

from coltile.errors import ColumnTypeError
from coltile.models.scorer import Predictor, Scorer
from coltile.plan import building
from coltile.plan.plan import Plan
from coltile.plan.steps.columns import Rename
from coltile.plan.steps.predicting import Predict
from coltile.plan.values import computed_lineage, unbinned
from coltile.types.dtypes import arrow_type
from coltile.types.schema import as_names


def with_predictions(plan: Plan, model: Predictor, name: str, margin: bool) -> Plan:
    if not isinstance(model, Predictor):
        raise ColumnTypeError(
            f"with_predictions() takes a Model, not {type(model).__name__}: see load_model() and from_booster()"
        )
    scorer, (name,) = model._scorer_for(plan.schema, bool(margin)), as_names([name])
    return scored(plan, scorer, prediction_names(model, scorer, name))


def prediction_names(model: Predictor, scorer: Scorer, name: str) -> list[str]:
    return [name] if scorer.outputs == 1 else [f"{name}_{each}" for each in model._output_names(scorer.outputs)]


def scored(plan: Plan, scorer: Scorer, names: Sequence[str]) -> Plan:
    coding = tuple(building.bin(plan, scorer.bins).steps[len(plan.steps) :])
    if offsets := [name for name in scorer.offsets if name in plan.schema.bins]:
        coding += unbinned(plan, offsets).steps[len(plan.steps) :]
    # Nothing here has a use for the raw values that a `bin` sets aside.
    coding = tuple(step for step in coding if not isinstance(step, Rename))
    schema = plan.schema.adding(dict.fromkeys(names, arrow_type(scorer.dtype)))
    lineage = {name: computed_lineage(plan.schema, name, (), False) for name in names}
    return plan.then(Predict(scorer, coding, tuple(names)), schema.noting(lineage))
