"""A lane for each of a server's slots, with its requests over time."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from rich.text import Text

from llmtop.engine.records.requests import Request
from llmtop.tui.glyphs import fit, spread
from llmtop.tui.moment import Moment
from llmtop.tui.panes.base import Pane

LABEL_WIDTH = 8
SPANS_SECONDS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600)
COLUMNS_A_REQUEST = 16  # The time scale gives a lane's latest requests about this much room each.
MOST_ROWS_A_LANE = 3


class Lane(NamedTuple):
    """Requests that followed each other."""

    label: str
    requests: list[Request]


class Cell(NamedTuple):
    """What one column of a lane shows."""

    request: int
    phase: str


def lanes_of(requests: Sequence[Request]) -> list[Lane]:
    """Give each slot a lane. A request whose slot is not known goes into the first unnamed lane that is free."""
    by_slot: dict[int, Lane] = {}
    unnamed: list[Lane] = []
    for request in sorted(requests, key=lambda request: request.began_ns):
        if request.slot is not None:
            if request.slot not in by_slot:
                by_slot[request.slot] = Lane(f"slot {request.slot}", [])
            by_slot[request.slot].requests.append(request)
            continue
        for lane in unnamed:
            ended_ns = lane.requests[-1].ended_ns
            if ended_ns is not None and ended_ns <= request.began_ns:
                lane.requests.append(request)
                break
        else:
            unnamed.append(Lane("", [request]))
    return [by_slot[slot] for slot in sorted(by_slot)] + unnamed


def cells_of(lane: Lane, start_ns: int, now_ns: int, columns: int) -> list[Cell | None]:
    """Lay a lane's requests out in columns. A prefill takes at least one, so that each request's start shows."""

    def column(at_ns: int) -> int:
        return min(columns - 1, (at_ns - start_ns) * columns // (now_ns - start_ns))

    cells: list[Cell | None] = [None] * columns
    for request, following in zip(lane.requests, [*lane.requests[1:], None], strict=True):
        end_ns = request.ended_ns
        if end_ns is None:
            end_ns = following.began_ns if following else now_ns
        if end_ns < start_ns:
            continue
        first = column(request.began_ns)
        if request.first_token_ns is not None:
            first_of_decode = max(first + 1, column(request.first_token_ns))
        else:
            first_of_decode = columns
        is_untimed = request.first_token_ns is None and request.generated_tokens > 0 and request.ended_ns is not None
        for x in range(max(0, first), column(end_ns) + 1):
            phase = "prefill" if x < first_of_decode else "decode"
            cells[x] = Cell(request.id, "unknown" if is_untimed else phase)
    return cells


def span_seconds(lanes: list[Lane], now_ns: int, columns: int) -> int:
    """Choose the shortest time scale that holds the last few requests of the lane that began one last."""
    wanted = max(1, columns // COLUMNS_A_REQUEST)
    latest_lane = max(lanes, key=lambda lane: lane.requests[-1].began_ns)
    needed_ns = now_ns - latest_lane.requests[-wanted:][0].began_ns
    return next((span for span in SPANS_SECONDS if span * 10**9 >= needed_ns), SPANS_SECONDS[-1])


class Lanes(Pane):
    """Shows which slot served which request, and when."""

    TITLE = "Slots"
    NEEDS = ("requests",)
    TERMS = ("slot", "prefill", "decode")
    IS_QUICK = True
    marked: int | None = None  # the request that is selected in the table

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        lanes = lanes_of(moment.window.stream.requests)
        columns = width - LABEL_WIDTH
        if not lanes or columns < 1:
            return self.say("No request yet.")
        now_ns = moment.window.now_ns
        seconds = span_seconds(lanes, now_ns, columns)
        rows = min(max(1, (height - 1) // len(lanes)), MOST_ROWS_A_LANE)
        lines = []
        for lane in lanes:
            cells = cells_of(lane, now_ns - seconds * 10**9, now_ns, columns)
            lines += [self.row(moment, lane, cells, row, rows) for row in range(rows)]
        palette = moment.palette
        legend = Text.assemble(
            (f"{'':<{LABEL_WIDTH}}{seconds} s ago   ", palette.dim),
            ("■ prefill ", palette.phase("prefill")),
            ("■ decode", palette.phase("decode")),
        )
        lines += [Text()] * (height - 1 - len(lines))
        return [*lines, spread(legend, Text("selected pass" if moment.ahead else "now", palette.dim), width)]

    def row(self, moment: Moment, lane: Lane, cells: list[Cell | None], row: int, rows: int) -> Text:
        """The top row of a lane is not filled, which keeps lanes apart. Its bottom row names the requests."""
        palette = moment.palette
        is_bottom = row == rows - 1
        line = Text.assemble((fit(lane.label if is_bottom else "", LABEL_WIDTH), palette.dim))
        for cell, alike in groupby(cells):
            count = len(list(alike))
            if cell is None:
                line.append(("·" if is_bottom else " ") * count, palette.faint)
                continue
            is_lit = self.marked in (None, cell.request)
            colour = palette.shade(palette.phase(cell.phase), 0.9 if is_lit else 0.55)
            name = f" #{cell.request}"
            if row == 0:
                line.append(("▆" if rows == 1 else "▄") * count, colour)
            elif is_bottom and cell.phase != "prefill" and len(name) <= count:
                line.append(name.ljust(count), f"{palette.background} on {colour}")
            else:
                line.append("█" * count, colour)
        return line
