"""Follows llama-server's requests through the answers of /slots."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from llmtop.engine.records.readings import PolledProgress
from llmtop.engine.records.requests import Request
from llmtop.engine.records.waits import LONG_STALL_NS, Booked

Tokens = Annotated[int, Meta(ge=0, le=1 << 40)]
MOST_SLOTS = 1 << 16  # A larger count from a server is not believed.
NO_TASK = -1
FEW_TOKENS = 3
POLL_NS = 500_000_000  # between two polls that are answered at once
LARGEST_CHEAP_TOP_K = 1000
STALLED_SHARE = 0.15  # of a slot's usual speed


class NextToken(Struct):
    """A slot's progress. During a prompt, older builds still show that of the task before."""

    has_next_token: bool = True
    n_decoded: Tokens = 0


class Sampling(Struct):
    """The settings of a request that decide what a sample costs."""

    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    temperature: float = 0.8
    dry_multiplier: float = 0.0
    mirostat: int = 0
    n_probs: int = 0

    def heavy_parts(self) -> tuple[str, ...]:
        """Name the settings that go through the whole vocabulary for each token."""
        parts = []
        # top_p sorts what top_k leaves. Without top_p, min_p drops nearly all tokens in one quick pass.
        keeps_many = self.temperature > 0 and (self.top_p < 1 or self.min_p <= 0)
        if keeps_many and not 0 < self.top_k <= LARGEST_CHEAP_TOP_K:
            parts.append(f"top_k {self.top_k}")
        if self.mirostat:
            parts.append("mirostat")
        if self.dry_multiplier:
            parts.append("DRY")
        if self.n_probs:
            parts.append(f"n_probs {self.n_probs}")
        return tuple(parts)


class Slot(Struct):
    """One entry of /slots. Old builds add the prompt's text, which is never read."""

    id: Annotated[int, Meta(ge=0, le=MOST_SLOTS)]
    is_processing: bool
    id_task: int = NO_TASK
    next_token: list[NextToken] | NextToken = []
    params: Sampling | None = None
    n_prompt_tokens: Tokens | None = None  # in new builds: all tokens in the slot, the generated ones too
    n_prompt_tokens_processed: Tokens | None = None
    n_prompt_tokens_cache: Tokens | None = None

    @property
    def token(self) -> NextToken:
        """The slot's progress, which some builds wrap in a list."""
        if isinstance(self.next_token, NextToken):
            return self.next_token
        return self.next_token[0] if self.next_token else NextToken()

    @property
    def is_generating(self) -> bool:
        return self.is_processing and self.token.has_next_token and self.token.n_decoded > 0

    @property
    def is_prefilling(self) -> bool:
        return self.is_processing and not self.is_generating

    @property
    def was_cancelled(self) -> bool:
        """Whether its last task was cut short. Only older builds tell, whose counters leave such a task out."""
        return not self.is_processing and self.token.has_next_token and self.token.n_decoded > 0


class SlotChange(NamedTuple):
    """One slot, as two consecutive polls saw it."""

    then: Slot
    now: Slot

    @property
    def has_new_task(self) -> bool:
        return self.then.id_task != self.now.id_task

    @property
    def was_busy(self) -> bool:
        return self.then.is_processing or self.has_new_task

    @property
    def kept_generating(self) -> bool:
        return not self.has_new_task and self.then.is_generating and self.now.is_generating

    @property
    def kept_prefilling(self) -> bool:
        return not self.has_new_task and self.now.is_prefilling

    @property
    def read_a_prompt(self) -> bool:
        """Whether the slot worked on a prompt at any time between the polls."""
        return self.then.is_prefilling or self.has_new_task

    @property
    def decoded_tokens(self) -> int:
        return max(0, self.now.token.n_decoded - self.then.token.n_decoded)

    @property
    def prefilled_tokens(self) -> int:
        return max(0, (self.now.n_prompt_tokens_processed or 0) - (self.then.n_prompt_tokens_processed or 0))


@dataclass
class Seen:
    """A request, and the first poll that saw it generate."""

    request: Request
    task: int
    tokens_at_first: int = 0
    earlier_tokens: int = 0  # that it had generated before it was followed


