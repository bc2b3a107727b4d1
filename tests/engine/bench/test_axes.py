import csv
import io
import json
import subprocess

import msgspec
import pytest
from msgspec.structs import asdict

from llmtop.engine.bench.axes import AXES
from llmtop.engine.bench.benchmark import Method, collect_results, run_benchmark
from llmtop.engine.bench.cells import Sample
from llmtop.engine.bench.experiment import Experiment
from llmtop.engine.bench.llama_bench import LlamaBench
from llmtop.engine.bench.plan import BenchPlan, make_cells
from llmtop.engine.bench.recommendation import recommend
from llmtop.engine.bench.sweeps import sweeps
from llmtop.engine.common.errors import EngineError, InputError
from llmtop.engine.common.progress import silent
from llmtop.engine.common.settings import Load
from llmtop.exports.bench import results_table
from llmtop.exports.plain import as_csv
from llmtop.options.table import OPTIONS
from tests.programs import find_llama_cpp


def test_each_axis_has_the_flag_of_its_option():
    for axis in AXES:
        if axis.flag:
            assert axis.flag in OPTIONS[axis.name].flags.split()


def test_the_matrix_nests_threads_then_the_load_then_the_rest():
    values = {"batch": [4, 8], "depth": [0, 50], "threads": [1, 2]}
    requests = [cell.request for cell in make_cells(BenchPlan(models=["a"], values=values))]
    assert [(each.settings.threads, each.load.depth, each.settings.batch) for each in requests] == [
        (threads, depth, batch) for threads in (1, 2) for depth in (0, 50) for batch in (4, 8)
    ]


def test_an_axis_multiplies_only_the_engines_that_take_it():
    values = {"engine": ["numpy", "llama.cpp"], "library": ["old", "new"]}
    plan = BenchPlan(models=["a"], binaries=["bin"], ollama_models=["b"], values=values, flags={"--poll": ["0", "50"]})
    assert [(cell.engine, cell.request.settings.library, cell.flags) for cell in make_cells(plan)] == [
        ("numpy", None, {}),
        ("llama.cpp", "old", {}),
        ("llama.cpp", "new", {}),
        ("llama-bench", None, {"--poll": "0"}),
        ("llama-bench", None, {"--poll": "50"}),
        ("ollama", None, {}),
    ]


@pytest.mark.parametrize(
    ("binaries", "flags", "cause"),
    [
        ([], {"--poll": ["0"]}, "Add --llama-bench"),
        (["bin"], {"poll": ["0"]}, "not a flag"),
        (["bin"], {"--threads": ["1"]}, "has its own --threads"),
        (["bin"], {"--poll": []}, "no values"),
        (["bin"], {"--poll": ["0"] * 1025}, "more than 1,024 cells"),
    ],
)
def test_a_flag_that_cannot_be_an_axis_is_refused(binaries, flags, cause):
    with pytest.raises(InputError, match=cause):
        make_cells(BenchPlan(models=["a"], binaries=binaries, flags=flags))


def test_a_flag_shows_in_labels_tables_and_the_recommendation():
    values = {"engine": [], "threads": [1, 2]}
    cells = make_cells(BenchPlan(models=["a"], binaries=["bin"], values=values, flags={"--poll": ["0", "50"]}))
    for cell, speed in zip(cells, (10, 20, 15, 40), strict=True):
        cell.samples = [Sample(speed, None)] * 3
    speedups = {sweep.label: sweep.points[1].speedup for sweep in sweeps(cells)}
    assert speedups == pytest.approx({"--poll 0": 1.5, "--poll 50": 2})
    assert recommend(cells) == "llama-bench (bin) decodes fastest with --threads 2 --poll 50."

    results = collect_results(cells, {})
    table = results_table(results, cells)
    assert [row[table.columns.index("poll")] for row in table.rows] == ["0", "50", "0", "50"]
    rows = csv.DictReader(io.StringIO(as_csv([asdict(result) for result in results])))
    assert [row["flags"] for row in rows] == ["'--poll=0", "'--poll=50"] * 2  # quoted, or it would be a formula


def peer_plan(model, binary, flags, **values):
    values = {"engine": [], "threads": [1], "prompt_tokens": [8], **values}
    return BenchPlan(models=[str(model)], binaries=[str(binary)], load=Load(tokens=4), values=values, flags=flags)


@pytest.mark.parametrize("flag", ["-t", "-r", "-p"])
def test_a_flag_cannot_replace_what_the_table_shows(tiny, flag):
    (cell,) = make_cells(peer_plan(tiny, "bin", {flag: ["2"]}))
    with pytest.raises(EngineError, match=f"sets llama-bench's {flag} itself"):
        LlamaBench(cell, silent, 60).run()


@pytest.fixture
def llama_bench():
    return find_llama_cpp("llama-bench")


def test_the_real_llama_bench_reports_the_values_that_it_was_given(tiny, llama_bench):
    plan = peer_plan(tiny, llama_bench, {"--poll": ["7"]}, batch=[32], flash_attention=[True])
    (cell,) = make_cells(plan)
    command = LlamaBench(cell, silent, 60).command(prompt=8, tokens=0, depth=3)
    (row,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    expected = {"poll": 7, "n_threads": 1, "n_batch": 32, "n_ubatch": 32, "flash_attn": 1, "n_prompt": 8, "n_depth": 3}
    assert {name: row[name] for name in expected} == expected


def test_each_value_of_a_flag_is_one_test_of_the_real_llama_bench(tiny, llama_bench):
    cells = make_cells(peer_plan(tiny, llama_bench, {"--poll": ["7", "0,50"]}))
    benchmark = run_benchmark(cells, Method(Experiment(1), 60, None, 0, None, None), silent)
    single, listed = msgspec.to_builtins(benchmark)["results"]
    assert single["flags"] == {"--poll": "7"} and single["decode_tok_s"] > 0
    assert "2 tests in place of one" in listed["error"]
