"""Goes through the tokens that a history holds, from the slowest on."""

import statistics

from llmtop.engine.analysis.phases import undisturbed
from llmtop.engine.records.steps import Step
from llmtop.tui.history import History
from llmtop.tui.text import figure


def places_by_time(history: History) -> list[int]:
    """List where the shown model's tokens are in `history.entries`, the slowest first.

    Tokens that llmtop's own tracing slowed are left out.
    """
    header = history.shown_header
    if header is None:
        return []
    model = history.model
    steps = [entry.step for entry in history.entries[: history.arrived]]
    tokens = undisturbed(header, [step for step in steps if step.model == model and step.generates])
    token_ids = {id(step) for step in tokens}
    places = [place for place, step in enumerate(steps) if id(step) in token_ids]
    return sorted(places, key=lambda place: -steps[place].wall_ns)


def describe_rank(rank: int, times_ns: list[int]) -> str:
    """Say how one token compares with the others. The times are in falling order, and rank 0 is the slowest."""
    wall_ns = times_ns[rank]
    times_the_median = wall_ns / max(1, statistics.median(times_ns))
    return (
        f"Slowest {rank + 1:,} of {len(times_ns):,}: {figure(wall_ns / 1e6, 'ms')}, "
        f"{times_the_median:.1f}× the median. w goes on, end returns."
    )


class SlowestTokens:
    """Remembers the token that the last jump reached, so that the next one goes on from there."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.reached: Step | None = None
        self.caption = ""  # for the status line, while that token is shown

    @property
    def is_shown(self) -> bool:
        """Whether the user is still at the token that the last jump reached."""
        history = self.history
        if self.reached is None or history.selected is None:
            return False
        return history.entries[history.selected].step is self.reached

    def jump(self, ranks: int) -> None:
        """Select the slowest token. If a jump led to the present one, go that many ranks on instead."""
        history = self.history
        places = places_by_time(history)
        if not places:
            return
        rank = 0
        if self.is_shown and history.selected in places:
            wanted = places.index(history.selected) + ranks
            rank = min(max(wanted, 0), len(places) - 1)
        history.selected = places[rank]
        self.reached = history.entries[places[rank]].step
        self.caption = describe_rank(rank, [history.entries[place].step.wall_ns for place in places])
