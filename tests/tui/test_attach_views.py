"""The dashboard of a server that is watched from outside, on readings whose figures are known and on a real one."""

import random
import sys

import pytest
from msgspec.structs import replace

from llmtop.engine.records.descriptions import ModelInfo
from llmtop.engine.records.header import ModelLoaded, Source
from llmtop.engine.records.readings import Counted, Counters, PolledProgress, Reading, Scheduling, ServerCounters
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.waits import Booked, Miss
from llmtop.engine.servers.discovery import Server
from llmtop.engine.servers.headers import server_header
from llmtop.tui.keys import KEYS
from llmtop.tui.moment import Window
from llmtop.tui.panes.rates import decode_rate, prefill_rates
from llmtop.tui.picker import Picker
from llmtop.tui.recent import cut
from tests.programs import llama_server
from tests.synthetic import MS, served
from tests.tui.test_dashboard import HOSTILE, at_its_end, driving, screen
from tests.tui.test_server_views import Watched, words
from tests.tui.test_terminal import start, wait_for

SECOND = 10**9
NOTE = "Its memory cannot be seen."


def header_of(program, *features):
    return server_header(Source(kind="server", program=program), program, ["server", *features], [NOTE])


def reading(second, queued=0, **more):
    """A second in which two requests got 50 tokens, and 300 of 400 prompt tokens were cached."""
    counted = Counted(requests=1, prompt_tokens=100, cached_tokens=300, generated_tokens=50, first_token_ns=80 * MS)
    progress = PolledProgress(decoded_tokens=50, decode_ns=SECOND)
    server = ServerCounters(running=2, slots=2, queued=queued, cache_use=0.4, counted=counted, progress=progress)
    return Reading(at_ns=second * SECOND, since_ns=SECOND, server=server, **more)


def findings_of(source):
    return [finding.name for finding in Window(source.history, source.history.header).judged.findings]


def vllm(queued=0):
    return Recording(header_of("vLLM"), [], readings=[reading(second, queued) for second in range(1, 21)])


async def test_metrics_alone_fill_the_overview():
    source = at_its_end(vllm())
    source.notices.append(NOTE)
    async with driving(source) as (press, pilot):
        text = words(await press(until="Serving"))
        for figure in ("50.0 tok/s", "100 tok/s", "slots 2 of 2", "KV cache 40%", "cached 75%", NOTE):
            assert figure in text
        assert not any(absent in text for absent in ("n/a", "Process", "Requests ─", "threads"))
        assert not pilot.app._notifications
    assert source.summary() == ["vLLM: 1,000 output tokens"]


@pytest.mark.parametrize("size", [(80, 24), (160, 48)], ids=str)
async def test_the_verdict_stands_once_and_its_evidence_is_a_key_away(size):
    async with driving(at_its_end(vllm(queued=6)), size) as (press, pilot):
        text = await press(until="▌")
        finding = pilot.app.window.judged.findings[0]
        assert finding.name == "queueing" and text.count(finding.summary) == 1
        assert finding.summary in text.splitlines()[2] and finding.advice[:30] in text.splitlines()[3]
        text = await press("f", until=finding.evidence[:50])
        assert text.count(finding.summary) == 1
        await press("f", until="Serving")


def test_a_finding_comes_and_goes_with_its_cause():
    source = Watched(header_of("llama-server"), map(reading, range(1, 301)))
    found_at = []
    for second in range(301, 400):
        source.history.add(reading(second, queued=6 if second <= 340 else 0))
        if "queueing" in findings_of(source):
            found_at.append(second)
    assert 301 <= found_at[0] <= 308 and 340 < found_at[-1] <= 355


def test_slow_requests_still_show_that_they_miss_the_cache():
    source = Watched(
        header_of("llama-server", "requests"), [Reading(at_ns=n * SECOND, since_ns=SECOND) for n in range(1, 101)]
    )
    missed = {"booked": Booked(prompt_ns=15 * SECOND), "miss": Miss(cause="volatile", position=0, reread_tokens=1900)}
    for number in range(5):
        at_ns = number * 20 * SECOND
        times = {"arrived_ns": at_ns, "first_token_ns": at_ns + 15 * SECOND, "ended_ns": at_ns + 19 * SECOND}
        source.history.add(Request(id=number, prompt_tokens=2000, cached_tokens=0, **times, **missed))
    assert findings_of(source) == ["prompt_cache_miss"]
    source.history.add(reading(300))
    assert findings_of(source) == []


def test_old_reloads_are_forgotten():
    loads = [ModelLoaded(id=n, at_ns=n * SECOND, description=ModelInfo(name="m"), pid=n) for n in range(1, 5)]
    source = Watched(header_of("Ollama"), [*loads, *map(reading, range(1, 60))])
    assert findings_of(source) == ["reloads"]
    source.history.add(reading(200))
    assert findings_of(source) == []


