"""All that a pane may know: the steps up to one token, and the user's choices. Live and replay look alike here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, takewhile

from llmtop.engine.analysis.diff import shared_partition
from llmtop.engine.analysis.memory import memory_use
from llmtop.engine.analysis.phases import latency, tokens_per_second, undisturbed
from llmtop.engine.analysis.report import Analysis, main_stretch
from llmtop.engine.analysis.report_format import MemoryUse, Phase, Report, Serving
from llmtop.engine.analysis.serving import serving
from llmtop.engine.analysis.totals import Totals
from llmtop.engine.records.header import Header
from llmtop.engine.records.readings import Counters, SystemLoad
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.stages import DEVICE_GRAPH, Stage
from llmtop.engine.records.steps import Step, of_phase
from llmtop.engine.stream.messages import Difference
from llmtop.tui.history import KEPT_STEPS, Entry, History
from llmtop.tui.palette import Palette
from llmtop.tui.recent import RECENT_NS, judge

WINDOW_STEPS = 256
WINDOW_READINGS = 120  # that figures and findings come from; graphs reach further back
ANALYSIS_LIFETIME_NS = 10 * 10**9  # Findings also depend on readings, so even an idle server's are renewed.
VERDICT_LIFETIME_NS = 2_500_000_000  # where it rests on steps, which are many


class Baseline:
    """A recording that each stage's time is compared with."""

    def __init__(self, recording: Recording) -> None:
        header, steps, _ = main_stretch(recording)
        self.totals = Analysis(header, steps).totals
        self.stages: Sequence[Stage] = ()
        # Stages that do the same work have the same key on both sides.
        self.keys_then: list[tuple[int | None, str]] = []
        self.keys_now: list[tuple[int | None, str]] = []

    def change(self, phase: str, now: Totals, members: list[int]) -> float | None:
        """Give the relative change in these stages' time a token, or None if the two sides fuse them differently."""
        then = self.totals.get(phase)
        if then is None or not then.tokens:
            return None
        if now.stages is not self.stages:
            self.stages = now.stages
            partition = shared_partition(then.stages, now.stages)
            self.keys_then = [(stage.layer, partition[stage.label]) for stage in then.stages]
            self.keys_now = [(stage.layer, partition[stage.label]) for stage in now.stages]
        wanted = {self.keys_now[member] for member in members}
        before = [number for number, key in enumerate(self.keys_then) if key in wanted]
        after = [number for number, key in enumerate(self.keys_now) if key in wanted]
        if len(after) != len(members) or not then.ns[before].sum():
            return None
        ns_now = now.ns[members].sum() / now.tokens
        ns_then = then.ns[before].sum() / then.tokens
        return float(ns_now / ns_then - 1)


