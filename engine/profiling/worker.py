"""The worker process: runs the loop, writes the recording, and obeys commands between steps."""

import time
from collections import deque
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path

from engine.child import Link
from engine.errors import InputError
from engine.profiling.messages import (
    Command,
    Finished,
    NewPrompt,
    Notice,
    OneStep,
    Pause,
    Ready,
    Record,
    RecordingTo,
    RunSpec,
    SetThreads,
)
from engine.profiling.opening import open_loop
from engine.profiling.peaks import peaks_for
from engine.records.descriptions import Peaks
from engine.records.recording import Recorder
from engine.records.steps import Changes, Step

BACKLOG_STEPS = 4096  # that a recording begun in mid-run reaches back
SECONDS_BETWEEN_FLUSHES = 0.1  # each one wakes the parent, which then competes for a core


class Worker:
    def __init__(self, link: Link, request: RunSpec) -> None:
        self.link, self.request = link, request
        self.loop = open_loop(request, link.progress)
        self.header = self.loop.header(self.peaks(again=request.measure_peaks))  # as of the backlog's first step
        self.backlog: deque[Step] = deque()
        self.recorder: Recorder | None = None
        self.changes: Changes | None = None
        self.paused = self.finished = False
        self.file_is_intact = True
        self.tokens_granted, self.flushed_at = 0, 0.0
        self.preparation = self.loop.prepare()
        self.steps = self.all_steps()

    def peaks(self, *, again: bool = False) -> Peaks:
        return peaks_for(self.loop.backend.settings.threads, self.link.progress, again=again)

    def all_steps(self) -> Iterator[Step]:
        runs = count() if self.request.load.runs is None else range(self.request.load.runs)
        return chain(
            iter(lambda: next(self.preparation, None), None), chain.from_iterable(self.loop.run() for _ in runs)
        )

    def record(self, path: Path | None) -> None:
        if self.recorder:
            self.recorder.close()
        self.recorder = None
        try:
            if path:
                recorder = Recorder(path, self.header)
                if recorder.earlier:
                    self.link.send(Notice(f"{path} existed, and is kept as {recorder.earlier}."))
                dropped = [
                    step for step in self.loop.setup if self.backlog and step.start_ns < self.backlog[0].start_ns
                ]
                for step in chain(dropped, self.backlog):
                    recorder.add(step)
                self.recorder = recorder
        finally:
            self.link.send(RecordingTo(path if self.recorder else None))

    def obey(self, command: Command) -> None:
        match command:
            case Pause(paused):
                self.paused, self.tokens_granted = paused, 0
            case OneStep():
                self.paused = True
                self.tokens_granted += 1
            case NewPrompt(prompt):
                self.loop.set_prompt(prompt)
                self.steps, self.finished = self.all_steps(), False
            case SetThreads(threads) if threads != self.loop.backend.settings.threads:
                self.loop.backend.set_threads(threads)
                self.changes = Changes(self.loop.backend.settings, self.peaks())
            case Record(path):
                self.record(path)
        self.link.send(Ready())

    def publish(self, step: Step) -> None:
        if self.changes:
            self.changes.stages = step.changes.stages if step.changes else []
            step.changes, self.changes = self.changes, None
        self.backlog.append(step)
        if len(self.backlog) > BACKLOG_STEPS:
            self.header = self.header.after(self.backlog.popleft())
        try:
            if self.recorder:
                self.recorder.add(step)
        except InputError:
            self.record(None)
            raise
        finally:  # only now, so that whatever was on screen is in the recording
            flush = time.monotonic() > self.flushed_at + SECONDS_BETWEEN_FLUSHES or step.surroundings is not None
            self.link.send(step, flush=flush)
            self.flushed_at = time.monotonic() if flush else self.flushed_at

    def check_file(self) -> None:
        if self.file_is_intact and self.loop.file.is_overwritten():
            self.file_is_intact = False
            self.link.send(Notice(f"{self.loop.file.path} changed while in use, so tokens may be wrong. Start again."))

    def turn(self) -> None:
        if self.finished or (self.paused and not self.tokens_granted) or not self.link.inbox.empty():
            self.obey(self.link.receive())
        elif step := next(self.steps, None):
            self.tokens_granted -= bool(self.tokens_granted) and step.phase == "decode"
            self.publish(step)
            if step.surroundings:
                self.check_file()
        else:
            self.finished = True
            self.link.send(Finished())

    def work(self) -> None:
        self.record(self.request.record)
        self.link.send(self.header)
        for note in self.header.engine.notes:
            self.link.send(Notice(note))
        while self.request.interactive or not self.finished:
            try:
                self.turn()
            except InputError as error:
                if not self.request.interactive:
                    raise
                self.link.send(Notice(str(error)))
