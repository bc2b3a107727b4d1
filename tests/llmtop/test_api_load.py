"""`llmtop.bench` with URLs, against a mock."""

import pytest

import llmtop
from tests.streaming import mock_server

pytestmark = pytest.mark.filterwarnings("ignore:The client was itself a limit", "ignore:.*arrived at once")


def test_each_load_gives_a_row():
    with mock_server() as mock:
        result = llmtop.bench(mock.url, concurrency=[1, 2], requests=4, prompt_tokens=100, tokens=3, served_model="m")
    rows = [(row.concurrency, row.requests, row.failed, row.prompt_tokens, row.output_tokens) for row in result.results]
    assert rows == [(1, 4, 0, 100, 12), (2, 4, 0, 100, 12)]
    assert {body["model"] for body in mock.bodies} == {"m"}


def test_failed_requests_fail_the_gate():
    with mock_server() as good, mock_server(fails_every=5) as bad:
        result = llmtop.bench([good.url, bad.url], tokens=4, warmup=0, threshold=10)
    assert (result.verdict, result.failed_requests) == ("slower", True)


def test_own_prompts_and_the_key_are_sent(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "echo the key"}\n')
    with mock_server() as mock:
        (row,) = llmtop.bench(mock.url, prompts=path, api_key="open-sesame", warmup=0).results
    assert row.failures == {"HTTP 401: bad key ***": 1}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"threads": 2}, "cannot change a running server"),
        ({"quality": True}, "only with other servers"),
        ({"concurrency": [1, 0]}, "concurrency cannot be 0"),
        ({"rate": []}, "rate has no values"),
        ({"concurrency": 2, "rate": 1}, "Give only one"),
    ],
)
def test_a_bad_option_is_refused_before_any_request(options, words):
    with mock_server() as mock, pytest.raises(llmtop.InputError, match=words):
        llmtop.bench(mock.url, **options)
    assert mock.bodies == []


def test_a_servers_option_needs_a_url():
    with pytest.raises(llmtop.InputError, match="--concurrency is for a server"):
        llmtop.bench("model.gguf", concurrency=2)
