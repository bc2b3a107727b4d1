"""What `run` and `attach` share: their options, and a watch that ends in the dashboard's summary or in a report."""

import functools
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from llmtop.commands.dashboard import open_dashboard, refuse_dashboard_options, suggest_report, wants_dashboard
from llmtop.engine.common.public_flags import LLAMA_BENCH, OLLAMA
from llmtop.engine.servers import interrupts
from llmtop.operations.recordings import read, redacted_if_asked
from llmtop.operations.reporting import (
    GATE_FAILED,
    print_report,
    refuse_empty_picture,
    suggest_after_report,
    tell_verdicts,
)
from llmtop.operations.watching import MOST_TRACE_EVERY, POLL_SECONDS, finish, print_last_lines, recording_from
from llmtop.options.groups import Gates, Looks, gate_options, looks_options, report_output_options
from llmtop.options.table import Decorator, focus_option, record_option, redact_option
from llmtop.options.values import Number, Whole
from llmtop.output.destination import Output
from llmtop.output.terminal import warn
from llmtop.tui.text import printable

if TYPE_CHECKING:
    from llmtop.engine.records.header import Header
    from llmtop.tui.sources.server import ServerSource

FORMATS_WITH_NOTES = ("text", "json", "markdown")
WATCH_OPTIONS: tuple[Decorator, ...] = (
    record_option,
    redact_option,
    click.option("--duration", type=Number(0, 1e9), metavar="SECONDS", help="Stop after this long."),
    click.option("--no-dashboard", is_flag=True, help="Print the report at the end, even on a terminal."),
    click.option(
        "--trace-every",
        type=Whole(0, MOST_TRACE_EVERY),
        default=0,
        metavar="N",
        help="Time the stages on a GPU in one pass of N, which slows that pass. The default is 0, for none.",
    ),
    focus_option,
    gate_options,
    looks_options,
    report_output_options,
)


class Watch(NamedTuple):
    """The options of `run` and `attach`."""

    record: Path | None
    duration: float | None
    no_dashboard: bool
    focus: str | None
    gates: Gates
    looks: Looks
    output: Output
    trace_every: int = 0
    redact: bool | None = None

    @property
    def has_dashboard(self) -> bool:
        return wants_dashboard(self.output) and not self.no_dashboard

    @property
    def needs_report(self) -> bool:
        """Whether a report is built at the end, to print it or to apply the gates."""
        return not self.has_dashboard or bool(self.gates.limits)

    def check(self) -> None:
        """Refuse what cannot work, before anything is started."""
        self.output.refuse_to_overwrite(self.record)
        if not self.has_dashboard:
            refuse_dashboard_options(self.looks)
        elif self.looks.baseline:
            read(self.looks.baseline, lambda _: None)


