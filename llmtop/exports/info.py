"""What `llmtop info` prints: first what context costs, and then what the model is made of."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import asdict

from llmtop.engine.analysis.context_cost import ContextCost
from llmtop.engine.analysis.info import Info
from llmtop.engine.analysis.offload import GpuFit
from llmtop.engine.analysis.prediction import Speed
from llmtop.engine.analysis.wording import counted
from llmtop.exports.document import Document, Facts, Lines, Table
from llmtop.exports.profile import shape_of
from llmtop.tui.text import MISSING, figure, percent, size

SCRATCH_NOTE = "Memory is weights and cache. Leave room for the engine's own buffers too."


def length_text(tokens: int) -> str:
    """Write a length as -c takes it, so that 8,192 is 8k."""
    return f"{tokens:,}" if tokens % 1024 or not tokens else f"{tokens // 1024}k"


def memory_text(info: Info) -> str:
    """Name the memory that the fit is judged by."""
    if info.memory_bytes == info.free_bytes:
        return f"the {size(info.free_bytes)} that are free"
    return size(info.memory_bytes)


def largest_text(info: Info) -> str:
    """Say how much context fits, and what sets that limit."""
    if not info.largest_context:
        return f"No context fits in {memory_text(info)}: the weights take {size(info.weight_bytes)}."
    tokens = counted(info.largest_context, "token")
    if info.largest_context == info.trained_context:
        return f"All {tokens} that it was trained for fit in {memory_text(info)}."
    return f"The largest context that fits in {memory_text(info)} is {tokens}."


def notes(infos: Sequence[Info]) -> list[str]:
    """Say what the figures of the tables are, and what they leave out."""
    lines = [SCRATCH_NOTE]
    if any(info.sliding_window for info in infos):
        lines.append("Sliding windows are counted as in llama.cpp. The numpy engine needs more.")
    if bandwidth := infos[0].peak_gb_s:
        lines.append(f"The ceiling is the measured {figure(bandwidth, 'GB/s')} ÷ the bytes that a token reads.")
    else:
        lines.append("The speed ceiling is n/a until a profile has measured this machine's bandwidth.")
    return lines


def context_table(info: Info) -> Table:
    """List the memory and the speed ceiling at each length of context."""
    rows = []
    for cost in info.contexts:
        verdict = "yes" if cost.fits else "no"
        if cost.past_trained_context:
            verdict += ", past its training"
        sizes = [size(cost.state_bytes), size(cost.needed_bytes), size(cost.bytes_read)]
        rows.append([length_text(cost.context), *sizes, figure(cost.ceiling_tok_s), verdict])
    columns = ("context", "cache", "memory", "a token reads", "ceiling tok/s", "<fits")
    return Table("What context costs, counted from shapes", columns, rows)


def tensor_table(info: Info) -> Table:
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


def fit_text(fit: GpuFit) -> str:
    text = (
        f"{fit.layers} of {fit.all_layers} layers fit (-ngl {fit.layers}): {size(fit.weight_bytes)} of weights and "
        f"{size(fit.state_bytes)} of cache; "
        f"{size(fit.free_bytes)} are free, less a reserve of {size(fit.reserve_bytes)}"
    )
    if fit.cpu_expert_layers:
        text += f"; all fit with --n-cpu-moe {fit.cpu_expert_layers} (layers whose experts stay on the processor)"
    return f"{fit.description}: {text}"


def model_facts(info: Info) -> Facts:
    """Say what the model is, and what it keeps of the context."""
    context = f"trained for {info.trained_context:,} tokens" if info.trained_context else MISSING
    if info.past_trained_context:
        context += f"; {info.context:,} is past that, so expect worse answers"
    at_context = f"at {info.context:,} tokens"
    facts = [
        ("model", shape_of(info)),
        ("weights", f"{size(info.weight_bytes)}, {figure(info.bits_per_weight)} bits each: {info.mix}"),
        ("context", context),
        ("KV cache", f"{size(info.kv_bytes_per_token)} a token, {size(info.kv_bytes_at_context)} {at_context}"),
    ]
    if info.sliding_window:
        facts.append(("sliding window", f"{info.sliding_window:,} tokens in {info.windowed_layers} layers"))
    if info.kv_bytes_without_windows > info.kv_bytes_at_context:
        whole = f"{size(info.kv_bytes_without_windows)} on the numpy engine, or with llama.cpp's --swa-full"
        facts.append(("full KV cache", whole))
    if info.recurrent_bytes:
        facts.append(("recurrent state", size(info.recurrent_bytes)))
    facts += [(f"on {fit.name}", fit_text(fit)) for fit in info.gpus]
    return Facts("The model", facts)


def speed_cell(speed: Speed | None) -> str:
    """A prediction has two true digits at best."""
    if speed is None:
        return MISSING
    value, low, high = (f"{float(f'{each:.2g}'):,g}" for each in (speed.tok_s, speed.low, speed.high))
    return f"{value} ({low}–{high})"


def predictions(infos: Sequence[Info]) -> Document:
    """Give one model's speeds at each depth, or those of several at the start and at the chosen context."""
    rows = []
    notes = []
    like = ""
    for info in infos:
        if predicted := info.predicted:
            like = predicted.like
            name = [info.short_name] * (len(infos) > 1)
            depths = [depth for depth in predicted.depths if not name or depth.context in (0, info.context)]
            for depth in depths:
                rows.append([*name, length_text(depth.context), speed_cell(depth.decode), speed_cell(depth.prefill)])
            notes += [": ".join([*name, note]) for note in predicted.notes]
    columns = ("<model",) * (len(infos) > 1) + ("depth", "decode tok/s", "prefill tok/s")
    return [Table(f"Predicted from the recording of {like}", columns, rows), Lines("", notes)] if like else []


