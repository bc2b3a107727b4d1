"""llmtop profile"""

from typing import Any

import click

from engine.analysis.gates import GATES, apply_gates
from llmtop.exports import PROFILE_EXPORTS, exporter
from llmtop.options import MEASUREMENT, F, model_argument, options, output_options, settled, take_model
from llmtop.output import Output
from llmtop.terminal import progress_bar, warn
from llmtop.values import Number, Whole


def gate_options(command: F) -> F:
    for name, gate in reversed(GATES.items()):
        text = f"Fail unless the {gate.meaning} is at {'least' if gate.comparison == '>=' else 'most'} this."
        command = click.option(f"--assert-{name}", type=Number(0), metavar=gate.unit.upper(), help=text)(command)
    return command


def print_profile(source: str, given: dict[str, Any], output: Output, limits: dict[str, float]) -> int:
    from engine.analysis.report import build_report
    from llmtop.api import steps_of
    from llmtop.exports import profile as layout

    focus = given.pop("focus", "all")
    slowest = given.pop("slowest", 0)
    with progress_bar() as progress:
        recording = steps_of(source, given, progress, warn)
    report = build_report(recording, focus, slowest)
    apply_gates(report, limits)
    if output.format in PROFILE_EXPORTS:
        output.write(exporter(output.format)(report, recording))
    else:
        output.emit(report, lambda: layout.document(report), lambda: layout.rows(report))
    if output.path or output.format not in ("text", "json", "markdown"):
        for gate in report.assertions:
            actual = "n/a" if gate.actual is None else f"{gate.actual:.4g}"
            verdict = "pass" if gate.passed else "FAIL"
            warn(f"{gate.name}: expected {gate.comparison} {gate.expected:g} {gate.unit}, actual {actual}: {verdict}")
    return 0 if report.passed else 1


@click.command()
@model_argument
@options(*MEASUREMENT, "focus")
@click.option("--slowest", type=Whole(0, 10_000), metavar="N", help="List the N slowest tokens, and why they were.")
@gate_options
@output_options("text", "json", "csv", "markdown", *PROFILE_EXPORTS)
def profile(**given: Any) -> int:
    """Report on a model or a recording, with exports and gates for CI.

    By default it decodes 128 tokens once. A failed gate exits with 1.

    \b
    Examples:
      llmtop profile model.gguf -n 64 --runs 5 --record run.json
      llmtop profile model.gguf --depth 2000 --focus attn
      llmtop profile run.json -o flames.svg
      llmtop profile model.gguf --assert-throughput 20 --format json
    """
    source = take_model(given)
    output = Output(given, source, given["record"])
    limits = {name: limit for name in GATES if (limit := given.pop(f"assert_{name}")) is not None}
    return print_profile(source, settled(given), output, limits)
