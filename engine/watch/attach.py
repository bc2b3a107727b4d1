"""Starts a worker that watches a server which is already running."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from engine.child import Child, Link
from engine.errors import InputError
from engine.progress import Progress
from engine.records.writer import check_destination

if TYPE_CHECKING:
    from engine.servers.discovery import Server

QUIET_SECONDS = 0.5
IDLE_CORES = 0.05


class AttachSpec(NamedTuple):
    """What `llmtop attach` was asked for."""

    target: str | None  # a pid or an address
    key: str | None = None
    record: Path | None = None
    measure_peaks: bool = False


class Attached(NamedTuple):
    """The worker has found the server, and knows what it is."""


def start_attached(spec: AttachSpec) -> Child:
    """Start the worker. It looks for the server while the caller goes on, and then answers with `Attached`."""
    if spec.record:
        check_destination(spec.record)
    return Child(work, spec)


def measure_peaks_while_idle(server: "Server", progress: Progress) -> None:
    """Measuring takes all cores for some seconds, so it is refused unless the server is seen to rest."""
    import psutil

    from engine.machine import usable_cores
    from engine.profiling.peaks import peaks_for
    from engine.servers.meters import FamilyClock

    if server.pid is None:
        raise InputError("--measure-peaks measures this machine, and that server's process is not on it. Leave it out.")
    clock = FamilyClock()
    for process in (psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)):
        clock.include(process.pid)
    time.sleep(QUIET_SECONDS)
    if clock.read() > IDLE_CORES * QUIET_SECONDS:
        raise InputError("The server is at work, and --measure-peaks would slow it. Try again when it is idle.")
    peaks_for(usable_cores(), progress, again=True)


def work(link: Link, spec: AttachSpec) -> None:
    """This runs in the worker."""
    from engine.probe.ring import find_ring
    from engine.servers.commands import CommandLine
    from engine.servers.contact import blind_spots, choose_server, greet, has_probe
    from engine.servers.polling import Numbering
    from engine.stream.worker import serve
    from engine.watch.producer import ServerProducer, Subject

    contact = greet(choose_server(spec.target), spec.key)
    server = contact.server
    if spec.measure_peaks:
        measure_peaks_while_idle(server, link.progress)
    is_probed = bool(server.pid and has_probe(server.pid))
    notes = []
    try:
        if server.pid and is_probed and (ring := find_ring(server.pid)):
            ring.close()
    except InputError as error:
        is_probed = False
        notes.append(str(error))
    notes += blind_spots(contact, is_probed=is_probed, could_have_stages=not notes)
    command = CommandLine.of_process(server.pid) if server.pid else None
    subject = Subject(contact, command or CommandLine((server.kind or "server").lower()), is_probed, notes, spec.key)
    link.send(Attached())
    serve(link, ServerProducer(subject, Numbering(time.monotonic_ns()), link.progress), spec.record)
