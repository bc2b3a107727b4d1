"""Watches a process that the probe cannot reach."""

import time
from collections.abc import Iterator
from pathlib import Path

from engine.child import Link
from engine.records.header import Source
from engine.records.readings import Reading
from engine.servers.commands import CommandLine
from engine.servers.headers import server_header
from engine.servers.meters import ServerMeters
from engine.stream.messages import Command, Finish
from engine.stream.worker import serve


class OutsideProducer:
    """Gives a reading of the process each second."""

    def __init__(self, pid: int, command: CommandLine, obstacle: str) -> None:
        source = Source(kind="server", program=command.program, pid=pid)
        self.header = server_header(source, command.engine, ["memory"], [obstacle])
        self.obeys: frozenset[type[Command]] = frozenset({Finish})
        self.finished = False
        self.is_finishing = False
        self.rest_seconds = 1.0
        self.origin_ns = time.monotonic_ns()
        self.meters = ServerMeters()
        self.meters.follow(pid)

    @property
    def is_waiting(self) -> bool:
        return self.finished

    def obey(self, command: Command) -> None:
        self.is_finishing = True

    def produce(self) -> Iterator[Reading]:
        counters, load = self.meters.sample(is_busy=True)
        yield Reading(at_ns=time.monotonic_ns() - self.origin_ns, process=counters, system=load)
        self.finished = self.is_finishing


def watch_from_outside(link: Link, pid: int, command: CommandLine, obstacle: str, record: Path | None) -> None:
    """This runs in the worker of `llmtop run`. `obstacle` tells the user why there are no stages."""
    serve(link, OutsideProducer(pid, command, obstacle), record)
