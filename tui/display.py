"""The drawing half of the dashboard: when to redraw, what to lay out, and how to keep keys quick meanwhile."""

import time
from typing import Any

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.screen import Screen

from llmtop.engine.common.settings import UNKNOWN_ROLE
from llmtop.engine.records.recording import Recording
from llmtop.tui import bars
from llmtop.tui.banner import banner
from llmtop.tui.help import Help
from llmtop.tui.keyboard import INPUT_HAS_ARRIVED
from llmtop.tui.keys import Key, all_keys
from llmtop.tui.moment import Baseline, Moment, Window
from llmtop.tui.painting import lay_out_now, paint_now
from llmtop.tui.panes.base import Lines, Pane
from llmtop.tui.panes.findings import Findings
from llmtop.tui.panes.log import Log
from llmtop.tui.raising import RaisingApp
from llmtop.tui.slowest import SlowestTokens
from llmtop.tui.sources import Source
from llmtop.tui.text import printable
from llmtop.tui.themes import PALETTES, THEMES
from llmtop.tui.views import View, make_views
from llmtop.tui.window_cache import WindowCache

REDRAW_SECONDS = 0.4
READING_SECONDS = 1.0
GLANCE_SECONDS = 1.0  # The quick panes never stand still for longer, however expensive a full redraw is.
GIVE_WAY_SECONDS = 0.03  # enough for input to become an event, even a lone escape
BAR_PADDING = 2  # a cell on each side of the bars, as app.tcss has it
MIDDLING_HEIGHT = 22
BANNER_LINES = 2
LONG_BANNER_LINES = 3  # in a terminal of middling height or more


class MainScreen(Screen[None]):
    """The screen of the panes. They cover it, so Textual is told not to render its own lines."""

    BLANK = True


