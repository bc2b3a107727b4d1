"""The first pass of the search, which tries one flag at a time on the best command so far."""

from llmtop.engine.bench.tune.axes import Axis, Changes, Facts, Skipped, asked_for, in_order, suspected_flags
from llmtop.engine.bench.tune.cache_axes import CACHE_AXES, advised, room_for_the_requests
from llmtop.engine.bench.tune.second_look import Candidate, look_again
from llmtop.engine.bench.tune.trials import Trials
from llmtop.engine.bench.tune.tuning_format import Trial
from llmtop.engine.common.errors import EngineError

SURE_GAIN = 0.2  # Below it, both commands are run again before a gain is believed.
CLEAR_LOSS = 0.85  # A trial with less than this share of the best speed ends a slope.


class Sweep:
    """Goes through the axes, and remembers what it tried and what it left out."""

    def __init__(self, trials: Trials) -> None:
        self.trials = trials
        self.plan = trials.runner.plan
        self.usage = trials.runner.usage
        self.kept = {name for flag in self.plan.kept for name in self.usage.flags[flag].names}
        self.candidates: list[Candidate] = []
        self.skipped: dict[str, str] = {}

    def run(self) -> None:
        """Profile the user's command, and then try the flags of --try, and then those that the profile suggests."""
        props = self.trials.run_original()
        report = self.trials.runner.report
        facts = Facts(self.usage, self.plan.command, self.plan.goal, props, report, self.usage.has_gpu())
        if self.trials.answered_nothing:
            self.make_room(facts)
            return
        suspected = {
            name for flag in suspected_flags(facts) if flag in self.usage.flags for name in self.usage.flags[flag].names
        }
        asked = {name for flag in self.plan.tried for name in self.usage.flags[flag].names}
        for flag, values in self.plan.tried.items():
            self.try_axis(asked_for(facts, flag, values), is_suspected=flag in suspected)
        is_replay = self.plan.goal.shape is not None
        for advice in advised(facts) if is_replay else ():
            if advice.flag not in asked:
                self.try_axis(advice, is_suspected=True)
        for make_axis in (*(CACHE_AXES if is_replay else ()), *in_order(facts)):
            axis = make_axis(facts._replace(command=self.trials.best))
            if axis.flag not in asked:
                self.try_axis(axis, is_suspected=axis.flag in suspected)

    def make_room(self, facts: Facts) -> None:
        """Find a command that answers at all. The search ends there, since it has nothing to compare with."""
        self.try_axis(room_for_the_requests(facts), is_suspected=False)
        if not self.trials.changes:
            remedy = "Mend that first, most often with a larger -c. `llmtop bench URL` names the failures"
            raise EngineError(f"Your own command could not be measured: every request failed. {remedy}.")

    def try_axis(self, axis: Axis | Skipped, *, is_suspected: bool) -> None:
        """Try each candidate of one flag, or note why it is left out."""
        if isinstance(axis, Skipped):
            self.skipped[axis.flag] = axis.reason
            return
        before = self.trials.best
        candidates = []
        for changes in axis.candidates:
            if not changes.keys() <= self.usage.flags.keys():
                self.skipped[axis.flag] = "this binary does not have it"
            elif not self.kept.isdisjoint(changes):
                self.skipped[axis.flag] = "--keep fixes it, or a flag that must go with it"
            elif self.trials.is_set(changes) or self.trials.best_with(changes) in self.trials.latest_rows:
                continue
            elif not self.trials.has_time_for(1):
                self.skipped[axis.flag] = "the budget ran out"
            else:
                candidates.append(Candidate(changes, self.trials.best_with(changes), before, is_suspected))
                trial = self.attempt(changes)
                if axis.is_a_slope and ends_a_slope(trial, is_suspected=is_suspected):
                    break
        self.candidates += candidates
        if is_suspected:  # This cannot wait, since the budget may run out, and the later axes build on the outcome.
            look_again(self.trials, candidates, may_have_stalled=self.trials.best == before)

    def attempt(self, changes: Changes) -> Trial:
        """Try one candidate, and keep it if it is better. A small gain must hold after fresh runs of both."""
        trials = self.trials
        evidence = trials.evidence
        command = trials.best_with(changes)
        trial = trials.run(changes)
        if trial.error:
            return trial
        if not evidence.has(trials.best) or evidence.beats(command, trials.best, margin=SURE_GAIN):
            trials.keep(changes)
        elif evidence.beats(command, trials.best) and trials.has_time_for(2):
            # The best command may have been unlucky, or the candidate lucky.
            trials.run({})
            repeat = trials.run(changes)
            if not repeat.error and evidence.beats(command, trials.best):
                trials.keep(changes)
            return repeat
        return trial


def ends_a_slope(trial: Trial, *, is_suspected: bool) -> bool:
    """Tell whether the candidates further down a slope are not worth a trial. One loss does not outweigh a finding."""
    if trial.ratio is None:
        return False
    return trial.was_kept or (trial.ratio < CLEAR_LOSS and not is_suspected)
