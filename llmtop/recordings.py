"""Gets the recording that a command works on, from a file or by running a model.

The reader needs numpy, so it is imported only for a recording. A model's worker then starts without waiting for it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from engine.progress import Progress
from engine.settings import DEFAULT_TOKENS
from llmtop.requests import FilePath, RunOptions

if TYPE_CHECKING:
    from engine.records.recording import Recording


def names_a_recording(name: FilePath) -> bool:
    """Tell a recording from a model. The usual models are known by their names alone."""
    path = Path(name).expanduser()
    ending = path.suffix.lower()
    if ending == ".gguf" or (ending != ".json" and not path.exists()):
        return False
    from engine.records.layout import is_recording

    return is_recording(path)


def read(path: FilePath, warn: Callable[[str], None]) -> "Recording":
    """Open a recording, and pass what is wrong with it to `warn`."""
    from engine.records.reader import read_recording

    recording = read_recording(Path(path).expanduser())
    for warning in recording.warnings:
        warn(warning)
    return recording


def recording_of(source: FilePath, run: RunOptions, progress: Progress, warn: Callable[[str], None]) -> "Recording":
    """Read a recording, or make one by running a model."""
    if names_a_recording(source):
        run.refuse_for_recording()
        return read(source, warn)
    from engine.profiling.launch import measure

    # A report needs a load that ends. Speech ends with its audio.
    load = replace(run.load, runs=run.load.runs or 1)
    if load.tokens is None and load.audio is None:
        load = replace(load, tokens=DEFAULT_TOKENS)
    return measure(run.with_load(load).spec(source), progress, warn)
