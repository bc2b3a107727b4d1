"""Runs a function in a process of its own, which can crash alone and never outlives its parent.

The two exchange pickles over the child's standard input and output. `multiprocessing` cannot be used: its spawn needs a
file descriptor that Textual takes away, and it runs the user's main script again.
"""

import _thread
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from engine.errors import EngineError, InputError, LlmtopError
from engine.progress import Progress, silent

T = TypeVar("T")
GRACE_SECONDS = 2.0
# With -P the current folder is not searched, so a user's own engine.py is never imported.
START = "import sys; sys.path.insert(0, sys.argv[1]); from engine.child import serve; serve()"


class Status(NamedTuple):
    what: str
    done: int
    total: int


class Returned(NamedTuple):
    value: Any


class Link:
    """The child's end."""

    def __init__(self) -> None:
        self.output = os.fdopen(os.dup(1), "wb", 1 << 20)
        os.dup2(2, 1)  # what native libraries print must not land among the messages
        # On Windows, a thread that waits on descriptor 0 hangs the import of numpy, whose runtime inspects it.
        self.input = os.fdopen(os.dup(0), "rb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen(self) -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self.inbox.put(pickle.load(self.input))
        self.inbox.put(None)
        _thread.interrupt_main()  # the parent is gone; unwinding removes half-written files
        time.sleep(GRACE_SECONDS)
        os._exit(0)

    def send(self, message: object, *, flush: bool = True) -> None:
        self.output.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
        if flush:
            self.output.flush()

    def receive(self) -> Any:
        self.output.flush()
        if (message := self.inbox.get()) is None:
            raise KeyboardInterrupt
        return message

    def progress(self, what: str, done: int, total: int) -> None:
        self.send(Status(what, done, total))


def serve() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits "ignore"
    link = Link()
    try:
        try:
            function, arguments = pickle.load(link.input)
            threading.Thread(target=link.listen, daemon=True).start()
            link.send(Returned(function(link, *arguments)))
        except LlmtopError as error:
            link.send(error)
        except MemoryError:
            link.send(InputError("There is not enough memory. Use a smaller model, context (-c) or batch (-b)."))
        except Exception as error:
            link.send(EngineError(f"The engine failed with {type(error).__name__}: {error}. Please report this."))
    finally:
        os._exit(0)  # the listener still holds standard input, which an orderly exit would wait for


class Child:
    """Runs `function(link, *arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any, env: Mapping[str, str] | None = None) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", START, str(Path(__file__).parent.parent)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            # Idle BLAS threads spin for a while after numpy is imported, on the cores that are being measured.
            env={"OPENBLAS_THREAD_TIMEOUT": "16", **os.environ, **(env or {})},
            start_new_session=True,  # Ctrl-C and Ctrl-Z reach the parent alone, and never land inside a timed step
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same on Windows
        )
        self.closing = False
        self.send((function, arguments))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, message: object) -> None:
        assert self.process.stdin is not None
        with suppress(OSError, ValueError):  # a dead child is noticed by whoever reads from it
            self.process.stdin.write(pickle.dumps(message))
            self.process.stdin.flush()

    def messages(self) -> Iterator[Any]:
        """Until the function returns or the child is closed. Its failure or death is raised."""
        assert self.process.stdout is not None
        while True:
            try:
                message = pickle.load(self.process.stdout)
            except (EOFError, pickle.UnpicklingError, ValueError):
                if self.closing:
                    return
                raise self.death() from None
            if isinstance(message, LlmtopError):
                raise message
            yield message
            if isinstance(message, Returned):
                return

    def answer(self, progress: Progress = silent) -> Any:
        """The next message that is no status."""
        for message in self.messages():
            if not isinstance(message, Status):
                return message.value if isinstance(message, Returned) else message
            progress(*message)
        raise EngineError("The worker was stopped. Start it again.")

    def death(self) -> EngineError:
        code = self.process.wait()
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"exit code {code}"
        self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - 4096))
        lines = self.log.read().decode(errors="replace").splitlines()
        last_words = next((line for line in reversed(lines) if line.strip() and not line.startswith(("/", "#"))), "")
        cure = {
            "SIGKILL": "If nobody killed it, memory ran out: use a smaller model or context",
            "SIGBUS": "The model file was cut or overwritten while in use: start again",
            "SIGILL": "The engine was built for another processor: build it again on this one",
        }.get(name, f"It said: {last_words[:200]}" if last_words else "Start it again")
        return EngineError(f"The worker died ({name}). {cure}.")

    def close(self) -> None:
        assert self.process.stdin is not None
        self.closing = True
        with suppress(OSError):
            self.process.stdin.close()
        try:
            self.process.wait(GRACE_SECONDS + 1)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.log.close()


def isolated(function: Callable[..., T], *arguments: Any, progress: Progress = silent) -> T:
    with Child(function, *arguments) as child:
        result: T = child.answer(progress)
        return result
