"""Sends many requests: in a closed loop of clients, or in an open loop at a rate."""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import NamedTuple

import aiohttp

from llmtop.engine.bench.load.endpoint import Endpoint
from llmtop.engine.bench.load.event_loop import Polls, run_timed
from llmtop.engine.bench.load.jobs import Job
from llmtop.engine.bench.load.prompts import Prompts, chronicle
from llmtop.engine.bench.load.streaming import Exchange, count_without_a_stream, open_session, send
from llmtop.engine.common.errors import EngineError
from llmtop.engine.common.settings import MAX_STREAMS

DEFAULT_TIMEOUT_SECONDS = 900.0
HEARTBEAT_SECONDS = 0.05
LATE_SECONDS = 0.02  # by which the client may wake late before its own delays show in the figures
LATE_SHARE = 0.1  # of its wake-ups
FORGIVEN_LATE_WAKE_UPS = 2  # In a short round, these alone would exceed that share.
BUSY_CLIENT_SHARE = 0.85  # of a core
CLIENT_SHARE_OF_TTFT = 0.02  # that the client's own delay may take without a warning
FORGIVEN_CLIENT_DELAY_MS = 5.0  # With a very quick server, any client would exceed that share.
CALIBRATION_ATTEMPTS = 4  # A server that fails only some requests is measured all the same.
CALIBRATION_WORDS = (8, 104)  # of a short prompt and a long one, whose difference gives the tokens of a word
LEAST_TOKENS_PER_WORD = 0.5  # A server that reports a constant count would otherwise give 0.


class Level(NamedTuple):
    """How hard a server is driven: by so many clients that each wait for their answer, or by requests a second."""

    concurrency: int | None = None
    rate: float | None = None


@dataclass
class Traffic:
    """One round of requests."""

    exchanges: list[Exchange] = field(default_factory=list)  # those that ended, well or badly
    seconds: float = 0.0
    client_cpu_s: float = 0.0
    wake_ups: int = 0
    late_wake_ups: int = 0
    client_delay_ms: float = 0.0  # an estimate of how much of the mean TTFT is llmtop's own
    was_interrupted: bool = False
    was_cut_short: bool = False  # by its deadline

    @property
    def client_was_the_limit(self) -> bool:
        """Whether llmtop was too busy, or got too little of a core, to take each chunk as it came."""
        is_late = self.late_wake_ups > max(FORGIVEN_LATE_WAKE_UPS, LATE_SHARE * self.wake_ups)
        is_busy = self.client_cpu_s > BUSY_CLIENT_SHARE * max(self.seconds, 1)
        return is_late or is_busy or self.client_lengthened_ttft

    @property
    def client_lengthened_ttft(self) -> bool:
        """Whether first tokens waited for llmtop. They come in bursts, which the round as a whole does not show."""
        ttfts_ms = [exchange.ttft_ms for exchange in self.exchanges if exchange.ttft_ms is not None]
        if not ttfts_ms or self.client_delay_ms <= FORGIVEN_CLIENT_DELAY_MS:
            return False
        return self.client_delay_ms > CLIENT_SHARE_OF_TTFT * statistics.fmean(ttfts_ms)


def mean_client_delay_ms(exchanges: list[Exchange], polls: Polls) -> float:
    """Estimate what llmtop added to the mean TTFT, by sending requests late and by reading their first tokens late."""
    delays_s = [each.late_s + polls.waited_s(each.chunk_times[0]) for each in exchanges if each.chunk_times]
    return 1000 * statistics.fmean(delays_s) if delays_s else 0.0


def arrival_times(requests: int, rate: float) -> list[float]:
    """Give the seconds at which requests arrive, the first at 0.

    The gaps are exponential. They are scaled so that their mean is exactly 1 ÷ rate, which a few draws would miss.
    """
    draws = random.Random(0)  # Each server that is compared gets the same times.
    gaps = [draws.expovariate(rate) for _ in range(requests - 1)]
    scale = len(gaps) / rate / sum(gaps) if gaps else 0
    return [scale * offset for offset in accumulate(gaps, initial=0.0)]


Start = Callable[[aiohttp.ClientSession, asyncio.TaskGroup], Awaitable[None]]  # It begins the tasks of a round.


class Driver:
    """Sends one round. Exchanges are kept as they end, so an interrupt loses only those under way."""

    def __init__(self, endpoint: Endpoint, timeout: float, on_exchange: Callable[[Exchange], None]) -> None:
        self.endpoint = endpoint
        self.timeout = timeout
        self.on_exchange = on_exchange
        self.traffic = Traffic()

    async def send_one(self, session: aiohttp.ClientSession, job: Job, planned: float | None = None) -> None:
        self.keep(await send(session, self.endpoint, job, self.timeout, planned))

    def keep(self, exchange: Exchange) -> None:
        self.traffic.exchanges.append(exchange)
        self.on_exchange(exchange)

    async def client(self, session: aiohttp.ClientSession, jobs: Iterator[Job]) -> None:
        """Act as one client of a closed loop, which sends its next request when the last one has ended."""
        for job in jobs:
            await self.send_one(session, job)

    async def arrivals(
        self, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup, jobs: Iterator[Job], offsets: list[float]
    ) -> None:
        """Requests arrive at their times, however slow the server is. Latency counts from the planned time."""
        began = time.perf_counter()
        for sent, offset in enumerate(offsets):
            planned = began + offset
            await asyncio.sleep(planned - time.perf_counter())
            open_streams = sent - len(self.traffic.exchanges)
            if open_streams >= MAX_STREAMS:
                self.keep(Exchange(planned, planned, failure=f"not sent, since {MAX_STREAMS:,} were still open"))
            else:
                tasks.create_task(self.send_one(session, next(jobs), planned))

    async def watch_own_delay(self) -> None:
        """Sleep again and again, and count how often the event loop wakes late."""
        while True:
            before = time.perf_counter()
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self.traffic.wake_ups += 1
            if time.perf_counter() - before > HEARTBEAT_SECONDS + LATE_SECONDS:
                self.traffic.late_wake_ups += 1

    async def drive(self, start: Start, seconds: float | None) -> None:
        """Begin the round's tasks, and wait for them for at most `seconds`."""
        heartbeat = asyncio.create_task(self.watch_own_delay())
        try:
            async with asyncio.timeout(seconds), open_session() as session, asyncio.TaskGroup() as tasks:
                await start(session, tasks)
        except TimeoutError:
            self.traffic.was_cut_short = True
        finally:
            heartbeat.cancel()