class Window:
    """The figures of one model at one moment, worked out when a pane first asks."""

    def __init__(self, history: History, header: Header, earlier: "Window | None" = None) -> None:
        self.model = history.model
        self.everything = history.past()  # of all models
        self.past = self.everything
        if history.models:
            self.past = [entry for entry in self.everything if entry.step.model == self.model]
        self.header = self.past[-1].header if self.past else header
        self.stream = history.stream()
        self.is_in_the_past = history.cursor < history.length - 1
        self.final_report = None if self.is_in_the_past else history.whole_report  # at the end of a replay
        # A cached property is in `vars` once it has been worked out, and is then taken over while it holds.
        self.analysed_at_ns = self.now_ns
        if earlier and self.has_the_steps_of(earlier) and "analysis" in vars(earlier):
            self.analysis = earlier.analysis
            self.analysed_at_ns = earlier.analysed_at_ns
        self.judged_at_ns = self.now_ns
        if earlier and self.has_the_verdict_of(earlier) and "recent" in vars(earlier):
            self.recent = earlier.recent
            self.judged_at_ns = earlier.judged_at_ns

    def work_out_what_was_asked_of(self, earlier: "Window") -> None:
        """Run the analyses that the panes needed of the window before."""
        for name in ("analysis", "recent"):
            if name in vars(earlier):
                getattr(self, name)

    def has_the_verdict_of(self, earlier: "Window") -> bool:
        """Tell whether an earlier verdict on a server is fresh enough to stay on screen."""
        if not earlier.past or self.is_in_the_past or earlier.is_in_the_past or self.model != earlier.model:
            return False
        return self.state == earlier.state and 0 <= self.now_ns - earlier.judged_at_ns < VERDICT_LIFETIME_NS

    @property
    def is_watched(self) -> bool:
        """Whether the records are those of another program, which gets a verdict."""
        return "server" in self.header.provides

    @property
    def state(self) -> str | None:
        """The server's state at the latest reading, or None while it serves."""
        readings = self.stream.readings
        return readings[-1].server.state if readings and readings[-1].server else None

    @cached_property
    def recent(self) -> Analysis:
        """The analysis of a server's last seconds. That of its last steps may be of a time long past."""
        since_ns = self.now_ns - RECENT_NS
        if len(self.everything) == KEPT_STEPS:
            since_ns = max(since_ns, self.everything[0].step.start_ns)
        steps = [entry.step for entry in self.everything if entry.step.at_ns > since_ns - RECENT_NS]
        return judge(self.header, self.model, self.stream, steps, since_ns, self.now_ns)

    @property
    def judged(self) -> Report:
        """The report that the findings on screen come from. A server's replay ends on its whole recording's."""
        if self.is_watched and self.final_report:
            return self.final_report()
        return self.recent.report if self.is_watched else self.report

    def has_the_steps_of(self, earlier: "Window") -> bool:
        """Tell whether an earlier analysis still holds, as it does while an idle server only gives readings."""
        if not self.past or not earlier.past or self.now is not earlier.now:
            return False
        return 0 <= self.now_ns - earlier.analysed_at_ns < ANALYSIS_LIFETIME_NS

    @property
    def is_served(self) -> bool:
        """Whether the records are those of a server."""
        return "requests" in self.header.provides

    @cached_property
    def now_ns(self) -> int:
        """The time of the latest record."""
        latest = [entry.step.at_ns for entry in self.everything[-1:]]
        latest += [reading.at_ns for reading in self.stream.readings[-1:]]
        latest += [request.at_ns for request in self.stream.requests]
        return max(latest, default=0)

    @cached_property
    def memory(self) -> MemoryUse:
        """The use of memory, which is up to date even where the analysis is an earlier one."""
        return memory_use(self.header, self.steps, self.stream.readings[-WINDOW_READINGS:])

    @property
    def phases(self) -> list[str]:
        """The phases whose stages can be shown. A server may never run some, so only those that it ran are listed."""
        steps = self.analysis.steps
        return [phase for phase in steps if steps[phase] or not self.is_served]

    @property
    def now(self) -> Entry:
        """The step that is shown. A pane that needs steps is drawn only when there is one."""
        return self.past[-1]

    @cached_property
    def steps(self) -> list[Step]:
        """The last steps that share this one's settings, and the prefill that led to it."""
        if not self.past:
            return []
        alike = takewhile(lambda entry: entry.header.settings is self.header.settings, reversed(self.past))
        recent = [entry.step for entry in islice(alike, WINDOW_STEPS)][::-1]
        return [step for step in self.now.lead if step.start_ns < recent[0].start_ns] + recent

    @cached_property
    def analysis(self) -> Analysis:
        """The analysis of `steps`, with what other models and the readings tell of the same time."""
        if self.is_watched and not self.steps:
            return self.recent
        since_ns = self.steps[0].start_ns if self.steps else 0
        of_all_models = takewhile(lambda entry: entry.step.start_ns >= since_ns, reversed(self.everything))
        others = [entry.step for entry in of_all_models if entry.step.model != self.model]
        stream = replace(self.stream, steps=self.steps + others[::-1], readings=self.stream.readings[-WINDOW_READINGS:])
        return Analysis(self.header, self.steps, stream=stream, is_brief=True)

    @property
    def report(self) -> Report:
        return self.analysis.report

    @cached_property
    def decode(self) -> Phase:
        """The tokens, speed and latency of the report's decode phase, which need none of the work on stages."""
        steps = of_phase(self.steps, "decode")
        timed = undisturbed(self.header, steps)
        return Phase(
            tokens=sum(step.tokens for step in steps),
            tok_s=tokens_per_second(timed),
            latency_ms=latency(step.wall_ns / 1e6 for step in timed),
        )

    @cached_property
    def served(self) -> Serving:
        """The totals of the requests that the history holds."""
        return serving(self.stream, with_steps=False)

    @property
    def token(self) -> Step | None:
        """The step that is shown, if it generates a token."""
        return self.now.step if self.past and self.now.step.generates else None

    @cached_property
    def counters(self) -> list[Counters]:
        """The samples of the model's process. They are on the steps of llmtop's own loop, and else in readings."""
        on_steps = [entry.step.counters for entry in self.past if entry.step.counters]
        return on_steps or [reading.process for reading in self.stream.readings if reading.process]

    @cached_property
    def system_loads(self) -> list[SystemLoad]:
        """The samples of the whole machine, which come in the same two ways."""
        on_steps = [entry.step.surroundings for entry in self.past if entry.step.surroundings]
        return on_steps or [reading.system for reading in self.stream.readings if reading.system]

    @cached_property
    def run(self) -> list[Step]:
        """The steps of the present run."""
        same = takewhile(lambda entry: entry.step.run == self.now.step.run, reversed(self.past))
        return [entry.step for entry in same][::-1]

    @cached_property
    def speeds(self) -> list[Entry]:
        """The tokens that speeds are taken from, whatever their settings."""
        tokens = [entry for entry in self.past if entry.step.phase == "decode"]
        timed = undisturbed(self.header, [entry.step for entry in tokens])
        if len(timed) == len(tokens):
            return tokens
        kept = {id(step) for step in timed}
        return [entry for entry in tokens if id(entry.step) in kept]


