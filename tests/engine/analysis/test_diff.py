import numpy as np
import pytest
from msgspec.structs import replace

from llmtop.engine.analysis.diff import compare, shared_partition
from llmtop.engine.analysis.intervals import margin_of_difference
from llmtop.engine.common.errors import InputError
from llmtop.engine.records.recording import Recording
from llmtop.engine.records.stages import Stage
from llmtop.exports.diff import last_line
from tests.helpers import run
from tests.synthetic import HEADER, recording, save, served, with_slower_phase


def diff(drift=0.2, **b):
    return compare(recording(noise=0.01), recording(**{"noise": 0.01, "seed": 1} | b), 0.05, drift)


@pytest.mark.parametrize(
    ("scale", "drift", "verdict"),
    [(2, 0.2, "slower"), (0.5, 0.2, "faster"), (1.15, 0.2, "inconclusive"), (1.15, 0, "slower"), (1, 0, "no change")],
)
def test_verdicts(scale, drift, verdict):
    result = diff(drift, scale=scale)
    assert (result.verdict, result.ratio) == (verdict, pytest.approx(scale, rel=0.03))
    assert {stage.verdict for stage in result.stages} == {"no change"}
    assert result.smallest_detectable_change >= max(drift, 0.05)


@pytest.mark.parametrize("scale", [0.9, 1, 1.7])
def test_a_delay_in_one_stage_is_blamed_on_it_alone_whatever_the_drift(scale):
    result = diff(times={"attn_q": 1.5}, scale=scale)
    assert [(s.name, s.verdict) for s in result.stages if s.verdict in ("slower", "faster")] == [("attn_q", "slower")]
    assert result.regressed


def test_a_stage_that_got_faster_does_not_make_the_others_slower():
    result = diff(times={"ffn_up": 1.0})
    assert not result.regressed and (result.stages[0].name, result.stages[0].verdict) == ("ffn_up", "faster")


def test_a_share_that_only_made_room_for_another_stage_is_no_evidence():
    slow_attention = recording(noise=0.01, times={"attn_q": 10.0})
    mended = recording(noise=0.01, seed=1, times={"attn_core": 0.46})
    stages = compare(slow_attention, mended, 0.05, 0.2).stages
    assert [(s.name, s.verdict) for s in stages if s.verdict in ("slower", "faster")] == [("attn_q", "faster")]


def test_a_share_that_another_stage_only_pushed_aside_is_no_evidence_either():
    before = recording(noise=0.01, times={"attn_core": 0.46})
    slow_attention = recording(noise=0.01, seed=1, times={"attn_q": 10.0})
    stages = compare(before, slow_attention, 0.05, 0.2).stages
    assert [(s.name, s.verdict) for s in stages if s.verdict in ("slower", "faster")] == [("attn_q", "slower")]


def test_differences_in_the_setup_are_listed():
    (difference,) = diff(settings=replace(HEADER.settings, threads=1)).differences
    assert (difference.name, difference.a, difference.b) == ("threads", "2", "1")


def test_fused_stages_are_summed_to_the_shared_partition():
    fused = [Stage("qk", "attn", parts=("q", "k")), Stage("v", "attn"), Stage("o", "attn")]
    other = [Stage("q", "attn"), Stage("kv", "attn", parts=("k", "v")), Stage("o", "attn")]
    partition = shared_partition(fused, other)
    assert len({partition[name] for name in ("qk", "v", "q", "kv")}) == 1 and partition["o"] == "o"


def test_a_recording_without_tokens_is_refused():
    with pytest.raises(InputError, match="no decoded token"):
        diff(tokens=0)


def test_a_side_that_does_not_vary_leaves_the_other_all_its_degrees_of_freedom():
    t_for_seven = 3.4995  # from a table of Student's t, two-sided at 99%
    for samples in np.random.default_rng(0).random((100, 8)):
        expected = t_for_seven * samples.std(ddof=1) / 8**0.5
        assert margin_of_difference([0.0] * 5, samples.tolist()) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("runs", [1, 2, 5])
def test_a_prefill_that_is_ten_times_slower_fails_however_few_the_runs(runs):
    before = recording(runs, noise=0.05)
    after = with_slower_phase(recording(runs, noise=0.05, seed=1), "prefill", 10)
    assert compare(before, after, 0.05, 0.2).regressed
    reverse = compare(after, before, 0.05, 0.2)
    assert reverse.phases == {"prefill": "faster"} and not reverse.regressed


@pytest.mark.parametrize("runs", [1, 5])
@pytest.mark.parametrize("drift", [0, 0.2])
def test_the_smallest_detectable_change_is_where_a_phase_begins_to_fail(runs, drift):
    before = recording(runs, noise=0.05)
    unchanged = compare(before, recording(runs, noise=0.05, seed=1), 0.05, drift)
    for index, phase in enumerate(unchanged.phase_changes):
        limit = (1 + phase.smallest_detectable_change) / phase.ratio
        for factor, is_slower in ((0.99, False), (1.01, True)):
            result = compare(before, recording(runs, noise=0.05, seed=1, scale=limit * factor), 0.05, drift)
            assert (result.phase_changes[index].verdict == "slower") == is_slower


