"""Sends one streaming request, and notes when each of its chunks arrives."""

import asyncio
import re
import statistics
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError

from llmtop.engine.bench.load.chunks import (
    ENDINGS_AT_THE_LIMIT,
    GOOD_ENDINGS,
    Chunk,
    Timings,
    decode_line,
    read_chunk,
    refusal_text,
)
from llmtop.engine.bench.load.endpoint import Endpoint
from llmtop.engine.bench.load.jobs import Job
from llmtop.engine.common.redaction import redacted

LONGEST_LINE_BYTES = 1 << 20
SPARE_CHUNKS = 1000  # beyond twice the tokens that were asked for, after which an answer counts as endless
LONGEST_REFUSAL_BYTES = 4096
LONGEST_ERROR = 160
CONNECT_RETRY_SECONDS = 1.0  # after which TCP asks again, if a server with a full queue of connections has ignored it
TOGETHER_SECONDS = 0.0005  # Chunks that are closer than this came in one delivery.
LEAST_DELIVERIES = 10  # from which a stream that comes in bunches still gives its TPOT to a tenth
LEAST_SHARE_OF_DECODE = 0.75  # of the server's own time for an answer, that a live stream lasts
WHOLE_PROMPT_SHARE = 0.8  # of the tokens that a prompt should have, below which the server has cut it
LEAST_CHUNKS_OF_LIMIT = 0.9  # of the limit on tokens, from which the chunks confirm that an answer reached it
ASKS_FOR_KEY = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
TOO_LONG = re.compile(r"exceeds.*context|longer than.*context")  # in Ollama's refusal of a prompt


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
    has_usage: bool = True  # Without it, `output_tokens` is known only if the answer reached its limit.
    is_whole: bool = False
    status: int | None = None  # of HTTP
    ending: str | None = None  # why the server ended the answer, in its own word
    prompt_was_cut: bool = False
    failure: str | None = None  # its cause, in words that equal failures share
    connect_s: float = 0.0  # that llmtop took to open a connection, before it could write the request
    late_s: float = 0.0  # by which llmtop missed the planned time
    answer: list[str] = field(default_factory=list)  # its pieces, only if the job keeps them
    is_direct: bool = False  # No proxy lies between, so the server itself held back any tokens, such as a tool call's.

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
    def has_decode(self) -> bool:
        """Whether the answer is long enough to have a TPOT. The second of two tokens may be the unseen end token."""
        if self.output_tokens is None:  # Even a single chunk may hold many tokens.
            return bool(self.chunk_times)
        return self.output_tokens > 2 or (self.output_tokens == 2 and len(self.chunk_times) > 1)

    @property
    def arrived_at_once(self) -> bool:
        """Whether the tokens were held back, as by a proxy, so that their times say nothing of the server's speed."""
        if not self.has_decode or not self.chunk_times:
            return False
        gaps = [later - earlier for earlier, later in pairwise(self.chunk_times)]
        if not gaps:
            return True
        if self.server_tpot_ms and self.output_tokens:
            return 1000 * sum(gaps) < LEAST_SHARE_OF_DECODE * self.server_tpot_ms * (self.output_tokens - 1)
        deliveries = 1 + len([gap for gap in gaps if gap >= TOGETHER_SECONDS])
        return statistics.median(gaps) < TOGETHER_SECONDS and deliveries < LEAST_DELIVERIES

    @property
    def server_tpot_ms(self) -> float | None:
        """The time of a token by the server's own clock, if it tells that."""
        if self.timings and self.timings.predicted_ms and self.output_tokens:
            return self.timings.predicted_ms / self.output_tokens
        return None

    @property
    def tpot_ms(self) -> float | None:
        """The time per output token: (last token − first token) ÷ (tokens − 1)."""
        tokens = self.output_tokens or 0
        if len(self.chunk_times) < 2 or tokens < 2 or self.arrived_at_once:
            return self.server_tpot_ms if self.is_direct and self.has_decode else None
        return 1000 * (self.chunk_times[-1] - self.chunk_times[0]) / (tokens - 1)

    @property
    def most_tpot_ms(self) -> float | None:
        """The TPOT, or without a count of tokens the most that it can have been, since a chunk holds at least one."""
        if self.output_tokens is None and (gaps := self.itl_ms):
            return statistics.fmean(gaps)
        return self.tpot_ms

    @property
    def itl_ms(self) -> list[float]:
        """The inter-token latencies: each gap between two chunks."""
        if self.arrived_at_once:
            return []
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
        self.ending = self.ending or chunk.ending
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


