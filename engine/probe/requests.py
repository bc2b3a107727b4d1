"""Finds a server's requests in its batches.

The probe sees no HTTP. But a request leaves a clear trail: its prompt's tokens from the first one that was not cached,
and then one sample for each generated token, all by a sampler of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from llmtop.engine.probe.batches import MOST_WARM_UP_TOKENS, UNKNOWN_POSITION, UNKNOWN_SEQUENCE, Batch, Draw
from llmtop.engine.probe.prompts import PromptMatcher, Trail
from llmtop.engine.probe.records import RawSpan
from llmtop.engine.records.requests import Request
from llmtop.engine.records.steps import Span

MOST_INFERRED_SEQUENCES = 256
IDLE_NS = 2_000_000_000  # without a batch


@dataclass(eq=False)  # Two of them are the same only if they are one object.
class RequestProgress:
    """How far one request has come. Its times count from the start of the stream."""

    request: Request
    trail: Trail
    span_start: int  # the position at which its latest span began
    next_position: int
    latest_ns: int
    is_generating: bool = False  # a row of its logits has been computed
    sampler: int | None = None
    last_drawn: int = -1  # the position of the latest row that was sampled from
    has_end_token: bool = False
    has_generated_span: bool = False
    is_partly_seen: bool = False  # it began unseen, so it is not published
    is_news: bool = False  # it has changed since it was last published

    def return_to_prompt(self) -> None:
        """Take back the start of the generation, since the prompt has turned out to go on."""
        self.is_generating = False
        self.trail.is_settled = False
        self.request.generated_tokens = 0
        self.request.first_token_ns = None


class Fork(NamedTuple):
    """Several completions of one prompt each sample its last row, and then go on in sequences of their own."""

    parent: RequestProgress
    draw: Draw


def counted_position(progress: RequestProgress | None, span: RawSpan) -> int:
    """Infer a span's position from the tokens before it, since the graph of a model without RoPE shows none."""
    if progress is None:
        return 0
    is_new_prompt = progress.is_generating and span.tokens != 1
    return 0 if is_new_prompt else progress.next_position


def count_draft(request: Request, span: RawSpan, sampled: int, *, is_replay: bool) -> int:
    """Count a span of one generated token and the drafted ones after it. Give how many of them were rejected."""
    kept = min(span.tokens, max(1, sampled))
    request.accepted_tokens += kept - 1
    if not is_replay:
        request.drafted_tokens += span.tokens - 1
    return span.tokens - kept


