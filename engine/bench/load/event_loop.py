"""The client's event loop, which notes when it looks at its sockets. That tells how long a chunk waited to be read."""

import asyncio
import selectors
import time
from array import array
from bisect import bisect
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Polls:
    """When the loop began each wait for its sockets, and when that wait ended, in seconds of `time.perf_counter`."""

    began: "array[float]" = field(default_factory=lambda: array("d"))
    ended: "array[float]" = field(default_factory=lambda: array("d"))

    def waited_s(self, read_at: float) -> float:
        """Estimate how long a chunk that was read at this time had been there already.

        A poll finds the chunk, and its task reads it after the next poll. If the chunk came while the loop was at work
        before the first of these, it also waited for half of that work on average.
        """
        latest = bisect(self.ended, read_at) - 1
        finder = latest - 1
        if finder < 1:
            return 0.0
        work_before = self.began[finder] - self.ended[finder - 1]
        return read_at - self.ended[finder] + work_before / 2


class TimedSelector(selectors.DefaultSelector):
    """Waits for sockets as asyncio's own selector does, and notes each wait."""

    def __init__(self, polls: Polls) -> None:
        super().__init__()
        self.polls = polls

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        began = time.perf_counter()
        ready = super().select(timeout)
        self.polls.began.append(began)
        self.polls.ended.append(time.perf_counter())
        return ready


def has_running_loop() -> bool:
    """Tell whether this thread runs an event loop already, as a notebook's does."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def run_timed(work: Coroutine[Any, Any, None], polls: Polls) -> None:
    """Do as `asyncio.run` does, and add the loop's polls to `polls`. Ctrl-C cancels the work, and is raised after."""
    loop = asyncio.SelectorEventLoop(TimedSelector(polls))

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(work)

    def cancel() -> None:
        for task in asyncio.all_tasks(loop):
            task.cancel()

    if not has_running_loop():
        run()
        return
    with ThreadPoolExecutor(1) as other_thread:  # A thread can run only one loop.
        try:
            other_thread.submit(run).result()
        except KeyboardInterrupt:
            with suppress(RuntimeError):  # The loop has just closed.
                loop.call_soon_threadsafe(cancel)
            raise
