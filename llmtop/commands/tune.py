"""llmtop tune"""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import click

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import Progress
from llmtop.engine.common.settings import Load
from llmtop.options.groups import group, output_options, run_options
from llmtop.options.help import Command
from llmtop.options.table import Option, choice
from llmtop.options.traffic import TrafficOptions, traffic_options
from llmtop.options.values import MOST_SECONDS, Number
from llmtop.output.destination import Output
from llmtop.output.next_command import suggest
from llmtop.output.terminal import progress_bar, warn
from llmtop.recordings import read
from llmtop.requests import RunOptions
from llmtop.shell_words import as_argument

if TYPE_CHECKING:
    from llmtop.engine.bench.tune.measuring import Goal
    from llmtop.engine.bench.tune.tuning_format import Tuning


class DefaultLoad(NamedTuple):
    """The load with which an objective is measured, unless the options say otherwise."""

    clients: int
    prompt_tokens: int
    output_tokens: int


DEFAULT_BUDGET = 300  # seconds
DEFAULT_REQUESTS_AT_A_RATE = 8
DEFAULT_LOADS = {
    "decode": DefaultLoad(clients=1, prompt_tokens=64, output_tokens=64),
    "prefill": DefaultLoad(clients=1, prompt_tokens=512, output_tokens=2),
    "throughput": DefaultLoad(clients=4, prompt_tokens=64, output_tokens=32),
    "wait": DefaultLoad(clients=4, prompt_tokens=256, output_tokens=32),
}
TRIAL_SHARE = 0.04  # of the budget, that a replay may take. A search and its proof need about twenty of them.
LONGEST_IDLE_S = 0.25  # in a replay. A server with no request does nothing that a flag could change.
SEARCH_OPTIONS = {
    "objective": Option(
        "--for", choice(*DEFAULT_LOADS), f"[{'|'.join(DEFAULT_LOADS)}]", "Default: decode, or wait with --like."
    ),
    "budget": Option("--budget", Number(1, MOST_SECONDS), "SECONDS", f"Default: {DEFAULT_BUDGET}."),
    "share_cores": Option("--share-cores", None, "", "Start beside a running server that will stay idle."),
}


class Search(NamedTuple):
    """What `tune` was asked for, on the command line or from Python."""

    objective: str | None = None
    budget: float = DEFAULT_BUDGET
    share_cores: bool = False

    def run(
        self,
        command: tuple[str, ...],
        tried: dict[str, list[str]],
        kept: tuple[str, ...],
        traffic: TrafficOptions,
        load: Load,
        progress: Progress,
    ) -> "Tuning":
        """Search for a faster command under a load."""
        from llmtop.engine.bench.tune.plan import TuningPlan
        from llmtop.engine.bench.tune.search import tune

        goal = make_goal(self.objective or ("wait" if traffic.like else "decode"), traffic, load)
        if traffic.like:
            goal = with_recorded_traffic(goal, traffic.like, self.budget)
        return tune(TuningPlan(command, goal, self.budget, tried, kept, self.share_cores), progress)


def make_goal(objective: str, traffic: TrafficOptions, load: Load) -> "Goal":
    """Check the options against each other, and fill in the objective's defaults."""
    from llmtop.engine.bench.load.own_prompts import read_jobs
    from llmtop.engine.bench.server_cells import Limits
    from llmtop.engine.bench.tune.measuring import Goal
    from llmtop.engine.bench.tune.tuning_format import Objective

    default = DEFAULT_LOADS[objective]
    levels = traffic.levels(1 if traffic.like else default.clients)
    if len(levels) > 1:
        raise InputError("tune searches for one load. Give one --concurrency or --rate.")
    if traffic.prompts and (load.prompt_tokens or load.depth or traffic.requests):
        raise InputError("--prompts gives the requests, so --prompt-tokens, --depth and --requests cannot.")
    if traffic.like and (load.prompt_tokens or load.depth or load.tokens is not None):
        raise InputError("--like gives the lengths, so --prompt-tokens, --depth and -n cannot.")
    least_tokens = 2 if objective == "decode" else 1  # Decode is timed between tokens.
    if load.tokens is not None and load.tokens < least_tokens:
        raise InputError("That is too few tokens to time. Give -n 2 or more.")
    level = levels[0]
    tokens = load.tokens or default.output_tokens
    return Goal(
        objective=cast(Objective, objective),
        level=level,
        requests=traffic.requests or level.concurrency or DEFAULT_REQUESTS_AT_A_RATE,
        prompt_tokens=load.prompt_tokens or default.prompt_tokens,
        output_tokens=tokens,
        depth=load.depth,
        jobs=read_jobs(traffic.prompts, tokens) if traffic.prompts else (),
        limits=Limits(traffic.max_ttft, traffic.max_tpot),
    )