class Glance(Window):
    """The newest records, with the analysis of a slightly older window. Only the quick panes are given one."""

    def __init__(self, history: History, header: Header, analysed: Window) -> None:
        super().__init__(history, header)
        self.analysed = analysed

    @property
    def report(self) -> Report:
        return self.analysed.report

    @property
    def judged(self) -> Report:
        return self.analysed.judged

    @cached_property
    def served(self) -> Serving:
        return self.analysed.served


@dataclass(frozen=True)
class Moment:
    """What a pane draws: a window, and the user's choices."""

    window: Window
    ahead: list[Entry]  # that have arrived after the selected token
    focus: str
    phase: str  # whose stages are shown
    baseline: Baseline | None
    palette: Palette
    can_step: bool = False  # a key turns stepping on and off
    is_stepping: bool = False
    differences: Mapping[int, Difference] = field(default_factory=dict)  # by request, with --show-prompts

    @property
    def how_to_step(self) -> str:
        """How to get the stages of the devices that are timed only as a whole, or nothing if there is none."""
        totals = self.totals
        ran = (stage for stage, calls in zip(totals.stages, totals.calls, strict=True) if calls)
        devices = ", ".join(sorted({stage.device for stage in ran if stage.name == DEVICE_GRAPH}))
        if not devices or any(step.is_stepped for step in totals.steps):
            return ""
        if self.is_stepping:
            return f"No {self.phase} pass here was stepped through on {devices}."
        return f"{'S' if self.can_step else '--trace-every N'} times the stages on {devices}."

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
        """What a pane says when the chosen phase has no stage times."""
        has_run = self.window.analysis.steps.get(self.phase)
        return (
            f"The {self.phase} steps here were not traced."
            if has_run
            else f"No {self.phase} step with these settings yet."
        )