def run_round(driver: Driver, start: Start, deadline: float | None) -> Traffic:
    """Ctrl-C ends the round and keeps what was measured, and so does `deadline`, a time on the monotonic clock."""
    traffic = driver.traffic
    began = time.perf_counter()
    cpu_before = time.process_time()
    seconds_left = None if deadline is None else deadline - time.monotonic()
    polls = Polls()
    try:
        run_timed(driver.drive(start, seconds_left), polls)
    except KeyboardInterrupt:
        traffic.was_interrupted = True
    traffic.client_cpu_s = time.process_time() - cpu_before
    traffic.client_delay_ms = mean_client_delay_ms(traffic.exchanges, polls)
    first_sent = min((exchange.sent for exchange in traffic.exchanges), default=began)
    last_ended = max((exchange.ended for exchange in traffic.exchanges), default=first_sent)
    traffic.seconds = last_ended - first_sent
    return traffic


def send_traffic(
    endpoint: Endpoint,
    jobs: Iterator[Job],
    level: Level,
    requests: int,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    on_exchange: Callable[[Exchange], None] = lambda _: None,
    deadline: float | None = None,
) -> Traffic:
    """Send a round of requests at one level of load, each within `timeout` seconds."""
    driver = Driver(endpoint, timeout, on_exchange)
    unsent = islice(jobs, requests)

    async def start(session: aiohttp.ClientSession, tasks: asyncio.TaskGroup) -> None:
        if level.rate:
            await driver.arrivals(session, tasks, unsent, arrival_times(requests, level.rate))
        for _ in range(level.concurrency or 0):
            tasks.create_task(driver.client(session, unsent))
            await asyncio.sleep(0)  # Or the first request would wait until all others are set up.

    return run_round(driver, start, deadline)


def count_unstreamed(endpoint: Endpoint, job: Job, timeout: float) -> int | None:
    """Have a server whose streams have no usage count a job's prompt."""
    counts: list[int | None] = []

    async def ask() -> None:
        counts.append(await count_without_a_stream(endpoint, job, timeout))

    run_timed(ask(), Polls())
    return counts[0]


def count_prompt_tokens(endpoint: Endpoint, job: Job, timeout: float) -> int | None:
    """Have the server count a prompt, with its chat template. Give None if it counts nothing."""
    for _ in range(CALIBRATION_ATTEMPTS):
        traffic = send_traffic(endpoint, iter([job]), Level(concurrency=1), 1, timeout)
        if traffic.was_interrupted:
            raise KeyboardInterrupt
        (exchange,) = traffic.exchanges
        if not exchange.failure:
            return exchange.prompt_tokens or count_unstreamed(endpoint, job, timeout)
        if traffic.seconds >= timeout:
            break
    cause = exchange.failure
    raise EngineError(f"The first requests to {endpoint.url} failed ({cause}). Check --served-model and its log.")


class Calibration(NamedTuple):
    """How many tokens a server makes of the chronicle's words."""

    overhead_tokens: float  # the chat template, the number and the invitation
    tokens_per_word: float
    is_measured: bool = True  # If the server counts nothing, lengths are in words.

    def prompts(self, prompt_tokens: int, output_tokens: int, depth: int = 0) -> Prompts:
        """Make prompts of about so many tokens, after a shared prefix of about `depth`."""
        words = max(0, round((prompt_tokens - self.overhead_tokens) / self.tokens_per_word))
        prefix = chronicle(random.Random(), round(depth / self.tokens_per_word))
        return Prompts(output_tokens, words, prefix)


def calibrate(endpoint: Endpoint, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> Calibration:
    """Measure the server's tokenizer with two short requests, which also load the model and warm it up."""
    few, many = CALIBRATION_WORDS
    # Each server counts the same text. With other texts, two like servers would get prompts of unlike length.
    jobs = [next(Prompts(output_tokens=1, words=words, draws=random.Random(0))) for words in CALIBRATION_WORDS]
    short, long = (count_prompt_tokens(endpoint, job, timeout) for job in jobs)
    if not short or not long:
        return Calibration(overhead_tokens=0, tokens_per_word=1, is_measured=False)
    per_word = max(LEAST_TOKENS_PER_WORD, (long - short) / (many - few))
    return Calibration(overhead_tokens=short - few * per_word, tokens_per_word=per_word)