def test_steps_and_readings_are_cut_at_the_same_time():
    made = served()
    made.readings = [Reading(at_ns=n * 50 * MS, since_ns=50 * MS) for n in range(1, 5)]
    recent = cut(made, made.steps, 120 * MS, 200 * MS)
    assert [each.at_ns for each in recent.readings] == [150 * MS, 200 * MS]
    assert recent.steps == [step for step in made.steps if step.at_ns > 100 * MS] != []


@pytest.mark.parametrize(("running", "tok_s"), [(0, 25), (2, 50)])
def test_counters_give_the_speed_of_all_slots_together(running, tok_s):
    server = ServerCounters(running=running, counted=Counted(generated_tokens=50, generation_ns=2 * SECOND))
    assert decode_rate(Reading(at_ns=0, since_ns=SECOND, server=server)) == pytest.approx(tok_s)


def test_a_batch_of_a_prompt_is_spread_over_the_time_that_it_took():
    progress = [None, *(PolledProgress(prefilled_tokens=tokens, prefill_ns=SECOND) for tokens in (0, 0, 600)), None]
    readings = [Reading(at_ns=0, server=ServerCounters(progress=each)) for each in progress]
    assert prefill_rates(readings) == pytest.approx([0, 200, 200, 200, 0])


@pytest.mark.parametrize(
    ("state", "sentence"),
    [("loading", "is loading"), ("sleeping", "asleep"), ("unanswering", "busy"), ("gone", "gone")],
)
async def test_the_state_shows_even_just_after_work(state, sentence):
    made = vllm()
    made.readings.append(Reading(at_ns=21 * SECOND, since_ns=SECOND, server=ServerCounters(state=state)))
    async with driving(Watched(made.header, made.readings)) as (press, _):
        title, _, verdict, *_ = (await press(until="▌")).splitlines()
        assert state in title and sentence in verdict
    async with driving(at_its_end(made)) as (press, _):  # A replay ends on the verdict on all of it.
        assert "▌ Clients waited 1.6 s in all" in await press(until="▌")


async def test_a_process_alone_shows_its_time_and_survives_any_key():
    process = Counters(rss=2 * 10**9, cpu_ns=SECOND // 2, major_faults=7)
    scheduling = Scheduling(run_ns=SECOND // 2, wait_ns=3 * SECOND // 2, throttled_ns=SECOND // 5, quota_cores=0.5)
    records = [replace(reading(n, process=process, scheduling=scheduling), server=ServerCounters()) for n in (1, 2, 3)]
    records.append(ModelLoaded(id=1, description=ModelInfo(name="m"), flags={"--alias": HOSTILE}))
    async with driving(Watched(header_of("Ollama", "memory"), records)) as (press, pilot):
        text = words(await press(until="0.50 cores"))
        for figure in ("CPU 50%", "waiting 75%", "throttled 20%", "RSS 2.00 GB", "7 major/s"):
            assert figure in text
        await press("f", until="--alias [red]x")
        chance = random.Random(0)
        avoided = ("q", "ctrl+z", "ctrl+p", "question_mark")
        keys = [key for binding in KEYS for key in binding.keys.split(",") if key not in avoided]
        for _ in range(6):
            await pilot.resize_terminal(chance.randint(1, 200), chance.randint(1, 60))
            await press(chance.choice("112f"), *chance.choices(keys, k=3))
        await pilot.resize_terminal(80, 24)
        await press("1", until="CPU time")


async def test_the_first_reading_and_a_new_state_are_drawn_without_a_rest():
    source = Watched(header_of("vLLM"))
    source.is_live = True
    async with driving(source) as (press, pilot):
        pilot.app.has_rested = lambda: False
        await press(until="Starting")
        source.history.add(reading(1))
        await press(until="50.0 tok/s")
        source.history.add(Reading(at_ns=2 * SECOND, server=ServerCounters(state="gone")))
        await press(until="is gone")


async def test_the_picker_lists_servers_first(monkeypatch):
    server = Server("llama-server", 4321, "http://127.0.0.1:9")
    monkeypatch.setattr("llmtop.tui.picker.find_servers", lambda: [server])
    app = Picker()
    async with app.run_test() as pilot:
        await app.workers.wait_for_complete()
        await pilot.pause()
        assert 0 < screen(app).index("pid 4321") < screen(app).index("demo")
        await pilot.press("enter")
    assert app.return_value == server


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_real_server_is_shown_with_its_own_count_of_tokens(tiny):
    with llama_server(tiny, "-t", "1", "--metrics") as server:
        terminal = start("attach", server.url)
        try:
            wait_for(terminal, "slots")
            body = {"prompt": [5, 6, 7], "n_predict": 12, "ignore_eos": True, "grammar": "root ::= [a-z]{99}"}
            timings = server.json("/completion", body)["timings"]
            terminal.send("f")
            wait_for(terminal, "--metrics")
            terminal.send("q")
            assert f"llama-server: {timings['predicted_n']} output tokens".encode() in terminal.read()
            assert terminal.wait() == 0
        finally:
            terminal.close(force=True)
