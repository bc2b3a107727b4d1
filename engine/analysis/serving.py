"""Latency and throughput as a server's clients see them."""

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
    for step in steps:
        for span in step.spans:
            if span.generated:
                next_position, end_ns = latest.get(span.request, (None, 0))
                follows = span.request is not None and next_position == span.position
                yield max(step.wall_ns, step.at_ns - end_ns if follows else 0) / 1e6
            latest[span.request] = span.position + span.kept, step.at_ns


def serving(requests: Iterable[Request], readings: Sequence[Reading], steps: Iterable[Step] = ()) -> Serving:
    """Sum up the requests that ended. `steps` are the main model's."""
    ended = [request for request in latest_of_each(requests) if request.ended_ns is not None]
    generated = known_sum(request.generated_tokens for request in ended)
    queues = [reading.server.queued for reading in readings if reading.server and reading.server.queued is not None]
    return Serving(
        requests=len(ended),
        prompt_tokens=known_sum(request.prompt_tokens for request in ended),
        cached_tokens=known_sum(request.cached_tokens for request in ended),
        generated_tokens=generated,
        drafted_tokens=known_sum(request.drafted_tokens for request in ended),
        accepted_tokens=known_sum(request.accepted_tokens for request in ended),
        output_tok_s=ratio(generated, busy_ns(ended), 1e9),
        ttft_ms=latency(request.ttft_ms for request in ended if request.ttft_ms is not None),
        tpot_ms=latency(request.tpot_ms for request in ended if request.tpot_ms is not None),
        itl_ms=latency(gaps_between_tokens(steps)),
        most_queued=max(queues, default=None),
    )
