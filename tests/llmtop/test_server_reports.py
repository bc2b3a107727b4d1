"""The reports, gates and diffs of a watched program. Every figure is worked out by hand."""

import json

import pytest
from msgspec.structs import replace
from pytest import approx

from llmtop.engine.analysis.diff import compare, samples
from llmtop.engine.analysis.gates import apply_gates
from llmtop.engine.analysis.report import build_report
from llmtop.engine.records.descriptions import EngineInfo, ModelInfo, Peaks
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.records.readings import Counters, Reading
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.stages import Amount, Cost, Stage
from llmtop.engine.records.steps import Span
from llmtop.exports import profile, trace
from llmtop.exports.plain import as_text
from tests.helpers import run
from tests.synthetic import SERVER_HEADER, save, served, server_step

STAGES = [Stage("ffn_up", "mlp", cost=Cost(Amount(10_000_000))), Stage("ffn_down", "mlp"), Stage("draft", "other")]


def stream(steps, **described):
    model = ModelLoaded(id=1, description=ModelInfo(name="paper"), stages=STAGES, **described)
    return Recording(SERVER_HEADER, steps, models=[model])


def text_of(made, slowest=0):
    return as_text(profile.document(build_report(made, slowest=slowest)), to_terminal=False)


def gated(made, *names):
    report = build_report(made)
    apply_gates(report, dict.fromkeys(names, 1))
    return [gate.actual for gate in report.assertions]


def prompts(stage_ms):
    return stream([server_step(100 * n, sum(stage_ms), [Span(n, 0, 8, 1)], stage_ms) for n in range(6)])


STREAMS = {
    "decoded 136 tok/s, summed over up to 2 requests": served,
    "read prompts at 800 tok/s": lambda: prompts([5, 5, 0]),
    "nothing to judge": lambda: Recording(SERVER_HEADER, []),
}


@pytest.mark.parametrize("answer", STREAMS)
def test_a_report_leads_with_the_answer_and_has_no_line_of_our_own_loop(answer, tmp_path):
    made = STREAMS[answer]()
    text = text_of(made, slowest=1)
    assert " ".join(text.split()).startswith(build_report(made).verdict)
    assert answer in " ".join(text.partition("Setup")[0].split())
    assert [words for words in ("n/a", " 0 threads", "runs", "compile", "Profiling took") if words in text] == []
    path = save(tmp_path / "run.json", made)
    for form in ("markdown", "csv", "flamegraph", "trace"):
        assert run("profile", path, "--format", form).returncode == 0


def test_mixed_passes_give_gaps_between_tokens_and_no_speed_of_decode_or_prefill():
    spans = [[Span(1, 9 + n, 1, 1, True), Span(2, 4 * n, 4, 0)] for n in range(3)]
    made = stream([server_step(20 * n, 20, some, [10, 10, 0]) for n, some in enumerate(spans)])
    assert gated(made, "throughput", "prefill", "p99") == [None, None, approx(20)]


def test_the_output_gate_needs_only_requests():
    made = served()
    assert gated(Recording(made.header, [], requests=made.requests), "output", "throughput") == [
        approx(22 / 0.16),
        None,
    ]


def test_a_wait_for_another_prompt_counts_as_latency():
    steps = [
        server_step(0, 10, [Span(1, 9, 1, 1, True)], None),
        server_step(10, 300, [Span(2, 0, 512, 0)], None),
        server_step(310, 10, [Span(1, 10, 1, 1, True)], None),
        server_step(900, 10, [Span(1, 50, 1, 1, True)], None),  # The passes before this one were dropped.
    ]
    assert gated(stream(steps), "p50", "p99") == [10, 310]


def test_a_slow_token_says_what_shared_its_pass():
    made = served()
    made.steps[10] = replace(made.steps[10], wall_ns=10**8)
    assert build_report(made, slowest=1).slowest[0].requests == [1, 2]
    assert "1 generated, 6 of a prompt" in text_of(made, slowest=1)


def test_drafting_is_a_part_of_a_token_but_not_of_the_main_models_rates():
    peaks = Peaks(threads=1, gb_s=2, gflop_s=100, integer_gop_s=100)
    made = stream([server_step(0, 40, [Span(1, 9, 1, 1, True)], [5, 5, 30])], peaks=peaks)
    report = build_report(made)
    assert (report.decode.tok_s, report.decode.forward_tok_s, report.decode.gb_s) == approx((25, 100, 1))
    assert report.roofline.efficiency == approx(0.5)
    assert ["draft", "30.0", "75.0%"] in [line.split()[:3] for line in text_of(made).splitlines()]


def test_the_source_has_the_engines_version():
    assert build_report(stream([], engine=EngineInfo(name="llama.cpp", version="ggml 9"))).source.version == "ggml 9"


def test_a_trace_has_overlapping_requests_on_separate_tracks():
    events = json.loads("".join(trace.export(build_report(served()), served())))["traceEvents"]
    first, second = (event for event in events if event.get("cat") == "request")
    assert (first["dur"], second["dur"]) == (160_000, 60_000)
    assert first["tid"] != second["tid"]


def test_diff_names_stages_that_slowed_alike_and_the_flags_that_differ():
    after = prompts([20, 20, 1])
    after.models[0] = replace(after.models[0], flags={"-ub": "8"})
    result = compare(prompts([5, 5, 1]), after, 0.05, 0.2)
    assert {stage.name for stage in result.stages if stage.verdict == "slower"} == {"ffn_up", "ffn_down"}
    assert [(row.name, row.a, row.b) for row in result.differences] == [("-ub", "not given", "8")]


def test_shared_passes_are_not_grouped_by_their_oldest_request():
    oldest = [0] * 76 + [1, 2, 3, 4]
    steps = [server_step(0, 10, [Span(run, 9, 1, 1, True), Span(9, 9, 1, 1, True)], None) for run in oldest]
    assert [len(piece) for piece in samples(steps, "decode")] == [10] * 8


def test_the_footnote_of_the_star_comes_only_with_a_star():
    report = build_report(prompts([5, 5, 0]))
    brief = as_text(profile.document(report, full=False), to_terminal=False)
    assert "*" not in brief
    full = as_text(profile.document(report), to_terminal=False)
    assert "bytes*" in full
    assert profile.COUNTED in full


def test_a_servers_cache_is_called_allocated_however_little_is_filled():
    made = prompts([5, 5, 0])
    made.readings = [Reading(at_ns=1, since_ns=1, model=1, process=Counters(state_bytes=189_000_000))]
    assert "189 MB allocated" in text_of(made)


def test_without_peaks_there_is_no_empty_column_for_the_roof():
    made = prompts([5, 5, 0])
    made.header = replace(made.header, peaks=None)
    largest = text_of(made).partition("Largest stages of prefill\n")[2]
    assert largest.splitlines()[0].split() == ["stage", "ms/tok", "share", "GB/s"]
