"""The worker process's main loop: it publishes what a producer yields, and obeys commands in between."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from llmtop.engine.common.child import Link
from llmtop.engine.common.errors import InputError
from llmtop.engine.records.header import Header
from llmtop.engine.records.recording import Record
from llmtop.engine.stream.messages import Command, Finished, Notice, Obeys, Ready, RecordTo, Remark
from llmtop.engine.stream.publisher import Publisher


class Producer(Protocol):
    """Yields records. It knows nothing of files, pipes or screens."""

    header: Header  # its `provides` says what the records hold
    obeys: frozenset[type[Command]]
    finished: bool
    rest_seconds: float  # between two pieces of work, unless a command comes

    @property
    def is_waiting(self) -> bool:
        """Whether it has nothing to produce until it gets a command."""

    def produce(self) -> Iterable[Record | Remark]:
        """Do one short piece of work, such as a step or a poll. Commands are obeyed between two such pieces."""

    def obey(self, command: Command) -> None:
        """Carry out one of the commands in `obeys`. An InputError refuses it, and leaves the producer usable."""


class Worker:
    """Joins a producer to a publisher. An interactive worker stays after the last record, and after an InputError."""

    def __init__(self, link: Link, producer: Producer, *, interactive: bool, redact: bool = False) -> None:
        self.link = link
        self.producer = producer
        self.publisher = Publisher(link, producer.header, redact=redact)
        self.interactive = interactive

    def work(self, record: Path | None) -> None:
        """Run until the producer has finished, or the parent has gone."""
        self.publisher.record_to(record)
        self.link.send(Obeys(self.producer.obeys | {RecordTo}))
        self.link.send(self.producer.header)
        for note in self.producer.header.engine.notes:
            self.link.send(Notice(note))
        while self.interactive or not self.producer.finished:
            with self.going_on_after_bad_input():
                self.turn()

    @contextmanager
    def going_on_after_bad_input(self) -> Iterator[None]:
        """In an interactive worker, turn an InputError into a notice."""
        try:
            yield
        except InputError as error:
            if not self.interactive:
                raise
            self.link.send(Notice(str(error)))

    def turn(self) -> None:
        """Obey one command if there is one, or else produce."""
        if self.producer.is_waiting or not self.link.inbox.empty():
            self.obey(self.link.receive())
            return
        for message in self.producer.produce():
            if isinstance(message, Remark):
                self.link.send(message)
                continue
            with self.going_on_after_bad_input():  # The rest of the round is sent even if the recording has failed.
                self.publisher.publish(message)
        if self.producer.finished:
            self.link.send(Finished())
        elif self.producer.rest_seconds:
            command = self.link.receive(self.producer.rest_seconds)
            if command is not None:
                self.obey(command)

    def obey(self, command: Command) -> None:
        """Hand a command to the publisher or the producer, and tell the app when it is done."""
        if isinstance(command, RecordTo):
            self.publisher.record_to(command.path)
        else:
            self.producer.obey(command)
        self.link.send(Ready())


def serve(link: Link, producer: Producer, record: Path | None, *, redact: bool = False) -> None:
    """Work for a producer that watches a server. Even a recording that cannot begin is only a notice then."""
    if record:
        link.inbox.put(RecordTo(record))
    Worker(link, producer, interactive=True, redact=redact).work(None)
