"""The parts of a report on a server that was polled. What was not measured gets no line."""

from llmtop.engine.adapters import uses_ggml
from llmtop.engine.analysis.report_format import Report
from llmtop.engine.analysis.wording import counted
from llmtop.exports.document import Facts
from llmtop.exports.server import drafts_line, percentiles
from llmtop.tui.text import figure, percent


def limit_line(report: Report) -> str:
    """Set the decode speed against this machine's limit, or say why that cannot be done."""
    roof = report.roofline
    if not roof.efficiency:
        return roof.note or ""
    reached = f"decode reaches {percent(roof.efficiency)} of it"
    bandwidth = f"{figure(roof.gb_s)} of {figure(roof.peak_gb_s, 'GB/s')}"
    return f"{figure(roof.ceiling_tok_s, 'tok/s')}; {reached} ({bandwidth}). {roof.note or ''}".strip()


def speed(report: Report) -> Facts:
    """Give the rates, and the tokens over which each was measured."""
    served = report.serving
    pairs = []
    for name, phase in (("decode", report.decode), ("prefill", report.prefill)):
        if phase.tok_s:
            depth = f", at depths up to {phase.last_position:,}" if phase.last_position else ""
            pairs.append((name, f"{figure(phase.tok_s, 'tok/s')} over {counted(phase.tokens, 'token')}{depth}"))
    pairs.append(("limit*" if report.roofline.efficiency else "limit", limit_line(report)))
    for name, latency in (("first token (TTFT)", served.ttft_ms), ("per token (TPOT)", served.tpot_ms)):
        mean = f"mean {figure(latency.mean, 'ms')}" if latency.mean else ""
        pairs.append((name, percentiles(latency) or mean))
    return Facts("Speed", [pair for pair in pairs if pair[1]])


def tokens_line(report: Report) -> str:
    """Give the totals of tokens, and say who counted them."""
    served = report.serving
    totals = []
    if served.prompt_tokens:
        # Where llama-server has no counter of cached tokens, its prompt counter leaves them out.
        lacks_cached = served.cached_tokens is None and uses_ggml(report.engine)
        totals.append(f"{served.prompt_tokens:,} prompt{' (without cached ones)' if lacks_cached else ''}")
    if served.generated_tokens:
        totals.append(f"{served.generated_tokens:,} generated")
    if not totals:
        return ""
    if served.is_counted:
        return f"{', '.join(totals)}, by the server's counters"
    return f"at least {', '.join(totals)}, as far as polls saw"


def traffic(report: Report) -> Facts:
    """Sum up what the server was asked to do."""
    served = report.serving
    pairs = []
    if served.requests:
        pairs.append(("requests", f"{served.requests:,} seen"))
    pairs.append(("tokens", tokens_line(report)))
    if served.prompt_tokens and served.cached_tokens is not None:
        share = percent(served.cached_tokens / served.prompt_tokens)
        pairs.append(("cache reuse", f"{served.cached_tokens:,} of the prompt tokens ({share})"))
    if served.most_cache_use is not None:
        pairs.append(("KV cache", f"up to {percent(served.most_cache_use)} full"))
    pairs.append(("drafts", drafts_line(served)))
    return Facts("Requests", [pair for pair in pairs if pair[1]])
