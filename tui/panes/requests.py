"""The table of a server's requests, and of the passes of the one that is opened."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from rich.text import Text
from textual.message import Message

from llmtop.engine.analysis.ledger import waits_of
from llmtop.engine.analysis.wording import in_seconds
from llmtop.engine.records.requests import Request
from llmtop.engine.records.steps import Step
from llmtop.tui.glyphs import fit
from llmtop.tui.moment import Moment
from llmtop.tui.palette import Palette
from llmtop.tui.panes.base import Pane, clamp, scrolled_to
from llmtop.tui.panes.passes import pass_table, passes_of
from llmtop.tui.text import figure, number, printable
from llmtop.tui.waits import difference_lines, ledger_bar, why_it_took_so_long

LEAST_BAR_WIDTH = 10
TOTAL_WIDTH = 9
LEAST_POLLED_SCALE_NS = 10**9  # A request that fell between two polls has no length, and must not fill the row.


@dataclass
class RequestChosen(Message):
    """The user has selected a request."""

    request: int | None


@dataclass
class RequestOpened(Message):
    """The user has opened a request, or has closed it."""

    is_open: bool


@dataclass
class PassPicked(Message):
    """The user wants to see the moment of a pass. None stands for the present."""

    step: Step | None


class Column(NamedTuple):
    """One column of the table of requests."""

    heading: str
    width: int
    text: Callable[[Request], str]
    least_pane_width: int = 0
    grows: bool = False  # while the request generates


def speed_of(request: Request) -> str:
    """Give a request's decode speed, or what it is doing if it has not ended."""
    if request.ended_ns is None:
        return "prefill" if request.first_token_ns is None else "decode"
    return figure(1000 / request.tpot_ms if request.tpot_ms else None)


COLUMNS = (
    Column("#", 5, lambda request: str(request.id)),
    Column("slot", 5, lambda request: number(request.slot, 0), least_pane_width=54),
    Column("prompt", 8, lambda request: number(request.prompt_tokens, 0)),
    Column("cached", 8, lambda request: number(request.cached_tokens, 0)),
    Column("output", 7, lambda request: number(request.generated_tokens, 0), grows=True),
    Column("TTFT ms", 8, lambda request: figure(request.ttft_ms)),
    Column("tok/s", 8, speed_of),
)
DRAFTS = Column(
    "drafts kept",
    13,
    lambda request: f"{request.accepted_tokens:,}/{request.drafted_tokens:,}",
    least_pane_width=63,
    grows=True,
)


def duration_ns(request: Request, now_ns: int) -> int:
    return max(1, (request.ended_ns or now_ns) - request.arrived_ns)


def columns_for(requests: list[Request], width: int) -> list[Column]:
    """Choose the columns that fit, and that have something to say about these requests."""
    has_drafts = any(request.drafted_tokens for request in requests)
    offered = (*COLUMNS, DRAFTS) if has_drafts else COLUMNS
    unknown = set()
    if all(request.is_polled for request in requests):
        unknown.add("TTFT ms")  # Polls are too coarse for it.
        if all(request.prompt_tokens is None for request in requests):
            unknown.add("prompt")
        if all(request.cached_tokens is None for request in requests):
            unknown.add("cached")
    return [column for column in offered if width >= column.least_pane_width and column.heading not in unknown]


