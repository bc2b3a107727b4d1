"""The sentences that lead a server's report and dashboard: where the time went, and why."""

from llmtop.engine.adapters import BY_ENGINE
from llmtop.engine.analysis.devices import nearness_to_a_gpus_limit
from llmtop.engine.analysis.findings.case import Case
from llmtop.engine.analysis.findings.model import DEEP_ATTENTION_SHARE
from llmtop.engine.analysis.polled import note_on_little_reuse
from llmtop.engine.analysis.report_format import Report, Waits
from llmtop.engine.analysis.roofline import where_the_rest_goes
from llmtop.engine.analysis.wording import in_seconds
from llmtop.engine.common.settings import UNKNOWN_ROLE

STATES = {
    "loading": "The server is loading its model.",
    "sleeping": "The server is asleep, and llmtop leaves it so.",
    "gone": "The server is gone. llmtop waits for it to come back.",
    "unanswering": "The server is too busy to answer.",
}
UNKNOWN_GRAPHS = (
    "This program's weights have no names, so llmtop times its passes as wholes, and knows no tokens, stages or waits."
)
WORDS_OF_PART = {
    "load": "for the model to load",
    "queue": "in the queue",
    "reread": "for prompts that the server had already read",
    "prefill": "for the server to read prompts",
    "stalled": "for other requests' prompts",
    "decode": "for the server to generate tokens",
    "unseen": "for something that llmtop could not see",
}
SYSTEMS_WITHOUT_THE_PROBE = ("Windows", "macOS", "Darwin")
LOW_EFFICIENCY = 0.3  # Below it, a server may have a fault that llmtop cannot see.
DOUBTFUL_SHARE = 0.15  # of the wait, from which a part rules out saying that nothing is wrong


def largest_part(waits: Waits) -> tuple[str, float]:
    return max(waits.by_part().items(), key=lambda item: item[1])


def where_the_time_went(waits: Waits) -> str:
    part, seconds = largest_part(waits)
    share = seconds / waits.total_s
    return f"Clients waited {in_seconds(waits.total_s)} in all, and {share:.0%} of that was {WORDS_OF_PART[part]}."


def nearness_to_the_limit(report: Report) -> str:
    """Say how fast the server decodes, and how near its limit that is."""
    speed = report.decode.tok_s or report.mixed.generated_tok_s
    roof = report.roofline
    if not speed:
        return ""
    if not roof.efficiency:
        return f"It decodes {speed:,.1f} tok/s. {nearness_to_a_gpus_limit(report.devices)}".rstrip()
    words = f"It decodes {speed:,.1f} tok/s, {roof.efficiency:.0%} of this machine's limit for this model and depth."
    attention = sum(row.share for row in report.stages if row.name == "attn_core")
    if attention >= DEEP_ATTENTION_SHARE:
        words += f" Attention over the context takes {attention:.0%} of a token."
    return f"{words} {where_the_rest_goes(roof)}".rstrip()


def unseen_of_the_machine(case: Case) -> list[str]:
    """List what the findings about the machine lacked. They rest on counters that only Linux has all of."""
    report, symptoms, _ = case
    if not symptoms.busy_readings:
        return []
    if report.memory.rss_mb is None:
        return ["the machine that it runs on"]
    unseen = []
    if symptoms.wait_share is None:
        unseen.append("whether its threads waited for a core")
    if report.memory.major_faults is None:
        unseen.append("whether it read its weights from disk")
    return unseen


def unseen_things(case: Case) -> list[str]:
    """List what could hide a large cause."""
    report, symptoms, ledger = case
    unseen = []
    if not ledger.waits.total_s:
        return ["how long its clients waited"]
    if (share := ledger.share(ledger.of("unseen"))) >= DOUBTFUL_SHARE:
        is_said = largest_part(ledger.waits)[0] == "unseen"  # by the verdict's first sentence
        unseen.append("what the server did in that time" if is_said else f"where {share:.0%} of the wait went")
    unjudged_s = ledger.sums.unjudged_prefill_s if ledger.requests else ledger.of("prefill")
    if ledger.share(unjudged_s) >= DOUBTFUL_SHARE:
        unseen.append("whether those prompts had been read before")
    if ledger.waits.queue_s is None and symptoms.was_full:
        unseen.append("the queue")
    if report.serving.failed is None:
        unseen.append("whether requests failed")
    return unseen + unseen_of_the_machine(case)


def how_to_see_more(report: Report) -> str:
    """Name the command that sees what polls cannot."""
    adapter = BY_ENGINE.get(report.engine)
    if report.source.kind == "probe" or not adapter or not adapter.probe_command:
        return ""
    if report.machine.system.startswith(SYSTEMS_WITHOUT_THE_PROBE):
        return f"To see that, start it on Linux with: {adapter.probe_advice}"
    return f"To see that, start it with: {adapter.probe_advice}"


def conclusion(case: Case) -> list[str]:
    """Nothing is wrong only if nearly all time is booked, to new prompts and to decoding near the machine's limit."""
    report, _, ledger = case
    causes = [finding for finding in report.findings if finding.name != "memory_growth"]
    if causes:
        return [causes[0].summary]
    speed = nearness_to_the_limit(report)
    if report.incidents:
        worst = max(report.incidents, key=lambda incident: incident.seconds)
        return [f"For a while it was {worst.slowdown:.1f} times slower than usual, and llmtop found no cause."]
    if ledger.counted and not ledger.requests and (little_reuse := note_on_little_reuse(ledger.counted)):
        return [speed, little_reuse]
    if unseen := unseen_things(case):
        return [speed, f"llmtop cannot see {', or '.join(unseen)}.", how_to_see_more(report)]
    idle_share = ledger.share(ledger.of("load", "queue", "reread", "stalled", "unseen"))
    efficiency = report.roofline.efficiency
    only_read_prompts = ledger.share(ledger.of("decode")) < DOUBTFUL_SHARE
    if idle_share < DOUBTFUL_SHARE and ((efficiency or 0) >= LOW_EFFICIENCY or only_read_prompts):
        return ["Nothing is wrong.", speed]
    return ["No single cause stands out.", speed]


def has_only_unknown_graphs(report: Report) -> bool:
    """Tell whether the program ran no model that llmtop can read, as is so with whisper.cpp."""
    return bool(report.models) and all(row.role == UNKNOWN_ROLE for row in report.models)


def verdict_on(case: Case) -> str:
    report, symptoms, ledger = case
    has_worked = symptoms.busy_readings or report.passes.total or report.serving.requests
    if not has_worked and not report.findings:
        return STATES.get(symptoms.state or "", "The server has been idle, so there is nothing to judge yet.")
    if has_only_unknown_graphs(report):
        return " ".join([UNKNOWN_GRAPHS, *(finding.summary for finding in report.findings[:1])])
    opening = where_the_time_went(ledger.waits) if ledger.waits.total_s else ""
    return " ".join(filter(None, [opening, *conclusion(case)]))
