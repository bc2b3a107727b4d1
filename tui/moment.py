"""All that a pane may know: the steps up to one token, and the user's choices. Live and replay look alike here."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile

from engine.analysis.diff import shared_partition
from engine.analysis.phases import undisturbed
from engine.analysis.report import Analysis, main_stretch
from engine.analysis.results import Report
from engine.analysis.totals import Totals
from engine.records.header import Header
from engine.records.recording import Recording
from engine.records.stages import Stage
from engine.records.steps import Step
from tui.history import Entry
from tui.palette import Palette

WINDOW_STEPS = 256


class Baseline:
    def __init__(self, recording: Recording) -> None:
        header, steps, _ = main_stretch(recording)
        self.totals = Analysis(header, steps).totals
        self.stages: Sequence[Stage] = ()
        self.keys: list[list[tuple[int | None, str]]] = []  # for each side, of each stage

    def change(self, phase: str, now: Totals, members: list[int]) -> float | None:
        """Of these stages' time for a token. Where the two sides fuse stages differently, there is none."""
        then = self.totals.get(phase)
        if then is None or not then.tokens:
            return None
        if now.stages is not self.stages:
            self.stages = now.stages
            partition = shared_partition(then.stages, now.stages)
            self.keys = [[(s.layer, partition[s.label]) for s in side.stages] for side in (then, now)]
        wanted = {self.keys[1][member] for member in members}
        before, after = ([number for number, key in enumerate(keys) if key in wanted] for keys in self.keys)
        if len(after) != len(members) or not then.ns[before].sum():
            return None
        return float(now.ns[members].sum() / now.tokens / (then.ns[before].sum() / then.tokens) - 1)


class Window:
    """The figures of one moment, worked out when a pane first asks."""

    def __init__(self, past: list[Entry]) -> None:
        self.past, self.now = past, past[-1]
        self.header: Header = self.now.header

    @cached_property
    def steps(self) -> list[Step]:
        """The last steps that share this one's settings, and the prefill that led to it."""
        alike = takewhile(lambda entry: entry.header.settings is self.header.settings, reversed(self.past))
        recent = [entry.step for entry in islice(alike, WINDOW_STEPS)][::-1]
        return [step for step in self.now.lead if step.start_ns < recent[0].start_ns] + recent

    @cached_property
    def analysis(self) -> Analysis:
        return Analysis(self.header, self.steps)

    @property
    def report(self) -> Report:
        return self.analysis.report

    @property
    def token(self) -> Step | None:
        return self.now.step if self.now.step.phase == "decode" else None

    @cached_property
    def run(self) -> list[Step]:
        same = takewhile(lambda entry: entry.step.run == self.now.step.run, reversed(self.past))
        return [entry.step for entry in same][::-1]

    @cached_property
    def speeds(self) -> list[Entry]:
        """The tokens that speeds are taken from, whatever their settings."""
        tokens = [entry for entry in self.past if entry.step.phase == "decode"]
        kept = {id(step) for step in undisturbed(self.header, [entry.step for entry in tokens])}
        return [entry for entry in tokens if id(entry.step) in kept]


@dataclass(frozen=True)
class Moment:
    window: Window
    ahead: list[Entry]  # that have arrived after the selected token
    focus: str
    phase: str  # whose stages are shown
    baseline: Baseline | None
    palette: Palette

    @property
    def totals(self) -> Totals:
        totals = self.window.analysis.totals
        return totals.get(self.phase) or Totals(self.window.header.stages, [])

    @property
    def scope(self) -> str:
        """What the stage figures cover, for a pane's lower border."""
        traced = "" if self.window.header.engine.tracing_is_free else " traced"
        unit = "frames" if self.phase in ("mel", "encode") else "tokens"
        return f"{self.phase} · last {self.totals.tokens:,}{traced} {unit}"

    @property
    def nothing_traced(self) -> str:
        has_run = self.window.analysis.steps.get(self.phase)
        return (
            f"The {self.phase} steps here were not traced."
            if has_run
            else f"No {self.phase} step with these settings yet."
        )
