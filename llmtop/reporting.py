"""Prints the report of a recording, for every command that ends in one."""

from typing import TYPE_CHECKING

from engine.analysis.gates import apply_gates
from llmtop.exports import PROFILE_EXPORTS, exporter
from llmtop.groups import Gates
from llmtop.output import Output
from llmtop.terminal import warn

if TYPE_CHECKING:
    from engine.analysis.results import Report
    from engine.records.recording import Recording

FORMATS_THAT_SHOW_GATES = ("text", "json", "markdown")
GATE_FAILED = 1


def print_report(
    recording: "Recording", output: Output, gates: Gates | None = None, *, focus: str | None = None, slowest: int = 0
) -> int:
    """Write the recording's report to `output` and apply the gates. Return the exit code."""
    from engine.analysis.report import build_report
    from llmtop.exports import profile as layout

    report = build_report(recording, focus or "all", slowest)
    apply_gates(report, gates.limits if gates else {})
    if output.format in PROFILE_EXPORTS:
        output.write(exporter(output.format)(report, recording))
    else:
        output.emit(report, lambda: layout.document(report), lambda: layout.rows(report))
    if output.path or output.format not in FORMATS_THAT_SHOW_GATES:
        tell_verdicts(report)
    return 0 if report.passed else GATE_FAILED


def tell_verdicts(report: "Report") -> None:
    """Put each gate's verdict on standard error, so that the log of a CI job says why it failed."""
    for gate in report.assertions:
        actual = "n/a" if gate.actual is None else f"{gate.actual:.4g}"
        verdict = "pass" if gate.passed else "FAIL"
        warn(f"{gate.name}: expected {gate.comparison} {gate.expected:g} {gate.unit}, actual {actual}: {verdict}")