class Slots:
    """Compares each poll with the one before. A request that begins and ends between two of them may be missed."""

    def __init__(self, model: int, ids: Iterator[int], token_bytes: Callable[[list[int]], int]) -> None:
        """`token_bytes` counts what one pass reads that generates a token at each of some positions."""
        self.model = model
        self.ids = ids
        self.token_bytes = token_bytes
        self.before: dict[int, Slot] | None = None
        self.before_ns = 0
        self.tasks: dict[int, int] | None = None  # the latest of each slot; None until the first poll
        self.seen: dict[int, Seen] = {}  # by slot, while it is served
        self.progress = PolledProgress()
        self.batch_ns = 0  # for which the batch of prompt tokens that is under way has been seen
        self.usual_tok_s = 0.0  # of one slot, the last time that none read a prompt

    @property
    def running(self) -> int | None:
        return None if self.before is None else len([slot for slot in self.before.values() if slot.is_processing])

    def begin_empty(self) -> None:
        """Take any task in the first poll for a new one, as it is in a server that has just started or woken."""
        self.tasks = self.tasks or {}

    def take_progress(self) -> PolledProgress | None:
        """Give the progress since the last call."""
        progress = self.progress
        self.progress = PolledProgress()
        return None if progress == self.progress else progress

    def add(self, slots: list[Slot], at_ns: int, prompt_tokens: int = 0) -> list[Request]:
        """Take a poll, and give the requests that changed. `prompt_tokens` is the growth of /metrics' counter."""
        before = self.before or {}
        changes = {slot.id: SlotChange(before[slot.id], slot) for slot in slots if slot.id in before}
        self.measure(changes.values(), at_ns - self.before_ns)
        changed = [request for slot in slots for request in self.follow(slot, at_ns)]
        self.book(changes, changed, at_ns - self.before_ns)
        # A build whose slots do not count prompts has a counter for all of them. It serves if only one prompt ended.
        begun = [each for each in changed if each.prompt_tokens is None and each.first_token_ns == at_ns]
        if prompt_tokens and len(begun) == 1:
            begun[0].prompt_tokens = prompt_tokens
        self.before = {slot.id: slot for slot in slots}
        self.before_ns = at_ns
        self.tasks = {slot.id: slot.id_task for slot in slots}
        return [replace(request) for request in changed]

    def end_all(self) -> list[Request]:
        """End the requests of a server that has gone."""
        ended = [replace(self.end(slot), ended_ns=self.before_ns) for slot in list(self.seen)]
        self.before = None
        return ended

    def follow(self, slot: Slot, at_ns: int) -> Iterator[Request]:
        """Give the requests of one slot that a poll changed: the one that it replaced, and the one that it shows."""
        seen = self.seen.get(slot.id)
        if seen and seen.task != slot.id_task:
            seen.request.ended_ns = at_ns
            yield self.end(slot.id)
            seen = None
        if seen is None:
            is_new_task = self.tasks is not None and slot.id_task not in (NO_TASK, self.tasks.get(slot.id))
            if not slot.is_processing and not is_new_task:
                return
            request = Request(id=next(self.ids), model=self.model, slot=slot.id, arrived_ns=at_ns, is_polled=True)
            request.heavy_sampling = slot.params.heavy_parts() if slot.params else ()
            seen = Seen(request, slot.id_task)
            if not is_new_task and slot.is_generating:
                seen.earlier_tokens = slot.token.n_decoded
            self.seen[slot.id] = seen
        if slot.is_processing:
            update_running(seen, slot, at_ns)
        else:
            update_ended(seen.request, slot, at_ns)
            self.end(slot.id)
            if slot.was_cancelled:
                self.progress.cancelled_tokens += slot.token.n_decoded
        yield seen.request

    def end(self, slot: int) -> Request:
        """Stop following a slot's request, and count it."""
        seen = self.seen.pop(slot)
        self.progress.ended_requests += 1
        self.progress.earlier_tokens += seen.earlier_tokens
        return seen.request

    def book(self, changes: dict[int, SlotChange], requests: list[Request], ns: int) -> None:
        """Book the time between two polls to the requests that they saw. Tokens count at the usual speed."""
        readers = {slot for slot, change in changes.items() if change.read_a_prompt}
        latest = {request.slot: request for request in requests}
        for slot, change in changes.items():
            if (request := latest.get(slot)) is None:
                continue
            booked = request.booked = replace(request.booked or Booked())
            tokens = request.generated_tokens - (change.then.token.n_decoded if slot not in readers else 0)
            decode_ns = min(ns, round(max(0, tokens) / self.usual_tok_s * 1e9)) if self.usual_tok_s else 0
            if change.kept_generating and not readers:
                decode_ns = ns
            elif tokens > FEW_TOKENS and not self.usual_tok_s:
                continue  # Nothing tells how much of the time they took.
            elif change.kept_generating:
                booked.stalled_ns += ns - decode_ns
                if ns - decode_ns >= (1 - STALLED_SHARE) * max(ns, LONG_STALL_NS):
                    self.progress.stalled_ns += ns - decode_ns
            elif slot in readers and change.now.is_processing:
                # A poll is answered only between batches, so a new task began before the poll that waited for it.
                unknown_ns = min(ns - decode_ns, POLL_NS) // 2 if change.has_new_task else 0
                booked.prompt_ns += ns - decode_ns - unknown_ns
            booked.decode_ns += decode_ns

    def measure(self, changes: Iterable[SlotChange], ns: int) -> None:
        """Speeds come only from the times between two polls in which every busy slot did one kind of work."""
        busy = [change for change in changes if change.was_busy]
        generating = [change for change in busy if change.kept_generating]
        batch_ns = self.batch_ns + ns
        self.batch_ns = 0
        if generating and len(generating) == len(busy):
            self.measure_decode(generating, ns)
        elif busy and all(change.kept_prefilling for change in busy):
            self.measure_prefill(busy, batch_ns)

    def measure_decode(self, generating: list[SlotChange], ns: int) -> None:
        """Count a time in which all busy slots generated. They share their passes, so the fastest counts those."""
        passes = max(change.decoded_tokens for change in generating)
        slots = [change.now for change in generating]
        positions = [slot.n_prompt_tokens or slot.token.n_decoded for slot in slots]
        self.progress.decoded_tokens += sum(change.decoded_tokens for change in generating)
        self.progress.decode_ns += ns
        self.progress.decode_passes += passes
        self.progress.decode_bytes += passes * self.token_bytes(positions)
        self.progress.position = max(slot.n_prompt_tokens or 0 for slot in slots) or None
        self.usual_tok_s = passes / ns * 1e9

    def measure_prefill(self, prefilling: list[SlotChange], batch_ns: int) -> None:
        """Count prompt tokens. Their count moves only when a batch ends, so its time is held back until then."""
        if tokens := sum(change.prefilled_tokens for change in prefilling):
            self.progress.prefilled_tokens += tokens
            self.progress.prefill_ns += batch_ns
        else:
            self.batch_ns = batch_ns