def with_recorded_traffic(goal: "Goal", path: Path, budget_s: float) -> "Goal":
    """Put a recording's traffic in the place of made-up prompts, or as much of it as the budget allows."""
    from llmtop.engine.analysis.report import build_report
    from llmtop.engine.bench.load.shape import part_of, shape_of

    recording = read(path, warn)
    shape = part_of(shape_of(recording, LONGEST_IDLE_S), TRIAL_SHARE * budget_s / (goal.level.concurrency or 1))
    return goal._replace(shape=shape, prompt_tokens=shape.mean_prompt_tokens, findings=build_report(recording).findings)


def parse_axes(tried: tuple[str, ...]) -> dict[str, list[str]]:
    """Read each FLAG=A,B."""
    axes = {}
    for axis in tried:
        flag, _, values = axis.partition("=")
        if not flag or not values:
            raise InputError(f"--try takes a flag and its values, as in --try=-ctk=q8_0,f16, and not '{axis}'.")
        axes[flag] = values.split(",")
    return axes


@click.command(cls=Command, context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- llama-server ...")
@group("search", Search, SEARCH_OPTIONS)
@click.option("--try", "tried", multiple=True, metavar="FLAG=A,B", help="Search these values too; on,off for a switch.")
@click.option("--keep", "kept", multiple=True, metavar="FLAG", help="Leave this flag as it is.")
@traffic_options
@run_options("prompt_tokens", "tokens", "depth")
@output_options()
def tune(
    command: tuple[str, ...],
    search: Search,
    tried: tuple[str, ...],
    kept: tuple[str, ...],
    traffic: TrafficOptions,
    run: RunOptions,
    output: Output,
) -> int:
    """Search a llama-server's flags for a faster command, and prove the gain.

    It starts servers of its own on a free loopback port, unless a running server needs the same memory or cores.
    Each request keeps its context. A change that costs quality is tried only with --try.

    \b
    Examples:
      llmtop tune -- llama-server -m model.gguf
      llmtop tune --like slow.json -- llama-server -m model.gguf
      llmtop tune --for throughput --concurrency 8 --max-tpot 100 -- llama-server -m model.gguf -c 8192
      llmtop tune --for prefill --try=-ctk=q8_0 --keep=-t -- llama-server -m model.gguf -t 6
    """
    from llmtop.exports.tune import csv_rows, document

    if not command:
        raise click.UsageError("Give your server's command after --, as in: llmtop tune -- llama-server -m model.gguf.")
    output.refuse_to_overwrite(traffic.prompts, traffic.like)
    with progress_bar() as progress:
        result = search.run(command, parse_axes(tried), kept, traffic, run.load, progress)
    output.emit(result, lambda: document(result), lambda: csv_rows(result))
    if result.interrupted:
        raise KeyboardInterrupt
    if traffic.like and result.verdict == "faster":
        purpose = f"record your clients with it, for llmtop diff {as_argument(traffic.like)} after.json"
        suggest(output, purpose, "run", "--record", "after.json", "--", *result.best.command)
    else:
        suggest(output, "watch that command at work", "run", "--", *result.best.command)
    return 0
