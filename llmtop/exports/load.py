"""The report of `bench URL`."""

from typing import Any

from msgspec.structs import asdict

from engine.analysis.results import Latency
from engine.bench.results import Benchmark, Result
from llmtop.exports.bench import gate_facts, gate_line
from llmtop.exports.diff import interval
from llmtop.exports.document import Document, Lines, Plot, Table
from tui.text import figure, number

RANKS = ("p50", "p95", "p99")
FORMULAS = (
    "TTFT runs from sending to the first chunk that holds a token, reasoning included.",
    "TPOT is (last token − first token) ÷ (tokens − 1) for each request. ITL is each gap between two chunks.",
    "tok/s is all output tokens ÷ the seconds of the run. Tokens are the server's own count.",
    "good/s is the requests that ended well, within --max-ttft and --max-tpot if given, ÷ those seconds.",
    "A percentile of few requests is only their slowest. In an open loop, latency counts from the planned time.",
)


def load_of(row: Result) -> str:
    return str(row.concurrency) if row.concurrency else f"{row.rate:g}/s"


def server_letters(rows: list[Result]) -> list[str]:
    """Name each row's server by a letter. The same address may be given twice, so the first ratio begins the next."""
    letters = []
    server = -1
    for place, row in enumerate(rows):
        if place == 0 or row.program != rows[place - 1].program or (row.ratio and not rows[place - 1].ratio):
            server += 1
        letters.append(chr(ord("A") + server))
    return letters


def ranks(latency: Latency) -> str:
    return " / ".join(figure(getattr(latency, rank)) for rank in RANKS) if latency.samples else "n/a"


def tables(rows: list[Result], letters: list[str]) -> list[Table]:
    """Give throughput and latency apart, so that each fits into 80 columns."""
    is_compared = len(set(letters)) > 1
    head = [*(["<server"] if is_compared else []), "clients" if rows[0].concurrency else "rate", "prompt"]
    speeds = []
    latencies = []
    for row, letter in zip(rows, letters, strict=True):
        start = [*([letter] if is_compared else []), load_of(row), number(row.prompt_tokens, 0)]
        counts = [number(row.cached_tokens, 0), number(row.requests, 0), number(row.failed, 0)]
        compared = [f"{row.ratio:.2f} ({interval(row.ratio_interval)})" if row.ratio else ""] if is_compared else []
        speeds.append([*start, *counts, figure(row.output_tok_s), figure(row.goodput), *compared])
        if row.latency:
            latencies.append(
                [*start, ranks(row.latency.ttft_ms), ranks(row.latency.tpot_ms), ranks(row.latency.itl_ms)]
            )
    columns = [*head, "cached", "requests", "failed", "tok/s", "good/s", *(["÷ A (99%)"] if is_compared else [])]
    return [
        Table("Throughput", columns, speeds),
        Table("Latency in ms, as p50 / p95 / p99", [*head, "TTFT", "TPOT", "ITL"], latencies),
    ]


def plot(rows: list[Result], letters: list[str]) -> Plot:
    """Draw what more load buys in throughput, and costs in latency."""
    series: dict[str, tuple[list[float], list[float]]] = {}
    for row, letter in zip(rows, letters, strict=True):
        if row.output_tok_s and row.latency and row.latency.tpot_ms.p50:
            times, speeds = series.setdefault(f"{letter}, depth {row.depth}" if row.depth else letter, ([], []))
            times.append(row.latency.tpot_ms.p50)
            speeds.append(row.output_tok_s)
    drawn = {name: points for name, points in series.items() if len(points[0]) > 1}
    return Plot("Output tok/s against latency", "median TPOT in ms", dict(drawn))


def document(benchmark: Benchmark) -> Document:
    """Give the whole report, which leads with how many users each server holds."""
    rows = benchmark.results
    letters = server_letters(rows)
    servers = {
        letter: f"{letter}: {row.program}, {' '.join(filter(None, (row.engine, row.version)))}, {row.model}"
        for row, letter in zip(rows, letters, strict=True)
    }
    failures = [
        [letter, load_of(row), f"{count:,}", cause]
        for row, letter in zip(rows, letters, strict=True)
        for cause, count in row.failures.items()
    ]
    parts: Document = [Lines("", benchmark.capacity), Lines("Servers", list(servers.values()))]
    parts += tables(rows, letters)
    parts += [Table("Failures", ("<server", "load", "requests", "<cause"), failures), plot(rows, letters)]
    parts.append(Lines("Method", FORMULAS))
    if benchmark.gate:
        parts.append(gate_facts("Gate on decode, at the load that is worst for B", benchmark.gate))
        if benchmark.prefill_gate:
            parts.append(gate_facts("Gate on prefill", benchmark.prefill_gate))
        parts.append(Lines("", [gate_line(benchmark, benchmark.gate)]))
    return parts


def csv_rows(benchmark: Benchmark) -> list[dict[str, Any]]:
    """Give a column to each percentile."""
    rows = []
    for result in benchmark.results:
        row = asdict(result)
        for name, latency in asdict(row.pop("latency")).items():
            row |= {f"{name}_{rank}": getattr(latency, rank) for rank in RANKS}
        rows.append(row)
    return rows
