"""Run tasks that talk to each other, one on each of some workers: all of them at once, or none.

A `Mesh` connects them directly, so that they can trade bytes in step.
"""

import hmac
import selectors
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from distributed import Client, Future, Lock, get_worker, wait
from distributed.comm.addressing import get_address_host

from coltile.cluster.client import WATCH_SECONDS, Watchdog, cancel, gather
from coltile.cluster.graphs import stop_if_cancelled
from coltile.errors import ClusterError, ColtileError

Meet = Callable[[Any], Sequence[Any]]
"""Waits until every member has called it, and gives what each passed, in their order. A member calls it once."""
Member = tuple[Callable[[Meet, Any], Any], Any]
"""A task's function, and its last argument, in which Dask puts values in the place of futures."""

_GRACE_SECONDS = 2
_LOCK = "coltile-gang"
_CONNECT_SECONDS = 30
_HELLO_SECONDS = 5
_RANK_BYTES = 4


@dataclass
class _Gate:
    offer: Any
    offers: Sequence[Any] = ()
    opened: threading.Event = field(default_factory=threading.Event)


_gates: dict[str, _Gate] = {}
"""In a worker's process, by task key, what the tasks that have started are waiting on."""


def host_of(address: str) -> str:
    """Where a process of the cluster can be reached by other means than Dask's."""
    return "127.0.0.1" if address.startswith("inproc") else get_address_host(address).strip("[]")


def run_gang(client: Client, name: str, members: Mapping[str, Member], echo: type[Exception]) -> list[Any]:
    """The result of each worker's task. `echo` is what a member raises when it has only lost touch with another."""
    # Two gangs that each got some of the workers would wait for each other.
    with client.as_current(), Lock(_LOCK), ExitStack() as stack:
        futures: dict[str, Future[Any]] = {}
        stack.callback(cancel, client, futures.values())
        for worker, (function, inputs) in members.items():
            key = f"coltile-{name}-{uuid.uuid4().hex}"
            # As a partial, so that Dask does not search the plans and parameters for keys.
            task = partial(function, partial(_meet, key))
            futures[worker] = client.submit(task, inputs, key=key, workers=[worker], priority=100)
        _watch(client, futures, echo)
        return gather(client, list(futures.values()))


def _meet(key: str, offer: Any) -> Sequence[Any]:
    _gates[key] = gate = _Gate(offer)
    try:
        while not gate.opened.wait(WATCH_SECONDS):
            stop_if_cancelled()
    finally:
        del _gates[key]
    return gate.offers


def _offered(keys: Mapping[str, str], dask_worker: Any) -> dict[str, Any]:
    gate = _gates.get(keys[dask_worker.address])
    return {} if gate is None else {"offer": gate.offer}


def _open_gate(keys: Mapping[str, str], offers: Sequence[Any], dask_worker: Any) -> None:
    gate = _gates[keys[dask_worker.address]]
    gate.offers = offers
    gate.opened.set()


def _let_go(client: Client, keys: Mapping[str, Any]) -> bool:
    """Open the gates if every worker's task has reached its own. A worker that is lost gives no answer."""
    try:
        answers = client.run(_offered, keys, workers=list(keys), on_error="return")
    except (KeyError, OSError):
        return False
    if ready := all(isinstance(answers.get(worker), dict) and answers[worker] for worker in keys):
        offers = [answers[worker]["offer"] for worker in keys]
        client.run(_open_gate, keys, offers, workers=list(keys), on_error="ignore")
    return ready


def _watch(client: Client, futures: Mapping[str, "Future[Any]"], echo: type[Exception]) -> None:
    """Start the tasks together and wait for them. Raises as soon as one has failed or cannot finish."""
    watchdog = Watchdog(client)
    last_able, going = time.monotonic(), False
    while True:
        going = going or _let_go(client, {worker: future.key for worker, future in futures.items()})
        _wait(list(futures.values()), WATCH_SECONDS if going else WATCH_SECONDS / 5)
        if failed := any(future.status in ("error", "cancelled") for future in futures.values()):
            # The first to report may only have noticed another's failure.
            _wait(list(futures.values()), _GRACE_SECONDS if going else 0)
        workers = watchdog.workers()
        pending = [worker for worker, future in futures.items() if future.status != "finished"]
        if lost := [worker for worker in pending if worker not in workers]:
            raise ClusterError(f"worker {lost[0]} left during training: look in its log, and train again")
        if failed:
            _raise_cause(list(futures.values()), echo)
        if not pending:
            return
        stuck = [
            worker
            for worker in pending
            if workers[worker]["status"] == "paused"
            and not workers[worker]["metrics"]["task_counts"].get("executing")
        ]
        if not stuck:
            last_able = time.monotonic()
        elif time.monotonic() - last_able > watchdog.timeout:
            raise ClusterError(f"worker {stuck[0]} is paused for lack of memory, so training cannot start")


def _wait(futures: "list[Future[Any]]", seconds: float) -> None:
    with suppress(TimeoutError, CancelledError):
        wait(futures, seconds)


