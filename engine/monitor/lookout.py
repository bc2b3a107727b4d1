"""Finds the servers on this machine again and again, at the cost of looking at the new processes alone."""

import time
from collections.abc import Iterator
from contextlib import suppress

import psutil

from llmtop.engine.servers.discovery import Server, server_of

YOUNG_SECONDS = 15.0  # Until then a process may still become a server, as a script does that ends in `exec`.


class Lookout:
    def __init__(self) -> None:
        self.first_seen: dict[int, float] = {}  # by pid
        self.servers: dict[int, Server] = {}
        self.has_looked = False

    def look(self) -> Iterator[Server]:
        """Give the servers that listen. Those that another has started, as Ollama does its runners, belong to it."""
        now = time.monotonic()
        # What was there at the start is looked at once.
        seen_at = now if self.has_looked else now - YOUNG_SECONDS
        self.has_looked = True
        self.first_seen = {pid: self.first_seen.get(pid, seen_at) for pid in psutil.pids()}
        self.servers = {pid: server for pid, server in self.servers.items() if pid in self.first_seen}
        for pid, first_seen in self.first_seen.items():
            known = self.servers.get(pid)
            if known.url is None if known else first_seen >= now - YOUNG_SECONDS:
                with suppress(psutil.Error):
                    if (server := server_of(psutil.Process(pid))).kind:
                        self.servers[pid] = server
        for pid, server in self.servers.items():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                is_its_own = all(parent.pid not in self.servers for parent in process.parents())
                if server.url and is_its_own and process.status() != psutil.STATUS_ZOMBIE:
                    yield server
