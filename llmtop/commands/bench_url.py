"""llmtop bench URL"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from engine.bench.axes import Value
from engine.errors import EngineError, InputError
from engine.servers.keys import api_key_from
from llmtop.commands.benchmark_result import print_warnings_and_gate
from llmtop.operations.reporting import GATE_FAILED
from llmtop.options.traffic import TrafficOptions
from llmtop.output.destination import Output
from llmtop.output.next_command import suggest
from llmtop.output.terminal import progress_bar, warn
from llmtop.requests import RunOptions, flag_of

if TYPE_CHECKING:
    from engine.bench.servers import LoadPlan

DEFAULT_PROMPT_TOKENS = 128
DEFAULT_OUTPUT_TOKENS = 64
ROUNDS_OF_A_COMPARISON = 5
MOST_SERVERS = 26  # Each is named by a letter.
MOST_CELLS = 1024
LOAD_AXES = ("prompt_tokens", "depth")
LOAD_FLAGS = ("--tokens", "--runs", "--warmup")


class ServerOptions(NamedTuple):
    """The options of `bench` that apply to servers."""

    served_models: list[str] | None
    api_key: str | None
    timeout: float
    gate: float | None  # the slowdown that fails, in percent
    budget: float | None


def refuse_what_cannot_apply(
    urls: Sequence[str], axes: Mapping[str, object], run: RunOptions, options: ServerOptions
) -> None:
    """Refuse the options that a running server would ignore, and those that contradict each other."""
    flags = [flag_of(name) for name in axes if name not in LOAD_AXES]
    flags += [flag for flag in run.flags if flag not in LOAD_FLAGS]
    if flags:
        raise InputError(f"{flags[0]} cannot change a running server. Leave it out, or try `llmtop tune`.")
    if options.budget is not None and options.gate is None:
        raise InputError("With servers, --budget is for --fail-on-regression. Add that, or leave it out.")
    if run.load.tokens == 0:
        raise InputError("A benchmark needs tokens to decode. Give -n 1 or more.")
    if len(urls) > MOST_SERVERS:
        raise InputError(f"At most {MOST_SERVERS} servers can be compared. Give fewer.")
    if options.gate is not None and len(urls) != 2:
        raise InputError(f"--fail-on-regression compares two servers, and {len(urls)} were given. Give A and B.")
    if options.gate is not None and run.load.runs == 1:
        raise InputError("One round gives no interval, so the gate could never fail. Give --runs 3 or more.")
    if options.served_models and len(options.served_models) not in (1, len(urls)):
        raise InputError("--served-model takes one name, or one for each URL.")


def make_plan(
    urls: Sequence[str],
    axes: Mapping[str, Sequence[Value]],
    run: RunOptions,
    traffic: TrafficOptions,
    options: ServerOptions,
) -> "LoadPlan":
    """Fill in the defaults of the loads, and find each server's endpoint."""
    from engine.bench.load.endpoint import find_endpoint
    from engine.bench.load.own_prompts import read_jobs
    from engine.bench.server_cells import Limits
    from engine.bench.servers import LoadPlan

    levels = traffic.levels()
    lengths = [value for value in axes.get("prompt_tokens", [DEFAULT_PROMPT_TOKENS]) if isinstance(value, int)]
    depths = [value for value in axes.get("depth", [0]) if isinstance(value, int)]
    if len(urls) * len(levels) * len(lengths) * len(depths) > MOST_CELLS:
        raise InputError(f"That makes more than {MOST_CELLS:,} cells. Give shorter lists.")
    tokens = run.load.tokens or DEFAULT_OUTPUT_TOKENS
    jobs = read_jobs(traffic.prompts, tokens) if traffic.prompts else []
    key = api_key_from(options.api_key)
    models: list[str | None] = [*options.served_models] if options.served_models else [None]
    return LoadPlan(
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
        timeout=options.timeout,
        threshold=None if options.gate is None else options.gate / 100,
        budget_s=options.budget,
    )


def bench_servers(
    urls: Sequence[str],
    axes: Mapping[str, Sequence[Value]],
    run: RunOptions,
    traffic: TrafficOptions,
    options: ServerOptions,
    output: Output,
) -> int:
    """Send the loads, print the result, and return the exit code."""
    from engine.bench.servers import run_load_test
    from llmtop.exports.load import csv_rows, document

    refuse_what_cannot_apply(urls, axes, run, options)
    if traffic.prompts and axes:
        raise InputError("--prompts gives the prompts, so --prompt-tokens and --depth cannot. Give only one kind.")
    output.refuse_to_overwrite(traffic.prompts)
    plan = make_plan(urls, axes, run, traffic, options)
    with progress_bar() as progress:
        result = run_load_test(plan, progress)
    output.emit(result, lambda: document(result), lambda: csv_rows(result))
    print_warnings_and_gate(result, output)

    cause = next((row.error for row in result.results if row.error), "no answer")
    if not any(row.runs for row in result.results):
        warn(f"Every request failed: {cause.rstrip('.')}.")
        return EngineError.exit_code
    if options.gate is not None and result.gate is None:
        warn(f"The gate has nothing to compare, because one server failed every request: {cause.rstrip('.')}.")
        return EngineError.exit_code
    if options.gate is None:
        suggest(output, "watch the server while it works", "attach", plan.endpoints[0].url)
    return GATE_FAILED if result.verdict == "slower" else 0
