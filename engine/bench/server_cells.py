"""One cell of a load test, and the figures of its requests."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llmtop.engine.analysis.phases import latency
from llmtop.engine.analysis.totals import ratio
from llmtop.engine.bench.benchmark_format import Latencies, Result
from llmtop.engine.bench.cells import deviation, known
from llmtop.engine.bench.load.endpoint import Endpoint
from llmtop.engine.bench.load.jobs import Job
from llmtop.engine.bench.load.replay import Replay
from llmtop.engine.bench.load.streaming import WHOLE_PROMPT_SHARE, Exchange
from llmtop.engine.bench.load.traffic import Level, Traffic

MOST_CAUSES = 10  # of failure, that a result lists
GOOD_SHARE = 0.95  # of the requests, that must meet the limits at a load that a server holds

Speed = Callable[[Sequence[Traffic]], float | None]  # one of the measures below, in which more is better


def is_within(ms: float | None, limit_ms: float | None) -> bool:
    """Tell whether a latency keeps a limit. One that could not be measured does not."""
    return limit_ms is None or (ms is not None and ms <= limit_ms)


class Limits(NamedTuple):
    """What a request must meet to count as good."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None
    are_assumed: bool = False  # Then an answer without a TPOT is judged by the most that it can have been.

    def are_met_by(self, exchange: Exchange) -> bool:
        """Tell whether a request ended well and in time."""
        if exchange.failure or not is_within(exchange.ttft_ms, self.ttft_ms):
            return False
        if exchange.chunk_times and not exchange.has_decode:  # Nobody waited for a second token.
            return True
        if self.are_assumed and exchange.arrived_at_once:
            least_tokens = exchange.output_tokens or len(exchange.chunk_times)
            return is_within(exchange.request_ms / max(1, least_tokens - 1), self.tpot_ms)
        return is_within(exchange.most_tpot_ms, self.tpot_ms)

    def count_good(self, exchanges: Sequence[Exchange]) -> int:
        """Count the requests that ended well and in time."""
        return sum(map(self.are_met_by, exchanges))

    def are_held(self, exchanges: Sequence[Exchange]) -> bool:
        """Tell whether nearly all requests ended well and in time."""
        return bool(exchanges) and self.count_good(exchanges) / len(exchanges) >= GOOD_SHARE


def answered(rounds: Sequence[Traffic]) -> list[Exchange]:
    """Give the requests of some rounds that did not fail."""
    return [exchange for traffic in rounds for exchange in traffic.exchanges if not exchange.failure]


def output_tokens(rounds: Sequence[Traffic]) -> int | None:
    """Sum the tokens of all answers, or give None if those of any are not known."""
    counts = [exchange.output_tokens for exchange in answered(rounds)]
    return None if None in counts else sum(filter(None, counts))


def output_speed(rounds: Sequence[Traffic]) -> float | None:
    """Give the tokens of all answers ÷ the seconds from the first request to the last answer."""
    return ratio(output_tokens(rounds), sum(traffic.seconds for traffic in rounds))


def decode_speed(rounds: Sequence[Traffic]) -> float | None:
    """Give the speed that one request sees: 1 ÷ the mean TPOT."""
    return ratio(1000, latency(each.tpot_ms for each in answered(rounds) if each.tpot_ms).mean)


def prefill_speed(rounds: Sequence[Traffic]) -> float | None:
    """Give the prompt tokens that were not cached ÷ TTFT, which includes any wait in a queue."""
    timed = [exchange for exchange in answered(rounds) if exchange.ttft_ms and exchange.prompt_tokens is not None]
    tokens = sum(max(0, each.uncached_tokens) for each in timed)
    return ratio(tokens, sum(each.ttft_ms or 0 for each in timed), 1000)


def answers_per_wait(rounds: Sequence[Traffic]) -> float | None:
    """Give the answers ÷ the seconds that clients waited. A request that failed was a wait for nothing."""
    waited_ms = sum(exchange.request_ms for traffic in rounds for exchange in traffic.exchanges)
    return ratio(len(answered(rounds)), waited_ms, 1000)


def first_token_speed(rounds: Sequence[Traffic]) -> float | None:
    """Give 1 ÷ the mean TTFT. Unlike the speed of prefill, it needs no count of cached tokens, which some lack."""
    return ratio(1000, latency(each.ttft_ms for each in answered(rounds) if each.ttft_ms).mean)


