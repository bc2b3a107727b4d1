"""Several sequences, models and devices. Every figure is worked out by hand."""

import json

import numpy as np
import pytest
from msgspec.structs import replace
from pytest import approx

from llmtop.engine.analysis.report import build_report
from llmtop.engine.common.errors import InputError
from llmtop.engine.records.bookkeeper import book_afterwards
from llmtop.engine.records.descriptions import ModelInfo
from llmtop.engine.records.header import ModelLoaded
from llmtop.engine.records.reader import read_recording
from llmtop.engine.records.readings import Counters, DeviceCounters, Reading, ServerCounters
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.requests import Request
from llmtop.engine.records.stages import Amount, Cost, Stage
from llmtop.engine.records.steps import Span
from tests.helpers import DATA, run
from tests.synthetic import MS, SERVER_HEADER, recording, save, served, server_step

ATTENTION = Stage("attn_core", "attn", 0, cost=Cost(Amount(per_position=1), Amount(per_position=2)))
HEAD = Stage("output", "head", matmul=True, cost=Cost(Amount(1000), Amount(per_output=200)))


def report_of(stages, *steps, **records):
    model = ModelLoaded(id=1, description=ModelInfo(name="paper"), stages=stages)
    return build_report(Recording(SERVER_HEADER, list(steps), models=[model], **records))


def test_a_mixed_pass_is_reported_whole():
    spans = [Span(1, 100, 1, 1, True), Span(2, 50, 1, 1, True), Span(3, 0, 30, 0, False)]
    report = report_of([ATTENTION, HEAD], server_step(0, 40, spans, [10, 20]))
    mixed = report.other_phases["mixed"]
    assert (mixed.tokens, mixed.generated_tokens, mixed.passes, mixed.tok_s) == (32, 2, 1, approx(800))
    assert (mixed.first_position, mixed.last_position) == (0, 100)
    assert report.decode.tok_s is None and report.prefill.tok_s is None
    head, attention = report.stages
    assert (head.share, attention.share, report.unattributed_share) == approx((0.5, 0.25, 0.25))
    assert attention.bytes_per_token * 32 == approx(101 + 51 + 30)
    assert attention.macs_per_token * 32 == approx(101 + 51 + sum(range(1, 31)))
    assert head.macs_per_token * 32 == approx(2 * 100)


def test_each_sequence_attends_to_its_own_positions():
    spans = [Span(request, 1000, 1, 1, True) for request in range(4)]
    report = report_of([ATTENTION], server_step(0, 10, spans, [5]))
    (attention,) = report.stages
    assert (attention.bytes_per_token * 4, attention.macs_per_token * 4) == (4004, 4004)
    assert report.decode.tok_s == approx(400)


@pytest.mark.parametrize(
    ("milliseconds", "shares", "unattributed"),
    [([99, 99], [0.99, 0.99], 0.01), ([30, 60], [0.3, 0.6], 0.1), ([90, 40], [0.9, 0.4], 0.1)],
)
def test_devices_may_overlap(milliseconds, shares, unattributed):
    stages = [ATTENTION, replace(HEAD, device="CUDA0")]
    report = report_of(stages, server_step(0, 100, [Span(1, 9, 1, 1, True)], milliseconds))
    assert report.unattributed_share == approx(unattributed)
    assert {device.name: device.share for device in report.devices} == approx({"CPU": shares[0], "CUDA0": shares[1]})


def test_a_record_of_an_unknown_kind_is_passed_over(tmp_path):
    made = recording(runs=1, tokens=4)
    path = save(tmp_path / "run.json", made)
    strangers = ',{"kind":"weather","wall_ns":"long"}\n,{"note":"no kind at all"}\n]}'
    path.write_text(path.read_text().replace("\n]}", "\n" + strangers))
    assert len(json.loads(path.read_text())["steps"]) == 7
    opened = read_recording(path)
    assert (len(opened.steps), opened.warnings, build_report(opened).decode.tok_s) == (5, [], approx(100))


