"""What every source of records offers."""

from collections.abc import Iterable
from typing import Protocol

from engine.records.header import Header
from engine.records.recording import Record
from engine.stream.messages import Command, Notice


class Producer(Protocol):
    """Yields records. It knows nothing of files, pipes or screens."""

    header: Header  # its `provides` says what the records hold
    obeys: frozenset[type[Command]]
    finished: bool
    rest_seconds: float  # between two pieces of work, unless a command comes

    @property
    def is_waiting(self) -> bool:
        """Whether it has nothing to produce until it gets a command."""

    def produce(self) -> Iterable[Record | Notice]:
        """Do one short piece of work, such as a step or a poll. Commands are obeyed between two such pieces."""

    def obey(self, command: Command) -> None:
        """Carry out one of the commands in `obeys`. An InputError refuses it, and leaves the producer usable."""
