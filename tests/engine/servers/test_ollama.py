"""Watches a real Ollama, and a mock of those since 0.30 that has a real llama-server as its runner."""

import json
import sys

import psutil
import pytest

from llmtop.engine.records.steps import Step
from llmtop.engine.servers import contact
from tests.attaching import Watching, complete
from tests.helpers import run
from tests.programs import Server, find_llama_cpp, free_port, ollama_server, running

NEW_OLLAMA = """
import json, os, subprocess, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

ANSWERS = {
    "/api/version": {"version": "0.33.0-rc2"},
    "/api/ps": {"models": [{"name": "tiny:latest", "size": 1000, "size_vram": 0, "context_length": 256}]},
}

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(ANSWERS[self.path]).encode())

subprocess.Popen(json.loads(os.environ["RUNNER"]))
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
        elsewhere = Watching(server.url).finish()
    assert [model.description.name for model in watching.models] == ["tiny:latest"] * 2
    for model in (watching.models[-1], *elsewhere.models):
        assert (model.engine.name, model.settings.context) == ("Ollama", listed["context_length"])
    assert len(elsewhere.models) == 1


@pytest.mark.skipif(not psutil.LINUX, reason="The probe needs Linux.")
def test_the_probe_in_a_runner_can_be_attached_to_again_and_has_one_reader(tiny):
    name, value = run("run", "--print-env").stdout.strip().split("=")
    with ollama_server(env={name: value}) as server:
        server.create("tiny", tiny)
        generate(server, "tiny", 128)
        for _ in range(2):
            watching = Watching(server.process.pid)
            assert "Another llmtop reads the probe" in Watching(server.process.pid).notes
            generate(server, "tiny", 128)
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
