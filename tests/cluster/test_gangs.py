"""The connections between the members of a gang, with threads for members."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from coltile.cluster import gangs

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def gang(monkeypatch):
    """Runs `work(mesh)` in three members, and returns their futures. `before(addresses)` runs as they meet."""
    monkeypatch.setattr(gangs, "get_worker", lambda: SimpleNamespace(address="tcp://127.0.0.1:1"))

    def run(work, before=lambda addresses: None):
        addresses = [None] * 3
        barrier = threading.Barrier(3, lambda: before(addresses))

        def member(rank):
            def meet(address):
                addresses[rank] = address
                barrier.wait()
                return addresses

            with gangs.joined_mesh(rank, 3, b"the gang's token", meet) as joined:
                return work(joined)

        with ThreadPoolExecutor(3) as pool:
            return [pool.submit(member, rank) for rank in range(3)]

    return run


def test_all_send_more_than_a_socket_holds_at_once(gang):
    pieces = [np.random.default_rng(rank).bytes(12 << 20) for rank in range(3)]
    whole = b"".join(pieces)
    assert all(future.result() for future in gang(lambda own: own.gathered(pieces[own.rank]) == whole))


def test_a_member_that_leaves_ends_the_others_wait(gang):
    first, *others = gang(lambda own: own.rank and own.all_agree(True))
    assert first.result() == 0
    assert all(isinstance(future.exception(), gangs.LostPeerError) for future in others)


def test_members_listen_where_their_workers_do_and_admit_only_each_other(gang):
    def call_without_the_token(addresses):
        assert {host for host, _ in addresses} == {"127.0.0.1"}
        with socket.create_connection(addresses[0]) as stranger:
            stranger.sendall(b"some other token" + (1).to_bytes(4))

    futures = gang(lambda own: own.gathered(bytes([own.rank])), call_without_the_token)
    assert [future.result() for future in futures] == [b"\0\1\2"] * 3
