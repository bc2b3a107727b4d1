"""The results of `micro matmul` and `micro attention`, as documents."""

from typing import TYPE_CHECKING

from llmtop.engine.analysis.wording import counted
from llmtop.engine.records.names import short_names
from llmtop.exports.document import Document, Lines, Table
from llmtop.tui.text import figure, size

if TYPE_CHECKING:
    from llmtop.engine.bench.micro_attention import Timings
    from llmtop.engine.bench.micro_matmul import Products


def matmul_document(result: "Products", model: str, runs: int) -> Document:
    """Lay out the time of each matrix product, after the speed that they allow together."""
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
    return [Lines("", [answer]), Table(title, columns, rows), Lines("", notes)]


def attention_table(result: "Timings", title: str, *, causal: bool) -> Table:
    """List the cases that are causal, or those that are not."""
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


def attention_document(result: "Timings", runs: int) -> Document:
    """Lay out naive against tiled attention, after the count of cases that the tiled kernel won."""
    notes = [
        f"{result.engine}, {counted(result.threads, 'thread')}, {result.processor}; the least of {runs} calls.",
        "A shape is batch × heads/KV heads, then queries × keys × head size. Pairs are naive / tiled.",
        "GFLOP/s counts no masked work, on either side. * counted from shapes.",
    ]
    speedups = [row.speedup for row in result.results]
    wins = len([speedup for speedup in speedups if speedup > 1])
    extent = f"{min(speedups):.2f}× to {max(speedups):.2f}×"
    answer = f"The tiled kernel was ahead in {wins} of {len(speedups)} cases, at {extent} the naive speed."
    tables = [
        attention_table(result, "Causal", causal=True),
        attention_table(result, "Sweeps, not causal", causal=False),
    ]
    return [Lines("", [answer]), *tables, Lines("", notes)]