def update_running(seen: Seen, slot: Slot, at_ns: int) -> None:
    """Bring a request's counts, its first token and its time per token up to what its busy slot shows."""
    request = seen.request
    if slot.n_prompt_tokens_cache is not None and slot.n_prompt_tokens_processed is not None:
        request.cached_tokens = slot.n_prompt_tokens_cache
        request.prompt_tokens = slot.n_prompt_tokens_cache + slot.n_prompt_tokens_processed
        if slot.is_prefilling:  # The slot already holds the batch that is under way, which is not yet processed.
            request.prompt_tokens = max(request.prompt_tokens, slot.n_prompt_tokens or 0)
    if not slot.is_generating:
        return
    decoded = slot.token.n_decoded
    if request.first_token_ns is None or decoded < request.generated_tokens:  # The count before was a stale one.
        request.first_token_ns = at_ns
        seen.tokens_at_first = decoded
    elif decoded > seen.tokens_at_first:
        request.polled_tpot_ms = (at_ns - request.first_token_ns) / (decoded - seen.tokens_at_first) / 1e6
    request.generated_tokens = decoded


def update_ended(request: Request, slot: Slot, at_ns: int) -> None:
    """An idle slot goes on showing its last task: older builds its generated tokens, and newer ones all its tokens."""
    request.ended_ns = at_ns
    if slot.token.n_decoded:
        request.generated_tokens = slot.token.n_decoded
    elif slot.n_prompt_tokens and request.prompt_tokens and request.first_token_ns is not None:
        # The last token is not in the slot, since it is never passed through the model.
        request.generated_tokens = max(request.generated_tokens, slot.n_prompt_tokens - request.prompt_tokens + 1)
    if request.first_token_ns is None and request.generated_tokens:
        request.first_token_ns = at_ns
