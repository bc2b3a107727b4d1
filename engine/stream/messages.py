"""The commands that a worker takes, and what it tells besides its header and its records."""

from pathlib import Path
from typing import NamedTuple


class Pause(NamedTuple):
    """Stop producing steps, or go on."""

    paused: bool


class OneStep(NamedTuple):
    """Decode one token, and then pause."""


class NewPrompt(NamedTuple):
    """Begin again with another prompt."""

    prompt: str


class SetThreads(NamedTuple):
    """Run the next steps on another number of threads."""

    threads: int


class StepDevices(NamedTuple):
    """Step through one pass in so many on devices, to time their stages. 0 turns that off."""

    every: int


class RecordTo(NamedTuple):
    """Start a recording, or stop it if there is no path. The publisher obeys this one, for any producer."""

    path: Path | None


class Finish(NamedTuple):
    """Give the records that are still due, and then no more."""


Command = Pause | OneStep | NewPrompt | SetThreads | StepDevices | RecordTo | Finish


class Obeys(NamedTuple):
    """The commands that this worker takes. It is sent once, before the header."""

    commands: frozenset[type[Command]]


class Notice(NamedTuple):
    """A sentence for the user."""

    text: str


class AwaitingRequests(NamedTuple):
    """A server that llmtop started now listens, and has had no request."""

    url: str


class Difference(NamedTuple):
    """The words around the place at which a request's prompt differs from an earlier one. It is never recorded."""

    request: int
    earlier: str
    now: str


class RecordingTo(NamedTuple):
    """The file that records now go to, if any."""

    path: Path | None


class Finished(NamedTuple):
    """The producer has no more records, unless a command gives it new work."""


class Ready(NamedTuple):
    """A command that reported progress is done."""


Remark = Notice | AwaitingRequests | Difference  # what a producer gives besides records
