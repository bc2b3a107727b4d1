"""llmtop info"""

import re
from collections import defaultdict
from typing import TYPE_CHECKING

import click
from msgspec.structs import asdict

from llmtop.exports.document import Document, Facts, Table
from llmtop.groups import model_argument, output_options, run_options
from llmtop.output import Output
from llmtop.requests import RunOptions
from llmtop.terminal import progress_bar
from tui.text import figure, percent, size

if TYPE_CHECKING:
    from engine.analysis.info import Info


def document(info: "Info") -> Document:
    from llmtop.exports.profile import shape_of

    alike = defaultdict(list)
    for tensor in info.tensors:
        alike[re.sub(r"\.\d+\.", ".N.", tensor.name), " × ".join(map(str, tensor.shape)), tensor.type].append(
            tensor.bytes
        )
    rows = [
        [*key, str(len(sizes)), size(sum(sizes)), percent(sum(sizes) / info.weight_bytes, 1)]
        for key, sizes in alike.items()
    ]
    ceiling = f"{figure(info.ceiling_tok_s, 'tok/s')} at the measured {figure(info.peak_gb_s, 'GB/s')}"
    counts = [
        ("a token reads", f"{size(info.bytes_per_token)} of weights"),
        (
            "KV cache",
            f"{size(info.kv_bytes_per_token)} a token, {size(info.kv_bytes_at_context)} at {info.context:,} tokens",
        ),
        *([("recurrent state", size(info.recurrent_bytes))] if info.recurrent_bytes else []),
        (
            "fits",
            f"{'yes' if info.fits else 'no'}: it needs {size(info.needed_bytes)}, and {size(info.free_bytes)} are free",
        ),
        ("ceiling", ceiling if info.ceiling_tok_s else "n/a until a profile has measured this machine's peaks"),
    ]
    weights = f"{size(info.weight_bytes)}, {figure(info.bits_per_weight)} bits each: {info.mix}"
    return [
        Facts(
            info.name,
            [("model", shape_of(info)), ("weights", weights), ("context", f"{info.trained_context or 'n/a'}")],
        ),
        Facts("Counted from shapes", counts),
        Table("Tensors", ("<name", "shape", "<type", "count", "bytes", "share"), rows),
    ]


@click.command()
@model_argument
@run_options("context", "cache_type", "threads")
@output_options()
def info(model: str, run: RunOptions, output: Output) -> None:
    """Tensors, types, and whether a model fits, from its header alone.

    \b
    Example:
      llmtop info model.gguf --context 32768
    """
    from engine.analysis.info import describe
    from engine.backends.fitting import choose_context
    from engine.machine import free_memory, usable_cores
    from engine.model.file import ModelFile
    from engine.model.sources import resolve
    from engine.profiling.peaks import known_peaks

    output.refuse_to_overwrite(model)
    with progress_bar() as progress:
        file = ModelFile(resolve(model, progress))
    context = choose_context(file, run.settings.context, 1)
    peaks = known_peaks(run.settings.threads or usable_cores())
    result = describe(file, context, run.settings.cache_type, free_memory(), peaks)
    output.emit(result, lambda: document(result), lambda: [asdict(tensor) for tensor in result.tensors])
