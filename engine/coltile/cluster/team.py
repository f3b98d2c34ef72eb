"""Workers that keep state between calls, and answer each call together, over Dask's own connections.

The members form a binary tree. A call goes down it and the answers are merged on the way up, so a worker talks to
at most three others, however many there are. The client talks to the root alone.
"""

import asyncio
import concurrent.futures
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, Protocol

from distributed import Client, Future, Worker, secede
from distributed.protocol.serialize import to_serialize

from coltile.cluster.client import WATCH_SECONDS, Watchdog, cancel, running_workers, waiting, watched_call
from coltile.cluster.graphs import stop_if_cancelled
from coltile.cluster.surroundings import enclosing_worker
from coltile.errors import ClusterError, LostWorkerError

_LEAVE_SECONDS = 5
_HANDLER = "coltile_team"


class State(Protocol):
    def close(self) -> None: ...


class _Message:
    """A class that Dask does not know, so that it pickles the whole, with the arrays' bytes beside it."""

    def __init__(self, value: Any, error: Exception | None = None) -> None:
        self.value, self.error = value, error

    def opened(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class Member:
    """One worker's part. It is closed once no task and no result of a task holds it, as when the client is gone."""

    def __init__(self, team: str, worker: Worker, state: State) -> None:
        self.team, self.worker, self.state = team, worker, state
        self.children: Sequence[str] = ()
        self._loop: asyncio.AbstractEventLoop
        self.closed = threading.Event()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "coltile-team")
        self.close = weakref.finalize(self, _close, self.closed, self._thread, state)

    def ask(self, function: Callable[[Any], Any], merge: Callable[[Any, Any], Any]) -> Any:
        """The merged results of a function of the state of this member, and of those below it."""
        request = partial(Member.ask, function=function, merge=merge)
        replies = [
            asyncio.run_coroutine_threadsafe(self._send(each, request), self._loop) for each in self.children
        ]
        try:
            result = function(self.state)
            for reply in replies:
                while not concurrent.futures.wait([reply], WATCH_SECONDS).done:
                    self._check_open()
                result = merge(result, reply.result().opened())
        finally:
            for reply in replies:
                reply.cancel()
        self._check_open()
        return result

    def _check_open(self) -> None:
        if self.closed.is_set():
            raise LostWorkerError(f"worker {self.worker.address} has left the training")

    async def _send(self, child: str, request: Callable[["Member"], Any]) -> Any:
        try:
            return await getattr(self.worker.rpc(child), _HANDLER)(
                team=self.team, call=to_serialize(_Message(request))
            )
        except OSError as error:
            return _Message(None, LostWorkerError(f"worker {self.worker.address} cannot reach {child}: {error}"))

    def answer(self, call: _Message) -> "asyncio.Future[Any]":
        self._check_open()
        self._loop = asyncio.get_running_loop()
        return asyncio.wrap_future(self._thread.submit(call.opened(), self))


def _close(
    closed: threading.Event, thread: concurrent.futures.ThreadPoolExecutor, state: State
) -> "concurrent.futures.Future[None] | None":
    """The state is closed after the call that it may be in."""
    closed.set()
    try:
        return thread.submit(state.close)
    except RuntimeError:
        # The interpreter is exiting.
        return None
    finally:
        thread.shutdown(wait=False)


_members: "weakref.WeakValueDictionary[tuple[str, str], Member]" = weakref.WeakValueDictionary()
_joining = threading.Lock()


class Hold:
    """The result of a task, which keeps the member on its worker alive. A copy has only the address."""

    def __init__(self, address: str, member: Member | None = None) -> None:
        self.address, self.member = address, member

    @property
    def state(self) -> Any:
        assert self.member is not None
        return self.member.state

    def __reduce__(self) -> tuple[Any, ...]:
        return Hold, (self.address,)


def _join(team: str, make_state: Callable[[], State]) -> Hold:
    """In a task: this worker's member, which is made by the first task that asks."""
    worker = enclosing_worker()
    with _joining:
        if (member := _members.get((team, worker.address))) is None:
            member = _members[team, worker.address] = Member(team, worker, make_state())
            worker.handlers[_HANDLER] = _handler_of(worker)
    return Hold(worker.address, member)


