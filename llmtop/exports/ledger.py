"""The parts of a server's report that say where its clients' time went."""

from llmtop.engine.analysis.findings.waiting import place_of
from llmtop.engine.analysis.report_format import Report, SlowRequest, Waits
from llmtop.engine.analysis.wording import in_seconds
from llmtop.engine.records.waits import PARTS
from llmtop.exports.document import Code, Lines, Table
from llmtop.tui.palette import DARK
from llmtop.tui.text import figure
from llmtop.tui.waits import ledger_bar, legend_entries

BAR_WIDTH = 78
ENTRIES_IN_A_LINE = 5
SHOWN_INCIDENTS = 3


def time_of_day(moment: str) -> str:
    """Give the hours, minutes and seconds of a time in ISO 8601."""
    return moment[11:19]


def bar(waits: Waits | None) -> Code:
    """Draw the ledger as one bar, with its legend."""
    seconds = waits.by_part() if waits else {}
    if not seconds:
        return Code("", [])
    entries = [entry.plain for entry in legend_entries(seconds, DARK)]
    legend = [
        "  ".join(entries[start : start + ENTRIES_IN_A_LINE]) for start in range(0, len(entries), ENTRIES_IN_A_LINE)
    ]
    return Code("", [ledger_bar(seconds, BAR_WIDTH, DARK).plain, *legend])


def incidents(report: Report) -> Lines:
    """Name the incidents that cost most."""
    costliest = sorted(report.incidents, key=lambda incident: -incident.seconds)
    lines = [
        f"From {time_of_day(each.start)} to {time_of_day(each.end)} it was {each.slowdown:.1f} times slower, "
        f"which cost {in_seconds(each.seconds)}: {each.finding or 'no cause was seen'}."
        for each in costliest[:SHOWN_INCIDENTS]
    ]
    if more := len(costliest[SHOWN_INCIDENTS:]):
        lines.append(f"The JSON lists {more} more.")
    return Lines("", lines)


def remark(request: SlowRequest) -> str:
    if request.failed:
        return "failed"
    return f"{request.miss.cause or 'a miss'} at {place_of(request.miss)}" if request.miss else ""


def slowest_requests(report: Report) -> Table:
    """List the requests that took longest, with each part that any of them had."""
    requests = report.slowest_requests
    parts = [part for part in PARTS if any(each.waits.by_part().get(part, 0) >= 0.005 for each in requests)]
    rows = [
        [
            time_of_day(each.arrived),
            *("" if tokens is None else f"{tokens:,}" for tokens in (each.prompt_tokens, each.cached_tokens)),
            figure(each.waits.total_s),
            *(f"{seconds:.2f}" if (seconds := each.waits.by_part().get(part)) else "" for part in parts),
            remark(each),
        ]
        for each in requests
    ]
    return Table("Slowest requests, in seconds", ("<arrived", "prompt", "cached", "total", *parts, "<"), rows)
