"""The streaming client, against a mock."""

import json
import socket
import statistics
import time
from itertools import cycle, islice, pairwise

import pytest

from llmtop.engine.bench.load.chunks import read_chunk
from llmtop.engine.bench.load.endpoint import Endpoint, find_endpoint
from llmtop.engine.bench.load.jobs import Job
from llmtop.engine.bench.load.own_prompts import read_jobs
from llmtop.engine.bench.load.traffic import Level, Traffic, arrival_times, calibrate, send_traffic
from llmtop.engine.common.errors import InputError
from tests.streaming import mock_server


def saying(prompt, tokens=12):
    return cycle([Job([{"role": "user", "content": prompt}], tokens)])


def one_exchange(endpoint, prompt, timeout=60):
    (exchange,) = send_traffic(endpoint, saying(prompt), Level(1), 1, timeout).exchanges
    return exchange


def test_tokens_are_the_servers_count_and_reasoning_starts_the_answer():
    with mock_server(ttft_s=0.05, gap_s=0.02, tokens_per_chunk=3, reasoning_chunks=2) as mock:
        exchange = one_exchange(find_endpoint(mock.url), "two words")
    assert (exchange.failure, exchange.prompt_tokens, exchange.output_tokens) == (None, 32, 12)
    assert len(exchange.chunk_times) == 4  # two of reasoning and two of content, and not the empty first one
    assert exchange.ttft_ms >= 50
    assert exchange.request_ms >= 50 + 3 * 20


def test_256_streams_are_open_at_once():
    with mock_server(gathers=256, tokens_per_chunk=4) as mock:
        traffic = send_traffic(find_endpoint(mock.url), saying("hello"), Level(256), 300, timeout=60)
    counts = [(each.failure, each.output_tokens, len(each.chunk_times)) for each in traffic.exchanges]
    assert counts == [(None, 12, 3)] * 300


def test_an_open_loop_does_not_wait_for_answers():
    with mock_server(gathers=6) as mock:
        traffic = send_traffic(find_endpoint(mock.url), saying("hello"), Level(rate=50), 6, timeout=60)
    assert [each.failure for each in traffic.exchanges] == [None] * 6
    planned = sorted(each.sent for each in traffic.exchanges)
    assert planned[-1] - planned[0] == pytest.approx(5 / 50)


def test_arrivals_have_exponential_gaps():
    gaps = [later - earlier for earlier, later in pairwise(arrival_times(5000, rate=4))]
    assert statistics.fmean(gaps) == pytest.approx(0.25)
    assert statistics.stdev(gaps) == pytest.approx(0.25, rel=0.05)
    assert arrival_times(1, rate=4) == [0]


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("refuse", "HTTP 429: too busy"),
        ("break", "the connection broke"),
        ("stop early", "the stream ended early"),
        ("garble", "the answer is no stream of JSON"),
        ("fail late", "error in the stream: out of memory"),
        ("abort", "the server ended the answer with 'abort'"),
        ("give up", "the answer stopped short, and the server gave no reason"),
        ("hang", "no end within 0.1 s"),
    ],
)
def test_a_failure_is_named(prompt, cause):
    with mock_server() as mock:
        assert one_exchange(find_endpoint(mock.url), prompt, 0.1 if prompt == "hang" else 60).failure == cause


def test_a_reason_that_is_the_word_null_ends_no_answer():
    """KoboldCpp 1.76 sends this with each token."""
    chunk = read_chunk(b'data: {"choices": [{"index": 0, "finish_reason": "null", "delta": {"content": "The"}}]}')
    assert (chunk.holds_a_token, chunk.is_last, chunk.ending) == (True, False, None)


def test_a_refused_connection_is_named():
    with socket.socket() as unheard:  # It holds the port, and does not listen.
        unheard.bind(("127.0.0.1", 0))
        endpoint = Endpoint(f"http://127.0.0.1:{unheard.getsockname()[1]}", "mock", None)
        assert one_exchange(endpoint, "hello").failure == "cannot connect: connection refused"


def test_a_client_that_stalls_knows_that_it_was_the_limit():
    with mock_server(ttft_s=0.01) as mock:
        endpoint = find_endpoint(mock.url)
        traffic = send_traffic(endpoint, saying("hello"), Level(1), 6, on_exchange=lambda _: time.sleep(0.1))
    assert traffic.client_was_the_limit
    assert Traffic(seconds=10, client_cpu_s=9.5, wake_ups=200).client_was_the_limit
    assert not Traffic(seconds=10, client_cpu_s=2, wake_ups=200, late_wake_ups=5).client_was_the_limit


def test_prompts_have_the_length_asked_for_and_share_only_their_prefix():
    with mock_server() as mock:
        endpoint = find_endpoint(mock.url)
        prompts = calibrate(endpoint).prompts(100, 4, depth=50)
        traffic = send_traffic(endpoint, prompts, Level(1), 2)
    assert [each.prompt_tokens for each in traffic.exchanges] == [150, 150]
    texts = [job.messages[0]["content"].split() for job in islice(prompts, 5)]
    assert len({tuple(words[:50]) for words in texts}) == 1
    assert len({words[50] for words in texts}) > 1


def test_each_server_measures_its_tokenizer_on_the_same_text():
    with mock_server() as a, mock_server() as b:
        calibrate(find_endpoint(a.url))
        calibrate(find_endpoint(b.url))
    assert len(a.bodies) == 2
    assert a.bodies == b.bodies


def test_ollama_gets_no_option_that_reloads_it():
    body = Endpoint("http://127.0.0.1", "smol", "Ollama", speaks_ollama=True).body(Job([], 7))
    assert body == {"model": "smol", "messages": [], "stream": True, "truncate": False, "options": {"num_predict": 7}}


def test_ollamas_lines():
    assert read_chunk(b'{"message": {"content": "", "thinking": "hm"}, "done": false}').holds_a_token
    last = read_chunk(b'{"message": {"content": ""}, "done": true, "prompt_eval_count": 9, "eval_count": 4}')
    assert (last.holds_a_token, last.is_last) == (False, True)
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (9, 4)


def test_own_prompts_may_come_from_windows(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "one\u2028line"}]
    lines = ['{"prompt": "café"}', "", json.dumps({"messages": chat, "max_tokens": 3}, ensure_ascii=False)]
    path = tmp_path / "prompts.jsonl"
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert read_jobs(path, 8) == [Job([{"role": "user", "content": "café"}], 8), Job(chat, 3)]


def test_a_bad_line_is_named_and_not_quoted(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "fine"}\nprivate words\n')
    with pytest.raises(InputError, match="Line 2") as caught:
        read_jobs(path, 8)
    assert "private" not in str(caught.value)


def test_ollama_gets_a_lines_sampling_among_its_options():
    job = Job([], 7, {"temperature": 0.2, "stop": "END", "tools": [{}], "options": {"top_k": 3}, "tool_choice": "auto"})
    body = Endpoint("http://127.0.0.1", "smol", "Ollama", speaks_ollama=True).body(job)
    assert body["options"] == {"num_predict": 7, "temperature": 0.2, "stop": ["END"], "top_k": 3}
    assert (body["tools"], job.unknown_to_ollama()) == ([{}], {"tool_choice"})
