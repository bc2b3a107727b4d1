"""Counts what models need from their headers, for `llmtop info` and `llmtop.info`."""

from collections.abc import Sequence

from llmtop.engine.analysis.context_cost import lengths_to_show
from llmtop.engine.analysis.info import Info, describe
from llmtop.engine.common.progress import Progress
from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.backends.fitting import choose_context
from llmtop.engine.machine.facts import default_threads, free_memory
from llmtop.engine.meters.devices import list_gpus
from llmtop.engine.meters.peaks import known_peaks
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.sources import resolve
from llmtop.engine.model.summary import describe_model
from llmtop.engine.records.names import short_names, without_folders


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
