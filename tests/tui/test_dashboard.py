"""Drives the app by its keys. UPDATE_SNAPSHOTS=1 writes the snapshots anew."""

import asyncio
import os
import random
import shutil
import signal
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace
from rich.cells import cell_len
from rich.console import Console
from rich.style import Style
from rich.text import Text

import llmtop
from llmtop.engine.records.recording import Recording
from llmtop.requests import make_run_spec
from llmtop.tui.app import Dashboard
from llmtop.tui.history import KEPT_STEPS, History
from llmtop.tui.keys import KEYS
from llmtop.tui.panes.base import segments
from llmtop.tui.picker import Picker
from llmtop.tui.sources import Live, Replay
from tests.helpers import DATA
from tests.synthetic import HEADER, recording, served

HOSTILE = "[red]x[/b]\x1b[2J\n漢🙂\ufffd\u202e"


def screen(app):
    return "".join(strip.text.rstrip() + "\n" for strip in app.screen._compositor.render_strips())


@asynccontextmanager
async def driving(source, size=(80, 24), **options):
    app = Dashboard(source, **options)
    handler = signal.getsignal(signal.SIGTERM)
    async with app.run_test(size=size) as pilot:
        assert signal.getsignal(signal.SIGTERM) is handler  # A leftover one would kill the tests that come later.

        async def press(*keys, until=""):
            await pilot.press(*keys)
            async with asyncio.timeout(60):
                while True:
                    await pilot.pause(0.02)
                    await pilot.pause()
                    if until() if callable(until) else until in screen(app):
                        return screen(app)

        # A person presses keys on what they see. A replay's first frame may come a moment after the app is ready.
        if not source.is_live:
            await press(until=lambda: app.drawn_state is not None)
        yield press, pilot


def at_its_end(made):
    source = Replay(made)
    source.to_end()
    source.poll()
    return source


@pytest.mark.parametrize("size", [(80, 24), (160, 48)], ids=str)
async def test_every_view_keeps_its_layout(size):
    async with driving(at_its_end(llmtop.load(DATA / "recording-v1.json")), size) as (press, _):
        text = "".join([await press(key) for key in ("1", "2", "enter", "3", "4", "5")])
    snapshot = DATA / f"views-{size[0]}x{size[1]}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        snapshot.write_text(text, encoding="utf-8")
    assert text == snapshot.read_text(encoding="utf-8")


async def test_focus_drill_sort_and_phase():
    async with driving(at_its_end(recording())) as (press, _):
        assert "100.0 tok/s" in await press()
        text = await press("a")
        assert "Stages › attn" in text and "attn_core" in text and "ffn_up" not in text
        assert "focus: all" in await press("a")
        text = await press("enter", "enter")
        assert "Stages › mlp › ffn_up" in text and "layer 1" in text and "2.50" in text
        assert "Stages › " not in await press("escape", "escape")
        assert "by GB/s" in await press("s")
        assert "prefill · last" in await press("d")
        assert "Focus on matmuls" in await press("question_mark", "k")


async def test_earlier_tokens_and_the_mouse():
    async with driving(at_its_end(recording())) as (press, pilot):
        text = await press("3", "left_square_bracket", "left_square_bracket")
        assert "2 back" in text and "Token 25 ·w18" in text
        assert "Token 27" in await press("end")
        await pilot.click("#tokens .main", (3, 1))
        await press(until="Token 8 ·w1 ")
        await pilot.click("#top", (16, 1))
        await press(until="Layers by time")


async def test_a_baseline_adds_the_change():
    async with driving(at_its_end(recording(times={"ffn_up": 5})), baseline=recording()) as (press, _):
        assert "+100%" in await press("m")


async def test_foreign_text_moves_nothing():
    made = recording(runs=1, model=replace(HEADER.model, name=HOSTILE), extras={"text": HOSTILE, "prompt": HOSTILE})
    made.steps[-1].top[0].text = HOSTILE
    async with driving(at_its_end(made), (160, 48)) as (press, _):
        for view in "12345":
            lines = (await press(view)).splitlines()
            assert "[red]x[/b]\\x1b[2J" in lines[0] and all(line.isprintable() for line in lines)
            assert {cell_len(line) for line in lines[2:-2]} == {160}


