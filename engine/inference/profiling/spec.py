"""What llmtop's own loop is asked to do."""

from pathlib import Path
from typing import NamedTuple

from llmtop.engine.common.settings import Load, Settings


class RunSpec(NamedTuple):
    """A model, how to run it, and what to give it."""

    model: str
    settings: Settings
    load: Load
    record: Path | None = None
    measure_peaks: bool = False  # even if they are cached
    interactive: bool = False  # stays for more commands after its last run, and after a refused one
    redact: bool = False  # leaves prompts, generated text and folders out of each recording
