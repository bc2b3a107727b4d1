"""Makes steps of a batch: one for each of its passes, which together cover all its time.

    | server | graph_setup | nodes … | graph_setup | nodes … | draft | sample | server |
    |------- first step -------------|------------------ last step ------------------|

`server` is the time since the context's last step, if the batch goes on with that step's requests.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from llmtop.engine.ggml.times import StageTimes
from llmtop.engine.probe.batches import Batch, divide_among_passes
from llmtop.engine.probe.graphs import KnownGraph
from llmtop.engine.probe.models import ProbedModel
from llmtop.engine.probe.records import Pass
from llmtop.engine.probe.timing import (
    DRAFTING,
    GRAPH_SETUP,
    SAMPLING,
    SERVER,
    add_transfers,
    add_unseen_copies,
    stepped_devices,
)
from llmtop.engine.records.steps import Span, Step, compact, phase_of

Interval = tuple[int, int]  # a start and an end


class Part(NamedTuple):
    """The passes of one step, and their tokens. It has several passes only if their tokens could not be told apart."""

    passes: list[tuple[Pass, KnownGraph]]
    spans: list[Span]


def overlap(first: Interval, second: Interval) -> int:
    """Give the time that two intervals share."""
    return max(0, min(first[1], second[1]) - max(first[0], second[0]))


def parts_of(batch: Batch, spans: list[Span], *, equally: bool) -> list[Part]:
    """Cut each span into the pieces that the passes took. Its outputs and its rejected tokens are at its end."""
    shares = divide_among_passes(batch, equally=equally) if len(batch.passes) > 1 else None
    if shares is None:
        return [Part(batch.passes, spans)]
    parts = []
    done = [0] * len(spans)
    for one, taken in zip(batch.passes, shares, strict=True):
        pieces = []
        for place, (span, tokens) in enumerate(zip(spans, taken, strict=True)):
            position = span.position + done[place]
            done[place] += tokens
            later = span.tokens - done[place]
            outputs = min(tokens, max(0, span.outputs - later))
            rejected = min(tokens, max(0, span.rejected - later))
            if tokens:
                pieces.append(replace(span, position=position, tokens=tokens, outputs=outputs, rejected=rejected))
        parts.append(Part([one], pieces))
    return parts


def whole_step(batch: Batch, model: ProbedModel, origin_ns: int) -> Step:
    """Make the step of a graph that llmtop cannot read. It has a time, and neither tokens nor stages."""
    last_pass, _ = batch.passes[-1]
    return Step(
        run=0,
        phase="compute",
        start_ns=max(0, batch.start - origin_ns),
        wall_ns=max(1, last_pass.end - batch.start),
        position=0,
        tokens=0,
        stage_ns=None,
        model=model.id,
    )


class StepMaker:
    """Makes the steps of one batch. Its times are those of the probe's clock."""

    def __init__(self, batch: Batch, model: ProbedModel, drafting: Sequence[Interval], origin_ns: int) -> None:
        """`drafting` gives the times in which a draft model worked for this one."""
        self.batch = batch
        self.model = model
        self.drafting = drafting
        self.origin_ns = origin_ns

    def steps(self, parts: list[Part], start: int, phase: str | None = None) -> Iterator[Step]:
        """Give a step for each part, the first from `start`. The default phase follows from each step's spans."""
        for number, part in enumerate(parts):
            is_last = number + 1 == len(parts)
            end = self.batch.last_event if is_last else self.boundary_between(part, parts[number + 1])
            step = self.step(part, (start, end), phase or phase_of(part.spans))
            step.batch_goes_on = not is_last
            yield step
            start = end

    def boundary_between(self, part: Part, following: Part) -> int:
        """Give the time at which one step ends and the next begins. A wait for a device belongs to the earlier one."""
        last_pass, _ = part.passes[-1]
        next_pass, _ = following.passes[0]
        waits = (transfer.end for transfer in self.batch.transfers if transfer.end <= next_pass.start)
        return max(last_pass.end, max(waits, default=0))

    def step(self, part: Part, interval: Interval, phase: str) -> Step:
        """Make the step of one part. It has stage times unless it is a warm-up, or some nodes could not be named."""
        start, end = interval
        sample_ns = sum(draw.end - draw.start for draw in self.batch.draws if start <= draw.start < end)
        times = None if phase == "warmup" else self.stage_times(part, interval, sample_ns)
        stepped = stepped_devices(split for one, _ in part.passes for split in one.splits)
        return Step(
            run=min((span.request for span in part.spans if span.request is not None), default=0),
            phase=phase,
            start_ns=max(0, start - self.origin_ns),
            wall_ns=max(1, end - start),
            position=min(span.position for span in part.spans),
            tokens=sum(span.kept for span in part.spans),
            stage_ns=compact(times.to_array()) if times and times.is_whole else None,
            model=self.model.id,
            spans=part.spans,
            sample_ns=sample_ns,
            is_stepped=bool(stepped),
            is_stamped=any(split.kernels is not None for one, _ in part.passes for split in one.splits),
            is_disturbed=self.model.take_disturbance(stepped),
            changes=self.model.take_changes(self.batch.threads, [graph for _, graph in part.passes]),
        )

    def stage_times(self, part: Part, interval: Interval, sample_ns: int) -> StageTimes:
        """Divide a step's time among its stages. What a pass took beyond its splits stays unattributed."""
        batch = self.batch
        start, end = interval
        times = StageTimes(self.model.timing.table)
        for one, graph in part.passes:
            self.model.timing.add_pass(times, one, graph)
        call_end = batch.end or end  # of llama_decode
        call_ns = overlap(interval, (batch.start, call_end))
        draft_ns = sum(overlap(interval, drafted) for drafted in self.drafting)
        setup_ns = call_ns - sum(one.end - one.start for one, _ in part.passes)
        server_ns = end - start - call_ns - sample_ns - draft_ns
        if batch.transfers:
            transfers = [transfer for transfer in batch.transfers if start < transfer.end <= end]
            splits = [split for one, _ in part.passes for split in one.splits]
            # A transfer has a stage of its own, so its time leaves the stage in which it lies.
            for ended, ns in add_transfers(times, transfers, splits):
                if ended > call_end:
                    server_ns -= ns
                elif not any(one.start < ended <= one.end for one, _ in part.passes):
                    setup_ns -= ns
        for one, _ in part.passes:
            add_unseen_copies(times, one.splits, batch.transfers)
        times.add(GRAPH_SETUP, setup_ns)
        times.add(SAMPLING, sample_ns)
        times.add(DRAFTING, draft_ns)
        times.add(SERVER, server_ns)
        return times
