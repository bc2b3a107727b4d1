"""What is no model server gets one clear line. The same faults in the middle of a watch end nothing."""

import json
import time
from itertools import chain, repeat

import pytest

from llmtop.engine.common.errors import InputError
from llmtop.engine.servers import contact, http, polling
from llmtop.engine.stream.messages import Notice
from llmtop.engine.watch.attach import subject_for
from tests.attaching import Watching, listener, reply
from tests.helpers import refusal, run
from tests.programs import free_port, llama_server

HEAD = b"HTTP/1.1 200 OK\r\n\r\n"
NO_SERVER = "but no llama-server"


def dripping(start, piece):
    yield start
    while True:
        time.sleep(0.05)
        yield piece


FAULTS = {
    "401": (lambda: reply(b"", 401), "needs an API key"),
    "web page": (lambda: reply(b"<html>Hello</html>"), "is a web page"),
    "redirect": (lambda: reply(b"", 302, "Location: /elsewhere\r\n"), "redirects elsewhere"),
    "no HTTP": (lambda: b"SSH-2.0-OpenSSH_9.6\r\n\r\n", "does not speak HTTP"),
    "hangs up": (lambda: b"", "hung up"),
    "silent": (lambda: dripping(b"", b""), "no whole answer"),
    "dripping head": (lambda: dripping(b"HTTP/1.1 200 OK\r\nX: ", b"x"), "no whole answer"),
    "dripping body": (lambda: dripping(HEAD, b" "), "an answer of over"),
    "endless": (lambda: chain([HEAD], repeat(b"x" * (1 << 20))), "an answer of over"),
    "wrong types": (lambda: reply(b'{"build_info": 7, "version": null}'), NO_SERVER),
    "deep JSON": (lambda: reply(b'{"x":' + b"[" * 100_000), NO_SERVER),
    "no UTF-8": (lambda: reply(b'{"build_info": "\xff", "version": "\xff"}'), NO_SERVER),
    "proxy's 503": (lambda: reply(b"No upstream", 503), NO_SERVER),
}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(contact, "SECONDS_FOR_A_STRANGER", 1.0)
    monkeypatch.setattr(http, "BODY_SECONDS", 0.3)
    monkeypatch.setattr(polling, "UNANSWERING_SECONDS", 0.3)


def llama_answer(line, tokens=0, name="model.gguf"):
    if line == "GET /props":
        return reply(json.dumps({"build_info": name, "model_path": name, "total_slots": 1}).encode())
    return reply(b"[]" if line == "GET /slots" else f"llamacpp:tokens_predicted_total {tokens}\n".encode())


@pytest.mark.parametrize("fault", FAULTS)
def test_a_stranger_is_refused_with_its_cause(fault, impatient, monkeypatch):
    # The stranger lives in this process, in which other tests may have left llama.cpp or a model.
    monkeypatch.setattr(contact, "mapped_files", lambda _pid: set())
    monkeypatch.setattr(contact, "mapped_model", lambda _pid: None)
    answer, cause = FAULTS[fault]
    asked = []
    with listener(lambda line: asked.append(line) or answer()) as url, pytest.raises(InputError, match=cause):
        subject_for(url, None)
    assert set(asked) <= {"GET /props", "GET /api/version", "GET /metrics", "GET /v1/models", "GET /"}


def test_a_refusal_is_one_line_and_exit_code_2(tiny):
    assert "Cannot connect" in refusal("attach", f"127.0.0.1:{free_port()}")
    with llama_server(tiny, "--api-key", "the-right-one") as server:
        line = refusal(server.url, env={"LLMTOP_API_KEY": "not-the-key"})
    assert "refuses the API key" in line
    assert "not-the-key" not in line


@pytest.mark.parametrize("target", ["", "ftp://127.0.0.1", "127.0.0.1:99999", "http://[", "http://a:b@127.0.0.1:1"])
def test_a_malformed_address_is_refused(target):
    with pytest.raises(InputError, match="address"):
        http.base_url(target)


def test_faults_in_the_middle_of_a_watch_end_nothing_and_count_nothing_twice(impatient, monkeypatch):
    monkeypatch.setattr("llmtop.engine.servers.llama_server.SECONDS_BETWEEN_REFUSALS", 0)
    monkeypatch.setattr("tests.attaching.ROUND_SECONDS", 0.02)
    now = {"fault": None, "tokens": 1000}
    asked = []

    def answer(line):
        asked.append(line)
        if now["fault"] is None:
            return llama_answer(line, now["tokens"])
        pieces = FAULTS[now["fault"]][0]()
        return pieces if isinstance(pieces, bytes) else (piece for piece, _ in zip(pieces, range(40), strict=False))

    with listener(answer) as url:
        watching = Watching(url)
        for fault in chain.from_iterable((name, None) for name in FAULTS):
            now["fault"] = fault
            now["tokens"] += 1
            asked.clear()
            watching.until(lambda: len(asked) >= (2 if now["fault"] is None else 1))
        watching.until_state(None)
        watching.finish()
    assert watching.counted.generated_tokens == 2 * len(FAULTS)
    assert "unanswering" in watching.states
    assert "LLMTOP_API_KEY" in watching.of_type(Notice)[0].text
    assert len(watching.models) == 1


def test_a_server_in_a_long_batch_shows_its_model_and_is_busy(impatient):
    with listener(lambda line: llama_answer(line) if line == "GET /props" else dripping(b"", b"")) as url:
        watching = Watching(url)
        watching.until_state("unanswering")
    assert [model.description.name for model in watching.models] == ["model.gguf"]


@pytest.mark.parametrize("form", ["text", "markdown"])
def test_hostile_names_stay_text(form):
    name = "\x1b]0;title\x07[red]<img src=x>\n" + "n" * 100_000
    with listener(lambda line: llama_answer(line, name=name)) as url:
        result = run(url, "--duration", 1, "--format", form)
    assert "red" in result.stdout
    assert not {"\x1b", "\x07"} & set(result.stdout + result.stderr)
    assert len(result.stdout) < 20_000
