"""The ledger: every second that clients waited, booked to one part. What cannot be booked is unseen."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from llmtop.engine.analysis.joined_readings import joined
from llmtop.engine.analysis.polled import progress_in, timed_generation, total_counted
from llmtop.engine.analysis.report_format import SlowRequest, Waits
from llmtop.engine.analysis.serving import latest_of_each
from llmtop.engine.records.header import Header
from llmtop.engine.records.readings import ClientWaits, Counted, Reading
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.sums import LedgerSums
from llmtop.engine.records.waits import PARTS

SLOWEST_REQUESTS = 10
TELLING_EARLY_QUEUE = 0.05  # of all that clients waited
Seconds = dict[str, float]  # by the name of a part; one that was not measured is left out


def seconds_of(request: Request) -> Seconds:
    """Divide one request's time. Its own prompt passes are divided between reread and prefill by their tokens."""
    seconds = {}
    if request.started_ns is not None:
        seconds["queue"] = (request.started_ns - request.arrived_ns) / 1e9
    if booked := request.booked:
        seconds |= {
            "prefill": booked.prompt_ns / 1e9,
            "stalled": booked.stalled_ns / 1e9,
            "decode": booked.decode_ns / 1e9,
        }
        if request.miss or request.repeats is not None:
            computed = max(1, (request.prompt_tokens or 0) - (request.cached_tokens or 0))
            share = min(1, request.miss.reread_tokens / computed) if request.miss else 0
            seconds["reread"] = share * seconds["prefill"]
            seconds["prefill"] -= seconds["reread"]
    elif request.first_token_ns is not None:  # An older recording has only its times, and they hold any stalls.
        seconds["prefill"] = (request.first_token_ns - request.began_ns) / 1e9
        seconds["decode"] = (request.at_ns - request.first_token_ns) / 1e9
    if request.is_polled:  # A part of which the polls saw nothing is not known to be 0.
        seconds = {part: took for part, took in seconds.items() if took}
    seconds["unseen"] = max(0, (request.at_ns - request.arrived_ns) / 1e9 - sum(seconds.values()))
    return seconds


def as_waits(seconds: Seconds) -> Waits:
    return Waits(total_s=sum(seconds.values()), **{f"{part}_s": seconds.get(part) for part in PARTS})


def waits_of(request: Request) -> Waits:
    return as_waits(seconds_of(request))


def slowest_of(requests: Iterable[Request]) -> list[Request]:
    return sorted(requests, key=lambda request: -sum(seconds_of(request).values()))[:SLOWEST_REQUESTS]


def add_requests(sums: LedgerSums, requests: Sequence[Request]) -> None:
    """Add requests to the sums of a ledger."""
    for request in requests:
        seconds = seconds_of(request)
        sums.seconds.update(seconds)
        sums.long_stall_s += request.booked.long_stall_ns / 1e9 if request.booked else 0
        if request.repeats is None:
            sums.unjudged_prefill_s += seconds.get("prefill", 0)
        if request.failed:
            sums.failed += 1
            sums.failed_s += sum(seconds.values())
        if request.miss:
            sums.misses[request.miss.cause] += 1
            sums.reread_tokens[request.miss.cause] += request.miss.reread_tokens
            sums.reread_s.update({request.miss.cause: seconds.get("reread", 0)})
    sums.slowest = slowest_of([*sums.slowest, *requests])


def client_waits(readings: Iterable[Reading]) -> ClientWaits | None:
    """Sum up what the connections showed, if they could be seen."""
    seen = [reading.server.clients for reading in readings if reading.server and reading.server.clients]
    return joined(seen) if seen else None


def queue_from_outside(readings: Sequence[Reading]) -> float | None:
    """Give the seconds for which more clients waited than there are slots, by connections or by a gauge."""
    nanoseconds = []
    for reading in readings:
        if server := reading.server:
            if server.clients and server.slots:
                nanoseconds.append(server.clients.beyond_slots_ns)
            elif server.queued is not None:
                nanoseconds.append(server.queued * reading.since_ns)
    return sum(nanoseconds) / 1e9 if nanoseconds else None


def load_seconds(stream: Recording) -> float:
    """Give the seconds for which clients waited for a model to load or to wake.

    A runner is started by a request, so at least that one waits for it.
    """
    began_ns = stream.readings[0].at_ns - stream.readings[0].since_ns if stream.readings else 0
    loads = [each for each in stream.models if each.role == "main" and not each.is_restart and each.at_ns >= began_ns]
    by_runners = sum(each.load_ns or 0 for each in loads if (each.load_ns or 0) <= each.at_ns)
    servers = [reading.server for reading in stream.readings if reading.server]
    by_clients = sum(each.clients.unanswered_ns for each in servers if each.clients and each.state == "loading")
    return max(by_runners, by_clients) / 1e9


def seconds_by_counters(counted: Counted) -> Seconds:
    """Divide the time of a server that times its requests itself, as vLLM does. Its stalls are part of its decode."""
    _, decode_ns = timed_generation(counted)
    nanoseconds = {"queue": counted.queue_ns, "prefill": counted.prompt_ns, "decode": decode_ns}
    seconds = {part: ns / 1e9 for part, ns in nanoseconds.items() if ns is not None}
    before_first_token = (counted.first_token_ns or 0) / 1e9
    return seconds | {"unseen": max(0, before_first_token - seconds.get("queue", 0) - seconds.get("prefill", 0))}


