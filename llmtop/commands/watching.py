"""What `run` and `attach` share: their options, and a watch that ends in the dashboard's summary or in a report."""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from llmtop.commands.dashboard import open_dashboard, refuse_dashboard_options, suggest_report, wants_dashboard
from llmtop.commands.reporting import (
    exit_code_of,
    print_report,
    refuse_empty_picture,
    suggest_a_proof,
    suggest_after_report,
    tell_verdicts,
)
from llmtop.engine.adapters.public_flags import public_flags_of
from llmtop.engine.servers import interrupts
from llmtop.engine.session import Session
from llmtop.engine.stream.messages import Difference
from llmtop.options.groups import Gates, Looks, gate_options, group, looks_options, report_output_options
from llmtop.options.table import Option, select
from llmtop.options.values import Number, Whole
from llmtop.output.destination import Output
from llmtop.output.terminal import warn
from llmtop.recordings import one_model_of, read, redacted_if_asked
from llmtop.tui.text import printable

if TYPE_CHECKING:
    from llmtop.engine.records.recording import Recording
    from llmtop.tui.sources.server import ServerSource

FORMATS_WITH_NOTES = ("text", "json", "markdown", "html")
WATCH_OPTIONS = {
    **select("record", "redact", "served_model", "focus"),
    "duration": Option("--duration", Number(0, 1_000_000_000), "SECONDS", "Stop after this long."),
    "no_dashboard": Option("--no-dashboard", None, "", "Print the report at the end, even on a terminal."),
    "show_prompts": Option(
        "--show-prompts", None, "", "Show the words at which a prompt missed the cache, on screen only."
    ),
    "trace_every": Option(
        "--trace-every",
        Whole(0, 1_000_000),
        "N",
        "Step through one pass in N on a GPU, which slows it. Vulkan needs none. Default: 0, for none.",
    ),
}


class Watch(NamedTuple):
    """What `run` or `attach` was asked for, on the command line or from Python."""

    record: Path | None = None
    redact: bool = False
    served_model: str | None = None
    focus: str = "all"
    duration: float | None = None
    no_dashboard: bool = False
    trace_every: int = 0
    show_prompts: bool = False
    gates: Gates = Gates({})
    looks: Looks = Looks()
    output: Output = Output()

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

    def recording_of(self, session: Session) -> "Recording":
        """Give as much of what was seen as was asked for."""
        return redacted_if_asked(one_model_of(session.recording(), self.served_model), self.redact)


