"""The dashboard, and what each key, click and message does in it. `display.py` does the drawing."""

from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

from textual import events
from textual.app import SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from llmtop.tui.dialogs import PromptBox
from llmtop.tui.display import GIVE_WAY_SECONDS, Display
from llmtop.tui.keys import KEYS
from llmtop.tui.panes.base import next_after
from llmtop.tui.panes.heatmap import CellChosen
from llmtop.tui.panes.log import Log
from llmtop.tui.panes.output import TokenPicked
from llmtop.tui.panes.requests import PassPicked
from llmtop.tui.panes.spike import Spike
from llmtop.tui.sources import Live, Replay
from llmtop.tui.views import View


class Dashboard(Display):
    """Has an action for each key in `llmtop.tui.keys`, and refuses those that its source does not provide for."""

    BINDINGS: ClassVar[list[BindingType]] = [
        *(key.binding for key in KEYS),
        Binding("ctrl+c", "interrupt", priority=True),
    ]

    async def run_action(self, action: Any, *arguments: Any, **options: Any) -> bool:
        """Every key shows its effect at once."""
        handled = await super().run_action(action, *arguments, **options)
        for pane in (self.pane, self.view.main):
            if pane and not self.help.display:
                pane.is_stale = True
        if self.main_screen.is_current:
            self.answer()
        return handled

    async def on_event(self, event: events.Event) -> None:
        """No pane takes keys itself, so a key need not travel to the focused one and back up through its parents."""
        if self.is_closing and isinstance(event, events.InputEvent):
            return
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
        if not needs:  # The action is one of Textual's own.
            return True
        return any(need is None or need in self.source.offers for need in needs)

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for key in self.usable_keys():
            yield SystemCommand(key.meaning, f"key: {self.key_names(key)}", partial(self.run_action, key.action))

    def on_token_picked(self, message: TokenPicked) -> None:
        self.source.history.select(message.step)
        self.answer()

    def on_cell_chosen(self, message: CellChosen) -> None:
        if self.is_closing:
            return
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
        self.show_view(self.views[number])

    def action_findings(self) -> None:
        """Open the findings, or go back to the first view if they are open."""
        names = [view.id for view in self.views]
        self.action_view(0 if self.view.id == "findings" else names.index("findings"))

    def action_focus_on(self, focus: str) -> None:
        """Narrow the panes to some stages. The same key again clears the focus."""
        self.focus = "all" if focus == self.focus else focus

    def action_phase(self) -> None:
        phases = self.window.phases if self.window else []
        shown = self.shown_phase()
        self.phase = next_after(shown, phases) if shown in phases else "decode"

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
        if direction > 0:
            self.screen.focus_next()
        else:
            self.screen.focus_previous()

    def action_next_model(self) -> None:
        self.source.history.choose_next_model()

    def action_pause(self) -> None:
        self.source.toggle_pause()
        if self.source.is_live and self.windows.has_moved():
            # The title answers at once, and the figures of the new place follow.
            self.windows.note_choice()
            self.set_timer(GIVE_WAY_SECONDS, self.draw)

    def action_one_token(self) -> None:
        self.source.one_token()

    def action_select(self, tokens: int) -> None:
        """Move through time. In the log, the same keys scroll."""
        if isinstance(log := self.view.main, Log):
            log.jump(tokens)
        else:
            self.source.history.move(tokens)

    def action_slowest(self, ranks: int) -> None:
        """Jump to a slow token, in a view that shows which of its stages grew."""
        self.slowest.jump(ranks)
        explaining = [view for view in self.views if any(isinstance(pane, Spike) for pane in view.panes)]
        if self.slowest.is_shown and explaining and self.view not in explaining:
            self.show_view(explaining[0])
        self.view.set_class(self.slowest.is_shown, "-opened")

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
