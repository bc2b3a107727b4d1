"""What all ways of polling a server share."""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, Protocol, TypeVar

from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.records.readings import ServerCounters
from llmtop.engine.records.recording import Record
from llmtop.engine.servers.models import OutsideModel

T = TypeVar("T")
UNANSWERING_SECONDS = 2.0
MOST_RUNNERS = 64
COUNTER_TO_MONOTONIC_NS = time.monotonic_ns() - time.perf_counter_ns()


def fine_monotonic_ns() -> int:
    """Read the monotonic clock, which the probe uses too.

    Before Python 3.13 it ticks only every 15.6 ms on Windows, so there the performance counter stands in for it.
    """
    if sys.platform == "win32":
        return time.perf_counter_ns() + COUNTER_TO_MONOTONIC_NS
    return time.monotonic_ns()


@dataclass
class Numbering:
    """The clock and the counters that all parts of one stream share, so that their times and ids agree."""

    origin_ns: int  # the reading of the monotonic clock at which the stream began
    models: Iterator[int] = field(default_factory=lambda: count(1))
    requests: Iterator[int] = field(default_factory=count)

    def now_ns(self) -> int:
        return max(0, fine_monotonic_ns() - self.origin_ns)


class InFlight(Generic[T]):
    """Keeps at most one poll in flight, on a thread of its own. A busy server may take minutes to answer."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.future: Future[T] | None = None
        self.begun_at = 0.0

    def begin(self, poll: Callable[[], T]) -> None:
        """Start a poll, unless one is under way."""
        if self.future is None:
            self.future = self.thread.submit(poll)
            self.begun_at = time.monotonic()

    def result(self, seconds: float = 0.0) -> T | None:
        """Give the poll's result, if it comes within some seconds."""
        if self.future is None or not wait([self.future], seconds).done:
            return None
        future = self.future
        self.future = None
        return future.result()

    @property
    def is_overdue(self) -> bool:
        return self.future is not None and time.monotonic() > self.begun_at + UNANSWERING_SECONDS

    def close(self) -> None:
        self.thread.shutdown(wait=False)


class Poller(Protocol):
    """Follows one server over HTTP."""

    model: OutsideModel | None
    loaded: ModelLoaded | None

    def poll(self, *, is_at_work: bool, seconds: float) -> list[Record]:
        """Ask the server if that is due, wait some seconds for its answer, and give the records that follow."""

    def finish(self, seconds: float) -> list[Record]:
        """Ask for the last time, wait some seconds for each answer, and give the records that follow."""

    def counters(self) -> ServerCounters:
        """Give the server's state, and its work since the last call."""

    def close(self) -> list[Record]:
        """Give the last records of a server that has gone."""
