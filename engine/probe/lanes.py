"""Turns the batches of each context in one process into models, requests and steps."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from llmtop.engine.adapters.llama_server import CACHE_RAM
from llmtop.engine.common.settings import EMBEDDING_FLAGS, UNKNOWN_ROLE
from llmtop.engine.probe import records as probe
from llmtop.engine.probe.batches import Batch
from llmtop.engine.probe.graphs import KnownGraph
from llmtop.engine.probe.memory import Holding
from llmtop.engine.probe.models import Circumstances, ProbedModel
from llmtop.engine.probe.prompts import Arrivals, CacheKind, PromptMatcher
from llmtop.engine.probe.requests import Requests
from llmtop.engine.probe.steps import Interval, StepMaker, parts_of, whole_step
from llmtop.engine.probe.sweeps import Sweep
from llmtop.engine.probe.timing import HOST_BACKENDS
from llmtop.engine.records.recording import Record
from llmtop.engine.records.steps import Span
from llmtop.engine.servers.commands import CommandLine
from llmtop.engine.servers.polling import Numbering
from llmtop.engine.stream.messages import Difference, Notice

QUIET_NS = 400_000_000  # after which a batch is taken to have had all its samples
LONGEST_DEVICE_WAIT_NS = 30_000_000_000
LONGEST_UNSEEN_PASS_NS = 2_000_000_000
MOST_LANES = 256
MOST_WAITING_SPLITS = 4096  # whose kernels have come, and whose batch has not been finished
REMEMBERED_DRAFTS = 512
UNKNOWN_ORDER = "This ggml runs its nodes in a way that llmtop does not know, so such passes are timed as wholes."


@dataclass
class Lane:
    """The batches of one context, which follow each other."""

    context: probe.Context | None = None
    batch: Batch | None = None  # the latest
    is_open: bool = False  # that batch has not been made into steps yet
    model: ProbedModel | None = None
    requests: Requests | None = None
    end: int = 0  # of the latest step
    graph: KnownGraph | None = None  # of the latest step
    warm_up_position: int | None = 0  # that llama-bench's warm-up has reached, or None once it is over


class Lanes:
    """Holds each batch back until its context's next one begins, since only then are its samples known."""

    def __init__(self, command: CommandLine, numbering: Numbering) -> None:
        self.command = command
        self.numbering = numbering
        self.build: probe.Build | None = None
        self.devices: dict[str, probe.DeviceDescribed] = {}  # by name
        self.models: dict[Hashable, ProbedModel] = {}
        self.sweep = Sweep(command) if command.is_llama_bench else None
        self.by_key: dict[Hashable, Lane] = {}
        self.drafting: deque[Interval] = deque(maxlen=REMEMBERED_DRAFTS)
        self.output: list[Record | Notice | Difference] = []
        self.arrivals = Arrivals()
        self.kernels: dict[int, np.ndarray] = {}  # by the start of their split
        self.said: set[str] = set()
        self.lost_passes = 0  # whose batch or graph was dropped
        self.has_had_gap = False
        self.silent_since: int | None = None  # when llmtop attached, until a pass is seen or dropped

    def say_once(self, text: str) -> None:
        """Give the user a notice, unless this process has caused the same one before."""
        if text not in self.said:
            self.said.add(text)
            self.output.append(Notice(text))

    def lane(self, key: Hashable) -> Lane:
        """Give a context's lane, and make one if it is new. With too many, the oldest is closed."""
        if key not in self.by_key:
            if len(self.by_key) >= MOST_LANES:
                self.close_lane(next(iter(self.by_key)))
            self.by_key[key] = Lane()
        return self.by_key[key]

    def close_lane(self, key: Hashable) -> None:
        """Give out the last steps and requests of a lane, and forget it."""
        if lane := self.by_key.pop(key, None):
            self.rest(lane)
            self.publish_requests(lane)

    def publish_requests(self, lane: Lane) -> None:
        """Add those of a lane's requests to the output that have changed."""
        if lane.requests:
            self.output += lane.requests.news()
            self.output += lane.requests.matcher.differences
            lane.requests.matcher.differences = []

    def take_lost_passes(self) -> int:
        """Count the passes that became no step since the last call."""
        lost = self.lost_passes
        self.lost_passes = 0
        return lost

    def take_kernels(self, timed: probe.Kernels) -> None:
        self.kernels[timed.split_start] = timed.kernels
        if len(self.kernels) > MOST_WAITING_SPLITS:
            del self.kernels[next(iter(self.kernels))]

    def add_kernels(self, batch: Batch) -> None:
        """Give a batch's splits their kernels. Those of a pass that is still in flight stay one stage."""
        for one, _ in batch.passes if self.kernels else ():
            one.splits[:] = [split._replace(kernels=self.kernels.pop(split.start, None)) for split in one.splits]

    def take_gap(self) -> None:
        """No step may reach across what is missing, and a request's counts would be wrong after it."""
        self.has_had_gap = True
        for lane in self.by_key.values():
            self.discard(lane)
            if lane.requests:
                lane.requests.lose_track()

    def take_failure(self, lane: Lane, *, is_final: bool) -> None:
        """A server tries a batch that failed again in smaller parts. If it gives up, all requests in it fail."""
        if lane.requests and lane.batch:
            lane.requests.take_failure(lane.batch, is_final=is_final)
        self.discard(lane)

    def discard(self, lane: Lane) -> None:
        """Drop a lane's batch. The passes of one that was still open count as lost."""
        if lane.batch and lane.is_open:
            self.lost_passes += len(lane.batch.passes)
        lane.batch = None
        lane.is_open = False
        lane.end = 0

    def role_of(self, graph: KnownGraph, lane: Lane) -> str:
        """Tell a main model from a draft and a projector. A server makes its draft's context after the target's."""
        if graph.is_nameless:
            return UNKNOWN_ROLE
        if not graph.is_language_model:
            return "projector"
        if not self.command.drafts:
            return "main"
        if graph.path and self.command.is_draft_file(Path(graph.path)):
            return "draft"
        has_target = any(
            other.model and other.model.role == "main" for other in self.by_key.values() if other is not lane
        )
        return "draft" if has_target else "main"

    def model_of(self, lane: Lane, batch: Batch) -> ProbedModel:
        """Find the model of a lane's batch, and announce it if it is new or has other settings."""
        first_pass, graph = batch.passes[0]
        if lane.model and lane.model.fingerprint == graph.fingerprint:
            return lane.model
        role = self.role_of(graph, lane)
        key: Hashable = graph.fingerprint, role, self.sweep.begin_test(batch) if self.sweep else graph.setup
        if role == UNKNOWN_ROLE:  # Only their schedulers tell such graphs apart.
            key = graph.fingerprint, role, first_pass.scheduler
        if key not in self.models:
            threads = batch.threads or first_pass.threads
            circumstances = Circumstances(self.command, self.build, lane.context, threads, self.devices)
            at_ns = max(0, batch.start - self.numbering.origin_ns)
            self.models[key] = ProbedModel(next(self.numbering.models), role, graph, circumstances, at_ns)
            self.output.append(self.models[key].loaded)
        lane.model = self.models[key]
        self.restart_requests(lane, lane.model)
        return lane.model

    def restart_requests(self, lane: Lane, model: ProbedModel) -> None:
        """End the requests of a lane's earlier model. Only a main model has requests of its own."""
        if lane.requests:
            lane.requests.end_all()
            self.publish_requests(lane)
        lane.requests = None
        if model.role == "main":
            ids = self.numbering.requests
            embeds = any(flag in self.command.flags for flag in EMBEDDING_FLAGS)
            cache = CacheKind(model.rolls_back, self.command.value(*CACHE_RAM) != "0", serves_prefixes=not embeds)
            matcher = PromptMatcher(self.arrivals, self.numbering.origin_ns, cache)
            lane.requests = Requests(model.id, ids, matcher, is_after_gap=self.has_had_gap)
            lane.requests.slots = lane.context.sequences if lane.context else 1
            lane.requests.runs_ahead = "--ollama-engine" in self.command.flags
            lane.requests.may_lack_prompts = self.command.is_llama_bench

    def follow_bench_warm_up(self, lane: Lane, batch: Batch) -> bool:
        """Tell whether a batch belongs to a warm-up of llama-bench, which its own figures leave out too.

        Each of its tests has a new context. The warm-up is all that runs there until the cache is first cleared.
        """
        if not self.command.is_llama_bench or "--no-warmup" in self.command.flags:
            return False
        if lane.warm_up_position is None or [span.position for span in batch.spans] != [lane.warm_up_position]:
            lane.warm_up_position = None
            return False
        lane.warm_up_position += batch.tokens
        return True

    def ends_first_silence(self, batch: Batch) -> bool:
        """Tell whether the process was idle from the attaching until this batch, so that no request was under way.

        Only a program whose samplers cannot be seen needs this.
        """
        since = self.silent_since
        self.silent_since = None
        return since is not None and not batch.is_hooked and batch.start - since > patience(batch)

    def finish(self, lane: Lane) -> None:
        """Make the steps of a lane's open batch."""
        batch = lane.batch
        if batch is None or not lane.is_open:
            return
        if not batch.passes or batch.end is None:
            self.discard(lane)
            return
        lane.is_open = False
        self.add_kernels(batch)
        model = self.model_of(lane, batch)
        _, lane.graph = batch.passes[-1]
        start = batch.start
        if model.role == UNKNOWN_ROLE:
            self.output.append(whole_step(batch, model, self.numbering.origin_ns))
            return
        # In llama-bench, the first token of each generation test only looks like a warm-up.
        phase = "warmup" if batch.is_warm_up and not self.command.is_llama_bench else None
        if self.follow_bench_warm_up(lane, batch):
            phase = "warmup"
            spans = [unserved_span(span) for span in batch.spans]
        elif lane.requests:
            self.finish_drafts()
            if self.ends_first_silence(batch):
                lane.requests.is_after_gap = False
            spans, goes_on = lane.requests.follow(batch)
            if goes_on and lane.end:
                start = min(lane.end, start)
        else:
            spans = [unserved_span(span) for span in batch.spans]
            if model.role == "projector":
                phase = "encode"
        equally = bool(lane.context and lane.context.splits_equally)
        maker = StepMaker(batch, model, self.drafting if lane.requests else (), self.numbering.origin_ns)
        for step in maker.steps(parts_of(batch, spans, equally=equally), start, phase):
            self.output.append(step)
            model.stamp_cost.take(step)
            if self.sweep:
                self.sweep.note(step)
            if step.stage_ns is None and phase != "warmup":
                self.say_once(UNKNOWN_ORDER)
        lane.end = batch.last_event
        if model.role == "draft":
            self.drafting.append((batch.start, lane.end))
        if lane.requests:
            self.forget_drafts(until=lane.end)

    def forget_drafts(self, until: int) -> None:
        """Drop the draft's intervals that the target's steps have covered."""
        while self.drafting:
            _, end = self.drafting[0]
            if end > until:
                break
            self.drafting.popleft()

    def finish_drafts(self) -> None:
        """A draft's work is over when its target goes on, and is a part of the target's steps."""
        for lane in self.by_key.values():
            if lane.model and lane.model.role == "draft" and lane.batch and lane.batch.end is not None:
                self.finish(lane)

    def rest(self, lane: Lane) -> None:
        """Finish a lane's batch, and end its requests."""
        self.finish(lane)
        if lane.requests:
            lane.requests.end_all()

    def holdings(self) -> list[dict[int, Holding]]:
        """List the buffers of each live context."""
        return [lane.graph.holdings for lane in self.by_key.values() if lane.graph]

    @property
    def running(self) -> int:
        """The number of sequences that are being worked on."""
        served = (lane for lane in self.by_key.values() if lane.is_open and (lane.requests or lane.model is None))
        batches = (lane.batch for lane in served if lane.batch)
        return sum(len(batch.spans) for batch in batches if not any(graph.is_nameless for _, graph in batch.passes))

    def take_output(self, now_ns: int, *, has_ended: bool = False) -> list[Record | Notice | Difference]:
        """Give what has become known. A process that has been quiet for a while gives its last batches too."""
        batches = [lane.batch for lane in self.by_key.values() if lane.batch and lane.is_open]
        if has_ended or all(is_over(batch, now_ns) for batch in batches):
            for lane in list(self.by_key.values()):
                self.rest(lane)
        for lane in self.by_key.values():
            self.publish_requests(lane)
        output = self.output
        self.output = []
        return output


