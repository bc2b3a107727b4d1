"""Hands each record to the recording and then to the app, whoever produced it."""

import time
from collections import deque
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from llmtop.engine.common.child import Link
from llmtop.engine.common.errors import InputError
from llmtop.engine.records.header import Header, ModelLoaded
from llmtop.engine.records.recording import Record
from llmtop.engine.records.steps import Step
from llmtop.engine.records.writer import Recorder
from llmtop.engine.stream.messages import Notice, RecordingTo

BACKLOG_RECORDS = 4096  # that a recording begun in mid-run reaches back
SECONDS_BETWEEN_FLUSHES = 0.1  # each one wakes the parent, which then competes for a core
START_UP_PHASES = ("load", "compile")


class Backlog:
    """The latest records, and all that is needed to read them without the ones before."""

    def __init__(self, header: Header) -> None:
        self.header = header  # as of the oldest record
        self.models: dict[int, ModelLoaded] = {}  # likewise
        self.start_up: list[Step] = []  # kept for good, since every report gives the time of loading
        self.latest: deque[Record] = deque()

    def add(self, record: Record) -> None:
        self.latest.append(record)
        if len(self.latest) > BACKLOG_RECORDS:
            self.forget(self.latest.popleft())

    def forget(self, record: Record) -> None:
        """Drop a record, and keep what it changed."""
        if isinstance(record, ModelLoaded):
            self.models[record.id] = record
        if not isinstance(record, Step):
            return
        if record.phase in START_UP_PHASES:
            self.start_up.append(replace(record, changes=None))
        if record.changes is None:
            return
        if record.model not in self.models:
            self.header = self.header.after(record)
            return
        loaded = self.models[record.model]
        changed = self.header.of_model(loaded).after(record)
        self.models[loaded.id] = loaded.as_in(changed)

    def write_to(self, path: Path, *, redact: bool = False) -> Recorder:
        """Begin a recording with these records."""
        recorder = Recorder(path, self.header, redact=redact)
        for record in chain(self.models.values(), self.start_up, self.latest):
            recorder.add(record)
        return recorder


class Publisher:
    """A record is written before it is sent, so that whatever was on screen is in the recording."""

    def __init__(self, link: Link, header: Header, *, redact: bool = False) -> None:
        self.link = link
        self.redact = redact  # each recording; what is sent to the app stays whole
        self.backlog = Backlog(header)
        self.recorder: Recorder | None = None
        self.flushed_at = 0.0
        self.has_sent_a_token = False

    def record_to(self, path: Path | None) -> None:
        """Stop the present recording, and start another if there is a path."""
        if self.recorder:
            self.recorder.close()
        self.recorder = None
        try:
            if path:
                self.recorder = self.backlog.write_to(path, redact=self.redact)
                if self.recorder.earlier:
                    self.link.send(Notice(f"{path} existed, and is kept as {self.recorder.earlier}."))
        finally:
            self.link.send(RecordingTo(path if self.recorder else None))

    def publish(self, record: Record) -> None:
        """Record and send. If the recording fails it is stopped, and the record is sent all the same."""
        self.backlog.add(record)
        try:
            if self.recorder:
                self.recorder.add(record)
        except InputError:
            self.record_to(None)
            raise
        finally:
            self.send(record)

    def send(self, record: Record) -> None:
        """Send a record to the app. Unless it is urgent, it waits a while in the pipe's buffer."""
        now = time.monotonic()
        flush = now > self.flushed_at + SECONDS_BETWEEN_FLUSHES
        if isinstance(record, Step):
            if record.surroundings is not None:  # The steps that begin or end a run carry a system load.
                flush = True
            if record.phase == "decode" and not self.has_sent_a_token:  # The user is waiting for the first token.
                self.has_sent_a_token = True
                flush = True
        self.link.send(record, flush=flush)
        if flush:
            self.flushed_at = now
