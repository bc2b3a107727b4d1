"""Sums traced steps into time, bytes and FLOPs for each stage."""

from collections.abc import Sequence

import numpy as np

from engine.records.stages import Stage
from engine.records.steps import Step

STEPS_AT_A_TIME = 2048
NO_WINDOW = 1 << 40


def stage_matrix(steps: Sequence[Step], stages: int) -> np.ndarray:
    """Nanoseconds as [step][stage], with zeros for a stage that was added later and for a step not traced."""
    matrix = np.zeros((len(steps), stages))
    for row, step in zip(matrix, steps, strict=True):
        if step.stage_ns is not None:
            row[: len(step.stage_ns)] = step.stage_ns[:stages]
    return matrix


class Costs:
    """The stages' costs as arrays."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        amounts = [(a.fixed, a.per_token, a.per_position) for s in stages for a in (s.cost.bytes, s.cost.flops)]
        self.bytes, self.flops = np.array(amounts, float).reshape(-1, 2, 3).transpose(1, 2, 0)  # each [kind][stage]
        self.windows = np.array([stage.cost.window or NO_WINDOW for stage in stages], float)

    def of(self, steps: Sequence[Step], ran: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Bytes and FLOPs of each stage, over the steps in which it ran."""
        position, tokens = np.array([(step.position, step.tokens) for step in steps], float).T
        ran = ran.astype(float)
        calls = ran.sum(0)
        all_tokens = np.einsum("s,sk->k", tokens, ran)
        read, attended = np.zeros((2, len(calls)))
        for window in np.unique(self.windows[self.bytes[2] + self.flops[2] > 0]):
            # The first `growing` tokens see one more position each; the rest see a whole window.
            growing = np.clip(window - position, 0, tokens)
            alike = self.windows == window
            pairs = growing * position + growing * (growing + 1) / 2 + (tokens - growing) * window
            read[alike] = np.einsum("s,sk->k", np.minimum(position, window - 1) + tokens, ran[:, alike])
            attended[alike] = np.einsum("s,sk->k", pairs, ran[:, alike])
        size = self.bytes[0] * calls + self.bytes[1] * all_tokens + self.bytes[2] * read
        for step, did_run in zip(steps, ran, strict=True):
            for stage, routed in (step.stage_bytes or {}).items():
                size[stage] += did_run[stage] * (routed - self.bytes[0, stage] - self.bytes[1, stage] * step.tokens)
        return size, self.flops[0] * calls + self.flops[1] * all_tokens + self.flops[2] * attended


class Totals:
    """Arrays with an element for each stage. Steps that were not traced are left out."""

    def __init__(self, stages: Sequence[Stage], steps: Sequence[Step]) -> None:
        self.stages = stages
        self.steps = [step for step in steps if step.stage_ns is not None]
        self.tokens = sum(step.tokens for step in self.steps)
        self.wall_ns = sum(step.wall_ns for step in self.steps)
        self.ns, self.calls, self.bytes, self.flops, self.most_ns = np.zeros((5, len(stages)))
        self.least_ns = np.full(len(stages), np.inf)
        costs = Costs(stages)
        for first in range(0, len(self.steps), STEPS_AT_A_TIME):
            some = self.steps[first : first + STEPS_AT_A_TIME]
            matrix = stage_matrix(some, len(stages))
            ran = matrix > 0
            size, flops = costs.of(some, ran)
            self.ns += matrix.sum(0)
            self.calls += ran.sum(0)
            self.bytes += size
            self.flops += flops
            self.most_ns = np.maximum(self.most_ns, matrix.max(0))
            self.least_ns = np.minimum(self.least_ns, matrix.min(0, where=ran, initial=np.inf))


def ratio(amount: float | None, per: float | None, scale: float = 1.0) -> float | None:
    """None for a figure that cannot be had."""
    return float(amount * scale / per) if amount and per else None
