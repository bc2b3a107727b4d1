import hashlib
import json
import os
import random
import shlex
from types import SimpleNamespace

import pytest

from llmtop.engine.bench import recommendation, resident, sweeps
from llmtop.engine.bench.cells import Cell, Sample
from llmtop.engine.bench.gate import take_turns
from llmtop.engine.bench.micro_attention import SCENARIOS, time_scenario
from llmtop.engine.bench.ollama_api import address
from llmtop.engine.common.progress import silent
from llmtop.engine.kernels.codegen.compiler import compiler_for
from llmtop.engine.kernels.codegen.target import host_target
from llmtop.engine.kernels.pool import Pool
from llmtop.requests import make_run_spec
from scripts.random_models import Spec, write_model
from tests.helpers import refusal, run, run_json, serving
from tests.programs import find_llama_cpp

SHORT = "-n", 4, "--prompt-tokens", 8, "-r", 2


def test_a_matrix_keeps_its_finished_cells(tiny):
    results = run_json("bench", tiny, "missing.gguf", "-t", "1-2", *SHORT)["results"]
    assert [(row["threads"], row["runs"]) for row in results] == [(1, 2), (1, 0), (2, 2), (2, 0)]
    assert results[1]["decode_tok_s"] is None and "no file" in results[1]["error"]
    assert results[0]["decode_tok_s"] == pytest.approx(sum(results[0]["decode_samples"]) / 2)


def test_sweeps_are_plotted(tiny):
    text = run("bench", tiny, "-t", "1,2", "-d", "0,40", *SHORT).stdout
    assert "parallel efficiency" in text and "Decode tok/s by depth" in text


def test_quality_is_against_the_most_precise_file(tiny, tmp_path):
    exact, coarse = (write_model(tmp_path / f"{kind}.gguf", Spec(kind=kind)) for kind in ("F32", "Q4_0"))
    result = run_json("bench", coarse, tiny, exact, "--quality", "-t", 1, *SHORT)
    divergences = [row["kl_mean"] for row in result["results"]]
    assert result["quality_reference"] == str(exact) and divergences[0] > divergences[1] > divergences[2] == 0


@pytest.mark.parametrize(
    ("delays", "verdict", "code"), [("none,ffn_up=30", "slower", 1), ("ffn_up=30,none", "faster", 0)]
)
def test_the_gate_fails_only_if_the_second_cell_is_the_delayed_one(tiny, delays, verdict, code):
    # The delay is about a hundred times the tiny model's token, which no noise hides.
    flags = "--delay", delays, "--fail-on-regression", 5, "--budget", 4, "-t", 1
    gate = run_json("bench", tiny, *flags, *SHORT, code=code)["gate"]
    assert (gate["verdict"], gate["threshold"], gate["method"]) == (verdict, 0.05, "alternating tokens")


def test_the_gate_needs_two_cells(tiny):
    assert "compares two cells" in refusal("bench", tiny, "--fail-on-regression", 5)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system pins no threads")
def test_each_turn_starts_on_the_next_core(tiny, monkeypatch):
    bindings, commands = [], iter([resident.Turn()] * 3)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: bindings.append(cores))
    link = SimpleNamespace(progress=silent, send=lambda _: None, receive=lambda: next(commands))
    with pytest.raises(StopIteration):
        resident.serve(link, make_run_spec(tiny, {"threads": 1, "prompt_tokens": 2}), [4, 6])
    assert bindings == [[4, 6], [4], [4, 6], [6], [4, 6], [4], [4, 6]]


class Side:
    """Tokens on a made-up clock, of which one in ten loses a time slice."""

    def __init__(self, ns, seed):
        self.ns, self.random = ns, random.Random(seed)

    def turn(self, _):
        return self.ns * self.random.gauss(1, 0.03) * (5 if self.random.random() < 0.1 else 1)


@pytest.mark.parametrize(("ns", "verdict"), [(100, "no change"), (110, "slower"), (90, "faster")])
def test_turns_see_through_stolen_time(monkeypatch, ns, verdict):
    monkeypatch.setattr("llmtop.engine.bench.gate.LEAST_SECONDS", 0)
    ratio, _ = take_turns(SimpleNamespace(progress=silent), [Side(100, 0), Side(ns, 1)], resident.Turn(), 0.05, 600)
    assert ratio.verdict(0.05) == verdict


def cell(speeds, stages=None, matmul_ms=None, **options):
    samples = [Sample(speed, None, stage_ms=stages, matmul_ms=matmul_ms) for speed in speeds]
    return Cell(make_run_spec("my model.gguf", options), "numpy", samples=samples)


def test_only_a_clear_winner_is_recommended():
    slow, noisy = cell([50, 51, 49, 50, 50], threads=1), cell([70, 110, 80, 100, 75], threads=4)
    fast = cell([90, 91, 89, 90, 91], threads=2)
    assert recommendation.recommend([slow, fast]) == "llmtop 'my model.gguf' --threads 2"
    assert recommendation.recommend([fast, noisy]) is None


