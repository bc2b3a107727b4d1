"""What makes a key's answer quick, tested by the order of events and not by the clock."""

import asyncio
import sys

import pytest
from rich.text import Text

from llmtop.tui.help import in_columns
from llmtop.tui.keyboard import INPUT_HAS_ARRIVED
from llmtop.tui.sources import Replay
from tests.helpers import DATA
from tests.synthetic import recording
from tests.tui.test_dashboard import at_its_end, driving, screen


async def test_a_new_view_is_laid_out_and_drawn_when_its_action_returns():
    async with driving(at_its_end(recording())) as (press, pilot):
        await press(until="unattributed")
        await pilot.app.run_action("view(1)")
        assert "▸ ffn_up, layer" in screen(pilot.app)


async def test_a_key_keeps_the_analysis_of_a_live_source_unless_it_moves_in_time():
    source = Replay(recording())
    source.is_live = True
    source.poll = lambda: None
    source.history.arrived = 10
    async with driving(source) as (press, pilot):
        await press(until="unattributed")
        app = pilot.app
        app.has_rested = lambda: False
        window = app.window
        source.history.arrived = 20
        assert "Stages › attn" in await press("a")
        assert app.window is window
        await press("left_square_bracket")
        assert app.window.now is source.history.entries[18]


async def test_a_redraw_gives_way_to_input_and_is_finished_afterwards():
    async with driving(at_its_end(recording())) as (press, pilot):
        await press(until="unattributed")
        app = pilot.app
        INPUT_HAS_ARRIVED.set()
        app.draw()
        assert all(pane.is_stale for pane in app.view.panes)
        async with asyncio.timeout(60):
            while any(pane.is_stale for pane in app.view.panes):
                await pilot.pause(0.02)


async def test_only_the_focused_pane_looks_focused_when_its_view_returns():
    async with driving(at_its_end(recording())) as (press, pilot):
        await press("tab", "2", "1")
        view = pilot.app.view
        assert [pane for pane in view.panes if pane.has_focus] == [view.main] == [pilot.app.focused]


@pytest.mark.parametrize(
    ("width", "lines"), [(8, ["a bbb cc"]), (6, ["a   cc", "bbb"]), (5, ["a", "bbb", "cc"]), (1, ["a", "bbb", "cc"])]
)
def test_the_help_has_as_many_columns_as_fit(width, lines):
    entries = [Text("a"), Text("bbb"), Text("cc")]
    assert [line.plain.rstrip() for line in in_columns(entries, width)] == lines


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_every_usual_key_is_answered_in_a_real_terminal(monkeypatch):
    from scripts import key_latency

    monkeypatch.setattr(key_latency, "PAUSE_SECONDS", (0.1, 0.1))
    monkeypatch.setattr(key_latency, "PATIENCE_SECONDS", 30)
    terminal = key_latency.Terminal(["replay", str(DATA / "recording-v1.json"), "--speed", "256"], 80, 24)
    try:
        key_latency.wait_for(terminal, lambda: "finished" in terminal.row(0))
        answered = set()
        for press in key_latency.tour(terminal):
            if press.key != "space":  # A finished replay has nothing to pause.
                assert key_latency.time_press(terminal, press) < float("inf"), press.name
                answered.add(press.key)
    finally:
        terminal.close()
    assert answered == {*"12345amx?", "up", "down", "enter", "escape"}
