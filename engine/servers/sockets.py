"""Reads a server's sockets from the system's tables, without touching them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from llmtop.engine.servers.containers import published_ports

LOOPBACK_FOR_ANY = {"0.0.0.0": "127.0.0.1", "::": "::1"}
# States in /proc/net/tcp
ESTABLISHED = "01"
LISTENING = "0A"


class Row(NamedTuple):
    """One socket in /proc/net/tcp."""

    port: int
    state: str
    user: int
    inode: str


def url_at(ip: str, port: int) -> str:
    """Make the URL of a listening socket's address."""
    host = LOOPBACK_FOR_ANY.get(ip, ip)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def listening_urls(pid: int) -> list[str]:
    """List a process's own listening sockets. Another user's process shows none, nor does one in a container."""
    with suppress(psutil.Error):
        connections = psutil.Process(pid).net_connections("tcp")
        return sorted(url_at(*each.laddr) for each in connections if each.status == psutil.CONN_LISTEN and each.laddr)
    return []


def published_url(pid: int, ports: Sequence[int]) -> str | None:
    """Give the address on this machine of a port in a container: an expected one, or else the only one that listens."""
    published = published_ports(pid)
    listening = {row.port for row in socket_table(pid) if row.state == LISTENING and row.port in published}
    chosen = [port for port in ports if port in listening] or (list(listening) if len(listening) == 1 else [])
    return url_at(*published[chosen[0]]) if chosen else None


def ownerless_urls(process: psutil.Process) -> list[str]:
    """List the listening sockets of a process's user, if the process's own are hidden."""
    try:
        process.net_connections("tcp")
    except psutil.AccessDenied:
        with suppress(psutil.Error):
            connections = psutil.net_connections("tcp")
            listening = (each for each in connections if each.status == psutil.CONN_LISTEN and each.pid is None)
            ports = ports_of_user(process)
            return sorted(url_at(*each.laddr) for each in listening if each.laddr and each.laddr.port in ports)
    return []


def socket_table(pid: int | str) -> list[Row]:
    """List the TCP sockets in a process's network. This needs Linux, and no right to the process."""
    rows = []
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            for line in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]:
                _number, local, _remote, state, _queues, _timer, _retries, user, _timeout, inode, *_ = line.split()
                rows.append(Row(int(local.rpartition(":")[2], 16), state, int(user), inode))
    return rows


def ports_of_user(process: psutil.Process) -> set[int]:
    """List the ports on which a process's user listens. In a container's network they are not ours to reach."""
    theirs = [row for row in socket_table(process.pid) if row.state == LISTENING]
    ours = socket_table("self")
    return {row.port for row in theirs if row in ours and row.user == process.uids().effective}


def count_connections(pid: int, port: int) -> int | None:
    """Count the open connections to a port in a process's network, if that can be seen. It may be a published one."""
    port = next((inner for inner, (_, outer) in published_ports(pid).items() if outer == port), port)
    rows = socket_table(pid)
    return len([row for row in rows if row.port == port and row.state == ESTABLISHED]) if rows else None
