"""Learns how long the clients of a server on this machine wait, from Linux's counters of their connections.

It needs no privilege, and sends nothing to the server. A client that spoke last is waiting. One whose server spoke last
is idle, unless the server later goes on with its answer.
"""

import socket
import struct
import sys
from collections import deque
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llmtop.engine.records.readings import ClientWaits

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h
NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
REQUEST_A_DUMP = 0x301
INET_DIAG_INFO = 2
TCP_ESTABLISHED = 1
MESSAGE_HEAD = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence, port
QUERY = struct.Struct("=BBBxI4s44x")  # inet_diag_req_v2: family, protocol, extensions, states, both ports
SOCKET = struct.Struct("=4x4s36xQ16xI")  # inet_diag_msg: both ports, cookie, inode
PORTS = struct.Struct("!HH")
ATTRIBUTE_HEAD = struct.Struct("=HH")  # length, type
TCP_INFO = struct.Struct("=44xI4xI64xQQ")  # ms since data was sent and received; bytes acknowledged and received

REMEMBERED_LOOKS = 1200  # An answer that pauses for longer adds nothing to the queue of the time before.
SLOW_EXCHANGE_NS = 50_000_000  # A quicker one asked for no tokens.


class Connection(NamedTuple):
    """One socket, as its own end sees it."""

    cookie: int  # which is never used again
    inode: int
    local_port: int
    remote_port: int
    since_sent_ms: int
    since_received_ms: int
    sent_bytes: int
    received_bytes: int


def aligned(length: int) -> int:
    return (length + 3) & ~3


def read_connection(message: bytes) -> Connection | None:
    ports, cookie, inode = SOCKET.unpack_from(message)
    offset = SOCKET.size
    while offset < len(message):
        length, kind = ATTRIBUTE_HEAD.unpack_from(message, offset)
        if kind == INET_DIAG_INFO and length >= ATTRIBUTE_HEAD.size + TCP_INFO.size:
            counters = TCP_INFO.unpack_from(message, offset + ATTRIBUTE_HEAD.size)
            return Connection(cookie, inode, *PORTS.unpack(ports), *counters)
        offset += aligned(max(length, ATTRIBUTE_HEAD.size))
    return None


def answers_of(kernel: socket.socket) -> Iterator[bytes]:
    """Yield the messages of one dump. Its end and an error both have another type."""
    while data := kernel.recv(1 << 16):
        offset = 0
        while offset < len(data):
            length, kind, *_ = MESSAGE_HEAD.unpack_from(data, offset)
            if kind != SOCK_DIAG_BY_FAMILY:
                return
            yield data[offset + MESSAGE_HEAD.size : offset + length]
            offset += aligned(length)


def established(*, local_port: int = 0, remote_port: int = 0) -> list[Connection]:
    """List the open TCP connections with a port at one end."""
    if sys.platform != "linux":
        raise OSError("Only Linux has these counters.")
    found = []
    ports = PORTS.pack(local_port, remote_port)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        for family in (socket.AF_INET, socket.AF_INET6):
            query = QUERY.pack(family, socket.IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1), 1 << TCP_ESTABLISHED, ports)
            kernel.send(
                MESSAGE_HEAD.pack(MESSAGE_HEAD.size + len(query), SOCK_DIAG_BY_FAMILY, REQUEST_A_DUMP, 0, 0) + query
            )
            found += [connection for message in answers_of(kernel) if (connection := read_connection(message))]
    return found


def clients_of(port: int, known_cookies: Container[int] = ()) -> list[Connection]:
    """List the server's ends of its clients' connections. Only a new one can be that of llmtop's own poll."""
    connections = established(local_port=port)
    if all(each.cookie in known_cookies for each in connections):
        return connections
    own_inodes = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            own_inodes.add(descriptor.stat().st_ino)
    own_ports = {each.local_port for each in established(remote_port=port) if each.inode in own_inodes}
    return [each for each in connections if each.remote_port not in own_ports]


@dataclass
class Look:
    """How many clients waited at one moment. More turn out to have, when their answers go on."""

    at_ns: int
    ns: int  # since the look before
    slots: int | None
    waiting: int = 0


@dataclass
class Exchange:
    """The latest request on one connection."""

    latest: Connection
    arrived_ns: int
    counted_until_ns: int
    is_unanswered: bool = False
    may_be_unanswered: bool = False  # It came within a tick of the clock after a slow answer.
    is_streaming: bool = False  # Its answer grew at the latest look.
    first_byte_ns: int | None = None  # until its answer is seen to go on


