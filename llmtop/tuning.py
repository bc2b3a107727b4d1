"""Turns the options of `llmtop tune` and `llmtop.tune` into the goal of a search."""

from typing import TYPE_CHECKING

from engine.errors import InputError
from engine.settings import Load
from llmtop.load_options import TrafficOptions

if TYPE_CHECKING:
    from engine.bench.tune.measuring import Goal

DEFAULT_BUDGET = 300
# For each objective: the clients, the tokens of a prompt, and those of an answer.
DEFAULT_LOADS = {"decode": (1, 64, 64), "prefill": (1, 512, 2), "throughput": (4, 64, 32)}


def make_goal(objective: str, traffic: TrafficOptions, load: Load) -> "Goal":
    """Check the options against each other, and fill in the objective's defaults."""
    from engine.bench.load.own_prompts import read_jobs
    from engine.bench.load.traffic import Level
    from engine.bench.tune.measuring import Goal
    from engine.bench.tune.results import Objective

    clients, prompt_tokens, output_tokens = DEFAULT_LOADS[objective]
    levels = traffic.levels(clients)
    if len(levels) > 1:
        raise InputError("tune searches for one load. Give one --concurrency or --rate.")
    if traffic.prompts and (load.prompt_tokens or load.depth or traffic.requests):
        raise InputError("--prompts gives the requests, so --prompt-tokens, --depth and --requests cannot.")
    if load.tokens is not None and load.tokens < (2 if objective == "decode" else 1):
        raise InputError("That is too few tokens to time. Give -n 2 or more.")
    level = Level(*levels[0])
    tokens = load.tokens or output_tokens
    objectives: dict[str, Objective] = {"decode": "decode", "prefill": "prefill", "throughput": "throughput"}
    return Goal(
        objective=objectives[objective],
        level=level,
        requests=traffic.requests or level.concurrency or 8,
        prompt_tokens=load.prompt_tokens or prompt_tokens,
        output_tokens=tokens,
        depth=load.depth,
        jobs=read_jobs(traffic.prompts, tokens) if traffic.prompts else (),
        max_ttft_ms=traffic.max_ttft,
        max_tpot_ms=traffic.max_tpot,
    )
