"""Books the passes of a stream to the requests that waited for them."""

from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.records.recording import Record, Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.steps import SETUP_PHASES, Step
from llmtop.engine.records.waits import LONG_STALL_NS, Booked, Miss

MOST_ACCOUNTS = 4096  # A request that seemed over can go on, so its account stays open until there are so many.
LEAST_SHARED_TOKENS = 16
LEAST_DISCARDED_TOKENS = 64


@dataclass
class Account:
    """What has been booked to one request."""

    prompt_clock_ns: int  # the time that its model had spent on prompts when its latest batch ended
    booked: Booked = field(default_factory=Booked)


def continues(request: Request, before: Request) -> bool:
    """Tell whether a prompt looks like a conversation's next turn: it begins alike, and has grown by the answer."""
    has_grown = (request.prompt_tokens or 0) > (before.prompt_tokens or 0) + before.generated_tokens / 2
    return has_grown and (request.cached_tokens or 0) >= LEAST_SHARED_TOKENS


def miss_by_counts(request: Request, before: Request, second_before: Request) -> Miss | None:
    """Find a miss where no tokens can be seen: a slot throws away the rest of a conversation that goes on.

    Unrelated prompts with a common start often grow once by chance, so it takes three turns.
    """
    cached = request.cached_tokens or 0
    discarded = (before.prompt_tokens or 0) - cached
    if discarded >= LEAST_DISCARDED_TOKENS and continues(request, before) and continues(before, second_before):
        return Miss(cause=None, position=cached, reread_tokens=discarded)
    return None


class Bookkeeper:
    """Takes a stream's records in their order, and completes each request. A pass is never divided among requests."""

    def __init__(self) -> None:
        self.accounts: dict[int, Account] = {}  # by request
        self.helpers: set[int] = set()  # A draft's time is a part of its main model's steps.
        self.batches: defaultdict[int, list[Step]] = defaultdict(list)  # the passes so far, by model
        self.prompt_clocks: defaultdict[int, int] = defaultdict(int)  # the time spent on prompts, by model
        self.by_slot: dict[tuple[int, int | None], dict[int, Request]] = {}  # the latest three requests

    def take(self, record: Record) -> None:
        if isinstance(record, ModelLoaded) and record.role != "main":
            self.helpers.add(record.id)
        elif isinstance(record, Step) and record.phase not in SETUP_PHASES and record.model not in self.helpers:
            self.batches[record.model].append(record)
            if not record.batch_goes_on:
                self.book(self.batches.pop(record.model))
        elif isinstance(record, Request):
            if account := self.accounts.get(record.id):
                record.booked = replace(account.booked)
            self.look_for_a_miss(record)

    def book(self, batch: list[Step]) -> None:
        """Book a batch. No token is sampled before its end, so each request in it waits for all its passes."""
        model = batch[0].model
        clock_ns = self.prompt_clocks[model]
        prompts_ns = 0
        own_ns: defaultdict[int, int] = defaultdict(int)  # of the passes that hold a request's prompt
        for step in batch:
            readers = {span.request for span in step.spans if not span.generated}
            prompts_ns += step.wall_ns if readers else 0
            for request in {span.request for span in step.spans if span.request is not None}:
                own_ns[request] += step.wall_ns if request in readers else 0
        self.prompt_clocks[model] += prompts_ns
        others_ns = sum(step.wall_ns for step in batch) - prompts_ns
        for request, ns in own_ns.items():
            account = self.accounts.pop(request, None) or Account(clock_ns)
            stalled_ns = clock_ns - account.prompt_clock_ns + prompts_ns - ns
            account.prompt_clock_ns = clock_ns + prompts_ns
            account.booked.prompt_ns += ns
            account.booked.decode_ns += others_ns
            account.booked.stalled_ns += stalled_ns
            if stalled_ns >= LONG_STALL_NS and not ns:
                account.booked.long_stall_ns += stalled_ns
            self.accounts[request] = account
        while len(self.accounts) > MOST_ACCOUNTS:
            del self.accounts[next(iter(self.accounts))]

    def look_for_a_miss(self, request: Request) -> None:
        latest = self.by_slot.setdefault((request.model, request.slot), {})
        latest[request.id] = request
        if len(latest) > 3:
            del latest[min(latest)]
        if len(self.by_slot) > MOST_ACCOUNTS:
            del self.by_slot[next(iter(self.by_slot))]
        if request.repeats is None and request.first_token_ns and len(latest) == 3 and request.id == max(latest):
            second_before, before, _ = sorted(latest)
            request.miss = miss_by_counts(request, latest[before], latest[second_before])


def book_afterwards(recording: Recording) -> None:
    """Complete the requests of a recording that was made without a ledger."""
    if recording.requests:
        bookkeeper = Bookkeeper()
        for record in recording.records():
            bookkeeper.take(record)
