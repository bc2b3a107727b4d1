"""Which layers attend through a sliding window, from a model's header alone and as llama.cpp decides it."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # analysis counts cached positions without opening a model
    from llmtop.engine.model.file import ModelFile

WINDOW_KEY = ".attention.sliding_window"
PATTERN_KEY = ".attention.sliding_window_pattern"  # a flag for each layer, or a period
MAX_WINDOW = 1 << 30
CACHE_PADDING = 256  # llama.cpp rounds the length of a cache up to a multiple of this
LLAMA_CPP_BATCH = 512  # its default micro-batch


class Pattern(NamedTuple):
    """What llama.cpp assumes of an architecture where the file is silent."""

    period: int  # one layer in this many sees everything; with 0, none does
    full_first: bool = False  # that layer begins each period, and does not end it
    default_window: int = 0
    fixed_window: int = 0  # used whatever size the file gives


# A window in the file of any other architecture counts only if the file also flags the layers that use it.
# Mistral and Phi-3 files name a window that llama.cpp leaves unused.
PATTERNS = {
    "afmoe": Pattern(period=4),
    "cohere2": Pattern(period=4),
    "cohere2moe": Pattern(period=4, full_first=True),
    "exaone-moe": Pattern(period=4),
    "exaone4": Pattern(period=4, default_window=4096),
    "gemma2": Pattern(period=2, default_window=4096),
    "gemma3": Pattern(period=6),
    "gemma3n": Pattern(period=5),
    "gemma4": Pattern(period=6),
    "gpt-oss": Pattern(period=2),
    "laguna": Pattern(period=4, full_first=True),
    "lfm2": Pattern(period=0),
    "llama4": Pattern(period=4, default_window=8192, fixed_window=8192),  # chunks, which are cached as windows are
    "mellum": Pattern(period=4),
    "olmo2": Pattern(period=4),
    "plamo3": Pattern(period=8),
    "smallthinker": Pattern(period=4, full_first=True, fixed_window=4096),
}
EXAONE4_WINDOWED_LAYERS = 64  # only the 32B model has windows


def sliding_windows(file: "ModelFile") -> dict[int, int]:
    """Give, for each layer with a sliding window, the number of positions that a token sees there."""
    pattern = PATTERNS.get(file.architecture)
    flags_each_layer = file.has(PATTERN_KEY) and not isinstance(file.metadata[file.full_key(PATTERN_KEY)], int)
    if not file.has(".block_count") or not (pattern or flags_each_layer):
        return {}
    if file.architecture == "exaone4" and file.layers != EXAONE4_WINDOWED_LAYERS:
        return {}
    pattern = pattern or Pattern(period=0)
    window = file.size(WINDOW_KEY, pattern.default_window, least=0, most=MAX_WINDOW)
    if not window:
        return {}
    window = pattern.fixed_window or window
    if flags_each_layer:
        return {layer: window for layer, slides in enumerate(file.per_layer(PATTERN_KEY)) if slides}
    period = file.size(PATTERN_KEY, pattern.period, least=0)
    full_place = 0 if pattern.full_first else period - 1
    # A layer without KV heads is recurrent, and does not attend at all.
    kv_heads = file.per_layer(".attention.head_count_kv", 1)
    attending = [layer for layer in range(file.layers) if kv_heads[layer]]
    return {layer: window for layer in attending if not period or layer % period != full_place}


def cached_positions(context: int, window: int | None, batch: int = 0) -> int:
    """Give the length of a layer's KV cache in llama.cpp. A windowed layer keeps its window and one batch."""
    if not window:
        return context
    needed = window + (batch or LLAMA_CPP_BATCH)
    padding = -needed % CACHE_PADDING
    return min(context, needed + padding)
