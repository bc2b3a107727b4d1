"""The dashboard of a server, on a recording whose figures are known, and on a real llama-server in a terminal."""

import random
import sys

import psutil
import pytest
from msgspec.structs import replace

from llmtop.engine.common.child import Status
from llmtop.engine.records.readings import Reading, ServerCounters
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.stages import Stage
from llmtop.engine.records.steps import Span
from llmtop.tui.history import KEPT_REQUESTS, History
from llmtop.tui.keys import KEYS
from llmtop.tui.moment import ANALYSIS_LIFETIME_NS, Window
from llmtop.tui.panes.lanes import cells_of, lanes_of
from llmtop.tui.sources import Source
from tests.programs import LOOPBACK, Server, find_llama_cpp, free_port
from tests.synthetic import MS, served, server_step
from tests.tui.test_dashboard import HOSTILE, at_its_end, driving
from tests.tui.test_terminal import LEAVES_THE_SCREEN, is_gone, start, wait_for


def words(text):
    return " ".join(text.split())


class Watched(Source):
    """A live source that has a log, and has been given some records."""

    abilities = frozenset({"log"})

    def __init__(self, header, records=()):
        super().__init__(History(bounded=True))
        self.history.header = header
        for record in records:
            self.history.add(record)


async def test_a_request_opens_at_the_pass_that_slowed_it():
    made = served()
    made.steps[10].wall_ns = 15 * MS
    async with driving(at_its_end(made)) as (press, _):
        text = words(await press(until="Serving"))
        assert "cached 22%" in text and "output 138 tok/s" in text  # 4 of 18 tokens; 22 tokens in 160 ms
        text = words(await press("2", until="slot 1"))
        assert "2 1 10 4 6 10.0 100 0.06 ▒" in text and "1 0 8 0 16 10.0 100 0.16 ▒" in text and "Log" not in text
        text = words(await press("down", "enter", until="Pass at 0.10 s"))
        assert "▸ 0.10 mixed 1 15.0 #2 prefill 6" in text and "15.0 ms mixed ×1.5" in text and "45 back" in text
        assert "46 back" in await press("up", until="Pass at 0.09 s")
        await press("escape", until="finished")
        assert "1 0 8 0 … 10.0 decode" in words(await press("home"))


async def test_a_pass_that_a_request_waited_for_is_among_its_passes():
    made = served()
    made.steps[10] = server_step(100, 30, [Span(2, 4, 6, 1, False)], [1])
    async with driving(at_its_end(made)) as (press, _):
        await press("2", until="slot 1")
        assert "▸ 0.10 prefill waits 30.0 #2 prefill 6" in words(await press("down", "enter", until="Pass at 0.10"))


async def test_phases_models_and_the_time_outside_the_graph():
    made = served()
    stages = [Stage("server", "other"), Stage("graph_setup", "other"), *made.models[0].stages[2:]]
    made.models[0] = replace(made.models[0], stages=stages)
    async with driving(at_its_end(made)) as (press, _):
        text = await press(until="decode · last")
        assert "main, 1 of 2" in text and "│  server " in text and "│  graph_setup " in text
        assert "mixed · last 7 " in await press("d")
        assert "prefill · last 8 " in await press("d")
        text = await press("M")
        assert "draft, 2 of 2" in text and "decode · last 40 " in text
    async with driving(at_its_end(Recording(made.header, made.steps[:1], models=made.models))) as (press, _):
        await press(until="prefill · last 8 ")
        assert "prefill · last 8 " in await press("d")


async def test_requests_without_steps_or_slots():
    made = served()
    requests = [Request(id=7, arrived_ns=0, ended_ns=90 * MS, generated_tokens=5), Request(id=8, arrived_ns=50 * MS)]
    readings = [Reading(at_ns=n * 50 * MS, server=ServerCounters(running=1, queued=3)) for n in range(3)]
    polled = Recording(replace(made.header, provides=("requests",)), [], requests=requests, readings=readings)
    async with driving(at_its_end(polled)) as (press, _):
        text = words(await press(until="Slots"))
        assert "running 1 queued 3" in text and "7 n/a n/a 5 n/a n/a" in text
        await press("2", "down", "enter", until="It took 0.09 s: 0.09 s that llmtop")


async def test_drafts_have_their_share_and_their_column():
    made = served()
    made.requests[0] = replace(made.requests[0], drafted_tokens=20, accepted_tokens=5)
    async with driving(at_its_end(made), (120, 24)) as (press, _):
        await press(until="drafts 25%")
        await press("2", until="5/20")


