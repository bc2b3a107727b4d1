"""One of llmtop's engines, kept loaded in a process of its own until its turn comes."""

import os
import threading
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

from engine.bench.cells import Cell, Sample
from engine.child import Child, Link
from engine.errors import EngineError
from engine.profiling.spec import RunSpec
from engine.progress import Progress

RUN, TURN = "run", "turn"


def run_on(cores: list[int]) -> None:
    """Binds the calling thread, and those that it starts from now on."""
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)


def serve(link: Link, request: RunSpec, cores: list[int]) -> None:
    run_on(cores)  # before any thread of the engine is started
    from engine.analysis.report import Analysis
    from engine.profiling.opening import open_loop

    loop = open_loop(request, link.progress)
    loop.stepper.traces_prefill = loop.backend.info.tracing_is_free  # or one run's prefill would be slowed
    steps = list(loop.prepare())
    link.send(loop.header(None))

    def turns() -> Iterator[int]:
        while True:
            if request.load.audio:
                yield sum(step.wall_ns for step in loop.run())
            else:
                yield from (step.wall_ns for step in loop.run() if step.phase == "decode")

    endless, starts = turns(), cycle(cores)
    while True:
        if link.receive() == TURN:
            # Left alone, one side settles on the core of a busy neighbour, and the other side on a free one.
            run_on([*islice(starts, 1)])
            run_on(cores)
            answer: Any = next(endless)
        else:
            header = loop.header(None)
            for step in (steps := list(loop.run())):
                header = header.after(step)
            report = Analysis(header, steps).report
            speeds = report.decode.tok_s, report.prefill.tok_s, report.ttft_ms, report.decode.forward_tok_s
            phases = (report.decode, *report.other_phases.values())
            stages = {
                row.name: row.total_ms / max(1, report.decode.traced_tokens) for phase in phases for row in phase.stages
            }
            matmuls = sum(row.ms_per_token or 0 for row in report.stages if row.matmul)
            answer = Sample(*speeds, report.memory.peak_rss_mb, report.rtf, stages, matmuls)
        loop.backend.rest()
        link.send(answer)


class Resident:
    def __init__(self, cell: Cell, progress: Progress, timeout: float, cores: list[int] | None = None) -> None:
        self.timeout, self.progress = timeout, progress
        self.child = Child(serve, cell.request, cores or [])
        try:
            header = self.ask(None)
        except BaseException:
            self.close()
            raise
        cell.model = header.model
        cell.settings = header.settings
        cell.version = f"{header.engine.title} {header.engine.version}"
        cell.includes = "the forward pass and sampling, timed in the process"

    def ask(self, command: str | None) -> Any:
        watchdog = threading.Timer(self.timeout, self.child.process.kill)
        watchdog.daemon = True
        try:
            if command != TURN:  # a turn is too short to start a thread for
                watchdog.start()
            if command:
                self.child.send(command)
            return self.child.answer(self.progress)
        except EngineError:
            if command != TURN and not watchdog.is_alive():
                raise EngineError(f"It took more than {self.timeout:g} s. Raise --timeout.") from None
            raise
        finally:
            watchdog.cancel()

    def run(self) -> Sample:
        sample: Sample = self.ask(RUN)
        return sample

    def turn(self) -> int:
        """The nanoseconds of one more token, or for speech of one more run."""
        return int(self.ask(TURN))

    def close(self) -> None:
        self.child.close()