def timeline_bar(request: Request, start_ns: int, span_ns: int, total_ns: int, width: int, palette: Palette) -> Text:
    """Draw a request at its place on a time axis, coloured by the parts of its wait."""
    offset = min(width - 1, (request.arrived_ns - start_ns) * width // span_ns)
    cells = min(width - offset, max(1, round(total_ns / span_ns * width)))
    seconds = waits_of(request).by_part() or {"unseen": 1}
    return Text.assemble(" " * offset, ledger_bar(seconds, cells, palette))


class Requests(Pane):
    """Lists requests, the newest first. Opening one lists its passes, and selecting a pass goes back to its time."""

    TITLE = "Requests"
    NEEDS = ("requests",)
    TERMS = ("slot", "cached", "output tokens", "TTFT", "tok/s", "drafts", "pass")
    IS_QUICK = True

    def __init__(self, classes: str = "") -> None:
        super().__init__(classes)
        self.requests: list[Request] = []
        self.selected: int | None = None  # None follows the newest request
        self.opened: Request | None = None
        self.was_live = False  # when the request was opened
        self.passes: list[Step] = []
        self.selected_pass: Step | None = None
        self.shown_step: Step | None = None
        self.is_slowest_first = False
        self.first = 0
        self.explained_rows = 0

    @property
    def cursor(self) -> int:
        if self.opened:
            return next((row for row, step in enumerate(self.passes) if step is self.selected_pass), 0)
        return next((row for row, request in enumerate(self.requests) if request.id == self.selected), 0)

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        self.requests = sorted(moment.window.stream.requests, key=lambda request: -request.arrived_ns)
        if self.is_slowest_first:
            self.requests.sort(key=lambda request: -duration_ns(request, moment.window.now_ns))
        room = max(1, height - 1)
        if self.opened:
            return self.draw_passes(self.opened, moment, width, room)
        self.heading = self.TITLE
        if not self.requests:
            return self.say("No request yet.")
        order = "slowest" if self.is_slowest_first else "newest"
        self.footnote = f"{order} first · {self.cursor + 1}/{len(self.requests)}"
        self.first = scrolled_to(self.first, self.cursor, len(self.requests), room)
        return self.with_cursor(self.request_table(self.requests[self.first :][:room], moment, width), moment)

    def request_table(self, requests: list[Request], moment: Moment, width: int) -> list[Text]:
        """Paint the headings, and a line for each of the requests that are on screen."""
        palette = moment.palette
        now_ns = moment.window.now_ns
        columns = columns_for(self.requests, width)
        heading = " " + "".join(column.heading.rjust(column.width) for column in columns)
        bar_width = width - len(heading) - TOTAL_WIDTH - 1
        has_bars = bar_width >= LEAST_BAR_WIDTH
        start_ns = min(request.arrived_ns for request in requests)
        span_ns = max(request.arrived_ns + duration_ns(request, now_ns) for request in requests) - start_ns
        if requests[0].is_polled:
            span_ns = max(span_ns, LEAST_POLLED_SCALE_NS)
        if has_bars:
            heading += f"{'total s':>{TOTAL_WIDTH}} ├{f' {in_seconds(span_ns / 1e9)} ':─^{bar_width - 2}}┤"
        lines = [Text(heading, palette.dim)]
        for request in requests:
            # A request keeps only its latest counts, which at an earlier moment it had not reached yet.
            is_ahead = moment.window.is_in_the_past and request.ended_ns is None
            texts = ((column, "…" if is_ahead and column.grows else column.text(request)) for column in columns)
            figures = "".join(text.rjust(column.width) for column, text in texts)
            line = Text.assemble((figures, palette.accent if request.ended_ns is None else ""))
            if has_bars:
                total_ns = duration_ns(request, now_ns)
                blocks = timeline_bar(request, start_ns, span_ns, total_ns, bar_width, palette)
                line = Text.assemble(line, f"{total_ns / 1e9:>{TOTAL_WIDTH}.2f} ", blocks)
            lines.append(line)
        return lines

    def draw_passes(self, request: Request, moment: Moment, width: int, room: int) -> list[Text]:
        """List the passes of the opened request. The cursor follows when the user moves through time."""
        self.heading = f"{self.TITLE} › #{request.id}"
        self.passes = passes_of(request, moment)
        explanation = self.explain(request, moment, width)[: max(1, room - 2) if self.passes else None]
        self.explained_rows = len(explanation)
        room = max(1, room - len(explanation))
        if not self.passes:
            self.footnote = ""
            return explanation
        if self.is_slowest_first:
            self.passes.sort(key=lambda step: -step.wall_ns)
        shown = moment.window.now.step if moment.window.past else None
        if shown is not self.shown_step and any(step is shown for step in self.passes):
            self.selected_pass = shown
        self.shown_step = shown
        order = "slowest first" if self.is_slowest_first else "in order"
        self.footnote = f"{order} · pass {self.cursor + 1}/{len(self.passes)}"
        self.first = scrolled_to(self.first, self.cursor, len(self.passes), room)
        longest_ns = max(step.wall_ns for step in self.passes)
        table = pass_table(request, self.passes[self.first :][:room], longest_ns, width, moment.palette)
        return [*explanation, *self.with_cursor(table, moment)]

    def explain(self, opened: Request, moment: Moment, width: int) -> list[Text]:
        """Say why a request took its time. A selected pass takes the window back, so its last known state counts."""
        request = max([opened, *(each for each in self.requests if each.id == opened.id)], key=lambda each: each.at_ns)
        lines = list(Text(why_it_took_so_long(request), "bold").wrap(self.app.console, width))
        if difference := moment.differences.get(request.id):
            for line in difference_lines(difference)[1:]:
                lines.append(Text(fit(printable(line[2:]), width), moment.palette.dim))
        return lines

    def with_cursor(self, table: list[Text], moment: Moment) -> list[Text]:
        """Put the cursor's column before the rows of a table."""
        palette = moment.palette
        heading, *rows = table
        lines = [heading]
        cursor = self.cursor
        for place, row in enumerate(rows, self.first):
            line = Text.assemble(("▸" if place == cursor else " ", palette.accent), row)
            if place == cursor and self.has_focus:
                line.stylize_before(f"on {palette.shade(palette.faint, 0.6)}")
            lines.append(line)
        return lines

    def select(self, row: int) -> None:
        """Put the cursor on a row. Above the first request, it follows the newest again."""
        if self.opened and self.passes:
            self.selected_pass = self.passes[clamp(row, 0, len(self.passes) - 1)]
            self.post_message(PassPicked(self.selected_pass))
        elif self.requests and not self.opened:
            self.selected = None if row < 0 else self.requests[min(row, len(self.requests) - 1)].id
            self.post_message(RequestChosen(self.selected))

    def move(self, across: int, down: int) -> None:
        if across > 0:
            self.drill()
        elif across < 0:
            self.back()
        else:
            self.select(self.cursor + down)

    def drill(self) -> None:
        """Open the selected request at its slowest token, which is the one that most needs explaining."""
        if self.opened or not self.requests or not self.moment:
            return
        request = self.requests[self.cursor]
        self.select(self.cursor)
        self.opened = request
        self.post_message(RequestOpened(is_open=True))
        self.was_live = not self.moment.ahead
        self.first = 0
        self.passes = passes_of(request, self.moment)

        def slowness(step: Step) -> tuple[bool, int]:
            is_own_prefill = any(not span.generated and span.request == request.id for span in step.spans)
            return not is_own_prefill, step.wall_ns

        if self.passes:
            self.selected_pass = max(self.passes, key=slowness)
            self.post_message(PassPicked(self.selected_pass))

    def back(self) -> None:
        if not self.opened:
            self.select(-1)
            return
        self.opened = None
        self.post_message(RequestOpened(is_open=False))
        self.passes = []
        if self.was_live:
            self.post_message(PassPicked(None))

    def cycle(self) -> None:
        self.is_slowest_first = not self.is_slowest_first

    def pick(self, x: int, y: int) -> None:
        y -= self.explained_rows if self.opened else 0
        row = self.first + y - 1
        if y <= 0:
            return
        if row == self.cursor and not self.opened:
            self.drill()
        else:
            self.select(row)