@pytest.mark.parametrize("seed", range(3))
async def test_random_keys_and_sizes_crash_nothing(seed, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_COLOR", "1" * (seed == 1))
    chance = random.Random(seed)
    keys = [
        key for binding in KEYS for key in binding.keys.split(",") if key not in ("q", "ctrl+z", "ctrl+p", "t", "T")
    ]
    untraced = recording(extras={"stage_ns": None, "counters": None, "top": []}, peaks=None)
    made = untraced if seed else llmtop.load(DATA / "recording-v1.json")
    source = Live.of_own_loop(make_run_spec(tiny, {"threads": 1}, interactive=True)) if seed == 2 else Replay(made)
    async with driving(source) as (press, pilot):
        for _ in range(8):
            await pilot.resize_terminal(chance.randint(1, 200), chance.randint(1, 60))
            await press(*chance.choices(keys, k=6), "escape", chance.choice("12345"))
        await pilot.resize_terminal(80, 24)
        await press(until="1 Overview")
    assert source.error is None


async def test_a_live_model_obeys_its_keys(family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = Live.of_own_loop(
        make_run_spec(family("mixtral"), {"threads": 1, "tokens": 5, "runs": 1}, interactive=True)
    )
    async with driving(source, (160, 48)) as (press, _):
        await press(until="finished")
        await press("r", until="● REC")
        await press("T", "p", *"again", "enter", until=lambda: source.history.entries[-1].prompt == "again")
        await press(until=lambda: source.finished)
        assert "2 threads" in await press()
        assert "used" in await press("2", until="Experts")
        source.worker.process.kill()
        assert "tok/s" in await press("1", until="The worker died")
    (path,) = tmp_path.glob("llmtop-*.json")
    stretches = llmtop.load(path).stretches()
    assert [(h.settings.threads, sum(s.phase == "decode" for s in steps)) for h, steps in stretches] == [(1, 5), (2, 5)]


async def test_views_and_keys_follow_what_the_producer_provides():
    async with driving(at_its_end(served()), (160, 48)) as (press, _):
        text = await press(until="attn_core")
        assert "Next token" not in text and "Output" not in text and " Tokens " not in text.splitlines()[1]
        assert "RSS 204" in text
        assert "slip" in (await press("M")).splitlines()[0]
        assert "paper" in (await press("M")).splitlines()[0]
        text = await press("question_mark")
        assert "Show the next model" in text and "New prompt" not in text and "Start or stop recording" not in text


async def test_a_stream_without_steps_is_replayed_by_its_readings():
    made = served()
    polled = Recording(replace(made.header, provides=("memory",)), [], readings=made.readings)
    async with driving(at_its_end(polled), (160, 48)) as (press, _):
        text = await press(until="RSS 204")
        assert "Stages" not in text and "Layers" not in text and "attn" not in text
        assert "RSS 202" in await press("left_square_bracket", "left_square_bracket")
        assert "RSS 202" in await press("a", "enter", "9", "d", "s")


def test_a_live_history_is_bounded():
    history = History(bounded=True)
    history.header = HEADER
    for step in recording(runs=3, tokens=KEPT_STEPS).steps:
        history.add(step)
    assert len(history.entries) < 2 * KEPT_STEPS and history.totals[2][0] == 3 * KEPT_STEPS


async def test_the_picker_offers_what_is_here(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny, "[b]Tiny.GGUF")
    monkeypatch.setattr("llmtop.tui.picker.find_servers", list)
    app = Picker()
    async with app.run_test() as pilot:
        await app.workers.wait_for_complete()
        await pilot.pause()
        assert "[b]Tiny.GGUF" in screen(app)
        await pilot.press("j", "enter")
    assert app.return_value == "[b]Tiny.GGUF"


def test_lines_are_styled_as_rich_styles_them():
    def by_character(pieces):
        return [(character, piece.style) for piece in pieces for character in piece.text]

    draws, base = random.Random(1), Style.parse("white on black")
    for _ in range(200):
        line = Text("灯台 keeper's lamp", draws.choice(["", "dim"]), end="")
        for _ in range(draws.randrange(5)):
            line.stylize(draws.choice(["bold", "#ff0000", "blue on green"]), *sorted(draws.sample(range(20), 2)))
        expected = Text.assemble(line, end="")
        expected.stylize_before(base)
        assert by_character(segments(line, base)) == by_character(expected.render(Console()))
