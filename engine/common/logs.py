"""The log: what --verbose shows, and the file that keeps the traceback of an unexpected failure.

Modules write to `logging.getLogger(__name__)`, at the level INFO and never inside a timed step. They name no prompt,
and every line is redacted. A run that neither fails nor shows a verbose dashboard writes no file.
"""

import logging
import os
import platform
import sys
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from llmtop.engine import __version__
from llmtop.engine.common.redaction import redacted

MAX_FILES = 20
MAX_FILE_BYTES = 1 << 20
MAX_LINE_CHARACTERS = 1000
MAX_LINES = 200  # of the details of a failure, and of the lines that led up to it
MAX_SUMMARY_CHARACTERS = 300


def safe_line(text: str, most: int = MAX_LINE_CHARACTERS) -> str:
    """Return the text as one line of bounded length, with no secret and no character that steers a terminal."""
    clipped = redacted(text)[:most]  # in this order, since half a secret would not be recognised
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in clipped)


def append_to_file(name: str, lines: Iterable[str]) -> Path:
    """Add lines to a log file and return its path. A full file is set aside, and the oldest files are deleted."""
    from llmtop.engine.common.files import cache_folder

    folder = cache_folder("logs").absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = folder / f"{name}.log"
    content = "".join(f"{line}\n" for line in lines).encode()[-MAX_FILE_BYTES:]
    if path.exists() and path.stat().st_size + len(content) > MAX_FILE_BYTES:
        path.replace(folder / f"{name}.earlier.log")
    if not path.exists():
        # A name begins with the time, so the names sort by age.
        newest_first = sorted(folder.glob("llmtop-*.log"), reverse=True)
        for old in newest_first[MAX_FILES - 1 :]:
            old.unlink(missing_ok=True)
        path.touch(mode=0o600)
    with path.open("ab") as file:
        file.write(content)
    return path


class Log(logging.Handler):
    """Remembers the latest lines for the file, and shows each one at once if it is verbose."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s.%(msecs)03d [%(process)d] %(name)s: %(message)s", "%H:%M:%S"))
        self.file_name = f"llmtop-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}"
        self.path: Path | None = None  # once the file has been written
        self.unsaved: deque[str] = deque(maxlen=MAX_LINES)
        self.is_verbose = False
        self.is_screen_taken = False

    def emit(self, record: logging.LogRecord) -> None:
        line = safe_line(self.format(record))
        self.unsaved.append(line)
        if not self.is_verbose:
            return
        with suppress(OSError):  # a log that cannot be written must not end the run
            if self.is_screen_taken:
                self.save()
            else:
                print(line, file=sys.stderr)  # looked up now, because a progress bar replaces it

    def save(self, further_lines: Iterable[str] = ()) -> Path:
        """Write what is not yet in the file, and then the further lines. Return the file's path."""
        assert self.lock is not None
        with self.lock:
            heading = [] if self.path else [versions()]
            self.path = append_to_file(self.file_name, [*heading, *self.unsaved, *further_lines])
            self.unsaved.clear()
            return self.path

    @contextmanager
    def off_screen(self) -> Iterator[None]:
        """Send verbose lines to the file, while an app has the terminal."""
        self.is_screen_taken = True
        try:
            yield
        finally:
            self.is_screen_taken = False


LOG = Log()


def versions() -> str:
    """Return what a bug report must say about the software and the machine."""
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    return f"llmtop {__version__}, Python {platform.python_version()}, {system}"


def send_lines_to(handler: logging.Handler) -> None:
    """Let `handler` alone have llmtop's lines. A program that imports llmtop configures `logging` itself."""
    logger = logging.getLogger("llmtop")  # other libraries are left out, since they log signed addresses and headers
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False


def keep_details(details: str) -> str:
    """Write the details of a failure to the log file. Return the sentence that tells the user where they are."""
    lines = redacted(details).splitlines()[-MAX_LINES:]
    try:
        return f"The details are in {LOG.save(map(safe_line, lines))}"
    except OSError as error:
        return f"The log could not be written ({error.strerror}): set LLMTOP_CACHE to a folder that can be."


def describe_failure(what: str, summary: str, details: str) -> str:
    """Keep the details of an unexpected failure, and return its one-line error."""
    summary = safe_line(summary, MAX_SUMMARY_CHARACTERS).rstrip(": .")
    return f"{what} failed with {summary}. Please report this. {keep_details(details)}"


def summary_of(error: BaseException) -> str:
    """Return an exception's type and message."""
    return f"{type(error).__name__}: {error}"


def traceback_of(error: BaseException) -> str:
    """Return an exception's traceback. It leaves out the values of variables, which could be anything."""
    return "".join(traceback.format_exception(error))
