"""What a search was asked for, and the checks of that before any server starts."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from llmtop.engine.bench.tune.measuring import Goal
from llmtop.engine.bench.tune.neighbours import check_room
from llmtop.engine.bench.tune.server import OWN_TO_THE_REAL_SERVER
from llmtop.engine.bench.tune.usage import Command, Usage, program_words
from llmtop.engine.common.errors import InputError
from llmtop.engine.servers.commands import hide_keys, unwrapped
from llmtop.engine.servers.discovery import find_servers


class TuningPlan(NamedTuple):
    """What `llmtop tune` was asked for."""

    command: Command
    goal: Goal
    budget_s: float
    tried: Mapping[str, Sequence[str]]  # further axes
    kept: Sequence[str]  # flags that stay as they are
    may_share_cores: bool = False  # with a server that is running


def check_flags(plan: TuningPlan, usage: Usage) -> None:
    """Refuse a --try or a --keep that could have no effect."""
    for flag in (*plan.tried, *plan.kept):
        if flag not in usage.flags:
            raise InputError(f"This llama-server has no flag {flag}. Spell it as its --help does, with the dashes.")
    for flag, values in plan.tried.items():
        spellings = set(usage.flags[flag].names)
        if not spellings.isdisjoint(plan.kept):
            raise InputError(f"{flag} is given to both --try and --keep. Leave one out.")
        if not spellings.isdisjoint(OWN_TO_THE_REAL_SERVER):
            raise InputError(f"Trials run without your {flag}, so it cannot be tried. Leave that --try out.")
        if not usage.flags[flag].takes_value and not set(values) <= {"on", "off"}:
            raise InputError(f"{flag} is a switch in this llama-server. Give --try={flag}=on,off.")


def keeps_threads(plan: TuningPlan, usage: Usage) -> bool:
    """Tell whether every trial has the threads of the user's command. Any other search may take every core."""
    kept = {name for flag in plan.kept for name in usage.flags[flag].names}
    tried = {name for flag in plan.tried for name in usage.flags[flag].names}
    has_batches = plan.goal.objective != "decode" or plan.goal.level.concurrency != 1
    return "-t" in kept and "-tb" not in tried and ("-tb" in kept or not has_batches)


def checked_usage(plan: TuningPlan) -> Usage:
    """Read the flags of the plan's binary, and refuse a plan that does not fit them or the machine."""
    hide_keys(*unwrapped(plan.command, os.environ))  # With env before it, a key may be among the words.
    program = program_words(plan.command)
    if not program:
        raise InputError("The command must begin with the program, as in: llmtop tune -- llama-server -m model.gguf")
    usage = Usage(program)
    check_flags(plan, usage)
    check_room(
        plan.command,
        find_servers(),
        keeps_threads=keeps_threads(plan, usage),
        may_share_cores=plan.may_share_cores,
    )
    return usage
