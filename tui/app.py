"""The dashboard: wires keys to a source, and the source's steps to panes."""

import asyncio
import signal
import sys
import time
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

from textual import events
from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from engine.records.recording import Recording
from tui import bars
from tui.dialogs import Help, PromptBox
from tui.keys import KEYS
from tui.moment import Baseline, Moment, Window
from tui.panes.base import Lines, Pane
from tui.panes.output import TokenPicked
from tui.sources import Live, Replay, Source
from tui.text import printable
from tui.themes import PALETTES, THEMES
from tui.views import View, make_views

REDRAW_SECONDS, LONGEST_REDRAW_SECONDS = 0.4, 1.5
SHARE_OF_A_CORE = 0.07  # where drawing costs more, it happens less often
POLL_SECONDS = 0.1
INTERRUPTED = 130
LIVE_ACTIONS = ("record", "prompt", "threads")
REPLAY_ACTIONS = ("speed",)


class Dashboard(App[None]):
    CSS_PATH = "app.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (72, "-medium"), (130, "-wide")]  # noqa: RUF012 (as Textual declares it)
    VERTICAL_BREAKPOINTS = [(0, "-short"), (22, "-middling"), (40, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [*KEYS, Binding("ctrl+c", "interrupt", priority=True)]

    def __init__(
        self, source: Source, focus: str = "all", theme: str = "dark", baseline: Recording | None = None
    ) -> None:
        super().__init__()
        for each in THEMES:
            self.register_theme(each)
        self.source, self.focus, self.theme = source, focus, theme
        self.baseline = Baseline(baseline) if baseline else None
        self.phase, self.view_number = "decode", 0
        self.window: Window | None = None
        self.views = make_views()
        self.top = Lines()
        self.bottom = Lines()
        self.top.id, self.bottom.id = "top", "bottom"
        self.drawn: object = None
        self.drawn_at = time.monotonic()
        self.work_then = time.thread_time()

    @property
    def view(self) -> View:
        return list(self.views.values())[self.view_number]

    @property
    def pane(self) -> Pane:
        return self.focused if isinstance(self.focused, Pane) else self.view.main

    def compose(self) -> ComposeResult:
        yield from (self.top, *self.views.values(), self.bottom)

    def on_mount(self) -> None:
        self.action_view(0)
        self.run_worker(self.source.listen, thread=True)
        self.set_interval(POLL_SECONDS, self.tick)
        if sys.platform != "win32" and not self.is_headless:
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, self.action_interrupt)

    def on_unmount(self) -> None:
        self.source.close()  # ends the listening worker, which Textual waits for

    def tick(self) -> None:
        """A running model is drawn a few times a second, anything else as soon as it changes."""
        source = self.source
        source.poll()
        while source.notices:
            self.notify(printable(source.notices.pop(0)), markup=False)
        if source.error and not source.history.entries:
            self.exit()
        states = (source.status, source.error, source.finished, source.recording, self.size)
        steps = (source.history.arrived, id(source.history.entries[-1:][0]) if source.history.entries else 0)
        is_due = source.paused or not (self.window and self.window.token) or self.has_rested()
        if self.drawn != (states, steps) and (is_due or source.finished or source.error):
            self.drawn, self.work_then = (states, steps), time.thread_time()
            self.draw()

    def has_rested(self) -> bool:
        earned = (time.thread_time() - self.work_then) / SHARE_OF_A_CORE
        wait = min(max(REDRAW_SECONDS, earned), LONGEST_REDRAW_SECONDS)
        return time.monotonic() - self.drawn_at >= wait - POLL_SECONDS / 2

    def draw(self) -> None:
        self.drawn_at = time.monotonic()
        source = self.source
        palette = PALETTES[self.theme]
        width = self.size.width - 2
        past = source.history.past()
        if past and (self.window is None or self.window.now is not past[-1]):
            self.window = Window(past)
        window = self.window
        moment = (
            Moment(window, source.history.ahead(), self.focus, self.phase, self.baseline, palette) if window else None
        )
        if self.screen_stack:
            self.screen_stack[0].set_class(bool(window and window.header.model.experts), "-experts")
        for pane in self.view.query(Pane):
            pane.show(moment, f"{source.status.what}…" if source.status else "Waiting for the first step…")
        keys = [(self.key_names(key).split()[0], key.description) for key in self.usable_keys() if key.show]
        self.top.set_lines(
            [
                bars.title(source, window, width, palette),
                bars.tabs([*self.views], self.view_number, self.focus, window, width, palette),
            ]
        )
        self.bottom.set_lines([bars.status(source, window, width, palette), bars.footer(keys, width, palette)])

    async def run_action(self, action: Any, *arguments: Any, **options: Any) -> bool:
        """Every key shows its effect at once."""
        handled = await super().run_action(action, *arguments, **options)
        self.draw()
        return handled

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in (REPLAY_ACTIONS if self.source.is_live else LIVE_ACTIONS)

    def usable_keys(self) -> list[Binding]:
        return [key for key in KEYS if self.check_action(key.action.partition("(")[0], ())]

    def key_names(self, key: Binding) -> str:
        return " ".join(
            "enter" if name == "enter" else self.get_key_display(Binding(name, "")) for name in key.key.split(",")
        )

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for key in self.usable_keys():
            yield SystemCommand(key.tooltip, f"key: {self.key_names(key)}", partial(self.run_action, key.action))

    def on_token_picked(self, message: TokenPicked) -> None:
        self.source.history.select(message.step)
        self.draw()

    def on_click(self, event: events.Click) -> None:
        if "view" in event.style.meta:
            self.action_view(event.style.meta["view"])
        self.draw()

    def action_view(self, number: int) -> None:
        self.view_number = number
        for view in self.views.values():
            view.display = view is self.view
        self.view.main.focus()
        self.call_after_refresh(self.draw)

    def action_focus_on(self, focus: str) -> None:
        self.focus = "all" if focus == self.focus else focus

    def action_phase(self) -> None:
        phases = list(self.window.analysis.totals if self.window else ()) or ["decode"]
        self.phase = phases[(phases.index(self.phase) + 1) % len(phases)] if self.phase in phases else "decode"

    def action_move(self, across: int, down: int) -> None:
        self.pane.move(across, down)

    def action_drill(self) -> None:
        self.view.main.drill()

    def action_climb(self) -> None:
        self.view.main.back()

    def action_cycle(self) -> None:
        self.view.main.cycle()

    def action_next_pane(self, direction: int) -> None:
        (self.screen.focus_next if direction > 0 else self.screen.focus_previous)()

    def action_pause(self) -> None:
        self.source.toggle_pause()

    def action_one_token(self) -> None:
        self.source.one_token()

    def action_select(self, tokens: int) -> None:
        self.source.history.move(tokens)

    def action_to_end(self) -> None:
        self.source.to_end()

    def action_record(self) -> None:
        if isinstance(self.source, Live):
            self.source.toggle_recording()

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
        self.push_screen(Help([(self.key_names(key), key.tooltip) for key in self.usable_keys()]))

    def action_interrupt(self) -> None:
        self.exit(return_code=INTERRUPTED)
