"""How far slow work has come and how long it has left, for the dashboard and for the command line's bar."""

import math
from collections import deque
from typing import NamedTuple

from llmtop.engine.common.progress import ByteCount
from llmtop.tui.text import size

WINDOW_SECONDS = 20.0  # A network's speed changes, so only the latest progress predicts the rest.
SHORTEST_SECONDS = 1.0  # An estimate from less than this would jump about.


class Sample(NamedTuple):
    """How much was done at one moment."""

    seconds: float
    done: int


def duration_text(seconds: float) -> str:
    """Write a duration no more exactly than an estimate deserves."""
    minutes, rest = divmod(math.ceil(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    if minutes >= 10:
        return f"{minutes} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


class Pace:
    """Follows the reports of one piece of work after another, and estimates the time that the current one has left."""

    def __init__(self) -> None:
        self.what = ""
        self.samples: deque[Sample] = deque()

    def note(self, what: str, done: int, now: float) -> None:
        """Take a report that came at `now`, in seconds. What a resumed download began with does not count as speed."""
        has_started_over = bool(self.samples) and done < self.samples[-1].done
        if what != self.what or has_started_over:
            self.what = what
            self.samples.clear()
        self.samples.append(Sample(now, done))
        while len(self.samples) > 2 and self.samples[1].seconds < now - WINDOW_SECONDS:
            self.samples.popleft()

    def seconds_left(self, total: int) -> float | None:
        """Give the time that the rest takes at the recent speed, or None while that is not known."""
        if not self.samples:
            return None
        first = self.samples[0]
        last = self.samples[-1]
        elapsed = last.seconds - first.seconds
        gained = last.done - first.done
        if elapsed < SHORTEST_SECONDS or not gained or last.done >= total:
            return None
        return (total - last.done) * elapsed / gained

    def figures(self, done: int, total: int) -> str:
        """Give words such as "24% · 1.20 GB of 4.92 GB · about 1 min 5 s left". What is not known is left out."""
        parts = []
        if total:
            parts.append(f"{100 * done // total}%")  # rounded down, so that 100% means finished
        if isinstance(total, ByteCount):
            parts.append(f"{size(done)} of {size(total)}" if total else size(done))
        if (seconds := self.seconds_left(total)) is not None:
            parts.append(f"about {duration_text(seconds)} left")
        return " · ".join(parts)
