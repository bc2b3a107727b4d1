"""Starts a server for one trial, on a free loopback port. It never outlives llmtop."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, NamedTuple

from llmtop.engine.bench.tune.usage import Command, Usage
from llmtop.engine.common.errors import InputError, LlmtopError
from llmtop.engine.common.redaction import redacted
from llmtop.engine.servers import interrupts
from llmtop.engine.servers.help_text import without_own_variables
from llmtop.engine.servers.http import Client
from llmtop.engine.servers.llama_server import Props

LOOPBACK = "127.0.0.1"
PR_SET_PDEATHSIG = 1  # from Linux's prctl.h
LOG_TAIL_BYTES = 8192  # in which the cause of a crash is looked for
LONGEST_QUOTE = 160  # characters of that cause
POLL_SECONDS = 0.05
# A trial must not listen where the real server does, write to its files, or need its key.
# Having no key, it must not offer that server's tools and files to other users of the machine.
OWN_TO_THE_REAL_SERVER = (
    "--host", "--port", "--api-key", "--api-key-file", "--api-prefix", "--ssl-key-file", "--ssl-cert-file",
    "--log-file", "--log-prompts-dir", "--slot-save-path", "--lookup-cache-dynamic", "--sleep-idle-seconds",
    "--tools", "--tools-runtime", "--agent", "--mcp-servers-config", "--mcp-servers-json", "--webui-mcp-proxy",
    "--media-path",
)  # fmt: skip
# It waits for its input to close, which happens however llmtop ends, and then kills the trial's process group.
GUARD = "import os, sys; sys.stdin.read(); getattr(os, 'killpg', os.kill)(int(sys.argv[1]), 9)"


class TrialFailed(LlmtopError):
    """A trial's server crashed, refused its flags, or was too slow. That is a result, and the search goes on."""


class TooSlow(TrialFailed):
    """A trial's server had loaded, but did not finish the load in its time."""

    def __init__(self) -> None:
        super().__init__("it was too slow to finish in its share of the budget")


class NothingAnswered(TrialFailed):
    """A trial's server ran, and failed every request."""

    def __init__(self) -> None:
        super().__init__("every request failed")


class NotLoaded(TrialFailed):
    """A trial's server was still loading its model at the end of its time."""

    def __init__(self) -> None:
        super().__init__("it had not loaded when its time was up")


class Started(NamedTuple):
    """A trial's server, once it has loaded its model."""

    process: subprocess.Popen[bytes]
    url: str
    props: Props
    log: IO[bytes]


def free_port() -> int:
    """Give a loopback port on which nothing listens at the moment."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        port: int = listener.getsockname()[1]
        return port


def die_with_parent() -> None:
    """Have Linux kill this process when llmtop ends, which covers a kill that takes the guard too.

    This runs in the server's process, before the server starts.
    """
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def telling_line(log: IO[bytes]) -> str:
    """Give the first error near the end of a log, since later ones follow from it, or else the last line."""
    size = log.seek(0, os.SEEK_END)
    log.seek(max(0, size - LOG_TAIL_BYTES))
    lines = [line.strip() for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    for line in lines:
        if any(word in line.lower() for word in ("error", "failed", "assert")):
            return line
    return lines[-1] if lines else "nothing"


def cause_of_death(process: subprocess.Popen[bytes], log: IO[bytes]) -> str:
    """Say why a server has ended, by its signal or its last error."""
    code = process.wait()
    if sys.platform != "win32" and code == -signal.SIGKILL:
        return "it was killed, most likely because memory ran out"
    how = signal.Signals(-code).name if -code in set(signal.Signals) else f"exit code {code}"
    return f"it ended with {how}: {redacted(telling_line(log))[:LONGEST_QUOTE]}"


def wait_until_loaded(process: subprocess.Popen[bytes], url: str, log: IO[bytes], deadline: float) -> Props:
    """Give the server's properties as soon as it tells them, which it does once its model is loaded."""
    client = Client(url)
    while time.monotonic() < deadline:
        if process.poll() is not None:
            raise TrialFailed(cause_of_death(process, log))
        with suppress(InputError):
            if props := client.get("/props", 1.0).json(Props):
                return props
        time.sleep(POLL_SECONDS)
    raise NotLoaded


@contextmanager
def guarded(words: list[str], environment: Mapping[str, str], log: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    """Run a program beside its guard, and kill it when the `with` block ends."""
    process = subprocess.Popen(
        words,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env=environment,
        start_new_session=True,
        preexec_fn=die_with_parent if sys.platform == "linux" else None,
    )
    try:
        with subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", GUARD, str(process.pid)],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ):  # Leaving this block closes the guard's input, and waits for the guard.
            yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def trial_server(
    usage: Usage, command: Command, deadline: float, variables: Mapping[str, str] | None = None
) -> Iterator[Started]:
    """Run a command until the `with` block ends. It must have loaded by `deadline`, on the monotonic clock."""
    port = free_port()
    words = [*usage.without(command, *OWN_TO_THE_REAL_SERVER), "--host", LOOPBACK, "--port", str(port)]
    words, environment = without_own_variables(words)
    environment.update(variables or {})
    with tempfile.TemporaryFile() as log, ExitStack() as cleanup:
        with interrupts.deferred():
            process = cleanup.enter_context(guarded(words, environment, log))
        url = f"http://{LOOPBACK}:{port}"
        yield Started(process, url, wait_until_loaded(process, url, log, deadline), log)
