"""`llmtop.info` counts what a model needs from Python."""

import os

from llmtop.api import load
from llmtop.commands.info import describe_models
from llmtop.engine.analysis.info import Info
from llmtop.engine.common.progress import silent
from llmtop.requests import FilePath, parse_run_options
from llmtop.sizes import memory_bytes

__all__ = ["Info", "info"]


def info(
    model: FilePath,
    *,
    context: int | str | None = None,
    memory: int | str | None = None,
    cache_type: str | None = None,
    threads: int | None = None,
    like: FilePath | None = None,
) -> Info:
    """Count what a model needs, and what its context costs, from its header. The model is not run.

    Args:
        model: A GGUF file, a link to one, a Hugging Face repository or folder, "ollama:NAME" or "demo". Of a
            repository's quantizations, add one as ":Q8_0", or get the default. Only safetensors are downloaded.
        context: The length of context to judge, such as 8192 or "8k". The default is 4k, or the trained
            context if that is shorter.
        memory: The memory to fit in, as bytes or as text such as "8G" or "16GiB". The default is what is free now.
        cache_type: The type of the KV cache, such as "q8_0". The default is "f16".
        threads: The number of threads whose measured bandwidth sets the ceilings. The default is the number of
            physical performance cores.
        like: A recording from whose rates the result's `predicted` speeds are worked out.

    Returns:
        An `Info`. Its `contexts` hold the memory and the speed ceiling at several lengths, and `largest_context` is
        the most tokens that fit. Ceilings are None until a profile has measured this machine's bandwidth.

    Raises:
        InputError: The model cannot be opened, or an argument cannot be used.
    """
    run = parse_run_options({"context": context, "cache_type": cache_type, "threads": threads})
    budget = None if memory is None else memory_bytes(memory)
    recording = None if like is None else load(like)
    return describe_models([os.fspath(model)], run.settings, budget, silent, recording)[0]
