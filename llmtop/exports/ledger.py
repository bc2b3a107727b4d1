"""The parts of a server's report that say where its clients' time went."""

from llmtop.engine.analysis.findings.waiting import place_of
from llmtop.engine.analysis.report_format import Report, SlowRequest, Waits
from llmtop.engine.analysis.wording import in_seconds
from llmtop.engine.records.waits import PARTS
from llmtop.exports.charts import stacked_waits
from llmtop.exports.document import Chart, Lines, Table
from llmtop.tui.palette import DARK
from llmtop.tui.text import figure
from llmtop.tui.waits import ledger_bar, legend_entries

BAR_WIDTH = 78
ENTRIES_IN_A_LINE = 5
SHOWN_INCIDENTS = 3


def time_in(report: Report, moment: str) -> str:
    """Give the time of day of a moment in ISO 8601, and its date too if the report covers several days."""
    has_several_days = report.history and report.history.since[:10] != report.history.until[:10]
    return f"{moment[5:10]} {moment[11:19]}" if has_several_days else moment[11:19]


def bar(waits: Waits | None) -> Chart:
    """Draw the ledger as one bar, with its legend."""
    seconds = waits.by_part() if waits else {}
    if not seconds:
        return Chart("", [], {})
    entries = [entry.plain for entry in legend_entries(seconds, DARK)]
    legend = [
        "  ".join(entries[start : start + ENTRIES_IN_A_LINE]) for start in range(0, len(entries), ENTRIES_IN_A_LINE)
    ]
    return stacked_waits("", {"": seconds}, [ledger_bar(seconds, BAR_WIDTH, DARK).plain, *legend])


def incidents(report: Report) -> Lines:
    """Name the incidents that cost most."""
    costliest = sorted(report.incidents, key=lambda incident: -incident.seconds)
    lines = [
        f"From {time_in(report, each.start)} to {time_in(report, each.end)} it was {each.slowdown:.1f} times slower, "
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
            time_in(report, each.arrived),
            *("" if tokens is None else f"{tokens:,}" for tokens in (each.prompt_tokens, each.cached_tokens)),
            figure(each.waits.total_s),
            *(f"{seconds:.2f}" if (seconds := each.waits.by_part().get(part)) else "" for part in parts),
            remark(each),
        ]
        for each in requests
    ]
    return Table("Slowest requests, in seconds", ("<arrived", "prompt", "cached", "total", *parts, "<"), rows)
