"""`llmtop.history` reads what a monitor kept from Python."""

from pathlib import Path

from llmtop.api.outcomes import Report
from llmtop.commands.history import Span
from llmtop.requests import FilePath


def history(
    since: str | None = None,
    until: str | None = None,
    *,
    server: str | None = None,
    store: FilePath | None = None,
    served_model: str | None = None,
    redact: bool = False,
) -> list[Report]:
    """Report on a span of time, as `llmtop history` does.

    Args:
        since: A local time such as "2h", "15:30" or "yesterday". The default is a day before the end.
        until: Likewise. The default is now.
        server: An address, a port or a program's name. The default is all servers.
        store: The monitor's file. The default is the one in the user's data folder.
        served_model: Which of a server's models to report on.
        redact: Leave out folders and host names.

    Returns:
        A `Report` for each server. The one whose clients waited longest is first.

    Raises:
        InputError: There is no store, a time cannot be read, or the span has no data.
    """
    span = Span(since, until, server, None if store is None else Path(store), served_model, redact)
    return [Report.of(report, recording) for report, recording in span.reports()]
