"""The parts of the dashboard that explain: the help, the slowest token, ranks of layers, and readable plots."""

import pytest

import llmtop
from llmtop.engine.common.child import Status
from llmtop.requests import make_run_spec
from llmtop.tui.glossary import MEANINGS
from llmtop.tui.panes.base import Pane
from llmtop.tui.panes.roofline import Roofline
from llmtop.tui.scatter import Cell, Range, Scatter
from llmtop.tui.sources import Live, Replay
from tests.helpers import DATA
from tests.synthetic import HEADER, recording, served
from tests.tui.test_dashboard import at_its_end, driving

FFN_UP = [number for number, stage in enumerate(HEADER.stages) if stage.name == "ffn_up"]  # by layer


def delay(step, stage, ms):
    step.stage_ns[stage] += int(ms * 1e6)
    step.wall_ns += int(ms * 1e6)


def with_one_stall():
    """Layer 1 always takes 2.6 ms in ffn_up. Layer 0 takes 2.5 ms, apart from one stall."""
    made = recording(runs=1)
    for step in made.steps[1:]:
        delay(step, FFN_UP[1], 0.1)
    delay(made.steps[5], FFN_UP[0], 500)
    return made


async def test_every_pane_has_terms_and_every_term_has_a_pane():
    async with driving(at_its_end(recording())) as (_, pilot):
        panes = [pane for view in pilot.app.all_views for pane in view.query(Pane)]
    assert [pane.TITLE for pane in panes if not pane.TERMS] == [], "List the pane's terms in its TERMS."
    assert {term for pane in panes for term in pane.TERMS} == set(MEANINGS)


async def test_the_help_opens_on_a_pane_that_has_no_terms_yet(monkeypatch):
    monkeypatch.setattr(Roofline, "TERMS", ())
    async with driving(at_its_end(recording())) as (press, _):
        text = await press("4", "question_mark")
        assert "Help › Roofline" in text and "Focus on matmuls" in text


async def test_the_help_explains_the_focused_pane_and_keeps_keys_from_the_panes():
    async with driving(at_its_end(recording())) as (press, _):
        before = await press("4", until="grade")
        text = await press("question_mark")
        assert "Help › Roofline" in text and "A from 80%, B from 65%" in text
        assert "Help › Findings" in await press("a", "1", "tab")
        assert await press("escape") == before
        assert "0.69 nats" in await press("3", "tab", "tab", "question_mark")


async def test_a_key_goes_through_the_slowest_tokens():
    made = recording(runs=1)
    delay(made.steps[1], FFN_UP[0], 30)
    delay(made.steps[9], FFN_UP[1], 10)
    async with driving(at_its_end(made)) as (press, _):
        text = await press("w")
        assert "Slowest 1 of 20: 40.0 ms, 4.0× the median" in text
        assert "Token 8 ·w1 " in text and "+30.00" in text
        text = await press("w")
        assert "Slowest 2 of 20: 20.0 ms" in text and "Token 16 ·w9 " in text
        assert "Slowest 1 of" in await press("W", "W")
        assert "Slowest" not in await press("end")
        assert "Slowest 1 of" in await press("w")


async def test_the_slowest_token_of_a_server_is_shown_as_its_pass():
    made = served()
    slowest = max((step for step in made.steps if step.generates and step.model == 1), key=lambda step: step.wall_ns)
    async with driving(at_its_end(made)) as (press, _):
        assert f"Pass at {slowest.start_ns / 1e9:.2f} s" in await press("w")


async def test_one_stall_does_not_rank_a_layer():
    async with driving(at_its_end(with_one_stall())) as (press, _):
        rows = [line.split()[1:4] for line in (await press("enter", "enter")).splitlines() if "layer " in line]
        assert rows == [["▸layer", "1", "2.60"], ["layer", "0", "2.50"]]
        assert "ffn_up, layer 0: 2,500 µs/tok" in await press("2")


async def test_a_narrow_heat_map_tells_its_values_in_marks():
    async with driving(at_its_end(llmtop.load(DATA / "recording-v1.json")), (28, 24)) as (press, _):
        rows = {line.split()[1]: line for line in (await press("2", "down")).splitlines()[3:-3]}
        assert "▇" in rows["ffn_gate"] and "▁" * 6 in rows["attn_norm"]


def test_a_label_touches_its_own_dot_or_is_left_out():
    plot = Scatter(Range(0, 2), Range(0, 2), width=26, height=6)
    assert plot.cell(1, 1) == Cell(10, 2)
    for column in (8, 10, 12):
        plot.dot(Cell(column, 2), "●", "")
    assert [plot.label(Cell(column, 2), name, "") for column, name in ((8, "a"), (10, "b"), (12, "c"))] == [
        True,
        False,
        True,
    ]
    assert plot.lines("")[2].plain.rstrip() == "   10┤      a ● ● ● c"


@pytest.mark.parametrize("size", [(80, 24), (160, 48)], ids=str)
async def test_a_finding_appears_once_on_a_screen(size):
    async with driving(at_its_end(recording()), size) as (press, _):
        for view in "12345":
            assert (await press(view)).count("Matmuls take") == 1


async def test_a_status_appears_once_on_a_screen():
    source = Replay(recording())
    source.poll = lambda: None
    source.history.entries.clear()
    source.history.arrived = 0
    source.status = Status("Starting", 0, 0)
    async with driving(source) as (press, _):
        assert (await press(until="Starting")).count("Starting") == 1


async def test_a_short_answer_stays_until_space_runs_it_again(tiny):
    source = Live.of_own_loop(make_run_spec(tiny, {"threads": 1, "context": 128, "prompt": "hi"}, interactive=True))
    async with driving(source) as (press, _):
        await press(until="The answer has ended")
        run = source.history.entries[-1].step.run
        await press("space", until=lambda: source.finished and source.history.entries[-1].step.run > run)
        assert source.history.entries[-1].step.run == run + 1
        await press("p", *"yo", "enter", until=lambda: source.finished and source.history.entries[-1].prompt == "yo")
        assert source.history.entries[-1].step.run == run + 2
