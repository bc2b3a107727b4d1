"""The report of `bench URL`."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from llmtop.engine.analysis.report_format import Latency
from llmtop.engine.analysis.wording import counted
from llmtop.engine.bench.benchmark_format import Benchmark, Result
from llmtop.engine.bench.interval_text import interval_text
from llmtop.engine.records.names import short_names
from llmtop.exports import ledger, server
from llmtop.exports.bench_answer import leader_line
from llmtop.exports.bench_gate import gate_facts, gate_line, gate_summary
from llmtop.exports.charts import bars
from llmtop.exports.document import Document, Facts, Lines, Plot, Table
from llmtop.tui.text import figure, number

PERCENTILES = ("p50", "p95", "p99")
SHOWN_PERCENTILES = ("p50", "p99")  # A third would not fit into 80 columns.
FORMULAS = (
    "TTFT is from sending, or its planned time, to the first token of any kind.",
    "TPOT is (last token − first token) ÷ (tokens − 1), for each request.",
    "ITL is each gap between two chunks. Tokens are the server's own count.",
    "tok/s is all output tokens ÷ the seconds of the run.",
    "good/s is the answers within --max-ttft and --max-tpot, if given, ÷ the same.",
    "With fewer than 100 samples, p99 is the slowest one.",
)


def load_of(row: Result) -> str:
    """Give a row's load as the tables show it: a number of clients, or a rate such as `2/s`."""
    return str(row.concurrency) if row.concurrency else f"{row.rate:g}/s"


def load_in_words(row: Result) -> str:
    """Give a row's load for a sentence, such as `4 clients`."""
    return counted(row.concurrency, "client") if row.concurrency else load_of(row)


def percentiles(latency: Latency) -> str:
    """Give a latency as `p50 / p99`."""
    if not latency.samples:
        return "n/a"
    return " / ".join(figure(getattr(latency, percentile)) for percentile in SHOWN_PERCENTILES)


def compares_servers(rows: list[Result]) -> bool:
    return len({row.server for row in rows}) > 1


def against_the_first(row: Result) -> str:
    """Give a row's throughput as a ratio to server A's under the same load."""
    if row.ratio is None:
        return ""
    return f"{row.ratio:.2f} ({interval_text(row.ratio_interval)})" if row.ratio_interval else f"{row.ratio:.2f}"


def tables(rows: list[Result]) -> list[Table]:
    """Give throughput and latency apart, so that each fits into 80 columns."""
    is_compared = compares_servers(rows)
    head = ["clients" if rows[0].concurrency else "rate", "prompt"]
    speed_columns = ["cached", "sent", "failed", "tok/s", "good/s"]
    if is_compared:
        head.insert(0, "<")
        speed_columns.append("<tok/s ÷ A (99%)")
    speeds = []
    latencies = []
    for row in rows:
        if not row.requests:  # Ctrl-C came before its turn.
            continue
        start = [load_of(row), number(row.prompt_tokens, 0)]
        speed = [number(count, 0) for count in (row.cached_tokens, row.requests, row.failed)]
        speed += [figure(row.output_tok_s), figure(row.goodput)]
        if is_compared:
            start.insert(0, row.server or "")
            speed.append(against_the_first(row))
        speeds.append(start + speed)
        if times := row.latency:
            latencies.append(
                [*start, percentiles(times.ttft_ms), percentiles(times.tpot_ms), percentiles(times.itl_ms)]
            )
    return [
        Table("Throughput", head + speed_columns, speeds),
        Table("Latency in ms, as p50 / p99", [*head, "TTFT", "TPOT", "ITL"], latencies),
    ]


def plot(rows: list[Result]) -> Plot:
    """Draw what more load buys in throughput, and costs in latency. A whole request's time shows queues too."""
    levels = len({load_of(row) for row in rows})
    series: dict[str, tuple[Sequence[float], Sequence[float]]] = {}
    for start in range(0, len(rows), levels):  # The levels of one server and one size of prompt lie side by side.
        times = []
        speeds = []
        for row in rows[start : start + levels]:
            if row.output_tok_s and row.latency and row.latency.request_ms.p50:
                times.append(row.latency.request_ms.p50)
                speeds.append(row.output_tok_s)
        if len(times) > 1:
            first = rows[start]
            name = f"{first.server}, prompt {number(first.prompt_tokens, 0)}"
            series[f"{name}, depth {first.depth}" if first.depth else name] = (times, speeds)
    return Plot("Output tok/s against latency", "median time of a request in ms", series)


def failures(rows: list[Result]) -> Lines:
    """Give a line to each cause, under each load."""
    lines = []
    for row in rows:
        load = load_in_words(row)
        lines += [f"{row.server}, {load}: {count:,} × {cause}" for cause, count in row.failures.items()]
    return Lines("Failures", lines)


def leader_facts(benchmark: Benchmark) -> Facts:
    """Name the server that leads each phase, under each load."""
    rows = benchmark.results
    names = [f"server {row.server}" for row in rows]
    has_several_sizes = len(rows) > len({(row.server, load_of(row)) for row in rows})
    pairs = []
    for leader in benchmark.leaders:
        row = rows[leader.fastest]
        load = load_in_words(row)
        if has_several_sizes:
            load += f", prompt {number(row.prompt_tokens, 0)}"
        speed = f"{figure(row.decode_tok_s)} tok/s" if leader.phase == "decode" else f"{figure(row.ttft_ms)} ms TTFT"
        pairs.append((f"{leader.phase}, {load}", leader_line(leader, names, speed)))
    return Facts("", pairs)


def document(benchmark: Benchmark) -> Document:
    """Give the whole report, which leads with the faster server, and with how many users each one holds."""
    rows = benchmark.results
    servers = {}
    for row, model in zip(rows, short_names(row.model for row in rows), strict=True):
        program = f"{row.engine} {row.version}".strip()
        servers[row.server] = f"{row.server}: {row.program}, {program}, {model}"
    comparison = gate_summary(benchmark, benchmark.gate) if benchmark.gate else leader_facts(benchmark)
    parts: Document = [comparison, Lines("", benchmark.capacity)]
    if why := benchmark.server:
        parts += [Lines("", [why.verdict]), ledger.bar(why.waits), *server.findings(why.findings)]
    parts.append(Lines("Servers", list(servers.values())))
    loads = [f"{row.server}, {load_in_words(row)}, prompt {number(row.prompt_tokens, 0)}" for row in rows]
    parts.append(bars("Output", "tok/s", loads, {"output": [row.output_tok_s for row in rows]}))
    parts += [*tables(rows), failures(rows), plot(rows), Lines("Method", FORMULAS)]
    if benchmark.gate:
        parts.append(gate_facts("Gate on decode (TPOT), at the load that is worst for B", benchmark.gate))
        if benchmark.prefill_gate:
            parts.append(gate_facts("Gate on prefill (TTFT), likewise", benchmark.prefill_gate))
        parts.append(Lines("", [gate_line(benchmark, benchmark.gate)]))
    return parts


def csv_rows(benchmark: Benchmark) -> list[dict[str, Any]]:
    """Give a column to each percentile."""
    rows = []
    for result in benchmark.results:
        row = asdict(result)
        for name, latency in asdict(row.pop("latency")).items():
            row |= {f"{name}_{percentile}": getattr(latency, percentile) for percentile in PERCENTILES}
        rows.append(row)
    return rows
