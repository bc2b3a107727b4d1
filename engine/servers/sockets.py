"""Reads a server's sockets from the system's tables, without touching them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

LOOPBACK_FOR_ANY = {"0.0.0.0": "127.0.0.1", "::": "::1"}
ESTABLISHED = "01"  # in /proc/net/tcp


def url_at(address: Any) -> str:
    """Make the URL of a listening socket's address, as psutil gives it."""
    host = LOOPBACK_FOR_ANY.get(address.ip, address.ip)
    return f"http://[{host}]:{address.port}" if ":" in host else f"http://{host}:{address.port}"


def listening_urls(pid: int) -> list[str]:
    """List a process's own listening sockets. Another user's process shows none, nor does one in a container."""
    with suppress(psutil.Error):
        connections = psutil.Process(pid).net_connections("tcp")
        return sorted(url_at(each.laddr) for each in connections if each.status == psutil.CONN_LISTEN)
    return []


def ownerless_urls(process: psutil.Process) -> list[str]:
    """List the listening sockets whose process is hidden, if this one's sockets are hidden too."""
    try:
        process.net_connections("tcp")
    except psutil.AccessDenied:
        with suppress(psutil.Error):
            connections = psutil.net_connections("tcp")
            listening = (each for each in connections if each.status == psutil.CONN_LISTEN and each.pid is None)
            return sorted(url_at(each.laddr) for each in listening)
    return []


def count_connections(pid: int, port: int) -> int | None:
    """Count the open connections to a port in a process's network. This needs Linux, and no right to the process."""
    count = None
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            rows = [line.split(None, 4) for line in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]]
            # A row is its number, the local address, the remote address and the state.
            count = (count or 0) + len(
                [row for row in rows if row[1].endswith(f":{port:04X}") and row[3] == ESTABLISHED]
            )
    return count
