"""`llmtop.info`, and the work that it shares with the command of that name."""

import os
from collections.abc import Sequence

from engine.analysis.context_cost import lengths_to_show
from engine.analysis.info import Info, describe
from engine.inference.backends.fitting import choose_context
from engine.inference.profiling.peaks import known_peaks
from engine.machine import default_threads, free_memory
from engine.meters.devices import list_gpus
from engine.model.file import ModelFile
from engine.model.sources import resolve
from engine.model.summary import describe_model
from engine.progress import Progress, silent
from engine.records.names import short_names, without_folders
from engine.settings import Settings
from llmtop.memory_sizes import memory_bytes
from llmtop.requests import FilePath, parse_run_options

__all__ = ["Info", "info"]


def info(
    model: FilePath,
    *,
    context: int | str | None = None,
    memory: int | str | None = None,
    cache_type: str | None = None,
    threads: int | None = None,
) -> Info:
    """Count what a model needs, and what its context costs, from its header. The model is not run.

    Args:
        model: A GGUF file, a Hugging Face repository or folder, "ollama:NAME" or "demo". It is downloaded
            and converted first if that is needed.
        context: The length of context to judge, such as 8192 or "8k". The default is 4k, or the trained
            context if that is shorter.
        memory: The memory to fit in, as bytes or as text such as "8G" or "16GiB". The default is what is free now.
        cache_type: The type of the KV cache, such as "q8_0". The default is "f16".
        threads: The number of threads whose measured bandwidth sets the ceilings. The default is the number of
            physical performance cores.

    Returns:
        An `Info`. Its `contexts` hold the memory and the speed ceiling at several lengths, and `largest_context` is
        the most tokens that fit. Ceilings are None until a profile has measured this machine's bandwidth.

    Raises:
        InputError: The model cannot be opened, or an argument cannot be used.
    """
    run = parse_run_options({"context": context, "cache_type": cache_type, "threads": threads})
    budget = None if memory is None else memory_bytes(memory)
    return describe_models([os.fspath(model)], run.settings, budget, silent)[0]


def describe_models(models: Sequence[str], settings: Settings, budget: int | None, progress: Progress) -> list[Info]:
    """Describe each model at the same lengths of context, and against the same memory, so that they compare."""
    files = [ModelFile(resolve(model, progress)) for model in models]
    contexts = [choose_context(file, settings.context, 1) for file in files]
    lengths = lengths_to_show(describe_model(file).trained_context for file in files)
    peaks = known_peaks(settings.threads or default_threads())
    names = short_names(models) if len(models) > 1 else [without_folders(models[0])]
    free_bytes = free_memory()
    gpus = list_gpus()
    return [
        describe(
            file,
            context,
            settings.cache_type,
            free_bytes,
            peaks,
            gpus,
            other_lengths=[*lengths, *contexts],
            memory_bytes=budget,
            given_name=name.encode(errors="replace").decode(),  # A file's name need not be valid UTF-8.
        )
        for file, context, name in zip(files, contexts, names, strict=True)
    ]
