"""The gate of `diff` on a simulated machine whose speed drifts, and the fixed work that measures the drift."""

import math
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

import llmtop
from llmtop.engine.analysis.diff import compare
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.steps import Yardstick
from tests.helpers import run, run_json
from tests.synthetic import HEADER, recording, save, served, with_slower_phase


def profiled(seed, *, slowdown=1.0, machine=1.0, felt=1.0, runs=20, scatter=0.02, work="paper", **changed):
    """Simulates a profile. The machine's time is `machine` times a slow wave, and the model feels it to a power."""
    random = np.random.default_rng([seed, 1])
    start = random.uniform(0, math.tau)
    paces = [machine * (1 + 0.05 * math.sin(start + moment / 12)) for moment in range(2 * runs)]
    made = recording(runs, 4, scale=slowdown, noise=scatter, seed=seed, **changed)
    for step in made.steps:
        factor = paces[2 * step.run + 1] ** felt
        step.wall_ns = round(step.wall_ns * factor)
        step.stage_ns = (step.stage_ns * factor).astype(np.int64)
        if step.phase == "prefill":
            wall_ns = 50e6 * paces[2 * step.run] * (1 + scatter * random.standard_normal())
            step.yardstick = Yardstick(work=work, wall_ns=round(wall_ns))
    return made


def outcomes(slowdown):
    """Counts the outcomes of 20 pairs, between whose sides the machine drifts by up to 8%."""
    drifts = np.random.default_rng(0).uniform(0.92, 1.08, 20)
    return Counter(
        compare(profiled(2 * pair), profiled(2 * pair + 1, slowdown=slowdown, machine=drift), 0.05).outcome
        for pair, drift in enumerate(drifts)
    )


def test_a_uniform_slowdown_of_15_percent_is_caught_on_a_drifting_machine():
    assert outcomes(1.15) == {"failed": 20}


def test_identical_pairs_pass_on_a_drifting_machine():
    counts = outcomes(1)
    assert counts["passed"] >= 19 and not counts["failed"]


def test_a_slowdown_is_caught_although_a_faster_machine_hides_it():
    result = compare(profiled(0), profiled(1, slowdown=1.19, machine=1 / 1.19), 0.05)
    assert (result.outcome, result.ratio) == ("failed", pytest.approx(1.19, rel=0.02))
    assert result.measured_drift == pytest.approx(1 / 1.19, rel=0.08)


@pytest.mark.parametrize("machine", [1.15, 1.3, 2])
def test_a_drift_that_the_model_did_not_feel_excuses_no_slowdown(machine):
    assert compare(profiled(0, felt=0), profiled(1, slowdown=1.15, machine=machine, felt=0), 0.05).outcome != "passed"


@pytest.mark.parametrize("machine", [0.5, 2])
def test_a_large_drift_leaves_identical_sides_undecided(machine):
    assert compare(profiled(0), profiled(1, machine=machine), 0.05).outcome == "undecided"


def test_runs_that_scatter_too_much_are_undecided(tmp_path):
    files = [save(tmp_path / f"{seed}.json", profiled(seed, runs=5, scatter=0.1)) for seed in (0, 1)]
    assert " may be up to " in run("diff", *files, "--fail-on-regression", 5, "--format", "json", code=4).stderr


@pytest.mark.parametrize(
    "other",
    [{"work": "another"}, {"machine_info": replace(HEADER.machine, processor="another")}, {"runs": 4}],
    ids=["work", "processor", "few runs"],
)
def test_fixed_work_that_cannot_be_compared_decides_nothing(other):
    other = dict(other)
    header = replace(HEADER, machine=other.pop("machine_info", HEADER.machine))
    result = compare(profiled(0), profiled(1, header=header, **other), 0.05)
    assert (result.outcome, result.measured_drift) == ("undecided", None)


@pytest.mark.parametrize("scale", [0.5, 1, 1.19])
def test_recordings_without_fixed_work_never_pass_by_default(tmp_path, scale):
    files = save(tmp_path / "a.json", recording()), save(tmp_path / "b.json", recording(scale=scale))
    text = run("diff", *files, "--fail-on-regression", 5, code=4).stdout
    assert "Gate undecided: the machine's drift was not measured" in text and "passed" not in text
    assert run_json("diff", *files)["outcome"] == "undecided"


def test_a_server_is_undecided_unless_it_is_grossly_slower():
    made = served()
    slow = Recording(made.header, with_slower_phase(made, "decode", 10).steps, models=made.models)
    assert [llmtop.diff(made, other).outcome for other in (made, slow)] == ["undecided", "failed"]


def test_a_given_drift_is_allowed_beyond_the_measured_one():
    unmeasured = recording(), recording()
    assert [llmtop.diff(*unmeasured, drift=drift).outcome for drift in (0.02, 0.2)] == ["passed", "undecided"]
    sides = profiled(0), profiled(1, slowdown=1.15)
    assert [llmtop.diff(*sides, drift=drift).outcome for drift in (0, 0.2)] == ["failed", "undecided"]


def test_a_prefill_that_ran_once_is_not_cleared():
    assert llmtop.diff(recording(1), recording(1), drift=0).outcome == "undecided"


def test_a_phase_that_one_side_lacks_is_not_cleared():
    only_decode = Recording(HEADER, [step for step in recording().steps if step.phase == "decode"])
    result = llmtop.diff(recording(), only_decode, drift=0)
    assert (result.outcome, result.unmatched_phases) == ("undecided", ["prefill"])


def test_a_profile_records_the_same_work_whatever_its_settings(tiny, family, tmp_path):
    a, b = tmp_path / "a.json", tmp_path / "b.json"
    report = llmtop.profile(tiny, threads=1, tokens=2, runs=5, record=a)
    llmtop.profile(family("qwen3"), threads=2, tokens=3, runs=5, kernels="reference", record=b, redact=True)
    timed = [(step.run, step.phase) for step in llmtop.load(a).steps if step.yardstick]
    assert timed == [(number, "prefill") for number in range(5)]
    assert llmtop.diff(a, b).measured_drift > 0
    # The work's matrix of 256 MiB is not in the model's memory.
    assert report.memory.peak_rss_mb < llmtop.profile(tiny, threads=1, tokens=2).memory.peak_rss_mb + 128