def test_the_last_line_says_whether_the_gate_passed_and_what_it_could_see(tmp_path):
    files = save(tmp_path / "a.json", recording()), save(tmp_path / "b.json", recording(scale=1.1))
    gate = "diff", *files, "--fail-on-regression", 5
    passed = "Gate passed. Smallest detectable slowdown: decode 15%, prefill 15%."
    lenient = "diff", *files, "--fail-on-regression", 15, "--drift", 2
    assert run(*lenient).stdout.splitlines()[-1].strip() == passed
    assert run(*lenient, "--format", "json").stderr == passed + "\n"
    failed = "Gate failed: B is slower in decode, prefill. Smallest detectable slowdown: decode 5%, prefill 5%."
    assert run(*gate, "--drift", 0, code=1).stdout.splitlines()[-1].strip() == failed


def test_the_report_begins_with_the_stage_that_changed(tmp_path):
    files = save(tmp_path / "a.json", recording()), save(tmp_path / "b.json", recording(times={"attn_q": 50.0}))
    opening = " ".join(run("diff", *files).stdout.partition("\n\n")[0].split())
    # A token of 10 ms gains 98.
    assert opening.startswith("decode B is slower. It takes 10.80× the time of A. attn_q goes from 2.00 to 100 ms.")


def test_a_stage_that_doubled_with_its_phase_is_not_called_unchanged(tmp_path):
    files = save(tmp_path / "a.json", recording()), save(tmp_path / "b.json", recording(scale=2))
    text = run("diff", *files).stdout
    assert "same share" in text
    assert "no change" not in text


def test_no_drift_and_twenty_runs_catch_a_tenth_among_runs_that_scatter_by_four_percent():
    for seed in range(0, 20, 2):
        before = recording(20, 4, noise=0.04, seed=seed)
        assert compare(before, recording(20, 4, noise=0.04, seed=seed + 1, scale=1.1), 0.05, 0).regressed
        assert not compare(before, recording(20, 4, noise=0.04, seed=seed + 1), 0.05, 0).regressed


def server(change):
    """Returns the served recording with each step changed, or left out where `change` gives None."""
    made = served()
    steps = [step for step in map(change, made.steps) if step]
    return Recording(made.header, steps, models=made.models, requests=made.requests, readings=made.readings)


def slowed(step):
    stage_ns = None if step.stage_ns is None else step.stage_ns * 10
    return replace(step, wall_ns=step.wall_ns * 10, stage_ns=stage_ns)


@pytest.mark.parametrize("phase", ["prefill", "decode", "mixed"])
def test_each_phase_of_a_server_counts(phase):
    result = compare(served(), server(lambda step: slowed(step) if step.phase == phase else step), 0.05, 0.2)
    slower = [(change.name, change.ratio) for change in result.phase_changes if change.verdict == "slower"]
    assert slower == [(phase, pytest.approx(10))] and result.regressed


def test_a_draft_model_is_not_taken_for_the_main_one():
    result = compare(served(), server(lambda step: slowed(step) if step.model == 2 else step), 0.05, 0.2)
    assert result.ratio == 1 and not result.regressed


def test_recordings_with_only_prompts_are_compared_by_prefill():
    result = compare(recording(tokens=0), recording(tokens=0, times={"attn_q": 2}), 0.05, 0.2)
    assert "slower in prefill, attn_q (prefill)." in last_line(result, is_gate=True)
    before = server(lambda step: step if step.phase == "prefill" else None)
    after = server(lambda step: slowed(step) if step.phase == "prefill" else None)
    assert compare(before, after, 0.05, 0.2).ratio == pytest.approx(10)


def test_a_recording_without_stage_times_is_compared_by_phase():
    result = compare(served(), server(lambda step: replace(slowed(step), stage_ns=None)), 0.05, 0.2)
    assert (result.ratio, result.stages, result.regressed) == (pytest.approx(10), [], True)
    assert "no stage times" in result.notes[-1]


def test_a_server_whose_passes_were_not_seen_is_compared_by_requests():
    made = served()
    late = [replace(each, ended_ns=4 * each.ended_ns - 3 * each.first_token_ns) for each in made.requests]
    result = compare(made, Recording(made.header, [], models=made.models, requests=late), 0.05, 0.2)
    assert [(phase.name, phase.ratio) for phase in result.phase_changes[:2]] == [("decode", 4), ("prefill", 1)]
    assert result.regressed
    with pytest.raises(InputError, match="second recording has no timed pass"):
        compare(made, Recording(made.header, []), 0.05, 0.2)
