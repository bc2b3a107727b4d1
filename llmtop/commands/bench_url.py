"""llmtop bench URL"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import click

from engine.bench.axes import Value
from engine.errors import InputError
from engine.servers.keys import api_key_from
from llmtop.load_options import TrafficOptions
from llmtop.next_command import suggest
from llmtop.output import Output
from llmtop.requests import RunOptions, flag_of
from llmtop.terminal import progress_bar, warn

DEFAULT_PROMPT_TOKENS = 128
DEFAULT_OUTPUT_TOKENS = 64
ROUNDS_OF_A_COMPARISON = 5
MOST_SERVERS = 26
MOST_CELLS = 1024
LOAD_AXES = ("prompt_tokens", "depth")
LOAD_FLAGS = ("--tokens", "--runs", "--warmup")


class ServerOptions(NamedTuple):
    """The options of `bench` that apply to servers."""

    served_models: list[str] | None
    api_key: str | None
    timeout: float
    gate: float | None
    budget: float | None


def refuse_what_cannot_apply(
    urls: Sequence[str], axes: Mapping[str, object], run: RunOptions, given: ServerOptions
) -> None:
    flags = [flag_of(name) for name in axes if name not in LOAD_AXES]
    flags += [flag for flag in run.flags if flag not in LOAD_FLAGS]
    if flags:
        raise InputError(f"{flags[0]} cannot change a running server. Leave it out, or try `llmtop tune`.")
    if given.budget is not None and given.gate is None:
        raise InputError("With servers, --budget is for --fail-on-regression. Add that, or leave it out.")
    if run.load.tokens == 0:
        raise InputError("A benchmark needs tokens to decode. Give -n 1 or more.")
    if len(urls) > MOST_SERVERS:
        raise InputError(f"At most {MOST_SERVERS} servers can be compared. Give fewer.")
    if given.gate is not None and len(urls) != 2:
        raise InputError(f"--fail-on-regression compares two servers, and {len(urls)} were given. Give A and B.")
    if given.gate is not None and run.load.runs == 1:
        raise InputError("One round gives no interval, so the gate could never fail. Give --runs 3 or more.")
    if given.served_models and len(given.served_models) not in (1, len(urls)):
        raise InputError("--served-model takes one name, or one for each URL.")


def bench_servers(
    urls: Sequence[str],
    axes: Mapping[str, Sequence[Value]],
    run: RunOptions,
    traffic: TrafficOptions,
    given: ServerOptions,
    output: Output,
) -> int:
    """Send the loads, print the result, and return the exit code."""
    from engine.bench.load.endpoint import find_endpoint
    from engine.bench.load.own_prompts import read_jobs
    from engine.bench.load.traffic import Level
    from engine.bench.server_cells import Limits
    from engine.bench.servers import LoadPlan, run_load_test
    from llmtop.exports.bench import gate_line
    from llmtop.exports.load import csv_rows, document

    refuse_what_cannot_apply(urls, axes, run, given)
    if traffic.prompts and axes:
        raise InputError("--prompts gives the prompts, so --prompt-tokens and --depth cannot. Give only one kind.")
    output.refuse_to_overwrite(traffic.prompts)
    levels = [Level(*level) for level in traffic.levels()]
    lengths = [value for value in axes.get("prompt_tokens", [DEFAULT_PROMPT_TOKENS]) if isinstance(value, int)]
    depths = [value for value in axes.get("depth", [0]) if isinstance(value, int)]
    if len(urls) * len(levels) * len(lengths) * len(depths) > MOST_CELLS:
        raise InputError(f"That makes more than {MOST_CELLS:,} cells. Give shorter lists.")
    tokens = run.load.tokens or DEFAULT_OUTPUT_TOKENS
    jobs = read_jobs(traffic.prompts, tokens) if traffic.prompts else []
    key = api_key_from(given.api_key)
    models: list[str | None] = [*given.served_models] if given.served_models else [None]
    plan = LoadPlan(
        endpoints=[find_endpoint(url, models[place % len(models)], key) for place, url in enumerate(urls)],
        levels=levels,
        prompt_tokens=lengths,
        depths=depths,
        output_tokens=tokens,
        requests=traffic.requests,
        rounds=run.load.runs or (ROUNDS_OF_A_COMPARISON if len(urls) > 1 else 1),
        warmup=run.load.warmup,
        jobs=jobs,
        limits=Limits(traffic.max_ttft, traffic.max_tpot),
        timeout=given.timeout,
        threshold=None if given.gate is None else given.gate / 100,
        budget_s=given.budget,
    )
    with progress_bar() as progress:
        result = run_load_test(plan, progress)
    output.emit(result, lambda: document(result), lambda: csv_rows(result))
    for warning in result.warnings:
        warn(warning)
    if result.gate and not output.is_shown:
        click.echo(gate_line(result, result.gate), err=True)
    if result.interrupted:
        raise KeyboardInterrupt
    cause = next((row.error for row in result.results if row.error), "no answer")
    if not any(row.runs for row in result.results):
        warn(f"Every request failed: {cause.rstrip('.')}.")
        return 3
    if given.gate is not None and result.gate is None:
        warn(f"The gate has nothing to compare, because one server failed every request: {cause.rstrip('.')}.")
        return 3
    if given.gate is None:
        suggest(output, "watch the server while it works", "attach", plan.endpoints[0].url)
    return 1 if result.verdict == "slower" else 0
