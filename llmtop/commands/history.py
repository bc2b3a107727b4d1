"""llmtop history"""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from llmtop.commands.reporting import write_report
from llmtop.engine.common.errors import InputError
from llmtop.exports import PROFILE_EXPORTS
from llmtop.options.groups import group, report_output_options
from llmtop.options.help import Command
from llmtop.options.table import Option, select
from llmtop.options.times import EXAMPLES, read_time
from llmtop.output.destination import Output
from llmtop.output.next_command import suggest
from llmtop.recordings import one_model_of, redacted_if_asked

if TYPE_CHECKING:
    from llmtop.engine.analysis.report_format import Report
    from llmtop.engine.records.recording import Recording

DEFAULT_SPAN_S = 24 * 3600
HISTORY_OPTIONS = {
    "since": Option("--since", str, "TIME", f"Such as {EXAMPLES}. Default: a day before the end."),
    "until": Option("--until", str, "TIME", "Likewise. Default: now."),
    "server": Option("--server", str, "NAME", "An address, a port or a program. Default: all."),
    **select("store", "served_model", "redact"),
}


class Span(NamedTuple):
    """What `history` was asked for, on the command line or from Python."""

    since: str | None = None
    until: str | None = None
    server: str | None = None
    store: Path | None = None
    served_model: str | None = None
    redact: bool = False

    @property
    def path(self) -> Path:
        from llmtop.engine.history.store import default_store

        return self.store.expanduser() if self.store else default_store()

    def bounds(self) -> tuple[float, float]:
        now = datetime.now()
        since_s = None if self.since is None else read_time(self.since, "--since", now)
        until_s = read_time(self.until or "now", "--until", now, since_s=since_s or 0)
        if since_s is None:
            return until_s - DEFAULT_SPAN_S, until_s + 1
        if since_s >= until_s:
            start, end = (f"{datetime.fromtimestamp(max(0, at_s)):%Y-%m-%d %H:%M}" for at_s in (since_s, until_s))
            raise InputError(f"The span would begin at {start} and end at {end}. Give an earlier --since.")
        return since_s, until_s + (self.until is None)

    def reports(self) -> "list[tuple[Report, Recording]]":
        """Give each server's report, with the recording behind it. The one whose clients waited longest is first."""
        from llmtop.engine.analysis.report import build_report
        from llmtop.engine.history.loads import without_folders
        from llmtop.engine.history.span import read_history

        reports = []
        for span, whole in read_history(self.path, *self.bounds(), self.server):
            recording = redacted_if_asked(one_model_of(whole, self.served_model), self.redact)
            report = build_report(recording)
            report.history = without_folders(span) if self.redact else span
            reports.append((report, recording))
        return sorted(reports, key=lambda pair: -(pair[0].waits.total_s if pair[0].waits else 0))


@click.command(cls=Command)
@group("span", Span, HISTORY_OPTIONS)
@report_output_options
def history(span: Span, output: Output) -> int:
    """Say why a server was slow at some time, from what `llmtop monitor` kept.

    Times are local, and a span is made of whole minutes.

    \b
    Examples:
      llmtop history --since 2h
      llmtop history --since "yesterday 15:00" --until 15:30 --server 11434 -o slow.html
    """
    from llmtop.engine.analysis.report_format import History
    from llmtop.exports.history import csv_rows, document

    output.refuse_to_overwrite(span.path)
    reports = span.reports()
    if output.format in PROFILE_EXPORTS:
        if len(reports) > 1:
            names = ", ".join(report.history.server for report, _ in reports if report.history)
            raise InputError(f"A {output.format} shows one server. Choose it with --server: {names}.")
        write_report(*reports[0], output)
        return 0
    servers = [report for report, _ in reports]
    output.emit(History(servers), lambda: document(reports, output.format, full=output.full), lambda: csv_rows(servers))
    given = [
        word
        for flag in ("since", "until", "server", "store")
        if (value := getattr(span, flag))
        for word in (f"--{flag}", value)
    ]
    if not span.redact:
        suggest(output, "make a page to share", "history", *given, "-o", "history.html")
    return 0
