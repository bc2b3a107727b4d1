"""Latency and throughput as a server's clients see them."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from llmtop.engine.analysis.phases import latency
from llmtop.engine.analysis.report_format import Serving
from llmtop.engine.analysis.totals import known_sum, ratio
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.steps import SETUP_PHASES, Step

TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "generated_tokens", "drafted_tokens", "accepted_tokens")


def latest_of_each(requests: Iterable[Request]) -> list[Request]:
    """Keep the last record of each request, in the order in which the requests first appeared."""
    return list({request.id: request for request in requests}.values())


def ended_requests(requests: Iterable[Request]) -> list[Request]:
    return [request for request in latest_of_each(requests) if request.ended_ns is not None]


def steps_for_clients(stream: Recording) -> list[Step]:
    """Pick the measured passes of all main models. A draft's tokens reach no client until a main model accepts them."""
    helpers = {loaded.id for loaded in stream.models if loaded.role != "main"}
    return [step for step in stream.steps if step.model not in helpers and step.phase not in SETUP_PHASES]


def busy_periods(requests: Iterable[Request]) -> list[tuple[int, int]]:
    """Give the start and the end of each time in which at least one of these requests was being served."""
    periods: list[tuple[int, int]] = []
    for request in sorted(requests, key=lambda request: request.arrived_ns):
        if periods and request.arrived_ns <= periods[-1][1]:
            periods[-1] = periods[-1][0], max(periods[-1][1], request.at_ns)
        else:
            periods.append((request.arrived_ns, request.at_ns))
    return periods


def gaps_between_tokens(steps: Iterable[Step], before: Sequence[Step] = ()) -> Iterator[float]:
    """Give the milliseconds that a request waited for each batch that generated tokens for it.

    A gap also holds the passes in between, such as those of another request's long prompt. Where the request's pass
    before is missing, only the pass's own time is known. The steps `before` only begin gaps.
    """
    latest: dict[int | None, tuple[int, int]] = {}  # by request: its next position, and the end of its latest pass
    disturbed_until_ns = 0
    batches: defaultdict[int, list[Step]] = defaultdict(list)  # the passes so far, by model
    for number, step in enumerate(chain(before, steps)):
        if step.is_disturbed:
            disturbed_until_ns = step.at_ns
        batches[step.model].append(step)
        if step.batch_goes_on:
            continue
        batch = batches.pop(step.model)
        start_ns = batch[0].start_ns
        counts = number >= len(before) and not any(each.is_disturbed for each in batch)
        for span in (span for each in batch for span in each.spans):
            if span.generated and counts:
                next_position, end_ns = latest.get(span.request, (None, 0))
                follows = span.request is not None and next_position == span.position and end_ns >= disturbed_until_ns
                yield (step.at_ns - (min(start_ns, end_ns) if follows else start_ns)) / 1e6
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

    def output_tokens(self, requests: Sequence[Request]) -> int:
        """Count the generated tokens of some requests, without those of the disturbed passes."""
        return max(0, sum(request.generated_tokens - self.tokens[request.id] for request in requests))

    def calm_ns(self, periods: Iterable[tuple[int, int]]) -> int:
        """Give the length of some periods, without the disturbed passes in them."""
        lengths = (end - start - sum(step.wall_ns for step in self.between(start, end)) for start, end in periods)
        return sum(ns for ns in lengths if ns > 0)


def known(times: Iterable[float | None]) -> list[float]:
    return [ms for ms in times if ms is not None]


def serving(stream: Recording, *, with_steps: bool = True) -> Serving:
    """Sum up the requests of all models that ended. Without the steps that is quicker, and gives no ITL."""
    ended = ended_requests(stream.requests)
    steps = steps_for_clients(stream) if with_steps else []
    earlier = stream.earlier
    summed = earlier.requests.values()
    tokens = {
        name: known_sum([getattr(each, name) for each in ended] + [sums.tokens.get(name) for sums in summed])
        for name in TOKEN_COUNTS
    }
    queues = [each.server.queued for each in stream.readings if each.server and each.server.queued is not None]
    disturbance = Disturbance(earlier.context + steps)
    output_tokens = disturbance.output_tokens(ended) + earlier.output_tokens
    output_ns = disturbance.calm_ns(busy_periods(ended)) + earlier.output_ns
    return Serving(
        requests=len(ended) + sum(sums.requests for sums in summed),
        prompt_tokens=tokens["prompt_tokens"],
        cached_tokens=tokens["cached_tokens"],
        generated_tokens=tokens["generated_tokens"],
        drafted_tokens=tokens["drafted_tokens"],
        accepted_tokens=tokens["accepted_tokens"],
        output_tok_s=ratio(output_tokens, output_ns, 1e9),
        ttft_ms=latency(known(map(disturbance.ttft_ms, ended)), (sums.ttft_ms for sums in summed)),
        tpot_ms=latency(known(map(disturbance.tpot_ms, ended)), (sums.tpot_ms for sums in summed)),
        itl_ms=latency(gaps_between_tokens(steps, earlier.context), [earlier.itl_ms]),
        failed=len([each for each in ended if each.failed]) + sum(sums.ledger.failed for sums in summed)
        if "steps" in stream.header.provides
        else None,
        most_queued=max(queues, default=None),
    )
