"""The parts of a report that only a watched program has. What was not measured gets no line."""

from collections.abc import Sequence

from llmtop.engine.analysis.findings.case import NO_PRICE
from llmtop.engine.analysis.report_format import Finding, Latency, Phase, Report, Serving
from llmtop.engine.analysis.verdict import has_only_unknown_graphs
from llmtop.engine.analysis.wording import counted, in_seconds
from llmtop.engine.common.quoting import quoted
from llmtop.engine.common.settings import EMBEDDING_FLAGS
from llmtop.exports.document import Facts, Lines, Table
from llmtop.exports.models import described_model
from llmtop.tui.text import figure, percent

# The stages that are no node of a graph, and what happens in each.
OUTSIDE_THE_GRAPH = {
    "draft": "the draft model's passes",
    "sample": "choosing the token",
    "graph_setup": "building the graph and filling its inputs",
    "server": "the program's own work between passes",
}
LEADING_STAGES = 3


def embeds(report: Report) -> bool:
    """Tell whether a server was started to embed or to rank texts, and has generated none."""
    has_generated = report.serving.generated_tokens or report.decode.tokens or report.mixed.generated_tokens
    return not has_generated and any(flag in report.flags for flag in EMBEDDING_FLAGS)


def headline(report: Report) -> Lines:
    """Say how fast the program was, and which stages took its time."""
    program = report.source.program or "The server"
    served = report.serving
    if has_only_unknown_graphs(report):
        seconds = figure(sum(row.total_ms for row in report.models) / 1000, "s")
        return Lines("", [f"{program} ran {counted(report.passes.total, 'pass', 'passes')}, which took {seconds}."])
    was_busy = (report.symptoms and report.symptoms.busy_readings) or (report.waits and report.waits.total_s)
    has_worked = report.passes.total or served.requests or was_busy
    if embeds(report) and report.prefill.tok_s:
        speed = f"{program} embedded its inputs at {figure(report.prefill.tok_s, 'tok/s')}"
    elif embeds(report) and has_worked:
        speed = f"{program} embedded inputs, and counted none of their tokens, so its speed is not known"
    elif report.decode.tok_s:
        speed = f"{program} decoded {figure(report.decode.tok_s, 'tok/s')}"
    elif report.mixed.generated_tok_s:
        speed = f"{program} generated {figure(report.mixed.generated_tok_s, 'tok/s')} while it read prompts"
    elif report.prefill.tok_s:
        speed = f"{program} read prompts at {figure(report.prefill.tok_s, 'tok/s')}, and ran no decode pass"
    elif served.output_tok_s:
        speed = f"{program} generated {figure(served.output_tok_s, 'tok/s')}"
    elif has_worked:
        speed = f"{program} was at work, but no speed was measured"
    else:
        speed = f"No request to {program} was seen, so there are no speeds"
    if report.most_requests_in_a_pass > 1 and (report.decode.tok_s or report.mixed.tok_s):
        speed += f", summed over up to {report.most_requests_in_a_pass} requests at a time"
    lines = [f"{speed}."]
    if served.requests and served.ttft_ms.mean:
        ttft = figure(served.ttft_ms.mean, "ms")
        lines[0] += f" {counted(served.requests, 'request')} got a first token after {ttft} on average."
    if largest := (report.stages or report.prefill.stages)[:LEADING_STAGES]:
        shares = ", ".join(f"{stage.name} {percent(stage.share)}" for stage in largest)
        scope = "" if report.focus == "all" else f" in the focus '{report.focus}'"
        lines.append(f"The largest stages{scope} are {shares}.")
    if report.has_several_models:
        lines.append(f"This describes {described_model(report)}. The table of models has the others.")
    elif report.models:
        lines[-1] += f" The model is {report.model.short_name}."
    if embeds(report) and has_worked:
        lines.append("Each input counts as a request of its own.")
        if not report.prefill.tok_s:
            lines[-1] += " A recent build counts their tokens with --metrics, and llmtop run does in any build."
    return Lines("", lines)


def findings(found: Sequence[Finding]) -> list[Facts]:
    """Give each finding a heading, with its evidence, its change and that change's price below."""
    parts = []
    for rank, finding in enumerate(found, 1):
        pairs = [("evidence", finding.evidence), ("change", finding.advice)]
        if finding.price and finding.price != NO_PRICE:
            pairs.append(("price", finding.price))
        seconds = f" ({in_seconds(finding.seconds)})" if finding.seconds else ""
        parts.append(Facts(f"{rank}. {finding.summary}{seconds}", pairs))
    return parts


def source_line(report: Report) -> str:
    """Name the program, and say how it was watched."""
    source = report.source
    parts = [source.program, source.version, source.pid and f"pid {source.pid}", source.url]
    parts.append("timed by the probe" if source.kind == "probe" else "seen from outside")
    return ", ".join(str(part) for part in parts if part)


def flags_line(flags: dict[str, str]) -> str:
    """Write flags and variables as a shell would take them."""
    words = []
    for name, value in flags.items():
        if not name.startswith("-"):
            words.append(f"{name}={quoted(value)}")
        else:
            words.append(f"{name} {quoted(value)}" if value else name)
    return " ".join(words)


