"""llmtop tune"""

import click

from llmtop.engine.common.errors import InputError
from llmtop.operations.tuning import DEFAULT_BUDGET, DEFAULT_LOADS, make_goal
from llmtop.options.groups import output_options, run_options
from llmtop.options.table import choice
from llmtop.options.traffic import TrafficOptions, traffic_options
from llmtop.options.values import MOST_SECONDS, Number
from llmtop.output.destination import Output
from llmtop.output.next_command import suggest
from llmtop.output.terminal import progress_bar
from llmtop.requests import RunOptions


def parse_axes(tried: tuple[str, ...]) -> dict[str, list[str]]:
    """Read each FLAG=A,B."""
    axes = {}
    for axis in tried:
        flag, _, values = axis.partition("=")
        if not flag or not values:
            raise InputError(f"--try takes a flag and its values, as in --try=-ctk=q8_0,f16, and not '{axis}'.")
        axes[flag] = values.split(",")
    return axes


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- llama-server ...")
@click.option("--for", "objective", type=choice(*DEFAULT_LOADS), default="decode", help="Default: decode.")
@click.option("--budget", type=Number(1, MOST_SECONDS), default=DEFAULT_BUDGET, metavar="SECONDS", help="Default: 300.")
@click.option("--try", "tried", multiple=True, metavar="FLAG=A,B", help="Search these values too; on,off for a switch.")
@click.option("--keep", "kept", multiple=True, metavar="FLAG", help="Leave this flag as it is.")
@click.option("--share-cores", is_flag=True, help="Start beside a running server that will stay idle.")
@traffic_options
@run_options("prompt_tokens", "tokens", "depth")
@output_options()
def tune(
    command: tuple[str, ...],
    objective: str,
    budget: float,
    tried: tuple[str, ...],
    kept: tuple[str, ...],
    share_cores: bool,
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
      llmtop tune --for throughput --concurrency 8 --max-tpot 100 -- llama-server -m model.gguf -c 8192
      llmtop tune --for prefill --try=-ctk=q8_0 --keep=-t -- llama-server -m model.gguf -t 6
    """
    from llmtop.engine.bench.tune.plan import TuningPlan
    from llmtop.engine.bench.tune.search import tune as search
    from llmtop.exports.tune import csv_rows, document

    if not command:
        raise click.UsageError("Give your server's command after --, as in: llmtop tune -- llama-server -m model.gguf.")
    output.refuse_to_overwrite(traffic.prompts)
    goal = make_goal(objective, traffic, run.load)
    with progress_bar() as progress:
        result = search(TuningPlan(command, goal, budget, parse_axes(tried), kept, share_cores), progress)
    output.emit(result, lambda: document(result), lambda: csv_rows(result))
    if result.interrupted:
        raise KeyboardInterrupt
    suggest(output, "watch that command at work", "run", "--", *result.best.command)
    return 0
