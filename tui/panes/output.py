"""The text as it is generated. In the Tokens view it is coloured, and a token can be picked."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.text import Text
from textual.message import Message

from llmtop.engine.records.steps import Step
from llmtop.tui.glyphs import fit
from llmtop.tui.moment import Moment
from llmtop.tui.panes.base import Pane, clamp
from llmtop.tui.panes.candidates import probability
from llmtop.tui.text import printable

Row = list[tuple[str, Step]]  # pieces of text, each with the step that generated it

CHUNK_TOKENS = 256  # The Tokens pane starts at a multiple of this, so that its rows do not flow anew with every token.
CELLS_A_TOKEN = 2  # a low guess, so that the pane takes enough tokens to fill it
UNDERLINED_HEAT = 0.9


@dataclass
class TokenPicked(Message):
    """The user wants to see the moment of a token."""

    step: Step


def row_width(row: Row) -> int:
    return sum(cell_len(text) for text, _ in row)


def pieces_of(step: Step, width: int, newline: str) -> list[str]:
    """Split a token's text at its line breaks, which are shown as `newline`. No piece is wider than a row."""
    *ended, rest = step.text.replace("\t", "  ").split("\n")
    pieces = [printable(line) + newline for line in ended] + [printable(rest)]
    return [fit(piece, width) if cell_len(piece) > width else piece for piece in pieces]


def break_row(row: Row, next_piece: str, width: int) -> tuple[Row, Row]:
    """Split a full row into what stays and what is carried to the next, which is the start of an unfinished word."""
    word_starts = [place for place, (text, _) in enumerate(row) if place > 0 and text.startswith(" ")]
    if next_piece.startswith(" ") or not word_starts:
        return row, []
    cut = word_starts[-1]
    if row_width(row[cut:]) + cell_len(next_piece) > width:
        return row, []
    return row[:cut], row[cut:]


def flow(steps: Sequence[Step], width: int, newline: str = "") -> list[Row]:
    """Put tokens in rows, which are broken at spaces where that is possible."""
    rows: list[Row] = [[]]
    used = 0
    for step in steps:
        for number, piece in enumerate(pieces_of(step, width, newline)):
            if number > 0:  # It follows a line break.
                rows.append([])
                used = 0
            if used + cell_len(piece) > width:
                kept, carried = break_row(rows.pop(), piece, width)
                rows += [kept, carried]
                used = row_width(carried)
            rows[-1].append((piece, step))
            used += cell_len(piece)
    return rows


def step_at(row: Row, x: int) -> Step:
    """Find the token under a column, or the row's last if the row ends before that."""
    end = 0
    for text, step in row:
        end += cell_len(text)
        if x < end:
            return step
    return row[-1][1]


def tokens_around(moment: Moment, count: int) -> list[Step]:
    """Give the run's tokens on both sides of the one that is shown: about `count` before it, and as many after."""
    now = moment.window.now
    before = [step for step in moment.window.run if step.phase == "decode"]
    forgotten = now.tokens - len(before)  # tokens of this run that the window no longer holds
    first_token = (now.tokens - count) // CHUNK_TOKENS * CHUNK_TOKENS
    later = (entry.step for entry in moment.ahead[:count])
    after = [step for step in later if step.run == now.step.run and step.text]
    return before[max(0, first_token - forgotten) :] + after


def improbability(step: Step) -> float:
    return 1 - (probability(step, step.logit) or 0)


def slowness_among(steps: Sequence[Step]) -> Callable[[Step], float]:
    """Make a measure that is 0 up to the median time of these steps, and 1 at twice that.

    Traced tokens may be slower, so they have a median of their own.
    """
    median_ns = {}
    for is_traced in (True, False):
        times = [step.wall_ns for step in steps if (step.stage_ns is not None) == is_traced]
        median_ns[is_traced] = statistics.median(times) if times else math.inf

    def slowness(step: Step) -> float:
        is_traced = step.stage_ns is not None
        return math.log2(max(1.0, step.wall_ns / median_ns[is_traced]))

    return slowness


class Output(Pane):
    """Shows the prompt and the answer so far, and follows its end unless it is scrolled back."""

    TITLE = "Output"
    NEEDS = ("steps", "text")
    TERMS = ("run",)

    def __init__(self, classes: str = "") -> None:
        super().__init__(classes)
        self.rows_back = 0

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        window = moment.window
        palette = moment.palette
        most_tokens = width * (height + self.rows_back)  # one for each cell
        steps = [step for step in window.run if step.phase == "decode"][-most_tokens:]
        lines = [Text("".join(text for text, _ in row).removeprefix(" ")) for row in flow(steps, width - 1)]
        lines[-1].append("▌", palette.accent)
        lines.insert(0, Text(fit(f"› {printable(window.now.prompt[: 4 * width])}", width), palette.dim))
        self.rows_back = min(self.rows_back, max(0, len(lines) - height))
        self.footnote = f"run {window.now.step.run + 1}"
        return lines[: len(lines) - self.rows_back][-height:]

    def move(self, across: int, down: int) -> None:
        self.rows_back = max(0, self.rows_back - down)


class Tokens(Pane):
    """Colours each token by its probability or its latency. Moving the cursor goes to that token's moment."""

    TITLE = "Tokens"
    NEEDS = ("steps", "text")
    TERMS = ("p", "median")

    def __init__(self, classes: str = "") -> None:
        super().__init__(classes)
        self.by_latency = False
        self.rows: list[Row] = []
        self.first = 0  # the first row on screen

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        window = moment.window
        palette = moment.palette
        heat_of: Callable[[Step], float]
        if self.by_latency:
            self.heading = "Tokens by latency"
            self.footnote = "brighter: slower, up to 2× the median"
            heat_of = slowness_among(window.analysis.steps["decode"])
        else:
            self.heading = "Tokens by probability"
            self.footnote = "brighter: less likely"
            heat_of = improbability

        self.rows = flow(tokens_around(moment, width * height // CELLS_A_TOKEN), width, "↵")
        cursor_rows = (y for y, row in enumerate(self.rows) if any(step is window.token for _, step in row))
        self.first = clamp(max(cursor_rows, default=0) - height // 2, 0, len(self.rows) - height)

        def style(step: Step) -> str:
            if step is window.token:
                return "reverse bold"
            heat = min(heat_of(step), 1)
            background = f"on {palette.shade(palette.warm, 0.6 * heat)}"
            return f"{background} underline" if heat > UNDERLINED_HEAT else background

        return [Text.assemble(*((text, style(step)) for text, step in row)) for row in self.rows[self.first :][:height]]

    def cycle(self) -> None:
        self.by_latency = not self.by_latency

    def move(self, across: int, down: int) -> None:
        places = [(x, y) for y, row in enumerate(self.rows) for x in range(len(row))]
        steps = [step for row in self.rows for _, step in row]  # of each place
        token = self.moment.window.token if self.moment else None
        here = [number for number, step in enumerate(steps) if step is token]
        if not here:
            return
        # A token with a line break has several pieces, and the cursor leaves from the one that lies ahead.
        start = here[-1] if (across or down) > 0 else here[0]
        if across:
            self.post_message(TokenPicked(steps[clamp(start + across, 0, len(steps) - 1)]))
        else:
            x, y = places[start]
            self.pick(row_width(self.rows[y][:x]), y + down - self.first)

    def pick(self, x: int, y: int) -> None:
        number = self.first + y
        if 0 <= number < len(self.rows) and self.rows[number]:
            self.post_message(TokenPicked(step_at(self.rows[number], x)))