def test_latency_and_throughput_come_from_requests():
    first = Request(id=1, arrived_ns=0, first_token_ns=100 * MS, prompt_tokens=30, cached_tokens=10)
    requests = [
        first,
        replace(first, ended_ns=500 * MS, generated_tokens=21),
        replace(first, id=2, arrived_ns=200 * MS, first_token_ns=500 * MS, ended_ns=600 * MS, generated_tokens=3),
        replace(first, id=3, arrived_ns=5000 * MS, first_token_ns=5200 * MS, ended_ns=5200 * MS, generated_tokens=1),
        Request(id=4, arrived_ns=5100 * MS, prompt_tokens=999),
    ]
    readings = [Reading(at_ns=0, server=ServerCounters(queued=queued)) for queued in (0, 3, 1)]
    report = report_of([], requests=requests, readings=readings)
    serving = report.serving
    assert (serving.requests, serving.prompt_tokens, serving.cached_tokens, serving.most_queued) == (3, 90, 30, 3)
    assert (serving.generated_tokens, serving.output_tok_s) == (25, approx(25 / 0.8))
    assert (serving.ttft_ms.p50, serving.ttft_ms.p99, report.ttft_ms) == (200, 300, 200)
    assert (serving.tpot_ms.p50, serving.tpot_ms.p99) == (20, 50)


def test_readings_give_memory_power_and_lost_passes():
    device = DeviceCounters(name="CUDA0", weight_bytes=2_000_000, watts=100, joules=3)
    process = Counters(rss=5_000_000, major_faults=2)
    reading = Reading(at_ns=10**9, since_ns=10**9, process=process, devices=[device], dropped_passes=4)
    steps = [server_step(0, 10, [Span(1, 9, 1, 1, True)], times) for times in ([5], None)]
    report = report_of([ATTENTION], *steps, readings=[reading, reading])
    assert (report.passes.total, report.passes.attributed, report.passes.dropped) == (10, 1, 8)
    assert (report.memory.rss_mb, report.memory.major_faults) == (5, 4)
    gpu = report.devices[1]
    assert (gpu.name, gpu.share, gpu.weights_mb, gpu.watts, gpu.joules_per_token) == ("CUDA0", 0, 2, 100, 3)


def test_the_main_model_stands_for_the_report():
    report = build_report(served())
    assert (report.model.name, report.decode.tokens, report.source.kind) == ("paper", 19, "probe")
    assert [(row.name, row.role, row.passes) for row in report.models] == [("paper", "main", 16), ("slip", "draft", 40)]
    assert [stage.name for stage in report.models[1].stages] == ["output"]


def test_version_2_is_written_and_read_again(tmp_path):
    made = served()
    path = save(tmp_path / "run.json", made)
    raw = json.loads(path.read_text())
    assert raw["version"] == 2 and {record["kind"] for record in raw["records"]} == {
        "model",
        "step",
        "request",
        "reading",
    }
    book_afterwards(made)
    assert build_report(read_recording(path)) == build_report(made)
    path.write_text(json.dumps(raw, indent=1))
    book_afterwards(made)
    assert build_report(read_recording(path)) == build_report(made)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": 7}, "model 7 was never loaded"),
        ({"tokens": 99}, "spans do not add up"),
        ({"stage_ns": np.array([1, 2])}, "needs a time for each"),
    ],
)
def test_a_step_must_fit_its_model(tmp_path, change, cause):
    made = served()
    made.steps[0] = replace(made.steps[0], **change)
    with pytest.raises(InputError, match=cause):
        read_recording(save(tmp_path / "run.json", made))


@pytest.mark.parametrize("form", ["text", "json", "csv", "markdown", "flamegraph", "trace"])
def test_every_export_takes_version_2(form):
    assert "ffn" in run("profile", DATA / "recording-v2.json", "--format", form).stdout
