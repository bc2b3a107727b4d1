"""The process that watches one server for a monitor. A server that hangs, or a fault here, delays no other."""

import time
from typing import NamedTuple

from llmtop.engine.common.child import Link
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import silent
from llmtop.engine.monitor.summary import Summary, Update
from llmtop.engine.records.recording import Record
from llmtop.engine.servers.polling import Numbering
from llmtop.engine.stream.messages import Finish, Finished, Notice
from llmtop.engine.watch.attach import subject_for
from llmtop.engine.watch.producer import ServerProducer, Subject

SECONDS_BETWEEN_UPDATES = 5.0
SECONDS_BETWEEN_ATTEMPTS = 5.0


class Target(NamedTuple):
    """A server to watch."""

    name: str  # in the metrics and in the history
    address: str  # or a pid
    key: str | None = None
    is_awaited: bool = False  # The user named it, so it is waited for whenever it is not there.


def watch(link: Link, name: str, subject: Subject) -> bool:
    """Send updates until the server's process ends, or the monitor does. Tell whether it was the monitor."""
    numbering = Numbering(time.monotonic_ns())
    producer = ServerProducer(subject._replace(is_sparing=True), numbering, silent)
    summary = Summary(name, producer.header)
    how = "with the probe" if subject.is_probed else "from outside"
    link.send(Notice(f"Watching {subject.contact.server.title}, {how}."))
    next_update_at = 0.0
    was_stopped = False
    while not producer.finished:
        was_stopped = was_stopped or link.receive(producer.rest_seconds if next_update_at else 0) is not None
        # After a restart the server may have the probe, or another owner. So it is then met anew.
        if was_stopped or (subject.contact.server.pid and producer.runners.is_gone):
            producer.obey(Finish())
        for message in producer.produce():
            if isinstance(message, Record):
                summary.take(message)
        if producer.finished or time.monotonic() >= next_update_at:
            next_update_at = time.monotonic() + SECONDS_BETWEEN_UPDATES
            link.send(summary.update(numbering.now_ns(), is_last=producer.finished))
    return was_stopped


def work(link: Link, target: Target) -> None:
    """Watch a server, and one that the user named also after each restart. This runs in the worker."""
    complaint = None
    while True:
        try:
            subject = subject_for(target.address, target.key)
        except InputError as error:
            if str(error) != complaint:
                complaint = str(error)
                link.send(Notice(f"{error} llmtop goes on trying." if target.is_awaited else complaint))
                link.send(Update([], "", is_up=False, growths={}, findings=[]))
        else:
            complaint = None
            if watch(link, target.name, subject):
                break
        if not target.is_awaited or link.receive(SECONDS_BETWEEN_ATTEMPTS) is not None:
            break
    link.send(Finished())
