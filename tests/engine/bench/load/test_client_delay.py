"""What the client itself adds to a latency is left out of it, or else warned of."""

import asyncio
import time
from array import array
from itertools import repeat

import aiohttp
import pytest

from llmtop.engine.bench.load.endpoint import find_endpoint
from llmtop.engine.bench.load.event_loop import Polls
from llmtop.engine.bench.load.jobs import Job
from llmtop.engine.bench.load.streaming import Exchange
from llmtop.engine.bench.load.traffic import Level, Traffic, mean_client_delay_ms, send_traffic
from tests.streaming import mock_server

HELLO = repeat(Job([{"role": "user", "content": "hello"}], 2))


def test_latencies_count_from_after_the_connection_is_open(monkeypatch):
    opened_at = []
    connect = aiohttp.TCPConnector.connect

    async def noting_connect(*arguments, **options):
        connection = await connect(*arguments, **options)
        opened_at.append(time.perf_counter())
        return connection

    monkeypatch.setattr(aiohttp.TCPConnector, "connect", noting_connect)
    with mock_server() as mock:
        traffic = send_traffic(find_endpoint(mock.url), HELLO, Level(1), 1)
    (exchange,) = traffic.exchanges
    assert exchange.sent < opened_at[0] < exchange.sent + exchange.connect_s < exchange.chunk_times[0]
    assert traffic.client_delay_ms > 0


@pytest.mark.parametrize(("connect_s", "ttft_ms"), [(0.02, 1280), (1.0, 1300)])
def test_connecting_counts_only_if_the_server_ignored_the_first_attempt(connect_s, ttft_ms):
    exchange = Exchange(sent=10, ended=11.5, chunk_times=[11.3], connect_s=connect_s)
    assert (exchange.ttft_ms, exchange.request_ms) == pytest.approx((ttft_ms, ttft_ms + 200))


def test_the_delay_is_the_late_start_and_the_wait_of_the_first_token():
    # The loop works for 20 ms, finds the chunk at 1.020, and reads it 15 ms later.
    polls = Polls(began=array("d", [0.5, 1.020, 1.030, 1.040]), ended=array("d", [1.0, 1.020, 1.030, 2.0]))
    exchanges = [Exchange(sent=0, chunk_times=[1.035, 2.5], late_s=0.003), Exchange(sent=0, failure="HTTP 429")]
    assert mean_client_delay_ms(exchanges, polls) == pytest.approx(3 + 20 / 2 + 15)


@pytest.mark.parametrize(
    ("ttft_s", "delay_ms", "warns"), [(0.3, 7, True), (0.3, 5.5, False), (0.01, 4, False), (0.01, 6, True)]
)
def test_a_delay_that_shows_in_ttft_is_warned_of(ttft_s, delay_ms, warns):
    traffic = Traffic([Exchange(sent=0, chunk_times=[ttft_s])], seconds=10, wake_ups=200, client_delay_ms=delay_ms)
    assert traffic.client_was_the_limit == warns


def test_a_round_can_be_sent_from_a_notebooks_event_loop():
    async def cell(endpoint):
        return send_traffic(endpoint, HELLO, Level(2), 4)

    with mock_server() as mock:
        traffic = asyncio.run(cell(find_endpoint(mock.url)))
    assert [each.output_tokens for each in traffic.exchanges] == [2] * 4
