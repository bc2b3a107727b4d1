"""Whatever is still queued when the dashboard closes must not touch its screen, which has gone by then."""

import pytest
from rich.style import Style
from textual import events

from llmtop.tui.app import Dashboard
from llmtop.tui.panes.heatmap import CellChosen
from llmtop.tui.panes.output import TokenPicked
from llmtop.tui.panes.requests import PassPicked
from tests.synthetic import recording
from tests.tui.test_dashboard import at_its_end

MADE = recording()
STEP = MADE.steps[-1]
STAGE = MADE.header.stages[0]
ON_A_TAB = Style(meta={"view": 1})

LATE_MESSAGES = [
    PassPicked(STEP),
    TokenPicked(STEP),
    CellChosen(STAGE.identity, opened=True),
    events.Key("2", "2"),
    events.Click(None, 0, 0, 0, 0, 1, False, False, False, style=ON_A_TAB),
]


class ClosingDashboard(Dashboard):
    """Gets one more message, and one more timed redraw, just after Textual has removed its screens."""

    CSS_PATH = None

    async def _close_all(self):
        await super()._close_all()
        await self._dispatch_message(self.late_message)
        self.draw()


@pytest.mark.parametrize("message", LATE_MESSAGES, ids=lambda message: type(message).__name__)
async def test_a_message_that_comes_while_closing_is_harmless(message):
    app = ClosingDashboard(at_its_end(MADE))
    app.late_message = message
    async with app.run_test() as pilot:
        await pilot.pause()
    assert app.view.id == "overview"
