"""`llmtop bench URL` gives a key only to the server that it is for, and only when that asks."""

import pytest

import llmtop
from tests.helpers import refusal, run_json
from tests.programs import llama_server
from tests.streaming import mock_server

LOAD = ("-n", 2, "--requests", 2, "--runs", 1)


def test_a_server_that_asks_for_no_key_gets_none():
    with mock_server() as mock:
        run_json("bench", mock.url, *LOAD, "--api-key", "open-sesame")
    assert set(mock.keys) == {None}


def test_one_key_for_two_servers_is_refused_before_any_request(monkeypatch):
    monkeypatch.setenv("LLMTOP_API_KEY", "open-sesame")
    with mock_server() as a, mock_server() as b:
        assert "One API key would go to several hosts" in refusal("bench", a.url, b.url, *LOAD)
        assert "not that of the URLs" in refusal("bench", a.url, b.url, "--api-key", "key-a,key-b,key-c")
    assert a.keys + b.keys == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["flag", "variable", "python"])
def test_each_server_gets_its_own_key(way, monkeypatch):
    with mock_server(key="key-of-a") as a, mock_server() as b, mock_server(key="key-of-c") as c:
        urls = [a.url, b.url, c.url]
        if way == "python":
            llmtop.bench(urls, tokens=2, requests=2, runs=1, api_key=["key-of-a", None, "key-of-c"])
        elif way == "flag":
            run_json("bench", *urls, *LOAD, "--api-key", "key-of-a,,key-of-c")
        else:
            monkeypatch.setenv("LLMTOP_API_KEY", "key-of-a,,key-of-c")
            run_json("bench", *urls, *LOAD)
    assert [set(mock.keys) for mock in (a, b, c)] == [{None, "Bearer key-of-a"}, {None}, {None, "Bearer key-of-c"}]
    assert len(a.bodies) == len(b.bodies) == len(c.bodies)


def test_the_request_that_llama_server_answers_by_asking_for_its_key_is_no_failure(tiny, tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "hi", "grammar": "root ::= [a-z]+"}')
    with llama_server(tiny, "-c", 512, "--chat-template", "chatml", "--api-key", "open-sesame") as server:
        load = ("--prompts", path, "--warmup", 0, "--concurrency", 2, *LOAD)
        rows = run_json("bench", server.url, f"{server.url}/v1", *load, "--api-key", "open-sesame")["results"]
    assert [(row["requests"], row["failed"]) for row in rows] == [(2, 0)] * 2