def open_session() -> aiohttp.ClientSession:
    """Make a session with no limit on connections, and no proxy. A request has its own time limit."""
    tracing = aiohttp.TraceConfig()
    tracing.on_request_chunk_sent.append(on_request_written)
    return aiohttp.ClientSession(
        # A server may close an idle connection just as it is used again, which would count as its failure.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Accept-Encoding": "identity"},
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


def tokens_without_usage(exchange: Exchange, job: Job) -> int | None:
    """Give the tokens of an answer that was ended by its limit, or None for any other.

    A full context ends an answer with the same word, so the limit counts only if nearly as many chunks came.
    """
    is_confirmed = LEAST_CHUNKS_OF_LIMIT * job.tokens <= len(exchange.chunk_times) <= job.tokens
    return job.tokens if is_confirmed and (exchange.ending or "").lower() in ENDINGS_AT_THE_LIMIT else None


async def receive(response: aiohttp.ClientResponse, exchange: Exchange, job: Job) -> str | None:
    """Read an answer to its end, and give the cause if it failed."""
    exchange.status = response.status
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
        if job.keeps_answer:
            exchange.answer.append(chunk.text)
        if len(exchange.chunk_times) > 2 * job.tokens + SPARE_CHUNKS:
            return "far more tokens than were asked for"
    if not exchange.is_whole:
        return "the stream ended early"
    if exchange.ending and exchange.ending.lower() not in GOOD_ENDINGS:
        return f"the server ended the answer with '{shortened(exchange.ending)}'"
    if exchange.output_tokens is None:
        exchange.has_usage = False
        exchange.output_tokens = tokens_without_usage(exchange, job)
    if not exchange.ending and (exchange.output_tokens or 0) < job.tokens:
        return "the answer stopped short, and the server gave no reason"
    return None


async def send(
    session: aiohttp.ClientSession, endpoint: Endpoint, job: Job, seconds: float, planned: float | None = None
) -> Exchange:
    """Make one request. It never raises for a fault of the server's: the exchange names the failure.

    A request is sent again, and timed anew, if the server asks for its key or if Ollama must cut its prompt.
    """
    body = endpoint.body(job)
    had_key = endpoint.has_asked_for_key
    exchange = await post(session, endpoint, job, body, seconds, planned)
    if exchange.status in ASKS_FOR_KEY and endpoint.key and not had_key:
        endpoint.has_asked_for_key = True
        exchange = await post(session, endpoint, job, body, seconds)
    if endpoint.speaks_ollama and "truncate" not in job.fields and TOO_LONG.search(exchange.failure or ""):
        exchange = await post(session, endpoint, job, body | {"truncate": True}, seconds)
        exchange.prompt_was_cut = True
    if 0 < (exchange.prompt_tokens or 0) < WHOLE_PROMPT_SHARE * job.words:
        exchange.prompt_was_cut = True
    return exchange


async def count_without_a_stream(endpoint: Endpoint, job: Job, seconds: float) -> int | None:
    """Have a prompt counted in an answer that is not streamed. That has a usage even where a stream has none."""
    body = endpoint.body(job) | {"stream": False}
    body.pop("stream_options", None)
    with suppress(aiohttp.ClientError, OSError, ValueError, RecursionError, HttpProcessingError):
        async with (
            asyncio.timeout(seconds),
            open_session() as session,
            session.post(
                endpoint.chat_url,
                json=body,
                headers=endpoint.headers,
                allow_redirects=False,
                trace_request_ctx={"on_written": lambda: None},
            ) as answer,
        ):
            content = b""
            while len(content) < LONGEST_LINE_BYTES and (more := await answer.content.readany()):
                content += more
            usage = decode_line(content).usage
            return usage.prompt_tokens if usage else None
    return None


async def post(
    session: aiohttp.ClientSession,
    endpoint: Endpoint,
    job: Job,
    body: dict[str, Any],
    seconds: float,
    planned: float | None = None,
) -> Exchange:
    """Send a body once, and time its answer."""
    began = time.perf_counter()
    sent = began if planned is None else planned
    exchange = Exchange(sent, late_s=began - sent)

    def note_written() -> None:
        exchange.connect_s = time.perf_counter() - began

    hooks = {"on_written": note_written}
    try:
        async with (
            asyncio.timeout(seconds),
            session.post(
                endpoint.chat_url, json=body, headers=endpoint.headers, allow_redirects=False, trace_request_ctx=hooks
            ) as answer,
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
