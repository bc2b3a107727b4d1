"""llmtop bench"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import asdict

from llmtop.commands.bench_request import BENCH_OPTIONS, Comparison
from llmtop.commands.reporting import EXIT_CODES
from llmtop.engine.bench.axes import AXIS_OPTIONS, Value
from llmtop.engine.common.errors import EngineError
from llmtop.engine.servers.keys import KEY_VARIABLE
from llmtop.options.groups import group, named_models_option, output_options, run_options
from llmtop.options.help import Command
from llmtop.options.table import PROMPT_TEXT, Option, select
from llmtop.options.traffic import TrafficOptions, traffic_options
from llmtop.options.values import PATH, ListOf, Number
from llmtop.output.destination import Output
from llmtop.output.next_command import suggest
from llmtop.output.terminal import progress_bar, warn
from llmtop.requests import RunOptions
from llmtop.shell_words import as_argument

if TYPE_CHECKING:
    from llmtop.engine.bench.benchmark_format import Benchmark


def axis_table() -> dict[str, Option]:
    """Return the options of the axes, each of which takes a list here."""
    table = {}
    for name, option in select(*AXIS_OPTIONS).items():
        kind = ListOf(option.kind, unique=name != "library")  # a build may be compared with itself
        table[name] = option._replace(kind=kind, metavar=f"{option.metavar},...")
    return table


def print_warnings_and_gate(result: "Benchmark", output: Output) -> None:
    """Put on standard error what the reader of a log must not miss. An interrupted benchmark ends here."""
    from llmtop.exports.bench_gate import gate_line

    for warning in result.warnings:
        warn(warning)
    if result.gate and not output.is_shown:
        click.echo(gate_line(result, result.gate), err=True)
    if result.interrupted:
        raise KeyboardInterrupt


def bench_servers(comparison: Comparison, output: Output) -> int:
    """Send the loads, print the result, and return the exit code."""
    from llmtop.commands.bench_url import make_plan
    from llmtop.engine.bench.servers import run_load_test
    from llmtop.exports.bench_gate import failures_in_words
    from llmtop.exports.load import csv_rows, document

    output.refuse_to_overwrite(comparison.traffic.prompts, comparison.traffic.like, comparison.run.record)
    plan = make_plan(comparison)
    with progress_bar() as progress:
        result = run_load_test(plan, progress)
    output.emit(result, lambda: document(result), lambda: csv_rows(result))
    print_warnings_and_gate(result, output)

    cause = next((row.error for row in result.results if row.error), "no answer").rstrip(".")
    if not any(row.runs for row in result.results):
        raise EngineError(f"Every request failed: {cause}.")
    if comparison.threshold is None and comparison.run.record:
        suggest(output, "see the server's whole report", "profile", as_argument(comparison.run.record))
    elif comparison.threshold is None:
        suggest(output, "watch the server while it works", "attach", plan.endpoints[0].url)
    elif result.gate is None:
        if not all(row.runs for row in result.results):
            raise EngineError(f"The gate has nothing to compare, because one server failed every request: {cause}.")
        if not result.failed_requests:
            remedy = "See the warnings, or raise -n"
            raise EngineError(f"The gate needs TTFT and TPOT from both servers, on the same prompts. {remedy}.")
        warn(f"Gate failed: B {failures_in_words(result)}.")
    return EXIT_CODES[result.outcome or "passed"]


def bench_models(comparison: Comparison, output: Output) -> int:
    """Run the comparison, print the result, and return the exit code."""
    from llmtop.commands.bench_models import compare
    from llmtop.exports.bench import document
    from llmtop.exports.bench_answer import profile_arguments

    output.refuse_to_overwrite(*comparison.models, comparison.reference)
    with progress_bar() as progress:
        result, cells = compare(comparison, progress)
    output.emit(result, lambda: document(result, cells), lambda: [asdict(row) for row in result.results])
    print_warnings_and_gate(result, output)

    is_gate = comparison.threshold is not None
    has_measurements = any(row.runs for row in result.results)
    if not has_measurements or (is_gate and result.gate is None):
        warn(next((row.error for row in result.results if row.error), "Nothing was measured."))
        return EngineError.exit_code
    if not is_gate and (arguments := profile_arguments(cells)):
        suggest(output, "see where the time goes", "profile", *arguments)
    return EXIT_CODES[result.outcome or "passed"]


@click.command(cls=Command)
@click.argument("models", nargs=-1, type=PATH, metavar="MODEL... | URL...")
@named_models_option
@group("axes", dict, axis_table())
@run_options(
    "context",
    "kernels",
    "trace_every",
    "tokens",
    "warmup",
    "runs",
    "audio",
    "language",
    *PROMPT_TEXT,
    "skip_memory_check",
    "record",
)
@group("options", dict, BENCH_OPTIONS)
@click.option("--fail-on-regression", "gate", type=Number(0, 1000), metavar="PERCENT", help="Exit 1 if B is slower.")
@traffic_options
@click.option("--api-key", metavar="KEY,...", help=f"Of each URL. {KEY_VARIABLE} hides them from ps.")
@output_options()
def bench(
    models: tuple[str, ...],
    named_models: tuple[str, ...],
    options: Mapping[str, Any],
    gate: float | None,
    axes: Mapping[str, Sequence[Value]],
    run: RunOptions,
    traffic: TrafficOptions,
    api_key: str | None,
    output: Output,
) -> int:
    """Compare models, engines, threads and depths in interleaved runs, or send a load to servers.

    Lists take commas, numbers take ranges such as 1-8, and --threads takes `sweep`. By default each cell runs
    5 times, with a prompt of 128 tokens and 64 tokens of decode (16 and 16 in a gate between llmtop's engines).
    Without --runs, rounds are added within --budget while noise hides the leader.
    -f and -p give the text for --quality. A URL is any OpenAI-compatible server, or Ollama.

    \b
    Examples:
      llmtop bench q8.gguf q4.gguf --threads sweep --quality
      llmtop bench model.gguf --engine numpy,llama.cpp --depth 0,2k --flash-attn on,off
      llmtop bench model.gguf --llama-bench ./llama-bench --ollama-model smollm2
      llmtop bench model.gguf --library old/bin,new/bin --fail-on-regression 5
      llmtop bench http://127.0.0.1:8080 --concurrency 1,2,4,8 --max-ttft 1000
      llmtop bench http://127.0.0.1:8080 --like agent.json --concurrency 1,2,4 --record load.json
    """
    threshold = None if gate is None else gate / 100
    comparison = Comparison([*models, *named_models], axes, run, traffic, threshold, api_key, **options)
    return bench_servers(comparison, output) if comparison.is_of_servers() else bench_models(comparison, output)