def _raise_cause(futures: "list[Future[Any]]", echo: type[Exception]) -> None:
    """Raise the error that is least likely to be an echo of another."""
    errors = [future.exception() for future in futures if future.status == "error"]
    if not errors:
        raise ClusterError("the training was cancelled, or data that it needs has left the cluster")
    raise min(errors, key=lambda e: (isinstance(e, echo), not isinstance(e, ColtileError)))


class LostPeerError(ClusterError):
    """Another member has closed its connections, for a reason that only it knows."""


class Mesh:
    """Every wait ends when a peer goes or the task is cancelled."""

    def __init__(self, rank: int, peers: Mapping[int, socket.socket], selector: selectors.BaseSelector) -> None:
        self.rank = rank
        self.size = len(peers) + 1
        self._peers = peers
        self._selector = selector

    def trade(self, outgoing: Sequence[memoryview], incoming: Sequence[memoryview]) -> None:
        """Send each member its bytes of `outgoing`, and fill its buffer in `incoming` with those that it sends."""
        incoming[self.rank][:] = outgoing[self.rank]
        left = {rank: (outgoing[rank], incoming[rank]) for rank in self._peers}
        ready: Sequence[int] = list(left)
        while True:
            for rank in ready:
                left[rank] = self._advance(rank, *left[rank])
            if not (left := {rank: views for rank, views in left.items() if any(map(len, views))}):
                return
            while not (ready := self._wait(left)):
                stop_if_cancelled()

    def _advance(self, rank: int, sending: memoryview, receiving: memoryview) -> tuple[memoryview, memoryview]:
        """What is still to be done with one peer, after all that can be done without waiting."""
        peer = self._peers[rank]
        try:
            with suppress(BlockingIOError):
                sending = sending[peer.send(sending) :] if len(sending) else sending
            with suppress(BlockingIOError):
                if len(receiving):
                    if not (count := peer.recv_into(receiving)):
                        raise ConnectionResetError("closed")
                    receiving = receiving[count:]
        except OSError as error:
            raise LostPeerError(f"the connection to another worker of the training is lost: {error}") from error
        return sending, receiving

    def _wait(self, left: Mapping[int, tuple[memoryview, memoryview]]) -> list[int]:
        for rank, (sending, receiving) in left.items():
            events = selectors.EVENT_WRITE * bool(len(sending)) | selectors.EVENT_READ * bool(len(receiving))
            self._selector.register(self._peers[rank], events, rank)
        try:
            return [key.data for key, _ in self._selector.select(WATCH_SECONDS)]
        finally:
            for rank in left:
                self._selector.unregister(self._peers[rank])

    def gathered(self, own: bytes) -> bytes:
        """What the members passed, which is of one length, end to end."""
        whole, size = memoryview(bytearray(self.size * len(own))), len(own)
        self.trade([memoryview(own)] * self.size, [whole[n * size : (n + 1) * size] for n in range(self.size)])
        return bytes(whole)

    def all_agree(self, vote: bool) -> bool:
        """Whether every member passed True."""
        return all(self.gathered(bytes([vote])))


@contextmanager
def joined_mesh(rank: int, size: int, token: bytes, meet: Meet) -> Iterator[Mesh]:
    """Meet the others and connect. Each listens where its worker does, and admits only those that have `token`."""
    with ExitStack() as stack:
        peers = _connect_all(rank, size, token, meet, stack) if size > 1 else {}
        for peer in peers.values():
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.setblocking(False)
        yield Mesh(rank, peers, stack.enter_context(selectors.DefaultSelector()))


def _connect_all(rank: int, size: int, token: bytes, meet: Meet, stack: ExitStack) -> dict[int, socket.socket]:
    host, peers = host_of(get_worker().address), dict[int, socket.socket]()
    family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
    with socket.create_server((host, 0), family=family, backlog=size + 128) as listener:
        addresses = meet((host, listener.getsockname()[1]))
        for other in range(rank):
            peers[other] = stack.enter_context(_connect(*addresses[other]))
            peers[other].sendall(token + rank.to_bytes(_RANK_BYTES))
        listener.settimeout(WATCH_SECONDS)
        while len(peers) < size - 1:
            stop_if_cancelled()
            if (admitted := _admit(listener, token)) is not None:
                peers[admitted[0]] = stack.enter_context(admitted[1])
    return peers


def _connect(host: str, port: int) -> socket.socket:
    try:
        return socket.create_connection((host, port), _CONNECT_SECONDS)
    except OSError as error:
        raise LostPeerError(
            f"cannot reach another worker at {host}, port {port} ({error}): let workers connect on any port"
        ) from error


def _admit(listener: socket.socket, token: bytes) -> tuple[int, socket.socket] | None:
    """The rank and connection of the next caller, if one comes soon and belongs to the gang."""
    with suppress(OSError), ExitStack() as stack:
        peer = stack.enter_context(listener.accept()[0])
        peer.settimeout(_HELLO_SECONDS)
        hello = peer.recv(len(token) + _RANK_BYTES, socket.MSG_WAITALL)
        if hmac.compare_digest(hello[:-_RANK_BYTES], token):
            stack.pop_all()
            return int.from_bytes(hello[-_RANK_BYTES:]), peer
    return None
