"""Starts the servers, clients and neighbours of one trial, and stops them all afterwards."""

import itertools
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil

from llmtop.engine.bench.tune.server import free_port

PATIENCE_SECONDS = 120
Body = dict[str, Any]


class Bed(ExitStack):
    """A test bed, which holds one server and all that runs beside it."""

    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.is_over = threading.Event()
        self.pid = 0
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self, command: Sequence[object], variables: dict[str, str] | None = None) -> subprocess.Popen[bytes]:
        """Start a process, which is killed with its children when the bed is closed."""
        with (self.folder / "log").open("ab") as log:
            words = [str(word) for word in command]
            process = subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | (variables or {}))
        self.callback(kill_family, process)
        return process

    def serve(self, command: Sequence[object], ready_path: str, variables: dict[str, str]) -> subprocess.Popen[bytes]:
        """Start the server, and wait until it answers."""
        process = self.start(command, variables)
        self.pid = process.pid
        self.callback(self.is_over.set)
        deadline = time.monotonic() + PATIENCE_SECONDS
        with httpx.Client(trust_env=False) as client:
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.HTTPError):
                    if client.get(self.url + ready_path).is_success:
                        return process
                time.sleep(0.1)
        raise SystemExit(f"The server did not start:\n{(self.folder / 'log').read_text()[-2000:]}")

    def llama_server(self, command: Sequence[object]) -> subprocess.Popen[bytes]:
        """Start a command that ends in a llama-server's flags."""
        return self.serve([*command, "--port", self.port], "/health", {})

    def wait_for_log(self, text: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while text not in (self.folder / "log").read_text(errors="replace"):
            if time.monotonic() > deadline:
                raise SystemExit(f"Nothing printed {text!r}.")
            time.sleep(0.1)

    def ollama(self, program: Path, model: Path, name: str) -> None:
        """Start Ollama with a store of its own, which holds the model under `name`."""
        variables = {"HOME": str(self.folder), "OLLAMA_MODELS": str(self.folder / "models")}
        variables |= {"OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1"}
        self.serve([program, "serve"], "/api/version", variables)
        modelfile = self.folder / "Modelfile"
        modelfile.write_text(f"FROM {model.absolute()}")
        if self.start([program, "create", name, "--file", modelfile], variables).wait():
            raise SystemExit(f"Ollama did not import {model}.")

    def repeat(self, action: Callable[[int], object], pause_seconds: float = 0) -> None:
        """Call `action` with 0, 1, 2 and so on, on a thread of its own, until the bed is closed."""

        def loop() -> None:
            for turn in itertools.count():
                try:
                    action(turn)
                except (httpx.HTTPError, OSError):
                    return
                if self.is_over.wait(pause_seconds):
                    return

        threading.Thread(target=loop, daemon=True).start()

    def client(self, body_of: Callable[[int], Body], path: str = "/completion", pause_seconds: float = 0) -> None:
        """Send one request after another, over a connection that is kept alive."""
        client = httpx.Client(base_url=self.url, timeout=None, trust_env=False)
        self.repeat(lambda turn: client.post(path, json=body_of(turn)).raise_for_status(), pause_seconds)


def kill_family(process: subprocess.Popen[bytes]) -> None:
    """Kill a process and all below it."""
    if process.poll() is None:
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
