import numpy as np
import pytest
from msgspec.structs import replace
from pytest import approx

from llmtop.engine.analysis.gates import GATES, apply_gates
from llmtop.engine.analysis.intervals import student_t
from llmtop.engine.analysis.report import build_report
from llmtop.engine.analysis.totals import Totals
from llmtop.engine.records.readings import Counters, SystemLoad
from llmtop.engine.records.stages import Amount, Cost, Stage
from llmtop.engine.records.steps import Changes, Step
from tests.synthetic import HEADER, recording


def test_speeds_and_stages():
    report = build_report(recording())
    rows = {row.name: row for row in report.stages}
    assert (report.decode.tokens, report.decode.first_position, report.decode.last_position) == (100, 8, 27)
    assert (report.decode.tok_s, report.decode.forward_tok_s) == approx((100, 1000 / 9.9))
    assert (report.prefill.tok_s, report.ttft_ms) == approx((8000 / 39.3, 39.4))
    up = rows["ffn_up"]
    assert (up.calls, up.ms_per_token, up.share, up.gb_s, up.gflop_s, up.ns_per_weight) == approx(
        (200, 5, 0.5, 10, 20, 0.1)
    )
    assert (up.bound, up.bytes_per_token, up.efficiency) == ("memory", 50e6, approx(10 / 12))
    assert rows["attn_core"].bytes_per_token == approx(2 * 1000 * np.mean(range(9, 29)))
    assert report.unattributed_share == approx(0.01)
    assert sum(row.share for row in report.decode.groups) == approx(0.99)
    assert (report.roofline.ceiling_tok_s, report.roofline.grade) == (approx(12e9 / 90.037e6), "B")
    assert report.memory.peak_rss_mb == 250


def test_percentiles_are_samples_and_say_when_they_are_too_few():
    made = recording(runs=1, tokens=40)
    for number, step in enumerate(made.steps[1:], 1):
        step.wall_ns = 10_000_000 + number * 1_000_000
    latency = build_report(made).decode.latency_ms
    assert (latency.min, latency.p50, latency.p95, latency.p99, latency.too_few_for) == (11, 30, 48, 50, ["p99"])


def test_a_window_limits_the_positions_counted():
    stage = Stage("attn_core", "attn", 0, cost=Cost(Amount(per_position=1), Amount(per_position=1), window=5))
    step = replace(recording().steps[0], position=2, tokens=6, stage_ns=np.array([1]))
    totals = Totals([stage], [step])
    assert (totals.bytes[0], totals.flops[0]) == (8, 3 + 4 + 5 + 5 + 5 + 5)


def test_the_roofline_names_the_devices_that_have_no_roof():
    stages = [stage if stage.layer is None else replace(stage, device=f"RPC{stage.layer}") for stage in HEADER.stages]
    roofline = build_report(recording(stages=stages)).roofline
    assert roofline.note.startswith("Stages ran on RPC0, RPC1, to which the processor's roofs do not apply.")
    assert roofline.efficiency is None


def test_efficiency_is_never_clamped():
    assert "Above 100%" in build_report(recording(scale=0.5)).roofline.note
    cached = build_report(recording(scale=0.5, machine=replace(HEADER.machine, cache_bytes=1 << 30))).roofline
    assert cached.fits_in_cache and cached.efficiency == approx(1.5, abs=0.01)


def test_gpu_stages_are_not_held_against_the_processor():
    report = build_report(recording(stages=[replace(s, device="CUDA0") if s.matmul else s for s in HEADER.stages]))
    assert report.roofline.efficiency is None and report.stages[0].efficiency is None


def test_a_slow_token_and_a_slow_layer_are_explained():
    made = recording()
    made.steps[30].stage_ns[4] += 50_000_000
    made.steps[30].wall_ns += 50_000_000
    (slow,) = build_report(made, slowest=1).slowest
    assert (slow.run, slow.stage, slow.stage_extra_ms, slow.times_median) == (1, "attn_q", approx(50), approx(6))
    for step in made.steps:
        step.stage_ns[4] += 1_000_000
        step.wall_ns += 1_000_000
    assert build_report(made, "attn").decode.layers[1].outlier


def test_figures_of_different_settings_are_not_mixed():
    made = recording(runs=1, tokens=10, scale=2)
    later = recording(runs=1, tokens=30).steps
    later[0].changes = Changes(replace(HEADER.settings, threads=4))
    made.steps += later
    report = build_report(made)
    assert (report.threads, report.decode.tok_s, report.roofline.peak_gb_s) == (4, approx(100), None)


