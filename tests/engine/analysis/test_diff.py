import numpy as np
import pytest
from msgspec.structs import replace

from engine.analysis.diff import compare, shared_partition
from engine.analysis.intervals import margin_of_difference
from engine.errors import InputError
from engine.records.stages import Stage
from tests.synthetic import HEADER, recording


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
