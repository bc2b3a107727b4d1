"""`llmtop bench URL` does not believe an answer that is broken."""

import json
import socketserver
import threading
from contextlib import contextmanager, suppress

import pytest

from tests.helpers import refusal, run, run_json
from tests.programs import ollama_server
from tests.streaming import mock_server

TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture
def prompts(tmp_path):
    def write(*lines):
        path = tmp_path / "prompts.jsonl"
        path.write_text("\n".join(map(json.dumps, lines)))
        return path

    return write


@contextmanager
def dripping_server():
    """Sends headers without end, a byte at a time."""
    ended = threading.Event()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                self.request.sendall(b"HTTP/1.1 200 OK\r\nX-Drip: ")
                while not ended.wait(0.05):
                    self.request.sendall(b"a")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            ended.set()
            server.shutdown()


def test_an_aborted_answer_is_a_failure(prompts):
    with mock_server() as mock:
        path = prompts({"prompt": "abort"}, {"prompt": "fine"})
        (row,) = run_json("bench", mock.url, "--prompts", path, "-n", 20)["results"]
    assert row["failures"] == {"the server ended the answer with 'abort'": 1}
    assert row["output_tokens"] == 20


def test_a_buffered_stream_has_no_tpot_and_passes_no_gate():
    load = ("-n", 12, "--requests", 1, "--runs", 2, "--max-tpot", 1000)
    with mock_server(gap_s=0.01) as direct, mock_server(gap_s=0.01, buffers=True) as proxied:
        result = run_json("bench", direct.url, proxied.url, *load, "--fail-on-regression", 1000, code=3)
    row = result["results"][1]
    assert (row["failed"], row["decode_tok_s"], row["goodput"], result["verdict"]) == (0, None, 0, None)
    assert row["latency"]["itl_ms"]["samples"] == 0
    assert any(f"{proxied.url} arrived at once" in warning for warning in result["warnings"])


def test_an_answer_without_a_visible_token_meets_no_limit():
    with mock_server(fault="hide") as mock:
        result = run_json("bench", mock.url, "-n", 4, "--max-ttft", 60_000)
    assert result["results"][0]["goodput"] == 0
    assert "does not hold 1 user" in result["capacity"][0]


def test_a_lines_fields_are_sent_as_they_are(prompts):
    line = {"tools": TOOLS, "temperature": 0.25, "chat_template_kwargs": {"enable_thinking": False}}
    with mock_server() as mock:
        result = run("bench", mock.url, "--prompts", prompts({"prompt": "hi", "model": "other", **line}), "--warmup", 0)
    (body,) = mock.bodies
    assert {name: body.get(name) for name in line} == line
    assert body["model"] == "mock"
    assert "name another model" in result.stderr


def test_own_prompts_that_a_server_cuts_get_a_warning_and_pass_no_gate(prompts):
    with mock_server(gap_s=0.01) as whole, mock_server(gap_s=0.01, context=256) as cutting:
        load = ("--prompts", prompts({"prompt": "word " * 900}), "-n", 4, "--runs", 2, "--fail-on-regression", 1000)
        result = run("bench", whole.url, cutting.url, *load, code=3)
    assert f"{cutting.url} cut some of your prompts short" in result.stderr
    assert f"{whole.url} cut" not in result.stderr


def test_a_prompt_that_ollama_cuts_gets_a_warning_in_both_apis(tiny, prompts):
    long = {"role": "user", "content": "abcdefghijklmnopqrstuvwxyz" * 35}  # one word, so only Ollama can tell
    short = {"role": "user", "content": "hi"}

    def warns(url, *messages):
        result = run_json("bench", url, "--prompts", prompts({"messages": messages}), "-n", 4, "--warmup", 0)
        assert result["results"][0]["failed"] == 0
        return any("cut some of your prompts" in warning for warning in result["warnings"])

    with ollama_server() as server:
        server.create("tiny", tiny, num_thread=1, num_ctx=256)
        assert warns(server.url, long)
        assert warns(f"{server.url}/v1", long)
        assert warns(server.url, long, {"role": "assistant", "content": "so"}, short)  # It drops whole messages.
        assert not warns(server.url, short)


def test_the_timeout_ends_a_request_whose_headers_drip(monkeypatch):
    with dripping_server() as url:
        assert "no whole answer to /v1/models in 0.5 s" in refusal("bench", url, "--timeout", 0.5)
        monkeypatch.setenv("OLLAMA_HOST", url)
        assert "Ollama took more than 0.5 s" in run("bench", "--ollama-model", "m", "--timeout", 0.5, code=3).stderr
