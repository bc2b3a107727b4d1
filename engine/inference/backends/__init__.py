"""What runs a model."""

import logging
import pkgutil

from msgspec.structs import replace

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import Progress, silent
from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.backends.fitting import check_fit, choose_context, choose_gpu_layers
from llmtop.engine.inference.backends.interface import Backend
from llmtop.engine.machine.facts import default_threads
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.tokenizer import Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)

# These are given by name, so that only the chosen engine is imported.
BACKENDS = {
    "numpy": "llmtop.engine.inference.backends.numpy_backend:NumpyBackend",
    "llama.cpp": "llmtop.engine.inference.backends.llamacpp.backend:LlamaCppBackend",
}
AUDIO_BACKENDS = {"numpy": "llmtop.engine.inference.backends.speech_backend:SpeechBackend"}


def open_tokenizer(file: ModelFile, settings: Settings) -> Tokenizer:
    """Give the tokenizer that belongs to the chosen engine."""
    if settings.engine != "llama.cpp" or file.is_speech_model:
        return load_tokenizer(file)
    from llmtop.engine.inference.backends.llamacpp import tokenizer

    return tokenizer.load_tokenizer(file, settings.library)


def open_backend(file: ModelFile, settings: Settings, positions: int = 1, progress: Progress = silent) -> Backend:
    """Settle the settings that were left open, check that the model fits in memory, and load it.

    `positions` is how many tokens the context must hold.
    """
    if settings.engine not in BACKENDS:
        raise InputError(
            f"There is no engine '{settings.engine}'. Set --engine or LLMTOP_ENGINE to {' or '.join(BACKENDS)}."
        )
    backends = AUDIO_BACKENDS if file.is_speech_model else BACKENDS
    if settings.engine not in backends:
        raise InputError(f"{settings.engine} cannot run a speech model. Use --engine {' or '.join(backends)}.")
    context = choose_context(file, settings.context, positions)
    settings = replace(settings, threads=settings.threads or default_threads(), context=context)
    settings = replace(settings, gpu_layers=choose_gpu_layers(file, settings))
    warning = check_fit(file, settings)
    logger.info("Opening %s on the engine %s", file.name, settings.engine)
    backend: Backend = pkgutil.resolve_name(backends[settings.engine])(file, settings, progress)
    if warning:
        backend.info = replace(backend.info, notes=(*backend.info.notes, warning))
    logger.info("The engine is %s, with %s", backend.info, backend.settings)
    return backend
