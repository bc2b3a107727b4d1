"""Latency and throughput as a server's clients see them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from engine.analysis.phases import latency
from engine.analysis.results import Serving
from engine.analysis.totals import known_sum, ratio
from engine.records.readings import Reading
from engine.records.requests import Request
from engine.records.steps import Step


def latest_of_each(requests: Iterable[Request]) -> list[Request]:
    """Keep the last record of each request, in the order in which the requests first appeared."""
    return list({request.id: request for request in requests}.values())


def busy_ns(requests: Iterable[Request]) -> int:
    """Give the time in which at least one of these requests was being served."""
    busy = 0
    covered_until = 0
    for request in sorted(requests, key=lambda request: request.arrived_ns):
        busy += max(0, request.at_ns - max(request.arrived_ns, covered_until))
        covered_until = max(covered_until, request.at_ns)
    return busy


def gaps_between_tokens(steps: Iterable[Step]) -> Iterator[float]:
    """Give the milliseconds that a request waited for each pass that generated tokens for it.

    A gap also holds the passes in between, such as those of another request's long prompt. Where the request's pass
    before is missing, only the pass's own time is known.
    """
    latest: dict[int | None, tuple[int, int]] = {}  # by request: its next position, and the end of its latest pass
    disturbed_until_ns = 0
    for step in steps:
        if step.is_disturbed:
            disturbed_until_ns = step.at_ns
        for span in step.spans:
            if span.generated and not step.is_disturbed:
                next_position, end_ns = latest.get(span.request, (None, 0))
                follows = span.request is not None and next_position == span.position and end_ns >= disturbed_until_ns
                yield max(step.wall_ns, step.at_ns - end_ns if follows else 0) / 1e6
            latest[span.request] = span.position + span.kept, step.at_ns


class Disturbance:
    """The time and the tokens of the passes that stepping disturbed, which count in no speed and no latency."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = [step for step in steps if step.is_disturbed]  # in the order in which they ran
        self.starts = [step.start_ns for step in self.steps]
        self.tokens: Counter[int | None] = Counter()  # generated, by request
        for step in self.steps:
            for span in step.spans:
                if span.generated:
                    self.tokens[span.request] += span.kept

    def between(self, start_ns: int, end_ns: int) -> list[Step]:
        """List the disturbed steps that began in an interval."""
        return self.steps[bisect_left(self.starts, start_ns) : bisect_left(self.starts, end_ns)]

    def ttft_ms(self, request: Request) -> float | None:
        """Give a request's time to the first token, unless a disturbed pass fell into it."""
        return None if self.between(request.arrived_ns, request.first_token_ns or 0) else request.ttft_ms

    def tpot_ms(self, request: Request) -> float | None:
        """Give a request's time per output token, without the disturbed passes and their tokens."""
        steps = self.between(request.first_token_ns or 0, request.at_ns)
        if request.tpot_ms is None or not steps:
            return request.tpot_ms
        gaps = request.generated_tokens - 1
        calm_gaps = gaps - self.tokens[request.id]
        calm_ms = request.tpot_ms * gaps - sum(step.wall_ns for step in steps) / 1e6
        return calm_ms / calm_gaps if calm_gaps > 0 and calm_ms > 0 else None

    def output_tok_s(self, requests: Sequence[Request]) -> float | None:
        """Give the speed of all requests together, without the disturbed passes and their tokens."""
        tokens = sum(request.generated_tokens - self.tokens[request.id] for request in requests)
        spans = (self.between(request.arrived_ns, request.at_ns) for request in requests)
        disturbed_ns = {step.start_ns: step.wall_ns for steps in spans for step in steps}
        return ratio(max(0, tokens), max(0, busy_ns(requests) - sum(disturbed_ns.values())), 1e9)


def serving(requests: Iterable[Request], readings: Sequence[Reading], steps: Sequence[Step] = ()) -> Serving:
    """Sum up the requests that ended. `steps` are the main model's."""
    ended = [request for request in latest_of_each(requests) if request.ended_ns is not None]
    generated = known_sum(request.generated_tokens for request in ended)
    queues = [reading.server.queued for reading in readings if reading.server and reading.server.queued is not None]
    disturbance = Disturbance(steps)
    return Serving(
        requests=len(ended),
        prompt_tokens=known_sum(request.prompt_tokens for request in ended),
        cached_tokens=known_sum(request.cached_tokens for request in ended),
        generated_tokens=generated,
        drafted_tokens=known_sum(request.drafted_tokens for request in ended),
        accepted_tokens=known_sum(request.accepted_tokens for request in ended),
        output_tok_s=disturbance.output_tok_s(ended),
        ttft_ms=latency(ms for ms in map(disturbance.ttft_ms, ended) if ms is not None),
        tpot_ms=latency(ms for ms in map(disturbance.tpot_ms, ended) if ms is not None),
        itl_ms=latency(gaps_between_tokens(steps)),
        most_queued=max(queues, default=None),
    )
