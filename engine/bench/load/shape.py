"""The shape of recorded traffic: lengths, repeated stretches, who waited for whom, and pauses. It holds no text."""

import statistics
from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from llmtop.engine.analysis.ledger import Ledger, seconds_of
from llmtop.engine.analysis.serving import ended_requests
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import MAX_CONTEXT
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.waits import Repeat

LONGEST_IDLE_S = 5.0  # A longer time in which the server had no request is cut to this.
LEAST_PRIMED_TOKENS = 64  # Fewer cached tokens of unknown origin may be the chat template's.
LEAST_TURNS_OF_A_PART = 3
ASSUMED_ANSWER_TOKENS = 64  # where no request of a recording got its whole answer
TELLING_SAMPLING_SHARE = 0.1  # of the time of generating
WITHOUT_THE_PROBE = (
    "The recording does not show which stretches its prompts repeat, so only their lengths and cached counts are kept. "
    "Record under llmtop run to replay why the cache missed."
)


@dataclass(frozen=True)
class Turn:
    """One request. Other turns are named by their place in `Shape.turns`, and always come earlier."""

    prompt_tokens: int
    answer_tokens: int
    repeats: tuple[Repeat, ...] = ()
    follows: int | None = None  # the turn after whose end it is sent
    start_s: float = 0.0  # in the recording, without its long idle times
    end_s: float = 0.0
    waits: Counter[str] = field(default_factory=Counter)  # by the ledger's part
    system_tokens: int | None = None


@dataclass(frozen=True)
class Shape:
    """Turns in the order of their arrival. Those before `first` only lend their stretches to later ones."""

    turns: Sequence[Turn]
    first: int = 0
    notes: tuple[str, ...] = ()

    @property
    def played(self) -> Sequence[Turn]:
        return self.turns[self.first :]

    @property
    def primers(self) -> list[int]:
        """The earlier turns that played ones repeat. They are sent beforehand, so that the cache is as it was."""
        return sorted({each.request for turn in self.played for each in turn.repeats if each.request < self.first})

    @property
    def seconds(self) -> float:
        return max(turn.end_s for turn in self.played) - self.played[0].start_s

    @property
    def most_at_once(self) -> int:
        changes = sorted(change for turn in self.played for change in ((turn.start_s, 1), (turn.end_s, -1)))
        return max(1, *accumulate(change for _, change in changes))

    @property
    def mean_prompt_tokens(self) -> int:
        return round(statistics.fmean(turn.prompt_tokens for turn in self.played))


def times_without_idling(requests: Sequence[Request], longest_idle_s: float) -> list[tuple[float, float]]:
    """Give the start and the end of each request, in seconds from the first, with long idle times cut."""
    times = []
    cut_s = busy_until_s = requests[0].arrived_ns / 1e9
    for request in requests:
        start_s, end_s = request.arrived_ns / 1e9, max(request.arrived_ns, request.at_ns) / 1e9
        cut_s += max(0, start_s - busy_until_s - longest_idle_s)
        busy_until_s = max(busy_until_s, end_s)
        times.append((start_s - cut_s, end_s - cut_s))
    return times


def with_predecessors(turns: list[Turn], first: int) -> list[Turn]:
    """Tell which turn each one waited for, so that a slower server gets its requests later, as from real clients.

    That is its own conversation's last turn. If that was followed by another, it is the latest that nothing follows.
    """
    unfollowed: list[tuple[float, int]] = []  # the end of each such turn, and its place, in order
    linked = turns[:first]
    for place, turn in enumerate(turns[first:], first):
        sources = [each.request for each in turn.repeats if each.request >= first]
        own = next((each for each in sources if turns[each].end_s <= turn.start_s), None)
        ended = bisect_right(unfollowed, (turn.start_s, place))
        follows = own
        if own is not None and (turns[own].end_s, own) in unfollowed[:ended]:
            unfollowed.remove((turns[own].end_s, own))
        elif ended:
            _, follows = unfollowed.pop(ended - 1)
        insort(unfollowed, (turn.end_s, place))
        linked.append(replace(turn, follows=follows))
    return linked


def usual_answer_tokens(requests: Sequence[Request]) -> int:
    """Give the length that a request which failed probably asked for."""
    lengths = [request.generated_tokens for request in requests if not request.failed]
    return round(statistics.median(lengths)) if lengths else ASSUMED_ANSWER_TOKENS


def known_repeats(request: Request, places: dict[int, int], in_its_slot: Request | None) -> list[Repeat]:
    """Give what a prompt repeats of the requests in `places`. Without the probe, that is its slot's cached tokens."""
    repeats = request.repeats
    if repeats is None and in_its_slot and request.cached_tokens:
        held = (in_its_slot.prompt_tokens or 0) + in_its_slot.generated_tokens
        repeats = (Repeat(in_its_slot.id, 0, 0, min(held, request.cached_tokens)),)
    known = [each for each in repeats or () if each.request in places]
    return [Repeat(places[each.request], each.source, each.start, each.tokens) for each in known]


