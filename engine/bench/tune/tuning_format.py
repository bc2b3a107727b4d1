"""The result of `tune`, which is also its JSON format."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from msgspec import Struct

from llmtop.engine.analysis.report_format import Finding
from llmtop.engine.common.redaction import MASK, redacted
from llmtop.engine.records.descriptions import Machine
from llmtop.engine.servers.commands import KEY_NAME

Objective = Literal["decode", "prefill", "throughput", "wait"]


class Measured(Struct, kw_only=True):
    """A command and its value, of which more is better. Secrets in the command are masked.

    The value is in tok/s of the objective. For "wait" it is 1 ÷ the seconds that clients waited for each answer.
    """

    command: list[str]
    value: float | None


class Trial(Measured, kw_only=True):
    """One start of a server during the search. Its figures choose the winner, and are no proof of a gain."""

    changes: dict[str, str]  # from the best command so far
    ratio: float | None = None  # its value ÷ that command's
    ttft_ms: float | None = None  # the 95th percentile, as is the next
    tpot_ms: float | None = None
    is_within_limits: bool = True
    was_kept: bool = False
    seconds: float = 0.0
    error: str | None = None


class Gain(Struct, kw_only=True):
    """The winner's value ÷ the original's, from fresh runs in pairs, with a 99% interval."""

    ratio: float | None = None
    interval: tuple[float, float] | None = None
    baseline_samples: list[float] = []
    winner_samples: list[float] = []


class Price(Struct, kw_only=True):
    """A figure besides the objective, as the median over the proof's first pairs. In each, more is worse."""

    name: str  # cold_ttft_ms, tpot_ms of one request, or peak_memory_mb
    baseline: float
    winner: float
    is_worse: bool


class Tuning(Struct, kw_only=True):
    """The whole result of a search. If the verdict is "no change", `best` is the user's own command."""

    objective: Objective
    output_tokens: int | None = None  # of each answer; None for the user's own prompts
    verdict: Literal["faster", "no change"]
    baseline: Measured
    best: Measured
    gain: Gain
    trials: list[Trial]
    changes: dict[str, str] = {}  # that lead from the baseline to the best
    prices: list[Price] = []  # of a command that is recommended
    cold_prompt_tokens: int | None = None  # with which those were measured
    same_answers: bool | None = None  # None if there was no winner to check
    findings: list[Finding] = []  # of the user's own command, under the probe
    skipped: dict[str, str] = {}  # flags that were not searched, each with the reason
    machine: Machine
    seconds: float
    notes: list[str] = []
    interrupted: bool = False


def described(changes: dict[str, str]) -> str:
    """Write some changes as flags with their values."""
    return " ".join(f"{flag} {value}" for flag, value in changes.items())


def in_its_unit(objective: Objective, value: float) -> tuple[float, str]:
    """Give a value as people read it, with its unit."""
    return (1 / value, "s") if objective == "wait" else (value, "tok/s")


def masked(command: Sequence[str]) -> list[str]:
    """Hide the keys in a command. All else stays, so that it can be pasted."""
    words = []
    for previous, word in pairwise(("", *command)):
        is_key = previous.startswith("-") and KEY_NAME.search(previous)
        words.append(MASK if is_key else redacted(word))
    return words
