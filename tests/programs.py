"""Finds, starts and stops the real programs that tests run against: llama.cpp's and Ollama.

LLMTOP_TEST_LLAMA_CPP and LLMTOP_TEST_OLLAMA each name a folder with `bin/` in it. Where one is unset, PATH is
searched. A test whose program is missing is skipped, or fails if LLMTOP_TEST_REQUIRE_PROGRAMS is set, as it is in CI.
"""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

LOOPBACK = "127.0.0.1"
PATIENCE_SECONDS = 120  # only a failing test waits this long
STOP_SECONDS = 10
POLL_SECONDS = 0.05
# The developer's own settings for these programs must not reach the ones that tests start.
FOREIGN_SETTINGS = ("LLAMA_ARG_", "LLAMA_API_KEY", "OLLAMA_")


def find_llama_cpp(name):
    """Returns the path of one of llama.cpp's programs, such as "llama-bench"."""
    return find_program(name, "LLMTOP_TEST_LLAMA_CPP")


def find_ollama():
    """Returns the path of the `ollama` program."""
    return find_program("ollama", "LLMTOP_TEST_OLLAMA")


def find_program(name, variable):
    if prefix := os.environ.get(variable):
        folder = Path(prefix).absolute() / "bin"
        return shutil.which(name, path=folder) or pytest.fail(f"{variable} is set, but {folder} has no {name}.")
    if path := shutil.which(name):
        return path
    reason = f"{name} is not on PATH. Install it, or set {variable} to the folder that holds bin/{name}."
    if os.environ.get("LLMTOP_TEST_REQUIRE_PROGRAMS"):
        pytest.fail(reason)
    pytest.skip(reason)


def vulkan_environment():
    """Returns the variables that give llama.cpp one Vulkan device, in software.

    LLMTOP_TEST_VULKAN_ICD names the JSON file of Mesa's lavapipe driver.
    """
    driver = os.environ.get("LLMTOP_TEST_VULKAN_ICD")
    if not driver:
        give_up = pytest.fail if os.environ.get("LLMTOP_TEST_REQUIRE_PROGRAMS") else pytest.skip
        give_up("There is no Vulkan device. Set LLMTOP_TEST_VULKAN_ICD to lavapipe's lvp_icd.x86_64.json.")
    # ggml passes over a device in software unless it is asked for by number.
    return {"VK_ICD_FILENAMES": driver, "GGML_VK_VISIBLE_DEVICES": "0", "LP_NUM_THREADS": "1"}


def free_port():
    """Returns a loopback port that nothing listens on."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


@dataclass
class Server:
    """A running server. With a command prefix, `process` is the prefix's and the server is among its children."""

    process: subprocess.Popen
    port: int
    folder: Path
    environment: dict

    @property
    def url(self):
        return f"http://{LOOPBACK}:{self.port}"

    def log(self):
        """Returns all that the process has printed so far."""
        return (self.folder / "log").read_text(errors="replace")

    def request(self, path, body=None, headers=None):
        """Returns the answer's text. The request is a GET, or a POST of `body` as JSON."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json", **(headers or {})})
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=PATIENCE_SECONDS) as response:
            return response.read().decode()

    def json(self, path, body=None, headers=None):
        """Returns the answer, parsed as JSON."""
        return json.loads(self.request(path, body, headers))

    def wait_until_ready(self, path):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            # The connection is refused at first, and llama-server then answers 503 until its model is loaded.
            with suppress(urllib.error.URLError, ConnectionError):
                self.request(path)
                return
            time.sleep(POLL_SECONDS)
        pytest.fail(f"The server did not start (exit status {self.process.poll()}):\n{self.log()[-3000:]}")

    def stop(self):
        """Ends the process and its descendants, such as Ollama's runners. A second call does nothing."""
        if self.process.poll() is not None:
            return
        descendants = psutil.Process(self.process.pid).children(recursive=True)
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_SECONDS)
        self.process.kill()
        self.process.wait()
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()


class Ollama(Server):
    """A running `ollama serve`, with a home and a models folder of its own."""

    def create(self, name, model, **parameters):
        """Imports a GGUF file under `name`. Each keyword becomes a PARAMETER line of the Modelfile."""
        lines = [f"FROM {Path(model).absolute()}"]
        lines += [f"PARAMETER {key} {value}" for key, value in parameters.items()]
        modelfile = self.folder / "Modelfile"
        modelfile.write_text("\n".join(lines))
        command = [find_ollama(), "create", name, "--file", modelfile]
        result = subprocess.run(command, env=self.environment, capture_output=True, timeout=PATIENCE_SECONDS)
        assert result.returncode == 0, result.stderr.decode(errors="replace")
        return name


@contextmanager
def llama_server(model, *flags, prefix=(), env=None):
    """Runs llama-server on a free loopback port, and yields a `Server` once the model is loaded.

    `prefix` goes before the command, as in `("llmtop", "run", "--")`. `env` adds to the environment.
    """
    port = free_port()
    # Tests share the cores, and ggml's threads stall when they wait for each other on a busy machine.
    threads = () if {"-t", "--threads"} & set(flags) else ("--threads", 1)
    program = find_llama_cpp("llama-server")
    command = [*prefix, program, "--model", model, "--host", LOOPBACK, "--port", port, *threads, *flags]
    with tempfile.TemporaryDirectory() as folder, running(Server, command, port, Path(folder), env or {}) as server:
        server.wait_until_ready("/health")
        yield server


@contextmanager
def ollama_server(*, prefix=(), env=None):
    """Runs `ollama serve` on a free loopback port, and yields an `Ollama` that has no models yet.

    `prefix` and `env` are as for `llama_server`.
    """
    port = free_port()
    command = [*prefix, find_ollama(), "serve"]
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "HOME": folder,
            "OLLAMA_MODELS": Path(folder) / "models",
            "OLLAMA_HOST": f"{LOOPBACK}:{port}",
            "OLLAMA_NO_CLOUD": 1,
        }
        with running(Ollama, command, port, Path(folder), settings | (env or {})) as server:
            server.wait_until_ready("/api/version")
            yield server


@contextmanager
def running(server_class, command, port, folder, settings):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN_SETTINGS)}
    environment |= {name: str(value) for name, value in settings.items()}
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            [str(word) for word in command], stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )
    server = server_class(process=process, port=port, folder=folder, environment=environment)
    try:
        yield server
    finally:
        server.stop()
