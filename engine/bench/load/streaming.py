"""Sends one streaming request, and notes when each of its chunks arrives."""

import asyncio
import time
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError

from engine.bench.load.chunks import Chunk, Timings, read_chunk, refusal_text
from engine.bench.load.endpoint import Endpoint
from engine.redaction import redacted

LONGEST_LINE_BYTES = 1 << 20
SPARE_CHUNKS = 1000  # beyond twice the tokens that were asked for, after which an answer counts as endless
LONGEST_REFUSAL_BYTES = 4096
LONGEST_ERROR = 160
CONNECT_RETRY_SECONDS = 1.0  # after which TCP asks again, if a server with a full queue of connections has ignored it


class Job(NamedTuple):
    """What one request asks for."""

    messages: list[dict[str, Any]]
    tokens: int


@dataclass
class Exchange:
    """One request and its answer. Times are seconds of `time.perf_counter`, and counts are the server's own."""

    sent: float  # in an open loop, the time at which it was planned
    ended: float = 0.0
    chunk_times: list[float] = field(default_factory=list)  # of those that held a token
    prompt_tokens: int | None = None  # with the cached ones
    cached_tokens: int | None = None
    output_tokens: int | None = None
    timings: Timings | None = None  # the server's own, if it gives any
    is_whole: bool = False
    failure: str | None = None  # its cause, in words that equal failures share
    connect_s: float = 0.0  # that llmtop took to open a connection, before it could write the request
    late_s: float = 0.0  # by which llmtop missed the planned time

    @property
    def asked(self) -> float:
        """The time from which latencies count.

        Opening the connection is left out. With hundreds of streams, it is mostly a wait for llmtop's own event loop.
        But if the server ignored the first attempt, any client would have waited, so then it counts.
        """
        if self.connect_s >= CONNECT_RETRY_SECONDS:
            return self.sent
        return self.sent + self.connect_s

    @property
    def uncached_tokens(self) -> int:
        """The tokens of the prompt that the server had to prefill."""
        return (self.prompt_tokens or 0) - (self.cached_tokens or 0)

    @property
    def ttft_ms(self) -> float | None:
        """The time to first token: from sending to the first chunk that holds one, reasoning included."""
        return 1000 * (self.chunk_times[0] - self.asked) if self.chunk_times else None

    @property
    def tpot_ms(self) -> float | None:
        """The time per output token: (last token − first token) ÷ (tokens − 1)."""
        tokens = self.output_tokens or 0
        if len(self.chunk_times) < 2 or tokens < 2:
            return None
        return 1000 * (self.chunk_times[-1] - self.chunk_times[0]) / (tokens - 1)

    @property
    def itl_ms(self) -> list[float]:
        """The inter-token latencies: each gap between two chunks."""
        return [1000 * (later - earlier) for earlier, later in pairwise(self.chunk_times)]

    @property
    def request_ms(self) -> float:
        """The time from sending to the end of the answer."""
        return 1000 * (self.ended - self.asked)

    def take(self, chunk: Chunk, at: float) -> None:
        """Note a chunk, which arrived at this time."""
        if chunk.holds_a_token:
            self.chunk_times.append(at)
        if chunk.is_last:
            self.is_whole = True
        if timings := chunk.timings:
            self.timings = timings
            if timings.cache_n is not None:
                self.cached_tokens = timings.cache_n
        if usage := chunk.usage:
            self.prompt_tokens = usage.prompt_tokens
            self.output_tokens = usage.completion_tokens
            if usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens is not None:
                self.cached_tokens = usage.prompt_tokens_details.cached_tokens


async def on_request_written(_session: aiohttp.ClientSession, trace: SimpleNamespace, _chunk: object) -> None:
    """Call the function that `send` gave with its request. aiohttp comes here just before it writes the body."""
    trace.trace_request_ctx["on_written"]()


def open_session(endpoint: Endpoint) -> aiohttp.ClientSession:
    """Make a session with no limit on connections, and no proxy. A request has its own time limit."""
    headers = {"Accept-Encoding": "identity"}
    if endpoint.key:
        headers["Authorization"] = f"Bearer {endpoint.key}"
    tracing = aiohttp.TraceConfig()
    tracing.on_request_chunk_sent.append(on_request_written)
    return aiohttp.ClientSession(
        # A server may close an idle connection just as it is used again, which would count as its failure.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers=headers,
        timeout=aiohttp.ClientTimeout(total=None),
        read_bufsize=LONGEST_LINE_BYTES // 2,
        trace_configs=[tracing],
    )


def shortened(message: str) -> str:
    """Make one short line, without secrets, of what a server said."""
    return " ".join(redacted(message[:LONGEST_REFUSAL_BYTES]).split())[:LONGEST_ERROR]


def connection_fault(error: OSError) -> str:
    """Name the cause. For a refused connection asyncio's own message has only the address."""
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    return shortened(error.strerror or str(error))


async def refusal_of(response: aiohttp.ClientResponse) -> str:
    """Name the status, and what the server said with it."""
    said = refusal_text(await response.content.read(LONGEST_REFUSAL_BYTES))
    return f"HTTP {response.status}: {shortened(said)}" if said else f"HTTP {response.status}"


async def receive(response: aiohttp.ClientResponse, exchange: Exchange, job: Job) -> str | None:
    """Read an answer to its end, and give the cause if it failed."""
    if response.status != HTTPStatus.OK:
        return await refusal_of(response)
    async for line in response.content:
        at = time.perf_counter()
        chunk = read_chunk(line)
        if chunk is None:
            continue
        if chunk.error:
            return f"error in the stream: {shortened(chunk.error)}"
        exchange.take(chunk, at)
        if len(exchange.chunk_times) > 2 * job.tokens + SPARE_CHUNKS:
            return "far more tokens than were asked for"
    if not exchange.is_whole:
        return "the stream ended early"
    return "the server gave no count of tokens" if exchange.output_tokens is None else None


async def send(
    session: aiohttp.ClientSession, endpoint: Endpoint, job: Job, seconds: float, planned: float | None = None
) -> Exchange:
    """Make one request. It never raises for a fault of the server's: the exchange names the failure."""
    body = endpoint.body(job.messages, job.tokens)
    began = time.perf_counter()
    sent = began if planned is None else planned
    exchange = Exchange(sent, late_s=began - sent)

    def note_written() -> None:
        exchange.connect_s = time.perf_counter() - began

    hooks = {"on_written": note_written}
    try:
        async with (
            asyncio.timeout(seconds),
            session.post(endpoint.chat_url, json=body, allow_redirects=False, trace_request_ctx=hooks) as answer,
        ):
            exchange.failure = await receive(answer, exchange, job)
    except TimeoutError:
        exchange.failure = f"no end within {seconds:g} s"
    except aiohttp.ClientConnectorError as error:
        exchange.failure = f"cannot connect: {connection_fault(error.os_error)}"
    except (aiohttp.ClientError, OSError):
        exchange.failure = "the connection broke"
    except (ValueError, RecursionError, HttpProcessingError):
        exchange.failure = "the answer is no stream of JSON"
    exchange.ended = time.perf_counter()
    return exchange