async def test_random_keys_and_sizes_crash_no_view_of_a_server():
    chance = random.Random(0)
    avoided = ("q", "ctrl+z", "ctrl+p", "question_mark")
    keys = [key for binding in KEYS for key in binding.keys.split(",") if key not in avoided]
    made = served()
    source = Watched(made.header, made.records())
    source.log.extend([HOSTILE] * 30)
    async with driving(source) as (press, pilot):
        for _ in range(10):
            await pilot.resize_terminal(chance.randint(1, 200), chance.randint(1, 60))
            await press(chance.choice("122236"), "enter", *chance.choices(keys, k=4))
        await pilot.resize_terminal(80, 24)
        await press("1", until="Serving")


def test_a_lane_shows_each_phase_at_its_time():
    request = Request(id=1, arrived_ns=10, first_token_ns=30, ended_ns=59)
    first, second = lanes_of([request, Request(id=2, arrived_ns=50), Request(id=3, arrived_ns=80)])
    drawn = ["".join(cell.phase[0] if cell else " " for cell in cells_of(lane, 0, 100, 10)) for lane in (first, second)]
    assert drawn == [" ppddd  pp", "     ppppp"]


async def test_the_wait_is_said_once_and_the_log_stays_text():
    source = Watched(served().header)
    source.status = Status("Waiting at http://127.0.0.1:8080", 0, 0)
    source.log.extend([*(f"line {number}." for number in range(100)), HOSTILE, "--api-key hunter2hunter2"])
    async with driving(source) as (press, _):
        assert (await press(until="8080")).count("Waiting") == 1
        text = await press("6", until="line 99.")
        assert "[red]x[/b]\\x1b[2J" in text and "hunter2" not in text and text.count("Waiting") == 1
        await press("up", "up", "up")
        source.log.append("news")
        text = await press("up")
        assert "line 97." in text and "line 98." not in text
        assert "line 0." in await press("home")
        assert "news" in await press("end")


def test_the_summary_counts_requests_that_the_history_has_dropped():
    one = replace(served().requests[1], model=0)
    source = Watched(served().header, [replace(one, id=number) for number in range(1000)])
    assert len(source.history.requests) == KEPT_REQUESTS
    assert source.summary()[0].endswith(
        ": 1,000 requests, 10,000 prompt tokens (4,000 cached), 6,000 output tokens at 100 tok/s per request"
    )


def test_a_reading_alone_renews_the_memory_but_not_the_analysis():
    made = served()
    history = Watched(made.header, made.records()).history
    first = Window(history, made.header)
    analysis = first.analysis
    last = made.readings[-1]
    history.add(replace(last, at_ns=1000 * MS, process=replace(last.process, rss=300 * 10**6)))
    second = Window(history, made.header, first)
    assert second.analysis is analysis and second.memory.rss_mb == 300
    history.add(replace(last, at_ns=ANALYSIS_LIFETIME_NS + 1000 * MS))
    assert Window(history, made.header, second).analysis is not analysis


@pytest.mark.skipif(sys.platform != "linux", reason="the probe needs Linux")
def test_a_real_server_is_shown_and_quitting_stops_it(tiny, tmp_path):
    port = free_port()
    terminal = start(
        "run", "--", find_llama_cpp("llama-server"), "-m", tiny, "-t", 1, "--host", LOOPBACK, "--port", port
    )
    family = []
    try:
        wait_for(terminal, f"{LOOPBACK}:{port}")
        family = psutil.Process(terminal.pid).children(recursive=True)
        terminal.send("6")
        wait_for(terminal, "listening")
        body = {"prompt": [5, 6, 7, 8, 9], "n_predict": 12, "ignore_eos": True, "grammar": "root ::= [a-z]{99}"}
        timings = Server(None, port, tmp_path, {}).json("/completion", body)["timings"]
        terminal.send("2")
        wait_for(terminal, f"{timings['prompt_n']:>8}{0:>8}{timings['predicted_n']:>7}")
        terminal.send("\r")
        wait_for(terminal, "in order")
        terminal.send("q")
        summary = terminal.read().partition(LEAVES_THE_SCREEN)[2]
        assert f"1 request, 5 prompt tokens, {timings['predicted_n']} output tokens at".encode() in summary
        assert terminal.wait() == 0 and len(family) >= 2 and all(map(is_gone, family))
    finally:
        terminal.close(force=True)
        for process in family:
            if process.is_running():
                process.kill()
