"""Starts the servers, clients and neighbours of one cause, and stops them all afterwards."""

import ctypes
import itertools
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

from llmtop.engine.bench.tune.server import free_port

PATIENCE_SECONDS = 120
PROCESS_MADVISE = 440  # the system call's number, on both x86-64 and Arm
MADV_PAGEOUT = 21
Body = dict[str, Any]


class Materials(NamedTuple):
    """The programs and models that causes are planted with."""

    server: Path
    model: Path
    slow_server: Path | None = None
    wide_model: Path | None = None
    ollama: Path | None = None


class Bed(ExitStack):
    """A test bed, which holds one server and all that runs beside it."""

    def __init__(self, materials: Materials, variables: dict[str, str]) -> None:
        """Only the server gets `variables`."""
        super().__init__()
        self.materials = materials
        self.variables = variables
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.is_over = threading.Event()
        self.failures: list[Exception] = []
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

    def serve(self, command: Sequence[object], ready_path: str, variables: dict[str, str]) -> None:
        """Start the server, and wait until it answers."""
        process = self.start(command, self.variables | variables)
        self.pid = process.pid
        self.callback(self.is_over.set)
        deadline = time.monotonic() + PATIENCE_SECONDS
        with httpx.Client(trust_env=False) as client:
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.HTTPError):
                    if client.get(self.url + ready_path).is_success:
                        return
                time.sleep(0.1)
        raise SystemExit(f"The server did not start:\n{(self.folder / 'log').read_text()[-2000:]}")

    def llama_server(
        self, *flags: object, program: Path | None = None, model: Path | None = None, prefix: Sequence[object] = ()
    ) -> None:
        """Start a llama-server with some flags. `prefix` is a command that runs it, such as taskset."""
        command = [*prefix, program or self.materials.server, "-m", model or self.materials.model]
        self.serve([*command, "--port", self.port, "-c", 4096, *flags], "/health", {})

    def ollama(self, name: str) -> None:
        """Start Ollama with a store of its own, which holds the model under `name`."""
        variables = {"HOME": str(self.folder), "OLLAMA_MODELS": str(self.folder / "models")}
        variables |= {"OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1"}
        self.serve([self.materials.ollama, "serve"], "/api/version", variables)
        modelfile = self.folder / "Modelfile"
        modelfile.write_text(f"FROM {self.materials.model.absolute()}")
        if self.start([self.materials.ollama, "create", name, "--file", modelfile], variables).wait():
            raise SystemExit(f"Ollama did not import {self.materials.model}.")

    def repeat(self, action: Callable[[int], object], pause_seconds: float = 0) -> None:
        """Call `action` with 0, 1, 2 and so on, on a thread of its own, until the bed is closed."""

        def loop() -> None:
            for turn in itertools.count():
                try:
                    action(turn)
                except (httpx.HTTPError, OSError) as error:
                    self.failures.append(error)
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


def evict(pid: int, file: Path) -> None:
    """Take a process's pages of a file out of memory, as the kernel does when memory is short. This needs root."""
    libc = ctypes.CDLL(None, use_errno=True)
    handle = os.pidfd_open(pid)
    try:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if line.endswith(str(file)):
                start, end = (int(address, 16) for address in line.split()[0].split("-"))
                span = (ctypes.c_size_t * 2)(start, end - start)
                if libc.syscall(PROCESS_MADVISE, handle, span, ctypes.c_size_t(1), MADV_PAGEOUT, 0) < 0:
                    raise OSError(ctypes.get_errno(), "process_madvise failed")
    finally:
        os.close(handle)
