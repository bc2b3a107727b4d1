"""A watch that sums up its older records gives the figures of all of them."""

import pickle
import random

import numpy as np
import pytest
from msgspec.structs import replace
from pytest import approx

from llmtop.engine.analysis import whole_run
from llmtop.engine.analysis.gates import apply_gates
from llmtop.engine.analysis.report import build_report
from llmtop.engine.analysis.whole_run import WholeRun
from llmtop.engine.records.header import ModelLoaded, Source
from llmtop.engine.records.readings import Counted, Counters, PolledProgress, Reading, ServerCounters
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.steps import Changes, Span
from tests.synthetic import HEADER, MILLISECONDS, MS, SERVER_HEADER, recording, served, server_step

SHARES = np.array([MILLISECONDS[stage.name] for stage in HEADER.stages]) / 10
MODEL = ModelLoaded(id=1, description=HEADER.model, stages=HEADER.stages, settings=HEADER.settings)


def one_client(*answers):
    """Yields the records of requests in a row. Each is given as its tokens, and the milliseconds of each."""
    yield MODEL
    clock = 0
    for number, (tokens, ms) in enumerate(answers, 1):
        request = Request(id=number, model=1, arrived_ns=clock * MS, prompt_tokens=8, cached_tokens=0)
        yield request
        yield server_step(clock, 20, [Span(number, 0, 8, 1)], SHARES * 20)
        clock += 20
        first_token_ns = clock * MS
        for position in range(8, 8 + tokens):
            yield server_step(clock, ms, [Span(number, position, 1, 1, True)], SHARES * ms)
            clock += ms
        yield replace(request, first_token_ns=first_token_ns, ended_ns=clock * MS, generated_tokens=tokens + 1)
        clock += 500


def several_clients(seed, passes=1500):
    """Yields the records of three slots with random prompts, pauses, stalls and stepped passes."""
    chance = random.Random(seed)
    yield MODEL
    slots, clock, ids = {}, 0, iter(range(1, 10**6))
    for number in range(passes):
        clock += 0 if slots else chance.randrange(2000)
        spans = [Span(each.id, each.prompt_tokens + each.generated_tokens - 1, 1, 1, True) for each in slots.values()]
        if not slots or (len(slots) < 3 and chance.random() < 0.04):
            new = Request(id=next(ids), model=1, arrived_ns=clock * MS, prompt_tokens=chance.randrange(5, 90))
            slots[new.id] = new
            spans.append(Span(new.id, 0, new.prompt_tokens, 1))
        ms = chance.randrange(8, 14) + sum(span.tokens for span in spans) + (900 if chance.random() < 0.003 else 0)
        yield replace(server_step(clock, ms, spans, SHARES * ms), is_disturbed=number % 97 == 50)
        clock += ms
        for request in list(slots.values()):
            request.generated_tokens += 1
            request.first_token_ns = request.first_token_ns or clock * MS
            if chance.random() < 0.03 or number == passes - 1:
                request.ended_ns = clock * MS
                del slots[request.id]
            yield replace(request)


def collected(records, header=SERVER_HEADER):
    run = WholeRun(header)
    for record in records:
        run.add(record)
    return run


@pytest.fixture
def short_memory(monkeypatch):
    monkeypatch.setattr(whole_run, "KEPT_STEPS", 100)
    monkeypatch.setattr(whole_run, "KEPT_REQUESTS", 100)
    monkeypatch.setattr(whole_run, "KEPT_READINGS", 120)
    monkeypatch.setattr(whole_run, "SUMMED_AT_A_TIME", 37)


def test_a_slow_start_fails_the_gates_however_many_fast_tokens_follow():
    report = build_report(collected(one_client((4050, 6), (12_000, 1))).recording())
    apply_gates(report, {"throughput": 900, "p99": 5})
    assert [gate.actual for gate in report.assertions] == [approx(16_050 / (4050 * 0.006 + 12)), approx(6)]
    assert [gate.passed for gate in report.assertions] == [False, False]
    assert report.decode.passes == 16_050


