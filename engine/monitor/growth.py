"""What a few seconds of one server's work add to its metrics."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from llmtop.engine.analysis.ledger import Ledger, client_waits, queue_from_outside, seconds_of, seconds_of_the_rest
from llmtop.engine.analysis.polled import total_counted
from llmtop.engine.records.readings import ClientWaits
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.sums import PassSums, add_fields


@dataclass
class Growth:
    """That of one model. Latencies are in seconds, with a value for each request."""

    durations: list[float] = field(default_factory=list)
    first_tokens: list[float] = field(default_factory=list)
    per_token: list[float] = field(default_factory=list)
    tokens: Counter[str] = field(default_factory=Counter)  # prompt, which includes the cached ones; cached; generated
    waits: Counter[str] = field(default_factory=Counter)  # seconds by the ledger's part
    stages: Counter[tuple[str, str]] = field(default_factory=Counter)  # seconds by group and device

    def add(self, other: "Growth") -> None:
        add_fields(self, other)


class GrowthMeter:
    """Connections show a wait while it lasts, and a request books it when it ends. A counter cannot take that back.

    So what only the connections showed is held back, and booked once no client is waiting.
    """

    def __init__(self) -> None:
        self.unbooked_s = 0.0
        self.unbooked_queue_s = 0.0  # the part of that in which more clients waited than there are slots

    def of(self, piece: Recording, passes: Sequence[PassSums], model: int) -> dict[int, Growth]:
        """Give the growth by model. `model` gets what is known only of the whole server."""
        growths: defaultdict[int, Growth] = defaultdict(Growth)
        for request in piece.requests:
            growth = growths[request.model]
            growth.durations.append((request.at_ns - request.arrived_ns) / 1e9)
            growth.first_tokens += [request.ttft_ms / 1000] if request.ttft_ms else []
            growth.per_token += [request.tpot_ms / 1000] if request.tpot_ms else []
            counts = {"prompt": request.prompt_tokens, "cached": request.cached_tokens}
            growth.tokens.update({kind: count for kind, count in counts.items() if count is not None})
            growth.tokens["generated"] += request.generated_tokens
            growth.waits.update(seconds_of(request))
        for sums in passes:
            if sums.stages:
                for stage, ns in zip(piece.header_of(sums.model).stages, sums.stages.ns.tolist(), strict=False):
                    growths[sums.model].stages[stage.group, stage.device] += ns / 1e9
        self.add_readings(growths[model], piece, sum((each.waits for each in growths.values()), Counter()))
        return growths

    def add_readings(self, growth: Growth, piece: Recording, booked: Counter[str]) -> None:
        provides = piece.header.provides
        seconds = {}
        if "requests" not in provides:
            seconds = {part: took for part, took in Ledger(piece).seconds.items() if part != "unseen"}
            if counted := total_counted(piece.readings):
                cached = counted.cached_tokens or 0
                prompt = (counted.prompt_tokens or 0) + cached
                growth.tokens.update(prompt=prompt, cached=cached, generated=counted.generated_tokens or 0)
        elif "steps" not in provides or any(request.started_ns is None for request in piece.requests):
            seconds = {"queue": queue_from_outside(piece.readings) or 0}
        growth.waits.update(seconds)
        booked.update(seconds)
        clients = client_waits(piece.readings) or ClientWaits()
        self.unbooked_s += clients.waited_ns / 1e9 - booked.total()
        self.unbooked_queue_s += clients.beyond_slots_ns / 1e9 - booked["queue"]
        is_quiet = not piece.requests and not clients.waited_ns
        books_nothing_later = "requests" not in provides and not total_counted(piece.readings)
        if is_quiet or books_nothing_later:
            growth.waits.update(seconds_of_the_rest(self.unbooked_s, self.unbooked_queue_s))
            self.unbooked_s = self.unbooked_queue_s = 0