def watch_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options of a watch to a command, which gets them as `options: Watch`."""

    @functools.wraps(command)
    def with_watch(**values: Any) -> Any:
        own = {name: value for name, value in values.items() if name in Watch._fields}
        others = {name: value for name, value in values.items() if name not in Watch._fields}
        return command(**others, options=Watch(**own))

    decorated: Callable[..., Any] = with_watch
    for option in reversed(WATCH_OPTIONS):  # decorators apply from the bottom up
        decorated = option(decorated)
    return decorated


def print_notices(source: "ServerSource", output: Output) -> None:
    """Put the source's notices on standard error. A full disk or a closed pipe there must not end the watch.

    What `attach` cannot see is left to its report, if that has notes.
    """
    in_the_report: tuple[str, ...] = ()
    if source.latest and not source.program and output.format in FORMATS_WITH_NOTES:
        in_the_report = source.latest.header.engine.notes
    while source.notices:
        notice = source.notices.pop(0)
        if notice not in in_the_report:
            with suppress(OSError):
                warn(notice)


def greet(source: "ServerSource", header: "Header", output: Output) -> None:
    """Say that `attach` has found its server, unless the report could only be empty."""
    refuse_empty_picture(header, output)
    if source.deadline is None:
        source.notices.append(f"Watching {header.source.program}. Press Ctrl-C for the report.")


def follow(source: "ServerSource", output: Output) -> None:
    """Take in records until the program exits, the duration is over, or a signal asks for the end."""
    awaited = None
    has_greeted = source.program is not None
    while not source.is_over and not source.has_ended and not interrupts.held_back:
        source.poll()
        if source.latest and not has_greeted:
            has_greeted = True
            greet(source, source.latest.header, output)
        if source.status and source.status.what != awaited and " at http" in source.status.what:
            awaited = source.status.what
            source.notices.append(f"{awaited}.")
        print_notices(source, output)
        time.sleep(POLL_SECONDS)


def gate_after_dashboard(source: "ServerSource", gates: Gates) -> int:
    """Apply the gates to what the dashboard showed, print their verdicts, and return the exit code."""
    from llmtop.engine.analysis.gates import apply_gates
    from llmtop.engine.analysis.report import build_report

    report = build_report(recording_from(source))
    apply_gates(report, gates.limits)
    tell_verdicts(report)
    return 0 if report.passed else GATE_FAILED


def watch(source: "ServerSource", options: Watch) -> int:
    """Watch to the end, and return the exit code. If llmtop itself fails, the program is left running."""
    interrupts.hold()
    try:
        source.start_listening()
        if options.has_dashboard:
            if not interrupts.held_back:
                with suppress(KeyboardInterrupt), interrupts.allowed():
                    open_dashboard(source, options.looks, options.focus, after_hangup=lambda: finish(source))
        else:
            source.echo = sys.stderr.buffer
            follow(source, options.output)
        finish(source)
    except Exception:
        if options.has_dashboard and not sys.stdin.isatty():  # The dashboard failed because its terminal was closed.
            finish(source)
        elif source.program and not source.program.has_ended:
            warn(f"{source.program.name} goes on running as process {source.program.pid}.")
        raise
    finally:
        interrupts.release()
    return conclude(source, options)


def report_words(source: "ServerSource", options: Watch) -> list[str]:
    """Give the command that watches the same server for a report. One that might repeat a secret gives no words."""
    from llmtop.engine.servers.commands import public_words

    flags = ["--redact"] if options.redact else []
    if source.program:
        command = list(source.program.command)
        public = LLAMA_BENCH if any("llama-bench" in word for word in command) else OLLAMA
        is_public = public_words(command, public) == command
        return ["run", "--no-dashboard", *flags, "--", *command] if is_public else []
    header = source.history.header
    if header is None or not (target := header.source.pid or header.source.url):
        return []
    return ["attach", str(target), "--no-dashboard", *flags]


def conclude_dashboard(source: "ServerSource", options: Watch, failure: Exception | None) -> int:
    """Print the dashboard's summary, and then the program's last lines, the gates or the next command."""
    for line in source.summary():
        print(printable(line))
    if failure and source.program:
        print_last_lines(source.program)
    elif options.gates.limits:
        return gate_after_dashboard(source, options.gates)
    elif not source.error:
        suggest_report(source, report_words(source, options))
    return 0


def conclude_report(source: "ServerSource", options: Watch, failure: Exception | None) -> int:
    """Print the report, unless the watch failed before anything was measured."""
    print_notices(source, options.output)
    has_failed = bool(failure or source.error)
    if has_failed and not source.history.entries:
        return 0
    recording = redacted_if_asked(recording_from(source), options.redact)
    code = print_report(recording, options.output, options.gates, focus=options.focus)
    if not (options.gates.limits or options.redact or has_failed):
        suggest_after_report(recording, options.output, saved=options.record)
    return code


def conclude(source: "ServerSource", options: Watch) -> int:
    """Print the summary or the report, and return the exit code. A failure is raised only after that."""
    failure = source.program.failure() if source.program else None
    if options.has_dashboard:
        code = conclude_dashboard(source, options, failure)
    else:
        code = conclude_report(source, options, failure)
    if error := failure or source.error:
        raise error
    return code
