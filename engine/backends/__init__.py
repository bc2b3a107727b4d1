"""What runs a model."""

from msgspec.structs import replace

from engine.backends.interface import Backend
from engine.backends.numpy_backend import NumpyBackend
from engine.errors import InputError
from engine.machine import usable_cores
from engine.model.file import ModelFile
from engine.progress import Progress, silent
from engine.settings import DEFAULT_CONTEXT, MAX_CONTEXT, Settings


def choose_context(file: ModelFile, wanted: int, needed: int) -> int:
    if needed > (wanted or MAX_CONTEXT):
        cure = "Raise -c, or leave it out" if wanted else "Use fewer"
        raise InputError(f"This needs {needed:,} tokens of context, and has {wanted or MAX_CONTEXT:,}. {cure}.")
    return wanted or max(needed, min(DEFAULT_CONTEXT, file.size(".context_length", DEFAULT_CONTEXT)))


def open_backend(file: ModelFile, settings: Settings, positions: int = 1, progress: Progress = silent) -> Backend:
    """`positions` is how many tokens the context must hold."""
    context = choose_context(file, settings.context, positions)
    settings = replace(settings, threads=settings.threads or usable_cores(), context=context)
    return NumpyBackend(file, settings, progress)