def is_over(batch: Batch, now_ns: int) -> bool:
    """Tell whether a batch's call has returned, and so long ago that nothing more of it is likely to come."""
    return batch.end is not None and now_ns - batch.last_event > patience(batch)


def awaits_a_device(batch: Batch) -> bool:
    """llama_decode returns while a device still works, and the wait for it shows only when it is over."""
    if not batch.passes:
        return False
    last_pass, _ = batch.passes[-1]
    splits = last_pass.splits
    if not splits or splits[-1].backend in HOST_BACKENDS or splits[-1].is_stepped:
        return False
    return batch.last_event == batch.end


def patience(batch: Batch) -> int:
    """Give the nanoseconds of silence after which a batch is taken to be over."""
    if awaits_a_device(batch):
        return LONGEST_DEVICE_WAIT_NS
    if batch.is_hooked:
        return QUIET_NS
    # Outside llama_decode a pass shows only when it is over, so silence may be the next pass, at up to twice the time.
    pass_ns = batch.last_event - batch.start
    return QUIET_NS + min(2 * pass_ns, LONGEST_UNSEEN_PASS_NS)


def unserved_span(span: probe.RawSpan) -> Span:
    """Make a span that belongs to no request, as those of a draft model or a projector do."""
    is_drafted = span.tokens == span.outputs == 1
    return Span(None, max(0, span.position), span.tokens, span.outputs, is_drafted)
