"""The probe inside llama-bench, Python and Ollama."""

import json
import subprocess
import sys
import time
from itertools import product

import pytest

import llmtop
from llmtop.engine.analysis.serving import latest_of_each
from llmtop.engine.probe.build import probe_library
from llmtop.engine.probe.lanes import LONGEST_UNSEEN_PASS_NS, QUIET_NS
from scripts.random_models import Spec, write_model
from tests.attaching import Watching
from tests.helpers import run, run_json
from tests.probing import llmtop_run, probed_ollama
from tests.programs import find_llama_cpp, ollama_server, vulkan_environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The probe needs Linux.")

SCRIPT = """
import sys
import llama_cpp

model = llama_cpp.Llama(sys.argv[1], n_ctx=256, n_batch=32, n_threads=1, n_threads_batch=1, verbose=False)
for prompt, count in ([260 + place % 50 for place in range(70)], 12), ([300, 301, 302], 7):
    for _ in zip(range(count), model.generate(prompt, temp=0)):
        pass
"""


def bench(model, record, *flags):
    command = [find_llama_cpp("llama-bench"), "-m", model, "-t", 1, "-p", 48, "-n", 16, "-r", 5, *flags]
    return json.loads(run("run", "--record", record, "--format", "json", "--", *command).stdout)


def test_llama_bench_is_timed_and_diff_sets_its_stages_side_by_side(tmp_path):
    """A verdict depends on the machine's speed, so verdicts are tested on made-up recordings."""
    spec = {"width": 256, "head_size": 64, "hidden": 256}
    narrow = write_model(tmp_path / "narrow.gguf", Spec(**spec))
    wide = write_model(tmp_path / "wide.gguf", Spec(**spec, vocabulary=32_000))
    report = bench(narrow, tmp_path / "a.json")
    wide_report = bench(wide, tmp_path / "b.json")

    assert report["source"]["kind"] == "probe" and report["source"]["program"] == "llama-bench"
    assert report["prefill"]["tokens"] == 5 * 48
    assert report["decode"]["tokens"] == 5 * 16
    assert report["ttft_ms"] is None  # No test has both a prompt and an answer.
    assert report["passes"]["attributed"] == report["passes"]["total"]
    (head,) = [row for row in wide_report["stages"] if row["name"] == "output"]
    assert head["bytes_per_token"] == 32_000 * 256 * 4

    result = run_json("diff", tmp_path / "a.json", tmp_path / "b.json")
    assert [difference["name"] for difference in result["differences"]] == ["model.parameters", "-m"]
    compared = {(stage["phase"], stage["name"]) for stage in result["stages"] if stage["a_ms"] and stage["b_ms"]}
    assert compared >= set(product(("prefill", "decode"), ("attn_core", "ffn_up", "output")))


@pytest.mark.parametrize(
    ("flags", "prompt_tokens", "generated_tokens"),
    [
        ("-p 0 -n 8 -r 1", 0, 8),
        ("-p 0 -n 1 -r 3", 0, 3),
        ("-p 40 -b 16 -n 4 -r 2", 80, 8),
        ("-p 40 -n 4 -r 2 --no-warmup", 80, 8),
        ("-p 0 -n 0 -pg 20,4 -r 2", 40, 8),
        ("-p 0 -n 4 -d 24 -r 3", 24, 12),  # The depth is read once, and restored from then on.
    ],
)
def test_llama_bench_has_the_tokens_that_it_was_asked_for(flags, prompt_tokens, generated_tokens, tiny):
    command = [find_llama_cpp("llama-bench"), "-m", tiny, "-t", 1, *flags.split()]
    report = json.loads(run("run", "--format", "json", "--", *command).stdout)

    assert (report["prefill"]["tokens"] or 0) == prompt_tokens
    assert report["decode"]["tokens"] == generated_tokens
    assert report["serving"]["generated_tokens"] == generated_tokens


@pytest.mark.parametrize(
    ("flags", "name", "values", "passes"),
    [
        ("-p 8 -n 4 -ngl 0,99", "-ngl", ["0", "3"], [2 + 8, 2 + 8]),  # The model has two layers and a head.
        ("-p 0 -n 4 -fa 0,1", "-fa", ["0", "1"], [8, 8]),
        ("-p 32 -n 0 -ub 8-16*2", "-ub", ["8", "16"], [8, 4]),
        ("-p 8 -n 4 -ctk f16,bf16 --no-warmup", "-ctk", ["f16", "bf16"], [2 + 8, 2 + 8]),
        ("-p 8 -n 4 --poll 0 --poll 50", "-n", ["4", "4"], [2 + 8, 2 + 8]),  # No graph shows this setting.
        ("-p 0 -n 4,6", "-p", ["0", "0"], [8, 12]),
    ],
)
def test_each_setting_of_a_sweep_has_its_own_figures(flags, name, values, passes, tiny, tmp_path, monkeypatch):
    for variable, value in (vulkan_environment() if "-ngl" in flags else {}).items():
        monkeypatch.setenv(variable, value)
    command = [find_llama_cpp("llama-bench"), "-m", tiny, "-t", 1, "-r", 2, *flags.split()]
    text = run("run", "--record", tmp_path / "sweep.json", "--full", "--", *command).stdout
    report = run_json("profile", tmp_path / "sweep.json")

    assert [row["flags"][name] for row in report["models"]] == values
    assert [row["passes"] for row in report["models"]] == passes
    assert report["passes"]["dropped"] == 0
    if values[0] != values[1]:
        assert all(f"  {name} {value} " in text for value in values)


