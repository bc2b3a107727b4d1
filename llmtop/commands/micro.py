"""llmtop micro matmul and llmtop micro attention"""

from typing import Any

import click
from msgspec.structs import asdict

from engine.machine import default_threads
from engine.records.names import short_names
from engine.settings import MAX_RUNS
from llmtop.exports.document import Document, Lines, Table
from llmtop.groups import model_argument, output_options, run_options
from llmtop.next_command import as_argument, suggest
from llmtop.output import Output
from llmtop.requests import RunOptions
from llmtop.terminal import progress_bar
from llmtop.values import Whole
from tui.text import counted, figure, size

RUNS: dict[str, Any] = {"type": Whole(1, MAX_RUNS), "metavar": "N", "show_default": True}


@click.group()
def micro() -> None:
    """Time the numpy engine's kernels alone."""


@micro.command()
@model_argument
@run_options("threads", "kernels", "skip_memory_check")
@click.option("-r", "--runs", **RUNS, default=21, help="Each time is the median of N calls.")
@output_options()
def matmul(model: str, run: RunOptions, runs: int, output: Output) -> None:
    """A model's matrix products for one token, with the weights in cache and out of it.

    \b
    Example:
      llmtop micro matmul model.gguf -t 4
    """
    from engine.bench.micro_matmul import time_products
    from engine.child import isolated

    output.refuse_to_overwrite(model)
    with progress_bar() as progress:
        result = isolated(time_products, run.spec(model), runs, progress=progress)
    rows = [
        [
            row.name,
            row.cache + (" †" if row.cache == "in" and row.fits_in_cache is False else ""),
            *map(figure, (row.weight_mb, row.mmacs, row.ms, row.mmac_s, row.gb_s)),
            figure(row.tok_s) if row.tok_s else "",
        ]
        for row in result.results
    ]
    (name,) = short_names([model])
    title = f"{name} on {result.engine}, {counted(result.threads, 'thread')}, {result.processor}"
    notes = [
        f"Each time is the median of {runs} calls. 'in' repeats a call; 'out' sweeps the cache before each.",
        "* counted from shapes and types. † larger than the cache, so repeating cannot keep it there.",
    ]
    if result.not_finite:
        notes.append(result.not_finite.message)
    columns = "<part", "<cache", "MB*", "MMACs*", "ms", "MMAC/s", "GB/s", "tok/s"
    whole = next(row for row in result.results if row.tok_s and row.cache == "out")
    answer = f"From memory, a forward pass reads {figure(whole.gb_s)} GB/s, which allows {figure(whole.tok_s)} tok/s."
    document: Document = [Lines("", [answer]), Table(title, columns, rows), Lines("", notes)]
    output.emit(result, lambda: document, lambda: [asdict(row) for row in result.results])
    suggest(output, "time every stage of a real run", "profile", as_argument(model))


@micro.command()
@run_options("threads")
@click.option("-r", "--runs", **RUNS, default=5, help="Each time is the least of N calls.")
@click.option("--sweeps/--no-sweeps", default=True, help="Also sweep length, head size and tile.")
@output_options()
def attention(run: RunOptions, runs: int, sweeps: bool, output: Output) -> None:
    """Naive attention on BLAS against the tiled kernel that --flash-attn on runs.

    \b
    Example:
      llmtop micro attention --no-sweeps
    """
    from engine.bench.micro_attention import time_attention
    from engine.child import isolated

    threads = run.settings.threads or default_threads()
    with progress_bar() as progress:
        result = isolated(time_attention, threads, runs, sweeps, progress=progress)

    def table(title: str, *, causal: bool) -> Table:
        rows = [
            [
                row.name,
                row.shape,
                figure(row.naive_ms),
                figure(row.tiled_ms),
                f"{row.speedup:.2f}×",
                f"{figure(row.naive_gflop_s)} / {figure(row.tiled_gflop_s)}",
                f"{size(row.naive_scratch_bytes)} / {size(row.tiled_scratch_bytes)}",
                f"{row.largest_difference:.0e}",
            ]
            for row in result.results
            if row.causal == causal
        ]
        columns = "<case", "<shape", "naive ms", "tiled ms", "speed-up", "GFLOP/s", "scratch*", "largest Δ"
        return Table(title, columns, rows)

    notes = [
        f"{result.engine}, {counted(result.threads, 'thread')}, {result.processor}; the least of {runs} calls.",
        "A shape is batch × heads/KV heads, then queries × keys × head size. Pairs are naive / tiled.",
        "GFLOP/s counts no masked work, on either side. * counted from shapes.",
    ]
    speedups = [row.speedup for row in result.results]
    wins = sum(speedup > 1 for speedup in speedups)
    extent = f"{min(speedups):.2f}× to {max(speedups):.2f}×"
    answer = f"The tiled kernel was ahead in {wins} of {len(speedups)} cases, at {extent} the naive speed."
    tables = [table("Causal", causal=True), table("Sweeps, not causal", causal=False)]
    document: Document = [Lines("", [answer]), *tables, Lines("", notes)]
    output.emit(result, lambda: document, lambda: [asdict(row) for row in result.results])
    suggest(output, "compare them in a model", "bench", "demo", "--flash-attn", "on,off", "--depth", "2k")