def seconds_of_the_rest(rest_s: float, beyond_slots_s: float) -> Seconds:
    """Divide the time that connections waited beyond what is booked. `beyond_slots_s` is their unbooked queue.

    A request can wait for a slot before the probe sees it: llama-server reads none while its HTTP threads are taken.
    """
    queue_s = max(0, min(rest_s, beyond_slots_s))
    return {"queue": queue_s, "unseen": max(0, rest_s - queue_s)}


def add_what_readings_show(seconds: Seconds, stream: Recording) -> Seconds:
    """Complete the requests' sums by what only the connections or the server's counters show."""
    counted = total_counted(stream.readings)
    if counted and (counted.first_token_ns is not None or not seconds.keys() & {"prefill", "decode"}):
        seconds = seconds_by_counters(counted)
    clients = client_waits(stream.readings)
    has_arrivals = "queue" in seconds
    if not has_arrivals and (queue := queue_from_outside(stream.readings)) is not None:
        seconds["queue"] = queue
    if clients or "steps" in stream.header.provides:
        seconds["load"] = load_seconds(stream)
    if clients and clients.streams and "decode" not in seconds:  # Then an answer's first byte is its first token.
        seconds["decode"] = (clients.waited_ns - clients.unanswered_ns) / 1e9
        seconds["prefill"] = max(0, clients.first_byte_ns / 1e9 - seconds.get("queue", 0) - seconds["load"])
    if clients:
        rest_s = clients.waited_ns / 1e9 - sum(seconds.values())
        rest = seconds_of_the_rest(rest_s, clients.beyond_slots_ns / 1e9 - seconds.get("queue", 0))
        seconds["unseen"] = seconds.get("unseen", 0) + rest["unseen"]
        if "queue" in seconds:
            seconds["queue"] += rest["queue"]
    return seconds


class Ledger:
    """The waits of all requests of a stream, also of those that have not ended."""

    def __init__(self, stream: Recording) -> None:
        self.header = stream.header
        self.counted = total_counted(stream.readings)
        self.requests = latest_of_each(stream.requests)
        self.sums = LedgerSums()
        for earlier in stream.earlier.requests.values():
            self.sums.add(earlier.ledger)
        add_requests(self.sums, self.requests)
        self.sums.long_stall_s += sum(progress.stalled_ns for progress in progress_in(stream.readings)) / 1e9
        self.seconds = add_what_readings_show(dict(self.sums.seconds), stream)
        self.waits = as_waits(self.seconds)

    def share(self, seconds: float) -> float:
        """Give some seconds as a share of all that clients waited."""
        return min(1, seconds / self.waits.total_s) if self.waits.total_s else 0

    def of(self, *parts: str) -> float:
        return sum(self.seconds.get(part, 0) for part in parts)

    @property
    def computing_s(self) -> float:
        """The seconds that a faster engine would shorten. From outside, some of them may be unseen."""
        return self.of("reread", "prefill", "stalled", "decode", "unseen")

    @property
    def has_late_arrivals(self) -> bool:
        """Whether the connections show a queue that the requests' own times lack. Then more overlapped than seem to."""
        return self.share(self.of("queue") - self.sums.seconds["queue"]) >= TELLING_EARLY_QUEUE

    def slowest_requests(self) -> list[SlowRequest]:
        return [
            SlowRequest(
                id=request.id,
                arrived=clock_time(self.header, request.arrived_ns),
                prompt_tokens=request.prompt_tokens,
                cached_tokens=request.cached_tokens,
                generated_tokens=request.generated_tokens,
                waits=waits_of(request),
                miss=request.miss,
                failed=request.failed,
            )
            for request in self.sums.slowest
        ]


def clock_time(header: Header, at_ns: int) -> str:
    """Give a moment of a stream in ISO 8601. It is empty if the header does not tell when the stream began."""
    try:
        moment = datetime.fromisoformat(header.created) + timedelta(microseconds=at_ns / 1000)
    except (ValueError, OverflowError):
        return ""
    return moment.isoformat(timespec="milliseconds")


def crowding(requests: Sequence[Request], slots: int) -> tuple[float, int]:
    """Give the share of the queue's time that was for want of a slot, and the most requests that were there at once.

    A request with a free slot waits too, since a server takes new ones up only between two batches.
    """
    changes = Counter[int]()
    for request in requests:
        changes[request.arrived_ns] += 1
        if request.ended_ns is not None:
            changes[request.ended_ns] -= 1
    present = most = beyond_ns = before_ns = 0
    for at_ns, change in sorted(changes.items()):
        beyond_ns += max(0, present - slots) * (at_ns - before_ns)
        present += change
        most = max(most, present)
        before_ns = at_ns
    queue_ns = sum(request.began_ns - request.arrived_ns for request in requests)
    return min(1, beyond_ns / queue_ns) if queue_ns else 0, most