@pytest.mark.parametrize("seed", range(3))
def test_sums_give_the_figures_of_the_single_records(seed, short_memory):
    everything = Recording(SERVER_HEADER, [])
    for record in several_clients(seed):
        everything.add(record)
    kept = collected(several_clients(seed)).recording()
    assert len(kept.steps) < 140
    summed, whole = build_report(kept), build_report(everything)

    assert summed.passes == whole.passes
    for name, phase in whole.measured_phases().items():
        ours = summed.measured_phases()[name]
        for key in ("tokens", "generated_tokens", "total_ms", "tok_s", "last_position", "gb_s", "unattributed_share"):
            assert getattr(ours, key) == approx(getattr(phase, key)), (name, key)
        assert {row.name: (row.calls, row.max_us) for row in ours.stages} == {
            row.name: (row.calls, row.max_us) for row in phase.stages
        }
    for key in ("requests", "prompt_tokens", "cached_tokens", "generated_tokens", "output_tok_s"):
        assert getattr(summed.serving, key) == approx(getattr(whole.serving, key)), key
    for key in ("ttft_ms", "tpot_ms", "itl_ms"):
        ours, true = getattr(summed.serving, key), getattr(whole.serving, key)
        assert (ours.samples, ours.mean, ours.max) == approx((true.samples, true.mean, true.max)), key
        assert (ours.p50, ours.p95, ours.p99) == approx((true.p50, true.p95, true.p99), rel=0.005), key


def test_memory_does_not_grow_with_the_length_of_a_watch(short_memory):
    short, long = (len(pickle.dumps(collected(one_client(*[(3, 5)] * count)))) for count in (200, 2000))
    assert long < 1.4 * short


def test_gates_cover_the_passes_with_other_settings(short_memory):
    records = list(one_client((300, 30), (600, 10)))
    second_prompt = next(each for each in records if getattr(each, "run", 0) == 2)
    second_prompt.changes = Changes(settings=replace(HEADER.settings, threads=1))
    report = build_report(collected(records).recording())
    assert (report.threads, report.decode.tok_s) == (1, approx(100))
    assert report.overall.decode_tok_s == approx(900 / 15)


def test_joined_readings_cover_a_long_watch_from_outside(short_memory):
    header = replace(SERVER_HEADER, source=Source(kind="server", program="llama-server"), provides=("server", "memory"))
    readings = []
    for second in range(1, 1001):
        is_busy = second % 4 == 0
        tokens = 10 if second <= 500 else 50
        progress = PolledProgress(decoded_tokens=tokens, decode_ns=10**9)
        busy = ServerCounters(running=1, counted=Counted(generated_tokens=tokens), progress=progress)
        process = Counters(rss=10**8, peak_rss=10**9 if second == 7 else 10**8)
        server = busy if is_busy else ServerCounters(running=0)
        readings.append(Reading(at_ns=second * 10**9, since_ns=10**9, process=process, server=server))
    run = collected(readings, header)
    report = build_report(run.recording())
    assert len(run.readings) <= 120
    assert (report.serving.generated_tokens, report.decode.tok_s) == (125 * 60, approx(30))
    assert (report.symptoms.watched_s, report.symptoms.busy_s, report.memory.peak_rss_mb) == (1000, 250, 1000)


def test_no_gate_takes_another_figure_for_its_own():
    header = replace(SERVER_HEADER, source=Source(kind="server"), provides=("server", "requests"))
    request = Request(id=1, arrived_ns=0, ended_ns=10**9, generated_tokens=50, is_polled=True, polled_tpot_ms=20)
    report = build_report(Recording(header, [], requests=[request]))
    apply_gates(report, {"p50": 100, "p99": 100, "throughput": 1, "tpot": 100, "output": 1})
    assert [gate.actual for gate in report.assertions] == [None, None, None, 20, 50]
    assert [gate.passed for gate in report.assertions] == [False, False, False, True, True]


def test_a_gate_fails_if_passes_were_dropped():
    made = served()
    made.readings[-1].dropped_passes = 3
    report = build_report(made)
    apply_gates(report, {"throughput": 1})
    assert [(gate.name, gate.passed) for gate in report.assertions] == [("throughput", True), ("dropped", False)]


def test_one_stall_makes_no_layer_an_outlier():
    made = recording(runs=1)
    made.steps[5].stage_ns[1] += 80 * MS
    made.steps[5].wall_ns += 80 * MS
    layers = build_report(made).decode.layers
    assert [(layer.deviation, layer.outlier) for layer in layers] == [(approx(0), False)] * 2
