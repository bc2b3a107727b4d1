"""Applies each finding's flags to a real llama-server: it must start, the cause must shrink, and the price be true.

Causes are measured in tokens, requests and threads, which do not depend on the machine's speed.
"""

import os
import random
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from llmtop.engine.analysis.ledger import crowding
from scripts.random_models import Spec, write_model
from tests.probing import llmtop_run, probed_llama_server, until_interrupted
from tests.programs import llama_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The probe needs Linux.")
# Wide enough that computing, and not HTTP, takes a request's time.
DENSE = Spec(layers=4, width=256, head_size=64, hidden=768, kind="Q8_0")
SECONDS_FOR_READINGS = 3


def text(seed, letters=600):
    return "".join(random.Random(seed).choices("bcdfjklmopqrsuvwxyz", k=letters))


def send(probed, prompts, tokens, at_once):
    with ThreadPoolExecutor(len(prompts) if at_once else 1) as pool:
        return list(pool.map(lambda prompt: probed.post(prompt, tokens), prompts))


def before_and_after(folder, model, flags, name, play, start=probed_llama_server):
    """Plays the same traffic with some flags, and then with the changes that the finding of that name advises."""
    runs = []
    for side in ("before", "after"):
        (folder / side).mkdir()
        words = [word for flag, value in flags.items() if value is not None for word in (flag, value) if word != ""]
        with start(folder / side, model, *words) as probed:
            probed.answers = play(probed)
        runs.append(probed)
        if side == "before":
            finding = next(each for each in probed.report["findings"] if each["name"] == name)
            flags = flags | finding["flags"]
    return *runs, finding


def cache_mb(probed):
    return probed.report["memory"]["kv_cache_mb"]


def computed_tokens(probed):
    return sum(answer.json()["timings"]["prompt_n"] for answer in probed.answers)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("remedies") / "dense.gguf", DENSE)


@pytest.mark.parametrize(("context", "cache_grows"), [(4096, False), (512, True)])
def test_more_slots_end_the_queue_and_take_memory_only_where_they_say_so(dense, tmp_path, context, cache_grows):
    def play(probed):
        return send(probed, [text(seed, 20) for seed in range(6)], 250, at_once=True)

    # With fewer HTTP threads than clients, the last of a burst may stay unread until the first has its answer.
    flags = {"-c": context, "-np": 1, "--threads-http": 16}
    before, after, finding = before_and_after(tmp_path, dense, flags, "queueing", play)
    assert all(answer.is_success for answer in after.answers)
    assert crowding(after.requests, int(finding["flags"]["-np"]))[0] == 0
    assert (cache_mb(after) > cache_mb(before)) == ("KV cache grows" in finding["price"]) == cache_grows


def test_a_larger_context_ends_the_failures_and_takes_more_cache(tiny, tmp_path):
    def play(probed):
        return send(probed, [text(seed, 150) for seed in range(4)], 1500, at_once=True)

    before, after, finding = before_and_after(tmp_path, tiny, {"-c": 2048}, "failed_requests", play)
    assert not all(answer.is_success for answer in before.answers)
    assert all(answer.is_success for answer in after.answers)
    assert "KV cache grows" in finding["price"] and cache_mb(after) > cache_mb(before)


def test_cache_ram_keeps_conversations_that_take_turns(dense, tmp_path):
    def play(probed):
        return send(probed, [text(turn % 2) + text(9, 10 * turn) for turn in range(8)], 1, at_once=False)

    flags = {"-c": 2048, "-np": 1, "--cache-ram": 0}
    before, after, finding = before_and_after(tmp_path, dense, flags, "prompt_cache_miss", play)
    assert finding["cause"] == "evicted"
    assert computed_tokens(after) < computed_tokens(before) / 2


def test_checkpoints_let_a_hybrid_model_go_back(tmp_path):
    def play(probed):
        return send(probed, [text(0, 900) + text(turn + 1, 40) for turn in range(5)], 1, at_once=False)

    model = write_model(tmp_path / "hybrid.gguf", replace(DENSE, architecture="qwen35"))
    flags = {"-c": 2048, "-np": 1, "--ctx-checkpoints": 0}
    before, after, finding = before_and_after(tmp_path, model, flags, "prompt_cache_miss", play)
    assert finding["cause"] == "no_rollback"
    assert computed_tokens(after) < computed_tokens(before) / 2


@pytest.mark.skipif(not shutil.which("taskset"), reason="This needs taskset.")
def test_fewer_threads_fit_the_mask(dense, tmp_path):
    def on_one_core(folder, model, *flags):
        prefix = (*llmtop_run(folder), "taskset", "-c", min(os.sched_getaffinity(0)))
        return until_interrupted(llama_server(model, *flags, prefix=prefix), folder)

    def play(probed):
        deadline = time.monotonic() + SECONDS_FOR_READINGS
        while time.monotonic() < deadline:
            send(probed, [text(0, 20)], 50, at_once=False)

    flags = {"-c": 512, "-t": 6}
    before, after, _ = before_and_after(tmp_path, dense, flags, "too_many_threads", play, on_one_core)
    assert (before.report["threads"], after.report["threads"]) == (6, 1)
    assert "too_many_threads" not in [finding["name"] for finding in after.report["findings"]]
