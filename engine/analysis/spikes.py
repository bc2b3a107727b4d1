"""Explains a slow token by holding its stages against the median token's."""

import heapq
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llmtop.engine.analysis.report_format import SlowToken
from llmtop.engine.analysis.totals import attributed_ns, stage_matrix
from llmtop.engine.records.readings import Counters
from llmtop.engine.records.stages import Stage
from llmtop.engine.records.steps import Step

MEDIAN_SAMPLE = 2048  # steps at most, which bounds the work on a long recording
UNATTRIBUTED = "unattributed"


class Growth(NamedTuple):
    """A stage's time in one token, beside its time in the median token."""

    name: str
    ms: float
    median_ms: float

    @property
    def extra_ms(self) -> float:
        return self.ms - self.median_ms


def summed_by(keys: Sequence[str], stages: Sequence[Stage], steps: Sequence[Step]) -> dict[str, np.ndarray]:
    """Give each step's milliseconds under each key. `keys` has one for each stage."""
    matrix = stage_matrix(steps, len(stages))
    names = np.array(keys)
    sums = {key: matrix[:, names == key].sum(1) for key in dict.fromkeys(keys)}
    sums[UNATTRIBUTED] = np.array([step.wall_ns for step in steps]) - attributed_ns(matrix, steps, stages)
    return {key: ns / 1e6 for key, ns in sums.items()}


class MedianToken:
    """The median time of each stage over some steps, which a slow token is held against."""

    def __init__(self, stages: Sequence[Stage], steps: Sequence[Step]) -> None:
        traced = [step for step in steps if step.stage_ns is not None]
        traced = [step for step in traced if not step.is_disturbed] or traced
        self.stages = stages
        self.labels = [stage.label for stage in stages]
        sums = summed_by(self.labels, self.stages, traced[:: len(traced) // MEDIAN_SAMPLE + 1])
        self.ms = {name: statistics.median(times.tolist()) for name, times in sums.items() if traced}

    def growth(self, step: Step) -> list[Growth]:
        """List a step's stages, with those that grew most first. A step that was not traced has none."""
        if step.stage_ns is None:
            return []
        sums = summed_by(self.labels, self.stages, [step])
        rows = (Growth(name, float(ms[0]), self.ms[name]) for name, ms in sums.items())
        return sorted((row for row in rows if row.ms or row.median_ms), key=lambda row: -row.extra_ms)


def slowest_tokens(stages: Sequence[Stage], steps: Sequence[Step], count: int) -> list[SlowToken]:
    """List the `count` slowest tokens, each with the stage that grew most."""
    steps = [step for step in steps if not step.is_disturbed] or steps
    if not count or not steps:
        return []
    typical = MedianToken(stages, steps)
    median_ns = statistics.median(step.wall_ns for step in steps)
    tokens = []
    for step in heapq.nlargest(count, steps, key=lambda step: step.wall_ns):
        grown = next(iter(typical.growth(step)), None)
        counters = step.counters or Counters()
        tokens.append(
            SlowToken(
                run=step.run,
                position=step.position,
                text=step.text,
                ms=step.wall_ns / 1e6,
                times_median=step.wall_ns / median_ns,
                stage=grown.name if grown else None,
                stage_extra_ms=grown.extra_ms if grown else None,
                minor_faults=counters.minor_faults,
                major_faults=counters.major_faults,
                involuntary_switches=counters.involuntary_switches,
                requests=[span.request for span in step.spans if span.request is not None],
                generated_tokens=sum(span.kept for span in step.all_spans if span.generated),
                prompt_tokens=sum(span.kept for span in step.all_spans if not span.generated),
                rejected_tokens=sum(span.rejected for span in step.all_spans),
            )
        )
    return tokens
