"""Sums traced steps into time, bytes and FLOPs for each stage."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from llmtop.engine.analysis.costs import Costs
from llmtop.engine.records.stages import DEVICE_GRAPH, Stage
from llmtop.engine.records.steps import Step
from llmtop.engine.records.sums import PassSums, StageSums

SLOWED_BY_A_CAPTURE = 1.5
STEPS_AT_A_TIME = 2048  # bounds the memory of a matrix


def stage_matrix(steps: Sequence[Step], stages: int) -> np.ndarray:
    """Give nanoseconds as [step][stage], with zeros for a stage that was added later and for a step not traced."""
    whole_rows = [step.stage_ns for step in steps if step.stage_ns is not None and len(step.stage_ns) == stages]
    if steps and len(whole_rows) == len(steps):  # as nearly always, and then one call copies them all
        return np.concatenate(whole_rows, dtype=float).reshape(len(steps), stages)
    matrix = np.zeros((len(steps), stages))
    for row, step in zip(matrix, steps, strict=True):
        if step.stage_ns is not None:
            row[: len(step.stage_ns)] = step.stage_ns[:stages]
    return matrix


def attributed_ns(matrix: np.ndarray, steps: Sequence[Step], stages: Sequence[Stage]) -> np.ndarray:
    """Give the part of each step's time in which some stage ran.

    One device's stages follow each other. If all stages together outlast the step, then devices worked at the same
    time, and only the busiest one's time is sure to be covered.
    """
    attributed: np.ndarray = matrix.sum(1)
    overlaps = attributed > np.array([step.wall_ns for step in steps])
    if overlaps.any():
        devices = np.array([stage.device for stage in stages])
        by_device = [matrix[overlaps][:, devices == device].sum(1) for device in set(devices)]
        attributed[overlaps] = np.max(by_device, axis=0)
    return attributed


def shortest_calls_ns(matrix: np.ndarray) -> np.ndarray:
    """Give each stage's least time over the steps in which it ran, or infinity if it never did."""
    shortest: np.ndarray = matrix.min(0)
    was_skipped = shortest == 0
    skipped = matrix[:, was_skipped]  # A minimum with a mask is slow, so only these stages get one.
    shortest[was_skipped] = skipped.min(0, where=skipped > 0, initial=np.inf)
    return shortest


def without_captures(stepped: Sequence[Step]) -> list[Step]:
    """Leave out the stepped passes that took far longer than the quickest of their size.

    CUDA runs a node directly when it first meets it, and captures a graph of it the next time, which is slow.
    """
    quickest: dict[int, int] = {}
    for step in stepped:
        quickest[step.tokens] = min(step.wall_ns, quickest.get(step.tokens, step.wall_ns))
    return [step for step in stepped if step.wall_ns <= SLOWED_BY_A_CAPTURE * quickest[step.tokens]]


