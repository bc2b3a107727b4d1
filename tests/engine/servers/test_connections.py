"""What the counters of connections say of clients. Times are whole tenths of a second."""

import socket
import sys

import pytest

from llmtop.engine.servers.connections import ClientWatch, Connection, clients_of, established

TENTH = 100_000_000


def waits_of(*conversations, slots=1, until=100):
    """Each conversation lists when its client asks, as a negative time, and when its server sends."""
    watch = ClientWatch()
    for now in range(0, until, 5):
        connections = []
        for cookie, events in enumerate(conversations):
            asked = [-at for at in events if 0 < -at <= now]
            sent = [at for at in events if 0 < at <= now]
            since = [100 * (now - max(times, default=0)) for times in (sent, asked)]
            connections.append(Connection(cookie, 0, 0, 0, *since, len(sent), len(asked)))
        watch.look(connections, now * TENTH, slots)
    waits = watch.take()
    return waits.waited_ns / TENTH, waits.beyond_slots_ns / TENTH


def test_idle_connections_are_no_queue():
    assert waits_of([], [-1, 2], [-2, 3], [-11, 52]) == (1 + 1 + 41, 0)


def test_a_client_behind_a_stream_queues():
    assert waits_of([-1, *range(2, 43)], [-2, *range(42, 83)]) == (41 + 80, 40)


def test_a_stream_that_pauses_still_waits_and_holds_its_slot():
    assert waits_of([-1, 2, 3, 41, 42], [-2, 62]) == (41 + 60, 40)


def test_the_time_between_two_turns_is_not_waited():
    assert waits_of([-1, 22, -61, 82]) == (42, 0)


def test_a_request_right_after_an_answer_is_not_taken_for_answered():
    assert waits_of([-1, 22, -22, 43, -43, 64]) == (63, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has these counters.")
def test_the_kernel_counts_bytes_and_our_own_polls_are_no_clients():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        port = server.getsockname()[1]
        client.sendall(b"hello")
        with server.accept()[0] as accepted:
            accepted.recv(5)
            (connection,) = established(local_port=port)
            assert (connection.received_bytes, connection.sent_bytes) == (5, 0)
            assert connection.remote_port == client.getsockname()[1]
            assert clients_of(port) == []
