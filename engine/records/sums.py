"""Sums that stand for the older passes and requests of a long watch, whose single records are no longer kept."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from llmtop.engine.common.settings import Settings
from llmtop.engine.records.descriptions import Peaks
from llmtop.engine.records.readings import Reading
from llmtop.engine.records.requests import Request
from llmtop.engine.records.steps import Step
from llmtop.engine.records.waits import Cause

KEPT_DIGITS = 3  # of a time, so a percentile is right within 0.5%


def add_fields(sums: Any, other: Any) -> None:
    """Add each field of one dataclass to that of another: counters by their keys, and lists one after the other."""
    for name, value in vars(other).items():
        if isinstance(value, Counter):
            getattr(sums, name).update(value)
        else:
            setattr(sums, name, getattr(sums, name) + value)


@dataclass
class Times:
    """Any number of times, in bounded memory. Their mean and their extremes are exact."""

    counts: Counter[float] = field(default_factory=Counter)  # by the rounded time
    total: float = 0.0
    least: float = math.inf
    most: float = 0.0

    def add(self, times: Iterable[float]) -> None:
        for time in times:
            self.counts[float(f"{time:.{KEPT_DIGITS}g}")] += 1
            self.total += time
            self.least = min(self.least, time)
            self.most = max(self.most, time)

    def __add__(self, other: "Times") -> "Times":
        counts = self.counts.copy()
        counts.update(other.counts)
        return Times(counts, self.total + other.total, min(self.least, other.least), max(self.most, other.most))


@dataclass
class StageSums:
    """What each stage did in some traced passes, as arrays with an element for each stage."""

    ns: np.ndarray
    median_ns: np.ndarray  # what `ns` would be without stalls
    calls: np.ndarray
    bytes: np.ndarray
    flops: np.ndarray
    most_ns: np.ndarray  # of one call
    least_ns: np.ndarray
    unattributed_ns: float

    def __add__(self, other: "StageSums") -> "StageSums":
        """The table of stages may have grown between the two."""
        longer, shorter = sorted((self, other), key=lambda sums: -len(sums.ns))
        arrays = {}
        for name in ("ns", "median_ns", "calls", "bytes", "flops", "most_ns", "least_ns"):
            combine = {"most_ns": np.maximum, "least_ns": np.minimum}.get(name, np.add)
            arrays[name] = getattr(longer, name).copy()
            common = arrays[name][: len(shorter.ns)]
            combine(common, getattr(shorter, name), out=common)
        return StageSums(**arrays, unattributed_ns=self.unattributed_ns + other.unattributed_ns)


@dataclass
class PassSums:
    """Passes of one model that are alike in their settings, their phase and the way in which they were timed."""

    model: int
    settings: Settings
    peaks: Peaks | None
    phase: str
    is_traced: bool
    is_disturbed: bool
    passes: int = 0
    tokens: int = 0
    generated_tokens: int = 0
    wall_ns: int = 0
    sample_ns: int = 0
    first_position: int = 1 << 62
    last_position: int = 0
    most_spans: int = 0
    pass_ms: Times = field(default_factory=Times)
    stages: StageSums | None = None  # if they were traced

    @property
    def kind(self) -> tuple[int, Settings, Peaks | None, str, bool, bool]:
        """What these passes have in common."""
        return self.model, self.settings, self.peaks, self.phase, self.is_traced, self.is_disturbed

    def __add__(self, other: "PassSums") -> "PassSums":
        counts = ("passes", "tokens", "generated_tokens", "wall_ns", "sample_ns", "pass_ms")
        return replace(
            self,
            **{name: getattr(self, name) + getattr(other, name) for name in counts},
            first_position=min(self.first_position, other.first_position),
            last_position=max(self.last_position, other.last_position),
            most_spans=max(self.most_spans, other.most_spans),
            stages=self.stages + other.stages if self.stages and other.stages else self.stages or other.stages,
        )


@dataclass
class LedgerSums:
    """The waits of some requests."""

    seconds: Counter[str] = field(default_factory=Counter)  # by part; one that was never measured is left out
    long_stall_s: float = 0.0
    unjudged_prefill_s: float = 0.0  # of the prompts whose tokens could not be seen
    failed: int = 0
    failed_s: float = 0.0
    misses: Counter[Cause | None] = field(default_factory=Counter)
    reread_tokens: Counter[Cause | None] = field(default_factory=Counter)
    reread_s: Counter[Cause | None] = field(default_factory=Counter)
    slowest: list[Request] = field(default_factory=list)

    def add(self, other: "LedgerSums") -> None:
        add_fields(self, other)


@dataclass
class RequestSums:
    """The ended requests of one model."""

    requests: int = 0
    tokens: Counter[str] = field(default_factory=Counter)  # by the name of a request's count, where that was known
    ttft_ms: Times = field(default_factory=Times)
    tpot_ms: Times = field(default_factory=Times)
    ledger: LedgerSums = field(default_factory=LedgerSums)

    def add(self, other: "RequestSums") -> None:
        self.requests += other.requests
        self.tokens.update(other.tokens)
        self.ttft_ms += other.ttft_ms
        self.tpot_ms += other.tpot_ms
        self.ledger.add(other.ledger)


class SlowStretch(NamedTuple):
    """The readings of one incident."""

    start_ns: int
    end_ns: int
    slowdown: float
    lost_s: float  # summed over the requests that waited
    readings: list[Reading]


@dataclass
class Earlier:
    """All that came before the steps and the requests of a recording in memory."""

    passes: list[PassSums] = field(default_factory=list)
    requests: dict[int, RequestSums] = field(default_factory=dict)  # by model
    itl_ms: Times = field(default_factory=Times)
    output_tokens: int = 0  # of those requests, without what stepping disturbed
    output_ns: int = 0  # in which any of them, and no later one, was being served
    symptoms: Counter[str] = field(default_factory=Counter)  # by the name of a symptom that is a count
    # Summed already, and still needed to time the requests that went on: their latest passes, and disturbed ones.
    context: list[Step] = field(default_factory=list)
    slow_stretches: list[SlowStretch] | None = None  # as a monitor found them, in readings that are no longer kept

    def add(self, other: "Earlier") -> None:
        """Add the sums of another time, and leave those as they are."""
        passes = {sums.kind: sums for sums in self.passes}
        for sums in other.passes:
            passes[sums.kind] = passes[sums.kind] + sums if sums.kind in passes else sums
        self.passes = list(passes.values())
        for model, requests in other.requests.items():
            self.requests.setdefault(model, RequestSums()).add(requests)
        self.itl_ms += other.itl_ms
        self.output_tokens += other.output_tokens
        self.output_ns += other.output_ns
        self.symptoms.update(other.symptoms)

    def of_models(self, models: set[int]) -> "Earlier":
        """Keep the sums of some models. Those that are not told apart by model go, if another model is in them."""
        passes = [sums for sums in self.passes if sums.model in models]
        requests = {model: sums for model, sums in self.requests.items() if model in models}
        return (
            self if len(passes) + len(requests) == len(self.passes) + len(self.requests) else Earlier(passes, requests)
        )