class Totals:
    """Sums over the traced steps, as arrays with an element for each stage.

    Steps that stepping disturbed count only if there are no others. Else they only divide each device's time.
    """

    def __init__(self, stages: Sequence[Stage], steps: Sequence[Step], earlier: Sequence[PassSums] = ()) -> None:
        self.stages = stages
        traced = [step for step in steps if step.stage_ns is not None]
        undisturbed = [step for step in traced if not step.is_disturbed]
        stepped = [step for step in traced if step.is_stepped]
        has_undisturbed = bool(undisturbed) or any(sums.stages and not sums.is_disturbed for sums in earlier)
        self.steps = undisturbed if has_undisturbed else stepped or traced
        self.earlier = [sums for sums in earlier if sums.stages and sums.is_disturbed != has_undisturbed]
        self.tokens = sum(step.tokens for step in self.steps) + sum(sums.tokens for sums in self.earlier)
        self.wall_ns = sum(step.wall_ns for step in self.steps) + sum(sums.wall_ns for sums in self.earlier)
        self.unattributed_ns = 0.0  # in which no stage ran on any device
        self.ns = np.zeros(len(stages))
        self.calls = np.zeros(len(stages))
        self.bytes = np.zeros(len(stages))
        self.flops = np.zeros(len(stages))
        self.most_ns = np.zeros(len(stages))  # of one call
        self.least_ns = np.full(len(stages), np.inf)
        if self.steps:
            costs = Costs(stages)
            for first in range(0, len(self.steps), STEPS_AT_A_TIME):
                self.add(self.steps[first : first + STEPS_AT_A_TIME], costs)
        for sums in self.earlier:
            self.add_earlier(sums)
        self.spread_unstamped_passes()
        if stepped and has_undisturbed:
            self.divide_device_graphs(Totals(stages, without_captures(stepped[-STEPS_AT_A_TIME:])))

    def spread_unstamped_passes(self) -> None:
        """Divide a device's time in the passes without stamps as in those with them."""
        wholes = [
            number for number, stage in enumerate(self.stages) if stage.name == DEVICE_GRAPH and self.calls[number]
        ]
        for device in {self.stages[number].device for number in wholes}:
            whole = [number for number in wholes if self.stages[number].device == device]
            parts = np.array([stage.device == device and stage.kernel != "copy" for stage in self.stages])
            parts[whole] = False
            if not self.bytes[parts].any():
                continue
            passes = 1 + self.calls[whole].sum() / self.calls[parts].max()  # for each stamped one
            self.ns[parts] *= 1 + self.ns[whole].sum() / self.ns[parts].sum()
            for sums in (self.calls, self.bytes, self.flops):
                sums[parts] *= passes
            for sums in (self.ns, self.calls, self.bytes, self.flops):
                sums[whole] = 0

    def divide_device_graphs(self, stepped: "Totals") -> None:
        """Replace each device's whole graph by its stages, in the proportions that stepped passes showed.

        Those are medians, since a device may compile new kernels in its first stepped pass.
        """
        matrix = stage_matrix(stepped.steps, len(self.stages))
        devices = np.array([stage.device for stage in self.stages])
        is_whole = np.array([stage.name == DEVICE_GRAPH for stage in self.stages])
        is_of_nodes = np.array([stage.kernel not in ("copy", "waits") for stage in self.stages]) & ~is_whole
        for device in set(devices[is_whole]):
            whole = is_whole & (devices == device) & (self.calls > 0)
            parts = is_of_nodes & (devices == device) & (stepped.calls > 0)
            if not whole.any() or not parts.any():
                continue
            passes = self.calls[whole].sum() / stepped.calls[parts].max()  # for each stepped one
            times = np.where(matrix[:, parts] > 0, matrix[:, parts], np.nan)
            usual_ns = np.nanquantile(times, 0.5, axis=0, method="lower") * stepped.calls[parts] * passes
            speedup = usual_ns.sum() / self.ns[whole].sum()
            self.ns[parts] = usual_ns / speedup
            self.most_ns[parts] = stepped.most_ns[parts] / speedup
            self.least_ns[parts] = stepped.least_ns[parts] / speedup
            self.calls[parts] = stepped.calls[parts] * passes
            for own, shown in ((self.bytes, stepped.bytes), (self.flops, stepped.flops)):
                own[parts] = own[whole].sum() * shown[parts] / max(1, shown[parts].sum())
            for sums in (self.ns, self.calls, self.bytes, self.flops):
                sums[whole] = 0

    def add(self, steps: Sequence[Step], costs: Costs) -> None:
        """Add some traced steps to the sums."""
        matrix = stage_matrix(steps, len(self.stages))
        ran = matrix > 0
        work = costs.of(steps, ran)
        self.ns += matrix.sum(0)
        self.calls += work.calls
        self.bytes += work.bytes
        self.flops += work.flops
        self.most_ns = np.maximum(self.most_ns, matrix.max(0))
        self.least_ns = np.minimum(self.least_ns, shortest_calls_ns(matrix))
        attributed = float(attributed_ns(matrix, steps, self.stages).sum())
        self.unattributed_ns += sum(step.wall_ns for step in steps) - attributed

    def add_earlier(self, passes: PassSums) -> None:
        """Add the sums of earlier passes. The table of stages may have grown since."""
        assert passes.stages is not None
        sums = passes.stages
        known = slice(len(sums.ns))
        self.ns[known] += sums.ns
        self.calls[known] += sums.calls
        self.bytes[known] += sums.bytes
        self.flops[known] += sums.flops
        self.most_ns[known] = np.maximum(self.most_ns[known], sums.most_ns)
        self.least_ns[known] = np.minimum(self.least_ns[known], sums.least_ns)
        self.unattributed_ns += sums.unattributed_ns

    def as_sums(self) -> StageSums:
        """Give the totals without the steps behind them."""
        return StageSums(
            ns=self.ns,
            median_ns=self.median_ns,
            calls=self.calls,
            bytes=self.bytes,
            flops=self.flops,
            most_ns=self.most_ns,
            least_ns=self.least_ns,
            unattributed_ns=self.unattributed_ns,
        )

    @cached_property
    def median_ns(self) -> np.ndarray:
        """What `ns` would be if each stage had always taken its median time for a token, which one stall cannot move.

        A stage that is known only from stepped passes keeps its time, since that rests on medians already.
        """
        medians = self.median_ns_of_steps()
        for passes in self.earlier:
            assert passes.stages is not None
            medians[: len(passes.stages.ns)] += passes.stages.median_ns
        return np.where(medians > 0, medians, self.ns)

    def median_ns_of_steps(self) -> np.ndarray:
        """Give the part of `median_ns` that the single steps make up. It is 0 for a stage that ran in none of them."""
        if not self.steps:
            return np.zeros(len(self.stages))
        sample = self.steps[:: len(self.steps) // STEPS_AT_A_TIME + 1]
        tokens = np.array([[max(1, step.tokens)] for step in sample])
        per_token = stage_matrix(sample, len(self.stages)) / tokens  # [step][stage]
        ran = per_token > 0
        calls = ran.sum(0)
        # The steps in which a stage did not run sort to the front, as zeros. Of two middle times, the lower counts.
        middle = len(sample) - calls + (calls - 1) // 2
        medians = np.sort(per_token, axis=0)[middle, np.arange(len(self.stages))]
        tokens_run = (ran * tokens).sum(0) * max(1, sum(step.tokens for step in self.steps)) / tokens.sum()
        return np.asarray(medians * tokens_run)

    @property
    def own_share(self) -> float:
        """The share of the time in which no draft model worked. Drafting is a part of a token, but not this model's."""
        drafting_ns = sum(self.ns[number] for number, stage in enumerate(self.stages) if stage.name == "draft")
        return 1 - float(drafting_ns) / max(1, self.wall_ns)

    @property
    def unattributed_share(self) -> float | None:
        return self.unattributed_ns / self.wall_ns if self.wall_ns else None


def known_sum(counts: Iterable[int | None]) -> int | None:
    """Add the counts that are known, or give None if none is."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def ratio(amount: float | None, per: float | None, scale: float = 1.0) -> float | None:
    """Divide, or give None for a figure that cannot be had."""
    return float(amount * scale / per) if amount and per else None
