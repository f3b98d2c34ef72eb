"""Decide whether a training runs across the workers of a cluster, or in this process."""

import ipaddress
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from coltile.errors import warn
from coltile.errors.remedies import Message, Remedy

_ENCRYPTED = ("tls://", "wss://")
_OPEN_PORTS = Message(" (", Remedy("open_ports", True), " allows that)")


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