class ClientWatch:
    """Follows the connections to one port. One that opens and closes between two looks is missed."""

    def __init__(self) -> None:
        self.exchanges: dict[int, Exchange] = {}  # by cookie
        self.looks: deque[Look] = deque(maxlen=REMEMBERED_LOOKS)
        self.waits = ClientWaits()

    @property
    def awaits_a_stream(self) -> bool:
        """Whether an answer has not begun, or has only just."""
        exchanges = self.exchanges.values()
        return any(each.is_unanswered or (each.is_streaming and each.first_byte_ns is not None) for each in exchanges)

    def take(self) -> ClientWaits | None:
        """Give the waits since the last call, or None if the connections cannot be seen."""
        waits = self.waits
        self.waits = ClientWaits()
        return waits if self.looks else None

    def look(self, connections: list[Connection], now_ns: int, slots: int | None) -> None:
        """Take the connections' counters of this moment."""
        before_ns = self.looks[-1].at_ns if self.looks else now_ns
        self.looks.append(Look(now_ns, now_ns - before_ns, slots))
        gone = self.exchanges
        self.exchanges = {}
        for connection in connections:
            nothing_yet = connection._replace(sent_bytes=0, received_bytes=0)
            exchange = gone.pop(connection.cookie, None) or Exchange(nothing_yet, before_ns, before_ns)
            self.exchanges[connection.cookie] = self.follow(exchange, connection, before_ns, now_ns)
        for exchange in gone.values():
            if exchange.is_unanswered or exchange.is_streaming:
                self.count(exchange, (before_ns + now_ns) // 2)

    def follow(self, exchange: Exchange, connection: Connection, before_ns: int, now_ns: int) -> Exchange:
        """Count the time for which one connection has been seen to wait, and give its latest request."""
        sent_ns = now_ns - connection.since_sent_ms * 1_000_000
        received_ns = now_ns - connection.since_received_ms * 1_000_000
        has_sent = connection.sent_bytes > exchange.latest.sent_bytes
        if connection.received_bytes > exchange.latest.received_bytes:
            was_open = exchange.is_unanswered or exchange.may_be_unanswered or exchange.is_streaming
            if has_sent and (sent_ns < received_ns or (was_open and sent_ns == received_ns)):
                self.count(exchange, sent_ns)
            elif has_sent and was_open:  # The end of that answer is hidden behind the start of the next.
                self.count(exchange, (before_ns + received_ns) // 2)
            was_slow = was_open and exchange.counted_until_ns - exchange.arrived_ns > SLOW_EXCHANGE_NS
            exchange = Exchange(connection, received_ns, max(received_ns, before_ns), is_unanswered=True)
            if has_sent and sent_ns == received_ns:
                exchange.is_unanswered = False
                exchange.may_be_unanswered = was_slow
            has_sent = has_sent and sent_ns > received_ns
        exchange.latest = connection
        if has_sent:
            self.take_answer(exchange, sent_ns)
        elif exchange.is_unanswered:
            self.count(exchange, now_ns)
        exchange.is_streaming = has_sent
        return exchange

    def take_answer(self, exchange: Exchange, sent_ns: int) -> None:
        """Count an answer up to its latest byte. Its first byte is taken for a token only if more follow."""
        if exchange.is_unanswered or exchange.may_be_unanswered:
            since_ns = max(exchange.counted_until_ns, self.looks[-1].at_ns - self.looks[-1].ns)
            exchange.first_byte_ns = (since_ns + sent_ns) // 2
            self.count(exchange, exchange.first_byte_ns)
            exchange.is_unanswered = exchange.may_be_unanswered = False
        elif exchange.first_byte_ns is not None:
            self.waits.streams += 1
            self.waits.first_byte_ns += max(0, exchange.first_byte_ns - exchange.arrived_ns)
            exchange.first_byte_ns = None
        self.count(exchange, sent_ns)

    def count(self, exchange: Exchange, until_ns: int) -> None:
        """Count a client as waiting up to some time, and at each look until then."""
        ns = until_ns - exchange.counted_until_ns
        if ns <= 0:
            return
        self.waits.waited_ns += ns
        if exchange.is_unanswered or exchange.may_be_unanswered:
            self.waits.unanswered_ns += ns
        for look in reversed(self.looks):
            if look.at_ns <= exchange.counted_until_ns:
                break
            if look.at_ns <= until_ns:
                look.waiting += 1
                self.waits.most_waiting = max(self.waits.most_waiting, look.waiting)
                if look.slots and look.waiting > look.slots:
                    self.waits.beyond_slots_ns += look.ns
        exchange.counted_until_ns = until_ns
