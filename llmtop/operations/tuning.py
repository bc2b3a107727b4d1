"""Turns the options of `llmtop tune` and `llmtop.tune` into the goal of a search."""

from typing import TYPE_CHECKING, NamedTuple

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import Load
from llmtop.options.traffic import TrafficOptions

if TYPE_CHECKING:
    from llmtop.engine.bench.tune.measuring import Goal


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
}


def make_goal(objective: str, traffic: TrafficOptions, load: Load) -> "Goal":
    """Check the options against each other, and fill in the objective's defaults."""
    from llmtop.engine.bench.load.own_prompts import read_jobs
    from llmtop.engine.bench.server_cells import Limits
    from llmtop.engine.bench.tune.measuring import Goal
    from llmtop.engine.bench.tune.tuning_format import Objective

    default = DEFAULT_LOADS[objective]
    levels = traffic.levels(default.clients)
    if len(levels) > 1:
        raise InputError("tune searches for one load. Give one --concurrency or --rate.")
    if traffic.prompts and (load.prompt_tokens or load.depth or traffic.requests):
        raise InputError("--prompts gives the requests, so --prompt-tokens, --depth and --requests cannot.")
    least_tokens = 2 if objective == "decode" else 1  # Decode is timed between tokens.
    if load.tokens is not None and load.tokens < least_tokens:
        raise InputError("That is too few tokens to time. Give -n 2 or more.")
    level = levels[0]
    tokens = load.tokens or default.output_tokens
    objectives: dict[str, Objective] = {"decode": "decode", "prefill": "prefill", "throughput": "throughput"}
    return Goal(
        objective=objectives[objective],
        level=level,
        requests=traffic.requests or level.concurrency or DEFAULT_REQUESTS_AT_A_RATE,
        prompt_tokens=load.prompt_tokens or default.prompt_tokens,
        output_tokens=tokens,
        depth=load.depth,
        jobs=read_jobs(traffic.prompts, tokens) if traffic.prompts else (),
        limits=Limits(traffic.max_ttft, traffic.max_tpot),
    )
