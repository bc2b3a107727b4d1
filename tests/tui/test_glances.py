"""Between two full redraws, the quick panes follow the newest records without a new analysis."""

from msgspec.structs import replace

from llmtop.engine.records.steps import Span
from llmtop.tui.moment import Window
from llmtop.tui.panes.base import Pane
from llmtop.tui.window_cache import WindowCache
from tests.synthetic import MS, served, server_step
from tests.tui.test_dashboard import driving
from tests.tui.test_server_views import Watched, words


def live_server():
    made = served()
    source = Watched(made.header, made.records())
    source.is_live = True
    source.status = None
    return source


def slow_token():
    """A token of 160 ms. With the 19 before it, which took 140 ms, that makes 20 tokens in 300 ms."""
    return server_step(300, 160, [Span(1, 30, 1, 1, True)], [1])


async def test_the_speed_moves_on_while_the_stages_wait_for_a_full_redraw(monkeypatch):
    source = live_server()
    async with driving(source, size=(160, 48)) as (press, pilot):
        await press(until="decode · last 19 tokens")
        app = pilot.app
        app.has_rested = lambda: False
        with monkeypatch.context() as patch:
            patch.setattr("llmtop.tui.moment.Analysis", None)  # An analysis would now raise.
            patch.setattr("llmtop.tui.recent.Analysis", None)
            source.history.add(slow_token())
            text = words(await press(until="last 20 tokens · graph"))
            assert "66.7 tok/s" in text and "max 160 ms" in text and "decode · last 19 tokens" in text
            assert "last 20 tokens · graph" in await press("a", until="Stages › attn")
        app.has_rested = lambda: True
        await press(until="decode · last 20 tokens")


async def test_every_quick_pane_draws_a_glance_without_an_analysis_of_its_own():
    source = live_server()
    async with driving(source, size=(160, 48)) as (press, pilot):
        await press(until="Serving")
        app = pilot.app
        app.has_rested = lambda: False
        source.history.add(slow_token())
        app.draw_quick_panes()
        glance = app.windows.glance
        for pane in app.query(Pane):
            if pane.IS_QUICK and pane.NEEDS != ("log",):
                assert pane.draw(app.moment_of(glance), 100, 12), pane
        assert not {"analysis", "recent"} & set(vars(glance))


def test_the_quick_figures_of_decode_equal_the_reports():
    source = live_server()
    source.history.add(slow_token())
    source.history.add(replace(slow_token(), start_ns=500 * MS, wall_ns=900 * MS, is_disturbed=True))
    window = Window(source.history, source.history.header)
    quick, whole = window.decode, window.report.decode
    assert (quick.tokens, round(quick.tok_s, 1)) == (21, 66.7)
    assert (quick.tokens, quick.tok_s, quick.latency_ms) == (whole.tokens, whole.tok_s, whole.latency_ms)


def test_a_glance_borrows_no_analysis_of_another_model_or_place():
    source = live_server()
    history = source.history
    windows = WindowCache(source)
    assert not windows.can_glance()
    windows.update()
    assert windows.can_glance()
    history.selected = 3
    assert not windows.can_glance()
    history.selected = None
    history.add(replace(history.models[1], id=3))
    history.add(replace(slow_token(), model=3))
    assert not windows.can_glance()
