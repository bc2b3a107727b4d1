"""The text as it is generated. In the Tokens view it is coloured, and a token can be picked."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.text import Text
from textual.message import Message

from engine.records.steps import Step
from tui.glyphs import fit
from tui.moment import Moment
from tui.panes.base import Pane
from tui.panes.candidates import probability
from tui.text import printable

Row = list[tuple[str, Step]]


@dataclass
class TokenPicked(Message):
    step: Step


def flow(steps: Sequence[Step], width: int, newline: str = "") -> list[Row]:
    """Tokens in rows, broken at spaces where that is possible."""
    rows: list[Row] = [[]]
    used = 0
    for step in steps:
        *ended, rest = step.text.replace("\t", "  ").split("\n")
        for number, piece in enumerate([*(printable(line) + newline for line in ended), printable(rest)]):
            piece = fit(piece, width) if cell_len(piece) > width else piece
            if number:
                rows.append([])
                used = 0
            if used + cell_len(piece) > width:
                row = rows[-1]
                cut = next((i for i in reversed(range(1, len(row))) if row[i][0].startswith(" ")), len(row))
                carried = [] if piece.startswith(" ") else row[cut:]
                carried = carried if sum(cell_len(text) for text, _ in carried) + cell_len(piece) <= width else []
                rows[-1:] = row[: len(row) - len(carried)], carried
                used = sum(cell_len(text) for text, _ in carried)
            rows[-1].append((piece, step))
            used += cell_len(piece)
    return rows


class Output(Pane):
    TITLE = "Output"
    NEEDS = ("steps", "text")

    def __init__(self, classes: str = "") -> None:
        super().__init__(classes)
        self.rows_back = 0

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        window, palette = moment.window, moment.palette
        steps = [step for step in window.run if step.phase == "decode"][-width * (height + self.rows_back) :]
        lines = [Text("".join(text for text, _ in row).removeprefix(" ")) for row in flow(steps, width - 1)]
        lines[-1].append("▌", palette.accent)
        lines.insert(0, Text(fit(f"› {printable(window.now.prompt[: 4 * width])}", width), palette.dim))
        self.rows_back = min(self.rows_back, max(0, len(lines) - height))
        self.footnote = f"run {window.now.step.run + 1}"
        return lines[: len(lines) - self.rows_back][-height:]

    def move(self, across: int, down: int) -> None:
        self.rows_back = max(0, self.rows_back - down)


class Tokens(Pane):
    TITLE = "Tokens"
    NEEDS = ("steps", "text")
    CHUNK = 256  # the text starts at a multiple of this, so that rows do not flow anew with every token

    def __init__(self, classes: str = "") -> None:
        super().__init__(classes)
        self.by_latency = False
        self.rows: list[Row] = []
        self.first = 0

    def heat(self, moment: Moment) -> Callable[[Step], float]:
        """From 0 for a likely or quick token to 1."""
        if not self.by_latency:
            return lambda step: 1 - (probability(step, step.logit) or 0)
        steps = moment.window.analysis.steps["decode"]  # traced tokens may be slower, so each kind has its median
        by_kind = {kind: [s.wall_ns for s in steps if (s.stage_ns is None) == kind] for kind in (True, False)}
        typical = {kind: statistics.median(times) for kind, times in by_kind.items() if times}
        return lambda step: math.log2(max(1.0, step.wall_ns / typical.get(step.stage_ns is None, math.inf)))

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        window, palette, heat = moment.window, moment.palette, self.heat(moment)
        self.heading = f"Tokens by {'latency' if self.by_latency else 'probability'}"
        self.footnote = "brighter: slower, up to 2× the median" if self.by_latency else "brighter: less likely"
        room = width * height // 2
        before = [step for step in window.run if step.phase == "decode"]
        start = max(0, (window.now.tokens - room) // self.CHUNK * self.CHUNK - (window.now.tokens - len(before)))
        after = [
            entry.step for entry in moment.ahead[:room] if entry.step.run == window.now.step.run and entry.step.text
        ]
        self.rows = flow(before[start:] + after, width, "↵")
        at = max((y for y, row in enumerate(self.rows) if any(step is window.token for _, step in row)), default=0)
        self.first = max(0, min(at - height // 2, len(self.rows) - height))

        def style(step: Step) -> str:
            if step is window.token:
                return "reverse bold"
            return f"on {palette.shade(palette.warm, 0.6 * min(heat(step), 1))}" + (
                " underline" if heat(step) > 0.9 else ""
            )

        return [Text.assemble(*((text, style(step)) for text, step in row)) for row in self.rows[self.first :][:height]]

    def cycle(self) -> None:
        self.by_latency = not self.by_latency

    def move(self, across: int, down: int) -> None:
        places = [(x, y, step) for y, row in enumerate(self.rows) for x, (_, step) in enumerate(row)]
        token = self.moment.window.token if self.moment else None
        here = [number for number, (_, _, step) in enumerate(places) if step is token]
        if here and across:
            self.post_message(TokenPicked(places[min(max(here[-(across > 0)] + across, 0), len(places) - 1)][2]))
        elif here:
            x, y, _ = places[here[-(down > 0)]]
            self.pick(sum(cell_len(text) for text, _ in self.rows[y][:x]), y + down - self.first)

    def pick(self, x: int, y: int) -> None:
        if 0 <= self.first + y < len(self.rows) and (row := self.rows[self.first + y]):
            for text, step in row:  # noqa: B007 (the token under x, or the row's last)
                if (x := x - cell_len(text)) < 0:
                    break
            self.post_message(TokenPicked(step))