class Requests:
    """The requests of one context: the latest one in each of its sequences."""

    def __init__(self, model: int, ids: Iterator[int], matcher: PromptMatcher, *, is_after_gap: bool) -> None:
        self.model = model
        self.ids = ids
        self.matcher = matcher
        self.origin_ns = matcher.origin_ns
        self.slots = 1
        self.had_room_at = 0  # the last time at which a waiting request would have been taken up
        self.worked_until = 0
        # Those in a batch that the server is trying again in parts, each with the position that it would have reached.
        self.at_risk: dict[RequestProgress, int] = {}
        self.by_sequence: dict[int, RequestProgress] = {}
        self.of_latest_batch: list[RequestProgress] = []  # for each span
        self.replaced: list[RequestProgress] = []  # whose last record is still due
        self.forks: dict[int, Fork] = {}  # of the latest batch, by sampler
        self.has_sampler = False
        self.runs_ahead = False  # Ollama's own engine passes even the last token of a request through the model.
        self.may_lack_prompts = False  # llama-bench generates from an empty or a restored cache.
        self.is_after_gap = is_after_gap  # The next batch may be in the middle of its requests.

    def follow(self, batch: Batch) -> tuple[list[Span], bool]:
        """Give each of a batch's spans its request, and tell whether the batch went on with earlier work."""
        self.has_sampler = self.has_sampler or bool(batch.draws)
        before = self.of_latest_batch
        self.of_latest_batch = []
        forks = self.forks
        self.forks = {}
        spans = []
        goes_on = False
        self.note_room(batch)
        for place, raw in enumerate(batch.spans):
            draws = [draw for draw in batch.draws if draw.span == place]
            sequence = self.sequence_of(raw)
            progress = self.by_sequence.get(sequence)
            if raw.position < 0:
                raw = raw._replace(position=counted_position(progress, raw))
            if progress and self.was_part_of_a_prompt(progress, raw):
                progress.return_to_prompt()
            fork = forks.get(draws[0].sampler) if draws else None
            if fork:
                progress = self.take_up(fork, sequence, raw, batch)
                goes_on = True
            elif progress is None or not self.continues(progress, raw, draws):
                progress = self.begin(sequence, raw, batch, is_surely_new=bool(draws) and draws[0].is_first)
            elif progress in before:
                goes_on = True
            spans.append(self.advance(progress, raw, draws, batch))
            self.of_latest_batch.append(progress)
            if len(draws) > 1 and not progress.has_generated_span:
                self.forks |= {draw.sampler: Fork(progress, draw) for draw in draws}
        for progress in before:
            if progress not in self.of_latest_batch:
                self.end(progress)
        for progress, span, hashes in zip(self.of_latest_batch, spans, batch.hashes_by_span(), strict=True):
            self.follow_tokens(progress, span.position, hashes)
        if any(each.next_position > self.at_risk.get(each, 0) for each in self.of_latest_batch):
            self.at_risk = {}  # That batch got through.
        self.is_after_gap = False
        if len(spans) < self.slots and all(span.generated for span in spans):
            self.had_room_at = batch.start
        return spans, goes_on

    def note_room(self, batch: Batch) -> None:
        """No request waits while the server is idle."""
        if batch.start - self.worked_until > IDLE_NS:
            self.had_room_at = batch.start
        self.worked_until = batch.last_event

    def follow_tokens(self, progress: RequestProgress, position: int, hashes: np.ndarray) -> None:
        """Keep the hashes of a span, and look for the request's prompt once all of that has been computed."""
        trail = progress.trail
        if progress.has_generated_span:
            if trail.prompt:
                trail.answer.update(enumerate(hashes.tolist(), position))
        elif not progress.is_partly_seen and not trail.is_settled:
            trail.note_prompt(position, hashes)
            if progress.is_generating:
                self.matcher.settle(progress.request, trail, is_whole=True)

    def take_failure(self, batch: Batch, *, is_final: bool) -> None:
        """Note the requests of a batch that failed, and end them if the server has given up."""
        self.note_room(batch)
        for span, hashes in zip(batch.spans, batch.hashes_by_span(), strict=True):
            progress = self.by_sequence.get(span.sequence)
            if progress is None or not self.continues(progress, span, []):
                progress = self.begin(span.sequence, span, batch)
            if not progress.is_generating:
                progress.trail.note_prompt(span.position, hashes)
            self.at_risk.setdefault(progress, span.position + span.tokens)
        if is_final:
            for progress in self.at_risk:
                progress.latest_ns = max(0, batch.last_event - self.origin_ns)
                progress.request.failed = True
                progress.request.ended_ns = None
                self.end(progress)
            self.at_risk = {}

    def sequence_of(self, span: RawSpan) -> int:
        """Where the program does not tell a span's sequence, it is the one that has come to its position."""
        if span.sequence != UNKNOWN_SEQUENCE:
            return span.sequence
        taken = set(self.of_latest_batch)
        free = {sequence: progress for sequence, progress in self.by_sequence.items() if progress not in taken}
        latest_first = sorted(free, key=lambda sequence: free[sequence].latest_ns, reverse=True)
        for sequence in latest_first:
            if span.position in (free[sequence].next_position, UNKNOWN_POSITION):
                return sequence
        idle = (sequence for sequence, progress in free.items() if progress.request.ended_ns is not None)
        return next(idle, len(self.by_sequence) % MOST_INFERRED_SEQUENCES)

    def was_part_of_a_prompt(self, progress: RequestProgress, span: RawSpan) -> bool:
        """Some programs compute logits after each part of a prompt, and read only the last."""
        if progress.sampler is not None or progress.has_generated_span or span.position != progress.next_position:
            return False
        return self.has_sampler or span.tokens > 1

    def continues(self, progress: RequestProgress, span: RawSpan, draws: list[Draw]) -> bool:
        """Tell whether a span belongs to the request that its sequence has been serving."""
        if progress.request.failed:  # The server still goes through the rest of the batch.
            return not draws and span.position >= progress.next_position > 0
        if not progress.is_generating:
            return span.position == progress.next_position
        if span.outputs != span.tokens:  # Every generated or drafted token gives logits.
            return False
        if draws and progress.sampler is not None:
            return draws[0].sampler == progress.sampler
        return span.position == progress.next_position and span.tokens == 1

    def begin(self, sequence: int, span: RawSpan, batch: Batch, *, is_surely_new: bool = False) -> RequestProgress:
        """Start a new request in a sequence. What lies before its first span came from the cache.

        After a gap, a prompt's only uncached token looks like a generated one, unless its sampler has just been reset.
        """
        if earlier := self.by_sequence.get(sequence):
            self.end(earlier)
            self.replaced.append(earlier)
        arrived_ns = max(0, batch.start - self.origin_ns)
        request = Request(
            id=next(self.ids),
            model=self.model,
            slot=sequence,
            arrived_ns=arrived_ns,
            prompt_tokens=span.position,
            cached_tokens=span.position,
        )
        trail = Trail(batch.start, self.had_room_at, earlier.request.id if earlier else None)
        trail.pieces = None if batch.is_hooked else []
        progress = RequestProgress(request, trail, span_start=-1, next_position=span.position, latest_ns=arrived_ns)
        progress.is_generating = self.may_lack_prompts and span.tokens == 1
        if self.is_after_gap and span.position > 0:
            progress.is_generating = span.outputs == span.tokens and not is_surely_new
            # The rest of a prompt looks like a new one with a cached start, but no sampler is made ready for it.
            may_be_a_rest = batch.is_hooked and not batch.has_new_sampler
            progress.is_partly_seen = progress.is_generating or may_be_a_rest
        self.by_sequence[sequence] = progress
        return progress

    def take_up(self, fork: Fork, sequence: int, span: RawSpan, batch: Batch) -> RequestProgress:
        """Go on with one of several completions. All but the first have the whole prompt from its cache."""
        progress = fork.parent
        if self.by_sequence.get(sequence) is not progress:
            progress = self.begin(sequence, span, batch)
            progress.request.arrived_ns = fork.parent.request.arrived_ns
            progress.request.started_ns = fork.parent.request.started_ns
            progress.request.repeats = ()
            progress.is_generating = True
        self.count_draw(progress, fork.draw)
        return progress

    def advance(self, progress: RequestProgress, span: RawSpan, draws: list[Draw], batch: Batch) -> Span:
        """Count a span's tokens, and those that were sampled from it."""
        request = progress.request
        is_generated = progress.is_generating
        # A model that cannot take tokens back computes the accepted part of a draft again.
        is_replay = is_generated and span.position == progress.span_start
        generated_before = request.generated_tokens
        self.move_past(progress, span, batch)
        if not is_generated:
            request.prompt_tokens = (request.prompt_tokens or 0) + span.tokens
        for draw in draws:
            is_drafted_past_the_end = progress.has_end_token and span.tokens > 1
            if not is_drafted_past_the_end:
                self.count_draw(progress, draw)
        if self.has_unsampled_token(progress, span, batch, is_generated=is_generated):
            self.count_token(progress, progress.latest_ns)
        progress.has_generated_span = is_generated

        rejected = 0
        if is_generated and span.tokens > 1:
            rejected = count_draft(request, span, request.generated_tokens - generated_before, is_replay=is_replay)
        return Span(request.id, span.position, span.tokens, span.outputs, is_generated, rejected)

    def move_past(self, progress: RequestProgress, span: RawSpan, batch: Batch) -> None:
        """Move a request to the end of a span, and open it again if it was taken to be over."""
        if span.position < progress.span_start:  # The context was shifted.
            progress.last_drawn = span.position - 1
        progress.span_start = span.position
        progress.next_position = span.position + span.tokens
        progress.latest_ns = max(0, (batch.end or batch.start) - self.origin_ns)
        progress.is_generating = progress.is_generating or span.outputs > 0
        progress.is_news = not batch.is_warm_up
        progress.request.ended_ns = None

    def has_unsampled_token(
        self, progress: RequestProgress, span: RawSpan, batch: Batch, *, is_generated: bool
    ) -> bool:
        """Tell whether a span gave a token although the probe sees no sampler.

        Ollama samples in Go, unseen, from every row of logits. llama-bench never samples, and feeds its own tokens.
        """
        if self.has_sampler:
            return False
        if is_generated:
            is_spare_pass = self.runs_ahead and not progress.has_generated_span
            return not is_spare_pass
        return span.outputs > 0 and not batch.is_hooked

    def count_draw(self, progress: RequestProgress, draw: Draw) -> None:
        """Count a sample as a generated token, unless its row was sampled before."""
        progress.sampler = draw.sampler
        progress.latest_ns = max(0, draw.end - self.origin_ns)
        if draw.position > progress.last_drawn:
            progress.last_drawn = draw.position
            progress.has_end_token = draw.is_last
            self.count_token(progress, progress.latest_ns)

    def count_late_draw(self, draw: Draw) -> None:
        """Count a sample that took so long that its batch was thought to be over."""
        self.has_sampler = True
        progress = self.of_latest_batch[draw.span]
        self.count_draw(progress, draw)
        progress.request.ended_ns = progress.latest_ns

    def count_token(self, progress: RequestProgress, at_ns: int) -> None:
        progress.request.generated_tokens += 1
        progress.is_news = True
        if progress.request.first_token_ns is None:
            progress.request.first_token_ns = at_ns

    def end(self, progress: RequestProgress) -> None:
        """A request is taken to be over when work goes on without it. If it comes back, it is opened again."""
        request = progress.request
        if request.ended_ns is None:
            request.ended_ns = progress.latest_ns
            was_warm_up = request.generated_tokens == 0 and progress.next_position <= MOST_WARM_UP_TOKENS
            progress.is_news = request.failed or not was_warm_up
            if not progress.trail.is_settled and not progress.is_partly_seen and not progress.is_generating:
                self.matcher.settle(request, progress.trail, is_whole=False)
            self.matcher.remember(request, progress.trail)

    def end_all(self) -> None:
        for progress in self.by_sequence.values():
            self.end(progress)

    def lose_track(self) -> None:
        """After records were dropped, the requests under way stay unfinished, and so count in no total."""
        self.by_sequence = {sequence: each for sequence, each in self.by_sequence.items() if each.request.ended_ns}
        self.of_latest_batch = []
        self.forks = {}
        self.is_after_gap = True

    def news(self) -> list[Request]:
        """Give a copy of each request that has changed since the last call."""
        changed = [progress for progress in (*self.replaced, *self.by_sequence.values()) if progress.is_news]
        self.replaced = []
        for progress in changed:
            progress.is_news = False
        return [replace(progress.request) for progress in changed if not progress.is_partly_seen]
