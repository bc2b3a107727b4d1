"""Keeps the history. While the store cannot be written, the rows wait in memory and the monitor goes on."""

import sqlite3
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock

from llmtop.engine.common.errors import InputError
from llmtop.engine.history.store import Row, Store

MOST_WAITING_MINUTES = 1440  # of all servers; then the oldest are lost
SECONDS_BETWEEN_TIDYINGS = 600.0


class Keeper:
    """The one writer of a store."""

    def __init__(self, path: Path, keep_s: float, say: Callable[[str], None]) -> None:
        self.path = path
        self.keep_s = keep_s
        self.say = say
        self.lock = filelock.FileLock(f"{path}.lock", timeout=0)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another monitor writes to {path}. Stop it, or give --store another file.") from None
        except OSError as error:
            raise InputError(
                f"Cannot keep a history in {path}: {error.strerror}. Give --store another place."
            ) from None
        try:
            self.store = Store(path)
        except InputError:
            self.lock.release()
            raise
        self.waiting: dict[tuple[str, tuple[int, ...]], Row] = {}
        self.has_failed = False
        self.tidied_at: float | None = None
        self.began_s = time.time()
        self.began_at = time.monotonic()

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self.waiting[row.table, row.key] = row
        minutes = [key for key, row in self.waiting.items() if row.table == "minutes"]
        for key in minutes[:-MOST_WAITING_MINUTES]:
            del self.waiting[key]

    def tidy(self) -> None:
        """Delete what is too old. A clock that jumps far ahead must not take the whole history with it."""
        self.tidied_at = time.monotonic()
        now_s = min(time.time(), self.began_s + 2 * (self.tidied_at - self.began_at))
        self.store.forget_before(int(now_s - self.keep_s))
        self.store.sum_up_hours(int(time.time()))

    def write(self) -> None:
        """Write the rows that wait, and say when that stops or begins to work."""
        if not self.waiting:
            return
        try:
            self.store.write(self.waiting.values())
            self.waiting.clear()
            if self.tidied_at is None or time.monotonic() > self.tidied_at + SECONDS_BETWEEN_TIDYINGS:
                self.tidy()
        except (sqlite3.Error, ValueError, zlib.error) as error:
            if not self.has_failed and getattr(error, "sqlite_errorcode", None) != sqlite3.SQLITE_BUSY:
                self.has_failed = True
                self.say(f"Cannot write to {self.path}: {error}. The metrics go on, and the history when it can.")
            return
        if self.has_failed:
            self.has_failed = False
            self.say(f"{self.path} is written again.")

    def close(self) -> None:
        self.write()
        self.store.close()
        self.lock.release()
