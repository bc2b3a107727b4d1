"""llmtop bench"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import click
from msgspec.structs import asdict

from llmtop.commands.bench_url import bench_servers
from llmtop.commands.benchmark_result import print_warnings_and_gate
from llmtop.engine.bench.axes import AXIS_OPTIONS, Value
from llmtop.engine.common.errors import EngineError
from llmtop.engine.common.settings import DEFAULT_BENCH_BUDGET, DEFAULT_BENCH_TIMEOUT
from llmtop.engine.servers.keys import KEY_VARIABLE
from llmtop.operations.load_testing import ServerOptions, are_servers, refuse_server_options
from llmtop.operations.reporting import EXIT_CODES
from llmtop.options.groups import group, named_models_option, output_options, run_options
from llmtop.options.table import PROMPT_TEXT, Option, select
from llmtop.options.traffic import TrafficOptions, traffic_options
from llmtop.options.values import MOST_SECONDS, PATH, ListOf, Number
from llmtop.output.destination import Output
from llmtop.output.next_command import suggest
from llmtop.output.terminal import progress_bar, warn
from llmtop.requests import RunOptions

if TYPE_CHECKING:
    from llmtop.operations.benchmarking import Comparison


def axis_table() -> dict[str, Option]:
    """Return the options of the axes, each of which takes a list here."""
    table = {}
    for name, option in select(*AXIS_OPTIONS).items():
        kind = ListOf(option.kind, unique=name != "library")  # a build may be compared with itself
        table[name] = option._replace(kind=kind, metavar=f"{option.metavar},...")
    return table


def bench_models(comparison: "Comparison", output: Output) -> int:
    """Run the comparison, print the result, and return the exit code."""
    from llmtop.exports.bench import document
    from llmtop.exports.bench_answer import profile_arguments
    from llmtop.operations.benchmarking import compare

    output.refuse_to_overwrite(*comparison.models, comparison.reference)
    if comparison.lacks_a_model:
        raise click.UsageError("Give at least one model: a GGUF file, or `demo`.", click.get_current_context())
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


@click.command()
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
)
@click.option("--llama-bench", "binaries", type=ListOf(str, unique=False), metavar="PATH,...", help="Binaries to run.")
@click.option("--ollama-model", "ollama_models", type=ListOf(str), metavar="NAME,...", help="Of a running Ollama.")
@click.option(
    "--timeout",
    type=Number(0.01, MOST_SECONDS),
    default=DEFAULT_BENCH_TIMEOUT,
    metavar="SECONDS",
    help=f"For a run or turn. Default: {DEFAULT_BENCH_TIMEOUT}.",
)
@click.option("--fail-on-regression", "gate", type=Number(0, 1000), metavar="PERCENT", help="Exit 1 if B is slower.")
@click.option(
    "--budget",
    type=Number(0, MOST_SECONDS),
    metavar="SECONDS",
    help=f"Until which rounds are added. Default: {DEFAULT_BENCH_BUDGET}.",
)
@click.option("--quality", is_flag=True, help="Add KL divergence and top-token agreement.")
@click.option("--reference", type=PATH, metavar="MODEL", help="For --quality. Default: the most precise file.")
@traffic_options
@click.option("--served-model", "served_models", type=ListOf(str, unique=False), metavar="NAME,...", help="Of a URL.")
@click.option("--api-key", metavar="KEY,...", help=f"Of each URL. {KEY_VARIABLE} hides them from ps.")
@output_options()
def bench(
    models: tuple[str, ...],
    named_models: tuple[str, ...],
    binaries: list[str] | None,
    ollama_models: list[str] | None,
    timeout: float,
    gate: float | None,
    budget: float | None,
    quality: bool,
    reference: str | None,
    axes: Mapping[str, Sequence[Value]],
    run: RunOptions,
    traffic: TrafficOptions,
    served_models: list[str] | None,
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
    """
    names = [*models, *named_models]
    threshold = None if gate is None else gate / 100
    options = ServerOptions(
        served_models=served_models, api_key=api_key, timeout=timeout, threshold=threshold, budget=budget
    )
    if are_servers(names, has_model_options=bool(binaries or ollama_models or quality or reference)):
        return bench_servers(names, axes, run, traffic, options, output)
    refuse_server_options(traffic, options)

    from llmtop.operations.benchmarking import Comparison

    comparison = Comparison(
        models=names,
        axes=axes,
        run=run,
        binaries=binaries or [],
        ollama_models=ollama_models or [],
        timeout=timeout,
        threshold=threshold,
        budget=budget,
        quality=quality,
        reference=reference,
    )
    return bench_models(comparison, output)
