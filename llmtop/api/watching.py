"""`llmtop.run` and `llmtop.attach`. Neither touches a signal handler, so both work in any thread."""

import warnings
from collections.abc import Mapping
from typing import Any

from llmtop.api.outcomes import Report
from llmtop.commands.attach import find_server
from llmtop.commands.run import start_program
from llmtop.commands.watching import WATCH_OPTIONS, Watch, print_last_lines
from llmtop.engine.analysis.gates import apply_gates
from llmtop.engine.analysis.report import build_report
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import silent
from llmtop.engine.session import Session
from llmtop.options.keywords import Command, checked, checked_gates, words_of
from llmtop.requests import FilePath

__all__ = ["attach", "run"]


def run(
    command: Command,
    *,
    duration: float | None = None,
    record: FilePath | None = None,
    redact: bool = False,
    trace_every: int = 0,
    focus: str = "all",
    served_model: str | int | None = None,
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
        served_model: The name or id of the one model to report on, of a server that has several.
        assertions: The limits of gates by name, such as `{"throughput": 20}`. `Report.passed` gives the outcome.

    Raises:
        InputError: The program cannot be started, or an argument cannot be used.
        EngineError: The program failed. Its last lines are printed on standard error.
    """
    options = watch_of(**locals())
    return report_of(start_program(words_of(command), options, silent, has_input=False, holds_signals=False), options)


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
    served_model: str | int | None = None,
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
        served_model: The name or id of the one model to report on, of a server that has several.
        assertions: The limits of gates by name, such as `{"throughput": 20}`. `Report.passed` gives the outcome.

    Raises:
        InputError: No server was found, or an argument cannot be used.
    """
    options = watch_of(**locals())
    if duration is None:
        raise InputError("attach needs to know when to end. Give a duration in seconds.")
    address = None if target is None else str(target)
    return report_of(find_server(address, options, silent, api_key, measure_peaks=measure_peaks), options)


def watch_of(assertions: Mapping[str, float] | None, **keywords: Any) -> Watch:
    """Make the request that the command line would, from a function's arguments."""
    return Watch(**checked(WATCH_OPTIONS, **keywords), no_dashboard=True, gates=checked_gates(assertions))


def report_of(session: Session, options: Watch) -> Report:
    """Watch to the end, and give the report or raise what went wrong. Notices that it does not hold become warnings."""
    try:
        session.follow()
    finally:  # Even after a KeyboardInterrupt, the recording gets its last records.
        session.finish()
    if session.failure:
        print_last_lines(session)
        raise session.failure
    recording = options.recording_of(session)
    for notice in dict.fromkeys(session.notices):
        if notice not in (session.header.engine.notes if session.header else ()):
            warnings.warn(notice, stacklevel=3)
    report = build_report(recording, options.focus)
    apply_gates(report, options.gates.limits)
    return Report.of(report, recording)
