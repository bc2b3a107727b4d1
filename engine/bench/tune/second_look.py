"""Runs the candidates again that may have lost by noise alone, in rounds with the best command.

A candidate may have been unlucky, the best command lucky, or the machine's speed may have drifted between the two.
Rounds remedy all three, because both sides gain runs at about the same times.
"""

from collections.abc import Sequence
from typing import NamedTuple

from llmtop.engine.bench.experiment import LEAST_GAIN
from llmtop.engine.bench.tune.axes import Changes
from llmtop.engine.bench.tune.trials import Trials
from llmtop.engine.bench.tune.usage import Command

MOST_ROUNDS = 4
STALL_FACTOR = 2  # Another program may have slowed a single run by this much.
# These three are in standard errors.
DOUBT = 1.5  # A candidate stays in while a speed that is so much higher would win.
CLEAR_LEAD = 2  # A lead of this size ends the rounds.
LEAST_LEAD = 1  # After the last round, this is enough.


class Candidate(NamedTuple):
    """A change that the first pass has tried."""

    changes: Changes
    command: Command  # that ran in its trial
    rival: Command  # the best command before its axis was tried
    is_suspected: bool  # A finding points to its flag.


def could_win(trials: Trials, candidate: Candidate, *, may_have_stalled: bool) -> bool:
    """Tell whether noise could hide a gain of a candidate over the best command."""
    evidence = trials.evidence
    command = trials.best_with(candidate.changes)
    rival = trials.best
    if trials.is_set(candidate.changes) or command in trials.ruled_out:
        return False
    if trials.timed_out.count(command) > 1:
        return False
    if not evidence.has(command) and candidate.command in trials.timed_out:
        was_on_another_command = command not in trials.timed_out  # That one may have been the slow part.
        return may_have_stalled and (candidate.is_suspected or was_on_another_command)
    if not evidence.has(command):  # The best command has changed since its trial.
        command = candidate.command
        rival = candidate.rival
    if not evidence.has(command):
        return False
    if evidence.keeps_limits(rival) and evidence.runs_over_limits(command) > 1:
        return False
    highest_ratio = evidence.estimate(command, rival).at_most(DOUBT)
    rests_on_one_run = not (evidence.is_confirmed(command) and evidence.is_confirmed(rival))
    if may_have_stalled and rests_on_one_run and (candidate.is_suspected or not evidence.is_quiet()):
        highest_ratio *= STALL_FACTOR
    return highest_ratio > 1 + LEAST_GAIN


def leader(trials: Trials, candidates: Sequence[Candidate], errors: float) -> Candidate | None:
    """Give the fastest of the candidates that beat the best command by so many standard errors, if any does."""
    evidence = trials.evidence
    ahead = []
    for candidate in candidates:
        command = trials.best_with(candidate.changes)
        is_eligible = evidence.has(command) and command not in trials.ruled_out
        if is_eligible and evidence.beats(command, trials.best, errors=errors):
            ahead.append(candidate)
    return max(ahead, key=lambda candidate: evidence.speed(trials.best_with(candidate.changes)), default=None)


def look_again(trials: Trials, candidates: Sequence[Candidate], *, may_have_stalled: bool) -> None:
    """Run rounds until a candidate clearly leads, none could win, or the time is up. Keep the leader, if there is one.

    With `may_have_stalled`, even a clear loss is doubted if it rests on one run. That is worth its time only while
    there is no gain in hand.
    """
    if not trials.evidence.has(trials.original):  # No gain could be proven.
        return

    def is_in(candidate: Candidate) -> bool:
        return could_win(trials, candidate, may_have_stalled=may_have_stalled)

    for _ in range(MOST_ROUNDS):
        if not any(is_in(candidate) for candidate in candidates) or not trials.has_time_for(2):
            break
        trials.run({})
        for candidate in candidates:
            if is_in(candidate) and trials.has_time_for(1):
                trials.run(candidate.changes)
        if leader(trials, candidates, CLEAR_LEAD):
            break
    if winner := leader(trials, candidates, LEAST_LEAD):
        trials.keep(winner.changes)
