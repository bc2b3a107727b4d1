"""Reading the ring of a real llama-server that something else has started, and unusual traffic."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest

from llmtop.engine.analysis.serving import latest_of_each
from llmtop.engine.probe.reader import ProbeReader
from llmtop.engine.probe.ring import CAPACITY, READ, SPARE_BYTES, WRITTEN, find_ring
from llmtop.engine.records.requests import Request
from llmtop.engine.records.steps import Step
from llmtop.engine.servers.commands import CommandLine
from llmtop.engine.servers.polling import Numbering
from llmtop.engine.servers.program import is_alive
from tests.probing import NO_BYTES, Probed, llmtop_run, probed_llama_server, until_interrupted
from tests.programs import LOOPBACK, Server, find_llama_cpp, free_port, llama_server, running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The probe needs Linux.")
PROMPT = list(range(260, 280))


@pytest.fixture
def probed(tiny, tmp_path):
    printed = subprocess.check_output([sys.executable, "-m", "llmtop", "run", "--print-env"], text=True)
    variables = dict(line.split("=", 1) for line in printed.splitlines())
    with llama_server(tiny, "-np", 1, "-c", 512, env=variables) as server:
        yield Probed(server, tmp_path)


def attach(probed):
    reader = ProbeReader(Numbering(time.monotonic_ns()))
    reader.add(find_ring(probed.server.process.pid), CommandLine("llama-server"), from_now_on=True)
    return reader


def generate(probed, tokens):
    probed.complete(PROMPT, tokens, ignore_eos=True, cache_prompt=False)


def finished_requests(messages):
    requests = latest_of_each([message for message in messages if isinstance(message, Request)])
    return [(each.prompt_tokens, each.generated_tokens) for each in requests if each.ended_ns is not None]


def test_attaching_and_leaving_can_be_repeated(probed):
    for tokens in (5, 6, 7):
        generate(probed, 3)
        reader = attach(probed)
        generate(probed, tokens)
        assert finished_requests(reader.read(for_the_last_time=True)) == [(20, tokens)]


def test_the_first_request_after_attaching_may_have_all_but_one_token_cached(probed):
    generate(probed, 3)
    for tokens in (5, 1):
        reader = attach(probed)
        assert probed.complete(PROMPT, tokens, ignore_eos=True)["timings"]["prompt_n"] == 1
        messages = list(reader.read(for_the_last_time=True))
        assert finished_requests(messages) == [(20, tokens)]
        phases = [message.phase for message in messages if isinstance(message, Step)]
        assert phases == ["prefill"] + ["decode"] * (tokens - 1)


@pytest.mark.parametrize("is_last", [False, True], ids=["more follows", "nothing follows"])
def test_a_full_ring_drops_and_counts(is_last, probed):
    reader = attach(probed)
    ring = reader.taps[0].ring
    generate(probed, 5)
    messages = list(reader.read())
    # Filling the ring would take thousands of passes, so both ends are told that it has room for only a few.
    start = ring.words[WRITTEN]
    filled = CAPACITY - SPARE_BYTES - 10_000
    ring.words[READ] = (start - filled) % 2**64
    generate(probed, 100)
    ring.words[READ] = start
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("llmtop.engine.probe.ring.SPARE_BYTES", SPARE_BYTES + filled)
        messages += reader.read(for_the_last_time=is_last)
    if not is_last:
        generate(probed, 7)
        messages += reader.read(for_the_last_time=True)

    dropped = reader.take_dropped_passes()
    assert 0 < dropped < 100
    assert dropped + sum(isinstance(message, Step) for message in messages) == (105 if is_last else 112)
    assert finished_requests(messages) == ([(20, 5)] if is_last else [(20, 5), (20, 7)])


def test_a_context_shift_without_mmap_and_with_a_space_in_the_cache(tiny, tmp_path):
    cache = tmp_path / "my cache"
    shutil.copytree(os.environ["LLMTOP_CACHE"], cache)
    flags = ("-np", 1, "-c", 256)
    variables = {"LLMTOP_CACHE": cache, "LLAMA_ARG_NO_MMAP": 1, "LLAMA_ARG_CONTEXT_SHIFT": 1}
    with probed_llama_server(tmp_path, tiny, *flags, env=variables) as probed:
        generate(probed, 400)
    assert finished_requests(probed.requests) == [(20, 400)]
    assert probed.report["passes"]["attributed"] == probed.report["passes"]["total"]
    assert probed.report["models"][0]["path"] == str(tiny)


def test_embeddings_generate_no_token(tiny, tmp_path):
    with probed_llama_server(tmp_path, tiny, "-np", 1, "--embeddings", "--pooling", "mean") as probed:
        for length in (20, 12, 12):
            probed.server.json("/embedding", {"content": PROMPT[:length]})
    assert finished_requests(probed.requests) == [(20, 0), (12, 0), (12, 0)]


def test_a_cancelled_request_does_not_spoil_the_next(tiny, tmp_path):
    body = {"prompt": PROMPT, "n_predict": 8000, "ignore_eos": True, "stream": True, "logit_bias": NO_BYTES}
    with probed_llama_server(tmp_path, tiny, "-np", 1, "-c", 8192) as probed:
        with closing(HTTPConnection(LOOPBACK, probed.server.port)) as client:
            client.request("POST", "/completion", json.dumps(body))
            with client.getresponse() as response:
                response.readline()
        generate(probed, 5)
    cancelled, following = finished_requests(probed.requests)
    assert cancelled[0] == 20 and 0 < cancelled[1] < 8000
    assert following == (20, 5)


def test_parallel_completions_are_a_request_each(tiny, tmp_path):
    with probed_llama_server(tmp_path, tiny, "-np", 3, "-c", 768) as probed:
        answers = probed.complete(PROMPT, 6, ignore_eos=True, n_cmpl=3)
    if not isinstance(answers, list):
        pytest.skip("This llama-server has no n_cmpl.")
    assert finished_requests(probed.requests) == [(20, 6)] * 3
    assert probed.report["decode"]["tokens"] == 3 * 5


def test_the_router_is_followed_into_its_children(tiny, tmp_path):
    program = find_llama_cpp("llama-server")
    if "--models-dir" not in subprocess.run([program, "--help"], capture_output=True, text=True).stdout:
        pytest.skip("This llama-server has no router.")
    models = tmp_path / "models"
    models.mkdir()
    for name in ("one", "two"):
        shutil.copy(tiny, models / f"{name}.gguf")
    port = free_port()
    command = [*llmtop_run(tmp_path), program, "--models-dir", models, "--host", LOOPBACK, "--port", port, "-t", 1]
    with until_interrupted(running(Server, command, port, tmp_path, {"LLAMA_CACHE": tmp_path}), tmp_path) as probed:
        probed.server.wait_until_ready("/health")
        probed.complete(PROMPT, 4, ignore_eos=True, model="one")
        probed.complete(PROMPT, 6, ignore_eos=True, model="two")
        family = psutil.Process(probed.server.process.pid).children(recursive=True)
    assert finished_requests(probed.requests) == [(20, 4), (20, 6)]
    assert [Path(model["path"]).stem for model in probed.report["models"]] == ["one", "two"]
    assert not any(map(is_alive, family))
