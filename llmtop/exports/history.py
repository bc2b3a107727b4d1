"""The report of `history`: each server's own report, and what changed on it."""

from collections.abc import Sequence
from typing import Any

from llmtop.engine.analysis.report_format import HistorySpan, Report
from llmtop.engine.records.recording import Recording
from llmtop.exports import page, profile
from llmtop.exports.document import Document, Lines, Table

SHOWN_CHANGES = 12


def minute_of(moment: str) -> str:
    return moment[:16].replace("T", " ")


def changes_table(span: HistorySpan, *, full: bool) -> Table:
    shown = span.changes if full else span.changes[-SHOWN_CHANGES:]
    title = "Changes" if len(shown) == len(span.changes) else f"The last {len(shown)} of {len(span.changes):,} changes"
    rows = [[minute_of(change.at), change.what, change.before, change.after] for change in shown]
    return Table(title, ("<at", "<what", "<before", "<after"), rows)


def document(reports: Sequence[tuple[Report, Recording]], form: str, *, full: bool) -> Document:
    parts: Document = []
    for report, recording in reports:
        assert report.history is not None
        span = report.history
        title = f"{report.source.program} at {span.server}"
        parts.append(Lines(title, [f"From {minute_of(span.since)} to {minute_of(span.until)}"]))
        if form == "html":
            parts += page.document(report, recording)
        else:
            parts += (
                profile.bug_report(report, full=full) if form == "markdown" else profile.document(report, full=full)
            )
        parts.append(changes_table(span, full=full or form == "html"))
    return parts


def csv_rows(reports: Sequence[Report]) -> list[dict[str, Any]]:
    """Give the stages of each server that had the probe."""
    return [
        {"server": report.history.server} | row for report in reports if report.history for row in profile.rows(report)
    ]
