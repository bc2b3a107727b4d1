"""`bench` names a leader only when noise cannot explain its lead, and adds rounds until then."""

import math
import random

import pytest

from llmtop.api.benchmarking import bench
from llmtop.engine.analysis.intervals import student_t
from llmtop.engine.bench.benchmark import collect_results
from llmtop.engine.bench.benchmark_format import Benchmark
from llmtop.engine.bench.cells import Sample
from llmtop.engine.bench.leaders import find_leader, leaders
from llmtop.engine.bench.matrix import Bench
from llmtop.engine.bench.plan import BenchPlan, make_cells
from llmtop.engine.bench.rounds import add_rounds
from llmtop.engine.bench.sweeps import sweeps
from llmtop.engine.common.errors import InputError
from llmtop.engine.common.progress import silent
from llmtop.engine.machine.facts import this_machine
from llmtop.exports.bench import document
from llmtop.exports.bench_answer import kl_in_words, profile_arguments
from llmtop.exports.plain import as_text
from llmtop.operations.benchmarking import Comparison, cells_of, method_of
from llmtop.requests import parse_run_options

FILES = ["/long/path/q8.gguf", "/long/path/q4.gguf"]


class Simulated(Bench):
    """Two cells whose rounds take one second each, and whose speeds have a known gap and noise."""

    def __init__(self, gap, noise, seed=0):
        super().__init__(make_cells(BenchPlan(models=FILES, values={"threads": [1]})), silent, 1)
        self.means = (1, gap)
        self.noise = noise
        self.random = random.Random(seed)
        self.run(5)

    def run_round(self, label, planned_rounds):
        for cell, mean in zip(self.cells, self.means, strict=True):
            cell.samples.append(Sample(mean * math.exp(self.random.gauss(0, self.noise)), None))
        self.finished_rounds += 1
        self.last_round_s = 1


def comparison(axes, binaries=(), budget=None, **options):
    return Comparison(["a"], axes, parse_run_options(options), binaries, (), 60, None, budget, False, None)


def test_several_looks_share_the_chance_of_an_error():
    assert student_t(4, 2) == pytest.approx(5.598, abs=0.002)  # the tables' value for 99.5%
    assert student_t(9, 10) == pytest.approx(4.781, abs=0.002)  # and for 99.9%


@pytest.mark.parametrize(
    ("gap", "noise", "seconds", "rounds", "looks"),
    [(2, 0.01, 99, 5, 4), (1, 0.001, 99, 5, 4), (1, 0.3, 99, 40, 4), (1, 0.3, 7.5, 12, 4), (1, 0.3, 0, 5, 1)],
)
def test_rounds_are_added_only_against_noise_and_within_the_budget(gap, noise, seconds, rounds, looks):
    simulated = Simulated(gap, noise)
    add_rounds(simulated, seconds)
    assert (simulated.finished_rounds, simulated.cells[0].looks) == (rounds, looks)


def test_added_rounds_do_not_find_more_false_leaders_than_one_in_a_hundred():
    false_leaders = 0
    for seed in range(1000):
        simulated = Simulated(1, 0.2, seed)
        add_rounds(simulated, 99)
        (leader,) = leaders(simulated.cells)
        false_leaders += not (leader.undecided or leader.tied)
    assert false_leaders <= 15  # Ten are allowed on average.


def test_the_rounds_that_are_asked_for_would_decide():
    speeds = {0: [100] * 4, 1: [100, 121, 100, 121]}
    leader = find_leader("decode", speeds)
    assert (leader.fastest, leader.undecided, leader.rounds_needed) == (1, [0], 20)
    longer = find_leader("decode", {place: own * 5 for place, own in speeds.items()})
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
    assert method_of(comparison({})).may_add_rounds
    assert not method_of(comparison({}, runs=5)).may_add_rounds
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
