"""Watches a real llama-server from outside."""

import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from llmtop.engine.common.errors import InputError
from llmtop.engine.records.steps import Step
from llmtop.engine.servers import contact
from llmtop.engine.servers.http import Client
from tests import programs
from tests.attaching import Watching, complete
from tests.helpers import run
from tests.programs import find_llama_cpp, free_port, llama_server, running

KEY = "a-key-for-this-test"
IDLE_SECONDS = 6  # before a server sleeps; even a busy machine starts a watch, or polls once, in far less


def usage():
    return subprocess.run([find_llama_cpp("llama-server"), "--help"], capture_output=True, text=True).stdout


def shows_ended_counts(watching):
    """Newer builds do not show the generated tokens of a request that has ended."""
    return all(request.cached_tokens is None and request.generated_tokens for request in watching.requests)


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    """Every test also shows that only harmless paths are asked for."""
    paths = []
    get = Client.get
    monkeypatch.setattr(Client, "get", lambda self, path, *rest: paths.append(path) or get(self, path, *rest))
    yield paths
    assert {path.partition("?")[0] for path in paths} <= {"/props", "/slots", "/metrics", "/models"}
    assert all(path.endswith("&autoload=false") for path in paths if "?" in path)


@pytest.fixture(params=["here", "elsewhere"])
def place(request, monkeypatch):
    """A server elsewhere is one whose process is not found."""
    if request.param == "elsewhere":
        monkeypatch.setattr(contact, "local_server_at", lambda _: None)
        monkeypatch.setattr(contact, "local_listener_at", lambda _: None)
    return request.param


def test_token_totals_equal_the_servers(tiny, place):
    with llama_server(tiny, "--metrics") as server:
        complete(server, 9)
        watching = Watching(server.url)
        timings = [complete(server, tokens, range(5, 5 + tokens)) for tokens in (3, 20, 41)]
        watching.finish()
    assert watching.counted.generated_tokens == 64
    assert watching.counted.prompt_tokens == sum(each["prompt_n"] for each in timings)
    assert (watching.readings[-1].process is None) == (place == "elsewhere")


def test_a_stopped_server_is_busy_and_its_request_goes_on(tiny, place):
    # The context shifts when it is full, so the request lasts until the server is killed, however fast the machine.
    with ThreadPoolExecutor() as pool, llama_server(tiny, "-c", 8192, "-np", 1, "--context-shift") as server:
        watching = Watching(server.url)
        pool.submit(complete, server, 10**9)
        watching.until(lambda: watching.requests)
        server.process.send_signal(signal.SIGSTOP)
        try:
            watching.until_state("unanswering")
            assert watching.requests[-1].ended_ns is None
        finally:
            server.process.send_signal(signal.SIGCONT)
        watching.until_state(None)
        server.process.kill()
    assert "gone" not in watching.states
    assert len({request.id for request in watching.requests}) == 1


def test_a_server_that_is_stopped_already_can_be_attached_to(tiny):
    with llama_server(tiny) as server:
        server.process.send_signal(signal.SIGSTOP)
        try:
            watching = Watching(server.process.pid)
            watching.until_state("unanswering")
        finally:
            server.process.send_signal(signal.SIGCONT)
        watching.until(lambda: watching.models)
    assert watching.models[0].description.path == str(tiny)


def test_a_restart_is_followed_and_no_token_is_lost(tiny, place, monkeypatch):
    port = free_port()
    monkeypatch.setattr(programs, "free_port", lambda: port)
    with llama_server(tiny, "--metrics") as server:
        watching = Watching(server.url)
        complete(server, 200)
        watching.until(lambda: any(request.ended_ns for request in watching.requests))
    watching.until_state("gone")
    with llama_server(tiny, "--metrics") as server:
        complete(server, 7)
        watching.until_state(None)
        watching.finish()
    assert watching.counted.generated_tokens == 7
    assert not watching.report.serving.is_counted
    assert watching.report.serving.generated_tokens == 207 or not shows_ended_counts(watching)
    assert watching.models[-1].is_restart == (place == "here")


