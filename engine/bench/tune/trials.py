"""Keeps the best command so far, and tries changes to it in the time that the proof does not need."""

from llmtop.engine.bench.tune.axes import Changes
from llmtop.engine.bench.tune.measuring import Score
from llmtop.engine.bench.tune.runner import TrialRunner
from llmtop.engine.bench.tune.server import NothingAnswered, NotLoaded, TooSlow, TrialFailed
from llmtop.engine.bench.tune.tuning_format import Trial, described, in_its_unit, masked
from llmtop.engine.bench.tune.usage import Command
from llmtop.engine.servers.llama_server import Props

PLANNED_PAIRS = 4  # of the proof, that time is kept back for
PLANNED_PAIRS_OF_REPLAYS = 12
CLEAR_GAIN = 0.3
PATIENCE = 3  # A trial may take this many times as long as that of the best command.
SPARE_SECONDS = 2  # It gets these besides, so that a very quick trial does not fail by a short delay.


class Trials:
    """The trials of one search, and the changes that they have led to."""

    def __init__(self, runner: TrialRunner) -> None:
        self.runner = runner
        self.evidence = runner.evidence
        self.original = runner.plan.command
        self.changes: Changes = {}  # from the user's command to the best
        self.rows: list[Trial] = []
        self.latest_rows: dict[Command, Trial] = {}
        self.timed_out: list[Command] = []  # with an entry for each time
        self.ruled_out: set[Command] = set()  # These crashed, were refused, or failed their proof.
        self.answered_nothing = False  # The user's command failed every request.

    @property
    def best(self) -> Command:
        """The best command so far."""
        return self.best_with({})

    def best_with(self, changes: Changes) -> Command:
        """Give the best command with some more changes."""
        return self.runner.usage.changed(self.original, self.changes | changes)

    def is_set(self, changes: Changes) -> bool:
        """Tell whether the best command already has these values. A switch that it lacks is "off"."""
        usage = self.runner.usage
        for flag, value in changes.items():
            absent = "" if usage.flags[flag].takes_value else "off"
            present = usage.value_in(self.best, flag) or absent
            if present != value:
                return False
        return True

    @property
    def trial_s(self) -> float:
        """The seconds that a trial is likely to take."""
        return self.evidence.seconds(self.best) if self.evidence.has(self.best) else self.runner.loading_s

    @property
    def left_s(self) -> float:
        """The seconds that are left for trials. Up to half of the budget is kept back for the proof.

        Replays are long and scatter more. Once one has a clear gain, its proof is worth more than further trials.
        """
        if not self.evidence.has(self.original):  # There is nothing to compare with.
            return self.runner.left_s
        pair_s = self.evidence.seconds(self.original) + self.trial_s
        is_replay = self.runner.plan.goal.shape is not None
        if is_replay and self.changes and self.evidence.beats(self.best, self.original, margin=CLEAR_GAIN):
            return self.runner.left_s - PLANNED_PAIRS_OF_REPLAYS * pair_s
        return self.runner.left_s - min(PLANNED_PAIRS * pair_s, self.runner.plan.budget_s / 2)

    def has_time_for(self, count: int) -> bool:
        """Tell whether so many more trials are likely to fit."""
        return count * self.trial_s <= self.left_s

    def add_row(self, changes: Changes, score: Score | None, seconds: float) -> Trial:
        """Note a trial for the report."""
        command = self.best_with(changes)
        trial = Trial(command=masked(command), value=score.value if score else None, changes=changes, seconds=seconds)
        if score:
            trial.ttft_ms = score.ttft_ms
            trial.tpot_ms = score.tpot_ms
            trial.is_within_limits = score.is_within_limits
        self.rows.append(trial)
        self.latest_rows[command] = trial
        return trial

    def run_original(self) -> Props:
        """Run the first trial, which profiles the user's own command, and give that server's properties."""
        props, score, seconds = self.runner.profile_original()
        if isinstance(score, Score):
            trial = self.add_row({}, score, seconds)
            trial.ratio = 1.0
        else:
            trial = self.add_row({}, None, seconds)
            trial.error = str(score)
        trial.was_kept = True
        self.answered_nothing = isinstance(score, NothingAnswered)
        return props

    def run(self, changes: Changes) -> Trial:
        """Measure the best command with some more changes. A trial that fails has an error and no value."""
        command = self.best_with(changes)
        best_speed = self.evidence.speed(self.best) if self.evidence.has(self.best) else None
        so_far = ""
        if best_speed:
            value, unit = in_its_unit(self.runner.plan.goal.objective, best_speed)
            so_far = f"; best so far {value:,.1f} {unit}"
        self.runner.show_progress(f"Trying {described(changes) or 'the best again'}{so_far}")
        patience_s = PATIENCE * self.trial_s + SPARE_SECONDS if best_speed else self.runner.left_s / 2
        began_s = self.runner.elapsed_s
        try:
            score = self.runner.measure(command, min(patience_s, self.left_s))
        except TrialFailed as error:
            if isinstance(error, TooSlow | NotLoaded):
                self.timed_out.append(command)
            else:
                self.ruled_out.add(command)
            trial = self.add_row(changes, None, self.runner.elapsed_s - began_s)
            trial.error = str(error)
            return trial
        trial = self.add_row(changes, score, self.runner.elapsed_s - began_s)
        trial.ratio = score.value / best_speed if best_speed else None
        return trial

    def keep(self, changes: Changes) -> None:
        """Make some changes that were tried a part of the best command."""
        self.latest_rows[self.best_with(changes)].was_kept = True
        self.changes = self.changes | changes

    def start_over(self) -> None:
        """Give up the best command for good, and go back to the user's own."""
        self.ruled_out.add(self.best)
        self.changes = {}
