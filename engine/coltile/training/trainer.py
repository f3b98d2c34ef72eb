"""The one `train` of all trainers, and what it asks of each."""

import ipaddress
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from coltile.dataset import Dataset, query_of
from coltile.errors import ArgumentError, warn
from coltile.errors.remedies import Message, Remedy
from coltile.models.file import Trained
from coltile.models.model import Model
from coltile.models.preparation import Preparation
from coltile.training.classes import Objective
from coltile.training.containers import inputs_of, shared_inputs
from coltile.training.features import Columns, chosen_inputs
from coltile.training.inputs import Evals, Inputs, named_evals, watched_last
from coltile.training.scoring import SAME_STEPS, with_features
from coltile.training.task import Outcome, Task, check_continues, continued, prepare

_ENCRYPTED = ("tls://", "wss://")
_OPEN_PORTS = Message(" (", Remedy("open_ports", True), " allows that)")


@dataclass(frozen=True)
class Trainer(ABC):
    """One training, as a library does it."""

    NAME: ClassVar[str]
    CONTINUES: ClassVar[str] = "init_model"
    """The option that has a Model to continue."""

    params: Mapping[str, Any]
    options: Mapping[str, Any]
    """Keyword arguments of the library's own `train`."""
    earlier: Trained | None = field(default=None, kw_only=True)

    @property
    @abstractmethod
    def objective(self) -> Objective: ...

    @abstractmethod
    def checked(self, inputs: Inputs, evals: Collection[str]) -> Self:
        """With the parameters and options as the library takes them. It reads no row."""

    @abstractmethod
    def stops_early(self, evals: Collection[str]) -> bool:
        """Whether an evaluation set is to choose the model's last round."""

    @abstractmethod
    def run(self, task: Task) -> Outcome:
        """Build the library's containers, here or on the workers, and boost."""

    def run_on(self, inputs: Inputs, container: Any, evals: Mapping[str, Any]) -> Outcome:
        """Boost on containers that the user has had built."""
        raise ArgumentError(f"{self.NAME} has no container of its own: pass the Dataset")

    def train(self, ds: Any, columns: Columns, evals: Evals, evals_result: dict[str, Any] | None) -> Model:
        """`ds` and `evals` are Datasets, or else all of them containers."""
        named, options, params = named_evals(evals), dict(self.options), self.params
        earlier = continued(self.CONTINUES, self.NAME, options.pop(self.CONTINUES, None))
        given = ds
        if earlier is not None and isinstance(ds, Dataset):
            ds = with_features(ds, Preparation(earlier.recipes, SAME_STEPS), labels=earlier.labels)
        if (inputs := inputs_of(ds)) is None:
            inputs, params = chosen_inputs(ds, columns, params, earlier)
        recipes = {**(earlier.recipes if earlier else {}), **inputs.recipes}
        known = query_of(ds).schema.recipes if isinstance(ds, Dataset) else {}
        labels = {name: known[name] for name in inputs.labels if name in known and known[name].hides_input(name)}
        for name, each in named.items():
            if isinstance(each, Dataset) and isinstance(ds, Dataset):
                preparation = Preparation(recipes, f"for {name!r} in evals, {SAME_STEPS}")
                named[name] = ds if each is given else with_features(each, preparation, labels=labels)
        if earlier is not None:
            check_continues(self.CONTINUES, earlier, inputs)
        trainer = replace(self, params=params, options=options, earlier=earlier).checked(inputs, named)
        if trainer.stops_early(named):
            named = watched_last(named, ds)
        if isinstance(ds, Dataset):
            outcome = trainer.run(prepare(inputs, trainer.objective, ds, named, earlier))
        else:
            outcome = trainer.run_on(shared_inputs(ds, named, trainer.objective, columns, earlier), ds, named)
        if evals_result is not None:
            evals_result.update(outcome.history)
        return Model(replace(outcome.trained, recipes=recipes, labels=labels), history=outcome.history)


def training_workers(
    client: Any, trainer: str, hindrance: str | None, open_ports: bool, listens_everywhere: bool = False
) -> list[str]:
    """The workers to train on. None at all if this process has to train, which is then said.

    `hindrance` names something of the training that the trainer gets wrong across workers.
    """
    if client is None:
        return []
    from coltile.cluster.gangs import running_workers

    if len(workers := running_workers(client)) == 1:
        return workers
    if hindrance is not None:
        reason: str | None = f"it would get {hindrance} wrong"
    else:
        reason = None if open_ports else _shut_door(workers, listens_everywhere)
    if reason is None:
        return workers
    warn(Message(f"{trainer} trains in this process, since across the workers ", reason))
    return []


def _shut_door(workers: Sequence[str], listens_everywhere: bool) -> str | None:
    """What the trainer would do that the cluster was set up not to do, if anything."""
    if any(address.startswith(_ENCRYPTED) for address in workers):
        return Message("its traffic would go round the cluster's TLS", _OPEN_PORTS)
    if listens_everywhere and any(map(_is_loopback, workers)):
        return Message("it would listen on every interface, where the cluster keeps to loopback", _OPEN_PORTS)
    return None


def _is_loopback(address: str) -> bool:
    from coltile.cluster.gangs import host_of

    with suppress(ValueError):
        return ipaddress.ip_address(host_of(address)).is_loopback
    return host_of(address) == "localhost"
