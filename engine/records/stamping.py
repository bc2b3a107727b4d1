"""What a device's timestamps cost, from passes with them and their neighbours without."""

import math
import statistics
from collections import deque

from llmtop.engine.records.steps import Step

MOST_COST = 0.02  # of the time of decoding
LEAST_PAIRS = 12
REMEMBERED_PAIRS = 256
MOST_EVERY = 64
WHILE_UNKNOWN = 0  # The probe then stamps every other pass, and with 1 nearly all.


class StampCost:
    """Takes one model's steps in their order. Two alike that follow each other are a pair, if only one has stamps."""

    def __init__(self, remembered: int | None = REMEMBERED_PAIRS) -> None:
        self.ratios: deque[float] = deque(maxlen=remembered)
        self.before: Step | None = None

    def take(self, step: Step) -> None:
        before = self.before
        self.before = step if step.phase == "decode" and not step.is_disturbed else None
        if before and self.before and before.is_stamped != step.is_stamped:
            goes_on = [span.request for span in before.spans] == [span.request for span in step.spans]
            if goes_on and before.tokens == step.tokens:
                stamped, plain = (step, before) if step.is_stamped else (before, step)
                self.ratios.append(stamped.wall_ns / plain.wall_ns)

    @property
    def of_a_pass(self) -> float | None:
        """The share by which stamps lengthen a pass. Noise can make it negative."""
        return statistics.median(self.ratios) - 1 if len(self.ratios) >= LEAST_PAIRS else None

    @property
    def every(self) -> int:
        """One pass in so many may be stamped."""
        cost = self.of_a_pass
        return WHILE_UNKNOWN if cost is None else min(MOST_EVERY, max(1, math.ceil(cost / MOST_COST)))
