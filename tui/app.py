"""The dashboard: wires keys to a source, and the source's records to panes."""

import time
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

from rich.text import Text
from textual import events
from textual.app import ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from engine.records.recording import Recording
from tui import bars
from tui.banner import banner
from tui.dialogs import PromptBox
from tui.help import Help
from tui.keyboard import INPUT_HAS_ARRIVED
from tui.keys import KEYS, Key, all_keys
from tui.moment import Baseline, Moment, Window
from tui.painting import lay_out_now, paint_now
from tui.panes.base import Lines, Pane
from tui.panes.findings import Findings
from tui.panes.heatmap import CellChosen
from tui.panes.log import Log
from tui.panes.output import TokenPicked
from tui.panes.requests import PassPicked
from tui.panes.spike import Spike
from tui.raising import RaisingApp
from tui.slowest import SlowestTokens
from tui.sources import Live, Replay, Source
from tui.text import printable
from tui.themes import PALETTES, THEMES
from tui.views import View, make_views

REDRAW_SECONDS = 0.4
READING_SECONDS = 1.0
GIVE_WAY_SECONDS = 0.03  # enough for input to become an event, even a lone escape


class Dashboard(RaisingApp[None]):
    """Shows the views, panes and keys that its source provides for."""

    CSS_PATH = "app.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (72, "-medium"), (130, "-wide")]  # noqa: RUF012 (as Textual declares it)
    VERTICAL_BREAKPOINTS = [(0, "-short"), (22, "-middling"), (40, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        *(key.binding for key in KEYS),
        Binding("ctrl+c", "interrupt", priority=True),
    ]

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
        self.window: Window | None = None
        self.window_is_of: object = None
        self.window_choice: tuple[int | None, int | None] = (None, None)  # its selected place and chosen model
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
        self.drawn: object = None
        self.drawn_at = time.monotonic()
        self.work_then = time.thread_time()

    @property
    def pane(self) -> Pane | None:
        """The pane that the arrow keys go to."""
        return self.focused if isinstance(self.focused, Pane) else self.view.main

    @property
    def main_screen(self) -> Screen[Any]:
        """The screen of the panes, which a dialog may cover."""
        return self.screen_stack[0]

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
        while source.notices:
            notice = source.notices.pop(0)
            if not source.stands_in_a_pane(notice):
                self.notify(printable(notice), markup=False)
        if source.is_over:
            self.exit()
        if self.help.display:
            return
        state = (source.status, source.error, source.finished, source.recording, self.size, self.moment_key())
        has_stopped = source.paused or source.finished or source.error is not None
        awaits_first_token = not source.history.readings and not (self.window and self.window.token)
        if state != self.drawn and (has_stopped or awaits_first_token or self.has_news() or self.has_rested()):
            self.drawn = state
            self.work_then = time.thread_time()
            self.draw()

    def has_news(self) -> bool:
        """A server's first reading, and a change of its state, do not wait for the next redraw."""
        history = self.source.history
        if not history.readings or not self.source.is_live or history.selected is not None:
            return False
        if self.window is None or not self.window.stream.readings:
            return True
        server = history.readings[-1].server
        return server is not None and server.state != self.window.state

    def moment_key(self) -> tuple[object, ...]:
        """Give a value that changes whenever there is something new to show."""
        history = self.source.history
        return history.added, history.arrived, history.selected, history.chosen_model, self.source.log_bytes

    def adapt(self) -> None:
        """Offer the views and panes that the source provides for."""
        offers = self.source.offers
        if offers == self.offers:
            return
        self.offers = offers
        for view in self.all_views:
            view.adapt(offers)
        self.views = [view for view in self.all_views if view.is_on_offer(offers)]
        self.action_view(self.views.index(self.view) if self.view in self.views else 0)
        self.call_after_refresh(self.draw)

    def update_window(self) -> None:
        """Work out new figures, unless those on screen still hold."""
        history = self.source.history
        header = history.shown_header
        if header is None or not (history.entries or history.readings):
            return
        if history.selected is None:
            key: object = self.moment_key()
        else:  # what arrives later changes nothing at a selected place
            key = (history.now_ns, history.selected, history.chosen_model)
        self.window_choice = (history.selected, history.chosen_model)
        if key != self.window_is_of:
            self.window_is_of = key
            self.window = Window(history, header, self.window)

    def has_rested(self) -> bool:
        earned = (time.thread_time() - self.work_then) / self.source.share_of_a_core
        wait = min(max(REDRAW_SECONDS, earned), self.source.longest_redraw_seconds)
        if not self.source.history.has_steps:  # Readings come once a second, and only a new layout takes long.
            wait = min(max(wait, READING_SECONDS), 2 * READING_SECONDS)
        return time.monotonic() - self.drawn_at >= wait - self.source.poll_seconds / 2

    def draw(self) -> None:
        """Show the newest records, in one frame."""
        self.drawn_at = time.monotonic()
        self.adapt()
        self.update_window()
        for pane in self.view.panes:
            pane.is_stale = True
        self.share_moment()
        self.finish_drawing()

    def answer(self) -> None:
        """Show what a key or a click did: the bars and the pane that it acted on at once, and then the others."""
        INPUT_HAS_ARRIVED.clear()
        if self.help.display:
            lay_out_now(self.main_screen)
            self.help.redraw()
            paint_now(self.main_screen, [self.help])
            return
        self.adapt()
        if not self.can_keep_window():
            self.update_window()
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

    def can_keep_window(self) -> bool:
        """A key does not wait for an analysis of the steps that came since the last redraw, unless it moves in time."""
        history = self.source.history
        choice = (history.selected, history.chosen_model)
        return self.source.is_live and self.window is not None and choice == self.window_choice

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
        source = self.source
        palette = PALETTES[self.theme]
        width = self.size.width - 2
        window = self.window
        moment = None
        if window:
            moment = Moment(
                window=window,
                ahead=source.history.ahead(),
                focus=self.focus,
                phase=self.shown_phase(),
                baseline=self.baseline,
                palette=palette,
                can_step="step devices" in source.offers,
                is_stepping=source.is_stepping,
            )
        self.hand_to_panes(moment)
        status = self.status_line(width)
        keys = [(self.key_names(key).split()[0], key.footer) for key in self.usable_keys() if key.footer]
        titles = [view.title for view in self.views]
        tabs = bars.tabs(titles, self.views.index(self.view), self.focus, window, width, palette)
        self.top.set_lines([bars.title(source, window, width, palette), tabs])
        footer = bars.footer(keys, width, palette)
        has_status_line = bool(status) or "server" not in source.offers
        self.bottom.set_class(not has_status_line, "-keys-only")
        self.bottom.set_lines([status, footer] if has_status_line else [footer])
        if window and self.banner.display:
            most_lines = 3 if self.size.height >= 22 else 2
            lines = banner(window, width, most_lines, palette, self.console)
            self.banner.set_class(len(lines) > 2, "-long")
            self.banner.set_lines(lines)

    def hand_to_panes(self, moment: Moment | None) -> None:
        """Only the main pane says what llmtop waits for, and only if the status line has no progress to show."""
        status = self.source.status
        waiting = "Waiting for the first step…"
        if status:
            waiting = "" if status.total else f"{status.what}…"
        for pane in self.view.panes:
            pane.take(moment, waiting if pane is self.view.main else "")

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

    async def run_action(self, action: Any, *arguments: Any, **options: Any) -> bool:
        """Every key shows its effect at once."""
        handled = await super().run_action(action, *arguments, **options)
        for pane in (self.pane, self.view.main):
            if pane:
                pane.is_stale = True
        if self.main_screen.is_current:
            self.answer()
        return handled

    async def on_event(self, event: events.Event) -> None:
        """No pane takes keys itself, so a key need not travel to the focused one and back up through its parents."""
        if isinstance(event, events.Key) and not event.is_forwarded:
            is_for_the_panes = self.app_focus and self.main_screen.is_active
            if is_for_the_panes and self.help.display and event.key not in ("ctrl+c", "ctrl+z"):
                self.help.press(event.key)
                self.answer()
                return
            if is_for_the_panes and await self._check_bindings(event.key):
                return
        await super().on_event(event)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Refuse the keys that are not on offer."""
        if action == "view":
            return parameters[0] in range(len(self.views))
        needs = {key.needs for key in KEYS if key.action.partition("(")[0] == action}
        return not needs or None in needs or not needs.isdisjoint(self.source.offers)

    def usable_keys(self) -> list[Key]:
        offers = self.source.offers
        keys = all_keys([view.title for view in self.views])
        if "polled" in offers:
            keys = [key._replace(meaning=key.meaning.replace("token", "reading")) for key in keys]
        return [key for key in keys if key.needs is None or key.needs in offers]

    def key_names(self, key: Key) -> str:
        return " ".join(
            "enter" if name == "enter" else self.get_key_display(Binding(name, "")) for name in key.keys.split(",")
        )

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for key in self.usable_keys():
            yield SystemCommand(key.meaning, f"key: {self.key_names(key)}", partial(self.run_action, key.action))

    def on_token_picked(self, message: TokenPicked) -> None:
        self.source.history.select(message.step)
        self.answer()

    def on_cell_chosen(self, message: CellChosen) -> None:
        self.main_screen.query_one("#layers", View).show_cell(message)
        self.answer()

    def on_pass_picked(self, message: PassPicked) -> None:
        history = self.source.history
        if message.step is None:
            history.selected = None
        else:
            history.select(message.step)
            if history.chosen_model != message.step.model:
                history.chosen_model = None
        self.answer()

    def on_click(self, event: events.Click) -> None:
        if "view" in event.style.meta:
            self.action_view(event.style.meta["view"])
        self.answer()

    def action_view(self, number: int) -> None:
        self.view = self.views[number]
        for view in self.all_views:
            view.display = view is self.view
        self.banner.display = "server" in self.source.offers and self.view.id != "findings"
        main = self.view.main
        self.main_screen.set_focus(main, scroll_visible=False)
        for pane in self.view.panes:
            pane.has_focus = pane is main  # in time for the first frame

    def action_findings(self) -> None:
        names = [view.id for view in self.views]
        self.action_view(0 if self.view.id == "findings" else names.index("findings"))

    def action_focus_on(self, focus: str) -> None:
        self.focus = "all" if focus == self.focus else focus

    def action_phase(self) -> None:
        phases = self.window.phases if self.window else []
        shown = self.shown_phase()
        self.phase = phases[(phases.index(shown) + 1) % len(phases)] if shown in phases else "decode"

    def action_move(self, across: int, down: int) -> None:
        if self.pane:
            self.pane.move(across, down)

    def action_drill(self) -> None:
        if self.view.main:
            self.view.main.drill()

    def action_climb(self) -> None:
        if self.view.main:
            self.view.main.back()

    def action_cycle(self) -> None:
        if self.view.main:
            self.view.main.cycle()

    def action_next_pane(self, direction: int) -> None:
        (self.screen.focus_next if direction > 0 else self.screen.focus_previous)()

    def action_next_model(self) -> None:
        self.source.history.choose_next_model()

    def action_pause(self) -> None:
        self.source.toggle_pause()
        history = self.source.history
        if self.source.is_live and self.window_choice != (history.selected, history.chosen_model):
            # The title answers at once, and the figures of the new place follow.
            self.window_choice = (history.selected, history.chosen_model)
            self.set_timer(GIVE_WAY_SECONDS, self.draw)

    def action_one_token(self) -> None:
        self.source.one_token()

    def action_select(self, tokens: int) -> None:
        if isinstance(log := self.view.main, Log):
            log.jump(tokens)
        else:
            self.source.history.move(tokens)

    def action_slowest(self, ranks: int) -> None:
        """Jump to a slow token, in a view that shows which of its stages grew."""
        self.slowest.jump(ranks)
        explaining = [view for view in self.views if any(isinstance(pane, Spike) for pane in view.panes)]
        if self.slowest.is_shown and explaining and self.view not in explaining:
            self.action_view(self.views.index(explaining[0]))

    def action_to_end(self) -> None:
        if isinstance(log := self.view.main, Log):
            log.lines_back = 0
        self.source.to_end()

    def action_record(self) -> None:
        if isinstance(self.source, Live):
            self.source.toggle_recording()

    def action_step_devices(self) -> None:
        if isinstance(self.source, Live):
            self.source.toggle_stepping()

    def action_threads(self, by: int) -> None:
        if isinstance(self.source, Live):
            self.source.change_threads(by)

    def action_prompt(self) -> None:
        if isinstance(source := self.source, Live):
            self.push_screen(PromptBox(), lambda prompt: source.new_prompt(prompt) if prompt else None)

    def action_speed(self, factor: float) -> None:
        if isinstance(self.source, Replay):
            self.source.change_speed(factor)

    def action_toggle_light(self) -> None:
        self.theme = "light" if self.theme == "dark" else "dark"

    def action_help(self) -> None:
        panes = self.view.shown_panes
        first = panes.index(self.pane) if self.pane in panes else 0
        keys = [(self.key_names(key), key.meaning) for key in self.usable_keys()]
        self.help.open(panes[first:] + panes[:first], keys)
