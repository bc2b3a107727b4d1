"""What `bench` says in words agrees with its table."""

import signal
import sys

import pytest

from llmtop.engine.analysis.intervals import TimeRatio
from llmtop.engine.bench import benchmark
from llmtop.engine.bench.benchmark import Method, collect_results, run_benchmark
from llmtop.engine.bench.benchmark_format import Benchmark, Gate
from llmtop.engine.bench.cells import Sample
from llmtop.engine.bench.experiment import Experiment
from llmtop.engine.bench.gate import gate, prefill_ratio, take_turns
from llmtop.engine.bench.interval_text import interval_text
from llmtop.engine.bench.plan import BenchPlan, make_cells
from llmtop.engine.bench.recommendation import recommend
from llmtop.engine.bench.sweeps import sweeps
from llmtop.engine.common.progress import silent
from llmtop.engine.common.settings import Load
from llmtop.engine.machine.facts import this_machine
from llmtop.exports.bench import document
from llmtop.exports.bench_gate import gate_line
from llmtop.exports.plain import as_text


def measured(speeds_by_cell, binaries=(), **values):
    cells = make_cells(BenchPlan(models=["a"], binaries=binaries, values=values))
    for cell, speeds in zip(cells, speeds_by_cell, strict=True):
        cell.samples = [Sample(speed, None, stage_ms={"ffn_up": 1000 / speed}) for speed in speeds]
    return cells


def report(cells):
    result = Benchmark(results=collect_results(cells, {}), machine=this_machine(), sweeps=list(sweeps(cells)))
    result.recommendation = recommend(cells)
    return as_text(document(result, cells), to_terminal=False)


def test_a_clearly_slower_cell_is_named_although_the_fastest_two_tie():
    text = report(measured([[100] * 4, [90, 110, 90, 110], [37, 38, 36, 37]], threads=[1, 2, 4]))
    assert "Slower than #1: #3 (0.37×)." in text and "Cannot be told from #1 by these runs: #2 (0.99×)." in text
    assert "Fastest" not in text


@pytest.mark.parametrize("values", [{"depth": [0, 99]}, {"delay": [None, ("ffn_up", 1)]}, {"gpu_layers": [0, 9]}])
def test_a_difference_is_named_even_if_there_is_no_flag_to_recommend(values):
    assert "Slower than #1: #2 (0.50×)." in report(measured([[100] * 3, [50] * 3], **values))


@pytest.mark.parametrize(("speeds", "words"), [([40, 200, 70], "too noisy"), ([40], "too few runs")])
def test_no_stage_is_blamed_from_noise(speeds, words):
    (sweep,) = sweeps(measured([[100] * len(speeds), speeds], threads=[1, 2]))
    assert words in sweep.explanation and "ffn_up" not in sweep.explanation


def test_a_sweep_has_the_ratio_of_the_table():
    cells = measured([[100, 100], [100, 400]], threads=[1, 2])
    (sweep,) = sweeps(cells)
    assert sweep.points[1].speedup == collect_results(cells, {})[1].ratio == pytest.approx(2)


def test_a_program_that_ties_with_another_is_not_called_the_fastest():
    speeds = [[50] * 3, [50] * 3, [100] * 3, [90, 115, 101]]
    assert recommend(measured(speeds, binaries=["bin"], threads=[1, 2])) is None


@pytest.mark.parametrize(
    ("prefill_margin", "limit"), [(0.2, "22%"), (0.05, "just over 5%"), (14, "none, with so few runs"), (0.01, None)]
)
def test_a_gate_says_when_it_could_not_have_seen_the_slowdown_that_was_asked_for(prefill_margin, limit):
    decode = gate(TimeRatio(1, 0.01), 0.05, "alternating tokens", 240)
    prefill = gate(TimeRatio(1, prefill_margin), 0.05, "alternating runs", 5)
    result = Benchmark(results=[], machine=this_machine())
    result.judge(decode, prefill)
    assert result.outcome == ("undecided" if limit else "passed")
    line = gate_line(result, decode)
    if limit is None:
        assert line == "Gate passed. Smallest detectable slowdown: decode 5%, prefill 5%."
    else:
        assert line == (
            "Gate undecided: the noise could hide a 5% slowdown in prefill. Raise --runs or --budget. "
            f"Smallest detectable slowdown: decode 5%, prefill {limit}."
        )


def test_an_interval_whose_ends_say_nothing_is_put_in_words():
    assert interval_text((0.98, 1.04)) == "0.98 to 1.04"
    assert interval_text((0.001, 1892470.59)) == "too wide to tell"
    assert interval_text((1.5, 900)) == "1.50 or more"
    assert interval_text((0.001, 0.4)) == "0.40 or less"


def test_a_slower_prefill_fails_the_gate(tiny, monkeypatch):
    def run_gate(bench, threshold, seconds):
        for cell, prefill in zip(bench.cells, (1000, 100), strict=True):
            cell.samples = [Sample(50, prefill)] * 5
        prefill_gate = gate(prefill_ratio(*bench.cells), threshold, "alternating runs", 5)
        return Gate("no change", 1, (1, 1), threshold, threshold, "alternating tokens", 240), prefill_gate

    monkeypatch.setattr(benchmark, "run_gate", run_gate)
    result = run_benchmark(
        make_cells(BenchPlan(models=[str(tiny)] * 2)), Method(Experiment(5), 60, 0.05, 1, None, None), silent
    )
    assert (result.verdict, result.prefill_gate.ratio) == ("slower", pytest.approx(10))
    line = "Gate failed: B is slower in prefill. Smallest detectable slowdown: decode 5%, prefill 5%."
    assert gate_line(result, result.gate) == line


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGSTOP")
def test_a_turn_that_hangs_meets_the_timeout_and_the_runs_are_kept(tiny, monkeypatch):

    def with_a_stopped_side(bench, sides, *rest):
        sides[1].timeout = 0.1
        sides[1].child.process.send_signal(signal.SIGSTOP)
        return take_turns(bench, sides, *rest)

    monkeypatch.setattr("llmtop.engine.bench.gate.take_turns", with_a_stopped_side)
    plan = BenchPlan(models=[str(tiny)] * 2, load=Load(tokens=2), values={"threads": [1]}, is_gate=True)
    result = run_benchmark(make_cells(plan), Method(Experiment(1), 120, 0.05, 1, None, None), silent)
    assert result.gate is None
    timed_out = "It took more than 0.1 s. Raise --timeout."
    assert [(row.runs, row.error) for row in result.results] == [(1, None), (1, timed_out)]
