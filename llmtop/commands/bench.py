"""llmtop bench"""

from collections.abc import Mapping, Sequence

import click
from msgspec.structs import asdict

from engine.bench.axes import AXIS_OPTIONS, Value
from engine.errors import InputError
from engine.settings import DEFAULT_BENCH_BUDGET, DEFAULT_BENCH_TIMEOUT
from llmtop.commands.attach import api_key_option
from llmtop.commands.bench_url import ServerOptions, bench_servers
from llmtop.groups import group, output_options, run_options
from llmtop.load_options import TrafficOptions, traffic_options
from llmtop.next_command import suggest
from llmtop.options import PROMPT_TEXT, Option, select
from llmtop.output import Output
from llmtop.requests import RunOptions
from llmtop.terminal import progress_bar, warn
from llmtop.values import PATH, SERVER_URL, ListOf, Number


def axis_table() -> dict[str, Option]:
    """Return the options of the axes, each of which takes a list here."""
    table = {}
    for name, option in select(*AXIS_OPTIONS).items():
        kind = ListOf(option.kind, unique=name != "library")  # a build may be compared with itself
        table[name] = option._replace(kind=kind, metavar=f"{option.metavar},...")
    return table


@click.command()
@click.argument("models", nargs=-1, type=PATH, metavar="MODEL... | URL...")
@click.option(
    "-m", "--model", "named_models", multiple=True, type=PATH, metavar="MODEL", help="Another way to give a MODEL."
)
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
    type=Number(0.01, 1e6),
    default=DEFAULT_BENCH_TIMEOUT,
    metavar="SECONDS",
    help=f"For a run or turn. Default: {DEFAULT_BENCH_TIMEOUT}.",
)
@click.option("--fail-on-regression", "gate", type=Number(0, 1000), metavar="PERCENT", help="Exit 1 if B is slower.")
@click.option(
    "--budget",
    type=Number(0, 1e6),
    metavar="SECONDS",
    help=f"For added rounds, or for that gate. Default: {DEFAULT_BENCH_BUDGET}.",
)
@click.option("--quality", is_flag=True, help="Add KL divergence and top-token agreement.")
@click.option("--reference", type=PATH, metavar="MODEL", help="For --quality. Default: the most precise file.")
@traffic_options
@click.option("--served-model", "served_models", type=ListOf(str, unique=False), metavar="NAME,...", help="Of a URL.")
@api_key_option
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
    if any(SERVER_URL.match(name) for name in names):
        if binaries or ollama_models or quality or reference or not all(SERVER_URL.match(name) for name in names):
            raise InputError("A server is compared only with other servers. Give URLs alone, or no URL.")
        given = ServerOptions(served_models, api_key, timeout, gate, budget)
        return bench_servers(names, axes, run, traffic, given, output)
    if traffic.given or served_models or api_key:
        flag = next(iter(traffic.given), "--served-model" if served_models else "--api-key")
        raise InputError(f"{flag} is for a server. Give its URL, or leave that out.")

    from llmtop.benchmarking import Comparison, compare
    from llmtop.exports.bench import document, gate_line
    from llmtop.exports.bench_answer import profile_arguments

    output.refuse_to_overwrite(*names, reference)
    if not names and (binaries or not ollama_models):
        raise click.UsageError("Give at least one model: a GGUF file, or `demo`.", click.get_current_context())
    comparison = Comparison(
        models=names,
        axes=axes,
        run=run,
        binaries=binaries or [],
        ollama_models=ollama_models or [],
        timeout=timeout,
        threshold=None if gate is None else gate / 100,
        budget=budget,
        quality=quality,
        reference=reference,
    )
    with progress_bar() as progress:
        result, cells = compare(comparison, progress)
    output.emit(result, lambda: document(result, cells), lambda: [asdict(row) for row in result.results])
    for warning in result.warnings:
        warn(warning)
    if result.gate and not output.is_shown:
        click.echo(gate_line(result, result.gate), err=True)
    if result.interrupted:
        raise KeyboardInterrupt
    if not any(row.runs for row in result.results) or (gate is not None and result.gate is None):
        warn(next((row.error for row in result.results if row.error), "Nothing was measured."))
        return 3
    if gate is None and (arguments := profile_arguments(cells)):
        suggest(output, "see where the time goes", "profile", *arguments)
    return 1 if result.verdict == "slower" else 0
