"""What the worker is asked, and what it tells besides its header and steps."""

from pathlib import Path
from typing import NamedTuple

from engine.settings import Load, Settings


class RunSpec(NamedTuple):
    model: str
    settings: Settings
    load: Load
    record: Path | None = None
    measure_peaks: bool = False  # even if they are cached
    interactive: bool = False  # stays for more commands after its last run, and after a refused one


class Pause(NamedTuple):
    paused: bool


class OneStep(NamedTuple):
    pass


class NewPrompt(NamedTuple):
    prompt: str


class SetThreads(NamedTuple):
    threads: int


class Record(NamedTuple):
    path: Path | None


Command = Pause | OneStep | NewPrompt | SetThreads | Record


class Notice(NamedTuple):
    text: str


class RecordingTo(NamedTuple):
    path: Path | None


class Finished(NamedTuple):
    pass


class Ready(NamedTuple):
    """A command that reported progress is done."""
