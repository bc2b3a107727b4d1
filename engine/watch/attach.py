"""Starts a worker that watches a server which is already running."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from llmtop.engine.common.child import Child, Link
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import Progress
from llmtop.engine.records.writer import check_destination

if TYPE_CHECKING:
    from llmtop.engine.servers.discovery import Server
    from llmtop.engine.watch.producer import Subject

QUIET_SECONDS = 0.5
IDLE_CORES = 0.05  # A server that uses no more than this for QUIET_SECONDS is at rest.


class AttachSpec(NamedTuple):
    """What `llmtop attach` was asked for."""

    target: str | None  # a pid or an address
    key: str | None = None
    record: Path | None = None
    measure_peaks: bool = False
    step_every: int = 0
    redact: bool = False
    shows_prompts: bool = False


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

    from llmtop.engine.machine.facts import default_threads
    from llmtop.engine.meters.peaks import peaks_for
    from llmtop.engine.servers.meters import FamilyClock

    if server.pid is None:
        raise InputError("--measure-peaks measures this machine, and that server's process is not on it. Leave it out.")
    clock = FamilyClock()
    for process in (psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)):
        clock.include(process.pid)
    time.sleep(QUIET_SECONDS)
    if clock.read() > IDLE_CORES * QUIET_SECONDS:
        raise InputError("The server is at work, and --measure-peaks would slow it. Try again when it is idle.")
    peaks_for(default_threads(), progress, again=True)


def check_rings(pid: int) -> None:
    """Raise an error if the probe in a server, or in one of its runners, cannot be read."""
    from llmtop.engine.probe.ring import find_ring
    from llmtop.engine.servers.discovery import runners_of

    for each in (pid, *(runner.pid for runner in runners_of(pid))):
        if ring := find_ring(each):
            ring.close()


def subject_for(target: str | None, key: str | None) -> "Subject":
    """Find the server, and learn what can be seen of it."""
    from llmtop.engine.servers.contact import blind_spots, choose_server, greet, has_probe
    from llmtop.engine.servers.discovery import command_of
    from llmtop.engine.watch.producer import Subject

    contact = greet(choose_server(target), key)
    server = contact.server
    is_probed = bool(server.pid and has_probe(server.pid))
    notes = []
    try:
        if server.pid and is_probed:
            check_rings(server.pid)
    except InputError as error:
        is_probed = False
        notes.append(str(error))
    notes += blind_spots(contact, is_probed=is_probed, could_have_stages=not notes)
    return Subject(contact, command_of(server), is_probed, notes, key)


def work(link: Link, spec: AttachSpec) -> None:
    """Find the server, answer with `Attached`, and then give its records. This runs in the worker."""
    from llmtop.engine.servers.polling import Numbering
    from llmtop.engine.stream.worker import serve
    from llmtop.engine.watch.producer import ServerProducer

    subject = subject_for(spec.target, spec.key)._replace(step_every=spec.step_every, shows_prompts=spec.shows_prompts)
    if spec.measure_peaks:
        measure_peaks_while_idle(subject.contact.server, link.progress)
    link.send(Attached())
    serve(link, ServerProducer(subject, Numbering(time.monotonic_ns()), link.progress), spec.record, redact=spec.redact)