def test_a_server_falls_asleep_while_it_is_watched_and_is_not_woken(tiny, asked):
    if "--sleep-idle-seconds" not in usage():
        pytest.skip("This build cannot sleep.")
    with llama_server(tiny, "--metrics", "--sleep-idle-seconds", IDLE_SECONDS) as server:
        watching = Watching(server.process.pid)
        complete(server, 200)
        watching.until(lambda: server.json("/props")["is_sleeping"])
        asked.clear()
        watching.finish()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(contact, "local_server_at", lambda _: None)
            assert Watching(server.url).finish().states[-1] == "sleeping"
        assert server.json("/props")["is_sleeping"]
    assert set(asked) == {"/props"}
    assert watching.states[-1] == "sleeping"
    assert watching.report.serving.generated_tokens == 200 or not shows_ended_counts(watching)


def test_what_cannot_be_seen_is_said(tiny):
    with llama_server(tiny, "--no-slots") as server:
        watching = Watching(server.process.pid).finish()
    for words in ("--no-slots", "Without --metrics", "llmtop run"):
        assert words in watching.notes
    assert watching.states[-1] is None


def test_a_key_is_used_and_never_kept(tiny, tmp_path):
    with llama_server(tiny, "--metrics", "--api-key", KEY) as server:
        with pytest.raises(InputError, match="needs an API key"):
            Watching(server.process.pid)
        options = ("--duration", 1, "--format", "json", "--record", tmp_path / "recording.json")
        result = run("attach", server.process.pid, *options, env={"LLMTOP_API_KEY": KEY})
    recording = (tmp_path / "recording.json").read_text()
    assert '"--api-key":"***"' in recording
    assert '"queued":0' in recording
    assert KEY not in recording + result.stdout + result.stderr


def test_a_router_has_no_model_loaded_for_it(tiny, tmp_path, place):
    models = tmp_path / "models"
    models.mkdir()
    for name in ("first", "second"):
        shutil.copy(tiny, models / f"{name}.gguf")
    port = free_port()
    command = [find_llama_cpp("llama-server"), "--models-dir", models, "--port", port, "-t", 1, "--metrics"]
    if "--models-dir" not in usage():
        pytest.skip("This build has no router.")
    with running(programs.Server, command, port, tmp_path, {"HOME": tmp_path}) as server:
        server.wait_until_ready("/health")
        watching = Watching(server.url)
        assert not watching.models
        complete(server, 11, model="second")
        watching.until(lambda: watching.models)
        watching.finish()
        states = {entry["id"]: entry["status"]["value"] for entry in server.json("/models")["data"]}
    assert states == {"first": "unloaded", "second": "loaded"}
    assert [model.description.path for model in watching.models] == [str(models / "second.gguf")]
    assert watching.counted.generated_tokens == 11


@pytest.mark.skipif(not psutil.LINUX, reason="The probe needs Linux.")
def test_the_probe_can_be_attached_to_again_and_by_two_at_once(tiny):
    name, value = run("run", "--print-env").stdout.strip().split("=")
    with llama_server(tiny, env={name: value}) as server:
        complete(server, 3)
        for tokens in (5, 8):
            both = [Watching(server.process.pid) for _ in range(2)]
            complete(server, tokens, range(tokens, 30))
            for watching in both:
                watching.finish()
                assert len([step for step in watching.of_type(Step) if step.phase == "decode"]) == tokens - 1


@pytest.mark.skipif(not psutil.LINUX, reason="Both figures come from /proc.")
def test_memory_is_known_of_a_server_that_ends_between_readings(tiny):
    with llama_server(tiny) as server:
        watching = Watching(server.process.pid)
        assert 0 < watching.readings[0].system.weights_resident <= tiny.stat().st_size + (1 << 16)
        complete(server, 50)
        rss = psutil.Process(server.process.pid).memory_info().rss
        watching.records += watching.producer.produce()
    assert watching.finish().readings[-1].process.peak_rss == pytest.approx(rss, rel=0.1)
