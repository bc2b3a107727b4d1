"""Gets the recording that a command works on, from a file or by running a model.

The reader needs numpy, so it is imported only for a recording. A model's worker then starts without waiting for it.
"""

import os
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import Progress
from llmtop.engine.common.settings import DEFAULT_TOKENS
from llmtop.requests import FilePath, RunOptions

if TYPE_CHECKING:
    from llmtop.engine.records.recording import Recording


def names_a_recording(name: FilePath) -> bool:
    """Tell a recording from a model. The usual models are known by their names alone."""
    path = Path(name).expanduser()
    ending = path.suffix.lower()
    if ending == ".gguf" or (ending != ".json" and not path.exists()):
        return False
    from llmtop.engine.records.layout import is_recording

    return is_recording(path)


def read(path: FilePath, warn: Callable[[str], None]) -> "Recording":
    """Open a recording, and pass what is wrong with it to `warn`."""
    from llmtop.engine.records.reader import read_recording

    recording = read_recording(Path(path).expanduser())
    for warning in recording.warnings:
        warn(warning)
    return recording


def redacted_if_asked(recording: "Recording", redact: bool | None) -> "Recording":
    from llmtop.engine.records.private import redact_recording

    return redact_recording(recording) if redact else recording


def one_model_of(recording: "Recording", served_model: str | int | None) -> "Recording":
    """Narrow a recording to the model that --served-model names, if it was given."""
    from llmtop.engine.analysis.served_model import narrow_to_model

    return recording if served_model is None else narrow_to_model(recording, str(served_model))


def refuse_served_model(source: FilePath, served_model: str | int | None) -> None:
    """Refuse --served-model for a model, before that is run."""
    if served_model is not None and not names_a_recording(source):
        raise InputError("--served-model chooses among the models of a recording. Leave it out, or give a recording.")


def write_copy(recording: "Recording", path: Path, warn: Callable[[str], None]) -> None:
    """Write a recording that is in memory."""
    from llmtop.engine.records.writer import Recorder

    with closing(Recorder(path, recording.header)) as recorder:
        if recorder.earlier:
            warn(f"{path} existed, and is kept as {recorder.earlier}.")
        for record in recording.records():
            recorder.add(record)


def reopen(source: "FilePath | Recording", run: RunOptions, warn: Callable[[str], None]) -> "Recording":
    """Open a recording that was given in place of a model. Redact it and write a copy, if the options ask for that."""
    run.refuse_for_recording()
    if isinstance(source, str | os.PathLike):
        with suppress(OSError):  # One of the two does not exist.
            if run.record and run.record.samefile(Path(source).expanduser()):
                raise InputError(f"--record would replace {source}, which is the original. Give the copy another name.")
        source = read(source, warn)
    recording = redacted_if_asked(source, run.redact)
    if run.record:
        write_copy(recording, run.record, warn)
    return recording


def recording_of(source: FilePath, run: RunOptions, progress: Progress, warn: Callable[[str], None]) -> "Recording":
    """Read a recording, or make one by running a model."""
    if names_a_recording(source):
        return reopen(source, run, warn)
    from llmtop.engine.inference.profiling.launch import measure

    # A report needs a load that ends. Speech ends with its audio.
    load = replace(run.load, runs=run.load.runs or 1)
    if load.tokens is None and load.audio is None:
        load = replace(load, tokens=DEFAULT_TOKENS)
    return redacted_if_asked(measure(run.with_load(load).spec(source), progress, warn), run.redact)
