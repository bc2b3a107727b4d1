"""The search: one flag at a time from the user's own command, and then a fresh comparison of the winner with it."""

import math
import os
import random
import statistics
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from engine.analysis.results import Report
from engine.bench.paired import from_logarithms
from engine.bench.tune.answers import Answers, are_the_same, ask_for_answers
from engine.bench.tune.axes import Axis, Changes, Facts, Skipped, asked_for, in_order
from engine.bench.tune.measuring import Goal, Meter, Score
from engine.bench.tune.profiling import probe_variables, profiled
from engine.bench.tune.results import Gain, Measured, Trial, Tuning, described
from engine.bench.tune.server import OWN_TO_THE_REAL_SERVER, TooSlow, TrialFailed, trial_server
from engine.bench.tune.usage import Command, Usage, program_words
from engine.errors import EngineError, InputError
from engine.machine import this_machine
from engine.progress import Progress
from engine.redaction import MASK, redacted
from engine.servers.commands import KEY_NAME, hide_keys, unwrapped
from engine.servers.llama_server import Props

LEAST_GAIN = 0.03  # for which a change is kept, and a winner is called faster
SURE_GAIN = 0.2  # Below it, a trial is repeated before it is believed.
CLEAR_LOSS = 0.85  # A trial with less than this share of the best speed ends a slope.
FEWEST_PAIRS = 3  # of the comparison at the end
MOST_PAIRS = 10
PLANNED_PAIRS = 4  # that time is kept back for
DECODE_SHARE = 0.04  # of the budget, that the user's command may spend on the answers of one round
PATIENCE = 3  # A trial may take this many times as long as that of the best command.
SPARE_SECONDS = 2  # It gets these besides, so that a very quick trial does not fail by a short delay.


class Plan(NamedTuple):
    """What `llmtop tune` was asked for."""

    command: Command
    goal: Goal
    budget_s: float
    tried: Mapping[str, Sequence[str]]  # further axes
    kept: Sequence[str]  # flags that stay as they are


def masked(command: Command) -> list[str]:
    """Hide the keys in a command. All else stays, so that it can be pasted."""
    words = []
    for previous, word in pairwise(("", *command)):
        is_key = previous.startswith("-") and KEY_NAME.search(previous)
        words.append(MASK if is_key else redacted(word))
    return words


def check_flags(plan: Plan, usage: Usage) -> None:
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


def is_proven(gain: Gain) -> bool:
    """Tell whether the fresh pairs show a gain that is worth a change."""
    if gain.ratio is None or gain.interval is None or len(gain.winner_samples) < FEWEST_PAIRS:
        return False
    return gain.interval[0] > 1 and gain.ratio > 1 + LEAST_GAIN


def is_hopeless(gain: Gain) -> bool:
    """Tell whether further pairs are unlikely to prove a gain."""
    return len(gain.winner_samples) >= FEWEST_PAIRS and (gain.ratio or 0) <= 1 + LEAST_GAIN


