"""Counts the bytes and FLOPs of steps, from their spans and from each stage's cost."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llmtop.engine.records.stages import Amount, Stage
from llmtop.engine.records.steps import Step

NO_WINDOW = 1 << 40


class Amounts(NamedTuple):
    """The fields of `Amount`, each as an array over the stages."""

    fixed: np.ndarray
    per_token: np.ndarray
    per_position: np.ndarray
    per_output: np.ndarray

    @classmethod
    def of(cls, amounts: Sequence[Amount]) -> "Amounts":
        return cls(
            fixed=np.array([amount.fixed for amount in amounts], float),
            per_token=np.array([amount.per_token for amount in amounts], float),
            per_position=np.array([amount.per_position for amount in amounts], float),
            per_output=np.array([amount.per_output for amount in amounts], float),
        )

    def total(self, calls: np.ndarray, tokens: np.ndarray, positions: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Give each stage's amount, from how much of each kind of work it did."""
        total: np.ndarray = (
            self.fixed * calls + self.per_token * tokens + self.per_position * positions + self.per_output * outputs
        )
        return total


class Spans:
    """The spans of some steps, as arrays with an element for each span. Each span attends to its own sequence."""

    def __init__(self, steps: Sequence[Step]) -> None:
        spans = [span for step in steps for span in step.all_spans]
        self.step_numbers = np.repeat(np.arange(len(steps)), [step.span_count for step in steps])
        self.position = np.array([span.position for span in spans], float)
        self.tokens = np.array([span.tokens for span in spans], float)
        self.outputs = np.array([span.outputs for span in spans], float)

    def by_step(self, counts: np.ndarray) -> np.ndarray:
        """Sum a count over each step's spans."""
        return np.bincount(self.step_numbers, counts)

    def positions_read(self, window: float) -> np.ndarray:
        """Count the cached positions that each span reads. Its tokens share one reading of them."""
        read: np.ndarray = np.minimum(self.position, window - 1) + self.tokens
        return read

    def positions_attended(self, window: float) -> np.ndarray:
        """Count the pairs of a token and a position that it attends to."""
        # The first `growing` tokens see one more position each. The rest see a whole window.
        growing = np.clip(window - self.position, 0, self.tokens)
        pairs_while_growing = growing * self.position + growing * (growing + 1) / 2
        pairs: np.ndarray = pairs_while_growing + (self.tokens - growing) * window
        return pairs


class Work(NamedTuple):
    """How often each stage ran, and what it read and computed."""

    calls: np.ndarray
    bytes: np.ndarray
    flops: np.ndarray


def summed_where_ran(counts: np.ndarray, ran: np.ndarray) -> np.ndarray:
    """Sum counts[step] for each stage, over the steps in which ran[step][stage] is true."""
    sums = np.full(ran.shape[1], counts.sum())  # Most stages run in every step.
    was_skipped = ~ran.all(0)
    # A matrix product would wake BLAS's threads, which then compete with the model.
    sums[was_skipped] = np.einsum("s,sk->k", counts, ran[:, was_skipped].astype(float))
    return sums


class Costs:
    """The costs of a table of stages."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.bytes = Amounts.of([stage.cost.bytes for stage in stages])
        self.flops = Amounts.of([stage.cost.flops for stage in stages])
        self.windows = np.array([stage.cost.window or NO_WINDOW for stage in stages], float)
        self.attends = self.bytes.per_position + self.flops.per_position > 0

    def of(self, steps: Sequence[Step], ran: np.ndarray) -> Work:
        """Count each stage's work over some steps. `ran[step][stage]` says in which of them it ran."""
        spans = Spans(steps)
        calls = summed_where_ran(np.ones(len(steps)), ran)
        tokens = summed_where_ran(spans.by_step(spans.tokens), ran)
        outputs = summed_where_ran(spans.by_step(spans.outputs), ran)
        read = np.zeros(len(calls))
        attended = np.zeros(len(calls))
        for window in np.unique(self.windows[self.attends]):
            alike = self.attends & (self.windows == window)
            read[alike] = summed_where_ran(spans.by_step(spans.positions_read(window)), ran[:, alike])
            attended[alike] = summed_where_ran(spans.by_step(spans.positions_attended(window)), ran[:, alike])
        size = self.bytes.total(calls, tokens, read, outputs)
        self.count_routed_bytes(size, steps, ran)
        return Work(calls=calls, bytes=size, flops=self.flops.total(calls, tokens, attended, outputs))

    def count_routed_bytes(self, size: np.ndarray, steps: Sequence[Step], ran: np.ndarray) -> None:
        """Where a step knows the bytes of the experts that it used, put them in place of the stage's usual ones."""
        for number, step in enumerate(steps):
            if not step.stage_bytes:
                continue
            for stage, routed in step.stage_bytes.items():
                if ran[number, stage]:
                    size[stage] += routed - (self.bytes.fixed[stage] + self.bytes.per_token[stage] * step.tokens)
