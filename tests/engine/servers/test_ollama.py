"""Watches a real Ollama, and a mock of those since 0.30 that has a real llama-server as its runner."""

import json
import os
import signal
import sys

import psutil
import pytest

from llmtop.engine.records.steps import Step
from llmtop.engine.servers import contact, ollama
from tests.attaching import Watching, complete
from tests.helpers import run
from tests.programs import Server, find_llama_cpp, free_port, ollama_server, running

NEW_OLLAMA = """
import json, os, signal, subprocess, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

ANSWERS = {
    "/api/version": {"version": "0.33.0-rc2"},
    "/api/ps": {"models": [{"name": "tiny:latest", "size": 1000, "size_vram": 0, "context_length": 256}]},
}

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        if os.path.exists(os.environ.get("SETTLED", "")):
            ANSWERS["/api/ps"]["models"][0]["size_vram"] = 600
        self.wfile.write(json.dumps(ANSWERS[self.path]).encode())

def start_runner(*_):
    subprocess.Popen(json.loads(os.environ["RUNNER"]))

signal.signal(signal.SIGUSR1, start_runner) if "SETTLED" in os.environ else start_runner()
HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""


def generate(server, name, context, tokens=4):
    options = {"num_ctx": context, "num_predict": tokens, "num_thread": 1, "temperature": 0}
    return server.json("/api/generate", {"model": name, "prompt": "a b c", "stream": False, "options": options})


def test_runners_have_their_names_and_contexts_and_none_is_loaded_by_watching(tiny, monkeypatch):
    with ollama_server() as server:
        server.create("tiny", tiny)
        watching = Watching(server.url)
        watching.for_readings(1)
        assert server.json("/api/ps")["models"] == []
        for count, context in enumerate([64, 128], 1):
            generate(server, "tiny", context)
            watching.until(lambda count=count: len(watching.models) == count)
        (listed,) = server.json("/api/ps")["models"]
        runner = watching.models[-1].pid
        assert contact.choose_server(str(runner)).pid == server.process.pid
        monkeypatch.setattr(contact, "local_server_at", lambda _: None)
        monkeypatch.setattr(contact, "local_listener_at", lambda _: None)
        elsewhere = Watching(server.url).finish()
    assert [model.description.name for model in watching.models] == ["tiny:latest"] * 2
    for model in (watching.models[-1], *elsewhere.models):
        assert (model.engine.name, model.settings.context) == ("Ollama", listed["context_length"])
    assert len(elsewhere.models) == 1


@pytest.mark.skipif(not psutil.LINUX, reason="The probe needs Linux.")
def test_the_probe_in_a_runner_can_be_attached_to_again_and_by_two_at_once(tiny):
    name, value = run("run", "--print-env").stdout.strip().split("=")
    with ollama_server(env={name: value}) as server:
        server.create("tiny", tiny)
        generate(server, "tiny", 128)
        for _ in range(2):
            both = [Watching(server.process.pid) for _ in range(2)]
            generate(server, "tiny", 128)
            for watching in both:
                watching.finish()
                assert watching.of_type(Step)
                assert watching.models[0].description.name == "tiny:latest"


def test_since_0_30_the_runner_is_polled(tiny, tmp_path):
    script = tmp_path / "ollama"
    script.write_text(NEW_OLLAMA)
    port = free_port()
    runner_port = free_port()
    flags = ["--model", tiny, "--port", runner_port, "--host", "127.0.0.1", "--no-webui", "-c", 256, "-np", 1, "-t", 1]
    settings = {"PORT": port, "RUNNER": json.dumps([find_llama_cpp("llama-server"), *map(str, flags)])}
    with running(Server, [sys.executable, script, "serve"], port, tmp_path, settings) as server:
        runner = Server(server.process, runner_port, tmp_path, {})
        runner.wait_until_ready("/health")
        watching = Watching(server.url)
        complete(runner, 200)
        watching.until(lambda: watching.requests and watching.requests[-1].ended_ns)
    (model,) = watching.models
    assert (model.description.name, model.engine.version, model.settings.context) == ("tiny:latest", "0.33.0-rc2", 256)
    assert watching.requests[-1].generated_tokens == 200
    assert "requests" in watching.producer.header.provides


@pytest.mark.skipif(sys.platform == "win32", reason="The mock is told by a signal to start its runner.")
def test_an_mlx_runner_is_seen_and_a_late_offload_replaces_the_first_word(tmp_path):
    script = tmp_path / "ollama"
    script.write_text(NEW_OLLAMA)
    (tmp_path / "ollama-runner").write_text("import time; time.sleep(300)")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "ollama").symlink_to(os.path.realpath(sys.executable))
    runner = [
        str(tmp_path / "bin" / "ollama"),
        str(tmp_path / "ollama-runner"),
        "runner",
        "--mlx-engine",
        "--model",
        "tiny",
    ]
    port = free_port()
    settings = {"PORT": port, "RUNNER": json.dumps(runner), "SETTLED": tmp_path / "settled"}
    with running(Server, [sys.executable, script, "serve"], port, tmp_path, settings) as server:
        server.wait_until_ready("/api/version")
        watching = Watching(server.url)
        server.process.send_signal(signal.SIGUSR1)
        watching.until(lambda: watching.models)
        (tmp_path / "settled").touch()
        watching.until(lambda: watching.models[-1].engine.device_bytes)
    report = watching.report
    assert (watching.models[0].engine.device_bytes, report.engine_info.device_bytes) == (0, 600)
    assert report.symptoms.reloads == 0
    assert report.model.name == "tiny:latest"
    assert any("MLX runner" in note for note in report.notes)
    assert "partial_offload" in [finding.name for finding in report.findings]


@pytest.mark.skipif(not psutil.LINUX, reason="The probe needs Linux.")
def test_before_0_30_a_gpus_time_is_not_called_the_servers_own(tiny, monkeypatch):
    resident = ollama.Resident("tiny:latest", size=1000, size_vram=1000)
    monkeypatch.setattr(ollama.OllamaList, "resident_of", lambda *_: resident)
    name, value = run("run", "--print-env").stdout.strip().split("=")
    with ollama_server(env={name: value}) as server:
        server.create("tiny", tiny)
        generate(server, "tiny", 128)
        watching = Watching(server.process.pid)
        generate(server, "tiny", 128, tokens=16)
        stages = {row.name: row.device for row in watching.finish().report.stages}
    assert stages["device_graph"] == "GPU" and "server" not in stages


def test_a_store_that_cannot_be_read_gives_no_names(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(type(tmp_path), "glob", refuse)
    assert ollama.names_of_blob(tmp_path / "blobs" / "sha256-0") == set()