class Search:
    """Keeps the best command so far, and the time that is left."""

    def __init__(self, plan: Plan, progress: Progress) -> None:
        self.plan = plan
        self.progress = progress
        self.began_at = time.monotonic()
        self.deadline = self.began_at + plan.budget_s
        hide_keys(*unwrapped(plan.command, os.environ))  # With env before it, a key may be among the words.
        program = program_words(plan.command)
        if not program:
            raise InputError(
                "The command must begin with the program, as in: llmtop tune -- llama-server -m model.gguf"
            )
        self.usage = Usage(program)
        check_flags(plan, self.usage)
        self.kept = {name for flag in plan.kept for name in self.usage.flags[flag].names}
        self.meter = Meter(plan.goal)
        self.trials: list[Trial] = []
        self.skipped: dict[str, str] = {}
        self.notes: list[str] = []
        self.report: Report | None = None
        self.changes: Changes = {}  # from the user's command to the best
        self.best: Score | None = None
        self.baseline: Score | None = None  # of the user's own command; None if that was too slow to measure
        self.baseline_seconds = 0.0
        self.best_seconds = 0.0
        self.context = 0  # that each request gets from the user's command
        self.answers: dict[Command, Answers] = {}
        self.gain = Gain()
        self.same_answers: bool | None = None

    @property
    def best_command(self) -> Command:
        return self.usage.changed(self.plan.command, self.changes)

    def show_progress(self, what: str) -> None:
        best = f"; best so far {self.best.value:,.1f} tok/s" if self.best else ""
        self.progress(what + best, int(time.monotonic() - self.began_at), math.ceil(self.plan.budget_s))

    def measure(self, command: Command, deadline: float, *, with_answers: bool = False) -> Score:
        """Start a fresh server and score it. A command may not win by giving each request less context."""
        with trial_server(self.usage, command, deadline) as server:
            context = server.props.default_generation_settings.n_ctx
            if context < self.context:
                raise TrialFailed(f"each request would get a context of {context:,}, and not {self.context:,}")
            score = self.meter.measure(server, deadline)
            if with_answers:
                self.answers[command] = ask_for_answers(server, deadline)
            return score

    def profile_original(self) -> Props:
        """Run the user's own command under the probe. Later trials run without it."""
        command = self.plan.command
        server_words, _ = unwrapped(command, os.environ)
        variables = probe_variables(server_words[0], self.progress)
        self.show_progress("Profiling your command")
        began_at = time.monotonic()
        deadline = (began_at + self.deadline) / 2
        too_slow = None
        try:
            with trial_server(self.usage, command, deadline, variables) as server:
                loading_s = time.monotonic() - began_at
                with profiled(server.url) as profile:
                    began_at = time.monotonic()
                    try:
                        self.meter.shorten_answers(server, DECODE_SHARE * self.plan.budget_s, deadline)
                        self.baseline = self.meter.measure(server, deadline)
                        self.best = self.baseline
                    except TooSlow as error:
                        too_slow = str(error)
                    self.baseline_seconds = loading_s + time.monotonic() - began_at
        except TrialFailed as error:
            remedy = "Check that it starts by itself, or give a lighter load or a larger --budget"
            raise EngineError(f"Your own command could not be measured: {str(error).rstrip('.')}. {remedy}.") from None
        self.report = profile.report()
        self.context = server.props.default_generation_settings.n_ctx
        self.best_seconds = self.baseline_seconds if self.baseline else loading_s
        trial = self.add_trial({}, command, self.baseline, self.baseline_seconds)
        trial.was_kept = True
        trial.error = too_slow
        return server.props

    def add_trial(self, changes: Changes, command: Command, score: Score | None, seconds: float) -> Trial:
        """Note a trial for the report, with its ratio to the best command so far."""
        trial = Trial(command=masked(command), value=score.value if score else None, changes=changes, seconds=seconds)
        if score:
            trial.ratio = score.value / self.best.value if self.best else None
            trial.ttft_ms = score.ttft_ms
            trial.tpot_ms = score.tpot_ms
            trial.is_within_limits = score.is_within_limits
        self.trials.append(trial)
        return trial

    @property
    def search_ends_at(self) -> float:
        """When the last trial must end. Up to half of the budget is kept back for the comparison at the end."""
        if self.baseline is None:  # There is nothing to compare with.
            return self.deadline
        comparison_s = PLANNED_PAIRS * (self.baseline_seconds + self.best_seconds)
        return self.deadline - min(comparison_s, self.plan.budget_s / 2)

    def run_trial(self, changes: Changes) -> tuple[Trial, Score | None]:
        """Measure the best command with some more changes. A trial that fails has an error and no score."""
        command = self.usage.changed(self.plan.command, self.changes | changes)
        self.show_progress("Trying " + (described(changes) or "the best again"))
        began_at = time.monotonic()
        patience_s = PATIENCE * self.best_seconds + SPARE_SECONDS if self.best else (self.deadline - began_at) / 2
        try:
            score = self.measure(command, min(began_at + patience_s, self.search_ends_at))
        except TrialFailed as error:
            trial = self.add_trial(changes, command, None, time.monotonic() - began_at)
            trial.error = str(error)
            return trial, None
        return self.add_trial(changes, command, score, time.monotonic() - began_at), score

    def attempt(self, changes: Changes) -> Trial:
        """Try one candidate, and keep it if it is better. A small gain must hold against a fresh run of the best."""
        trial, score = self.run_trial(changes)
        if score is None or (self.best and not score.beats(self.best, LEAST_GAIN)):
            return trial
        if self.best and not score.beats(self.best, SURE_GAIN):
            _, again = self.run_trial({})
            if again is None or not score.beats(again, LEAST_GAIN):
                self.best = again or self.best
                return trial
        trial.was_kept = True
        self.changes |= changes
        self.best = score
        self.best_seconds = trial.seconds
        return trial

    def is_set(self, changes: Changes) -> bool:
        """Tell whether the best command already has these values. A switch that it lacks is "off"."""
        for flag, value in changes.items():
            absent = "" if self.usage.flags[flag].takes_value else "off"
            present = self.usage.value_in(self.best_command, flag) or absent
            if present != value:
                return False
        return True

    def try_axis(self, axis: Axis | Skipped) -> None:
        """Try each candidate of one flag, or note why it is left out."""
        if isinstance(axis, Skipped):
            self.skipped[axis.flag] = axis.reason
            return
        for changes in axis.candidates:
            if not changes.keys() <= self.usage.flags.keys():
                self.skipped[axis.flag] = "this binary does not have it"
            elif not self.kept.isdisjoint(changes):
                self.skipped[axis.flag] = "--keep fixes it, or a flag that must go with it"
            elif self.is_set(changes):
                continue
            elif time.monotonic() + self.best_seconds > self.search_ends_at:
                self.skipped[axis.flag] = "the budget ran out"
            else:
                trial = self.attempt(changes)
                if axis.is_a_slope and trial.ratio and (trial.was_kept or trial.ratio < CLEAR_LOSS):
                    return

    def explore(self) -> None:
        """Profile the user's command, and then try the flags of --try, and then those that the profile suggests."""
        props = self.profile_original()
        facts = Facts(self.usage, self.plan.command, self.plan.goal, props, self.report, self.usage.has_gpu())
        asked = {name for flag in self.plan.tried for name in self.usage.flags[flag].names}
        for flag, values in self.plan.tried.items():
            self.try_axis(asked_for(facts, flag, values))
        for make_axis in in_order(facts):
            axis = make_axis(facts._replace(command=self.best_command))
            if axis.flag not in asked:
                self.try_axis(axis)

    def compare(self) -> None:
        """Measure the winner against the original, each in a fresh server, in pairs of random order."""
        sides = [(self.plan.command, self.gain.baseline_samples), (self.best_command, self.gain.winner_samples)]
        logarithms: list[float] = []
        pair_s = self.baseline_seconds + self.best_seconds
        while len(logarithms) < MOST_PAIRS and time.monotonic() + pair_s < self.deadline:
            self.show_progress(f"Comparing the winner with your command, pair {len(logarithms) + 1}")
            began_at = time.monotonic()
            values = {}
            for command, _ in random.sample(sides, 2):
                needs_answers = command not in self.answers
                values[command] = self.measure(command, self.deadline, with_answers=needs_answers).value
            pair_s = time.monotonic() - began_at
            for command, samples in sides:
                samples.append(values[command])
            logarithms.append(math.log(values[self.best_command] / values[self.plan.command]))
            gain = from_logarithms(logarithms)
            self.gain.ratio = gain.ratio
            self.gain.interval = gain.interval
            self.same_answers = are_the_same(self.answers[self.plan.command], self.answers[self.best_command])
            if not self.same_answers or is_proven(self.gain) or is_hopeless(self.gain):
                return

    def why_no_change(self) -> list[str]:
        """Explain a winner of the search that is not recommended."""
        changes = described(self.changes)
        if self.same_answers is False:
            return [f"With {changes} the answers differ from your command's, so that is not recommended."]
        if self.best and not self.best.is_within_limits:
            return ["No command that was tried keeps the latency limit."]
        if self.trials and self.baseline is None:
            found = f"With {changes} it did. Tune again from there, or give" if changes else "Give"
            return [f"Your command did not finish the load in time. {found} a lighter load or a larger --budget."]
        if not changes:
            return []
        if self.baseline and not self.baseline.is_within_limits:
            return [f"Your command breaks the latency limit. With {changes} it was kept, at no proven gain in speed."]
        if len(self.gain.winner_samples) < FEWEST_PAIRS:
            return [f"The search favoured {changes}, but ended before it could prove a gain."]
        return [f"The search favoured {changes}, but fresh runs did not prove a gain."]

    def result(self, *, interrupted: bool) -> Tuning:
        """Give the outcome so far. The winner is recommended only if it is proven, agrees, and keeps the limits."""
        gain = self.gain
        goal = self.meter.goal
        keeps_limits = self.best is not None and self.best.is_within_limits
        is_faster = is_proven(gain) and self.same_answers is True and keeps_limits
        notes = list(self.notes)
        if not is_faster:
            notes += self.why_no_change()
        if goal.output_tokens < self.plan.goal.output_tokens:
            notes.append(f"To fit the budget, every answer was cut to {goal.output_tokens} tokens.")
        value = self.baseline.value if self.baseline else None
        if gain.baseline_samples:  # These ran without the probe, beside the winner's.
            value = statistics.geometric_mean(gain.baseline_samples)
        baseline = Measured(command=masked(self.plan.command), value=value)
        best = baseline
        if is_faster:
            best = Measured(command=masked(self.best_command), value=statistics.geometric_mean(gain.winner_samples))
        return Tuning(
            objective=goal.objective,
            output_tokens=None if goal.jobs else goal.output_tokens,
            verdict="faster" if is_faster else "no change",
            baseline=baseline,
            best=best,
            gain=gain,
            trials=self.trials,
            changes=self.changes if is_faster else {},
            same_answers=self.same_answers,
            findings=self.report.findings if self.report else [],
            skipped=self.skipped,
            machine=this_machine(),
            seconds=time.monotonic() - self.began_at,
            notes=notes,
            interrupted=interrupted,
        )


def tune(plan: Plan, progress: Progress) -> Tuning:
    """Search within the budget. Ctrl-C keeps the trials so far."""
    search = Search(plan, progress)
    try:
        search.explore()
        if search.baseline and search.best_command != plan.command:
            search.compare()
    except TrialFailed as error:
        search.notes.append(f"The comparison at the end stopped early, because {error}.")
    except KeyboardInterrupt:
        return search.result(interrupted=True)
    return search.result(interrupted=False)
