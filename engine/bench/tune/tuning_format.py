"""The result of `tune`, which is also its JSON format."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from msgspec import Struct

from llmtop.engine.analysis.report_format import Finding
from llmtop.engine.common.redaction import MASK, redacted
from llmtop.engine.records.descriptions import Machine
from llmtop.engine.servers.commands import KEY_NAME

Objective = Literal["decode", "prefill", "throughput"]


class Measured(Struct, kw_only=True):
    """A command and its value, in tok/s of the objective. Secrets in the command are masked."""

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


def masked(command: Sequence[str]) -> list[str]:
    """Hide the keys in a command. All else stays, so that it can be pasted."""
    words = []
    for previous, word in pairwise(("", *command)):
        is_key = previous.startswith("-") and KEY_NAME.search(previous)
        words.append(MASK if is_key else redacted(word))
    return words