class Display(RaisingApp[None]):
    """Polls a source on a timer, and shows its records in the views and panes that it provides for."""

    CSS_PATH = "app.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (72, "-medium"), (130, "-wide")]  # noqa: RUF012 (as Textual declares it)
    VERTICAL_BREAKPOINTS = [(0, "-short"), (MIDDLING_HEIGHT, "-middling"), (40, "-tall")]  # noqa: RUF012

    def __init__(
        self, source: Source, focus: str = "all", theme: str = "dark", baseline: Recording | None = None
    ) -> None:
        super().__init__()
        for each in THEMES:
            self.register_theme(each)
        self.source = source
        self.focus = focus
        self.theme = theme
        self.baseline = Baseline(baseline) if baseline else None
        self.phase = "decode"
        self.windows = WindowCache(source)
        self.all_views = make_views(source.log)
        self.views = self.all_views[:1]  # those on offer
        self.view = self.views[0]
        self.offers: frozenset[str] | None = None  # that the views were last adapted to
        self.top = Lines()
        self.top.id = "top"
        self.banner = Lines()
        self.banner.id = "banner"
        self.bottom = Lines()
        self.bottom.id = "bottom"
        self.help = Help()
        self.slowest = SlowestTokens(source.history)
        self.drawn_state: object = None
        self.drawn_at = time.monotonic()
        self.glanced_state: object = None
        self.glanced_at = self.drawn_at  # when the quick panes were last drawn, alone or with the others
        self.footer_key: object = None  # what the footer was made from
        self.footer = Text()
        self.cpu_seconds_then = time.process_time()  # when the last timed redraw began
        self.is_analysing = False

    @property
    def window(self) -> Window | None:
        """The figures that are on screen."""
        return self.windows.window

    @property
    def pane(self) -> Pane | None:
        """The pane that the arrow keys go to."""
        return self.focused if isinstance(self.focused, Pane) else self.view.main

    @property
    def main_screen(self) -> Screen[Any]:
        """The screen of the panes, which a dialog may cover."""
        return self.screen_stack[0]

    @property
    def is_closing(self) -> bool:
        """Whether the screens are being removed. Queued messages and timers still arrive then, and must not draw."""
        return not self.is_running

    def get_default_screen(self) -> Screen[None]:
        return MainScreen(id="_default")

    def compose(self) -> ComposeResult:
        yield from (self.top, self.banner, *self.all_views, self.bottom, self.help)

    def on_mount(self) -> None:
        self.adapt()
        self.source.start_listening()
        self.set_interval(self.source.poll_seconds, self.tick)

    def on_unmount(self) -> None:
        self.source.leave()

    def tick(self) -> None:
        """A running model is drawn a few times a second, anything else as soon as it changes."""
        source = self.source
        source.poll()
        self.show_notices()
        if source.is_over:
            self.exit()
        if self.help.display:
            return
        state = (source.status, source.error, source.finished, source.recording, self.size, self.windows.moment_key())
        if state == self.drawn_state or self.is_analysing:
            return
        if self.is_time_to_draw():
            self.drawn_state = state
            self.cpu_seconds_then = time.process_time()
            if self.is_under_way() and self.windows.can_glance():
                self.is_analysing = True
                self.run_worker(self.draw_after_analysis())
            else:
                self.draw()
        elif state != self.glanced_state and self.is_time_to_glance():
            self.glanced_state = state
            self.draw_quick_panes()

    def show_notices(self) -> None:
        source = self.source
        while source.notices:
            notice = source.notices.pop(0)
            if not source.stands_in_a_pane(notice):
                self.notify(printable(notice), markup=False)

    def is_under_way(self) -> bool:
        source = self.source
        return source.is_live and not (source.paused or source.finished or source.error is not None)

    def is_time_to_draw(self) -> bool:
        """Tell whether a change is shown now, or left for a later tick so as not to slow the model."""
        source = self.source
        has_stopped = source.paused or source.finished or source.error is not None
        awaits_first_token = not source.history.readings and not (self.window and self.window.token)
        return has_stopped or awaits_first_token or self.has_news() or self.has_rested()

    def is_time_to_glance(self) -> bool:
        """Tell whether the quick panes are drawn now, while a full redraw has to wait."""
        return self.have_passed(GLANCE_SECONDS, since=self.glanced_at) and self.windows.can_glance()

    def have_passed(self, seconds: float, since: float) -> bool:
        """Half a tick is taken off, so that the nearest tick draws."""
        return time.monotonic() - since >= seconds - self.source.poll_seconds / 2

    def has_news(self) -> bool:
        """A server's first reading, and a change of its state, do not wait for the next redraw."""
        history = self.source.history
        if not history.readings or not self.source.is_live or history.selected is not None:
            return False
        if self.window is None or not self.window.stream.readings:
            return True
        server = history.readings[-1].server
        return server is not None and server.state != self.window.state

    def adapt(self) -> None:
        """Offer the views and panes that the source provides for."""
        offers = self.source.offers
        if offers == self.offers:
            return
        self.offers = offers
        for view in self.all_views:
            view.adapt(offers)
        self.views = [view for view in self.all_views if view.is_on_offer(offers)]
        self.show_view(self.view if self.view in self.views else self.views[0])
        self.call_after_refresh(self.draw)

    def has_rested(self) -> bool:
        """Tell whether the last redraw is so long ago that the app has kept to its share of a core."""
        cpu_seconds = time.process_time() - self.cpu_seconds_then
        owed = cpu_seconds / self.source.share_of_a_core
        wait = min(max(REDRAW_SECONDS, owed), self.source.longest_redraw_seconds)
        if not self.source.history.has_steps:  # Readings come once a second, and only a new layout takes long.
            wait = min(max(wait, READING_SECONDS), 2 * READING_SECONDS)
        return self.have_passed(wait, since=self.drawn_at)

    def draw(self) -> None:
        """Show the newest records, in one frame."""
        if self.is_closing:
            return
        self.windows.update()
        self.draw_window()

    async def draw_after_analysis(self) -> None:
        is_new = await self.windows.update_aside()
        self.is_analysing = False
        if is_new and not self.is_closing and not self.help.display:
            self.draw_window()

    def draw_window(self) -> None:
        self.drawn_at = time.monotonic()
        self.glanced_at = self.drawn_at
        self.adapt()
        for pane in self.view.panes:
            pane.is_stale = True
        self.share_moment()
        self.finish_drawing()

    def draw_quick_panes(self) -> None:
        """Show the newest records in the panes that need no new analysis. The others stay as they are."""
        if self.is_closing:
            return
        self.glanced_at = time.monotonic()
        self.windows.take_a_glance()
        self.hand_to_panes()
        self.draw_top(self.size.width - BAR_PADDING)
        self.finish_drawing()

    def answer(self) -> None:
        """Show what a key or a click did: the bars and the pane that it acted on at once, and then the others."""
        if self.is_closing:
            return
        INPUT_HAS_ARRIVED.clear()
        if self.help.display:
            lay_out_now(self.main_screen)
            self.help.redraw()
            paint_now(self.main_screen, [self.help])
            return
        self.adapt()
        if not self.windows.can_answer_a_key():
            self.windows.update()
        self.share_moment()
        lay_out_now(self.main_screen)
        for pane in self.view.panes:
            if pane.size != pane.drawn_size:
                pane.is_stale = True
            if pane.is_stale and pane in (self.pane, self.view.main):
                pane.redraw()
        self.paint()
        if any(pane.is_stale for pane in self.view.panes):
            self.finish_drawing()

    def finish_drawing(self) -> None:
        """Draw the stale panes and paint them. A key that comes meanwhile is answered first."""
        for pane in self.view.panes:
            if not pane.is_stale:
                continue
            if INPUT_HAS_ARRIVED.is_set():
                INPUT_HAS_ARRIVED.clear()
                self.set_timer(GIVE_WAY_SECONDS, self.finish_drawing)
                return
            pane.redraw()
            if pane.drawn_size:
                pane.render_lines(pane.outer_size.region)  # Textual keeps them, so the last step is short too.
        self.paint()

    def paint(self) -> None:
        paint_now(self.main_screen, [self.top, self.banner, *self.view.panes, self.bottom])

    def share_moment(self) -> None:
        """Hand the present moment to the view's panes, and draw the bars."""
        width = self.size.width - BAR_PADDING
        self.hand_to_panes()
        self.draw_top(width)
        self.draw_bottom(width)
        if self.window and self.banner.display:
            self.draw_banner(self.window, width)

    def moment_of(self, window: Window | None) -> Moment | None:
        """Join the figures to the user's choices. There is no moment before the first records."""
        if window is None:
            return None
        source = self.source
        return Moment(
            window=window,
            ahead=source.history.ahead(),
            focus=self.focus,
            phase=self.shown_phase(),
            baseline=self.baseline,
            palette=PALETTES[self.theme],
            can_step="step devices" in source.offers,
            is_stepping=source.is_stepping,
            differences=source.differences,
        )

    def draw_top(self, width: int) -> None:
        """Draw the title and the tabs."""
        palette = PALETTES[self.theme]
        titles = [view.title for view in self.views]
        window = self.windows.newest
        tabs = bars.tabs(titles, self.views.index(self.view), self.focus, window, width, palette)
        self.top.set_lines([bars.title(self.source, window, width, palette), tabs])

    def draw_bottom(self, width: int) -> None:
        """Draw the status line and the keys. A server's screen gives an empty status line to its panes."""
        status = self.status_line(width)
        footer = self.footer_line(width)
        has_status_line = bool(status) or "server" not in self.source.offers
        self.bottom.set_class(not has_status_line, "-keys-only")
        self.bottom.set_lines([status, footer] if has_status_line else [footer])

    def footer_line(self, width: int) -> Text:
        """Give the line of keys, which seldom changes."""
        footer_key = (self.offers, width, self.theme)
        if footer_key != self.footer_key:
            self.footer_key = footer_key
            keys = [(self.key_names(key).split()[0], key.footer) for key in self.usable_keys() if key.footer]
            self.footer = bars.footer(keys, width, PALETTES[self.theme])
        return self.footer

    def draw_banner(self, window: Window, width: int) -> None:
        most_lines = LONG_BANNER_LINES if self.size.height >= MIDDLING_HEIGHT else BANNER_LINES
        lines = banner(window, width, most_lines, PALETTES[self.theme], self.console)
        self.banner.set_class(len(lines) > BANNER_LINES, "-long")
        self.banner.set_lines(lines)

    def hand_to_panes(self) -> None:
        """Only the main pane says what llmtop waits for, and only if the status line has no progress to show."""
        status = self.source.status
        waiting = "Waiting for the first step…"
        if {loaded.role for loaded in self.source.history.models.values()} == {UNKNOWN_ROLE}:
            waiting = "Its weights have no names, so there are no stages. The report times its graphs."
        elif status:
            waiting = "" if status.total else f"{status.what}…"
        analysed = self.moment_of(self.window)
        newest = self.moment_of(self.windows.newest)
        for pane in self.view.panes:
            pane.take(newest if pane.IS_QUICK else analysed, waiting if pane is self.view.main else "")

    def status_line(self, width: int) -> Text:
        """Give the line above the keys. It never repeats what a pane says."""
        source = self.source
        palette = PALETTES[self.theme]
        main = self.view.main
        main_is_waiting = main is not None and main.moment is None and not isinstance(main, Log)
        if source.status and not source.status.total and main_is_waiting:
            return Text()
        if not source.error and not source.status:
            if self.slowest.is_shown:
                return Text(self.slowest.caption, palette.accent)
            if source.holds_an_answer:
                return Text("The answer has ended. space runs it again, and p takes a new prompt.", palette.accent)
            if any(isinstance(pane, Findings) for pane in self.view.shown_panes):
                return Text()
        return bars.status(source, self.window, width, palette)

    def shown_phase(self) -> str:
        """Give the chosen phase, or for a server that has not run it lately, the one that it ran last."""
        window = self.window
        if window and window.is_served and window.past and self.phase not in window.phases:
            return window.now.step.phase
        return self.phase

    def show_view(self, shown: View) -> None:
        """Hide the other views, and give the keys to this one's main pane."""
        self.view = shown
        for view in self.all_views:
            view.display = view is self.view
        self.banner.display = "server" in self.source.offers and self.view.id != "findings"
        main = self.view.main
        self.main_screen.set_focus(main, scroll_visible=False)
        for pane in self.view.panes:
            pane.has_focus = pane is main  # in time for the first frame

    def usable_keys(self) -> list[Key]:
        """List the keys on offer. Where there are no tokens to move through, they speak of readings."""
        offers = self.source.offers
        keys = all_keys([view.title for view in self.views])
        if "polled" in offers:
            keys = [key._replace(meaning=key.meaning.replace("token", "reading")) for key in keys]
        return [key for key in keys if key.needs is None or key.needs in offers]

    def key_names(self, key: Key) -> str:
        """Give a key's names as they are shown to the user, with spaces between them."""
        return " ".join(
            "enter" if name == "enter" else self.get_key_display(Binding(name, "")) for name in key.keys.split(",")
        )
