"""Starts and stops the program of `llmtop run`, in such a way that it never depends on llmtop."""

import logging
import mmap
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from llmtop.engine.adapters import of_program, ollama
from llmtop.engine.common.errors import EngineError, InputError
from llmtop.engine.common.redaction import redacted
from llmtop.engine.servers import interrupts, log_keeper

if sys.platform != "win32":
    import fcntl

logger = logging.getLogger(__name__)

STOP_SECONDS = 15.0  # that a program gets to end by itself
SECONDS_BETWEEN_CHECKS = 0.05  # of whether its children have ended
KEPT_LINES = 2000
LONGEST_LINE = 2000
LAST_LINES = 12  # that are shown when a program fails
MOST_BYTES_AT_ONCE = 1 << 20
LARGEST_READ_LOG_BYTES = log_keeper.MOST_BYTES // 2  # so the keeper steps in only if llmtop does not keep up


def find_program(name: str) -> Path:
    """Give the file that a command's first word stands for."""
    if path := shutil.which(name):
        return Path(path)
    if Path(name).is_file():
        remedy = "Run chmod +x on it" if os.sep in name else "Give its path, or put its interpreter before it"
        raise InputError(f"{name} cannot be run. {remedy}, as in: llmtop run -- llama-server -m model.gguf")
    raise InputError(f"There is no program '{name}'. Put it on PATH, or give its path.")


def why_no_probe(program: Path) -> str | None:
    """Say why the probe cannot reach into a program, if that shows before it starts."""
    if sys.platform != "linux":
        return "The probe needs Linux, so llmtop shows only what can be seen from outside."
    if of_program(program.name) is ollama.ADAPTER:  # It has ggml inside, and loads its backends as libraries.
        return None
    if not holds_ggml(program):
        return None
    return (
        f"{program.name} links ggml statically, so llmtop shows only what can be seen from outside. "
        "For stages, build it with -DBUILD_SHARED_LIBS=ON."
    )


def holds_ggml(program: Path) -> bool:
    """Tell whether ggml's scheduler is inside a binary, by the name of a variable that only the scheduler reads."""
    with (
        suppress(OSError, ValueError),
        program.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as code,
    ):
        return code[:4] == b"\x7fELF" and code.find(b"GGML_SCHED_DEBUG") >= 0
    return False


def restore_sigpipe() -> None:
    """Python ignores SIGPIPE and SIGXFSZ. The latter stays so, or a limit on its log would kill the program."""
    if sys.platform != "win32":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)


def open_log() -> tuple[IO[bytes], IO[bytes]]:
    """Give a nameless file, opened once to be read and once to be written, and start the process that bounds it."""
    if sys.platform == "win32":
        log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 (open for as long as llmtop runs)
        return log, os.fdopen(os.dup(log.fileno()), "ab")
    descriptor, name = tempfile.mkstemp(prefix="llmtop-")
    log = os.fdopen(descriptor, "r+b", buffering=0)
    writer = Path(name).open("ab")  # noqa: SIM115 (closed once the program has it)
    Path(name).unlink()
    fcntl.flock(writer, fcntl.LOCK_EX)
    subprocess.run(
        [sys.executable, "-I", "-S", log_keeper.__file__],
        stdin=log,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
        check=False,
    )
    return log, writer


class Program:
    """A running program, in a session of its own.

    Its output goes to a nameless file and not to a pipe, which would block or end it if llmtop stopped or died.
    """

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], *, has_input: bool) -> None:
        self.command = tuple(command)
        self.name = Path(command[0]).name
        self.log, writer = open_log()
        self.log_offset = 0
        self.unfinished_line = b""
        self.lines: deque[str] = deque(maxlen=KEPT_LINES)
        self.was_stopped = False
        try:
            self.process = subprocess.Popen(
                command,
                stdin=None if has_input else subprocess.DEVNULL,
                stdout=writer,
                stderr=writer,
                env={**os.environ, **variables},
                start_new_session=True,  # Ctrl-C, Ctrl-Z and a closed terminal reach llmtop alone
                restore_signals=False,
                preexec_fn=None if sys.platform == "win32" else restore_sigpipe,
            )
        except OSError as error:
            raise InputError(f"Cannot run {command[0]}: {error.strerror}. Check that it is a program.") from None
        finally:
            writer.close()
        logger.info("Started %s as process %d", self.name, self.pid)

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def read_output(self) -> bytes:
        """Give what the program has printed since the last call, and keep its latest lines."""
        if self.log.seek(0, os.SEEK_END) < self.log_offset:  # The keeper has emptied it.
            self.log_offset = 0
        self.log.seek(self.log_offset)
        output = self.log.read(MOST_BYTES_AT_ONCE)
        self.log_offset += len(output)
        if not output and self.log_offset > LARGEST_READ_LOG_BYTES:  # A line that comes just now is lost.
            self.log.truncate(0)
            self.log_offset = 0
        *lines, rest = (self.unfinished_line + output).split(b"\n")
        self.unfinished_line = rest[-LONGEST_LINE:]
        self.lines.extend(line[:LONGEST_LINE].decode(errors="replace").rstrip() for line in lines[-KEPT_LINES:])
        return output

    def family(self) -> list[psutil.Process]:
        """List the program's descendants, and the orphans in its session, which a crash or a shell script leaves."""
        found = set()
        if not self.has_ended:
            with suppress(psutil.Error):
                found.update(psutil.Process(self.pid).children(recursive=True))
        elif psutil.pid_exists(self.pid):  # The number has gone to another process, so the session was empty.
            return []
        if sys.platform != "win32":
            for pid in psutil.pids():
                with suppress(OSError, psutil.Error):
                    if pid != self.pid and os.getsid(pid) == self.pid:
                        found.add(psutil.Process(pid))
        return list(found)

    def stop(self) -> None:
        """Ask the program and what it started to end, and kill those that do not. Ctrl-C kills them at once."""
        self.was_stopped = self.was_stopped or not self.has_ended
        family = self.family()
        deadline = time.monotonic() + STOP_SECONDS
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt), interrupts.allowed():
            self.process.wait(STOP_SECONDS)
            for child in family:  # A shell script does not pass the signal on.
                with suppress(psutil.Error):
                    child.terminate()
            while time.monotonic() < deadline and any(map(is_alive, family)):
                time.sleep(SECONDS_BETWEEN_CHECKS)
        self.process.kill()
        self.process.wait()
        for child in family:
            with suppress(psutil.Error):
                child.kill()

    def failure(self) -> EngineError | None:
        """Give the error of a program that ended badly by itself."""
        code = self.process.poll()
        if not code or self.was_stopped:
            return None
        signal_number = -code  # Popen gives the signal that ended a program as a negative code.
        if signal_number in (signal.SIGINT, signal.SIGTERM):
            return None
        how = signal.Signals(signal_number).name if signal_number in set(signal.Signals) else f"exit code {code}"
        return EngineError(f"{self.name} failed with {how}. Its last lines above may say why.")

    def last_lines(self) -> list[str]:
        """Give the end of the program's output."""
        while self.read_output() and self.has_ended:
            pass
        lines = [*self.lines, self.unfinished_line.decode(errors="replace")]
        return [redacted(line) for line in lines if line.strip()][-LAST_LINES:]


def is_alive(process: psutil.Process) -> bool:
    """Tell whether a process still runs. One that has ended and awaits its parent does not."""
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