def speeds_by_round(speed: Speed, rounds: Sequence[Traffic]) -> list[float | None]:
    """Give one measure of speed for each round by itself."""
    return [speed([traffic]) for traffic in rounds]


def latencies_of(exchanges: Sequence[Exchange]) -> Latencies:
    """Give the distribution of each kind of latency over some answered requests."""
    return Latencies(
        ttft_ms=latency(known(each.ttft_ms for each in exchanges)),
        tpot_ms=latency(known(each.tpot_ms for each in exchanges)),
        itl_ms=latency(gap for each in exchanges for gap in each.itl_ms),
        request_ms=latency(each.request_ms for each in exchanges),
    )


@dataclass
class ServerCell:
    """One server under one load."""

    server: str  # its letter, since the same address may be given twice
    endpoint: Endpoint
    level: Level
    depth: int
    prompt_tokens: int | None  # that were asked for; None with the user's own prompts
    requests: int  # in a round
    jobs: Iterator[Job]
    prefix: str = ""
    rounds: list[Traffic] = field(default_factory=list)
    replay: Replay | None = None  # in place of the jobs; the level is then its number of users

    @property
    def load(self) -> tuple[Level, int, int | None]:
        """What the cells that are compared across servers have in common."""
        return self.level, self.depth, self.prompt_tokens

    @property
    def whole_rounds(self) -> list[Traffic]:
        """The rounds that Ctrl-C did not cut short."""
        return [traffic for traffic in self.rounds if not traffic.was_interrupted]

    @property
    def exchanges(self) -> list[Exchange]:
        return [exchange for traffic in self.rounds for exchange in traffic.exchanges]

    @property
    def has_cut_prompts(self) -> bool:
        """Whether the server read only a part of any prompt."""
        least = WHOLE_PROMPT_SHARE * (self.depth + (self.prompt_tokens or 0))
        context = self.endpoint.context or math.inf
        return any(
            each.prompt_was_cut or (each.prompt_tokens and not least <= each.prompt_tokens < context)
            for each in answered(self.rounds)
        )

    def result(self, limits: Limits) -> Result:
        """Sum up all rounds. A request that failed counts in `failed`, and in no speed or latency."""
        exchanges = self.exchanges
        good = answered(self.rounds)
        seconds = sum(traffic.seconds for traffic in self.rounds)
        failures = Counter(exchange.failure for exchange in exchanges if exchange.failure)
        decode = [speed for speed in speeds_by_round(decode_speed, self.rounds) if speed]
        lengths = [each.prompt_tokens for each in good if each.prompt_tokens is not None]
        cached = [each.cached_tokens for each in good if each.cached_tokens is not None]
        # Without a count of cached tokens, a shared prefix would pass for work that was done.
        prefill_rounds = self.rounds if cached or not (self.depth or self.replay) else []
        prefill = [speed for speed in speeds_by_round(prefill_speed, prefill_rounds) if speed]
        latencies = latencies_of(good)
        return Result(
            model=self.endpoint.model,
            engine=self.endpoint.kind or "OpenAI-compatible",
            program=self.endpoint.url,
            version=self.endpoint.version,
            threads=None,
            depth=self.depth,
            prompt_tokens=round(statistics.fmean(lengths)) if lengths else None,
            cached_tokens=round(statistics.fmean(cached)) if cached else None,
            flash_attn=None,
            cache_type=None,
            batch=None,
            gpu_layers=None,
            delay=None,
            runs=len([traffic for traffic in self.rounds if answered([traffic])]),
            decode_tok_s=decode_speed(self.rounds),
            decode_deviation=deviation(decode),
            decode_samples=decode,
            prefill_tok_s=prefill_speed(prefill_rounds),
            prefill_deviation=deviation(prefill),
            prefill_samples=prefill,
            ttft_ms=latencies.ttft_ms.mean,
            error=next(iter(failures), None) if not good else None,
            concurrency=self.level.concurrency,
            rate=self.level.rate,
            requests=len(exchanges),
            failed=failures.total(),
            failures=dict(failures.most_common(MOST_CAUSES)),
            seconds=seconds,
            output_tokens=output_tokens(self.rounds),
            output_tok_s=output_speed(self.rounds),
            goodput=limits.count_good(exchanges) / seconds if seconds else None,
            latency=latencies,
            server=self.server,
        )
