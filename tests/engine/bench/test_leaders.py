"""`bench` names a leader only when noise cannot explain its lead, and adds rounds until then."""

import math
import random
from types import SimpleNamespace

import pytest

from llmtop.api.benchmarking import bench
from llmtop.commands.bench_models import Comparison, cells_of, method_of
from llmtop.engine.bench import experiment
from llmtop.engine.bench.benchmark import collect_results
from llmtop.engine.bench.benchmark_format import Benchmark
from llmtop.engine.bench.cells import Sample
from llmtop.engine.bench.experiment import Experiment
from llmtop.engine.bench.leaders import find_leader, leaders
from llmtop.engine.bench.matrix import Bench
from llmtop.engine.bench.plan import BenchPlan, make_cells
from llmtop.engine.bench.sweeps import sweeps
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import silent
from llmtop.engine.machine.facts import this_machine
from llmtop.exports.bench import document
from llmtop.exports.bench_answer import kl_in_words, profile_arguments
from llmtop.exports.plain import as_text
from llmtop.requests import parse_run_options

FILES = ["/long/path/q8.gguf", "/long/path/q4.gguf"]


def simulate(gap, noise, seconds, monkeypatch, seed=0):
    """Gives two cells after a benchmark whose rounds take one second each, with a known gap and noise."""
    cells = make_cells(BenchPlan(models=FILES, values={"threads": [1]}))
    means = dict(zip(cells, (1, gap), strict=True))
    scatter = random.Random(seed)
    bench = Bench(cells, Experiment(5, 40), silent, 1)
    bench.sample_system_load = lambda: None
    bench.run_cell = lambda cell, *_, **__: cell.samples.append(
        Sample(means[cell] * math.exp(scatter.gauss(0, noise)), None)
    )
    monkeypatch.setattr(experiment, "time", SimpleNamespace(monotonic=lambda: len(cells[0].samples)))
    monkeypatch.setattr(experiment, "random", scatter)
    bench.run(lambda: not any(leader.undecided for leader in leaders(cells)), seconds)
    return cells


def comparison(axes, binaries=(), budget=None, **options):
    return Comparison(["a"], axes, parse_run_options(options), binaries=binaries, budget=budget)


def test_all_looks_together_take_one_chance_in_a_hundred():
    assert sum(Experiment(3, 10**6).share_of_risk(rounds) for rounds in range(3, 10**5)) == pytest.approx(1, abs=1e-4)
    samples = [-1, -1, 0, 1, 1]
    assert Experiment(5).mean_ratio(samples).margin * math.sqrt(5) == pytest.approx(4.604, abs=0.002)  # t for 99%
    assert Experiment(4, 9).mean_ratio(samples[:2] + samples[3:]).margin == pytest.approx(10.215 / 3**0.5, abs=0.002)


@pytest.mark.parametrize(
    ("gap", "noise", "seconds", "rounds"),
    [(2, 0.01, 99, 5), (1, 0.001, 99, 5), (1, 0.3, 99, 40), (1, 0.3, 12.5, 12), (1, 0.3, 0, 5)],
)
def test_rounds_are_added_only_against_noise_and_within_the_budget(gap, noise, seconds, rounds, monkeypatch):
    assert len(simulate(gap, noise, seconds, monkeypatch)[0].samples) == rounds


def test_added_rounds_do_not_find_more_false_leaders_than_one_in_a_hundred(monkeypatch):
    found = [leaders(simulate(1, 0.2, 99, monkeypatch, seed))[0] for seed in range(300)]
    assert sum(not (leader.undecided or leader.tied) for leader in found) <= 3


def test_the_rounds_that_are_asked_for_would_decide():
    speeds = {0: [100] * 4, 1: [100, 121, 100, 121]}
    leader = find_leader("decode", speeds, Experiment(4))
    assert (leader.fastest, leader.undecided, leader.rounds_needed) == (1, [0], 20)
    longer = find_leader("decode", {place: own * 5 for place, own in speeds.items()}, Experiment(20))
    assert (longer.undecided, longer.lead) == ([], pytest.approx(1.1))


def test_the_report_begins_with_a_leader_for_each_phase_and_load():
    cells = make_cells(BenchPlan(models=FILES, values={"depth": [0, 2048]}))
    for cell, speeds in zip(cells, [(50, 400), (100, 200), (40, 300), (40, 100)], strict=True):
        cell.samples = [Sample(*speeds)] * 3
    cells[2].depth_s = 8
    result = Benchmark(
        results=collect_results(cells, {}), machine=this_machine(), leaders=leaders(cells), sweeps=list(sweeps(cells))
    )
    text = as_text(document(result, cells), to_terminal=False)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert lines[0].startswith("decode --depth 0 #2 (q4) at 100 tok/s is fastest, with 2.00×")
    assert lines[1].startswith("prefill --depth 0 #1 (q8) at 400 tok/s is fastest, with 2.00×")
    assert lines[2] == "decode --depth 2048 A tie. #3 (q8) at 40.0 tok/s is within 3% of #4 (q4)."
    assert "#3 read 2,048 tokens in 8.00 s (256 tok/s)." in lines
    assert "Another engine may rank the files differently" in text
    assert "/long/path" not in text
    assert profile_arguments(cells) == [FILES[0], "--depth", "2048"]


def test_kl_has_words():
    words = [kl_in_words(kl) for kl in (0, 0.01, 0.1, 0.3, 2, None)]
    assert words == ["negligible", "slight", "moderate", "large", "severe", "broken"]


@pytest.mark.parametrize(
    ("axes", "binaries", "engines"),
    [
        ({"gpu_layers": [0, 9]}, [], ["llama.cpp", "llama.cpp"]),
        ({"library": ["build"]}, [], ["llama.cpp"]),
        ({"gpu_layers": [0]}, [], ["numpy"]),
        ({"gpu_layers": [9], "engine": ["numpy"]}, [], ["numpy"]),
        ({"gpu_layers": [9]}, ["bin"], ["numpy", "llama-bench"]),
    ],
)
def test_the_options_of_llama_cpp_choose_it(axes, binaries, engines):
    assert [cell.engine for cell in cells_of(comparison(axes, binaries))] == engines


def test_a_given_number_of_runs_is_obeyed():
    assert method_of(comparison({})).experiment.may_stop_early
    assert not method_of(comparison({}, runs=5)).experiment.may_stop_early
    with pytest.raises(InputError, match="--runs fixes"):
        method_of(comparison({}, budget=9, runs=5))


@pytest.mark.filterwarnings("ignore:The machine was busy")
def test_bench_from_python(tiny):
    result = bench(tiny, threads=1, depth=[0, "0.125k"], prompt_tokens=4, tokens=2, runs=2)
    assert [(row.depth, row.runs, bool(row.depth_s)) for row in result.results] == [(0, 2, False), (128, 2, True)]


@pytest.mark.parametrize("options", [{"threads": [1, -1]}, {"threads": []}, {"seed": 1}, {"budget": "long"}])
def test_python_refuses_a_bad_option_by_name(options):
    with pytest.raises(InputError, match=next(iter(options))):
        bench("a.gguf", **options)
