"""How long the context is, and whether all of it fits in memory, before anything is loaded."""

from engine.errors import InputError
from engine.machine import free_memory
from engine.model.file import ModelFile
from engine.model.footprint import footprint
from engine.settings import DEFAULT_CONTEXT, MAX_CONTEXT, Settings


def choose_context(file: ModelFile, wanted: int, needed: int) -> int:
    if needed > (wanted or MAX_CONTEXT):
        cure = "Raise -c, or leave it out" if wanted else "Use fewer"
        raise InputError(f"This needs {needed:,} tokens of context, and has {wanted or MAX_CONTEXT:,}. {cure}.")
    return wanted or max(needed, min(DEFAULT_CONTEXT, file.size(".context_length", DEFAULT_CONTEXT)))


def check_fit(file: ModelFile, settings: Settings) -> str | None:
    """Refuses a model that would read the disk for every token. One whose idle weights do not fit gets a warning."""
    if settings.gpu_layers:
        return None
    sizes = footprint(file, settings.cache_type)
    free = free_memory()
    state = sizes.state_at(settings.context)
    needs = f"{file.weight_bytes / 1e9:,.1f} GB of weights and {state / 1e9:,.1f} GB of KV cache"
    if sizes.bytes_per_token + state > free:
        cure = "a smaller context (-c)" if sizes.bytes_per_token < free else "a smaller model or quantization"
        raise InputError(f"{file.path} does not fit in memory: {needs}, and {free / 1e9:,.1f} GB free. Use {cure}.")
    return (
        f"{needs} exceed the {free / 1e9:,.1f} GB that are free: expect paging."
        if file.weight_bytes + state > free
        else None
    )