async def _answer(team: str, call: _Message, dask_worker: Worker) -> _Message:
    """An error goes back as a value, since Dask would log it as a fault of the worker."""
    try:
        if (member := _members.get((team, dask_worker.address))) is None:
            raise LostWorkerError(f"worker {dask_worker.address} no longer has its rows")
        return _Message(await member.answer(call))
    except Exception as error:
        return _Message(None, error)


def _handler_of(worker: Worker) -> Callable[..., Any]:
    async def serve(team: str, call: _Message) -> Any:
        return to_serialize(await _answer(team, call, worker))

    return serve


def _link(team: str, addresses: Sequence[str], dask_worker: Worker) -> None:
    if member := _members.get((team, dask_worker.address)):
        place = addresses.index(dask_worker.address)
        member.children = addresses[2 * place + 1 : 2 * place + 3]


def _stay(join_team: Callable[[], Hold]) -> None:
    """A task that takes no thread of the worker's. It holds the member, and keeps the worker from being retired."""
    secede()
    member = join_team().member
    assert member is not None
    try:
        while not member.closed.wait(WATCH_SECONDS):
            stop_if_cancelled()
    finally:
        member.close()


async def _leave(team: str, dask_worker: Worker) -> None:
    if (member := _members.get((team, dask_worker.address))) and (closed := member.close()):
        await asyncio.wait([asyncio.wrap_future(closed)], timeout=_LEAVE_SECONDS)


class Team:
    """The client's side. A worker becomes a member when one of its tasks calls `join`."""

    def __init__(self, client: Client, workers: Iterable[str], make_state: Callable[[], State]) -> None:
        """`workers` are those that are likely to."""
        self._client, self._name = client, uuid.uuid4().hex
        self.join = partial(_join, self._name, make_state)
        self._stays: dict[str, Future[None]] = {}
        self._members: list[str] = []
        self._hold(workers)

    def _hold(self, workers: Iterable[str]) -> None:
        for worker in set(workers).difference(self._stays):
            key, task = f"coltile-train-{uuid.uuid4().hex}", partial(_stay, self.join)
            self._stays[worker] = self._client.submit(task, key=key, workers=[worker], priority=100)

    def link(self, workers: Iterable[str]) -> None:
        """Add members to the tree. The caller keeps the results of the tasks in which they joined."""
        self._members += sorted(set(workers).difference(self._members))
        self._hold(self._members)
        self._run(_link, self._members, workers=self._members)

    def call(self, function: Callable[[Member], Any]) -> Any:
        """Run a function on the root."""
        root = self._members[0]
        return self._run(_answer, _Message(function), workers=[root])[root].opened()

    def close(self) -> None:
        try:
            with suppress(OSError, ClusterError):
                self._members = sorted(set(self._stays).intersection(Watchdog(self._client).workers()))
                self._run(_leave, workers=self._members)
        finally:
            cancel(self._client, self._stays.values())

    def _run(self, function: Callable[..., Any], *arguments: Any, workers: Sequence[str]) -> Any:
        """`Client.run`, which ends as soon as the scheduler has given up on any member."""
        watchdog = Watchdog(self._client)

        def check() -> None:
            if lost := set(self._members).difference(watchdog.workers()):
                raise LostWorkerError(f"worker {min(lost)} has left the cluster")

        run = partial(self._client.run, function, self._name, *arguments, workers=list(workers))
        outcome = watched_call(run, check)
        try:
            return outcome.result()
        except (OSError, KeyError) as error:
            raise LostWorkerError(f"a worker cannot be reached: {error}") from error


@contextmanager
def team_of(client: Client, state_for: Callable[[int], Callable[[], State]]) -> Iterator[Team]:
    """`state_for` gets the number of workers, and gives the function that makes a member's state."""
    with waiting():
        workers = running_workers(client)
        with closing(Team(client, workers, state_for(len(workers)))) as team:
            yield team
