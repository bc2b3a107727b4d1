"""`llmtop.run` and `llmtop.attach`. Neither touches a signal handler, so both work in any thread."""

import time
import warnings
from collections.abc import Mapping
from pathlib import Path

from llmtop.api.arguments import Command, check_assertions, check_number, words_of
from llmtop.api.report import Report
from llmtop.engine.analysis.focus import parse_focus
from llmtop.engine.analysis.gates import apply_gates
from llmtop.engine.analysis.report import build_report
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import silent
from llmtop.engine.servers.keys import api_key_from
from llmtop.engine.watch.attach import AttachSpec, start_attached
from llmtop.engine.watch.launch import start_watched
from llmtop.operations.recordings import redacted_if_asked
from llmtop.operations.watching import MOST_TRACE_EVERY, POLL_SECONDS, finish, print_last_lines, recording_from
from llmtop.requests import FilePath
from llmtop.tui.sources.server import ServerSource

__all__ = ["attach", "run"]


def run(
    command: Command,
    *,
    duration: float | None = None,
    record: FilePath | None = None,
    redact: bool = False,
    trace_every: int = 0,
    focus: str = "all",
    assertions: Mapping[str, float] | None = None,
) -> Report:
    """Start a program with the probe inside, and report on it when it exits or the duration is over.

    The program gets no input, and its output is shown only if it fails. It is stopped before this returns or raises.

    Args:
        command: The program's words, such as `["llama-bench", "-m", "model.gguf"]`.
        duration: The seconds after which the program is stopped. A server never exits by itself, so it needs one.
        record: A file to write the recording to.
        redact: Whether to leave folders out of the recording and the report. A server's text is never in either.
        trace_every: Time the stages on a GPU in one pass of so many, which slows that pass. 0 is for none.
        focus: The stages to report: "all", "attn", "mlp", "matmul" or "embedding".
        assertions: The limits of gates by name, such as `{"throughput": 20}`. `Report.passed` gives the outcome.

    Raises:
        InputError: The program cannot be started, or an argument cannot be used.
        EngineError: The program failed. Its last lines are printed on standard error.
    """
    words = words_of(command)
    focus = parse_focus(focus)
    check_watch_arguments(duration, trace_every, assertions)
    program, worker = start_watched(
        words, path_of(record), silent, has_input=False, step_every=trace_every, redact=redact, holds_signals=False
    )
    source = ServerSource(worker, program, duration, for_report=True)
    watch_to_the_end(source)
    return conclude(source, redact, focus, assertions)


def attach(
    target: int | str | None = None,
    *,
    duration: float,
    api_key: str | None = None,
    measure_peaks: bool = False,
    record: FilePath | None = None,
    redact: bool = False,
    trace_every: int = 0,
    focus: str = "all",
    assertions: Mapping[str, float] | None = None,
) -> Report:
    """Watch a running server for a while, and report on it. The server is only read, and runs on afterwards.

    Args:
        target: The server's pid or URL. The default is the one server on this machine.
        duration: The seconds to watch for.
        api_key: The server's key. The default is the variable LLMTOP_API_KEY.
        measure_peaks: Whether to measure this machine's roofs first, which needs an idle server.
        record: A file to write the recording to.
        redact: Whether to leave folders out of the recording and the report. A server's text is never in either.
        trace_every: For a server that has the probe, time the stages on a GPU in one pass of so many.
        focus: The stages to report: "all", "attn", "mlp", "matmul" or "embedding".
        assertions: The limits of gates by name, such as `{"throughput": 20}`. `Report.passed` gives the outcome.

    Raises:
        InputError: No server was found, or an argument cannot be used.
    """
    if duration is None:
        raise InputError("attach needs to know when to end. Give a duration in seconds.")
    focus = parse_focus(focus)
    check_watch_arguments(duration, trace_every, assertions)
    spec = AttachSpec(
        target=None if target is None else str(target),
        key=api_key_from(api_key),
        record=path_of(record),
        measure_peaks=measure_peaks,
        step_every=trace_every,
        redact=redact,
    )
    with start_attached(spec) as worker:
        worker.answer()
        source = ServerSource(worker, None, duration, for_report=True)
        watch_to_the_end(source)
    return conclude(source, redact, focus, assertions)


def path_of(record: FilePath | None) -> Path | None:
    return Path(record).expanduser() if record else None


def check_watch_arguments(duration: float | None, trace_every: int, assertions: Mapping[str, float] | None) -> None:
    check_number("duration", duration)
    check_number("trace_every", trace_every, 0, MOST_TRACE_EVERY, whole=True)
    check_assertions(assertions)


def watch_to_the_end(source: ServerSource) -> None:
    """Take in records until the watch is over. Even after a KeyboardInterrupt, the recording gets its last ones."""
    try:
        source.start_listening()
        while not source.is_over and not source.has_ended:
            source.poll()
            time.sleep(POLL_SECONDS)
    finally:
        finish(source)


def conclude(source: ServerSource, redact: bool, focus: str, assertions: Mapping[str, float] | None) -> Report:
    """Raise what went wrong, or else give the report. Notices that it does not hold become warnings."""
    if source.program and (failure := source.program.failure()):
        print_last_lines(source.program)
        raise failure
    if source.error:
        raise source.error
    recording = recording_from(source)
    for notice in dict.fromkeys(source.notices):
        if notice not in recording.header.engine.notes:
            warnings.warn(notice, stacklevel=3)
    recording = redacted_if_asked(recording, redact)
    report = build_report(recording, focus)
    apply_gates(report, assertions or {})
    return Report.of(report, recording)
