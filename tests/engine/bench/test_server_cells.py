"""The formulas of a load test, on exchanges whose figures can be worked out by hand."""

import pytest

from llmtop.engine.bench.benchmark_format import Benchmark
from llmtop.engine.bench.experiment import Experiment
from llmtop.engine.bench.load.chunks import Timings
from llmtop.engine.bench.load.endpoint import Endpoint
from llmtop.engine.bench.load.streaming import Exchange
from llmtop.engine.bench.load.traffic import Level, Traffic
from llmtop.engine.bench.server_capacity import capacity
from llmtop.engine.bench.server_cells import Limits, ServerCell
from llmtop.engine.bench.server_comparison import judge, server_leaders
from llmtop.exports.load import document
from llmtop.exports.plain import as_text

ENDPOINT = Endpoint("http://127.0.0.1", "mock", None)
REFUSED = Exchange(sent=0, ended=0.1, failure="HTTP 429")


def answer(*chunk_times, tokens=5, cached=None):
    return Exchange(0, chunk_times[-1], list(chunk_times), 100, cached, tokens)


def cell(*rounds, server="A", clients=1, depth=0, interrupted=False):
    traffic = [Traffic(exchanges, seconds=4, was_interrupted=interrupted) for exchanges in rounds]
    return ServerCell(server, ENDPOINT, Level(clients), depth, 100, 1, iter([]), rounds=traffic)


def test_figures():
    quick = answer(0.1, 0.2, 0.5, tokens=9, cached=20)  # TPOT is 400 ms ÷ 8
    slow = answer(0.7, 1.3, tokens=5, cached=20)  # TPOT is 600 ms ÷ 4
    result = cell([quick, slow, REFUSED]).result(Limits(ttft_ms=500))
    assert (result.requests, result.failed, result.failures) == (3, 1, {"HTTP 429": 1})
    assert (result.output_tokens, result.output_tok_s, result.goodput) == (14, 14 / 4, 1 / 4)
    assert (result.decode_tok_s, result.prefill_tok_s) == pytest.approx((10, 160 / 0.8))
    times = result.latency
    assert (times.ttft_ms.p50, times.ttft_ms.p99) == pytest.approx((100, 700))
    assert (times.tpot_ms.p50, times.tpot_ms.p99) == pytest.approx((50, 150))
    assert (times.itl_ms.min, times.itl_ms.p50, times.itl_ms.max) == pytest.approx((100, 300, 600))
    assert times.request_ms.mean == pytest.approx(900)


def test_a_prefix_gives_no_speed_of_prefill_unless_the_server_counts_cached_tokens():
    assert cell([answer(0.1, 0.2)], depth=80).result(Limits()).prefill_tok_s is None
    assert cell([answer(0.1, 0.2, cached=80)], depth=80).result(Limits()).prefill_tok_s == pytest.approx(200)


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        (50, "does not hold 1 user at a time"),
        (250, "holds 2 users at a time, but not 4 users at a time"),
        (500, "holds at least 4 users at a time"),
    ],
)
def test_capacity(limit, words):
    cells = [cell([answer(0.1 * clients, 1)], clients=clients) for clients in (4, 1, 2)]
    cells.append(cell([], clients=8, interrupted=True))
    assert capacity(cells, Limits(ttft_ms=limit), "It") == f"It {words} (TTFT ≤ {limit} ms for 95% of the requests)."


@pytest.mark.parametrize(
    ("of_b", "is_slower"),
    [
        ([answer(0.1, 0.5)], False),
        ([answer(0.1, 0.5, cached=50)], False),  # Only B counts its cached tokens.
        ([answer(0.1, 0.9)], True),
        ([answer(0.2, 0.6)], True),
        ([answer(0.1, 0.5), REFUSED], True),
    ],
)
def test_gate(of_b, is_slower):
    benchmark = Benchmark(results=[], machine=None)
    judge(benchmark, [[cell(*[[answer(0.1, 0.5)]] * 5), cell(*[of_b] * 5)]], Experiment(5), threshold=0.05)
    assert (benchmark.verdict == "slower") == is_slower


def test_the_faster_server_is_named_before_the_tables():
    cells = [cell(*[[answer(0.1, 0.9)]] * 3), cell(*[[answer(0.1, 0.5)]] * 3, server="B")]
    results = [each.result(Limits()) for each in cells]
    benchmark = Benchmark(results=results, machine=None, leaders=server_leaders(cells, Experiment(5)))
    opening, _ = as_text(document(benchmark), to_terminal=False).split("Servers\n")
    (line,) = [line for line in opening.splitlines() if line.startswith("decode, 1 client")]
    assert "server B at 10.0 tok/s" in line


@pytest.mark.parametrize(("failures_of_b", "is_slower"), [(7, False), (9, True)])
def test_one_failure_of_a_does_not_excuse_many_of_b(failures_of_b, is_slower):
    # Against 1 of 20, Fisher's test gives 0.022 for 7 of 20, and 0.004 for 9.
    def with_failures(count):
        return cell([answer(0.1, 0.5)] * (10 - count) + [REFUSED] * count, [answer(0.1, 0.5)] * 10)

    benchmark = Benchmark(results=[], machine=None)
    judge(benchmark, [[with_failures(1), with_failures(failures_of_b)]], Experiment(5), threshold=0.05)
    assert benchmark.failed_requests == is_slower


def test_a_stream_that_comes_in_a_few_blocks_has_no_tpot():
    def in_blocks(count):
        return answer(*[1 + block + 1e-5 * place for block in range(count) for place in range(20)], tokens=20 * count)

    assert in_blocks(3).tpot_ms is None  # The formula gives 34 ms, for a true 50.
    assert in_blocks(20).tpot_ms == pytest.approx(50, rel=0.1)


def test_the_servers_own_clock_tells_a_very_quick_stream_from_one_that_was_held_back():
    quick = answer(0.1, 0.1001, 0.1002, 0.1003, tokens=4)
    quick.timings = Timings(predicted_ms=0.4)
    assert quick.tpot_ms == pytest.approx(0.1)
    quick.timings = Timings(predicted_ms=40)
    assert quick.tpot_ms is None
