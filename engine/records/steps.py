"""The raw measurements, which are also the recording's format. A number that is not finite is written as null."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from engine.machine import Machine
from engine.records.descriptions import EngineInfo, ModelInfo, Peaks
from engine.records.stages import Count, Stage
from engine.settings import Settings

SETUP_PHASES = ("load", "compile", "depth", "warmup")  # reported apart; every other phase is measured work


class Candidate(Struct, array_like=True, gc=False):
    id: int
    text: str
    logit: float | None


class Counters(Struct, omit_defaults=True, gc=False):
    """Of the worker. Sizes are as of the step's end; faults, switches and CPU time are since the step before."""

    rss: Count | None = None
    peak_rss: Count | None = None
    state_bytes: Count | None = None  # KV cache in use, and recurrent state
    scratch_bytes: Count | None = None
    minor_faults: Count | None = None
    major_faults: Count | None = None
    involuntary_switches: Count | None = None
    cpu_ns: Count | None = None


class SystemLoad(Struct, omit_defaults=True, gc=False):
    """Readings that cost too much to take at every step."""

    free_bytes: Count | None = None
    weights_resident: Count | None = None
    core_load: list[float] = []  # from 0 to 1, of each logical core that the worker may use
    others_load: float | None = None  # cores' worth of that which was not the worker's


class Changes(Struct, omit_defaults=True):
    """Hold from this step on."""

    settings: Settings | None = None
    peaks: Peaks | None = None
    stages: list[Stage] = []  # added at the end


class Step(Struct, omit_defaults=True, kw_only=True, gc=False):
    """A decode step samples `token` from `top`'s distribution and passes it through the model at `position`."""

    run: Count
    phase: str
    start_ns: Count  # since the worker began
    wall_ns: Annotated[int, Meta(ge=1, le=1 << 62)]
    position: Count
    tokens: Count
    stage_ns: np.ndarray | None  # in the header's order; 0 for a stage that did not run
    sample_ns: Count = 0
    prompt: str | None = None  # on a run's first step
    audio_s: float | None = None  # of sound taken in by this step
    token: int | None = None
    text: str = ""  # that the token completes
    logit: float | None = None
    top: list[Candidate] = []
    log_sum_exp: float | None = None
    entropy: float | None = None  # in nats
    counters: Counters | None = None
    surroundings: SystemLoad | None = None
    stage_bytes: dict[int, Count] | None = None  # by stage number, in place of its cost in the header
    experts: dict[int, list[Count]] | None = None  # by layer
    changes: Changes | None = None


class Header(Struct, frozen=True, kw_only=True):
    model: ModelInfo
    engine: EngineInfo
    settings: Settings
    machine: Machine
    peaks: Peaks | None = None
    stages: list[Stage]
    llmtop: str = ""
    created: str = ""

    def after(self, step: Step) -> "Header":
        if (changes := step.changes) is None:
            return self
        # Peaks belong to a thread count, so new settings without them leave none.
        peaks = changes.peaks or (None if changes.settings else self.peaks)
        return replace(
            self, settings=changes.settings or self.settings, peaks=peaks, stages=self.stages + changes.stages
        )


@dataclass
class Recording:
    header: Header
    steps: list[Step]
    warnings: list[str] = field(default_factory=list)

    def stretches(self) -> Iterator[tuple[Header, list[Step]]]:
        """The steps, cut wherever the settings change."""
        header, start = self.header, 0
        for number, step in enumerate(self.steps):
            if step.changes and step.changes.settings and number > start:
                yield header, self.steps[start:number]
                start = number
            header = header.after(step)
        yield header, self.steps[start:]


def of_phase(steps: Iterable[Step], phase: str) -> list[Step]:
    return [step for step in steps if step.phase == phase]


def compact(nanoseconds: np.ndarray) -> np.ndarray:
    """Half the memory, unless a stage took over two seconds."""
    return nanoseconds.astype(np.int32) if nanoseconds.max(initial=0) < 1 << 31 else nanoseconds
