"""Direct connections between all members of a gang, over which they trade bytes in step."""

import hmac
import selectors
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

from distributed import get_worker

from coltile.cluster.gangs import Meet, host_of
from coltile.cluster.tasks import stop_if_cancelled
from coltile.errors import ClusterError

_WATCH_SECONDS = 0.25
_CONNECT_SECONDS = 30
_HELLO_SECONDS = 5
_RANK_BYTES = 4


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
            return [key.data for key, _ in self._selector.select(_WATCH_SECONDS)]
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
        listener.settimeout(_WATCH_SECONDS)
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
