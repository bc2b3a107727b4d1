"""--steps, and the warning before a huge trace."""

import json

import pytest
from msgspec.structs import replace

import llmtop
from llmtop.engine.records.excerpt import excerpt
from llmtop.engine.records.steps import SETUP_PHASES, Changes
from llmtop.exports.trace import estimate_bytes
from llmtop.output import export_size
from tests import synthetic
from tests.helpers import refusal, run


@pytest.fixture
def saved(tmp_path):
    return synthetic.save(tmp_path / "run.json", synthetic.recording())


@pytest.mark.parametrize(("steps", "part"), [("3-7", slice(2, 7)), ("4", slice(3, 4)), ("90-", slice(89, None))])
def test_a_trace_holds_just_the_steps_of_the_range(saved, steps, part):
    measured = [step for step in synthetic.recording().steps if step.phase not in SETUP_PHASES]
    events = json.loads(run("profile", saved, "--steps", steps, "--format", "trace").stdout)["traceEvents"]
    starts = [round(event["ts"] * 1000) for event in events if event["ph"] == "i"]
    assert starts == [step.start_ns for step in measured[part]]


def test_a_csv_covers_only_the_range(saved):
    lines = run("profile", saved, "--steps", "2-3", "--format", "csv").stdout
    assert "decode" in lines
    assert "prefill" not in lines


@pytest.mark.parametrize("steps", ["0-3", "5-2", "a-b", "-3", ""])
def test_a_bad_range_is_refused(saved, steps):
    assert "no range" in refusal("profile", saved, f"--steps={steps}", "--format", "trace")


def test_a_range_needs_steps_and_a_format_of_steps(saved):
    assert "no step 9,000" in refusal("profile", saved, "--steps", "9000-", "--format", "trace")
    assert "is for a trace" in refusal("profile", saved, "--steps", "1-2")


def test_an_excerpt_keeps_earlier_changes_and_the_requests_of_its_time():
    recording = synthetic.served()
    recording.steps[1].changes = Changes(settings=replace(recording.header.settings, threads=7))
    part = excerpt(recording, 4, 6)  # from 30 to 60 ms; the second request arrives at 100
    assert part.header_of(1).settings.threads == 7
    assert [request.id for request in part.requests] == [1]
    assert [reading.at_ns for reading in part.readings] == [50 * synthetic.MS]


@pytest.mark.parametrize("make", [synthetic.recording, synthetic.served])
def test_the_estimate_is_near_the_real_size(make, tmp_path):
    llmtop.profile(make()).save(tmp_path / "a.trace.json")
    assert estimate_bytes(make(), "all") == pytest.approx((tmp_path / "a.trace.json").stat().st_size, rel=0.1)


def test_only_a_huge_trace_is_warned_of(monkeypatch, capsys, tmp_path):
    report = llmtop.profile(synthetic.recording())
    monkeypatch.setattr(export_size, "HUGE_TRACE_BYTES", 50_000)
    report.save(tmp_path / "part.trace.json", steps="1-5")
    assert capsys.readouterr().err == ""
    report.save(tmp_path / "all.trace.json")
    assert "will take about" in capsys.readouterr().err
