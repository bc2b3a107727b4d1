"""An outside program is measured as it is configured, and gets only what the user gave."""

import json
import re
import subprocess
import threading

import pytest

from llmtop.engine.bench.benchmark import Method, run_benchmark
from llmtop.engine.bench.experiment import Experiment
from llmtop.engine.bench.llama_bench import LlamaBench
from llmtop.engine.bench.plan import BenchPlan, make_cells
from llmtop.engine.common.progress import silent
from llmtop.engine.common.settings import Load, Settings
from llmtop.exports.bench import settings_table
from tests.helpers import serving
from tests.programs import find_llama_cpp, free_port, ollama_server

COUNTERS = {
    "done": True,
    "eval_count": 4,
    "eval_duration": 10**8,
    "prompt_eval_count": 8,
    "prompt_eval_duration": 10**7,
}


def cells_of(context=0, models=(), binaries=(), ollama_models=(), **values):
    values = {"engine": [], "prompt_tokens": [8], **values}
    peers = {"binaries": binaries, "ollama_models": ollama_models}
    return make_cells(
        BenchPlan(models=models, settings=Settings(context=context), load=Load(tokens=4), values=values, **peers)
    )


def measure(cells, timeout=120):
    (result,) = run_benchmark(cells, Method(Experiment(1), timeout, None, 0, None, None), silent).results
    return result


def test_llama_bench_gets_only_the_load_and_what_was_given(tiny):
    def flags(**values):
        (cell,) = cells_of(models=[str(tiny)], binaries=["bin"], **values)
        return LlamaBench(cell, silent, 60).command(prompt=8, tokens=0, depth=0)[1::2]

    load = ["-m", "-r", "-o", "-n", "-p", "-d"]
    assert flags() == load
    assert flags(gpu_layers=[0], cache_type=["f16"]) == [
        *load,
        "-ctk",
        "-ctv",
        "-ngl",
    ]  # although they are our defaults


def test_the_real_llama_bench_keeps_its_defaults_and_they_are_shown(tiny):
    program = find_llama_cpp("llama-bench")
    command = [program, "-m", tiny, "-t", "1", "-p", "1", "-n", "0", "-r", "1", "-o", "json"]
    (own,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    result = measure(cells_of(models=[str(tiny)], binaries=[program], threads=[1]))
    assert (result.gpu_layers, result.batch, result.cache_type) == (own["n_gpu_layers"], own["n_ubatch"], own["type_k"])
    assert result.gpu_layers != 0


def test_the_real_ollama_runs_a_model_as_its_modelfile_says(tiny, monkeypatch):
    def loads(server):
        """Returns the threads and the context that the server's log gives for each runner."""
        return [
            (int(threads), int(size)) for size, threads in re.findall(r"KvSize:(\d+).*NumThreads:(\d+)", server.log())
        ]

    with ollama_server() as server:
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        name = server.create("tiny", tiny, num_thread=1, num_ctx=128, num_batch=48, temperature=0)
        cells = cells_of(ollama_models=[name])
        result = measure(cells)
        assert result.error is None
        assert loads(server)[-1] == (1, 128)
        (row,) = settings_table([result], cells).rows
        assert row[:7] == ["1", "ollama", "1", "128", "48", "?", "?"]

        result = measure(cells_of(ollama_models=[name], context=64, threads=[2]))
        assert (result.threads, result.context) == (2, 64)
        assert (2, 64) in loads(server)
        assert loads(server)[-1] == (1, 128)
        assert "gives this model 128" in measure(cells_of(ollama_models=[name], prompt_tokens=[200])).error


def test_ollama_gets_no_option_unasked_and_no_proxy_on_loopback(monkeypatch):
    options = set()

    def answer(path, body):
        if path == "/api/generate":
            options.update(json.loads(body)["options"])
        return 200, json.dumps(COUNTERS).encode(), {}

    with serving(answer) as host, serving(lambda *_: (502, b"the proxy", {})) as proxy:
        for name, value in {"OLLAMA_HOST": host, "http_proxy": proxy, "no_proxy": "", "NO_PROXY": ""}.items():
            monkeypatch.setenv(name, value)
        result = measure(cells_of(ollama_models=["tiny"]))
    assert (options, result.decode_tok_s, result.threads, result.gpu_layers) == ({"num_predict"}, 40, None, None)


def test_an_ollama_that_never_answers_meets_the_timeout(monkeypatch):
    released = threading.Event()

    def answer(path, body):
        released.wait()
        return 200, b"", {}

    with serving(answer) as host:
        monkeypatch.setenv("OLLAMA_HOST", host)
        try:
            result = measure(cells_of(ollama_models=["tiny"]), timeout=0.2)
        finally:
            released.set()
    assert result.error == "Ollama took more than 0.2 s. Raise --timeout."


@pytest.mark.parametrize(("host", "cause"), [("127.0.0.1:{}", "No answer"), ("ftp://127.0.0.1:{}", "no HTTP address")])
def test_a_wrong_address_gets_one_line(monkeypatch, host, cause):
    monkeypatch.setenv("OLLAMA_HOST", host.format(free_port()))
    assert cause in measure(cells_of(ollama_models=["tiny"])).error