def checkpoints_of(requests: Sequence[Request]) -> dict[int, int]:
    """Give, by request, the earliest place in its prompt to which the server went back for a later one.

    That stands in for the system prompt's end, where a template ends its messages in a way that the probe cannot see.
    """
    places: dict[int, int] = {}
    for request in requests:
        cached = request.cached_tokens or 0
        for repeat in request.repeats or ():
            if repeat.start == 0 and 0 < cached < repeat.tokens - 1:
                places[repeat.request] = min(cached, places.get(repeat.request, cached))
    return places


def what_is_lost(recording: Recording, requests: Sequence[Request]) -> Iterator[str]:
    """Say in what a replay will differ from the recorded traffic."""
    if all(request.repeats is None for request in requests):
        yield WITHOUT_THE_PROBE
    if all(request.failed for request in requests):
        yield f"Every recorded request failed, so each is assumed to have asked for {ASSUMED_ANSWER_TOKENS} tokens."
    if Ledger(recording).has_late_arrivals:
        yield "Some requests had queued before llmtop could tell them apart, so fewer may overlap than did."
    generating = [step for step in recording.steps if step.generates]
    sampling_ns = sum(step.sample_ns for step in generating)
    has_slow_sampling = sampling_ns > TELLING_SAMPLING_SHARE * sum(step.wall_ns for step in generating)
    if has_slow_sampling or any(request.heavy_sampling for request in requests):
        yield "The clients' sampling settings were expensive. They are not recorded, so the server's own are used."


def shape_of(recording: Recording, longest_idle_s: float = LONGEST_IDLE_S) -> Shape:
    """Take the shape of the requests that ended. Those of several models are all meant for one."""
    requests = [request for request in ended_requests(recording.requests) if request.sent_tokens]
    if not requests:
        remedy = "Record a server while its clients work: llmtop run --record FILE -- llama-server ..."
        raise InputError(f"--like needs requests with their lengths, and this recording has none. {remedy}")
    if max(request.sent_tokens + request.generated_tokens for request in requests) > MAX_CONTEXT:
        raise InputError(f"The recording has a request of over {MAX_CONTEXT:,} tokens. Record it again.")
    requests.sort(key=lambda request: request.arrived_ns)
    # Each request has a place before all played ones, for what the cache held of it when the recording began.
    first = len(requests)
    earlier = [Turn(prompt_tokens=0, answer_tokens=0)] * first
    turns = []
    places: dict[int, int] = {}
    by_slot: dict[tuple[int, int | None], Request] = {}
    usual_tokens = usual_answer_tokens(requests)
    checkpoints = checkpoints_of(requests)
    for number, (request, times) in enumerate(
        zip(requests, times_without_idling(requests, longest_idle_s), strict=True)
    ):
        repeats = known_repeats(request, places, by_slot.get((request.model, request.slot)))
        cached = request.cached_tokens or 0
        system_tokens = request.first_message_tokens or checkpoints.get(request.id)
        if cached - sum(each.tokens for each in repeats if each.start == 0) >= LEAST_PRIMED_TOKENS:
            earlier[number] = Turn(prompt_tokens=cached, answer_tokens=1, system_tokens=system_tokens)
            repeats = [Repeat(number, 0, 0, cached), *(each for each in repeats if each.start >= cached)]
        answer_tokens = max(1, request.generated_tokens, usual_tokens if request.failed else 0)
        waits = Counter(seconds_of(request))
        turns.append(Turn(request.sent_tokens, answer_tokens, tuple(repeats), None, *times, waits, system_tokens))
        places[request.id] = first + number
        by_slot[request.model, request.slot] = request
    return Shape(with_predecessors(earlier + turns, first), first, tuple(what_is_lost(recording, requests)))


def ledger_distance(part: Counter[str], whole: Counter[str]) -> float:
    """Give the share of the wait that two ledgers book to different parts."""
    part_s, whole_s = part.total() or 1, whole.total() or 1
    return sum(abs(part[name] / part_s - whole[name] / whole_s) for name in whole) / 2


def part_of(shape: Shape, seconds: float) -> Shape:
    """Give the stretch of turns that lasts about so long, and whose ledger is most like that of them all."""
    if shape.seconds <= seconds or len(shape.played) <= LEAST_TURNS_OF_A_PART:
        return shape
    turns = shape.turns
    whole = sum((turn.waits for turn in shape.played), Counter[str]())
    window = Counter[str]()
    candidates = []
    end = shape.first
    for start in range(shape.first, len(turns) - LEAST_TURNS_OF_A_PART + 1):
        while end < len(turns) and (
            end - start < LEAST_TURNS_OF_A_PART or turns[end].end_s - turns[start].start_s <= seconds
        ):
            window.update(turns[end].waits)
            end += 1
        candidates.append((ledger_distance(window, whole), start, end))
        if end == len(turns):  # Any later stretch would only be shorter.
            break
        window.subtract(turns[start].waits)
    distance, start, end = min(candidates)
    note = (
        f"To fit the budget, {end - start:,} of the {len(shape.played):,} requests were replayed. "
        f"Their ledger differs from the whole one's by {distance:.0%} of the wait."
    )
    return Shape(with_predecessors(list(turns[:end]), start), start, (*shape.notes, note))
