"""Prints the report of a recording, for every command that ends in one."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from llmtop.engine.adapters.llama_server import ADAPTER as LLAMA_SERVER
from llmtop.engine.analysis.gates import apply_gates
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.redaction import MASK
from llmtop.exports import PROFILE_EXPORTS, exporter
from llmtop.options.groups import Gates
from llmtop.output.destination import Output
from llmtop.output.export_size import narrowed, trace_warning
from llmtop.output.next_command import suggest
from llmtop.output.terminal import warn
from llmtop.recordings import names_a_recording
from llmtop.requests import FilePath, RunOptions
from llmtop.shell_words import as_argument

if TYPE_CHECKING:
    from llmtop.engine.analysis.report_format import Report
    from llmtop.engine.records.header import Header
    from llmtop.engine.records.recording import Recording

FORMATS_THAT_SHOW_GATES = ("text", "json", "markdown", "html")
GATE_FAILED = 1
EXIT_CODES = {"passed": 0, "failed": GATE_FAILED, "undecided": 4}  # by the outcome of a gate
NO_STAGES = "A server that is seen from outside shows no stages. Use --format json, or start it with llmtop run."


def refuse_empty_picture(header: "Header", output: Output) -> None:
    """Refuse a flame graph of a polled server, and a trace of one whose requests cannot be seen."""
    if header.source.kind != "server":
        return
    if output.format == "flamegraph" or (output.format == "trace" and "requests" not in header.provides):
        raise InputError(f"There is nothing to draw. {NO_STAGES}")


def write_report(report: "Report", recording: "Recording | None", output: Output) -> None:
    """Write a report in the output's format. Only a picture and a range of steps need the recording."""
    from llmtop.exports import profile as layout
    from llmtop.exports.plain import as_csv

    if output.steps:
        if recording is None:
            raise InputError("This copy of a report has no steps to choose from. Save the original instead.")
        report, recording = narrowed(recording, output.steps, report.focus)
    if output.format in PROFILE_EXPORTS:
        if recording is None:
            raise InputError(f"This copy of a report has no steps for a {output.format}. Save the original instead.")
        refuse_empty_picture(recording.header, output)
        if output.format == "trace" and (warning := trace_warning(recording, report.focus)):
            warn(warning)
        output.write(exporter(output.format)(report, recording))
    elif output.format == "html":
        from llmtop.exports import page

        if recording is None:
            raise InputError("This copy of a report has no records for a page. Save the original instead.")
        output.emit(report, functools.partial(page.document, report, recording))
    elif output.format == "csv":
        output.write([as_csv(layout.rows(report), layout.CSV_COLUMNS)])
        if report.source.kind == "server":
            warn(f"The CSV has only its header. {NO_STAGES}")
    elif output.format == "markdown" and report.source.kind != "own":
        output.emit(report, lambda: layout.bug_report(report, full=output.full))
    else:
        output.emit(report, lambda: layout.document(report, full=output.full, fold=output.format == "markdown"))


def print_report(
    recording: "Recording", output: Output, gates: Gates | None = None, *, focus: str | None = None, slowest: int = 0
) -> "Report":
    """Write the recording's report to `output`, and apply the gates."""
    from llmtop.engine.analysis.report import build_report

    refuse_empty_picture(recording.header, output)
    report = build_report(recording, focus or "all", slowest)
    apply_gates(report, gates.limits if gates else {})
    write_report(report, recording, output)
    if output.path or output.format not in FORMATS_THAT_SHOW_GATES:
        tell_verdicts(report)
    return report


def exit_code_of(report: "Report") -> int:
    return 0 if report.passed else GATE_FAILED


def tell_verdicts(report: "Report") -> None:
    """Put each gate's verdict on standard error, so that the log of a CI job says why it failed."""
    for gate in report.assertions:
        actual = "n/a" if gate.actual is None else f"{gate.actual:.4g}"
        verdict = "pass" if gate.passed else "FAIL"
        warn(f"{gate.name}: expected {gate.comparison} {gate.expected:g} {gate.unit}, actual {actual}: {verdict}")


def server_command(report: "Report") -> list[str]:
    """Give the command of a llama-server as it was recorded, without the values that were masked."""
    flags = {name: value for name, value in report.flags.items() if name.startswith("-") and MASK not in value}
    return [report.source.program or LLAMA_SERVER.name, *(word for pair in flags.items() for word in pair if word)]


def suggest_a_proof(
    report: "Report", output: Output, saved: FilePath | None, recording_words: Sequence[str] = ()
) -> bool:
    """Lead from a server's first finding to the command that would prove its fix. Tell whether there is one."""
    finding = next((each for each in report.findings if each.seconds), None)
    if finding is None or report.source.kind == "own":
        return False
    if saved is None:
        if recording_words:
            suggest(output, "record it, so that a fix can be proven", *recording_words)
        return bool(recording_words)
    path = as_argument(Path(saved).expanduser())
    can_be_tuned = report.source.program == LLAMA_SERVER.name and report.serving.requests and report.flags
    if finding.flags and can_be_tuned and not report.has_several_models:
        suggest(output, "prove a better command on this traffic", "tune", "--like", path, "--", *server_command(report))
    else:
        suggest(output, "make that change, record after.json, and prove it", "diff", path, "after.json")
    return True


def suggest_after_report(
    recording: "Recording", output: Output, *, saved: FilePath | None, model: str = "", served_model: str | None = None
) -> None:
    """Name the command that is likely to follow a report. `saved` is where its recording lies, if anywhere."""
    source = recording.header.source
    model_file = recording.header_of(recording.main_model()).model.path
    if saved and Path(saved).expanduser().is_file():
        path = as_argument(Path(saved).expanduser())
        if output.full:
            suggest(output, "step through it", "replay", path)
        else:
            choice = [] if served_model is None else ["--served-model", served_model]
            suggest(output, "see every table", "profile", path, *choice, "--full")
    elif model.startswith("ollama:"):
        suggest(output, "measure Ollama itself while it answers", "attach")
    elif model:
        suggest(output, "see what a longer context costs", "info", as_argument(model))
    elif (
        source.kind == "server"
        and source.url
        and source.url.startswith(("http:", "https:"))
        and len(recording.models) == 1
    ):
        suggest(output, "see how many users it holds", "bench", source.url, "--concurrency", "1,2,4")
    elif source.pid and Path(model_file).is_file():
        suggest(output, "see what a longer context costs", "info", as_argument(model_file))


def suggest_after_profile(
    report: "Report",
    recording: "Recording",
    output: Output,
    source: str,
    run: RunOptions,
    served_model: str | None = None,
) -> None:
    """Name what follows the report on a model or a recording. A redacted report names no path."""
    if not run.redact:
        saved = source if names_a_recording(source) else run.record
        if not suggest_a_proof(report, output, saved):
            suggest_after_report(recording, output, saved=saved, model=source, served_model=served_model)
