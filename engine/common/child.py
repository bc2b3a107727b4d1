"""Runs a function in a process of its own, which can crash alone and never outlives its parent.

The two exchange pickles over the child's standard input and output. `multiprocessing` cannot be used: its spawn needs a
file descriptor that Textual takes away, and it runs the user's main script again.
"""

import _thread
import faulthandler
import logging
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

from llmtop.engine.common.errors import EngineError, InputError, LlmtopError
from llmtop.engine.common.logs import describe_failure, keep_details, safe_line, send_lines_to, summary_of, traceback_of
from llmtop.engine.common.progress import Progress, silent

logger = logging.getLogger(__name__)

T = TypeVar("T")
GRACE_SECONDS = 2.0
OUTPUT_BYTES_KEPT = 64 << 10  # of what a child printed before it died
SEND_BUFFER_BYTES = 1 << 20
MAX_LAST_WORDS = 200  # characters
STDIN = 0
STDOUT = 1
STDERR = 2
SIGNAL_REMEDIES = {
    "SIGKILL": "If nobody killed it, memory ran out: use a smaller model or context",
    "SIGBUS": "The model file was cut or overwritten while in use: start again",
    "SIGILL": "The engine was built for another processor: build it again on this one",
}
# With -P the current folder is not searched, so no file of the user's is taken for a library.
IMPORT_FOLDER = Path(sys.modules["llmtop"].__path__[0]).parent  # so that the child runs the same copy of llmtop
START = "import sys; sys.path.insert(0, sys.argv[1]); from llmtop.engine.common.child import serve; serve()"


class Status(NamedTuple):
    """How far the child's present work is, as the arguments of a `Progress`."""

    what: str
    done: int
    total: int


class Returned(NamedTuple):
    """The result of the child's function, which is its last message."""

    value: Any


class Logged(NamedTuple):
    """A line of the child's log, as the attributes of a `logging.LogRecord`."""

    attributes: dict[str, Any]


class Failed(NamedTuple):
    """An exception that the child did not expect."""

    summary: str
    traceback: str


class Link:
    """The child's end of the connection to its parent."""

    def __init__(self) -> None:
        self.output = os.fdopen(os.dup(STDOUT), "wb", SEND_BUFFER_BYTES)
        os.dup2(STDERR, STDOUT)  # what native libraries print must not land among the messages
        # On Windows, a thread that waits on descriptor 0 hangs the import of numpy, whose runtime inspects it.
        self.input = os.fdopen(os.dup(STDIN), "rb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), STDIN)
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen(self) -> None:
        """Put the parent's messages in the inbox, on a thread of its own. End the process once the parent is gone."""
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

    def receive(self, seconds: float | None = None) -> Any:
        """Wait for the parent's next message. Give None if it takes longer than `seconds`."""
        self.output.flush()
        try:
            message = self.inbox.get(timeout=seconds)
        except queue.Empty:
            return None
        if message is None:  # the parent is gone
            raise KeyboardInterrupt
        return message

    def progress(self, what: str, done: int, total: int) -> None:
        self.send(Status(what, done, total))


class Forwarder(logging.Handler):
    """Sends the child's log to the parent, which alone knows where it is to be shown."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link = link

    def emit(self, record: logging.LogRecord) -> None:
        # The arguments and the exception may not survive pickling, so the message is formatted here.
        plain = {"msg": record.getMessage(), "args": None, "exc_info": None}
        with suppress(OSError):  # the parent is gone, which the listener notices
            self.link.send(Logged(vars(record) | plain))


def serve() -> None:
    """Run the function that the parent sends. This is the child's main program."""
    faulthandler.enable()  # a crash in native code then prints the Python stack
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits "ignore"
    link = Link()
    send_lines_to(Forwarder(link))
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
            link.send(Failed(summary_of(error), traceback_of(error)))
    finally:
        os._exit(0)  # the listener still holds standard input, which an orderly exit would wait for


def log_here(record: logging.LogRecord) -> None:
    """Pass a child's line to this process's handlers, if its level is wanted."""
    destination = logging.getLogger(record.name)
    if destination.isEnabledFor(record.levelno):
        destination.handle(record)


def last_words(output: str) -> str:
    """Return the last thing that a dead child said, before the stacks that Python and ggml print."""
    lines = output.partition("Fatal Python error")[0].splitlines()
    said = [line for line in lines if line.strip() and not line.startswith(("/", "#"))]
    return safe_line(said[-1], MAX_LAST_WORDS) if said else ""


class Child:
    """The parent's handle on a process that runs `function(link, *arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any, env: Mapping[str, str] | None = None) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", START, str(IMPORT_FOLDER)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            # Idle BLAS threads spin for a while after numpy is imported, on the cores that are being measured.
            env={"OPENBLAS_THREAD_TIMEOUT": "16", **os.environ, **(env or {})},
            start_new_session=True,  # Ctrl-C and Ctrl-Z reach the parent alone, and never land inside a timed step
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same on Windows
        )
        self.closing = False
        logger.info("Started worker %d for %s", self.process.pid, function.__qualname__)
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
        """Yield the child's messages until its function returns or it is closed. Raise its failure or death."""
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
            if isinstance(message, Failed):
                raise EngineError(describe_failure("The engine", message.summary, message.traceback))
            if isinstance(message, Logged):
                log_here(logging.makeLogRecord(message.attributes))
                continue
            yield message
            if isinstance(message, Returned):
                return

    def answer(self, progress: Progress = silent) -> Any:
        """Wait for the child's next message, and pass any `Status` to `progress` meanwhile."""
        for message in self.messages():
            if not isinstance(message, Status):
                return message.value if isinstance(message, Returned) else message
            progress(*message)
        raise EngineError("The worker was stopped. Start it again.")

    def death(self) -> EngineError:
        """Return the error that says how the child died, and keep what it printed in the log file."""
        code = self.process.wait()
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"exit code {code}"
        size = self.log.seek(0, os.SEEK_END)
        self.log.seek(max(0, size - OUTPUT_BYTES_KEPT))
        output = self.log.read().decode(errors="replace")
        where = keep_details(f"{output}\nWorker {self.process.pid} died ({name}).")
        said = last_words(output)
        remedy = SIGNAL_REMEDIES.get(name, f"It said: {said}" if said else "Start it again")
        return EngineError(f"The worker died ({name}). {remedy}. {where}")

    def close(self) -> None:
        """Close the child's input, which tells it to end, and kill it if it does not."""
        assert self.process.stdin is not None
        self.closing = True
        with suppress(OSError):
            self.process.stdin.close()
        try:
            self.process.wait(GRACE_SECONDS + 1)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if not self.log.closed:  # a child may be closed twice
            logger.info("Worker %d ended with code %d", self.process.pid, self.process.returncode)
        self.log.close()


def isolated(function: Callable[..., T], *arguments: Any, progress: Progress = silent) -> T:
    """Run `function(link, *arguments)` in a child process, and return its result."""
    with Child(function, *arguments) as child:
        result: T = child.answer(progress)
        return result