def watch_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options of a watch to a command, which gets them as `options: Watch`."""

    @group("options", Watch, WATCH_OPTIONS)
    @gate_options
    @looks_options
    @report_output_options
    @functools.wraps(command)
    def with_watch(options: Watch, gates: Gates, looks: Looks, output: Output, **others: Any) -> Any:
        return command(**others, options=options._replace(gates=gates, looks=looks, output=output))

    return with_watch


def print_last_lines(session: Session) -> None:
    """Show what a program that failed wrote last, on standard error."""
    if session.program and session.program.failure():
        for line in session.program.last_lines():
            print(printable(line), file=sys.stderr)


def print_notices(session: Session, output: Output) -> None:
    """Put the session's notices on standard error. A full disk or a closed pipe there must not end the watch.

    What `attach` cannot see is left to its report, if that has notes.
    """
    in_the_report: tuple[str, ...] = ()
    if session.header and not session.program and output.format in FORMATS_WITH_NOTES:
        in_the_report = session.header.engine.notes
    while session.notices:
        notice = session.notices.pop(0)
        if notice not in in_the_report:
            with suppress(OSError):
                warn(notice)


def print_difference(message: object) -> None:
    """Show where a prompt differs from an earlier one. This goes to no log."""
    if isinstance(message, Difference):
        from llmtop.tui.waits import difference_lines

        with suppress(OSError):
            for line in difference_lines(message):
                print(printable(line), file=sys.stderr)


def follow(session: Session, output: Output) -> None:
    """Take in records until the program exits, the duration is over, or a signal asks for the end."""
    has_greeted = session.program is not None

    def after_poll() -> bool:
        nonlocal has_greeted
        if session.header and not has_greeted:
            has_greeted = True
            refuse_empty_picture(session.header, output)
            if session.deadline is None:
                session.notices.append(f"Watching {session.header.source.program}. Press Ctrl-C for the report.")
        if session.awaited_url:
            session.notices.append(f"Waiting for the first request at {session.awaited_url}.")
            session.awaited_url = None
        print_notices(session, output)
        return bool(interrupts.held_back)

    session.echo = sys.stderr.buffer
    session.on_message = print_difference
    session.follow(after_poll)


def show(session: Session, options: Watch) -> "ServerSource":
    """Show the dashboard until it is closed."""
    from llmtop.tui.sources.server import ServerSource

    source = ServerSource(session, options.served_model)
    if not interrupts.held_back:
        with suppress(KeyboardInterrupt), interrupts.allowed():
            open_dashboard(source, options.looks, options.focus, options.served_model, after_hangup=session.finish)
    return source


def watch(session: Session, options: Watch) -> int:
    """Watch to the end, and return the exit code. If llmtop itself fails, the program is left running.

    A failure of the program or the worker is raised only after the summary or the report.
    """
    source = None
    interrupts.hold()
    try:
        session.start_listening()
        if options.has_dashboard:
            source = show(session, options)
        else:
            follow(session, options.output)
        session.finish()
    except Exception:
        if options.has_dashboard and not sys.stdin.isatty():  # The dashboard failed because its terminal was closed.
            session.finish()
        elif session.program and not session.program.has_ended:
            warn(f"{session.program.name} goes on running as process {session.program.pid}.")
        raise
    finally:
        interrupts.release()
    code = conclude_dashboard(source, options) if source else conclude_report(session, options)
    if session.failure:
        raise session.failure
    return code


def report_words(session: Session, options: Watch) -> list[str]:
    """Give the command that watches the same server for a report. One that might repeat a secret gives no words."""
    from llmtop.engine.servers.commands import public_words

    flags = ["--redact"] if options.redact else []
    if session.program:
        command = list(session.program.command)
        public = frozenset[str]().union(*(public_flags_of(Path(word).name) for word in command))
        is_public = public_words(command, public) == command
        return ["run", "--no-dashboard", *flags, "--", *command] if is_public else []
    header = session.header
    if header is None or not (target := header.source.pid or header.source.url):
        return []
    return ["attach", str(target), "--no-dashboard", *flags]


def conclude_dashboard(source: "ServerSource", options: Watch) -> int:
    """Print the dashboard's summary, and then the program's last lines, the gates' verdicts or the next command."""
    from llmtop.engine.analysis.gates import apply_gates
    from llmtop.engine.analysis.report import build_report

    session = source.session
    for line in source.summary():
        print(printable(line))
    if session.program and session.program.failure():
        print_last_lines(session)
    elif options.gates.limits:
        report = build_report(options.recording_of(session))
        apply_gates(report, options.gates.limits)
        tell_verdicts(report)
        return exit_code_of(report)
    elif not session.error:
        suggest_report(source, report_words(session, options))
    return 0


def conclude_report(session: Session, options: Watch) -> int:
    """Print the report, unless the watch failed before anything was measured."""
    print_notices(session, options.output)
    if session.failure and not session.has_steps:
        return 0
    recording = options.recording_of(session)
    report = print_report(recording, options.output, options.gates, focus=options.focus)
    if not (options.gates.limits or options.redact or session.failure):
        again = report_words(session, options)
        recording_words = [again[0], "--record", "before.json", *again[1:]] if again else []
        if not suggest_a_proof(report, options.output, options.record, recording_words):
            suggest_after_report(recording, options.output, saved=options.record, served_model=options.served_model)
    return exit_code_of(report)