def percentiles(latency: Latency) -> str:
    """Give the median and the tail, or nothing if there is no sample."""
    if not latency.samples:
        return ""
    ranks = [name for name in ("p50", "p95", "p99", "max") if name not in latency.too_few_for]
    figures = ", ".join(f"{name} {figure(getattr(latency, name))}" for name in ranks)
    return f"{figures} ms ({counted(latency.samples, 'sample')})"


def drafts_line(served: Serving) -> str:
    """Say how many drafted tokens were accepted, or nothing if none was drafted."""
    if not served.drafted_tokens:
        return ""
    accepted = served.accepted_tokens or 0
    share = percent(accepted / served.drafted_tokens)
    return f"{accepted:,} of {served.drafted_tokens:,} drafted tokens accepted ({share})"


def requests(report: Report) -> Facts:
    """Sum up the requests that ended, as their clients saw them."""
    served = report.serving
    tokens = []
    if served.prompt_tokens is not None:
        cached = "" if served.cached_tokens is None else f" ({served.cached_tokens:,} cached)"
        tokens.append(f"{served.prompt_tokens:,} prompt{cached}")
    if served.generated_tokens is not None:
        tokens.append(f"{served.generated_tokens:,} generated")
    pairs = [("tokens", ", ".join(tokens))]
    if served.output_tok_s:
        pairs.append(("output", f"{figure(served.output_tok_s, 'tok/s')} of all requests together, prefill included"))
    gaps = percentiles(served.itl_ms)
    title = f"{counted(served.requests, 'request')} ended"
    if report.has_several_models:
        title += ", of all models in the table"
    pairs += [
        ("first token (TTFT)", percentiles(served.ttft_ms)),
        ("per token (TPOT)", percentiles(served.tpot_ms)),
        ("between tokens (ITL)", gaps),
    ]
    pairs.append(("drafts", drafts_line(served)))
    return Facts(title, [pair for pair in pairs if pair[1]])


def describe_passes(phase: Phase) -> str:
    """Give the speed of one phase's passes, and what they held."""
    if not phase.tokens:
        return f"{figure(phase.total_ms, 'ms')} in {counted(phase.passes, 'pass', 'passes')}"
    prompt_tokens = phase.tokens - phase.generated_tokens
    tokens = counted(phase.tokens, "token")
    if prompt_tokens and phase.generated_tokens:
        tokens = f"{prompt_tokens:,} prompt and {phase.generated_tokens:,} generated tokens"
    held = f"{tokens} in {phase.passes:,} {'pass' if phase.passes == 1 else 'passes'}"
    speed = figure(phase.tok_s, "tok/s") if phase.tok_s else figure(phase.total_ms, "ms")
    return f"{speed}, {held}, at positions {phase.first_position:,} to {phase.last_position:,}"


def passes(report: Report) -> Facts:
    """Give the main model's speed in each phase, and count the passes of all models."""
    pairs = [(name, describe_passes(phase)) for name, phase in reversed(report.measured_phases().items())]
    counts = report.passes
    if counts.total:
        name = "all models" if len(report.models) > 1 else "all"
        pairs.append((name, f"{counts.total:,} in total, {counts.attributed:,} attributed, {counts.dropped:,} dropped"))
    return Facts("Passes", pairs)


def parts_of_a_token(report: Report) -> Table:
    """Divide a token's time between the graph and what lies outside it. A focus leaves too few stages for that."""
    outside = [stage for stage in report.stages if stage.name in OUTSIDE_THE_GRAPH]
    inside = [stage for stage in report.stages if stage.name not in OUTSIDE_THE_GRAPH]
    rows = []
    if outside and report.focus == "all":
        graph_ms = sum(stage.ms_per_token or 0 for stage in inside)
        graph_share = sum(stage.share for stage in inside)
        rows.append(["graph", figure(graph_ms), percent(graph_share, 1), "the model's own stages"])
        for stage in outside:
            rows.append(
                [stage.name, figure(stage.ms_per_token), percent(stage.share, 1), OUTSIDE_THE_GRAPH[stage.name]]
            )
    return Table("Parts of a token", ("<part", "ms/tok", "share", "<is"), rows)


def slowest_passes(report: Report) -> Table:
    """List the slowest passes that generated tokens, and all that was in each."""
    rows = []
    for token in report.slowest:
        held = f"{token.generated_tokens:,} generated"
        if token.prompt_tokens:
            held += f", {token.prompt_tokens:,} of a prompt"
        if token.rejected_tokens:
            held += f", {token.rejected_tokens:,} drafted in vain"
        rows.append(
            [
                ", ".join(map(str, token.requests)),
                str(token.position),
                figure(token.ms),
                figure(token.times_median),
                token.stage or "not traced",
                figure(token.stage_extra_ms) if token.stage else "",
                held,
            ]
        )
    columns = "<requests", "pos", "ms", "× p50", "<grew", "by ms", "<tokens in its pass"
    return Table("Slowest tokens", columns, rows)
