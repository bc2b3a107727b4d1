"""One of llmtop's engines, kept loaded in a process of its own until its turn comes.

The child sends `Loaded` once. Then it answers each `Run` with a `Sample`, and each `Turn` with a `TurnTime`.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, takewhile
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from llmtop.engine.bench.cells import Cell, Effective, Sample
from llmtop.engine.common.child import Child, Link
from llmtop.engine.common.errors import EngineError, LlmtopError
from llmtop.engine.common.progress import Progress
from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.profiling.spec import RunSpec
from llmtop.engine.records.descriptions import ModelInfo

if TYPE_CHECKING:
    from llmtop.engine.inference.profiling.loop import Loop


class Run(NamedTuple):
    """Asks for one whole run of the cell's load."""


class Turn(NamedTuple):
    """Asks for one more token, or for speech one more transcription. Or else for one more prompt."""

    is_prompt: bool = False


class Loaded(NamedTuple):
    """Says that the model is loaded and warmed up."""

    model: ModelInfo
    settings: Settings  # as they took effect
    version: str  # the engine's title and version
    depth_s: float | None  # that filling the context took; None without a depth


class TurnTime(NamedTuple):
    """Says how long a turn took."""

    wall_ns: int


Reply = TypeVar("Reply", Loaded, Sample, TurnTime)


def run_on(cores: list[int]) -> None:
    """Binds the calling thread to some cores, and with it the threads that it starts from now on."""
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)


def endless_turns(loop: "Loop", *, is_speech: bool) -> Iterator[TurnTime]:
    """Does one turn for each item that is taken, and begins a new run whenever the last one has ended."""
    while True:
        if is_speech:
            yield TurnTime(sum(step.wall_ns for step in loop.run()))
        else:
            for step in loop.run():
                if step.phase == "decode" and not (step.is_disturbed and loop.stepper.leaves_clean_passes):
                    yield TurnTime(step.wall_ns)


def time_a_prompt(loop: "Loop") -> TurnTime:
    """Begins a run, and leaves it after its prompt."""
    steps = takewhile(lambda step: step.phase != "decode", loop.run())
    return TurnTime(sum(step.wall_ns for step in steps if step.phase == "prefill"))


def measure_run(loop: "Loop") -> Sample:
    """Runs the load once, and returns its figures."""
    from llmtop.engine.analysis.report import Analysis

    header = loop.header(None)
    steps = list(loop.run())
    for step in steps:
        header = header.after(step)
    report = Analysis(header, steps).report
    traced_tokens = max(1, report.decode.traced_tokens)
    phases = (report.decode, *report.other_phases.values())
    return Sample(
        decode_tok_s=report.decode.tok_s,
        prefill_tok_s=report.prefill.tok_s,
        ttft_ms=report.ttft_ms,
        forward_tok_s=report.decode.forward_tok_s,
        peak_rss_mb=report.memory.peak_rss_mb,
        rtf=report.rtf,
        stage_ms={stage.name: stage.total_ms / traced_tokens for phase in phases for stage in phase.stages},
        matmul_ms=sum(stage.ms_per_token or 0 for stage in report.stages if stage.matmul),
    )


def serve(link: Link, request: RunSpec, cores: list[int]) -> None:
    """Loads the model in the child process, and answers commands until the parent closes the link."""
    run_on(cores)  # before the imports, which start threads
    from llmtop.engine.inference.profiling.opening import open_loop

    loop = open_loop(request, link.progress)
    # Stepping would slow one run's prefill.
    loop.stepper.traces_prefill = loop.backend.info.tracing_is_free and not loop.stepper.steps_devices
    loop.stepper.stops_if_not_finite = True  # the speed of a broken model must not win a comparison
    depth_ns = sum(step.wall_ns for step in loop.prepare() if step.phase == "depth")
    header = loop.header(None)
    version = f"{header.engine.title} {header.engine.version}"
    link.send(Loaded(header.model, header.settings, version, depth_s=depth_ns / 1e9 if depth_ns else None))

    turns = endless_turns(loop, is_speech=bool(request.load.audio))
    starting_cores = cycle(cores)
    while True:
        command: Run | Turn = link.receive()
        reply: Sample | TurnTime
        match command:
            case Run():
                reply = measure_run(loop)
            case Turn(is_prompt):
                if cores:
                    # Left alone, one side settles on the core of a busy neighbour, and the other side on a free one.
                    run_on([next(starting_cores)])
                    run_on(cores)
                reply = time_a_prompt(loop) if is_prompt else next(turns)
        loop.backend.rest()
        link.send(reply)


def effective_settings(settings: Settings) -> Effective:
    """Returns those settings of one of llmtop's engines that outside programs have too."""
    return Effective(
        threads=settings.threads,
        context=settings.context or None,
        batch=settings.batch or None,
        flash_attention=settings.flash_attention,
        cache_type=settings.cache_type,
        gpu_layers=settings.gpu_layers,
    )


class Resident:
    """Measures a cell on one of llmtop's engines, in a child process that may be bound to some cores."""

    def __init__(self, cell: Cell, progress: Progress, timeout: float, cores: list[int] | None = None) -> None:
        self.cell = cell
        self.timeout = timeout
        self.progress = progress
        self.child = Child(serve, cell.request, cores or [])
        try:
            with self.time_limit():
                loaded = self.receive(Loaded)
        except BaseException:
            self.close()
            raise
        cell.model = loaded.model
        cell.effective = effective_settings(loaded.settings)
        cell.version = loaded.version
        cell.depth_s = loaded.depth_s
        cell.includes = "the forward pass and sampling, timed in the process"

    @contextmanager
    def time_limit(self) -> Iterator[None]:
        """Kills the child if the block outlasts the timeout, and reports that as the cause of its death."""
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self.child.process.kill()

        watchdog = threading.Timer(self.timeout, expire)
        watchdog.daemon = True
        try:
            watchdog.start()
            yield
        except EngineError:
            if expired.is_set():
                raise EngineError(f"It took more than {self.timeout:g} s. Raise --timeout.") from None
            raise
        finally:
            watchdog.cancel()

    def receive(self, kind: type[Reply]) -> Reply:
        """Waits for the child's reply, and passes on its progress meanwhile."""
        reply = self.child.answer(self.progress)
        assert isinstance(reply, kind)
        return reply

    def run(self) -> Sample:
        """Runs the cell's load once."""
        with self.time_limit():
            self.child.send(Run())
            return self.receive(Sample)

    def turn(self, turn: Turn) -> int:
        """Returns the nanoseconds of one turn."""
        try:
            with self.time_limit():
                self.child.send(turn)
                return self.receive(TurnTime).wall_ns
        except LlmtopError as error:
            self.cell.error = str(error)
            raise

    def close(self) -> None:
        """Ends the child process."""
        self.child.close()
