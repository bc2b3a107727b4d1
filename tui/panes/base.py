"""What every pane shares: it draws a moment as lines, and only the lines that changed are sent to the terminal."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from llmtop.engine.records.header import Feature
from llmtop.tui.keys import Ability
from llmtop.tui.moment import Moment
from llmtop.tui.text import printable


@lru_cache(maxsize=4096)
def layered(*styles: str | Style) -> Style:
    """Lay styles on top of each other, the last one uppermost."""
    return Style.chain(*(Style.parse(style) if isinstance(style, str) else style for style in styles))


def segments(line: Text, base: Style) -> Iterator[Segment]:
    """Do what `Text.render` does. That mixes its styles anew for each line, and would take half of the app's time."""
    span_edges = (edge for span in line.spans for edge in (span.start, span.end) if edge < len(line))
    cuts = sorted({0, len(line), *span_edges})
    # Between two cuts the style does not change. Each such piece collects the styles that lie on it.
    layers: list[list[str | Style]] = [[base, line.style] for _ in cuts[1:]]
    for start, end, style in line.spans:
        for layer in layers[bisect_left(cuts, start) : bisect_left(cuts, end)]:
            layer.append(style)
    plain = line.plain
    for (start, end), layer in zip(pairwise(cuts), layers, strict=True):
        yield Segment(plain[start:end], layered(*layer))


class Lines(Widget):
    """A widget that shows lines of text, and repaints only those that change."""

    ALLOW_SELECT = False

    def __init__(self, classes: str = "") -> None:
        super().__init__(classes=classes)
        self.lines: list[Text] = []
        self.base = Style()
        self.line_width: int | None = None  # None until `render_line` has measured the widget for this painting

    def set_lines(self, lines: list[Text]) -> None:
        before = self.lines
        self.lines = lines
        changed = [y for y in range(max(len(before), len(lines))) if before[y : y + 1] != lines[y : y + 1]]
        if changed:
            width = self.size.width
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def render_lines(self, crop: Region) -> list[Strip]:
        self.line_width = None
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        if self.line_width is None:  # Each of these takes as long to work out as a line does to draw.
            self.base = self.rich_style
            self.line_width = self.size.width
        line = self.lines[y] if y < len(self.lines) else Text()
        return Strip(segments(line, self.base)).adjust_cell_length(self.line_width, self.base)


class Pane(Lines, can_focus=True):
    """A box that draws one aspect of a moment. It is on screen only if the source provides all that it `NEEDS`.

    A new pane sets `TITLE`, `NEEDS` and `TERMS`, defines `draw`, and gets a place in `llmtop.tui.views.make_views`.
    """

    TITLE: ClassVar[str]
    NEEDS: ClassVar[tuple[Feature | Ability, ...]]
    UNLESS: ClassVar[Feature | Ability | None] = None  # With this on offer, another pane takes its place.
    TERMS: ClassVar[tuple[str, ...]] = ()  # These are keys of `llmtop.tui.glossary.MEANINGS`, the least obvious first.
    IS_QUICK: ClassVar[bool] = False  # It is cheap to draw, and can show a `Glance` between two full redraws.

    def __init__(self, classes: str = "") -> None:
        super().__init__(classes)
        self.moment: Moment | None = None
        self.waiting = ""  # what to say while there is no moment
        self.is_stale = True  # its lines are older than its moment, or than what the user did
        self.drawn_size = Size()
        self.heading = self.TITLE
        self.footnote = ""
        self.captions = "", ""  # the heading and the footnote that are on the border now
        self.offset_rows = 0  # the lines that are scrolled out at the top

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        """Give the lines that show a moment, and set `heading` and `footnote`. Lines past the height scroll."""
        raise NotImplementedError

    def content(self, moment: Moment | None, waiting: str, width: int, height: int) -> list[Text]:
        """Give the pane's lines, whether there is a moment or not."""
        return self.draw(moment, width, height) if moment else self.say(waiting)

    def take(self, moment: Moment | None, waiting: str) -> None:
        """Note the moment that the next `redraw` shows, or what to say while there is none."""
        if moment and "steps" in self.NEEDS and not moment.window.past:
            moment = None
        if moment != self.moment or waiting != self.waiting or self.size != self.drawn_size:
            self.is_stale = True
        self.moment = moment
        self.waiting = waiting

    def redraw(self) -> None:
        """Draw the pane's moment, if the pane is on screen."""
        self.is_stale = False
        self.drawn_size = self.size
        width, height = self.drawn_size
        if not width or not height:
            return
        lines = self.content(self.moment, self.waiting, width, height)
        self.offset_rows = clamp(self.offset_rows, 0, len(lines) - height)
        more = " ↓" if len(lines) > self.offset_rows + height else ""
        self.set_lines(lines[self.offset_rows :][:height])
        captions = (self.heading, (self.footnote + more).strip())
        if captions != self.captions:
            self.captions = captions
            self.border_title, self.border_subtitle = (Text(printable(caption)) for caption in captions)

    def say(self, message: str) -> list[Text]:
        """Lay out a message that stands in place of figures."""
        lines = Text(printable(message), "dim").wrap(self.app.console, self.size.width, justify="center")
        return [Text()] * ((self.size.height - len(lines)) // 2) + list(lines)

    def move(self, across: int, down: int) -> None:
        """React to an arrow key or the wheel. A pane without a cursor scrolls."""
        self.offset_rows += down

    def drill(self) -> None:
        """Open what is selected, when the user presses enter."""

    def back(self) -> None:
        """Close what `drill` opened, when the user presses escape."""

    def cycle(self) -> None:
        """Go on to the next order, or to the next meaning of the colours."""

    def pick(self, x: int, y: int) -> None:
        """Select what the user clicked on."""

    def on_resize(self) -> None:
        if not self.is_stale and self.size != self.drawn_size:  # The dashboard is about to draw a stale pane.
            self.redraw()

    def on_focus(self, event: events.Focus) -> None:
        event.prevent_default()  # which would paint the pane again, even if it was drawn with the focus
        if not self.has_focus:
            self.has_focus = True
            self.redraw()

    def on_blur(self, event: events.Blur) -> None:
        event.prevent_default()
        if self.has_focus and self.size:  # A hidden pane keeps its look, which saves a restyling when its view returns.
            self.has_focus = False
            self.redraw()

    def on_click(self, event: events.Click) -> None:
        if self.moment and (place := event.get_content_offset(self)) is not None:
            self.pick(place.x, place.y + self.offset_rows)
            self.redraw()

    def on_mouse_scroll_down(self) -> None:
        self.move(0, 1)
        self.redraw()

    def on_mouse_scroll_up(self) -> None:
        self.move(0, -1)
        self.redraw()


def clamp(value: int, low: int, high: int) -> int:
    """Keep a value between two bounds. If they cross, the lower one holds."""
    return max(low, min(value, high))


def next_after(current: str, choices: Sequence[str]) -> str:
    """Give the choice that follows the current one. The first follows the last."""
    return choices[(choices.index(current) + 1) % len(choices)]


def scrolled_to(first: int, cursor: int, count: int, room: int) -> int:
    """Move the first of `room` visible items, out of `count`, just enough to show the cursor."""
    first = clamp(first, cursor - room + 1, cursor)
    return clamp(first, 0, count - room)
