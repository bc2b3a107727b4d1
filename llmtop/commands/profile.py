"""llmtop profile"""

import click

from llmtop.commands.reporting import exit_code_of, print_report, suggest_after_profile
from llmtop.options.groups import Gates, gate_options, model_argument, report_output_options, run_options
from llmtop.options.help import Command
from llmtop.options.table import MEASUREMENT, focus_option, served_model_option
from llmtop.options.values import Whole
from llmtop.output.destination import Output
from llmtop.output.terminal import progress_bar, warn
from llmtop.recordings import one_model_of, recording_of, refuse_served_model
from llmtop.requests import RunOptions


@click.command(cls=Command)
@model_argument
@run_options(*MEASUREMENT)
@focus_option
@click.option(
    "--slowest", type=Whole(0, 10_000), default=0, metavar="N", help="List the N slowest tokens, and why they were."
)
@click.option("--steps", metavar="A-B", help="Export only these steps, counted from 1, to a trace, flame graph or CSV.")
@served_model_option
@gate_options
@report_output_options
def profile(
    model: str,
    run: RunOptions,
    focus: str | None,
    slowest: int,
    steps: str | None,
    served_model: str | None,
    gates: Gates,
    output: Output,
) -> int:
    """Report on a model or a recording, with exports and gates for CI.

    By default it decodes 128 tokens once. A failed gate exits with 1.

    \b
    Examples:
      llmtop profile model.gguf -n 64 --runs 5 --record run.json
      llmtop profile model.gguf --depth 2000 --focus attn
      llmtop profile run.json -o flames.svg
      llmtop profile run.json --steps 101-200 -o part.trace.json
      llmtop profile ollama.json --served-model qwen3
      llmtop profile run.json --redact --record shared.json
      llmtop profile model.gguf --assert-throughput 20 --format json
    """
    output = output.with_steps(steps)
    output.refuse_to_overwrite(model, run.record)
    refuse_served_model(model, served_model)
    with progress_bar() as progress:
        recording = recording_of(model, run, progress, warn)
    recording = one_model_of(recording, served_model)
    report = print_report(recording, output, gates, focus=focus, slowest=slowest)
    if not gates.limits:
        suggest_after_profile(report, recording, output, model, run, served_model)
    return exit_code_of(report)
