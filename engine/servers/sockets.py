"""Finds the address at which a process listens."""

from contextlib import suppress

import psutil

LOOPBACK_FOR_ANY = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def listening_urls(pid: int) -> list[str]:
    """List a process's own listening sockets as URLs. Another user's process shows none."""
    urls = []
    with suppress(psutil.Error):
        for connection in psutil.Process(pid).net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr:
                host = LOOPBACK_FOR_ANY.get(connection.laddr.ip, connection.laddr.ip)
                urls.append(f"http://{f'[{host}]' if ':' in host else host}:{connection.laddr.port}")
    return sorted(urls)
