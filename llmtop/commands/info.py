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
    from engine.analysis.offload import GpuFit


def tensor_table(info: "Info") -> Table:
    """List the tensors, with one row for those that differ only in their layer."""
    alike = defaultdict(list)
    for tensor in info.tensors:
        name = re.sub(r"\.\d+\.", ".N.", tensor.name)
        shape = " × ".join(map(str, tensor.shape))
        alike[name, shape, tensor.type].append(tensor.bytes)
    rows = [
        [*key, str(len(sizes)), size(sum(sizes)), percent(sum(sizes) / info.weight_bytes, 1)]
        for key, sizes in alike.items()
    ]
    return Table("Tensors", ("<name", "shape", "<type", "count", "bytes", "share"), rows)


def ceiling_text(info: "Info") -> str:
    if not info.ceiling_tok_s:
        return "n/a until a profile has measured this machine's peaks"
    return (
        f"{figure(info.ceiling_tok_s, 'tok/s')} at {info.context:,} tokens and "
        f"{figure(info.empty_ceiling_tok_s, 'tok/s')} at the first, at the measured {figure(info.peak_gb_s, 'GB/s')}"
    )


def fit_text(fit: "GpuFit") -> str:
    text = (
        f"{fit.layers} of {fit.all_layers} layers fit (-ngl {fit.layers}): {size(fit.weight_bytes)} of weights and "
        f"{size(fit.state_bytes)} of cache; "
        f"{size(fit.free_bytes)} are free, less a reserve of {size(fit.reserve_bytes)}"
    )
    if fit.cpu_expert_layers:
        text += f"; all fit with --n-cpu-moe {fit.cpu_expert_layers} (layers whose experts stay on the processor)"
    return f"{fit.description}: {text}"


def counts(info: "Info") -> Facts:
    """Say what the model reads and needs at the chosen context."""
    at_context = f"at {info.context:,} tokens"
    reads = f"{size(info.bytes_per_token)} of weights, and {size(info.state_bytes_read)} of cache {at_context}"
    facts = [
        ("a token reads", reads),
        ("KV cache", f"{size(info.kv_bytes_per_token)} a token, {size(info.kv_bytes_at_context)} {at_context}"),
    ]
    if info.sliding_window:
        facts.append(("sliding window", f"{info.sliding_window:,} tokens in {info.windowed_layers} layers"))
    if info.kv_bytes_without_windows > info.kv_bytes_at_context:
        whole = f"{size(info.kv_bytes_without_windows)} on the numpy engine, or with llama.cpp's --swa-full"
        facts.append(("full KV cache", whole))
    if info.recurrent_bytes:
        facts.append(("recurrent state", size(info.recurrent_bytes)))
    verdict = "yes" if info.fits else "no"
    facts.append(("fits", f"{verdict}: it needs {size(info.needed_bytes)}, and {size(info.free_bytes)} are free"))
    facts += [(f"on {fit.name}", fit_text(fit)) for fit in info.gpus]
    facts.append(("ceiling", ceiling_text(info)))
    return Facts("Counted from shapes", facts)


def document(info: "Info") -> Document:
    from llmtop.exports.profile import shape_of

    weights = f"{size(info.weight_bytes)}, {figure(info.bits_per_weight)} bits each: {info.mix}"
    context = f"trained for {info.trained_context:,} tokens" if info.trained_context else "n/a"
    if info.past_trained_context:
        context += f"; {info.context:,} is past that, so expect worse answers"
    model = Facts(info.name, [("model", shape_of(info)), ("weights", weights), ("context", context)])
    return [model, counts(info), tensor_table(info)]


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
    from engine.machine import default_threads, free_memory
    from engine.meters.devices import list_gpus
    from engine.model.file import ModelFile
    from engine.model.sources import resolve
    from engine.profiling.peaks import known_peaks

    output.refuse_to_overwrite(model)
    with progress_bar() as progress:
        file = ModelFile(resolve(model, progress))
    context = choose_context(file, run.settings.context, 1)
    peaks = known_peaks(run.settings.threads or default_threads())
    result = describe(file, context, run.settings.cache_type, free_memory(), peaks, list_gpus())
    output.emit(result, lambda: document(result), lambda: [asdict(tensor) for tensor in result.tensors])
