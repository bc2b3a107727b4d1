"""The sentence that leads a server's report and dashboard."""

from llmtop.engine.analysis.findings.model import DEEP_ATTENTION_SHARE
from llmtop.engine.analysis.report_format import Report, Symptoms

STATES = {
    "loading": "The server is loading its model.",
    "sleeping": "The server is asleep, and llmtop leaves it so.",
    "gone": "The server is gone. llmtop waits for it to come back.",
    "unanswering": "The server is too busy to answer.",
}
LOW_EFFICIENCY = 0.2  # Below it, a server may have a fault that llmtop cannot see.


def nearness_to_the_limit(report: Report) -> str:
    """Say how fast the server decodes, and how near its limit that is. The text begins with a space, or is empty."""
    speed = report.decode.tok_s or report.mixed.generated_tok_s
    roof = report.roofline
    if not speed:
        return ""
    if not roof.efficiency:
        return f" It decodes {speed:,.1f} tok/s."
    words = f" It decodes {speed:,.1f} tok/s, {roof.efficiency:.0%} of this machine's limit for this model and depth."
    attention = sum(row.share for row in report.stages if row.name == "attn_core")
    if attention >= DEEP_ATTENTION_SHARE:
        words += f" Attention over the context takes {attention:.0%} of a token."
    return words


def verdict_on(report: Report, symptoms: Symptoms) -> str:
    """Name the largest cause, or say that there is none and how near its limit the server runs."""
    if report.findings:
        return report.findings[0].summary
    has_worked = symptoms.busy_readings or report.passes.total or report.serving.requests
    if not has_worked:
        return STATES.get(symptoms.state or "", "The server has been idle, so there is nothing to judge yet.")
    efficiency = report.roofline.efficiency
    is_judged = efficiency >= LOW_EFFICIENCY if efficiency else bool(report.passes.attributed)
    opening = "Nothing is wrong." if is_judged else "Nothing that llmtop can see is wrong."
    return opening + nearness_to_the_limit(report)
