"""llmtop's own loop as a producer of records."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count

from llmtop.engine.common.progress import Progress
from llmtop.engine.common.settings import ENOUGH_RUNS
from llmtop.engine.inference.profiling.opening import open_loop
from llmtop.engine.inference.profiling.spec import RunSpec
from llmtop.engine.inference.profiling.yardstick import YardstickProcess, has_room_beside
from llmtop.engine.meters.peaks import known_peaks, peaks_for
from llmtop.engine.meters.system import SystemMeter
from llmtop.engine.records.descriptions import Peaks
from llmtop.engine.records.steps import Changes, Step
from llmtop.engine.stream.messages import Command, NewPrompt, Notice, OneStep, Pause, SetThreads

LONGEST_DECODE_WITHOUT_PEAKS_NS = 3_000_000_000
SHORT_ANSWER_TOKENS = 256


class LoopProducer:
    """Loads a model, and runs its prompt as often as the spec asks."""

    def __init__(self, spec: RunSpec, progress: Progress) -> None:
        self.spec = spec
        self.progress = progress
        self.loop = open_loop(spec, progress)
        self.has_typed_prompt = self.is_only_watched and spec.load.prompt is not None
        peaks = self.first_peaks()
        self.owes_peaks = peaks is None
        self.header = self.loop.header(peaks)
        self.obeys: frozenset[type[Command]] = frozenset({Pause, OneStep, SetThreads})
        if spec.load.audio is None:
            self.obeys |= {NewPrompt}
        self.finished = False
        self.rest_seconds = 0.0
        self.paused = False
        self.tokens_granted = 0  # that may be decoded although it is paused
        self.changes: Changes | None = None  # that the next step announces
        self.file_is_intact = True
        self.numbers_are_finite = True
        self.preparation = self.loop.prepare(
            briefly=self.is_only_watched and self.loop.asked_settings.engine == "numpy"
        )
        self.steps = self.all_steps()

    @property
    def is_waiting(self) -> bool:
        return self.finished or (self.paused and self.tokens_granted == 0)

    @property
    def is_only_watched(self) -> bool:
        """Whether this is an endless run on screen, where an early first token counts more than the first figures."""
        return self.spec.interactive and self.spec.load.runs is None and self.spec.record is None

    @contextmanager
    def yardstick_process(self) -> Iterator[YardstickProcess | None]:
        """Provide the fixed work, for a recording that `diff` can judge by it. It cannot feel a GPU's speed."""
        is_wanted = self.spec.record and (self.spec.load.runs or 0) >= ENOUGH_RUNS
        if not is_wanted or self.header.engine.device or not has_room_beside(self.header.model.weight_bytes):
            yield None
            return
        with closing(YardstickProcess()) as process:
            self.loop.system_meter = SystemMeter(own_seconds=process.cpu_seconds_with_caller)
            yield process

    def first_peaks(self) -> Peaks | None:
        """Give the header's peaks. Measuring takes seconds, so an endless run on screen puts it off."""
        spec = self.spec
        if self.is_only_watched and not spec.measure_peaks:
            return known_peaks(self.loop.backend.settings.threads)
        return self.peaks(again=spec.measure_peaks)

    def peaks(self, *, again: bool = False) -> Peaks:
        """Find or measure the peaks for the present threads. The model stands still meanwhile."""
        peaks = peaks_for(self.loop.backend.settings.threads, self.progress, again=again)
        self.loop.system_meter.read_clocks()  # or the measuring process would count as another program's load
        return peaks

    def announce_owed_peaks(self) -> None:
        """Let the next step bring the peaks that the header lacks."""
        if self.owes_peaks:
            self.changes = Changes(peaks=self.peaks())
            self.owes_peaks = False

    def all_steps(self) -> Iterator[Step]:
        """Give what is left of the preparation, and then every run."""
        # `yield from` would close the preparation when a new prompt replaces this generator.
        while (step := next(self.preparation, None)) is not None:
            yield step
        with self.yardstick_process() as process:
            yield from self.all_runs(process)

    def all_runs(self, process: YardstickProcess | None) -> Iterator[Step]:
        """Give the steps of every run. A run's first one brings the fixed work. Endless runs stop at a short answer."""
        runs = self.spec.load.runs
        for _ in count() if runs is None else range(runs):
            decode_ns = 0
            tokens = 0
            yardstick = process.measure() if process else None
            for step in self.loop.run():
                step.yardstick = yardstick
                yardstick = None
                yield step
                if step.phase == "decode":
                    decode_ns += step.wall_ns
                    tokens += 1
                if decode_ns > LONGEST_DECODE_WITHOUT_PEAKS_NS:
                    self.announce_owed_peaks()
            self.announce_owed_peaks()
            is_to_be_read = runs is None and self.has_typed_prompt and tokens < SHORT_ANSWER_TOKENS
            if is_to_be_read and self.changes is None:  # New peaks need one more run, whose first step brings them.
                return

    def run_again(self) -> None:
        """Go on with an endless run that stopped after a short answer."""
        if self.finished and self.spec.load.runs is None:
            self.steps = self.all_steps()
            self.finished = False

    def produce(self) -> Iterator[Step | Notice]:
        """Take one step and yield it, followed by any warning that it gives cause for."""
        step = next(self.steps, None)
        if step is None:
            self.finished = True
            return
        if step.phase == "decode" and self.tokens_granted > 0:
            self.tokens_granted -= 1
        if self.changes:
            self.changes.stages = step.changes.stages if step.changes else []
            step.changes = self.changes
            self.changes = None
        yield step
        if step.not_finite and self.numbers_are_finite:
            self.numbers_are_finite = False
            yield Notice(step.not_finite.message)
        if step.surroundings and self.file_is_intact and self.loop.file.is_overwritten():
            self.file_is_intact = False
            yield Notice(f"{self.loop.file.path} changed while in use, so tokens may be wrong. Start again.")

    def obey(self, command: Command) -> None:
        """Carry out a command from the dashboard, between two steps."""
        match command:
            case Pause(paused):
                self.paused = paused
                self.tokens_granted = 0
                if not paused:
                    self.run_again()
            case OneStep():
                self.paused = True
                self.tokens_granted += 1
                self.run_again()
            case NewPrompt(prompt):
                self.loop.set_prompt(prompt)
                self.has_typed_prompt = True
                self.steps = self.all_steps()
                self.finished = False
            case SetThreads(threads) if threads != self.loop.backend.settings.threads:
                self.loop.backend.set_threads(threads)
                self.changes = Changes(settings=self.loop.backend.settings, peaks=self.peaks())
                self.owes_peaks = False
                self.run_again()
