"""The steps that the dashboard remembers, and which of them it looks at."""

from typing import NamedTuple

from engine.records.header import Header
from engine.records.steps import SETUP_PHASES, Step

KEPT_STEPS = 4096
MAX_LEAD_STEPS = 256


class Entry(NamedTuple):
    step: Step
    header: Header  # as it stood at this step
    lead: list[Step]  # what came before this stretch of decoding, such as the prefill; its tokens share the list
    prompt: str
    tokens: int  # decoded in this run so far


class History:
    """Live, old entries are dropped. A replay holds them all, and lets them arrive in time."""

    def __init__(self, *, bounded: bool) -> None:
        self.bounded = bounded
        self.header: Header | None = None
        self.entries: list[Entry] = []
        self.arrived = 0
        self.selected: int | None = None  # None follows the newest entry
        self.totals: dict[int, tuple[int, int]] = {}  # by threads: decoded tokens, and their nanoseconds

    def add(self, step: Step) -> None:
        assert self.header is not None
        before, self.header = self.header, self.header.after(step)
        if step.phase in SETUP_PHASES:
            return
        last = self.entries[-1] if self.entries else None
        decodes = step.phase == "decode"
        if last is None or last.step.run != step.run:
            last = Entry(step, before, [], "", 0)
        starts_anew = before.settings != self.header.settings or (last.step.phase == "decode" and not decodes)
        lead = [] if starts_anew else last.lead
        if not decodes and len(lead) < MAX_LEAD_STEPS:
            lead.append(step)
        self.entries.append(Entry(step, self.header, lead, step.prompt or last.prompt, last.tokens + decodes))
        if decodes and (step.stage_ns is None or self.header.engine.tracing_is_free):
            tokens, ns = self.totals.get(self.header.settings.threads, (0, 0))
            self.totals[self.header.settings.threads] = tokens + step.tokens, ns + step.wall_ns
        if self.bounded:
            self.drop_old()

    def drop_old(self) -> None:
        """Up to twice as many are kept, so that a selected token has a past, and the list is seldom moved."""
        if len(self.entries) >= 2 * KEPT_STEPS:
            del self.entries[:KEPT_STEPS]
            self.selected = None if self.selected is None else max(0, self.selected - KEPT_STEPS)
        self.arrived = len(self.entries)

    @property
    def cursor(self) -> int:
        return self.arrived - 1 if self.selected is None else self.selected

    def move(self, tokens: int) -> None:
        """Select the token that many later or earlier, or the last one that way."""
        direction = 1 if tokens > 0 else -1
        place = self.cursor
        left = abs(tokens)
        for index in range(place + direction, len(self.entries) if tokens > 0 else -1, direction):
            if self.entries[index].step.phase == "decode":
                place, left = index, left - 1
                if not left:
                    break
        if place >= 0:
            self.selected = place
            self.arrived = max(self.arrived, place + 1)

    def select(self, step: Step) -> None:
        nearby = range(max(0, self.cursor - KEPT_STEPS), min(self.arrived, self.cursor + KEPT_STEPS))
        self.selected = next((index for index in nearby if self.entries[index].step is step), self.selected)

    def past(self) -> list[Entry]:
        return self.entries[max(0, self.cursor + 1 - KEPT_STEPS) : self.cursor + 1]

    def ahead(self) -> list[Entry]:
        return self.entries[self.cursor + 1 : min(self.arrived, self.cursor + KEPT_STEPS)]
