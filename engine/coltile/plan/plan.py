"""A source and the steps that follow it."""

import hashlib
import math
import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from coltile.columns.batch import Batch
from coltile.errors import LimitError
from coltile.limits import MAX_NESTING, MAX_STEPS, check_limit
from coltile.plan.cost import Buffer, Cost
from coltile.plan.sources import ROW, Context, Memo, Source, Supply
from coltile.plan.steps import Bin, Keep, Predict, Step
from coltile.types.schema import Schema, require_flat


def unique_name() -> str:
    return uuid.uuid4().hex


def ancestry_of(fingerprint: object) -> tuple[str]:
    """Of rows that their source can identify, so that two Datasets which open them are known to be the same."""
    return (hashlib.sha256(repr(fingerprint).encode()).hexdigest(),)


@dataclass(frozen=True)
class Plan:
    """Spans number the rows of the source. Where the plan is `exact`, they number its own rows too."""

    source: Source
    schema: Schema
    steps: tuple[Step, ...] = ()
    draws: int = 0
    """How many random steps came before, which keeps the next one independent of them."""
    subset: bool = False
    """Whether rows have been dropped or moved since the data was last read, saved or persisted."""
    renumbered: bool = False
    """Whether a row's position can differ from its source row number."""
    repeats: bool = False
    """Whether some rows may be copies of one another."""
    identity: str = ROW
    """The hidden column in which copies of a row are equal."""
    joined_spaces: tuple[str, ...] = ()
    """The `spaces` after a `concat`."""
    nesting: int = 0
    """How many sources and steps are still running while the first reads, which Python's stack bounds."""
    counts: Memo = field(default_factory=Memo, compare=False)
    """The rows that the steps leave in each span. Plans that differ only in their columns share it."""
    ancestry: tuple[str, ...] = field(default_factory=lambda: (unique_name(),), compare=False)
    """Names the rows. Each subset adds a name, so a plan's rows are among those of any plan with a prefix of it."""

    def __post_init__(self) -> None:
        if self.nesting > MAX_NESTING:
            raise LimitError(
                f"a chain of more than {MAX_NESTING} takes, counted folds and samples with replacement is past the "
                "limit: save() or persist() along the way"
            )

    @property
    def spaces(self) -> tuple[str, ...]:
        """Names for the sources that number the rows. Two rows with the same number in one space are copies."""
        return self.joined_spaces or self.ancestry[:1]

    @property
    def exact(self) -> bool:
        return not any(step.changes_rows for step in self.steps)

    @property
    def rows(self) -> int | None:
        """How many rows come out, where that is known without a pass."""
        return self.source.rows if self.exact else None

    @property
    def growth(self) -> float:
        return math.prod(step.growth for step in self.steps)

    def then(self, step: Step, schema: Schema | None = None) -> "Plan":
        check_limit("steps since the last save() or persist()", len(self.steps) + 1, MAX_STEPS)
        plan = replace(self, steps=(*self.steps, step), schema=schema or self.schema)
        return replace(plan.as_subset(), counts=Memo()) if step.changes_rows else plan

    def as_subset(self) -> "Plan":
        """With a note that its rows have just been dropped, moved or repeated."""
        ancestry = (*self.ancestry, unique_name())
        return replace(self, schema=self.schema.of_subset(), subset=True, renumbered=True, ancestry=ancestry)

    def resolve(self, supply: Supply) -> "Plan":
        """This plan with the side inputs of its source and steps."""
        source = self.source.resolve(supply)
        return replace(self, source=source, steps=tuple(step.resolve(supply) for step in self.steps))

    def on_host(self) -> "Plan":
        return replace(self, source=self.source.on_host())

    def narrow(self, names: Collection[str]) -> "Plan":
        """One backward pass finds what each step must leave behind, and so what must be read."""
        schema = self.schema.select([name for name in names if name in self.schema.types])
        for name, type in schema.types.items():
            require_flat(name, type)
        live = dict.fromkeys(names)
        steps: list[Step] = []
        for step in reversed(self.steps):
            if (narrowed := step.narrow(live)) is not None:
                steps += [Keep(tuple(live)), narrowed]
                written = narrowed.writes
                live = {name: None for name in live if name not in written} | dict.fromkeys(narrowed.reads)
        return Plan(self.source.narrow(live), schema, tuple(reversed(steps)))

    def cost(self) -> Cost:
        """Steps run one after another, so only the dearest one's temporaries count."""
        costs = [step.cost() for step in self.steps]
        temporaries = [[buffer for buffer in cost.declared if _is_temporary(buffer)] for cost in costs]
        dearest = max(temporaries, key=lambda buffers: sum(each.row_bytes for each in buffers), default=[])
        lasting = [buffer for cost in costs for buffer in cost.declared if not _is_temporary(buffer)]
        copies, halo = sum(cost.copies for cost in costs), sum(cost.halo for cost in costs)
        return self.source.cost() + Cost.of(*lasting, *dearest, copies=copies, halo=halo)

    def cut(self, span: range, inputs: list[Any]) -> "Plan":
        return replace(self, source=self.source.cut(span, inputs))

    def scan(self, span: range, context: Context) -> Iterator[Batch]:
        # A GPU does its own binning.
        source, steps = (
            _binned_early(self.source, self.steps) if context.backend.device == "cpu" else (self.source, self.steps)
        )
        batches = source.scan(span, context)
        for step in steps:
            batches = step.run(batches, context)
        return batches


def _is_temporary(buffer: Buffer) -> bool:
    return buffer.share == "scratch" and not buffer.fixed_bytes


def _binned_early(source: Source, steps: Sequence[Step]) -> tuple[Source, list[Step]]:
    """Let the source give codes where that is quicker than values, unless an earlier step uses the column."""
    used: set[str] = set()
    kept: list[Step] = []
    for step in _with_plain_binning(steps):
        rest = step
        if type(step) is Bin:
            source, taken = source.binning({name: bins for name, bins in step.bins.items() if name not in used})
            rest = replace(step, bins={name: bins for name, bins in step.bins.items() if name not in taken})
        if not isinstance(step, Keep):
            used.update(step.reads, step.writes)
        kept.append(rest)
    return source, kept


def _with_plain_binning(steps: Sequence[Step]) -> Iterator[Step]:
    """A model's features are binned by a step of their own, where nothing later needs their values."""
    for step, following in pairwise([*steps, None]):
        if isinstance(step, Predict) and isinstance(following, Keep):
            yield from step.apart(following.names)
        elif step is not None:
            yield step