def test_where_tracing_is_dear_speeds_come_from_untraced_steps():
    made = recording(engine=replace(HEADER.engine, tracing_is_free=False))
    for step in made.steps[::2]:
        step.stage_ns, step.wall_ns = None, 8_000_000
    report = build_report(made)
    assert (report.decode.tok_s, report.overhead_share) == approx((125, 0.2))


def test_gates():
    report = build_report(recording())
    apply_gates(report, {"throughput": 99, "p50": 10.1, "memory": 249})
    assert [gate.passed for gate in report.assertions] == [True, True, False] and not report.passed
    empty = build_report(recording(runs=0))
    apply_gates(empty, dict.fromkeys(GATES, 1e9))
    assert [(gate.actual, gate.passed) for gate in empty.assertions] == [(None, False)] * len(GATES)


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 63.657), (4, 4.604), (30, 2.750), (1000, 2.581)])
def test_students_t(freedom, tabled):
    assert student_t(freedom) == approx(tabled, rel=1e-3)


CASES = {
    "bandwidth": ({}, {"scale": 3}),
    "large_head": ({"times": {"output": 4}}, {}),
    "attention_at_depth": ({"times": {"attn_core": 6}}, {}),
    "paging": (
        {"extras": {"counters": Counters(major_faults=40)}},
        {"extras": {"counters": Counters(minor_faults=400)}},
    ),
    "busy_machine": tuple(
        {"extras": {"surroundings": SystemLoad(core_load=[1] * cores, others_load=1)}} for cores in (2, 8)
    ),
    "too_many_threads": ({"settings": replace(HEADER.settings, threads=4)}, {}),
    "under_the_roof": ({"times": {"attn_q": 5}}, {}),
    "slow_build": ({"engine": replace(HEADER.engine, missing_instructions=("AVX2",))}, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_finding_appears_only_where_it_holds(name):
    found, not_found = (build_report(recording(**case)).findings for case in CASES[name])
    assert name in [finding.name for finding in found]
    assert name not in [finding.name for finding in not_found]
    assert [finding.gain for finding in found] == sorted((finding.gain for finding in found), reverse=True)


@pytest.mark.parametrize(
    ("main_type", "advice"),
    [("F32", "Open the model with :Q8_0 after its name."), ("Q8_0", "Try a smaller model or faster memory.")],
)
def test_whisper_gets_advice_that_works_for_it(main_type, advice):
    model = replace(HEADER.model, architecture="whisper", types={main_type: 1000})
    findings = build_report(recording(times={"output": 4}, model=model)).findings
    advised = {finding.name: finding.advice for finding in findings}
    assert advised["large_head"] == advised["bandwidth"] == advice


@pytest.mark.parametrize(("scale", "is_said"), [(1, False), (0.2, True)])
def test_more_than_the_peak_bandwidth_is_explained(scale, is_said):
    (finding,) = (each for each in build_report(recording(scale=scale)).findings if each.name == "bandwidth")
    assert ("the peak is stale" in finding.evidence) == is_said


def test_the_distance_to_the_limit_is_booked_to_its_causes():
    """Three matrices read at 8 GB/s after 10 µs each, on a machine of 10 GB/s. One token of ten stalls for 1 ms."""
    sizes = (10**6, 2 * 10**6, 5 * 10**6)
    stages = [Stage(f"ffn_{size}", "mlp", 0, matmul=True, cost=Cost(Amount(size))) for size in sizes]
    stages += [Stage("residual", "other", 0, cost=Cost(Amount(per_token=10**6))), Stage("sample", "sample")]
    made = recording()
    made.header = replace(made.header, stages=stages, peaks=replace(made.header.peaks, gb_s=10))
    made.steps = []
    for position in range(10):
        stage_ns = np.array([*(10_000 + size // 8 for size in sizes), 20_000, 50_000])
        stage_ns[0] += 10**6 * (position == 3)
        times = {"start_ns": position * 10**7, "wall_ns": int(stage_ns.sum()), "stage_ns": stage_ns}
        made.steps.append(Step(run=0, phase="decode", position=position, tokens=1, **times))
    report = build_report(made)
    token_us = 1000 + 30 + 20 + 50 + 100
    assert report.roofline.efficiency == approx(800 / token_us)
    expected_us = {"arithmetic": 200, "small_calls": 50, "waits": 100, "outside_the_model": 50}
    assert report.roofline.distance == approx({part: us / token_us for part, us in expected_us.items()})
    assert next(row for row in report.stages if row.name == "residual").efficiency is None  # It reads no memory.