def test_a_program_behind_wrappers_is_known_for_what_it_is(tiny):
    wrappers = ["nice", "-n", 1, "env", "OLLAMA_NUM_PARALLEL=4"]
    command = [*wrappers, find_llama_cpp("llama-bench"), "-m", tiny, "-t", 1, "-p", 0, "-n", 4, "-r", 1]
    report = json.loads(run("run", "--format", "json", "--", *command).stdout)

    assert report["source"]["program"] == "llama-bench"
    assert list(report["flags"]) == ["-m", "-t", "-p", "-n", "-r"]  # Ollama's variable means nothing to it.


def test_a_python_script_is_timed_although_its_calls_cannot_be_hooked(tiny, tmp_path):
    pytest.importorskip("llama_cpp")
    subprocess.run([*map(str, llmtop_run(tmp_path)), sys.executable, "-c", SCRIPT, str(tiny)], check=True)

    report = json.loads((tmp_path / "report.json").read_text())
    requests = latest_of_each(llmtop.load(tmp_path / "recording.json").requests)
    assert [(each.prompt_tokens, each.generated_tokens) for each in requests] == [(70, 12), (3, 7)]
    assert report["passes"] == {"total": 3 + 11 + 1 + 6, "attributed": 21, "dropped": 0}
    assert report["model"]["path"] == str(tiny)
    assert report["models"][0]["flags"] == {}  # A script's arguments may be anything.


@pytest.mark.parametrize("new_engine", ["false", "true"])
def test_ollamas_runners_are_followed(new_engine, tiny, tmp_path):
    other = write_model(tmp_path / "other.gguf", Spec(layers=3))
    with probed_ollama(tmp_path, {"OLLAMA_NEW_ENGINE": new_engine}) as probed:
        answers = []
        for name, model in (("first", tiny), ("second", other)):
            probed.server.create(name, model, num_thread=1, num_ctx=512, num_batch=32, temperature=0)
            body = {"model": name, "prompt": "a b c d " * 9, "raw": True, "stream": False}
            answers.append(probed.server.json("/api/generate", body | {"options": {"num_predict": 10}}))

    assert [each.prompt_tokens for each in probed.requests] == [answer["prompt_eval_count"] for answer in answers]
    # Ollama's own engine starts the next pass before it knows that a request is over, and may or may not finish it.
    generated = pytest.approx([answer["eval_count"] for answer in answers], abs=1 if new_engine == "true" else 0)
    assert [each.generated_tokens for each in probed.requests] == generated
    assert [model.description.layers for model in probed.recording.models] == [2, 3]
    report = probed.report
    assert "null" not in report["engine_info"]["version"]
    assert report["passes"]["attributed"] == report["passes"]["total"] > 0
    assert {"ffn_up", "attn_core", "server"} <= {row["name"] for row in report["stages"]}


def test_ollamas_first_request_after_attaching_may_have_all_but_one_token_cached(tiny):
    body = {"model": "tiny", "prompt": "a b c d", "raw": True, "stream": False, "options": {"num_predict": 6}}
    with ollama_server(env={"LD_PRELOAD": probe_library()}) as server:
        server.create("tiny", tiny, num_thread=1, num_ctx=256, temperature=0)
        server.json("/api/generate", body)
        watching = Watching(server.process.pid)
        time.sleep((QUIET_NS + LONGEST_UNSEEN_PASS_NS) / 1e9)  # Only silence tells that no request is under way.
        answer = server.json("/api/generate", body)
        (request,) = latest_of_each(watching.finish().requests)
    assert (request.prompt_tokens, request.generated_tokens) == (answer["prompt_eval_count"], answer["eval_count"])
    assert request.cached_tokens == request.prompt_tokens - 1


def test_a_program_that_fails_gives_its_last_lines(tmp_path):
    (tmp_path / "empty.gguf").touch()
    result = run("run", "--", find_llama_cpp("llama-server"), "-m", tmp_path / "empty.gguf", "--port", 0, code=3)
    assert "empty.gguf" in result.stderr
    assert result.stderr.splitlines()[-1].startswith("llmtop: llama-server failed with exit code 1.")
