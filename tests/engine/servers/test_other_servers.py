"""Servers that only speak OpenAI's API, that start other servers, or that listen in unusual places."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from llmtop.engine.servers import containers, models
from llmtop.engine.servers.commands import CommandLine
from llmtop.engine.servers.contact import choose_server
from llmtop.engine.servers.discovery import kind_of, url_of
from llmtop.engine.servers.http import Client, unix_url
from llmtop.engine.servers.models import OutsideModel
from tests import programs
from tests.attaching import Watching, complete
from tests.programs import Server, find_llama_cpp, free_port, llama_server, running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Processes and connections are read from Linux.")

# It serves one request at a time, logs each path, and streams for as long as a request asks.
STAND_IN = """
import sys, threading, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
lock = threading.Lock()
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path in ("/v1/models", "/ready") else 404)
        self.end_headers()
        self.wfile.write(b'{"data": []}')
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        with lock:
            self.send_response(200)
            self.end_headers()
            for _ in range(20):
                self.wfile.write(b"data: {}\\n\\n")
                time.sleep(0.05)
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


@pytest.fixture(autouse=True)
def only_our_processes(monkeypatch):
    monkeypatch.setattr(psutil, "process_iter", lambda: psutil.Process().children(recursive=True))


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ("python -m llama_cpp.server --model a.gguf", "llama_cpp.server"),
        ("/venv/bin/python /venv/bin/mlx_lm.server --model a", "mlx_lm.server"),
        ("python -m mlx_lm server", "mlx_lm.server"),
        ("/venv/bin/python /venv/bin/transformers serve a", "transformers"),
        ("./koboldcpp-linux-x64 --model a.gguf", "KoboldCpp"),
        ("python koboldcpp.py", "KoboldCpp"),
        ("llama-swap --config a.yaml", "llama-swap"),
        ("/opt/lm-studio", "LM Studio"),
        ("/opt/lm-studio --type=renderer", None),
        ("transformers chat", None),
    ],
)
def test_a_server_is_told_by_its_command(command, kind):
    assert kind_of(command.split()) == kind


def stand_in(folder, *words):
    port = free_port()
    return running(Server, [sys.executable, *words, "--port", port], port, folder, {"PYTHONPATH": folder})


def test_a_serial_server_is_asked_nothing_and_its_queue_is_found(tmp_path):
    (tmp_path / "llama_cpp").mkdir()
    (tmp_path / "llama_cpp" / "__init__.py").touch()
    (tmp_path / "llama_cpp" / "server.py").write_text(STAND_IN)
    with stand_in(tmp_path, "-m", "llama_cpp.server", "--model", "a.gguf") as server:
        server.wait_until_ready("/ready")
        watching = Watching(server.process.pid)
        # The watch leaves out its own process's connections, so the clients need another.
        script = f"import urllib.request as u; u.urlopen('{server.url}/v1/completions', b'x').read()"
        environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        clients = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(4)]
        watching.until(lambda: all(client.poll() is not None for client in clients))
        report = watching.finish().report
        asked = [line for line in server.log().splitlines() if "GET" in line]
    assert all("/ready" in line for line in asked)
    assert (report.source.program, report.model.name) == ("llama_cpp.server", "a.gguf")
    assert report.waits.queue_s > report.waits.total_s / 3  # Four that come together queue for 6 of their 10 seconds.
    assert "llama-server -np" in next(each for each in report.findings if each.name == "queueing").advice


def test_any_local_server_with_openais_api_is_found_by_pid_and_by_address(tmp_path):
    (tmp_path / "mine.py").write_text(STAND_IN)
    with stand_in(tmp_path, tmp_path / "mine.py") as server:
        server.wait_until_ready("/ready")
        for target in (server.process.pid, server.url):
            watching = Watching(target)
            assert watching.subject.contact.server == ("OpenAI-style server", server.process.pid, server.url)
            assert watching.readings[0].process.rss


def test_the_llama_server_behind_llama_swap_is_polled(tiny, tmp_path):
    swap = tmp_path / "llama-swap"
    swap.write_text(f"import subprocess, sys\nsubprocess.Popen(sys.argv[2:])\nsys.argv[2:] = []\n{STAND_IN}")
    with llama_server(tiny, prefix=(sys.executable, swap, free_port())) as server:
        assert choose_server(None).pid == server.process.pid
        watching = Watching(server.process.pid)
        watching.until(lambda: watching.models)
        (worker,) = psutil.Process(server.process.pid).children()
        has_ended = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: [complete(server, 200) for _ in iter(has_ended.is_set, True)])
            try:
                watching.until(lambda: watching.requests)
            finally:
                has_ended.set()
    assert (watching.models[0].pid, watching.models[0].engine.name) == (worker.pid, "llama.cpp")


def test_a_port_and_a_prefix_count_when_they_come_from_variables(tiny, monkeypatch):
    monkeypatch.setattr(programs.Server, "url", property(lambda self: f"http://127.0.0.1:{self.port}/llm"))
    with llama_server(tiny, env={"LLAMA_ARG_API_PREFIX": "/llm"}) as server:
        assert choose_server(None).url == server.url


def test_a_server_on_a_unix_socket(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    path = folder / "a.sock"
    command = [find_llama_cpp("llama-server"), "-m", tiny, "-t", 1, "--host", path]
    with running(Server, command, 0, folder, {}) as server:
        process = psutil.Process(server.process.pid)
        while not url_of(process, "llama-server") or Client(unix_url(path)).get("/health").status != 200:
            assert server.process.poll() is None, server.log()
        for target in (server.process.pid, path, f"unix:{path}"):
            watching = Watching(target)
            watching.until(lambda watching=watching: watching.models)
            assert watching.subject.contact.server == ("llama-server", server.process.pid, unix_url(path))
            assert "container" not in watching.notes


def test_published_ports_are_read_as_the_runtime_prints_them(tmp_path, monkeypatch):
    runtime = tmp_path / "podman"
    runtime.write_text(
        "#!/bin/sh\nprintf '8080/tcp -> 0.0.0.0:18080\\n8080/tcp -> [::]:18080\\n53/udp -> 0.0.0.0:53\\n'"
    )
    runtime.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(containers, "container_id", lambda _: "a" * 64)
    assert containers.ask_for_ports.__wrapped__(psutil.Process()) == {8080: ("0.0.0.0", 18080)}
    assert containers.published_ports(os.getpid()) == {}


@pytest.mark.parametrize(
    ("has_gpu_open", "flags", "expected"),
    [
        (True, {}, ("GPU", False, None)),
        (True, {"-ngl": "0"}, (None, False, 0)),
        (True, {"LLAMA_ARG_DEVICE": "none"}, (None, False, 0)),
        (None, {}, (None, True, None)),
        (False, {}, (None, False, None)),
    ],
)
def test_a_server_is_never_taken_for_a_processors_because_it_cannot_be_read(monkeypatch, has_gpu_open, flags, expected):
    monkeypatch.setattr(models, "uses_a_gpu", lambda _: has_gpu_open)
    monkeypatch.setattr(models, "may_have_a_gpu", lambda: True)
    engine = OutsideModel(os.getpid(), CommandLine("llama-server", flags), "", 0).describe_engine("", None)
    assert (engine.device, engine.may_use_gpu, engine.device_bytes) == expected