def one_model(info: Info) -> Document:
    """Give the report on a single model."""
    answer = Lines(info.short_name, [largest_text(info)])
    costs: Document = [context_table(info), Lines("", notes([info]))]
    return [answer, *predictions([info]), *costs, model_facts(info), tensor_table(info)]


def overview(infos: Sequence[Info]) -> Table:
    """List each model with the largest context that fits."""
    rows = [
        [
            info.short_name,
            length_text(info.largest_context) if info.largest_context else "none",
            length_text(info.trained_context) if info.trained_context else MISSING,
            size(info.weight_bytes),
            figure(info.bits_per_weight),
            size(info.kv_bytes_per_token),
        ]
        for info in infos
    ]
    columns = ("<model", "largest", "trained", "weights", "bits", "KV a token")
    return Table(f"The largest context that fits in {memory_text(infos[0])}", columns, rows)


def by_context(title: str, infos: Sequence[Info], cell: Callable[[ContextCost], str]) -> Table:
    """Give a table with a row for each model and a column for each length of context."""
    rows = []
    for info in infos:
        cells = [f"({cell(cost)})" if cost.past_trained_context else cell(cost) for cost in info.contexts]
        rows.append([info.short_name, *cells])
    lengths = [length_text(cost.context) for cost in infos[0].contexts]
    return Table(title, ("<model", *lengths), rows)


def memory_cell(cost: ContextCost) -> str:
    gigabytes = figure(cost.needed_bytes / 1e9)
    return gigabytes if cost.fits else f"!{gigabytes}"


def ceiling_cell(cost: ContextCost) -> str:
    return figure(cost.ceiling_tok_s)


def side_by_side(infos: Sequence[Info]) -> Document:
    """Give the report on several models."""
    document: Document = [overview(infos), *predictions(infos)]
    document.append(by_context("Memory in GB, counted from shapes", infos, memory_cell))
    if infos[0].peak_gb_s:
        document.append(by_context("Speed ceiling in tok/s, counted from shapes", infos, ceiling_cell))
    costs = [cost for info in infos for cost in info.contexts]
    legend = []
    if not all(cost.fits for cost in costs):
        legend.append("A figure marked with ! does not fit.")
    if any(cost.past_trained_context for cost in costs):
        legend.append("A figure in brackets is past the context that the model was trained for.")
    on_gpus = []
    for info in infos:
        name = f"{info.short_name} at {length_text(info.context)}"
        on_gpus += [(name, fit_text(fit)) for fit in info.gpus]
    return [*document, Lines("", [*legend, *notes(infos)]), Facts("On a GPU", on_gpus)]


def context_rows(infos: Sequence[Info]) -> list[dict[str, Any]]:
    """Give the CSV of several models, with a row for each model at each length of context."""
    return [
        {"model": info.short_name, **asdict(cost), "largest_context": info.largest_context}
        for info in infos
        for cost in info.contexts
    ]
