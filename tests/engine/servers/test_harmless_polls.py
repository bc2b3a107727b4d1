"""The polls cost a server neither its metrics, its sleep nor its key, and lose none of its work."""

import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import llmtop
from llmtop.engine.servers import contact
from llmtop.engine.servers import llama_server as poller
from llmtop.engine.servers.http import Client, KeyNeeded, Unreachable
from tests.attaching import PATIENCE_SECONDS, Watching, complete
from tests.probing import NO_BYTES, Probed, llmtop_run, until_interrupted
from tests.programs import llama_server

KEY = "a-key-for-this-test"
ENDLESS = ("-c", 8192, "--context-shift")


@pytest.fixture
def asked(monkeypatch):
    paths = []
    get = Client.get
    monkeypatch.setattr(Client, "get", lambda self, path, *rest: paths.append(path) or get(self, path, *rest))
    return paths


@pytest.fixture
def elsewhere(monkeypatch):
    monkeypatch.setattr(contact, "local_server_at", lambda _: None)
    monkeypatch.setattr(contact, "local_listener_at", lambda _: None)


def endless_answer(server):
    body = {"prompt": [5, 6, 7], "n_predict": 10**9, "ignore_eos": True, "logit_bias": NO_BYTES, "stream": True}
    return httpx.stream("POST", f"{server.url}/completion", json=body, timeout=120, trust_env=False)


def test_another_scraper_reads_the_rates_and_the_totals_are_exact(tiny, asked):
    with llama_server(tiny, "--metrics", "-np", 1) as server:
        watching = Watching(server.url)
        watching.until(lambda: watching.counted)
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(complete, server, 200)
            watching.until(answer.done)
        watching.for_readings(2)
        rate = re.search(r"^llamacpp:predicted_tokens_seconds (.*)", server.request("/metrics"), re.MULTILINE)
        assert float(rate[1]) > 0
        assert asked.count("/metrics") == 1
        served = watching.finish().report.serving
    assert asked.count("/metrics") == 2
    assert (served.generated_tokens, served.is_counted, served.most_queued) == (200, True, 0)


def test_metrics_are_scraped_only_while_a_client_may_wait(tiny, asked):
    with ThreadPoolExecutor() as pool, llama_server(tiny, "--metrics", "-np", 1, *ENDLESS) as server:
        watching = Watching(server.url)
        pool.submit(complete, server, 10**9)
        watching.until(lambda: watching.readings[-1].server.running)
        watching.for_readings(2)
        assert asked.count("/metrics") == 1
        pool.submit(complete, server, 1)
        watching.until(lambda: watching.readings[-1].server.queued == 1)
        server.process.kill()


def test_a_server_elsewhere_falls_asleep_and_is_followed_when_it_wakes(tiny, elsewhere, monkeypatch):
    monkeypatch.setattr(poller, "IDLE_SECONDS_BEFORE_RESTS", 1, raising=False)
    with llama_server(tiny, "--sleep-idle-seconds", 2) as server:
        watching = Watching(server.url)
        watching.until_state("sleeping")
        complete(server, 5)
        watching.until(lambda: watching.requests)
    assert len({request.id for request in watching.requests}) == 1


def test_the_tokens_of_a_cancelled_request_count(tiny):
    with llama_server(tiny, "--metrics", *ENDLESS) as server:
        watching = Watching(server.url)
        watching.until(lambda: watching.counted)
        with endless_answer(server) as answer:
            lines = answer.iter_lines()
            for _ in range(2 * 160):  # An empty line follows each token.
                next(lines)
        watching.until(lambda: any(request.ended_ns for request in watching.requests))
        complete(server, 20, id_slot=watching.requests[-1].slot ^ 1)
        generated = watching.finish().report.serving.generated_tokens
    assert generated >= 160 + 20
    assert watching.counted.generated_tokens in (20, generated)


def test_tokens_from_before_the_watch_do_not_count(tiny):
    with ThreadPoolExecutor() as pool, llama_server(tiny, "-np", 1, *ENDLESS) as server:
        pool.submit(complete, server, 10**9)
        while (before := decoded(server)) < 100:
            pass
        watching = Watching(server.url)
        watching.for_readings(2)
        server.process.kill()
        watching.until(lambda: watching.requests[-1].ended_ns)
        watching.finish()
    assert 0 < watching.report.serving.generated_tokens <= watching.requests[-1].generated_tokens - before


def decoded(server):
    (slot,) = server.json("/slots")
    return slot["next_token"][0]["n_decoded"] if slot["is_processing"] else 0


@pytest.mark.skipif(sys.platform != "linux", reason="The probe needs Linux.")
def test_the_polls_take_over_from_a_probe_that_sees_nothing(tiny, tmp_path):
    prefix = (*llmtop_run(tmp_path), "env", "-u", "LD_PRELOAD")
    started = llama_server(tiny, "-np", 1, *ENDLESS, prefix=prefix)
    with until_interrupted(started, tmp_path) as probed, endless_answer(probed.server) as answer:
        deadline = time.monotonic() + PATIENCE_SECONDS
        for _ in answer.iter_lines():
            if "decoded_tokens" in (tmp_path / "recording.json").read_text():
                break
            assert time.monotonic() < deadline
    report = Probed(None, tmp_path).report
    assert report["source"]["kind"] == "server"
    assert report["decode"]["tok_s"] > 0
    assert report["serving"]["requests"] == 1
    assert llmtop.profile(tmp_path / "recording.json").decode.tok_s == pytest.approx(report["decode"]["tok_s"])


@pytest.mark.parametrize("flags", [(), ("--api-key", KEY)], ids=["open", "locked"])
def test_the_key_goes_only_to_a_server_that_asked_for_one(tiny, flags, monkeypatch):
    sent = []
    send = httpx.Client.send

    def noting(self, request, **options):
        sent.append(request.headers.get("Authorization"))
        return send(self, request, **options)

    monkeypatch.setattr(httpx.Client, "send", noting)
    with llama_server(tiny, *flags) as server:
        assert Watching(server.url, KEY).finish().models
    assert sent[0] is None
    assert set(sent) == ({None, f"Bearer {KEY}"} if flags else {None})


def test_a_server_that_went_away_must_ask_for_the_key_again(tiny):
    with llama_server(tiny, "--api-key", KEY) as server:
        client = Client(server.url, KEY)
        assert json.loads(client.get("/slots").body)
        with pytest.raises(KeyNeeded, match="refuses the API key"):
            Client(server.url, "another-key").get("/slots")
    with pytest.raises(Unreachable):
        client.get("/slots")
    assert not client.was_asked_for_key