def test_sweeps_explain_themselves():
    one, four = (
        cell([50] * 3, {"ffn_up": 16, "rope": 4}, threads=1),
        cell([125] * 3, {"ffn_up": 4, "rope": 4}, threads=4),
    )
    (sweep,) = sweeps.sweeps([one, four])
    assert sweep.points[1].efficiency == pytest.approx(0.625)
    assert sweep.explanation.endswith("stop scaling: rope (1.00×).")
    (sweep,) = sweeps.sweeps([cell([9] * 3, {"attn_core": 1 + d / 100}, 10, depth=d) for d in (0, 500, 2000)])
    assert "between depth 500 and 2,000" in sweep.explanation


def shell_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_the_real_llama_bench_runs_the_load_and_its_speeds_are_reported(tiny, tmp_path):
    # The script keeps what each start of llama-bench prints, on a line of its own.
    printed = tmp_path / "printed.jsonl"
    program = shlex.quote(find_llama_cpp("llama-bench"))
    body = f"""{{ {program} "$@" | tr -d '\\n'; echo; }} | tee -a {shlex.quote(str(printed))}"""
    script = shell_script(tmp_path / "llama-bench", body)
    flags = "-t", 1, "-d", 5, "--batch", 32, *SHORT
    _, result = run_json("bench", tiny, "--llama-bench", script, *flags)["results"]

    rows = [row for line in printed.read_text().splitlines() for row in json.loads(line)]
    prefill = (8, 0, 5)
    decode = (0, 4, 5 + 8)  # from the end of the prompt
    assert [(row["n_prompt"], row["n_gen"], row["n_depth"]) for row in rows] == [prefill, decode] * 2
    assert {(row["model_filename"], row["n_threads"], row["n_batch"]) for row in rows} == {(str(tiny), 1, 32)}
    assert result["prefill_samples"] == [row["avg_ts"] for row in rows if row["n_prompt"]]
    assert result["decode_samples"] == [row["avg_ts"] for row in rows if row["n_gen"]]
    assert (result["version"], result["ttft_ms"]) == (f"llama-bench {rows[0]['build_commit']}", None)


def test_a_program_that_is_no_working_llama_bench_gets_an_error_in_its_row(tiny, tmp_path):
    causes = {
        shell_script(tmp_path / "failing", "echo no model >&2; exit 1"): "exited with 1: no model",
        shell_script(tmp_path / "other", "echo hello"): "did not print",
        tmp_path / "absent": "Cannot run",
    }
    paths = ",".join(map(str, causes))
    ours, *others = run_json("bench", tiny, "--engine", "numpy", "--llama-bench", paths, "-t", 1, *SHORT)["results"]
    assert ours["decode_tok_s"] > 0
    for row, cause in zip(others, causes.values(), strict=True):
        assert row["decode_tok_s"] is None and cause in row["error"]


def test_ollama_never_gets_the_same_start_twice(tiny):
    starts, paths = [], set()

    def answer(path, body):
        paths.add(path)
        if path == "/api/generate":
            starts.append(json.loads(body)["prompt"].split()[0])
        counters = {"eval_count": 4, "eval_duration": 10**8, "prompt_eval_count": 8, "prompt_eval_duration": 10**7}
        modelfile = f"FROM /blobs/sha256-{hashlib.sha256(tiny.read_bytes()).hexdigest()}\n"
        return 200, json.dumps({"done": True, "modelfile": modelfile, **counters}).encode(), {}

    with serving(answer) as host:
        row = run_json("bench", tiny, "--ollama-model", "tiny", *SHORT, env={"OLLAMA_HOST": host})["results"][1]
    assert (row["decode_tok_s"], row["prefill_tok_s"], row["same_weights"]) == (40, 800, True)
    assert len(set(starts)) == len(starts) and paths == {"/api/version", "/api/show", "/api/generate", "/api/ps"}
    with serving(lambda *_: (404, b"no such model", {})) as host:
        row = run_json("bench", tiny, "--ollama-model", "tiny", *SHORT, env={"OLLAMA_HOST": host})["results"][1]
    assert row["decode_tok_s"] is None and "no such model" in row["error"]


@pytest.mark.parametrize(
    ("host", "url"), [("", "http://127.0.0.1:11434"), ("0.0.0.0:9", "http://127.0.0.1:9"), ("https://a/", "https://a")]
)
def test_ollamas_address(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert address() == url


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_tiled_attention_equals_naive_in_every_scenario(scenario):
    assert time_scenario(scenario, Pool(compiler_for(host_target()), 1), 1).largest_difference < 1e-4


def test_micro_matmul_counts_the_real_shapes(tiny):
    results = run_json("micro", "matmul", tiny, "-r", 1)["results"]
    macs = {"head": 320 * 64, "one layer's MLP": 3 * 96 * 64, "one layer's attention": (128 + 64 + 64 + 128) * 64}
    macs["forward pass"] = 2 * sum(macs.values()) - macs["head"]
    assert {(row["name"], row["cache"]): round(row["mmacs"] * 1e6) for row in results} == {
        (name, cache): count for name, count in macs.items() for cache in ("in", "out")
    }
